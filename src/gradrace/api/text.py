"""A race as plain text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradrace.api import sentences
from gradrace.api.table import WORDY_COLUMNS, table
from gradrace.base.terminal import columns, printable, wrapped

if TYPE_CHECKING:
    from gradrace.api.result import Race


def describe(race: Race) -> str:
    parts = [
        _paragraphs(sentences.opening(race)),
        _table(race),
        _paragraphs(sentences.findings(race)),
        _paragraphs([*sentences.ranking_rule(race), *sentences.conclusion(race)]),
    ]
    if race.advice:
        # A command stays on one line, so that it can be copied.
        parts.append(
            [*wrapped(sentences.advice(race.advice)), printable(f"  {race.advice.command}")]
        )
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _paragraphs(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in wrapped(text)]


def _table(race: Race) -> list[str]:
    """Sections share their column widths."""
    heading, sections = table(race)
    numeric = {at for at, title in enumerate(heading) if title not in WORDY_COLUMNS}
    rows = [heading, *(row for _, own in sections for row in own)]
    aligned = iter(columns(rows, numeric, flexible=heading.index("optimizer")))
    lines = next(aligned)
    for title, own in sections:
        lines += ["", *wrapped(title)] if title else []
        lines += [line for _ in own for line in next(aligned)]
    return lines
