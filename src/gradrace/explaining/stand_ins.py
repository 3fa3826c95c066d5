"""Finds columns that stand in for each other, because one all but determines another."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.explaining.inputs import Input
from gradrace.explaining.samples import standard_ranks

# One column stands in for another if it explains this share of that one's variation.
_LEAST_EXPLAINED = 0.8
# With fewer degrees of freedom, any two columns might seem to.
_LEAST_FREEDOM = 10


def stand_ins(columns: Sequence[Input], features: Any) -> list[list[int]]:
    """Returns groups of places among the `columns`, in the order of those."""
    linked = _explained(columns, features) >= _LEAST_EXPLAINED
    linked |= linked.T
    groups = np.arange(len(columns))
    for one, other in np.argwhere(linked):
        low, high = sorted(groups[[one, other]])
        groups[groups == high] = low
    members = (np.flatnonzero(groups == group).tolist() for group in np.unique(groups))
    return [group for group in members if group[1:]]


def _explained(columns: Sequence[Input], features: Any) -> Array:
    """Returns the share of each column's variation that each other one explains.

    Numbers go by their ranks. The share is adjusted for what chance would give.
    """
    rows, values = features.shape[0], [column.values(features) for column in columns]
    codes = {
        at: np.unique(values[at], return_inverse=True)[1]
        for at, column in enumerate(columns)
        if column.kind == "category"
    }
    ranks = np.array([standard_ranks(own) * (at not in codes) for at, own in enumerate(values)])
    shares, freedom = (ranks @ ranks.T) ** 2, np.full(len(columns), rows - 2)
    for at, levels in codes.items():
        counts = np.bincount(levels)
        freedom[at] = rows - len(counts)
        shares[at] = [
            _levels_explained(levels, codes[other])
            if other in codes
            else (np.bincount(levels, ranks[other]) ** 2 / counts).sum()
            for other in range(len(columns))
        ]
    adjusted = 1 - (1 - shares) * (rows - 1) / np.maximum(freedom, 1)[:, None]
    return np.asarray(adjusted * (freedom >= _LEAST_FREEDOM)[:, None])


def _levels_explained(known: Array, unknown: Array) -> float:
    """Returns Goodman and Kruskal's tau: how much of a category's impurity another one removes."""
    totals, rows = np.bincount(unknown), len(known)
    if len(totals) == 1:
        return 0.0
    pairs = np.bincount(known * len(totals) + unknown)
    cells = np.flatnonzero(pairs)
    purity = (pairs[cells] ** 2 / np.bincount(known)[cells // len(totals)]).sum() / rows
    by_chance = ((totals / rows) ** 2).sum()
    return float((purity - by_chance) / (1 - by_chance))
