"""Columns of text as numbers, where that loses nothing."""

from collections.abc import Sequence

import polars as pl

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
        shortest = whole | (number.is_finite() & (number.cast(pl.String) == cells)).fill_null(
            cells.is_null()
        )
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
