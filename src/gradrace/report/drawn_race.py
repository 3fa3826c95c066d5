"""A race as its pictures see it: which runs are shown, how they look, and any extra runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say
from gradrace.diagnosis.outcome import Outcome
from gradrace.problems.problem import Compiled, Problem, Solvable
from gradrace.racing.ranking import grouped
from gradrace.racing.records import Record, losses_at
from gradrace.report.chart import INK, Style, styles
from gradrace.report.network_text import label_of
from gradrace.report.race_text import sections

_MOST_SHOWN, _FEW_RUNS = 17, 6
# The work that a picture may add, in units of `Compiled.effort`: about a quarter of a second.
SPARE_EFFORT = 4e9
# A loss curve has at least so many points, however costly they are.
_FEWEST_LOSSES = 12


class RateExample(Enum):
    """What a run at some learning rate is an example of."""

    TOO_SMALL = auto()
    GOOD = auto()
    # On an unbounded function no rate is good, and this takes its place.
    MODERATE = auto()
    TOO_LARGE = auto()
    DIVERGING = auto()


@dataclass(frozen=True)
class Paths:
    """Runs that have kept their paths, and the problem on whose map they can be drawn."""

    problem: Solvable
    # The shown runs. There is at least one.
    runs: Sequence[Record]
    # The entrants, all at the same rate.
    at_one_rate: Sequence[Record] = ()
    # One entrant at several rates.
    rate_examples: Mapping[RateExample, Record] = field(default_factory=dict)
    # The first steps of Momentum and of Nesterov, each at many rates.
    first_steps: Sequence[Sequence[Record]] = ()


class FeatureSteps(NamedTuple):
    """How far one more row moves a weight, for groups of sparse features from rare to common."""

    # For each group, the share of the rows that have its features.
    frequencies: Array
    moves: Mapping[Record, Array]


@dataclass(frozen=True)
class DrawnRace:
    """A race's outcome, with the extra runs that its pictures were given."""

    outcome: Outcome
    paths: Paths | None = None
    feature_steps: FeatureSteps | None = None

    @property
    def problem(self) -> Problem:
        return self.outcome.problem

    @cached_property
    def few_runs(self) -> list[Record]:
        """The runs of a race of one entrant at a few given rates. For other races it is empty."""
        records = self.outcome.records
        if len(self.outcome.standings) > 1 or not records[0].entrant.rates:
            return []
        runs = [run for run in records if run.seed == records[0].seed]
        return runs if 1 < len(runs) <= _FEW_RUNS else []

    @cached_property
    def shown(self) -> list[Record]:
        """The runs to draw: all of `few_runs`, or else one for each entrant, the winner first.

        An entrant has its first run in the table. If all its runs failed, it has its lowest rate.
        """
        if self.few_runs:
            return self.few_runs
        standings = [standing for _, section in sections(self.outcome) for standing in section]
        in_table = [standing.best.typical for standing in standings if standing.best]
        chosen = grouped([*self.outcome.shown[:1], *in_table], attrgetter("entrant"))
        every = grouped(self.outcome.records, attrgetter("entrant"))
        failed = [runs for entrant, runs in every.items() if entrant not in chosen]
        shown = [runs[0] for runs in chosen.values()]
        shown += [min(runs, key=attrgetter("rate")) for runs in failed]
        return shown[:_MOST_SHOWN]

    def label(self, run: Record) -> str:
        """Returns a run's name in a legend."""
        if self.few_runs:
            return say("{label} at {rate:3 digits}", label=run.setup.label, rate=run.rate)
        return label_of(self.outcome, run)

    def style(self, run: Record) -> Style:
        """Returns a run's style, which is the same in every chart."""
        key = self.label(run) if self.few_runs else run.entrant.label
        return self._styles.get(key, Style(INK))

    @cached_property
    def _styles(self) -> dict[str, Style]:
        if self.few_runs:
            return styles(dict.fromkeys(map(self.label, self.few_runs), ""))
        return styles({run.entrant.label: run.setup.optimizer.name for run in self.outcome.records})

    @cached_property
    def minimum(self) -> float | None:
        """The loss at the optimum, or at the lowest local minimum that a shown run is near."""
        facts, diagnosis = self.outcome.facts, self.outcome.diagnosis
        if "optimum" in facts:
            optimum: float | None = facts["optimum"]
            return optimum
        minima = [each.minimum.value for each in diagnosis.verdicts(self.shown) if each.minimum]
        return min(minima) if minima and not diagnosis.unbounded else None

    def times(self, run: Record) -> Array:
        """Returns a run's recorded steps in the budget's unit."""
        budget = self.outcome.ranking.budget
        return run.marks / budget.steps_per_unit(self.problem, run.setup.batch_size)

    def loss_curves(self, runs: Sequence[Record]) -> list[tuple[Array, Array]]:
        """Returns each run's times and losses. There are fewer where a loss is costly."""
        effort = self.problem.effort(None) if isinstance(self.problem, Compiled) else 1
        most = max(_FEWEST_LOSSES, int(4 * SPARE_EFFORT / effort / len(runs)))
        picks = [(run, spread_indices(len(run.marks), min(most, len(run.marks)))) for run in runs]
        times = [self.times(run)[picked] for run, picked in picks]
        return list(zip(times, losses_at(self.problem, picks), strict=True))


def spread_indices(length: int, most: int) -> Array:
    """Returns at most so many evenly spaced indices into a sequence, with its first and last."""
    return np.unique(np.linspace(0, length - 1, most).astype(int))
