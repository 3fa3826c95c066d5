"""Arithmetic recorded once, to be run, differentiated or compiled."""
