"""Row weights and class weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradrace.problems.problem import Array
from gradrace.problems.supervised import class_codes
from gradrace.results.errors import InputError, suggest
from gradrace.rules.settings import to_number
from gradrace.tables.names import class_key


def checked_weights(given: Any, rows: int) -> Array:
    try:
        weights = np.array(given, np.float64)
    except (TypeError, ValueError):
        weights = np.zeros(0)
    if weights.shape != (rows,):
        raise InputError(f"for arrays, weight needs one number for each of the {rows:,} rows.")
    if not (np.isfinite(weights).all() and weights.min() >= 0):
        raise InputError("each weight must be a finite number from 0 up.")
    if not weights.any():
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
    names = [class_key(str(label)) for label in classes]
    for label, factor in given.items():
        name = class_key(str(classes[classes.index(label)] if label in classes else label).strip())
        if name not in names:
            hint = suggest(str(label), map(str, classes))
            raise InputError(f"--class-weight: there is no class {label}. {hint}")
        factors[names.index(name)] = to_number("a class weight", factor)
    if factors.min() <= 0:
        raise InputError("a class weight must be above 0.")
    return np.asarray(weights * factors[codes])
