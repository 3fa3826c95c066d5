"""Shares the loops of a kernel among the threads that run it together."""

import os
from collections.abc import Callable, Iterator

import numpy as np

from gradrace.kernels import maths
from gradrace.kernels.builder import Builder, Num, Term, Variable
from gradrace.kernels.pointers import Pointer

# Threads share out a loop in so many pieces at most, however many threads there are.
MOST_PARTS = 64
_SHORTEST_PART = 2**14


class Team:
    """One thread, which runs each loop whole."""

    def __init__(self, k: Builder) -> None:
        self.k = k

    def parts(self, count: Term) -> Iterator[Num]:
        """Emits a loop over independent parts, all of which are done when it ends."""
        return self.k.range(0, count)

    def spans(self, count: Num) -> Iterator[tuple[Num, Num]]:
        """Covers so many elements, and yields the start and the length of each part."""
        yield self.k.integer(0), count

    def reduced(self, name: str, count: Num, of_span: Callable[[Num, Num], Num]) -> Num:
        """Returns a reduction over so many elements, given that over one of their `spans`."""
        return of_span(self.k.integer(0), count)


class Threads(Team):
    """Any number of threads, which take the parts in turn. None waits for another to arrive.

    They share two `counters` that start at 0, for the tickets that are taken and those done.
    `partials` has room for `MOST_PARTS` numbers for each reduction.
    """

    def __init__(self, counters: Pointer, partials: Pointer) -> None:
        super().__init__(counters.k)
        self._taken, self._done, self._partials = counters, counters + 1, partials
        # Tickets are numbered through all loops, so a thread's next one may lie in a later loop.
        self._next = Variable(self._taken.take_ticket())
        self._earlier = Variable(self.k.integer(0))

    def parts(self, count: Term) -> Iterator[Num]:
        k, first, count = self.k, self._earlier.value, self.k.integer(count)
        # A ticket costs as much as a small part, so one may stand for several.
        several = maths.maximum(maths.divided_up(count, MOST_PARTS), 1)
        self._earlier.value = end = first + maths.divided_up(count, several)
        with k.repeat_while(lambda: self._next.value < end):
            start = (self._next.value - first) * several
            yield from k.range(start, maths.minimum(start + several, count))
            self._done.take_ticket("release")
            self._next.value = self._taken.take_ticket()
        with k.repeat_while(lambda: self._done.load_shared("acquire") < end):
            # On a busy machine, the thread that is awaited may need this very core.
            if hasattr(os, "sched_yield"):
                k.call("sched_yield", None)

    def spans(self, count: Num) -> Iterator[tuple[Num, Num]]:
        length = _part_length(count)
        for part in self.parts(maths.divided_up(count, length)):
            yield part * length, maths.minimum(count - part * length, length)

    def reduced(self, name: str, count: Num, of_span: Callable[[Num, Num], Num]) -> Num:
        partials, longest = self._partials, _part_length(count)
        self._partials += MOST_PARTS
        for start, length in self.spans(count):
            partials[start // longest] = of_span(start, length)
        total = Variable(self.k.constant(0, np.float64))
        for start in self.k.range(0, count, longest):
            total.value = maths.gathered(name, total.value, partials[start // longest])
        return total.value


def _part_length(count: Num) -> Num:
    return (count // (MOST_PARTS * _SHORTEST_PART) + 1) * _SHORTEST_PART
