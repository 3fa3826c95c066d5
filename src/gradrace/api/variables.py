"""`--start` and `--bounds`, by name or in order."""

import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.checks import to_list, to_number
from gradrace.base.errors import InputError, suggest
from gradrace.base.wording import listed, number
from gradrace.notation.tokens import canonical
from gradrace.tracing.intervals import Interval

_NO_LIMIT = ("", "none", "inf", "+inf", "-inf")


def names_in(given: Any) -> list[str]:
    return [str(name).strip() for name, _ in _pairs(given) or ()]


def start_of(given: Any, names: Sequence[str], what: str = "variable") -> Array:
    """NaN for a name that it leaves out."""
    if given is None:
        return np.full(len(names), np.nan)
    if (pairs := _pairs(given)) is not None:
        values = _by_name("--start", pairs, names, what)
        found = {name: to_number(f"the start of {name}", value) for name, value in values.items()}
        return np.array([found.get(name, np.nan) for name in names])
    if len(listing := _parts(given) if isinstance(given, str) else to_list(given)) != len(names):
        raise InputError(
            f"--start has {len(listing)} value(s), but the formula has {len(names)} "
            f"{what}(s): {listed(names)}."
        )
    return np.array([to_number("each value in --start", value) for value in listing])


def box_of(given: Any, names: Sequence[str], what: str = "variable") -> Interval | None:
    """Also takes SciPy's `Bounds`, and its list of pairs."""
    if given is None:
        return None
    if (pairs := _pairs(given)) is not None:
        by_name = _by_name("--bounds", pairs, names, what)
        ranges = [by_name.get(name, (None, None)) for name in names]
    else:
        try:
            if hasattr(given, "lb"):
                given = zip(*np.broadcast_arrays(given.lb, given.ub, names)[:2], strict=True)
            ranges = _parts(given) if isinstance(given, str) else list(given)
        except (TypeError, ValueError):
            ranges = []
        if len(ranges) not in (1 if not isinstance(given, str) else len(names), len(names)):
            raise InputError(
                f"bounds need names, as in {names[0]}=0:1, or a (low, high) pair for each of the "
                f"{len(names)} {what}(s)."
            )
    ends = [_range(name, ranges[at % len(ranges)]) for at, name in enumerate(names)]
    return Interval(*np.transpose(ends))


def check_inside(start: Array, box: Interval | None, names: Sequence[str]) -> None:
    if box and (outside := (start < box.low) | (start > box.high)).any():
        at = int(outside.argmax())
        raise InputError(f"--start puts {names[at]} at {number(start[at])}, outside its --bounds.")


def _parts(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).replace("−", "-").strip("()[] ").split(",")


def _pairs(given: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(given, str) and any("=" in part for part in _parts(given)):
        return [part.partition("=")[::2] for part in _parts(given)]
    return given.items() if isinstance(given, Mapping) else None


def _by_name(
    flag: str, pairs: Iterable[tuple[Any, Any]], names: Sequence[str], what: str
) -> dict[str, Any]:
    known, values = {canonical(name): name for name in names}, {}
    for key, value in pairs:
        if not (name := known.get(canonical(typed := str(key).strip()))):
            raise InputError(f"{flag} names {typed!r}, which is no {what}. {suggest(typed, names)}")
        if name in values:
            raise InputError(f"{flag} gives {name} twice.")
        values[name] = value
    return values


def _range(name: str, given: Any) -> tuple[float, float]:
    ends = given.split(":") if isinstance(given, str) else given
    if np.ndim(np.array(ends, object)) != 1 or len(ends) != 2:
        raise InputError(
            f"the bounds of {name} need a low and a high, as in {name}=0:1, {name}=0: or {name}=:1."
        )
    low, high = (
        open_end if str(end).strip().lower() in _NO_LIMIT else to_number(f"a bound of {name}", end)
        for end, open_end in zip(ends, (-math.inf, math.inf), strict=True)
    )
    if low > high:
        raise InputError(f"in the bounds of {name}, the low must be at most the high.")
    return low, high
