"""A network whose first layer embeds each column. Its runs are the members of an ensemble."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels import embedding, lanes
from gradrace.kernels.activations import ACTIVATIONS
from gradrace.kernels.call import bind
from gradrace.kernels.embedding import ENTRY, VALUES
from gradrace.kernels.layers import Form
from gradrace.problems.data import Names, Task
from gradrace.problems.network import NetworkProblem
from gradrace.problems.problem import Sampling, Scores, Tensor
from gradrace.rows.bins import Bins
from gradrace.rows.rows import Chunk, Picker, Rows

# A column's line sees its value in robust standard units, squashed to stay within so many.
_SQUASHED = 3.0
# A column's scale learns so many times as fast as a weight, so that useless columns soon fade.
_SCALE_GAIN = 8.0
# `ramp_gain` holds for so many bins. A function's roughness then does not depend on their number.
_USUAL_BINS = 48
# The hidden layers start at this share of Glorot's size.
_START_SIZE = 0.5
# For classes, half the squared score is added to a row's loss, weighing as much as so many rows.
_SCORE_PRIOR = 4.0
# Whether a member has diverged is read from so many rows.
_CHECKED_ROWS = 256


@dataclass(frozen=True)
class Design:
    """The form of an embedded network, and what keeps it from learning noise."""

    hidden: tuple[int, ...]
    activation: str = "smooth"
    # The share of the hidden units that each row silences.
    dropout: float = 0.0
    # How fast a number's ramps learn, beside the weights.
    ramp_gain: float = 1.0
    # Whether it learns what the linear model misses, and not the target itself.
    corrects_linear: bool = False


@dataclass(frozen=True)
class Spread:
    """How the rows lie among the entries of the tables."""

    bins: Bins
    # For each bin, how far the variable of its column's line rises across it.
    rises: Array
    # For each bin, its ramp's mean over the rows. For any other entry, its share of the rows.
    means: Array

    @classmethod
    def of(cls, bins: Bins, positions: Array) -> Spread:
        """Measures it on a sample of the rows' positions."""
        firsts, entries = bins.firsts, positions.astype(np.int64)
        places = (entries + firsts[:-1]).ravel()
        counts = np.bincount(places, minlength=firsts[-1])
        fractions = np.bincount(places, (positions - entries).ravel(), firsts[-1])
        rises, means = np.zeros(firsts[-1]), counts / len(positions)
        for column, knots, _ in bins.numbers:
            own = slice(firsts[column], firsts[column] + len(knots))
            below = counts[own].cumsum()
            means[own] = (below[-1] - below + fractions[own]) / max(below[-1], 1)
            rises[own] = np.diff(_squashed(knots, below), append=np.nan)
        return cls(bins, np.nan_to_num(rises), means)


def _squashed(knots: Array, below: Array) -> Array:
    """Returns the knots centred, scaled by the quartiles, and squashed. `below` counts rows."""
    low, middle, high = knots[np.searchsorted(below, below[-1] * np.array([0.25, 0.5, 0.75]))]
    scaled = (knots - middle) / ((high - low) or np.ptp(knots) / 2 or 1.0)
    return np.asarray(scaled / np.hypot(1, scaled / _SQUASHED))


class EmbeddedNetwork(NetworkProblem):
    """Takes rows of positions, each followed by the linear model's scores.

    Its parameters are the embedding's, as `kernels/embedding.py` lays them out, and then the dense
    layers'. A run leaves out the fold that its sampling names.
    """

    def __init__(
        self,
        rows: Rows,
        task: Task,
        design: Design,
        spread: Spread,
        trains: Sequence[Picker],
        start_scores: Array,
    ) -> None:
        """`rows` are scaled already. `trains` picks each member's rows.

        The output layer's biases begin at `start_scores`, in the units of training.
        """
        self.design, self._spread, self._trains = design, spread, trains
        self._start_scores, bins = start_scores, spread.bins
        # Spare entries let the dense layers begin on a cache line.
        self._entries = int(bins.firsts[-1] + -(bins.firsts[-1] + 2 * bins.count) % VALUES)
        self._embedding_size = (self._entries + 2 * bins.count) * VALUES
        task = replace(task, hidden=design.hidden, single_precision=True, l2=0.0, l1=0.0)
        super().__init__(rows, None, replace(task, scale=True, intercept=True), Names((), ""))
        self.size += self._embedding_size
        self._dropout = float(design.dropout)
        # Without this, the scores of rows that are easy to tell apart would grow for ever.
        self._score_penalty = _SCORE_PRIOR / rows.count if task.classes else None

    @property
    def folds(self) -> int:
        return len(self._trains)

    @property
    def inputs(self) -> int:
        return VALUES * self._spread.bins.count

    def start_for(self, seed: int) -> Array:
        """Returns ramps and levels at 0, random lines, and small random hidden layers."""
        rng, columns = np.random.default_rng(seed), self._spread.bins.count
        lines, layers = rng.uniform(-1, 1, columns * VALUES), self._random_layers(rng)
        for layer in layers:
            layer *= _START_SIZE
        layers[-1][-1] = self._start_scores
        parts = np.zeros(self._entries * VALUES), lines, np.zeros_like(lines), *layers
        return np.concatenate([part.ravel() for part in parts], dtype=self.dtype)

    def tensors(self) -> list[Tensor]:
        """Returns the entries, which decay, then the lines and scales, and then the layers."""
        lines_and_scales = self._embedding_size - self._entries * VALUES
        return [Tensor((self._entries, VALUES)), Tensor((lines_and_scales,)), *super().tensors()]

    def lanes(self, runs: int) -> int:
        return 1

    def scores(self, points: Array) -> Scores:
        """Returns the loss on a few rows, which is enough to tell that a run has diverged."""
        rows = self.training.first
        few = replace(rows, subset=np.asarray(rows.used(rows.spread_out(_CHECKED_ROWS))))
        return self._mean_scores(few, points)

    def member(self, point: Array) -> Array:
        """Returns a trained network as its tables and then its layers.

        Its scores are in the user's units, but lack `units.offset`, which would cost them digits.
        """
        point, tables = np.ascontiguousarray(point), self._tables()
        firsts = self._spread.bins.firsts
        bind(embedding.fill_tables, tables=tables, params=point)()
        entries = tables["tables"][: firsts[-1]].astype(np.float64)
        for column, knots, _ in self._spread.bins.numbers:
            # In float32 a bin ends only nearly where the next one begins.
            bins = entries[firsts[column] : firsts[column] + len(knots)]
            bins[:-1, VALUES:] = np.diff(bins[:, :VALUES], axis=0)
        for column in np.flatnonzero(self._spread.bins.knot_counts == 0).tolist():
            own = slice(firsts[column], firsts[column + 1])
            if not self._spread.means[own][0]:
                # No row has taught it what an unseen level is, so that is the average level.
                entries[firsts[column]] = self._spread.means[own] @ entries[own]
        *hidden, last = self.layers(point[self._embedding_size :].astype(np.float64))
        last *= self.units.score
        return np.concatenate([part.ravel() for part in (entries, *hidden, last)], dtype=np.float64)

    def _scaled(self, rows: Rows) -> Rows:
        return rows

    def _rows_for(self, sampling: Sampling) -> Chunk:
        rows = self.training.first
        return (sampling.fold is not None and rows.where(self._trains[sampling.fold])) or rows

    def _form(self, lanes: int) -> Form:
        activation = ACTIVATIONS[self.design.activation]
        return Form(len(self.widths), activation, lanes, self.design.corrects_linear)

    def _embedding(self) -> tuple[Array | None, dict[str, Any] | None]:
        return self._spread.bins.firsts, self._tables()

    def _tables(self) -> dict[str, Any]:
        """Returns the fields of a kernel's `Tables`, with working space for one thread."""
        bins, rises, means = self._spread.bins, self._spread.rises, self._spread.means
        sizes, bin_ends = np.diff(bins.firsts), bins.firsts[:-1] + bins.knot_counts
        ramp_gains = self.design.ramp_gain * np.sqrt(_USUAL_BINS / np.maximum(sizes - 2, 1))
        is_bin = np.arange(bins.firsts[-1]) < bin_ends.repeat(sizes)
        return {
            "columns": bins.count,
            "entries": self._entries,
            "firsts": bins.firsts,
            "bin_ends": bin_ends,
            "rises": rises.astype(self.dtype),
            "means": means.astype(self.dtype),
            "gains": np.where(is_bin, ramp_gains.repeat(sizes), 1).astype(self.dtype),
            "scale_gain": _SCALE_GAIN,
            "tables": lanes.zeros((self._entries, ENTRY), self.dtype),
            "table_grads": lanes.zeros((self._entries, ENTRY), self.dtype),
        }
