"""Where a race is held: the memory that it may use."""

from dataclasses import dataclass, field

from gradrace.results.memory import memory_budget


@dataclass(eq=False)
class Venue:
    memory: int = field(default_factory=lambda: memory_budget(None))
