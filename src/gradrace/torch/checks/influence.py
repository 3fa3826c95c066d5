"""Experiments that change one part of the input, and watch which outputs move."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact
from gradrace.torch.checks.data import features
from gradrace.torch.checks.passes import LossCall
from gradrace.torch.checks.specimen import Specimen, Suspicion
from gradrace.torch.checks.watching import moved
from gradrace.torch.workload.batches import Batch, joined_rows
from gradrace.torch.workload.outputs import labelled, logits_of
from gradrace.torch.workload.tensors import has_labels

# The shortest sequence that is examined, and how far ahead a copy of its targets is sought.
_FEWEST_POSITIONS, _MOST_AHEAD = 4, 64
# The rows that must repeat a target in a column, and the most targets in a row that are sought.
_FEWEST_ROWS, _MOST_TARGETS = 30, 16
# The share of targets that an input must repeat. The end of each sequence spoils a shifted copy,
# and an input that nearly equals its target is a task of denoising.
_SHIFTED_COPY, _PLAIN_COPY = 0.75, 0.995

# Whether a copy of the targets moves no output, only other positions' outputs, or their own.
Access = Literal["unread", "causal", "sees"]


@dataclass(frozen=True)
class _Copy:
    """An input that holds the target of each position t at its own position t + ahead."""

    tensor: Tensor
    target: Tensor
    axis: int
    ahead: int
    # Of an input with several channels, the one that holds the target's first.
    channel: int

    def changed(self, specimen: Specimen, position: int) -> Batch:
        """Returns the sample with another value at this position of the target and its copy."""
        # An output that is to predict an input must not read those after it either.
        start = position + self.ahead
        places = slice(start, None if self.ahead > 0 else start + 1)
        target = _with_others(self.target, self.axis, slice(position, position + 1), 0, specimen)
        tensor = _with_others(self.tensor, self.axis, places, self.channel, specimen)
        return specimen.sample.swapped((self.target, target), (self.tensor, tensor))


def _with_others(
    tensor: Tensor, axis: int, places: slice, channel: int, specimen: Specimen
) -> Tensor:
    """Returns the tensor with other values of the same channel at these places.

    Values that already occur are sure to be taken by the model and the loss.
    """
    changed = tensor.clone()
    values = _as_sequences(changed, axis)[..., channel]
    old = values[:, places]
    if tensor.is_floating_point():
        low, high = values.aminmax()
        old.copy_(torch.where(old > (low + high) / 2, low, high))
        return changed
    is_token = labelled(values, specimen.workload.loss_fn) & (values >= 0)
    tokens, counts = torch.unique(values[is_token], return_counts=True)
    # The commonest may be padding, which would change a mask as well.
    first, second = tokens[counts.argsort(descending=True, stable=True)[:3][-2:]][[0, -1]]
    old.copy_(torch.where(old == first, second, first).where(is_token[:, places], old))
    return changed


def _copies(specimen: Specimen) -> list[_Copy]:
    """Returns each input that repeats the targets."""
    batch = specimen.sample
    targets = [batch.target] if isinstance(batch.target, Tensor) else batch.inputs[:1]
    return [
        copy
        for target in targets
        for tensor in {id(one): one for one in batch.inputs}.values()
        if (copy := _copy_of(tensor, target, specimen))
    ]


def _copy_of(tensor: Tensor, target: Tensor, specimen: Specimen) -> _Copy | None:
    """Returns the shift at which the tensor repeats the target best, if it does."""
    if has_labels(tensor) != has_labels(target) or tensor.layout != torch.strided:
        return None
    if not (2 <= target.ndim <= tensor.ndim <= 3 and target.numel()):
        return None
    best, most = None, 0.0
    # The positions follow the rows, or come last as in a convolution, or first as in an LSTM.
    for axis in (1, -1) if specimen.has_rows else (0,):
        ours, theirs = (_as_sequences(one, axis) for one in (tensor, target))
        length = min(ours.shape[1], theirs.shape[1])
        if length < _FEWEST_POSITIONS or len(ours) != len(theirs):
            continue
        first = theirs[..., :1]
        # Padding and other very common values would match by chance.
        counts = labelled(first, specimen.workload.loss_fn)
        if not counts.any():
            continue
        counts &= first != first[counts].cpu().mode().values.item()
        for ahead in sorted(range(-1, min(length // 2, _MOST_AHEAD) + 1), key=abs):
            start, end = max(-ahead, 0), min(theirs.shape[1], ours.shape[1] - ahead)
            same = ours[:, start + ahead : end + ahead] == first[:, start:end]
            among = counts[:, start:end]
            matches = (same & among).sum((0, 1))
            if (share := float(matches.max() / among.sum().clamp(min=1))) > most:
                best, most = _Copy(tensor, target, axis, ahead, int(matches.argmax())), share
    return best if best and most >= (_SHIFTED_COPY if best.ahead else _PLAIN_COPY) else None


def _as_sequences(tensor: Tensor, axis: int) -> Tensor:
    """Returns a view of the shape (rows, positions, channels)."""
    turned = tensor.movedim(axis, 1)
    return turned if turned.ndim == 3 else turned[..., None]


def sees_target(specimen: Specimen) -> Iterator[Suspicion]:
    """Finds a model that can read its targets from its inputs."""
    if reason := _target_among_columns(specimen):
        yield Suspicion("sees-target", [reason])
        return
    copies = _copies(specimen) if specimen.first_pass.loss_calls else []
    accesses = [_access(specimen, copy) for copy in copies]
    # Beside a causal decoder, an encoder is meant to see everything, even in a task of copying.
    if "sees" not in accesses or "causal" in accesses:
        return
    copy = copies[accesses.index("sees")]
    cause: Fact
    if copy.ahead > 0:
        cause = facts.NotCausal(ahead=copy.ahead)
    elif copy.ahead < 0:
        cause = facts.ShiftedBackwards()
    else:
        cause = facts.NotShiftedOrNotCausal()
    yield Suspicion("sees-target", [facts.OutputReadsOwnTarget(), cause])


def _access(specimen: Specimen, copy: _Copy) -> Access:
    """Returns how the model reads this copy of the targets."""
    watched = specimen.first_pass
    call, accesses = watched.loss_calls[0], set[Access]()
    counted = watched.counted(call)
    length = min(copy.target.shape[copy.axis], copy.tensor.shape[copy.axis] - copy.ahead)
    for position in dict.fromkeys(max(length * part // 6, 1) for part in (3, 2, 1)):
        other = _first_loss_call(specimen, copy.changed(specimen, position))
        if not other:
            continue
        own = _scored_by_change(call, other) & counted
        if not own.any():
            continue
        moves = moved(call.output, other.output)
        if moves[own].float().mean() < 0.5:
            accesses.add("causal" if moves.any() else "unread")
        elif _is_autoencoder(specimen, copy, position, own, other):
            return "unread"
        else:
            accesses.add("sees")
    # A model that masks its own input leaves a few of the scored tokens in sight, on purpose.
    if accesses == {"sees"} or ("sees" in accesses and copy.ahead):
        return "sees"
    return "causal" if "causal" in accesses else "unread"


def _first_loss_call(specimen: Specimen, batch: Batch, change: Any = None) -> LossCall | None:
    """Returns the first loss call on a changed batch, if it has the sample's shapes."""
    before = specimen.first_pass.loss_calls[0]
    after = specimen.watch(specimen.near_start, batch, change).loss_calls[0]
    shapes = [(one.output.shape, one.target.shape) for one in (before, after)]
    return after if shapes[0] == shapes[1] else None


def _scored_by_change(call: LossCall, other: LossCall) -> Tensor:
    """Returns True for the outputs that the changed targets score, however the loss moves them."""
    gaps = (call.slopes(call.target) - call.slopes(other.target)).abs()
    return gaps > gaps.max() / 4


def _is_autoencoder(
    specimen: Specimen, copy: _Copy, position: int, own: Tensor, other: LossCall
) -> bool:
    """Returns whether the target reaches its output only through a code, which is then the task."""
    watched = specimen.first_pass
    call, length = watched.loss_calls[0], copy.target.shape[copy.axis]
    is_tokens = has_labels(copy.target)
    if is_tokens and _passes_a_summary(specimen, copy.changed(specimen, position), own):
        return True
    is_whole = call.target.numel() == copy.target.numel()
    if copy.ahead or (is_tokens and not (is_whole and watched.counted(call).all())):
        return False
    if not is_tokens and _has_room_for_code(specimen, copy, moved(call.output, other.output)):
        return True
    following = _first_loss_call(specimen, copy.changed(specimen, position + 1))
    if following and not moved(call.output, following.output)[own].any():
        return False
    change = (call.output - other.output).detach().square()
    is_direct = bool(change[own].mean() > change.mean() * length / 2)
    return not (is_tokens and is_direct)


def _has_room_for_code(specimen: Specimen, copy: _Copy, moves: Tensor) -> bool:
    """Returns whether each position is taken alone, or a layer is narrower than the channels."""
    _, length, channels = _as_sequences(copy.target, copy.axis).shape
    widths = [min(one.shape[:2]) for one in specimen.near_start.parameters() if one.ndim > 1]
    return bool(moves.float().mean() * length < 1.5) or min(widths, default=0) < channels


def _passes_a_summary(specimen: Specimen, changed: Batch, own: Tensor) -> bool:
    """Returns whether these outputs stay still if each result of one vector a row is held fixed."""
    rows, summaries = specimen.sample.rows, list[Tensor]()

    def is_summary(one: Tensor) -> bool:
        has_shape = not one.is_nested and one.shape[:-1] in ((rows,), (1, rows))
        return rows > 1 and has_shape and one.requires_grad

    def keep(one: Tensor) -> Tensor:
        if is_summary(one):
            summaries.append(one.clone())
        return one

    def replay(one: Tensor) -> Tensor:
        return summaries.pop(0) if is_summary(one) and summaries else one

    def on_tensors(function: Any) -> Any:
        def change(_: str, result: Any) -> Any:
            is_plain = isinstance(result, Tensor) or type(result) is tuple
            return tree_map_only(Tensor, function, result) if is_plain else result

        return change

    before = _first_loss_call(specimen, specimen.sample, on_tensors(keep))
    after = _first_loss_call(specimen, changed, on_tensors(replay)) if summaries else None
    return bool(before and after and not moved(before.output, after.output)[own].any())


@torch.no_grad()
def _target_among_columns(specimen: Specimen) -> Fact | None:
    """Finds columns that repeat a row's few targets, and that the model reads."""
    sample = specimen.sample
    if not (specimen.has_rows and isinstance(sample.target, Tensor)):
        return None
    if not 0 < (width := sample.target[0].numel()) <= _MOST_TARGETS:
        return None
    whole = joined_rows(specimen.training[: math.ceil(4 * _FEWEST_ROWS / sample.rows)]) or sample
    targets = whole.target.reshape(whole.rows, width).float()
    # An autoencoder's targets are most of its inputs.
    fewest_columns = 2 if width == 1 else 4 * width
    for given, tensor in zip(features(sample), features(whole), strict=False):
        is_table = tensor.layout == torch.strided and tensor.ndim in (2, 3)
        if not is_table or tensor[0].numel() < fewest_columns:
            continue
        matches = torch.stack([_repeats(tensor.flatten(1).float(), one) for one in targets.T])
        if not matches.any(1).all():
            continue
        repeats = matches.any(0)
        rolled = given.roll(1, 0).where(repeats.view(given.shape[1:]), given)
        if _output_moves(specimen, sample.swapped((given, rolled))):
            return facts.TargetAmongColumns(rows=whole.rows, column=int(repeats.nonzero()[0]))
    return None


def _repeats(columns: Tensor, target: Tensor) -> Tensor:
    """Returns True for each column that holds this target, if that varies enough to tell."""
    if len(target) < _FEWEST_ROWS or (target != target.median()).sum() < _FEWEST_ROWS / 3:
        return columns.new_zeros(columns.shape[1], dtype=torch.bool)
    # Classes may have been scaled with the other columns.
    if len(torch.unique(target)) <= len(target) / 5:
        columns, target = ((one - one.mean(0)) / one.std(0) for one in (columns, target))
    return ((columns - target[:, None]).abs() <= 0.01 * target.std()).all(0)


def _output_moves(specimen: Specimen, changed: Batch) -> bool:
    before = logits_of(specimen.first_pass.output)
    after = logits_of(specimen.run(specimen.near_start, changed)[1])
    if before is None or after is None or before.shape != after.shape:
        return True
    return not before.is_floating_point() or bool(moved(before, after).any())


@torch.no_grad()
def unread_positions(specimen: Specimen) -> Iterator[Suspicion]:
    """Finds a recurrent or causal model that is read at its first position."""
    sample = specimen.sample
    if not specimen.has_rows or not (inputs := features(sample)):
        return
    sequences = inputs[0]
    is_sequence = sequences.ndim == (2 if has_labels(sequences) else 3)
    if not is_sequence or (length := sequences.shape[1]) < _FEWEST_POSITIONS:
        return
    others = sequences.roll(1, 0)
    later = torch.cat([sequences[:, :1], others[:, 1:]], 1)
    if later.equal(sequences) or _output_moves(specimen, sample.swapped((sequences, later))):
        return
    is_constant = sequences[:, 0].equal(others[:, 0])
    if is_constant or _output_moves(specimen, sample.swapped((sequences, others))):
        yield Suspicion("no-signal", [facts.ReadsOnlyFirstPosition(positions=length)])
