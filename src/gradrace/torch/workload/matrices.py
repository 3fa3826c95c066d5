"""What a model's hidden matrices tell of it."""

import statistics
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from gradrace.torch.optim.matrices import hidden_matrices

# A random matrix's largest singular value is 1 in these units, and learning raises it.
_STRUCTURED, _NARROWEST = 1.3, 16


def trained_matrices(model: nn.Module) -> list[nn.Parameter]:
    return [param for param in hidden_matrices(model) if param.requires_grad and param.numel()]


def shapes_of(matrices: Iterable[Tensor]) -> list[tuple[int, int]]:
    """Returns their shapes, with convolution kernels flattened to matrices."""
    return [(len(one), one[0].numel()) for one in matrices]


def adapted_shapes(model: nn.Module) -> list[tuple[int, int]]:
    """Returns the shape of each frozen matrix that has a low-rank adapter, as in LoRA.

    An adapter is known by its form, whatever its name: two thin matrices that train, one after the
    other, and whose product is as large as the frozen one.
    """
    matrices = [param for param in model.parameters() if param.ndim > 1 and param.numel()]
    trained = map(sorted, shapes_of(one for one in matrices if one.requires_grad))
    frozen = {tuple(sorted(one)) for one in shapes_of(p for p in matrices if not p.requires_grad)}
    # A quantized layer packs its weights in another shape.
    layers = (part for part in model.modules() if isinstance(part, nn.Linear))
    frozen |= {
        tuple(sorted((one.in_features, one.out_features)))
        for one in layers
        if not one.weight.is_floating_point()
    }
    found, used = [], -1
    for place, ((rank, first), (other_rank, second)) in enumerate(pairwise(trained)):
        shape = min(first, second), max(first, second)
        if place != used and rank == other_rank <= shape[0] / 2 and shape in frozen:
            found.append(shape)
            used = place + 1
    return found


def multiplications(work: Callable[[], Any]) -> float:
    """Does the work, and returns the number of multiplications in its products."""
    # The counter's hooks make a compiled model warn, and fail on one that takes a gradient itself.
    flops = FlopCounterMode(display=False)
    with suppress(RuntimeError), warnings.catch_warnings(action="ignore"), flops:
        work()
    return flops.get_total_flops() / 2


@torch.no_grad()
def has_learnt(matrices: list[nn.Parameter]) -> bool:
    """Returns whether some directions stand out in the matrices, as in no random start."""
    wide = [one.flatten(1) for one in matrices if min(len(one), one[0].numel()) >= _NARROWEST]
    ratios = []
    for matrix in wide[:: len(wide) // 9 + 1]:
        corner = matrix[:512, :512].cpu().float()
        centred = corner - corner.mean()
        # This is the largest singular value of a random matrix with the same spread.
        edge = centred.std() * sum(side**0.5 for side in centred.shape)
        if edge > 0 and edge.isfinite():
            ratios.append(float(torch.linalg.matrix_norm(centred, 2) / edge))
    return bool(ratios) and statistics.median(ratios) > _STRUCTURED
