"""The optimizers that enter a race, from the ways in which users name them."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, TypeAlias

from gradrace.base.checks import as_items, parse_spec, to_list, to_whole_number
from gradrace.base.errors import InputError
from gradrace.engine.solvers import Solver
from gradrace.options import Options
from gradrace.problems.problem import Network, Problem, Tensor
from gradrace.rules.catalog import DEFAULT_RULES, RULES, find_named
from gradrace.rules.classic import MBGD, SGD
from gradrace.rules.rule import Optimizer, Rule, checked_rates
from gradrace.rules.schedules import Schedule, schedule_for
from gradrace.solvers.yardsticks import SOLVERS

OptimizerSpec: TypeAlias = str | Rule | type[Rule]


class Foreign(Optimizer):
    """Another library's optimizer. A race sets only its rate, its schedule and its clipping."""

    schedule: Schedule
    clip = 0.0
    usual_rate: float


@dataclass(frozen=True, eq=False)
class Entrant:
    """One line of the table: an optimizer, with the lists of values that it is to try."""

    label: str
    optimizer: Optimizer
    # None stands for exact gradients.
    batch_sizes: tuple[int | None, ...]
    # None where the race places a grid.
    rates: tuple[float, ...] | None
    # The keys that the user wrote, or the label if there is one.
    written: Mapping[str, Any] = field(default_factory=dict)
    # Under --tune, as many plain grids as its runs are worth, and the settings that were listed.
    effort: int = 0
    tuned: tuple[str, ...] = ()
    # The settings that options gave to all entrants, which a network's race must leave alone.
    fixed: tuple[str, ...] = ()
    _setups: dict[Any, Setup] = field(default_factory=dict, init=False)

    @property
    def lists(self) -> dict[str, Sequence[Any]]:
        lists = {key: values for key, values in self.optimizer.lists.items() if key != "lr"}
        return lists | ({"batch_size": self.batch_sizes} if self.batch_sizes[1:] else {})

    @property
    def setup_count(self) -> int:
        return math.prod(map(len, self.lists.values()))

    @property
    def setups(self) -> list[Setup]:
        lists = self.lists
        return [self.setup(dict(zip(lists, one, strict=True))) for one in product(*lists.values())]

    @property
    def first(self) -> Setup:
        return self.setup({key: values[0] for key, values in self.lists.items()})

    def setup(self, values: Mapping[str, Any]) -> Setup:
        """With one value for each of its lists. The same values give the same object."""
        if (key := tuple(values.items())) not in self._setups:
            settings = dict(values)
            batch_size = settings.pop("batch_size", self.batch_sizes[0])
            optimizer = self.optimizer.with_values(settings)
            self._setups[key] = Setup(self, optimizer, batch_size, values)
        return self._setups[key]


@dataclass(frozen=True, eq=False)
class Setup:
    """An entrant with one value for each setting. With a rate and a seed, that is a candidate."""

    entrant: Entrant
    optimizer: Optimizer
    batch_size: int | None
    # Its value from each of the entrant's lists.
    values: Mapping[str, Any]

    @property
    def rule(self) -> Rule | None:
        """None for a solver, and for another library's optimizer."""
        return self.optimizer if isinstance(self.optimizer, Rule) else None

    @property
    def schedule(self) -> Schedule:
        assert isinstance(self.optimizer, Rule | Foreign)
        return self.optimizer.schedule

    @property
    def has_rate(self) -> bool:
        return not isinstance(self.optimizer, Solver) or self.optimizer.has_rate

    @property
    def settings(self) -> dict[str, Any]:
        """Those that differ from the optimizer's defaults, and those that had a list."""
        values = self._shown_values
        if "schedule" in values:
            schedule = schedule_for(values["schedule"])
            keys = parse_spec(values["schedule"])[1]
            values |= {"schedule": schedule.name, **{key: getattr(schedule, key) for key in keys}}
        return self.optimizer.description() | values

    @property
    def label(self) -> str:
        """The entrant's, with these values in place of its lists."""
        entrant, values = self.entrant, self._shown_values
        if not values:
            return entrant.label
        if "label" in entrant.written:
            return spec_text(entrant.label, values)
        single = {key: each for key, each in entrant.written.items() if not to_list(each)[1:]}
        return spec_text(self.optimizer.name, single | values)

    @property
    def _shown_values(self) -> dict[str, Any]:
        return {key: "full" if value is None else value for key, value in self.values.items()}

    def alone(self, rates: Sequence[float] | None = None) -> Entrant:
        return Entrant(self.label, self.optimizer, (self.batch_size,), tuple(rates or ()) or None)


def spec_text(name: str, keys: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)

    return ":".join([name, *(f"{key}={text(value)}" for key, value in keys.items())])


def entrants_for(
    problem: Problem, options: Options, usual: Sequence[type[Rule]] = DEFAULT_RULES
) -> list[Entrant]:
    """An entrant's own keys override the options that all share."""
    if not isinstance(problem, Network):
        for name in options.given.keys() & {"budget", "baseline"}:
            raise InputError(
                f"--{name} applies to networks only. For a run's length, give --steps."
            )
    specs = options.optimizer
    if not (listed := _suited(problem, usual) if specs is None else as_items(specs)):
        raise InputError("the list of optimizers is empty.")
    expanded = [each for spec in listed for each in _expand(problem, spec)]
    entrants = [_entrant(problem, spec, options) for spec in expanded]
    seen: Counter[str] = Counter()
    for place, entrant in enumerate(entrants):
        seen[entrant.label] += 1
        if seen[entrant.label] > 1:
            entrants[place] = replace(entrant, label=f"{entrant.label} #{seen[entrant.label]}")
    return entrants


def without_matrix(entrants: Sequence[Entrant], tensors: Sequence[Tensor]) -> list[str]:
    """A note for each rule for matrices that finds none to take."""
    notes = (
        str(rule.without_matrix())
        for each in entrants
        if (rule := each.first.rule) and rule.takes_matrix((2, 2), True)
        if not any(rule.takes_matrix(*tensor) for tensor in tensors)
    )
    return list(dict.fromkeys(notes))


def _suited(problem: Problem, rules: Iterable[type[Rule]]) -> list[str]:
    """Without rows there are no mini-batches, and without noise sgd would only repeat gd."""
    alike = () if problem.rows else (MBGD,) if problem.is_stochastic(1) else (MBGD, SGD)
    return [rule.name for rule in rules if rule not in alike]


def _expand(problem: Problem, spec: Any) -> Sequence[Any]:
    if not isinstance(spec, str):
        return [spec]
    name, colon, keys = spec.partition(":")
    if name.strip().lower() == "all":
        return [f"{each}{colon}{keys}" for each in _suited(problem, RULES.values())]
    if "," in name:
        raise InputError(f"name one optimizer at a time, not {name!r}: repeat --optimizer.")
    return [spec]


def _entrant(problem: Problem, spec: Any, options: Options) -> Entrant:
    written: dict[str, Any] = {}
    if isinstance(spec, str):
        name, written = parse_spec(spec)
        spec = find_named(name, {**RULES, **SOLVERS})
    if isinstance(spec, Solver):
        return _solver(problem, spec, written, options.lr)
    keys = dict(written)
    label, lr, batch_size = (keys.pop(key, None) for key in ("label", "lr", "batch_size"))
    if isinstance(spec, type) and issubclass(spec, Rule):
        if options.schedule is not None:
            keys.setdefault("schedule", options.schedule)
        optimizer: Optimizer = spec(**keys)
    elif isinstance(spec, Optimizer):
        optimizer, written = copy.copy(spec), spec.description()
        if isinstance(spec, Rule) and options.schedule is not None and not _has_schedule(spec):
            optimizer = spec.with_schedule(options.schedule)
    else:
        raise InputError(f"an optimizer is a name or a gradrace.Rule, not {spec!r}.")
    if not (getattr(optimizer, "decay_biases", True) or isinstance(problem, Network)):
        raise InputError("decay_biases applies to networks only.")
    rates = (lr, optimizer.lists.get("lr"), optimizer.lr, options.lr)
    lr = next((given for given in rates if given is not None), None)
    return Entrant(
        label or spec_text(optimizer.name, written),
        optimizer,
        _batch_sizes(problem, optimizer, batch_size, options.batch_size),
        None if lr is None else checked_rates(lr),
        written,
    )


def _has_schedule(rule: Rule) -> bool:
    schedules = [rule.schedule, *map(schedule_for, rule.lists.get("schedule", ()))]
    return any(schedule.name != "constant" for schedule in schedules)


def _solver(problem: Problem, solver: Solver, keys: dict[str, Any], shared_lr: Any) -> Entrant:
    for key in sorted(keys.keys() - ({"label", "lr"} if solver.has_rate else {"label"})):
        raise InputError(f"{solver.name} has no setting {key!r}.")
    solver.check(problem)
    lr = keys.get("lr", shared_lr) if solver.has_rate else None
    label = keys.get("label") or spec_text(solver.name, keys)
    return Entrant(label, solver, (None,), checked_rates(1 if lr is None else lr))


def _batch_sizes(
    problem: Problem, optimizer: Optimizer, written: Any, shared: Any
) -> tuple[int | None, ...]:
    if (given := shared if written is None else written) is None:
        return (problem.batch_for(optimizer, None),)
    if not problem.rows:
        raise InputError("a formula has no rows to batch. For a noisy gradient, use --noise.")
    sizes = [
        0 if str(size).lower() == "full" else to_whole_number("the batch size", size)
        for size in to_list(given)
    ]
    if not sizes:
        raise InputError("the list of batch sizes is empty.")
    if written is not None and type(optimizer) in problem.fixed_batches:
        raise InputError(f"{optimizer.name} has a fixed batch. Use mbgd:batch_size={written}.")
    return tuple(dict.fromkeys(problem.batch_for(optimizer, size) for size in sizes))
