"""Runs laid out for the kernels, with the calls that step them."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.engine.runs import Runs
from gradrace.kernels import lanes
from gradrace.kernels.call import Call, bind
from gradrace.kernels.threads import StopFlag
from gradrace.kernels.update import report, update
from gradrace.problems.problem import Problem, PythonStep, Sampling


class Packs:
    """Every step moves every parameter."""

    gradient: Call | PythonStep
    update: Call
    # Where each pack shows that a run has broken.
    signals: Array
    _settle: Call | None = None

    def __init__(
        self,
        problem: Problem,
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
        self._arrays = self._laid_out(values)
        self._stride = self._arrays["param"].strides[1] // problem.dtype.itemsize
        # A broken run's carry is NaN, and the others' are all the same.
        self._carry = {name: np.fmax.reduce(own, keepdims=True) for name, own in runs.carry.items()}
        constants = self._step.constants(problem.dtype, runs.recipe.budget)
        self._scalars = {name: np.array([value]) for name, value in constants.items()}
        self._scalars |= named(self._carry)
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
        for name, value in self._carry.items():
            into.carry[name][packing.first : packing.stop] = value

    def _laid_out(self, values: dict[str, Array]) -> dict[str, Array]:
        return {name: self.packing.pack(array) for name, array in values.items()}

    def _bind(self, problem: Problem, sampling: Sampling, stop: StopFlag) -> None:
        grads = lanes.zeros(self.positions.shape, problem.dtype)
        self.gradient = problem.bind_gradient(self._arrays["param"], grads, sampling, stop)
        self.signals = grads[:, -1]
        arrays = {**self._arrays, "grad": grads}
        self.update = self._call(update, self._step.update, arrays, touched=None)

    def _call(self, kernel: Any, staged: Any, arrays: dict[str, Array], **more: Any) -> Call:
        # Given only what they read, kernels are shared by more rules.
        read = {
            *staged.clock.inputs,
            *dict(staged.clock.outputs),
            *["rule.clip"] * (kernel is update),
        }
        scalars = {name: own for name, own in self._scalars.items() if name in read}
        shared = {"scalars": scalars, "arrays": arrays, "rates": self._rates, **self.shape}
        return bind(kernel, staged, self.packing.lanes, self._stride, **shared, **more)


def named(state: Any) -> dict[str, Any]:
    return {f"state.{name}": array for name, array in state.items()}
