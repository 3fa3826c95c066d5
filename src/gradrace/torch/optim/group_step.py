"""One step of one parameter group: its tensors sorted into batches, and its state kept up."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradrace.kernels.tensors import MASTER
from gradrace.torch.optim.back_ends import (
    HALVES,
    MASTER_KEY,
    counter,
    filled_like,
    state_dtype,
)
from gradrace.torch.optim.matrices import step_matrices
from gradrace.torch.optim.operations import run_as_tensor_operations
from gradrace.torch.optim.plan import BackEnd, Batch, Plan, back_end_for, column_names

Counts: TypeAlias = tuple[float, ...]


@dataclass(frozen=True)
class GroupStep:
    plan: Plan
    group: dict[str, Any]
    state: Mapping[Tensor, dict[str, Any]]
    # The state dict's keys, where they differ from the rule's own names.
    keys: Mapping[str, str]
    counts_steps: bool
    # Whether a sparse gradient may skip the places that it leaves out.
    skips_zeros: Callable[[], bool]
    # The shape in which the rule is to see a parameter.
    shape_of: Callable[[Tensor], tuple[int, ...]]

    @cached_property
    def starts(self) -> dict[str, float]:
        return {self.keys.get(name, name): start for name, start in self.plan.step.state.items()}

    @cached_property
    def counted(self) -> dict[str, float]:
        return {"step": 0.0, **self.plan.clock_carry} if self.counts_steps else {}

    def batches(self, params: list[Tensor]) -> list[Batch]:
        """The parameters are distinct, and each has a gradient."""
        rule, hidden, batches = self.plan.traced().rule, self.group.get("hidden", True), []
        sees_matrices = hasattr(rule, "update_matrix")
        alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        for param, counts in zip(params, self._counts(params), strict=True):
            shape = self.shape_of(param) if sees_matrices and param.numel() else ()
            is_matrix = shape and rule.takes_matrix(shape, hidden)
            alike[param.dtype, counts, (shape, param.device) if is_matrix else None].append(param)
        for (dtype, counts, matrix), same in alike.items():
            finish = partial(self._count, same, counts)
            if matrix:
                batches.append(self._of_matrices(same, counts, matrix[0], finish))
                continue
            keys = [*self.starts, *([MASTER_KEY] if dtype in HALVES else [])]
            grads: list[Any] = [param.grad for param in same]
            columns = [same, grads, *([self._kept(param, key) for param in same] for key in keys)]
            dtypes = [dtype, dtype, *(state_dtype(dtype) for _ in keys)]
            if not dtype.is_complex and are_ordinary(columns, dtypes):
                batches.append(
                    self._batch(back_end_for(same[0].device, dtype), columns, counts, finish)
                )
            else:
                batches += self._of_unusual(same, grads, keys, counts)
        return batches

    def _batch(
        self, back_end: BackEnd, columns: list[list[Tensor]], counts: Counts, finish: Any
    ) -> Batch:
        named = dict(zip(column_names(self.plan.step, columns[0][0].dtype), columns, strict=True))
        return Batch(self.plan, back_end, named, counts, self.group, finish)

    def _counts(self, params: list[Tensor]) -> list[Counts]:
        """For each parameter, the steps so far and then the clock's carry."""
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
        counters = ([state[key] for state in states] for key in self.counted)
        columns = (
            map(Tensor.item, each) if _are_few(params) else torch.stack(each).tolist()
            for each in counters
        )
        return list(zip(*columns, strict=True))

    def _count(self, params: list[Tensor], counts: Counts, carry: list[float]) -> None:
        for key, value in zip(self.counted, (counts[0] + 1, *carry), strict=False):
            counters = [self.state[param][key] for param in params]
            if _are_few(params):
                for each in counters:
                    each.fill_(value)
            else:
                torch._foreach_copy_(counters, [counter(value)] * len(params))
        torch.autograd.graph.increment_version(params)

    def _of_matrices(
        self, params: list[Tensor], counts: Counts, shape: tuple[int, ...], finish: Any
    ) -> Batch:
        if params[0].is_complex():
            raise RuntimeError(f"{self.plan.kind.name} does not support complex matrices")
        grads: list[Any] = [param.grad for param in params]
        if any(grad.is_sparse for grad in grads):
            self.skips_zeros()
            grads = [grad.to_dense() for grad in grads]
        columns = {"param": params, "grad": grads}
        if params[0].dtype in HALVES:
            columns[MASTER] = [self._kept(param, MASTER_KEY) for param in params]
        step = self.plan.traced().matrix(shape)
        keys = {f"state.{name}": self.keys.get(name, name) for name in step.state}
        states, clock = (
            [self.state[param] for param in params],
            self.plan.tick(step.staged.clock, params[0].dtype, counts),
        )
        instead = partial(step_matrices, step, shape, columns, states, keys, clock)
        return Batch(
            self.plan, run_as_tensor_operations, columns, counts, self.group, finish, instead
        )

    def _kept(self, param: Tensor, key: str) -> Tensor:
        state = self.state[param]
        if state.get(key) is None:
            state[key] = (
                param.float() if key == MASTER_KEY else filled_like(param, self.starts[key])
            )
        tensor: Tensor = state[key]
        return tensor

    def _of_unusual(
        self, params: list[Tensor], grads: list[Tensor], keys: list[str], counts: Counts
    ) -> list[Batch]:
        """For strided, sparse and complex tensors, tensor subclasses and mixed devices."""
        rows: dict[tuple[bool, torch.device, torch.dtype], list[list[Tensor]]] = defaultdict(list)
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
            rows[plain and fills_its_memory(row[0]), param.device, grad.dtype].append(row)

        def finish(carry: list[float]) -> None:
            for places, whole, parts in gathered:
                for tensor, part in zip(whole, parts, strict=True):
                    tensor[places] = part
            self._count(params, counts, carry)

        batches = []
        for (fusable, device, _), same in rows.items():
            back_end = (
                back_end_for(device, same[0][0].dtype) if fusable else run_as_tensor_operations
            )
            columns = list(map(list, zip(*same, strict=True)))
            batches.append(self._batch(back_end, columns, counts, lambda _: None))
        batches[-1].finish = finish
        return batches


def _are_few(params: list[Tensor]) -> bool:
    """Whether a call for each of their counters takes less time than one for all."""
    return len(params) < 16 and params[0].is_cpu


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
