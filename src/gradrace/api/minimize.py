"""`gradrace.minimize`, and the same as a method for `scipy.optimize.minimize`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from gradrace.api.descent import Descent
from gradrace.api.python_functions import python_function
from gradrace.base.arrays import Array
from gradrace.base.checks import Range, to_number, to_whole_number
from gradrace.base.errors import InputError, suggest
from gradrace.diagnosis.survey import NEAR
from gradrace.problems.python_function import Jacobian, PythonFunction
from gradrace.racing.entrants import OptimizerSpec, Shared, entrants_for
from gradrace.rules.yardsticks import Yardstick

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

MOST_STEPS = 10_000
_STATUS = ("minimum", "slow", "oscillating", "saddle", "unbounded", "diverged", "undecided")
# SciPy's status for a callback that raised StopIteration.
_STOPPED = 99


def minimize(
    fun: Callable[..., Any],
    x0: ArrayLike,
    args: Any = (),
    *,
    jac: Jacobian | str = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: dict[str, Any] | None = None,
    optimizer: OptimizerSpec = "adam",
    lr: ArrayLike | None = None,
    schedule: str | None = None,
    maxiter: int | None = None,
    disp: bool = False,
) -> OptimizeResult:
    """Minimises a function of an array, with SciPy's conventions. `success` means checked.

    Without `lr`, a short race picks the rate, which is then adjusted on the way.

    >>> result = minimize(lambda x: (x[0] - 3) ** 2, [0.0])
    >>> result.success, result.verdict, result.x.round(4)
    (True, 'minimum', array([3.]))
    """
    from scipy.optimize import OptimizeResult

    if options:
        given = {key: value for key, value in locals().items() if key in _KEYWORDS}
        given |= {"options": None, **_checked(options)}
        return minimize(fun, x0, args, **given)
    if constraints:
        raise InputError("constraints are not supported; only bounds are.")
    if not callable(fun):
        raise InputError("fun must be a function. For a formula, use gradrace.race.")
    near = NEAR if tol is None else to_number("tol", tol)
    Range(0, 1).check("tol", near)
    steps = to_whole_number("maxiter", MOST_STEPS if maxiter is None else maxiter)
    function = python_function(fun, x0, jac, args, bounds)
    entrants = entrants_for(function, optimizer, Shared(lr, None, schedule))
    if any(isinstance(entrant.rule, Yardstick) for entrant in entrants):
        raise InputError("newton and lbfgs only join races. Use scipy.optimize.minimize for them.")
    descent = Descent(function, entrants, steps, max(near, 1e-15))
    end = descent.run(callback and _reporter(callback, function))
    verdict = end.verdict
    if end.stopped:
        verdict = replace(verdict, reason=f"The callback stopped it. {verdict.reason}")
    with np.errstate(all="ignore"):
        value, slope = function.evaluate(end.point[:, None])[0], function.slope(end.point)
    unsaid = [own for own in function.failures if own not in verdict.reason]
    result = OptimizeResult(
        x=end.point,
        fun=float(value),
        jac=slope,
        nit=end.steps,
        nfev=function.calls,
        njev=function.gradient_calls,
        success=verdict.name == "minimum" and not end.stopped,
        status=_STOPPED if end.stopped else _STATUS.index(verdict.name),
        message=" ".join([verdict.reason, *unsaid]),
        verdict=verdict.name,
        optimizer=end.label,
        lr=end.rate,
    )
    if disp:
        print(result)
    return result


_KEYWORDS = [
    name
    for name, parameter in inspect.signature(minimize).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
]


def scipy_method(
    fun: Callable[..., Any], x0: ArrayLike, args: Any = (), **options: Any
) -> OptimizeResult:
    """For `scipy.optimize.minimize(..., method=scipy_method, options={"optimizer": "adam"})`."""
    # SciPy may pass any keyword that it gains later, and asks methods to ignore those.
    return minimize(fun, x0, args, **{key: own for key, own in options.items() if key in _KEYWORDS})


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    for key in options:
        if key not in _KEYWORDS:
            raise InputError(f"unknown option {key!r}. {suggest(str(key), _KEYWORDS)}")
    return options


def _reporter(callback: Callable[..., Any], function: PythonFunction) -> Callable[[Array], None]:
    """As in SciPy, the name of the callback's one argument chooses what it gets."""
    from scipy.optimize import OptimizeResult

    try:
        names = set(inspect.signature(callback).parameters)
    except ValueError:
        names = set()

    def report(point: Array) -> None:
        if names == {"intermediate_result"}:
            value = float(function.evaluate(point[:, None])[0])
            callback(intermediate_result=OptimizeResult(x=point, fun=value))
        else:
            callback(point)

    return report
