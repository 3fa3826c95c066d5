"""One row's loss in a kernel, and the slope of a penalty."""

from gradrace.kernels import maths
from gradrace.kernels.builder import Builder, Num, Term, Variable, select
from gradrace.kernels.pointers import Pointer
from gradrace.tracing.program import Program


def row_loss(
    loss: Program | None,
    scores: Pointer,
    stride: Term,
    outputs: Num,
    lanes: int,
    target: Num,
    delta: Num,
) -> dict[str, Num]:
    """Returns one row's `value` and `correct`, and replaces its scores by the loss's slopes.

    A loss is a program of `score` and `target`, or None for softmax, which couples the outputs.
    The lanes hold the same row in several runs or, with as many targets, several rows.
    """
    k, score = scores.k, scores.load(0, lanes)
    if loss is not None:
        results = maths.emit(loss, {"score": score, "target": target, "delta": delta}, score)
        scores[0] = results["slope"]
        return results

    def is_label(output: Num) -> Num:
        return target == output.astype(score.dtype)

    top, guess, of_label = Variable(score), Variable(score.like(0)), Variable(score)
    for output in k.range(1, outputs):
        other = scores.load(output * stride, lanes)
        guess.value = select(other > top.value, output.astype(score.dtype), guess.value)
        top.value = select(other > top.value, other, top.value)
        of_label.value = select(is_label(output), other, of_label.value)
    # Summed apart, the other classes keep their digits when the right one is near certain.
    others, labelled = Variable(score.like(0)), Variable(score.like(0))
    for output in k.range(0, outputs):
        scores[output * stride] = odds = maths.exp(scores.load(output * stride, lanes) - top.value)
        others.value += select(is_label(output), 0, odds)
        labelled.value = select(is_label(output), odds, labelled.value)
    share = 1 / (labelled.value + others.value)
    for output in k.range(0, outputs):
        odds = scores.load(output * stride, lanes)
        scores[output * stride] = select(is_label(output), -others.value, odds) * share
    value = top.value - of_label.value + maths.log1p(labelled.value - 1 + others.value)
    return {"value": value, "correct": select(guess.value == target, score.like(1), 0)}


def penalised(slope: Num, weight: Num, l2: Num, l1: Num) -> Num:
    slope, pull = slope + weight * l2.astype(weight.dtype), weight.like(l1.astype(weight.dtype))
    # At 0, the L1 penalty cancels as much of the slope as it can.
    resting = maths.maximum(maths.minimum(-slope, pull), -pull)
    return slope + select(weight > 0, pull, select(weight < 0, -pull, resting))


def add_penalties(
    k: Builder,
    _: Num,
    *,
    grads: Pointer,
    params: Pointer,
    l2: Pointer,
    l1: Pointer,
    size: Num,
    runs: Num,
) -> None:
    """Adds the penalties' slopes to gradients of shape (size, runs)."""
    for index in k.range(0, size):
        for at in k.range(index * runs, (index + 1) * runs):
            grads[at] = penalised(grads[at], params[at], l2[index], l1[index])
