"""Runs with one model, seed and batch size. They start alike, and share each loaded batch."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from gradrace.racing.records import Reading, Record, checked_score
from gradrace.rules.schedules import schedule_for
from gradrace.rules.tracing import trace_step
from gradrace.torch.race.bound import bound
from gradrace.torch.race.entrants import built, schedule_text
from gradrace.torch.race.feed import Feed
from gradrace.torch.race.problem import TorchProblem
from gradrace.torch.race.stack import Stack
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.randomness import RandomState, generators_on, seeded

# A tensor whose absolute values sum to this much has diverged.
_BLOWN_UP = 1e15
# A shared pass rounds differently from the user's own loop, so it is kept for where it pays well.
FEWEST_SIDE_BY_SIDE, _FEWEST_LEFT = 6, 3


def can_share_pass(record: Record) -> bool:
    """Returns whether a run may train side by side with others.

    Those in a sweep of the user's rates may. A rule for matrices may not, since rounding would
    pick its bases.
    """
    return bool(record.entrant.rates) and not hasattr(record.setup.optimizer, "update_matrix")


class Member:
    """One run's model and optimizer."""

    def __init__(self, problem: TorchProblem, record: Record, side_by_side: bool) -> None:
        self.record, self.model = record, problem.model(record.seed)
        schedule, workload = record.setup.schedule, problem.workload
        # The schedule as text, which is empty for a constant rate.
        self.schedule = schedule_text(schedule) if schedule.description() else ""
        self.optimizer = built(record.setup.optimizer, self.model, record.rate, problem.groups)
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self.takes_closure = closure is not None and closure.default is closure.empty
        self.side_by_side = side_by_side and can_share_pass(record) and not self.takes_closure
        rule = record.setup.rule
        # Whether it is scored at other weights than those that it trains at.
        self.has_average = (
            trace_step(rule).reports_elsewhere if rule else hasattr(self.optimizer, "eval")
        )
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        is_half = workload.precision is torch.float16 and not self.takes_closure
        self.scaler = torch.amp.GradScaler(workload.device.type) if is_half else None
        if not self.scaler:
            self.optimizer = bound(self.optimizer)

    def scale_rates(self, factor: float) -> None:
        """Sets each group's rate to this multiple of its first one."""
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor

    def has_blown_up(self) -> bool:
        """Returns whether any of its weights are huge, or are no numbers at all."""
        sizes = (param.detach().abs().sum() for param in self.model.parameters())
        return not all(size < _BLOWN_UP for size in sizes)

    def set_mode(self, training: bool) -> None:
        """Sets the mode of the model, and of an optimizer that has modes too."""
        self.model.train(training)
        if self.has_average:
            (self.optimizer.train if training else self.optimizer.eval)()


@lru_cache(maxsize=2**14)
def _factor(schedule: str, step: int, steps: int) -> float:
    """Returns a schedule's factor, which takes longer to work out than a small model's step."""
    return schedule_for(schedule).at(step, steps)


@contextmanager
def _failing_alone(record: Record) -> Iterator[None]:
    """Notes an error in the run's record, so that the other runs go on."""
    try:
        yield
    except Exception as error:
        record.error = error


class Cohort:
    """Runs that take the same batches in step."""

    def __init__(self, problem: TorchProblem, records: Sequence[Record], steps: int) -> None:
        self.problem, self.records, self.steps, self.step = problem, records, steps, 0
        self._workload, self.seed = problem.workload, records[0].seed
        self.members: list[Member] = []
        self._failed: list[Member] = []
        # The members that share a pass, and their stacked weights.
        self._together: list[Member] = []
        self._stack: Stack | None = None
        self._on_device = generators_on(self._workload.device)
        self._generators = [*self._on_device, *self._workload.generators]
        together = not problem.turns and sum(map(can_share_pass, records)) >= FEWEST_SIDE_BY_SIDE
        with seeded(self.seed, self._workload.generators):
            if not problem.weights:
                self._workload.random_state(self.seed).restore()
            self._random = RandomState.now(self._generators)
            for record in records:
                with _failing_alone(record):
                    self.members.append(Member(problem, record, together))
        loader = problem.loader(records[0].setup.batch_size)
        self.feed = Feed(self._workload, loader, problem.accumulate, self._generators)

    def state(self) -> dict[str, Any]:
        """Returns all that a checkpoint needs of the runs that go on."""
        members = {
            self.records.index(one.record): [
                self._workload.weights_of(one.model, self.seed).tensors,
                one.optimizer.state_dict(),
                one.scaler and one.scaler.state_dict(),
            ]
            for one in self.members
            if not (one.record.fate or one.record.error)
        }
        return {
            "steps": (self.step, self.feed.within_epoch),
            "epoch": self.feed.epoch,
            "random": (self.feed.epoch_began.plain(), self._random.plain()),
            "members": members,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Goes on from what `state` returned."""
        for member in self.members:
            if saved := state["members"].get(self.records.index(member.record)):
                weights, optimizer_state, scaler_state = saved
                self._workload.load(member.model, weights)
                member.optimizer.load_state_dict(optimizer_state)
                if member.scaler:
                    member.scaler.load_state_dict(scaler_state)
        self.step, done = state["steps"]
        began, self._random = (
            RandomState.of_plain(one, self._generators) for one in state["random"]
        )
        # Checkpoints of version 0.4 hold no epoch.
        self.feed.resume(max(state.get("epoch", 0), 0), began, done)

    def train(self, until: int, progress: Callable[[float], None] | None) -> None:
        """Trains all members up to this step."""
        self._regroup()
        self._random.restore()
        for member in self.members:
            member.set_mode(True)
        while self.step < until and self.members:
            self._step(self.feed.take())
            self.step += 1
            if any(member.record.error for member in self.members):
                self._failed += [member for member in self.members if member.record.error]
                self._regroup()
            if progress:
                progress(0)
        self._random = RandomState.now(self._generators)

    def read(self, score: Callable[[nn.Module], float] | None) -> dict[Record, Reading]:
        """Scores each member, and returns the readings."""
        readings = {}
        for member in self.members:
            with _failing_alone(member.record), seeded(self.seed, self._workload.generators):
                readings[member.record] = self._reading(member, score)
        for member in (*self._failed, *self.members):
            # A loss may raise an error for weights that have blown up, which is only divergence.
            if member.record.error and member.has_blown_up():
                member.record.error = None
                readings[member.record] = Reading(self.step, math.nan)
        self._failed = []
        return readings

    def _reading(self, member: Member, score: Callable[[nn.Module], float] | None) -> Reading:
        scorer = self.problem.scorer
        member.set_mode(False)
        if member.has_average:
            scorer.renew_statistics(member.model)
        loss = scorer.checked_means(member.model, scorer.probe)[0]
        held_out_loss = accuracy = users_score = None
        if scorer.held:
            held_out_loss, accuracy = scorer.checked_means(member.model, scorer.held)
        if score and math.isfinite(loss):
            users_score = checked_score(score(member.model))
        return Reading(self.step, loss, held_out_loss, accuracy, users_score)

    def _regroup(self) -> None:
        """Lets go of the runs that have ended, and stacks those that still share a pass."""
        self.members = [one for one in self.members if not (one.record.fate or one.record.error)]
        self._together = [member for member in self.members if member.side_by_side]
        if len(self._together) < _FEWEST_LEFT:
            self._together, self._stack = [], None
        elif not self._stack or self._stack.models != [one.model for one in self._together]:
            self._stack = Stack([member.model for member in self._together], self._workload)

    def _step(self, batches: list[Batch]) -> None:
        """Takes one step. Each run draws the random numbers that it would in a loop of its own."""
        for member in self.members:
            if member.schedule:
                member.scale_rates(_factor(member.schedule, self.step + 1, self.steps))
        states = [(generator, generator.get_state()) for generator in self._on_device]

        def rewind() -> None:
            for generator, state in states:
                generator.set_state(state)

        if self._stack:
            try:
                self._stack.backward(*batches)
            except Exception:
                # One run may be at fault, or memory may be short. In turns, that is found out.
                self._together, self._stack, self.problem.took_turns_at_times = [], None, True
        for member in self.members:
            with _failing_alone(member.record):
                if member in self._together:
                    member.optimizer.step()
                else:
                    self._step_alone(member, batches, rewind)

    def _step_alone(self, member: Member, batches: list[Batch], rewind: Callable[[], None]) -> None:
        """Takes one run's step in a pass of its own. `rewind` puts back the random state."""

        def closure() -> Tensor:
            rewind()
            member.optimizer.zero_grad()
            losses = []
            for batch in batches:
                loss = self._workload.run(member.model, batch)[0]
                if len(batches) > 1:
                    loss = loss / len(batches)
                losses.append(loss)
                scaled = member.scaler.scale(loss) if member.scaler else loss
                self._workload.backward(scaled, member.model)
            return sum(losses[1:], losses[0])

        if member.takes_closure:
            member.optimizer.step(closure)
            return
        closure()
        if member.scaler:
            # A fused optimizer would unscale inside its step, which is too late for clipping.
            member.scaler.unscale_(member.optimizer)
            member.scaler.step(member.optimizer)
            member.scaler.update()
        else:
            member.optimizer.step()
