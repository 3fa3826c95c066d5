"""Answers in another process, which can be stopped, and whose compiled formulas go with it."""

import contextlib
import multiprocessing
import signal
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

import psutil

from gradrace.base.errors import FitError, InputError
from gradrace.base.language import language, speaking
from gradrace.base.messages import say

MOST_SECONDS = 20
# A process that has grown by this much is replaced, and one that grows by that much is stopped.
_RENEWING_BYTES, _MOST_BYTES = 2**26, 2**31
_POLL_SECONDS = 0.05


def _serve(pipe: Connection, lang: str) -> None:
    """Answers questions from the pipe, after one of its own that loads and compiles all."""
    # Ctrl-C is the server's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    from gradrace.play.answers import answer

    answer({"text": "x^2 + y^2"})
    with speaking(lang), contextlib.suppress(EOFError, OSError):
        pipe.send(None)
        while True:
            question = pipe.recv()
            try:
                pipe.send((True, answer(question)))
            except (InputError, FitError) as error:
                pipe.send((False, str(error)))
            except Exception as error:
                kind = type(error).__name__
                pipe.send((False, say("that could not be worked out ({kind}).", kind=kind)))


class _Process:
    """One process that answers, and the pipe to it."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, language()), daemon=True)
        self._process.start()
        theirs.close()
        self._first_size = 0

    def is_ready(self, wait: bool) -> bool:
        if not self._first_size and self.pipe.poll(None if wait else 0):
            self.pipe.recv()
            self._first_size = self.growth()
        return bool(self._first_size)

    def growth(self) -> int:
        """Returns how many bytes it has grown by since it was ready."""
        return int(psutil.Process(self._process.pid).memory_info().rss) - self._first_size

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


class Worker:
    """Answers one question at a time. A process is replaced only once the next one is ready."""

    def __init__(self) -> None:
        self._lock, self._current = threading.Lock(), _Process()
        self._next: _Process | None = None

    def ask(self, question: Any) -> str:
        """Returns the answer's JSON. A question that takes too much gets an error."""
        with self._lock:
            try:
                if self._next and self._next.is_ready(wait=False):
                    self._renew()
                is_answer, text = self._reply(question)
                if not self._next and self._current.growth() > _RENEWING_BYTES:
                    self._next = _Process()
            except TimeoutError:
                self._renew()
                raise InputError(
                    "that needs more than the page's {seconds} seconds. "
                    "Use `gradrace race` for it.",
                    seconds=MOST_SECONDS,
                ) from None
            except (EOFError, OSError, MemoryError, psutil.Error):
                self._renew()
                raise InputError(
                    "that needs more than the page's memory. Use `gradrace race` for it."
                ) from None
        if not is_answer:
            raise InputError(text)
        return str(text)

    def close(self) -> None:
        for process in filter(None, (self._current, self._next)):
            process.stop()

    def _reply(self, question: Any) -> Any:
        process = self._current
        process.is_ready(wait=True)
        process.pipe.send(question)
        deadline = time.monotonic() + MOST_SECONDS
        while not process.pipe.poll(_POLL_SECONDS):
            if time.monotonic() > deadline:
                raise TimeoutError
            if process.growth() > _MOST_BYTES:
                raise MemoryError
        return process.pipe.recv()

    def _renew(self) -> None:
        self._current.stop()
        self._current, self._next = self._next or _Process(), None
