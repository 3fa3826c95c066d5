"""Checks a minimum of a Python function: by its Hessian, or else by the values all around it."""

import math

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.curved_bottom import curved_bottom
from gradrace.diagnosis.walled_bottom import walled_bottom
from gradrace.problems.python_function import PythonFunction
from gradrace.solvers.quasi_newton import QuasiNewton
from gradrace.solvers.vicinity import Bottom, Vicinity, lengths_at_start


@np.errstate(all="ignore")
def bottom_near(function: PythonFunction, point: Array, share: float) -> Bottom | None:
    """Returns the checked minimum at or near a point where a search has ended, if there is one."""
    here = Vicinity(function, share, point)
    if not math.isfinite(here.value):
        return None
    if bottom := curved_bottom(here):
        return bottom
    here.lengths = lengths_at_start(function, share)
    return walled_bottom(here)


def descend_to_bottom(here: Vicinity) -> Bottom | None:
    """Returns the checked minimum that L-BFGS leads to from here, if it leads to one."""
    return QuasiNewton(here).run(curved_bottom, walled_bottom)
