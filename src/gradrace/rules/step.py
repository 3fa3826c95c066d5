"""One whole step as programs: clipping, weight decay, the schedule and the rule.

Every back end runs these programs, so none holds arithmetic of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gradrace.tracing.program import Program
from gradrace.tracing.value import Operand, Value, variable


class State:
    """What a rule remembers for one parameter. Any attribute may be read or assigned."""

    def __getattr__(self, name: str) -> Value:
        if name.startswith("__"):
            raise AttributeError(name)
        return variable(f"state.{name}")

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Operand) -> None: ...


@dataclass(frozen=True)
class Staged:
    """`clock` runs once a step in float64; its coefficients feed `element` for each parameter."""

    clock: Program
    element: Program

    def run_numpy(self, inputs: Mapping[str, Any], like: NDArray[Any]) -> dict[str, Any]:
        scalars = self.clock.run_numpy(inputs)
        arrays = self.element.run_numpy({**inputs, **scalars}, like.dtype)
        return {
            **{name: float(value) for name, value in scalars.items()},
            **{name: np.full_like(like, value) for name, value in arrays.items()},
        }


@dataclass(frozen=True)
class Step:
    update: Staged
    position: Staged
    # Starting values by name: one for each parameter, and one for the whole run.
    state: Mapping[str, float]
    carry: Mapping[str, float]
    settings: Mapping[str, float]
    # The settings that Python branched on. Any others can change without a new trace.
    decisive: frozenset[str] = field(default=frozenset(), repr=False)

    def constants(self, dtype: Any, budget: int) -> dict[str, float]:
        """The clock's inputs that stay the same all through a run."""
        return {**self.settings, "budget": float(budget), "tiny": float(np.finfo(dtype).tiny)}
