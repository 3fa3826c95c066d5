"""Turns a user's arrays and weights into examples to train on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradrace.base.arrays import Array, Numbered, is_sparse
from gradrace.base.checks import to_number
from gradrace.base.errors import InputError, suggest
from gradrace.base.messages import say
from gradrace.options import Options
from gradrace.problems.data import Task
from gradrace.problems.supervised import Examples, class_codes
from gradrace.rows.arrays import as_features, as_targets
from gradrace.tables.names import class_key


def array_examples(
    x: Any, y: Any, weight: Any = None, count: Any = None, like: Numbered | None = None
) -> Examples:
    """Returns the rows that weigh anything.

    A sparse matrix keeps only the columns that it uses, or those of `like`.
    """
    features = as_features(x)
    rows, width = features.shape
    names: Sequence[str] = like or (Numbered.of(features) if is_sparse(features) else ())
    if isinstance(names, Numbered):
        if width != names.width:
            raise InputError(
                "training had {known:,} features, but this X has {width:,}.",
                known=names.width,
                width=width,
            )
        features = names.narrowed(features)
    else:
        names = tuple(map(str, getattr(x, "columns", range(width))))
    targets = as_targets(y, rows)
    weights, counts = _array_weights(weight, count, rows)
    if weights is None or weights.all():
        return Examples(features, targets, names, weights=weights, counts=counts)
    kept = weights > 0
    counts = None if counts is None else counts[kept]
    return Examples(features[kept], targets[kept], names, weights=weights[kept], counts=counts)


def _array_weights(weight: Any, count: Any, rows: int) -> tuple[Array | None, Array | None]:
    """Returns what each row weighs in the loss, and its count, which is a factor of that."""
    weights = None if weight is None else checked_weights(weight, rows)
    if count is None:
        return weights, None
    counts = checked_weights(count, rows, name="count")
    return counts if weights is None else checked_weights(weights * counts, rows), counts


def array_keys(options: Options, rows: int) -> Array | None:
    """Returns each row's group or time as a number, without the rows that weigh nothing."""
    group = options.group
    if (given := options.time if group is None else group) is None:
        return None
    name, values = "time" if group is None else "group", np.asarray(given)
    factors = [
        np.asarray(each, float) for each in (options.weight, options.count) if each is not None
    ]
    kept = np.prod(factors, axis=0) > 0 if factors else np.ones(rows, bool)
    if values.shape != kept.shape:
        raise InputError("for arrays, {option} needs one value for each row.", option=name)
    if group is not None and values.dtype.kind == "O":
        values = values.astype(str)
    if group is None and (values.dtype.kind not in "iufMm" or np.isnan(values).any()):
        raise InputError("for arrays, time needs a number or a datetime64 for each row.")
    return np.unique(values[kept], return_inverse=True)[1].astype(np.float64)


def for_training(examples: Examples, task: Task, class_weight: Any) -> Examples:
    """Returns the examples with class weights in their weights, and the target as trained on."""
    targets, weights = examples.targets, examples.weights
    # A class has no precision, so its weight is a number of trials, each an observation.
    counts = weights if task.classes else examples.counts
    if class_weight is not None:
        weights = with_class_weights(class_weight, targets, task.classes, weights)
    if targets.dtype.kind != "U":
        task.loss.check_targets(targets, examples.target_name)
    if task.log_target:
        if targets.dtype.kind == "U" or not targets.min() > 0:
            raise InputError(
                "--log-target needs a target above 0, unlike {target}. "
                "For counts, use --loss poisson.",
                target=examples.target_name,
            )
        targets = np.log(targets, dtype=np.float64)
    return replace(examples, targets=targets, weights=weights, counts=counts)


def in_order_of(training: Examples, other: Examples) -> Examples:
    """Returns the other examples with their columns in the order of training."""
    if list(other.columns) == list(training.columns):
        return other
    if differing := set(other.columns) ^ set(training.columns):
        listed = ", ".join(sorted(differing)[:10])
        raise InputError(
            "the validation and training columns differ in: {columns}.", columns=listed
        )
    order = [other.columns.index(name) for name in training.columns]
    return replace(other, features=np.ascontiguousarray(other.features[:, order]))


def checked_weights(
    given: Any, rows: int, may_be_zero: bool = False, name: str = "weight"
) -> Array:
    """Returns a number from 0 up for each row. `name` is the option that gave them."""
    try:
        weights = np.array(given, np.float64)
    except (TypeError, ValueError):
        weights = np.zeros(0)
    if weights.shape != (rows,):
        raise InputError(
            "for arrays, {option} needs one number for each of the {rows:,} rows.",
            option=name,
            rows=rows,
        )
    if not (np.isfinite(weights).all() and weights.min() >= 0):
        raise InputError("each {option} must be a finite number from 0 up.", option=name)
    if not (may_be_zero or weights.any()):
        raise InputError("every {option} is zero.", option=name)
    return weights


def with_class_weights(
    given: Any, targets: Array, classes: Sequence[Any] | None, weights: Array | None
) -> Array:
    """Returns each row's weight times its class's. `balanced` gives all classes one total."""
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
        factors[_class_number(label, classes)] = to_number(say("a class weight"), factor)
    if factors.min() <= 0:
        raise InputError("a class weight must be above 0.")
    return np.asarray(weights * factors[codes])


def _class_number(label: Any, classes: Sequence[Any]) -> int:
    """Returns the place of the class that a label names.

    An exact match comes first, since an array may hold both 3.1 and 3.10 as classes.
    """
    name, names = str(label).strip(), list(map(str, classes))
    if label in classes:
        return classes.index(label)
    if name in names:
        return names.index(name)
    alike = [known for known in names if class_key(known) == class_key(name)]
    if not alike:
        raise InputError(
            "--class-weight: there is no class {label}. {hint}",
            label=label,
            hint=suggest(str(label), names),
        )
    if len(alike) > 1:
        raise InputError(
            "--class-weight: {label} could mean {classes:quoted}. Spell it exactly.",
            label=label,
            classes=alike,
        )
    return names.index(alike[0])
