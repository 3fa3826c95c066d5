"""Prints a program as JavaScript statements. No name or text of a user's gets into them."""

import math
from collections.abc import Callable

from gradrace.tracing.program import Program

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "and": "&&", "or": "||"}
_COMPARING = {"less": "<", "less_equal": "<=", "equal": "===", "not_equal": "!=="}
_TEMPLATES = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()},
    **{op: f"+({{0}} {sign} {{1}})" for op, sign in _COMPARING.items()},
    "negative": "-{0}",
    "not": "+!{0}",
    "where": "{0} ? {1} : {2}",
    "chain": "{0} * {1} || 0",
    # JavaScript has none, so the page's script gives it.
    "erf": "erf({0})",
}
_RENAMED = {"maximum": "max", "minimum": "min", "power": "pow"}


def printed(
    program: Program, prefix: str, source_of: Callable[[str], str]
) -> tuple[str, dict[str, str]]:
    """Returns a program as JavaScript statements, and the constant that holds each output.

    `source_of` returns the source that reads an input.
    """
    lines: list[str] = []

    def kept(source: str) -> str:
        lines.append(f"const {(name := f'{prefix}{len(lines)}')} = {source};")
        return name

    def operate(op: str, *args: str) -> str:
        call = f"Math.{_RENAMED.get(op, op.replace('arc', 'a'))}({', '.join(args)})"
        return kept(_TEMPLATES[op].format(*args) if op in _TEMPLATES else call)

    def constant(value: float) -> str:
        return (
            f"({value!r})"
            if math.isfinite(value)
            else f"({value!r})".replace("inf", "Infinity").replace("nan", "NaN")
        )

    outputs = program.run(
        {name: kept(source_of(name)) for name in program.inputs}, operate, constant
    )
    return "".join(lines), outputs
