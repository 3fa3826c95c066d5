"""Finds out why a network does not learn, by facts and by experiments."""
