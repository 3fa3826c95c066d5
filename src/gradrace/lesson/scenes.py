"""A scene of a figure: some optimizers on one problem, trained by the race's own engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import to_digits
from gradrace.engine.advance import advance
from gradrace.engine.runs import Runs
from gradrace.fitting.data import Data
from gradrace.fitting.examples import array_examples
from gradrace.notation.parser import parse
from gradrace.options import Options
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.linear import LinearProblem
from gradrace.racing.entrants import OptimizerSpec, entrants_for
from gradrace.racing.planning import RacePlan
from gradrace.racing.ranking import Ranking
from gradrace.racing.records import Record
from gradrace.solvers.yardsticks import Newton

# An optimizer without a rate gets its best of these, which lie about a tenth apart.
RATES = sorted({to_digits(rate, 2) for rate in np.geomspace(1e-5, 1e3, 193)})
# Rates are compared by their highest loss over this last share of the run, since a run that
# swings could be passing the minimum just as it ends.
_JUDGED_SHARE = 0.1
_NEWTON_STEPS = 50


class LineData(NamedTuple):
    """The points that a line is fitted to. Its parameters are the slope and the intercept."""

    x: Array
    y: Array
    scaled: bool = False


class Panel(NamedTuple):
    """One drawing of a scene. Its kind is one of those in panels.js."""

    kind: str
    # The one runner that it shows, if not all.
    only: str | None = None


class Runner(NamedTuple):
    """An optimizer in a scene. Without a rate, it gets the best one that keeps it on the map."""

    optimizer: OptimizerSpec
    rate: float | None = None


@dataclass(frozen=True)
class Track:
    """A run with its position and its loss after every step. The start is step 0."""

    record: Record
    # The shape is (steps + 1, parameters).
    path: Array
    losses: Array

    @property
    def rate(self) -> float:
        return self.record.rate

    @property
    def moves(self) -> Array:
        """The largest change of a parameter in each step."""
        return np.asarray(np.abs(np.diff(self.path, axis=0)).max(axis=1))

    def steps_to_stay_below(self, loss: float) -> int:
        """Returns the step from which the loss stays below a level, until the run ends."""
        return int(np.flatnonzero(~(self.losses < loss))[-1]) + 1


class Landmark(NamedTuple):
    """A point where the gradient is 0."""

    at: Array
    loss: float
    # The Hessian's eigenvalues, from the lowest.
    curvatures: Array

    @property
    def is_minimum(self) -> bool:
        return bool(self.curvatures[0] > 0)


@dataclass(frozen=True)
class Scene:
    """What a figure shows when one of its buttons is chosen."""

    source: str | LineData
    runners: Mapping[str, Runner]
    # In steps, or in epochs for a table.
    length: int
    # The lowest and highest value to show of each parameter.
    window: Sequence[tuple[float, float]]
    panels: Sequence[Panel] = (Panel("map"), Panel("gap"))
    # A line always starts with a slope and an intercept of 0.
    start: Sequence[float] = (0, 0)
    # Points near the minima and saddles to mark. By default, the start serves as one.
    landmarks_near: Sequence[Sequence[float]] = ()
    # The step that is shown at first, if not the last.
    opens_at: int | None = None
    # The settings that get a slider, each with its symbol.
    sliders: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def problem(self) -> FormulaProblem | LinearProblem:
        if isinstance(self.source, str):
            return FormulaProblem(parse(self.source), self.start)
        options = Options.of("race", {"task": "regression", "scale": self.source.scaled})
        examples = array_examples(self.source.x[:, None], self.source.y, None, None)
        problem, _ = Data(examples, None, options, []).divided
        assert isinstance(problem, LinearProblem)
        return problem

    @cached_property
    def tracks(self) -> dict[str, Track]:
        """Each runner's run, by its name."""
        return {name: self.train(runner) for name, runner in self.runners.items()}

    @cached_property
    def landmarks(self) -> list[Landmark]:
        if isinstance(self.problem, FormulaProblem) and self.landmarks_near:
            return [_landmark(self.problem.from_start(near)) for near in self.landmarks_near]
        return [_landmark(self.problem)]

    @property
    def floor(self) -> float | None:
        """The lowest loss, or None if the problem has no minimum."""
        return min((each.loss for each in self.landmarks if each.is_minimum), default=None)

    def train(self, runner: Runner) -> Track:
        """Returns the run of a runner on this scene's problem."""
        options = Options.of(
            "race",
            {
                "optimizer": runner.optimizer,
                "lr": runner.rate or RATES,
                "epochs" if self.problem.rows else "steps": self.length,
            },
        )
        plan = RacePlan(Ranking.of(self.problem, options))
        records = plan.race(entrants_for(self.problem, options))
        best = records[0] if runner.rate else min(records, key=self._late_loss)
        path = self._every_position(best)
        return Track(best, path, self.problem.evaluate(path.T))

    def _late_loss(self, run: Record) -> float:
        """Returns a run's highest loss near its end, or infinity if it leaves the window."""
        path, (low, high) = run.path, np.transpose(self.window)
        if run.diverged or path is None or (path.T.clip(low, high) != path.T).any():
            return np.inf
        is_late = run.marks >= (1 - _JUDGED_SHARE) * run.taken
        return float(self.problem.evaluate(path[:, is_late]).max())

    def _every_position(self, run: Record) -> Array:
        """Repeats a run and keeps every step, since a race keeps only some of the later ones."""
        assert run.runs and run.path is not None
        if not run.setup.rule:
            return run.path.T
        steps = run.runs.recipe.budget
        recipe = replace(run.runs.recipe, optimizer=run.setup.rule, marks=np.arange(steps + 1))
        (runs,) = advance(self.problem, [Runs.begin(self.problem, recipe, [run.rate])], [steps])
        return runs.history[:, :, 0]


def _landmark(problem: FormulaProblem | LinearProblem) -> Landmark:
    """Returns the point that Newton's method reaches from the problem's start."""
    visited: list[Array] = []
    Newton().run(problem, 1.0, _NEWTON_STEPS, visited.append)
    point = visited[-1][:, None]
    curvatures = np.linalg.eigvalsh(problem.hessians(point)[0])
    return Landmark(point[:, 0], float(problem.evaluate(point)[0]), curvatures)
