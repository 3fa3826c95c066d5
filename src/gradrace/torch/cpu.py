"""Runs a job as one compiled kernel on the CPU."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch

from gradrace.kernels.call import bind
from gradrace.kernels.tensors import CHUNK, update_tensors
from gradrace.torch.job import Job

_ELEMENTS_FOR_A_THREAD = 2**16


@cache
def _torch_openmp() -> Any:
    """torch's own threads spin after each operation, so a second pool would fight them."""
    run = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if run:
        run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    return run


def run_on_cpu(job: Job) -> None:
    table = np.array(job.table(), np.int64)
    chunk_ends = np.append(0, np.cumsum(-(-table[0] // CHUNK)))
    call = bind(
        update_tensors,
        *job.kernel_key,
        table=table.T.copy(),
        chunk_ends=chunk_ends,
        chunks=chunk_ends[-1],
        next_chunk=np.zeros(1, np.int64),
        coefficients=np.array(list(job.coefficients.values())),
    )
    threads = min(torch.get_num_threads(), int(table[0].sum()) // _ELEMENTS_FOR_A_THREAD)
    if threads <= 1:
        call()
    elif parallel := _torch_openmp():
        parallel(call.address, call.record.ctypes.data, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(call, range(threads)))
