"""A recorded calculation as a flat list of operations that any back end can run."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradrace.tracing.tensors import REDUCTIONS
from gradrace.tracing.value import CONDITIONS, NUMPY_OPS, Operand, Value, as_number, lift, variable
from gradrace.tracing.voigt import voigt_profile

T = TypeVar("T")

# These are recorded as one operation, so that a formula's structure shows. They run as the
# arithmetic that their function records, so no back end needs to know them.
COMPOSITES: dict[str, Callable[..., Value]] = {"voigt": voigt_profile}

_COEFFICIENT = "coefficient"
# On single numbers, Python's arithmetic is many times as fast as NumPy's.
_NUMBER_OPS = NUMPY_OPS | {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}


class Instruction(NamedTuple):
    """One operation. Its arguments are the places of earlier instructions."""

    op: str
    args: tuple[int, ...]
    # An input's name, or a constant in hexadecimal, which keeps -0.0 and NaN comparable.
    text: str


def in_order(outputs: Iterable[Value]) -> list[Value]:
    """Returns every value that the outputs depend on, arguments first, without recursion."""
    ordered: dict[int, Value] = {}
    pending = list(outputs)[::-1]
    while pending:
        missing = [arg for arg in pending[-1].args if id(arg) not in ordered]
        if missing:
            pending.extend(reversed(missing))
        else:
            value = pending.pop()
            ordered.setdefault(id(value), value)
    return list(ordered.values())


@dataclass(frozen=True)
class Program:
    """Equal programs do the same arithmetic, so a program is its own cache key."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[tuple[str, int], ...]

    def __hash__(self) -> int:
        """Hashes only its length and its end, since every kernel's call looks programs up."""
        return hash((len(self.instructions), self.instructions[-3:], len(self.outputs)))

    @classmethod
    def record(cls, outputs: Mapping[str, Operand]) -> Program:
        """Returns the operations behind the named values, with each distinct one listed once."""
        results = {name: as_number(value) for name, value in outputs.items()}
        places: dict[Instruction, int] = {}
        place_of: dict[int, int] = {}
        for value in in_order(results.values()):
            text = float(value).hex() if value.op == "constant" else value.name
            instruction = Instruction(value.op, tuple(place_of[id(a)] for a in value.args), text)
            place_of[id(value)] = places.setdefault(instruction, len(places))
        return cls(tuple(places), tuple((name, place_of[id(v)]) for name, v in results.items()))

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(text for op, _, text in self.instructions if op == "input")

    @property
    def expanded(self) -> Program:
        """The same calculation, with each of the `COMPOSITES` written out."""
        return self._written_out or self

    @cached_property
    def _written_out(self) -> Program | None:
        if not any(step.op in COMPOSITES for step in self.instructions):
            return None

        def operate(op: str, *args: Value) -> Value:
            return COMPOSITES[op](*args) if op in COMPOSITES else Value(op, args)

        return Program.record(self.replayed(operate))

    def run(
        self,
        inputs: Mapping[str, T],
        operate: Callable[..., T],
        constant: Callable[[float], T],
    ) -> dict[str, T]:
        """Runs on any kind of value, given `operate(op, *args)` and a maker of constants."""
        return self.expanded._run(inputs, operate, constant)

    def _run(
        self, inputs: Mapping[str, T], operate: Callable[..., T], constant: Callable[[float], T]
    ) -> dict[str, T]:
        values: list[Any] = []
        for (op, args, text), spent in zip(self.instructions, self.spent_after, strict=True):
            if args:
                values.append(operate(op, *map(values.__getitem__, args)))
            else:
                values.append(inputs[text] if op == "input" else constant(float.fromhex(text)))
            for place in spent:
                values[place] = None
        return {name: values[place] for name, place in self.outputs}

    def run_numpy(self, inputs: Mapping[str, Any], dtype: Any = np.float64) -> dict[str, Any]:
        """Runs on arrays. Overflow gives infinity or NaN without a warning, as in a kernel."""
        with np.errstate(all="ignore"):
            arrays = {name: np.asarray(inputs[name], dtype) for name in self.inputs}
            return self.run(arrays, lambda op, *args: NUMPY_OPS[op](*args), np.dtype(dtype).type)

    @np.errstate(all="ignore")
    def run_numbers(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Runs on single numbers, with the same results as `run_numpy`."""
        return self.run(inputs, lambda op, *args: _NUMBER_OPS[op](*args), float)

    def replayed(
        self, operate: Callable[..., Value] = lambda op, *args: Value(op, args)
    ) -> dict[str, Value]:
        """Returns its outputs as recorded values again, so that it can be rewritten."""
        return self._run({name: variable(name) for name in self.inputs}, operate, lift)

    def applied(self, given: Mapping[str, Value]) -> dict[str, Value]:
        """Returns its outputs as recorded values, with these in place of some inputs."""
        inputs = {name: given[name] if name in given else variable(name) for name in self.inputs}
        return self._run(inputs, lambda op, *args: Value(op, args), lift)

    def only(self, names: Iterable[str]) -> Program:
        """Returns the part of it that gives these outputs."""
        if (key := ("only", *names)) not in self._parts:
            values = self.replayed()
            self._parts[key] = Program.record({name: values[name] for name in key[1:]})
        return self._parts[key]

    def for_step(self, coefficients: Mapping[str, Any]) -> Program:
        """Returns it without unchanged outputs, and without branches that the clock rules out."""
        truths = {name: bool(coefficients[name]) for name in self.switches}
        if (key := tuple(truths.items())) not in self._parts:

            def operate(op: str, *args: Value) -> Value:
                if op == "where" and (name := _switch_of(args[0])) in truths:
                    return args[1] if truths[name] else args[2]
                return Value(op, args)

            values = self.replayed(operate).items()
            self._parts[key] = Program.record(
                {name: one for name, one in values if one.name != name}
            )
        return self._parts[key]

    @cached_property
    def switches(self) -> list[str]:
        """The clock's results that choose between two branches."""
        choices = (value for value in in_order(self.replayed().values()) if value.op == "where")
        return list(dict.fromkeys(filter(None, (_switch_of(value.args[0]) for value in choices))))

    @cached_property
    def _parts(self) -> dict[Any, Program]:
        return {}

    @cached_property
    def spent_after(self) -> list[list[int]]:
        """Values by their last use, so that large temporary arrays are freed early."""
        last_use = {arg: at for at, step in enumerate(self.instructions) for arg in step.args}
        kept = {place for _, place in self.outputs}
        spent: list[list[int]] = [[] for _ in self.instructions]
        for place, at in last_use.items():
            if place not in kept:
                spent[at].append(place)
        return spent


def on_arrays(op: str, *arrays: Any) -> Any:
    """Returns the result of one operation on arrays."""
    if op not in COMPOSITES:
        return NUMPY_OPS[op](*arrays)
    inputs = {str(at): array for at, array in enumerate(arrays)}
    return Program.record({"0": COMPOSITES[op](*map(variable, inputs))}).run_numpy(inputs)["0"]


def _switch_of(condition: Value) -> str:
    """Returns the name of the clock's result that a condition stands for, if there is one."""
    if condition.op != "not_equal" or condition.args[1].known != 0:
        return ""
    return name if (name := condition.args[0].name).startswith(_COEFFICIENT) else ""


def split(
    outputs: Mapping[str, Operand], varying: Collection[str], scalar_outputs: Mapping[str, Operand]
) -> tuple[Program, Program]:
    """Separates what is the same for every parameter from what is not.

    The first program holds all arithmetic that depends on none of the `varying` inputs. It
    gives `scalar_outputs` and the coefficients, which are the second program's other inputs.
    """
    results = {name: as_number(value) for name, value in outputs.items()}
    coefficients: dict[str, Value] = {}
    rewritten: dict[int, Value] = {}
    handed_over: dict[int, Value] = {}

    def hand_over(value: Value) -> Value:
        name = f"{_COEFFICIENT}{len(coefficients)}"
        coefficients[name] = value
        return variable(name) != 0.0 if value.op in CONDITIONS else variable(name)

    def argument(value: Value) -> Value:
        if id(value) in rewritten or value.op == "constant":
            return rewritten.get(id(value), value)
        if id(value) not in handed_over:
            handed_over[id(value)] = hand_over(value)
        return handed_over[id(value)]

    for value in in_order(results.values()):
        if value.op == "input" and value.name in varying:
            rewritten[id(value)] = value
        elif any(id(arg) in rewritten for arg in value.args) or value.op in REDUCTIONS:
            if value.op == "divide" and id(value.args[1]) not in rewritten:
                # One division a step instead of one for each parameter.
                rewritten[id(value)] = argument(value.args[0]) * hand_over(1.0 / value.args[1])
            else:
                rewritten[id(value)] = Value(value.op, tuple(map(argument, value.args)))
    element = Program.record({name: argument(value) for name, value in results.items()})
    return Program.record({**coefficients, **scalar_outputs}), element
