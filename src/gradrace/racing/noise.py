"""Says whether one of a network's trials did better than another, beyond the noise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.problem import Network
from gradrace.racing.ranking import Ranking, Trial
from gradrace.racing.records import Reading, Record

# The spread between parts of the rows shows the noise only if there are so many parts.
_FEWEST_PARTS = 4
# Otherwise a training loss's noise is read from so many of its last checks.
_LATE_CHECKS = 8


class Difference(NamedTuple):
    """How much better one score is than another, and the noise of that gain."""

    gain: float
    # Two standard errors, or infinity where nothing measured them.
    noise: float

    @classmethod
    def of(cls, gain: float, ours: Array, theirs: Array) -> Difference:
        """Returns the gain with its noise, from what each part of the rows adds to two scores."""
        with np.errstate(all="ignore"):
            variance = (ours - theirs).var(ddof=1) * len(ours) if len(ours) > 1 else 0.0
        return cls(gain, 2 * math.sqrt(variance))

    @property
    def is_real(self) -> bool:
        """Whether the gain or the loss is larger than the noise."""
        return abs(self.gain) > self.noise

    @property
    def is_measured(self) -> bool:
        """Whether the noise is known."""
        return self.noise != math.inf


def differences(ranking: Ranking[Network], trial: Trial, other: Trial) -> dict[str, Difference]:
    """Returns how much better the first trial did, by each measure that decides.

    The loss decides between accuracies that count as the same, and must bear out a gain whose own
    noise is unknown.
    """
    problem, measure, loss = ranking.problem, ranking.measure, ranking.judging_loss
    found = {measure: difference(problem, trial, other, measure)}
    if ranking.is_lenient or not found[measure].is_measured:
        found[loss] = difference(problem, trial, other, loss)
    return found


def is_better(ranking: Ranking[Network], trial: Trial, other: Trial) -> bool:
    """Returns whether the first trial is better by the first measure in which the two differ."""
    for found in differences(ranking, trial, other).values():
        if found.is_real:
            return found.gain > 0
        if not found.is_measured and found.gain <= 0:
            return False
    return False


def difference(problem: Network, trial: Trial, other: Trial, measure: str) -> Difference:
    """Returns how much better the first trial did, with the noise of the rows and of any seeds."""
    ours, theirs = trial.typical, other.typical
    gain = theirs.result.by(measure) - ours.result.by(measure)
    variance = _variance(problem, ours, theirs, measure) + _seed_variance(trial, other, measure)
    return Difference(gain, 2 * math.sqrt(variance))


def _seed_variance(trial: Trial, other: Trial, measure: str) -> float:
    """Returns the variance of the mean gain over the seeds at which neither trial diverged."""
    ours = {run.seed: run.result.by(measure) for run in trial.runs if not run.diverged}
    paired = [run for run in other.runs if run.seed in ours and not run.diverged]
    gains = [run.result.by(measure) - ours[run.seed] for run in paired]
    return float(np.var(gains, ddof=1) / len(gains)) if len(gains) > 1 else 0.0


def _variance(problem: Network, ours: Record, theirs: Record, measure: str) -> float:
    """Returns the variance of the difference between two runs, or infinity if nothing shows it."""
    if measure == "score":
        # A function gives one number and no parts, but it may be a measure that has them.
        for known in ("accuracy", "validation-loss"):
            if factor := _score_factor([*ours.readings, *theirs.readings], known):
                return factor**2 * _variance(problem, ours, theirs, known)
        return math.inf
    parts = [_parts(problem, run, measure) for run in (ours, theirs)]
    if min(map(len, parts)) >= _FEWEST_PARTS:
        return (Difference.of(0, *parts).noise / 2) ** 2
    # A training loss speaks of its own rows alone, so its noise is that from check to check.
    late = [reading.by(measure) for reading in ours.readings[-_LATE_CHECKS:]]
    if measure != "loss" or len(late) < 3:
        return math.inf
    # Second differences leave out a steady fall. They have three times the variance of a
    # difference between two runs.
    return float(np.mean(np.diff(late, 2) ** 2) / 3)


def _parts(problem: Network, run: Record, measure: str) -> Array:
    """Returns what each part of the rows adds to the run's score, or nothing if that is unknown."""
    if measure == "loss" and problem.held_out_rows:
        return np.zeros(0)
    if run.parts is None and run.recall:
        run.parts = problem.parts(run.learnt)
    if run.parts is None:
        return np.zeros(0)
    losses, accuracies = run.parts
    return np.asarray(accuracies if measure == "accuracy" else losses)


def _score_factor(readings: Sequence[Reading], measure: str) -> float | None:
    """Returns the factor that turns this measure into the user's score at every check, if any."""
    pairs = np.array([(one.by("score"), one.by(measure)) for one in readings]).reshape(-1, 2)
    scores, values = pairs[np.isfinite(pairs).all(1)].T
    if len(set(values)) < 2:
        return None
    factor = float(scores @ values / (values @ values))
    return factor if np.allclose(scores, factor * values, rtol=1e-4, atol=0) else None
