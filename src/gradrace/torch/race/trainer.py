"""Runs with one seed. They start from the same weights, and each batch is loaded once for all."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradrace.base.errors import InputError
from gradrace.racing.cards import Card, Reading, checked_score
from gradrace.torch.race.batches import Batch, right_guesses
from gradrace.torch.race.entrants import needs_closure, optimizers_for
from gradrace.torch.race.isolation import RandomState, copied, generators_on, seeded
from gradrace.torch.race.problem import Course
from gradrace.torch.race.stack import Stack

_BLOWN_UP = 1e15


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
                    model = copied(start)
                    optimizers = optimizers_for(card.entrant.rule, model, card.rate)
                    self.members.append(Member(card, model, optimizers))
        self._batches = self._endless()

    def train(self, until: int, score: Callable[[nn.Module], float] | None) -> dict[Card, Reading]:
        self._regroup()
        self._random.restore()
        running = list(self.members)
        for member in self.members:
            member.set_mode(True)
        while self.step < until and self.members:
            batch = next(self._batches)
            self.step, loading = self.step + 1, torch.get_rng_state()
            self._step(batch)
            torch.set_rng_state(loading)
            if any(member.card.error for member in self.members):
                self._regroup()
        self._random = RandomState.now(self.course.generators)
        course, readings = self.course, {}
        with seeded(self.seed, course.generators), torch.no_grad():
            trained = self._measured(course.probe)
            held = (
                {}
                if course.validation is None
                else self._measured(map(course.read, course.validation))
            )
        for member in self.members:
            with _failing_alone(member.card):
                loss, (validation, accuracy) = trained[member][0], held.get(member, (None, None))
                own = self._scored(member, score) if score and math.isfinite(loss) else None
                readings[member.card] = Reading(self.step, loss, validation, accuracy, own)
        for member in running:
            # A loss may raise an error for weights that have blown up.
            sizes = (own.detach().abs().sum() for own in member.model.parameters())
            if member.card.error and not all(size < _BLOWN_UP for size in sizes):
                member.card.error, readings[member.card] = None, Reading(self.step, math.nan)
        return {card: reading for card, reading in readings.items() if not card.error}

    def _scored(self, member: Member, score: Callable[[nn.Module], float]) -> float:
        with seeded(self.seed, self.course.generators):
            return checked_score(score(member.model))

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

    def _step(self, batch: Batch) -> None:
        course = self.course
        if stack := self._stack:
            try:
                self._reseed()
                own = course.private(batch)
                together = stack.each(own, True, lambda output: course.loss(output, own))
                stack.backward(together)
            except Exception:
                # One run may be at fault, or memory may be short. In turns, that is found out.
                self._together, self._stack, course.took_turns_at_times = [], None, True
        for member in self.members:
            with _failing_alone(member.card):
                if member in self._together:
                    for optimizer in member.optimizers:
                        optimizer.step()
                else:
                    self._step_alone(member, batch)

    def _step_alone(self, member: Member, batch: Batch) -> None:
        def closure() -> Tensor:
            self._reseed()
            member.model.zero_grad()
            own = self.course.private(batch)
            loss = self.course.loss(member.model(*own.args, **own.kwargs), own)
            loss.backward()  # type: ignore[no-untyped-call]
            return loss

        first, *others = member.optimizers
        if member.takes_closure:
            first.step(closure)
        else:
            closure()
            others.insert(0, first)
        for optimizer in others:
            optimizer.step()

    def _measured(self, batches: Iterable[Batch]) -> dict[Member, tuple[float, float | None]]:
        """Each run's mean loss and its accuracy."""
        course, rows = self.course, 0
        for member in self.members:
            member.set_mode(False)
        sums = {member: np.zeros(3) for member in self.members}
        for batch in batches:
            rows += (size := batch.rows)
            for member in self.members:
                with _failing_alone(member.card):
                    own = course.private(batch)
                    output = member.model(*own.args, **own.kwargs)
                    sums[member][0] += float(course.loss(output, own)) * size
                    if batches is not course.probe and course.has_classes:
                        sums[member][1:] += right_guesses(output, own.target, course.loss_fn) or 0
        totals = {member: own.tolist() for member, own in sums.items()}
        return {
            member: (loss / rows, right / labels if labels else None)
            for member, (loss, right, labels) in totals.items()
        }
