"""Row weights and class weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradrace.problems.problem import Array
from gradrace.problems.supervised import class_codes
from gradrace.results.errors import InputError, suggest
from gradrace.rules.settings import to_number
from gradrace.tables.names import class_key
from gradrace.tables.wording import listed


def checked_weights(given: Any, rows: int, may_be_zero: bool = False) -> Array:
    try:
        weights = np.array(given, np.float64)
    except (TypeError, ValueError):
        weights = np.zeros(0)
    if weights.shape != (rows,):
        raise InputError(f"for arrays, weight needs one number for each of the {rows:,} rows.")
    if not (np.isfinite(weights).all() and weights.min() >= 0):
        raise InputError("each weight must be a finite number from 0 up.")
    if not (may_be_zero or weights.any()):
        raise InputError("every weight is zero.")
    return weights


def with_class_weights(
    given: Any, targets: Array, classes: Sequence[Any] | None, weights: Array | None
) -> Array:
    """`balanced` gives each class the same total weight."""
    if not classes:
        raise InputError("--class-weight needs a target that holds classes.")
    codes = class_codes(targets, classes)
    weights = np.ones(len(codes)) if weights is None else weights
    if isinstance(given, str) and given.lower() == "balanced":
        return np.asarray(weights / np.bincount(codes, weights)[codes])
    if isinstance(given, str):
        given = dict(pair.rpartition("=")[::2] for pair in given.split(","))
    if not isinstance(given, Mapping) or "" in given:
        raise InputError("--class-weight takes balanced, or pairs such as yes=3,no=1.")
    factors = np.ones(len(classes))
    for label, factor in given.items():
        factors[_class_number(label, classes)] = to_number("a class weight", factor)
    if factors.min() <= 0:
        raise InputError("a class weight must be above 0.")
    return np.asarray(weights * factors[codes])


def _class_number(label: Any, classes: Sequence[Any]) -> int:
    """The exact label comes first, since an array may hold both 3.1 and 3.10 as classes."""
    name, names = str(label).strip(), list(map(str, classes))
    if label in classes:
        return classes.index(label)
    if name in names:
        return names.index(name)
    alike = [own for own in names if class_key(own) == class_key(name)]
    if not alike:
        raise InputError(f"--class-weight: there is no class {label}. {suggest(str(label), names)}")
    if len(alike) > 1:
        raise InputError(f"--class-weight: {label} could mean {listed(alike)}. Spell it exactly.")
    return names.index(alike[0])
