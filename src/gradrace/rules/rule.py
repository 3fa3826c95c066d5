"""The base class of update rules, and the step API for a user's own NumPy loop."""

from __future__ import annotations

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gradrace.base.checks import as_items, to_list, to_number, to_whole_number
from gradrace.base.errors import InputError
from gradrace.rules.schedules import SCHEDULE_SETTINGS, Schedule, schedule_for, schedule_specs
from gradrace.rules.settings import Configurable, NonNegative, Setting
from gradrace.rules.step import MatrixStep, State, Step
from gradrace.rules.tracing import Target, trace_matrix, trace_step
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
_FLOAT64 = np.dtype(np.float64)
_HOME = __name__.split(".")[0]


@dataclass(frozen=True)
class OptimizerState:
    """What a rule remembers after `t` steps, by the names that it uses."""

    t: int
    values: Mapping[str, Any]
    budget: int | None = None


class Optimizer:
    """Whatever can enter a race: a rule, a solver, or another library's optimizer."""

    name: Any
    lr: float | None = None
    # By setting, the values that a race is to try. Until then the first one holds.
    lists: Mapping[str, Sequence[Any]] = {}

    def description(self) -> dict[str, Any]:
        """Whatever differs from the defaults, as keys that would build it again."""
        return {}

    @abstractmethod
    def in_symbols(self) -> str: ...

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with one value in place of each of its lists. They have been checked."""
        twin = copy.copy(self)
        vars(twin).update(values, lists={})
        if "schedule" in values:
            vars(twin)["schedule"] = schedule_for(values["schedule"])
        return twin


class Rule(Configurable, Optimizer):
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
    # In a network, whether weight decay also acts on vectors, which are its biases and norms.
    decay_biases: bool = True
    clip: NonNegative = 0.0

    # State that is one number for the whole run, with its start. `initial` may set another.
    carry: ClassVar[Mapping[str, float]] = {}
    schedule: Schedule
    _default_lr: ClassVar[float] = 1e-3
    # It finds its own step size, so rates are near `_default_lr` on any problem.
    _sizes_itself: ClassVar[bool] = False
    # Decoupled weight decay is part of its own arithmetic.
    _decays_itself: ClassVar[bool] = False
    _symbols: ClassVar[str] = ""
    # What it is where there is no matrix.
    _without_matrix: ClassVar[str] = "only its `update`"

    def __init__(self, lr: Any = None, schedule: Any = None, **settings: object) -> None:
        """Without `lr`, a race tries a grid of rates and `step` uses the usual default.

        For a race, the rate, the schedule and any setting may be a list.
        """
        timing = {key: settings.pop(key) for key in list(settings) if self._is_timing(key)}
        self.lr = None
        self._take({} if lr is None else {"lr": checked_rates(lr)})
        self._take({key: self._listed(key, given) for key, given in settings.items()})
        self._take({"schedule": schedule_specs(schedule, timing)})

    def _is_timing(self, key: str) -> bool:
        return key in SCHEDULE_SETTINGS and key not in self.defaults()

    def _listed(self, key: str, given: object) -> list[Setting]:
        is_free_text = isinstance(self.defaults().get(key), str) and key not in self.choices
        return [self._checked(key, each) for each in (as_items if is_free_text else to_list)(given)]

    def _take(self, given: Mapping[str, Sequence[Any]]) -> None:
        for key, values in given.items():
            if not (values := list(dict.fromkeys(values))):
                raise InputError(f"{self.name}'s list for {key} is empty.")
            setattr(self, key, schedule_for(values[0]) if key == "schedule" else values[0])
            others = {name: each for name, each in self.lists.items() if name != key}
            self.lists = others | ({key: values} if values[1:] else {})

    @property
    def step_lr(self) -> float:
        """The learning rate outside a race."""
        return self._default_lr if self.lr is None else self.lr

    @abstractmethod
    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        """One parameter's new value at step `t`, counted from 1.

        Read and assign attributes of `state` to remember things; each starts at 0.
        """

    def takes_matrix(self, shape: tuple[int, ...], hidden: bool) -> bool:
        """Whether a tensor goes to `update_matrix(param, grad, state, lr, t, shape)`.

        That method sees the whole tensor. `hidden` is false for an embedding or an output layer.
        """
        return hasattr(self, "update_matrix") and len(shape) > 1

    def without_matrix(self) -> str:
        return f"There is no matrix here for {self.name}, so it is {self._without_matrix}."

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
        defined = [
            vars(base) for base in type(self).__mro__ if base.__module__.split(".")[0] != _HOME
        ]
        if any(callable(value) for names in defined[:-1] for value in names.values()):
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
        values = {} if self._matrix(array, step) else values
        return OptimizerState(0, {**values, **step.carry}, steps)

    def step(
        self, params: ArrayLike, grads: ArrayLike, state: OptimizerState
    ) -> tuple[FloatArray, OptimizerState]:
        """New parameters and state. The arguments are left as they were."""
        array, step = _floats("params", params), self._step()
        slopes = _floats("grads", grads)
        if slopes.shape != array.shape:
            raise InputError(f"grads has shape {slopes.shape}, but params has {array.shape}.")
        self._check_state(step, matrix := self._matrix(array, step), array, state)
        if not matrix:
            given = state.values, self.step_lr, state.t + 1, state.budget or 1
            moved, values = _stepper()(step, array, slopes, *given)
            return moved, OptimizerState(state.t + 1, values, state.budget)
        inputs = {**self._inputs(step, array, state, state.t + 1), "grad": slopes}
        flat = {"param": array.ravel(), "grad": slopes.ravel()}
        clocked = {**inputs, **flat, **step.update.clock.run_numpy(inputs)}
        inputs |= step.update.totals(clocked, flat["param"], run_wide=True)
        arrays = {
            name: np.asarray(inputs[name], array.dtype)[None]
            for name in inputs
            if name in flat or name.startswith("state.")
        }
        results = {name: one[0] for name, one in matrix.run_numpy(inputs | arrays).items()}
        moved = results.pop("param", array.copy())
        later = {name.removeprefix("state."): one for name, one in results.items()}
        return moved, OptimizerState(state.t + 1, {**state.values, **later}, state.budget)

    def reported(self, params: ArrayLike, state: OptimizerState) -> FloatArray:
        """`params` as a race reports them. They differ for textbook Nesterov and schedule-free."""
        array, step = _floats("params", params), self._step()
        self._check_state(step, matrix := self._matrix(array, step), array, state)
        if matrix:
            return array.copy()
        inputs = self._inputs(step, array, state, max(state.t, 1))
        reported: FloatArray = step.position.run_numpy(inputs, array)["param"]
        return reported

    def in_symbols(self) -> str:
        """The step as a line of mathematics, or else the first line of the class's description."""
        defined = vars(type(self))
        if "_symbols" not in defined:
            return str(defined.get("__doc__") or "Your own rule.").split("\n")[0]
        parts = ["g is clipped to a norm of clip"] if self.clip else []
        if self.weight_decay and not self.decoupled:
            parts.append("g += λθ")
        elif self.weight_decay and not self._decays_itself:
            parts.append("θ −= ηλθ")
        return ";  ".join([*parts, self._update_in_symbols()])

    def _update_in_symbols(self) -> str:
        """A rule whose settings change its formula overrides this."""
        return self._symbols

    def with_rate(self, lr: float | None) -> Self:
        """A copy at another rate, or at none."""
        twin = copy.copy(self)
        twin._take({"lr": [lr]})
        return twin

    def with_schedule(self, schedule: Any) -> Self:
        """A copy on another schedule or list of them, with the same warm-up."""
        twin, earlier = copy.copy(self), map(schedule_for, self.lists.get("schedule", ()))
        warmups = [each.warmup for each in earlier] or [self.schedule.warmup]
        twin._take(
            {"schedule": schedule_specs(schedule, {"warmup": warmups} if any(warmups) else {})}
        )
        return twin

    def with_lists(self, lists: Mapping[str, Sequence[Any]]) -> Self:
        twin = copy.copy(self)
        twin._take({key: self._listed(key, values) for key, values in lists.items()})
        return twin

    def __repr__(self) -> str:
        given: dict[str, object] = {} if self.lr is None else {"lr": self.lists.get("lr", self.lr)}
        shown = (f"{key}={value!r}" for key, value in (given | self.description()).items())
        return f"{type(self).__name__}({', '.join(shown)})"

    def description(self) -> dict[str, Any]:
        lists = {key: values for key, values in self.lists.items() if key != "lr"}
        timing = {} if "schedule" in lists else self.schedule.description()
        return {**self.changed_settings(), **timing, **lists}

    def refuse_lists(self) -> None:
        for key in self.lists:
            raise InputError(f"{self.name}'s {key} is a list, which only a race can take.")

    def _step(self) -> Step:
        """Traced again only when the user has changed a setting since the last step."""
        self.refuse_lists()
        key = (self.setting_values(), self.schedule.setting_values())
        if vars(self).get("_traced_for") != key:
            self._traced, self._traced_for = trace_step(self), key
            vars(self).pop("_matrices", None)
        return self._traced

    def _matrix(self, params: FloatArray, step: Step) -> MatrixStep | None:
        """An array on its own counts as a hidden layer."""
        if not self.takes_matrix(params.shape, True):
            return None
        if params.shape not in (known := vars(self).setdefault("_matrices", {})):
            known[params.shape] = trace_matrix(self, step, params.shape, Target())
        matrix: MatrixStep = known[params.shape]
        return matrix

    def _check_state(
        self, step: Step, matrix: MatrixStep | None, params: FloatArray, state: OptimizerState
    ) -> None:
        fits = isinstance(state, OptimizerState)
        if fits and matrix:
            fits = state.values.keys() <= matrix.state.keys()
        elif fits := fits and state.values.keys() == step.names:
            for name in step.state:
                fits &= (
                    getattr(value := state.values[name], "shape", None) == params.shape
                    or np.shape(value) == params.shape
                )
        if not fits:
            raise InputError(f"state must come from this {self.name}'s init, on the same params.")

    def _inputs(
        self, step: Step, params: FloatArray, state: OptimizerState, t: int
    ) -> dict[str, Any]:
        return {
            **step.constants(params.dtype, state.budget or 1),
            **{f"state.{name}": value for name, value in state.values.items()},
            "param": params,
            "lr": self.step_lr,
            "t": t,
        }


@cache
def _stepper() -> Callable[..., tuple[FloatArray, dict[str, Any]]]:
    """The kernels lie a layer above, and load only for those who call `step`."""
    from gradrace.kernels.stepping import stepped

    return stepped


def checked_rates(given: Any) -> tuple[float, ...]:
    rates = tuple(
        rate if type(rate) is float and 0 < rate < math.inf else to_number("a learning rate", rate)
        for rate in to_list(given)
    )
    if not rates:
        raise InputError("the list of learning rates is empty.")
    if min(rates) <= 0:
        raise InputError(f"a learning rate must be above 0, not {min(rates):g}.")
    return rates


def _floats(name: str, values: ArrayLike) -> FloatArray:
    """float32 stays as it is; everything else, integers too, becomes float64."""
    if type(values) is np.ndarray and values.dtype is _FLOAT64:
        return values
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be one array of numbers. Keep a state for each array.")
    return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
