"""Runs with one seed. They start from the same weights, and each batch is loaded once for all."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gradrace.racing.cards import Card, Reading
from gradrace.results.errors import InputError
from gradrace.torch.batches import Batch, right_guesses
from gradrace.torch.course import Course
from gradrace.torch.makers import needs_closure, optimizers_for
from gradrace.torch.randomness import RandomState, generators_on, seeded
from gradrace.torch.stack import Stack


@dataclass(eq=False)
class Member:
    card: Card
    model: nn.Module
    optimizers: list[Any]

    @cached_property
    def takes_closure(self) -> bool:
        return needs_closure(self.optimizers[0])

    def set_mode(self, training: bool) -> None:
        """Schedule-free optimizers have modes too."""
        self.model.train(training)
        for optimizer in self.optimizers:
            getattr(optimizer, "train" if training else "eval", lambda: None)()


@contextmanager
def _failing_alone(card: Card) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        card.error = error


class Squad:
    def __init__(self, course: Course, cards: Sequence[Card], seed: int) -> None:
        self.course, self.seed, self.step = course, seed, 0
        self.members: list[Member] = []
        self._stack: Stack | None = None
        start = course.model(seed)
        with seeded(seed, course.generators):
            self._random = RandomState.now(course.generators)
            for card in cards:
                with _failing_alone(card):
                    model = copy.deepcopy(start)
                    optimizers = optimizers_for(card.entrant.rule, model, card.rate)
                    self.members.append(Member(card, model, optimizers))
        self._batches = self._endless()

    def train(self, until: int, score: Callable[[nn.Module], float] | None) -> dict[Card, Reading]:
        self._regroup()
        self._random.restore()
        for member in self.members:
            member.set_mode(True)
        sums: dict[Member, Any] = dict.fromkeys(self.members, 0.0)
        rows = 0
        while self.step < until and self.members:
            batch = next(self._batches)
            size, loading = batch.rows, torch.get_rng_state()
            self.step, rows = self.step + 1, rows + size
            for member, loss in self._step(batch).items():
                sums[member] += loss * size
            torch.set_rng_state(loading)
            if any(member.card.error for member in self.members):
                self._regroup()
        self._random = RandomState.now(self.course.generators)
        with seeded(self.seed, self.course.generators), torch.no_grad():
            held, readings = self._held_out(), {}
        for member in self.members:
            with _failing_alone(member.card):
                own = self._scored(member, score) if score else None
                loss, (validation, accuracy) = (
                    float(sums[member]) / rows,
                    held.get(member, (None, None)),
                )
                readings[member.card] = Reading(self.step, loss, validation, accuracy, own)
        return {card: reading for card, reading in readings.items() if not card.error}

    def _scored(self, member: Member, score: Callable[[nn.Module], float]) -> float:
        with seeded(self.seed, self.course.generators):
            return float(score(member.model))

    def _endless(self) -> Iterator[Batch]:
        # Persistent workers belong to one iterator, and each seed needs its own.
        loader = copy.copy(self.course.training)
        if getattr(loader, "persistent_workers", False):
            loader._iterator = None
        while True:
            batches = 0
            for batches, batch in enumerate(loader, 1):  # noqa: B007
                yield self.course.read(batch)
            if not batches:
                raise InputError("train_loader ran dry. It must give its batches in every epoch.")

    def _regroup(self) -> None:
        self.members = [own for own in self.members if not (own.card.fate or own.card.error)]
        self._together = [own for own in self.members if not own.takes_closure]
        if self.course.turns or len(self._together) < 2:
            self._together, self._stack = [], None
        elif not self._stack or self._stack.models != [own.model for own in self._together]:
            self._stack = Stack([member.model for member in self._together])

    def _reseed(self) -> None:
        """Every run draws the same dropout masks, and none disturbs the loader."""
        for generator in generators_on(self.course.device):
            generator.manual_seed((self.seed * 1_000_003 + self.step) % 2**63)

    def _step(self, batch: Batch) -> dict[Member, Any]:
        course, losses = self.course, {}
        if stack := self._stack:
            try:
                self._reseed()
                own = course.private(batch)
                together = stack.each(own, True, lambda output: course.loss(output, own))
                stack.backward(together)
                losses = dict(zip(self._together, together.tolist(), strict=True))
            except Exception:
                # One run may be at fault, or memory may be short. In turns, that is found out.
                self._together, self._stack = [], None
        for member in self.members:
            with _failing_alone(member.card):
                if member in losses:
                    for optimizer in member.optimizers:
                        optimizer.step()
                else:
                    losses[member] = self._step_alone(member, batch)
        return losses

    def _step_alone(self, member: Member, batch: Batch) -> Tensor:
        seen = []

        def closure() -> Tensor:
            self._reseed()
            member.model.zero_grad()
            own = self.course.private(batch)
            loss = self.course.loss(member.model(*own.args, **own.kwargs), own)
            loss.backward()  # type: ignore[no-untyped-call]
            seen.append(loss.detach().float())
            return loss

        first, *others = member.optimizers
        if member.takes_closure:
            first.step(closure)
        else:
            closure()
            others.insert(0, first)
        for optimizer in others:
            optimizer.step()
        return seen[0]

    def _held_out(self) -> dict[Member, tuple[float, float | None]]:
        """Each run's mean loss and its accuracy."""
        course, rows = self.course, 0
        for member in self.members:
            member.set_mode(False)
        sums = {member: torch.zeros(3, dtype=torch.float64) for member in self.members}
        for batch in map(course.read, () if course.validation is None else course.validation):
            rows += (size := batch.rows)
            for member in self.members:
                with _failing_alone(member.card):
                    own = course.private(batch)
                    output = member.model(*own.args, **own.kwargs)
                    sums[member][0] += float(course.loss(output, own)) * size
                    if (right := right_guesses(output, own.target, course.loss_fn)) is not None:
                        sums[member][1:] += right.cpu()
        totals = {member: own.tolist() for member, own in sums.items() if rows}
        return {
            member: (loss / rows, right / labels if labels else None)
            for member, (loss, right, labels) in totals.items()
        }
