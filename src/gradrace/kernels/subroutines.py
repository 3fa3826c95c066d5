"""Functions that several kernels call, which are compiled once for all of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from gradrace.kernels import cache, machine
from gradrace.kernels.builder import Builder, Num, Term, llvm_type
from gradrace.kernels.pointers import Pointer


class Subroutine(NamedTuple):
    """The Python function that emits one, with the values and the types that are compiled in."""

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


def call_subroutine(
    k: Builder, emit: Callable[..., None], *static: Hashable, **arguments: Pointer | Term
) -> None:
    """Calls `emit(k, *static, **arguments)` as a function that all kernels share.

    A plain number among the arguments is passed as an integer.
    """
    given = {
        name: one if isinstance(one, Pointer | Num) else k.integer(one)
        for name, one in arguments.items()
    }
    kinds = tuple((name, type(one), one.dtype) for name, one in given.items())
    called = Subroutine(emit, static, kinds)
    if called not in k.subroutines:
        k.subroutines[called] = called.declared_in(k.function.module)
    k.ir.call(k.subroutines[called], [one.ir for one in given.values()])
