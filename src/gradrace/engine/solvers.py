"""What the engine needs of a solver that joins a race. The solvers themselves are in `solvers/`."""

from abc import abstractmethod
from collections.abc import Callable

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.problems.problem import Problem, Solvable
from gradrace.rules.rule import Optimizer

# Is called with the point after each step.
Visit = Callable[[Array], None]


class Solver(Optimizer):
    """An optimizer that takes its own steps with exact derivatives, and has no update rule."""

    has_rate = True

    @abstractmethod
    def run(self, problem: Solvable, rate: float, steps: int, visit: Visit) -> None:
        """Takes up to so many steps from the problem's start, and visits the point after each."""

    def check(self, problem: Problem) -> None:
        if not isinstance(problem, Solvable):
            raise InputError(
                "{name} is not for networks. Name an optimizer such as adam.", name=self.name
            )
        if problem.stops_at_zero() is not None:
            raise InputError("{name} needs a smooth loss, and cannot take --l1.", name=self.name)
