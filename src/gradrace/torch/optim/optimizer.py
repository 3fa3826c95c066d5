"""The step that every optimizer here shares."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.optimizer import ParamsT

from gradrace.base.checks import to_whole_number
from gradrace.base.errors import InputError
from gradrace.rules.rule import Rule, trace_step
from gradrace.rules.schedules import schedule_for
from gradrace.torch.optim.back_ends import MASTER_KEY, counter, state_dtype
from gradrace.torch.optim.group_step import GroupStep
from gradrace.torch.optim.plan import Plan

Group: TypeAlias = dict[str, Any]
RuleChoice: TypeAlias = tuple[type[Rule], dict[str, Any]]


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass says which rule a parameter group asks for, and what its state is called."""

    # The state dict's keys, where they differ from the rule's own names.
    state_keys: ClassVar[Mapping[str, str]] = {}
    takes_sparse_gradients: ClassVar[bool] = True
    # Without a count, a parameter's first step is the one that finds no state.
    counts_steps: ClassVar[bool] = True

    @abstractmethod
    def rule_for(self, group: Group) -> RuleChoice: ...

    def rests_without_gradient(self, group: Group) -> bool:
        """Whether a gradient of 0 changes nothing, so that a sparse step may skip its place."""
        return False

    def gradient_scale(self) -> float:
        """With `fused=True`, GradScaler leaves the unscaling to the optimizer."""
        scale = getattr(self, "grad_scale", None)
        return 1.0 if scale is None else 1 / float(scale)

    def add_param_group(self, param_group: Group) -> None:
        _refuse_unsupported({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not getattr(self, "found_inf", False):
            self._step_groups()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch casts state to the parameter's type; this puts the saved precision back."""
        seen: list[dict[str, Any]] = []
        with (
            self.register_load_state_dict_pre_hook(lambda _, final: seen.append(final)),
            self.register_load_state_dict_post_hook(lambda _: self._restore(seen[0]), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restore(self, saved: dict[str, Any]) -> None:
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            if group.get("capturable"):
                group["capturable"] = False
            counters = {"step", *self.rule_for(group)[0].carry}
            for param, index in zip(group["params"], saved_group["params"], strict=True):
                for key, value in saved["state"].get(index, {}).items():
                    if key in counters:
                        self.state[param][key] = counter(value)
                    elif isinstance(value, Tensor):
                        dtype = state_dtype(param.dtype)
                        self.state[param][key] = value.to(param.device, dtype, copy=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _step_groups(self) -> None:
        if _in_cuda_graph():
            raise RuntimeError("a gradrace step cannot be captured in a CUDA graph.")
        scale = self.gradient_scale()
        for group in self.param_groups:
            _refuse_unsupported(group)
            signed = -scale if group.get("maximize") else scale
            plan = Plan.of(*self.rule_for(group), float(group["lr"]), signed)
            starts = {self.state_keys.get(k, k): start for k, start in plan.step.state.items()}
            counted = {"step": 0.0, **plan.step.carry} if self.counts_steps else {}
            step = GroupStep(plan, self.state, starts, counted, partial(self._skips_zeros, group))
            for params in _without_repeats([p for p in group["params"] if p.grad is not None]):
                step.take(params)

    def _skips_zeros(self, group: Group) -> bool:
        if not self.takes_sparse_gradients:
            raise RuntimeError(f"{type(self).__name__} does not support sparse gradients")
        return self.rests_without_gradient(group)


def _without_repeats(params: list[Tensor]) -> Iterator[list[Tensor]]:
    """A parameter that is listed twice takes two steps, as in torch, but never both at once."""
    while len(set(map(id, params))) < len(params):
        firsts = {id(param): place for place, param in reversed(list(enumerate(params)))}
        yield [params[place] for place in firsts.values()]
        params = [param for place, param in enumerate(params) if firsts[id(param)] != place]
    yield params


def _refuse_unsupported(group: Group) -> None:
    for key in ("differentiable", "capturable"):
        if group.get(key):
            raise ValueError(f"{key}=True is not supported. Use torch.optim for that.")


def _in_cuda_graph() -> bool:
    started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return bool(started) and torch.cuda.is_current_stream_capturing()


class RuleOptimizer(FusedOptimizer):
    """Steps by a rule. Its rate and settings are the defaults of each parameter group."""

    state_keys: ClassVar = {name: f"rule_{name}" for name in ("step", MASTER_KEY)}

    def __init__(self, params: ParamsT, rule: Rule, *, maximize: bool = False) -> None:
        if not isinstance(rule, Rule):
            raise InputError(
                f"give a rule with its settings, such as MyRule(lr=0.01), not {rule!r}."
            )
        rule.refuse_lists()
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


def scheduler(optimizer: torch.optim.Optimizer, schedule: str, steps: int) -> LambdaLR:
    """One of gradrace's schedules over so many `steps`, such as "cosine:warmup=100".

    Step it after each step of the `optimizer`.
    """
    shape, steps = schedule_for(schedule), to_whole_number("steps", steps)
    return LambdaLR(optimizer, lambda taken: shape.at(taken + 1, steps))
