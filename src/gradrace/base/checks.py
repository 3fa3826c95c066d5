"""Numbers, lists and `name:key=value` as users give them."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gradrace.base.errors import InputError

MOST_RUNS = 200_000


@dataclass(frozen=True)
class Range:
    low: float = -math.inf
    high: float = math.inf
    high_allowed: bool = True
    whole: bool = False

    def check(self, name: str, value: float) -> None:
        if self.whole and value % 1:
            raise InputError(f"{name} must be a whole number, not {value:g}.")
        if value < self.low:
            raise InputError(f"{name} must be at least {self.low:g}, not {value:g}.")
        if value > self.high or (value == self.high and not self.high_allowed):
            bound = "at most" if self.high_allowed else "below"
            raise InputError(f"{name} must be {bound} {self.high:g}, not {value:g}.")


def to_number(name: str, value: object) -> float:
    """A finite number from a number or from its text."""
    try:
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise ValueError
        number = float(value)
    except (ValueError, OverflowError):
        raise InputError(f"{name} must be a number, not {value!r}.") from None
    if not math.isfinite(number):
        raise InputError(f"{name} must be a finite number, not {value}.")
    return number


def to_whole_number(name: str, value: object, low: int = 1, high: int = 10**12) -> int:
    number = to_number(name, value)
    whole = int(value) if isinstance(value, numbers.Integral) else int(number)
    if not number.is_integer() or not low <= whole <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value}.")
    return whole


def to_list(given: Any) -> list[Any]:
    """The items of a sequence, an array or text with commas, or else the one value."""
    if isinstance(given, str):
        return [item.strip() for item in given.replace("，", ",").strip("[]() ").split(",")]
    return as_items(given.tolist() if hasattr(given, "tolist") else given)


def as_items(given: Any) -> list[Any]:
    """The items of an iterable, or else the one value. Text counts as one item."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def check_run_count(count: int) -> None:
    if count > MOST_RUNS:
        raise InputError(
            f"this race has {count:,} runs; the limit is {MOST_RUNS:,}. "
            "Name fewer optimizers, settings, rates or seeds."
        )


def parse_spec(spec: str) -> tuple[str, dict[str, object]]:
    name, *pairs = spec.split(":")
    settings: dict[str, object] = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        key = key.lower().replace("-", "_")
        if not (key and equals and value):
            raise InputError(f"in {spec!r}, write each setting as key=value, as in adam:beta1=0.8.")
        if key in settings:
            raise InputError(f"{spec!r} sets {key} twice.")
        settings[key] = value
    return name.strip(), settings
