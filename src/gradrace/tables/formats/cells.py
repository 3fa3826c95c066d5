"""Blocks of text into cells.

All cells of a block lie in one Polars series, row after row, so the cost does not depend on the
table's width. `polars.read_csv` would not do: it has no separator for runs of spaces, pads short
rows without a word, and loses line numbers.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.tables.formats.text import Block
from gradrace.tables.hints import SPACES

Indices = NDArray[np.int64]

_QUOTED = r'"(?:[^"]|"")*"'
_NUMBER = r"^[-+$(]?\d[\d.,:/-]*[%)]?$"
# This hides a stray quotation mark. No text holds it, since byte-order marks are taken out first.
_MASK = "\ufeff"
_SAMPLE_ROWS, _MOST_ITEMS = 200, 20


@dataclass(frozen=True)
class Grid:
    """Rows of equal width. Their cells lie in one series, row after row."""

    cells: pl.Series
    lines: Indices
    width: int

    def columns(self, positions: list[int]) -> pl.Series:
        """Returns the cells of these columns, row after row."""
        if positions == list(range(self.width)):
            return self.cells
        row_starts = np.arange(len(self.lines))[:, None] * self.width
        return self.cells.gather((row_starts + np.array(positions, dtype=np.int64)).ravel())

    def columns_with(self, cell_flags: pl.Series) -> NDArray[np.bool_]:
        """Returns which columns have a flagged cell."""
        return np.asarray(cell_flags.to_numpy().reshape(len(self.lines), -1).any(axis=0))


@dataclass(frozen=True)
class Records:
    """The rows that are not empty, each as long as the file has it. Cells are stripped."""

    cells: pl.Series
    starts: Indices
    lengths: Indices
    # The lengths without the blank cells at the end of each row.
    used_lengths: Indices
    lines: Indices
    # Where the first row that runs over several lines begins.
    spanning_line: int | None
    empty_lines: Indices
    # Where the first quotation mark stands that was taken for plain text, to keep rows apart.
    stray_line: int | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def row(self, index: int) -> list[str]:
        return self.cells.slice(int(self.starts[index]), int(self.lengths[index])).to_list()

    def column(self, at: int) -> pl.Series:
        """Returns each row's cell at this position, or "" where a row is too short."""
        cells = self.cells.gather(self.starts + np.minimum(at, self.lengths - 1))
        short = np.flatnonzero(self.lengths <= at)
        return cells.scatter(short, "") if len(short) else cells

    def are_ragged(self, width: int) -> NDArray[np.bool_]:
        return (self.lengths < width) | (self.used_lengths > width)

    def after(self, earlier: "Records") -> "Records":
        """Returns these rows below some that were left over from the block before."""
        if not len(earlier):
            return self
        first = int(earlier.starts[0])
        cells = earlier.cells.slice(first)
        return replace(
            self,
            cells=pl.concat([cells, self.cells], rechunk=True),
            starts=np.append(earlier.starts - first, self.starts + len(cells)),
            lengths=np.append(earlier.lengths, self.lengths),
            used_lengths=np.append(earlier.used_lengths, self.used_lengths),
            lines=np.append(earlier.lines, self.lines),
        )

    def select(self, rows: NDArray[np.bool_] | slice) -> "Records":
        if not isinstance(rows, slice) and rows.all():
            return self
        names = "starts", "lengths", "used_lengths", "lines"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def equal_to(self, cells: list[str]) -> NDArray[np.bool_]:
        """Returns which rows are these cells, and blank after them."""
        rows = np.flatnonzero(self.used_lengths == len(cells))
        for at in reversed(range(len(cells))):
            rows = rows[(self.cells.gather(self.starts[rows] + at) == cells[at]).to_numpy()]
            if not len(rows):
                break
        return np.bincount(rows, minlength=len(self)) > 0

    def grid(self, width: int) -> Grid:
        """Returns the rows cut to this width. None of them may be ragged."""
        size, first = len(self) * width, int(self.starts[0])
        if self.starts[-1] + width == first + size:
            return Grid(self.cells.slice(first, size), self.lines, width)
        places = (self.starts[:, None] + np.arange(width)).ravel()
        return Grid(self.cells.gather(places), self.lines, width)


def split_records(block: Block, delimiter: str) -> Records:
    """Splits a block of text into rows of cells."""
    text = block.text.replace("\ufeff", "")
    if text.isspace():
        none = np.zeros(0, np.int64)
        empty = block.first_line + np.arange(text.count("\n"))
        return Records(pl.Series(dtype=pl.String), none, none, none, none, None, empty)
    if delimiter != SPACES and '"' not in text:
        rows = pl.Series([text[:-1]]).str.split("\n")[0].str.split(delimiter)
        lengths = rows.list.len().to_numpy().astype(np.int64)
        cells = rows.explode().str.strip_chars()
        return records_of(cells, lengths, np.ones_like(lengths), block.first_line)
    return _split_with_quotes(text, delimiter, block.first_line)


def _split_with_quotes(text: str, delimiter: str, first_line: int) -> Records:
    """Splits the text again and again, each time with more stray quotation marks hidden."""
    cells, lengths, line_counts = _split_by_pattern(text, delimiter)
    masked: list[int] = []
    while line_counts.max() > 1:
        stray = _stray_quotes(text, delimiter, cells, lengths, line_counts)
        if not stray:
            break
        lines = text.split("\n")
        for at in stray:
            lines[at] = lines[at].replace('"', _MASK)
        text, masked = "\n".join(lines), masked + stray
        cells, lengths, line_counts = _split_by_pattern(text, delimiter)
    if not masked:
        return records_of(cells, lengths, line_counts, first_line)
    cells = cells.str.replace_all(_MASK, '"', literal=True)
    records = records_of(cells, lengths, line_counts, first_line)
    return replace(records, stray_line=first_line + min(masked))


def _stray_quotes(
    text: str, delimiter: str, cells: pl.Series, lengths: Indices, line_counts: Indices
) -> list[int]:
    """Returns the lines whose quotation mark is plain text, since it would swallow whole rows.

    The lines of a numbered list or an address may look like rows too. So in a file that quotes
    other cells for a reason, it counts for nothing that a few lines begin with a whole number.
    """
    on_one_line = (line_counts == 1) & (lengths > 1)
    if not on_one_line.any():
        return []
    width = int(np.bincount(lengths[on_one_line]).argmax())
    first_lines = np.cumsum(line_counts) - line_counts
    # These are the rows that the lines would give if quotation marks meant nothing.
    lines = pl.Series([text[:-1]]).str.split("\n")[0]
    rows = lines.str.extract_all(r"\S+") if delimiter == SPACES else lines.str.split(delimiter)
    fitting = (rows.list.len() == width).to_numpy()
    needs_quotes = ~np.logical_and.reduceat(fitting | (lines == "").to_numpy(), first_lines)
    quotes_for_a_reason = (needs_quotes & (lengths == width)).any()
    suspects = np.flatnonzero(~needs_quotes & (line_counts > 1))
    sound_starts = (np.cumsum(lengths) - lengths)[on_one_line & (lengths == width)][-_SAMPLE_ROWS:]

    def swallows_rows(first: int, count: int) -> bool:
        swallowed = rows.slice(first, count).filter(fitting[first : first + count])
        numbered = swallowed.list.first().str.contains(r"^\s*\d+\s*$").all()
        may_be_a_list = quotes_for_a_reason and numbered and count <= _MOST_ITEMS
        return any(
            _are_alike(cells.gather(sound_starts + at), swallowed.list.get(at))
            for at in range(1 if may_be_a_list else 0, min(width, _SAMPLE_ROWS))
        )

    spans = zip(first_lines[suspects].tolist(), line_counts[suspects].tolist(), strict=True)
    return [first for first, count in spans if swallows_rows(first, count)]


def _are_alike(column: pl.Series, cells: pl.Series) -> bool:
    """Returns whether the cells would be at home in this column of numbers or of labels."""
    stripped = cells.str.strip_chars()
    if 2 * column.str.contains(_NUMBER).sum() > len(column) - 2:
        return bool(stripped.str.contains(f"{_NUMBER}|^$").all() and (stripped != "").sum() > 1)
    labels = column.filter((column != "") & ~column.str.contains('"', literal=True))
    return bool(stripped.is_in(labels.implode()).all())


def records_of(
    cells: pl.Series, lengths: Indices, line_counts: Indices, first_line: int
) -> Records:
    """Returns the rows that are not empty, given how many cells and lines each row has."""
    starts = np.cumsum(lengths) - lengths
    lines = first_line + np.cumsum(line_counts) - line_counts
    filled_ends = (cells != "").to_numpy() * np.arange(1, len(cells) + 1)
    used_lengths = np.maximum.reduceat(filled_ends, starts) - starts
    kept = used_lengths > 0
    spanning = int(lines[line_counts > 1][0]) if (line_counts > 1).any() else None
    filled = starts[kept], lengths[kept], used_lengths[kept], lines[kept]
    return Records(cells, *filled, spanning, lines[~kept])


def _split_by_pattern(text: str, delimiter: str) -> tuple[pl.Series, Indices, Indices]:
    """Returns the cells, and for each row the number of its cells and of its lines."""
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

    cell = pl.col("cell")
    bare = cell.str.strip_suffix(delimiter).str.strip_chars()
    inside = cell.str.strip_prefix('"').str.strip_suffix('"')
    unquoted = (
        pl.when(cell.str.starts_with('"') & cell.str.ends_with('"'))
        .then(inside.str.replace_all('""', '"', literal=True).str.strip_chars())
        .otherwise(cell)
    )
    frame = tokens.to_frame("cell").select(bare)
    return (frame.select(unquoted) if '"' in text else frame).to_series(), lengths, line_counts
