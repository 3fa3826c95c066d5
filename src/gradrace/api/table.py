"""The cells of a race's table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradrace.base.wording import listed, number

if TYPE_CHECKING:
    from gradrace.api.result import Group, Place, Race
    from gradrace.api.run import Run

WORDY_COLUMNS = ("optimizer", "rates that work", "verdict")
_MEASURE_HEADINGS = {
    "loss": "loss",
    "validation-loss": "val. loss",
    "accuracy": "accuracy",
    "score": "score",
}

Section = tuple[str, list[list[str]]]


def table(race: Race) -> tuple[list[str], list[Section]]:
    """The heading, and the rows under their titles."""
    if race.problem.get("unbounded"):
        rows = [
            [run.label, _rate(run), _loss(run), f"{run.steps:,}", run.verdict]
            for place in race.ranking
            if (run := place.run)
        ]
        return ["optimizer", "lr", "loss", "steps", "verdict"], [("", rows)]
    measures = list(dict.fromkeys(["loss", race.rank_by]))
    heading = ["#", "optimizer", "best lr", "rates that work"]
    heading += [*(_MEASURE_HEADINGS[m] for m in measures), *race.budget, "verdict"]
    return heading, [
        (title, [_row(race, rank, place, measures) for rank, place in enumerate(places, 1)])
        for title, places in _sections(race)
    ]


def shown_groups(race: Race) -> list[Group]:
    """The first and the winner's, or all of up to three."""
    groups = race.groups
    chosen = [group for at, group in enumerate(groups) if not at or group.holds_winner]
    return groups if len(groups) <= 3 else chosen if chosen[1:] else groups[:2]


def _sections(race: Race) -> list[tuple[str, Sequence[Place]]]:
    if not (groups := shown_groups(race)):
        return [("", race.ranking)]
    sections: list[tuple[str, Sequence[Place]]] = []
    for group in groups:
        which = "the minimum below the start" if group.home else "another minimum"
        place = listed(race.problem["variables"], group.at)
        sections.append((f"In {which}, f = {number(group.value)} at {place}:", group.ranking))
    placed = {place.label for group in groups for place in group.ranking}
    others = [place for place in race.ranking if place.label not in placed]
    return [*sections, ("Elsewhere:", others)] if others else sections


def _rate(run: Run) -> str:
    return "-" if run.optimizer == "lbfgs" else number(run.lr, 3)


def _loss(run: Run) -> str:
    return number(run.loss) if run.loss == run.loss else "overflow"


def _row(race: Race, rank: int, place: Place, measures: list[str]) -> list[str]:
    if not (run := place.run):
        ending = "failed" if place.label in race.failed else "diverged"
        return ["-", place.label, "-", "none", *("-" for _ in measures), "-", ending]
    digits = 4 if race.problem.get("network") else 6
    rates = " to ".join(dict.fromkeys(number(rate, 2) for rate in place.working_rates or ()))
    return [
        "=" if place.tied else str(rank),
        place.label,
        _rate(run),
        "-" if run.optimizer == "lbfgs" else rates or "none",
        *(number(getattr(run, measure.replace("-", "_")), digits) for measure in measures),
        f"{place.work:,}",
        run.verdict,
    ]
