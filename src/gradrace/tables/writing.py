"""CSV that a spreadsheet opens without running any of it."""

import polars as pl

from gradrace.tables.numbers import look_numeric

# A sign alone is harmless, and may be the name of a class.
_FORMULA = r"^\s*(?:[=@＝＠]|[-+＋－]\s*\S)|^[\t\r]"


def csv_text(frame: pl.DataFrame, header: bool = True) -> str:
    columns = [_inert(own) if own.dtype == pl.String else own for own in frame.get_columns()]
    names = _inert(pl.Series(frame.columns))
    return pl.DataFrame(dict(zip(names, columns, strict=True))).write_csv(include_header=header)


def _inert(cells: pl.Series) -> pl.Series:
    """An apostrophe makes a spreadsheet take the cell for text."""
    risky = cells.str.contains(_FORMULA) & ~pl.Series(look_numeric(cells))
    return ("'" + cells).zip_with(risky, cells).replace("", None)
