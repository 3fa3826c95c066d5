"""Binds a kernel to its arguments, compiling it the first time that their types are seen."""

import ctypes
import json
import struct
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from gradrace.kernels import cache, machine
from gradrace.kernels.builder import INT, KERNEL_TYPE, Builder, Num, Term
from gradrace.kernels.pointers import Pointer
from gradrace.kernels.subroutines import Subroutine

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_addresses: dict[Hashable, int] = {}
_compiling = threading.Lock()


@dataclass(frozen=True)
class Call:
    """A kernel with its arguments. Python or another kernel can call it with one integer."""

    address: int
    record: NDArray[np.int64]
    arguments: Mapping[str, Any]  # Keeps alive the arrays that the record points to.

    def __call__(self, index: int = 0) -> None:
        """Runs without the interpreter lock."""
        self._entry(index)

    def assign(self, values: Mapping[str, Any]) -> None:
        """Gives new values to the arguments of these names, also inside dicts, without binding.

        An array is overwritten in place. A name that the kernel does not take is passed over.
        """
        for name, storage in self._storage:
            if name in values:
                storage[...] = values[name]

    @cached_property
    def _storage(self) -> list[tuple[str, NDArray[Any]]]:
        return list(_storage_of(self.arguments, self.record, []))

    @cached_property
    def _entry(self) -> Callable[[int], None]:
        return partial(_ENTRY(self.address), self.record.ctypes.data)


Callee = Callable[[Term], None]


def bind(kernel: Callable[..., None], *static: Hashable, **arguments: Any) -> Call:
    """Prepares `kernel(k, index, *static, **arguments)`.

    Static values are compiled in. The others are read at run time, and reach the kernel as a
    `Pointer` for an array, a `Num` for a number, a `Callee` for a `Call`, or a dict of these.
    """
    record: list[int] = []
    types = _flatten(arguments, record)
    key = (kernel, static, types, machine.vector_bytes())
    with _compiling:
        if key not in _addresses:
            name = cache.name_for(f"{kernel.__module__}.{kernel.__qualname__} {key[1:]!r}")
            _addresses[key] = _linked(name, cache.fetch(name, partial(_compiled, name, *key[:3])))
    return Call(_addresses[key], np.array(record, np.int64), arguments)


def _flatten(arguments: Mapping[str, Any], record: list[int]) -> tuple[tuple[str, Any], ...]:
    """Appends each value's words to the record, and gives their names and types."""
    types = list[tuple[str, Any]]()
    for name, value in arguments.items():
        kind: Any = "integer"
        if isinstance(value, np.ndarray):
            kind = value.dtype.str
            record.append(value.ctypes.data)
        elif value is None:
            kind = None
        elif isinstance(value, float):
            kind = "real"
            record += struct.unpack("q", struct.pack("d", value))
        elif isinstance(value, dict):
            kind = _flatten(value, record)
        elif isinstance(value, Call):
            kind = "call"
            record += [value.address, value.record.ctypes.data]
        else:
            record.append(int(value))
        types.append((name, kind))
    return tuple(types)


def _storage_of(
    arguments: Mapping[str, Any], record: NDArray[np.int64], passed: list[int]
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yields the name of each array or number, with the memory that the kernel reads it from."""
    for name, value in arguments.items():
        if isinstance(value, dict):
            yield from _storage_of(value, record, passed)
            continue
        word = record[len(passed) :][:1]
        ((_, kind),) = _flatten({name: value}, passed)
        if isinstance(value, np.ndarray):
            yield name, value
        elif kind in ("integer", "real"):
            yield name, word.view(np.float64) if kind == "real" else word


def _source(
    name: str, kernel: Callable[..., None], static: tuple[Any, ...], types: Any
) -> tuple[str, list[Subroutine]]:
    """Returns the kernel in LLVM's language, and the subroutines that it calls."""
    k = Builder(ir.Function(ir.Module(), KERNEL_TYPE, name))
    record, index = k.function.args
    words = Pointer(k, record, INT)
    arguments = _unpack(k, types, (words[place] for place in range(2**31)))
    kernel(k, Num(k, index, INT), *static, **arguments)
    k.ir.ret_void()
    return str(k.function.module), list(k.subroutines)


def _compiled(name: str, *definition: Any) -> bytes:
    """Returns the object code of the kernel's subroutines and then its own, each under its name."""
    source, called = _source(name, *definition)
    codes = {each.symbol: cache.fetch(each.symbol, partial(_subroutine, each)) for each in called}
    codes[name] = machine.compile_module(source)
    return json.dumps({symbol: code.hex() for symbol, code in codes.items()}).encode()


def _subroutine(called: Subroutine) -> bytes:
    return machine.compile_module(called.source())


def _linked(name: str, compiled: bytes) -> int:
    """Loads whatever of a kernel's code this process lacks, and returns the kernel's address."""
    for symbol, code in json.loads(compiled).items():
        if symbol == name or symbol not in _addresses:
            _addresses[symbol] = machine.load(bytes.fromhex(code), symbol)
    return _addresses[name]


def _unpack(k: Builder, kind: Any, words: Iterator[Num]) -> Any:
    if kind is None:
        return None
    if isinstance(kind, tuple):
        return {name: _unpack(k, item, words) for name, item in kind}
    if kind == "integer":
        return next(words)
    if kind == "real":
        return next(words).view(np.float64)
    if kind == "call":
        function = k.ir.inttoptr(next(words).ir, KERNEL_TYPE.as_pointer())
        record = Pointer.at(next(words), INT)
        return lambda index: k.ir.call(function, [record.ir, k.integer(index).ir])
    return Pointer.at(next(words), kind)
