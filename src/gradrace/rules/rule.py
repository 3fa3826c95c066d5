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
from gradrace.base.messages import say, translated
from gradrace.facts import rules as facts
from gradrace.facts.fact import Fact
from gradrace.rules.schedules import SCHEDULE_SETTINGS, Schedule, schedule_for, schedule_specs
from gradrace.rules.settings import Configurable, NonNegative, Setting
from gradrace.rules.step import MatrixStep, State, Step
from gradrace.rules.tracing import Target, trace_matrix, trace_step
from gradrace.tracing.value import Operand, Value


@dataclass(frozen=True)
class Idle:
    """How a rule's state decays over steps whose gradient is 0, as on sparse rows.

    Only the rates of decay are stated. The move itself still comes from the rule's `update`.
    """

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
        """The ratio of one idle move to the one before, without schedule or bias corrections."""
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
        """Returns whatever differs from the defaults, as keywords that would build it again."""
        return {}

    @abstractmethod
    def in_symbols(self) -> str:
        """Returns its step as one line of mathematics."""

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy with one value, already checked, in place of each of its lists."""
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
    # The note that says what it is where there is no matrix.
    _without_matrix: ClassVar[type[facts.NoMatrix]] = facts.NoMatrix

    def __init__(self, lr: Any = None, schedule: Any = None, **settings: object) -> None:
        """Without `lr`, a race tries a grid of rates and `step` uses the usual default.

        For a race, the rate, the schedule and any setting may be a list.
        """
        timing = {key: settings.pop(key) for key in list(settings) if self._is_timing(key)}
        self.lr = None
        self._take({} if lr is None else {"lr": checked_rates(lr)})
        self._take({key: self._listed(key, given) for key, given in self._renamed(settings)})
        self._take({"schedule": schedule_specs(schedule, timing)})

    def _is_timing(self, key: str) -> bool:
        """Returns whether the keyword is a setting of the schedule, and not of the rule."""
        return key in SCHEDULE_SETTINGS and key not in self.defaults()

    def _listed(self, key: str, given: object) -> list[Setting]:
        """Returns the checked values that were given for one setting."""
        is_free_text = isinstance(self.defaults().get(key), str) and key not in self.choices
        values = as_items(given) if is_free_text else to_list(given)
        return [self._checked(key, each) for each in values]

    def _take(self, given: Mapping[str, Sequence[Any]]) -> None:
        """Sets each setting to its first value, and keeps the list if there are several."""
        for key, values in given.items():
            if not (values := list(dict.fromkeys(values))):
                raise InputError("{rule}'s list for {key} is empty.", rule=self.name, key=key)
            setattr(self, key, schedule_for(values[0]) if key == "schedule" else values[0])
            others = {name: each for name, each in self.lists.items() if name != key}
            self.lists = others | ({key: values} if values[1:] else {})

    @property
    def step_lr(self) -> float:
        """The learning rate outside a race."""
        return self._default_lr if self.lr is None else self.lr

    @abstractmethod
    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        """Returns one parameter's new value at step `t`, counted from 1.

        Read and assign attributes of `state` to remember things; each starts at 0.
        """

    def takes_matrix(self, shape: tuple[int, ...], hidden: bool) -> bool:
        """Returns whether a tensor goes to `update_matrix(param, grad, state, lr, t, shape)`.

        That method sees the whole tensor. `hidden` is false for an embedding or an output layer.
        """
        return hasattr(self, "update_matrix") and len(shape) > 1

    def without_matrix(self) -> Fact:
        """Returns the note for a problem in which no tensor goes to `update_matrix`."""
        return self._without_matrix(rule=self.name)

    def initial(self) -> Mapping[str, float]:
        """Returns the starting values of state that does not start at 0."""
        return {}

    def position(self, param: Value, state: State, lr: Value) -> Operand:
        """Returns the point to report, for a rule that takes its gradient somewhere else."""
        return param

    def _idle(self) -> Idle | None:
        return None

    def closed_form(self) -> Idle | None:
        """Returns how to take many idle steps at once, or None if they must be taken singly."""
        idle = None if self._has_users_methods() else self._idle()
        if not idle or max([idle.ratio, *idle.decays.values()]) > 1:
            return None
        feeds_state = not self.decoupled and self._step().state
        return None if self.weight_decay and (feeds_state or idle.ratio == 1) else idle

    def _has_users_methods(self) -> bool:
        """Returns whether a user's subclass may have changed the built-in arithmetic."""
        *bases, _ = type(self).__mro__
        foreign = (base for base in bases if base.__module__.split(".")[0] != _HOME)
        return any(callable(value) for base in foreign for value in vars(base).values())

    def init(self, params: ArrayLike, steps: int | None = None) -> OptimizerState:
        """Returns the state before the first step. A decaying schedule needs all the `steps`."""
        array, step = _floats("params", params), self._step()
        if steps is None and "budget" in step.update.clock.inputs:
            raise InputError(
                "the {schedule} schedule needs the budget: call init(params, steps=N).",
                schedule=self.schedule.name,
            )
        if steps is not None:
            steps = to_whole_number("steps", steps)
        values = {name: np.full_like(array, start) for name, start in step.state.items()}
        values = {} if self._matrix(array, step) else values
        return OptimizerState(0, {**values, **step.carry}, steps)

    def step(
        self, params: ArrayLike, grads: ArrayLike, state: OptimizerState
    ) -> tuple[FloatArray, OptimizerState]:
        """Returns the new parameters and state. The arguments are left as they were."""
        array, step = _floats("params", params), self._step()
        slopes = _floats("grads", grads)
        if slopes.shape != array.shape:
            raise InputError(
                "grads has shape {grads}, but params has {params}.",
                grads=slopes.shape,
                params=array.shape,
            )
        matrix = self._matrix(array, step)
        self._check_state(step, matrix, array, state)
        if matrix:
            return self._step_matrix(step, matrix, array, slopes, state)
        given = state.values, self.step_lr, state.t + 1, state.budget or 1
        moved, values = _stepper()(step, array, slopes, *given)
        return moved, OptimizerState(state.t + 1, values, state.budget)

    def _step_matrix(
        self,
        step: Step,
        matrix: MatrixStep,
        array: FloatArray,
        slopes: FloatArray,
        state: OptimizerState,
    ) -> tuple[FloatArray, OptimizerState]:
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
        """Returns `params` as a race reports them.

        They differ only for textbook Nesterov and for schedule-free.
        """
        array, step = _floats("params", params), self._step()
        matrix = self._matrix(array, step)
        self._check_state(step, matrix, array, state)
        if matrix:
            return array.copy()
        inputs = self._inputs(step, array, state, max(state.t, 1))
        reported: FloatArray = step.position.run_numpy(inputs, array)["param"]
        return reported

    def in_symbols(self) -> str:
        """Returns the step as a line of mathematics, or else the docstring's first line."""
        defined = vars(type(self))
        if "_symbols" not in defined:
            return str(defined.get("__doc__") or say("Your own rule.")).split("\n")[0]
        parts = [say("g is clipped to a norm of clip")] if self.clip else []
        if self.weight_decay and not self.decoupled:
            parts.append("g += λθ")
        elif self.weight_decay and not self._decays_itself:
            parts.append("θ −= ηλθ")
        return ";  ".join([*parts, self._update_in_symbols()])

    def _update_in_symbols(self) -> str:
        """A rule whose settings change its formula overrides this."""
        return translated(self._symbols)

    def with_rate(self, lr: float | None) -> Self:
        """Returns a copy at another rate, or at none."""
        twin = copy.copy(self)
        twin._take({"lr": [lr]})
        return twin

    def with_schedule(self, schedule: Any) -> Self:
        """Returns a copy on another schedule, or a list of them, with the same warm-up."""
        twin, earlier = copy.copy(self), map(schedule_for, self.lists.get("schedule", ()))
        warmups = [each.warmup for each in earlier] or [self.schedule.warmup]
        twin._take(
            {"schedule": schedule_specs(schedule, {"warmup": warmups} if any(warmups) else {})}
        )
        return twin

    def with_lists(self, lists: Mapping[str, Sequence[Any]]) -> Self:
        """Returns a copy with these values for a race to try."""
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
        """Raises an error if a setting has several values."""
        for key in self.lists:
            raise InputError(
                "{rule}'s {key} is a list, which only a race can take.", rule=self.name, key=key
            )

    def _step(self) -> Step:
        """Returns the traced step. It is traced again only after a setting has changed."""
        self.refuse_lists()
        key = (self.setting_values(), self.schedule.setting_values())
        if vars(self).get("_traced_for") != key:
            self._traced, self._traced_for = trace_step(self), key
            vars(self).pop("_matrices", None)
        return self._traced

    def _matrix(self, params: FloatArray, step: Step) -> MatrixStep | None:
        """Returns the step for a whole matrix, if the rule has one for this array.

        An array on its own counts as a hidden layer.
        """
        if not self.takes_matrix(params.shape, True):
            return None
        if params.shape not in (known := vars(self).setdefault("_matrices", {})):
            known[params.shape] = trace_matrix(self, step, params.shape, Target())
        matrix: MatrixStep = known[params.shape]
        return matrix

    def _check_state(
        self, step: Step, matrix: MatrixStep | None, params: FloatArray, state: OptimizerState
    ) -> None:
        if not (isinstance(state, OptimizerState) and _fits(state.values, step, matrix, params)):
            raise InputError(
                "state must come from this {rule}'s init, on the same params.", rule=self.name
            )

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


def _fits(
    values: Mapping[str, Any], step: Step, matrix: MatrixStep | None, params: FloatArray
) -> bool:
    """Returns whether a state's values have the names and the shapes that the step needs."""
    if matrix:
        return values.keys() <= matrix.state.keys()
    if values.keys() != step.names:
        return False
    for name in step.state:
        value = values[name]
        # The attribute is asked first, since np.shape is slow beside a small step.
        if getattr(value, "shape", None) != params.shape and np.shape(value) != params.shape:
            return False
    return True


@cache
def _stepper() -> Callable[..., tuple[FloatArray, dict[str, Any]]]:
    """Returns the compiled step. Kernels lie a layer above, and load only when needed."""
    from gradrace.kernels.stepping import stepped

    return stepped


def checked_rates(given: Any) -> tuple[float, ...]:
    """Returns learning rates, all above 0, from a number, a list or text with commas."""
    subject = say("a learning rate")
    rates = tuple(
        rate if type(rate) is float and 0 < rate < math.inf else to_number(subject, rate)
        for rate in to_list(given)
    )
    if not rates:
        raise InputError("the list of learning rates is empty.")
    if min(rates) <= 0:
        raise InputError("a learning rate must be above 0, not {rate:g}.", rate=min(rates))
    return rates


def _floats(name: str, values: ArrayLike) -> FloatArray:
    """Returns the values as float64, unless they are float32 already."""
    if type(values) is np.ndarray and values.dtype is _FLOAT64:
        return values
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise InputError(
            "{name} must be one array of numbers. Keep a state for each array.", name=name
        )
    return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
