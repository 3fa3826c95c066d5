"""Cells into features."""
