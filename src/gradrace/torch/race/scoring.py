"""Scores runs on the way, on the rows that a fifth of the time pays for, and in full at the end."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import islice

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from gradrace.base.wording import number
from gradrace.racing.floor import ImpossibleLossError
from gradrace.torch.workload.batches import Batch, joined_rows
from gradrace.torch.workload.entropies import Entropies, is_binary_entropy
from gradrace.torch.workload.randomness import seeded
from gradrace.torch.workload.workload import Scores, Workload

# The rows that may be scored for each row that is trained on, which costs three times as much.
_SCORED_SHARE = 0.5
# The rows of the training loss: with held-out rows, and where it must rank the runs.
_PROBE_ROWS = 256, 4096
# However short the run, a check gets between so many rows, as so many multiplications allow.
_FEWEST_ROWS, _CHEAP_EFFORT = (48, 1300), 7e7
_MOST_BYTES = 2**29
_USUAL_CHECKS, _MOST_CHECKS = 10, 200
_FEW_MARKS = tuple(Fraction(tenths, 10) for tenths in (1, 3, 6, 10))
_PARTS, _FEWEST_BATCHES = 16, 4
# How far rounding may take a loss of 0 below it, in half precision.
_ROUNDING = 1e-2


class Scorer:
    def __init__(
        self,
        workload: Workload,
        held: tuple[int, int],
        steps: int,
        trained: int,
        epochs: int,
        effort: float,
    ) -> None:
        """`held` is batches and rows. A run trains on `trained` rows, each of that `effort`."""
        self._workload, (self._held_batches, held_rows) = workload, held
        floor = int(np.clip(_CHEAP_EFFORT / effort, *_FEWEST_ROWS))
        # Most runs that reach the end are scored in full as well.
        allowed, probed = _SCORED_SHARE * trained - held_rows, _PROBE_ROWS[not held_rows]
        wanted = held_rows + probed
        most = min(max(epochs, _USUAL_CHECKS), _MOST_CHECKS, steps)
        checks = min(max(int(allowed / wanted), _USUAL_CHECKS), most)
        self.marks: Sequence[Fraction] = [Fraction(at + 1, checks) for at in range(checks)]
        if steps >= _USUAL_CHECKS and max(allowed / checks, floor) < min(wanted, 400):
            self.marks = _FEW_MARKS
        row_bytes = workload.sample.nbytes / workload.sample.rows
        rows = min(max(allowed / len(self.marks), floor), max(_MOST_BYTES / max(row_bytes, 1), 48))
        probed = min(probed, int(max(rows - held_rows, rows / 4)))
        with seeded(workload.seed, workload.generators):
            self.probe = list(_first(map(workload.read, workload.training), probed))
            self._as_loaded = self.probe
            self._splits = _has_mean_loss(workload)
            share = min((rows - probed) / max(held_rows, 1), 1)
            self.held = self._sampled(share if share < 0.8 else 1) if held_rows else []
        # A small model's calls cost more than its arithmetic, so it gets few and large batches.
        if self._splits and all(_are_rows(one) for one in (*self.probe, *self.held)):
            self.probe, self.held = (_merged(each, floor) for each in (self.probe, self.held))
        self._may_have_floor = True
        self.is_sampled = sum(batch.rows for batch in self.held) < held_rows

    def means(self, model: nn.Module, batches: Iterable[Batch]) -> tuple[float, float | None]:
        """The loss, and the accuracy where there are classes."""
        return self._workload.scores(model, batches)[:2]

    def checked_means(
        self, model: nn.Module, batches: Sequence[Batch]
    ) -> tuple[float, float | None]:
        """As `means`, for a run, which fails if its loss lies below the least that it can be."""
        loss, accuracy = self.means(model, batches)
        if loss < -_ROUNDING and self._may_have_floor and self._is_impossible(model, batches):
            raise ImpossibleLossError(
                f"its loss fell to {number(loss, 3)}, but a cross-entropy is never negative. Check "
                "that the targets lie between 0 and 1, and that a loss which takes logarithms of "
                "probabilities is given those."
            )
        return loss, accuracy

    @torch.no_grad()
    def _is_impossible(self, model: nn.Module, batches: Sequence[Batch]) -> bool:
        """Many losses may be negative, such as a density's. A cross-entropy in them may not."""
        workload = self._workload
        with Entropies() as entropies:
            for batch in batches:
                output = workload.run(model, batch)[1]
        if entropies.calls:
            return any(result.mean() < -_ROUNDING for _, result in entropies.calls)
        self._may_have_floor = is_binary_entropy(workload.loss_fn, output, batch.target)
        return self._may_have_floor

    def in_full(self, model: nn.Module) -> Scores:
        """On all the judging rows, in enough parts to show their noise."""
        with seeded(self._workload.seed, self._workload.generators):
            return self._workload.scores(model, self.in_parts())

    def in_parts(self, sampled: bool = False) -> Iterator[Batch]:
        """All held-out rows or their sample. Without any, those of the training loss."""
        kept = self.held or self.probe
        is_read = self.is_sampled and not sampled
        count = -(-_PARTS // (self._held_batches if is_read else len(kept))) if self._splits else 1
        for batch in self._all_held() if is_read else kept:
            for first in range(min(count, batch.rows)):
                yield batch.picked(slice(first, None, count)) if count > 1 else batch

    @torch.no_grad()
    def renew_statistics(self, model: nn.Module) -> None:
        """BatchNorm's were gathered at the weights that train, and not at their average."""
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
        """From all over the loader, whose rows may lie in the order of their labels."""
        total = self._held_batches
        count = min(max(math.ceil(share * total), _FEWEST_BATCHES * self._splits, 1), total)
        places = set(((np.arange(count) + 0.5) * total / count).astype(int).tolist())
        batches = (batch for place, batch in enumerate(self._all_held()) if place in places)
        if not self._splits or (within := share * total / count) > 0.9:
            return list(batches)
        return [
            batch.picked(
                np.linspace(0, batch.rows - 1, math.ceil(within * batch.rows)).astype(int).tolist()
            )
            for batch in batches
        ]


def _are_rows(batch: Batch) -> bool:
    leaves = tree_leaves(tuple(batch))
    return all(one is None or getattr(one, "shape", ())[:1] == (batch.rows,) for one in leaves)


def _merged(batches: list[Batch], rows: int) -> list[Batch]:
    count = max(rows // batches[0].rows, 1) if batches else 1
    spans = [batches[first : first + count] for first in range(0, len(batches), count)]
    merged = [one for one in map(joined_rows, spans) if one]
    return merged if len(merged) == len(spans) else batches


def _first(batches: Iterable[Batch], rows: float) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        if (rows := rows - batch.rows) <= 0:
            return


@torch.no_grad()
def _has_mean_loss(workload: Workload) -> bool:
    """Whether a batch can be cut into parts, whose losses have its loss as their mean."""
    model, whole = workload.model(workload.seed).eval(), workload.sample
    try:
        halves = [whole.picked(slice(None, 1)), whole.picked(slice(1, None))]
        losses = [float(workload.run(model, batch)[0]) for batch in (whole, *halves)]
        mean = np.average(losses[1:], weights=[workload.weight(half) for half in halves])
    except Exception:
        return False
    return math.isclose(mean, losses[0], rel_tol=1e-2 if workload.precision else 1e-4)
