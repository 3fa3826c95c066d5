"""What a tensor was worked out from."""

from collections.abc import Container
from typing import Any

from torch import nn

from gradrace.torch.workload.tensors import floats_in


def nodes_behind(value: Any, known: Container[Any] = ()) -> list[Any]:
    """Returns the autograd nodes that these tensors come from, as far back as the `known`."""
    found = dict.fromkeys(
        t.grad_fn for t in floats_in(value) if t.grad_fn and t.grad_fn not in known
    )
    waiting: list[Any] = list(found)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in found and node not in known:
                found[node] = None
                waiting.append(node)
    return list(found)


def parameters_behind(value: Any, but: nn.Module) -> list[nn.Parameter]:
    """Returns the parameters that these tensors depend on, apart from a model's own."""
    own = set(map(id, but.parameters()))
    leaves = (getattr(node, "variable", None) for node in nodes_behind(value))
    return [one for one in leaves if isinstance(one, nn.Parameter) and id(one) not in own]
