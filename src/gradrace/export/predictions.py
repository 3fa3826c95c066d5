"""A whole model as ONNX: from its columns to its predictions, with its metadata."""

import json
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.export.features import features_of, input_names
from gradrace.export.formulas import formula_values
from gradrace.export.graph import Graph, Output
from gradrace.export.scores import blend_scores, predictor_scores
from gradrace.models.blend import Blend
from gradrace.models.curve import FittedCurve
from gradrace.models.grouped import SeparateCurves
from gradrace.models.predictor import Predictor
from gradrace.tables.schema import Schema


def as_onnx(numbers: object, schema: Schema) -> onnx.ModelProto:
    """Returns the model in ONNX's form, or raises InputError for one that has none."""
    graph = Graph(_checked_names(schema))
    metadata = {"target": schema.target}
    # A subclass may predict in another way, so only these very classes are taken.
    if type(numbers) is FittedCurve or type(numbers) is SeparateCurves:
        outputs = {"prediction": Output(formula_values(graph, numbers, schema), float)}
        metadata["formula"] = numbers.equation.text
    elif type(numbers) is Predictor or type(numbers) is Blend:
        outputs = _predictions(graph, numbers, schema)
        if numbers.classes:
            metadata["classes"] = json.dumps(list(numbers.classes), ensure_ascii=False)
    else:
        raise InputError("This kind of model cannot be exported to ONNX.")
    model = graph.model(outputs)
    model.producer_name, model.producer_version = "gradrace", version("gradrace")
    onnx.helper.set_model_props(model, metadata)
    return model


def _checked_names(schema: Schema) -> list[str]:
    names = input_names(schema)
    for name, count in Counter(names).items():
        if not name or count > 1:
            raise InputError(
                "In ONNX, each column needs a name of its own, and {name:quoted} is none. "
                "Rename the column, and fit the model again.",
                name=name,
            )
    return names


def _predictions(graph: Graph, model: Predictor | Blend, schema: Schema) -> dict[str, Output]:
    features = features_of(graph, schema)
    if isinstance(model, Blend):
        scores, width = blend_scores(graph, model, features), len(model.biases)
    else:
        scores = predictor_scores(graph, model, features)
        width = (model.layers[-1][-1] if model.layers else model.offsets).size
    if not model.classes:
        values = graph.node("Exp", scores) if model.exponential else scores
        return {"prediction": Output(graph.columns(values, 0), float)}
    if width == 1:
        # A single score is the log-odds of the second class.
        scores = graph.node("Mul", scores, np.array([0.0, 1.0]))
    probabilities, labels = graph.node("Softmax", scores), _labels(model.classes)
    likeliest = graph.node("ArgMax", probabilities, axis=1, keepdims=0)
    return {
        "prediction": Output(graph.node("Gather", labels, likeliest), labels.dtype),
        "probabilities": Output(probabilities, float, (len(labels),)),
    }


def _labels(classes: Sequence[Any]) -> Array:
    """Returns the classes as numbers or truth values where those hold them, and else as text."""
    labels = np.array(classes)
    if labels.dtype.kind in "biuf" and labels.tolist() == list(classes):
        return labels
    return np.array(list(map(str, classes)), object)
