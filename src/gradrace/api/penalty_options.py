"""A fit's --l2 and --l1: each is a number, or is left to be chosen."""

from collections.abc import Iterable, Mapping
from typing import Any

from gradrace.base.checks import Range, to_number
from gradrace.base.errors import InputError
from gradrace.fitting.penalties import Wanted

AUTO = "auto"
_MOST_VALUES = 200


def parsed_penalty(flag: str, given: Any) -> float | list[float] | str | None:
    if isinstance(given, str):
        if given.strip().lower() == AUTO:
            return AUTO
        given = given.replace("，", ",").strip("[]() ").split(",")
    if given is None:
        return None
    given = given.tolist() if hasattr(given, "tolist") else given
    values = [to_number(flag, own) for own in (given if isinstance(given, Iterable) else [given])]
    if not 0 < len(values) <= _MOST_VALUES:
        raise InputError(f"{flag} takes auto, or from 1 to {_MOST_VALUES} numbers.")
    for value in values:
        Range(0, 1e30).check(flag, value)
    return values if values[1:] else values[0]


def penalty_options(options: Mapping[str, Any], l2_is_default: bool = False) -> dict[str, Any]:
    """The fixed penalties, which may be None, and the one that is `wanted`.

    Unasked, L2 is chosen for a linear model that is solved, unless it has L1.
    """
    l2, l1 = (parsed_penalty(f"--{name}", options[name]) for name in ("l2", "l1"))
    stepped = options["optimizer"] is not None or options["hidden"] is not None
    if l2 is None or (l2 == AUTO and (l2_is_default or l1)):
        l2 = None if stepped or l1 else AUTO
    open_ones = {name: own for name, own in (("l2", l2), ("l1", l1)) if isinstance(own, list | str)}
    if len(open_ones) > 1:
        raise InputError("only one of --l2 and --l1 can be chosen. Give the other one number.")
    fixed = {"l2": l2, "l1": l1, "wanted": None}
    for name, own in open_ones.items():
        if options["hidden"] is not None:
            raise InputError(f"a network takes one number for --{name}.")
        values = tuple(own) if isinstance(own, list) else ()
        wanted = Wanted("l2" if name == "l2" else "l1", values, stepped)
        # With too few rows to choose from, the middle of a list serves.
        return fixed | {
            name: sorted(values)[len(values) // 2] if values else None,
            "wanted": wanted,
        }
    return fixed
