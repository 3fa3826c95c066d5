"""Writes a kernel in LLVM's language from ordinary Python.

Python code that uses a `Builder` runs once, at compile time. Operators on a `Num` and loops over
`k.range` emit instructions, while plain Python loops and `if` unroll and specialise.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

from gradrace.kernels import cache, machine

Term: TypeAlias = "Num | float"

INT = np.dtype(np.int64)
BOOL = np.dtype(np.bool_)
# Every kernel takes its record of arguments and one integer, such as the step.
KERNEL_TYPE = ir.FunctionType(ir.VoidType(), [ir.PointerType(), ir.IntType(64)])

_FLOAT_TYPES = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
_INDEX = ir.IntType(32)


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
        first = self.k.ir.insert_element(empty, self.ir, _INDEX(0))
        everywhere = ir.VectorType(_INDEX, lanes)(None)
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
            self.k.ir.shuffle_vector(self.ir, self.ir, ir.VectorType(_INDEX, half)(list(picked)))
            for picked in (range(half), range(half, self.lanes))
        )
        return (Num(self.k, low, self.dtype, half) + Num(self.k, high, self.dtype, half)).sum()

    def interleaved(self, other: Num) -> tuple[Num, Num]:
        """Returns two vectors that hold the lanes of this one and of the other in turns."""
        turns = [lane + side * self.lanes for lane in range(self.lanes) for side in (0, 1)]
        low, high = (
            self.k.ir.shuffle_vector(self.ir, other.ir, ir.VectorType(_INDEX, self.lanes)(half))
            for half in (turns[: self.lanes], turns[self.lanes :])
        )
        return Num(self.k, low, self.dtype, self.lanes), Num(self.k, high, self.dtype, self.lanes)

    def lane(self, index: int) -> Num:
        return Num(self.k, self.k.ir.extract_element(self.ir, _INDEX(index)), self.dtype)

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


class Pointer:
    """A flat array in a kernel. Offsets count elements, and nothing checks them."""

    def __init__(self, k: Builder, address: Any, dtype: Any) -> None:
        self.k, self.ir, self.dtype = k, address, np.dtype(dtype)

    @classmethod
    def at(cls, address: Num, dtype: Any) -> Pointer:
        return cls(address.k, address.k.ir.inttoptr(address.ir, ir.PointerType()), dtype)

    def view(self, dtype: Any) -> Pointer:
        """Returns the same memory as an array of another type."""
        return Pointer(self.k, self.ir, dtype)

    def __add__(self, offset: Term) -> Pointer:
        index, element = self.k.integer(offset).ir, llvm_type(self.dtype)
        return Pointer(self.k, self.k.ir.gep(self.ir, [index], source_etype=element), self.dtype)

    def load(self, offset: Term, lanes: int) -> Num:
        kind = llvm_type(self.dtype, lanes)
        return Num(self.k, self.k.ir.load((self + offset).ir, align=1, typ=kind), self.dtype, lanes)

    def __getitem__(self, offset: Term) -> Num:
        return self.load(offset, 1)

    def load_where(self, used: Num) -> Num:
        """Touches no memory for the other lanes, which come out as 0."""
        zeros = self.k.constant(0, self.dtype, used.lanes)
        name = f"llvm.masked.load.{suffix(zeros)}.p0"
        value = self.k.call(name, zeros.ir.type, self.ir, _INDEX(1), used.ir, zeros.ir)
        return Num(self.k, value, self.dtype, used.lanes)

    def store_where(self, used: Num | None, value: Num) -> None:
        """Stores the lanes that are used, which without a mask are all."""
        if used is None:
            self[0] = value
            return
        name = f"llvm.masked.store.{suffix(value)}.p0"
        self.k.call(name, None, value.ir, self.ir, _INDEX(1), used.ir)

    def gather(self, offsets: Sequence[Num]) -> Num:
        """Loads one lane from each offset. The processor's own gathers are no faster."""
        if len(offsets) == 1:
            return self[offsets[0]]
        vector = llvm_type(self.dtype, len(offsets))(ir.Undefined)
        for lane, offset in enumerate(offsets):
            vector = self.k.ir.insert_element(vector, self[offset].ir, _INDEX(lane))
        return Num(self.k, vector, self.dtype, len(offsets))

    def scatter(self, offsets: Sequence[Num], value: Num) -> None:
        for offset, lane in zip(offsets, value.each(), strict=True):
            self[offset] = lane

    def __setitem__(self, offset: Term, value: Term) -> None:
        """Stores all the lanes of `value`."""
        number = value if isinstance(value, Num) else self.k.constant(value, self.dtype)
        if number.dtype != self.dtype:
            raise TypeError(f"cannot store {number.dtype} in an array of {self.dtype}")
        self.k.ir.store(number.ir, (self + offset).ir, align=1)

    def load_shared(self, ordering: str = "monotonic") -> Num:
        """Reads a number that another thread may change at any time."""
        kind, size = llvm_type(self.dtype), self.dtype.itemsize
        return Num(self.k, self.k.ir.load_atomic(self.ir, ordering, size, typ=kind), self.dtype)

    def is_set(self) -> Num:
        """Reads a flag that another thread may raise at any time."""
        return self.load_shared() != 0

    def take_ticket(self, ordering: str = "monotonic") -> Num:
        """Adds one to a counter that threads share, and gives its value before."""
        pointer = self.k.ir.inttoptr(
            self.k.ir.ptrtoint(self.ir, llvm_type(INT)), llvm_type(INT).as_pointer()
        )
        return Num(self.k, self.k.ir.atomic_rmw("add", pointer, llvm_type(INT)(1), ordering), INT)

    def prefetch(self, level: int = 2) -> None:
        """Asks for this address to be loaded into the cache's first or second level."""
        for_reading, locality, as_data = _INDEX(0), _INDEX(4 - level), _INDEX(1)
        self.k.call("llvm.prefetch.p0", None, self.ir, for_reading, locality, as_data)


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


class Subroutine(NamedTuple):
    """A function that several kernels call."""

    emit: Callable[..., None]
    static: tuple[Hashable, ...]
    # Each argument's name, whether it is a `Pointer` or a `Num`, and its type of number.
    arguments: tuple[tuple[str, Any, np.dtype[Any]], ...]

    @property
    def symbol(self) -> str:
        name = f"{self.emit.__module__}.{self.emit.__qualname__}"
        return cache.name_for(f"{name} {self[1:]!r} {machine.vector_bytes()}")

    def declared_in(self, module: Any) -> Any:
        types = [
            llvm_type(dtype) if kind is Num else ir.PointerType()
            for _, kind, dtype in self.arguments
        ]
        return ir.Function(module, ir.FunctionType(ir.VoidType(), types), self.symbol)

    def source(self) -> str:
        """Returns its definition in LLVM's language. It may call no other subroutine."""
        k = Builder(self.declared_in(ir.Module()))
        pairs = zip(self.arguments, k.function.args, strict=True)
        self.emit(
            k, *self.static, **{name: kind(k, arg, dtype) for (name, kind, dtype), arg in pairs}
        )
        k.ir.ret_void()
        return str(k.function.module)


class Builder:
    """Emits the body of one function."""

    def __init__(self, function: Any) -> None:
        self.function = function
        # Those that it calls, each with its declaration.
        self.subroutines: dict[Subroutine, Any] = {}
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

    def subroutine(
        self, emit: Callable[..., None], *static: Hashable, **arguments: Pointer | Term
    ) -> None:
        """Calls `emit(k, *static, **arguments)` as a function that all kernels share.

        A plain number among the arguments is passed as an integer.
        """
        given = {
            name: one if isinstance(one, Pointer | Num) else self.integer(one)
            for name, one in arguments.items()
        }
        kinds = tuple((name, type(one), one.dtype) for name, one in given.items())
        called = Subroutine(emit, static, kinds)
        if called not in self.subroutines:
            self.subroutines[called] = called.declared_in(self.function.module)
        self.ir.call(self.subroutines[called], [one.ir for one in given.values()])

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
