"""Surveys a Python function, of which only values and perhaps a gradient are known."""

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.bottoms import bottom_near
from gradrace.diagnosis.proofs import Kind, classify_by_values
from gradrace.diagnosis.survey import MOST_STEPS, Goals, Survey
from gradrace.problems.python_function import PythonFunction

# About so many calls of the function may go into the Hessians of one search.
_CALLS_FOR_A_SEARCH = 1e5


class PythonSurvey(Survey):
    """Takes one point at a time, since points share nothing of the cost of a call."""

    function: PythonFunction

    def __init__(self, function: PythonFunction, near: float) -> None:
        steps = int(np.clip(_CALLS_FOR_A_SEARCH / function.size**2, 4, MOST_STEPS))
        super().__init__(function, near, 1, steps)

    def classify(self, points: Array) -> tuple[Array, Array]:
        return classify_by_values(self.function, points, self.tolerances(points))

    def check_goals(self, points: Array, goals: Array, worth_checking: Array) -> Goals:
        # `bottom_near` checks a minimum in each variable's own scale. `classify` takes the rest.
        others, bottoms = np.where(worth_checking, goals, np.nan), {}
        for at in np.flatnonzero(worth_checking):
            if bottom := bottom_near(self.function, goals[:, at], self.near):
                bottoms[at], others[:, at] = bottom, np.nan
        kinds, radii = self.classify(others)
        tolerances = self.tolerances(points)
        for at, bottom in bottoms.items():
            goals[:, at], kinds[at] = bottom.point, Kind.MINIMUM
            radii[:, at], tolerances[:, at] = bottom.reach, bottom.tolerance
        return Goals(goals, kinds, radii, tolerances, np.zeros(len(kinds), bool))
