"""Threads that wait for work. Python's own pool refuses it once the main thread has returned."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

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
        self._tasks.put(partial(_run, future, task, hurry, for_main))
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
    """A daemon thread's kernels must return before their code and their arrays are freed."""
    _exiting.set()
    for hurry in (left := dict(_running)).values():
        hurry()
    wait(left)
