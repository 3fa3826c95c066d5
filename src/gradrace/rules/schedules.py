"""Schedules: the factor that multiplies the learning rate at each step."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from itertools import product
from typing import Any, ClassVar

from gradrace.base.checks import as_items, check_run_count, parse_spec, to_list
from gradrace.base.errors import InputError, suggest
from gradrace.rules.settings import Configurable, NonNegative, Share
from gradrace.tracing.functions import cos, floor, maximum, minimum, sqrt
from gradrace.tracing.value import Operand, Value, apply, lift


def _in_steps(length: float, budget: Value) -> Operand:
    """Returns a length in steps. One below 1 is taken as a share of the budget."""
    return apply("ceil", length * budget) if length < 1 else length


class Schedule(Configurable):
    """Rises in a line over `warmup` steps, then decays over the rest of the budget."""

    warmup: NonNegative = 0.0

    def factor(self, t: Value, budget: Value) -> Operand:
        """Returns what multiplies the rate at step `t`, counted from 1."""
        if not self.warmup:
            return self.decay(t - 1, budget)
        warmup = _in_steps(self.warmup, budget)
        elapsed, length = maximum(t - 1 - warmup, 0), maximum(budget - warmup, 1)
        return minimum(t / warmup, 1) * self.decay(elapsed, length)

    @abstractmethod
    def decay(self, elapsed: Value, length: Value) -> Operand:
        """Returns the factor after `elapsed` of the `length` steps that follow the warm-up."""

    def description(self) -> dict[str, Any]:
        """Returns whatever differs from a constant rate."""
        named: dict[str, Any] = {} if self.name == "constant" else {"schedule": self.name}
        return named | self.changed_settings()

    def at(self, step: int, budget: int) -> float:
        """Returns the factor at a step as a plain number."""
        return float(self.factor(lift(step), lift(budget)))


class Constant(Schedule):
    """The rate as it is."""

    def decay(self, elapsed: Value, length: Value) -> Operand:
        return 1.0


class InverseSqrt(Schedule):
    """Falls as 1/sqrt(t)."""

    name: ClassVar[str] = "inverse-sqrt"

    def decay(self, elapsed: Value, length: Value) -> Operand:
        return 1 / sqrt(elapsed + 1)


class Step(Schedule):
    """Drops tenfold after each third of the budget."""

    drop: Share = 0.1
    every: NonNegative = 1 / 3

    def decay(self, elapsed: Value, length: Value) -> Operand:
        return self.drop ** floor(elapsed / maximum(_in_steps(self.every, length), 1))


class Exponential(Schedule):
    """Falls by the same ratio each step, to a thousandth."""

    final: Share = 1e-3

    def decay(self, elapsed: Value, length: Value) -> Operand:
        return self.final ** minimum(elapsed / length, 1)


class Linear(Schedule):
    """Falls in a line to 0."""

    def decay(self, elapsed: Value, length: Value) -> Operand:
        return 1 - minimum(elapsed / length, 1)


class Cosine(Schedule):
    """Falls along half a cosine wave to 0."""

    def decay(self, elapsed: Value, length: Value) -> Operand:
        return (1 + cos(math.pi * minimum(elapsed / length, 1))) / 2


SCHEDULES: dict[str, type[Schedule]] = {
    schedule.name: schedule
    for schedule in (Constant, InverseSqrt, Step, Exponential, Linear, Cosine)
}


SCHEDULE_SETTINGS = frozenset(key for kind in SCHEDULES.values() for key in kind.defaults())


def schedule_for(spec: str) -> Schedule:
    """Returns the schedule for text such as cosine:warmup=100."""
    name, settings = parse_spec(spec)
    if (key := name.lower().replace("_", "-")) not in SCHEDULES:
        raise InputError(
            "unknown schedule {name!r}. {hint}", name=name, hint=suggest(key, SCHEDULES)
        )
    return SCHEDULES[key](**settings)


def schedule_specs(given: Any, settings: Mapping[str, Any]) -> list[str]:
    """Returns the text of each single schedule that lists of names and settings stand for."""
    specs = []
    for spec in as_items("constant" if given is None else given):
        names, written = parse_spec(str(spec or "constant"))
        lists = {key: to_list(values) for key, values in {**written, **settings}.items()}
        check_run_count(math.prod(map(len, lists.values())))
        for name, *values in product(to_list(names), *lists.values()):
            specs.append(":".join([name, *map("{}={}".format, lists, values)]))
    return specs
