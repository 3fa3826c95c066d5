"""Collects the nodes of an ONNX graph, and makes a model of them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError

# The name of a value that depends on the rows, or a constant.
Tensor = str | Array

# A graph asks for the oldest set of operators that serves it, so that old runtimes load it.
_USUAL_OPSET = 13
_OPSET_OF = {"RegexFullMatch": 20, "StringConcat": 20, "StringSplit": 20}
_ML_DOMAIN, _ML_OPSET = "ai.onnx.ml", 2
_ROWS = "rows"
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


class Output(NamedTuple):
    """A result of the graph. Its `shape` is that of one row."""

    tensor: Tensor
    dtype: Any
    shape: tuple[int, ...] = ()


class Graph:
    """A graph that is being built. Its own names never equal the names of its inputs."""

    def __init__(self, input_names: Collection[str]) -> None:
        self._input_names = frozenset(input_names)
        self._free_names = (name for at in count() if (name := f"t{at}") not in self._input_names)
        self._inputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, Array] = {}
        self._names_of_scalars: dict[str, str] = {}

    def input(self, name: str, dtype: Any, width: int = 1) -> Tensor:
        """Declares an input of the shape (rows, width), and returns it."""
        self._inputs.append(_declared(name, dtype, (width,)))
        return name

    def node(self, op: str, *inputs: Any, **attributes: Any) -> Tensor:
        """Adds an operator, and returns its result. An input that is no name is a constant."""
        return self.node_with_results(1, op, *inputs, **attributes)[0]

    def node_with_results(
        self, results: int, op: str, *inputs: Any, **attributes: Any
    ) -> list[str]:
        """Adds an operator that has so many results, and returns them."""
        if op in _ARITHMETIC:
            left, right = inputs
            inputs = self._kept_exact(left, right), self._kept_exact(right, left)
        names, outputs = (
            map(self.constant, inputs),
            [next(self._free_names) for _ in range(results)],
        )
        self._nodes.append(helper.make_node(op, list(names), outputs, **attributes))
        return outputs

    def constant(self, value: Any) -> str:
        """Returns a name for a constant, so that nodes can share it. A name stays as it is."""
        if isinstance(value, str):
            return value
        array, name = np.asarray(value), next(self._free_names)
        if not array.ndim:
            name = self._names_of_scalars.setdefault(f"{array.dtype} {array.item()!r}", name)
        self._constants[name] = array
        return name

    def look_up(self, texts: Tensor, table: Mapping[str, int], default: int) -> Tensor:
        """Returns the whole number that the table has for each text."""
        return self.node(
            "LabelEncoder",
            texts,
            domain=_ML_DOMAIN,
            keys_strings=list(table),
            values_int64s=list(table.values()),
            default_int64=default,
        )

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        """Returns the tensor in another type."""
        return self.node("Cast", tensor, to=_element_type(dtype))

    def columns(self, matrix: Tensor, places: Any) -> Tensor:
        """Returns some columns of a matrix. One place that is no list gives a vector."""
        return self.node("Gather", matrix, np.asarray(places, np.int64), axis=1)

    def side_by_side(self, matrices: Sequence[Tensor]) -> Tensor:
        """Returns one matrix with the columns of all these."""
        return self.node("Concat", *matrices, axis=1) if matrices[1:] else matrices[0]

    def model(self, outputs: Mapping[str, Output]) -> onnx.ModelProto:
        """Returns the model with these outputs, and without the nodes that they do not need."""
        declared = []
        for name, (tensor, dtype, shape) in outputs.items():
            # ONNX has one set of names for inputs and outputs, and a column keeps its own.
            while name in self._input_names:
                name += "_"
            self._nodes.append(helper.make_node("Identity", [self.constant(tensor)], [name]))
            declared.append(_declared(name, dtype, shape))
        nodes, constants = self._needed({output.name for output in declared})
        size = sum(node.ByteSize() for node in nodes) + sum(c.nbytes for c in constants.values())
        if size > onnx.checker.MAXIMUM_PROTOBUF:
            raise InputError("The model is larger than the 2 GB that an ONNX file can hold.")
        initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
        graph = helper.make_graph(nodes, "gradrace", self._inputs, declared, initializers)
        return helper.make_model_gen_version(graph, opset_imports=_opsets(nodes))

    def _kept_exact(self, operand: Any, other: Any) -> Any:
        """Returns the operand, in a form that onnxruntime cannot mistake for 0 or 1.

        Its optimizer rounds a lone constant to single precision before it drops x + 0 and x * 1.
        A constant that is spread over the rows is out of its sight.
        """
        if isinstance(operand, str) or np.size(operand) != 1:
            return operand
        with np.errstate(all="ignore"):
            is_mistaken = np.float32(operand) in (0, 1) and operand not in (0, 1)
        return self.node("Expand", operand, self.node("Shape", other)) if is_mistaken else operand

    def _needed(self, names: set[str]) -> tuple[list[onnx.NodeProto], dict[str, Array]]:
        """Returns the nodes and the constants that lead to these tensors."""
        nodes = []
        for node in reversed(self._nodes):
            if not names.isdisjoint(node.output):
                names.update(node.input)
                nodes.append(node)
        return nodes[::-1], {name: c for name, c in self._constants.items() if name in names}


def text(value: str) -> Array:
    """Returns a text as a constant, since a plain string would be a tensor's name."""
    return np.array(value, object)


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(object if dtype is str else dtype))


def _declared(name: str, dtype: Any, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(dtype), [_ROWS, *shape])


def _opsets(nodes: Sequence[onnx.NodeProto]) -> list[onnx.OperatorSetIdProto]:
    opsets = {"": max(_OPSET_OF.get(node.op_type, _USUAL_OPSET) for node in nodes)}
    if any(node.domain == _ML_DOMAIN for node in nodes):
        opsets[_ML_DOMAIN] = _ML_OPSET
    return [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
