"""What is settled before the built-in network is raced."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from gradrace.options import Options
from gradrace.racing.entrants import Entrant, entrants_for
from gradrace.racing.ranking import Ranking
from gradrace.racing.recipes import Lineup


class NetworkPlan(NamedTuple):
    """Who takes part, and how often their runs are scored."""

    lineup: Lineup
    # The entrants whose rates the user gave.
    with_own_rates: Sequence[Entrant]
    # Where runs may be stopped early, even a short one is scored so many times.
    fewest_checks: int = 10

    @classmethod
    def of(cls, ranking: Ranking, options: Options) -> "NetworkPlan":
        lineup = Lineup.of(ranking, options, partial(entrants_for, ranking.problem))
        return cls(lineup, [each for each in lineup.entrants if each.rates])
