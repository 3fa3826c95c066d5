"""The many lines of settings that an instrument writes above its table."""

from itertools import pairwise
from statistics import median_low

import polars as pl

from gradrace.facts.fact import Fact
from gradrace.facts.reading import SkippedPreamble
from gradrace.tables.formats.numbers import look_numeric
from gradrace.tables.formats.text import Block

# Fewer lines are told from the table when its header is looked for.
_FEWEST_LINES = 10
_MOST_LINES, _LATE_LINES = 5000, 20
# A header of two rows may leave cells out.
_LINES_KEPT = 2


def without_preamble(head: Block, notes: list[Fact]) -> Block:
    """Cuts off lines of words, with at most a key and a value, above a wider table of numbers."""
    lines = head.text.split("\n", _MOST_LINES)[:-1]
    late = [line for line in lines if line.strip()][-_LATE_LINES:] or [""]
    usual = {mark: median_low(line.count(mark) for line in late) for mark in "\t;|,"}
    mark = next(filter(usual.get, usual), None)
    if mark is None or lines[0].count(mark) >= usual[mark]:
        return head
    # Two lines in a row, since a title may have as many delimiters by chance.
    fits = (line.count(mark) >= usual[mark] <= below.count(mark) for line, below in pairwise(lines))
    start = next((at for at, fit in enumerate(fits) if fit), 0) - _LINES_KEPT
    if start < _FEWEST_LINES or any(line.count('"') % 2 for line in lines):
        return head
    above = [line for line in lines[:start] if line.strip()]
    settings = sum(line.count(mark) < 2 and any(map(str.isalpha, line)) for line in above)
    cells = pl.Series(mark.join(late).split(mark)).str.strip_chars(' "')
    if 2 * settings <= len(above) or 2 * look_numeric(cells).sum() < len(cells):
        return head
    notes.append(SkippedPreamble(lines=start))
    return Block(head.text.split("\n", start)[-1], head.first_line + start)
