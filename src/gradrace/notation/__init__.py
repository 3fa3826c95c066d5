"""Reads a typed formula into recorded arithmetic."""
