"""Traces a parameter group's rule, and steps batches of tensors by it."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradrace.base.messages import say
from gradrace.kernels.machine import converts_float16
from gradrace.kernels.tensors import MASTER
from gradrace.rules.rule import Rule
from gradrace.rules.step import MatrixStep, Step
from gradrace.rules.tracing import Target, retraced, trace_matrix, trace_step
from gradrace.torch.optim.back_ends import HALVES, Job, run_in_triton, run_on_cpu, state_dtype
from gradrace.torch.optim.matrix_step import MatrixUpdate
from gradrace.torch.optim.operations import operate, run_as_tensor_operations
from gradrace.torch.optim.sharding import Sharding
from gradrace.tracing.program import Program
from gradrace.tracing.tensors import is_largest, is_run_wide

BackEnd = Callable[[Job], dict[str, Any]]

# The last trace of each kind of rule, which may serve again for other settings.
_latest: dict[tuple[type[Rule], Target], tuple[Step, Rule]] = {}


def back_end_for(device: torch.device, dtype: torch.dtype) -> BackEnd:
    """Returns the fastest back end for plain tensors that fill their memory."""
    if dtype not in (torch.float32, torch.float64, *HALVES):
        raise TypeError(say("cannot optimise a parameter of type {dtype}.", dtype=dtype))
    if device.type == "cpu" and (dtype is not torch.float16 or converts_float16()):
        return run_on_cpu
    if device.type == "cuda" and os.environ.get("GRADRACE_TRITON") == "1":
        return run_in_triton
    return run_as_tensor_operations


@dataclass(frozen=True, eq=False)
class Traced:
    """A rule with its settings, whose programs are traced when they are first needed."""

    rule: Rule
    target: Target

    @cached_property
    def step(self) -> Step:
        """The element-wise step. An earlier trace is reused, as a scheduler may change settings."""
        key = type(self.rule), self.target
        step = retraced(*_latest[key], self.rule) if key in _latest else None
        step = step or trace_step(self.rule, self.target)
        _latest[key] = step, self.rule
        return step

    @lru_cache(maxsize=1024)  # noqa: B019
    def matrix(self, shape: tuple[int, ...]) -> MatrixStep:
        return trace_matrix(self.rule, self.step, shape, self.target)


@lru_cache(maxsize=256)
def _traced(kind: type[Rule], settings: tuple[Any, ...], target: Target) -> Traced:
    return Traced(kind(**dict(settings)), target)


@dataclass(frozen=True)
class Plan:
    """What one parameter group asks for at this step: a rule, its settings and its rate."""

    kind: type[Rule]
    settings: tuple[tuple[str, Any], ...]
    lr: float
    # The factor on the gradient, which undoes GradScaler's scale and is negative to maximise.
    scale: float

    @classmethod
    def of(cls, kind: type[Rule], settings: Mapping[str, Any], lr: float, scale: float) -> Plan:
        plain = {k: v if isinstance(v, bool | str) else float(v) for k, v in settings.items()}
        return cls(kind, tuple(plain.items()), lr, scale)

    def at(self, lr: float) -> Plan:
        """Returns the same plan at another rate, with all that it has worked out."""
        twin = object.__new__(Plan)
        vars(twin).update(vars(self), lr=lr)
        return twin

    def traced(self, flushes: bool = True) -> Traced:
        kind: Any = self.kind
        return _traced(kind, self.settings, Target((), self.scale != 1, flushes=flushes))

    @cached_property
    def step(self) -> Step:
        return self.traced().step

    @cached_property
    def clock_carry(self) -> dict[str, float]:
        """The carry that each parameter keeps for itself. The group keeps the rest."""
        by_clock = dict(self.step.update.clock.outputs)
        return {name: at for name, at in self.step.carry.items() if f"state.{name}" in by_clock}

    def tick(self, clock: Program, dtype: torch.dtype, counts: Sequence[float]) -> dict[str, float]:
        """Runs the clock. `counts` holds the steps taken so far, and then the clock's carry."""
        inputs = {**self.step.settings, "lr": self.lr, "grad_scale": self.scale}
        inputs |= {"t": counts[0] + 1, "tiny": torch.finfo(state_dtype(dtype)).tiny}
        inputs |= {
            f"state.{name}": at for name, at in zip(self.clock_carry, counts[1:], strict=False)
        }
        return {name: float(value) for name, value in clock.run_numbers(inputs).items()}


@dataclass(eq=False)
class Batch:
    """Tensors that are alike, and have taken as many steps."""

    plan: Plan
    back_end: BackEnd
    # By the names of a job's columns.
    columns: dict[str, list[Tensor]]
    counts: Sequence[float]
    group: MutableMapping[str, Any]
    # Called after the step, with the new counts.
    finish: Callable[[Sequence[float]], None]
    # Where the columns hold shards, this says which processes have the other shards.
    sharding: Sharding | None = None
    # For matrices, this steps in place of the back end.
    update_matrices: MatrixUpdate | None = None
    # The reductions over single tensors so far, each with a number for every parameter.
    totals: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.back_end is run_in_triton and self.plan.step.update.passes:
            self.back_end = run_as_tensor_operations
        # Flushing has no multi-tensor form, and only a CPU is slow at denormal numbers.
        self.update = self.plan.traced(self.back_end is not run_as_tensor_operations).step.update
        self._tick()

    def advance(self) -> None:
        """Makes it ready for the following step, with its parameters' new gradients and rate."""
        self.plan, self.counts = self.plan.at(float(self.group["lr"])), self.next_counts
        self.columns["grad"] = [param.grad for param in self.columns["param"]]  # type: ignore[misc]
        if self.update_matrices:
            self.update_matrices.grads = self.columns["grad"]
        self._tick()

    @property
    def next_counts(self) -> list[float]:
        """The counts once it has taken its step."""
        return [self.counts[0] + 1, *self.carry]

    def _tick(self) -> None:
        """Works out the numbers that all its parameters share at this step."""
        # Matrices have a clock of their own, and need this one only for reductions.
        self.inputs: dict[str, Any] = {}
        if self.update.passes or not self.update_matrices:
            self.inputs |= self.plan.tick(self.update.clock, self._like.dtype, self.counts)
        self.carry = [self.inputs.pop(f"state.{name}") for name in self.plan.clock_carry]
        for name, start in self.plan.step.carry.items():
            if name not in self.plan.clock_carry:
                self.inputs[f"state.{name}"] = self.local(self.group.get(name, start))

    @property
    def _like(self) -> Tensor:
        return self.columns["param"][0]

    def local(self, number: Any) -> Any:
        """Returns a number in the form that the back end takes. One on a device stays there."""
        if self._like.is_cpu or not isinstance(number, Tensor):
            return float(number)
        return number.to(self._like.device, state_dtype(self._like.dtype))

    def reduce(self, depth: int) -> dict[str, Any]:
        """Runs one pass, and returns this batch's part of each reduction over the run."""
        if depth >= len(self.update.passes):
            return {}
        program = self.update.passes[depth]
        if self.update_matrices:
            program = program.only(filter(is_run_wide, dict(program.outputs)))
        by_tensor = self._run(program, reduces=True) if program.outputs else {}
        if self.sharding:
            by_tensor = self.sharding.combined(by_tensor, state_dtype(self._like.dtype))
        parts = {}
        for name, values in by_tensor.items():
            if is_run_wide(name):
                parts[name] = values.max() if is_largest(name) else values.sum()
            else:
                self.totals[name] = values
        return parts

    def step(self) -> dict[str, Any]:
        """Updates the parameters and their state, and returns the group's new carry."""
        if self.update_matrices:
            totals = {name: one for name, one in self.inputs.items() if is_run_wide(name)}
            self.update_matrices(totals, self._matrix_clock)
        else:
            self._run(self.update.element, reduces=False)
        self.finish(self.next_counts)
        carry = self.update.carry.run(self.inputs, operate, float) if self.update.carry else {}
        return {name.removeprefix("state."): value for name, value in carry.items()}

    def _matrix_clock(self, clock: Program, ahead: int) -> dict[str, float]:
        return self.plan.tick(clock, self._like.dtype, [self.counts[0] + ahead])

    def _run(self, program: Program, reduces: bool) -> dict[str, Any]:
        program, columns = program.for_step(self.inputs), self.columns
        given = {name: self.inputs[name] for name in program.inputs if name in self.inputs}
        return self.back_end(
            Job(program, given, tuple(columns), [*columns.values()], self.totals, reduces)
        )


@np.errstate(all="ignore")
def step_together(batches: Sequence[Batch]) -> None:
    """Steps the batches. A reduction over the run covers all, whatever their group or device."""
    for depth in range(max((len(batch.update.passes) for batch in batches), default=0)):
        parts: dict[str, list[Any]] = defaultdict(list)
        for batch in batches:
            for name, part in batch.reduce(depth).items():
                parts[name].append(part)
        for name, found in parts.items():
            total = _combined(name, found)
            for batch in batches:
                batch.inputs[name] = batch.local(total)
    carries = [(batch.group, batch.step()) for batch in batches]
    # Where a group has several batches, the first one's carry is kept.
    for group, carry in reversed(carries):
        group.update(carry)


def _combined(name: str, parts: list[Any]) -> Any:
    """Returns the sum or the maximum of the batches' parts, on a device if any part is on one."""
    on_devices = [part for part in parts if isinstance(part, Tensor) and not part.is_cpu]
    # A part from the CPU may be in float64, which not every device has, so it joins as a number.
    numbers = [float(part) for part in parts if not isinstance(part, Tensor) or part.is_cpu]
    tensors = [part.to(on_devices[0].device) for part in on_devices]
    return reduce(partial(operate, "maximum" if is_largest(name) else "add"), numbers + tensors)


def column_names(step: Step, dtype: torch.dtype) -> list[str]:
    """Returns the names that a step's program gives to a batch's columns."""
    names = ["param", "grad", *(f"state.{name}" for name in step.state)]
    return [*names, MASTER] if dtype in HALVES else names
