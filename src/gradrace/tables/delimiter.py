"""Which character separates a file's columns."""

from collections.abc import Collection

import numpy as np

from gradrace.tables.cells import split_records
from gradrace.tables.names import name_key
from gradrace.tables.numbers import look_numeric
from gradrace.tables.options import SPACES
from gradrace.tables.text import Block

# In a tie the earlier wins: commas and spaces also occur inside cells.
_CANDIDATES = ("\t", ";", "|", ",", SPACES, "，")
_SAMPLE_LINES = 100


def find_delimiter(head: Block, expected: Collection[str] = ()) -> str:
    """The candidate that gives the most expected names, or else even rows and many numbers."""
    lines = head.text.lstrip("\n").split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    sample = Block("\n".join(lines) + "\n", 1)
    if expected:
        found = {mark: _names_found(sample, mark, expected) for mark in _CANDIDATES}
        if any(found.values()):
            return max(found, key=found.__getitem__)
    scores = {mark: _score(sample, mark) for mark in _CANDIDATES if mark in sample.text}
    return max((mark for mark in scores if scores[mark]), key=scores.__getitem__, default=",")


def _names_found(sample: Block, delimiter: str, expected: Collection[str]) -> int:
    cells = split_records(sample, delimiter).cells.head(3 * len(expected) + 1000)
    return len({name_key(cell) for cell in cells}.intersection(expected))


def _score(sample: Block, delimiter: str) -> float:
    records = split_records(sample, delimiter)
    # The later half, because titles above the table say nothing about it.
    half = len(records) // 2
    lengths = records.lengths[half:]
    if not (lengths > 1).any():
        return 0.0
    evenness = np.bincount(lengths)[2:].max() / len(lengths)
    cells = records.cells.slice(int(records.starts[half]))
    return float(evenness + look_numeric(cells.filter(cells != "")).mean())
