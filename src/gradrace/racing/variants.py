"""Changes to the leading run of a network's race, each of which alters one setting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gradrace.base.wording import to_digits
from gradrace.problems.problem import Network
from gradrace.racing import defaults
from gradrace.racing.entrants import spec_text
from gradrace.racing.ranking import Ranking
from gradrace.racing.recipes import Proposal
from gradrace.racing.records import Record
from gradrace.rules.adaptive import AdamW

# A rate is multiplied or divided by the first of these, and by the second when little else is left.
_COARSE, _FINE = 2, 1.4
# Two rates count as the same if their logarithms differ by no more than this. Without it, a large
# budget goes on rates that are nearly those already tried.
_SAME_RATE = 0.25
# Weight decay is raised by the first of these factors, and lowered by the second.
MORE_DECAY, _LESS_DECAY = 3, 10
# The share of a run that a longer warm-up takes.
_LONG_WARMUP = 0.2
# A run overfits if its best check came within this share of its steps.
_EARLY_BEST = 0.7


def variants_of(
    ranking: Ranking[Network], leader: Record, ended: Sequence[Record]
) -> list[Proposal]:
    """Returns changes to the leader, the likeliest first, apart from those that have `ended`."""
    change = _Changes(ranking, leader, ended)
    higher, lower = change.rate_if_unexplored(_COARSE), change.rate_if_unexplored(1 / _COARSE)
    if overfits(leader):
        first = [change.more_decay(), lower, higher]
    else:
        first = [higher, change.less_decay(), lower, change.more_decay()]
    long_warmup = spec_text(leader.setup.schedule.name, {"warmup": _LONG_WARMUP})
    later = [
        change.rate(_COARSE),
        change.rate(1 / _COARSE),
        change.setting("clip", defaults.USUAL_CLIP),
        change.setting("schedule", long_warmup),
        change.rate(_FINE),
        change.rate(1 / _FINE),
    ]
    tried = {Proposal(run.setup, run.rate) for run in ended}
    return [variant for variant in (*first, *later) if variant and variant not in tried]


def overfits(run: Record) -> bool:
    """Returns whether the run was at its best on the held-out rows well before its end."""
    has_held_out_rows = run.result.validation_loss is not None
    return has_held_out_rows and run.result.step < _EARLY_BEST * run.taken


class _Changes:
    """Makes changes to one run. A change that is ruled out is None."""

    def __init__(self, ranking: Ranking[Network], leader: Record, ended: Sequence[Record]) -> None:
        self._ranking, self._setup, self._rate = ranking, leader.setup, leader.rate
        self._decay = leader.setup.rule.weight_decay if leader.setup.rule else 0.0
        # The other rates that this setup has had, as multiples of the leader's.
        self._tried_factors = [
            run.rate / leader.rate
            for run in ended
            if run.setup is leader.setup and run is not leader
        ]

    def rate(self, factor: float) -> Proposal | None:
        """Multiplies the rate, unless nearly the same rate has been tried."""
        if any(abs(math.log(tried / factor)) <= _SAME_RATE for tried in self._tried_factors):
            return None
        return Proposal(self._setup, to_digits(self._rate * factor, 2))

    def rate_if_unexplored(self, factor: float) -> Proposal | None:
        """Multiplies the rate, unless a run up to twice as far on that side did worse."""
        if any(0 < math.log(tried, factor) < 2 for tried in self._tried_factors):
            return None
        return self.rate(factor)

    def more_decay(self) -> Proposal | None:
        """Raises the weight decay, at least to one that is strong."""
        strong = defaults.weight_decay_for(self._ranking, self._setup, defaults.STRONG_DECAY)
        decay = defaults.to_half_decade(max(MORE_DECAY * self._decay, strong))
        return self.setting("weight_decay", decay)

    def less_decay(self) -> Proposal | None:
        """Lowers the weight decay, if it is above AdamW's default."""
        if self._decay <= AdamW.weight_decay:
            return None
        return self.setting("weight_decay", to_digits(self._decay / _LESS_DECAY, 1))

    def setting(self, name: str, value: Any) -> Proposal | None:
        """Gives a setting another value, unless the user has set it."""
        if name not in defaults.open_settings(self._setup.entrant):
            return None
        return Proposal(self._setup.changed(**{name: value}), self._rate)
