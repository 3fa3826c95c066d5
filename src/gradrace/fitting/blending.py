"""Weighs models by their scores on rows that they did not train on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.losses.loss import Loss

# The weights are drawn towards an even mix of the networks, as strongly as by so many rows. A few
# large errors sway the held-out loss, and one member errs more than its whole ensemble will.
_PRIOR_ROWS = 200
# A lighter model is left out, since it would slow predictions down and hardly change them.
_LIGHTEST = 0.02
# A sum of weights above 1 is drawn back as by so many rows, or a few would make a blend too sure.
_CAUTIOUS_ROWS = 10
# A blend must lower the linear model's loss by this share, and by this much log-likelihood. That
# is no formal test, but the held-out scores are of single members, which understate a blend.
_LEAST_GAIN, _LEAST_NATS = 0.005, 2.0
# A few rows may decide the loss. A blend that is no worse there by one standard error also wins if
# it is better by so many on the root of the loss, which the ordinary rows decide.
_CLEAR_ON_ORDINARY_ROWS = 4.0


class Weights(NamedTuple):
    """A blend's weight for each model, and what it adds to each output's score."""

    models: Array
    biases: Array


@dataclass(frozen=True)
class HeldOut:
    """Some rows with each model's scores, from members that left those rows out."""

    loss: Loss
    targets: Array
    # With a mean of 1.
    row_weights: Array
    # Rows with the same key are not independent of each other.
    split_keys: Array
    # Rows of one part are scored by a blend that the other parts chose.
    parts: Array
    # The best score that ignores the features, for each output.
    constant: Array
    # The shape is (models, rows, outputs). The linear model comes last.
    scores: Array
    # Flags the models that share the weight evenly, as long as the rows say nothing else.
    is_usual: Array
    # Whether the rows are the latest. Their level then says nothing of that of later ones.
    are_latest: bool = False

    def row_losses(self, scores: Array) -> Array:
        return np.asarray(self.loss.terms(scores, self.targets).values[:, 0] * self.row_weights)

    @cached_property
    def model_losses(self) -> Array:
        """Each model's mean loss."""
        return np.array([self.row_losses(scores).mean() for scores in self.scores])

    def weights(self, left_out: int | None = None) -> Weights:
        """Returns the blend with the lowest loss on all parts but one."""
        used = np.flatnonzero(self.parts != left_out)
        found = _Search(self, used).lowest()
        models = np.where(found[:-1] < _LIGHTEST * found[:-1].sum(), 0, found[:-1])
        if models.any():
            models *= found[:-1].sum() / models.sum()
        biases = (1 - models.sum()) * self.constant + found[-1] * self.shift
        return Weights(models, biases)

    @cached_property
    def by_part(self) -> dict[int, Weights]:
        """For each part, the blend that the others chose."""
        return {part: self.weights(part) for part in np.unique(self.parts).tolist()}

    @cached_property
    def blend_losses(self) -> Array:
        """Each row's loss under the blend that the other parts chose."""
        blended = np.zeros_like(self.scores[0])
        for part, (models, biases) in self.by_part.items():
            own = self.parts == part
            blended[own] = np.tensordot(models, self.scores[:, own], 1) + biases
        return self.row_losses(blended)

    def beats_linear(self, left_out: int | None = None) -> bool:
        """Returns whether the blend is better than the linear model, on all parts but one."""
        used = self.parts != left_out
        linear, blend = self.row_losses(self.scores[-1])[used], self.blend_losses[used]
        keys = np.unique(self.split_keys[used], return_inverse=True)[1]
        gain = linear.mean() - blend.mean()
        nats = gain * (keys.max() + 1) / (self.loss.dispersion(linear.mean()) or 1.0)
        if gain > _LEAST_GAIN * linear.mean() and nats > _LEAST_NATS:
            return True
        on_roots = _standard_errors(np.sqrt(linear.clip(0)) - np.sqrt(blend.clip(0)), keys)
        is_level = _standard_errors(linear - blend, keys) > -1
        return is_level and on_roots > _CLEAR_ON_ORDINARY_ROWS and not self.loss.has_classes

    @cached_property
    def shift(self) -> Array:
        """The one direction in which a blend may move all rows' scores."""
        if len(self.constant) > 1:
            return self.constant
        return np.atleast_1d(self.scores[-1].std() + self.scores[0].std())


def _standard_errors(gains: Array, keys: Array) -> float:
    """Returns the sum of the gains in its standard errors. Rows with one key count as one."""
    by_key = np.bincount(keys, gains)
    return float(by_key.sum() / (by_key.std() * len(by_key) ** 0.5 or np.inf))


class _Search:
    """Finds the weights, none below 0, and last the size of the shift."""

    def __init__(self, held_out: HeldOut, used: Array) -> None:
        self._loss, self._constant = held_out.loss, held_out.constant
        self._targets, self._row_weights = held_out.targets[used], held_out.row_weights[used]
        scores = held_out.scores[:, used] - held_out.constant
        shift = np.broadcast_to(held_out.shift, scores.shape[1:])
        self._directions = np.concatenate([scores, shift[None]]).reshape(len(scores) + 1, -1)
        self._even = held_out.is_usual / held_out.is_usual.sum()
        self._rows = len(np.unique(held_out.split_keys[used]))
        self._unit, self._keeps_level = 1.0, held_out.are_latest

    def lowest(self) -> Array:
        from scipy.optimize import LinearConstraint, minimize

        start = np.append(self._even, 0)
        bounds = [*[(0, None)] * len(self._even), (0, 0) if self._keeps_level else (None, None)]
        sums_to_one = LinearConstraint(np.append(np.ones_like(self._even), 0), 1, 1)
        constraints = [sums_to_one] if self._keeps_level and not self._loss.has_classes else []
        # The prior counts against the loss that the best of the models leaves.
        singles = np.eye(len(start))[:-1]
        self._unit = min(self._loss_at(point)[0] for point in (start, *singles)) or 1.0
        options = {"ftol": 1e-5}
        found = minimize(
            self._objective,
            start,
            method="SLSQP",
            jac=True,
            bounds=bounds,
            constraints=constraints,
            options=options,
        )
        # The last bits depend on how many threads SciPy's BLAS has.
        return np.asarray(found.x.round(5) if np.isfinite(found.fun) else start)

    @np.errstate(all="ignore")
    def _loss_at(self, point: Array) -> tuple[float, Array]:
        scores = (point @ self._directions).reshape(len(self._targets), -1) + self._constant
        values, slopes, _ = self._loss.terms(scores, self._targets)
        shares = self._row_weights / len(self._row_weights)
        return float(shares @ values[:, 0]), self._directions @ (slopes * shares[:, None]).ravel()

    def _objective(self, point: Array) -> tuple[float, Array]:
        loss, slopes = self._loss_at(point)
        # The weights' sum may fall freely, which calibrates a blend that is too sure.
        total = point[:-1].sum()
        away, excess = point[:-1] - total * self._even, max(total - 1, 0)
        prior = (_PRIOR_ROWS * away @ away + _CAUTIOUS_ROWS * excess**2) / self._rows
        pull = 2 * (_PRIOR_ROWS * (away - away @ self._even) + _CAUTIOUS_ROWS * excess) / self._rows
        return loss / self._unit + float(prior), slopes / self._unit + np.append(pull, 0)
