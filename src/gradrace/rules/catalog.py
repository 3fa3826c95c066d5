"""The built-in rules by name."""

from collections.abc import Mapping
from typing import Any

from gradrace.results.errors import InputError, suggest
from gradrace.rules.adaptive import (
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    AMSGrad,
    NAdam,
    RAdam,
    RMSprop,
)
from gradrace.rules.classic import GD, MBGD, SGD, Lion, Momentum, Nesterov
from gradrace.rules.rule import Rule
from gradrace.rules.spec import parse_spec

DEFAULT_RULES: tuple[type[Rule], ...] = (
    *(GD, SGD, MBGD, Momentum, Nesterov),
    *(Adagrad, RMSprop, Adadelta, Adam, Adamax, NAdam),
)
_OTHER_RULES: tuple[type[Rule], ...] = (AdamW, AMSGrad, RAdam, Lion)
RULES = {rule.name: rule for rule in DEFAULT_RULES + _OTHER_RULES}


def find_rule(name: str, among: Mapping[str, type[Rule]] = RULES) -> type[Rule]:
    if name.lower() not in among:
        raise InputError(f"unknown optimizer {name!r}. {suggest(name, among)}")
    return among[name.lower()]


def optimizer(name: str, /, **settings: Any) -> Rule:
    """A built-in optimizer for your own NumPy loop.

    >>> adam = optimizer("adam", lr=0.1)
    >>> params, state = adam.step([1.0], [5.0], adam.init([1.0]))
    >>> params.round(6)
    array([0.9])
    """
    rule, given = parse_spec(name)
    return find_rule(rule)(**{**given, **settings})
