"""torch's optimizers on gradrace's rules.

Each inherits its arguments, defaults and checks from torch's class, and replaces its step.
"""

from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from gradrace.base.messages import say
from gradrace.rules import adaptive, classic
from gradrace.torch.optim.back_ends import counter, filled_like
from gradrace.torch.optim.optimizer import FusedOptimizer, Group, RuleChoice


def _picked(group: Group, *same: str, **renamed: str) -> dict[str, Any]:
    """Returns the rule's settings from a group, under the `same` names or `renamed`."""
    keys = {key: key for key in (*same, "weight_decay")} | renamed
    return {setting: group[key] for setting, key in keys.items()}


def _moments(group: Group, *same: str, **renamed: str) -> dict[str, Any]:
    beta1, beta2 = group["betas"]
    settings = {"beta1": beta1, "beta2": beta2, **_picked(group, *same, **renamed)}
    return settings | {"decoupled": bool(group.get("decoupled_weight_decay"))}


class _DenseOnly(FusedOptimizer):
    state_keys: ClassVar = {
        "m": "exp_avg",
        "v": "exp_avg_sq",
        "v_max": "max_exp_avg_sq",
        "u": "exp_inf",
    }
    takes_sparse_gradients = False


class _UnfusedInTorch(_DenseOnly):
    def __init__(self, params: ParamsT, *args: Any, fused: bool | None = None, **kwargs: Any):
        """`fused` is accepted, though torch's class lacks it. Every step here is fused."""
        super().__init__(params, *args, **kwargs)


class SGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, fused."""

    state_keys: ClassVar = {"v": "momentum_buffer"}
    counts_steps = False

    def rule_for(self, group: Group) -> RuleChoice:
        if not group["momentum"]:
            return classic.GD, _picked(group)
        kind = classic.Nesterov if group["nesterov"] else classic.Momentum
        return kind, _picked(group, "dampening", gamma="momentum")

    def rests_without_gradient(self, group: Group) -> bool:
        return not (group["momentum"] or group["weight_decay"])


class Adagrad(FusedOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, fused."""

    state_keys: ClassVar = {"s": "sum"}

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        super().__init__(params, *args, **kwargs)
        # torch has made the state already, in the parameter's own precision.
        start = self.defaults["initial_accumulator_value"]
        for param, state in self.state.items():
            state.update(step=counter(0), sum=filled_like(param, start))

    def rule_for(self, group: Group) -> RuleChoice:
        start = {"initial_accumulator": self.defaults["initial_accumulator_value"]}
        return adaptive.Adagrad, _picked(group, "lr_decay", "eps") | start

    def rests_without_gradient(self, group: Group) -> bool:
        return not group["weight_decay"]


class RMSprop(_UnfusedInTorch, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, fused."""

    state_keys: ClassVar = {"s": "square_avg", "m": "grad_avg", "v": "momentum_buffer"}

    def rule_for(self, group: Group) -> RuleChoice:
        settings = _picked(group, "eps", "momentum", rho="alpha")
        return adaptive.RMSprop, settings | {"centered": bool(group["centered"])}


class Adadelta(_UnfusedInTorch, torch.optim.Adadelta):
    """`torch.optim.Adadelta`, fused."""

    state_keys: ClassVar = {"s": "square_avg", "u": "acc_delta"}

    def rule_for(self, group: Group) -> RuleChoice:
        return adaptive.Adadelta, _picked(group, "rho", "eps")


class Adam(_DenseOnly, torch.optim.Adam):
    """`torch.optim.Adam`, fused."""

    def rule_for(self, group: Group) -> RuleChoice:
        return adaptive.Adam, _moments(group, "eps") | {"amsgrad": bool(group["amsgrad"])}


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, fused."""


class Adamax(_UnfusedInTorch, torch.optim.Adamax):
    """`torch.optim.Adamax`, fused."""

    def rule_for(self, group: Group) -> RuleChoice:
        return adaptive.Adamax, _moments(group, "eps")


class NAdam(_UnfusedInTorch, torch.optim.NAdam):
    """`torch.optim.NAdam`, fused."""

    def rule_for(self, group: Group) -> RuleChoice:
        return adaptive.NAdam, _moments(group, "eps", psi="momentum_decay")


class RAdam(_UnfusedInTorch, torch.optim.RAdam):
    """`torch.optim.RAdam`, fused."""

    def rule_for(self, group: Group) -> RuleChoice:
        return adaptive.RAdam, _moments(group, "eps")


class Lion(_DenseOnly):
    """Lion, which torch lacks. Its weight decay is decoupled, as in the paper."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        if not lr >= 0:
            raise ValueError(say("lr must be at least 0, not {lr}.", lr=lr))
        classic.Lion(beta1=float(betas[0]), beta2=float(betas[1]), weight_decay=weight_decay)
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults)

    def rule_for(self, group: Group) -> RuleChoice:
        return classic.Lion, _moments(group) | {"decoupled": True}
