"""The built-in rules by name."""

from collections.abc import Mapping
from typing import Any, TypeVar

from gradrace.base.checks import parse_spec
from gradrace.base.errors import InputError, suggest
from gradrace.rules import adaptive, classic, modern
from gradrace.rules.rule import Rule

Kind = TypeVar("Kind")

_ALSO_KNOWN_AS = {"nag": "nesterov", "schedulefree": "schedule-free"}
_USUAL = "gd sgd mbgd momentum nesterov adagrad rmsprop adadelta adam adamax nadam"
# Each public class in these modules is a rule, so a new one needs no mention elsewhere.
_FOUND = {
    kind.name: kind
    for module in (adaptive, classic, modern)
    for title, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Rule) and kind is not Rule and title[0] != "_"
}
DEFAULT_RULES = tuple(_FOUND[name] for name in _USUAL.split())
RULES: dict[str, type[Rule]] = {kind.name: kind for kind in DEFAULT_RULES} | _FOUND


def find_named(name: str, among: Mapping[str, Kind]) -> Kind:
    """Returns the optimizer of this name, or of a name that it is also known by."""
    key = name.lower().replace("_", "-")
    if (key := _ALSO_KNOWN_AS.get(key, key)) not in among:
        raise InputError("unknown optimizer {name!r}. {hint}", name=name, hint=suggest(name, among))
    return among[key]


def optimizer(name: str, /, **settings: Any) -> Rule:
    """Returns a built-in optimizer for your own NumPy loop.

    >>> adam = optimizer("adam", lr=0.1)
    >>> params, state = adam.step([1.0], [5.0], adam.init([1.0]))
    >>> params.round(6)
    array([0.9])
    """
    rule, given = parse_spec(name)
    return find_named(rule, RULES)(**{**given, **settings})
