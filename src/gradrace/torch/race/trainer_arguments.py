"""A run of a race, as changes to the user's `TrainingArguments`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from gradrace.racing.ranking import Ranking
from gradrace.racing.records import Record
from gradrace.rules.adaptive import AdamW
from gradrace.torch.adapters.own_optimizer import OwnOptimizer
from gradrace.torch.race.problem import TorchProblem

# The settings of AdamW that the arguments have too, and their names there.
_ADAMW_SETTINGS = {
    "weight_decay": "weight_decay",
    "beta1": "adam_beta1",
    "beta2": "adam_beta2",
    "eps": "adam_epsilon",
}
_SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant_with_warmup"}


@dataclass(frozen=True)
class TrainerChanges:
    """What a `Trainer` with these arguments must change to repeat a run."""

    arguments: Any
    # The trainer's own optimizer, and whether the run had that.
    own: OwnOptimizer | None
    is_own: bool
    ranking: Ranking[TorchProblem]
    run: Record

    @property
    def steps(self) -> int:
        """The length of the run's schedule."""
        return self.ranking.steps_of(self.run.setup)

    @property
    def kept(self) -> int:
        """The steps up to the check whose model the run hands back."""
        return self.steps if self.run.diverged else self.run.result.step

    @property
    def needs_optimizers(self) -> bool:
        """Whether the arguments cannot name the run. Their schedule ends with `max_steps`."""
        is_named = bool(self.own and self.own.is_named and (self.is_own or self._as_adamw()))
        return not is_named or self.kept < self.steps

    def by_name(self) -> dict[str, Any]:
        """Returns the length, and each other argument whose value must change."""
        problem, setup = self.ranking.problem, self.run.setup
        precision = problem.workload.precision
        wanted = {
            "seed": self.run.seed,
            "gradient_accumulation_steps": problem.accumulate,
            "max_grad_norm": getattr(setup.optimizer, "clip", 0.0),
            "bf16": precision is torch.bfloat16,
            "fp16": precision is torch.float16,
        }
        if setup.batch_size:
            wanted["per_device_train_batch_size"] = setup.batch_size
        if not (self.is_own or self.needs_optimizers):
            wanted |= self._as_adamw()
        changed = {key: one for key, one in wanted.items() if getattr(self.arguments, key) != one}
        return {"max_steps": self.kept} | changed

    def _as_adamw(self) -> dict[str, Any]:
        """Returns the arguments that name the run's optimizer and schedule, or none if none can."""
        rule, schedule = self.run.setup.rule, self.run.setup.schedule
        if type(rule) is not AdamW or self.ranking.problem.groups:
            return {}
        is_plain = rule.changed_settings().keys() <= {*_ADAMW_SETTINGS, "clip", "decay_biases"}
        # A trainer never decays biases and norms.
        decays_biases = rule.weight_decay and rule.decay_biases
        if not is_plain or decays_biases or schedule.name not in _SCHEDULES:
            return {}
        warmup = schedule.warmup * self.steps if schedule.warmup < 1 else schedule.warmup
        named = {
            "learning_rate": self.run.rate,
            **{name: getattr(rule, setting) for setting, name in _ADAMW_SETTINGS.items()},
            "lr_scheduler_type": _SCHEDULES[schedule.name],
            "warmup_steps": math.ceil(warmup),
        }
        if self.arguments.lr_scheduler_kwargs:
            named["lr_scheduler_kwargs"] = {}
        if self.arguments.optim not in ("adamw_torch", "adamw_torch_fused"):
            named["optim"] = "adamw_torch"
        return named
