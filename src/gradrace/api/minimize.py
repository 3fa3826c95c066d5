"""`gradrace.minimize`, and the same as a method for `scipy.optimize.minimize`."""

from __future__ import annotations

import inspect
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from gradrace.api.sources import python_function
from gradrace.base.arrays import Array
from gradrace.base.checks import Range, to_number, to_whole_number
from gradrace.base.errors import InputError, suggest
from gradrace.base.wording import number
from gradrace.diagnosis.bottoms import descend_to_bottom
from gradrace.diagnosis.functions import FunctionDiagnosis
from gradrace.diagnosis.outcome import RacePlan
from gradrace.diagnosis.survey import NEAR
from gradrace.diagnosis.verdict import Verdict
from gradrace.engine.advance import advance
from gradrace.engine.runs import Recipe, Runs
from gradrace.options import Options
from gradrace.problems.problem import Sampling
from gradrace.problems.python_function import Jacobian, PythonFunction
from gradrace.racing.entrants import Entrant, OptimizerSpec, Setup, entrants_for
from gradrace.racing.lanes import MOST_MARKS, read, thinned
from gradrace.racing.ranking import Budget, Ranking
from gradrace.racing.records import Record
from gradrace.racing.stopping import ToTheEnd
from gradrace.solvers.critical_points import tolerances
from gradrace.solvers.vicinity import Vicinity
from gradrace.solvers.yardsticks import SOLVERS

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
    optimizer: OptimizerSpec | None = None,
    lr: ArrayLike | None = None,
    schedule: str | None = None,
    maxiter: int | None = None,
    disp: bool = False,
) -> OptimizeResult:
    """Minimises a function of an array, with SciPy's conventions. `success` means checked.

    By default it takes L-BFGS and then Newton steps. For a named rule without `lr`, a short race
    picks the rate, which is then adjusted on the way.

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
    # A rate or a schedule asks for a rule.
    usual = "lbfgs" if lr is None and schedule is None else "adam"
    given = {"optimizer": usual if optimizer is None else optimizer, "lr": lr, "schedule": schedule}
    entrants = entrants_for(function, Options.of("minimize", given))
    report, near = callback and _reporter(callback, function), max(near, 1e-15)
    if [entrant.optimizer.name for entrant in entrants] == ["lbfgs"]:
        end = _by_lbfgs(function, entrants[0].first, steps, near, report)
    elif all(entrant.first.rule for entrant in entrants):
        end = Descent(function, entrants, steps, near).run(report)
    else:
        raise InputError("newton only joins races, and lbfgs runs alone here.")
    verdict = end.verdict
    if end.stopped:
        verdict = replace(verdict, reason=f"The callback stopped it. {verdict.reason}")
    with np.errstate(all="ignore"):
        value = function.evaluate(end.point[:, None])[0]
        slope = function.slope(end.point, end.sizes)
    unsaid = [failure for failure in function.failures() if failure not in verdict.reason]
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
    known = {key: value for key, value in options.items() if key in _KEYWORDS}
    return minimize(fun, x0, args, **known)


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


_PILOT_STEPS = 200
_STRETCH = 50
_TRIAL = 250
# A stretch whose ends are this near, beside the way travelled, went back and forth.
_BACK_AND_FORTH = 0.1
# A verdict costs many calls, so it waits until a stretch moves less than this many tolerances.
_CALM = 30
_FINAL = ("minimum", "saddle", "unbounded")


@dataclass(frozen=True)
class End:
    point: Array
    steps: int
    verdict: Verdict
    label: str
    # The rate that it began with.
    rate: float | None
    stopped: bool
    # The variables' scales for finite differences, where they were measured on the way.
    sizes: Array | None = None


def _by_lbfgs(
    function: PythonFunction,
    setup: Setup,
    steps: int,
    near: float,
    report: Callable[[Array], None] | None,
) -> End:
    """Where its own check fails, a race's diagnosis says why, or finds the rest of the way."""
    here, stopped = Vicinity(function, near, most_steps=steps, visit=report), False
    try:
        bottom = descend_to_bottom(here)
    except StopIteration:
        bottom, stopped = None, True

    def verdict_at(point: Array) -> Verdict:
        recipe = Recipe(SOLVERS["lbfgs"], Sampling(), steps, np.array([0, steps]))
        path, ended = np.array([function.start, point])[..., None], np.full(1, steps)
        runs = Runs.begin(function, recipe, [1.0])
        runs = replace(
            runs, step=steps, taken=ended, params=path[1], positions=path[1], history=path
        )
        return _verdict(function, Record(setup, 1.0, 0, runs=runs), near)

    point = here.point
    if bottom:
        within = number(bottom.reach.max(), 2) if bottom.reach.any() else "rounding"
        reason = f"It is within {within} of a local minimum, f = {number(here.value)}."
        sizes = here.step_sizes(1.0)
        return End(
            point.copy(), here.steps, Verdict("minimum", reason), setup.label, None, False, sizes
        )
    if (verdict := verdict_at(point)).minimum and here.can_move and not stopped:
        verdict = verdict_at(point := verdict.minimum.at)
    return End(point.copy(), here.steps, verdict, setup.label, None, stopped)


def _verdict(function: PythonFunction, run: Record, near: float) -> Verdict:
    assert run.runs
    ToTheEnd(function.ceiling).judge({run: read(function, [run.runs])[0]}, 1)
    return FunctionDiagnosis(function, [run], near).verdict(run)


class Descent:
    """One run, taken in stretches. Unless rates were given, its rate is adjusted between them."""

    def __init__(
        self, function: PythonFunction, entrants: Sequence[Entrant], steps: int, near: float
    ) -> None:
        self.function, self.steps, self.near = function, steps, near
        self.adapts = not any(entrant.rates for entrant in entrants)
        self.setup, self.rate = self._pilot(entrants)
        self._recent = deque([function.start], _STRETCH + 1)
        self._taken = 0

    def run(self, report: Callable[[Array], None] | None) -> End:
        marks = thinned(self.steps, MOST_MARKS)
        assert self.setup.rule
        recipe = Recipe(self.setup.rule, Sampling(), self.steps, marks)
        runs, next_check, stopped = Runs.begin(self.function, recipe, [self.rate]), 0, False
        self.function.on_step = lambda point: self._note(point, report)
        while runs.step < self.steps:
            try:
                (runs,) = advance(self.function, [runs], [min(runs.step + _STRETCH, self.steps)])
            except StopIteration:
                # The stretch is taken again, as far as the callback let it go.
                self.function.on_step, stopped = None, True
                (runs,) = advance(self.function, [runs], [self._taken])
                break
            if runs.taken[0] < runs.step:
                break
            if runs.step >= next_check and self._is_calm():
                verdict = self._verdict(runs)
                if verdict.name in _FINAL or (self._recent[0] == self._recent[-1]).all():
                    return self._end(runs, verdict, stopped)
                next_check = runs.step + runs.step // 8
            if self.adapts and self._bounces():
                runs = replace(runs, rates=runs.rates / 2)
            elif self.adapts and runs.step % _TRIAL == 0:
                runs = replace(runs, rates=self._better_rate(runs))
        return self._end(runs, self._verdict(runs), stopped)

    def _pilot(self, entrants: Sequence[Entrant]) -> tuple[Setup, float]:
        first = entrants[0]
        if len(entrants) == 1 and not first.lists and first.rates and len(first.rates) == 1:
            return first.first, first.rates[0]
        ranking = Ranking(self.function, Budget(min(self.steps, _PILOT_STEPS), "steps"))
        outcome = RacePlan(ranking).hold(entrants)
        run = next(iter(outcome.shown), None) or min(outcome.records, key=lambda run: run.rate)
        return run.setup, run.rate

    def _note(self, point: Array, report: Callable[[Array], None] | None) -> None:
        self._taken += 1
        if math.isfinite(point.sum()):
            self._recent.append(point)
        if report:
            report(point.copy())

    def _is_calm(self) -> bool:
        late = np.array(self._recent)[len(self._recent) // 2 :]
        near = tolerances(self.function, late[-1:].T, self.near)[:, 0]
        return bool((np.ptp(late, axis=0) <= _CALM * near).all())

    @np.errstate(all="ignore")
    def _bounces(self) -> bool:
        """Whether the run goes back and forth, with steps that are not dying away."""
        path = np.array(self._recent)
        lengths = np.linalg.norm(np.diff(path, axis=0), axis=1)
        early, late = (half.sum() for half in np.array_split(lengths, 2))
        net = np.linalg.norm(path[-1] - path[0])
        return bool(net < _BACK_AND_FORTH * (early + late) and late > early / 2)

    def _better_rate(self, runs: Runs) -> Array:
        """Half, the same or twice the rate, by a look ahead that the callback does not see."""
        on_step, self.function.on_step = self.function.on_step, None
        trial = replace(runs.select([0, 0, 0]), rates=runs.rates * [1, 0.5, 2])
        (trial,) = advance(self.function, [trial], [min(runs.step + _TRIAL, self.steps)])
        self.function.on_step = on_step
        losses = np.nan_to_num(self.function.evaluate(trial.positions), nan=np.inf)
        return trial.rates[[losses.argmin()]]

    def _verdict(self, runs: Runs) -> Verdict:
        return _verdict(self.function, Record(self.setup, self.rate, 0, runs=runs), self.near)

    def _end(self, runs: Runs, verdict: Verdict, stopped: bool) -> End:
        point = runs.positions[:, 0] if np.isfinite(runs.positions).all() else self._recent[-1]
        return End(point.copy(), int(runs.taken[0]), verdict, self.setup.label, self.rate, stopped)
