"""Entrants, learning-rate grids and the one driver."""
