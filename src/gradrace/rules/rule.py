"""The base class of update rules, and the step API for a user's own NumPy loop."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gradrace.base.checks import parse_spec, to_number, to_whole_number
from gradrace.base.errors import InputError
from gradrace.rules.schedules import Schedule, find_schedule
from gradrace.rules.settings import Configurable, NonNegative
from gradrace.rules.step import State, Step, trace_step
from gradrace.tracing.value import Operand, Value


@dataclass(frozen=True)
class Idle:
    """Only the rates of decay are stated. The move itself still comes from the rule's `update`."""

    # What one idle step multiplies each state by. A state that is left out stays as it is.
    decays: Mapping[str, float] = field(default_factory=dict)
    # The move is proportional to something that decays by this. At 0 the weight stands still.
    drive: float = 0.0
    # And is divided by something that decays by this, but for a small eps.
    divisor: float | None = None
    # The move ends when this state has been flushed to 0.
    lasts_while: str | None = None

    @property
    def ratio(self) -> float:
        """Of one idle move to the one before, apart from the schedule and bias corrections."""
        return self.drive if self.divisor is None else self.drive / max(self.divisor, 1e-300)


FloatArray = NDArray[np.floating[Any]]
_HOME = __name__.split(".")[0]


@dataclass(frozen=True)
class OptimizerState:
    """What a rule remembers after `t` steps, by the names that it uses."""

    t: int
    values: Mapping[str, Any]
    budget: int | None = None


class Rule(Configurable):
    """An optimizer. A subclass gives its settings as class attributes and writes `update`.

    >>> import gradrace
    >>> class SignDescent(gradrace.Rule):
    ...     def update(self, param, grad, state, lr, t):
    ...         return param - lr * gradrace.ops.sign(grad)
    >>> rule = SignDescent(lr=0.5)
    >>> params, state = rule.step([1.0, 1.0], [3.0, -0.2], rule.init([1.0, 1.0]))
    >>> params
    array([0.5, 1.5])
    """

    weight_decay: NonNegative = 0.0
    decoupled: bool = False
    clip: NonNegative = 0.0

    # State that is one number for the whole run, with its starting value.
    carry: ClassVar[Mapping[str, float]] = {}
    _default_lr: ClassVar[float] = 1e-3

    def __init__(
        self, lr: float | str | None = None, schedule: str | None = None, **settings: object
    ) -> None:
        """Without `lr`, a race tries a grid of rates and `step` uses the usual default."""
        self.lr = None if lr is None else checked_rate(lr)
        name, given = parse_spec(str(schedule or "constant"))
        kind = find_schedule(name)
        for key in (set(kind.defaults()) - set(self.defaults())) & set(settings):
            given[key] = settings.pop(key)
        self.schedule: Schedule = kind(**given)
        super().__init__(**settings)

    @property
    def step_lr(self) -> float:
        """The learning rate outside a race."""
        return self._default_lr if self.lr is None else self.lr

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        """One parameter's new value at step `t`, counted from 1.

        Read and assign attributes of `state` to remember things; each starts at 0.
        """
        raise InputError("it needs a method update(self, param, grad, state, lr, t).")

    def initial(self) -> Mapping[str, float]:
        """Starting values for state that does not start at 0."""
        return {}

    def position(self, param: Value, state: State, lr: Value) -> Operand:
        """The point to report, for a rule that takes its gradient somewhere else."""
        return param

    def _idle(self) -> Idle | None:
        return None

    def closed_form(self) -> Idle | None:
        """How to take many idle steps at once. None where they must be replayed one by one."""
        # A user's subclass may have changed the arithmetic that its parent describes.
        own = [vars(base) for base in type(self).__mro__ if base.__module__.split(".")[0] != _HOME]
        if any(callable(value) for names in own[:-1] for value in names.values()):
            return None
        if not (idle := self._idle()) or max([idle.ratio, *idle.decays.values()]) > 1:
            return None
        feeds_state = not self.decoupled and self._step().state
        return None if self.weight_decay and (feeds_state or idle.ratio == 1) else idle

    def init(self, params: ArrayLike, steps: int | None = None) -> OptimizerState:
        """The state before the first step. A decaying schedule needs the budget, `steps`."""
        array, step = _floats("params", params), self._step()
        if steps is None and "budget" in step.update.clock.inputs:
            raise InputError(
                f"the {self.schedule.name} schedule needs the budget: call init(params, steps=N)."
            )
        if steps is not None:
            steps = to_whole_number("steps", steps)
        values = {name: np.full_like(array, start) for name, start in step.state.items()}
        return OptimizerState(0, {**values, **step.carry}, steps)

    def step(
        self, params: ArrayLike, grads: ArrayLike, state: OptimizerState
    ) -> tuple[FloatArray, OptimizerState]:
        """New parameters and state. The arguments are left as they were."""
        array, step = _floats("params", params), self._step()
        slopes = _floats("grads", grads)
        if slopes.shape != array.shape:
            raise InputError(f"grads has shape {slopes.shape}, but params has {array.shape}.")
        inputs = {**self._inputs(array, state, state.t + 1), "grad": slopes}
        if self.clip:
            norm = float(np.hypot.reduce(slopes, axis=None, dtype=np.float64, initial=0.0))
            inputs["grad_scale"] = self.clip / max(norm, self.clip)
        results = step.update.run_numpy(inputs, array)
        values = {name: results[f"state.{name}"] for name in state.values}
        return results["param"], OptimizerState(state.t + 1, values, state.budget)

    def reported(self, params: ArrayLike, state: OptimizerState) -> FloatArray:
        """`params` as a race would report them; they differ for textbook Nesterov alone."""
        array = _floats("params", params)
        inputs = self._inputs(array, state, max(state.t, 1))
        reported: FloatArray = self._step().position.run_numpy(inputs, array)["param"]
        return reported

    def in_symbols(self) -> str:
        """The step as a line of mathematics, or else the first line of the class's description."""
        own = vars(type(self))
        return str(own.get("_symbols") or (own.get("__doc__") or "Your own rule.").split("\n")[0])

    def with_rate(self, lr: float | None) -> Self:
        """A copy at another rate, or at none."""
        twin = copy.copy(self)
        twin.lr = lr
        return twin

    def with_schedule(self, schedule: str) -> Self:
        """A copy on another schedule, with the same warm-up."""
        twin = copy.copy(self)
        twin.schedule = Rule(schedule=schedule, **self.schedule.changed_settings()).schedule
        return twin

    def __repr__(self) -> str:
        given: dict[str, object] = {} if self.lr is None else {"lr": self.lr}
        shown = (f"{key}={value!r}" for key, value in (given | self.description()).items())
        return f"{type(self).__name__}({', '.join(shown)})"

    def description(self) -> dict[str, Any]:
        """Whatever differs from the defaults, as keys that would build this rule again."""
        schedule = {} if self.schedule.name == "constant" else {"schedule": self.schedule.name}
        return {**self.changed_settings(), **schedule, **self.schedule.changed_settings()}

    def _step(self) -> Step:
        """Traced again only when the user has changed a setting since the last step."""
        key = (self.settings(), self.schedule.name, self.schedule.settings())
        if vars(self).get("_traced_for") != key:
            self._traced, self._traced_for = trace_step(self), key
        return self._traced

    def _inputs(self, params: FloatArray, state: OptimizerState, t: int) -> dict[str, Any]:
        step = self._step()
        fits = isinstance(state, OptimizerState) and set(state.values) == {*step.state, *step.carry}
        if not fits or any(np.shape(state.values[name]) != params.shape for name in step.state):
            raise InputError(f"state must come from this {self.name}'s init, on the same params.")
        return {
            **step.constants(params.dtype, state.budget or 1),
            **{f"state.{name}": value for name, value in state.values.items()},
            "param": params,
            "lr": self.step_lr,
            "t": t,
        }


def checked_rate(value: object) -> float:
    rate = to_number("a learning rate", value)
    if rate <= 0:
        raise InputError(f"a learning rate must be above 0, not {rate:g}.")
    return rate


def _floats(name: str, values: ArrayLike) -> FloatArray:
    """float32 stays as it is; everything else, integers too, becomes float64."""
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be one array of numbers. Keep a state for each array.")
    return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
