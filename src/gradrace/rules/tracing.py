"""Traces one whole step: clipping, weight decay, the schedule and the rule."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from gradrace.base.errors import InputError
from gradrace.rules.step import MatrixStep, Reducing, Staged, State, Step
from gradrace.tracing.functions import maximum, minimum, where
from gradrace.tracing.program import Program, in_order, split
from gradrace.tracing.tensors import MATRIX_OPS, REDUCTIONS, is_run_wide, largest, norm
from gradrace.tracing.value import ASKED, Operand, Value, as_number, variable

# A `Rule`, whose module imports this one.
Rule = Any


class Target(NamedTuple):
    """What a back end asks of a step."""

    # The inputs that differ between runs that share one clock.
    per_run: tuple[str, ...] = ("lr", "grad_scale")
    # The gradient is first multiplied by the input `grad_scale`.
    scaled: bool = False
    # A parameter whose input `stops` is not 0 halts at 0 rather than change its sign.
    stops: bool = False
    # Decaying state would turn denormal, which is slow on a CPU and keeps Lion moving for ever.
    flushes: bool = True
    clips: bool = True
    # The input `is_weight` is 0 for a network's biases, which a rule may spare its decay.
    has_biases: bool = False


_built_in_steps: dict[Any, Step] = {}
_MOST_STEPS_KEPT = 512


def trace_step(rule: Rule, target: Target = Target()) -> Step:  # noqa: B008
    """Returns the rule's whole step as programs.

    A built-in rule's is kept. A user's is traced each time, as it may read more than its settings.
    """
    parts: Any = rule, getattr(rule, "schedule", None)
    if not all(type(part).__module__.startswith(f"{__package__}.") for part in parts):
        return _traced_step(rule, target)
    key = target, *((type(part), repr(part.setting_values())) for part in parts)
    if not (step := _built_in_steps.get(key)):
        if len(_built_in_steps) >= _MOST_STEPS_KEPT:
            _built_in_steps.clear()
        step = _built_in_steps[key] = _traced_step(rule, target)
    return step


def _traced_step(rule: Rule, target: Target) -> Step:
    with _tracing(rule) as asked:
        traced, lr = _recording(rule)
        position = {"param": traced.position(variable("param"), State(), lr)}
        outputs, carried = _recorded(traced, traced.update, lr, target)
        if target.has_biases and not rule.decay_biases and traced.weight_decay:
            traced.weight_decay = 0.0
            outputs = {
                name: where(variable("is_weight"), outputs[name], spared)
                for name, spared in _recorded(traced, traced.update, lr, target)[0].items()
            }
        if target.flushes:
            outputs |= {name: _flushed(value) for name, value in outputs.items() if name != "param"}
        varying = {"param", "grad", "stops", "is_weight", *target.per_run, *outputs}
        update = _staged(outputs, carried, varying, REDUCTIONS)
        reported = _staged(position, {}, varying, REDUCTIONS)
        _check(update, reported, {*outputs, *carried})
    return Step(
        update,
        reported,
        state=_first_state(rule, outputs),
        carry=_first_carry(rule),
        settings=_numbers(rule),
        decisive=frozenset(value.name for value in in_order(asked)) - {""},
    )


def trace_matrix(rule: Rule, step: Step, shape: tuple[int, ...], target: Target) -> MatrixStep:
    """Returns the rule's step for a matrix of this shape.

    `step` is its step for other tensors, whose reductions over the run this one shares.
    """
    with _tracing(rule):
        traced, lr = _recording(rule)
        outputs, _ = _recorded(traced, lambda *args: traced.update_matrix(*args, shape), lr, target)
        varying = {"param", "grad", "stops", *target.per_run, *outputs}
        staged = _staged(outputs, {}, varying, set(filter(is_run_wide, REDUCTIONS)))
        shared = [each.only(filter(is_run_wide, dict(each.outputs))) for each in step.update.passes]
        known = {name for each in shared for name in dict(each.outputs)}
        stateful = any("." in name for each in shared for name in each.inputs)
        if rule.carry or stateful or set(filter(is_run_wide, staged.element.inputs)) - known:
            raise InputError(
                "with update_matrix it can have no carry, and can reduce over the run only what "
                "update does too, from the gradient and the parameters."
            )
        _check_state([staged.clock, staged.element], outputs)
    return MatrixStep(Staged(staged.clock, staged.element), _first_state(rule, outputs), shape)


def checksum_of(rule: Rule) -> Any:
    """Returns what tells one rule's code from another's.

    Checkpoints hold a digest of its `repr`, so that must never change.
    """
    step = trace_step(rule, Target(scaled=bool(rule.clip), clips=False))
    if not rule.takes_matrix((2, 2), True):
        return step
    return step, trace_matrix(rule, step, (2, 2), Target(clips=False))


def retraced(step: Step, like: Rule, rule: Rule) -> Step | None:
    """Returns the step of `like` with `rule`'s settings, or None if those need a new trace."""
    settings = _numbers(rule)
    words = [
        {k: v for k, v in each.settings().items() if isinstance(v, bool | str)}
        for each in (like, rule)
    ]
    if (type(like), type(like.schedule), words[0]) != (type(rule), type(rule.schedule), words[1]):
        return None
    if any(settings[name] != step.settings[name] for name in step.decisive):
        return None
    state = _first_state(rule, (f"state.{name}" for name in step.state))
    return replace(step, settings=settings, state=state, carry=_first_carry(rule))


def _first_state(rule: Rule, outputs: Iterable[str]) -> dict[str, float]:
    names = (name.removeprefix("state.") for name in outputs if name != "param")
    initial = rule.initial()
    return {name: float(initial.get(name, 0.0)) for name in names}


def _first_carry(rule: Rule) -> dict[str, float]:
    initial = rule.initial()
    return {name: initial.get(name, start) for name, start in rule.carry.items()}


def _numbers(rule: Rule) -> dict[str, float]:
    return dict(rule.numeric_settings("rule") | rule.schedule.numeric_settings("schedule"))


@contextmanager
def _tracing(rule: Rule) -> Iterator[list[Value]]:
    """Explains errors in a rule, and yields a list of the values that Python branches on."""
    if "schedule" not in vars(rule):
        raise InputError("the rule {rule} must call super().__init__().", rule=rule.name)
    asked: list[Value] = []
    token = ASKED.set(asked)
    try:
        yield asked
    except (InputError, TypeError, AttributeError) as error:
        raise InputError(
            "the rule {rule} cannot be compiled: {error}", rule=rule.name, error=error
        ) from error
    finally:
        ASKED.reset(token)


def _recording(original: Rule) -> tuple[Rule, Value]:
    """Returns the rule with settings that record, and its rate at this step."""
    rule = original.traced("rule")
    factor = rule.schedule.traced("schedule").factor(variable("t"), variable("budget"))
    return rule, variable("lr") * factor


def _clipped(grad: Value, limit: Operand) -> Value:
    """Returns the gradient, scaled down until its norm over the run is at most `limit`."""
    # Dividing by the largest entry first keeps a huge gradient's norm from overflowing.
    unit = 1 / maximum(largest(grad, "run"), variable("tiny"))
    return grad * minimum(limit * unit / norm(grad * unit, "run"), 1)


def _recorded(
    rule: Rule, update: Callable[..., Any], lr: Value, target: Target
) -> tuple[dict[str, Value], dict[str, Value]]:
    """Records one update. Returns the new parameter with its state, and the new carry."""
    param, grad, state = variable("param"), variable("grad"), State()
    if target.scaled:
        grad = grad * variable("grad_scale")
    if target.clips and rule.clip:
        grad = _clipped(grad, rule.clip)
    if rule.weight_decay and not rule.decoupled:
        grad = grad + rule.weight_decay * param
    elif rule.weight_decay and not rule._decays_itself:
        param = param * (1 - lr * rule.weight_decay)
    if not isinstance(moved := update(param, grad, state, lr, variable("t")), Value):
        raise InputError(
            "it needs a method update(self, param, grad, state, lr, t), which must return the "
            "parameter's new value."
        )
    if target.stops:
        moved = where((variable("param") * moved < 0) & variable("stops"), 0.0, moved)
    kept = {name: value for name, value in vars(state).items() if name not in rule.carry}
    outputs = {f"state.{name}": as_number(value) for name, value in kept.items()}
    return {"param": moved, **outputs}, {
        f"state.{name}": as_number(state[name]) for name in rule.carry
    }


def _flushed(value: Value) -> Value:
    return where(abs(value) < variable("tiny"), 0.0, value)


def _staged(
    outputs: Mapping[str, Operand],
    carried: Mapping[str, Value],
    varying: Collection[str],
    reductions: Collection[str],
) -> Staged:
    """Cuts the arithmetic into the clock, a pass for each depth of reductions, and the rest."""
    passes: list[dict[str, Value]] = []
    depths: dict[str, int] = {}

    def operate(op: str, *args: Value) -> Value:
        if op not in reductions:
            return Value(op, args)
        # Named by what it reduces, it has the same name in each of a rule's programs.
        text = repr(Program.record({op: args[0]})).encode()
        name = f"{op}_{hashlib.sha256(text).hexdigest()[:12]}"
        depths[name] = depth = max(depths.get(each.name, -1) for each in in_order(args)) + 1
        passes.extend({} for _ in range(depth + 1 - len(passes)))
        passes[depth][name] = args[0]
        return variable(name)

    values = {name: as_number(value) for name, value in {**outputs, **carried}.items()}
    if any(value.op in reductions for value in in_order(values.values())):
        values = Program.record(values).replayed(operate)
    varying, by_clock = {*varying, *depths}, list(carried)
    while others := [name for name in by_clock if varying & _inputs(values[name])]:
        varying, by_clock = varying | set(others), [name for name in by_clock if name not in others]
    reduced = {name: value for each in passes for name, value in each.items()}
    rest = {name: value for name, value in values.items() if name not in by_clock}
    clock, element = split(rest | reduced, varying, {name: values[name] for name in by_clock})
    if not (by_run := [name for name in carried if name not in by_clock]) and not passes:
        return Staged(clock, element)
    carry = element.only(by_run) if by_run else None
    return Reducing(clock, element.only(outputs), tuple(map(element.only, passes)), carry)


def _inputs(value: Value) -> set[str]:
    return {each.name for each in in_order([value]) if each.name}


def _check(update: Staged, reported: Staged, assigned: Collection[str]) -> None:
    """Refuses arithmetic that no back end could run."""
    programs = [update.clock, update.element, *update.passes, reported.clock, reported.element]
    for op in MATRIX_OPS & {step.op for program in programs for step in program.instructions}:
        raise InputError("{op} needs a whole matrix. Use it in update_matrix.", op=op)
    by_run = dict(update.carry.outputs) if update.carry else {}
    for name in update.carry.inputs if update.carry else ():
        if (
            name in ("param", "grad")
            or name.startswith("tensor_")
            or (name in assigned and name not in by_run)
        ):
            raise InputError(
                "carry may depend on t, settings, lr and reductions over the run alone, "
                "not on {name}.",
                name=name,
            )
    if reported.passes or by_run.keys() & set(reported.clock.inputs):
        raise InputError("position can use no reduction, nor any carry that depends on the rate.")
    _check_state(programs, assigned)


def _check_state(programs: Collection[Program], assigned: Collection[str]) -> None:
    for name in (name for program in programs for name in program.inputs):
        if name.startswith("state.") and name not in assigned:
            raise InputError("{name} is read but never assigned.", name=name)
