"""Threads that wait for work. Python's own pool refuses it once the main thread has returned."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

# Each future that is not done, with what makes its task return soon.
_under_way: dict[Future[Any], Callable[[], object]] = {}
_exiting = threading.Event()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_under_way.clear)


class Workers:
    """They end when this object is dropped."""

    def __init__(self, count: int) -> None:
        self._tasks = tasks = SimpleQueue[Any]()
        weakref.finalize(self, tasks.put, None).atexit = False
        for _ in range(count):
            threading.Thread(target=_serve, args=[tasks], name="gradrace", daemon=True).start()

    def submit(self, task: Callable[[], T], hurry: Callable[[], object] = bool) -> Future[T]:
        _under_way[future := Future[T]()] = hurry
        future.add_done_callback(lambda own: _under_way.pop(own, None))
        if _exiting.is_set() and threading.current_thread() is not threading.main_thread():
            future.set_exception(SystemExit())
        else:
            self._tasks.put((future, task))
        return future


def _serve(tasks: SimpleQueue[Any]) -> None:
    while _do(tasks.get()):
        pass
    # Passes on the word to end.
    tasks.put(None)


def _do(work: tuple[Future[T], Callable[[], T]] | None) -> bool:
    if work and work[0].set_running_or_notify_cancel():
        try:
            work[0].set_result(work[1]())
        except BaseException as error:
            work[0].set_exception(error)
    return work is not None


@atexit.register
def _finish() -> None:
    """A daemon thread's kernels must return before their code and their arrays are freed."""
    _exiting.set()
    for hurry in (left := dict(_under_way)).values():
        hurry()
    wait(left)
