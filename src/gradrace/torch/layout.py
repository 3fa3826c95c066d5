"""Makes sure that a kernel, which sees only addresses, can trust the tensors it is given."""

from operator import attrgetter

import torch
from torch import Tensor

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})

_shape, _dtype, _device, _is_cpu = map(attrgetter, ("shape", "dtype", "device", "is_cpu"))


def are_ordinary(columns: list[list[Tensor]], dtypes: list[torch.dtype]) -> bool:
    """The usual case, checked column by column because that is quick for many small tensors."""
    shapes, device = list(map(_shape, columns[0])), columns[0][0].device
    return all(
        set(map(type, column)) <= PLAIN_TYPES
        and set(map(_dtype, column)) == {dtype}
        and (all(map(_is_cpu, column)) if column[0].is_cpu else len(set(map(_device, column))) == 1)
        and column[0].device == device
        and (column is columns[0] or list(map(_shape, column)) == shapes)
        and all(map(Tensor.is_contiguous, column))
        for column, dtype in zip(columns, dtypes, strict=True)
    )


def laid_out_like(param: Tensor, tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """The tensor, or a copy whose elements lie in memory as the parameter's do."""
    if tensor.shape != param.shape:
        raise RuntimeError(
            f"{name} has shape {tuple(tensor.shape)}, but its parameter has {tuple(param.shape)}."
        )
    if (
        (tensor.dtype, tensor.device) == (dtype, param.device)
        and tensor.layout is torch.strided
        and (tensor.stride() == param.stride() or not fills_its_memory(param))
    ):
        return tensor
    return torch.empty_like(param, dtype=dtype).copy_(tensor.to_dense())


def fills_its_memory(tensor: Tensor) -> bool:
    """Whether it has neither gaps nor overlaps, in whatever order its dimensions are stored."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()
