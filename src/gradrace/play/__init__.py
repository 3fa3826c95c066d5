"""`gradrace play`: the live page on a local server."""
