"""Tells a formula from a file, a built-in name and arrays, and makes a problem of each."""

import difflib
import glob
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradrace.api.formulas import formula_problem
from gradrace.api.options import DataOptions, FileOptions, FormulaOptions, FunctionOptions
from gradrace.api.python_functions import python_function
from gradrace.api.site import Site
from gradrace.base.errors import InputError
from gradrace.base.files import FILE_ENDING, is_glob
from gradrace.fitting.data import Data
from gradrace.fitting.examples import array_examples
from gradrace.problems.catalog import FORMULAS, TABLES
from gradrace.problems.problem import Problem

_WORDS_ONLY = re.compile(r"[^\W\d][\w./\\-]*")
_LONG_WORD = re.compile(r"(?![xyz]+\b)[^\W\d_]{3}|[^\x00-\x7fα-ω]")
_PASTED = re.compile("[⁰¹²³⁴-⁹₀-₉¼½¾πｘ-ｚ𝑎-𝑧]")
_VARIABLES_ONLY = re.compile(r"([^\W\d]|[xyz]+|([xyz]_?\d+)+)")


def resolve(
    source: Any, options: Mapping[str, Any], seed: int, notes: list[str], site: Site
) -> Problem | Data:
    formula, function = FormulaOptions.picked(options), FunctionOptions.picked(options)
    file, data = FileOptions.picked(options), DataOptions.picked(options)
    if isinstance(share := data.validation, int | float) and not (share or _is_data(source, file)):
        data = replace(data, validation=None)
    if callable(source):
        for group in (replace(formula, start=None), file, data):
            group.refuse_for("a Python function")
        return python_function(source, formula.start, function.jac, function.args)
    function.refuse_for("anything but a Python function")
    if _is_data(source, file):
        formula.refuse_for("data")
        return _data(source, file, data, seed, notes, site)
    file.refuse_for("a formula")
    data.refuse_for("a formula")
    if built_in := FORMULAS.get(_built_in_name(source)):
        formula = replace(formula, start=built_in.start) if formula.start is None else formula
    return formula_problem(built_in.formula if built_in else source.strip(), formula, notes)


def _built_in_name(source: Any) -> str:
    return source.strip().lower().replace("_", "-") if isinstance(source, str) else ""


def _is_data(source: Any, file: FileOptions) -> bool:
    if not isinstance(source, str):
        return not callable(source)
    if _built_in_name(source) in FORMULAS and not file.given():
        return False
    return _built_in_name(source) in (*TABLES, "-") or _is_file_name(
        source.strip(), bool(file.given())
    )


def _data(
    source: Any, file: FileOptions, data: DataOptions, seed: int, notes: list[str], site: Site
) -> Data:
    if isinstance(source, tuple | list) and len(source) == 2:
        file.refuse_for("arrays")
        return Data(
            array_examples(source[0], source[1], data.weight),
            None,
            file,
            data,
            seed,
            notes,
            old_defaults=site.old_defaults,
        )
    if hasattr(source, "columns"):
        return _read(source, file, data, seed, notes, site)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "the problem must be a formula, a built-in name, a path, a data frame, a function or "
            f"a pair (X, y), not {type(source).__name__}."
        )
    # A file may share a built-in's name; naming one of its columns shows which is meant.
    if (table := TABLES.get(name := _built_in_name(source))) and not (
        file.given() and _exists(source)
    ):
        file.refuse_for(name)
        features, targets, columns = table.load()
        examples = replace(array_examples(features, targets, data.weight), columns=tuple(columns))
        task = data.task or (None if data.loss else table.task)
        data = replace(data, task=task, scale=data.scale if table.scalable else False)
        return Data(examples, None, file, data, seed, notes, old_defaults=site.old_defaults)
    path = source if _exists(source) else os.fspath(source).strip()
    if path != "-" and not (_exists(path) or _matches(os.fspath(path))):
        raise _no_such_file(os.fspath(path))
    return _read(path, file, data, seed, notes, site)


def _read(
    source: Any, file: FileOptions, data: DataOptions, seed: int, notes: list[str], site: Site
) -> Data:
    from gradrace.fitting.reading import read_table
    from gradrace.fitting.streamed import StreamedData
    from gradrace.tables.stream import Stream

    table = read_table(source, file, data, notes, site)
    if table.declares_classes and not (data.task or data.loss):
        data = replace(data, task="classification")
    if isinstance(table, Stream):
        return StreamedData(
            None, None, file, data, seed, notes, table, site, old_defaults=site.old_defaults
        )
    return Data(None, table, file, data, seed, notes, old_defaults=site.old_defaults)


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
