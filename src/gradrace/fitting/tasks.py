"""What the options ask to be learnt: the loss, the classes, and the penalties."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from gradrace.base.errors import InputError
from gradrace.base.option_values import AUTO, Penalty
from gradrace.facts import data as facts
from gradrace.facts.fact import Fact
from gradrace.fitting.penalties import Wanted
from gradrace.losses.catalog import parse_loss
from gradrace.options import Options, flag_of
from gradrace.problems.data import Task
from gradrace.problems.supervised import Examples, hidden_sizes, task_for

# There are more terms than rows, so without a penalty any target would fit.
_TEXT_L2 = 1e-3
_NAMES_A_CLASS = re.compile(
    r"(?i)(^|[\W_])(labels?|class(es)?|category|cluster|digit|species)([\W_]?id)?$|(类别|分类|标签|类型|种类)$"
)
# Up to so many values, a target with such a name holds classes however they are numbered.
_FEW_LABELS = 26
# Up to so many values, a target with any other name gets a hint that it might.
_FEW_VALUES = 12
# Classes would have at least so many rows each, on average.
_ROWS_OF_A_CLASS = 3
_NOT_FOR_BEST = (
    "hidden",
    "optimizer",
    "lr",
    "tune",
    "steps",
    "epochs",
    "batch_size",
    "schedule",
    "baseline",
    "rank_by",
    "fit_intercept",
)


class Penalties(NamedTuple):
    """The strengths of the penalties, where None is the default, and the one to be chosen."""

    l2: float | None
    l1: float | None
    wanted: Wanted | None = None

    @classmethod
    def of(cls, options: Options) -> Penalties:
        """Returns what the options ask for.

        By default L2 is chosen for a linear model that is solved, unless it has an L1 penalty.
        """
        l2, l1 = options.l2, options.l1
        stepped = options.optimizer is not None or options.hidden is not None
        # An estimator's default is written as auto.
        if l2 is None or (l2 == AUTO and (l1 or options.verb not in ("race", "fit"))):
            l2 = None if stepped or l1 or options.verb == "race" else AUTO
        given: dict[Literal["l2", "l1"], Penalty | None] = {"l2": l2, "l1": l1}
        to_choose = [name for name, each in given.items() if isinstance(each, list | str)]
        fixed = cls(_strength(l2), _strength(l1))
        if not to_choose:
            return fixed
        name, *others = to_choose
        if options.verb == "race":
            raise InputError(
                "a race takes one number for --{name}. `fit` can choose it.", name=name
            )
        if others:
            raise InputError("only one of --l2 and --l1 can be chosen. Give the other one number.")
        if options.hidden is not None:
            raise InputError("a network takes one number for --{name}.", name=name)
        if options.verb == "partial_fit":
            return fixed
        listed = given[name]
        values = tuple(listed) if isinstance(listed, list) else ()
        return fixed._replace(wanted=Wanted(name, values, stepped))


def _strength(penalty: Penalty | None) -> float | None:
    """Returns the strength to use where none can be chosen, which for a list is its middle."""
    if isinstance(penalty, list):
        return sorted(penalty)[len(penalty) // 2]
    return None if isinstance(penalty, str) else penalty


def task_of(options: Options, answers: Examples, guess: Callable[[], str | None]) -> Task:
    """Returns what is to be learnt. `guess` may name the task where no option implies one."""
    if options.wants_best:
        _refuse_for_best(options)
    l2, l1, _ = Penalties.of(options)
    task = options.task
    if options.log_target:
        named = parse_loss(options.loss) if options.loss else None
        if task == "classification" or (named and not named.link.is_identity):
            raise InputError(
                "--log-target is for losses that predict an amount directly, such as squared."
            )
        task = "regression"
    if not (task or options.loss):
        task = guess()
    found = task_for(
        answers.targets, answers.target_name, task, options.loss, l2, l1 or 0.0, options.scale
    )
    if options.text and l2 is None and not found.classes:
        found = replace(found, l2=_TEXT_L2)
    hidden = hidden_sizes(options.hidden)
    if hidden and not options.fit_intercept:
        raise InputError("--no-intercept is for linear models.")
    return replace(
        found, log_target=options.log_target, hidden=hidden, intercept=options.fit_intercept
    )


def _refuse_for_best(options: Options) -> None:
    for name in _NOT_FOR_BEST:
        if name in options.given:
            raise InputError(
                "{flag} does not apply to --model best, which chooses its own networks and trains "
                "them itself. To let it search longer, give --budget.",
                flag=flag_of(name),
            )


def task_of_whole_numbers(
    answers: Examples, rows: int, notes: list[Fact], hints: bool
) -> str | None:
    """Returns "classification" for whole numbers whose column is named as classes are.

    With `hints`, a few whole numbers under any other name get a note.
    """
    targets, name = answers.targets, answers.target_name
    if targets.dtype.kind == "U" or (targets[:100] % 1).any():
        return None
    values = np.unique(targets)
    if (values % 1).any() or not 2 < len(values) <= rows / _ROWS_OF_A_CLASS:
        return None
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    if _NAMES_A_CLASS.search(name) and (len(values) <= _FEW_LABELS or numbered):
        notes.append(facts.WholeNumbersAreClasses(values=len(values), target=name))
        return "classification"
    if len(values) <= _FEW_VALUES and hints:
        notes.append(facts.WholeNumbersAreAmounts(values=len(values)))
    return None
