"""Cells into numbers, with either decimal mark and with thousands separators."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.base.wording import quoted
from gradrace.facts.fact import Note
from gradrace.tables.formats.cells import Grid

# From here on, different whole numbers may be rounded to the same.
EXACT_BELOW = 2.0**53
_SAMPLE_CELLS = 20_000

# Not Unicode's own normal form, which would turn 10² into 102.
_PLAIN_CHARACTERS = dict(
    zip("０１２３４５６７８９．＋－−\u00a0\u202f\u2009’", "0123456789.+--   '", strict=True)
)


def _pattern(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands} '][0-9]{{3}})+"
    digits = rf"(?:(?:{grouped}|[0-9]+)(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return rf"^[+-]?{digits}(?:[eE][+-]?[0-9]+)?$"


_THOUSANDS = {".": ",", ",": "."}
_PATTERNS = {decimal: _pattern(decimal, thousands) for decimal, thousands in _THOUSANDS.items()}


def _plain(cells: pl.Series) -> pl.Series:
    return cells.str.replace_many(_PLAIN_CHARACTERS)


def look_numeric(cells: pl.Series) -> NDArray[np.bool_]:
    """Which cells are numbers under either decimal mark."""
    return _plain(cells).str.contains("|".join(_PATTERNS.values())).to_numpy()


def wordy(
    cells: pl.Series, numbers: NDArray[np.float64], labels: NDArray[np.bool_] | None = None
) -> NDArray[np.bool_]:
    """Which cells a number does not stand for whole: words, 007, and among `labels` 3.10."""
    lengths = cells.str.len_bytes().to_numpy()
    flags = np.isnan(numbers) & (lengths > 0)
    if labels is not None:
        flags |= labels & (numbers != np.floor(numbers)) & cells.str.ends_with("0").to_numpy()
    if not (whole := (lengths > 1) & (numbers == np.floor(numbers))).any():
        return np.asarray(flags)
    likely = whole & ((numbers >= EXACT_BELOW) | cells.str.starts_with("0").to_numpy())
    places = np.flatnonzero(likely)
    flags[places] |= cells.gather(places).str.contains(r"^[0-9]{2,}$").to_numpy()
    return np.asarray(flags)


def spelled_twice(grid: Grid, numbers: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Which columns have a fraction in two spellings, as 3.1 and 3.10, going by a sample."""
    step = max(numbers.size // _SAMPLE_CELLS, 1)
    places = np.arange(numbers.size).reshape(numbers.shape)[::step].ravel()
    places = places[(values := numbers.ravel()[places]) > np.floor(values)]
    padded = grid.cells.gather(places).str.ends_with("0").to_numpy()
    keys = places % grid.width + 1j * numbers.ravel()[places]
    twins = keys[padded][np.isin(keys[padded], keys[~padded])] if padded.any() else keys[:0]
    return np.isin(np.arange(grid.width), twins.real)


def _cast(cells: pl.Series) -> NDArray[np.float64]:
    return cells.cast(pl.Float64, strict=False).to_numpy(writable=True)


class NumberReader:
    """Reads a file's numbers, all with one decimal mark: the first rows that show one decide."""

    def __init__(
        self, decimal: str | None, delimiter: str, notes: list[Note], likely: str | None = None
    ) -> None:
        self.decimal, self._likely = decimal, likely
        self._delimiter = delimiter
        self._notes = notes

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def read(self, grid: Grid) -> NDArray[np.float64]:
        """A matrix, with NaN for whatever is not a finite number."""
        cells = grid.cells
        self.decimal = self.decimal or self._find_decimal(grid)
        if self.decimal == ",":
            values = _cast(cells.str.replace(",", ".", literal=True))
            values[cells.str.contains(".", literal=True).to_numpy()] = np.nan
        else:
            values = _cast(cells)
        unread = np.flatnonzero(np.isnan(values))
        if len(unread):
            values[unread] = self._read_respelled(cells.gather(unread))
        values[np.isinf(values)] = np.nan
        return values.reshape(len(grid.lines), grid.width)

    def _read_respelled(self, cells: pl.Series) -> NDArray[np.float64]:
        decimal = self.decimal or "."
        plain = _plain(cells)
        valid = plain.str.contains(_PATTERNS[decimal])
        ungrouped = plain.str.replace_all(f"[{_THOUSANDS[decimal]} ']", "")
        values = _cast(ungrouped.str.replace(",", ".", literal=True))
        values[~valid.to_numpy()] = np.nan
        if (valid & (ungrouped != plain)).any():
            self.note(f"Read thousands separators: 1{_THOUSANDS[decimal]}234 is 1234.")
        return values

    def _find_decimal(self, grid: Grid) -> str | None:
        cells = grid.cells
        marked = cells.str.contains("[.,．]").arg_true().to_numpy()
        plain = _plain(cells.gather(marked))
        with_point = plain.str.contains(_PATTERNS["."])
        with_comma = plain.str.contains(_PATTERNS[","])
        points, commas = (with_point & ~with_comma).sum(), (with_comma & ~with_point).sum()
        if commas > points:
            self._notes.append("Read commas as decimal marks.")
            return ","
        if points:
            return "."
        either = marked[(with_point & with_comma).to_numpy()]
        if not len(either):
            return None
        doubtful = self._first_doubtful(grid, either)
        if doubtful is None and self._likely != ",":
            return "."
        # Another file's mark counts only where this one's delimiter does not speak against it.
        if doubtful is None:
            doubtful = int(either[0])
        elif self._likely == "," or (self._likely and not self._leans_to_comma(cells[doubtful])):
            return self._likely
        raise InputError(
            f"Line {grid.lines[doubtful // grid.width]}: {quoted(cells[doubtful])} could have a "
            "decimal mark or a thousands separator. Say which the decimal mark is: "
            "--decimal . or --decimal ,"
        )

    def _leans_to_comma(self, cell: str) -> bool:
        return self._delimiter == ";" and "," in cell

    def _first_doubtful(self, grid: Grid, either: NDArray[np.int64]) -> int | None:
        """Of cells like 1.234 and 1,234, the first that is not plainly a decimal point."""
        cells = grid.cells
        has_comma = cells.gather(either).str.contains(",", literal=True).to_numpy()
        if has_comma.any():
            return int(either[has_comma][0])
        if self._delimiter == ",":
            return None
        # Thousands points come with semicolons, or beside smaller numbers that have no point.
        whole = grid.columns_with(cells.str.contains("^[+-]?[0-9]{1,3}$"))
        doubtful = either if self._delimiter == ";" else either[whole[either % grid.width]]
        return int(doubtful[0]) if len(doubtful) else None


# As many as a spreadsheet keeps.
_MOST_DIGITS = 15


def with_numbers(rows: pl.LazyFrame, names: Sequence[str]) -> pl.LazyFrame:
    """Empty text becomes null. 007, a long code, and 3.10 beside 3.1 keep their columns text."""
    places = [at for at, name in enumerate(rows.collect_schema()) if name in names]
    columns = []
    for cells in (pl.nth(at).replace("", None) for at in places):
        number = cells.cast(pl.Float64, strict=False)
        short = cells.str.count_matches("[0-9]") <= _MOST_DIGITS
        whole = short & cells.str.contains("^(?:0|-?[1-9][0-9]*)$")
        spelled_so = number.is_finite() & (number.cast(pl.String) == cells)
        shortest = whole | spelled_so.fill_null(cells.is_null())
        fixed = short & cells.str.contains(r"^-?(?:0|[1-9][0-9]*)\.[0-9]+$")
        decimals = cells.str.len_bytes() - cells.str.find(".", literal=True)
        facts = rows.select(
            filled=cells.count() > 0,
            whole=whole.all(),
            exact=shortest.all() | (fixed.all() & (decimals.min() == decimals.max())),
        )
        filled, is_whole, is_exact = facts.collect(engine="streaming").row(0)
        kind = pl.Int64 if is_whole else pl.Float64
        columns.append(cells.cast(kind) if filled and is_exact else cells)
    return rows.with_columns(columns)
