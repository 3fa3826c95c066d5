"""Whether each run reached the minimum, and why not."""
