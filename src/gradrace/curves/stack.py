"""The rows of many groups, laid out so that one call of the kernel serves them all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Sample, whole_vectors


@dataclass(frozen=True)
class Stack:
    """Stands in for a `Sample` where each point is judged on the rows of its own group."""

    # One block for each group, as in `Sample.blocks`.
    blocks: Array
    # For each point, the place of its group.
    owners: Array
    # For each group, the length of its weighted targets.
    norms: Array

    @classmethod
    def of(cls, groups: Sequence[Sample]) -> Stack:
        """Returns the stack for one point in each group."""
        length = whole_vectors(max(map(len, groups)))
        blocks = np.zeros((len(groups), len(groups[0].columns) + 2, length))
        for block, rows in zip(blocks, groups, strict=True):
            # Spare rows repeat the last one, where the formula is defined, and weigh 0.
            block[:-2] = rows.columns[:, -1:]
            block[:, : len(rows)] = *rows.columns, rows.targets, rows.row_weights**0.5
        norms = np.linalg.norm(blocks[:, -2] * blocks[:, -1], axis=1)
        return cls(blocks, np.arange(len(groups)), norms)

    @property
    def target_norm(self) -> Array:
        return np.asarray(self.norms[self.owners])

    def for_points(self, places: Array | slice) -> Stack:
        """Returns the stack for these of its points, which may repeat."""
        return replace(self, owners=np.ascontiguousarray(self.owners[places]))


def rows_by_code(codes: Array, count: int) -> list[Array]:
    """Returns the places of the rows that have each code, from 0 up to `count`."""
    ends = np.bincount(codes, minlength=count).cumsum()
    return np.split(codes.argsort(kind="stable"), ends[:-1])
