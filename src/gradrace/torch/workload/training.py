"""A user's training, in the parts that a race or a check takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradrace.facts.fact import Fact

# A run has so many epochs unless the user says otherwise.
USUAL_EPOCHS = 5


@dataclass(frozen=True)
class Training:
    """The parts as the user gave them, or as an adapter took them from a framework's object."""

    make_model: Any
    loss_fn: Any
    train_loader: Any
    validation_loader: Any
    # What an adapter has to tell of how it read the user's object.
    notes: Sequence[Fact] = ()

    @property
    def loaders(self) -> tuple[Any, Any]:
        return self.train_loader, self.validation_loader
