"""Runs with one seed and batch size. They start alike, and each batch is loaded once for all."""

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
from torch.nn.modules.batchnorm import _BatchNorm

from gradrace.base.errors import InputError
from gradrace.racing.records import Reading, Record, checked_score
from gradrace.rules.tracing import trace_step
from gradrace.torch.race.batches import Batch, right_guesses
from gradrace.torch.race.entrants import needs_closure, optimizers_for, schedule_of
from gradrace.torch.race.isolation import RandomState, copied, generators_on, seeded
from gradrace.torch.race.problem import TorchProblem
from gradrace.torch.race.stack import Stack

_BLOWN_UP = 1e15


@dataclass(eq=False)
class Member:
    record: Record
    model: nn.Module
    optimizers: list[Any]

    def __post_init__(self) -> None:
        self.schedule = schedule_of(self.record.setup.optimizer)
        self.is_scheduled = bool(self.schedule.description())
        self._rates = [group["lr"] for group in self._groups] if self.is_scheduled else []

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def scale_rates(self, factor: float) -> None:
        for group, rate in zip(self._groups, self._rates, strict=True):
            group["lr"] = rate * factor

    @cached_property
    def has_average(self) -> bool:
        """Whether it is scored at other weights than those that it trains at."""
        if rule := self.record.setup.rule:
            return trace_step(rule).reports_elsewhere
        return any(hasattr(optimizer, "eval") for optimizer in self.optimizers)

    @cached_property
    def takes_closure(self) -> bool:
        return needs_closure(self.optimizers[0])

    def set_mode(self, training: bool) -> None:
        """Schedule-free optimizers have modes too."""
        self.model.train(training)
        for optimizer in self.optimizers:
            getattr(optimizer, "train" if training else "eval", lambda: None)()


@contextmanager
def _failing_alone(record: Record) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        record.error = error


class Cohort:
    def __init__(self, problem: TorchProblem, records: Sequence[Record], epochs: int) -> None:
        seed, batch_size = records[0].seed, records[0].setup.batch_size
        self.problem, self.records, self.seed, self.step = problem, records, seed, 0
        self.steps, self._loader = (
            epochs * problem.steps_per_epoch(batch_size),
            problem.loader(batch_size),
        )
        self.members: list[Member] = []
        self._stack: Stack | None = None
        start = problem.model(seed)
        with seeded(seed, problem.generators):
            self._random = self._epoch_began = RandomState.now(problem.generators)
            for record in records:
                with _failing_alone(record):
                    model = copied(start)
                    optimizers = optimizers_for(record.setup.optimizer, model, record.rate)
                    self.members.append(Member(record, model, optimizers))
        self._batches, self._within_epoch = self._endless(), 0

    def state(self) -> dict[str, Any]:
        """Of the runs that go on."""
        members = {
            self.records.index(one.record): [
                part.state_dict() for part in (one.model, *one.optimizers)
            ]
            for one in self.members
            if not (one.record.fate or one.record.error)
        }
        random = self._epoch_began.plain(), self._random.plain()
        return {"steps": (self.step, self._within_epoch), "random": random, "members": members}

    def restore(self, state: dict[str, Any]) -> None:
        """The loader goes through the epoch again, as far as it had got."""
        for member in self.members:
            saved = state["members"].get(self.records.index(member.record), ())
            for part, values in zip((member.model, *member.optimizers), saved, strict=False):
                part.load_state_dict(values)
        (self.step, done), generators = state["steps"], self.problem.generators
        began, self._random = (RandomState.of_plain(each, generators) for each in state["random"])
        began.restore()
        for _ in range(done):
            next(self._batches)

    def train(
        self, until: int, score: Callable[[nn.Module], float] | None
    ) -> dict[Record, Reading]:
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
            if any(member.record.error for member in self.members):
                self._regroup()
        self._random = RandomState.now(self.problem.generators)
        problem, readings = self.problem, {}
        with seeded(self.seed, problem.generators), torch.no_grad():
            trained = self._measured(problem.probe)
            held = (
                {}
                if problem.validation is None
                else self._measured(map(problem.read, problem.validation))
            )
        for member in self.members:
            with _failing_alone(member.record):
                loss, (validation, accuracy) = trained[member][0], held.get(member, (None, None))
                scored = self._scored(member, score) if score and math.isfinite(loss) else None
                readings[member.record] = Reading(self.step, loss, validation, accuracy, scored)
        for member in running:
            # A loss may raise an error for weights that have blown up.
            sizes = (param.detach().abs().sum() for param in member.model.parameters())
            if member.record.error and not all(size < _BLOWN_UP for size in sizes):
                member.record.error, readings[member.record] = None, Reading(self.step, math.nan)
        return {record: reading for record, reading in readings.items() if not record.error}

    def _scored(self, member: Member, score: Callable[[nn.Module], float]) -> float:
        with seeded(self.seed, self.problem.generators):
            return checked_score(score(member.model))

    def _endless(self) -> Iterator[Batch]:
        # Persistent workers belong to one iterator, and each seed needs its own.
        loader = copy.copy(self._loader)
        if getattr(loader, "persistent_workers", False):
            loader._iterator = None
        while True:
            self._epoch_began, self._within_epoch = RandomState.now(self.problem.generators), 0
            for batch in loader:
                self._within_epoch += 1
                yield self.problem.read(batch)
            if not self._within_epoch:
                raise InputError("train_loader ran dry. It must give its batches in every epoch.")

    def _regroup(self) -> None:
        self.members = [one for one in self.members if not (one.record.fate or one.record.error)]
        self._together = [one for one in self.members if not one.takes_closure]
        if self.problem.turns or len(self._together) < 2:
            self._together, self._stack = [], None
        elif not self._stack or self._stack.models != [one.model for one in self._together]:
            self._stack = Stack([member.model for member in self._together])

    def _reseed(self) -> None:
        """Every run draws the same dropout masks, and none disturbs the loader."""
        for generator in generators_on(self.problem.device):
            generator.manual_seed((self.seed * 1_000_003 + self.step) % 2**63)

    def _step(self, batch: Batch) -> None:
        problem, scheduled = self.problem, [one for one in self.members if one.is_scheduled]
        factors = {each: each.at(self.step, self.steps) for each in {m.schedule for m in scheduled}}
        for member in scheduled:
            member.scale_rates(factors[member.schedule])
        if stack := self._stack:
            try:
                self._reseed()
                private = problem.private(batch)
                together = stack.each(private, True, lambda output: problem.loss(output, private))
                stack.backward(together)
            except Exception:
                # One run may be at fault, or memory may be short. In turns, that is found out.
                self._together, self._stack, problem.took_turns_at_times = [], None, True
        for member in self.members:
            with _failing_alone(member.record):
                if member in self._together:
                    for optimizer in member.optimizers:
                        optimizer.step()
                else:
                    self._step_alone(member, batch)

    def _step_alone(self, member: Member, batch: Batch) -> None:
        def closure() -> Tensor:
            self._reseed()
            member.model.zero_grad()
            private = self.problem.private(batch)
            loss = self.problem.loss(member.model(*private.args, **private.kwargs), private)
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

    def _renew_statistics(self, member: Member) -> None:
        """BatchNorm's were gathered at the weights that train, and not at their average."""
        norms = [each for each in member.model.modules() if isinstance(each, _BatchNorm)]
        momenta = [(norm, norm.momentum) for norm in norms if norm.track_running_stats]
        with _failing_alone(member.record):
            for norm, _ in momenta:
                norm.train().reset_running_stats()
                norm.momentum = None
            for batch in map(self.problem.private, self.problem.probe if momenta else ()):
                member.model(*batch.args, **batch.kwargs)
        for norm, momentum in momenta:
            norm.eval().momentum = momentum

    def _measured(self, batches: Iterable[Batch]) -> dict[Member, tuple[float, float | None]]:
        """Each run's mean loss and its accuracy."""
        problem, rows = self.problem, 0
        for member in self.members:
            member.set_mode(False)
            if batches is problem.probe and member.has_average:
                self._renew_statistics(member)
        sums = {member: np.zeros(3) for member in self.members}
        for batch in batches:
            rows += (size := batch.rows)
            for member in self.members:
                with _failing_alone(member.record):
                    private = problem.private(batch)
                    output = member.model(*private.args, **private.kwargs)
                    sums[member][0] += float(problem.loss(output, private)) * size
                    if batches is not problem.probe and problem.has_classes:
                        sums[member][1:] += (
                            right_guesses(output, private.target, problem.loss_fn) or 0
                        )
        totals = {member: total.tolist() for member, total in sums.items()}
        return {
            member: (loss / rows, right / labels if labels else None)
            for member, (loss, right, labels) in totals.items()
        }
