"""L-BFGS: SciPy's for one function, and our own for several penalties that share each pass."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from gradrace.base.arrays import Array
from gradrace.tracing.intervals import Interval

# So many past steps shape the next one.
_MEMORY = 6
# A step is accepted if it gains this share of what its slope promises (Armijo's condition).
SUFFICIENT_DECREASE = 1e-4
# A step that is refused is tried again, so many times shorter.
_BACKTRACKING = 4


class _Interrupted(Exception):
    """Carries a caller's StopIteration past SciPy, which would swallow it."""


def run_lbfgsb(
    value_and_gradient: Callable[[Array], tuple[float, Array]],
    start: Array,
    box: Interval | None,
    after_step: Callable[[Array, float], bool | None],
    most_steps: float,
    most_calls: int = 10**9,
    ftol: float = 0.0,
    gtol: float = 0.0,
) -> None:
    """Runs SciPy's L-BFGS-B, whose tolerances `ftol` and `gtol` are.

    `after_step` gets each new point with its value, and may return True to end the run.
    """
    from scipy.optimize import OptimizeResult, minimize

    def callback(intermediate_result: OptimizeResult) -> None:
        try:
            is_done = after_step(intermediate_result.x, intermediate_result.fun)
        except StopIteration as stop:
            raise _Interrupted from stop
        if is_done:
            raise StopIteration

    try:
        minimize(
            value_and_gradient,
            start,
            method="L-BFGS-B",
            jac=True,
            bounds=np.transpose(box) if box else None,
            callback=callback,
            options={"maxiter": most_steps, "maxfun": most_calls, "ftol": ftol, "gtol": gtol},
        )
    except _Interrupted:
        raise StopIteration from None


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
    """Returns each lane's dot product, shaped to multiply that lane's weights."""
    return np.asarray(np.vecdot(a.reshape(len(a), -1), b.reshape(len(b), -1))[:, None, None])


class _Secant(NamedTuple):
    """A past step of each lane, and how the gradient changed over it."""

    step: Array
    change: Array
    # 1 over their dot product, or 0 in a lane that is to ignore this step.
    inverse: Array


class _InverseHessians:
    """Estimates each lane's inverse Hessian from a preconditioner and the last few steps."""

    def __init__(self, precondition: Callable[[Array], Array], lanes: int) -> None:
        self._precondition = precondition
        self._secants = deque[_Secant](maxlen=_MEMORY)
        self._scales = np.ones((lanes, 1, 1))

    def times(self, gradients: Array) -> Array:
        """Returns the product with the gradients, by the two-loop recursion."""
        product, shares = gradients.copy(), []
        for step, change, inverse in reversed(self._secants):
            shares.append(inverse * _dot(step, product))
            product -= shares[-1] * change
        product = self._precondition(product) * self._scales
        for (step, change, inverse), share in zip(self._secants, reversed(shares), strict=True):
            product += (share - inverse * _dot(change, product)) * step
        return product

    def update(self, step: Array, change: Array) -> None:
        curvature = _dot(step, change)
        is_curved = curvature > 0
        if is_curved.any():
            self._secants.append(_Secant(step, change, np.where(is_curved, 1 / curvature, 0)))
            scales = curvature / _dot(change, self._precondition(change))
            self._scales = np.where(is_curved, scales, self._scales)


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
    """Minimises one loss under several L2 penalties, each in a lane of its own.

    It descends until no lane expects to gain more than `enough` plus that `share` of its value.
    Returns where it ended, and whether it got that far within `most_passes`.
    """

    def penalised(evaluated: T) -> tuple[Array, Array]:
        pull = penalties * evaluated.weights
        values = evaluated.losses[:, None, None] + _dot(pull, evaluated.weights) / 2
        return values, evaluated.gradients + pull

    weights = point.weights
    values, gradients = penalised(point)
    inverse_hessians = _InverseHessians(precondition, len(weights))
    lengths, took_every_step = np.ones_like(values), True
    for _ in range(most_passes):
        uphill = inverse_hessians.times(gradients)
        promised = _dot(gradients, uphill) * lengths
        going = promised / 2 > enough + share * values
        if not going.any():
            break
        step = uphill * np.where(going, -lengths, 0)
        point = evaluate(weights + step)
        new_values, new_gradients = penalised(point)
        accepted = going & (new_values <= values - SUFFICIENT_DECREASE * promised)
        # A lane that overshot tries a shorter step in the next pass, while the others go on.
        lengths = np.where(accepted, 1, np.where(going, lengths / _BACKTRACKING, lengths))
        took_every_step = bool((accepted == going).all())
        if not took_every_step:
            step, new_gradients = step * accepted, np.where(accepted, new_gradients, gradients)
        inverse_hessians.update(step, new_gradients - gradients)
        weights, gradients = weights + step, new_gradients
        values = np.where(accepted, new_values, values)
    return point if took_every_step else evaluate(weights), not going.any()
