"""Reads `--start` and `--bounds`, which give their values by name or in order."""

import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.checks import to_list, to_number
from gradrace.base.errors import InputError, suggest
from gradrace.base.messages import say
from gradrace.notation.tokens import canonical
from gradrace.tracing.intervals import Interval

_NO_LIMIT = ("", "none", "inf", "+inf", "-inf")


class Wording(NamedTuple):
    """The errors that say what the names stand for."""

    unknown_name: str
    wrong_count: str
    unpaired_bounds: str


VARIABLES = Wording(
    "{flag} names {typed!r}, which is no variable. {hint}",
    "--start has {given} value(s), but the formula has {count} variable(s): {names:list}.",
    "bounds need names, as in {first}=0:1, or a (low, high) pair for each of the {count} "
    "variable(s).",
)
PARAMETERS = Wording(
    "{flag} names {typed!r}, which is no parameter. {hint}",
    "--start has {given} value(s), but the formula has {count} parameter(s): {names:list}.",
    "bounds need names, as in {first}=0:1, or a (low, high) pair for each of the {count} "
    "parameter(s).",
)


def names_in(given: Any) -> list[str]:
    """Returns the names that `--start` or `--bounds` gives values for."""
    return [str(name).strip() for name, _ in named_values(given) or ()]


def start_of(given: Any, names: Sequence[str], wording: Wording = VARIABLES) -> Array:
    """Returns the start of each name, which is NaN if none was given."""
    if given is None:
        return np.full(len(names), np.nan)
    if (pairs := named_values(given)) is not None:
        start = dict.fromkeys(names, np.nan)
        for name, value in _by_name("--start", pairs, names, wording).items():
            start[name] = to_number(say("the start of {name}", name=name), value)
        return np.array(list(start.values()))
    values = _parts(given) if isinstance(given, str) else to_list(given)
    if len(values) != len(names):
        raise InputError(wording.wrong_count, given=len(values), count=len(names), names=names)
    subject = say("each value in --start")
    return np.array([to_number(subject, value) for value in values])


def box_of(given: Any, names: Sequence[str], wording: Wording = VARIABLES) -> Interval | None:
    """Returns the bounds of each name. It also takes SciPy's `Bounds`, and its list of pairs."""
    if given is None:
        return None
    if (pairs := named_values(given)) is not None:
        by_name = _by_name("--bounds", pairs, names, wording)
        ranges = [by_name.get(name, (None, None)) for name in names]
    else:
        ranges = _ranges_in_order(given, names)
        if len(ranges) != len(names):
            raise InputError(wording.unpaired_bounds, first=names[0], count=len(names))
    return Interval(*np.transpose(list(map(_range, names, ranges))))


def _ranges_in_order(given: Any, names: Sequence[str]) -> list[Any]:
    """Returns the ranges in bounds without names. In Python, a single one holds for all."""
    if isinstance(given, str):
        return _parts(given)
    try:
        if hasattr(given, "lb"):
            lows, highs, _ = np.broadcast_arrays(given.lb, given.ub, names)
            given = zip(lows, highs, strict=True)
        ranges = list(given)
    except (TypeError, ValueError):
        return []
    return ranges * len(names) if len(ranges) == 1 else ranges


def check_inside(start: Array, box: Interval | None, names: Sequence[str]) -> None:
    """Refuses a start that lies outside its bounds."""
    if box and (outside := (start < box.low) | (start > box.high)).any():
        at = int(outside.argmax())
        raise InputError(
            "--start puts {name} at {value:number}, outside its --bounds.",
            name=names[at],
            value=start[at],
        )


def _parts(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).replace("−", "-").strip("()[] ").split(",")


def named_values(given: Any) -> Iterable[tuple[Any, Any]] | None:
    """Returns the names and their values, or None if the values were given in order."""
    if isinstance(given, str) and any("=" in part for part in _parts(given)):
        return [part.partition("=")[::2] for part in _parts(given)]
    return given.items() if isinstance(given, Mapping) else None


def _by_name(
    flag: str, pairs: Iterable[tuple[Any, Any]], names: Sequence[str], wording: Wording
) -> dict[str, Any]:
    known, values = {canonical(name): name for name in names}, {}
    for_all: dict[str, Any] = {}
    for key, value in pairs:
        typed = str(key).strip()
        # A stands for each of A[first], A[second], ... that is not named itself.
        if family := [one for one in names if one.startswith(f"{typed}[")]:
            for_all |= dict.fromkeys(family, value)
            continue
        if not (name := known.get(canonical(typed))):
            hint = suggest(typed, names)
            raise InputError(wording.unknown_name, flag=flag, typed=typed, hint=hint)
        if name in values:
            raise InputError("{flag} gives {name} twice.", flag=flag, name=name)
        values[name] = value
    return for_all | values


def _range(name: str, given: Any) -> tuple[float, float]:
    ends = given.split(":") if isinstance(given, str) else given
    if np.ndim(np.array(ends, object)) != 1 or len(ends) != 2:
        raise InputError(
            "the bounds of {name} need a low and a high, as in {name}=0:1, {name}=0: or {name}=:1.",
            name=name,
        )
    subject = say("a bound of {name}", name=name)
    low, high = (
        open_end if str(end).strip().lower() in _NO_LIMIT else to_number(subject, end)
        for end, open_end in zip(ends, (-math.inf, math.inf), strict=True)
    )
    if low > high:
        raise InputError("in the bounds of {name}, the low must be at most the high.", name=name)
    return low, high
