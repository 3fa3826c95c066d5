"""Training on batches as they arrive, one epoch for each."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from gradrace.base.arrays import Array, Numbered
from gradrace.base.errors import FitError, InputError
from gradrace.engine.advance import advance
from gradrace.engine.bound_run import BoundRun
from gradrace.engine.matrices import matrices_of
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
# Up to here a batch's loss is one sum, and its epoch is too short to need a thread for Ctrl-C.
_MOST_ROWS_KEPT, _MOST_EFFORT_KEPT = 2**10, 1e8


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

    def with_earlier_moments(self, rows: Chunk) -> Chunk:
        """Returns the rows, with the moments and the extremes of all rows so far."""
        if self.moments:
            rows.moments = self.moments[0].joined(rows.own_moments)
            rows.target_moments = self.moments[1].joined(rows.own_target_moments())
        if self.extremes is not None:
            rows.extremes = wider(self.extremes, rows.own_extremes())
        return rows

    def resumed(self, problem: DataProblem, recipe: Recipe, rate: float) -> Runs:
        """Returns a run at the model so far, with the optimizer's state if that still fits."""
        runs = Runs.begin(problem, recipe, [rate])
        if self.steps and self.state.keys() == runs.state.keys():
            state = {name: array.astype(problem.dtype) for name, array in self.state.items()}
            carry = self.carry if self.carry.keys() == runs.carry.keys() else runs.carry
            runs = replace(runs, state=state, carry=carry, shaped=self.shaped)
        if self.model:
            runs = replace(runs, params=self.model.point(problem).astype(problem.dtype)[:, None])
        return replace(runs, step=self.steps, taken=runs.taken + self.steps)


class BatchTrainer:
    """Trains under one set of options. It keeps what a like batch can use again, but no result."""

    # The optimizer and the rate of the latest batch.
    rule: Rule
    rate: float
    _setup: Setup

    def __init__(self, task: Task, options: Options) -> None:
        self._task, self._options = task, options
        self._form: Hashable = None
        self._kernels: _Kernels | None = None
        # The kernels hold the optimizer's state of this one.
        self._latest: Online | None = None

    def after(self, online: Online, examples: Examples, seed: int) -> Online:
        """Returns the model and its optimizer after one epoch on the examples."""
        rows = online.with_earlier_moments(rows_of(examples, self._task.classes))
        moments, seed = (rows.moments, rows.target_moments), seed + online.steps
        latest, self._latest, form = self._latest, None, _form_of(rows)
        if self._kernels and online is latest and online.model and form == self._form:
            problem = self._kernels.problem
            problem.train_on(rows)
            runs, loss = self._kernels.epoch(online.model.point(problem), seed, online.steps)
        else:
            problem = problem_for(rows, None, self._task, examples.names)
            runs, loss = self._epoch(problem, self._start(problem, online, form, seed))
        if not (runs and math.isfinite(loss)):
            raise FitError(
                "{optimizer} diverged at lr {rate:g}. Use a smaller lr.",
                optimizer=self._setup.entrant.label,
                rate=self.rate,
            )
        extremes = rows.extremes if self._task.hidden else None
        model = Predictor.of(problem, runs.params[:, 0])
        state, carry = _copied(runs.state), _copied(runs.carry)
        steps = int(runs.taken[0])
        self._latest = Online(model, moments, loss, extremes, steps, state, carry, runs.shaped)
        return self._latest

    def _start(self, problem: DataProblem, online: Online, form: Hashable, seed: int) -> Runs:
        """Returns the run before its epoch."""
        options, self._kernels = self._options, None
        if form != self._form:
            self._setup, self.rule, self.rate = _optimizer(problem, options)
            self._form = form
        sampling = Sampling(self._setup.batch_size, seed, skipped=online.steps)
        marks = np.zeros(1, np.int64)
        recipe = Recipe(self.rule, sampling, options.steps or 1, marks, True, problem.target())
        if options.steps is None and "budget" in recipe.step.update.clock.inputs:
            raise InputError("with partial_fit, this schedule needs the whole budget: set steps.")
        return online.resumed(problem, recipe, self.rate)

    def _epoch(self, problem: DataProblem, run: Runs) -> tuple[Runs | None, float]:
        """Returns the run after an epoch, and its loss. Keeps the kernels if it can."""
        length = problem.steps_per_epoch(self._setup.batch_size)
        is_small = problem.rows <= _MOST_ROWS_KEPT and problem.effort(None) <= _MOST_EFFORT_KEPT
        if is_small and not (problem.sparse_rows or matrices_of(problem, self.rule)):
            self._kernels = _Kernels(problem, run, length)
            return self._kernels.epoch(run.params[:, 0], run.recipe.sampling.seed, run.step)
        (run,) = advance(problem, [run], [run.step + length])
        return run, float(problem.evaluate(run.params)[0])


class _Kernels:
    """The bound kernels of a run and of its loss, which each batch is copied into."""

    def __init__(self, problem: DataProblem, run: Runs, epoch_steps: int) -> None:
        self.problem, self._epoch_steps = problem, epoch_steps
        # The kernels overwrite what they are bound to, so that must not be the user's or a model's.
        on_copies = problem.on(copy.deepcopy(problem.training.first))
        self._run = BoundRun(on_copies, run)
        self._sums = on_copies.bind_sums(run.params, np.zeros(1, np.int64))

    def epoch(self, point: Array, seed: int, steps: int) -> tuple[Runs | None, float]:
        """Trains on the problem's present rows from this point. Returns the run and its loss."""
        problem, rows = self.problem, self.problem.training.first
        batch = {
            "features": rows.features,
            "targets": rows.targets,
            "centres": rows.scaling.centres,
            "factors": rows.scaling.factors,
            **({} if rows.weights is None else {"weights": rows.weights}),
            **rows.scalars(problem.loss.delta),
        }
        l2, l1 = problem.scaled_penalties()
        # With no window, the rows are shuffled afresh.
        drawn = {"seed": seed, "skipped": steps, "window": -1, "l2": l2, "l1": l1}
        arguments = batch | drawn | {"params": point[:, None]}
        if not (run := self._run.advance(steps + self._epoch_steps, arguments)):
            return None, math.nan
        self._sums.assign(batch | {"params": run.params, "sums": 0})
        self._sums()
        loss = self._sums.arguments["sums"].item(0) / problem.rows * float(problem.units.loss)
        if problem.l2 or problem.l1:
            with np.errstate(all="ignore"):
                loss += float(problem.penalty(run.params)[0])
        return run, loss


def _form_of(rows: Chunk) -> Hashable:
    """Returns what two batches must share for the same kernels and optimizer to serve both."""
    types = rows.features.dtype, rows.targets.dtype
    return rows.is_sparse, rows.features.shape, types, rows.weights is None


def _copied(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name: array.copy() for name, array in arrays.items()}


def _optimizer(problem: DataProblem, options: Options) -> tuple[Setup, Rule, float]:
    """Returns the one setup that the options name, its rule and its rate."""
    usual, usual_rate = _FOR_NETWORKS if problem.task.hidden else _DEFAULT
    entrant, *others = entrants_for(problem, options, [usual])
    setup, rates = entrant.first, entrant.rates or ()
    if others or entrant.lists or len(rates) > 1 or not setup.rule:
        raise InputError("partial_fit takes one rule, one rate and no lists.")
    (rate,) = rates or (setup.rule.step_lr if options.optimizer else usual_rate,)
    return setup, setup.rule, rate
