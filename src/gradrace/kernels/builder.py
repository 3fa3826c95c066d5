"""Writes a kernel in LLVM's language from ordinary Python.

Python code that uses a `Builder` runs once, at compile time. Operators on a `Num` and loops over
`k.range` emit instructions, while plain Python loops and `if` unroll and specialise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

Term: TypeAlias = "Num | float"

INT = np.dtype(np.int64)
BOOL = np.dtype(np.bool_)
# The type in which LLVM numbers a vector's lanes.
INDEX = ir.IntType(32)
# Every kernel takes its record of arguments and one integer, such as the step.
KERNEL_TYPE = ir.FunctionType(ir.VoidType(), [ir.PointerType(), ir.IntType(64)])

_FLOAT_TYPES = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


def llvm_type(dtype: np.dtype[Any], lanes: int = 1) -> Any:
    if dtype.kind == "f":
        element = _FLOAT_TYPES[dtype.itemsize]
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


class Num:
    """A number in a kernel, or a vector of `lanes` of them. Scalars broadcast; types do not mix."""

    def __init__(self, k: Builder, value: Any, dtype: Any, lanes: int = 1) -> None:
        self.k, self.ir, self.dtype, self.lanes = k, value, np.dtype(dtype), lanes

    def like(self, other: Term) -> Num:
        """Returns `other` with this number's type and lanes."""
        if not isinstance(other, Num):
            return self.k.constant(other, self.dtype, self.lanes)
        if other.dtype != self.dtype:
            raise TypeError(f"cannot mix {self.dtype} and {other.dtype}")
        return other.spread(self.lanes)

    def spread(self, lanes: int) -> Num:
        if lanes == self.lanes:
            return self
        empty = llvm_type(self.dtype, lanes)(ir.Undefined)
        first = self.k.ir.insert_element(empty, self.ir, INDEX(0))
        everywhere = ir.VectorType(INDEX, lanes)(None)
        return Num(self.k, self.k.ir.shuffle_vector(first, empty, everywhere), self.dtype, lanes)

    def astype(self, dtype: Any) -> Num:
        source, target = self.dtype, np.dtype(dtype)
        if source.kind == "f" and target.kind == "f":
            cast = "fpext" if target.itemsize > source.itemsize else "fptrunc"
        elif "f" in (source.kind, target.kind):
            cast = {"f": "fptosi", "i": "sitofp"}.get(source.kind, "uitofp")
        elif target.itemsize < source.itemsize:
            cast = "trunc"
        else:
            cast = "sext" if source.kind == "i" else "zext"
        value = getattr(self.k.ir, cast)(self.ir, llvm_type(target, self.lanes))
        return Num(self.k, value, target, self.lanes)

    def view(self, dtype: Any) -> Num:
        """Returns the same bits as another type, in as many lanes as they fill."""
        target = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // target.itemsize
        return Num(self.k, self.k.ir.bitcast(self.ir, llvm_type(target, lanes)), target, lanes)

    def sum(self) -> Num:
        """Returns the sum over the lanes, added as a tree so that its order is fixed."""
        if self.lanes == 1:
            return self
        if self.lanes == 2:
            return self.lane(0) + self.lane(1)
        half = self.lanes // 2
        low, high = (
            self.k.ir.shuffle_vector(self.ir, self.ir, ir.VectorType(INDEX, half)(list(picked)))
            for picked in (range(half), range(half, self.lanes))
        )
        return (Num(self.k, low, self.dtype, half) + Num(self.k, high, self.dtype, half)).sum()

    def interleaved(self, other: Num) -> tuple[Num, Num]:
        """Returns two vectors that hold the lanes of this one and of the other in turns."""
        turns = [lane + side * self.lanes for lane in range(self.lanes) for side in (0, 1)]
        low, high = (
            self.k.ir.shuffle_vector(self.ir, other.ir, ir.VectorType(INDEX, self.lanes)(half))
            for half in (turns[: self.lanes], turns[self.lanes :])
        )
        return Num(self.k, low, self.dtype, self.lanes), Num(self.k, high, self.dtype, self.lanes)

    def lane(self, index: int) -> Num:
        return Num(self.k, self.k.ir.extract_element(self.ir, INDEX(index)), self.dtype)

    def any(self) -> Num:
        """Returns whether a condition holds in any lane."""
        bits = ir.IntType(self.lanes)
        return Num(
            self.k, self.k.ir.icmp_unsigned("!=", self.k.ir.bitcast(self.ir, bits), bits(0)), BOOL
        )

    def each(self) -> list[Num]:
        return [self.lane(index) for index in range(self.lanes)] if self.lanes > 1 else [self]

    def _binary(self, other: Term, floating: str, signed: str, unsigned: str = "") -> Num:
        a, b = align(self, other)
        name = {"f": floating, "u": unsigned or signed}.get(a.dtype.kind, signed)
        return Num(self.k, getattr(self.k.ir, name)(a.ir, b.ir), a.dtype, a.lanes)

    def _compare(self, other: Term, sign: str) -> Num:
        a, b = align(self, other)
        floating = "fcmp_unordered" if sign == "!=" else "fcmp_ordered"
        name = {"f": floating, "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        return Num(self.k, getattr(self.k.ir, name)(sign, a.ir, b.ir), BOOL, a.lanes)

    def __add__(self, other: Term) -> Num:
        return self._binary(other, "fadd", "add")

    def __sub__(self, other: Term) -> Num:
        return self._binary(other, "fsub", "sub")

    def __rsub__(self, other: Term) -> Num:
        return self.like(other) - self

    def __mul__(self, other: Term) -> Num:
        return self._binary(other, "fmul", "mul")

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Term) -> Num:
        return self._binary(other, "fdiv", "")

    def __rtruediv__(self, other: Term) -> Num:
        return self.like(other) / self

    def __floordiv__(self, other: Term) -> Num:
        """Divides integers. Like `%`, it is only for those that are not negative."""
        return self._binary(other, "", "udiv")

    def __mod__(self, other: Term) -> Num:
        return self._binary(other, "", "urem")

    def __and__(self, other: Term) -> Num:
        return self._binary(other, "", "and_")

    def __or__(self, other: Term) -> Num:
        return self._binary(other, "", "or_")

    def __xor__(self, other: Term) -> Num:
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Term) -> Num:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Term) -> Num:
        return self._binary(other, "", "ashr", "lshr")

    def __invert__(self) -> Num:
        return self ^ True

    def __neg__(self) -> Num:
        return self * -1

    def __lt__(self, other: Term) -> Num:
        return self._compare(other, "<")

    def __le__(self, other: Term) -> Num:
        return self._compare(other, "<=")

    def __gt__(self, other: Term) -> Num:
        return self._compare(other, ">")

    def __ge__(self, other: Term) -> Num:
        return self._compare(other, ">=")

    def __eq__(self, other: Term) -> Num:  # type: ignore[override]
        return self._compare(other, "==")

    def __ne__(self, other: Term) -> Num:  # type: ignore[override]
        return self._compare(other, "!=")

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known at compile time: use k.when or select")


def suffix(x: Num) -> str:
    """Returns the suffix by which an intrinsic's name spells this type."""
    lanes, kind = f"v{x.lanes}" if x.lanes > 1 else "", "f" if x.dtype.kind == "f" else "i"
    return f"{lanes}{kind}{8 * x.dtype.itemsize}"


def align(*terms: Term) -> list[Num]:
    """Returns the terms with one type, and with the most lanes that any of them has."""
    widest = max((term for term in terms if isinstance(term, Num)), key=lambda term: term.lanes)
    return [widest.like(term) for term in terms]


def select(condition: Num, if_true: Term, if_false: Term) -> Num:
    a, b = align(if_true, if_false)
    a, b = (branch.spread(max(branch.lanes, condition.lanes)) for branch in (a, b))
    return Num(a.k, a.k.ir.select(condition.ir, a.ir, b.ir), a.dtype, a.lanes)


class Variable:
    """A number that a kernel's loops can change. It ends up in a register."""

    def __init__(self, initial: Num) -> None:
        self._initial = initial
        with initial.k.ir.goto_entry_block():
            self._slot = initial.k.ir.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Num:
        first = self._initial
        return Num(first.k, first.k.ir.load(self._slot), first.dtype, first.lanes)

    @value.setter
    def value(self, new: Term) -> None:
        self._initial.k.ir.store(self._initial.like(new).ir, self._slot)


class Builder:
    """Emits the body of one function."""

    def __init__(self, function: Any) -> None:
        self.function = function
        # The subroutines that it calls, each with its declaration.
        self.subroutines: dict[Any, Any] = {}
        self.ir = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        self.ir.branch(body)
        self.ir.position_at_end(body)

    def constant(self, number: float, dtype: Any, lanes: int = 1) -> Num:
        kind = np.dtype(dtype)
        with np.errstate(over="ignore"):
            value = float(kind.type(number)) if kind.kind == "f" else int(number)
        return Num(self, llvm_type(kind)(value), kind).spread(lanes)

    def ramp(self, lanes: int) -> Num:
        """Returns a vector that holds 0, 1, 2 and so on."""
        return Num(self, llvm_type(INT, lanes)(list(range(lanes))), INT, lanes)

    def integer(self, term: Term) -> Num:
        return term.astype(INT) if isinstance(term, Num) else self.constant(term, INT)

    def call(self, name: str, returns: Any, *args: Any) -> Any:
        """Calls an LLVM intrinsic or a function of the C library."""
        module = self.function.module
        if name not in module.globals:
            kind = ir.FunctionType(returns or ir.VoidType(), [arg.type for arg in args])
            function = ir.Function(module, kind, name)
            if returns and not name.startswith("llvm."):
                # Nothing reads errno, so a call whose result is unused may be dropped.
                function.attributes.add("readnone")
        return self.ir.call(module.globals[name], args)

    def when(self, condition: Num) -> AbstractContextManager[Any]:
        block: AbstractContextManager[Any] = self.ir.if_then(condition.ir)
        return block

    def return_if(self, condition: Num) -> None:
        with self.when(condition):
            self.ir.ret_void()

    @contextmanager
    def repeat_while(self, condition: Callable[[], Num]) -> Iterator[None]:
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition().ir, body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(after)

    def range(self, start: Term, stop: Term, step: Term = 1) -> Iterator[Num]:
        """Emits a loop. The Python body runs once, with the counter as a `Num`."""
        counter = Variable(self.integer(start))
        with self.repeat_while(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def switch(self, choice: Num, count: int) -> Iterator[int]:
        """Emits a case for each number below `count`. The kernel runs only the chosen one."""
        after = self.function.append_basic_block()
        jump = self.ir.switch(choice.ir, after)
        for case in range(count):
            self.ir.position_at_end(self.function.append_basic_block())
            jump.add_case(choice.ir.type(case), self.ir.block)
            yield case
            self.ir.branch(after)
        self.ir.position_at_end(after)

    def vectors(self, count: Num, width: int) -> Iterator[tuple[Num, Num | None]]:
        """Covers `count` items with vectors. It yields each start, and for the last one a mask."""
        for start in self.range(0, count - (width - 1), width):
            yield start, None
        with self.when((rest := count % width) > 0):
            yield count - rest, self.ramp(width) < rest

    def chunks(self, count: Num, *widths: int) -> Iterator[tuple[Num, int]]:
        """Covers `count` items with the widest chunks that fit: (start, width) for each loop."""
        start = self.integer(0)
        for width in widths:
            for index in self.range(start, count - (width - 1), width):
                yield index, width
            start = count - (count - start) % width
