"""Every option, declared once with its default, its help and its check.

The command line, the docstrings, `race.command` and a checkpoint's identity all derive from this.
"""

# ruff: noqa: RUF009
from __future__ import annotations

import inspect
import math
import re
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from gradrace.base.checks import Range, as_items, to_list, to_number, to_whole_number
from gradrace.base.errors import InputError, suggest

Function = TypeVar("Function", bound=Callable[..., Any])
# What an option is about: a kind of problem, how a file is read, or a picture.
Subject = Literal["", "formula", "function", "columns", "reading", "model", "picture"]
Columns = str | int | Sequence[str | int]

AUTO = "auto"
VIEWS = ("paths", "surface", "loss", "rates", "settings", "step", "frequency")
# For arrays, these have a value for each row.
BY_ROW = ("weight", "count", "group", "time")
_MOST_PENALTIES = 200
_DURATION = r"(\d*\.?\d+) *(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?) *"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class Declared:
    # The calls that take it: race, fit, predict and torch.race.
    verbs: str
    # What follows its flag. A switch has "", and None is for Python alone.
    metavar: str | None
    help: str
    subject: Subject = ""
    default: Any = None
    # Takes the flag and a value that is not None, and gives the value to work with.
    check: Callable[[str, Any], Any] | None = None
    # The flag may be repeated, and its values are then a list, or joined by commas.
    repeats: Literal["", "listed", "joined"] = ""
    flag: str = ""
    # A command shows it as it was typed, and not as it was understood.
    as_typed: bool = True
    # A checkpoint belongs to another job once this text changes.
    identifies: bool = True


def _option(*args: Any, **more: Any) -> Any:
    declared = Declared(*args, **more)
    return field(default=declared.default, metadata={"declared": declared})


def _whole(low: int, high: int) -> Callable[[str, Any], int]:
    return partial(to_whole_number, low=low, high=high)


def _switch(name: str, given: Any) -> bool:
    """Only Python can give anything else, so the error names the keyword."""
    if getattr(given, "ndim", 0) or given not in (True, False):
        raise InputError(f"{name} takes True or False, not {given!r}.")
    return bool(given)


def _size(flag: str, given: Any) -> float:
    Range(0, 1e30).check(flag, size := to_number(flag, given))
    return size


def _penalty(flag: str, given: Any) -> float | list[float] | str:
    if isinstance(given, str) and given.strip().lower() == AUTO:
        return AUTO
    if not 0 < len(sizes := [_size(flag, each) for each in to_list(given)]) <= _MOST_PENALTIES:
        raise InputError(f"{flag} takes auto, or from 1 to {_MOST_PENALTIES} numbers.")
    return sizes if sizes[1:] else sizes[0]


class Allowance(NamedTuple):
    """What a network's race may spend, over all its runs."""

    trainings: float = math.inf
    seconds: float = math.inf


def _allowance(flag: str, given: Any) -> Allowance:
    text = f"{given.total_seconds()}s" if isinstance(given, timedelta) else str(given).lower()
    if re.fullmatch(f"(?:{_DURATION})+", text := text.strip()):
        seconds = sum(float(size) * _SECONDS[unit[0]] for size, unit in re.findall(_DURATION, text))
        if seconds > 0:
            return Allowance(seconds=seconds)
    elif re.fullmatch(r"\d+\.?\d*", text) and float(text) >= 1:
        return Allowance(float(text))
    raise InputError(
        f"{flag} takes a number of trainings from 1, or a time such as 90s, 20min or 2h, "
        f"not {given!r}."
    )


def _columns(_: str, given: Any) -> list[str | int]:
    if isinstance(given, str):
        return [name for name in given.replace("，", ",").split(",") if name.strip()]
    return as_items(given)


def _words(_: str, given: Any) -> tuple[str, ...]:
    return tuple(map(str, as_items(given)))


def _lower(_: str, given: Any) -> str:
    return str(given).lower()


def _view(_: str, given: Any) -> str:
    if (view := str(given).lower()) not in VIEWS:
        raise InputError(f"unknown view {view!r}. {suggest(view, VIEWS)}")
    return view


def _pair(flag: str, given: Any) -> list[Any]:
    if len(pair := to_list(given)) != 2:
        raise InputError(f"{flag} takes two values with a comma between them.")
    return pair


def _limits(flag: str, given: Any) -> tuple[float, float]:
    low, high = (to_number(flag, value) for value in _pair(flag, given))
    if not (low < high and high - low < 1e300):
        raise InputError(f"{flag} must go from a lower value to a higher one.")
    return low, high


def _axes(flag: str, given: Any) -> tuple[str, str]:
    first, second = (str(name).strip() for name in _pair(flag, given))
    if first == second:
        raise InputError(f"{flag} names {first} twice.")
    return first, second


_TRAIN, _ALL, _READ = "race fit", "race fit torch.race", "race fit predict"
_RACES = "race torch.race"
_column_list = partial(_option, _TRAIN, "A,B", subject="columns", check=_columns, repeats="joined")
_reading = partial(_option, _READ, subject="reading")
_model = partial(_option, _TRAIN, subject="model")
_picture = partial(_option, subject="picture", identifies=False)


@dataclass(frozen=True)
class Options:
    """The values of one call, checked as far as that needs no problem."""

    verb: str
    # Those that are not at their default, as a command would show them.
    given: Mapping[str, Any]

    optimizer: Any = _option(
        _ALL,
        "NAME[:key=value...]",
        "Repeatable. A value may be a list, as in momentum:gamma=0.5,0.9. By default a race has "
        "the usual ones, and `all` adds the rest; a linear fit is solved without one.",
        repeats="listed",
    )
    lr: Any = _option(
        _ALL, "A[,B...]", "Learning rates. Default: a grid for each optimizer.", repeats="joined"
    )
    tune: bool = _option(_ALL, "", "Also search each optimizer's settings.", default=False)
    steps: int | None = _option(
        _ALL,
        "N",
        "Each run's length in steps. Default for a formula: 10000, unless it is very long.",
        check=_whole(1, 10**12),
    )
    epochs: int | None = _option(
        _ALL, "N", "Each run's length in passes over the data.", check=_whole(1, 10**9)
    )
    budget: Allowance | None = _option(
        _ALL,
        "N|TIME",
        "What a network's race may spend: full trainings, or a time such as 20min. Default: 6.",
        check=_allowance,
    )
    baseline: Any = _option(
        _ALL,
        "NAME[:key=value...]",
        "The recipe that a network's winner is compared with, or none. Default: AdamW as usual.",
    )
    batch_size: Any = _option(
        _ALL, "N|full[,...]", "Rows in a step, but for gd and sgd. Default: 32, or the loader's."
    )
    schedule: Any = _option(
        _ALL, "NAME[,...][:key=value...]", "How the rate changes, such as cosine:warmup=100."
    )
    rank_by: Any = _option(
        _ALL, "MEASURE", "loss, validation-loss or accuracy. In Python, also a function of a model."
    )
    seed: int = _option(
        _ALL,
        "N",
        "For shuffles, noise, first weights and held-out rows. Default: 0.",
        default=0,
        check=_whole(0, 2**62),
        as_typed=False,
    )
    seeds: int = _option(
        _RACES,
        "N",
        "Repeat each stochastic run and rank by the median.",
        default=1,
        check=_whole(1, 1000),
        as_typed=False,
    )
    formula: str | None = _model(
        '"y = a*exp(-b*x)"',
        "The model. Names that match columns are data, and the others are parameters.",
        check=lambda _, text: str(text),
    )
    start: Any = _option(
        _TRAIN, "A,B|x=A,y=B", "Where variables start. A fitted formula needs none.", "formula"
    )
    bounds: Any = _option(
        _TRAIN,
        "x=0:1,y=2:",
        "Limits for variables, or for a fitted formula's parameters.",
        "formula",
    )
    noise: float | None = _option(
        "race", "SIGMA", "Noise on a formula's gradient.", "formula", check=_size, as_typed=False
    )
    jac: Any = _option(
        "race", None, "A function's gradient, as in SciPy.", "function", identifies=False
    )
    args: Any = _option(
        "race", None, "A function's further arguments.", "function", (), identifies=False
    )
    trace: int | None = _option(
        "race",
        "N",
        "Print the first N steps: position, gradient, state and the step taken.",
        check=_whole(1, 1000),
        identifies=False,
    )
    halving: bool = _option("torch.race", None, "Take every run to the end.", default=True)
    split: Any = _option("torch.race", None, "A function from a batch to (inputs, target).")
    clip: float | None = _option(
        "torch.race", None, "A limit to the gradient's norm, for every optimizer.", check=_size
    )
    groups: Any = _option(
        "torch.race", None, 'Factors on the rate by name, as in {"encoder": 0.1}, or settings.'
    )
    accumulate: int = _option(
        "torch.race", None, "Batches to a step.", default=1, check=_whole(1, 10**6)
    )
    precision: Any = _option(
        "torch.race", None, "bfloat16 or float16, for autocast. Default: as where it is called."
    )
    pretrained: Any = _option(
        "torch.race",
        None,
        "Whether to fine-tune, at low rates. Default: as its weights show.",
        check=lambda _, given: _switch("pretrained", given),
    )
    device: Any = _option("torch.race", None, "Where to train.", identifies=False)

    target: Any = _option(_TRAIN, "COLUMN", "A name, or a position. Default: the last.", "columns")
    drop: Any = _column_list("Columns to leave out.")
    categorical: Any = _column_list("Columns to read as categories.")
    text: Any = _column_list("Columns of free text, to read as words.")
    weight: Any = _option(
        _READ,
        "COLUMN",
        "How precise each row is, or its exposure or number of trials. For arrays, a number for "
        "each row.",
        "model",
    )
    count: Any = _model(
        "COLUMN", "How many identical rows each row stands for. For arrays, a number for each row."
    )
    keep: Any = _option(
        "predict", "A,B", "Input columns to copy to the output.", check=_columns, repeats="joined"
    )
    interval: float | None = _option(
        "predict", "0.9", "Add low and high, to cover this share.", check=to_number
    )
    encoding: Any = _reading("NAME", "The file's encoding, such as gbk.")
    delimiter: Any = _reading("CHARACTER", "Between columns; also tab or space.")
    decimal: Any = _reading("MARK", "The decimal mark: . or ,")
    header: Any = _reading("N|none", "The line that holds the column names.")
    sheet: Any = _reading("NAME|N", "A workbook's sheet. Default: the first with the table.")
    missing: Any = _reading(
        "WORD", "Repeatable: a word or number that means no value.", check=_words, repeats="listed"
    )
    date_order: Any = _reading("dmy|mdy|ymd", "How to read dates such as 01/02/2024.", check=_lower)

    task: str | None = _model("TASK", "regression or classification.", check=_lower)
    loss: str | None = _model(
        "NAME", "From `gradrace list`, such as huber or quantile:q=0.9.", check=_lower
    )
    l2: Any = _model(
        "X|auto|X,Y...",
        "L2 penalty. By default a fit chooses it, and a race has 1e-4 for classes, else 0.",
        check=_penalty,
        as_typed=False,
    )
    l1: Any = _model(
        "X|auto|X,Y...",
        "L1 penalty, which leaves columns out. A fit can choose it.",
        check=_penalty,
        as_typed=False,
    )
    fit_intercept: bool = _option(
        "fit", "", "Fit without an intercept.", "model", True, flag="--no-intercept"
    )
    hidden: Any = _model("64,32", "A network with these layers. Default: linear.")
    class_weight: Any = _model("balanced|A=X,B=Y", "How much each class counts.")
    log_target: bool = _model("", "Model the target's logarithm.", default=False)
    validation: Any = _model(
        "FRACTION|FILE", "Rows to hold out. Default: 0.2 or folds, but none in a linear race."
    )
    cv: int | None = _option(
        "fit", "N", "Score by cross-validation in N folds.", "model", check=_whole(2, 100)
    )
    group: Any = _option("fit", "COLUMN", "Rows that must be held out together.", "model")
    time: Any = _option("fit", "COLUMN", "Hold out the latest rows.", "model")
    scale: bool = _model("", "Train on the data as it is.", default=True, flag="--no-scale")

    checkpoint: Any = _option(
        _ALL, "FILE", "Save as it goes; the same command then goes on.", identifies=False
    )
    memory: Any = _option(
        f"{_ALL} predict",
        "1GB",
        "The most memory to use; larger data is streamed. Default: half of it.",
        identifies=False,
    )
    scheduler: Any = _option(_TRAIN, "ADDRESS", "Run on this Dask cluster.", identifies=False)
    report: Any = _picture(
        _ALL, "FILE", "Repeatable: .html, .png, .svg, .pdf or, for a race, .gif.", repeats="listed"
    )
    view: str | None = _picture(_RACES, "NAME", f"One of {', '.join(VIEWS)}.", check=_view)
    xlim: Any = _picture("race", "LOW,HIGH", "The picture's horizontal range.", check=_limits)
    ylim: Any = _picture("race", "LOW,HIGH", "The picture's vertical range.", check=_limits)
    axes: Any = _picture("race", "A,B", "The two parameters that a map shows.", check=_axes)
    title: str | None = _picture(_ALL, "TEXT", "The picture's title.", check=lambda _, x: str(x))

    @classmethod
    def of(cls, verb: str, keywords: Mapping[str, Any]) -> Options:
        """None stands for the default, and keywords that are no options are passed over."""
        given, checked = dict[str, Any](), dict[str, Any]()
        for name, declared in DECLARED.items():
            if (value := keywords.get(name)) is None:
                continue
            if hasattr(value, "__next__"):
                value = list(value)
            check, default = declared.check, declared.default
            checked[name] = check(flag_of(name), value) if check else value
            if isinstance(default, bool):
                checked[name] = value = _switch(name, value)
            if type(checked[name]) is not type(default) or checked[name] != default:
                given[name] = value if declared.as_typed else checked[name]
        return cls(verb, given, **checked)

    @property
    def seed_range(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    def changed(self, **keywords: Any) -> Options:
        """Another job, which must not take this one's checkpoint."""
        return Options.of(self.verb, {**self.given, **keywords, "checkpoint": None})

    def about(self, *subjects: Subject) -> list[str]:
        """Those that were given. No noise and no held-out rows ask for nothing."""
        return [
            name
            for name, value in self.given.items()
            if DECLARED[name].subject in subjects
            and not (
                name in ("noise", "validation") and isinstance(value, int | float) and not value
            )
        ]

    def check_named_columns(self) -> None:
        """Refuses values for each row, which only arrays take. A table's are named columns."""
        for name in BY_ROW:
            if not isinstance(getattr(self, name), str | int | None):
                raise InputError(f"for a table, {name} names a column.")

    def refuse(self, what: str, *subjects: Subject, but: Collection[str] = ()) -> None:
        """An option that would do nothing is an error, never ignored."""
        for name in self.about(*subjects):
            if name not in but:
                raise InputError(f"{flag_of(name)} does not apply to {what}.")


DECLARED: dict[str, Declared] = {
    each.name: each.metadata["declared"] for each in fields(Options) if each.metadata
}


def flag_of(name: str) -> str:
    return DECLARED[name].flag or f"--{name.replace('_', '-')}"


def in_keywords(text: str) -> str:
    """With Python's keywords in place of the command's flags."""
    names = {flag_of(name): name for name in DECLARED}
    return re.sub(
        r"(?<![\w-])--[a-z][a-z\d-]*", lambda m: f"{names[m[0]]}=" if m[0] in names else m[0], text
    )


def options_of(verb: str) -> dict[str, Declared]:
    return {name: declared for name, declared in DECLARED.items() if verb in declared.verbs.split()}


def documented(verb: str, *left_out: str) -> Callable[[Function], Function]:
    """Lists the options at the end of a docstring."""
    lines = ["Options:"]
    for name, declared in options_of(verb).items():
        if name not in left_out:
            lines += textwrap.wrap(
                f"{name}{'=False' * (declared.default is True)}: {declared.help}",
                92,
                initial_indent=" " * 4,
                subsequent_indent=" " * 8,
            )

    def add_options(function: Function) -> Function:
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", *lines])
        return function

    return add_options
