"""Takes a fitted sum apart, so that a figure can show each peak or each decay."""

from collections.abc import Iterator

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve
from gradrace.tracing.program import Program
from gradrace.tracing.value import Value


def separate_terms(
    curve: Curve, point: Array, columns: Array
) -> tuple[Array, list[tuple[list[int], Array]]]:
    """Returns the baseline, and the parameters and the values of each term that has a shape.

    A term has a shape if it depends on a column and on a parameter that is not linear. All the
    others add up to the baseline.
    """
    baseline, terms = np.zeros(columns.shape[1]), []
    for sign, term in _summands(curve.value):
        program = Program.record({"0": term})
        values = sign * curve.by_row(program, point, columns)[0]
        places = sorted(int(name[1:]) for name in program.inputs if name[0] == "p")
        has_column = len(places) < len(program.inputs)
        if has_column and set(places) & set(curve.others) and np.nan_to_num(values).any():
            terms.append((places, values))
        else:
            baseline += values
    return baseline, terms


def _summands(whole: Value) -> Iterator[tuple[int, Value]]:
    """Yields the terms of a sum from left to right, each with its sign."""
    pending = [(1, whole)]
    while pending:
        sign, value = pending.pop()
        if value.op in ("add", "subtract"):
            first, second = value.args
            pending += [(sign if value.op == "add" else -sign, second), (sign, first)]
        else:
            yield sign, value
