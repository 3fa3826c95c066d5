"""From rows to a trained linear model: splits, penalties, and how sure its numbers are."""
