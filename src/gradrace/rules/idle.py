"""What a rule does to a weight whose gradient is 0, as far as sparse data needs to know."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Idle:
    """Only the rates of decay are stated. The move itself still comes from the rule's `update`."""

    # What one idle step multiplies each state by. A state that is left out stays as it is.
    decays: Mapping[str, float] = field(default_factory=dict)
    # The move is proportional to something that decays by this. At 0 the weight stands still.
    drive: float = 0.0
    # And is divided by something that decays by this, but for a small eps.
    divisor: float | None = None
    # The move ends when this state has been flushed to 0.
    lasts_while: str | None = None

    @property
    def ratio(self) -> float:
        """Of one idle move to the one before, apart from the schedule and bias corrections."""
        return self.drive if self.divisor is None else self.drive / max(self.divisor, 1e-300)
