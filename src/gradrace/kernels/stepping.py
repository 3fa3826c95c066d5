"""One step on a user's own NumPy arrays, by the race's kernel."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradrace.kernels.call import bind
from gradrace.kernels.update import update
from gradrace.rules.step import Step

# Up to this size, copying into arrays that stay bound costs less than binding new ones.
_MOST_KEPT_SIZE, _MOST_KEPT = 2**15, 256
_this_thread = threading.local()


class _Bound:
    """The kernel on arrays of its own, which it changes in place."""

    def __init__(self, step: Step, grads: NDArray[Any], lr: float, budget: int) -> None:
        self.step, self.grad = step, grads
        self.param, *states = (
            np.empty(grads.shape, grads.dtype) for _ in range(1 + len(step.state))
        )
        self.state = dict(zip(step.state, states, strict=True))
        self.carry = {name: np.zeros(1) for name in step.carry}
        arrays = {f"state.{name}": one for name, one in self.state.items()}
        carried = {f"state.{name}": one for name, one in self.carry.items()}
        clock, by_clock = step.update.clock, dict(step.update.clock.outputs)
        constants = step.constants(grads.dtype, budget).items()
        scalars = {name: np.full(1, value) for name, value in constants if name in clock.inputs}
        self._call = bind(
            update,
            step.update,
            1,
            1,
            scalars=scalars | {name: one for name, one in carried.items() if name in by_clock},
            arrays={"param": self.param, "grad": grads, **arrays},
            rates=(rates := np.full(1, lr, grads.dtype)),
            size=grads.size,
            packs=1,
            touched=None,
            carry={name: one for name, one in carried.items() if name not in by_clock},
        )
        self.rates = rates

    def take(self, params: NDArray[Any], values: Mapping[str, Any], t: int) -> dict[str, Any]:
        """Takes step `t` from these parameters and values, and returns the new carry."""
        self.param[...] = params
        for arrays in (self.state, self.carry):
            for name, array in arrays.items():
                array[...] = values[name]
        self._call(t)
        return {name: float(array[0]) for name, array in self.carry.items()} if self.carry else {}


def stepped(
    step: Step,
    params: NDArray[Any],
    grads: NDArray[Any],
    values: Mapping[str, Any],
    lr: float,
    t: int,
    budget: int,
) -> tuple[NDArray[Any], dict[str, Any]]:
    """Takes one step on a user's arrays. Returns new parameters, and new state and carry."""
    if params.size > _MOST_KEPT_SIZE:
        bound = _Bound(step, np.require(grads, params.dtype, ["C", "A"]), lr, budget)
        carry = bound.take(params, values, t)
        return bound.param, bound.state | carry
    kept: dict[Any, _Bound] = vars(_this_thread)
    key = id(step), params.shape, params.dtype, budget
    if (found := kept.get(key)) is None:
        if len(kept) >= _MOST_KEPT:
            kept.clear()
        found = kept[key] = _Bound(step, np.empty(params.shape, params.dtype), lr, budget)
    found.grad[...], found.rates[0] = grads, lr
    carry = found.take(params, values, t)
    return found.param.copy(), {name: array.copy() for name, array in found.state.items()} | carry
