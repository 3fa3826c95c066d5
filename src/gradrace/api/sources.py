"""Tells a formula from a file, a built-in name and arrays, and makes a problem of each."""

import difflib
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradrace.api.data import data_problem, read_examples
from gradrace.api.formulas import formula_problem
from gradrace.api.options import DataOptions, FileOptions, FormulaOptions, FunctionOptions
from gradrace.api.python_functions import python_function
from gradrace.problems.catalog import FORMULAS, TABLES
from gradrace.problems.problem import Problem
from gradrace.problems.supervised import Examples
from gradrace.results.errors import InputError

_FILE_ENDING = re.compile(
    r"[^.]\.[A-Za-z][A-Za-z0-9]+$|[^\d.]\.[A-Za-z]$|^(\.{0,2}|~)/|^[A-Za-z]:\\"
)
_WORDS_ONLY = re.compile(r"[^\W\d][\w./\\-]*")
_LONG_WORD = re.compile(r"(?![xyz]+\b)[^\W\d_]{3}|[^\x00-\x7fα-ω]")
_PASTED = re.compile("[⁰¹²³⁴-⁹₀-₉¼½¾πｘ-ｚ𝑎-𝑧]")
_VARIABLES_ONLY = re.compile(r"([^\W\d]|[xyz]+|([xyz]_?\d+)+)")


def resolve(
    source: Any,
    formula: FormulaOptions,
    function: FunctionOptions,
    file: FileOptions,
    data: DataOptions,
    seed: int,
    notes: list[str],
) -> Problem:
    if callable(source):
        for options in (replace(formula, start=None), file, data):
            options.refuse_for("a Python function")
        return python_function(source, formula.start, function.jac, function.args)
    function.refuse_for("anything but a Python function")
    if isinstance(source, tuple | list) and len(source) == 2:
        formula.refuse_for("arrays")
        file.refuse_for("arrays")
        return data_problem(Examples.from_arrays(*source), file, data, seed, notes)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "the problem must be a formula, a built-in name, a path, a function or a pair (X, y), "
            f"not {type(source).__name__}."
        )
    text = os.fspath(source).strip()
    name = text.lower().replace("_", "-") if isinstance(source, str) else ""
    # A file may share a built-in's name; naming one of its columns shows which is meant.
    if name in TABLES and not (file.given() and _exists(text)):
        formula.refuse_for(name)
        file.refuse_for(name)
        table = TABLES[name]
        features, targets, columns = table.load()
        examples = replace(Examples.from_arrays(features, targets), columns=tuple(columns))
        task = data.task or (None if data.loss else table.task)
        data = replace(data, task=task, scale=data.scale if table.scalable else False)
        return data_problem(examples, file, data, seed, notes)
    if name in FORMULAS and not file.given():
        built_in = FORMULAS[name]
        text = built_in.formula
        formula = replace(formula, start=built_in.start) if formula.start is None else formula
    elif not isinstance(source, str) or _is_file_name(text, bool(file.given())):
        if not _exists(source):
            raise _no_such_file(text)
        formula.refuse_for("a data file")
        return data_problem(read_examples(Path(source), file, notes), file, data, seed, notes)
    file.refuse_for("a formula")
    data.refuse_for("a formula")
    return formula_problem(text, formula, notes)


def _exists(path: str | os.PathLike[str]) -> bool:
    # Unlike Path.exists, this never raises for a text too long to be a file name.
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def _is_file_name(text: str, file_options_given: bool) -> bool:
    """Whether the text names a file, even one that is missing."""
    if _VARIABLES_ONLY.fullmatch(text):
        return file_options_given
    if _exists(text) or _FILE_ENDING.search(text):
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
