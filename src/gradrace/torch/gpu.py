"""Runs a job as one Triton kernel, with no wait for the device."""

import hashlib
import linecache
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from gradrace.kernels.triton_source import BLOCK, triton_source
from gradrace.torch.job import Job


@cache
def kernel_for(*key: Any) -> Any:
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
    """Kept for each stream, since only the stream that uploads it is sure to see it whole."""
    return _upload(np.repeat(np.arange(len(blocks), dtype=np.int32), blocks), device)


def run_in_triton(job: Job) -> None:
    param, table = job.columns[0][0], np.array(job.table(), np.int64)
    blocks = -(-table[0] // BLOCK)
    if not blocks.any():
        return
    rows = np.vstack([np.cumsum(blocks) - blocks, table]).T
    coefficients = np.array(list(job.coefficients.values())).view(np.int64)
    with torch.cuda.device(param.get_device()):
        stream = torch.cuda.current_stream().cuda_stream if param.is_cuda else None
        owners = _owners(tuple(blocks.tolist()), param.device, stream)
        words = _upload(np.concatenate([coefficients, rows.ravel()]), param.device)
        aligned = not (table[1:] % 16).any()
        kernel_for(*job.kernel_key)[(len(owners),)](words, owners, aligned, enable_fp_fusion=False)
