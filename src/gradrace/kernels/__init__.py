"""Recorded arithmetic into machine code."""
