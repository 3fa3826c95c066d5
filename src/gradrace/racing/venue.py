"""Where a race is held: the memory that it may use, its checkpoint, and other machines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gradrace.base.memory import memory_budget
from gradrace.engine.checkpoint import Journal, Page
from gradrace.engine.runs import Runs
from gradrace.engine.segments import Watch
from gradrace.problems.problem import Problem

# Does what `run_segments` does, on other machines.
Spread = Callable[[Problem, Sequence[Runs], Sequence[int], Watch | None], list[Runs]]


@dataclass(eq=False)
class Venue:
    memory: int = field(default_factory=lambda: memory_budget(None))
    journal: Journal | None = None
    spread: Spread | None = None

    def page(self, series: str = "") -> Page | None:
        """For the next piece of work that is worth saving."""
        return self.journal.next_page(series) if self.journal else None
