"""Nested values as plain columns: the key `a` of `f` is `f.a`, and its first number `f.1`."""

import polars as pl

from gradrace.tables.formats.header import MOST_COLUMNS


def flattened(frame: pl.LazyFrame) -> pl.LazyFrame:
    """Opens records, and lists of numbers that are equally long in every row."""
    schema = frame.collect_schema()
    columns: list[pl.Expr] = []
    taken, opened = set(schema), False
    for at, (name, kind) in enumerate(schema.items()):
        parts = {f"{name}.{key}": part for key, part in _parts(frame, pl.nth(at), kind).items()}
        if parts and taken.isdisjoint(parts):
            columns += [part.alias(path) for path, part in parts.items()]
            taken, opened = taken | parts.keys(), True
        else:
            columns.append(pl.nth(at))
    return flattened(frame.select(columns)) if opened else frame


def _parts(frame: pl.LazyFrame, column: pl.Expr, kind: pl.DataType) -> dict[str, pl.Expr]:
    """Returns the parts of a nested column by their keys, or nothing if it stays whole."""
    if isinstance(kind, pl.Struct):
        return {field.name: column.struct[at] for at, field in enumerate(kind.fields)}
    if not (isinstance(kind, pl.List | pl.Array) and kind.inner.is_numeric()):
        return {}
    column = column.cast(pl.List(kind.inner))
    lengths = frame.select(column.list.len().drop_nulls().unique()).collect(engine="streaming")
    count = lengths.item() if lengths.height == 1 else 0
    return {str(at + 1): column.list.get(at) for at in range(count if count <= MOST_COLUMNS else 0)}
