"""Training on batches as they arrive, one epoch for each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from gradrace.base.arrays import Array, Numbered
from gradrace.base.errors import FitError, InputError
from gradrace.engine.advance import advance
from gradrace.engine.runs import Recipe, Runs
from gradrace.models.predictor import Predictor
from gradrace.options import Options
from gradrace.problems.data import DataProblem, Task
from gradrace.problems.problem import Sampling
from gradrace.problems.supervised import Examples, problem_for, rows_of
from gradrace.racing.entrants import Setup, entrants_for
from gradrace.rows.rows import Chunk, wider
from gradrace.rows.scaling import Moments
from gradrace.rules.adaptive import Adagrad, Adam
from gradrace.rules.rule import Rule

# Its steps shrink by themselves, so it needs neither a budget nor much of a rate.
_DEFAULT = Adagrad, 0.3
_FOR_NETWORKS = Adam, 1e-3


@dataclass(frozen=True)
class Online:
    """A model and its optimizer between two batches.

    The scaling follows all rows so far, and the model is carried over each time that it changes.
    """

    model: Predictor | None = None
    # Of the features and of the target.
    moments: tuple[Moments, Moments] | None = None
    loss: float = np.nan
    # Only a network's scaling needs them.
    extremes: Array | None = None
    # The optimizer's steps so far, and what it remembers of them.
    steps: int = 0
    state: Mapping[str, Array] = field(default_factory=dict)
    carry: Mapping[str, Array] = field(default_factory=dict)
    shaped: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Predictor, problem: DataProblem) -> Online:
        """Returns a fit's model to go on from, on all columns, since later rows may use any."""
        moments, columns = problem.training.moments, problem.names.columns
        extremes = problem.training.extremes if model.layers else None
        if isinstance(columns, Numbered):
            extremes = None if extremes is None else columns.widened(extremes)
            wide = map(columns.widened, (moments.means, moments.variances, moments.stored))
            model, moments = model.widened(columns), Moments(moments.count, moments.weight, *wide)
        return cls(model, (moments, problem.training.target_moments), extremes=extremes)

    def after(self, examples: Examples, task: Task, options: Options) -> tuple[Online, str, float]:
        """Trains for one epoch. Returns the new state, the optimizer's name and its rate."""
        rows = self._with_earlier_moments(rows_of(examples, task.classes))
        moments = rows.moments, rows.target_moments
        problem = problem_for(rows, None, task, examples.names)
        setup, rule, rate = _optimizer(problem, options)
        runs = self._resumed(problem, self._recipe(problem, rule, setup, options), rate)
        (runs,) = advance(problem, [runs], [self.steps + problem.steps_per_epoch(setup.batch_size)])
        loss = float(problem.evaluate(runs.params)[0])
        if not np.isfinite(loss):
            raise FitError(
                "{optimizer} diverged at lr {rate:g}. Use a smaller lr.",
                optimizer=setup.entrant.label,
                rate=rate,
            )
        extremes = rows.extremes if task.hidden else None
        model = Predictor.of(problem, runs.params[:, 0])
        later = Online(
            model, moments, loss, extremes, runs.step, runs.state, runs.carry, runs.shaped
        )
        return later, rule.name, rate

    def _with_earlier_moments(self, rows: Chunk) -> Chunk:
        if self.moments:
            rows.moments = self.moments[0].joined(rows.moments)
            rows.target_moments = self.moments[1].joined(rows.target_moments)
        if self.extremes is not None:
            rows.extremes = wider(self.extremes, rows.extremes)
        return rows

    def _recipe(self, problem: DataProblem, rule: Rule, setup: Setup, options: Options) -> Recipe:
        sampling = Sampling(setup.batch_size, options.seed + self.steps, skipped=self.steps)
        marks = np.zeros(1, np.int64)
        recipe = Recipe(rule, sampling, options.steps or 1, marks, True, problem.target())
        if options.steps is None and "budget" in recipe.step.update.clock.inputs:
            raise InputError("with partial_fit, this schedule needs the whole budget: set steps.")
        return recipe

    def _resumed(self, problem: DataProblem, recipe: Recipe, rate: float) -> Runs:
        """Returns a run at the model so far, with the optimizer's state if that still fits."""
        runs = Runs.begin(problem, recipe, [rate])
        if self.steps and self.state.keys() == runs.state.keys():
            state = {name: array.astype(problem.dtype) for name, array in self.state.items()}
            carry = self.carry if self.carry.keys() == runs.carry.keys() else runs.carry
            runs = replace(runs, state=state, carry=carry, shaped=self.shaped)
        if self.model:
            runs = replace(runs, params=self.model.point(problem).astype(problem.dtype)[:, None])
        return replace(runs, step=self.steps, taken=runs.taken + self.steps)


def _optimizer(problem: DataProblem, options: Options) -> tuple[Setup, Rule, float]:
    """Returns the one setup that the options name, its rule and its rate."""
    usual, usual_rate = _FOR_NETWORKS if problem.task.hidden else _DEFAULT
    entrant, *others = entrants_for(problem, options, [usual])
    setup, rates = entrant.first, entrant.rates or ()
    if others or entrant.lists or len(rates) > 1 or not setup.rule:
        raise InputError("partial_fit takes one rule, one rate and no lists.")
    (rate,) = rates or (setup.rule.step_lr if options.optimizer else usual_rate,)
    return setup, setup.rule, rate
