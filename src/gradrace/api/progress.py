"""A progress line on standard error, on a terminal only."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gradrace.racing.contest import Progress

_QUIET_SECONDS = 0.7
_BAR = 30
_WIDTH = 70


@contextmanager
def progress_line() -> Iterator[Progress | None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    began, shown = time.monotonic(), False

    def show(extension: int, share: float) -> None:
        nonlocal shown
        seconds = time.monotonic() - began
        if seconds > _QUIET_SECONDS:
            shown = True
            stage = f"more rates ({extension})" if extension else "racing"
            line = f"{stage} [{'#' * int(share * _BAR):{_BAR}}] {share:4.0%}  {seconds:.0f} s"
            print(f"\r{line:{_WIDTH}}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if shown:
            print(f"\r{'':{_WIDTH}}\r", end="", file=sys.stderr, flush=True)
