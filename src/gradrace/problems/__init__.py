"""Loss and gradient for many runs at once."""
