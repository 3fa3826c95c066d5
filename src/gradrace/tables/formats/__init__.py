"""Bytes into cells, and predictions into bytes."""
