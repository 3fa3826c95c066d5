"""A race handed to the report layer."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from gradrace.api import sentences
from gradrace.api.table import table
from gradrace.report.options import Look
from gradrace.report.output import save_figure, save_page
from gradrace.report.subject import Subject
from gradrace.report.views import charts_for

if TYPE_CHECKING:
    from gradrace.api.result import Race
    from gradrace.report.page import Story


def save(race: Race, subject: Subject, look: Look, path: Path) -> None:
    if path.suffix.lower() == ".html":
        save_page(html(race, subject, look), path)
    else:
        (unit,) = race.budget
        save_figure(charts_for(subject, look), title(race, look), unit, path)


def title(race: Race, look: Look) -> str:
    return sentences.headline(race) if look.title is None else look.title


def html(race: Race, subject: Subject, look: Look) -> str:
    from gradrace.report.page import page

    return page(subject, look, story(race, look))


def story(race: Race, look: Look, advise: bool = True) -> Story:
    from gradrace.report.page import Story

    return Story(
        title(race, look),
        sentences.conclusion(race),
        (sentences.advice(race.advice), race.advice.command) if advise and race.advice else None,
        [*sentences.opening(race), *sentences.findings(race), *sentences.ranking_rule(race)],
        *table(race),
        race.command,
    )
