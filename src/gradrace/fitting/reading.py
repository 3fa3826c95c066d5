"""Reads a table as the options say: into memory, as a stream, or on the workers."""

import sys
from dataclasses import replace
from typing import Any

from gradrace.facts.fact import Fact
from gradrace.fitting.data import Data
from gradrace.fitting.storage import Storage
from gradrace.fitting.streamed import StreamedData
from gradrace.fitting.tasks import Penalties
from gradrace.losses.catalog import parse_loss
from gradrace.options import Options
from gradrace.tables.dataset import Dataset, read_dataset
from gradrace.tables.formats.frames import frame_table
from gradrace.tables.formats.pieces import fits
from gradrace.tables.hints import is_partitioned
from gradrace.tables.selection import Roles, Selection
from gradrace.tables.stream import Stream, table_stream


def read_data(source: Any, options: Options, notes: list[Fact], storage: Storage) -> Data:
    """Returns the data of a file or a data frame, which is streamed if it does not fit."""
    table = _read(source, _roles(options), options, notes, storage)
    if table.declares_classes and not (options.task or options.loss):
        options = replace(options, task="classification")
    if isinstance(table, Stream):
        return StreamedData(None, None, options, notes, table, storage)
    return Data(None, table, options, notes)


def _roles(options: Options) -> Roles:
    """Returns what the options say of each column."""
    named = options.named_columns()
    wanted = Penalties.of(options).wanted
    chooses_l2 = bool(wanted and wanted.name == "l2" and not (wanted.values or wanted.uniform))
    return Roles(
        options.target,
        options.drop or [],
        named["weight"],
        options.categorical or [],
        _asks_for_classes(options),
        options.text or [],
        named["group"],
        named["time"],
        chooses_l2,
        named["count"],
    )


def _asks_for_classes(options: Options) -> bool | None:
    """Returns whether the target is to be read as classes, or None if no option says."""
    tasks = {options.task, parse_loss(options.loss).link.task if options.loss else None}
    if "classification" in tasks:
        return True
    return False if "regression" in tasks or options.log_target else None


def _read(
    source: Any, roles: Roles, options: Options, notes: list[Fact], storage: Storage
) -> Dataset | Stream:
    cluster = storage.cluster
    if not (cluster and is_partitioned(source)):
        return read_dataset(source, roles, options, notes, storage.memory)
    from gradrace.cluster.partitions import FramePieces

    with cluster.client.as_current():
        # Otherwise each partition that is asked for would repeat any shuffle behind it.
        source = cluster.client.persist(source)
        lengths = list(source.map_partitions(len).compute())
        if fits(8 * sum(lengths) * (len(source.columns) + 1), storage.memory):
            return read_dataset(source, roles, options, notes, sys.maxsize)
        selection = Selection(frame_table(source, options, notes), roles, options)
        return table_stream(selection, FramePieces(cluster, source, lengths, selection), notes)
