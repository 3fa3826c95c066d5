"""Newton's method and L-BFGS as entrants of a race, where the update rules are measured by them."""

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.engine.solvers import Solver, Visit
from gradrace.problems.problem import Problem, Solvable
from gradrace.solvers.lbfgs import run_lbfgsb
from gradrace.solvers.spectra import spectra
from gradrace.tracing.intervals import EPS

_MOST_NEWTON_PARAMETERS = 2000
# Newton's method ends at a step that is this share of the point's size.
_AT_REST = 1e-13
# Below this share, a step that is no shorter than the last is rounding noise.
_NOISE = 1e-9
# SciPy counts in 32 bits, and a line search takes at most so many calls.
_MOST_LBFGS_STEPS, _CALLS_PER_STEP = 10**8, 20


class Newton(Solver):
    """Steps to where the Hessian says the gradient is 0, be it a saddle."""

    name = "newton"

    def in_symbols(self) -> str:
        return say("θ −= ηH⁻¹g, with H the Hessian")

    def check(self, problem: Problem) -> None:
        super().check(problem)
        if problem.size > _MOST_NEWTON_PARAMETERS:
            raise InputError(
                "newton takes at most {most:,} parameters. Use lbfgs.", most=_MOST_NEWTON_PARAMETERS
            )

    def run(self, problem: Solvable, rate: float, steps: int, visit: Visit) -> None:
        point, last_length = problem.start.astype(np.float64), np.inf
        for _ in range(steps):
            value, gradient = problem.value_and_gradient(point)
            hessian = problem.hessians(point[:, None])[0]
            if not np.isfinite(value + gradient.sum() + hessian.sum()):
                visit(point * np.nan)
                return
            free = ~problem.held(point[:, None], gradient[:, None])[:, 0]
            step = _shortest_newton_step(hessian * free * free[:, None], gradient * free)
            point = problem.confine((point + rate * step)[:, None])[:, 0]
            visit(point)
            length, size = np.abs(step).max(), np.abs(point).max()
            if length <= _AT_REST * size or last_length <= length <= _NOISE * size:
                return
            last_length = length


def _shortest_newton_step(hessian: Array, gradient: Array) -> Array:
    """Returns Newton's step, which does not move along directions whose curvature is rounding."""
    spectrum = spectra(hessian[None])
    sizes = np.abs(spectrum.eigenvalues)
    is_flat = sizes <= len(gradient) * EPS * sizes.max()
    curvatures = np.where(is_flat, np.inf, spectrum.eigenvalues)
    return np.asarray(spectrum.newton_steps(gradient[None], curvatures)[0])


class LBFGS(Solver):
    """SciPy's L-BFGS, which finds its own step sizes."""

    name, has_rate = "lbfgs", False

    def in_symbols(self) -> str:
        return say("SciPy's L-BFGS, which finds its own step sizes.")

    def run(self, problem: Solvable, rate: float, steps: int, visit: Visit) -> None:
        most_steps = min(steps, _MOST_LBFGS_STEPS)
        run_lbfgsb(
            problem.value_and_gradient,
            problem.start.astype(np.float64),
            problem.box,
            lambda point, _: visit(point),
            most_steps,
            most_calls=_CALLS_PER_STEP * most_steps,
        )


SOLVERS: dict[str, Solver] = {solver.name: solver for solver in (Newton(), LBFGS())}
