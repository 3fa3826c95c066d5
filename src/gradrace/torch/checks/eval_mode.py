"""Finds outputs that, in eval mode, depend on more than their own row."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact
from gradrace.torch.checks.specimen import Specimen, Suspicion
from gradrace.torch.checks.watching import layers_of, moved
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.outputs import logits_of
from gradrace.torch.workload.tensors import floats_in

# So many numbers from each row are enough to name a layer.
_KEPT_VALUES = 257


class _Stage(NamedTuple):
    """A place in a pass, and the values there."""

    place: Fact
    values: Tensor


@torch.no_grad()
def eval_faults(specimen: Specimen) -> Iterator[Suspicion]:
    """Repeats a pass with other random numbers, and with half of the rows replaced."""
    model, batch = specimen.jittered(0.03).eval(), specimen.sample
    first = _stages(specimen, model, batch, seed=0)
    if not first:
        return
    if found := _first_difference(first, _stages(specimen, model, batch, seed=1)):
        place, gap = found
        yield Suspicion("random-in-eval", [facts.PassesDiffer(gap=gap, place=place)])
    rows, logits = batch.rows, first[-1].values
    if not specimen.has_rows or rows < 2 or len(logits) != rows:
        return
    # Scores for each pair of rows are meant to depend on both.
    if logits.shape == (rows, rows) and len(batch.inputs) > 1:
        return
    # Where time is as long as the batch, one row fewer tells whether the rows come first.
    if rows in logits.shape[1:] and rows > 2 and specimen.takes_few_rows:
        fewer = _stages(specimen, model, batch.picked(slice(rows - 1)), seed=0)
        if len(fewer[-1].values) != rows - 1:
            return
    for is_kept in (torch.arange(rows) < rows // 2, torch.arange(rows) >= rows // 2):
        # The other half of the batch becomes copies of the first row that is kept.
        places = torch.arange(rows).where(is_kept, is_kept.nonzero()[0])
        second = _stages(specimen, model, batch.picked(places), seed=0)
        if found := _first_difference(first, second, is_kept):
            place, gap = found
            yield Suspicion("rows-mix", [facts.RowDependsOnOthers(gap=gap, place=place)])
            return


def _stages(specimen: Specimen, model: nn.Module, batch: Batch, seed: int) -> list[_Stage]:
    """Returns each layer's input and output in the order of the pass, and last the model's."""
    stages: list[_Stage] = []

    def note(place: Fact, value: Any) -> None:
        tensor = logits_of(value)
        if tensor is not None and floats_in(tensor) and not tensor.is_nested:
            flat = tensor.reshape(len(tensor), -1)
            stages.append(_Stage(place, flat[:, :: flat.shape[1] // _KEPT_VALUES + 1].clone()))

    with layers_of(
        model,
        lambda layer, given: note(facts.JustBefore(layer=layer.place), given),
        lambda layer, output: note(layer.place, output),
    ):
        logits = logits_of(specimen.run(model, batch, seed)[1])
    if logits is None or not floats_in(logits):
        return []
    return [*stages, _Stage(facts.TheModel(), logits)]


def _first_difference(
    ours: list[_Stage], theirs: list[_Stage], is_kept: Tensor | None = None
) -> tuple[Fact, float] | None:
    """Returns the first place where two passes differ, and the gap between their outputs.

    Returns None if the outputs agree. With `is_kept`, only those rows are compared.
    """

    def gap(one: Tensor, other: Tensor) -> float:
        if one.shape != other.shape or not one.numel():
            return 0.0
        gaps = (one - other).nan_to_num(0, 0, 0).abs() * moved(one, other)
        if is_kept is None:
            return float(gaps.max())
        return float(gaps[is_kept].max()) if len(one) == len(is_kept) else 0.0

    size = gap(ours[-1].values, theirs[-1].values)
    if not size:
        return None
    pairs = zip(ours, theirs, strict=False)
    places = (one.place for one, other in pairs if gap(one.values, other.values))
    return next(places, facts.TheModel()), size
