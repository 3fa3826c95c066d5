"""Trains the winner of a network's race in several other ways, to see what would help it.

Most go on from its model. But a run whose rate has decayed gains little from a few more steps, even
where a longer schedule would gain much. So its recipe is run again at a shorter length, which shows
whether length still pays.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from gradrace.base.wording import to_digits
from gradrace.problems.problem import Network
from gradrace.racing import variants
from gradrace.racing.entrants import Entrant
from gradrace.racing.halving import Halving
from gradrace.racing.ranking import Budget, Ranking, Trial
from gradrace.racing.recipes import Lineup
from gradrace.racing.records import Record
from gradrace.racing.search import OutOfTime, Progress, Trainer

# A follow-up's length lies between these shares of the run's, and is at least so many steps.
_SHORTEST, _LONGEST, _FEWEST_STEPS = 0.05, 0.25, 4
# A shorter run takes the last of these shares of the length. Below the first it would lose by far
# even where a longer run gains nothing.
_SHORTER = 0.25, 0.3
# The optimizer's state begins afresh, and so needs a warm-up over this share of the follow-up.
_WARMUP = 0.1
# A rate has decayed once it is below this share of its peak. It then goes back up to the second.
_DECAYED, _RESTART = 0.2, 0.3
# More weight decay shrinks a weight by a factor of at least exp of this, over the follow-up.
_LEAST_SHRINKING = 0.3

# Takes what a run has learnt and a length. Returns a trainer whose runs go on from there, are
# scored once, and save nothing. Given None, they begin afresh.
Continuing = Callable[[Any, Budget], Trainer[Network]]


class Change(Enum):
    """The ways of going on from a run's model."""

    COOL_DOWN = auto()
    LONGER = auto()
    MORE_DECAY = auto()


class FollowUps(NamedTuple):
    """The changes that were tried on the winner, and their cost in trainings."""

    # A change without a trial was tried in the search itself.
    trials: dict[Change, Trial | None]
    cost: float = 0.0
    # The winner's recipe at a fraction of its length.
    shorter: Trial | None = None


def follow_up(
    ranking: Ranking[Network],
    winner: Record,
    others: Sequence[Record],
    trainings: float,
    continuing: Continuing,
    watch: Progress | None,
) -> FollowUps:
    """Tries a shorter run and each change to the winner, within so many trainings."""
    length, trainings = ranking.steps_of(winner.setup), trainings / winner.setup.cost
    steps = int(min(trainings, _SHORTER[1]) * length)
    if not _has_decayed(winner, length) or trainings < _SHORTER[0] or steps < _FEWEST_STEPS:
        return _changes(winner, others, length, trainings, continuing, watch)
    trainer = continuing(None, Budget(steps, "steps"))
    trials, runs = _trained(trainer, [winner.setup.alone([winner.rate])], winner.seed, watch)
    share = steps / length
    if not trials:
        return FollowUps({}, runs * share)
    changes = _changes(winner, others, length, trainings - share, continuing, watch)
    return FollowUps(changes.trials, changes.cost + runs * share, trials[0])


def _changes(
    winner: Record,
    others: Sequence[Record],
    length: int,
    trainings: float,
    continuing: Continuing,
    watch: Progress | None,
) -> FollowUps:
    """Goes on from the winner's model with each change. `length` is that of a full run."""
    known: dict[Change, Trial | None] = {}
    if any(_has_more_decay(other, winner) for other in others):
        known[Change.MORE_DECAY] = None
    changes = [change for change in _entrants(winner, length, length) if change not in known]
    steps = int(min(trainings / max(len(changes), 1), _LONGEST) * length)
    if not changes or steps < max(_SHORTEST * length, _FEWEST_STEPS):
        return FollowUps({})
    entrants = [_entrants(winner, length, steps)[change] for change in changes]
    trainer = continuing(winner.learnt, Budget(steps, "steps"))
    # Another seed, since the same one would repeat the first batches.
    trials, runs = _trained(trainer, entrants, winner.seed + 1, watch)
    tried = dict(zip(changes, trials, strict=False))
    return FollowUps(tried | known, runs * steps / length)


def _trained(
    trainer: Trainer[Network], entrants: Sequence[Entrant], seed: int, watch: Progress | None
) -> tuple[list[Trial], float]:
    """Returns each entrant's trial, or none if they were cut short, and their cost in runs."""
    labels = [entrant.label for entrant in entrants]
    halving = Halving(trainer, Lineup(trainer.ranking, entrants), [seed], None, exempt=labels)
    try:
        runs = halving.run(watch)
    except (KeyboardInterrupt, OutOfTime):
        if isinstance(halving.halted, KeyboardInterrupt) and not trainer.survives_interrupts:
            raise
        runs = []
    return [] if halving.halted else trainer.ranking.trials(runs), halving.ledger.cost


def _has_decayed(run: Record, length: int) -> bool:
    """Returns whether its rate was far below its peak at its best check, or soon after."""
    step = run.result.step if variants.overfits(run) else run.taken
    return run.setup.schedule.at(step, length) < _DECAYED


def _entrants(run: Record, length: int, steps: int) -> dict[Change, Entrant]:
    """Returns an entrant for each way to go on for `steps`, from a run of this full `length`."""
    setup, rule, has_decayed = run.setup, run.setup.rule, _has_decayed(run, length)
    share_of_peak = _RESTART if has_decayed else setup.schedule.at(run.result.step, length)
    rate = to_digits(run.rate * share_of_peak, 2)

    def going_on(schedule: str, **settings: Any) -> Entrant:
        return setup.changed(schedule=f"{schedule}:warmup={_WARMUP}", **settings).alone([rate])

    entrants = {}
    if not has_decayed:
        entrants = {Change.COOL_DOWN: going_on("linear"), Change.LONGER: going_on("constant")}
    if rule and not rule._sizes_itself and run.result.validation_loss is not None:
        present = rule.weight_decay if rule.decoupled else 0.0
        decay = max(variants.MORE_DECAY * present, _LEAST_SHRINKING / (rate * steps))
        entrants[Change.MORE_DECAY] = going_on(
            "linear", weight_decay=to_digits(decay, 1), decoupled=True, decay_biases=False
        )
    return entrants


def _has_more_decay(other: Record, run: Record) -> bool:
    """Returns whether the other is the same run with more weight decay, and was not dropped."""
    ours, theirs = run.setup.rule, other.setup.rule
    is_alike = other.entrant is run.entrant and other.rate == run.rate and other.fate != "dropped"
    is_alike &= other.setup.model is run.setup.model
    return bool(is_alike and ours and theirs and theirs.weight_decay > ours.weight_decay)
