"""Wide models race in waves that fit in memory, and keep only the parameters that they must."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.memory import in_bytes
from gradrace.engine.advance import advance
from gradrace.engine.runs import Recipe, Runs
from gradrace.kernels.lanes import FEWEST_IN_A_PACK
from gradrace.problems.problem import Problem
from gradrace.racing.entrants import Entrant
from gradrace.racing.finishes import Finish

# More memory than this makes a wave no faster.
_WAVE_BYTES = 2**30
_KEPT_BYTES = 2**28
# A race that needs less than this is never held back, however small the budget.
_TRIFLE = 2**25
# Before a segment, in the kernel, and after it.
_COPIES = 3

Entry = tuple[Entrant, Recipe, Sequence[float]]


def run_bytes(problem: Problem, recipe: Recipe) -> int:
    return _COPIES * problem.start.nbytes * (2 + len(recipe.step.state))


def room_for(problem: Problem, recipe: Recipe, memory: int) -> int:
    """How many runs of this recipe may be under way at once."""
    each, memory = run_bytes(problem, recipe), max(memory, _TRIFLE)
    if each > memory:
        raise InputError(
            f"one run of {len(problem.start):,} parameters needs {in_bytes(each)}, more than the "
            f"budget of {in_bytes(memory)}. Raise --memory, or use a smaller model."
        )
    return max(min(memory // 2, max(_WAVE_BYTES, 8 * each)) // each, 1)


def waves(
    problem: Problem, entries: Sequence[Entry], memory: int
) -> Iterator[list[tuple[Entrant, Runs]]]:
    """The runs at their start, in order."""
    rooms = [room_for(problem, recipe, memory) for _, recipe, _ in entries]
    wave: list[tuple[Entrant, Runs]] = []
    filled = 0.0
    for (entrant, recipe, rates), room in zip(entries, rooms, strict=True):
        # A power of two leaves no lane empty.
        most = len(rates) if len(rates) <= room else 1 << room.bit_length() - 1
        for first in range(0, len(rates), most):
            own = rates[first : first + most]
            if wave and filled + len(own) / room > 1:
                yield wave
                wave, filled = [], 0.0
            wave.append((entrant, Runs.begin(problem, recipe, own)))
            filled += len(own) / room
    yield wave


def shed(problem: Problem, runs: Sequence[Finish], memory: int) -> None:
    """Frees the runs' state. Where even their positions are too many, the best keep theirs.

    The others are trained again if anyone asks.
    """
    room = max(min(memory // 4, _KEPT_BYTES), _TRIFLE) // problem.start.nbytes
    if len(runs) * _COPIES <= room:
        return
    ranked = sorted(runs, key=lambda run: (run.diverged, run.diverged or run.loss))
    bare = {run.runs: run.runs.without_parameters() for run in runs}
    for place, run in enumerate(ranked):
        if place > room:
            run.recall = cache(partial(_again, problem, run.runs.recipe, run.rate, len(run.runs)))
        elif not run.recall:
            run.recall = run.position.copy().view
        run.runs = bare[run.runs]


def _again(problem: Problem, recipe: Recipe, rate: float, company: int) -> Array:
    """A run alone rounds differently from one in a pack, so it gets as much company as it had."""
    begun = Runs.begin(problem, recipe, [rate] * min(company, FEWEST_IN_A_PACK))
    return advance(problem, [begun])[0].positions[:, 0].copy()
