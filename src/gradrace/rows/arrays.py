"""Checks a user's arrays and brings them into a form that the kernels read, copying little."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrace.base.arrays import MOST_COLUMNS, Array, is_sparse
from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.kernels.call import bind
from gradrace.kernels.sparse import survey

# Shuffled rows are slow to gather from a column-major array, so a small one is copied.
_LARGEST_COPY_BYTES = 2**27
_CELLS_AT_ONCE = 2**17
# Squares of values, summed over many rows, must stay finite.
LARGEST_VALUE = 1e140
SMALLEST_RANGE = 1e-140
_NO_TABLE = "X must be a table with rows and columns; its shape is {shape}."
_NOT_REAL = "{name} must hold real numbers, not {dtype}."


def _array(name: str, values: Any) -> Array:
    if is_sparse(values):
        raise InputError(
            "{name} is a sparse matrix. Pass a dense array: {name}.toarray().", name=name
        )
    if np.ma.is_masked(values):
        raise InputError("{name} has masked values. Fill them in or drop their rows.", name=name)
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError("the rows of {name} differ in length.", name=name) from None


def _numeric(name: str, array: Array) -> Array:
    """Returns the array in a type that kernels read, and copies it only if it must."""
    if array.dtype.kind == "b":
        return array.view(np.uint8)
    if array.dtype.kind in "iu" or (array.dtype.kind == "f" and array.itemsize in (4, 8)):
        is_readable = array.dtype.isnative and array.flags.aligned
        return array if is_readable else array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind in "fO":
        try:
            return array.astype(np.float32 if array.itemsize == 2 else np.float64)
        except (TypeError, ValueError) as error:
            template = "{name} must hold numbers only: {error}."
            if name == "X":
                template = (
                    "X must hold numbers only: {error}. For columns of text, give gradrace.fit the "
                    "whole frame."
                )
            raise InputError(template, name=name, error=error) from None
    raise InputError(_NOT_REAL, name=name, dtype=array.dtype.name)


def as_features(values: Any, is_read_once: bool = False) -> Any:
    """Returns X as a NumPy array, or as a CSR array in which no row names a column twice.

    An array that `is_read_once` keeps its layout.
    """
    if is_sparse(values):
        return _as_csr(values)
    features = _numeric("X", _array("X", values))
    if features.ndim == 1:
        features = features[:, None]
    if features.ndim != 2 or not features.size:
        raise InputError(_NO_TABLE, shape=features.shape)
    if is_read_once or features.strides[1] == features.itemsize:
        return features
    return np.ascontiguousarray(features) if features.nbytes <= _LARGEST_COPY_BYTES else features


def _as_csr(given: Any) -> Any:
    from scipy.sparse import csr_array

    if given.ndim != 2 or not min(given.shape):
        raise InputError(_NO_TABLE, shape=given.shape)
    if given.shape[1] > MOST_COLUMNS:
        raise InputError(
            "X has {columns:,} columns; the limit is {most:,}.",
            columns=given.shape[1],
            most=MOST_COLUMNS,
        )
    if given.dtype.kind not in "biuf":
        raise InputError(_NOT_REAL, name="X", dtype=given.dtype.name)
    # Kernels and SciPy alike trust the indices. A wrapper of our own leaves the user's as it is.
    try:
        if given.format in ("csc", "bsr"):
            given = type(given)((given.data, given.indices, given.indptr), shape=given.shape)
            given.check_format()
        given = given.tocsr()
        dtype = np.float32 if given.dtype == np.float32 else np.float64
        parts = np.asarray(given.data, dtype), given.indices, given.indptr
        matrix = csr_array(tuple(map(np.ascontiguousarray, parts)), shape=given.shape)
    except ValueError as error:
        raise InputError("X is not a valid sparse matrix: {error}.", error=error) from None
    if not _is_in_order(matrix):
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _is_in_order(matrix: Any) -> bool:
    """Returns whether each row's indices rise, and refuses those that are out of bounds.

    It takes one pass, where SciPy takes three.
    """
    if (np.diff(matrix.indptr) < 0).any():
        raise InputError("X is not a valid sparse matrix: its rows overlap.")
    (rows, columns), faults = matrix.shape, np.zeros(2, np.int64)
    starts, indices = matrix.indptr, matrix.indices
    bind(survey, starts=starts, indices=indices, end=rows, columns=columns, faults=faults)()
    is_outside, is_unordered = faults
    if is_outside:
        raise InputError("X is not a valid sparse matrix: an index lies outside its columns.")
    return not is_unordered


def as_targets(values: Any, rows: int) -> Array:
    """Returns y as numbers, or as text where it holds the names of classes."""
    targets = _array("y", values)
    if targets.ndim == 2 and targets.shape[1] == 1:
        targets = targets[:, 0]
    if targets.shape != (rows,):
        raise InputError(
            "y needs one value for each of X's {rows:,} rows, not {shape}.",
            rows=rows,
            shape=targets.shape,
        )
    if targets.dtype.kind in "OT" and any(isinstance(value, str) for value in targets):
        for row, value in enumerate(targets):
            if not isinstance(value, str):
                raise InputError(
                    "y[{row}] is {value!r} among class names. Drop or label that row.",
                    row=row,
                    value=value,
                )
        return np.array(targets.tolist())
    if targets.dtype.kind in "US":
        return targets.astype(str)
    targets = np.ascontiguousarray(_numeric("y", targets))
    check_finite("y", targets[:, None])
    return targets


def check_range(name: str, values: Array) -> None:
    """Refuses values that differ so little that the squares of their differences underflow."""
    if 0 < float(values.max()) - float(values.min()) < SMALLEST_RANGE:
        raise InputError(
            "the values of {name!r} differ by less than {least:g}, which is too little "
            "to compute with. Write them in a smaller unit.",
            name=name,
            least=SMALLEST_RANGE,
        )


def check_finite(name: str, table: Any, columns: Sequence[str] = ()) -> None:
    """Raises an error that names the first value which training cannot use, if there is one."""
    cells = table.data[:, None] if is_sparse(table) else table
    step = _CELLS_AT_ONCE // cells.shape[1] + 1
    for first in range(0, len(cells), step):
        part = cells[first : first + step]
        # The sum of squares clears a sound part in one pass.
        with np.errstate(all="ignore"):
            if part.dtype.kind != "f" or float(np.einsum("ij,ij", part, part)) <= LARGEST_VALUE**2:
                continue
        if (unusable := ~(np.abs(part.astype(np.float64)) <= LARGEST_VALUE)).any():
            row, column = np.argwhere(unusable)[0] + (first, 0)
            value = cells[row, column]
            if is_sparse(table):
                row, column = np.searchsorted(table.indptr, row, "right") - 1, table.indices[row]
            raise _unusable(name, value, row, columns[column] if columns else None)


def _unusable(name: str, value: float, row: int, column: str | None) -> InputError:
    template = "{name} has {value} at row {row}, column {column} (rows count from 0). {cure}"
    if column is None:
        template = "{name} has {value} at row {row} (rows count from 0). {cure}"
    cure = say("Fill it in or drop the row.")
    if np.isfinite(value):
        cure = say("Keep values below {most:g}.", most=LARGEST_VALUE)
    shown = "NaN" if np.isnan(value) else f"{value:g}"
    return InputError(template, name=name, value=shown, row=row, column=column, cure=cure)
