"""A parameter group's rule, traced, and the batches of tensors that step by it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradrace.kernels.machine import converts_float16
from gradrace.kernels.tensors import MASTER
from gradrace.rules.rule import Rule
from gradrace.rules.step import MatrixStep, Step
from gradrace.rules.tracing import Target, retraced, trace_matrix, trace_step
from gradrace.torch.optim.back_ends import HALVES, Job, run_in_triton, run_on_cpu, state_dtype
from gradrace.torch.optim.operations import operate, run_as_tensor_operations
from gradrace.tracing.program import Program
from gradrace.tracing.tensors import is_largest, is_run_wide

BackEnd = Callable[[Job], dict[str, Any]]

_latest: dict[tuple[type[Rule], Target], tuple[Step, Rule]] = {}


def back_end_for(device: torch.device, dtype: torch.dtype) -> BackEnd:
    """For plain tensors that fill their memory."""
    if dtype not in (torch.float32, torch.float64, *HALVES):
        raise TypeError(f"cannot optimise a parameter of type {dtype}.")
    if device.type == "cpu" and (dtype is not torch.float16 or converts_float16()):
        return run_on_cpu
    if device.type == "cuda" and os.environ.get("GRADRACE_TRITON") == "1":
        return run_in_triton
    return run_as_tensor_operations


@dataclass(frozen=True, eq=False)
class Traced:
    rule: Rule
    target: Target

    @cached_property
    def step(self) -> Step:
        """A scheduler that changes a setting at every step seldom needs a new trace."""
        key = type(self.rule), self.target
        step = retraced(*_latest[key], self.rule) if key in _latest else None
        _latest[key] = (step := step or trace_step(self.rule, self.target)), self.rule
        return step

    @lru_cache(maxsize=1024)  # noqa: B019
    def matrix(self, shape: tuple[int, ...]) -> MatrixStep:
        return trace_matrix(self.rule, self.step, shape, self.target)


@lru_cache(maxsize=256)
def _traced(kind: type[Rule], settings: tuple[Any, ...], target: Target) -> Traced:
    return Traced(kind(**dict(settings)), target)


@dataclass(frozen=True)
class Plan:
    kind: type[Rule]
    settings: tuple[tuple[str, Any], ...]
    lr: float
    # It multiplies the gradient.
    scale: float

    @classmethod
    def of(cls, kind: type[Rule], settings: Mapping[str, Any], lr: float, scale: float) -> Plan:
        plain = {k: v if isinstance(v, bool | str) else float(v) for k, v in settings.items()}
        return cls(kind, tuple(plain.items()), lr, scale)

    def traced(self, flushes: bool = True) -> Traced:
        kind: Any = self.kind
        return _traced(kind, self.settings, Target((), self.scale != 1, flushes=flushes))

    @cached_property
    def step(self) -> Step:
        return self.traced().step

    @cached_property
    def clock_carry(self) -> dict[str, float]:
        """Each parameter counts this itself. The rest of the carry is the group's."""
        by_clock = dict(self.step.update.clock.outputs)
        return {name: at for name, at in self.step.carry.items() if f"state.{name}" in by_clock}

    def tick(self, clock: Program, dtype: torch.dtype, counts: Sequence[float]) -> dict[str, float]:
        """`counts` holds the steps taken so far, and then the clock's carry."""
        inputs = {**self.step.settings, "lr": self.lr, "grad_scale": self.scale}
        inputs |= {"t": counts[0] + 1, "tiny": torch.finfo(state_dtype(dtype)).tiny}
        inputs |= {
            f"state.{name}": at for name, at in zip(self.clock_carry, counts[1:], strict=False)
        }
        return {name: float(value) for name, value in clock.run_numpy(inputs).items()}


@dataclass(eq=False)
class Batch:
    """Tensors that are alike, and have taken as many steps."""

    plan: Plan
    back_end: BackEnd
    # By the names of a job's columns.
    columns: dict[str, list[Tensor]]
    counts: Sequence[float]
    group: MutableMapping[str, Any]
    # Called after the step, with the clock's new carry.
    finish: Callable[[list[float]], None]
    # For matrices: takes the reductions over the run, and steps in place of the back end.
    instead: Callable[[dict[str, Any]], None] | None = None
    # The reductions so far.
    totals: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.back_end is run_in_triton and self.plan.step.update.passes:
            self.back_end = run_as_tensor_operations
        # Flushing has no multi-tensor form, and only a CPU is slow at denormal numbers.
        self.update = self.plan.traced(self.back_end is not run_as_tensor_operations).step.update
        self.inputs: dict[str, Any] = self.plan.tick(
            self.update.clock, self._like.dtype, self.counts
        )
        self.carry = [self.inputs.pop(f"state.{name}") for name in self.plan.clock_carry]
        for name, start in self.plan.step.carry.items():
            if name not in self.plan.clock_carry:
                self.inputs[f"state.{name}"] = self.local(self.group.get(name, start))

    @property
    def _like(self) -> Tensor:
        return self.columns["param"][0]

    def local(self, number: Any) -> Any:
        """In the form that its back end takes. One on a device stays there."""
        if self._like.is_cpu or not isinstance(number, Tensor):
            return float(number)
        return number.to(self._like.device, state_dtype(self._like.dtype))

    def reduce(self, depth: int) -> dict[str, Any]:
        """Gives its own part of each reduction over the run."""
        if depth >= len(self.update.passes):
            return {}
        program = self.update.passes[depth]
        if self.instead:
            program = program.only(filter(is_run_wide, dict(program.outputs)))
        found = self._run(program, True) if program.outputs else {}
        self.totals |= {name: each for name, each in found.items() if not is_run_wide(name)}
        wide = filter(is_run_wide, found)
        return {name: found[name].max() if is_largest(name) else found[name].sum() for name in wide}

    def step(self) -> dict[str, Any]:
        """Gives the group's new carry."""
        if self.instead:
            self.instead({name: one for name, one in self.inputs.items() if is_run_wide(name)})
        else:
            self._run(self.update.element, False)
        self.finish(self.carry)
        carry = self.update.carry.run(self.inputs, operate, float) if self.update.carry else {}
        return {name.removeprefix("state."): value for name, value in carry.items()}

    def _run(self, program: Program, reduces: bool) -> dict[str, Any]:
        program, columns = program.for_step(self.inputs), self.columns
        given = {name: self.inputs[name] for name in program.inputs if name in self.inputs}
        return self.back_end(
            Job(program, given, tuple(columns), [*columns.values()], self.totals, reduces)
        )


@np.errstate(all="ignore")
def step_together(batches: Sequence[Batch]) -> None:
    """Reductions over the run take in all of them, whatever their group, type or device."""
    for depth in range(max((len(batch.update.passes) for batch in batches), default=0)):
        parts = [batch.reduce(depth) for batch in batches]
        for name in {name: None for part in parts for name in part}:
            found = [part[name] for part in parts if name in part]
            total = reduce(lambda a, b: _combined(name, a, b), found)
            for batch in batches:
                batch.inputs[name] = batch.local(total)
    for batch, carry in [(batch, batch.step()) for batch in batches][::-1]:
        batch.group.update(carry)


def _combined(name: str, a: Any, b: Any) -> Any:
    both = isinstance(a, Tensor) and isinstance(b, Tensor)
    a, b = (
        one if isinstance(one, Tensor) else float(one) for one in (a, b.to(a.device) if both else b)
    )
    return operate("maximum" if is_largest(name) else "add", a, b)


def column_names(step: Step, dtype: torch.dtype) -> list[str]:
    return [
        "param",
        "grad",
        *(f"state.{name}" for name in step.state),
        *[MASTER] * (dtype in HALVES),
    ]
