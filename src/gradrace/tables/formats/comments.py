"""Lines that begin with # or %, as NumPy, gnuplot, MATLAB and instruments write them."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gradrace.tables.formats.cells import Records
from gradrace.tables.formats.raw import are_names

# A spreadsheet's #N/A or #DIV/0! is a cell.
_ERROR_CELL = r"^#(N/A|[A-Z/0]+[!?])$"
# In "# of rooms" and "#1" the sign means "number".
_MARK = re.compile(r"^#+\s*(?![#\s\d]|of\b)(?=.)")
_TEXT = r"^[#%]+(\s|\p{L})"
_MOST_COLUMNS_CHECKED = 5


def begin_with_mark(records: Records) -> NDArray[np.bool_]:
    """Returns which rows begin with # or %, unless that is a cell's value or a column's name."""
    first = records.column(0)
    if not (marked := first.str.contains(r"^(#|%+( |$))")).any():
        return np.zeros(len(records), bool)
    # A lone # above 1 and 2 names a column of row numbers.
    numbers_rows = (first == "#") & (first.shift(-1) == "1") & (first.shift(-2) == "2")
    as_long = np.append(np.diff(records.lengths) == 0, False)
    is_name = numbers_rows.fill_null(False).to_numpy() & as_long
    return np.asarray((marked & ~first.str.contains(_ERROR_CELL)).to_numpy() & ~is_name)


def are_comments(records: Records, width: int, numeric: Sequence[int]) -> NDArray[np.bool_]:
    """Returns which rows begin with # and do not fit the table, as the colour #ff0000 would."""
    comments = begin_with_mark(records)
    if not comments.any():
        return comments
    rows = records.select(comments)
    misfit = rows.are_ragged(width)
    for at in numeric[:_MOST_COLUMNS_CHECKED]:
        cells = rows.column(at)
        misfit |= cells.str.contains(_TEXT).to_numpy() if at == 0 else are_names(cells)
    if 0 not in numeric:
        # Among labels, only a # that stands apart from its text is sure to begin a comment.
        apart = rows.column(0).str.contains(r"^[#%]+(\s|$)").to_numpy()
        alone = (rows.used_lengths == 1) & (width > 1) & bool(numeric)
        misfit = np.where(apart, misfit | alone, (rows.lengths == 1) & (width > 1))
    comments[comments] = misfit
    return comments


def without_mark(cells: list[str], spaced: bool) -> list[str]:
    """Returns a commented header's names. Between spaces, the mark may be a cell of its own."""
    if spaced and cells[1:] and not cells[0].strip("#%"):
        return cells[1:]
    name = _MARK.sub("", cells[0])
    if name in cells or any(cell.startswith("#") for cell in cells[1:]):
        return cells
    return [name, *cells[1:]]
