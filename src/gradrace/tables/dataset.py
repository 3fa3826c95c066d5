"""A data file as a matrix of features and a target."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradrace.results.errors import InputError
from gradrace.tables.columns import choose_columns
from gradrace.tables.features import FeatureMatrix
from gradrace.tables.numbers import NumberReader
from gradrace.tables.options import ReadOptions
from gradrace.tables.table import DelimitedTable
from gradrace.tables.target import start_target
from gradrace.tables.text import open_text


@dataclass(frozen=True)
class Dataset:
    features: NDArray[np.float64]
    """(rows, columns), C-contiguous and finite."""
    target: NDArray[Any]
    """float64, or class names."""
    columns: tuple[str, ...]
    """The features' names, or their positions in a file without a header."""
    target_name: str
    notes: tuple[str, ...]
    """What was guessed or skipped."""


def read_dataset(
    path: Path,
    target: str | int | None = None,
    drop: Sequence[str | int] = (),
    options: ReadOptions = ReadOptions(),  # noqa: B008 (frozen)
) -> Dataset:
    """Read a delimited file. Columns go by name or by position from 1.

    The target is the last column unless named. A file that cannot be used raises InputError.
    """
    notes: list[str] = []
    try:
        with open_text(path, options.encoding, notes) as reader:
            target_name = target if isinstance(target, str) else None
            table = DelimitedTable(reader, options, target_name, notes)
            numbers = NumberReader(options.decimal_mark(), table.delimiter, notes)
            return _collect(table, numbers, target, drop, notes)
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Use a sample of its rows.") from None


def _collect(
    table: DelimitedTable,
    numbers: NumberReader,
    target: str | int | None,
    drop: Sequence[str | int],
    notes: list[str],
) -> Dataset:
    grids = table.grids()
    first = next(grids)
    columns = choose_columns(table.layout, first.filled_columns(), target, drop, notes)
    target_name = columns.names[columns.target]
    features = FeatureMatrix(columns)
    targets = start_target(target_name, first.columns([columns.target]))
    for grid in chain([first], grids):
        values = numbers.read(grid, [*columns.features, columns.target])
        features.add(grid, values[:, :-1])
        targets.add(grid, grid.columns([columns.target]), values[:, -1])
    return Dataset(
        features=features.finish(),
        target=targets.finish(notes),
        columns=tuple(columns.named(columns.features)),
        target_name=target_name,
        notes=tuple(notes),
    )
