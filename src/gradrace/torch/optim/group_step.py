"""One step of one parameter group: its tensors sorted into jobs, and its state kept up."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradrace.torch.optim.back_ends import (
    HALVES,
    MASTER_KEY,
    counter,
    filled_like,
    run_as_tensor_operations,
    state_dtype,
)
from gradrace.torch.optim.plan import Plan, back_end_for

Counts: TypeAlias = tuple[float, ...]


@dataclass(frozen=True)
class GroupStep:
    plan: Plan
    state: Mapping[Tensor, dict[str, Any]]
    # Starting values by the state dict's keys: for each element, and for each whole tensor.
    starts: Mapping[str, float]
    counted: Mapping[str, float]
    # Whether a sparse gradient may skip the places that it leaves out.
    skips_zeros: Callable[[], bool]

    def take(self, params: list[Tensor]) -> None:
        """The parameters are distinct, and each has a gradient."""
        alike: dict[tuple[torch.dtype, Counts], list[Tensor]] = defaultdict(list)
        for param, counts in zip(params, self._counts(params), strict=True):
            alike[param.dtype, counts].append(param)
        for (dtype, counts), own in alike.items():
            keys = [*self.starts, *([MASTER_KEY] if dtype in HALVES else [])]
            grads: list[Any] = [param.grad for param in own]
            columns = [own, grads, *([self._kept(param, key) for param in own] for key in keys)]
            dtypes = [dtype, dtype, *(state_dtype(dtype) for _ in keys)]
            if not dtype.is_complex and are_ordinary(columns, dtypes):
                carry = self.plan.run(back_end_for(own[0].device, dtype), columns, counts)
            else:
                carry = self._take_unusual(own, grads, keys, counts)
            for key, value in zip(self.counted, (counts[0] + 1, *carry), strict=False):
                for param in own:
                    self.state[param][key].fill_(value)
        torch.autograd.graph.increment_version(params)

    def _counts(self, params: list[Tensor]) -> list[Counts]:
        """For each parameter, the steps so far and then the rule's carry."""
        if not (self.counted or self.starts):
            return [(0.0,)] * len(params)
        states = [self.state[param] for param in params]
        if not self.counted:
            first = next(iter(self.starts))
            return [(float(state.get(first) is not None),) for state in states]
        for key, start in self.counted.items():
            for state in states:
                if key not in state:
                    state[key] = counter(start)
        return list(zip(*([float(s[key]) for s in states] for key in self.counted), strict=True))

    def _kept(self, param: Tensor, key: str) -> Tensor:
        state = self.state[param]
        if state.get(key) is None:
            state[key] = (
                param.float() if key == MASTER_KEY else filled_like(param, self.starts[key])
            )
        tensor: Tensor = state[key]
        return tensor

    def _take_unusual(
        self, params: list[Tensor], grads: list[Tensor], keys: list[str], counts: Counts
    ) -> list[float]:
        """For strided, sparse and complex tensors, tensor subclasses and mixed devices."""
        rows: dict[tuple[bool, torch.device], list[list[Tensor]]] = defaultdict(list)
        gathered = []
        for param, grad in zip(params, grads, strict=True):
            for key in keys:
                kept = self.state[param][key]
                self.state[param][key] = laid_out_like(param, kept, state_dtype(param.dtype), key)
            whole = [param, *(self.state[param][key] for key in keys)]
            if grad.is_sparse and self.skips_zeros():
                places = tuple((grad := grad.coalesce()).indices())
                parts = [tensor[places].contiguous() for tensor in whole]
                gathered.append((places, whole, parts))
                row = [parts[0], grad.values().contiguous(), *parts[1:]]
            else:
                row = [param, laid_out_like(param, grad, grad.dtype, "the gradient"), *whole[1:]]
            if param.is_complex():
                row = [torch.view_as_real(tensor.resolve_conj()) for tensor in row]
            plain = set(map(type, row)) <= PLAIN_TYPES and grad.dtype is param.dtype
            rows[plain and fills_its_memory(row[0]), param.device].append(row)
        for (fusable, device), own in rows.items():
            back_end = (
                back_end_for(device, own[0][0].dtype) if fusable else run_as_tensor_operations
            )
            carry = self.plan.run(back_end, list(map(list, zip(*own, strict=True))), counts)
        for places, whole, parts in gathered:
            for tensor, part in zip(whole, parts, strict=True):
                tensor[places] = part
        return carry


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
