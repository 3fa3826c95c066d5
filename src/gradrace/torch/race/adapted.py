"""The result of racing a framework's training, with recipes in that framework's terms."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from gradrace.api.request import TORCH_ARGUMENTS, Request
from gradrace.api.result import Race
from gradrace.api.run import Models, Run
from gradrace.base.errors import InputError
from gradrace.diagnosis.outcome import Outcome
from gradrace.racing.records import Record
from gradrace.torch.adapters.adapter import Adapted
from gradrace.torch.adapters.own_optimizer import OwnOptimizer
from gradrace.torch.race import framework_recipes as recipes
from gradrace.torch.race.entrants import built
from gradrace.torch.race.problem import TorchProblem
from gradrace.torch.race.trainer_arguments import TrainerChanges


@dataclass(frozen=True)
class _AdaptedOutcome(Outcome[TorchProblem]):
    """An outcome that knows the framework's own optimizer and, for a `Trainer`, its arguments."""

    own: OwnOptimizer | None = None
    arguments: Any = None

    def is_own(self, run: Record) -> bool:
        """Returns whether the run had the framework's own optimizer."""
        return bool(self.own) and getattr(run.setup.optimizer, "make", None) is self.own

    def changes(self, run: Record) -> TrainerChanges:
        return TrainerChanges(self.arguments, self.own, self.is_own(run), self.ranking, run)

    def recipe(self, run: Record) -> str:
        plain = None if self.is_own(run) else super().recipe(run)
        if self.arguments is None:
            return recipes.for_lightning(plain)
        return recipes.for_trainer(plain, self.changes(run))


class AdaptedRun(Run):
    """A run of a framework's training."""

    _outcome: _AdaptedOutcome

    @property
    def code(self) -> str:
        """The Python that builds its optimizer. For the user's own, that is its recipe."""
        is_own = self._outcome.is_own(self._record)
        return self._outcome.recipe(self._record) if is_own else super().code


class TrainerRun(AdaptedRun):
    """A run of a Hugging Face `Trainer`, with what a new one needs to repeat it.

    The race shuffles and seeds as `Trainer` does, so the same first weights lead to the same model
    up to rounding. Dropout's masks differ if the new trainer evaluates on the way. The run's
    `score` is the trainer's `metric_for_best_model`, negated if lower is better.
    """

    @property
    def training_arguments(self) -> Any:
        """A copy of the trainer's arguments for this run, with `max_steps` at its best check."""
        arguments = copy.copy(self._outcome.arguments)
        changes = self._outcome.changes(self._record).by_name()
        for name, value in changes.items():
            # The names of optimizers and schedules are held as members of an enum.
            old = getattr(arguments, name)
            setattr(arguments, name, type(old)(value) if isinstance(old, str) else value)
        if changes.keys() & {"bf16", "fp16"}:
            precision = "bf16" if arguments.bf16 else "fp16" if arguments.fp16 else "no"
            arguments.mixed_precision = precision
        return arguments

    @property
    def needs_optimizers(self) -> bool:
        """Whether `training_arguments` cannot name its optimizer and schedule.

        Where they can, `Trainer` warms up one step later than the run did.
        """
        return self._outcome.changes(self._record).needs_optimizers

    def optimizers(self, model: nn.Module) -> tuple[Any, Any]:
        """Returns its optimizer and scheduler for a model, to pass to `Trainer` as `optimizers`."""
        outcome, setup = self._outcome, self._record.setup
        if outcome.own and outcome.is_own(self._record):
            if not outcome.own.build:
                raise InputError("a pickled race does not keep the trainer's own optimizer.")
            optimizer, (scheduler,), _ = outcome.own.build(model)
            return optimizer, scheduler
        optimizer = built(setup.optimizer, model, self.lr, outcome.problem.groups)
        schedule, steps = setup.schedule, outcome.ranking.steps_of(setup)
        return optimizer, LambdaLR(optimizer, lambda taken: schedule.at(taken + 1, steps))


class AdaptedRace(Race):
    """The race of a `Trainer` or a `LightningModule`."""

    def __init__(
        self,
        adapted: Adapted,
        request: Request,
        outcome: Outcome,
        notes: Sequence[str],
        models: Models,
    ) -> None:
        parts = {field.name: getattr(outcome, field.name) for field in fields(outcome)}
        outcome = _AdaptedOutcome(**parts, own=adapted.own, arguments=adapted.arguments)
        super().__init__(request, outcome, notes, models)
        self._is_trainer = adapted.arguments is not None
        kind = TrainerRun if self._is_trainer else AdaptedRun
        self.runs = [kind(record, outcome, models) for record in outcome.records]

    @property
    def command(self) -> str:
        """The Python call that runs this race again."""
        if not self._is_trainer:
            return super().command
        return super().command.replace(", ".join(TORCH_ARGUMENTS), "trainer", 1)
