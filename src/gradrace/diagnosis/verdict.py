"""What is concluded about runs, whatever the problem."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.facts import verdicts as reasons
from gradrace.facts.fact import Fact, paragraph
from gradrace.problems.problem import Problem
from gradrace.racing.records import Record, losses_at

# So many of a run's last marks show whether its loss keeps growing.
_MARKS_FOR_GROWTH = 9
# To see whether a run bounces, so many of its late positions are sampled,
_SAMPLES = 5
# and its last positions are averaged, so many at a time.
_AVERAGED = (2, 4, 16)
# An average of late positions that leaves less than this share of the gap shows bouncing.
_CLOSER = 0.7


@dataclass(frozen=True)
class Minimum:
    """A checked local minimum of a function."""

    at: Array
    value: float
    # False on the flat floor of a valley, where every point is as good.
    isolated: bool = True


class Verdict:
    """How a run ended, and the facts that show it.

    Attributes:
        name: one word, such as "minimum", "slow" or "diverged".
        gap: how far the loss lies above the optimum, or above the run's own local minimum.
        minimum: the local minimum of a function that the run is at, or is heading for.
    """

    def __init__(
        self, name: str, *facts: Fact, gap: float | None = None, minimum: Minimum | None = None
    ) -> None:
        self.name, self.facts, self.gap, self.minimum = name, facts, gap, minimum

    @property
    def reason(self) -> str:
        """The facts in words."""
        return paragraph(self.facts)

    def floor_under(self, run: Record) -> float | None:
        """Returns the loss at the minimum that the run has reached, or None if it has not."""
        return run.loss - (self.gap or 0.0) if self.name == "minimum" else None


@dataclass(eq=False)
class Basin:
    """A local minimum, and the runs that reached it or nearly did."""

    minimum: Minimum
    runs: set[Record] = field(default_factory=set)
    # Whether small steps from the start lead here.
    home: bool = False


class Diagnosis(ABC):
    """Gives verdicts on the runs of one race. Each kind of problem has a subclass.

    Runs are judged only when they are asked about, in batches that cost little more than one run.
    """

    batch = 256
    # Whether the runs that tie for the lowest loss have all reached the minimum if one has.
    leaders_agree = False

    def __init__(self, problem: Problem, runs: Sequence[Record]) -> None:
        self.problem, self.runs = problem, list(runs)
        self._verdicts: dict[Record, Verdict] = {}

    @cached_property
    def _indices(self) -> dict[Record, int]:
        return {run: index for index, run in enumerate(self.runs)}

    def verdict(self, run: Record) -> Verdict:
        """Returns the verdict on a run, and judges the rest of its batch along with it."""
        if run not in self._verdicts:
            first = self._indices[run] // self.batch * self.batch
            self.verdicts(self.runs[first : first + self.batch])
        return self._verdicts[run]

    def verdicts(self, runs: Sequence[Record]) -> list[Verdict]:
        """Returns the verdicts on these runs. No run is judged twice."""
        missing = [run for run in runs if run not in self._verdicts]
        for first in range(0, len(missing), self.batch):
            batch = missing[first : first + self.batch]
            self._verdicts.update(zip(batch, self.judge(batch), strict=True))
        return [self._verdicts[run] for run in runs]

    def floor(self, run: Record) -> float | None:
        """Returns the loss at the minimum that the run has reached, or None if it has not."""
        return self.verdict(run).floor_under(run)

    @abstractmethod
    def judge(self, runs: Sequence[Record]) -> list[Verdict]:
        """Works out a verdict for each run of one batch."""

    @abstractmethod
    def facts(self, shown: Sequence[Record]) -> dict[str, Any]:
        """Returns JSON values about the problem, as far as the `shown` runs explored it."""

    @cached_property
    def unbounded(self) -> bool:
        """Whether the loss falls without limit."""
        return False

    def basins(self) -> list[Basin]:
        """Returns the local minima that runs ended in: the start's own, and then the lowest."""
        return []

    def optimum_at(self) -> Array | None:
        """Returns the parameters of a model's checked optimum, in the units of training."""
        return None

    def has_diverged(self, run: Record) -> bool:
        """Returns whether the run's loss passed the ceiling, or is on its way there."""
        return run.diverged or self.is_growing(run)

    def is_growing(self, run: Record) -> bool:
        """Returns whether the run's loss is above the start's, and still rises without slowing."""
        # With mini-batches, a rise may be no more than noise.
        if run.setup.batch_size is not None or not run.loss > self.problem.start_loss:
            return False
        marks = _late_marks(run)[-_MARKS_FOR_GROWTH:]
        if not len(marks):
            return False
        losses = losses_at(self.problem, [(run, marks)])[0]
        if len(losses) > 4:
            # Every second step of a diverging run may be a fall.
            losses = losses[::-2][::-1]
        rises = np.diff(losses)
        # Rises that die away lead to a cycle.
        return bool(len(rises) and (rises > 0).all() and (rises[1:] >= 0.99 * rises[:-1]).all())

    def blow_up(self, run: Record) -> Fact:
        """Returns what happened to the loss of a run that diverged."""
        if math.isfinite(run.loss):
            return reasons.LossRose(start=self.problem.start_loss, loss=run.loss)
        if self.problem.rows:
            return reasons.Overflowed(steps=run.taken)
        return reasons.OverflowedOrLeftDomain(steps=run.taken)


def bouncing(
    problem: Problem,
    runs: Sequence[Record],
    floors: Sequence[float],
    gaps: Callable[[Array, Array], Array],
) -> list[bool]:
    """Returns whether each run bounces around a minimum, whose loss is that run's floor.

    A run bounces if averaging its late positions gets well closer, or if its loss lately rose by
    more than is left to gain. `gaps(points, owners)` must say how far each point lies above the
    floor of the run whose index is in `owners`.
    """
    probes = {index: _probes(run) for index, run in enumerate(runs) if run.path is not None}
    width = _SAMPLES + len(_AVERAGED)
    probed: dict[int, Array] = {}
    if probes:
        points = np.concatenate(list(probes.values()), axis=1)
        rows = gaps(points, np.repeat(list(probes), width)).reshape(-1, width)
        probed = dict(zip(probes, rows, strict=True))
    results = []
    for index, run in enumerate(runs):
        if index in probed:
            samples, averaged = probed[index][:_SAMPLES], probed[index][_SAMPLES:]
        else:
            samples = losses_at(problem, [(run, _late_marks(run))])[0] - floors[index]
            averaged = np.zeros(0)
        left = samples[-1]
        results.append(bool((averaged < _CLOSER * left).any() or (np.diff(samples) > left).any()))
    return results


def _late_marks(run: Record) -> Array:
    """Returns the indices of the marks in the second half of the run, and at least two."""
    marks = run.marks
    first = min(int(np.searchsorted(marks, run.taken / 2)), len(marks) - 2)
    return np.arange(max(first, 0), len(marks))


def _probes(run: Record) -> Array:
    """Returns some late positions of the run and then some averages of them, as columns."""
    late = np.asarray(run.path, np.float64).T[_late_marks(run)]
    samples = late[np.linspace(0, len(late) - 1, _SAMPLES).round().astype(int)]
    return np.vstack([samples, *(late[-count:].mean(axis=0) for count in _AVERAGED)]).T
