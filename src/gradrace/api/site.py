"""The memory, checkpoint and cluster that a job was given."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gradrace.api.fingerprints import digest, fingerprint
from gradrace.api.request import described
from gradrace.base.errors import InputError
from gradrace.base.files import check_output, would_be_read
from gradrace.base.memory import machine_memory, memory_budget
from gradrace.engine.checkpoint import (
    ARGUMENTS,
    ARITHMETIC,
    OLD_DEFAULTS,
    RANKING,
    Journal,
    has_old_defaults,
)
from gradrace.problems.data import DataProblem
from gradrace.problems.problem import Problem
from gradrace.problems.python_function import PythonFunction
from gradrace.racing.venue import Venue
from gradrace.rows.rows import Chunk
from gradrace.rules.catalog import RULES
from gradrace.rules.rule import Rule
from gradrace.rules.step import trace_step
from gradrace.rules.yardsticks import YARDSTICKS
from gradrace.tables.options import is_partitioned

if TYPE_CHECKING:
    from gradrace.cluster.connection import Cluster

_LARGEST_CHUNK, _SMALLEST_CHUNK, _CHUNKS_IN_BUDGET = 2**26, 2**16, 16
_ROWS_HASHED_AT_ONCE = 2**14
# In an object's repr, it differs from process to process.
_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+")
# They change where a job runs, or are compared by their contents or their behaviour.
_NO_SETTINGS = ("checkpoint", "scheduler", "memory", "jac", "args")


class Site:
    def __init__(
        self, options: Mapping[str, Any], source: Any, reports: Sequence[Path] = ()
    ) -> None:
        self._options, given = options, options.get("checkpoint")
        self.memory, self.cluster = memory_budget(options.get("memory")), _cluster(options, source)
        if self.cluster and options.get("memory") is None:
            self.memory = min(self.cluster.memory, machine_memory()) // 2
        self._checkpoint = None if given is None else Path(given).expanduser()
        if self._checkpoint:
            check_output(self._checkpoint, [source, options.get("validation")])
            if would_be_read(self._checkpoint, [source, options.get("validation")]):
                raise InputError(f"{given} would be read as data next time. Put it elsewhere.")
            if self._checkpoint.resolve() in map(Path.resolve, reports):
                raise InputError(f"--checkpoint and --report both name {given}.")
        self.old_defaults = bool(self._checkpoint and has_old_defaults(self._checkpoint))

    @property
    def chunk_bytes(self) -> int:
        """Without --memory it is the same on any likely machine, so that results are too."""
        given = self._options.get("memory")
        budget = (
            _LARGEST_CHUNK * _CHUNKS_IN_BUDGET if self.cluster and given is None else self.memory
        )
        return min(max(budget // _CHUNKS_IN_BUDGET, _SMALLEST_CHUNK), _LARGEST_CHUNK)

    @contextmanager
    def venue(self, verb: str, problem: Problem) -> Iterator[Venue]:
        """Afterwards the venue is this process alone, for whatever a result works out later."""
        venue = Venue(self.memory)
        if self.cluster:
            from gradrace.cluster.spreading import Spreader

            venue.spread = Spreader(self.cluster)
        if self._checkpoint:
            witness = problem.watched() if isinstance(problem, PythonFunction) else None
            venue.journal = Journal(self._checkpoint, self._settings(verb, problem), witness)
        try:
            yield venue
        finally:
            journal, venue.journal, venue.spread = venue.journal, None, None
            if not problem.in_parallel:
                self.leave()
            if journal:
                journal.close()

    def leave(self) -> None:
        """A race whose rows stay on the workers does not: it needs them for its verdicts."""
        if self.cluster:
            self.cluster.close()

    def _settings(self, verb: str, problem: Problem) -> dict[str, str]:
        given = {key: own for key, own in self._options.items() if key not in _NO_SETTINGS}
        texts = {flag: _ADDRESS.sub("", text) for flag, text in described(given).items()}
        settings = {"the command": verb, **texts, **_own_rules(given.get("optimizer"))}
        if self.old_defaults:
            settings[OLD_DEFAULTS] = "on"
        if callable(rank_by := given.get("rank_by")):
            settings[RANKING] = fingerprint(rank_by)
        if isinstance(problem, PythonFunction):
            settings[ARGUMENTS] = fingerprint(problem.arguments)
        summary = problem.summary()
        if not isinstance(problem, DataProblem):
            name = summary.get("formula") or summary["name"]
            return settings | {
                "the function": f"{name[:200]} (checksum {digest(summary, problem.start_loss)})"
            }
        sides = [problem.training, *filter(None, [problem.held_out])]
        checksum = digest([list(rows.map(_rows_digest)) for rows in sides], summary["columns"])
        size = f"{problem.rows_read:,} rows of {summary['features']:,} features"
        chunks = len(problem.training.sizes)
        return settings | {
            "the number of chunks, which --memory sets,": str(chunks),
            "averaging over workers": "on" if problem.in_parallel else "off",
            "the data": f"{size} with checksum {checksum}",
        }


def _cluster(options: Mapping[str, Any], source: Any) -> Cluster | None:
    """A Dask data frame brings the current client with it, if there is one."""
    scheduler = options.get("scheduler")
    if scheduler is None and is_partitioned(source):
        from dask.base import get_scheduler

        scheduler = getattr(get_scheduler(), "__self__", None)
    if scheduler is None:
        return None
    from gradrace.cluster.connection import Cluster

    return Cluster(scheduler)


def _own_rules(given: Any) -> dict[str, str]:
    """A user's rule may have been edited since, and kept its name."""
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    rules = [own() if isinstance(own, type) and issubclass(own, Rule) else own for own in listed]
    own = [r for r in rules if isinstance(r, Rule) and type(r) not in (RULES | YARDSTICKS).values()]
    return {ARITHMETIC: digest(list(map(trace_step, own)))} if own else {}


def _rows_digest(rows: Chunk) -> str:
    content, matrix = hashlib.sha256(), rows.features
    parts = (matrix.data, matrix.indices, matrix.indptr) if rows.is_sparse else (matrix,)
    for array in (
        own for own in (*parts, rows.targets, rows.weights, rows.subset) if own is not None
    ):
        for first in range(0, len(array), _ROWS_HASHED_AT_ONCE):
            content.update(np.ascontiguousarray(array[first : first + _ROWS_HASHED_AT_ONCE]).data)
    return content.hexdigest()
