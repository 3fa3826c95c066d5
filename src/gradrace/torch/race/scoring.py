"""Scores runs on the way, on the rows that a fifth of the time pays for, and in full at the end."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import islice

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from gradrace.base.messages import say
from gradrace.racing.floor import ImpossibleLossError
from gradrace.torch.workload.batches import Batch, first_rows, joined_rows
from gradrace.torch.workload.entropies import Entropies, is_binary_entropy
from gradrace.torch.workload.randomness import seeded
from gradrace.torch.workload.workload import Scores, Workload

# The rows that may be scored for each row that is trained on, which costs three times as much.
_SCORED_SHARE = 0.5
# The rows that the training loss is taken on: beside held-out rows, and where it ranks the runs.
_PROBE_ROWS, _RANKING_ROWS = 256, 4096
# However short the run, a check may take the rows that cost this many multiplications.
_CHEAP_EFFORT = 7e7
# That number of rows is kept within these bounds.
_CHEAP_ROWS = 48, 1300
# The memory for the rows that are kept for checks.
_MOST_BYTES = 2**29
_USUAL_CHECKS, _MOST_CHECKS = 10, 200
# If the usual checks would get fewer rows than this, there are only a few, at these marks.
_TELLING_ROWS = 400
_FEW_MARKS = tuple(Fraction(tenths, 10) for tenths in (1, 3, 6, 10))
# The parts that show a score's noise, and the batches that a sample of held-out rows comes from.
_PARTS, _FEWEST_BATCHES = 16, 4
# How far rounding may take a loss of 0 below it, in half precision.
_ROUNDING = 1e-2


class Scorer:
    """Scores models on fixed rows.

    Attributes:
        marks: the shares of a run at which it is checked.
        probe: the batches that the training loss is taken on.
        held: the held-out batches of a check, which may be a sample.
    """

    def __init__(
        self,
        workload: Workload,
        held: tuple[int, int],
        steps: int,
        trained: int,
        epochs: int,
        effort: float,
    ) -> None:
        """`held` counts batches and rows. A run trains on `trained` rows, of `effort` each."""
        self._workload = workload
        self._held_batches, held_rows = held
        cheap_rows = int(np.clip(_CHEAP_EFFORT / effort, *_CHEAP_ROWS))
        # Most runs that reach the end are scored in full as well.
        allowed = _SCORED_SHARE * trained - held_rows
        probed = _PROBE_ROWS if held_rows else _RANKING_ROWS
        self.marks = _marks(steps, epochs, allowed, held_rows + probed, cheap_rows)
        row_bytes = max(workload.sample.nbytes / workload.sample.rows, 1)
        rows_in_memory = max(_MOST_BYTES / row_bytes, _CHEAP_ROWS[0])
        rows = min(max(allowed / len(self.marks), cheap_rows), rows_in_memory)
        probed = min(probed, int(max(rows - held_rows, rows / 4)))
        with seeded(workload.seed, workload.generators):
            self.probe = first_rows(map(workload.read, workload.training), probed)
            self._as_loaded = self.probe
            self._can_split = _has_mean_loss(workload)
            share = min((rows - probed) / max(held_rows, 1), 1)
            self.held = self._sampled(share if share < 0.8 else 1) if held_rows else []
        # A small model's calls cost more than its arithmetic, so it gets few and large batches.
        if self._can_split and all(_are_rows(one) for one in (*self.probe, *self.held)):
            self.probe, self.held = (_merged(each, cheap_rows) for each in (self.probe, self.held))
        self._may_have_floor = True
        self.is_sampled = sum(batch.rows for batch in self.held) < held_rows

    def on(self, workload: Workload) -> Scorer:
        """Returns a scorer with the same rows, for the model of another workload."""
        twin = copy.copy(self)
        twin._workload = workload
        return twin

    def means(self, model: nn.Module, batches: Iterable[Batch]) -> tuple[float, float | None]:
        """Returns the loss, and the accuracy where there are classes."""
        return self._workload.scores(model, batches)[:2]

    def checked_means(
        self, model: nn.Module, batches: Sequence[Batch]
    ) -> tuple[float, float | None]:
        """Returns the same as `means`, but fails a run whose loss is impossibly low."""
        loss, accuracy = self.means(model, batches)
        if loss < -_ROUNDING and self._may_have_floor and self._is_impossible(model, batches):
            message = say(
                "its loss fell to {loss:3 digits}, but a cross-entropy is never negative. Check "
                "that the targets lie between 0 and 1, and that a loss which takes logarithms of "
                "probabilities is given those.",
                loss=loss,
            )
            raise ImpossibleLossError(message)
        return loss, accuracy

    @torch.no_grad()
    def _is_impossible(self, model: nn.Module, batches: Sequence[Batch]) -> bool:
        """Returns whether a cross-entropy is below 0. Other losses, such as a density's, may be."""
        workload = self._workload
        with Entropies() as entropies:
            for batch in batches:
                output = workload.run(model, batch)[1]
        if entropies.calls:
            return any(result.mean() < -_ROUNDING for _, result in entropies.calls)
        self._may_have_floor = is_binary_entropy(workload.loss_fn, output, batch.target)
        return self._may_have_floor

    def in_full(self, model: nn.Module) -> Scores:
        """Returns the scores on all judging rows, in enough parts to show their noise."""
        with seeded(self._workload.seed, self._workload.generators):
            return self._workload.scores(model, self.in_parts())

    def in_parts(self, sampled: bool = False) -> Iterator[Batch]:
        """Yields the held-out rows or their sample in parts, or the probe's if there are none."""
        kept = self.held or self.probe
        is_read = self.is_sampled and not sampled
        batches = self._held_batches if is_read else len(kept)
        count = math.ceil(_PARTS / batches) if self._can_split else 1
        for batch in self._all_held() if is_read else kept:
            for first in range(min(count, batch.rows)):
                yield batch.picked(slice(first, None, count)) if count > 1 else batch

    @torch.no_grad()
    def renew_statistics(self, model: nn.Module) -> None:
        """Gathers BatchNorm's statistics anew, for weights that are an average of the trained."""
        norms = [each for each in model.modules() if isinstance(each, _BatchNorm)]
        momenta = [(norm, norm.momentum) for norm in norms if norm.track_running_stats]
        for norm, _ in momenta:
            norm.train().reset_running_stats()
            norm.momentum = None
        for batch in self._as_loaded if momenta else ():
            self._workload.run(model, batch)
        for norm, momentum in momenta:
            norm.eval().momentum = momentum

    def _all_held(self) -> Iterator[Batch]:
        return map(self._workload.read, islice(self._workload.validation, self._held_batches))

    def _sampled(self, share: float) -> list[Batch]:
        """Returns a share of the held-out rows, from all over a loader that may be sorted."""
        total = self._held_batches
        fewest = _FEWEST_BATCHES if self._can_split else 1
        count = min(max(math.ceil(share * total), fewest), total)
        places = set(((np.arange(count) + 0.5) * total / count).astype(int).tolist())
        batches = [batch for place, batch in enumerate(self._all_held()) if place in places]
        share_of_each = share * total / count
        if not self._can_split or share_of_each > 0.9:
            return batches
        return [_thinned(batch, share_of_each) for batch in batches]


def _marks(
    steps: int, epochs: int, allowed: float, wanted: int, cheap_rows: int
) -> Sequence[Fraction]:
    """Returns the shares of a run at which it is checked.

    All checks together may score `allowed` rows, and a complete one takes `wanted` rows.
    """
    most = min(max(epochs, _USUAL_CHECKS), _MOST_CHECKS, steps)
    checks = min(max(int(allowed / wanted), _USUAL_CHECKS), most)
    if steps >= _USUAL_CHECKS and max(allowed / checks, cheap_rows) < min(wanted, _TELLING_ROWS):
        return _FEW_MARKS
    return [Fraction(check + 1, checks) for check in range(checks)]


def _thinned(batch: Batch, share: float) -> Batch:
    """Returns this share of a batch's rows, evenly spaced."""
    places = np.linspace(0, batch.rows - 1, math.ceil(share * batch.rows))
    return batch.picked(places.astype(int).tolist())


def _are_rows(batch: Batch) -> bool:
    """Returns whether every part of the batch is a tensor with one entry for each row."""
    leaves = tree_leaves(tuple(batch))
    return all(one is None or getattr(one, "shape", ())[:1] == (batch.rows,) for one in leaves)


def _merged(batches: list[Batch], rows: int) -> list[Batch]:
    """Returns the batches joined into ones of about so many rows, if they all can be."""
    count = max(rows // batches[0].rows, 1) if batches else 1
    spans = [batches[first : first + count] for first in range(0, len(batches), count)]
    merged = [one for one in map(joined_rows, spans) if one]
    return merged if len(merged) == len(spans) else batches


@torch.no_grad()
def _has_mean_loss(workload: Workload) -> bool:
    """Returns whether a batch can be cut into parts, whose losses have its loss as their mean."""
    model, whole = workload.model(workload.seed).eval(), workload.sample
    try:
        halves = [whole.picked(slice(None, 1)), whole.picked(slice(1, None))]
        losses = [float(workload.run(model, batch)[0]) for batch in (whole, *halves)]
        mean = np.average(losses[1:], weights=[workload.weight(half) for half in halves])
    except Exception:
        return False
    return math.isclose(mean, losses[0], rel_tol=1e-2 if workload.precision else 1e-4)
