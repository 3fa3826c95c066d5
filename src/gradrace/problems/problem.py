"""What a problem can offer, as types: being raced, a compiled gradient, an exact Hessian."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from gradrace.base.arrays import Array
from gradrace.facts.fact import Fact
from gradrace.kernels.call import Call
from gradrace.kernels.lanes import lanes_for
from gradrace.kernels.threads import StopFlag
from gradrace.rows.chunked import ChunkedRows
from gradrace.rows.rows import Chunk
from gradrace.rules.catalog import RULES
from gradrace.rules.classic import GD, SGD
from gradrace.rules.rule import Optimizer, Rule
from gradrace.rules.tracing import Target
from gradrace.tracing.intervals import Interval

_USUAL_BATCH = 32


@dataclass(frozen=True)
class Sampling:
    """How gradients are drawn. Without a batch size they are exact."""

    batch_size: int | None = None
    seed: int = 0
    # Steps that were taken on other data, before this data's first epoch.
    skipped: int = 0
    # The fold that a member of an ensemble leaves out.
    fold: int | None = None


class Scale(NamedTuple):
    """A typical gradient entry, and how far a parameter can safely move against it."""

    gradient: float
    distance: float


class Length(NamedTuple):
    """How one run goes through the data."""

    steps: int
    # The step after which its model was kept.
    kept: int
    batch_size: int | None
    seed: int
    # In PyTorch, its choice of the model's settings.
    model: Any = None


class Scores(NamedTuple):
    """The objective at each of some points, and the accuracy where there are classes."""

    loss: Array
    accuracy: Array | None = None


class PythonStep(NamedTuple):
    """For a problem whose gradient is Python code: what to do before and after each update."""

    # Takes the step, from 1.
    before_update: Callable[[int], None]
    # Takes the positions.
    after_update: Callable[[Array], None]


class Tensor(NamedTuple):
    """A stretch of the parameters that belongs together, such as a layer's weights."""

    shape: tuple[int, ...]
    # Not the output layer.
    hidden: bool = False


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


class Touches(NamedTuple):
    """How many parameters one step on sparse data reads, and the kernel that lists them."""

    most: int
    usual: float
    bind: Callable[[Listed, Sampling, StopFlag], Call]


class Behaviour(Protocol):
    """A part of a job that a checkpoint can know only by the results that it gives."""

    def samples(self) -> Mapping[str, Array]:
        """Returns the results that it has given so far, to be stored."""

    def changes_since(self, samples: Mapping[str, Array]) -> Sequence[Fact]:
        """Returns the ways in which it now differs from stored samples."""


class Problem(ABC):
    """What searching and ranking need, whoever does the training."""

    # The number of parameters.
    size: int
    start_loss: float
    # A loss above this has blown up.
    ceiling: float
    # A rate works if it leaves no more than this share of its optimizer's best descent undone.
    working_share: float
    # 0 for a problem without data.
    rows: int = 0
    held_out_rows: int = 0
    has_classes: bool = False
    # Whether its rows lie on disk or on other machines, and whether each chunk of them trains a
    # model of its own, to be averaged.
    in_chunks = in_parallel = False
    # The rules that are named for their batch size. 0 stands for all rows.
    fixed_batches: Mapping[type, int] = {GD: 0, SGD: 1}

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """Returns JSON values that describe the problem."""

    @abstractmethod
    def identity(self) -> dict[str, str]:
        """Returns what tells it from another problem, as it would be shown to the user."""

    @abstractmethod
    def usual_budget(self) -> int:
        """Returns a run's default length: in epochs where there are rows, and else in steps."""

    @abstractmethod
    def params_of(self, learnt: Any) -> Array:
        """Returns what a run has learnt, as parameters in the user's units."""

    @abstractmethod
    def effort(self, batch_size: int | None) -> float:
        """Returns the rough cost of one run's step or loss, counted in multiplications."""

    def compiled(self) -> "Compiled | None":
        """Returns the problem itself if its objective is known at any point, and else None."""
        return None

    def solvable(self) -> "Solvable | None":
        """Returns the problem itself if it has an exact gradient and Hessian, and else None."""
        return None

    def network(self) -> "Network | None":
        """Returns the problem itself if it is a network, and else None."""
        return None

    def behaviour(self) -> Behaviour | None:
        """Begins to take samples, if the problem needs them for a checkpoint."""
        return None

    @property
    def worst_loss(self) -> float:
        """A training loss above this is clearly worse than no training."""
        return self.start_loss

    def tolerance(self, loss: float) -> float:
        """Returns how far above `loss` another may lie and still count as the same."""
        return 0.0

    def batch_for(self, optimizer: Optimizer, given: int | None) -> int | None:
        """Returns the batch size to train at, or None for exact gradients.

        `given` is the user's choice, in which 0 stands for all rows.
        """
        # A quarter of a tiny table, so that mbgd still differs from both gd and sgd.
        size = min(_USUAL_BATCH, max(self.rows // 4, 2)) if given is None else given
        size = self.fixed_batches.get(type(optimizer), size)
        return size if size and self.is_stochastic(size) else None

    def batch_rows(self, batch_size: int | None) -> int | None:
        """Returns how many rows one step takes, or None for a problem without data."""
        return (batch_size or self.rows) if self.rows else None

    def parameter_names(self) -> list[str]:
        """Returns the parameters' names, or none if they are too many or have none."""
        return []

    def failures(self) -> Sequence[Fact]:
        """Returns a note for each place where the user's function raised an exception."""
        return []

    def is_stochastic(self, batch_size: int | None) -> bool:
        """Returns whether the seed makes a difference at this batch size."""
        return True

    def steps_per_epoch(self, batch_size: int | None) -> int:
        return 1

    def code(self, optimizer: Optimizer, rate: float) -> str:
        """Returns the Python that builds this optimizer."""
        if not isinstance(optimizer, Rule):
            return repr(optimizer.name)
        code = repr(optimizer.with_rate(rate))
        return f"gradrace.{code}" if type(optimizer) in RULES.values() else code


class Network(Problem):
    """A problem without a known optimum. Its runs are scored on the way, on held-out rows."""

    # The loss of the best output that ignores the inputs, as far as that is known.
    constant_loss: float
    # How many numbers its training rows give it to learn.
    targets: int
    # Whether its weights show that it has been trained before.
    has_learnt = False
    # The shapes of the frozen matrices that low-rank adapters change, as in LoRA.
    adapted_shapes: Sequence[tuple[int, int]] = ()
    # Whether each row has many labels, as a language model's has.
    has_tokens = False
    # How much larger than a standardised column its inputs are.
    input_size = 1.0
    # So many multiplications take no time worth saving, where it trains.
    trifling_effort = 1e9
    # Where a run has more steps, Muon and SOAP get larger batches.
    most_matrix_steps = math.inf

    @property
    def is_pretrained(self) -> bool:
        """Whether it is fine-tuned, as a whole or through adapters, and so needs low rates."""
        return self.has_learnt or bool(self.adapted_shapes)

    @abstractmethod
    def hidden_shapes(self) -> list[tuple[int, int]]:
        """Returns the shapes of the hidden matrices that train."""

    @abstractmethod
    def effort(self, batch_size: int | None) -> float:
        """Returns the number of multiplications in one batch's forward pass."""

    @abstractmethod
    def parts(self, learnt: Any) -> Array:
        """Returns what each part of the judging rows adds to the mean loss and accuracy.

        Its shape is (2, parts).
        """

    @abstractmethod
    def continued(self, learnt: Any) -> Self:
        """Returns the same problem, with runs that start from what was learnt."""

    def network(self) -> Self:
        return self

    def recipe(self, optimizer: Optimizer, rate: float, run: Length) -> str | None:
        """Returns Python that trains such a run outside a race, if there is any."""
        return None


class Gradient(ABC):
    """What the kernels need to take a step. Points are (parameters, runs), in training's units."""

    dtype: np.dtype[Any]
    # Its runs take turns on the caller's thread.
    in_python: bool = False
    # Its runs may come so near to 0 that denormal numbers would slow them down.
    underflows: bool = False
    # Each parameter's bounds, if any has one.
    box: Interval | None = None

    @abstractmethod
    def bind_gradient(
        self, params: Array, grads: Array, sampling: Sampling, stop: StopFlag
    ) -> Call | PythonStep:
        """Returns a kernel that fills `grads` at `params` for a given step.

        Both are (packs, parameters, lanes).
        """

    def lanes(self, runs: int) -> int:
        """Returns how many of so many runs lie side by side in one vector."""
        return 1 if self.in_python else lanes_for(runs, self.dtype)

    def tensors(self) -> Sequence[Tensor]:
        """Returns the tensors that the parameters form, in order, or none for one vector."""
        return ()

    def touches(self, batch_size: int | None) -> Touches | None:
        """Returns which parameters a step reads, or None if it reads them all."""
        return None

    def stops_at_zero(self) -> Array | None:
        """Returns, under an L1 penalty, 1 for each parameter that a step may not take across 0."""
        return None

    def target(self) -> Target:
        """Returns what a rule's step must allow for."""
        has_biases = any(len(tensor.shape) > 1 for tensor in self.tensors())
        return Target(stops=self.stops_at_zero() is not None, has_biases=has_biases)

    def confine(self, points: Array) -> Array:
        """Returns the nearest points within the bounds."""
        if self.box is None:
            return points
        return np.asarray(points.clip(self.box.low[:, None], self.box.high[:, None]))


class Chunked(NamedTuple):
    """A problem whose rows come in chunks, and how to train on them."""

    problem: "Compiled"
    rows: ChunkedRows
    # Returns the same problem on one chunk.
    on: Callable[[Chunk], Gradient]
    # Returns the gradients over all the rows, at some points.
    gradients: Callable[[Array], Array]


class Compiled(Problem, Gradient):
    """A problem that trains in vector lanes, and whose objective is known at any point."""

    start: Array

    @abstractmethod
    def evaluate(self, points: Array) -> Array:
        """Returns the whole objective at each point, in float64 and in the user's units."""

    @abstractmethod
    def scale(self, batch_size: int | None) -> Scale:
        """Returns the sizes that place a grid of learning rates."""

    def start_for(self, seed: int) -> Array:
        """Returns where a run with this seed starts."""
        return self.start

    def chunked(self) -> Chunked | None:
        """Returns how to train it chunk by chunk, or None if all that it needs is in memory."""
        return None

    def compiled(self) -> Self:
        return self

    def scores(self, points: Array) -> Scores:
        """Returns the objective at each point, and the accuracy where there are classes."""
        return Scores(self.evaluate(points))

    def held_out_scores(self, points: Array) -> Scores | None:
        """Returns the scores on the held-out rows, if there are any, without the penalty."""
        return None

    def in_user_units(self, points: Array) -> Array:
        """Returns the points in the user's units, with one row for each."""
        return np.array(points.T, np.float64)

    def params_of(self, learnt: Any) -> Array:
        return np.asarray(self.in_user_units(learnt[:, None])[0])


class Solvable(Compiled):
    """A problem with an exact gradient and Hessian, so that it can be solved and checked."""

    @abstractmethod
    def value_and_gradient(self, point: Array) -> tuple[float, Array]:
        """Returns the objective and its gradient, in float64 and in the units of training."""

    @abstractmethod
    def hessians(self, points: Array) -> Array:
        """Returns the Hessians as (points, parameters, parameters), in the units of training."""

    def solvable(self) -> Self:
        return self

    def held(self, points: Array, slopes: Array) -> Array:
        """Returns a flag for each parameter that a bound keeps from going downhill."""
        if self.box is None:
            return np.zeros(points.shape, bool)
        low, high = (end.reshape(-1, *[1] * (points.ndim - 1)) for end in self.box)
        held = ((points <= low) & (slopes > 0)) | ((points >= high) & (slopes < 0))
        return np.asarray(held | (low == high))
