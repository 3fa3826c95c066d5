"""Temporary files that name their process, so that another can remove them if it is killed."""

import os
import platform
import re
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

_OWNER = re.compile(r"gradrace-(?P<machine>[0-9a-f]{8})-(?P<process>\d{1,10})-")
# Another machine's processes cannot be seen, so its files go by their age.
_STALE_SECONDS = 7 * 24 * 3600


def owned_name() -> str:
    return f"gradrace-{_machine()}-{os.getpid()}-{uuid.uuid4().hex}"


def remove_leftovers(folder: Path, pattern: str) -> None:
    with suppress(OSError):
        for path in folder.glob(pattern):
            with suppress(OSError):
                if _is_left_over(path):
                    path.unlink()


def _is_left_over(path: Path) -> bool:
    import psutil

    # Version 0.3.0 named no owner.
    if not (owner := _OWNER.search(path.name)):
        return True
    if owner["machine"] == _machine():
        return not psutil.pid_exists(int(owner["process"]))
    return time.time() - path.stat().st_mtime > _STALE_SECONDS


def _machine() -> str:
    """Containers may share a host's name, and still count their processes apart."""
    counting = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return f"{zlib.crc32(os.fsencode(platform.node() + counting)):08x}"
