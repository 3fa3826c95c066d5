"""Copies of a model that train apart, and share its frozen weights."""

import copy
import gc
from collections.abc import Callable, Collection, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def copied(model: nn.Module, shared: Collection[str] = ()) -> nn.Module:
    """The parameters with the `shared` names keep their memory.

    A plain deep copy refuses a derived weight, takes a slice's whole stack along, and leaves a
    lambda with the layers of the original.
    """
    held = (original for module in model.modules() for original in vars(module).values())
    derived = [one for one in held if isinstance(one, Tensor) and not one.is_leaf]
    kept = {id(param) for name, param in model.named_parameters() if name in shared}
    copies: dict[int, Any] = {}
    for original in (*model.parameters(), *model.buffers(), *derived):
        if not nn.parameter.is_lazy(original) and type(original) in (Tensor, nn.Parameter):
            tensor = original.detach() if id(original) in kept else original.detach().clone()
            is_parameter = isinstance(original, nn.Parameter)
            copies[id(original)] = (
                nn.Parameter(tensor, original.requires_grad) if is_parameter else tensor
            )
        elif id(original) in kept:
            copies[id(original)] = original
    closures = {function: _with_new_cells(function) for function in _closures_in(model)}
    copies |= {id(function): twin for function, twin in closures.items()}
    twin = copy.deepcopy(model, copies)
    for cell in (cell for function in closures.values() for cell in function.__closure__ or ()):
        if cell != CellType():
            cell.cell_contents = copies.get(id(cell.cell_contents), cell.cell_contents)
    # TorchScript copies its tensors by itself, as results of the originals.
    for param, original in zip(twin.parameters(), model.parameters(), strict=True):
        if not nn.parameter.is_lazy(param) and not param.is_leaf:
            param.detach_().requires_grad_(original.requires_grad)
    return twin


def _closures_in(model: nn.Module) -> Iterator[FunctionType]:
    seen, waiting = set[int](), [model]
    while waiting:
        if id(item := waiting.pop()) in seen or isinstance(item, Tensor | type | ModuleType):
            continue
        seen.add(id(item))
        if not isinstance(item, FunctionType):
            waiting += gc.get_referents(item)
        elif item.__closure__:
            yield item
            cells = gc.get_referents(*item.__closure__)
            waiting += [inner for inner in cells if isinstance(inner, FunctionType)]


def _with_new_cells(function: FunctionType) -> FunctionType:
    cells = tuple(CellType(*gc.get_referents(cell)) for cell in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, dict(vars(function))
    return twin


class _Written(Exception):
    pass


class _Guard(TorchDispatchMode):
    def __init__(self, tensors: Collection[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._places = set(map(_place, tensors)) - {None}

    def __torch_dispatch__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        declared = call._schema.arguments
        given = dict(zip((one.name for one in declared), args, strict=False)) | (kwargs or {})
        written = [
            given.get(one.name) for one in declared if one.alias_info and one.alias_info.is_write
        ]
        if self._places.intersection(map(_place, tree_leaves(written))):
            raise _Written
        return call(*args, **(kwargs or {}))


def _place(tensor: Any) -> int | None:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (tensor.untyped_storage().data_ptr() or None) if is_plain else None


def writes_to(tensors: Collection[Tensor], work: Callable[[], Any]) -> bool:
    """As a model does to a teacher that it averages. It is stopped before it has."""
    try:
        with _Guard(tensors):
            work()
    except _Written:
        return True
    return False
