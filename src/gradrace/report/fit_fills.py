"""Describes what a linear model needs besides its coefficients to make a prediction."""

from collections.abc import Sequence
from typing import Any

from gradrace.base.arrays import Array
from gradrace.models.predictor import Predictor
from gradrace.tables.columns.dates import DAY, YEAR
from gradrace.tables.columns.encoding import PERIODS, ColumnEncoding, first_features
from gradrace.tables.columns.levels import POOLED_LEVEL


def by_class(outputs: Sequence[Any], classes: Sequence[Any] | None) -> Any:
    """Returns a single output's value as it is, and those of several by their classes."""
    return outputs[0] if len(outputs) == 1 else dict(zip(classes or (), outputs, strict=True))


def fills_summary(
    model: Predictor, columns: Sequence[ColumnEncoding], features: Sequence[str]
) -> dict[str, Any]:
    """Returns the link, how each column becomes features, and the limits that those are clipped to.

    Nothing is listed for each level or term, since there may be millions of those.
    """
    described, measured = {}, [] if columns else list(range(len(features)))
    firsts = first_features(columns)
    for column, first, end in zip(columns, firsts, firsts[1:], strict=False):
        details = _details(column, model.slopes[:, first:end], model.classes)
        described[column.name] = {"kind": column.kind, **details}
        if column.kind in ("number", "date"):
            measured += range(first, end)
    limits = None
    if model.limits is not None:
        limits = {features[at]: model.limits[:, at].tolist() for at in measured}
    return {"link": _link(model), "columns": described, "limits": limits}


def _link(model: Predictor) -> str:
    if model.classes:
        return "logit" if len(model.slopes) == 1 else "softmax"
    return "log" if model.exponential else "identity"


def _details(
    column: ColumnEncoding, slopes: Array, classes: Sequence[Any] | None
) -> dict[str, Any]:
    """Returns what one column's cells are worth where its coefficients do not say."""
    if column.kind == "number":
        return {"fill": column.fills[0], "unit": column.form, "zero_is_blank": column.zero_is_blank}
    if column.kind == "date":
        parts = {
            part: {"formula": _date_formula(part), "fill": fill}
            for part, fill in zip(column.parts, column.fills, strict=True)
        }
        return {**column.calendar._asdict(), "parts": parts}
    if column.kind == "category":
        unseen = slopes @ column.fills
        if POOLED_LEVEL in column.parts:
            unseen = slopes[:, column.parts.index(POOLED_LEVEL)]
        return {"unseen": by_class(unseen.tolist(), classes)}
    return {"terms": column.width}


def _date_formula(part: str) -> str:
    """Returns `date_part` as an expression in Python, of the seconds since 1970."""
    if part == "days":
        return f"seconds / {DAY}"
    if part == "hours":
        return f"(seconds if abs(seconds) < {YEAR:.0f} else seconds % {DAY}) / 3600"
    cycle, wave = part.split()
    seconds = f"(seconds // {DAY} * {DAY})" if cycle == "week" else "seconds"
    return f"{wave}(2 * pi * ({seconds} % {PERIODS[cycle]:.0f}) / {PERIODS[cycle]:.0f})"
