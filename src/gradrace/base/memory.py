"""How much memory a job may use."""

import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from gradrace.base.errors import InputError

LEAST_BUDGET = 10**5
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([kmgt]?)(i?)b?")


@cache
def machine_memory() -> int:
    """Returns the machine's memory or, if that is lower, its container's limit."""
    return min([_physical_memory(), *container_limits(Path("/"))])


def _physical_memory() -> int:
    if "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ()):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # It is slow to load, and only Windows needs it.
    import psutil

    return int(psutil.virtual_memory().total)


def container_limits(root: Path) -> list[int]:
    """Returns the memory limits of the control groups that this process is in."""
    limits = []
    groups, listing = root / "sys/fs/cgroup", root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        innermost = Path(line.split(":", 2)[2].lstrip("/"))
        for group in (innermost, *innermost.parents):
            v2, v1 = groups / group, groups / "memory" / group
            for file in (v2 / "memory.max", v1 / "memory.limit_in_bytes"):
                if file.is_file() and (text := file.read_text().strip()).isdecimal():
                    limits.append(int(text))
    return limits


def memory_budget(given: Any) -> int:
    """Returns the budget in bytes, from a size such as 1GB, or else half of what there is."""
    if given is None:
        return machine_memory() // 2
    if not (match := _SIZE.fullmatch(str(given).strip().lower())):
        raise InputError("--memory takes a size such as 500MB or 2GB, not {given!r}.", given=given)
    amount, prefix, is_binary = match.groups()
    unit = 1024 ** list(_UNITS).index(prefix) if is_binary else _UNITS[prefix]
    # Hundreds of digits would overflow a float.
    size = int(float(amount[:30]) * unit)
    if size < LEAST_BUDGET:
        raise InputError(
            "--memory {given} is too little. Give a unit, as in 500MB or 2GB.", given=given
        )
    return size


def in_bytes(size: float) -> str:
    """Returns a size as text, such as 1.5 GB."""
    unit = max((name for name, value in _UNITS.items() if value <= size), key=_UNITS.__getitem__)
    return f"{size / _UNITS[unit]:.3g} {unit.upper()}B"
