"""Reads and checks numbers, lists and `name:key=value`, as users give them."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gradrace.base.errors import InputError

MOST_RUNS = 200_000


@dataclass(frozen=True)
class Range:
    """The numbers that a setting allows. The lowest is always among them."""

    low: float = -math.inf
    high: float = math.inf
    high_allowed: bool = True
    whole: bool = False

    def check(self, name: str, value: float) -> None:
        """Raises an error that names the setting, if the value is not allowed."""
        if self.whole and value % 1:
            template = "{name} must be a whole number, not {value:g}."
        elif value < self.low:
            template = "{name} must be at least {low:g}, not {value:g}."
        elif self.high_allowed and value > self.high:
            template = "{name} must be at most {high:g}, not {value:g}."
        elif not self.high_allowed and value >= self.high:
            template = "{name} must be below {high:g}, not {value:g}."
        else:
            return
        raise InputError(template, name=name, value=value, low=self.low, high=self.high)


def to_number(name: str, value: object) -> float:
    """Returns a finite number from a number or its text. An error calls it `name`."""
    try:
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise ValueError
        number = float(value)
    except (ValueError, OverflowError):
        raise InputError(
            "{name} must be a number, not {value!r}.", name=name, value=value
        ) from None
    if not math.isfinite(number):
        raise InputError("{name} must be a finite number, not {value}.", name=name, value=value)
    return number


def to_whole_number(name: str, value: object, low: int = 1, high: int = 10**12) -> int:
    """Returns a whole number from `low` to `high`, from a number or its text."""
    number = to_number(name, value)
    whole = int(value) if isinstance(value, numbers.Integral) else int(number)
    if not number.is_integer() or not low <= whole <= high:
        raise InputError(
            "{name} must be a whole number from {low} to {high:,}, not {value}.",
            name=name,
            low=low,
            high=high,
            value=value,
        )
    return whole


def to_list(given: Any) -> list[Any]:
    """Returns the items of a sequence, an array or text with commas, or else the one value."""
    if isinstance(given, str):
        return [item.strip() for item in given.replace("，", ",").strip("[]() ").split(",")]
    return as_items(given.tolist() if hasattr(given, "tolist") else given)


def as_items(given: Any) -> list[Any]:
    """Returns the items of an iterable, or else the one value. Text counts as one item."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def check_run_count(count: int) -> None:
    """Refuses a race that has too many runs."""
    if count > MOST_RUNS:
        raise InputError(
            "this race has {count:,} runs; the limit is {most:,}. "
            "Name fewer optimizers, settings, rates or seeds.",
            count=count,
            most=MOST_RUNS,
        )


def parse_spec(spec: str) -> tuple[str, dict[str, object]]:
    """Returns the name and the settings in text such as adam:beta1=0.8."""
    name, *pairs = spec.split(":")
    settings: dict[str, object] = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        key = key.lower().replace("-", "_")
        if not (key and equals and value):
            raise InputError(
                "in {spec!r}, write each setting as key=value, as in adam:beta1=0.8.", spec=spec
            )
        if key in settings:
            raise InputError("{spec!r} sets {key} twice.", spec=spec, key=key)
        settings[key] = value
    return name.strip(), settings
