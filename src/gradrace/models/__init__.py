"""Trained models, and the file that stores one."""
