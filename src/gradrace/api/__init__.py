"""Resolves options once for every front, races, and picks the winner."""
