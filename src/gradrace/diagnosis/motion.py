"""Tells a run that bounces around its goal from one that is still on its way."""

from collections.abc import Callable, Sequence

import numpy as np

from gradrace.problems.problem import Array
from gradrace.racing.finishes import Finish

_AVERAGED = (2, 4, 16)
_SAMPLES = 5
# An average of late positions that leaves less than this share of the gap shows bouncing.
_CLOSER = 0.7


def bouncing(
    runs: Sequence[Finish], floors: Sequence[float], gaps: Callable[[Array, Array], Array]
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
            samples = run.runs.history[_late(run), run.index] - floors[place]
            averaged = samples[:0]
        left = samples[-1]
        results.append(bool((averaged < _CLOSER * left).any() or (np.diff(samples) > left).any()))
    return results


def _late(run: Finish) -> Array:
    """The marks in the second half of the run, and at least two."""
    marks = run.marks
    first = min(int(np.searchsorted(marks, run.taken / 2)), len(marks) - 2)
    return np.arange(max(first, 0), len(marks))


def _probes(run: Finish) -> Array:
    late = run.runs.history[_late(run), :, run.index].astype(np.float64)
    samples = late[np.linspace(0, len(late) - 1, _SAMPLES).round().astype(int)]
    return np.vstack([samples, *(late[-count:].mean(axis=0) for count in _AVERAGED)]).T
