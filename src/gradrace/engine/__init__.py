"""Runs as arrays, the one way to train them, and the checkpoint."""
