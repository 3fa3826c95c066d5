"""Judges a formula's best fit, and finds what else a user should know about it."""

from collections.abc import Iterator
from itertools import compress

import numpy as np

from gradrace.curves.checks import inspect
from gradrace.curves.grouped import GroupedCurve
from gradrace.curves.least_squares import with_box
from gradrace.curves.levenberg_marquardt import descend
from gradrace.curves.patterns import FEWEST_FOR_A_PATTERN, follow_a_pattern
from gradrace.curves.search import is_same
from gradrace.curves.solution import UNEQUAL, Shifted, row_lengths, sandwich
from gradrace.curves.thresholds import Thresholds
from gradrace.diagnosis.verdict import Verdict
from gradrace.facts import curves as facts
from gradrace.facts import laboratory
from gradrace.facts.fact import Fact
from gradrace.fitting.curves import CurveData
from gradrace.fitting.estimates import chi_squared
from gradrace.fitting.unused_columns import on_unused_columns
from gradrace.notation.equation import with_column_as
from gradrace.notation.names import spelled

# A χ² contradicts the given errors if chance gives one so far out less often than this.
_UNLIKELY = 0.005
# Each parameter that is tried for --bounds takes a fit, and groups may leave hundreds open.
_MOST_TO_FIX = 24


def verdict_on(data: CurveData) -> Verdict:
    """Returns the verdict on the best fit."""
    return Verdict("minimum" if data.solution.end.is_minimum else "undecided", _reason(data))


def _reason(data: CurveData) -> Fact:
    end, found, shifted = data.solution.end, data.solution.found, data.solution.shifted
    if shifted and shifted.overflowing.any():
        return facts.BestFitOverflows()
    if end.runaway.any():
        return facts.ParametersRunAway()
    if not end.is_level:
        return facts.NotLevel()
    if not end.is_minimum:
        return facts.LevelButUnchecked()
    nonlinear_parameters = data.curve.others
    if not nonlinear_parameters:
        return facts.LinearInParameters()
    if places := Thresholds(data.curve).breakpoints:
        names = [data.equation.parameters[place] for place in places]
        return facts.LowestAcrossRows(drawn=found.drawn, parameters=names)
    return facts.LowestOfManyStarts(
        drawn=found.drawn, followed=found.followed, agreeing=found.agreeing
    )


def findings_on(data: CurveData) -> Iterator[Fact]:
    """Yields what is odd about the best fit, beyond its verdict."""
    solution = data.solution
    if solution.shifted:
        yield from _on_origin(data, solution.shifted)
        if not solution.end.is_minimum:
            # Whatever else is odd about this fit follows from the origin.
            return
    yield from _on_parameters(data)
    unused = list(on_unused_columns([data], data.rows.unused()))
    yield from unused
    on_errors = list(_on_known_errors(data))
    yield from on_errors
    yield from _on_residuals(data, has_wrong_scale=bool(on_errors or unused))
    yield from _on_other_fits(data)
    if not data.model.freedom:
        yield facts.NoDegreesOfFreedom()


def _on_origin(data: CurveData, shifted: Shifted) -> Iterator[Fact]:
    """Yields the advice to measure a column from another origin, with the fit that this gives."""
    equation, better = data.equation, shifted.solution
    column = equation.columns[shifted.column]
    origin = repr(abs(shifted.origin)).removesuffix(".0")
    difference = f"{spelled(column)} {'-' if shifted.origin > 0 else '+'} {origin}"
    if names := list(compress(equation.parameters, shifted.overflowing)):
        yield facts.TooLargeForAFloat(parameters=names, column=column)
    values = [
        facts.ParameterValue(parameter=name, value=value)
        for name, value in zip(equation.parameters, better.end.point, strict=True)
    ]
    yield facts.ShiftTheColumn(
        column=spelled(column), shifted=difference, values=values, rss=better.rss
    )
    yield facts.ShiftedFormula(formula=with_column_as(equation, column, f"({difference})"))


def _on_parameters(data: CurveData) -> Iterator[Fact]:
    """Yields the parameters that the data does not determine, and those on a bound."""
    parameters, end = data.equation.parameters, data.solution.end
    if names := list(compress(parameters, end.runaway)):
        yield facts.NoWorseAtInfinity(parameters=names)
    for place, (low, high), _ in end.jumps:
        yield facts.JumpsBetweenRows(parameter=parameters[place], low=low, high=high)
    if end.undetermined.any():
        yield from _on_undetermined(data)
    is_held = end.on_bound & np.not_equal(*data.curve.box)
    if values := dict(compress(zip(parameters, end.point, strict=True), is_held)):
        yield facts.OnABound(values=values)


def _on_undetermined(data: CurveData) -> Iterator[Fact]:
    """Yields the parameters that move no row, and those that the data cannot tell apart."""
    parameters, end = data.equation.parameters, data.solution.end
    jumping = [parameters[jump.place] for jump in end.jumps]
    undetermined = end.undetermined & ~np.isin(parameters, jumping)
    is_idle = ~data.curve.moves_a_row(end.point, data.solution.found.rows.columns)
    if names := list(compress(parameters, undetermined & is_idle)):
        yield facts.MoveNoRow(parameters=names)
    if names := list(compress(parameters, undetermined & ~is_idle & ~end.runaway)):
        yield facts.Undetermined(parameters=names)
        if bounds := _bounds_that_determine(data, [*jumping, *names]):
            yield facts.DeterminedWithBounds(bounds=bounds)


def _bounds_that_determine(data: CurveData, names: list[str]) -> str | None:
    """Returns a value for --bounds under which all parameters are determined, if there is one.

    It fixes parameters at round values, one after the other, as long as that loses no fit.
    """
    # Under --by, bounds that suit one group would hold for all.
    if len(names) > _MOST_TO_FIX or data.options.by is not None:
        return None
    rows, point, curve = data.solution.found.rows, data.solution.end.point, data.curve
    misfit, fixed = float(curve.misfits(point[None], rows)[0]), list[str]()
    for name in names:
        place = data.equation.parameters.index(name)
        low, high = np.array(curve.box)
        value = float(np.clip(float(f"{point[place]:.3g}"), low[place], high[place]))
        low[place] = high[place] = value
        held = with_box(curve, low, high)
        fits = descend(held, rows, point.clip(low, high)[None], most=100, tolerance=1e-13)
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


def _on_known_errors(data: CurveData) -> Iterator[Fact]:
    """Yields the news that χ² contradicts the errors that were given."""
    if not (data.knows_errors and data.freedom):
        return
    test = chi_squared(data.solution.rss, data.freedom)
    chance, factor = test["chi2_p"] or 0.0, (data.solution.rss / data.freedom) ** 0.5
    if chance < _UNLIKELY:
        yield laboratory.ScattersMoreThanSigma(factor=factor)
    elif chance > 1 - _UNLIKELY:
        yield laboratory.ScattersLessThanSigma(factor=factor)


def _on_residuals(data: CurveData, has_wrong_scale: bool) -> Iterator[Fact]:
    """Yields the signs in the residuals that the standard errors are too small."""
    # Of a large table, the search used only some of the rows.
    solution, searched_rows = data.solution, data.solution.found.rows
    if follow_a_pattern(data.curve, searched_rows, solution.end.point):
        yield facts.ResidualsFollowAPattern()
        return
    is_exact, is_huber = data.sample.is_exact(solution.rss), bool(solution.delta)
    if is_huber or is_exact or has_wrong_scale or len(searched_rows) < FEWEST_FOR_A_PATTERN:
        return
    if isinstance(data.curve, GroupedCurve):
        robust_errors = data.curve.shared_robust_errors(
            solution.end.point, solution.end.spread, searched_rows
        )
    else:
        robust_errors = row_lengths(sandwich(data.curve, searched_rows, solution.end))
    # Errors shrink with the square root of the number of rows.
    robust_errors *= (len(searched_rows) / len(data.sample)) ** 0.5
    understated = [
        facts.ParameterError(parameter=data.equation.parameters[at], error=robust_errors[at])
        for at in np.flatnonzero(robust_errors > UNEQUAL * solution.errors)
    ]
    if understated:
        yield facts.UnequalScatter(errors=understated)


def _on_other_fits(data: CurveData) -> Iterator[Fact]:
    """Yields the other values of the parameters that a user might have expected."""
    found, rival = data.solution.found, data.solution.rival
    if rival:
        values = dict(zip(data.equation.parameters, rival.points[0], strict=True))
        yield facts.RivalFit(rss=rival.misfits[0], values=values)
    if places := data.solution.ambiguous:
        yield facts.HasTwins(parameters=[data.equation.parameters[at] for at in places])
    gave_whole_start = not np.isnan(data.start[data.curve.others]).any()
    users_fit, best = found.from_start, found.fits.misfits[0]
    if users_fit and gave_whole_start and not is_same(users_fit.misfits, best, found.rows).any():
        yield facts.StartLeadsElsewhere()
