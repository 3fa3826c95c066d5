"""A file's options, as users give them, into the reader's own terms."""

from collections.abc import Iterable
from typing import Any

from gradrace.api.options import Columns, FileOptions
from gradrace.tables.dataset import Roles
from gradrace.tables.options import ReadOptions


def column_list(given: Columns | None) -> list[str | int]:
    if isinstance(given, str):
        return [name for name in given.replace("，", ",").split(",") if name.strip()]
    return [] if given is None else [given] if isinstance(given, int) else list(given)


def read_options(file: FileOptions) -> ReadOptions:
    given: Any = () if file.missing is None else file.missing
    missing = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return ReadOptions(
        file.encoding,
        file.delimiter,
        file.decimal,
        file.header,
        file.sheet,
        tuple(map(str, missing)),
        file.date_order and str(file.date_order).lower(),
    )


def roles(file: FileOptions, weight: str | int | None, classes: bool) -> Roles:
    drop, categorical, text = map(column_list, (file.drop, file.categorical, file.text))
    return Roles(file.target, drop, weight, categorical, classes, text)
