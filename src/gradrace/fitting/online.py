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
from gradrace.racing.entrants import entrants_for
from gradrace.rows.rows import wider
from gradrace.rows.scaling import Moments
from gradrace.rules.adaptive import Adagrad, Adam

# Its steps shrink by themselves, so it needs neither a budget nor much of a rate.
_DEFAULT = Adagrad, 0.3
_FOR_NETWORKS = Adam, 1e-3


@dataclass(frozen=True)
class Online:
    """The scaling follows all rows so far, and the model is carried over each time it changes."""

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
        """To go on from a fit, on all columns: later rows may use those that it did not."""
        moments, columns = problem.training.moments, problem.names.columns
        extremes = problem.training.extremes if model.layers else None
        if isinstance(columns, Numbered):
            extremes = None if extremes is None else columns.widened(extremes)
            wide = map(columns.widened, (moments.means, moments.variances, moments.stored))
            model, moments = model.widened(columns), Moments(moments.count, moments.weight, *wide)
        return cls(model, (moments, problem.training.target_moments), extremes=extremes)

    def after(
        self,
        examples: Examples,
        task: Task,
        options: Options,
    ) -> tuple[Online, str, float]:
        """Also gives the optimizer's name and its rate."""
        rows = rows_of(examples, task.classes)
        if self.moments:
            rows.moments = self.moments[0].joined(rows.moments)
            rows.target_moments = self.moments[1].joined(rows.target_moments)
        if self.extremes is not None:
            rows.extremes = wider(self.extremes, rows.extremes)
        moments = rows.moments, rows.target_moments
        problem = problem_for(rows, None, task, examples.names)
        usual, usual_rate = _FOR_NETWORKS if task.hidden else _DEFAULT
        entrant, *others = entrants_for(problem, options, [usual])
        setup, steps, taken = entrant.first, options.steps, self.steps
        if others or entrant.lists or (entrant.rates or ())[1:] or not (rule := setup.rule):
            raise InputError("partial_fit takes one rule, one rate and no lists.")
        (rate,) = entrant.rates or (rule.step_lr if options.optimizer else usual_rate,)
        sampling = Sampling(setup.batch_size, options.seed + taken, skipped=taken)
        recipe = Recipe(rule, sampling, steps or 1, np.zeros(1, np.int64), True, problem.target())
        if steps is None and "budget" in recipe.step.update.clock.inputs:
            raise InputError("with partial_fit, this schedule needs the whole budget: set steps.")
        runs = Runs.begin(problem, recipe, [rate])
        if taken and self.state.keys() == runs.state.keys():
            state = {name: array.astype(problem.dtype) for name, array in self.state.items()}
            carry = self.carry if self.carry.keys() == runs.carry.keys() else runs.carry
            runs = replace(runs, state=state, carry=carry, shaped=self.shaped)
        if model := self.model:
            point = model.point(problem)
            runs = replace(runs, params=point.astype(problem.dtype)[:, None])
        runs = replace(runs, step=taken, taken=runs.taken + taken)
        (runs,) = advance(problem, [runs], [taken + problem.steps_per_epoch(setup.batch_size)])
        if not np.isfinite(loss := float(problem.evaluate(runs.params)[0])):
            raise FitError(f"{entrant.label} diverged at lr {rate:g}. Use a smaller lr.")
        extremes = rows.extremes if task.hidden else None
        model = Predictor.of(problem, runs.params[:, 0])
        later = Online(
            model, moments, loss, extremes, runs.step, runs.state, runs.carry, runs.shaped
        )
        return later, rule.name, rate
