"""What a model's hidden matrices tell of it."""

import statistics

import torch
from torch import nn

from gradrace.torch.optim.matrices import hidden_matrices

# A random matrix's largest singular value is 1 in these units, and learning raises it.
_STRUCTURED, _NARROWEST = 1.3, 16


def trained_matrices(model: nn.Module) -> list[nn.Parameter]:
    return [param for param in hidden_matrices(model) if param.requires_grad and param.numel()]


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
