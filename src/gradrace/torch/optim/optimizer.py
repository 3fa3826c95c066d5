"""The step that every optimizer here shares."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.optimizer import ParamsT
from torch.utils._pytree import tree_map_only

from gradrace.base.checks import to_whole_number
from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.rules.rule import Rule
from gradrace.rules.schedules import Schedule, schedule_for
from gradrace.torch.optim.back_ends import MASTER_KEY, counter, state_dtype
from gradrace.torch.optim.group_step import GroupStep
from gradrace.torch.optim.groups import divided, evaluated, parameter_groups
from gradrace.torch.optim.matrices import routed
from gradrace.torch.optim.operations import operate, weights_of
from gradrace.torch.optim.plan import Batch, Plan, step_together
from gradrace.torch.optim.sharding import (
    are_flattened_by_fsdp1,
    fsdp1_error,
    local_part,
    placed_state,
    refuse_clipping_under_fsdp1,
)
from gradrace.tracing.program import Program
from gradrace.tracing.value import lift

# Between `eval()` and `train()`, this state holds the weights that training goes on from.
_TRAINING = "training_param"

Group: TypeAlias = dict[str, Any]
RuleChoice: TypeAlias = tuple[type[Rule], dict[str, Any]]


class FusedOptimizer(torch.optim.Optimizer):
    """A torch optimizer that steps by one of gradrace's rules.

    A subclass says which rule a parameter group asks for, and what its state is called.
    """

    # The state dict's keys, where they differ from the rule's own names.
    state_keys: ClassVar[Mapping[str, str]] = {}
    takes_sparse_gradients: ClassVar[bool] = True
    # Without a count, a parameter's first step is the one that finds no state.
    counts_steps: ClassVar[bool] = True

    @abstractmethod
    def rule_for(self, group: Group) -> RuleChoice:
        """Returns the class of the rule that a group asks for, and its settings."""

    def rests_without_gradient(self, group: Group) -> bool:
        """Returns whether a gradient of 0 changes nothing, so that a sparse step may skip it."""
        return False

    def shape_of(self, group: Group, param: Tensor) -> tuple[int, ...]:
        """Returns the shape in which `update_matrix` is to see a parameter."""
        return tuple(param.shape)

    def gradient_scale(self) -> float:
        """Returns the factor that unscales gradients, which `fused=True` leaves to this class."""
        scale = getattr(self, "grad_scale", None)
        return 1.0 if scale is None else 1 / float(scale)

    def add_param_group(self, param_group: Group) -> None:
        _refuse_unsupported({**self.defaults, **param_group})
        super().add_param_group(param_group)
        self._refuse_flat_pieces(self.param_groups[-1])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = evaluated(closure)
        if not getattr(self, "found_inf", False):
            self._step_groups()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Returns the state as torch does, except that on Apple's MPS the counters are numbers.

        Trainers move a state dict's tensors to the parameters' device, and MPS has no float64.
        """
        saved = super().state_dict()
        params = (param for group in self.param_groups for param in group["params"])
        if any(param.device.type == "mps" for param in params):
            saved["state"] = tree_map_only(Tensor, _number_if_counter, saved["state"])
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state in the precision that it was saved in, which torch would not keep."""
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
                        copied = value.to(param.device, state_dtype(param.dtype), copy=True)
                        self.state[param][key] = placed_state(param, copied)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _step_groups(self) -> None:
        if _in_cuda_graph():
            raise RuntimeError("a gradrace step cannot be captured in a CUDA graph.")
        waiting = []
        for batches in self._batches_by_group():
            waiting += batches
            # Only a reduction over the run makes one batch wait for the others.
            if batches and not batches[0].update.passes:
                step_together(waiting)
                waiting = []
        if waiting:
            step_together(waiting)

    def batches(self) -> list[Batch]:
        """Returns all the batches of the next step, where no parameter is listed twice."""
        return [batch for batches in self._batches_by_group() for batch in batches]

    def _batches_by_group(self) -> Iterator[list[Batch]]:
        scale = self.gradient_scale()
        for group in self.param_groups:
            _refuse_unsupported(group)
            self._refuse_flat_pieces(group)
            step = self._group_step(group, -scale if group.get("maximize") else scale)
            for params in _without_repeats([p for p in group["params"] if p.grad is not None]):
                yield step.batches(params) if params else []

    def _refuse_flat_pieces(self, group: Group) -> None:
        """Raises an error under FSDP1, unless the rule treats every element on its own."""
        if not are_flattened_by_fsdp1(group["params"]):
            return
        plan = self._group_step(group).plan
        rule = plan.traced().rule
        if rule.clip:
            refuse_clipping_under_fsdp1(group["params"])
        if plan.step.update.passes or hasattr(rule, "update_matrix"):
            raise fsdp1_error(type(rule).__name__)
        if rule.weight_decay and not rule.decay_biases:
            raise fsdp1_error("decay_biases=False")

    def _group_step(self, group: Group, scale: float = 1.0) -> GroupStep:
        plan = Plan.of(*self.rule_for(group), float(group["lr"]), scale)
        hooks = partial(self._skips_zeros, group), partial(self.shape_of, group)
        return GroupStep(plan, group, self.state, self.state_keys, self.counts_steps, *hooks)

    def _skips_zeros(self, group: Group) -> bool:
        if not self.takes_sparse_gradients:
            raise RuntimeError(
                say("{name} does not support sparse gradients", name=type(self).__name__)
            )
        return self.rests_without_gradient(group)


def _number_if_counter(tensor: Tensor) -> Tensor | float:
    is_counter = tensor.ndim == 0 and tensor.dtype is torch.float64
    return tensor.item() if is_counter else tensor


def _without_repeats(params: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yields lists of distinct parameters. One that is listed twice steps twice, as in torch."""
    while len(set(map(id, params))) < len(params):
        firsts = {id(param): place for place, param in reversed(list(enumerate(params)))}
        yield [params[place] for place in firsts.values()]
        params = [param for place, param in enumerate(params) if firsts[id(param)] != place]
    yield params


def _refuse_unsupported(group: Group) -> None:
    for key in ("differentiable", "capturable"):
        if group.get(key):
            raise ValueError(say("{key}=True is not supported. Use torch.optim for that.", key=key))


def _in_cuda_graph() -> bool:
    started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return bool(started) and torch.cuda.is_current_stream_capturing()


class ReportsElsewhere(FusedOptimizer):
    """An optimizer whose model may lie elsewhere than where it takes its gradient.

    Schedule-free AdamW is one: its model is an average of the points that it has visited.
    """

    @torch.no_grad()
    def eval(self) -> None:
        """Puts the model's own weights in place, to score or to save it."""
        for param, state, position in self._positions():
            if _TRAINING not in state:
                state[_TRAINING] = weights = _full_precision_weights(param, state)
                local_part(param).copy_(position(local_part(weights)))

    @torch.no_grad()
    def train(self) -> None:
        """Puts back the weights that training goes on from."""
        for param, state, position in self._positions():
            if _TRAINING in state:
                current, weights = local_part(param), local_part(state.pop(_TRAINING))
                shown = position(weights)
                # Where a weight has been overwritten meanwhile, its new value stays.
                is_untouched = current == shown.to(param.dtype)
                current.copy_(torch.where(is_untouched, weights, current - shown + weights))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if any(_TRAINING in state for state in self.state.values()):
            raise RuntimeError("call the optimizer's train() before step(), to undo its eval().")
        return super().step(closure)

    def _positions(self) -> Iterator[tuple[Tensor, dict[str, Any], Callable[[Tensor], Tensor]]]:
        """Yields each parameter that has stepped, its state, and a map to the model's weights."""
        for group in self.param_groups:
            plan = self._group_step(group).plan
            if not plan.step.reports_elsewhere:
                continue
            keys = {f"state.{name}": self.state_keys.get(name, name) for name in plan.step.state}
            for param in group["params"]:
                state = self.state.get(param)
                if not (state and state.keys() >= set(keys.values())):
                    continue
                carry = [float(state[key]) for key in plan.clock_carry]
                counts = [float(state["step"]) - 1, *carry]
                inputs: dict[str, Any] = {
                    name: local_part(state[key]) for name, key in keys.items()
                }
                inputs |= plan.tick(plan.step.position.clock, param.dtype, counts)
                yield param, state, partial(_position, plan.step.position.element, inputs)


def _position(element: Program, inputs: dict[str, Any], weights: Tensor) -> Tensor:
    position: Tensor = element.run(inputs | {"param": weights}, operate, float)["param"]
    return position


def _full_precision_weights(param: Tensor, state: dict[str, Any]) -> Tensor:
    """Returns a copy of the weights, with the digits that a half-precision parameter lacks."""
    weights = param.detach().to(state_dtype(param.dtype), copy=True)
    if MASTER_KEY in state:
        (exact,) = weights_of([local_part(param)], [local_part(state[MASTER_KEY])])
        local_part(weights).copy_(exact)
    return weights


class RuleOptimizer(ReportsElsewhere):
    """Steps by a rule. Its rate and settings are the defaults of each parameter group.

    Given a whole model, it tells the rule which matrices are hidden, and takes `groups` by name,
    as `parameter_groups` does.
    """

    state_keys: ClassVar = {name: f"rule_{name}" for name in ("step", MASTER_KEY)}

    def __init__(
        self,
        params: ParamsT | torch.nn.Module,
        rule: Rule,
        *,
        groups: Mapping[str, Any] | None = None,
        maximize: bool = False,
    ) -> None:
        if not isinstance(rule, Rule):
            raise InputError(
                "give a rule with its settings, such as MyRule(lr=0.01), not {given!r}.", given=rule
            )
        rule.refuse_lists()
        if rule.schedule.name != "constant" or rule.schedule.warmup:
            raise InputError("in PyTorch, a schedule comes from torch.optim.lr_scheduler.")
        self.rule = rule
        if isinstance(params, torch.nn.Module):
            named = None if groups is None else parameter_groups(params, groups, rule.step_lr)
            known = {"params", "lr", *rule.defaults()}
            if unknown := [key for group in named or () for key in group if key not in known]:
                raise InputError(
                    "{rule} has no setting {key!r}, which groups names.",
                    rule=rule.name,
                    key=unknown[0],
                )
            params = routed(params, named)
        elif groups is not None:
            raise InputError("groups by name need the whole model, and not its parameters.")
        super().__init__(params, {"lr": rule.step_lr, "maximize": maximize, **rule.settings()})
        if rule.weight_decay and not rule.decay_biases:
            self.param_groups = divided(self.param_groups, lambda p: p.ndim < 2, weight_decay=0.0)
        # A rule that cannot be traced is refused here, and not at its first step.
        self._group_step(self.param_groups[0]).plan.step  # noqa: B018

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "rule": self.rule}

    def add_param_group(self, param_group: Group) -> None:
        if param_group.get("clip", self.rule.clip) != self.rule.clip:
            raise InputError("clip limits the norm of all gradients together: set it on the rule.")
        super().add_param_group(param_group)

    def rule_for(self, group: Group) -> RuleChoice:
        return type(self.rule), {k: group.get(k, v) for k, v in self.rule.settings().items()}


def scheduler(
    optimizer: torch.optim.Optimizer, schedule: str, steps: int, stop: int | None = None
) -> LambdaLR:
    """Returns one of gradrace's schedules over `steps` steps, such as "cosine:warmup=100".

    Step it after each step of the `optimizer`. After `stop` steps, the rate is 0. It warns if
    training goes on beyond `steps`, unless the schedule has no end.
    """
    shape, steps = schedule_for(schedule), to_whole_number("steps", steps)
    last = math.inf if stop is None else stop
    has_end = stop is not None or _depends_on_length(shape, steps)

    def factor(taken: int) -> float:
        if has_end and taken == steps + 1:
            message = say("The schedule ended after {steps} steps. Raise steps.", steps=steps)
            warnings.warn(message, stacklevel=1)
        return shape.at(taken + 1, steps) if taken < last else 0.0

    return LambdaLR(optimizer, factor)


def _depends_on_length(schedule: Schedule, steps: int) -> bool:
    """Returns whether the rate after so many steps would be another in a much longer run."""
    here, longer = (schedule.decay(lift(steps), lift(length)) for length in (steps, 100 * steps))
    return float(here) != float(longer)
