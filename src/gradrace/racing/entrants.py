"""The optimizers that enter a race, from the ways in which users name them."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, TypeAlias

from gradrace.base.checks import as_items, parse_spec, to_list, to_whole_number
from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.engine.solvers import Solver
from gradrace.facts.fact import Fact
from gradrace.options import Options
from gradrace.problems.problem import Problem, Tensor
from gradrace.racing.model_settings import ModelChoice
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
    # Whether it follows a scheduler of the user's by itself, which `schedule` does not show.
    has_own_schedule = False


@dataclass(frozen=True, eq=False)
class Entrant:
    """One line of the table: an optimizer, with the lists of values that it is to try."""

    label: str
    optimizer: Optimizer
    # The batch sizes to try, in which None stands for exact gradients.
    batch_sizes: tuple[int | None, ...]
    # The user's rates, or None where the race places a grid.
    rates: tuple[float, ...] | None
    # The settings that the user wrote after the optimizer's name, such as a label.
    written: Mapping[str, Any] = field(default_factory=dict)
    # Under --tune, it gets as many runs as so many plain grids have.
    effort: int = 0
    # The settings for which --tune chose lists.
    tuned: tuple[str, ...] = ()
    # The settings that options gave to all entrants, which a network's race must leave alone.
    fixed: tuple[str, ...] = ()
    # In PyTorch, the model's settings that it starts with, if the user gave any.
    model: ModelChoice | None = None
    _setups: dict[Any, Setup] = field(default_factory=dict, init=False)

    @property
    def lists(self) -> dict[str, Sequence[Any]]:
        """The values to try for each setting that has several, apart from the rate."""
        lists = {key: values for key, values in self.optimizer.lists.items() if key != "lr"}
        return lists | {"batch_size": self.batch_sizes} if len(self.batch_sizes) > 1 else lists

    @property
    def setup_count(self) -> int:
        return math.prod(map(len, self.lists.values()))

    @property
    def setups(self) -> list[Setup]:
        """One setup for each combination of values from its lists."""
        lists = self.lists
        return [self.setup(dict(zip(lists, one, strict=True))) for one in product(*lists.values())]

    @property
    def first(self) -> Setup:
        """The setup with the first value of each list."""
        return self.setup({key: values[0] for key, values in self.lists.items()})

    def setup(self, values: Mapping[str, Any], model: ModelChoice | None = None) -> Setup:
        """Returns the setup with these values. The same values give the same object."""
        model = model or self.model
        key = model, *values.items()
        if key not in self._setups:
            settings = dict(values)
            batch_size = settings.pop("batch_size", self.batch_sizes[0])
            optimizer = self.optimizer.with_values(settings)
            self._setups[key] = Setup(self, optimizer, batch_size, values, model)
        return self._setups[key]


@dataclass(frozen=True, eq=False)
class Setup:
    """An entrant with one value for each setting. With a rate and a seed, that is a candidate."""

    entrant: Entrant
    optimizer: Optimizer
    batch_size: int | None
    # Its value from each of the entrant's lists.
    values: Mapping[str, Any]
    model: ModelChoice | None = None

    @cached_property
    def cost(self) -> float:
        """What a full run costs in trainings, which is 1 unless it has a model of another size."""
        return self.model.cost(self.optimizer.name) if self.model else 1

    @property
    def rule(self) -> Rule | None:
        """Its update rule, or None for a solver and for another library's optimizer."""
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
        """The settings that differ from the optimizer's defaults, and those that had a list."""
        values = self._shown_values
        if "schedule" in values:
            schedule = schedule_for(values["schedule"])
            keys = parse_spec(values["schedule"])[1]
            values |= {"schedule": schedule.name, **{key: getattr(schedule, key) for key in keys}}
        return self.optimizer.description() | values

    @property
    def label(self) -> str:
        """The entrant's label with these values in place of its lists, and the model's settings."""
        return (
            f"{self._optimizer_label} ({self.model.label})" if self.model else self._optimizer_label
        )

    @property
    def _optimizer_label(self) -> str:
        entrant, values = self.entrant, self._shown_values
        if not values:
            return entrant.label
        if "label" in entrant.written:
            return spec_text(entrant.label, values)
        single = {key: each for key, each in entrant.written.items() if len(to_list(each)) < 2}
        return spec_text(self.optimizer.name, single | values)

    @property
    def _shown_values(self) -> dict[str, Any]:
        return {key: "full" if value is None else value for key, value in self.values.items()}

    def changed(self, **settings: Any) -> Setup:
        """Returns the same entrant's setup with these settings changed."""
        entrant, merged = self.entrant, {**self.values, **settings}
        listed = {key: merged[key] for key in entrant.lists}
        # Sorted and without the entrant's own values, so that equal settings give one object.
        others = {
            key: merged[key]
            for key in sorted(merged)
            if key not in listed and merged[key] != getattr(entrant.optimizer, key)
        }
        return entrant.setup(listed | others, self.model)

    def with_model(self, model: ModelChoice) -> Setup:
        """Returns the same setup for other settings of the model."""
        return self.entrant.setup(self.values, model)

    def alone(self, rates: Sequence[float] | None = None) -> Entrant:
        """Returns an entrant that has only this setup, at these rates or else in a grid."""
        given = tuple(rates or ()) or None
        return Entrant(self.label, self.optimizer, (self.batch_size,), given, model=self.model)


def spec_text(name: str, keys: Mapping[str, Any]) -> str:
    """Returns a name with its settings as users write them, such as momentum:gamma=0.5,0.9."""

    def text(value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)

    return ":".join([name, *(f"{key}={text(value)}" for key, value in keys.items())])


def entrants_for(
    problem: Problem, options: Options, usual: Sequence[type[Rule]] = DEFAULT_RULES
) -> list[Entrant]:
    """Returns the entrants that the options name, or else those of the `usual` rules that suit.

    An entrant's own settings override the options that all share.
    """
    for name in ("budget", "baseline"):
        if name in options.given and not problem.network():
            raise InputError(
                "--{name} applies to networks only. For a run's length, give --steps.", name=name
            )
    specs = _suited(problem, usual) if options.optimizer is None else as_items(options.optimizer)
    if not specs:
        raise InputError("the list of optimizers is empty.")
    expanded = [each for spec in specs for each in _expand(problem, spec)]
    return _with_unique_labels([_entrant(problem, spec, options) for spec in expanded])


def _with_unique_labels(entrants: Sequence[Entrant]) -> list[Entrant]:
    seen: Counter[str] = Counter()
    unique = []
    for entrant in entrants:
        seen[entrant.label] += 1
        count = seen[entrant.label]
        unique.append(replace(entrant, label=f"{entrant.label} #{count}") if count > 1 else entrant)
    return unique


def without_matrix(entrants: Sequence[Entrant], tensors: Sequence[Tensor]) -> list[Fact]:
    """Returns a note for each rule for matrices that finds none to take."""
    notes: list[Fact] = []
    for entrant in entrants:
        rule = entrant.first.rule
        if not (rule and rule.takes_matrix((2, 2), True)):
            continue
        finds_one = any(rule.takes_matrix(*tensor) for tensor in tensors)
        if not finds_one and rule.without_matrix() not in notes:
            notes.append(rule.without_matrix())
    return notes


def _suited(problem: Problem, rules: Iterable[type[Rule]]) -> list[str]:
    """Returns the names of the rules, without those that would only repeat gd on this problem."""
    alike: list[type[Rule]] = []
    if not problem.rows:
        alike = [MBGD] if problem.is_stochastic(1) else [MBGD, SGD]
    return [rule.name for rule in rules if rule not in alike]


def _expand(problem: Problem, spec: Any) -> Sequence[Any]:
    """Returns every suitable rule for the name `all`, and else the one optimizer."""
    if not isinstance(spec, str):
        return [spec]
    name, colon, keys = spec.partition(":")
    if name.strip().lower() == "all":
        return [f"{each}{colon}{keys}" for each in _suited(problem, RULES.values())]
    if "," in name:
        raise InputError(
            "name one optimizer at a time, not {name!r}: repeat --optimizer.", name=name
        )
    return [spec]


def _entrant(problem: Problem, spec: Any, options: Options) -> Entrant:
    written: dict[str, Any] = {}
    if isinstance(spec, str):
        name, written = parse_spec(spec)
        spec = find_named(name, {**RULES, **SOLVERS})
    if isinstance(spec, Solver):
        return _solver(problem, spec, written, options.lr)
    settings = dict(written)
    label, lr, batch_size = (settings.pop(key, None) for key in ("label", "lr", "batch_size"))
    optimizer = _optimizer(spec, settings, options)
    if isinstance(spec, Optimizer):
        written = spec.description()
    if not (getattr(optimizer, "decay_biases", True) or problem.network()):
        raise InputError("decay_biases applies to networks only.")
    by_precedence = (lr, optimizer.lists.get("lr"), optimizer.lr, options.lr)
    lr = next((given for given in by_precedence if given is not None), None)
    return Entrant(
        label or spec_text(optimizer.name, written),
        optimizer,
        _batch_sizes(problem, optimizer, batch_size, options.batch_size),
        None if lr is None else checked_rates(lr),
        written,
    )


def _optimizer(spec: Any, settings: dict[str, Any], options: Options) -> Optimizer:
    """Returns a new optimizer from a class or an object. The shared schedule is its default."""
    if isinstance(spec, type) and issubclass(spec, Rule):
        if options.schedule is not None:
            settings.setdefault("schedule", options.schedule)
        return spec(**settings)
    if isinstance(spec, Rule) and options.schedule is not None and not _has_schedule(spec):
        return spec.with_schedule(options.schedule)
    if isinstance(spec, Optimizer):
        return copy.copy(spec)
    raise InputError("an optimizer is a name or a gradrace.Rule, not {given!r}.", given=spec)


def _has_schedule(rule: Rule) -> bool:
    schedules = [rule.schedule, *map(schedule_for, rule.lists.get("schedule", ()))]
    return any(schedule.name != "constant" for schedule in schedules)


def _solver(problem: Problem, solver: Solver, keys: dict[str, Any], shared_lr: Any) -> Entrant:
    known = {"label", "lr"} if solver.has_rate else {"label"}
    if unknown := keys.keys() - known:
        raise InputError("{solver} has no setting {key!r}.", solver=solver.name, key=min(unknown))
    solver.check(problem)
    lr = keys.get("lr", shared_lr) if solver.has_rate else None
    label = keys.get("label") or spec_text(solver.name, keys)
    return Entrant(label, solver, (None,), checked_rates(1 if lr is None else lr))


def _batch_sizes(
    problem: Problem, optimizer: Optimizer, written: Any, shared: Any
) -> tuple[int | None, ...]:
    """Returns the batch sizes that are `written` after the name, or else the `shared` ones."""
    given = shared if written is None else written
    if given is None:
        return (problem.batch_for(optimizer, None),)
    if not problem.rows:
        raise InputError("a formula has no rows to batch. For a noisy gradient, use --noise.")
    sizes = [
        0 if str(size).lower() == "full" else to_whole_number(say("the batch size"), size)
        for size in to_list(given)
    ]
    if not sizes:
        raise InputError("the list of batch sizes is empty.")
    if written is not None and type(optimizer) in problem.fixed_batches:
        raise InputError(
            "{optimizer} has a fixed batch. Use mbgd:batch_size={size}.",
            optimizer=optimizer.name,
            size=written,
        )
    return tuple(dict.fromkeys(problem.batch_for(optimizer, size) for size in sizes))
