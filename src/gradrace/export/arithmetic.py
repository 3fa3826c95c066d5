"""Translates recorded arithmetic into ONNX nodes that work on doubles."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from gradrace.base.errors import InputError
from gradrace.export.elementary import BUILT_FUNCTIONS
from gradrace.export.graph import Graph, Tensor
from gradrace.tracing.program import Program
from gradrace.tracing.value import NUMPY_OPS, Value, variable

# These have had a kernel for doubles in onnxruntime for years.
_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "negative": "Neg",
    "less": "Less",
    "less_equal": "LessOrEqual",
    **{
        name: name.capitalize()
        for name in ("abs", "floor", "ceil", "sqrt", "exp", "log", "sin", "tanh")
    },
    **{name: name.capitalize() for name in ("equal", "and", "or", "not", "where")},
}


def translate(graph: Graph, program: Program, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Adds a program to the graph, and returns its outputs. Inputs broadcast as in NumPy."""
    return program.run(inputs, partial(_operate, graph), np.float64)


def compute(graph: Graph, function: Callable[..., Value], *arguments: Any) -> Tensor:
    """Adds the arithmetic that a function does to its arguments, and returns its result."""
    inputs = {str(at): argument for at, argument in enumerate(arguments)}
    program = Program.record({"result": function(*map(variable, inputs))})
    return translate(graph, program, inputs)["result"]


def _operate(graph: Graph, op: str, *args: Any) -> Any:
    if op in NUMPY_OPS and not any(isinstance(arg, str) for arg in args):
        with np.errstate(all="ignore"):
            return NUMPY_OPS[op](*args)
    if op in _OPERATORS:
        return graph.node(_OPERATORS[op], *args)
    if op == "not_equal":
        return graph.node("Not", graph.node("Equal", *args))
    if op in BUILT_FUNCTIONS:
        return compute(graph, BUILT_FUNCTIONS[op], *args)
    raise InputError("The model uses {operation}, which cannot be exported to ONNX.", operation=op)
