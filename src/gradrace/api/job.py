"""One call: what was asked for, the command that asks again, and the resources that it gets."""

from __future__ import annotations

import os
import re
import shlex
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from gradrace.base.checks import as_items
from gradrace.base.errors import InputError
from gradrace.base.files import output_path
from gradrace.base.fingerprints import digest, fingerprint
from gradrace.base.memory import machine_memory, memory_budget
from gradrace.base.wording import number
from gradrace.engine.advance import Resources
from gradrace.fitting.data import Storage
from gradrace.migrations.releases import release_of
from gradrace.options import BY_ROW, DECLARED, Options, flag_of, in_keywords
from gradrace.problems.problem import Problem
from gradrace.racing.search import Progress
from gradrace.report.look import Look
from gradrace.rules.catalog import RULES
from gradrace.rules.rule import Rule
from gradrace.rules.tracing import checksum_of
from gradrace.tables.hints import is_partitioned

if TYPE_CHECKING:
    from gradrace.cluster.connection import Cluster

_LARGEST_CHUNK, _SMALLEST_CHUNK, _CHUNKS_IN_BUDGET = 2**26, 2**16, 16
# In an object's repr, it differs from process to process.
_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+")
_TORCH_ARGUMENTS = "make_model, loss_fn, train_loader, validation_loader"
_QUIET_SECONDS, _BAR, _WIDTH = 0.7, 30, 70
_FIRST_LOGGED, _LOGGED_APART = 2, 60

Given = ParamSpec("Given")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Request:
    source: Any
    options: Options

    def changed(self, **keywords: Any) -> Request:
        return Request(self.source, self.options.changed(**keywords))

    @property
    def inputs(self) -> list[Any]:
        """Whatever may name a file that was read."""
        return [self.source, self.options.validation, self.options.checkpoint]

    @property
    def command(self) -> str:
        """The call for a shell, or in Python where it holds something that a shell cannot name."""
        verb, source = self.options.verb, _plain(self.source)
        given = self.options.given.items()
        shown = {key: _plain(value) for key, value in given if DECLARED[key].subject != "picture"}
        # With keys of their own, schedules in a list cannot be joined by commas.
        joins = not ((schedules := as_items(shown.get("schedule")))[1:] and ":" in str(schedules))
        if isinstance(source, str) and joins and all(map(_can_be_typed, shown.values())):
            words = [word for key, value in shown.items() for word in _words(key, value)]
            return shlex.join(["gradrace", verb, source.strip(), *words])
        keywords = [f"{key}={_literal(key, value)}" for key, value in shown.items()]
        first = _TORCH_ARGUMENTS if verb == "torch.race" else _literal("problem", source)
        return f"gradrace.{verb}({', '.join([first, *keywords])})"

    def identity(self) -> dict[str, str]:
        """Each option that the result depends on, as short text that tells its values apart."""
        options, texts = self.options, {"the command": self.options.verb}
        for key in (key for key in options.given if DECLARED[key].identifies):
            value, flag = _plain(options.given[key]), flag_of(key)
            typed = _can_be_typed(value) and key not in BY_ROW
            words = _words(key, value) if typed else [_literal(key, value)]
            text = _ADDRESS.sub("", " ".join(word for word in words if word != flag)) or "on"
            checksum = f"{text[:60]}... ({zlib.crc32(text.encode()):x})"
            texts[flag] = text if len(text) <= 200 else checksum
        # A user's rule or function may have been edited since, and kept its name.
        named = options.optimizer
        listed = named.values() if isinstance(named, Mapping) else as_items(named)
        rules = [r() if isinstance(r, type) and issubclass(r, Rule) else r for r in listed]
        if mine := [r for r in rules if isinstance(r, Rule) and type(r) not in RULES.values()]:
            texts["the checksum of your rule's code"] = digest(list(map(checksum_of, mine)))
        for key in (key for key in ("rank_by", "split") if callable(getattr(options, key))):
            texts[f"the checksum of your {key} function"] = fingerprint(getattr(options, key))
        return texts


class Job:
    """Checks the files that a call is to write, before it sets to work."""

    def __init__(self, request: Request) -> None:
        self.request, options = request, request.options
        read = [request.source, options.validation]
        if not options.report:
            for name in options.about("picture"):
                raise InputError(
                    f"--{name} shapes a picture. Ask for one, as with --report race.png."
                )
        self.look = Look.of(options)
        self.reports = [self.look.check_file(file, read) for file in as_items(options.report or [])]
        memory, cluster = memory_budget(options.memory), _cluster(request)
        path = output_path(options.checkpoint, read) if options.checkpoint else None
        self._checkpoint = path
        if path and path.resolve() in map(Path.resolve, self.reports):
            raise InputError(f"--checkpoint and --report both name {options.checkpoint}.")
        chunk = min(max(memory // _CHUNKS_IN_BUDGET, _SMALLEST_CHUNK), _LARGEST_CHUNK)
        if cluster and options.memory is None:
            # The chunks are then the same on any likely cluster, so that results are too.
            memory, chunk = min(cluster.memory, machine_memory()) // 2, _LARGEST_CHUNK
        self._release = release_of(path)
        self.storage = Storage(memory, cluster, chunk, self._release.data)

    @contextmanager
    def resources(self, problem: Problem) -> Iterator[Resources]:
        """What a search may use. Afterwards it is this process alone, for a result's later work."""
        resources = Resources(self.storage.memory)
        if self.storage.cluster:
            from gradrace.cluster.spreading import Spreader

            resources.spread = Spreader(self.storage.cluster)
        if self._checkpoint:
            settings = self.request.identity() | problem.identity()
            resources.checkpoint = self._release.checkpoint(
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
        if self.storage.cluster:
            self.storage.cluster.close()


@contextmanager
def progress_line(logs: bool = False) -> Iterator[Progress | None]:
    """A bar on standard error, if that is a terminal. With `logs`, else a line now and then."""
    is_terminal = bool(sys.stderr and sys.stderr.isatty())
    if not (is_terminal or (logs and sys.stderr)):
        yield None
        return
    began, shown = time.monotonic(), False
    due = _QUIET_SECONDS if is_terminal else _FIRST_LOGGED

    def show(extension: int, share: float) -> None:
        nonlocal shown, due
        if (seconds := time.monotonic() - began) < due:
            return
        stage = f"more rates ({extension})" if extension else "racing"
        line = f"{stage} [{'#' * int(share * _BAR):{_BAR}}] {share:4.0%}  {seconds:.0f} s"
        if shown := is_terminal:
            print(f"\r{line:{_WIDTH}}", end="", file=sys.stderr, flush=True)
        else:
            print(f"gradrace: {line}", file=sys.stderr, flush=True)
        due = seconds + (0.05 if is_terminal else min(seconds, _LOGGED_APART))

    try:
        yield show
    finally:
        if shown:
            print(f"\r{'':{_WIDTH}}\r", end="", file=sys.stderr, flush=True)


def with_keywords(call: Callable[Given, Result]) -> Callable[Given, Result]:
    """For a call that the command does not have, so that its errors name no flags."""

    @wraps(call)
    def reworded(*args: Given.args, **kwargs: Given.kwargs) -> Result:
        try:
            return call(*args, **kwargs)
        except InputError as error:
            error.args = (in_keywords(str(error)),)
            raise

    return reworded


def _cluster(request: Request) -> Cluster | None:
    """A Dask data frame brings the current client with it, if there is one."""
    scheduler = request.options.scheduler
    if scheduler is None and is_partitioned(request.source):
        from dask.base import get_scheduler

        scheduler = getattr(get_scheduler(), "__self__", None)
    if scheduler is None:
        return None
    from gradrace.cluster.connection import Cluster

    return Cluster(scheduler)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(value) if isinstance(value, range) else value


def _can_be_typed(value: Any) -> bool:
    if hasattr(value, "columns"):
        return False
    values = value.values() if isinstance(value, Mapping) else as_items(value)
    return all(isinstance(_plain(each), str | int | float) for each in values)


def _word(value: Any) -> str:
    if not isinstance(value := _plain(value), float):
        return str(value)
    return next(text for n in (6, 15, 17) if float(text := number(value, n)) == value)


def _words(key: str, value: Any) -> list[str]:
    declared, flag = DECLARED[key], flag_of(key)
    if isinstance(declared.default, bool):
        return [flag]
    if declared.repeats == "listed":
        return [word for each in as_items(value) for word in (flag, _word(each))]
    if isinstance(value, Mapping):
        return [flag, ",".join(f"{name}={_word(each)}" for name, each in value.items())]
    return [flag, ",".join(map(_word, as_items(value)))]


def _literal(key: str, value: Any) -> str:
    if key == "args" or (key in BY_ROW and not isinstance(value, str | int)):
        return key
    if key == "scheduler" and not isinstance(value, str):
        return "client"
    if hasattr(value, "columns"):
        return "frame" if key == "problem" else key
    if key in ("problem", "validation") and isinstance(value, tuple | list):
        return "(X, y)" if key == "problem" else "(X_validation, y_validation)"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_literal('', _plain(each)) for each in value)}]"
    if isinstance(value, Mapping):
        pairs = (f"{name!r}: {_literal(key, each)}" for name, each in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, partial):
        given = "".join(f", {name}={each!r}" for name, each in value.keywords.items())
        return f"partial({_literal(key, value.func)}{given})"
    if callable(value):
        name = getattr(value, "__name__", "")
        return name if name.isidentifier() else "jac" if key == "jac" else "fun"
    return repr(value)
