"""A user's arrays as examples to train on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradrace.api.weights import checked_weights, with_class_weights
from gradrace.problems.arrays import as_features, as_targets, is_sparse
from gradrace.problems.data import Task
from gradrace.problems.problem import Array
from gradrace.problems.supervised import Examples
from gradrace.results.errors import InputError
from gradrace.results.numbered import Numbered


def array_examples(x: Any, y: Any, weight: Any = None, like: Numbered | None = None) -> Examples:
    """A sparse matrix keeps only the columns that it uses, or those of `like`."""
    features = as_features(x)
    count, width = features.shape
    names: Sequence[str] = like or (Numbered.of(features) if is_sparse(features) else ())
    if isinstance(names, Numbered):
        if width != names.width:
            raise InputError(f"training had {names.width:,} features, but this X has {width:,}.")
        features = names.narrowed(features)
    else:
        names = tuple(map(str, getattr(x, "columns", range(width))))
    targets = as_targets(y, count)
    if weight is None:
        return Examples(features, targets, names)
    weights = checked_weights(weight, count)
    if weights.all():
        return Examples(features, targets, names, weights=weights)
    return Examples(
        features[weights > 0], targets[weights > 0], names, weights=weights[weights > 0]
    )


def array_keys(group: Any, time: Any, weight: Any, rows: int) -> Array | None:
    """Each row's group or time as a number, without the rows that weigh nothing."""
    if (given := time if group is None else group) is None:
        return None
    name, values = "time" if group is None else "group", np.asarray(given)
    kept = slice(None) if weight is None else np.asarray(weight, float) > 0
    if values.shape != (rows if weight is None else len(weight),):
        raise InputError(f"for arrays, {name} needs one value for each row.")
    if group is not None and values.dtype.kind == "O":
        values = values.astype(str)
    if group is None and (values.dtype.kind not in "iufMm" or np.isnan(values).any()):
        raise InputError("for arrays, time needs a number or a datetime64 for each row.")
    return np.unique(values[kept], return_inverse=True)[1].astype(np.float64)


def for_training(examples: Examples, task: Task, class_weight: Any) -> Examples:
    """With class weights in the row weights, and the target's logarithm if that is asked."""
    targets, weights = examples.targets, examples.weights
    if class_weight is not None:
        weights = with_class_weights(class_weight, targets, task.classes, weights)
    if task.log_target:
        if targets.dtype.kind == "U" or not targets.min() > 0:
            raise InputError(
                f"--log-target needs a target above 0, unlike {examples.target_name}. "
                "For counts, use --loss poisson."
            )
        targets = np.log(targets, dtype=np.float64)
    return replace(examples, targets=targets, weights=weights)


def in_order_of(training: Examples, other: Examples) -> Examples:
    if list(other.columns) == list(training.columns):
        return other
    if differing := set(other.columns) ^ set(training.columns):
        listed = ", ".join(sorted(differing)[:10])
        raise InputError(f"the validation and training columns differ in: {listed}.")
    order = [other.columns.index(name) for name in training.columns]
    return replace(other, features=np.ascontiguousarray(other.features[:, order]))
