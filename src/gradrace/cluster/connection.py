"""A connection to a Dask scheduler. Tasks have no side effects, so Dask may repeat them."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

from gradrace.base.errors import InputError
from gradrace.base.language import in_present_language
from gradrace.base.memory import machine_memory
from gradrace.base.messages import say
from gradrace.kernels.threads import one_thread

_SECONDS_TO_CONNECT, _SECONDS_FOR_A_WORKER = 6, 8


class Cluster:
    """A Dask cluster that has at least one worker."""

    def __init__(self, scheduler: Any) -> None:
        """Takes an address or a client. A client of the user's is left open."""
        if find_spec("distributed") is None:
            raise InputError('--scheduler needs Dask. Run: pip install "gradrace[dask]"')
        from distributed import Client

        self.close: Callable[[], object] = lambda: None
        if isinstance(scheduler, Client):
            self.client: Any = scheduler
        elif isinstance(address := address_of(scheduler), str) and address.strip():
            self.client = _connected(address.strip())
            self.close = weakref.finalize(self, self.client.close)
        else:
            raise InputError(
                "scheduler takes an address or a Dask client, not {given!r}.", given=scheduler
            )
        if self.client.status != "running":
            raise InputError("the Dask client is closed.")
        try:
            self.client.wait_for_workers(1, _SECONDS_FOR_A_WORKER)
        except TimeoutError:
            raise InputError(
                "the scheduler has no workers. Start one: dask worker {address}",
                address=self.client.scheduler.address,
            ) from None
        self._workers = self.client.scheduler_info(n_workers=-1)["workers"]
        workers = self._workers.values()
        self.threads = sum(worker["nthreads"] for worker in workers)
        self.memory: int = min(worker["memory_limit"] or machine_memory() for worker in workers)

    def submit(self, work: Callable[..., Any], *args: Any, **placing: Any) -> Any:
        """Returns a future that Dask can work out again if its worker dies.

        `placing` holds Dask's keywords for choosing a worker.
        """
        with warnings.catch_warnings(), _explained():
            warnings.filterwarnings("ignore", "Sending large graph")
            # With pure=True, Dask would hash the work and its arguments to name the task.
            return self.client.submit(
                _Task(in_present_language(work)), *args, pure=False, **placing
            )

    def everywhere(self, value: Any) -> list[Any]:
        """Returns a future of the value for each worker, so that tasks do not queue at one."""
        # The value is sent once, hidden in a task. Workers then copy it from one another.
        first = self.submit(partial(_itself, value))
        return [
            self.submit(_itself, first, workers=[worker], allow_other_workers=True)
            for worker in self._workers
        ]

    def results(self, futures: Sequence[Any]) -> Iterator[Any]:
        """Yields the results in the order given, and lets each future go once it is done."""
        waiting = list(reversed(futures))
        del futures
        while waiting:
            with _explained():
                result = self._awaited(waiting.pop())
            yield result

    def _awaited(self, future: Any) -> Any:
        while True:
            try:
                return future.result(_SECONDS_FOR_A_WORKER)
            except TimeoutError:
                if future.done():
                    return future.result()
                if not self.client.nthreads():
                    warnings.warn(
                        say("The cluster has no workers left. Waiting for one."), stacklevel=1
                    )


def address_of(scheduler: Any) -> Any:
    """Returns the address of a cluster or a client, or None if it is closed.

    Anything else is returned as it is.
    """
    if hasattr(scheduler, "scheduler_address"):
        return scheduler.scheduler_address
    if hasattr(scheduler, "scheduler"):
        return getattr(scheduler.scheduler, "address", None)
    return scheduler


class _Task:
    """Runs work on one thread, and hides its contents, which Dask would search for keys."""

    __name__ = "gradrace"

    def __init__(self, work: Callable[..., Any]) -> None:
        self._work = work

    def __call__(self, *args: Any) -> Any:
        with one_thread():
            return self._work(*args)


def _itself(value: Any) -> Any:
    return value


def _connected(address: str) -> Any:
    from distributed import Client

    outcome = Future[Any]()

    def connect() -> None:
        try:
            outcome.set_result(Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False))
        except Exception as error:
            outcome.set_exception(error)

    # Dask's own timeout does not cover a port that accepts and then says nothing.
    threading.Thread(target=connect, daemon=True).start()
    try:
        return outcome.result(_SECONDS_TO_CONNECT + 1)
    except (OSError, ValueError, EOFError):
        raise InputError(
            "no Dask scheduler answers at {address}. Start one with `dask scheduler`, and give "
            "the address that it prints, such as tcp://10.0.0.5:8786.",
            address=address,
        ) from None


@contextmanager
def _explained() -> Iterator[None]:
    """Turns Dask's failures into errors for the user."""
    from distributed import KilledWorker
    from distributed.client import ClosedClientError
    from distributed.comm import CommClosedError

    try:
        yield
    except KilledWorker:
        raise InputError(
            "workers died again and again on one task. Give them more memory."
        ) from None
    except (CancelledError, ClosedClientError, CommClosedError):
        raise InputError("the connection to the Dask scheduler was lost.") from None
