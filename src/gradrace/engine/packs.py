"""Runs laid out for the kernels, with the calls that step them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.engine.matrices import (
    CompiledMatrices,
    LibraryMatrices,
    has_compiled_matrices,
    matrices_of,
)
from gradrace.engine.runs import Runs
from gradrace.kernels import lanes
from gradrace.kernels.call import Call, bind
from gradrace.kernels.threads import StopFlag
from gradrace.kernels.update import LISTED_AT_ONCE, report, scatter, update
from gradrace.problems.problem import Gradient, Listed, PythonStep, Sampling, Touches


class Packs:
    """Every step moves every parameter."""

    gradient: Call | PythonStep
    # None where `gradient` takes the step too.
    update: Call | None
    # Where each pack shows that a run has broken.
    signals: Array
    _settle: Call | None = None

    def __init__(
        self,
        problem: Gradient,
        runs: Runs,
        packing: lanes.Packing,
        sampling: Sampling,
        until: int,
        stop: StopFlag,
    ) -> None:
        self._last_step = max(runs.recipe.budget, until)
        self.packing, self._runs, self._step = packing, runs, runs.recipe.step
        values = {"param": runs.params, **named(runs.state)}
        if (stops := problem.stops_at_zero()) is not None:
            values["stops"] = np.broadcast_to(stops[:, None], runs.params.shape)
        if "is_weight" in self._step.update.element.inputs:
            shapes = [tensor.shape for tensor in problem.tensors()]
            flags = np.repeat([len(shape) > 1 for shape in shapes], list(map(math.prod, shapes)))
            values["is_weight"] = flags[:, None] * np.ones_like(runs.params)
        self._arrays = self._laid_out(values)
        self._stride = self._arrays["param"].strides[1] // problem.dtype.itemsize
        self._settle_scalars(problem.dtype)
        has_matrix = matrices_of(problem, runs.recipe.rule)
        self.matrices: CompiledMatrices | LibraryMatrices | None = None
        if has_matrix:
            is_compiled = has_compiled_matrices(problem, runs.recipe)
            kind = CompiledMatrices if is_compiled else LibraryMatrices
            self.matrices = kind(problem, runs, packing)
        self._tensors = None
        if (tensors := problem.tensors()) and (has_matrix or self._step.update.passes):
            names = sum(len(program.outputs) for program in self._step.update.passes)
            self._tensors = {
                "count": len(tensors),
                "starts": np.cumsum([0, *(math.prod(tensor.shape) for tensor in tensors)]),
                "moves": np.array([at not in has_matrix for at in range(len(tensors))], np.int64),
                "totals": np.zeros((len(tensors), names, packing.lanes)),
                "shared": self.matrices.shared
                if isinstance(self.matrices, CompiledMatrices)
                else {},
            }
        with np.errstate(over="ignore"):
            self._rates = packing.pack(runs.rates[None], problem.dtype)
        self.taken = packing.pack(runs.taken[None])
        self.positions = lanes.zeros(self._arrays["param"].shape, problem.dtype)
        self.shape = {"size": len(runs.params), "packs": packing.packs}
        self._bind(problem, sampling, stop)
        shown = self._step.position
        read = {
            name: self._arrays[name]
            for name in ("param", *shown.element.inputs)
            if name in self._arrays
        }
        self.report = self._call(report, shown, read, positions=self.positions, settle=self._settle)

    def unpack(self, into: Runs) -> None:
        packing = self.packing
        packing.unpack(self.positions, into.positions)
        packing.unpack(self.taken, into.taken[None])
        if into.params is not into.positions:
            packing.unpack(self._arrays["param"], into.params)
        for name, array in named(into.state).items():
            packing.unpack(self._arrays[name], array)
        for name, packed in self._lane_carry.items():
            packing.unpack(packed, into.carry[name][None])
        for name, values in self._carry.items():
            into.carry[name][packing.first : packing.stop] = np.repeat(values, self._lengths)

    def view(self) -> Runs:
        """Returns a lone run in the kernels' own arrays, so that it follows them but for `step`."""
        carry = {name: packed[0, 0] for name, packed in self._lane_carry.items()} | self._carry
        return replace(
            self._runs,
            taken=self.taken[0, 0],
            params=self._arrays["param"][0],
            positions=self.positions[0],
            state={name: self._arrays[f"state.{name}"][0] for name in self._runs.state},
            carry={name: carry[name] for name in self._runs.carry},
        )

    def _settle_scalars(self, dtype: Any) -> None:
        """Sets the clock's inputs, for each span of neighbouring runs with the same settings."""
        runs, packing = self._runs, self.packing
        mine, width = slice(packing.first, packing.stop), packing.packs * packing.lanes
        starts, settings = np.zeros(1, np.int64), [each[mine] for each in runs.settings.values()]
        if settings:
            starts = np.append(0, np.flatnonzero(np.diff(settings).any(axis=0)) + 1)
        self._lengths = np.diff(starts, append=packing.stop - packing.first)
        by_clock = dict(self._step.update.clock.outputs)
        self._lane_carry, self._carry = {}, {}
        for name, values in runs.carry.items():
            if f"state.{name}" in by_clock:
                # A broken run's is NaN, and the others' in its span are all the same.
                self._carry[name] = np.fmax.reduceat(values[mine], starts)
            else:
                self._lane_carry[name] = packing.pack(values[None])
        constants = self._step.constants(dtype, runs.recipe.budget)
        self._scalars = {name: np.full(len(starts), value) for name, value in constants.items()}
        self._scalars |= {name: values[mine][starts] for name, values in runs.settings.items()}
        self._scalars |= named(self._carry)
        self._spans = None
        if len(starts) > 1:
            rows = max(len(each.clock.outputs) for each in (self._step.update, self._step.position))
            self._spans = {
                "count": len(starts),
                "starts": np.append(starts, width),
                "table": lanes.zeros((rows, width + packing.lanes), dtype),
                "width": width + packing.lanes,
            }

    def _laid_out(self, values: dict[str, Array]) -> dict[str, Array]:
        return {name: self.packing.pack(array) for name, array in values.items()}

    def _bind(self, problem: Gradient, sampling: Sampling, stop: StopFlag) -> None:
        grads = lanes.zeros(self.positions.shape, problem.dtype)
        if touches := problem.touches(sampling.batch_size):
            self.gradient = self._scattered(touches, grads, sampling, stop)
        else:
            self.gradient = problem.bind_gradient(self._arrays["param"], grads, sampling, stop)
            self.signals = grads[:, -1]
        arrays = {**self._arrays, "grad": grads}
        more = {"tensors": self._tensors, "carry": named(self._lane_carry)}
        self.update = step = self._call(update, self._step.update, arrays, touched=None, **more)
        if isinstance(matrices := self.matrices, CompiledMatrices):
            self.update = matrices.after(step, arrays)
        elif matrices:
            gradient = (
                self.gradient.before_update
                if isinstance(self.gradient, PythonStep)
                else self.gradient
            )

            def whole_step(t: int) -> None:
                gradient(t)
                moved = matrices.moved(t, arrays)
                step(t)
                matrices.write(moved, arrays["param"])

            self.gradient, self.update = PythonStep(whole_step, lambda _: None), None

    def _listed(self, touches: Touches) -> tuple[Array, Array]:
        """Returns room for the parameters that a step on sparse rows reads, and their gradients."""
        room = touches.most + LISTED_AT_ONCE
        grads = lanes.zeros((room, self.packing.lanes), self._rates.dtype)
        self.signals = grads[:1]
        return np.zeros(room + 1, np.int32), grads

    def _scattered(
        self, touches: Touches, grads: Array, sampling: Sampling, stop: StopFlag
    ) -> Call:
        """Returns a dense gradient on sparse rows, for a rule that always moves every parameter."""
        touched, listed = self._listed(touches)
        given = Listed(self._arrays["param"], self._stride, touched, listed, None, self._rates)
        gradient = touches.bind(given, sampling, stop)
        return bind(
            scatter,
            self.packing.lanes,
            gradient=gradient,
            touched=touched,
            listed=listed,
            grads=grads,
        )

    def _call(self, kernel: Any, staged: Any, arrays: dict[str, Array], **more: Any) -> Call:
        # Given only what they read, kernels are shared by more rules.
        read = {*staged.clock.inputs, *dict(staged.clock.outputs)}
        scalars = {name: values for name, values in self._scalars.items() if name in read}
        shared = {"scalars": scalars, "arrays": arrays, "rates": self._rates, **self.shape}
        shared["spans"] = self._spans if staged.clock.outputs else None
        return bind(kernel, staged, self.packing.lanes, self._stride, **shared, **more)


def named(state: Any) -> dict[str, Any]:
    return {f"state.{name}": array for name, array in state.items()}
