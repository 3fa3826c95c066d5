"""Newton's method and L-BFGS as entrants of a race."""

import numpy as np

from gradrace.base.errors import InputError
from gradrace.engine.solvers import Solver, Visit
from gradrace.problems.problem import Problem, Solvable

_MOST_NEWTON_PARAMETERS = 2000
_AT_REST = 1e-13
# Below this size, a step that is no shorter than the last is rounding noise.
_NOISE = 1e-9


class Newton(Solver):
    """Steps to where the Hessian says the gradient is 0, be it a saddle."""

    name = "newton"

    def in_symbols(self) -> str:
        return "θ −= ηH⁻¹g, with H the Hessian"

    def check(self, problem: Problem) -> None:
        super().check(problem)
        if problem.size > (most := _MOST_NEWTON_PARAMETERS):
            raise InputError(f"newton takes at most {most:,} parameters. Use lbfgs.")

    def run(self, problem: Solvable, rate: float, steps: int, visit: Visit) -> None:
        point, last = problem.start.astype(np.float64), np.inf
        for _ in range(steps):
            value, gradient = problem.value_and_gradient(point)
            hessian = problem.hessians(point[:, None])[0]
            if not np.isfinite(value + gradient.sum() + hessian.sum()):
                visit(point * np.nan)
                return
            free = ~problem.held(point[:, None], gradient[:, None])[:, 0]
            gradient, hessian = gradient * free, hessian * free * free[:, None]
            # Scaled, the solve copes with columns of very different sizes.
            scale = np.abs(np.diag(hessian)) ** -0.5
            scale[~np.isfinite(scale)] = 1.0
            move = scale * np.linalg.lstsq(hessian * scale * scale[:, None], scale * gradient)[0]
            visit(point := problem.confine((point - rate * move)[:, None])[:, 0])
            length, size = np.abs(move).max(), np.abs(point).max()
            if length <= _AT_REST * size or last <= length <= _NOISE * size:
                return
            last = length


class LBFGS(Solver):
    """SciPy's L-BFGS, which finds its own step sizes."""

    name, has_rate = "lbfgs", False

    def in_symbols(self) -> str:
        return str(self.__doc__)

    def run(self, problem: Solvable, rate: float, steps: int, visit: Visit) -> None:
        from scipy.optimize import minimize

        most = min(steps, 10**8)
        minimize(
            problem.value_and_gradient,
            problem.start.astype(np.float64),
            jac=True,
            method="L-BFGS-B",
            bounds=problem.box and np.transpose(problem.box),
            callback=lambda point: visit(point),
            options={"maxiter": most, "maxfun": 20 * most, "ftol": 0, "gtol": 0},
        )


SOLVERS: dict[str, Solver] = {solver.name: solver for solver in (Newton(), LBFGS())}
