"""Copies of a model that train apart, and share its frozen weights."""

import copy
import gc
import io
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The copies that runs and checks are using.
_IN_USE: WeakSet[nn.Module] = WeakSet()


def remembered(model: nn.Module) -> nn.Module:
    """Returns the same model, which `model_holding` can find for as long as it lives."""
    _IN_USE.add(model)
    return model


def model_holding(param: Tensor) -> nn.Module:
    """Returns the remembered model that has this parameter."""
    return next(model for model in list(_IN_USE) if any(param is p for p in model.parameters()))


def copied(
    model: nn.Module, shared: Collection[str] = (), same: Iterable[Tensor] = ()
) -> nn.Module:
    """Returns a copy of the model, in which the parameters with `shared` names keep their memory.

    The `same` tensors are not copied at all. A plain deep copy refuses a derived weight, takes a
    slice's whole stack along, and leaves a lambda with the layers of the original.
    """
    copies = _tensor_copies(model, shared, same)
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


def _tensor_copies(
    model: nn.Module, shared: Collection[str], same: Iterable[Tensor]
) -> dict[int, Any]:
    """Returns a copy of each plain tensor by the original's id, as `copy.deepcopy` takes them."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    derived = [one for one in attributes if isinstance(one, Tensor) and not one.is_leaf]
    kept = {id(param) for name, param in model.named_parameters() if name in shared}
    copies: dict[int, Any] = {id(tensor): tensor for tensor in same}
    for original in (*model.parameters(), *model.buffers(), *derived):
        if id(original) in copies:
            continue
        if not nn.parameter.is_lazy(original) and type(original) in (Tensor, nn.Parameter):
            tensor = original.detach() if id(original) in kept else original.detach().clone()
            if isinstance(original, nn.Parameter):
                tensor = nn.Parameter(tensor, original.requires_grad)
            copies[id(original)] = tensor
        elif id(original) in kept:
            copies[id(original)] = original
    return copies


def _closures_in(model: nn.Module) -> Iterator[FunctionType]:
    """Yields the functions that the model holds, at any depth, and that have captured values."""
    seen, waiting = set[int](), [model]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, Tensor | type | ModuleType):
            continue
        seen.add(id(item))
        if not isinstance(item, FunctionType):
            waiting += gc.get_referents(item)
        elif item.__closure__:
            yield item
            cells = gc.get_referents(*item.__closure__)
            waiting += [inner for inner in cells if isinstance(inner, FunctionType)]


def _with_new_cells(function: FunctionType) -> FunctionType:
    """Returns a copy of a function, whose captured values can be replaced."""
    cells = tuple(CellType(*gc.get_referents(cell)) for cell in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, dict(vars(function))
    return twin


class _Written(Exception):
    """An operation was about to write to a guarded tensor."""


class _Guard(TorchDispatchMode):
    """Raises `_Written` before any operation writes to the memory of these tensors."""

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
    """Returns the address of a dense tensor's memory."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (tensor.untyped_storage().data_ptr() or None) if is_plain else None


def writes_to(tensors: Collection[Tensor], work: Callable[[], Any]) -> bool:
    """Returns whether the work would change these tensors, and stops it before it does.

    A model that keeps a running average of its weights in a frozen teacher does that.
    """
    try:
        with _Guard(tensors):
            work()
    except _Written:
        return True
    return False


class _Scripted(bytes):
    """A saved TorchScript module, which unpickles as the module."""

    def __reduce__(self) -> Any:
        return torch.jit.load, (io.BytesIO(self),)


def picklable(model: nn.Module) -> Any:
    """Returns the model in a form that can be pickled, which TorchScript itself cannot."""
    is_script = isinstance(model, torch.jit.ScriptModule)
    return _Scripted(model.save_to_buffer()) if is_script else model  # type: ignore[operator]
