"""Typed mathematics into recorded arithmetic. Nothing is evaluated as code."""
