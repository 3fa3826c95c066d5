"""Runs kernels on all cores, and stops them at Ctrl-C."""

import atexit
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.base.language import in_present_language

T = TypeVar("T")

# Each task that is running, with what makes it return soon.
_running: dict[Future[Any], Callable[[], object]] = {}
_exiting = threading.Event()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)


class Workers:
    """They start as tasks come, and end when this object is dropped."""

    def __init__(self, most: int) -> None:
        self._tasks, self._unstarted = SimpleQueue[Callable[[], None] | None](), most
        weakref.finalize(self, self._tasks.put, None).atexit = False

    def submit(self, task: Callable[[], T], hurry: Callable[[], object] = bool) -> Future[T]:
        if self._unstarted:
            threading.Thread(
                target=_serve, args=[self._tasks], name="gradrace", daemon=True
            ).start()
            self._unstarted -= 1
        future, for_main = Future[T](), threading.current_thread() is threading.main_thread()
        self._tasks.put(partial(_run, future, in_present_language(task), hurry, for_main))
        return future


def _serve(tasks: SimpleQueue[Callable[[], None] | None]) -> None:
    while work := tasks.get():
        work()
        del work
    # Passes on the word to end.
    tasks.put(None)


def _run(
    future: Future[T], task: Callable[[], T], hurry: Callable[[], object], for_main: bool
) -> None:
    if not future.set_running_or_notify_cancel():
        return
    _running[future] = hurry
    try:
        if _exiting.is_set() and not for_main:
            raise SystemExit
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)
    finally:
        del _running[future]


@atexit.register
def _finish() -> None:
    """Stops the running kernels and waits for them, before the exit frees their code and arrays."""
    _exiting.set()
    for hurry in (left := dict(_running)).values():
        hurry()
    wait(left)


# Kernels read this flag often and return once it is set.
StopFlag = NDArray[np.int64]

_POLL_SECONDS, _WORTH_A_THREAD = 0.1, 2e5
_POOLS_KEPT, _LARGE_MATRIX, _FEWEST_SLICES = 8, 64, 16
_alone = ContextVar("alone", default=False)
_limits: list[Any] = []
_limiting = threading.Lock()


@cache
def _cores() -> int:
    """Returns the number of usable cores. joblib is slow to load, and only a quota needs it."""
    if hasattr(os, "sched_getaffinity") and not _may_have_quota():
        return len(os.sched_getaffinity(0))
    from joblib import cpu_count

    return int(cpu_count())


def _may_have_quota() -> bool:
    """Returns whether a container, or joblib's own variable, limits the use of the cores."""
    files = (Path("/sys/fs/cgroup", name) for name in ("cpu.max", "cpu/cpu.cfs_quota_us"))
    quotas = (file.read_text() for file in files if file.is_file())
    return "LOKY_MAX_CPU_COUNT" in os.environ or any(quota[:1].isdecimal() for quota in quotas)


@contextmanager
def one_thread() -> Iterator[None]:
    """Keeps a task on its own thread, where someone else deals threads out, as Dask does."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def blas_on_one_thread() -> Iterator[None]:
    """Limits BLAS to one thread. That holds for the process, so the last to leave lifts it."""
    with _limiting:
        _limits.append(_limits[0] if _limits else _libraries().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _limiting:
            limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()


def thread_count() -> int:
    if _alone.get():
        return 1
    asked = os.environ.get("GRADRACE_THREADS", "").strip()
    if asked and not (asked.isdecimal() and int(asked) > 0):
        raise InputError(
            "GRADRACE_THREADS must be a whole number above 0, not {asked!r}.", asked=asked
        )
    return int(asked) if asked else _share_of_cores()


@cache
def _first_environment() -> dict[str, str]:
    import psutil

    return dict(psutil.Process().environ())


def _share_of_cores() -> int:
    """Returns how many cores this process may use.

    joblib, like other schedulers, tells each worker its share through OpenMP's variable.
    """
    # A local Dask cluster sets both variables here too, though it means them for its workers.
    by_dask = "MALLOC_TRIM_THRESHOLD_" in os.environ and "distributed.nanny" in sys.modules
    environment = _first_environment() if by_dask else os.environ
    share = environment.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(share) or _cores(), _cores()) if share.isdecimal() else _cores()


@lru_cache(maxsize=_POOLS_KEPT)
def _workers(threads: int, process: int, caller: int) -> Workers:
    """Returns threads that are kept for reuse. A fork or another caller gets its own.

    Starting threads takes longer than a small race.
    """
    return Workers(threads)


def run_all(
    tasks: Sequence[Callable[[StopFlag], T]],
    on_wait: Callable[[], None] | None = None,
    effort: float = math.inf,
) -> list[T]:
    """Returns the tasks' results in order. The calling thread only waits, so it hears Ctrl-C.

    `effort` counts multiplications. If it is small, the calling thread does the work itself, since
    others are slow to wake.
    """
    if effort < _WORTH_A_THREAD:
        results = []
        for task in tasks:
            results.append(task(np.zeros(1, np.int64)))
            if on_wait:
                on_wait()
        return results
    stop = np.zeros(1, np.int64)
    workers = _workers(thread_count(), os.getpid(), threading.get_ident())
    futures: list[Future[T]] = []
    try:
        futures += (workers.submit(partial(task, stop), partial(stop.fill, 1)) for task in tasks)
        pending = set(futures)
        while pending:
            done, pending = wait(pending, _POLL_SECONDS, FIRST_EXCEPTION)
            if stop[0]:
                # The process is ending, and has cut the tasks short.
                raise SystemExit
            for future in done:
                future.result()
            if on_wait:
                on_wait()
        return [future.result() for future in futures]
    finally:
        stop[0] = 1
        for future in futures:
            future.cancel()


def for_each_slice(work: Callable[[slice], T], count: int, step: int) -> list[T]:
    """Returns the work's results for slices of `count` items in order, using threads if many."""
    slices = [slice(first, first + step) for first in range(0, count, step)]
    if len(slices) < _FEWEST_SLICES:
        return list(map(work, slices))

    def on_some(some: Sequence[slice], stop: StopFlag) -> list[T]:
        return [work(part) for part in some if not stop[0]]

    share = -(-len(slices) // thread_count())
    shares = (slices[first : first + share] for first in range(0, len(slices), share))
    return list(chain.from_iterable(run_all([partial(on_some, some) for some in shares])))


def for_each_matrix(work: Callable[..., Any], *stacks: NDArray[Any]) -> Any:
    """Returns `work(*stacks)`, with large matrices done side by side, each on one thread.

    LAPACK's own threads gain little, and on a busy machine make it many times slower.
    """
    if stacks[0].shape[-1] < _LARGE_MATRIX or not len(stacks[0]):
        return work(*stacks)
    errors = np.geterr()

    def on_some(some: Sequence[NDArray[Any]], _: StopFlag) -> Any:
        with np.errstate(**errors):
            return work(*some)

    shares = [np.array_split(stack, min(thread_count(), len(stack))) for stack in stacks]
    with blas_on_one_thread():
        parts = run_all([partial(on_some, some) for some in zip(*shares, strict=True)])
    if isinstance(parts[0], tuple):
        return tuple(map(np.concatenate, zip(*parts, strict=True)))
    return np.concatenate(parts)
