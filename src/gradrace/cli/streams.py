"""Standard output and standard error, which may be closed or full."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

UNWRITTEN, CLOSED_PIPE = 2, 141


class _Outlet(io.FileIO):
    """Keeps its failure for the end. Raised, it would be taken for that of some other file."""

    failure: OSError | None = None

    def write(self, data: Any, /) -> int:
        if not self.failure:
            try:
                return super().write(data)
            except OSError as error:
                self.failure = error
        return len(data)


@contextmanager
def watched_streams() -> Iterator[None]:
    """A program whose words were lost does not end as a success."""
    if sys.stdin is None:
        _placeholder()
    output, errors = _watched("stdout", "replace"), _watched("stderr", "backslashreplace")
    try:
        yield
    except SystemExit as ending:
        sys.stdout.flush()
        failure = output and output.failure
        if failure and not isinstance(failure, BrokenPipeError):
            cause = failure.strerror if sys.__stdout__ else "it is closed"
            print(f"error: cannot write to standard output: {cause}.", file=sys.stderr)
        sys.stderr.flush()
        if (failure := failure or (errors and errors.failure)) and not ending.code:
            sys.exit(CLOSED_PIPE if isinstance(failure, BrokenPipeError) else UNWRITTEN)
        raise


def _placeholder() -> int:
    """Takes a closed stream's number, which the next file would get. Writing to it fails."""
    return os.open(os.devnull, os.O_RDONLY)


def _watched(name: str, errors: str) -> _Outlet | None:
    stream = getattr(sys, name)
    # A terminal does not fill up, and on Windows it is no plain file.
    if stream and (stream is not getattr(sys, f"__{name}__") or stream.isatty()):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
        return None
    outlet = _Outlet(stream.fileno() if stream else _placeholder(), "w", closefd=False)
    encoding = stream.encoding if stream else "utf-8"
    text = io.TextIOWrapper(io.BufferedWriter(outlet), encoding, errors, line_buffering=True)
    setattr(sys, name, text)
    return outlet
