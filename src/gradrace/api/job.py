"""Checks the files that a call is to write, and gives it memory, a cluster and a checkpoint."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from gradrace.api.request import Request
from gradrace.base.checks import as_items
from gradrace.base.errors import InputError
from gradrace.base.files import output_path
from gradrace.base.memory import machine_memory, memory_budget
from gradrace.engine.advance import Resources
from gradrace.fitting.storage import Storage
from gradrace.migrations.releases import release_of
from gradrace.options import flag_of, in_keywords
from gradrace.problems.problem import Problem
from gradrace.report.picture_options import PictureOptions
from gradrace.tables.hints import is_partitioned

if TYPE_CHECKING:
    from gradrace.cluster.connection import Cluster

# In bytes. Between these sizes, the memory budget holds so many chunks of streamed rows.
_SMALLEST_CHUNK, _LARGEST_CHUNK, _CHUNKS_IN_BUDGET = 2**16, 2**26, 16

Given = ParamSpec("Given")
Result = TypeVar("Result")


class Job:
    """One call at work. Making one checks its files, before any work is done in vain."""

    def __init__(self, request: Request) -> None:
        self.request, options = request, request.options
        # A time limit counts from here.
        self.began = time.monotonic()
        if not options.report and (shaping := options.about("picture")):
            raise InputError(
                "{flag} shapes a picture. Ask for one, as with --report race.png.",
                flag=flag_of(shaping[0]),
            )
        inputs = [request.source, options.validation]
        self.picture = PictureOptions.of(options)
        self.reports = [
            self.picture.check_file(one, inputs) for one in as_items(options.report or [])
        ]
        memory, cluster = memory_budget(options.memory), _cluster(request)
        path = output_path(options.checkpoint, inputs) if options.checkpoint else None
        if path and path.resolve() in map(Path.resolve, self.reports):
            raise InputError("--checkpoint and --report both name {file}.", file=options.checkpoint)
        self._checkpoint, self.release = path, release_of(path)
        chunk = min(max(memory // _CHUNKS_IN_BUDGET, _SMALLEST_CHUNK), _LARGEST_CHUNK)
        if cluster and options.memory is None:
            # The chunks are then the same on any likely cluster, so that results are too.
            memory, chunk = min(cluster.memory, machine_memory()) // 2, _LARGEST_CHUNK
        self.storage = Storage(memory, cluster, chunk, self.release.data)

    @contextmanager
    def resources(self, problem: Problem) -> Iterator[Resources]:
        """Yields what a search may use.

        A result keeps it for later work, so the checkpoint and the cluster are taken out at the
        end.
        """
        resources = Resources(self.storage.memory)
        if self.storage.cluster:
            from gradrace.cluster.spreading import Spreader

            resources.spread = Spreader(self.storage.cluster)
        if self._checkpoint:
            settings = self.request.identity() | problem.identity()
            resources.checkpoint = self.release.checkpoint(
                self._checkpoint, settings, problem.behaviour()
            )
        try:
            yield resources
        finally:
            checkpoint, resources.checkpoint, resources.spread = resources.checkpoint, None, None
            # A race whose rows stay on the workers needs them for its verdicts.
            if not problem.in_parallel:
                self.close()
            if checkpoint:
                checkpoint.close()

    def close(self) -> None:
        """Closes the connection to the cluster, if the job opened one."""
        if self.storage.cluster:
            self.storage.cluster.close()


def with_keywords(call: Callable[Given, Result]) -> Callable[Given, Result]:
    """Wraps a call that the command does not have, so that its errors name no flags."""

    @wraps(call)
    def reworded(*args: Given.args, **kwargs: Given.kwargs) -> Result:
        try:
            return call(*args, **kwargs)
        except InputError as error:
            error.args = (in_keywords(str(error)),)
            raise

    return reworded


def _cluster(request: Request) -> Cluster | None:
    """Connects to the job's cluster. A Dask data frame brings the current client with it."""
    scheduler = request.options.scheduler
    if scheduler is None and is_partitioned(request.source):
        from dask.base import get_scheduler

        scheduler = getattr(get_scheduler(), "__self__", None)
    if scheduler is None:
        return None
    from gradrace.cluster.connection import Cluster

    return Cluster(scheduler)
