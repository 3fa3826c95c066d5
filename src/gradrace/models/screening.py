"""Finds the new rows that need a closer look, and scores a large array in the same pass."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels.call import bind
from gradrace.kernels.lanes import vector_lanes
from gradrace.kernels.screening import screened_scores
from gradrace.kernels.threads import StopFlag, run_all, thread_count

# Fewer cells are not worth compiling for, and BLAS is faster on more outputs.
_FEWEST_CELLS, _MOST_OUTPUTS = 2**15, 12
_FEWEST_CELLS_FOR_A_THREAD = 2**19
_CELLS_IN_A_BLOCK = 1024


class Screened(NamedTuple):
    """What a look at every value of some rows has found."""

    # The rows in which a value is NaN or beyond its bounds.
    suspects: Array
    # The rows' scores, if they came at no further cost.
    scores: Array | None = None


def screened(features: Array, bounds: Array) -> Screened:
    """Returns the suspects alone. `bounds` holds each column's lowest and highest usual value."""
    is_inside = (features >= bounds[0]) & (features <= bounds[1])
    return Screened(np.zeros(0, int) if is_inside.all() else np.flatnonzero(~is_inside.all(axis=1)))


def suits_kernel(features: Array, outputs: int) -> bool:
    """Returns whether `screened_and_scored` can read the features, and would save time."""
    is_readable = features.dtype in (np.float64, np.float32, np.int64) and features.flags.aligned
    is_large = features.size >= _FEWEST_CELLS and len(features) >= vector_lanes(np.float64)
    return is_readable and is_large and outputs <= _MOST_OUTPUTS


def _block_height(row_stride: int, lanes: int) -> int:
    """Returns how many rows are scored together, so that they stay in the first cache."""
    return max(_CELLS_IN_A_BLOCK // max(abs(row_stride), 1) // lanes, 2) * lanes


def screened_and_scored(
    features: Array, bounds: Array, centres: Array, slopes: Array, offsets: Array
) -> Screened:
    """Returns the suspects, and the scores (features - centres) @ slopes.T + offsets."""
    (rows, columns), lanes = features.shape, vector_lanes(np.float64)
    down, across = (stride // features.itemsize for stride in features.strides)
    scores, outside = np.empty((len(offsets), rows)), np.zeros(rows, np.int8)
    model = {"bounds": bounds, "centres": centres, "slopes": slopes, "offsets": offsets}
    given: dict[str, Any] = {
        name: np.ascontiguousarray(each, float) for name, each in model.items()
    }
    given |= {"row_stride": down, "column_stride": across, "columns": columns, "rows": rows}
    given |= {"outputs": len(offsets), "height": _block_height(down, lanes)}
    given |= {"features": features, "scores": scores, "outside": outside}

    def score(first: int, end: int, stop: StopFlag) -> None:
        bind(screened_scores, down == 1, **given, end=end, stop=stop)(first)

    threads = min(features.size // _FEWEST_CELLS_FOR_A_THREAD, thread_count()) or 1
    ends = [rows // lanes * share // threads * lanes for share in range(threads + 1)]
    run_all(
        [partial(score, *ends[at : at + 2]) for at in range(threads)],
        effort=np.inf if threads > 1 else 0,
    )
    if rows % lanes:
        # The last vector overlaps the one before it.
        score(rows - lanes, rows, np.zeros(1, np.int64))
    return Screened(np.flatnonzero(outside.view(bool)), scores.T)
