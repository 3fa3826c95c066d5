"""Experiments that change one part of the input, and watch which outputs move."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gradrace.torch.checks.data import features
from gradrace.torch.checks.meetings import Meeting
from gradrace.torch.checks.subject import Subject, Suspicion, swapped
from gradrace.torch.checks.watching import moved
from gradrace.torch.workload.batches import Batch, has_labels, joined_rows, labelled, logits_of

_FEWEST_POSITIONS, _MOST_AHEAD, _FEWEST_ROWS, _MOST_TARGETS = 4, 64, 30, 16
# The share of targets that an input must repeat. The end of each sequence spoils a shifted copy,
# and an input that nearly equals its target is a task of denoising.
_SHIFTED_COPY, _PLAIN_COPY = 0.75, 0.995

Reading = Literal["unread", "causal", "sees"]


@dataclass(frozen=True)
class _Copy:
    """An input that holds the target of each position t at its own position t + ahead."""

    tensor: Tensor
    target: Tensor
    axis: int
    ahead: int
    # Of an input with several channels, the one that holds the target's first.
    channel: int

    def changed(self, subject: Subject, position: int) -> Batch:
        """The sample, with another value at that position of the target and of its copy."""
        # An output that is to predict an input must not read those after it either.
        start = position + self.ahead
        places = slice(start, None if self.ahead > 0 else start + 1)
        target = _with_others(self.target, self.axis, slice(position, position + 1), 0, subject)
        tensor = _with_others(self.tensor, self.axis, places, self.channel, subject)
        return swapped(subject.sample, (self.target, target), (self.tensor, tensor))


def _with_others(
    tensor: Tensor, axis: int, places: slice, channel: int, subject: Subject
) -> Tensor:
    """The new values are others of the same channel, so that the model and the loss take them."""
    changed = tensor.clone()
    values = _as_sequences(changed, axis)[..., channel]
    old = values[:, places]
    if tensor.is_floating_point():
        low, high = values.aminmax()
        old.copy_(torch.where(old > (low + high) / 2, low, high))
        return changed
    is_token = labelled(values, subject.workload.loss_fn) & (values >= 0)
    tokens, counts = torch.unique(values[is_token], return_counts=True)
    # The commonest may be padding, which would change a mask as well.
    first, second = tokens[counts.argsort(descending=True, stable=True)[:3][-2:]][[0, -1]]
    old.copy_(torch.where(old == first, second, first).where(is_token[:, places], old))
    return changed


def _copies(subject: Subject) -> list[_Copy]:
    batch = subject.sample
    targets = [batch.target] if isinstance(batch.target, Tensor) else batch.inputs[:1]
    return [
        copy
        for target in targets
        for tensor in {id(one): one for one in batch.inputs}.values()
        if (copy := _copy_of(tensor, target, subject))
    ]


def _copy_of(tensor: Tensor, target: Tensor, subject: Subject) -> _Copy | None:
    if has_labels(tensor) != has_labels(target) or tensor.layout != torch.strided:
        return None
    if not (2 <= target.ndim <= tensor.ndim <= 3 and target.numel()):
        return None
    best, most = None, 0.0
    # The positions follow the rows, or come last as in a convolution, or first as in an LSTM.
    for axis in (1, -1) if subject.has_rows else (0,):
        ours, theirs = (_as_sequences(one, axis) for one in (tensor, target))
        length = min(ours.shape[1], theirs.shape[1])
        if length < _FEWEST_POSITIONS or len(ours) != len(theirs):
            continue
        first = theirs[..., :1]
        # Padding and other very common values would match by chance.
        counts = labelled(first, subject.workload.loss_fn)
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
    """A view of the shape (rows, positions, channels)."""
    turned = tensor.movedim(axis, 1)
    return turned if turned.ndim == 3 else turned[..., None]


def sees_target(subject: Subject) -> Iterator[Suspicion]:
    if reason := _target_among_columns(subject):
        yield Suspicion("sees-target", reason)
        return
    copies = _copies(subject) if subject.first_pass.meetings else []
    readings = [_reading(subject, copy) for copy in copies]
    # Beside a causal decoder, an encoder is meant to see everything, even in a task of copying.
    if "sees" not in readings or "causal" in readings:
        return
    copy = copies[readings.index("sees")]
    if copy.ahead > 0:
        cause = f"That input is {copy.ahead} further on, so the model is not causal."
    elif copy.ahead < 0:
        cause = "The targets are shifted the wrong way: each is the input before it."
    else:
        cause = "Either the targets are not shifted or masked, or the model is not causal."
    yield Suspicion(
        "sees-target",
        "The output for a position moves when the input that holds its own target is changed, "
        f"so the model can copy its answers. {cause}",
    )


def _reading(subject: Subject, copy: _Copy) -> Reading:
    """How the model reads this copy of the targets."""
    watched = subject.first_pass
    meeting, readings = watched.meetings[0], set[Reading]()
    counted = watched.counted(meeting)
    length = min(copy.target.shape[copy.axis], copy.tensor.shape[copy.axis] - copy.ahead)
    for position in dict.fromkeys(max(length * part // 6, 1) for part in (3, 2, 1)):
        other = _meeting(subject, copy.changed(subject, position))
        if not other or not (own := _scored_by_change(meeting, other) & counted).any():
            continue
        moves = moved(meeting.output, other.output)
        if moves[own].float().mean() < 0.5:
            readings.add("causal" if moves.any() else "unread")
        elif _is_autoencoder(subject, copy, position, own, other):
            return "unread"
        else:
            readings.add("sees")
    # A model that masks its own input leaves a few of the scored tokens in sight, on purpose.
    if readings == {"sees"} or ("sees" in readings and copy.ahead):
        return "sees"
    return "causal" if "causal" in readings else "unread"


def _meeting(subject: Subject, batch: Batch, change: Any = None) -> Meeting | None:
    """The first of a changed batch, if it has the sample's shapes."""
    before = subject.first_pass.meetings[0]
    after = subject.watch(subject.stirred, batch, change).meetings[0]
    shapes = [(one.output.shape, one.target.shape) for one in (before, after)]
    return after if shapes[0] == shapes[1] else None


def _scored_by_change(meeting: Meeting, other: Meeting) -> Tensor:
    """The outputs that the changed targets score, however the loss shifts or flattens them."""
    gaps = (meeting.slopes(meeting.target) - meeting.slopes(other.target)).abs()
    return gaps > gaps.max() / 4


def _is_autoencoder(
    subject: Subject, copy: _Copy, position: int, own: Tensor, other: Meeting
) -> bool:
    """Whether the target reaches its output only through a code, which is then the task."""
    watched = subject.first_pass
    meeting, length = watched.meetings[0], copy.target.shape[copy.axis]
    is_tokens = has_labels(copy.target)
    if is_tokens and _passes_a_summary(subject, copy.changed(subject, position), own):
        return True
    is_whole = meeting.target.numel() == copy.target.numel()
    if copy.ahead or (is_tokens and not (is_whole and watched.counted(meeting).all())):
        return False
    if not is_tokens and _has_room_for_code(subject, copy, moved(meeting.output, other.output)):
        return True
    following = _meeting(subject, copy.changed(subject, position + 1))
    if following and not moved(meeting.output, following.output)[own].any():
        return False
    change = (meeting.output - other.output).detach().square()
    is_direct = bool(change[own].mean() > change.mean() * length / 2)
    return not (is_tokens and is_direct)


def _has_room_for_code(subject: Subject, copy: _Copy, moves: Tensor) -> bool:
    """Whether each position is taken by itself, or passes a layer narrower than its channels."""
    _, length, channels = _as_sequences(copy.target, copy.axis).shape
    widths = [min(one.shape[:2]) for one in subject.stirred.parameters() if one.ndim > 1]
    return bool(moves.float().mean() * length < 1.5) or min(widths, default=0) < channels


def _passes_a_summary(subject: Subject, changed: Batch, own: Tensor) -> bool:
    """Whether these outputs stay still once each result of one vector for a row is held fixed."""
    rows, summaries = subject.sample.rows, list[Tensor]()

    def is_summary(one: Tensor) -> bool:
        has_shape = not one.is_nested and one.shape[:-1] in ((rows,), (1, rows))
        return rows > 1 and has_shape and one.requires_grad

    def keep(one: Tensor) -> Tensor:
        summaries.extend([one.clone()] if is_summary(one) else [])
        return one

    def replay(one: Tensor) -> Tensor:
        return summaries.pop(0) if is_summary(one) and summaries else one

    def on_tensors(function: Any) -> Any:
        def change(_: str, result: Any) -> Any:
            is_plain = isinstance(result, Tensor) or type(result) is tuple
            return tree_map_only(Tensor, function, result) if is_plain else result

        return change

    before = _meeting(subject, subject.sample, on_tensors(keep))
    after = _meeting(subject, changed, on_tensors(replay)) if summaries else None
    return bool(before and after and not moved(before.output, after.output)[own].any())


@torch.no_grad()
def _target_among_columns(subject: Subject) -> str | None:
    """For a few targets in a row: finds columns that repeat them, and that the model reads."""
    sample = subject.sample
    if not (subject.has_rows and isinstance(sample.target, Tensor)):
        return None
    if not 0 < (width := sample.target[0].numel()) <= _MOST_TARGETS:
        return None
    whole = joined_rows(subject.training[: -(-4 * _FEWEST_ROWS // sample.rows)]) or sample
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
        if _output_moves(subject, swapped(sample, (given, rolled))):
            return (
                f"In all of {whole.rows:,} rows, the input repeats the target, from its column "
                f"{int(repeats.nonzero()[0])}. The output moves with that, so the model can copy "
                "its answers."
            )
    return None


def _repeats(columns: Tensor, target: Tensor) -> Tensor:
    """True for each column that holds this target, unless it varies too little to tell."""
    if len(target) < _FEWEST_ROWS or (target != target.median()).sum() < _FEWEST_ROWS / 3:
        return columns.new_zeros(columns.shape[1], dtype=torch.bool)
    # Classes may have been scaled with the other columns.
    if len(torch.unique(target)) <= len(target) / 5:
        columns, target = ((one - one.mean(0)) / one.std(0) for one in (columns, target))
    return ((columns - target[:, None]).abs() <= 0.01 * target.std()).all(0)


def _output_moves(subject: Subject, changed: Batch) -> bool:
    before = logits_of(subject.first_pass.output)
    after = logits_of(subject.run(subject.stirred, changed)[1])
    if before is None or after is None or before.shape != after.shape:
        return True
    return not before.is_floating_point() or bool(moved(before, after).any())


@torch.no_grad()
def unread_positions(subject: Subject) -> Iterator[Suspicion]:
    """A recurrent or causal model that is read at its first position has seen nothing else."""
    sample = subject.sample
    if not subject.has_rows or not (inputs := features(sample)):
        return
    sequences = inputs[0]
    is_sequence = sequences.ndim == (2 if has_labels(sequences) else 3)
    if not is_sequence or (length := sequences.shape[1]) < _FEWEST_POSITIONS:
        return
    others = sequences.roll(1, 0)
    later = torch.cat([sequences[:, :1], others[:, 1:]], 1)
    if later.equal(sequences) or _output_moves(subject, swapped(sample, (sequences, later))):
        return
    is_constant = sequences[:, 0].equal(others[:, 0])
    if is_constant or _output_moves(subject, swapped(sample, (sequences, others))):
        yield Suspicion(
            "no-signal",
            f"The output stays the same when all but the first of the input's {length} positions "
            "are replaced, so the model cannot learn from them.",
        )
