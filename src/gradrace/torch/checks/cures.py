"""A change that can be tried without touching the user's code."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from gradrace.facts.fact import Fact
from gradrace.torch.workload.batches import Batch


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Cure:
    """Changes to a training's calls, inputs, output or order of batches."""

    # The advice that a user gets if it helps. The run without a cure has none.
    advice: Fact | None = None
    # A context that is entered around the model and the loss.
    mode: Callable[[], AbstractContextManager[Any]] = nullcontext
    inputs: Callable[[Batch], Batch] = _same
    output: Callable[[Any], Any] = _same
    order: Callable[[list[Batch]], list[Batch]] = _same
    # Whether it mends the loss itself, which must then judge the uncured model too.
    mends_loss: bool = False
    # A loss below this shows that the cure has broken the loss.
    floor: float = -math.inf
