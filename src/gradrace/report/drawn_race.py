"""The race that is drawn, with the further runs that its pictures were given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import number
from gradrace.diagnosis.outcome import Outcome
from gradrace.problems.problem import Compiled, Problem
from gradrace.racing.ranking import grouped
from gradrace.racing.records import Record, losses_at
from gradrace.report.chart import INK, Style, styles
from gradrace.report.race_text import sections

MOST_SHOWN, _FEW_RUNS = 17, 6
# In units of `Compiled.effort`: about a quarter of a second.
SPARE_EFFORT = 4e9
_FEWEST_LOSSES = 12


@dataclass(frozen=True)
class DrawnRace:
    outcome: Outcome
    # The shown runs with their paths.
    traced: Sequence[Record] = ()
    # The entrants all at one rate.
    together: Sequence[Record] = ()
    # One entrant at rates such as "Too small".
    four_rates: Mapping[str, Record] = field(default_factory=dict)
    # The first steps of Momentum and of Nesterov, each at many rates.
    first_steps: Sequence[Sequence[Record]] = ()
    # How common some sparse features are, and how far one row moves their weights in each run.
    frequencies: tuple[Array, Mapping[Record, Array]] | None = None

    @property
    def problem(self) -> Problem:
        return self.outcome.problem

    @cached_property
    def few(self) -> list[Record]:
        """Where one entrant had only a few runs, all of them are drawn."""
        records = self.outcome.records
        if len(self.outcome.standings) > 1 or not records[0].entrant.rates:
            return []
        runs = [run for run in records if run.seed == records[0].seed]
        return runs if 1 < len(runs) <= _FEW_RUNS else []

    @cached_property
    def shown(self) -> list[Record]:
        """The winner, and each other entrant's first run in the table, or else its gentlest."""
        listed = (one.best for _, section in sections(self.outcome) for one in section)
        runs = [*self.outcome.shown[:1], *(best.typical for best in listed if best)]
        ranked = [first for first, *_ in grouped(runs, attrgetter("entrant")).values()]
        by_entrant = grouped(self.outcome.records, attrgetter("entrant"))
        for run in ranked:
            del by_entrant[run.entrant]
        failed = [min(runs, key=attrgetter("rate")) for runs in by_entrant.values()]
        return self.few or [*ranked, *failed][:MOST_SHOWN]

    def label(self, run: Record) -> str:
        return run.setup.label + f" at {number(run.rate, 3)}" * bool(self.few)

    def style(self, run: Record) -> Style:
        return self._styles.get(self.label(run) if self.few else run.entrant.label, Style(INK))

    @cached_property
    def _styles(self) -> dict[str, Style]:
        if self.few:
            return styles(dict.fromkeys(map(self.label, self.few), ""))
        return styles({run.entrant.label: run.setup.optimizer.name for run in self.outcome.records})

    @cached_property
    def floor(self) -> float | None:
        """The optimum, or the lowest local minimum that a shown run is near."""
        facts, diagnosis = self.outcome.facts, self.outcome.diagnosis
        if "optimum" in facts:
            optimum: float | None = facts["optimum"]
            return optimum
        minima = [each.minimum.value for each in diagnosis.verdicts(self.shown) if each.minimum]
        return min(minima) if minima and not diagnosis.unbounded else None

    def times(self, run: Record) -> Array:
        """Each mark in the budget's unit."""
        budget = self.outcome.ranking.budget
        return run.marks / budget.steps_per_unit(self.problem, run.setup.batch_size)

    def losses(self, runs: Sequence[Record]) -> list[tuple[Array, Array]]:
        """Times and losses, at fewer marks where each costs a long pass over the data."""
        effort = self.problem.effort(None) if isinstance(self.problem, Compiled) else 1
        most = max(_FEWEST_LOSSES, int(4 * SPARE_EFFORT / effort / len(runs)))
        picks = [
            np.unique(np.linspace(0, len(run.marks) - 1, min(most, len(run.marks))).astype(int))
            for run in runs
        ]
        curves = losses_at(self.problem, list(zip(runs, picks, strict=True)))
        return [(self.times(r)[p], c) for r, p, c in zip(runs, picks, curves, strict=True)]
