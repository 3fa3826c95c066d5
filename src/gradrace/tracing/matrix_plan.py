"""Turns the trace of `update_matrix` into passes that a kernel can run on a matrix of any size."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from gradrace.tracing.program import Program
from gradrace.tracing.tensors import MATRIX_OPS, REDUCTIONS
from gradrace.tracing.value import Value, variable

# A matrix's two sizes, where 0 stands for the parameter's rows and 1 for its columns.
Sides = tuple[int, ...]
_OF_PARAMETER = 0, 1
_PRODUCTS = "gram", "transpose", "matmul", "transposed matmul"


class Pass(NamedTuple):
    """One operation on whole matrices, which it reads and writes by name."""

    # "gram" is xᵀx, and "transposed matmul" is xᵀy. "map" and "reduce" run the program.
    op: Literal["map", "reduce", "gram", "transpose", "matmul", "transposed matmul"]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    # Those of each matrix that it reads.
    sides: tuple[Sides, ...]
    program: Program | None = None


class Plan(NamedTuple):
    """The passes in order. Equal plans share a kernel, whatever their matrices' sizes."""

    passes: tuple[Pass, ...]
    # Each matrix on the way, and the buffer that holds it. A buffer is reused once it is free.
    buffers: tuple[tuple[str, int], ...]


class _NoPlan(Exception):
    """The program does something that only a library's calls can."""


def plan_for(
    program: Program,
    shape: tuple[int, ...],
    arrays: Collection[str],
    held: Mapping[str, Sides] | None = None,
) -> tuple[Plan, dict[str, float]] | None:
    """Returns the plan and the constants that it reads, or None if the program can have none.

    `arrays` names the inputs that are as large as the parameter. All others are single numbers.
    `held` gives the sides of those that are known to be matrices by now, whatever their size.
    """
    if len(shape) != 2 or program.switches:
        return None
    sides: dict[str, Sides] = dict.fromkeys(arrays, _OF_PARAMETER) | dict(held or {})
    # State that only some steps assign may still be a plain number when a product meets it.
    unsure = {name for name in arrays if name.startswith("state.")} - set(held or ())
    simplifier = _Simplifier(shape, sides, unsure)
    try:
        inputs: dict[str, Any] = {name: simplifier.input(name) for name in program.inputs}
        results = program.run(inputs, simplifier.operate, float)
        if any(simplifier.sides_of(one) != sides.get(name) for name, one in results.items()):
            return None
    except _NoPlan:
        return None
    passes = _passes(Program.record(results), sides)
    return Plan(passes, _buffers(passes, arrays)), simplifier.constants


class _Simplifier:
    """Rewrites a program in a few kinds of product, with inputs in place of its constants."""

    def __init__(
        self, shape: tuple[int, ...], arrays: Mapping[str, Sides], unsure: Collection[str]
    ) -> None:
        self.constants: dict[str, float] = {}
        self._shape, self._arrays, self._unsure = shape, arrays, unsure
        self._known: dict[int, tuple[Value, Sides, bool]] = {}

    def input(self, name: str) -> Value:
        return self._noted(variable(name), self._arrays.get(name, ()))

    def sides_of(self, value: Any) -> Sides:
        return self._known[id(value)][1] if isinstance(value, Value) else ()

    def operate(self, op: str, x: Any, *others: Any) -> Value:
        if op not in MATRIX_OPS | REDUCTIONS:
            return self._element_wise(op, x, *others)
        sides = self.sides_of(x)
        if not sides or any(one.name in self._unsure for one in (x, *others) if self.sides_of(one)):
            raise _NoPlan
        if op == "rough" or (op == "reshape" and others == tuple(self._shape[at] for at in sides)):
            return x  # type: ignore[no-any-return]
        if op in REDUCTIONS:
            return self._noted(Value(op, (x,)), ())
        if op == "transpose":
            return self._transposed(x)
        if op == "gram":
            columns = x if others[0] else self._transposed(x)
            return self._noted(Value(op, (columns,)), (sides[int(others[0])],) * 2, True)
        if op == "matmul" or (op == "along" and others[1]):
            return self._product("matmul", x, others[0])
        if op == "along":
            return self._product("transposed matmul", others[0], x)
        raise _NoPlan

    def _element_wise(self, op: str, *args: Any) -> Value:
        matrices = [arg for arg in args if self.sides_of(arg)]
        if len(set(map(self.sides_of, matrices))) > 1:
            raise _NoPlan
        value = Value(op, tuple(map(self._as_value, args)))
        sides = self.sides_of(matrices[0]) if matrices else ()
        return self._noted(value, sides, all(self._known[id(each)][2] for each in matrices))

    def _as_value(self, arg: Any) -> Value:
        if isinstance(arg, Value):
            return arg
        self.constants[name := f"constant{len(self.constants)}"] = arg
        return self.input(name)

    def _transposed(self, x: Value) -> Value:
        _, sides, is_symmetric = self._known[id(x)]
        return x if is_symmetric else self._noted(Value("transpose", (x,)), sides[::-1])

    def _product(self, op: str, left: Any, right: Any) -> Value:
        sides = _product_sides(op, self.sides_of(left), self.sides_of(right))
        return self._noted(Value(op, (left, right)), sides)

    def _noted(self, value: Value, sides: Sides, is_symmetric: bool = False) -> Value:
        self._known[id(value)] = value, sides, is_symmetric
        return value


def _product_sides(op: str, left: Sides, right: Sides = ()) -> Sides:
    if op in ("gram", "transpose"):
        return left[1], left[1] if op == "gram" else left[0]
    left = left if op == "matmul" else left[::-1]
    if not (left and right) or left[1] != right[0]:
        raise _NoPlan
    return left[0], right[1]


def _passes(program: Program, arrays: Mapping[str, Sides]) -> tuple[Pass, ...]:
    """Returns a pass for each product and reduction, and for the arithmetic that leads to it."""
    operands = {at for op, args, _ in program.instructions if op in _PRODUCTS for at in args}
    sides = dict(arrays)
    passes, values = list[Pass](), list[Value]()

    def add_arithmetic(op: Any, outputs: Mapping[str, Value]) -> Sides:
        part = Program.record(outputs)
        reads = tuple(name for name in part.inputs if name in sides)
        passes.append(Pass(op, reads, tuple(outputs), tuple(map(sides.__getitem__, reads)), part))
        return sides[reads[0]]

    for place, (op, places, text) in enumerate(program.instructions):
        name, args = f"{op} {place}", tuple(values[at] for at in places)
        value = variable(name) if args else variable(text)
        if op in REDUCTIONS:
            add_arithmetic("reduce", {name: args[0]})
        elif op in _PRODUCTS:
            reads = tuple(arg.name for arg in args)
            passes.append(Pass(op, reads, (name,), tuple(map(sides.__getitem__, reads))))  # type: ignore[arg-type]
            sides[name] = _product_sides(op, *passes[-1].sides)
        elif args and place in operands:
            sides[name] = add_arithmetic("map", {name: Value(op, args)})
        elif args:
            value = Value(op, args)
        values.append(value)
    for own in dict.fromkeys(arrays[name] for name, _ in program.outputs):
        alike = {name: values[place] for name, place in program.outputs if arrays[name] == own}
        add_arithmetic("map", alike)
    return tuple(passes)


def _buffers(passes: tuple[Pass, ...], arrays: Collection[str]) -> tuple[tuple[str, int], ...]:
    """Returns a buffer for each matrix on the way. Few buffers stay in the processor's cache."""
    last_read = {name: at for at, each in enumerate(passes) for name in each.reads}
    buffers: dict[str, int] = {}
    for at, each in enumerate(passes):
        for name in each.writes if each.op != "reduce" else ():
            if name not in arrays:
                busy = {buffer for held, buffer in buffers.items() if last_read[held] >= at}
                buffers[name] = min(set(range(len(busy) + 1)) - busy)
    return tuple(buffers.items())
