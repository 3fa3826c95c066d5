"""Every option, declared once with its default, its help and its check.

The command line, the docstrings, `race.command` and a checkpoint's identity all derive from this.
"""

# ruff: noqa: RUF009
from __future__ import annotations

import inspect
import math
import os
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from gradrace.base.checks import Range, as_items, to_list, to_number, to_whole_number
from gradrace.base.errors import InputError, suggest
from gradrace.base.messages import say

if TYPE_CHECKING:
    import torch
    from distributed import Client
    from numpy.typing import ArrayLike

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])
# What an option is about: a kind of problem, how a file is read, or a picture.
Subject = Literal["", "formula", "function", "columns", "reading", "model", "picture"]
OneOrMore: TypeAlias = T | Sequence[T]
File: TypeAlias = str | os.PathLike[str]
# A column's name or its position.
Column: TypeAlias = str | int
Columns: TypeAlias = Column | Sequence[Column]
# A table's column or, for arrays, a value for each row.
ByRow: TypeAlias = "Column | ArrayLike"
# One strength, a list to choose from, or AUTO.
Penalty: TypeAlias = float | list[float] | str


class Frame(Protocol):
    """A data frame of any library."""

    @property
    def columns(self) -> Any: ...


class NamedOptimizer(Protocol):
    """An optimizer as an object, such as a `Rule` with its settings."""

    def in_symbols(self) -> str: ...


# A name with its settings, an object, or a class or function that builds one.
OptimizerLike: TypeAlias = str | NamedOptimizer | Callable[..., Any]
Optimizers: TypeAlias = OptimizerLike | Iterable[OptimizerLike] | Mapping[str, OptimizerLike]

AUTO = "auto"
VIEWS = ("paths", "surface", "loss", "rates", "settings", "step", "frequency")
# For arrays, these have a value for each row.
BY_ROW = ("weight", "count", "group", "time")
_MOST_PENALTIES = 200
_DURATION = r"(\d*\.?\d+) *(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?) *"
_NAMED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "spaces": " "}
_NAMED_DELIMITERS |= {"comma": ",", "semicolon": ";", "pipe": "|"}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class Declared:
    """What is known of one option, besides its name and its type."""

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
    """Returns a field of `Options`, with a `Declared` of these arguments attached."""
    declared = Declared(*args, **more)
    return field(default=declared.default, metadata={"declared": declared})


def _whole(low: int, high: int) -> Callable[[str, Any], int]:
    return partial(to_whole_number, low=low, high=high)


def _switch(name: str, given: Any) -> bool:
    """Returns a truth value. Only Python can give anything else, so the error names the keyword."""
    if getattr(given, "ndim", 0) or given not in (True, False):
        raise InputError("{name} takes True or False, not {given!r}.", name=name, given=given)
    return bool(given)


def _size(flag: str, given: Any) -> float:
    size = to_number(flag, given)
    Range(0, 1e30).check(flag, size)
    return size


def _penalty(flag: str, given: Any) -> Penalty:
    if isinstance(given, str) and given.strip().lower() == AUTO:
        return AUTO
    sizes = [_size(flag, each) for each in to_list(given)]
    if not 0 < len(sizes) <= _MOST_PENALTIES:
        raise InputError(
            "{flag} takes auto, or from 1 to {most} numbers.", flag=flag, most=_MOST_PENALTIES
        )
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
        "{flag} takes a number of trainings from 1, or a time such as 90s, 20min or 2h, "
        "not {given!r}.",
        flag=flag,
        given=given,
    )


def _columns(_: str, given: Any) -> list[str | int]:
    if isinstance(given, str):
        return [name for name in given.replace("，", ",").split(",") if name.strip()]
    return as_items(given)


def _words(_: str, given: Any) -> tuple[str, ...]:
    return tuple(map(str, as_items(given)))


def _lower(_: str, given: Any) -> str:
    return str(given).lower()


def _delimiter(flag: str, given: Any) -> str:
    """Returns the character, which for any run of spaces and tabs is one space."""
    character = _NAMED_DELIMITERS.get(str(given).lower(), str(given))
    if len(character) != 1 or character in '"\r\n.+-' or character.isalnum():
        raise InputError(
            "{flag} {given!r} cannot separate columns. "
            "Give one character such as ';', or tab, or space.",
            flag=flag,
            given=given,
        )
    return character


def _decimal_mark(flag: str, given: Any) -> str:
    if given not in (".", ","):
        raise InputError("{flag} takes . or , and not {given!r}.", flag=flag, given=given)
    return str(given)


def _header_line(flag: str, given: Any) -> int | Literal["none"]:
    typed = str(given).strip().lower()
    if typed == "none":
        return "none"
    if not (typed.isdecimal() and len(typed) < 12 and int(typed) >= 1):
        raise InputError(
            "{flag} takes a line number from 1, or none, not {given!r}.", flag=flag, given=given
        )
    return int(typed)


def _date_order(flag: str, given: Any) -> str:
    order = str(given).lower()
    if order not in ("dmy", "mdy", "ymd"):
        raise InputError("{flag} takes dmy, mdy or ymd, and not {order!r}.", flag=flag, order=order)
    return order


def _view(_: str, given: Any) -> str:
    if (view := str(given).lower()) not in VIEWS:
        raise InputError("unknown view {view!r}. {hint}", view=view, hint=suggest(view, VIEWS))
    return view


def _pair(flag: str, given: Any) -> list[Any]:
    if len(pair := to_list(given)) != 2:
        raise InputError("{flag} takes two values with a comma between them.", flag=flag)
    return pair


def _limits(flag: str, given: Any) -> tuple[float, float]:
    low, high = (to_number(flag, value) for value in _pair(flag, given))
    if not (low < high and high - low < 1e300):
        raise InputError("{flag} must go from a lower value to a higher one.", flag=flag)
    return low, high


def _axes(flag: str, given: Any) -> tuple[str, str]:
    first, second = (str(name).strip() for name in _pair(flag, given))
    if first == second:
        raise InputError("{flag} names {name} twice.", flag=flag, name=first)
    return first, second


# The calls that take an option, and short ways to declare the usual kinds.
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

    optimizer: Optimizers | None = _option(
        _ALL,
        "NAME[:key=value...]",
        "Repeatable. A value may be a list, as in momentum:gamma=0.5,0.9. By default a race has "
        "the usual ones, and `all` adds the rest; a linear fit is solved without one.",
        repeats="listed",
    )
    lr: ArrayLike | None = _option(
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
    baseline: OptimizerLike | Literal[False] | None = _option(
        _ALL,
        "NAME[:key=value...]",
        "The recipe that a network's winner is compared with, or none. Default: AdamW as usual.",
    )
    batch_size: OneOrMore[int | str] | None = _option(
        _ALL, "N|full[,...]", "Rows in a step, but for gd and sgd. Default: 32, or the loader's."
    )
    schedule: OneOrMore[str] | None = _option(
        _ALL, "NAME[,...][:key=value...]", "How the rate changes, such as cosine:warmup=100."
    )
    rank_by: str | Callable[[Any], float] | None = _option(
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
    start: str | ArrayLike | Mapping[str, float] | None = _option(
        _TRAIN, "A,B|x=A,y=B", "Where variables start. A fitted formula needs none.", "formula"
    )
    bounds: str | Mapping[str, Any] | Sequence[Any] | None = _option(
        _TRAIN,
        "x=0:1,y=2:",
        "Limits for variables, or for a fitted formula's parameters.",
        "formula",
    )
    noise: float | None = _option(
        "race", "SIGMA", "Noise on a formula's gradient.", "formula", check=_size, as_typed=False
    )
    jac: Callable[..., Any] | bool | str | None = _option(
        "race", None, "A function's gradient, as in SciPy.", "function", identifies=False
    )
    args: object = _option(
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
    split: Callable[[Any], tuple[Any, Any]] | None = _option(
        "torch.race", None, "A function from a batch to (inputs, target)."
    )
    clip: float | None = _option(
        "torch.race", None, "A limit to the gradient's norm, for every optimizer.", check=_size
    )
    groups: Mapping[str, Any] | None = _option(
        "torch.race", None, 'Factors on the rate by name, as in {"encoder": 0.1}, or settings.'
    )
    accumulate: int = _option(
        "torch.race", None, "Batches to a step.", default=1, check=_whole(1, 10**6)
    )
    precision: str | torch.dtype | None = _option(
        "torch.race", None, "bfloat16 or float16, for autocast. Default: as where it is called."
    )
    pretrained: bool | None = _option(
        "torch.race",
        None,
        "Whether to fine-tune, at low rates. Default: as its weights show.",
        check=lambda _, given: _switch("pretrained", given),
    )
    device: str | int | torch.device | None = _option(
        "torch.race", None, "Where to train.", identifies=False
    )
    ignore: str | Iterable[str] | None = _option(
        "torch.race", None, "The kinds of finding that are expected.", identifies=False
    )

    target: Column | None = _option(
        _TRAIN, "COLUMN", "A name, or a position. Default: the last.", "columns"
    )
    drop: list[Column] | None = _column_list("Columns to leave out.")
    categorical: list[Column] | None = _column_list("Columns to read as categories.")
    text: list[Column] | None = _column_list("Columns of free text, to read as words.")
    weight: ByRow | None = _option(
        _READ,
        "COLUMN",
        "How precise each row is, or its exposure or number of trials. For arrays, a number for "
        "each row.",
        "model",
    )
    count: ByRow | None = _model(
        "COLUMN", "How many identical rows each row stands for. For arrays, a number for each row."
    )
    keep: list[Column] | None = _option(
        "predict", "A,B", "Input columns to copy to the output.", check=_columns, repeats="joined"
    )
    interval: float | None = _option(
        "predict", "0.9", "Add low and high, to cover this share.", check=to_number
    )
    encoding: str | None = _reading("NAME", "The file's encoding, such as gbk.")
    delimiter: str | None = _reading(
        "CHARACTER", "Between columns; also tab or space.", check=_delimiter
    )
    decimal: str | None = _reading("MARK", "The decimal mark: . or ,", check=_decimal_mark)
    header: int | Literal["none"] | None = _reading(
        "N|none", "The line that holds the column names.", check=_header_line
    )
    sheet: int | str | None = _reading(
        "NAME|N", "A workbook's sheet. Default: the first with the table."
    )
    missing: tuple[str, ...] | None = _reading(
        "WORD", "Repeatable: a word or number that means no value.", check=_words, repeats="listed"
    )
    date_order: str | None = _reading(
        "dmy|mdy|ymd", "How to read dates such as 01/02/2024.", check=_date_order
    )

    task: str | None = _model("TASK", "regression or classification.", check=_lower)
    loss: str | None = _model(
        "NAME", "From `gradrace list`, such as huber or quantile:q=0.9.", check=_lower
    )
    l2: Penalty | None = _model(
        "X|auto|X,Y...",
        "L2 penalty. By default a fit chooses it, and a race has 1e-4 for classes, else 0.",
        check=_penalty,
        as_typed=False,
    )
    l1: Penalty | None = _model(
        "X|auto|X,Y...",
        "L1 penalty, which leaves columns out. A fit can choose it.",
        check=_penalty,
        as_typed=False,
    )
    fit_intercept: bool = _option(
        "fit", "", "Fit without an intercept.", "model", True, flag="--no-intercept"
    )
    hidden: str | OneOrMore[int] | None = _model(
        "64,32", "A network with these layers. Default: linear."
    )
    class_weight: str | Mapping[Any, float] | None = _model(
        "balanced|A=X,B=Y", "How much each class counts."
    )
    log_target: bool = _model("", "Model the target's logarithm.", default=False)
    validation: float | File | Frame | Sequence[ArrayLike] | None = _model(
        "FRACTION|FILE", "Rows to hold out. Default: 0.2 or folds, but none in a linear race."
    )
    cv: int | None = _option(
        "fit", "N", "Score by cross-validation in N folds.", "model", check=_whole(2, 100)
    )
    group: ByRow | None = _option("fit", "COLUMN", "Rows that must be held out together.", "model")
    time: ByRow | None = _option("fit", "COLUMN", "Hold out the latest rows.", "model")
    scale: bool = _model("", "Train on the data as it is.", default=True, flag="--no-scale")

    checkpoint: File | None = _option(
        _ALL, "FILE", "Save as it goes; the same command then goes on.", identifies=False
    )
    memory: int | str | None = _option(
        f"{_ALL} predict",
        "1GB",
        "The most memory to use; larger data is streamed. Default: half of it.",
        identifies=False,
    )
    scheduler: str | Client | None = _option(
        _TRAIN, "ADDRESS", "Run on this Dask cluster.", identifies=False
    )
    report: OneOrMore[File] | None = _picture(
        _ALL, "FILE", "Repeatable: .html, .png, .svg, .pdf or, for a race, .gif.", repeats="listed"
    )
    view: str | None = _picture(
        _RACES, "NAME", say("One of {views:list}.", views=VIEWS), check=_view
    )
    xlim: tuple[float, float] | None = _picture(
        "race", "LOW,HIGH", "The picture's horizontal range.", check=_limits
    )
    ylim: tuple[float, float] | None = _picture(
        "race", "LOW,HIGH", "The picture's vertical range.", check=_limits
    )
    axes: tuple[str, str] | None = _picture(
        "race", "A,B", "The two parameters that a map shows.", check=_axes
    )
    title: str | None = _picture(_ALL, "TEXT", "The picture's title.", check=lambda _, x: str(x))

    @classmethod
    def of(cls, verb: str, keywords: Mapping[str, Any], besides: Collection[str] = ()) -> Options:
        """Returns the checked options of a call. None stands for an option's default.

        `besides` names the call's other arguments, such as its data. Any other keyword is refused.
        """
        _refuse_unknown(verb, [key for key in keywords if key not in besides])
        given, checked = dict[str, Any](), dict[str, Any]()
        for name, declared in DECLARED.items():
            if (value := keywords.get(name)) is None:
                continue
            if isinstance(value, Iterator):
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
        """Returns the options of another job, which must not take this one's checkpoint."""
        given = {**self.given, **keywords}
        given.pop("checkpoint", None)
        return Options.of(self.verb, given)

    def about(self, *subjects: Subject) -> list[str]:
        """Returns the names of the given options on these subjects that ask for something."""
        return [
            name
            for name, value in self.given.items()
            if DECLARED[name].subject in subjects and not _asks_nothing(name, value)
        ]

    def named_columns(self) -> dict[str, Column | None]:
        """Returns the column that each of `BY_ROW` names. Only arrays take values for each row."""
        columns = {name: getattr(self, name) for name in BY_ROW}
        for name, column in columns.items():
            if not isinstance(column, str | int | None):
                raise InputError("for a table, {name} names a column.", name=name)
        return columns

    def refuse(
        self, error: str, *subjects: Subject, but: Collection[str] = (), **values: Any
    ) -> None:
        """Raises the error, with its {flag} filled in, for any option on these subjects.

        An option that would do nothing is never ignored.
        """
        for name in self.about(*subjects):
            if name not in but:
                raise InputError(error, flag=flag_of(name), **values)


DECLARED: dict[str, Declared] = {
    each.name: each.metadata["declared"] for each in fields(Options) if each.metadata
}


def flag_of(name: str) -> str:
    """Returns the command's flag for an option."""
    return DECLARED[name].flag or f"--{name.replace('_', '-')}"


def in_keywords(text: str) -> str:
    """Returns the text with Python's keywords in place of the command's flags."""
    keywords = {flag_of(name): f"{name}=" for name in DECLARED}
    return re.sub(r"(?<![\w-])--[a-z][a-z\d-]*", lambda flag: keywords.get(flag[0], flag[0]), text)


def options_of(verb: str) -> dict[str, Declared]:
    """Returns the options that a public call takes."""
    return {name: declared for name, declared in DECLARED.items() if verb in declared.verbs.split()}


def _refuse_unknown(verb: str, keywords: Iterable[str]) -> None:
    # The estimators and `minimize` declare none of their own, and may pass on any.
    known = options_of(verb) or DECLARED
    for key in keywords:
        if key not in known:
            raise InputError("unknown option {key!r}. {hint}", key=key, hint=suggest(key, known))


def _asks_nothing(name: str, value: object) -> bool:
    """Returns whether this is no noise, or no held-out rows, which suits any problem."""
    return name in ("noise", "validation") and isinstance(value, int | float) and not value


def documented(verb: str, *left_out: str) -> Callable[[Function], Function]:
    """Returns a decorator that lists a call's options at the end of its docstring."""
    lines = ["Options:"]
    for name, declared in options_of(verb).items():
        if name not in left_out:
            # The help of a switch that is on by default says what turning it off does.
            keyword = f"{name}=False" if declared.default is True else name
            lines += textwrap.wrap(
                f"{keyword}: {declared.help}",
                92,
                initial_indent=" " * 4,
                subsequent_indent=" " * 8,
            )

    def add_options(function: Function) -> Function:
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", *lines])
        return function

    return add_options
