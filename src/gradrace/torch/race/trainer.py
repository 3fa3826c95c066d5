"""The trainer for PyTorch models."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradrace.base.memory import memory_budget
from gradrace.engine.checkpoint import Checkpoint
from gradrace.engine.format_1 import Entry
from gradrace.options import Options
from gradrace.racing.entrants import Setup
from gradrace.racing.ranking import Ranking, grouped
from gradrace.racing.records import Reading, Record
from gradrace.racing.search import Trainer, Wave, name_of
from gradrace.torch.race.cohort import Cohort
from gradrace.torch.race.entrants import GRID, first_rates
from gradrace.torch.race.isolation import copied
from gradrace.torch.race.problem import TorchProblem
from gradrace.torch.race.saving import flattened, unflattened
from gradrace.torch.race.stack import obstacle

# A short race is also checked within its epochs, so that poor rates drop out early.
_FEWEST_CHECKS, _MOST_CHECKS = 10, 200
# Weights, gradients, two moments, and the best weights so far.
_COPIES = 5


class TorchTrainer(Trainer):
    grid_size = len(GRID)

    def __init__(
        self,
        ranking: Ranking,
        problem: TorchProblem,
        options: Options,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.ranking, self._problem, self._checkpoint = ranking, problem, checkpoint
        self._score = options.rank_by if callable(options.rank_by) else None
        epochs, model = ranking.budget.amount, problem.model(0)
        per_epoch = -(-_FEWEST_CHECKS // epochs)
        self.checks = min(epochs * per_epoch, _MOST_CHECKS, ranking.budget.steps(problem, None))
        self._cohorts: list[Cohort] = []
        problem.turns = obstacle(problem, model)
        self._room = _room(problem, model, options.memory)
        if self._room(None) == 1:
            problem.turns = "they do not fit in memory together"

    def first_grid(self, setup: Setup) -> Sequence[float]:
        return first_rates(setup)

    def room(self, setup: Setup) -> int:
        return self._room(setup.batch_size)

    def groups(self, records: Sequence[Record]) -> list[list[Record]]:
        return list(grouped(records, lambda one: (one.seed, one.setup.batch_size)).values())

    def begin(self, wave: Wave) -> int:
        self._cohorts.clear()
        self._cohorts += [
            Cohort(self._problem, each, self.ranking.budget.amount) for each in wave.groups
        ]
        entries = self._checkpoint.together(self._names) if self._checkpoint else []
        for cohort, entry in zip(self._cohorts, entries, strict=False):
            self._restore(cohort, unflattened(entry))
        return int(entries[0]["check"]) if entries else 0

    def train(self, check: int, progress: Callable[[float], None] | None) -> dict[Record, Reading]:
        readings: dict[Record, Reading] = {}
        for cohort in self._cohorts:
            readings |= cohort.train(cohort.steps * check // self.checks, self._score)
        if progress:
            progress(1)
        return readings

    def keep(self, check: int) -> None:
        for member in (member for cohort in self._cohorts for member in cohort.members):
            if member.record.is_at_its_best:
                member.record.recall = _recall(copied(member.model, "cpu"))
        if self._checkpoint:
            entries = (self._entry(cohort, check) for cohort in self._cohorts)
            self._checkpoint.write(dict(zip(self._names, entries, strict=True)))

    @property
    def _names(self) -> list[str]:
        return [name_of(cohort.records, cohort.steps) for cohort in self._cohorts]

    def _entry(self, cohort: Cohort, check: int) -> Entry:
        records = [
            (
                record.stored(),
                record.learnt.state_dict() if record.recall else None,
                record.error and (type(record.error).__name__, str(record.error)),
            )
            for record in cohort.records
        ]
        state = {"records": records, "cohort": cohort.state() if check < self.checks else None}
        return flattened(state) | {"check": np.array(check)}

    def _restore(self, cohort: Cohort, state: dict[str, Any]) -> None:
        for record, (stored, weights, error) in zip(cohort.records, state["records"], strict=True):
            record.restore(stored)
            if weights:
                (model := self._problem.model(record.seed).eval()).load_state_dict(weights)
                record.recall = _recall(model.cpu())
            if error:
                record.error = record.error or type(error[0], (Exception,), {})(error[1])
        if state["cohort"]:
            cohort.restore(state["cohort"])


def _recall(model: nn.Module) -> Callable[[], nn.Module]:
    return lambda: model


def _room(problem: TorchProblem, model: nn.Module, memory: Any) -> Callable[[int | None], int]:
    """By batch size. From a run's weights and, side by side, what its backward pass keeps."""
    kept, batch = [], problem.sample.cloned()

    def note(tensor: Tensor) -> Tensor:
        kept.append(tensor.numel() * tensor.element_size())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        problem.loss(model(*batch.args, **batch.kwargs), batch)
    on_gpu = problem.device.type == "cuda" and memory is None
    budget = torch.cuda.mem_get_info(problem.device)[0] * 0.8 if on_gpu else memory_budget(memory)
    weights, passing = _COPIES * sum(param.nbytes for param in model.parameters()), 2 * sum(kept)
    side_by_side = not problem.turns

    def room(batch_size: int | None) -> int:
        needed = passing * problem.batch_rows(batch_size) / problem.sample.rows
        return max(int((budget - needed) / (weights + needed * side_by_side)), 1)

    return room
