"""Every option, declared once with its default, its help and its check.

The command line, the docstrings, `race.command` and a checkpoint's identity all derive from this.
"""

# ruff: noqa: RUF009
from __future__ import annotations

import inspect
import os
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar

from gradrace.base import option_values as values
from gradrace.base.checks import as_items, to_number
from gradrace.base.errors import InputError, suggest
from gradrace.base.language_choice import checked_language
from gradrace.base.messages import say
from gradrace.base.option_values import VIEWS, Allowance, Penalty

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

# For arrays, these have a value for each row.
BY_ROW = ("weight", "count", "group", "time")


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
    # Turns the understood value into what a command shows, where a shell cannot take it as typed.
    as_words: Callable[[Any], list[str]] | None = None
    # A checkpoint belongs to another job once this text changes.
    identifies: bool = True


def _option(*args: Any, **more: Any) -> Any:
    """Returns a field of `Options`, with a `Declared` of these arguments attached."""
    declared = Declared(*args, **more)
    return field(default=declared.default, metadata={"declared": declared})


def _levels_by_column(flag: str, given: Any) -> dict[str, str]:
    """Returns a level for each column, from a mapping or from texts such as arm=ctrl."""
    if isinstance(given, Mapping):
        return {str(column): str(level) for column, level in given.items()}
    levels = dict[str, str]()
    for text in map(str, as_items(given)):
        column, _, level = (part.strip() for part in text.partition("="))
        if not (column and level):
            raise InputError(
                "{flag} takes a column and one of its levels, as in arm=ctrl, not {text:quoted}.",
                flag=flag,
                text=text,
            )
        if levels.setdefault(column, level) != level:
            raise InputError("{flag} names {column:quoted} twice.", flag=flag, column=column)
    return levels


def _as_pairs(levels: Mapping[str, str]) -> list[str]:
    return [f"{column}={level}" for column, level in levels.items()]


# The calls that take an option, and short ways to declare the usual kinds.
_TRAIN, _ALL, _READ = "race fit", "race fit torch.race", "race fit predict"
_RACES = "race torch.race"
_column_list = partial(
    _option, _TRAIN, "A,B", subject="columns", check=values.columns, repeats="joined"
)
_reading = partial(_option, _READ, subject="reading")
_model = partial(_option, _TRAIN, subject="model")
_curve = partial(_option, "fit", subject="formula")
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
        check=values.whole(1, 10**12),
    )
    epochs: int | None = _option(
        _ALL, "N", "Each run's length in passes over the data.", check=values.whole(1, 10**9)
    )
    budget: Allowance | None = _option(
        _ALL,
        "N|TIME",
        "What a network's race may spend: full trainings, or a time such as 20min. Default: 6. "
        "With --model best, the recipes to train or a time.",
        check=values.allowance,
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
        check=values.whole(0, 2**62),
        as_typed=False,
    )
    seeds: int = _option(
        _RACES,
        "N",
        "Repeat each stochastic run and rank by the median.",
        default=1,
        check=values.whole(1, 1000),
        as_typed=False,
    )
    formula: str | list[str] | None = _model(
        '"y = a*exp(-b*x)"',
        "The model. Names that match columns are data, and the others are parameters. "
        "A fit compares several.",
        check=values.formulas,
        repeats="listed",
        as_typed=False,
    )
    nested: bool = _curve(
        "", "Each formula is a special case of the next larger one: add F-tests.", default=False
    )
    by: Column | None = _curve("COLUMN", "Fit the formula to each level of this column alone.")
    sigma: ByRow | None = _option(
        "fit predict",
        "COLUMN",
        "For a formula, each row's known standard deviation. It may be a formula of columns.",
        "formula",
    )
    derive: tuple[str, ...] | None = _curve(
        '"half_life = ln(2)/k"',
        "Repeatable: a quantity that follows from a formula's parameters.",
        check=values.words,
        repeats="listed",
    )
    profile: bool = _curve(
        "", "Take a formula's intervals from the profile of the residual sum.", default=False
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
        "race",
        "SIGMA",
        "Noise on a formula's gradient.",
        "formula",
        check=values.size,
        as_typed=False,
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
        check=values.whole(1, 1000),
        identifies=False,
    )
    halving: bool = _option("torch.race", None, "Take every run to the end.", default=True)
    split: Callable[[Any], tuple[Any, Any]] | None = _option(
        "torch.race", None, "A function from a batch to (inputs, target)."
    )
    clip: float | None = _option(
        "torch.race",
        None,
        "A limit to the gradient's norm, for every optimizer.",
        check=values.size,
    )
    groups: Mapping[str, Any] | None = _option(
        "torch.race", None, 'Factors on the rate by name, as in {"encoder": 0.1}, or settings.'
    )
    accumulate: int = _option(
        "torch.race", None, "Batches to a step.", default=1, check=values.whole(1, 10**6)
    )
    precision: str | torch.dtype | None = _option(
        "torch.race", None, "bfloat16 or float16, for autocast. Default: as where it is called."
    )
    pretrained: bool | None = _option(
        "torch.race",
        None,
        "Whether to fine-tune, at low rates. Default: as its weights show.",
        check=lambda _, given: values.switch("pretrained", given),
    )
    device: str | int | torch.device | None = _option(
        "torch.race", None, "Where to train.", identifies=False
    )
    ignore: str | Iterable[str] | None = _option(
        "torch.race", None, "The kinds of finding that are expected.", identifies=False
    )
    model_settings: Mapping[str, Sequence[Any]] | None = _option(
        "torch.race", None, "For each keyword of make_model, the values to choose from."
    )
    on_check: Callable[[Any], Any] | None = _option(
        "torch.race",
        None,
        "A function that gets each run's scores at each check.",
        identifies=False,
    )
    log_dir: File | None = _option(
        "torch.race", None, "A folder in which to write each run for TensorBoard.", identifies=False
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
        "each row. With --formula, it may be a formula of columns.",
        "model",
    )
    count: ByRow | None = _model(
        "COLUMN", "How many identical rows each row stands for. For arrays, a number for each row."
    )
    keep: list[Column] | None = _option(
        "predict",
        "A,B",
        "Input columns to copy to the output.",
        check=values.columns,
        repeats="joined",
    )
    interval: float | None = _option(
        "predict", "0.9", "Add low and high, to cover this share.", check=to_number
    )
    threshold: float | None = _option(
        "predict",
        "0.5",
        "For two classes, the probability from which the second is predicted.",
        check=to_number,
    )
    explain: bool = _option(
        "predict", "", "Add what each column contributes to each prediction.", default=False
    )
    inverse: bool = _option(
        "predict",
        "",
        "For a formula of one column, read that column from the target.",
        default=False,
    )
    encoding: str | None = _reading("NAME", "The file's encoding, such as gbk.")
    delimiter: str | None = _reading(
        "CHARACTER", "Between columns; also tab or space.", check=values.delimiter
    )
    decimal: str | None = _reading("MARK", "The decimal mark: . or ,", check=values.decimal_mark)
    header: int | Literal["none"] | None = _reading(
        "N|none", "The line that holds the column names.", check=values.header_line
    )
    sheet: int | str | None = _reading(
        "NAME|N", "A workbook's sheet. Default: the first with the table."
    )
    missing: tuple[str, ...] | None = _reading(
        "WORD",
        "Repeatable: a word or number that means no value.",
        check=values.words,
        repeats="listed",
    )
    date_order: str | None = _reading(
        "dmy|mdy|ymd", "How to read dates such as 01/02/2024.", check=values.date_order
    )

    model: str = _option(
        "fit",
        "linear|best",
        "With best, networks are blended with the linear model. Default: linear.",
        "model",
        "linear",
        check=values.model,
        as_typed=False,
    )
    task: str | None = _model("TASK", "regression or classification.", check=values.lower)
    loss: str | None = _model(
        "NAME", "From `gradrace list`, such as huber or quantile:q=0.9.", check=values.lower
    )
    l2: Penalty | None = _model(
        "X|auto|X,Y...",
        "L2 penalty. By default a fit chooses it, and a race has 1e-4 for classes, else 0.",
        check=values.penalty,
        as_typed=False,
    )
    l1: Penalty | None = _model(
        "X|auto|X,Y...",
        "L1 penalty, which leaves columns out. A fit can choose it.",
        check=values.penalty,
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
    reference: dict[str, str] | None = _option(
        "fit",
        "COLUMN=LEVEL",
        "Repeatable: the level that a category's others are compared with. Default: the commonest.",
        "model",
        check=_levels_by_column,
        repeats="listed",
        as_words=_as_pairs,
        identifies=False,
    )
    log_target: bool = _model("", "Model the target's logarithm.", default=False)
    validation: float | File | Frame | Sequence[ArrayLike] | None = _model(
        "FRACTION|FILE", "Rows to hold out. Default: 0.2 or folds, but none in a linear race."
    )
    cv: int | None = _option(
        "fit", "N", "Score by cross-validation in N folds.", "model", check=values.whole(2, 100)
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
        _RACES, "NAME", say("One of {views:list}.", views=VIEWS), check=values.view
    )
    xlim: tuple[float, float] | None = _picture(
        _TRAIN, "LOW,HIGH", "The picture's horizontal range.", check=values.limits
    )
    ylim: tuple[float, float] | None = _picture(
        _TRAIN, "LOW,HIGH", "The picture's vertical range.", check=values.limits
    )
    xlabel: str | None = _picture("fit", "TEXT", "A formula's horizontal label.", check=values.text)
    ylabel: str | None = _picture("fit", "TEXT", "A formula's vertical label.", check=values.text)
    xscale: str | None = _picture(
        "fit", "linear|log", "A formula's horizontal scale.", check=values.scale
    )
    yscale: str | None = _picture(
        "fit", "linear|log", "A formula's vertical scale.", check=values.scale
    )
    residuals: bool = _picture(
        "fit", "", "Leave out a formula's residuals.", default=True, flag="--no-residuals"
    )
    terms: bool = _picture(
        "fit", "", "Leave out the separate terms of a sum.", default=True, flag="--no-terms"
    )
    axes: tuple[str, str] | None = _picture(
        "race", "A,B", "The two parameters that a map shows.", check=values.axes
    )
    title: str | None = _picture(_ALL, "TEXT", "The picture's title.", check=values.text)
    lang: str | None = _option(
        _READ,
        "en|zh",
        "The language of the output. Default: GRADRACE_LANG, or else en.",
        check=checked_language,
        as_typed=False,
        identifies=False,
    )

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
                checked[name] = value = values.switch(name, value)
            if declared.as_words:
                value = declared.as_words(checked[name])
            if type(checked[name]) is not type(default) or checked[name] != default:
                given[name] = value if declared.as_typed else checked[name]
        return cls(verb, given, **checked)

    @property
    def seed_range(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    @property
    def wants_best(self) -> bool:
        return self.model == "best"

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


@cache
def options_of(verb: str) -> Mapping[str, Declared]:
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
