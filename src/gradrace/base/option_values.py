"""Turns what a user gave for an option into the value to work with, or refuses it.

Each function takes the option's flag, for its message, and the value as it was given.
"""

import math
import re
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from gradrace.base.checks import Range, as_items, to_list, to_number, to_whole_number
from gradrace.base.errors import InputError, suggest

# One strength, a list to choose from, or AUTO.
Penalty: TypeAlias = float | list[float] | str

AUTO = "auto"
VIEWS = ("paths", "surface", "loss", "rates", "settings", "step", "frequency")
_MOST_PENALTIES = 200
_DURATION = r"(\d*\.?\d+) *(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?) *"
_NAMED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "spaces": " "}
_NAMED_DELIMITERS |= {"comma": ",", "semicolon": ";", "pipe": "|"}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def whole(low: int, high: int) -> Callable[[str, Any], int]:
    """Returns the check of a whole number from `low` to `high`."""
    return partial(to_whole_number, low=low, high=high)


def switch(name: str, given: Any) -> bool:
    """Returns a truth value. Only Python can give anything else, so the error names the keyword."""
    if getattr(given, "ndim", 0) or given not in (True, False):
        raise InputError("{name} takes True or False, not {given!r}.", name=name, given=given)
    return bool(given)


def size(flag: str, given: Any) -> float:
    """Returns a number from 0 up."""
    value = to_number(flag, given)
    Range(0, 1e30).check(flag, value)
    return value


def penalty(flag: str, given: Any) -> Penalty:
    """Returns one strength, several, or AUTO."""
    if isinstance(given, str) and given.strip().lower() == AUTO:
        return AUTO
    sizes = [size(flag, each) for each in to_list(given)]
    if not 0 < len(sizes) <= _MOST_PENALTIES:
        raise InputError(
            "{flag} takes auto, or from 1 to {most} numbers.", flag=flag, most=_MOST_PENALTIES
        )
    return sizes if sizes[1:] else sizes[0]


class Allowance(NamedTuple):
    """What a network's race may spend, over all its runs."""

    trainings: float = math.inf
    seconds: float = math.inf


def allowance(flag: str, given: Any) -> Allowance:
    """Returns a number of trainings, or a time."""
    text = f"{given.total_seconds()}s" if isinstance(given, timedelta) else str(given).lower()
    if re.fullmatch(f"(?:{_DURATION})+", text := text.strip()):
        seconds = sum(float(size) * _SECONDS[unit[0]] for size, unit in re.findall(_DURATION, text))
        if seconds > 0:
            return Allowance(seconds=seconds)
    elif re.fullmatch(r"\d+\.?\d*", text) and float(text) >= 1:
        return Allowance(float(text))
    raise InputError(
        "{flag} takes a number of trainings from 1, or a time such as 90s, 20min or 2h, "
        "not {given!r}.",
        flag=flag,
        given=given,
    )


def columns(_: str, given: Any) -> list[str | int]:
    """Returns names or positions, which a text separates by commas."""
    if isinstance(given, str):
        return [name for name in given.replace("，", ",").split(",") if name.strip()]
    return as_items(given)


def words(_: str, given: Any) -> tuple[str, ...]:
    """Returns one word or several, as a tuple."""
    return tuple(map(str, as_items(given)))


def text(_: str, given: Any) -> str:
    """Returns the value as text."""
    return str(given)


def formulas(flag: str, given: Any) -> str | list[str]:
    """Returns one formula, or a list of several."""
    if not (texts := list(map(str, as_items(given)))):
        raise InputError("{flag} needs at least one formula.", flag=flag)
    return texts if texts[1:] else texts[0]


def scale(flag: str, given: Any) -> str:
    """Returns the scale of an axis."""
    if (name := str(given).strip().lower()) not in ("linear", "log"):
        raise InputError("{flag} takes linear or log, not {given!r}.", flag=flag, given=given)
    return name


def lower(_: str, given: Any) -> str:
    """Returns the text in lower case."""
    return str(given).lower()


def model(flag: str, given: Any) -> str:
    """Returns the kind of model that a fit is to give."""
    if (name := str(given).strip().lower()) not in ("linear", "best"):
        raise InputError(
            "{flag} takes linear or best, not {given!r}. For one plain network, give "
            "--hidden 64,32.",
            flag=flag,
            given=given,
        )
    return name


def delimiter(flag: str, given: Any) -> str:
    """Returns the character, which for any run of spaces and tabs is one space."""
    character = _NAMED_DELIMITERS.get(str(given).lower(), str(given))
    if len(character) != 1 or character in '"\r\n.+-' or character.isalnum():
        raise InputError(
            "{flag} {given!r} cannot separate columns. "
            "Give one character such as ';', or tab, or space.",
            flag=flag,
            given=given,
        )
    return character


def decimal_mark(flag: str, given: Any) -> str:
    if given not in (".", ","):
        raise InputError("{flag} takes . or , and not {given!r}.", flag=flag, given=given)
    return str(given)


def header_line(flag: str, given: Any) -> int | Literal["none"]:
    typed = str(given).strip().lower()
    if typed == "none":
        return "none"
    if not (typed.isdecimal() and len(typed) < 12 and int(typed) >= 1):
        raise InputError(
            "{flag} takes a line number from 1, or none, not {given!r}.", flag=flag, given=given
        )
    return int(typed)


def date_order(flag: str, given: Any) -> str:
    order = str(given).lower()
    if order not in ("dmy", "mdy", "ymd"):
        raise InputError("{flag} takes dmy, mdy or ymd, and not {order!r}.", flag=flag, order=order)
    return order


def view(_: str, given: Any) -> str:
    if (name := str(given).lower()) not in VIEWS:
        raise InputError("unknown view {view!r}. {hint}", view=name, hint=suggest(name, VIEWS))
    return name


def pair(flag: str, given: Any) -> list[Any]:
    if len(items := to_list(given)) != 2:
        raise InputError("{flag} takes two values with a comma between them.", flag=flag)
    return items


def limits(flag: str, given: Any) -> tuple[float, float]:
    """Returns a low and a high end."""
    low, high = (to_number(flag, value) for value in pair(flag, given))
    if not (low < high and high - low < 1e300):
        raise InputError("{flag} must go from a lower value to a higher one.", flag=flag)
    return low, high


def axes(flag: str, given: Any) -> tuple[str, str]:
    """Returns two different names."""
    first, second = (str(name).strip() for name in pair(flag, given))
    if first == second:
        raise InputError("{flag} names {name} twice.", flag=flag, name=first)
    return first, second
