"""How runs lie side by side in memory.

Python holds an array of (..., parameters, runs). A kernel holds (packs, parameters, lanes), where
a pack is as many runs as fill two vector registers, or one run alone.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradrace.kernels import machine

_ALIGNMENT = 64
FEWEST_IN_A_PACK = 3


def full_lanes(dtype: Any) -> int:
    return 2 * machine.vector_bytes() // int(np.dtype(dtype).itemsize)


def vector_lanes(dtype: Any) -> int:
    """Returns how many numbers fill one vector register."""
    return full_lanes(dtype) // 2


def lanes_for(runs: int, dtype: Any) -> int:
    """Depends on the number of runs alone, so that threads cannot change a result."""
    return 1 if runs < FEWEST_IN_A_PACK else full_lanes(dtype)


def snug_lanes(runs: int, dtype: Any) -> int:
    """Returns few lanes, for kernels that wait on memory and so pay in full for a spare one."""
    return min(1 << (runs - 1).bit_length(), full_lanes(dtype) // 2)


def zeros(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Returns zeros that are aligned to a cache line, with room for a last vector to overhang."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT + 2 * machine.vector_bytes(), np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return np.ndarray(shape, dtype, memory, start)


@dataclass(frozen=True)
class Packing:
    """The runs from `first` up to `stop`, in packs."""

    first: int
    stop: int
    lanes: int

    @property
    def packs(self) -> int:
        return -(-(self.stop - self.first) // self.lanes)

    def pack(self, array: NDArray[Any], dtype: Any = None) -> NDArray[Any]:
        packed = zeros(
            (*array.shape[:-2], self.packs, array.shape[-2], self.lanes), dtype or array.dtype
        )
        self.fill(packed, array)
        return packed

    def fill(self, packed: NDArray[Any], array: NDArray[Any]) -> None:
        """Copies this packing's runs into their lanes. Spare lanes repeat the last run."""
        whole, rest = self._parts(array)
        packed[..., : whole.shape[-3], :, :] = whole
        if count := rest.shape[-1]:
            packed[..., -1, :, :count], packed[..., -1, :, count:] = rest, rest[..., -1:]

    def unpack(self, packed: NDArray[Any], into: NDArray[Any]) -> None:
        whole, rest = self._parts(into)
        whole[:] = packed[..., : whole.shape[-3], :, :]
        rest[:] = packed[..., -1, :, : rest.shape[-1]]

    def _parts(self, array: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Views of the runs that fill whole packs, in a kernel's shape, and of those left over."""
        packs = (self.stop - self.first) // self.lanes
        end = self.first + packs * self.lanes
        whole = array[..., self.first : end].reshape(*array.shape[:-1], packs, self.lanes)
        return whole.swapaxes(-2, -3), array[..., end : self.stop]


def packings(runs: int, lanes: int, most_packs: int) -> list[Packing]:
    """Runs alone stay apart: their vectors overhang, and would read a neighbour's overflow."""
    span = 1 if lanes == 1 else lanes * max(most_packs, 1)
    return [Packing(first, min(first + span, runs), lanes) for first in range(0, runs, span)]
