"""Sorts one parameter group's tensors into batches for a step, and keeps their state."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradrace.base.messages import say
from gradrace.kernels.tensors import MASTER
from gradrace.torch.optim.back_ends import HALVES, MASTER_KEY, counter, filled_like, state_dtype
from gradrace.torch.optim.matrix_step import MatrixUpdate
from gradrace.torch.optim.operations import run_as_tensor_operations
from gradrace.torch.optim.plan import BackEnd, Batch, Plan, back_end_for, column_names
from gradrace.torch.optim.sharding import PLAIN_TYPES, Sharding, local_part, placed_like

# The steps that a parameter has taken, and then the numbers that the rule's clock carries for it.
Counts: TypeAlias = tuple[float, ...]
# The parameters, their gradients and then each state, with one tensor for each parameter.
Columns: TypeAlias = list[list[Tensor]]


class _Kind(NamedTuple):
    """What parameters must have in common to step in one batch."""

    dtype: torch.dtype
    counts: Counts
    # The shape that `update_matrix` sees. It is empty for a tensor that steps element by element.
    matrix_shape: tuple[int, ...] = ()
    sharding: Sharding | None = None
    # Plain tensors that step element by element are sorted by device later, and only if need be.
    device: torch.device | None = None


@dataclass(frozen=True)
class GroupStep:
    """One step of one parameter group."""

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
        """The starting value of each state that has a number for every element."""
        return {self.keys.get(name, name): start for name, start in self.plan.step.state.items()}

    @cached_property
    def counters(self) -> dict[str, float]:
        """The starting value of each state that is one number for a whole parameter."""
        return {"step": 0.0, **self.plan.clock_carry} if self.counts_steps else {}

    def batches(self, params: list[Tensor]) -> list[Batch]:
        """Returns the batches that step these parameters, which are distinct and have gradients."""
        batches = []
        for kind, alike in self._sorted_by_kind(params).items():
            if kind.matrix_shape:
                batches.append(self._matrix_batch(alike, kind))
            elif kind.sharding:
                batches.append(self._sharded_batch(alike, kind))
            elif _are_ordinary(columns := self._columns(alike)):
                back_end = back_end_for(alike[0].device, kind.dtype)
                batches.append(self._batch(back_end, columns, kind, alike))
            else:
                batches += self._unusual_batches(alike, kind)
        return batches

    def _sorted_by_kind(self, params: list[Tensor]) -> dict[_Kind, list[Tensor]]:
        rule, hidden = self.plan.traced().rule, self.group.get("hidden", True)
        sees_matrices = hasattr(rule, "update_matrix")
        # The keys are bare tuples at first, since those are quicker to make for many tensors.
        alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        for param, counts in zip(params, self._counts(params), strict=True):
            shape = self.shape_of(param) if sees_matrices and param.numel() else ()
            if shape and not rule.takes_matrix(shape, hidden):
                shape = ()
            if shape or type(param) not in PLAIN_TYPES:
                alike[param.dtype, counts, shape, Sharding.of(param), param.device].append(param)
            else:
                alike[param.dtype, counts].append(param)
        return {_Kind(*key): same for key, same in alike.items()}

    def _batch(
        self, back_end: BackEnd, columns: Columns, kind: _Kind, params: list[Tensor]
    ) -> Batch:
        """Returns a batch over the columns, which counts a step for `params` when it is done."""
        named = dict(zip(column_names(self.plan.step, kind.dtype), columns, strict=True))
        finish = partial(self._count_step, params)
        return Batch(self.plan, back_end, named, kind.counts, self.group, finish, kind.sharding)

    def _state_keys(self, dtype: torch.dtype) -> list[str]:
        return [*self.starts, MASTER_KEY] if dtype in HALVES else [*self.starts]

    def _columns(self, params: list[Tensor]) -> Columns:
        grads: list[Any] = [param.grad for param in params]
        keys = self._state_keys(params[0].dtype)
        return [params, grads, *([self._state_of(param, key) for param in params] for key in keys)]

    def _state_of(self, param: Tensor, key: str) -> Tensor:
        """Returns one of a parameter's state tensors, which is made on first use."""
        state = self.state[param]
        if state.get(key) is None:
            is_master = key == MASTER_KEY
            state[key] = param.float() if is_master else filled_like(param, self.starts[key])
        tensor: Tensor = state[key]
        return tensor

    def _counts(self, params: list[Tensor]) -> list[Counts]:
        if not (self.counters or self.starts):
            return [(0.0,)] * len(params)
        states = [self.state[param] for param in params]
        if not self.counters:
            # Without a counter, having state is the sign that the first step is over.
            first_key = next(iter(self.starts))
            return [(float(state.get(first_key) is not None),) for state in states]
        columns = []
        for key, start in self.counters.items():
            for state in states:
                if key not in state:
                    state[key] = counter(start)
            held = [state[key] for state in states]
            columns.append(
                map(Tensor.item, held) if _are_few(params) else torch.stack(held).tolist()
            )
        return list(zip(*columns, strict=True))

    def _count_step(self, params: list[Tensor], counts: Sequence[float]) -> None:
        """Advances the counters, and tells autograd that the parameters have changed."""
        for key, value in zip(self.counters, counts, strict=False):
            held = [self.state[param][key] for param in params]
            if _are_few(params):
                for each in held:
                    each.fill_(value)
            else:
                torch._foreach_copy_(held, [counter(value)] * len(params))
        torch.autograd.graph.increment_version(params)

    def _sharded_batch(self, params: list[Tensor], kind: _Kind) -> Batch:
        """Returns one batch over this process's shards of `DTensor`s.

        It is never split by their layout, since all processes must communicate alike.
        """
        columns = self._columns(params)
        columns[1] = _placed_gradients(params)
        columns = [list(map(local_part, column)) for column in columns]
        if kind.dtype.is_complex:
            columns = [list(map(_as_real, column)) for column in columns]
        back_end: BackEnd = run_as_tensor_operations
        if _are_ordinary(columns):
            back_end = back_end_for(columns[0][0].device, columns[0][0].dtype)
        return self._batch(back_end, columns, kind, params)

    def _matrix_batch(self, params: list[Tensor], kind: _Kind) -> Batch:
        """Returns a batch that steps by `update_matrix`. Its columns serve only for reductions."""
        if kind.dtype.is_complex:
            raise RuntimeError(
                say("{rule} does not support complex matrices", rule=self.plan.kind.name)
            )
        grads = _placed_gradients(params)
        if any(grad.is_sparse for grad in grads):
            self.skips_zeros()  # This raises if the optimizer takes no sparse gradients.
            grads = [grad.to_dense() for grad in grads]
        columns = {"param": params, "grad": grads}
        if kind.dtype in HALVES:
            columns[MASTER] = [self._state_of(param, MASTER_KEY) for param in params]
        step = self.plan.traced().matrix(kind.matrix_shape)
        states = [self.state[param] for param in params]
        keys = {f"state.{name}": self.keys.get(name, name) for name in step.state}
        return Batch(
            self.plan,
            run_as_tensor_operations,
            {name: list(map(local_part, column)) for name, column in columns.items()},
            kind.counts,
            self.group,
            partial(self._count_step, params),
            kind.sharding,
            MatrixUpdate(step, kind.matrix_shape, params, grads, states, keys),
        )

    def _unusual_batches(self, params: list[Tensor], kind: _Kind) -> list[Batch]:
        """Returns batches for strided, sparse and complex tensors, subclasses and mixed devices."""
        # A row holds one parameter's tensors, in the order of the columns.
        rows: dict[tuple[bool, torch.device, torch.dtype], list[list[Tensor]]] = defaultdict(list)
        # A sparse step works on copies of the places that have a gradient, which go back after it.
        copies = []
        for param in params:
            grad: Any = param.grad
            tensors = [param, *self._state_laid_out_like(param)]
            if grad.is_sparse and self.skips_zeros():
                grad = grad.coalesce()
                places = tuple(grad.indices())
                parts = [tensor[places].contiguous() for tensor in tensors]
                copies.append((places, tensors, parts))
                row = [parts[0], grad.values().contiguous(), *parts[1:]]
            else:
                row = [param, _laid_out_like(param, grad, grad.dtype, "the gradient"), *tensors[1:]]
            if param.is_complex():
                row = list(map(_as_real, row))
            is_plain = set(map(type, row)) <= PLAIN_TYPES and grad.dtype is param.dtype
            rows[is_plain and _fills_its_memory(row[0]), param.device, grad.dtype].append(row)

        def finish(counts: Sequence[float]) -> None:
            for places, tensors, parts in copies:
                for tensor, part in zip(tensors, parts, strict=True):
                    tensor[places] = part
            self._count_step(params, counts)

        batches = []
        for (suits_kernel, device, _), same in rows.items():
            columns = list(map(list, zip(*same, strict=True)))
            dtype = columns[0][0].dtype
            back_end = back_end_for(device, dtype) if suits_kernel else run_as_tensor_operations
            batches.append(self._batch(back_end, columns, kind, params))
        # The step is counted once, after the last of the batches.
        for batch in batches:
            batch.finish = finish if batch is batches[-1] else lambda _: None
        return batches

    def _state_laid_out_like(self, param: Tensor) -> list[Tensor]:
        state, keys = self.state[param], self._state_keys(param.dtype)
        for key in keys:
            state[key] = _laid_out_like(param, state[key], state_dtype(param.dtype), key)
        return [state[key] for key in keys]


def _placed_gradients(params: list[Tensor]) -> list[Tensor]:
    """Returns the gradients, all of one type, and each sharded as its parameter is."""
    grads = [placed_like(param, param.grad) for param in params]
    if len({grad.dtype for grad in grads}) > 1:
        return [grad.to(state_dtype(params[0].dtype)) for grad in grads]
    return grads


def _are_few(params: list[Tensor]) -> bool:
    """Returns whether a call for each of their counters takes less time than one for all."""
    return len(params) < 16 and params[0].is_cpu


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj())


_shape, _dtype, _device, _is_cpu = map(attrgetter, ("shape", "dtype", "device", "is_cpu"))


def _are_ordinary(columns: Columns) -> bool:
    """Returns whether all are plain, real and contiguous, on one device and of the right type.

    It checks column by column, because that is quick for many small tensors.
    """
    shapes, device, dtype = list(map(_shape, columns[0])), columns[0][0].device, columns[0][0].dtype
    dtypes = [dtype, dtype] + [state_dtype(dtype)] * (len(columns) - 2)
    return not dtype.is_complex and all(
        set(map(type, column)) <= PLAIN_TYPES
        and set(map(_dtype, column)) == {expected}
        and (all(map(_is_cpu, column)) if column[0].is_cpu else len(set(map(_device, column))) == 1)
        and column[0].device == device
        and (column is columns[0] or list(map(_shape, column)) == shapes)
        and all(map(Tensor.is_contiguous, column))
        for column, expected in zip(columns, dtypes, strict=True)
    )


def _laid_out_like(param: Tensor, tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Returns the tensor, or a copy whose elements lie in memory as the parameter's do."""
    if tensor.shape != param.shape:
        raise RuntimeError(
            say(
                "{name} has shape {shape}, but its parameter has {wanted}.",
                name=name,
                shape=tuple(tensor.shape),
                wanted=tuple(param.shape),
            )
        )
    if (
        (tensor.dtype, tensor.device) == (dtype, param.device)
        and tensor.layout is torch.strided
        and (tensor.stride() == param.stride() or not _fills_its_memory(param))
    ):
        return tensor
    return torch.empty_like(param, dtype=dtype).copy_(tensor.to_dense())


def _fills_its_memory(tensor: Tensor) -> bool:
    """Returns whether it has neither gaps nor overlaps, in whatever order its axes are stored."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()
