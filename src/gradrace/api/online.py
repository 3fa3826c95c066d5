"""Training on batches as they arrive, one epoch for each."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gradrace.models.linear import LinearModel
from gradrace.problems.dense import DenseRows
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Array, Sampling
from gradrace.problems.supervised import Examples, Task, checked_moments, dense_rows
from gradrace.racing.advance import advance
from gradrace.racing.entrants import OptimizerSpec, Shared, entrants_for
from gradrace.racing.runs import Recipe, Runs
from gradrace.results.errors import FitError, InputError
from gradrace.rules.yardsticks import Yardstick

# Its steps shrink by themselves, so it needs neither a budget nor much of a rate.
_DEFAULT, _DEFAULT_RATE = "adagrad", 0.3


@dataclass(frozen=True)
class Tally:
    """The weight, means and variances of all rows so far. The target is the last column."""

    weight: float
    means: Array
    variances: Array

    @classmethod
    def of(cls, rows: DenseRows, columns: tuple[str, ...]) -> Tally:
        means, spreads = map(np.append, checked_moments(rows, columns), rows.target_moments())
        return cls(
            rows.count if rows.weights is None else float(rows.weights.sum()), means, spreads**2
        )

    def joined(self, other: Tally) -> Tally:
        weight = self.weight + other.weight
        share, apart = other.weight / weight, other.means - self.means
        variances = (1 - share) * (self.variances + share * apart**2) + share * other.variances
        return Tally(weight, self.means + share * apart, variances)


@dataclass(frozen=True)
class Online:
    """The scaling follows all rows so far, and the model is carried over each time it changes."""

    model: LinearModel | None = None
    tally: Tally | None = None
    runs: Runs | None = None
    loss: float = np.nan

    def after(
        self,
        examples: Examples,
        task: Task,
        optimizer: OptimizerSpec | None,
        shared: Shared,
        steps: int | None,
        seed: int,
        log_target: bool,
    ) -> Online:
        rows = dense_rows(examples, task.classes)
        tally = Tally.of(rows, examples.columns)
        tally = self.tally.joined(tally) if self.tally else tally
        if task.scale:
            means, spreads = tally.means, np.sqrt(tally.variances)
            target = float(means[-1]), float(spreads[-1])
            rows = rows.standardised((means[:-1], spreads[:-1]), task.loss.name, target)
        labels = {"columns": list(examples.columns), "target": "y", "scaled": task.scale}
        problem = LinearProblem(rows, None, task.loss, task.l2, task.l1, task.classes, labels)
        entrant, *others = entrants_for(problem, optimizer or _DEFAULT, shared)
        if others or (entrant.rates or ())[1:] or isinstance(entrant.rule, Yardstick):
            raise InputError("partial_fit takes one element-wise optimizer and one rate.")
        (rate,) = entrant.rates or (entrant.rule.step_lr if optimizer else _DEFAULT_RATE,)

        taken = self.runs.step if self.runs else 0
        sampling = Sampling(entrant.batch_size, seed + taken, skipped=taken)
        recipe = Recipe(
            entrant.rule, sampling, steps or 1, np.zeros(1, np.int64), True, bool(task.l1)
        )
        if steps is None and "budget" in recipe.step.update.clock.inputs:
            raise InputError("with partial_fit, this schedule needs the whole budget: set steps.")
        runs = Runs.begin(problem, recipe, [rate])
        if (old := self.runs) and old.state.keys() == runs.state.keys():
            state = {name: array.astype(problem.dtype) for name, array in old.state.items()}
            runs = replace(
                runs,
                state=state,
                carry=old.carry if old.carry.keys() == runs.carry.keys() else runs.carry,
            )
        if model := self.model:
            point = problem.from_centred(model.centres, model.slopes, model.offsets)
            runs = replace(runs, params=point.astype(problem.dtype)[:, None])
        runs = replace(runs, step=taken, taken=runs.taken + taken)
        (runs,) = advance(problem, [runs], [taken + problem.steps_per_epoch(entrant.batch_size)])
        if not np.isfinite(loss := float(problem.evaluate(runs.params)[0])):
            raise FitError(f"{entrant.label} diverged at lr {rate:g}. Use a smaller lr.")
        return Online(
            LinearModel.of(problem, runs.params[:, 0], log_target=log_target), tally, runs, loss
        )
