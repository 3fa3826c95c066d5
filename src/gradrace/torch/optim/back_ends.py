"""Runs a step's arithmetic as one kernel, on the CPU or in Triton."""

import ctypes
import hashlib
import linecache
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradrace.kernels.call import Call, bind
from gradrace.kernels.tensors import CHUNK, update_tensors
from gradrace.kernels.triton_source import BLOCK, triton_source
from gradrace.tracing.program import Program
from gradrace.tracing.tensors import is_largest

MASTER_KEY = "master_param"
HALVES = (torch.float16, torch.bfloat16)


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the type of the state for a parameter of this type."""
    return torch.float32 if dtype in HALVES else dtype


def counter(value: Any) -> Tensor:
    """Returns a number as a tensor on the CPU, where reading it waits for no device."""
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def filled_like(param: Tensor, start: float) -> Tensor:
    """Returns a new state tensor for the parameter, with every real number at `start`."""
    value = complex(start, start) if param.is_complex() else start
    return torch.full_like(param, value, dtype=state_dtype(param.dtype))


@dataclass(frozen=True)
class Job:
    """An element-wise program, and the tensors that a back end is to run it on."""

    element: Program
    # Numbers or, on a device, tensors that hold one.
    coefficients: dict[str, Any]
    # Each column holds one tensor for each parameter. The parameters and gradients come first.
    names: tuple[str, ...]
    columns: list[list[Tensor]]
    # Further inputs, each with a number for each parameter.
    totals: dict[str, Any] = field(default_factory=dict)
    # If true, nothing is stored. Each output is reduced to one number for each parameter.
    reduces: bool = False

    @property
    def kernel_key(self) -> tuple[Program, str, tuple[str, ...], tuple[str, ...]]:
        precision = str(self.columns[0][0].dtype).removeprefix("torch.")
        return self.element, precision, self.names, tuple(self.coefficients)

    def table(self) -> list[list[int]]:
        """Returns a row of the tensors' lengths, and then a row of addresses for each column."""
        addresses = [list(map(Tensor.data_ptr, column)) for column in self.columns]
        return [list(map(Tensor.numel, self.columns[0])), *addresses]


_ELEMENTS_FOR_A_THREAD = 2**16


@cache
def _torch_openmp() -> Any:
    """Returns the call that runs a function on torch's OpenMP threads, if there is one.

    Those threads spin after each operation, so a second pool would compete with them.
    """
    run = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if run:
        run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    return run


def run_on_threads(call: Call, threads: int) -> None:
    """Runs a kernel on so many threads at once, or on fewer if OpenMP grants no more."""
    if threads <= 1:
        call()
    elif parallel := _torch_openmp():
        parallel(call.address, call.record.ctypes.data, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(call, range(threads)))


def run_on_cpu(job: Job) -> dict[str, Any]:
    """Runs the job in a compiled kernel, whose threads take chunks of the tensors in turn."""
    return _CpuCall(job).run(job)


class RepeatedOnCpu:
    """Does what `run_on_cpu` does, for jobs whose tensors keep their sizes from step to step."""

    def __init__(self) -> None:
        self._calls: dict[Program, _CpuCall] = {}

    def __call__(self, job: Job) -> dict[str, Any]:
        if not (call := self._calls.get(job.element)):
            call = self._calls[job.element] = _CpuCall(job)
        return call.run(job)


class _CpuCall:
    """The kernel for a job, bound to arrays that each run fills with its addresses and numbers."""

    def __init__(self, job: Job) -> None:
        self._lengths = np.array(list(map(Tensor.numel, job.columns[0])), np.int64)
        self._chunk_ends = np.append(0, np.cumsum(-(-self._lengths // CHUNK)))
        self._most_threads = int(self._lengths.sum()) // _ELEMENTS_FOR_A_THREAD
        tensors, chunks = len(self._lengths), self._chunk_ends[-1]
        self._table = np.zeros((tensors, 1 + len(job.columns)), np.int64)
        self._totals = np.zeros((tensors, len(job.totals)))
        self._partials = np.zeros((chunks + 1, len(job.element.outputs))) if job.reduces else None
        self._next_chunk = np.zeros(1, np.int64)
        self._coefficients = np.zeros(len(job.coefficients))
        self._total_names = tuple(job.totals)
        self._call = bind(
            update_tensors,
            *job.kernel_key,
            self._total_names,
            totals=self._totals,
            partials=self._partials,
            table=self._table,
            chunk_ends=self._chunk_ends,
            chunks=chunks,
            next_chunk=self._next_chunk,
            coefficients=self._coefficients,
        )

    def run(self, job: Job) -> dict[str, Any]:
        self._table.T[:] = job.table()
        for column, name in enumerate(self._total_names):
            self._totals[:, column] = job.totals[name]
        self._coefficients[:] = list(map(float, job.coefficients.values()))
        self._next_chunk[0] = 0
        run_on_threads(self._call, min(torch.get_num_threads(), self._most_threads))
        if self._partials is None:
            return {}
        starts, has_elements = self._chunk_ends[:-1], self._lengths > 0
        with np.errstate(all="ignore"):
            return {
                name: (np.maximum if is_largest(name) else np.add).reduceat(column, starts)
                * has_elements
                for (name, _), column in zip(job.element.outputs, self._partials.T, strict=True)
            }


@cache
def kernel_for(*key: Any) -> Any:
    """Returns the Triton kernel for a job's `kernel_key`."""
    import triton

    source = triton_source(*key)
    name = f"gradrace_{hashlib.sha256(source.encode()).hexdigest()}"
    # Triton reads a function's source, and finds it here without a file.
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    module: dict[str, Any] = {"__name__": name}
    exec(compile(source, name, "exec"), module)
    return triton.jit(module["kernel"])


def _upload(array: np.ndarray[Any, Any], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@lru_cache(maxsize=64)
def _owners(blocks: tuple[int, ...], device: torch.device, stream: object) -> torch.Tensor:
    """Returns which tensor each block belongs to.

    It is cached for each stream, since only the stream that uploads it is sure to see it whole.
    """
    return _upload(np.repeat(np.arange(len(blocks), dtype=np.int32), blocks), device)


def run_in_triton(job: Job) -> dict[str, Any]:
    """Runs a job that has no reductions as one Triton launch over all of its tensors."""
    param, table = job.columns[0][0], np.array(job.table(), np.int64)
    blocks = -(-table[0] // BLOCK)
    if not blocks.any():
        return {}
    rows = np.vstack([np.cumsum(blocks) - blocks, table]).T
    coefficients = np.array(list(job.coefficients.values())).view(np.int64)
    with torch.cuda.device(param.get_device()):
        stream = torch.cuda.current_stream().cuda_stream if param.is_cuda else None
        owners = _owners(tuple(blocks.tolist()), param.device, stream)
        words = _upload(np.concatenate([coefficients, rows.ravel()]), param.device)
        aligned = not (table[1:] % 16).any()
        kernel_for(*job.kernel_key)[(len(owners),)](words, owners, aligned, enable_fp_fusion=False)
    return {}
