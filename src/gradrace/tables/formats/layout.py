"""Where a table lies in a file: titles, the header, and the first row of data."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.facts import reading as facts
from gradrace.facts.fact import Fact
from gradrace.tables.formats.cells import Records
from gradrace.tables.formats.comments import are_comments, begin_with_mark
from gradrace.tables.formats.header import LIKELY_BLANKS, SAMPLE_ROWS, FirstRows, read_rows
from gradrace.tables.hints import SPACES, Hints


@dataclass(frozen=True)
class Layout:
    """What the first rows of a file show of its table."""

    header: list[str] | None
    width: int
    first_data_line: int
    # The last line above the data that is not empty.
    last_line_above: int
    # The cells of the header's line, and then of the others above the data.
    top: list[list[str]]
    # The columns that hold numbers, and how many cells a usual row fills.
    numeric: list[int]
    filled: int
    # Words that stand for a blank, or are likely to, in lower case.
    no_values: frozenset[str]


def find_layout(
    records: Records,
    delimiter: str,
    header_line: int | Literal["none"] | None,
    hints: Hints,
    notes: list[Fact],
) -> Layout:
    """Finds the header and the first row of data in a file's first block."""
    if isinstance(header_line, int) and header_line not in records.lines[:1]:
        raise InputError(
            "--header {line} names a line that is empty or past the end.", line=header_line
        )
    if not len(records):
        raise InputError("The file is empty.")
    if header_line is None and hints.headerless:
        header_line = "none"
    comments = _comments(records, delimiter, header_line, hints)
    sample = FirstRows(records.select(~comments), delimiter, hints.missing)
    if header_line is None:
        header = sample.naming_most(hints.names) or sample.find_header(hints.target)
    else:
        header = None if header_line == "none" else sample.rows[0]
    header_rows, names = sample.header_rows(header, hints.names) if header else ([], [])
    first = sample.first_data_row(header_rows)
    names, width = sample.names_and_width(names, first)

    above = records.lines[records.lines < first.line].tolist()
    notes += _notes_on_lines_above(above, [row.line for row in header_rows])
    if header_line is None and not header_rows:
        notes.append(facts.NoHeader())
    elif header_line is None and not (sample.numeric or hints.names or sample.named):
        notes.append(facts.GuessedHeader(line=header_rows[0].line))

    captions = [row for row in sample.rows if row.line < first.line and row not in header_rows]
    top_lines = [row.line for row in (*header_rows, *captions)] if header_rows else []
    top_places = np.searchsorted(records.lines, top_lines).tolist()
    return Layout(
        header=names[:width] or None,
        width=width,
        first_data_line=first.line,
        last_line_above=above[-1] if above else first.line,
        top=[records.row(at)[: records.used_lengths[at]] for at in top_places],
        numeric=sorted(at for at in sample.numeric if at < width),
        filled=sample.filled,
        no_values=sample.blanks | LIKELY_BLANKS,
    )


def _notes_on_lines_above(above: list[int], header_lines: list[int]) -> list[Fact]:
    """Returns what became of the lines above the data. A model keeps it, so it quotes no title."""
    notes: list[Fact] = []
    skipped = sorted(set(above) - set(header_lines))
    if len(skipped) == 1:
        notes.append(facts.SkippedLineAbove(line=skipped[0]))
    elif skipped:
        notes.append(facts.SkippedLinesAbove(line=skipped[0], more=len(skipped) - 1))
    if len(header_lines) > 1:
        notes.append(facts.JoinedHeader(upper=header_lines[0], lower=header_lines[1]))
    return notes


def _comments(
    records: Records, delimiter: str, header_line: int | Literal["none"] | None, hints: Hints
) -> NDArray[np.bool_]:
    """Returns which rows are comments, but for the one that may be the header."""
    marked = begin_with_mark(records)
    if marked.all() or not marked.any():
        return np.zeros(len(records), bool)
    plain = FirstRows(records.select(~marked), delimiter, hints.missing)
    comments = are_comments(records, plain.length, sorted(plain.numeric))
    if isinstance(header_line, int):
        comments[0] = False
    elif header_line is None:
        top = records.select(slice(max(marked.argmin() - SAMPLE_ROWS, 0), marked.argmin()))
        rows = read_rows(top, len(top), delimiter, plain.blanks) if len(top) else []
        if header := plain.last_naming(rows, delimiter == SPACES):
            comments[records.lines == header.line] = False
    return comments
