"""One whole step as programs: clipping, weight decay, the schedule and the rule.

Every back end runs these programs, so none holds arithmetic of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gradrace.tracing.matrix_plan import Plan, plan_for
from gradrace.tracing.program import Program
from gradrace.tracing.tensors import Batched, is_largest, is_run_wide
from gradrace.tracing.value import NUMPY_OPS, Operand, Value, variable


class State:
    """What a rule remembers for one parameter. Any attribute may be read or assigned."""

    def __getattr__(self, name: str) -> Value:
        if name.startswith("__"):
            raise AttributeError(name)
        return variable(f"state.{name}")

    def __getitem__(self, name: str) -> Value:
        """Returns state whose name is worked out, such as one for each axis."""
        value: Value = getattr(self, name)
        return value

    def __setitem__(self, name: str, value: Operand) -> None:
        setattr(self, name, value)

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Operand) -> None: ...


@dataclass(frozen=True)
class Staged:
    """`clock` runs once a step in float64; its coefficients feed `element` for each parameter."""

    clock: Program
    element: Program

    @property
    def passes(self) -> tuple[Program, ...]:
        """They come before `element`. Each output is reduced, and is an input from then on."""
        return ()

    @property
    def carry(self) -> Program | None:
        """Gives the carry that the clock cannot, since it depends on the rate or on reductions."""
        return None

    @cached_property
    def couples(self) -> bool:
        """Whether a parameter without a gradient still affects the others, or depends on them."""
        reads = {name for program in self.passes for name in program.inputs}
        return bool(self.carry) or any(name == "param" or "." in name for name in reads)

    def totals(
        self, inputs: Mapping[str, Any], like: NDArray[Any], run_wide: bool = False
    ) -> dict[str, Any]:
        """Returns the reductions over an array whose last axis is a whole run.

        `inputs` must include the clock's results.
        """
        found: dict[str, Any] = {}
        for program in self.passes:
            program = program.only(
                name for name, _ in program.outputs if is_run_wide(name) or not run_wide
            )
            for name, values in program.run_numpy({**inputs, **found}, like.dtype).items():
                values = np.broadcast_to(values, like.shape)
                found[name] = (
                    np.abs(values).max(-1, keepdims=True, initial=0)
                    if is_largest(name)
                    else values.sum(-1, np.float64, keepdims=True)
                )
        return found

    @np.errstate(all="ignore")
    def run_numpy(self, inputs: Mapping[str, Any], like: NDArray[Any]) -> dict[str, Any]:
        """Returns the outputs for a run that consists of one tensor."""
        given = {**inputs, **(scalars := self.clock.run_numpy(inputs))}
        if self.passes:
            flat = {name: np.ravel(value) for name, value in given.items()}
            given |= {name: value[0] for name, value in self.totals(flat, like.ravel()).items()}
        arrays = self.element.run_numpy(given, like.dtype)
        scalars |= self.carry.run_numpy(given) if self.carry else {}
        return {
            **{name: float(value) for name, value in scalars.items()},
            **{name: np.full_like(like, value) for name, value in arrays.items()},
        }


@dataclass(frozen=True)
class Reducing(Staged):
    """A step in several passes over the parameters, none of which writes anything but the last.

    These are no fields of `Staged`, since checkpoints hold a checksum of that class's text.
    """

    reductions: tuple[Program, ...]
    carried: Program | None

    @property
    def passes(self) -> tuple[Program, ...]:
        return self.reductions

    @property
    def carry(self) -> Program | None:
        return self.carried


@dataclass(frozen=True)
class MatrixStep:
    """For one shape of tensor. Its state may take any shape."""

    staged: Staged
    # What each state is until it is first assigned.
    state: Mapping[str, float]
    # Checkpoints hold a checksum of this class's text, which never had the shape.
    shape: tuple[int, ...] = field(repr=False)

    @cached_property
    def plan(self) -> tuple[Plan, dict[str, float]] | None:
        """The passes for a kernel and their constants, or None if only a library can run it."""
        arrays = {"param", "grad", "stops", *(f"state.{name}" for name in self.state)}
        return plan_for(self.staged.element, self.shape, arrays)

    def now(self, inputs: Mapping[str, Any]) -> tuple[Program, dict[str, Any]]:
        """Returns this step's program, and all its inputs.

        `inputs` holds the clock's results, the run's reductions, and any state so far.
        """
        starts = {f"state.{name}": start for name, start in self.state.items()}
        return self.staged.element.for_step(inputs), {**starts, **inputs}

    @np.errstate(all="ignore")
    def run_numpy(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the outputs. The arrays' first axis is a batch whose settings are the same."""
        like = inputs["param"]
        clock = {name: float(one) for name, one in self.staged.clock.run_numpy(inputs).items()}
        program, given = self.now({**inputs, **clock})
        operate = Batched(np, lambda op, *args: NUMPY_OPS[op](*args), like)
        results = program.run(given, operate, float)
        return {
            name: np.asarray(one, like.dtype)
            if np.ndim(one)
            else np.full(len(like), one, like.dtype)
            for name, one in results.items()
        }


@dataclass(frozen=True)
class Step:
    """A rule's whole step as programs, with its settings and the start of its state."""

    update: Staged
    position: Staged
    # Starting values by name: one for each parameter, and one for the whole run.
    state: Mapping[str, float]
    carry: Mapping[str, float]
    settings: Mapping[str, float]
    # The settings that Python branched on. Any others can change without a new trace.
    decisive: frozenset[str] = field(default=frozenset(), repr=False)

    @cached_property
    def names(self) -> set[str]:
        return {*self.state, *self.carry}

    @property
    def reports_elsewhere(self) -> bool:
        """Whether its model is another point than that where it takes its gradient."""
        return len(self.position.element.instructions) > 1

    def constants(self, dtype: Any, budget: int) -> dict[str, float]:
        """Returns the clock's inputs that stay the same all through a run."""
        return {**self.settings, "budget": float(budget), "tiny": float(np.finfo(dtype).tiny)}
