"""Traces one whole step: clipping, weight decay, the schedule and the rule.

Every back end runs the programs made here, so none holds arithmetic of its own.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.tracing.functions import where
from gradrace.tracing.program import Program, split
from gradrace.tracing.value import Operand, Value, as_number, variable

if TYPE_CHECKING:
    from gradrace.rules.rule import Rule

PER_RUN = ("lr", "grad_scale")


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

    def constants(self, dtype: Any, budget: int) -> dict[str, float]:
        """The clock's inputs that stay the same all through a run."""
        return {**self.settings, "budget": float(budget), "tiny": float(np.finfo(dtype).tiny)}


def trace_step(
    rule: Rule, per_run: Collection[str] = PER_RUN, scaled: bool = False, stops: bool = False
) -> Step:
    """`per_run` names the inputs that differ between runs that share one clock.

    The gradient is multiplied by the input `grad_scale` where the rule clips or `scaled` is set.
    With `stops`, a parameter whose input `stops` is not 0 halts at 0 rather than change its sign.
    """
    if "schedule" not in vars(rule):
        raise InputError(f"the rule {rule.name} must call super().__init__().")
    try:
        return _trace(rule, per_run, scaled, stops)
    except (InputError, TypeError, AttributeError) as error:
        raise InputError(f"the rule {rule.name} cannot be compiled: {error}") from error


def _trace(original: Rule, per_run: Collection[str], scaled: bool, stops: bool) -> Step:
    rule, state = original.traced("rule"), State()
    param, grad, t = variable("param"), variable("grad"), variable("t")
    lr = variable("lr") * rule.schedule.traced("schedule").factor(t, variable("budget"))
    position = rule.position(param, State(), lr)

    if scaled or rule.clip:
        grad = grad * variable("grad_scale")
    if rule.weight_decay and rule.decoupled:
        param = param * (1 - lr * rule.weight_decay)
    elif rule.weight_decay:
        grad = grad + rule.weight_decay * param
    moved = rule.update(param, grad, state, lr, t)
    if not isinstance(moved, Value):
        raise InputError("update must return the parameter's new value.")
    if stops:
        moved = where((variable("param") * moved < 0) & variable("stops"), 0.0, moved)

    written = vars(state)
    kept = [name for name in written if name not in rule.carry]
    outputs = {f"state.{name}": _flushed(written[name]) for name in kept}
    carried = {f"state.{name}": getattr(state, name) for name in rule.carry}
    varying = {"param", "grad", "stops", *per_run, *outputs}
    update = Staged(*split({"param": moved, **outputs}, varying, carried))
    reported = Staged(*split({"param": position}, varying, {}))
    for name in (*update.clock.inputs, *reported.clock.inputs):
        if name in varying:
            raise InputError(f"carry may depend on t and settings alone, not on {name}.")
        if name.startswith("state.") and name not in carried:
            raise InputError(f"{name} is read but never assigned.")
    initial = original.initial()
    return Step(
        update,
        reported,
        state={name: float(initial.get(name, 0.0)) for name in kept},
        carry=dict(rule.carry),
        settings=original.numeric_settings("rule") | original.schedule.numeric_settings("schedule"),
    )


def _flushed(operand: Operand) -> Value:
    """Decaying state would turn denormal, which is slow and keeps Lion moving for ever."""
    value = as_number(operand)
    return where(abs(value) < variable("tiny"), 0.0, value)
