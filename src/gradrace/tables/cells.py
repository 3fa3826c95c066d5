"""Blocks of text into cells.

All cells of a block lie in one Polars series, row after row, so the cost does not depend on the
table's width. `polars.read_csv` would not do: it has no separator for runs of spaces, pads short
rows without a word, and loses line numbers.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.results.errors import InputError
from gradrace.results.wording import counted
from gradrace.tables.options import SPACES
from gradrace.tables.text import Block

Indices = NDArray[np.int64]

_QUOTED = r'"(?:[^"]|"")*"'


@dataclass(frozen=True)
class Grid:
    """Rows of equal width."""

    cells: pl.Series
    lines: Indices
    width: int

    def columns(self, positions: list[int]) -> pl.Series:
        """The cells of these columns, row after row."""
        row_starts = np.arange(len(self.lines))[:, None] * self.width
        return self.cells.gather((row_starts + np.array(positions, dtype=np.int64)).ravel())

    def columns_with(self, cell_flags: pl.Series) -> NDArray[np.bool_]:
        """Which columns have a flagged cell."""
        return np.asarray(cell_flags.to_numpy().reshape(len(self.lines), -1).any(axis=0))


@dataclass(frozen=True)
class Records:
    """The rows that are not empty, each as long as the file has it. Cells are stripped."""

    cells: pl.Series
    starts: Indices
    lengths: Indices
    used_lengths: Indices
    """Without the blank cells at the end."""
    lines: Indices
    spanning_line: int | None
    """Where the first row that runs over several lines begins."""
    empty_lines: Indices

    def __len__(self) -> int:
        return len(self.lines)

    def row(self, index: int) -> list[str]:
        return self.cells.slice(int(self.starts[index]), int(self.lengths[index])).to_list()

    def grid(self, width: int, first_line: int) -> Grid:
        kept = self.lines >= first_line
        ragged = kept & ((self.lengths < width) | (self.used_lengths > width))
        if ragged.any():
            index = int(ragged.argmax())
            found = int(max(self.used_lengths[index], min(self.lengths[index], width)))
            raise InputError(
                f"Line {self.lines[index]} has {counted(found, 'cells')}, but the table has "
                f"{counted(width, 'columns')}. Mend or remove that line, or set --delimiter or "
                "--header if the table was misread."
            )
        cells = self.cells
        if len(cells) != kept.sum() * width:
            cells = cells.gather((self.starts[kept, None] + np.arange(width)).ravel())
        return Grid(cells, self.lines[kept], width)


def split_records(block: Block, delimiter: str) -> Records:
    text = block.text.replace("\ufeff", "")
    if delimiter == SPACES or '"' in text:
        cells, lengths, line_counts = _split_by_pattern(text, delimiter)
    else:
        rows = pl.Series([text[:-1]]).str.split("\n")[0].str.split(delimiter)
        cells = rows.explode().str.strip_chars()
        lengths = rows.list.len().to_numpy().astype(np.int64)
        line_counts = np.ones_like(lengths)
    return records_of(cells, lengths, line_counts, block.first_line)


def records_of(
    cells: pl.Series, lengths: Indices, line_counts: Indices, first_line: int
) -> Records:
    starts = np.cumsum(lengths) - lengths
    lines = first_line + np.cumsum(line_counts) - line_counts
    filled_ends = (cells != "").to_numpy() * np.arange(1, len(cells) + 1)
    used_lengths = np.maximum.reduceat(filled_ends, starts) - starts
    kept = used_lengths > 0
    spanning = lines[line_counts > 1]
    return Records(
        cells,
        starts[kept],
        lengths[kept],
        used_lengths[kept],
        lines[kept],
        int(spanning[0]) if len(spanning) else None,
        lines[~kept],
    )


def _split_by_pattern(text: str, delimiter: str) -> tuple[pl.Series, Indices, Indices]:
    """The cells, and for each row the number of its cells and of its lines."""
    # A token is a cell and the character that ends it. Stray quotation marks are plain text.
    if delimiter == SPACES:
        token = rf"[ \t]*(?:{_QUOTED}|[^ \t\n]*)(?:[ \t]*\n|[ \t])"
    else:
        mark = rf"\x{{{ord(delimiter):x}}}"
        token = rf"(?: *{_QUOTED} *|[^{mark}\n]*)[{mark}\n]"
    tokens = pl.Series([text]).str.extract_all(token)[0]
    row_ends = np.flatnonzero(tokens.str.ends_with("\n").to_numpy())
    lengths = np.diff(row_ends, prepend=-1)
    line_counts = np.ones_like(lengths)
    if len(row_ends) != text.count("\n"):
        line_feeds = tokens.str.count_matches("\n", literal=True).to_numpy().astype(np.int64)
        line_counts = np.diff(np.cumsum(line_feeds)[row_ends], prepend=0)

    bare = pl.col("cell").str.strip_suffix(delimiter).str.strip_chars()
    cell = pl.col("cell")
    inside = cell.str.strip_prefix('"').str.strip_suffix('"')
    unquoted = (
        pl.when(cell.str.starts_with('"') & cell.str.ends_with('"'))
        .then(inside.str.replace_all('""', '"', literal=True).str.strip_chars())
        .otherwise(cell)
    )
    frame = tokens.to_frame("cell").select(bare)
    return (frame.select(unquoted) if '"' in text else frame).to_series(), lengths, line_counts
