"""Which character separates a file's columns."""

from collections.abc import Collection

import numpy as np

from gradrace.base.errors import InputError
from gradrace.tables.formats.cells import split_records
from gradrace.tables.formats.numbers import look_numeric
from gradrace.tables.formats.text import Block
from gradrace.tables.names import name_key
from gradrace.tables.options import SPACES, Hints

# In a tie the earlier wins: commas and spaces also occur inside cells.
_CANDIDATES = ("\t", ";", "|", ",", SPACES, "，")
_SAMPLE_LINES = 100


def find_delimiter(head: Block, hints: Hints) -> str:
    """The candidate that gives the most expected names, or else even rows and many numbers."""
    lines = head.text.lstrip("\n").split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    sample = Block("\n".join(lines) + "\n", 1)
    if hints.lone_text:
        return next((mark for mark in "\t;|, " if _sets_off_labels(sample, mark)), "\t")
    if hints.names:
        found = {mark: _names_found(sample, mark, hints.names) for mark in _CANDIDATES}
        if any(found.values()):
            return max(found, key=found.__getitem__)
    scores = {mark: _score(sample, mark) for mark in _CANDIDATES if mark in sample.text}
    return max((mark for mark in scores if scores[mark]), key=scores.__getitem__, default=",")


def _sets_off_labels(sample: Block, delimiter: str) -> bool:
    """Whether each line is a label and a text. A text may hold the mark too."""
    records = split_records(sample, delimiter)
    if not len(records) or (records.lengths != 2).any():
        return False
    columns = [records.cells.gather(records.starts + at) for at in (0, 1)]
    labels = [column for column in columns if not column.str.contains(" ").any()]
    if delimiter == "\t" or any(column.n_unique() < len(column) for column in labels):
        return True
    if delimiter == SPACES or not labels or f"{delimiter} " in sample.text:
        return False
    if any(column.str.contains(r"^[-\d?]*$").all() for column in labels):
        return True
    raise InputError(
        f"Each line could be a label and a text with {delimiter!r} between them, or a text alone. "
        f"Say which: --delimiter {delimiter!r} or --delimiter tab"
    )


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
