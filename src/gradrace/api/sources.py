"""Tells a formula from a file, a built-in name and arrays, and makes a problem of each."""

from __future__ import annotations

import difflib
import glob
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gradrace.api.variables import PARAMETERS, box_of, check_inside, names_in, start_of
from gradrace.base.errors import InputError
from gradrace.base.files import FILE_ENDING, is_glob
from gradrace.facts import data as facts
from gradrace.facts.fact import Fact
from gradrace.facts.laboratory import SigmaOfLeftSide
from gradrace.fitting.storage import Storage
from gradrace.notation.parser import parse
from gradrace.options import Options
from gradrace.problems.catalog import FORMULAS, TABLES, BuiltInTable
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.function import Function
from gradrace.problems.python_function import PythonFunction

if TYPE_CHECKING:
    from gradrace.base.arrays import Array
    from gradrace.fitting.curves import CurveData
    from gradrace.fitting.data import Data
    from gradrace.tables.measurements import Measurements
    from gradrace.tracing.intervals import Interval

_PLACING = ("start", "bounds")
_DIFFERENCES = ("2-point", "3-point", "cs")
# These tell a file's name from a formula. A name, perhaps with folders, and no operator but - or /.
_WORDS_ONLY = re.compile(r"[^\W\d][\w./\\-]*")
# Three letters that are no product of x, y and z, or a letter that formulas do not use.
_LONG_WORD = re.compile(r"(?![xyz]+\b)[^\W\d_]{3}|[^\x00-\x7fα-ω]")
# Signs that come with a formula which was copied from a document.
_PASTED = re.compile("[⁰¹²³⁴-⁹₀-₉¼½¾πｘ-ｚ𝑎-𝑧]")
# One letter, or a product such as xy or x1x2.
_VARIABLES_ONLY = re.compile(r"([^\W\d]|[xyz]+|([xyz]_?\d+)+)")


class Typed(str):
    """A formula or a built-in name, which is never taken for a file's."""


def resolve(
    source: Any, options: Options, notes: list[Fact], storage: Storage
) -> Function | Data | CurveData:
    """Returns the function, the data or the data with a formula that the source stands for."""
    if callable(source):
        error = "{flag} does not apply to a Python function."
        options.refuse(error, "formula", "columns", "reading", "model", but=_PLACING)
        function = python_function(source, options.start, options.jac, options.args, options.bounds)
        return _noting_rest(function, notes)
    options.refuse("{flag} does not apply to anything but a Python function.", "function")
    if options.formula is not None:
        return curve_data(source, options, notes, storage)
    if is_data(source, bool(options.about("columns", "reading"))):
        options.refuse("{flag} does not apply to data without --formula.", "formula")
        return storage.as_begun(_data(source, options, notes, storage))
    options.refuse("{flag} does not apply to a formula.", "columns", "reading", "model")
    if built_in := FORMULAS.get(_built_in_name(source)):
        return _formula(built_in.formula, built_in.start, options, notes)
    return _formula(source.strip(), None, options, notes)


def _built_in_name(source: Any) -> str:
    return source.strip().lower().replace("_", "-") if isinstance(source, str) else ""


def is_data(source: Any, has_file_options: bool) -> bool:
    """Returns whether the source names data, and not a formula."""
    if not isinstance(source, str):
        return True
    if isinstance(source, Typed):
        return _built_in_name(source) in TABLES
    if (name := _built_in_name(source)) in FORMULAS and not has_file_options:
        return False
    return name in (*TABLES, "-") or _is_file_name(source.strip(), has_file_options)


def _located(source: Any, options: Options) -> Any:
    """Returns a pair of arrays, a built-in table, a data frame or a path that exists."""
    if isinstance(source, tuple | list) and len(source) == 2:
        options.refuse("{flag} does not apply to arrays.", "columns", "reading")
        return tuple(source)
    if hasattr(source, "columns"):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "the problem must be a formula, a built-in name, a path, a data frame, a function or "
            "a pair (X, y), not {kind}.",
            kind=type(source).__name__,
        )
    # A file may share a built-in's name; naming one of its columns shows which is meant.
    table = TABLES.get(name := _built_in_name(source))
    if isinstance(source, Typed) and not table:
        raise InputError("a fitted formula needs a table. Open one first.")
    if table and (
        isinstance(source, Typed) or not (options.about("columns", "reading") and _exists(source))
    ):
        options.refuse("{flag} does not apply to {table}.", "columns", "reading", table=name)
        return table
    path = source if _exists(source) else os.fspath(source).strip()
    if path != "-" and not (_exists(path) or _matches(os.fspath(path))):
        raise _no_such_file(os.fspath(path))
    return path


def _data(source: Any, options: Options, notes: list[Fact], storage: Storage) -> Data:
    from gradrace.fitting.data import Data
    from gradrace.fitting.examples import array_examples

    if isinstance(source := _located(source, options), BuiltInTable):
        features, targets, columns = source.load()
        examples = array_examples(features, targets, options.weight, options.count)
        examples = replace(examples, columns=(*columns,))
        task = options.task or (None if options.loss else source.task)
        options = replace(options, task=task, scale=options.scale and source.scalable)
    elif isinstance(source, tuple):
        examples = array_examples(source[0], source[1], options.weight, options.count)
    else:
        # Polars takes a while to load, and a formula or an array needs none of it.
        from gradrace.fitting.reading import read_data

        return read_data(source, options, notes, storage)
    return Data(examples, None, options, notes)


def curve_data(source: Any, options: Options, notes: list[Fact], storage: Storage) -> CurveData:
    """Returns the rows that the source stands for, with the formula to fit to them."""
    from gradrace.fitting.curves import CurveData

    return CurveData(*curve_inputs(source, options, notes, storage))


def curve_inputs(
    source: Any, options: Options, notes: list[Fact], storage: Storage
) -> tuple[Measurements, Array, Interval | None, Options]:
    """Returns the rows with their formula, and the start, bounds and options of their fit."""
    from gradrace.fitting.curves import of_arrays
    from gradrace.tables.measurements import read_measurements

    if isinstance(options.formula, list):
        raise InputError("A race takes one --formula. To compare several, use `gradrace fit`.")
    taken = {*_PLACING, "formula", "target", "weight", "count", "loss"}
    taken |= {"nested", "by", "sigma", "derive", "profile"}
    if options.verb == "race":
        taken.add("scale")
    error = "{flag} does not apply to a fit with --formula."
    options.refuse(error, "formula", "columns", "model", but=taken)
    if options.scheduler:
        raise InputError("--scheduler does not apply to a fit with --formula.")
    declared, scalable = [*names_in(options.start), *names_in(options.bounds)], True
    if isinstance(source := _located(source, options), BuiltInTable):
        (features, targets, columns), scalable = source.load(), source.scalable
        rows = of_arrays(features, targets, options, declared, columns)
    elif isinstance(source, tuple):
        rows = of_arrays(source[0], source[1], options, declared)
    else:
        rows = read_measurements(source, options, declared, notes, storage.memory)
    if options.sigma is not None and rows.equation.transforms_target:
        notes.append(SigmaOfLeftSide(side=rows.equation.left))
    names = rows.equation.parameters
    start = start_of(options.start, names, PARAMETERS)
    box = box_of(options.bounds, names, PARAMETERS)
    check_inside(start, box, names)
    return rows, start, box, replace(options, scale=options.scale and scalable)


def _exists(path: str | os.PathLike[str]) -> bool:
    # Unlike Path.exists, this never raises for a text too long to be a file name.
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def _matches(text: str) -> bool:
    """Returns whether the text is a glob that finds something."""
    likely = ("/" in text or FILE_ENDING.search(text)) and is_glob(text)
    return bool(likely) and any(glob.iglob(os.path.expanduser(text), recursive=True))  # noqa: PTH111, PTH207


def _is_file_name(text: str, file_options_given: bool) -> bool:
    """Returns whether the text names a file, even one that is missing."""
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
    if nearest:
        return InputError("no such file: {file}. Did you mean {name}?", file=text, name=nearest[0])
    return InputError("no such file: {file}. `gradrace list` shows the built-in names.", file=text)


def _formula(text: str, usual: Any, options: Options, notes: list[Fact]) -> Function:
    formula, given = parse(text), usual if options.start is None else options.start
    names = list(formula.variables)
    start, box = start_of(given, names), box_of(options.bounds, names)
    if given is None:
        start = np.ones(len(names))
        notes.append(facts.StartsNearOne() if box else facts.StartsAtOne())
    if missing := [name for name, value in zip(names, start, strict=True) if np.isnan(value)]:
        raise InputError("--start lacks a value for {names:list}.", names=missing)
    if options.start is not None:
        check_inside(start, box, names)
    return _noting_rest(FormulaProblem(formula, start.tolist(), options.noise or 0.0, box), notes)


def _noting_rest(function: Function, notes: list[Fact]) -> Function:
    """Returns the function, with a note if its gradient is 0 at the start."""
    if not (function.start_gradient.any() or function.noise or function.box):
        notes.append(facts.FlatAtStart())
    return function


def python_function(
    fun: Callable[..., Any], start: Any, jac: Any, args: Any, bounds: Any = None
) -> PythonFunction:
    """Returns the problem of a function of an array, whose arguments are as in SciPy."""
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
    box = box_of(bounds, [f"x[{place}]" for place in range(len(point))])
    return PythonFunction(fun, point.tolist(), None if isinstance(jac, str) else jac, args, box)
