"""One run of a race, as users read it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.verdict import Diagnosis, Verdict
from gradrace.problems.problem import Problem
from gradrace.racing.finishes import Finish, losses_at

Models = Callable[[Finish, Verdict], Any]


class Run:
    """One optimizer at one learning rate and seed. Everything is in the user's units."""

    def __init__(self, finish: Finish, diagnosis: Diagnosis, models: Models | None) -> None:
        self._diagnosis, self._finish, self._models = diagnosis, finish, models

    @property
    def _problem(self) -> Problem:
        return self._diagnosis.problem

    @property
    def loss(self) -> float:
        return self._finish.loss

    @property
    def validation_loss(self) -> float | None:
        return self._finish.validation_loss

    @property
    def accuracy(self) -> float | None:
        return self._finish.accuracy

    @property
    def optimizer(self) -> str:
        return self._finish.entrant.rule.name

    @property
    def label(self) -> str:
        return self._finish.entrant.label

    @property
    def lr(self) -> float:
        return self._finish.rate

    @property
    def seed(self) -> int:
        return self._finish.runs.recipe.sampling.seed

    @property
    def steps(self) -> int:
        return self._finish.taken

    @property
    def score(self) -> float | None:
        """By the function given as `rank_by`."""
        card = self._finish.card
        return card.readings[card.kept].score if card and card.sound else None

    @property
    def settings(self) -> dict[str, Any]:
        """Those that differ from the optimizer's defaults."""
        return self._finish.entrant.rule.description()

    @property
    def batch_size(self) -> int | None:
        """Rows in each step; None for a formula."""
        rows = self._problem.rows
        size = self._finish.entrant.batch_size or rows
        return (self._problem.fixed_batch or size) if rows else None

    @property
    def epochs(self) -> float | None:
        per_epoch = self._problem.steps_per_epoch(self._finish.entrant.batch_size)
        return self.steps / per_epoch if self._problem.rows else None

    @property
    def verdict(self) -> str:
        """minimum, saddle, unbounded, diverged, oscillating, slow or undecided."""
        return self._diagnosis.verdict(self._finish).name

    @property
    def reason(self) -> str:
        return self._diagnosis.verdict(self._finish).reason

    @property
    def gap(self) -> float | None:
        """How far the loss lies above the optimum, or above the local minimum that it is near."""
        return self._diagnosis.verdict(self._finish).gap

    @cached_property
    def model(self) -> Any:
        """What it learnt from data. None if it diverged, or if a network lost to another rate."""
        finish = self._finish
        if not self._models or finish.diverged or (finish.card and finish.card.model is None):
            return None
        return self._models(finish, self._diagnosis.verdict(finish))

    @property
    def code(self) -> str:
        """The line of Python that builds its optimizer."""
        return self._problem.code(self._finish.entrant.rule, self.lr)

    @property
    def validation_losses(self) -> Array | None:
        """For a network, at each of `history_steps` but the first."""
        if not (card := self._finish.card) or self.validation_loss is None:
            return None
        return np.array([reading.validation_loss for reading in card.readings])

    @cached_property
    def params(self) -> Array:
        """A formula's variables, or coefficients and then the intercept, a row for each class.

        For a built-in network that kept its model, each layer's (inputs + 1, units) in turn.
        """
        if (card := self._finish.card) and not isinstance(card.model, np.ndarray):
            return np.zeros(0)
        params: Array = self._problem.in_user_units(self._finish.position[:, None])[0]
        return params

    @property
    def history_steps(self) -> Array:
        """The steps that `path` and `losses` belong to: each at first, then ever fewer."""
        return self._finish.marks.copy()

    @cached_property
    def path(self) -> Array | None:
        """`params` at each of `history_steps`; None where a race was too large to keep them."""
        path = self._finish.path
        return None if path is None else self._problem.in_user_units(path)

    @cached_property
    def losses(self) -> Array:
        """The whole objective at each of `history_steps`."""
        return losses_at(self._problem, [(self._finish, range(len(self._finish.marks)))])[0]

    def to_dict(self, with_params: bool = True) -> dict[str, Any]:
        names = (
            *("optimizer", "label", "lr", "settings", "batch_size", "seed", "steps", "epochs"),
            *("loss", "validation_loss", "accuracy", "verdict", "reason", "gap"),
        )
        params: dict[str, Any] = {"params": self.params.tolist()} if with_params else {}
        if card := self._finish.card:
            params |= {"score": self.score, "ended": card.fate or "finished", "code": self.code}
        return {name: getattr(self, name) for name in names} | params

    def __repr__(self) -> str:
        return f"<Run {self.label} lr={self.lr:g} steps={self.steps} loss={self.loss:.6g}>"
