"""Any `gradrace.Rule` as a torch optimizer."""

from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from gradrace.results.errors import InputError
from gradrace.rules.rule import Rule
from gradrace.rules.step import trace_step
from gradrace.torch.optimizer import FusedOptimizer, Group, RuleChoice
from gradrace.torch.state import MASTER_KEY, state_dtype


class RuleOptimizer(FusedOptimizer):
    """Steps by a rule. Its rate and settings are the defaults of each parameter group."""

    state_keys: ClassVar = {name: f"rule_{name}" for name in ("step", MASTER_KEY)}

    def __init__(self, params: ParamsT, rule: Rule, *, maximize: bool = False) -> None:
        if not isinstance(rule, Rule):
            raise InputError(
                f"give a rule with its settings, such as MyRule(lr=0.01), not {rule!r}."
            )
        trace_step(rule)
        if rule.schedule.name != "constant" or rule.schedule.warmup:
            raise InputError("in PyTorch, a schedule comes from torch.optim.lr_scheduler.")
        self.rule = rule
        super().__init__(params, {"lr": rule.step_lr, "maximize": maximize, **rule.settings()})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "rule": self.rule}

    def add_param_group(self, param_group: Group) -> None:
        if param_group.get("clip", self.rule.clip) != self.rule.clip:
            raise InputError("clip limits the norm of all gradients together: set it on the rule.")
        super().add_param_group(param_group)

    def rule_for(self, group: Group) -> RuleChoice:
        return type(self.rule), {key: group[key] for key in self.rule.defaults()}

    def gradient_scale(self) -> float:
        if not self.rule.clip:
            return 1.0
        grads = [p.grad for group in self.param_groups for p in group["params"]]
        dense = [g.to_dense().to(state_dtype(g.dtype)) for g in grads if g is not None]
        return self.rule.clip / max(float(torch.nn.utils.get_total_norm(dense)), self.rule.clip)
