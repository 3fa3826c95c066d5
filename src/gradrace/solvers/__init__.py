"""Finds optima by second-order and quasi-Newton methods. Judging them is left to `diagnosis`."""
