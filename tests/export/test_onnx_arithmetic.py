"""Recorded arithmetic, run in onnxruntime, against NumPy."""

import numpy as np
import onnxruntime
import pytest

import gradrace
from gradrace.export.arithmetic import compute
from gradrace.export.graph import Graph, Output
from gradrace.notation.vocabulary import FUNCTIONS
from gradrace.tracing.program import Program
from gradrace.tracing.value import Value, variable

SIZES = np.concatenate(
    [np.logspace(-100, 100, 801), np.linspace(0, 8, 801), 1 - 0.1 ** np.arange(15)]
)
POINTS = np.concatenate([SIZES, -SIZES, [np.nan]])
# The runtime's sine is right to 15 decimal places, which are fewer digits near its zeros.
TRIGONOMETRY = {name: {"atol": 1e-15} for name in ("sin", "cos")}
TRIGONOMETRY |= {name: {"rtol": 1e-11, "atol": 1e-15} for name in ("tan", "cot", "sec", "csc")}


def in_onnxruntime(function, *columns):
    names = [f"x{at}" for at in range(len(columns))]
    graph = Graph(names)
    result = compute(graph, function, *(graph.input(name, float) for name in names))
    model = graph.model({"y": Output(result, float, (1,))})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {name: column[:, None] for name, column in zip(names, columns, strict=True)}
    return session.run(None, feed)[0][:, 0]


def in_numpy(function, *columns):
    inputs = {str(at): column for at, column in enumerate(columns)}
    return Program.record({"y": function(*map(variable, inputs))}).run_numpy(inputs)["y"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_of_formulas_keeps_double_precision(name):
    function, rng = FUNCTIONS[name], np.random.default_rng(0)
    special = np.meshgrid(*[[0.0, -0.0, 1, -1, np.nan]] * function.fewest)
    columns = [np.append(rng.permutation(POINTS), each) for each in special]
    np.testing.assert_allclose(
        in_onnxruntime(function.build, *columns),
        in_numpy(function.build, *columns),
        **{"rtol": 1e-14, "atol": 1e-300} | TRIGONOMETRY.get(name, {}),
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * (1 + 1e-9) - x) * 2,
        lambda x: (x / (1 + 1e-9) - x) * 2,
        lambda x: (x * 1e-60 + 1e-50) * 2,
        lambda x: (x * 1e-60 - 1e-50) * 2,
    ],
)
def test_a_constant_near_0_or_1_is_not_optimized_away(function):
    x = np.array([1e9, 3.0])
    np.testing.assert_array_equal(in_onnxruntime(function, x), function(x))


def test_an_unknown_operation_is_refused_by_name():
    with pytest.raises(gradrace.InputError, match="bessel"):
        in_onnxruntime(lambda x: Value("bessel", (x,)), POINTS)
