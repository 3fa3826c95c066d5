"""Turns the trace of `update_matrix` into passes that a kernel can run on a matrix of any size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from gradrace.tracing.program import Program
from gradrace.tracing.tensors import MATRIX_OPS, REDUCTIONS
from gradrace.tracing.value import CONDITIONS, Value, variable

# A matrix's two sizes, where 0 stands for the parameter's rows and 1 for its columns.
Sides = tuple[int, ...]
_OF_PARAMETER = 0, 1
# Each product is aᵀb, and this says which of its factors must be transposed to give a and b.
# A Gram matrix has one factor for both.
TRANSPOSED_FACTORS = {
    "gram": (False,),
    "row gram": (True,),
    "matmul": (True, False),
    "transposed matmul": (False, False),
}
_GRAMS = "gram", "row gram"
_PRODUCTS = "transpose", *TRANSPOSED_FACTORS


class Pass(NamedTuple):
    """One operation on whole matrices, which it reads and writes by name."""

    # One of the products, or "map" or "reduce", which run the program on each element.
    op: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    # Those of each matrix that it reads.
    sides: tuple[Sides, ...]
    # A product in bfloat16 has one too, which each of its entries goes through before rounding.
    program: Program | None = None


class Plan(NamedTuple):
    """The passes in order. Equal plans share a kernel, whatever their matrices' sizes."""

    passes: tuple[Pass, ...]
    # Each matrix on the way, and the buffer that holds it. A buffer is reused once it is free.
    buffers: tuple[tuple[str, int], ...]
    # The matrices that are held in bfloat16.
    rough: tuple[str, ...]

    @property
    def buffer_count(self) -> int:
        """Counts two more buffers at the end if there are factors in bfloat16 to pack."""
        return len({buffer for _, buffer in self.buffers}) + (2 if self.rough else 0)


class _NoPlan(Exception):
    """The program does something that only a library's calls can."""


def plan_for(
    program: Program,
    shape: tuple[int, ...],
    arrays: Collection[str],
    held: Mapping[str, Sides] | None = None,
    in_bfloat16: bool = False,
) -> tuple[Plan, dict[str, float]] | None:
    """Returns the plan and the constants that it reads, or None if the program can have none.

    `arrays` names the inputs that are as large as the parameter. All others are single numbers.
    `held` gives the sides of those that are known to be matrices by now, whatever their size.
    Only `in_bfloat16` does it take the program's offer of `rough` arithmetic.
    """
    if len(shape) != 2 or program.switches:
        return None
    sides: dict[str, Sides] = dict.fromkeys(arrays, _OF_PARAMETER) | dict(held or {})
    # State that only some steps assign may still be a plain number when a product meets it.
    unsure = {name for name in arrays if name.startswith("state.")} - set(held or ())
    simplifier = _Simplifier(shape, sides, unsure, in_bfloat16)
    try:
        inputs: dict[str, Any] = {name: simplifier.input(name) for name in program.inputs}
        results = program.run(inputs, simplifier.operate, float)
        if any(simplifier.sides_of(one) != sides.get(name) for name, one in results.items()):
            return None
        passes, rough = _passes(Program.record(results), sides)
    except _NoPlan:
        return None
    passes = _with_maps_joined(passes, rough)
    return Plan(passes, _buffers(passes, arrays), rough), simplifier.constants


class _Simplifier:
    """Rewrites a program in a few kinds of product, with inputs in place of its constants."""

    def __init__(
        self,
        shape: tuple[int, ...],
        arrays: Mapping[str, Sides],
        unsure: Collection[str],
        in_bfloat16: bool,
    ) -> None:
        self.constants: dict[str, float] = {}
        self._shape, self._arrays, self._unsure = shape, arrays, unsure
        self._in_bfloat16 = in_bfloat16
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
        if op == "rough" and self._in_bfloat16:
            return self._element_wise(op, x)
        if op == "rough" or (op == "reshape" and others == tuple(self._shape[at] for at in sides)):
            return x  # type: ignore[no-any-return]
        if op in REDUCTIONS:
            return self._noted(Value(op, (x,)), ())
        if op == "transpose":
            return self._transposed(x)
        if op == "gram":
            return self._gram(x, int(others[0]))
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

    def _gram(self, x: Value, axis: int) -> Value:
        op = "gram" if axis or self._known[id(x)][2] else "row gram"
        return self._noted(Value(op, (x,)), (self.sides_of(x)[axis],) * 2, True)

    def _product(self, op: str, left: Any, right: Any) -> Value:
        sides = _product_sides(op, self.sides_of(left), self.sides_of(right))
        return self._noted(Value(op, (left, right)), sides)

    def _noted(self, value: Value, sides: Sides, is_symmetric: bool = False) -> Value:
        self._known[id(value)] = value, sides, is_symmetric
        return value


def _product_sides(op: str, *factors: Sides) -> Sides:
    if op == "transpose":
        return factors[0][::-1]
    flips = zip(factors, TRANSPOSED_FACTORS[op], strict=True)
    turned = [sides[::-1] if is_transposed else sides for sides, is_transposed in flips]
    if not all(factors) or turned[0][0] != turned[-1][0]:
        raise _NoPlan
    return turned[0][1], turned[-1][1]


def _rough_places(program: Program, arrays: Collection[str]) -> set[int]:
    """Returns the places of the matrices in bfloat16. As in PyTorch, any other matrix ends it."""
    matrices, rough = set[int](), set[int]()
    for place, (op, args, text) in enumerate(program.instructions):
        read = matrices.intersection(args)
        if text in arrays or (read and op not in REDUCTIONS):
            matrices.add(place)
            if op == "rough" or (read and read <= rough and op not in CONDITIONS):
                rough.add(place)
            elif op in _PRODUCTS and read & rough:
                raise _NoPlan
    return rough


def _passes(
    program: Program, arrays: Mapping[str, Sides]
) -> tuple[tuple[Pass, ...], tuple[str, ...]]:
    """Returns a pass for each product and reduction, and for the arithmetic that leads to it.

    It also returns the names of the matrices in bfloat16.
    """
    rough = _rough_places(program, arrays)
    # A matrix is stored if a product reads it, or if it is the last in bfloat16.
    stored = {
        at
        for place, (op, args, _) in enumerate(program.instructions)
        for at in args
        if op in _PRODUCTS or (at in rough and place not in rough)
    }
    sides = dict(arrays)
    passes, values = list[Pass](), list[Value]()

    def add_pass(op: str, reads: tuple[str, ...], writes: Any, part: Program | None) -> None:
        passes.append(Pass(op, reads, tuple(writes), tuple(map(sides.__getitem__, reads)), part))

    def add_arithmetic(op: str, outputs: Mapping[str, Value]) -> Sides:
        part = Program.record(outputs)
        add_pass(op, tuple(name for name in part.inputs if name in sides), outputs, part)
        return passes[-1].sides[0]

    for place, (op, places, text) in enumerate(program.instructions):
        name, args = f"{op} {place}", tuple(values[at] for at in places)
        value = variable(name) if args else variable(text)
        if op in REDUCTIONS:
            add_arithmetic("reduce", {name: args[0]})
        elif op in _PRODUCTS:
            is_rough = place in rough and op != "transpose"
            if op == "row gram" and not is_rough:
                # In full precision, a kernel has only the Gram matrix of the columns.
                add_pass("transpose", (args[0].name,), [turned := f"transpose {place}"], None)
                op, args, sides[turned] = "gram", (variable(turned),), sides[args[0].name][::-1]
            finish = Program.record({name: variable("product")}) if is_rough else None
            add_pass(op, tuple(arg.name for arg in args), [name], finish)
            sides[name] = _product_sides(op, *passes[-1].sides)
        elif args and place in stored:
            sides[name] = add_arithmetic("map", {name: _arithmetic(op, args)})
        elif args:
            value = _arithmetic(op, args)
        values.append(value)
    for own in dict.fromkeys(arrays[name] for name, _ in program.outputs):
        alike = {name: values[place] for name, place in program.outputs if arrays[name] == own}
        add_arithmetic("map", alike)
    names = (f"{program.instructions[place].op} {place}" for place in sorted(rough))
    return tuple(passes), tuple(name for name in names if name in sides)


def _arithmetic(op: str, args: tuple[Value, ...]) -> Value:
    """Returns an element-wise operation. Rounding to bfloat16 is left to the store."""
    return args[0] if op == "rough" else Value(op, args)


def _with_maps_joined(passes: tuple[Pass, ...], rough: Collection[str]) -> tuple[Pass, ...]:
    """Returns the passes with each map inside the product in bfloat16 that only it reads.

    That spares a pass over memory, and a rounding before terms that may cancel.
    """
    readers = Counter(name for each in passes for name in each.reads)
    symmetric, joined = set[str](), list[Pass]()
    for each in passes:
        if each.op in _GRAMS or (each.op == "map" and symmetric.issuperset(each.reads)):
            symmetric.update(each.writes)
        last = joined[-1] if joined else each
        product, result = last.writes[0], each.writes[0]
        if (
            (last.op in TRANSPOSED_FACTORS and last.program)
            and (each.op == "map" and each.program and result in rough)
            and (product in each.reads and readers[product] == 1)
            # Only half of a Gram matrix is worked out.
            and (last.op not in _GRAMS or result in symmetric)
        ):
            others = [at for at, name in enumerate(each.reads) if name != product]
            joined[-1] = Pass(
                last.op,
                last.reads + tuple(each.reads[at] for at in others),
                each.writes,
                last.sides + tuple(each.sides[at] for at in others),
                Program.record(each.program.applied(last.program.replayed())),
            )
        else:
            joined.append(each)
    return tuple(joined)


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
