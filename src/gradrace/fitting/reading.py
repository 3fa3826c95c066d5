"""A file's options, as users give them, into the reader's own terms."""

import sys
from collections.abc import Iterable
from typing import Any

from gradrace.api.options import Columns, DataOptions, FileOptions
from gradrace.api.site import Site
from gradrace.base.checks import parse_spec
from gradrace.base.errors import InputError
from gradrace.problems.losses import LOSSES
from gradrace.tables.dataset import Dataset, read_dataset
from gradrace.tables.formats.frames import frame_table
from gradrace.tables.formats.pieces import fits
from gradrace.tables.options import ReadOptions, is_partitioned
from gradrace.tables.selection import Roles, Selection
from gradrace.tables.stream import Stream, table_stream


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


def read_table(
    source: Any, file: FileOptions, data: DataOptions, notes: list[str], site: Site
) -> Dataset | Stream:
    for name in ("weight", "group", "time"):
        if not isinstance(getattr(data, name), str | int | None):
            raise InputError(f"for a table, {name} names a column.")
    wanted = data.wanted
    penalty_is_chosen = bool(
        wanted and wanted.name == "l2" and not (wanted.values or wanted.uniform)
    )
    loss = LOSSES.get(parse_spec(str(data.loss).lower())[0])
    tasks = str(data.task).lower(), loss and loss.task, data.log_target and "regression"
    classes = True if "classification" in tasks else False if "regression" in tasks else None
    drop, categorical, text = map(column_list, (file.drop, file.categorical, file.text))
    roles, options = (
        Roles(
            file.target,
            drop,
            data.weight,
            categorical,
            classes,
            text,
            data.group,
            data.time,
            penalty_is_chosen,
        ),
        read_options(file),
    )
    if not (site.cluster and is_partitioned(source)):
        return read_dataset(source, roles, options, notes, site.memory)
    from gradrace.cluster.partitions import FramePieces

    with site.cluster.client.as_current():
        # Otherwise each partition that is asked for would repeat any shuffle behind it.
        source = site.cluster.client.persist(source)
        lengths = list(source.map_partitions(len).compute())
        if fits(8 * sum(lengths) * (len(source.columns) + 1), site.memory):
            return read_dataset(source, roles, options, notes, sys.maxsize)
        selection = Selection(frame_table(source, options, notes), roles, options)
        return table_stream(selection, FramePieces(site.cluster, source, lengths, selection), notes)
