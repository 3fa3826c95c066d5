"""How each run ended, and how its loss went on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gradrace.base.arrays import Array
from gradrace.engine.runs import Runs
from gradrace.problems.problem import Problem
from gradrace.racing.cards import Card
from gradrace.racing.entrants import Entrant

_BYTES_AT_ONCE = 2**25


@dataclass(eq=False, slots=True)
class Finish:
    entrant: Entrant
    runs: Runs
    index: int
    loss: float
    validation_loss: float | None
    # On the held-out rows if there are any, else on the training rows.
    accuracy: float | None
    diverged: bool
    _known_losses: dict[int, float] | None = None
    # Gives the position where `runs` holds none, to save memory.
    recall: Callable[[], Array] | None = None
    # For a network. Its `model` stands in for the position.
    card: Card | None = None

    @property
    def known_losses(self) -> dict[int, float]:
        """By mark, worked out when first needed: all of them cost more than the training."""
        if self._known_losses is None:
            self._known_losses = {}
        return self._known_losses

    @property
    def rate(self) -> float:
        return float(self.runs.rates[self.index])

    @property
    def taken(self) -> int:
        return int(self.runs.taken[self.index])

    @property
    def position(self) -> Array:
        if self.card:
            return np.asarray(self.card.model)
        return self.recall() if self.recall else self.runs.positions[:, self.index]

    @property
    def marks(self) -> Array:
        marks = self.runs.recipe.marks
        return marks[: np.searchsorted(marks, self.taken, side="right")]

    @property
    def path(self) -> Array | None:
        """(parameters, marks), where the recipe keeps it."""
        keeps_path = self.runs.recipe.keeps_path
        return self.runs.history[: len(self.marks), :, self.index].T if keeps_path else None


def finish(problem: Problem, groups: Sequence[tuple[Entrant, Runs]]) -> list[Finish]:
    """Scores all runs in one pass over the data."""
    each = [runs.positions for _, runs in groups]
    points = np.concatenate(each, axis=1) if each[1:] else each[0]
    scores, held_out = problem.scores(points), problem.held_out_scores(points)
    # Zero times anything but a finite number is NaN.
    with np.errstate(invalid="ignore"):
        sound = np.einsum("p,pr->r", np.zeros(len(points), points.dtype), points) == 0
    losses = np.where(sound, scores.loss, np.nan)
    diverged = ~((-np.inf < losses) & (losses <= problem.ceiling))
    validation_losses, accuracies = (
        [None] * len(losses) if own is None else np.where(sound, own, np.nan).tolist()
        for own in (held_out and held_out.loss, (held_out or scores).accuracy)
    )
    columns = losses.tolist(), validation_losses, accuracies, diverged.tolist()
    finishes: list[Finish] = []
    for entrant, runs in groups:
        own = slice(len(finishes), len(finishes) + len(runs))
        if not runs.recipe.keeps_path and runs.step == runs.recipe.budget:
            runs.history[-1] = losses[own]
        results = (column[own] for column in columns)
        finishes += map(partial(Finish, entrant, runs), range(len(runs)), *results)
    return finishes


def losses_at(problem: Problem, wanted: Sequence[tuple[Finish, Sequence[int]]]) -> list[Array]:
    """Each run's losses at the marks with these indices. The points share passes over the data."""
    for run, places in wanted:
        if not run.runs.recipe.keeps_path:
            run.known_losses.update({at: run.runs.history[at, run.index] for at in places})
    missing = [(run, at) for run, places in wanted for at in places if at not in run.known_losses]
    at_once = _BYTES_AT_ONCE // (8 * len(problem.start)) + 1
    for first in range(0, len(missing), at_once):
        batch = missing[first : first + at_once]
        points = np.array([run.runs.history[at, :, run.index] for run, at in batch]).T
        for (run, at), loss in zip(batch, problem.evaluate(points).tolist(), strict=True):
            run.known_losses[at] = loss
    return [np.array([run.known_losses[at] for at in places]) for run, places in wanted]
