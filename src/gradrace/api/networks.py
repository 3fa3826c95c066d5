"""A race of built-in networks."""

from collections.abc import Callable, Sequence

from gradrace.api.heat import Heat
from gradrace.base.arrays import Array
from gradrace.racing import grid
from gradrace.racing.contest import Progress, check_run_count
from gradrace.racing.entrants import Entrant
from gradrace.racing.knockout import Knockout
from gradrace.racing.network_ranking import NetworkJudge
from gradrace.racing.network_track import NetworkTrack
from gradrace.racing.ranking import Judge
from gradrace.rules.step import trace_step

# A network's best rate varies less than a formula's, so the lowest of a grid are left out.
_FIRST_RATES = 12


def network_heat(
    judge: Judge,
    entrants: Sequence[Entrant],
    seeds: Sequence[int],
    has_budget: bool,
    progress: Progress | None = None,
    score: Callable[[Array], float] | None = None,
) -> Heat:
    """An entrant with its own rates and a budget from the user takes exactly that many steps."""
    problem = judge.problem
    rates = {
        entrant: entrant.rates
        or grid.first_grid(trace_step(entrant.rule), problem.scale(entrant.batch_size))[
            -_FIRST_RATES:
        ]
        for entrant in entrants
    }
    check_run_count(sum(map(len, rates.values())) * len(seeds))
    exact = frozenset(entrant for entrant in entrants if entrant.rates and has_budget)
    track = NetworkTrack(judge, entrants, seeds, score, decides=len(exact) < len(entrants))
    cards = Knockout(track, judge.measure, seeds, exact, progress).hold(rates)
    ranking = NetworkJudge(**vars(judge))
    return Heat(ranking, list(map(ranking.finish, cards)))
