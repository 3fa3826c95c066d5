"""Arrays in a kernel: loads, stores, and the counters that threads share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from gradrace.kernels.builder import INDEX, INT, Builder, Num, Term, llvm_type, suffix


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
        value = self.k.call(name, zeros.ir.type, self.ir, INDEX(1), used.ir, zeros.ir)
        return Num(self.k, value, self.dtype, used.lanes)

    def store_where(self, used: Num | None, value: Num) -> None:
        """Stores the lanes that are used, which without a mask are all."""
        if used is None:
            self[0] = value
            return
        name = f"llvm.masked.store.{suffix(value)}.p0"
        self.k.call(name, None, value.ir, self.ir, INDEX(1), used.ir)

    def gather(self, offsets: Sequence[Num]) -> Num:
        """Loads one lane from each offset. The processor's own gathers are no faster."""
        if len(offsets) == 1:
            return self[offsets[0]]
        vector = llvm_type(self.dtype, len(offsets))(ir.Undefined)
        for lane, offset in enumerate(offsets):
            vector = self.k.ir.insert_element(vector, self[offset].ir, INDEX(lane))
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
        for_reading, locality, as_data = INDEX(0), INDEX(4 - level), INDEX(1)
        self.k.call("llvm.prefetch.p0", None, self.ir, for_reading, locality, as_data)
