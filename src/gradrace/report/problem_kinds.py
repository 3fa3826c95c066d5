"""What pictures need to know of each kind of problem, beyond its loss at any point.

This is the one place where a picture depends on a problem's type.
"""

from dataclasses import dataclass
from functools import cached_property, singledispatch

from gradrace.base.messages import say
from gradrace.problems.curve import CurveProblem
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Solvable
from gradrace.report import live_objectives
from gradrace.report.live_objectives import LiveObjective
from gradrace.report.over_data import OverData, boundary_over_data, curve_over_data, line_over_data


@dataclass(frozen=True)
class ProblemKind:
    """What is known of any problem with a map. A Python function has no more than this."""

    problem: Solvable

    def axis_titles(self) -> list[str]:
        """Returns a title for each named parameter."""
        return self.problem.parameter_names()

    @cached_property
    def over_data(self) -> OverData | None:
        """How to draw a run's model over the data, if two dimensions can show it."""
        return None

    def live_objective(self) -> LiveObjective | None:
        """Returns the objective as a program that the live page can run, if there is one."""
        return None

    def noise(self) -> float | None:
        """Returns the size of the noise on its gradients, or None if it cannot have any."""
        return None


@dataclass(frozen=True)
class _Formula(ProblemKind):
    problem: FormulaProblem

    def live_objective(self) -> LiveObjective:
        return live_objectives.of_formula(self.problem)

    def noise(self) -> float | None:
        return self.problem.noise


@dataclass(frozen=True)
class _Curve(ProblemKind):
    problem: CurveProblem

    @cached_property
    def over_data(self) -> OverData | None:
        return curve_over_data(self.problem) if self.problem.curve.width == 1 else None

    def live_objective(self) -> LiveObjective:
        return live_objectives.of_curve(self.problem)


@dataclass(frozen=True)
class _Linear(ProblemKind):
    problem: LinearProblem

    def axis_titles(self) -> list[str]:
        intercept = self.problem.size - 1
        return [
            say("intercept") if index == intercept else say("slope of {name}", name=name)
            for index, name in enumerate(self.problem.parameter_names())
        ]

    @cached_property
    def over_data(self) -> OverData | None:
        problem, features = self.problem, self.problem.size - 1
        if problem.outputs > 1 or problem.sparse_rows:
            return None
        if features == 1:
            return line_over_data(problem)
        return boundary_over_data(problem) if features == 2 and problem.classes else None

    def live_objective(self) -> LiveObjective | None:
        return live_objectives.of_linear_model(self.problem)


@singledispatch
def kind_of(problem: Solvable) -> ProblemKind:
    """Returns what pictures need to know of this problem."""
    return ProblemKind(problem)


kind_of.register(FormulaProblem, _Formula)
kind_of.register(CurveProblem, _Curve)
kind_of.register(LinearProblem, _Linear)
