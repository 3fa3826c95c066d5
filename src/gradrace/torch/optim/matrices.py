"""Steps whole matrices by PyTorch's library calls, and tells which of a model's are hidden."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradrace.kernels.tensors import MASTER
from gradrace.rules.step import MatrixStep
from gradrace.torch.optim.back_ends import state_dtype
from gradrace.torch.optim.fusion import run_fused
from gradrace.torch.optim.groups import Group, divided
from gradrace.torch.optim.operations import operate, weights_of
from gradrace.tracing.tensors import Batched

# On a CPU, matrices of one shape share their calls up to this many elements.
_MOST_STACKED = 2**19
_HEAD = re.compile(
    r"^fc$|(^|_)(heads?\d*|classifier|score|logits|out(put)?s?)($|_(layer|proj|linear)$)"
)
_NO_LAYER = re.compile(r"emb|pos|token|bias|norm|scale|gamma|beta")
_LAYERS = nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase


class Matrices(Batched):
    def __init__(self, like: Tensor) -> None:
        super().__init__(torch, operate, like)

    def rough(self, x: Tensor) -> Tensor:
        return x.bfloat16() if x.is_cuda and x.dtype is torch.float32 else x


def step_matrices(
    step: MatrixStep,
    shape: tuple[int, ...],
    columns: Mapping[str, list[Tensor]],
    states: Sequence[dict[str, Any]],
    keys: Mapping[str, str],
    clock: Mapping[str, float],
    totals: Mapping[str, Any],
) -> None:
    """On a CPU, large ones step one by one, without a copy. Elsewhere all share the same calls."""
    params, masters = columns["param"], columns.get(MASTER)
    weights, dtype = (
        weights_of(params, masters) if masters else params,
        state_dtype(params[0].dtype),
    )
    most = max(_MOST_STACKED // params[0].numel(), 1) if params[0].is_cpu else len(params)
    for part in (slice(first, first + most) for first in range(0, len(params), most)):
        size = len(params[part])
        inputs = {
            name: _stacked(tensors[part]).to(dtype).reshape(size, *shape)
            for name, tensors in (("param", weights), ("grad", columns["grad"]))
        }
        for name, key in keys.items():
            if key in states[part][0]:
                inputs[name] = _stacked([state[key] for state in states[part]])
        (program, given), calls = step.now({**clock, **totals, **inputs}), Matrices(inputs["param"])
        is_fused = params[0].is_cpu and size == 1 and type(inputs["param"]) is Tensor
        results = run_fused(program, given, calls) if is_fused else program.run(given, calls, float)
        borrowed = [each[part][0].untyped_storage() for each in columns.values()]
        moved = results.pop("param", None)
        for name, result in results.items():
            if not isinstance(result, Tensor) or not result.ndim:
                result = inputs["param"].new_zeros(size) + result
            elif result.untyped_storage() in borrowed:
                result = result.clone()
            borrowed.append(result.untyped_storage())
            for state, tensor in zip(states[part], result.to(dtype).unbind(), strict=True):
                state[keys[name]] = tensor
        for tensors in filter(None, (params, masters)) if moved is not None else ():
            torch._foreach_copy_(
                tensors[part], moved.reshape(size, *tensors[part][0].shape).unbind()
            )


def _stacked(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if tensors[1:] else tensors[0][None]


def hidden_matrices(model: nn.Module) -> list[nn.Parameter]:
    """Matrices and convolution kernels, apart from embeddings, output layers and tied weights."""
    owned = [
        (module, name, param)
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False)
    ]
    owners, outputs = Counter(id(param) for _, _, param in owned), _output_layers(model)
    return [
        param
        for module, name, param in owned
        if _is_layer(module, name, param) and owners[id(param)] == 1 and module not in outputs
    ]


def _is_layer(module: nn.Module, name: str, param: Tensor) -> bool:
    # TorchScript keeps only the name of a layer's class.
    kind = getattr(nn, getattr(module, "original_name", ""), type(module))
    if issubclass(kind, _LAYERS):
        return param.ndim > 1 and "bias" not in name
    is_table = issubclass(kind, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm | nn.RMSNorm)
    return param.ndim == 2 and min(param.shape) > 1 and not (is_table or _NO_LAYER.search(name))


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """The last layer of each part that is named like a head, or else the model's last."""

    def last(part: nn.Module) -> list[nn.Module]:
        named = (
            (each, pair) for each in part.modules() for pair in each.named_parameters(recurse=False)
        )
        return [each for each, pair in named if _is_layer(each, *pair)][-1:]

    parts = dict(model.named_children())
    if len(parts) == 1 and not model._parameters:
        return _output_layers(*parts.values())
    heads = [part for name, part in parts.items() if _HEAD.search(name)]
    heads = [
        one
        for part in heads
        for one in (part.children() if isinstance(part, nn.ModuleList | nn.ModuleDict) else [part])
    ]
    return [layer for head in heads for layer in last(head)] or last(model)


def routed(model: nn.Module, groups: Sequence[Group] | None = None) -> list[Group]:
    """A model's parameter groups, each divided into its hidden matrices and the rest."""
    hidden = set(map(id, hidden_matrices(model)))
    marked = [{**one, "hidden": True} for one in groups or [{"params": list(model.parameters())}]]
    return divided(marked, lambda param: id(param) not in hidden, hidden=False)
