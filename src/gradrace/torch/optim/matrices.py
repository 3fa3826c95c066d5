"""Finds a model's hidden matrices, which Muon orthogonalises while AdamW takes the rest."""

import re
from collections import Counter
from collections.abc import Sequence

from torch import Tensor, nn

from gradrace.torch.optim.groups import Group, divided

_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
_EMBEDDINGS_AND_NORMS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
# Matches a part of a model that gives its output, such as "fc", "lm_head" or "output_layer".
_HEAD_NAME = re.compile(
    r"^fc$|(^|_)(heads?\d*|classifier|score|logits|out(put)?s?)($|_(layer|proj|linear)$)"
)
# Matches a parameter that may have two axes but multiplies nothing, such as "pos_embedding".
_NOT_A_WEIGHT_NAME = re.compile(r"emb|pos|token|bias|norm|scale|gamma|beta")


def routed(model: nn.Module, groups: Sequence[Group] | None = None) -> list[Group]:
    """Splits each parameter group in two, with "hidden" true for its hidden matrices.

    Without `groups`, all of the model's parameters start in one.
    """
    hidden = set(map(id, hidden_matrices(model)))
    groups = groups or [{"params": list(model.parameters())}]
    marked = [{**group, "hidden": True} for group in groups]
    return divided(marked, lambda param: id(param) not in hidden, hidden=False)


def hidden_matrices(model: nn.Module) -> list[nn.Parameter]:
    """Returns the matrices and convolution kernels, without embeddings, outputs and tied ones."""
    owned = [
        (module, name, param)
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False)
    ]
    owner_counts = Counter(id(param) for _, _, param in owned)
    output_layers = _output_layers(model)
    return [
        param
        for module, name, param in owned
        if _is_layer_weight(module, name, param)
        and owner_counts[id(param)] == 1
        and module not in output_layers
    ]


def _is_layer_weight(module: nn.Module, name: str, param: Tensor) -> bool:
    """Returns whether the module multiplies its input by this parameter."""
    # TorchScript keeps only the name of a layer's class.
    kind = getattr(nn, getattr(module, "original_name", ""), type(module))
    if issubclass(kind, _LAYERS):
        return param.ndim > 1 and "bias" not in name
    if issubclass(kind, _EMBEDDINGS_AND_NORMS):
        return False
    # In a user's own module, the shape and the name are all that there is to go by.
    return param.ndim == 2 and min(param.shape) > 1 and not _NOT_A_WEIGHT_NAME.search(name)


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the last layer of each part that is named like a head, or else the model's last."""
    parts = list(model.children())
    is_wrapper = len(parts) == 1 and not model._parameters
    if is_wrapper:
        return _output_layers(parts[0])
    last_of_heads = [layers[-1] for head in _heads(model) if (layers := _layers(head))]
    return last_of_heads or _layers(model)[-1:]


def _heads(model: nn.Module) -> list[nn.Module]:
    """Returns the parts that are named like a head. Each member of a list or a dict is one."""
    heads: list[nn.Module] = []
    for name, part in model.named_children():
        if _HEAD_NAME.search(name):
            heads += part.children() if isinstance(part, nn.ModuleList | nn.ModuleDict) else [part]
    return heads


def _layers(part: nn.Module) -> list[nn.Module]:
    """Returns the modules that have a layer's weight, in the order that they were defined."""
    return [
        module
        for module in part.modules()
        if any(_is_layer_weight(module, *named) for named in module.named_parameters(recurse=False))
    ]
