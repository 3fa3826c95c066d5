"""Preconditioned L-BFGS on several penalised losses at once, which share each evaluation."""

from collections import deque
from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np

from gradrace.base.arrays import Array

_MEMORY = 6


class Evaluated(Protocol):
    """Each lane's weights, with its loss and its gradient there, both without the penalty."""

    @property
    def weights(self) -> Array: ...
    @property
    def losses(self) -> Array: ...
    @property
    def gradients(self) -> Array | None: ...


T = TypeVar("T", bound=Evaluated)


def _dot(a: Array, b: Array) -> Array:
    return np.asarray(np.vecdot(a.reshape(len(a), -1), b.reshape(len(b), -1))[:, None, None])


@np.errstate(all="ignore")
def minimise(
    evaluate: Callable[[Array], T],
    point: T,
    penalties: Array,
    precondition: Callable[[Array], Array],
    enough: float,
    share: float,
    most_passes: int,
) -> tuple[T, bool]:
    """Descends until no lane expects to gain more than `enough`, plus that `share` of its value.

    Returns where it ended, and whether it got that far within `most_passes`.
    """

    def penalised(evaluated: T) -> tuple[Array, Array]:
        pull = penalties * evaluated.weights
        return evaluated.losses[:, None, None] + _dot(
            pull, evaluated.weights
        ) / 2, evaluated.gradients + pull

    weights, (values, gradients) = point.weights, penalised(point)
    history, scales = deque[tuple[Array, Array, Array]](maxlen=_MEMORY), np.ones_like(values)
    lengths, is_current = np.ones_like(values), True
    for _ in range(most_passes):
        uphill, parts = gradients.copy(), []
        for step, change, inverse in reversed(history):
            parts.append(part := inverse * _dot(step, uphill))
            uphill -= part * change
        uphill = precondition(uphill) * scales
        for (step, change, inverse), part in zip(history, reversed(parts), strict=True):
            uphill += (part - inverse * _dot(change, uphill)) * step
        falls = _dot(gradients, uphill) * lengths
        if not (going := falls / 2 > enough + share * values).any():
            break
        step = uphill * np.where(going, -lengths, 0)
        point = evaluate(weights + step)
        tried, slopes = penalised(point)
        taken = going & (tried <= values - 1e-4 * falls)
        # A lane that overshot tries a shorter step in the next pass, while the others go on.
        lengths = np.where(taken, 1, np.where(going, lengths / 4, lengths))
        is_current = bool((taken == going).all())
        if not is_current:
            step, slopes = step * taken, np.where(taken, slopes, gradients)
        change = slopes - gradients
        if (curved := (curvature := _dot(step, change)) > 0).any():
            history.append((step, change, np.where(curved, 1 / curvature, 0)))
            scales = np.where(curved, curvature / _dot(change, precondition(change)), scales)
        weights, values, gradients = weights + step, np.where(taken, tried, values), slopes
    return point if is_current else evaluate(weights), not going.any()
