"""What is concluded about runs, whatever the problem."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import counted, number
from gradrace.problems.problem import Problem
from gradrace.racing.records import Record, losses_at

# So many of a run's last marks show whether its loss keeps growing.
_GROWING = 9


@dataclass(frozen=True)
class Minimum:
    at: Array
    value: float
    # False on the flat floor of a valley, where every point is as good.
    isolated: bool = True


@dataclass(frozen=True)
class Verdict:
    name: str
    reason: str
    # How far the loss lies above the optimum, or above the local minimum that the run is in.
    gap: float | None = None
    minimum: Minimum | None = None

    def floor_under(self, run: Record) -> float | None:
        return run.loss - (self.gap or 0.0) if self.name == "minimum" else None


@dataclass(eq=False)
class Basin:
    minimum: Minimum
    # The runs that reached it, or nearly.
    runs: set[Record] = field(default_factory=set)
    # Small steps from the start lead here.
    home: bool = False


class Diagnosis(ABC):
    """Judges runs when asked, together with as many of their neighbours as cost little more."""

    batch = 256
    # Whether the runs that tie for the lowest loss have all reached the minimum if one has.
    leaders_agree = False

    def __init__(self, problem: Problem, runs: Sequence[Record]) -> None:
        self.problem, self.runs = problem, list(runs)
        self._verdicts: dict[Record, Verdict] = {}

    @cached_property
    def _places(self) -> dict[Record, int]:
        return {run: place for place, run in enumerate(self.runs)}

    def verdict(self, run: Record) -> Verdict:
        if run not in self._verdicts:
            first = self._places[run] // self.batch * self.batch
            self.verdicts(self.runs[first : first + self.batch])
        return self._verdicts[run]

    def verdicts(self, runs: Sequence[Record]) -> list[Verdict]:
        missing = [run for run in runs if run not in self._verdicts]
        for first in range(0, len(missing), self.batch):
            batch = missing[first : first + self.batch]
            self._verdicts.update(zip(batch, self.judge(batch), strict=True))
        return [self._verdicts[run] for run in runs]

    def floor(self, run: Record) -> float | None:
        """The loss at the minimum that the run has reached, or None if it has reached none."""
        return self.verdict(run).floor_under(run)

    @abstractmethod
    def judge(self, runs: Sequence[Record]) -> list[Verdict]: ...

    @abstractmethod
    def facts(self, shown: Sequence[Record]) -> dict[str, Any]:
        """JSON values about the problem, as far as the `shown` runs explored it."""

    @cached_property
    def unbounded(self) -> bool:
        return False

    def basins(self) -> list[Basin]:
        """The local minima that runs ended in: the start's own first, and then the lowest."""
        return []

    def optimum_at(self) -> Array | None:
        """The parameters of a convex model's optimum, in the units of training."""
        return None

    def has_diverged(self, run: Record) -> bool:
        return run.diverged or bool(self.grown(run))

    def grown(self, run: Record) -> Verdict | None:
        """A loss may be growing without limit, and not yet have reached the ceiling."""
        if not run.loss > self.problem.start_loss:
            return None
        late = _late(run)[-_GROWING:] if run.setup.batch_size is None else _late(run)[:0]
        losses = losses_at(self.problem, [(run, late)])[0] if len(late) else late
        # Rises that die away lead to a cycle, and every second one may be a fall.
        rises = np.diff(losses[::-2][::-1] if len(losses) > 4 else losses)
        if len(rises) and (rises > 0).all() and (rises[1:] >= 0.99 * rises[:-1]).all():
            return Verdict("diverged", self.blow_up(run))
        return None

    def blow_up(self, run: Record) -> str:
        if math.isfinite(run.loss):
            start = number(self.problem.start_loss)
            return f"Its steps are too large: the loss rose from {start} to {number(run.loss, 3)}."
        left = "" if self.problem.rows else " or left the domain"
        return f"It overflowed{left} after {counted(run.taken, 'steps')}."


_AVERAGED = (2, 4, 16)
_SAMPLES = 5
# An average of late positions that leaves less than this share of the gap shows bouncing.
_CLOSER = 0.7


def bouncing(
    problem: Problem,
    runs: Sequence[Record],
    floors: Sequence[float],
    gaps: Callable[[Array, Array], Array],
) -> list[bool]:
    """`gaps(points, owners)` is how far each point lies above the floor of the run that owns it.

    A run bounces if averaging its late positions gets well closer, or if its loss lately rose by
    more than is left to gain.
    """
    probes = {place: _probes(run) for place, run in enumerate(runs) if run.path is not None}
    width = _SAMPLES + len(_AVERAGED)
    found: dict[int, Array] = {}
    if probes:
        points = np.concatenate(list(probes.values()), axis=1)
        rows = gaps(points, np.repeat(list(probes), width)).reshape(-1, width)
        found = dict(zip(probes, rows, strict=True))
    results = []
    for place, run in enumerate(runs):
        if place in found:
            samples, averaged = found[place][:_SAMPLES], found[place][_SAMPLES:]
        else:
            samples = losses_at(problem, [(run, _late(run))])[0] - floors[place]
            averaged = samples[:0]
        left = samples[-1]
        results.append(bool((averaged < _CLOSER * left).any() or (np.diff(samples) > left).any()))
    return results


def _late(run: Record) -> Array:
    """The marks in the second half of the run, and at least two."""
    marks = run.marks
    first = min(int(np.searchsorted(marks, run.taken / 2)), len(marks) - 2)
    return np.arange(max(first, 0), len(marks))


def _probes(run: Record) -> Array:
    late = np.asarray(run.path, np.float64).T[_late(run)]
    samples = late[np.linspace(0, len(late) - 1, _SAMPLES).round().astype(int)]
    return np.vstack([samples, *(late[-count:].mean(axis=0) for count in _AVERAGED)]).T
