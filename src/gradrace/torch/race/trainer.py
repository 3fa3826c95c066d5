"""The trainer for PyTorch models."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradrace.base.memory import memory_budget
from gradrace.base.stored import Entry
from gradrace.engine.checkpoint import Checkpoint
from gradrace.facts import torch_races as facts
from gradrace.options import Options
from gradrace.racing.entrants import Setup
from gradrace.racing.model_settings import ModelChoice
from gradrace.racing.ranking import Ranking, grouped
from gradrace.racing.records import Reading, Record
from gradrace.racing.search import Trainer, Wave, name_of
from gradrace.torch.race.cohort import FEWEST_SIDE_BY_SIDE, Cohort, can_share_pass
from gradrace.torch.race.problem import TorchProblem
from gradrace.torch.race.saving import flattened, unflattened
from gradrace.torch.race.stack import obstacle
from gradrace.torch.workload.tensors import bytes_in
from gradrace.torch.workload.workload import Weights, Workload

# Weights, gradients, two moments, and the best weights so far. SOAP has four more matrices.
_COPIES, _MATRIX_COPIES = 5, 9


class TorchTrainer(Trainer[TorchProblem]):
    """Trains a wave of runs as cohorts, and keeps each run's best weights."""

    survives_interrupts = True

    def __init__(
        self,
        ranking: Ranking[TorchProblem],
        options: Options,
        checkpoint: Checkpoint | None,
        scores_once: bool = False,
    ) -> None:
        problem = ranking.problem
        self.ranking, self._problem, self._checkpoint = ranking, problem, checkpoint
        self._score = options.rank_by if callable(options.rank_by) else None
        self.marks = [Fraction(1)] if scores_once else problem.scorer.marks
        self._cohorts: list[Cohort] = []
        # The cohorts' names in the checkpoint, and how often each has begun.
        self._names: list[str] = []
        self._attempts: Counter[str] = Counter()
        self._sizes: dict[ModelChoice | None, tuple[float, float]] = {}
        self._memory, self._has_tried_sharing = options.memory, False

    def room(self, setup: Setup) -> int:
        """Returns how many runs fit in memory, by their weights and what their passes keep."""
        problem = self._problem
        if setup.model not in self._sizes:
            self._sizes[setup.model] = _sizes_of(problem.for_model(setup.model).workload)
        budget, (weights, passing) = self._budget, self._sizes[setup.model]
        passing *= problem.batch_rows(setup.batch_size) / problem.batch_rows(None)
        weights *= _MATRIX_COPIES if hasattr(setup.optimizer, "update_matrix") else _COPIES
        if FEWEST_SIDE_BY_SIDE * (weights + passing) > budget:
            problem.turns, self._has_tried_sharing = facts.TooLargeTogether(), True
        per_run = weights if problem.turns else weights + passing
        return max(int((budget - passing) / per_run), 1)

    def groups(self, records: Sequence[Record]) -> list[list[Record]]:
        return list(
            grouped(records, attrgetter("seed", "setup.batch_size", "setup.model")).values()
        )

    def begin(self, wave: Wave) -> int:
        problem = self._problem
        self._consider_sharing(wave)
        self._cohorts = []
        for group in wave.groups:
            steps = self.ranking.budget.steps(problem, group[0].setup.batch_size)
            self._cohorts.append(Cohort(problem.for_model(group[0].setup.model), group, steps))
        self._names = list(map(self._new_name, self._cohorts))
        entries = self._checkpoint.together(self._names) if self._checkpoint else []
        for cohort, entry in zip(self._cohorts, entries, strict=False):
            self._restore(cohort, unflattened(entry))
        return int(entries[0]["check"]) if entries else 0

    def train(self, check: int, progress: Callable[[float], None] | None) -> dict[Record, Reading]:
        readings: dict[Record, Reading] = {}
        for cohort in self._cohorts:
            until = int(cohort.steps * self.marks[check - 1])
            cohort.train(until, progress)
            readings |= cohort.read(self._score)
        return readings

    def halt(self) -> dict[Record, Reading]:
        readings: dict[Record, Reading] = {}
        # A second Ctrl-C leaves the runs at their last check.
        with suppress(KeyboardInterrupt):
            for cohort in self._cohorts:
                cohort.members = [one for one in cohort.members if not one.record.fate]
                if cohort.step:
                    readings |= cohort.read(self._score)
        return readings

    def keep(self, check: int) -> None:
        for member in (member for cohort in self._cohorts for member in cohort.members):
            record = member.record
            if record.is_at_its_best and (check or record.taken == self._step_of(record)):
                seed = self._problem.weights.seed if self._problem.weights else record.seed
                workload = self._problem.for_model(record.setup.model).workload
                weights = workload.weights_of(member.model, seed, copy=True)
                record.recall = partial(Weights, *weights)
        if self._checkpoint and check:
            entries = (self._entry(cohort, check) for cohort in self._cohorts)
            self._checkpoint.write(dict(zip(self._names, entries, strict=True)))

    def release(self, records: Sequence[Record]) -> None:
        """Ends the cohorts, and scores the runs that were not dropped on all held-out rows."""
        # A failed run's traceback keeps its cohort alive.
        while self._cohorts:
            self._cohorts.pop().feed.close()
        for record in records:
            if record.fate != "dropped":
                self.score_in_full(record)

    def score_in_full(self, record: Record) -> None:
        """Scores a run's best weights on all the judging rows, unless that has been done."""
        if record.parts is None and record.recall and not record.diverged:
            problem = self._problem.for_model(record.setup.model)
            scorer = problem.scorer
            loss, accuracy, parts = scorer.in_full(problem.workload.model_with(record.learnt))
            if scorer.is_sampled:
                record.result = record.result._replace(validation_loss=loss, accuracy=accuracy)
            record.parts = parts

    def _step_of(self, record: Record) -> int:
        return next(cohort.step for cohort in self._cohorts if record in cohort.records)

    def _consider_sharing(self, wave: Wave) -> None:
        """Decides whether runs share their passes, at the first wave that has enough of them."""
        if self._has_tried_sharing:
            return
        problem = self._problem
        most = max(sum(map(can_share_pass, group)) for group in wave.groups)
        if most < FEWEST_SIDE_BY_SIDE:
            problem.turns = facts.NotASweep()
            return
        self._has_tried_sharing, workload = True, problem.workload
        if problem.accumulate > 1:
            problem.turns = facts.Accumulating()
        else:
            problem.turns = obstacle(workload, workload.model(workload.seed))

    @cached_property
    def _budget(self) -> float:
        """The bytes of memory that the runs may take."""
        device = self._problem.workload.device
        on_gpu = device.type == "cuda" and self._memory is None
        free = torch.cuda.mem_get_info(device)[0] if on_gpu else 0
        return 0.8 * free or memory_budget(self._memory)

    def _new_name(self, cohort: Cohort) -> str:
        """Returns a cohort's name. Runs that begin again must not find their first attempt."""
        name = name_of(cohort.records, cohort.steps)
        self._attempts[name] += 1
        return name if self._attempts[name] == 1 else f"{name} #{self._attempts[name]}"

    def _entry(self, cohort: Cohort, check: int) -> Entry:
        """Returns the checkpoint's entry for a cohort."""
        records = [
            (
                record.stored(),
                record.learnt.tensors if record.recall else None,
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
                record.recall = partial(Weights, record.seed, weights)
            if error:
                # Only the name of its class was stored, so a class of that name stands in.
                kind, message = error
                record.error = record.error or type(kind, (Exception,), {})(message)
        if state["cohort"]:
            cohort.restore(state["cohort"])


def _sizes_of(workload: Workload) -> tuple[float, float]:
    """Returns the bytes of the weights that train, and of one batch's passes."""
    model, kept = workload.model(workload.seed), dict[int, int]()

    def note(tensor: Tensor) -> Tensor:
        kept[id(tensor)] = bytes_in(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        workload.run(model, workload.sample)
    own = [param for name, param in model.named_parameters() if name not in workload.shared]
    weights = sum(param.numel() * max(param.element_size(), 4) for param in own)
    return weights, 2 * sum(kept.values())
