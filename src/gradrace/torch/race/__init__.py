"""Races optimizers on a user's PyTorch model."""
