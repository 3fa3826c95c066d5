"""The losses of models that learn from rows. Each knows all that the rest needs to know of it."""
