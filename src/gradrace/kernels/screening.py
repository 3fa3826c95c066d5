"""A linear model's scores for new rows, with a check of every value on the way."""

from gradrace.kernels import maths
from gradrace.kernels.builder import Builder, Num, select
from gradrace.kernels.lanes import vector_lanes
from gradrace.kernels.pointers import Pointer
from gradrace.kernels.random import CACHE_LINE

# Values of so many columns are held in registers while they are added to each output's scores.
_COLUMNS_AT_ONCE = 4


def screened_scores(
    k: Builder,
    first: Num,
    is_by_column: bool,
    *,
    features: Pointer,
    row_stride: Num,
    column_stride: Num,
    columns: Num,
    bounds: Pointer,
    centres: Pointer,
    slopes: Pointer,
    offsets: Pointer,
    outputs: Num,
    scores: Pointer,
    outside: Pointer,
    rows: Num,
    end: Num,
    height: Num,
    stop: Pointer,
) -> None:
    """Fills `scores`, which is (outputs, rows), from row `first` up to `end`.

    Their number and a block's `height` must be multiples of the lanes. A row gets a 1 in `outside`
    if any of its values is NaN or beyond `bounds`, which is (2, columns). Each lane is a row, so
    the layout of the features changes no bit of a score.
    """
    lanes = vector_lanes(scores.dtype)

    def load(row: Num, column: Num) -> Num:
        cells = features + row * row_stride + column * column_stride
        if is_by_column:
            return cells.load(0, lanes).astype(scores.dtype)
        return cells.gather([lane * row_stride for lane in range(lanes)]).astype(scores.dtype)

    for top in k.range(first, end, height):
        k.return_if(stop.is_set())
        bottom = maths.minimum(top + height, end)
        for output in k.range(0, outputs):
            for row in k.range(top, bottom, lanes):
                scores[output * rows + row] = offsets[output].spread(lanes)
        for left, width in k.chunks(columns, _COLUMNS_AT_ONCE, 1):
            some = [left + at for at in range(width)]
            known = [(bounds[at], bounds[columns + at], centres[at]) for at in some]
            for row in k.range(top, bottom, lanes):
                if not is_by_column:
                    # The next block is fetched from front to back while this one is scored.
                    done = left * height + (row - top) * width
                    for cell in range(0, lanes * width, CACHE_LINE // features.dtype.itemsize):
                        (features + bottom * row_stride + done + cell).prefetch()
                is_inside, centred = k.constant(True, bool, lanes), []
                for column, (low, high, centre) in zip(some, known, strict=True):
                    values = load(row, column)
                    is_inside &= (values >= low) & (values <= high)
                    centred.append(values - centre)
                with k.when((~is_inside).any()):
                    outside[row] = select(is_inside, outside.load(row, lanes), 1)
                for output in k.range(0, outputs):
                    total = scores.load(output * rows + row, lanes)
                    for column, values in zip(some, centred, strict=True):
                        total = maths.multiply_add(values, slopes[output * columns + column], total)
                    scores[output * rows + row] = total
