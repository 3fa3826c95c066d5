"""What a race needs from a problem."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.kernels.call import Call
from gradrace.kernels.lanes import lanes_for
from gradrace.kernels.threads import StopFlag
from gradrace.rules.catalog import RULES
from gradrace.rules.rule import Rule


@dataclass(frozen=True)
class Sampling:
    """How gradients are drawn. Without a batch size they are exact."""

    batch_size: int | None = None
    seed: int = 0
    # Steps that were taken on other data, before this data's first epoch.
    skipped: int = 0


class Scale(NamedTuple):
    """A typical gradient entry, and how far a parameter can safely move against it."""

    gradient: float
    distance: float


class Scores(NamedTuple):
    loss: Array
    accuracy: Array | None = None


class PythonStep(NamedTuple):
    """For a problem whose gradient is Python code: what to do before and after each update."""

    fill_gradient: Callable[[], None]
    # Takes the positions.
    after_update: Callable[[Array], None]


class Touches(NamedTuple):
    """How many parameters one step on sparse data reads."""

    most: int
    usual: float


class Listed(NamedTuple):
    """One pack of runs, as a step on sparse data finds it."""

    # Each parameter's lanes lie `stride` after the one before.
    params: Array
    stride: int
    # The step fills in a count and the parameters it reads, and their gradients in that order.
    touched: Array
    grads: Array
    # To be called with the step before, once they are listed.
    catch_up: Call | None
    # How far a unit of gradient moves a parameter in the end, for each lane.
    gains: Array


class Problem(ABC):
    """Points are arrays of (parameters, runs), in the units that training uses."""

    dtype: np.dtype[Any]
    start: Array
    start_loss: float
    # A loss above this has blown up.
    ceiling: float
    # A rate works if it leaves no more than this share of its optimizer's best descent undone.
    working_share: float
    # 0 for a problem without data.
    rows: int = 0
    # Its runs take turns on the caller's thread.
    in_python: bool = False
    # A network has no optimum to check against, so its runs are followed on held-out rows.
    is_network: bool = False
    # Set where the user's loader decides it.
    fixed_batch: int | None = None

    def start_for(self, seed: int) -> Array:
        return self.start

    def bind_gradient(
        self, params: Array, grads: Array, sampling: Sampling, stop: StopFlag
    ) -> Call | PythonStep:
        """A kernel that fills `grads` for a given step. Both are (packs, parameters, lanes)."""
        raise self._lacks("gradient for the kernels")

    def lanes(self, runs: int) -> int:
        """How many of so many runs lie side by side."""
        return 1 if self.in_python else lanes_for(runs, self.dtype)

    def touches(self, batch_size: int | None) -> Touches | None:
        """None where every step reads every parameter. Otherwise `bind_listed` is used."""
        return None

    def bind_listed(self, listed: Listed, sampling: Sampling, stop: StopFlag) -> Call:
        raise self._lacks("sparse gradient")

    def evaluate(self, points: Array) -> Array:
        """The whole objective at each point, in float64 and in the user's units."""
        raise self._lacks("objective apart from its runs")

    def value_and_gradient(self, point: Array) -> tuple[float, Array]:
        """Of the whole objective, in float64 and in the units of training."""
        raise self._lacks("exact gradient, which newton and lbfgs need")

    def hessians(self, points: Array) -> Array:
        """(points, parameters, parameters), in the units of training."""
        raise self._lacks("Hessian")

    def stops_at_zero(self) -> Array | None:
        """Under an L1 penalty, 1 for each parameter that a step may take to 0 but not across."""
        return None

    def confine(self, points: Array) -> Array:
        """The nearest points that are allowed."""
        return points

    def scores(self, points: Array) -> Scores:
        """The objective, and the accuracy where there are classes."""
        return Scores(self.evaluate(points))

    def held_out_scores(self, points: Array) -> Scores | None:
        """Without the penalty, on the rows held out, if any are."""
        return None

    def is_stochastic(self, batch_size: int | None) -> bool:
        """Whether the seed makes a difference at this batch size."""
        return True

    def scale(self, batch_size: int | None) -> Scale:
        """Where to place a grid of learning rates."""
        raise self._lacks("scale")

    def tolerance(self, loss: float) -> float:
        """How far above `loss` another may lie and count as the same."""
        return 0.0

    def effort(self, batch_size: int | None) -> float:
        """The rough cost of one run's step or loss, counted in multiplications."""
        return len(self.start) * (batch_size or self.rows) + 20.0

    def in_user_units(self, points: Array) -> Array:
        """One row for each point."""
        return np.array(points.T, np.float64)

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """JSON values that describe the problem."""

    def code(self, rule: Rule, rate: float) -> str:
        """The Python that builds this optimizer."""
        twin = rule.with_rate(rate)
        return f"gradrace.{twin!r}" if type(rule) in RULES.values() else repr(twin)

    def steps_per_epoch(self, batch_size: int | None) -> int:
        return -(-self.rows // batch_size) if self.rows and batch_size else 1

    @property
    def in_chunks(self) -> bool:
        """Whether its rows lie on disk or on other machines."""
        return False

    @property
    def in_parallel(self) -> bool:
        """Whether each chunk of rows trains a model of its own, to be averaged."""
        return False

    def _lacks(self, what: str) -> InputError:
        return InputError(f"this kind of problem has no {what}.")
