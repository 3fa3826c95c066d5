"""Lets a job that an earlier release began go on as that release would have run it.

A checkpoint fits only the rows and the runs that it was made with, and the defaults for both have
changed since. Each module here holds subclasses that bring one release's choices back, so the rest
of the code knows today's alone. The files themselves are converted in `engine/format_*.py`.
"""
