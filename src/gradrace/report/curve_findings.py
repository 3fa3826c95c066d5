"""What a user should know about a fitted formula, beyond its values and its verdict."""

from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import numpy as np

from gradrace.base.wording import joined, listed, number
from gradrace.curves.checks import inspect
from gradrace.curves.least_squares import with_box
from gradrace.curves.levenberg_marquardt import descend
from gradrace.curves.patterns import FEWEST_FOR_A_PATTERN, follow_a_pattern
from gradrace.curves.search import is_same
from gradrace.curves.solution import UNEQUAL, Shifted, row_lengths, sandwich
from gradrace.fitting.curves import CurveData
from gradrace.notation.equation import spelled, with_column_as


def findings(data: CurveData, summary: Mapping[str, Any]) -> Iterator[str]:
    solution = data.solution
    if solution.shifted:
        yield from _on_origin(data, solution.shifted)
        if not solution.end.is_minimum:
            # Whatever else is odd about this fit follows from the origin.
            return
    yield from _on_parameters(data, summary)
    yield from _on_residuals(data)
    yield from _on_other_fits(data, summary)
    if not summary["degrees_of_freedom"]:
        yield "There are no more rows than parameters, so the errors cannot be estimated."


def _on_origin(data: CurveData, shifted: Shifted) -> Iterator[str]:
    equation, better = data.equation, shifted.solution
    column = equation.columns[shifted.column]
    origin = repr(abs(shifted.origin)).removesuffix(".0")
    difference = f"{spelled(column)} {'-' if shifted.origin > 0 else '+'} {origin}"
    if names := list(compress(equation.parameters, shifted.overflowing)):
        yield f"{joined(names)} cannot be held in a float, because {column} lies so far from 0."
    values = ", ".join(
        f"{name} = {number(value, 5)}"
        for name, value in zip(equation.parameters, better.end.point, strict=True)
    )
    yield (
        f"Write {difference} in place of {spelled(column)}. That was tried, and gives {values}, "
        f"with a residual sum of {number(better.rss)}. The formula is then:"
    )
    yield with_column_as(equation, column, f"({difference})")


def _on_parameters(data: CurveData, summary: Mapping[str, Any]) -> Iterator[str]:
    params, end = summary["params"], data.solution.end
    if names := summary["runaway"]:
        yield (
            f"The fit does not get worse on the way to infinity for {joined(names)}, so the "
            "values shown are only where the search stopped."
        )
    is_idle = ~data.curve.slopes_at(end.point, data.solution.found.rows.columns).any(axis=1)
    if idle := list(compress(params, is_idle & end.undetermined)):
        yield (
            f"A small change in {joined(idle)} moves no row's value, as where a step lies between "
            "two rows, so no error can be given."
        )
    if names := [name for name in summary["undetermined"] if name not in idle]:
        yield f"Other values give the same curve, so these are not determined: {listed(names)}."
        if bounds := _bounds_that_determine(data, names):
            yield f"With --bounds {bounds}, the fit is as good, and the rest is determined."
    fixed = set(compress(params, np.equal(*data.curve.box)))
    if names := [name for name in summary["on_bound"] if name not in fixed]:
        places = listed(names, [params[name] for name in names])
        yield f"On a bound, and so without an error: {places}. The fit would be better beyond it."


def _bounds_that_determine(data: CurveData, names: list[str]) -> str | None:
    """Fixes parameters at round values until the rest are determined, if that loses no fit."""
    rows, point, curve = data.solution.found.rows, data.solution.end.point, data.curve
    misfit, fixed = float(curve.misfits(point[None], rows)[0]), list[str]()
    for name in names:
        place = data.equation.parameters.index(name)
        low, high = np.array(curve.box)
        value = float(np.clip(float(f"{point[place]:.3g}"), low[place], high[place]))
        low[place] = high[place] = value
        held = with_box(curve, low, high)
        fits = descend(held, rows, point.clip(low, high)[None], 100, 1e-13)
        if not is_same(fits.misfits, misfit, rows)[0]:
            continue
        end = inspect(held, rows, fits.points[0])
        if end.rank < data.solution.end.rank:
            continue
        curve, point = held, end.point
        fixed.append(f"{name}={value!r}:{value!r}")
        if not end.undetermined.any():
            return ",".join(fixed)
    return None


def _on_residuals(data: CurveData) -> Iterator[str]:
    solution, few = data.solution, data.solution.found.rows
    if follow_a_pattern(data.curve, few, solution.end.point):
        yield (
            "The residuals follow a pattern, so the formula does not describe all of the data, "
            "and the errors are too small. --report draws them."
        )
        return
    is_exact = not solution.rss**0.5 > 1e-9 * data.sample.size
    if solution.delta or is_exact or len(few) < FEWEST_FOR_A_PATTERN:
        return
    allowing = row_lengths(sandwich(data.curve, few, solution.end))
    allowing *= (len(few) / len(data.sample)) ** 0.5
    if (is_understated := allowing > UNEQUAL * solution.errors).any():
        names = compress(data.equation.parameters, is_understated)
        errors = zip(names, allowing[is_understated], strict=True)
        shown = ", ".join(f"{number(error, 2)} for {name}" for name, error in errors)
        yield (
            f"Some rows scatter much more than others. Allowing for that, the standard error is "
            f"{shown}. If you know each row's σ, give 1/σ² as --weight."
        )


def _on_other_fits(data: CurveData, summary: Mapping[str, Any]) -> Iterator[str]:
    found = data.solution.found
    if rival := summary["rival"]:
        values = listed(list(rival["params"]), rival["params"].values())
        yield (
            f"Another fit is as good within the noise, with a residual sum of "
            f"{number(rival['rss'])}: {values}. The errors do not allow for it."
        )
    if data.solution.has_twins:
        yield "Other values give the very same curve, as when two terms swap or a sign turns."
    is_whole = not np.isnan(data.start[data.curve.others]).any()
    own, best = found.from_start, found.fits.misfits[0]
    if own and is_whole and not is_same(own.misfits, best, found.rows).any():
        yield "Your --start leads to a worse fit than this one. To stay near it, give --bounds."
