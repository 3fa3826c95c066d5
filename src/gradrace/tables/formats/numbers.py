"""Cells into numbers, with either decimal mark and with thousands separators."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.facts import reading as facts
from gradrace.facts.fact import Fact
from gradrace.tables.formats.cells import Grid

# From here on, different whole numbers may be rounded to the same.
EXACT_BELOW = 2.0**53
_SAMPLE_CELLS = 20_000
# A spreadsheet keeps so many digits of a number.
_MOST_DIGITS = 15

# Not Unicode's own normal form, which would turn 10² into 102.
_PLAIN_CHARACTERS = dict(
    zip("０１２３４５６７８９．＋－−\u00a0\u202f\u2009’", "0123456789.+--   '", strict=True)
)
_PLUS_MINUS = r" ?(?:±|\+/-) ?"


def _pattern(decimal: str, thousands: str) -> str:
    """Returns a regular expression for a number with these marks."""
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands} '][0-9]{{3}})+"
    # In India, the digits above the thousands go in pairs.
    in_pairs = rf"[1-9][0-9]?(?:[{thousands}][0-9]{{2}})+[{thousands}][0-9]{{3}}"
    grouped = f"{grouped}|{in_pairs}" if thousands == "," else grouped
    digits = rf"(?:(?:{grouped}|[0-9]+)(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    # Fortran writes D for E. Without a decimal mark, a cell such as 3D10 is a code.
    fortran = rf"[0-9]*[{decimal}][0-9]+[dD][+-]?[0-9]+"
    exponent = "[eE][+-]?[0-9]+"
    # In 1.2 ± 0.1e3 the exponent may be meant for both, so that is no plain number.
    uncertain = rf"{digits}(?:{_PLUS_MINUS}{digits}%?|{exponent}{_PLUS_MINUS}{digits}{exponent})"
    return rf"^[+-]?(?:{digits}(?:{exponent})?|{fortran}|{uncertain})$"


_THOUSANDS = {".": ",", ",": "."}
_PATTERNS = {decimal: _pattern(decimal, thousands) for decimal, thousands in _THOUSANDS.items()}


def _plain(cells: pl.Series) -> pl.Series:
    return cells.str.replace_many(_PLAIN_CHARACTERS)


def look_numeric(cells: pl.Series) -> NDArray[np.bool_]:
    """Returns which cells are numbers under either decimal mark."""
    return _plain(cells).str.contains("|".join(_PATTERNS.values())).to_numpy()


def wordy(
    cells: pl.Series, numbers: NDArray[np.float64], labels: NDArray[np.bool_] | None = None
) -> NDArray[np.bool_]:
    """Returns which cells must be kept as text, since a number would lose something.

    Those are words, codes such as 007, and among `labels` also spellings such as 3.10.
    """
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
    """Returns which columns have a fraction in two spellings, as 3.1 and 3.10, in a sample."""
    step = max(numbers.size // _SAMPLE_CELLS, 1)
    places = np.arange(numbers.size).reshape(numbers.shape)[::step].ravel()
    values = numbers.ravel()[places]
    places = places[values > np.floor(values)]
    padded = grid.cells.gather(places).str.ends_with("0").to_numpy()
    if not padded.any():
        return np.zeros(grid.width, bool)
    # A complex number holds a cell's column and its value, so that one search compares both.
    keys = places % grid.width + 1j * numbers.ravel()[places]
    twins = keys[padded][np.isin(keys[padded], keys[~padded])]
    return np.isin(np.arange(grid.width), twins.real)


def _cast(cells: pl.Series) -> NDArray[np.float64]:
    return cells.cast(pl.Float64, strict=False).to_numpy(writable=True)


class NumberReader:
    """Reads a file's numbers, all with one decimal mark: the first rows that show one decide."""

    def __init__(
        self, decimal: str | None, delimiter: str, notes: list[Fact], likely: str | None = None
    ) -> None:
        self.decimal, self._likely = decimal, likely
        self._delimiter = delimiter
        self._notes = notes

    def note(self, fact: Fact) -> None:
        """Adds a note once, however many blocks of rows give rise to it."""
        if fact not in self._notes:
            self._notes.append(fact)

    def read(self, grid: Grid) -> NDArray[np.float64]:
        """Returns the cells as a matrix, with NaN for whatever is not a finite number."""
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
        """Returns the numbers among cells with such forms as 1,234, 2.9D+03 or 7.4 ± 0.1."""
        decimal = self.decimal or "."
        plain = _plain(cells)
        valid = plain.str.contains(_PATTERNS[decimal])
        values = np.full(len(cells), np.nan)
        if not valid.any():
            return values
        plain = plain.filter(valid)
        if plain.str.contains(_PLUS_MINUS).any():
            self.note(facts.UncertaintiesLeftOut())
            plain = plain.str.replace(f"{_PLUS_MINUS}.*", "")
        ungrouped = plain.str.replace_all(f"[{_THOUSANDS[decimal]} ']", "")
        values[valid.to_numpy()] = _cast(ungrouped.str.replace_many({",": ".", "d": "e", "D": "e"}))
        if (ungrouped != plain).any():
            self.note(facts.ThousandsSeparators(separator=_THOUSANDS[decimal]))
        return values

    def _find_decimal(self, grid: Grid) -> str | None:
        """Returns the decimal mark that these cells show, or None if they show none."""
        cells = grid.cells
        marked = cells.str.contains("[.,．]").arg_true().to_numpy()
        plain = _plain(cells.gather(marked))
        with_point = plain.str.contains(_PATTERNS["."])
        with_comma = plain.str.contains(_PATTERNS[","])
        points, commas = (with_point & ~with_comma).sum(), (with_comma & ~with_point).sum()
        if commas > points:
            self._notes.append(facts.DecimalCommas())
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
            "Line {line}: {cell:quoted} could have a decimal mark or a thousands separator. Say "
            "which the decimal mark is: --decimal . or --decimal ,",
            line=grid.lines[doubtful // grid.width],
            cell=cells[doubtful],
        )

    def _leans_to_comma(self, cell: str) -> bool:
        return self._delimiter == ";" and "," in cell

    def _first_doubtful(self, grid: Grid, either: NDArray[np.int64]) -> int | None:
        """Returns the first cell such as 1.234 or 1,234 whose mark may not be decimal."""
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


def with_numbers(rows: pl.LazyFrame, names: Sequence[str]) -> pl.LazyFrame:
    """Returns the rows with the named columns of text as numbers, where that loses nothing.

    Empty text becomes null. A column stays text if it has 007, a long code, or 3.10 beside 3.1.
    """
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
        verdicts = rows.select(
            filled=cells.count() > 0,
            whole=whole.all(),
            exact=shortest.all() | (fixed.all() & (decimals.min() == decimals.max())),
        )
        filled, is_whole, is_exact = verdicts.collect(engine="streaming").row(0)
        kind = pl.Int64 if is_whole else pl.Float64
        columns.append(cells.cast(kind) if filled and is_exact else cells)
    return rows.with_columns(columns)
