"""What a best fit says of its parameters and of what follows from them: errors and intervals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.grouped import GroupedCurve
from gradrace.curves.profiles import Profiles
from gradrace.fitting.curve_limits import MOST_PARAMETERS
from gradrace.fitting.curves import CurveData

# Without an error, the first step along a profile is this share of the parameter's size.
_FIRST_STEP = 0.1


@dataclass(frozen=True)
class Estimate:
    """A value with its standard error, which may be NaN. An interval's open end is infinite."""

    value: float
    error: float
    interval: list[float] | None


def estimates_of(data: CurveData, level: float) -> dict[str, Estimate]:
    """Returns the estimate of each parameter, and then of each derived quantity."""
    model, end, errors = data.model, data.solution.end, data.solution.errors
    reach = model.reach(level) if model.freedom else np.nan
    profiles = _profiles(data, reach)
    estimates = {}
    for place, name in enumerate(data.equation.parameters):
        value, error = float(end.point[place]), float(errors[place])
        low, high = (float(bound[place]) for bound in data.curve.box)
        interval = around(value, reach * error, low, high)
        if profiles and low < high and (end.runaway[place] or not end.undetermined[place]):
            step = reach * error if error > 0 else _FIRST_STEP * (abs(value) or 1)
            interval = profiles.of_parameter(place, step)
        jumps = [list(map(float, jump.interval)) for jump in end.jumps if jump.place == place]
        estimates[name] = Estimate(value, error, jumps[0] if jumps else interval)
    # A parameter that its bounds fix is known exactly.
    errors = np.where(np.equal(*data.curve.box), 0.0, errors)
    spread, of_parameters = end.spread * data.solution.error_scale, [*estimates.values()]
    for quantity in data.quantities:
        value, error = quantity.estimate(end.point, spread, errors)
        interval = around(value, reach * error)
        if profiles and quantity.places:
            own = of_parameters[quantity.places[0]].interval
            if image := own and quantity.image_of(own):
                interval = image
            elif error > 0:
                interval = profiles.of_quantity(quantity.value, value, reach * error)
        estimates[quantity.name] = Estimate(value, error, interval)
    return estimates


def around(
    value: float, width: float, low: float = -np.inf, high: float = np.inf
) -> list[float] | None:
    """Returns the interval of this width to each side, within the bounds, if it has a width."""
    return [max(value - width, low), min(value + width, high)] if np.isfinite(width) else None


def _profiles(data: CurveData, reach: float) -> Profiles | None:
    """Returns the fit's profiles, if they were asked for and rounding does not hide them."""
    end, rise = data.solution.end, (reach * data.solution.error_scale) ** 2
    if not (data.options.profile and rise > (1e3 * end.rounding) ** 2):
        return None
    return Profiles(data.curve, data.sample, end.point, rise)


def covariance_of_fit(data: CurveData) -> dict[str, dict[str, float]]:
    """Returns the parameters' covariance. Of very many groups, it leaves out that between them."""
    curve, names = data.curve, data.equation.parameters
    spread, errors = data.model.spread, data.solution.errors
    if not isinstance(curve, GroupedCurve) or curve.size <= MOST_PARAMETERS:
        return _covariance_of(names, spread, errors)
    covariance: dict[str, dict[str, float]] = {name: {} for name in names}
    for own in curve.own:
        places = np.union1d(own, curve.border).tolist()
        block = _covariance_of([names[at] for at in places], spread[places], errors[places])
        for name, row in block.items():
            covariance[name] |= row
    return covariance


@np.errstate(all="ignore")
def _covariance_of(
    names: Sequence[str], spread: Array, errors: Array
) -> dict[str, dict[str, float]]:
    """Returns the covariance of each two parameters, which is NaN where one has no error."""
    matrix = np.where(np.isnan(np.add.outer(errors, errors)), np.nan, spread @ spread.T)
    rows = (dict(zip(names, row, strict=True)) for row in matrix.tolist())
    return dict(zip(names, rows, strict=True))


def chi_squared(misfit: float, freedom: int) -> dict[str, float | None]:
    """Returns χ², its ratio to the degrees of freedom, and the chance of one at least as large."""
    from scipy.special import chdtrc

    return {
        "chi2": misfit,
        "reduced_chi2": misfit / freedom if freedom > 0 else None,
        "chi2_p": float(chdtrc(freedom, misfit)) if freedom > 0 else None,
    }
