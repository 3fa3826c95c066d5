"""Tells a formula from a file, a built-in name and arrays, and makes a problem of each."""

import difflib
import glob
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gradrace.base.checks import to_list, to_number
from gradrace.base.errors import InputError, suggest
from gradrace.base.files import FILE_ENDING, is_glob
from gradrace.fitting.data import Data, Storage
from gradrace.fitting.examples import array_examples
from gradrace.notation.parser import parse
from gradrace.notation.tokens import canonical
from gradrace.options import Options
from gradrace.problems.catalog import FORMULAS, TABLES
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.function import Function
from gradrace.problems.python_function import PythonFunction
from gradrace.tracing.intervals import Interval

_MOST_NAMES_SHOWN = 8
_DIFFERENCES = ("2-point", "3-point", "cs")
_WORDS_ONLY = re.compile(r"[^\W\d][\w./\\-]*")
_LONG_WORD = re.compile(r"(?![xyz]+\b)[^\W\d_]{3}|[^\x00-\x7fα-ω]")
_PASTED = re.compile("[⁰¹²³⁴-⁹₀-₉¼½¾πｘ-ｚ𝑎-𝑧]")
_VARIABLES_ONLY = re.compile(r"([^\W\d]|[xyz]+|([xyz]_?\d+)+)")


def resolve(source: Any, options: Options, notes: list[str], storage: Storage) -> Function | Data:
    if callable(source):
        options.refuse("a Python function", "formula", "columns", "reading", "model", but="start")
        return python_function(source, options.start, options.jac, options.args)
    options.refuse("anything but a Python function", "function")
    if _is_data(source, bool(options.about("columns", "reading"))):
        options.refuse("data", "formula")
        return _data(source, options, notes, storage)
    options.refuse("a formula", "columns", "reading", "model")
    if built_in := FORMULAS.get(_built_in_name(source)):
        start = built_in.start if options.start is None else options.start
        return _formula(built_in.formula, start, options.noise or 0.0, notes)
    return _formula(source.strip(), options.start, options.noise or 0.0, notes)


def _built_in_name(source: Any) -> str:
    return source.strip().lower().replace("_", "-") if isinstance(source, str) else ""


def _is_data(source: Any, has_file_options: bool) -> bool:
    if not isinstance(source, str):
        return True
    if (name := _built_in_name(source)) in FORMULAS and not has_file_options:
        return False
    return name in (*TABLES, "-") or _is_file_name(source.strip(), has_file_options)


def _data(source: Any, options: Options, notes: list[str], storage: Storage) -> Data:
    if isinstance(source, tuple | list) and len(source) == 2:
        options.refuse("arrays", "columns", "reading")
        examples = array_examples(source[0], source[1], options.weight)
        return Data(examples, None, options, notes, old_defaults=storage.old_defaults)
    if hasattr(source, "columns"):
        return _read(source, options, notes, storage)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "the problem must be a formula, a built-in name, a path, a data frame, a function or "
            f"a pair (X, y), not {type(source).__name__}."
        )
    # A file may share a built-in's name; naming one of its columns shows which is meant.
    table = TABLES.get(name := _built_in_name(source))
    if table and not (options.about("columns", "reading") and _exists(source)):
        options.refuse(name, "columns", "reading")
        features, targets, columns = table.load()
        examples = replace(array_examples(features, targets, options.weight), columns=(*columns,))
        task = options.task or (None if options.loss else table.task)
        options = replace(options, task=task, scale=options.scale and table.scalable)
        return Data(examples, None, options, notes, old_defaults=storage.old_defaults)
    path = source if _exists(source) else os.fspath(source).strip()
    if path != "-" and not (_exists(path) or _matches(os.fspath(path))):
        raise _no_such_file(os.fspath(path))
    return _read(path, options, notes, storage)


def _read(source: Any, options: Options, notes: list[str], storage: Storage) -> Data:
    # Polars takes a while to load, and a formula or an array needs none of it.
    from gradrace.fitting.reading import read_data

    return read_data(source, options, notes, storage)


def _exists(path: str | os.PathLike[str]) -> bool:
    # Unlike Path.exists, this never raises for a text too long to be a file name.
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def _matches(text: str) -> bool:
    """Whether it is a glob that finds something."""
    likely = ("/" in text or FILE_ENDING.search(text)) and is_glob(text)
    return bool(likely) and any(glob.iglob(os.path.expanduser(text), recursive=True))  # noqa: PTH111, PTH207


def _is_file_name(text: str, file_options_given: bool) -> bool:
    """Whether the text names a file, even one that is missing."""
    if _VARIABLES_ONLY.fullmatch(text):
        return file_options_given
    if _exists(text) or FILE_ENDING.search(text) or _matches(text):
        return True
    if _PASTED.search(text):
        return file_options_given
    if _WORDS_ONLY.fullmatch(text):
        return file_options_given or text.isalnum() or bool(_LONG_WORD.search(text))
    return file_options_given and not set(text) & set("^*+")


def _no_such_file(text: str) -> InputError:
    folder = Path(text).parent
    beside = [str(path) for path in folder.glob("*")] if _exists(folder) else []
    nearest = difflib.get_close_matches(text, [*FORMULAS, *TABLES, *beside], n=1, cutoff=0.8)
    hint = f"Did you mean {nearest[0]}?" if nearest else "`gradrace list` shows the built-in names."
    return InputError(f"no such file: {text}. {hint}")


def _formula(text: str, given: Any, noise: float, notes: list[str]) -> FormulaProblem:
    formula = parse(text)
    names = list(formula.variables)
    if given is None:
        notes.append("No --start was given, so every variable starts at 1.")
    start = [1.0] * len(names) if given is None else _start(given, names)
    problem = FormulaProblem(formula, start, noise)
    if not problem.start_gradient.any() and not noise:
        notes.append("The gradient is 0 at the start, so no run moves. Try another --start.")
    return problem


def _start(given: Any, names: Sequence[str]) -> list[float]:
    if isinstance(given, str):
        parts = unicodedata.normalize("NFKC", given).replace("−", "-").strip("()[] ").split(",")
        if any("=" in part for part in parts):
            return _by_name([part.partition("=")[::2] for part in parts], names)
        given = parts
    if isinstance(given, Mapping):
        return _by_name(given.items(), names)
    if len(values := to_list(given)) != len(names):
        shown = ", ".join(names[:_MOST_NAMES_SHOWN]) + ", ..." * (len(names) > _MOST_NAMES_SHOWN)
        raise InputError(
            f"--start has {len(values)} value(s), but the formula has {len(names)} "
            f"variable(s): {shown}."
        )
    return [to_number("each value in --start", value) for value in values]


def _by_name(pairs: Iterable[tuple[Any, Any]], names: Sequence[str]) -> list[float]:
    values: dict[str, float] = {}
    for key, value in pairs:
        name = canonical(str(key).strip())
        if name not in names:
            raise InputError(
                f"--start names {name!r}, which is no variable. {suggest(name, names)}"
            )
        if name in values:
            raise InputError(f"--start gives {name} twice.")
        values[name] = to_number(f"the start of {name}", value)
    if missing := [name for name in names if name not in values]:
        raise InputError(f"--start lacks a value for {', '.join(missing[:_MOST_NAMES_SHOWN])}.")
    return [values[name] for name in names]


def python_function(
    fun: Callable[..., Any], start: Any, jac: Any, args: Any, bounds: Any = None
) -> PythonFunction:
    if start is None:
        raise InputError("a Python function needs a start, such as start=[0, 0].")
    try:
        point = np.atleast_1d(np.asarray(start)).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        point = np.zeros(0)
    if point.ndim != 1 or not point.size or not np.isfinite(point).all():
        raise InputError("the start must be a flat list of finite numbers.")
    if not (jac is None or callable(jac) or isinstance(jac, bool) or str(jac) in _DIFFERENCES):
        raise InputError("jac must be a function that gives the gradient, True or None.")
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    box = None if bounds is None else _box(bounds, len(point))
    return PythonFunction(fun, point.tolist(), None if isinstance(jac, str) else jac, args, box)


def _box(bounds: Any, size: int) -> Interval:
    try:
        if hasattr(bounds, "lb"):
            low, high = bounds.lb, bounds.ub
        else:
            pairs = [(-np.inf if a is None else a, np.inf if b is None else b) for a, b in bounds]
            low, high = zip(*pairs, strict=True)
        low, high = (np.broadcast_to(np.asarray(end, np.float64), size) for end in (low, high))
    except (TypeError, ValueError):
        raise InputError(
            f"bounds must be a Bounds or a (low, high) pair for each of the {size} variable(s)."
        ) from None
    if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
        raise InputError("in bounds, each low must be at most its high.")
    return Interval(low.tolist(), high.tolist())
