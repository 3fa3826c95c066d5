"""Muon, SOAP, Prodigy, schedule-free AdamW and LAMB, with the arguments of their usual classes."""

import math
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from gradrace.base.messages import say
from gradrace.rules import modern
from gradrace.torch.optim.matrices import routed
from gradrace.torch.optim.optimizer import FusedOptimizer, Group, ReportsElsewhere, RuleChoice


class _Checked(FusedOptimizer):
    """An optimizer whose rule checks each group's settings as the group is added."""

    state_keys: ClassVar = {"m": "exp_avg", "v": "exp_avg_sq", "momentum": "momentum_buffer"}
    takes_sparse_gradients = False
    # A key of the groups or the state that only the original class has.
    foreign_key: ClassVar[str | None] = None

    def _begin(self, params: ParamsT, arguments: dict[str, Any]) -> None:
        """Makes the defaults from a constructor's `locals()`."""
        left_out = "self", "params", "__class__"
        super().__init__(params, {k: v for k, v in arguments.items() if k not in left_out})

    def add_param_group(self, param_group: Group) -> None:
        group = {**self.defaults, **param_group}
        if not group["lr"] >= 0:
            raise ValueError(say("lr must be at least 0, not {lr}.", lr=group["lr"]))
        kind, settings = self.rule_for(group)
        kind(
            **{key: float(one) if isinstance(one, Tensor) else one for key, one in settings.items()}
        )
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        parts = *state_dict["param_groups"], *state_dict["state"].values()
        if any(self.foreign_key in part for part in parts):
            raise ValueError(
                say(
                    "this state is from another library's {name}, which keeps other "
                    "quantities. Go on with that class, or start this one afresh.",
                    name=type(self).__name__,
                )
            )
        super().load_state_dict(state_dict)


def _picked(group: Group, *same: str, **renamed: str) -> dict[str, Any]:
    """Returns the rule's settings from a group. None becomes 0, which stands for the default."""
    keys = {key: key for key in (*same, "eps", "weight_decay")} | renamed
    beta1, beta2 = group["betas"]
    settings = {name: 0.0 if group[key] is None else group[key] for name, key in keys.items()}
    return settings | {"beta1": beta1, "beta2": beta2}


class Muon(_Checked):
    """`torch.optim.Muon`, which also takes convolution kernels, or a whole model.

    Of a model, embeddings, output layers, tied weights and vectors get AdamW. So that one rate
    suits both, `adjust_lr_fn` is then "match_rms_adamw" unless it is given.
    """

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        if isinstance(params, nn.Module):
            params, adjust_lr_fn = routed(params), adjust_lr_fn or "match_rms_adamw"
        self._begin(params, locals())

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if group.get("hidden", True) and any(param.ndim < 2 for param in group["params"]):
            raise ValueError(
                "Muon takes only matrices. Give it the whole model, and it routes the rest."
            )

    def rule_for(self, group: Group) -> RuleChoice:
        settings = {key: group[key] for key in ("weight_decay", "momentum", "nesterov", "ns_steps")}
        settings |= zip(("ns_a", "ns_b", "ns_c"), group["ns_coefficients"], strict=True)
        return modern.Muon, settings | {
            "ns_eps": group["eps"],
            "scaling": group["adjust_lr_fn"] or "original",
        }


class SOAP(_Checked):
    """`pytorch_optimizer.SOAP`."""

    state_keys: ClassVar = {"m": "rotated_exp_avg", "v": "exp_avg_sq"}
    foreign_key = "GG"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float | None = None,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        correct_bias: bool = True,
        normalize_gradient: bool = False,
        data_format: str = "channels_first",
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        if merge_dims and data_format != "channels_first":
            raise ValueError('merge_dims needs data_format="channels_first".')
        self._begin(params, locals())

    def rule_for(self, group: Group) -> RuleChoice:
        same = "shampoo_beta", "precondition_1d", "correct_bias"
        renamed = {"frequency": "precondition_frequency", "longest": "max_precondition_dim"}
        return modern.SOAP, _picked(group, *same, **renamed, normalize="normalize_gradient")

    def shape_of(self, group: Group, param: Tensor) -> tuple[int, ...]:
        """With `merge_dims`, neighbouring axes join while they fit."""
        shape: list[int] = []
        for size in param.shape:
            if group["merge_dims"] and shape and shape[-1] * size <= group["max_precondition_dim"]:
                size *= shape.pop()
            shape.append(size)
        # One that has become a vector is still preconditioned.
        return (*shape, 1) if len(shape) == 1 < param.ndim else tuple(shape)


class Prodigy(_Checked):
    """`prodigyopt.Prodigy`. Each group's `d` is the estimate so far."""

    state_keys: ClassVar = {"m": "exp_avg", "v": "exp_avg_sq", "start": "p0"}
    foreign_key = "k"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
    ) -> None:
        if fsdp_in_use:
            raise ValueError(
                "fsdp_in_use=True is not supported. Leave it out with fully_shard, whose shards "
                "are found without it, or use prodigyopt with FullyShardedDataParallel."
            )
        self._begin(params, locals() | {"d": d0})

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._share(self.param_groups[0])

    def _step_groups(self) -> None:
        super()._step_groups()
        moved = (
            group
            for group in self.param_groups
            if group["lr"] > 0 and any(param.grad is not None for param in group["params"])
        )
        self._share(next(moved, {}))

    def _share(self, source: Group) -> None:
        """Copies the estimate of the distance to all groups, even those that took no step."""
        for group in self.param_groups:
            group.update({key: source[key] for key in modern.Prodigy.carry if key in source})

    def rule_for(self, group: Group) -> RuleChoice:
        same = "beta3", "d0", "d_coef", "safeguard_warmup"
        settings = _picked(group, *same, decoupled="decouple", correct_bias="use_bias_correction")
        return modern.Prodigy, settings | {"growth_rate": min(group["growth_rate"], 1e30)}


class AdamWScheduleFree(_Checked, ReportsElsewhere):
    """`schedulefree.AdamWScheduleFree`. Call `eval()` to score or save, and `train()` to go on."""

    foreign_key = "k"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
    ) -> None:
        self._begin(params, locals())

    def rule_for(self, group: Group) -> RuleChoice:
        return modern.ScheduleFree, _picked(group, "warmup_steps", "r", lr_power="weight_lr_power")


class Lamb(_Checked):
    """`optax.lamb`. It takes torch's `lr` and `betas` too, and groups in place of a mask."""

    def __init__(
        self,
        params: ParamsT,
        learning_rate: float | Tensor = 1e-3,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-6,
        eps_root: float = 0.0,
        weight_decay: float = 0.0,
        *,
        lr: float | Tensor | None = None,
        betas: tuple[float, float] | None = None,
    ) -> None:
        defaults = {"lr": learning_rate if lr is None else lr, "betas": betas or (b1, b2)}
        self._begin(
            params, defaults | {"eps": eps, "eps_root": eps_root, "weight_decay": weight_decay}
        )

    def rule_for(self, group: Group) -> RuleChoice:
        return modern.LAMB, _picked(group, "eps_root")
