"""What every loss states about itself, and what follows from that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from gradrace.base.arrays import Array
from gradrace.losses.links import Link
from gradrace.tracing.program import Program
from gradrace.tracing.value import Operand, Value, variable


class Row(NamedTuple):
    """One row's loss, its first two derivatives in the score, and whether its class is right."""

    value: Operand
    slope: Operand
    curvature: Operand
    correct: Operand = 0


class Terms(NamedTuple):
    """The same for many rows. Slopes and curvatures are (rows, outputs), and values (rows, 1)."""

    values: Array
    slopes: Array
    curvatures: Array


@dataclass(frozen=True)
class Loss(ABC):
    """A convex function of a row's scores and its target.

    A loss's name is its class's, in lower case, and its settings are its fields. The attributes
    that have no default here must be stated by each loss, since a wrong guess would go unnoticed.
    A loss with settings of its own must be a frozen dataclass again, with a default for each.
    """

    # A width in the target's units, such as Huber's threshold. Kernels read it as they run, so a
    # new value compiles nothing. It is a setting only if `estimates_delta` says so.
    delta: float = 0.0

    link: ClassVar[Link]
    # The second derivative in the score where a standardised model starts.
    start_curvature: ClassVar[float]
    # Whether the second derivative is constant, so that one Newton step finds the optimum.
    is_quadratic: ClassVar[bool] = False
    # Whether the second derivative jumps, so that a nearby point's may be far off.
    curvature_jumps: ClassVar[bool] = False
    # Whether the slope jumps. A `delta` above 0 must then round the kink off. Scores and their
    # wording take such a loss for a quantile loss, so it must state its `quantile` too.
    has_kink: ClassVar[bool] = False
    # Whether `delta` is a setting that comes from the residuals unless the user gives it.
    # Scores and standard errors take such a loss for Huber's, with `delta` as its threshold.
    estimates_delta: ClassVar[bool] = False
    # Whether the mean fixes the variance, as for counts. Otherwise the residuals measure it.
    has_fixed_dispersion: ClassVar[bool] = False

    @property
    @abstractmethod
    def degree(self) -> float:
        """Multiplying targets, predictions and `delta` by c multiplies the loss by c**degree."""

    @property
    def variance_power(self) -> float:
        """The variance of an amount grows as its mean to this power."""
        return 0.0

    @property
    def quantile(self) -> float | None:
        """The quantile of the target that serves as the baseline, or None for the mean.

        The baseline is the constant prediction that a model must beat. There is no third choice.
        """
        return None

    @property
    @abstractmethod
    def program(self) -> Program | None:
        """One row's loss for the kernels. None stands for softmax, which they have built in."""

    @abstractmethod
    def terms(self, scores: Array, targets: Array, target_factor: float = 1.0) -> Terms:
        """Evaluates the loss in NumPy. The targets were multiplied by `target_factor`."""

    def check_settings(self) -> None:
        """Raises `InputError` if a setting is out of its range."""
        return

    def check_targets(self, targets: Array, name: str) -> None:
        """Raises `InputError` if the loss is not defined for these amounts."""
        return

    def outputs(self, classes: int) -> int:
        """Returns how many scores a row has."""
        return 1

    def dispersion(self, mean_loss: float) -> float:
        """Returns what a sum of losses is divided by to give a negative log-likelihood."""
        return 1.0 if self.has_classes else 2 * mean_loss

    def smoothed(self, scale: float) -> Self:
        """Returns a loss with no kink and much the same optimum, for residuals of that scale."""
        return self

    def start_curvature_of(self, outputs: int) -> float:
        return self.start_curvature

    def curvature_times(self, curvatures: Array, changes: Array) -> Array:
        """Returns how each row's slopes change when its scores do."""
        return np.asarray(curvatures * changes)

    def own_curvatures(self, curvatures: Array) -> Array:
        """Returns each row's second derivative in each of its scores alone."""
        return curvatures

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def has_classes(self) -> bool:
        return self.link.task == "classification"

    @property
    def couples_outputs(self) -> bool:
        """Whether a row's scores act on each other, as under softmax."""
        return self.program is None

    @property
    def lacks_delta(self) -> bool:
        """Whether `delta` is still to be estimated."""
        return self.estimates_delta and not self.delta

    @property
    def settings(self) -> dict[str, float]:
        """The values that a user may give, by name."""
        names = (field.name for field in fields(self))
        return {
            name: getattr(self, name) for name in names if name != "delta" or self.estimates_delta
        }


class RowLoss(Loss):
    """A loss of one score for each row. It is written once, as `row`, for kernels and NumPy."""

    @abstractmethod
    def row(self, score: Value, target: Value, delta: Value) -> Row:
        """Returns one row's loss and its derivatives in the score.

        The arguments are recorded values, so branch with `where` from `tracing/functions.py`, and
        not with `if`. Settings are plain numbers. Under the identity link, the loss must depend on
        `score - target` alone, since standard errors evaluate it on the residuals.
        """

    @cached_property
    def program(self) -> Program:
        return Program.record(self.row(*map(variable, ("score", "target", "delta")))._asdict())

    def terms(self, scores: Array, targets: Array, target_factor: float = 1.0) -> Terms:
        inputs = {"score": scores, "target": targets[:, None], "delta": self.delta * target_factor}
        row = self.program.run_numpy(inputs)
        return Terms(row["value"], row["slope"], np.broadcast_to(row["curvature"], scores.shape))
