"""`gradrace.minimize`, and the same as a method for `scipy.optimize.minimize`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from gradrace.api.descent import Ending, RuleDescent, descend_by_lbfgs
from gradrace.api.sources import python_function
from gradrace.base.arrays import Array
from gradrace.base.checks import Range, to_number, to_whole_number
from gradrace.base.errors import InputError, suggest
from gradrace.base.messages import say
from gradrace.diagnosis.survey import NEAR
from gradrace.engine.solvers import Visit
from gradrace.facts.fact import paragraph
from gradrace.facts.minimizing import StoppedByCallback
from gradrace.options import Options
from gradrace.problems.python_function import Jacobian, PythonFunction
from gradrace.racing.entrants import OptimizerSpec, entrants_for

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

MOST_STEPS = 10_000
# A float64 cannot meet a finer tolerance.
_FINEST_TOLERANCE = 1e-15
# A result's `status` is its verdict's place here.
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
    optimizer: OptimizerSpec | None = None,
    lr: ArrayLike | None = None,
    schedule: str | None = None,
    maxiter: int | None = None,
    disp: bool = False,
) -> OptimizeResult:
    """Minimises a function of an array, with SciPy's conventions, and checks the minimum.

    By default it measures each variable's scale, takes L-BFGS steps in those units, and finishes
    with Newton's method. Any optimizer stops once it has reached a checked minimum.

    Args:
        fun: a function of a 1-D array, and then of `args`.
        x0: where to start.
        args: further arguments for `fun` and `jac`.
        jac: the gradient as a function, or True if `fun` returns the value and the gradient.
            Without it, central differences are used. If it contradicts the function's values,
            there is no success.
        bounds: a (low, high) pair for each variable, or SciPy's `Bounds`. The function is never
            called outside them.
        constraints: not supported. Giving any raises an error.
        tol: how near the minimum each variable must be, as a share of its size. Default: 1e-5.
        callback: called after each step with x, or with an `OptimizeResult` if its argument is
            named `intermediate_result`. It may raise `StopIteration` to end the run.
        options: any of these keywords in a dict, as SciPy takes them. An unknown key is an error.
        optimizer: a name with its settings, or a `Rule`. From a list, a short race picks one.
            Default: "lbfgs", or "adam" if `lr` or `schedule` is given.
        lr: one learning rate, which is kept, or several to pick from. Without it, a race of 200
            steps picks the first rate, which is then halved or doubled as the run goes on.
        schedule: how the rate changes over `maxiter` steps, such as "cosine".
        maxiter: the most steps. Default: 10,000. A short race comes on top, and counts in `nfev`.
        disp: whether to print the result.

    Returns:
        SciPy's `OptimizeResult`, with `verdict`, `optimizer` and `lr` added. `success` is true
        only for the verdict minimum. `status` is 0 to 6 for minimum, slow, oscillating, saddle,
        unbounded, diverged and undecided, and 99 if the callback stopped the run.

    >>> result = minimize(lambda x: (x[0] - 3) ** 2, [0.0])
    >>> result.success, result.verdict, result.x.round(4)
    (True, 'minimum', array([3.]))
    """
    if options:
        # SciPy's `options` are keywords too, and win over them.
        given = {key: value for key, value in locals().items() if key in _KEYWORDS}
        given |= {"options": None, **_checked(options)}
        return minimize(fun, x0, args, **given)
    if constraints:
        raise InputError("constraints are not supported; only bounds are.")
    if not callable(fun):
        raise InputError("fun must be a function. For a formula, use gradrace.race.")
    tolerance = _tolerance(tol)
    steps = to_whole_number("maxiter", MOST_STEPS if maxiter is None else maxiter)
    function = python_function(fun, x0, jac, args, bounds)
    if optimizer is None:
        # A rate or a schedule asks for a rule.
        optimizer = "lbfgs" if lr is None and schedule is None else "adam"
    given = {"optimizer": optimizer, "lr": lr, "schedule": schedule}
    entrants = entrants_for(function, Options.of("minimize", given))
    visit = _visitor(callback, function) if callback else None
    if [entrant.optimizer.name for entrant in entrants] == ["lbfgs"]:
        ending = descend_by_lbfgs(function, entrants[0].first, steps, tolerance, visit)
    elif all(entrant.first.rule for entrant in entrants):
        ending = RuleDescent(function, entrants, steps, tolerance).run(visit)
    else:
        raise InputError("newton only joins races, and lbfgs runs alone here.")
    result = _result(function, ending)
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
    """Offers `minimize` as a method for SciPy's function of that name.

    Use it as `scipy.optimize.minimize(..., method=scipy_method, options={"optimizer": "adam"})`.
    """
    from scipy import optimize

    # SciPy passes its own keywords too. Like its methods, this one warns of any others.
    passed_by_scipy = inspect.signature(optimize.minimize).parameters
    if unknown := [key for key in options if key not in _KEYWORDS and key not in passed_by_scipy]:
        message = say("gradrace does not know the options {keys:quoted}.", keys=unknown)
        warnings.warn(message, optimize.OptimizeWarning, stacklevel=3)
    known = {key: value for key, value in options.items() if key in _KEYWORDS}
    return minimize(fun, x0, args, **known)


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    for key in options:
        if key not in _KEYWORDS:
            suggestion = suggest(str(key), _KEYWORDS)
            raise InputError("unknown option {key!r}. {suggestion}", key=key, suggestion=suggestion)
    return options


def _tolerance(tol: float | None) -> float:
    tolerance = NEAR if tol is None else to_number("tol", tol)
    Range(0, 1).check("tol", tolerance)
    return max(tolerance, _FINEST_TOLERANCE)


def _visitor(callback: Callable[..., Any], function: PythonFunction) -> Visit:
    """Adapts the user's callback. As in SciPy, the name of its argument chooses what it gets."""
    from scipy.optimize import OptimizeResult

    try:
        names = set(inspect.signature(callback).parameters)
    except ValueError:
        names = set()

    def visit(point: Array) -> None:
        if names == {"intermediate_result"}:
            callback(intermediate_result=OptimizeResult(x=point, fun=function.value_at(point)))
        else:
            callback(point)

    return visit


@np.errstate(all="ignore")
def _result(function: PythonFunction, ending: Ending) -> OptimizeResult:
    from scipy.optimize import OptimizeResult

    verdict = ending.verdict
    # These come first, since their calls count in `nfev` and may raise for the first time.
    value, slope = function.value_at(ending.point), function.slope(ending.point, ending.sizes)
    stop = [StoppedByCallback()] if ending.stopped else []
    unsaid = [failure for failure in function.failures() if failure not in verdict.facts]
    return OptimizeResult(
        x=ending.point,
        fun=value,
        jac=slope,
        nit=ending.steps,
        nfev=function.calls,
        njev=function.gradient_calls,
        success=verdict.name == "minimum" and not ending.stopped,
        status=_STOPPED if ending.stopped else _STATUS.index(verdict.name),
        message=paragraph([*stop, *verdict.facts, *unsaid]),
        verdict=verdict.name,
        optimizer=ending.optimizer,
        lr=ending.first_rate,
    )
