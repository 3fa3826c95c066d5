"""Numbers and lists as they appear in sentences and in JSON."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

MOST_LISTED = 16


def number(value: float, digits: int = 6) -> str:
    """1e-5 rather than 1e-05, and 200 rather than 2e+02."""
    mantissa, _, exponent = (text := f"{value + 0.0:.{digits}g}").partition("e")
    if exponent and 0 < int(exponent) < 6:
        return f"{float(text):.0f}"
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def strict(value: Any) -> Any:
    """JSON values, with None for a number that is not finite."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def counted(count: int, noun: str) -> str:
    """The noun is given in the plural."""
    return f"{count:,} {noun}" if count != 1 else f"1 {noun.removesuffix('s')}"


def listed(names: Sequence[str], values: Iterable[float] | None = None) -> str:
    items = names
    if values is not None:
        items = [f"{name} = {number(value)}" for name, value in zip(names, values, strict=True)]
    return ", ".join(items[:MOST_LISTED]) + (", ..." if items[MOST_LISTED:] else "")
