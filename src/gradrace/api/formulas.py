"""A formula and its options into a problem."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gradrace.api.options import FormulaOptions
from gradrace.base.checks import Range, to_number
from gradrace.base.errors import InputError, suggest
from gradrace.notation.parser import parse
from gradrace.notation.tokens import canonical
from gradrace.problems.formula import FormulaProblem

_MOST_NAMES_SHOWN = 8


def formula_problem(text: str, options: FormulaOptions, notes: list[str]) -> FormulaProblem:
    formula = parse(text)
    names = list(formula.variables)
    noise = to_number("--noise", options.noise or 0.0)
    Range(0).check("--noise", noise)
    if options.start is None:
        notes.append("No --start was given, so every variable starts at 1.")
    start = [1.0] * len(names) if options.start is None else _start(options.start, names)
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
    listed = given.tolist() if hasattr(given, "tolist") else given
    values = list(listed) if isinstance(listed, Iterable) else [listed]
    if len(values) != len(names):
        shown = ", ".join(names[:_MOST_NAMES_SHOWN]) + (
            ", ..." if names[_MOST_NAMES_SHOWN:] else ""
        )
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
