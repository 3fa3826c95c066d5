"""The model file."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from gradrace.base.arrays import MOST_COLUMNS, Array, Numbered
from gradrace.base.errors import InputError
from gradrace.base.stored import Format
from gradrace.models.curve import FittedCurve
from gradrace.models.intervals import Intervals
from gradrace.models.predictor import Predictor
from gradrace.notation.equation import parse_equation
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.schema import Schema

_ARRAYS = ("centres", "slopes", "offsets")
_SCATTERS = ("scatters", "mixed_scatters")


def _from_1(description: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Version 1 held linear models on tables alone."""
    description["schema"].setdefault("numbered", None)


def _from_2(description: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Version 2 kept lines from around the header, and had no checksum over its arrays' types."""
    description["schema"].pop("captions", None)
    for name, array in arrays.items():
        if array.dtype not in ((np.int32, np.int64) if name == "places" else (np.float64,)):
            raise ValueError


def _from_3(description: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Version 3 gave every row the same interval, whatever its weight."""
    if description.get("kind") == "formula":
        description["mean_weight"] = 1.0
        arrays |= {name: np.ones(1) for name in _SCATTERS}


MODEL = Format(
    "model",
    "{path} is not a gradrace model, or is cut off or damaged. A model is what "
    "`gradrace fit ... -o FILE` writes.",
    "{path} is a safetensors file, but not a gradrace model.",
    (_from_1, _from_2, _from_3),
    last_in_header=2,
    first=_ARRAYS,
)

Contents = tuple[Predictor | FittedCurve, Schema, dict[str, Any]]


def save_model(
    path: Path, model: Predictor | FittedCurve, schema: Schema, summary: dict[str, Any]
) -> None:
    description, arrays = _of_curve(model) if isinstance(model, FittedCurve) else _of_layers(model)
    stored = _plain(schema) | {"columns": list(map(_plain, schema.columns))}
    if numbered := schema.numbered:
        stored["numbered"] = {"width": int(numbered.width), "base": numbered.base}
        arrays |= {} if numbered.places is None else {"places": numbered.places}
    MODEL.write(path, description | {"schema": stored, "summary": summary}, arrays)


def _of_curve(model: FittedCurve) -> tuple[dict[str, Any], dict[str, Array]]:
    """The formula is text, which is parsed again."""
    equation = model.equation
    description = {
        "kind": "formula",
        "formula": equation.text,
        "parameters": equation.parameters,
        "noise": model.noise,
        "freedom": model.freedom,
        "mean_weight": model.mean_weight,
    }
    return description, {name: getattr(model, name) for name in ("values", "spread", *_SCATTERS)}


def _of_layers(model: Predictor) -> tuple[dict[str, Any], dict[str, Array]]:
    arrays = {name: np.asarray(getattr(model, name), np.float64) for name in _ARRAYS}
    arrays |= {f"layer{at}": layer for at, layer in enumerate(model.layers)}
    if intervals := model.intervals:
        parts = _plain(intervals).items()
        arrays |= {
            f"intervals.{name}": np.asarray(part) for name, part in parts if part is not None
        }
    kind = "network" if model.layers else "linear"
    return {"kind": kind, "classes": model.classes, "exponential": model.exponential}, arrays


def load_model(path: Path) -> Contents:
    if not path.is_file():
        raise InputError(f"no such model file: {path}")
    return MODEL.read(path, _contents)


def _plain(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _contents(description: dict[str, Any], arrays: dict[str, Array]) -> Contents:
    stored = description["schema"]
    stored["columns"] = [ColumnEncoding(**column) for column in stored["columns"]]
    if numbered := stored["numbered"]:
        if (places := arrays.pop("places", None)) is not None and places.ndim != 1:
            raise ValueError
        stored["numbered"] = Numbered(**numbered, places=places)
    schema, read = Schema(**stored), _curve if description.get("kind") == "formula" else _layers
    return read(description, arrays, schema), schema, dict(description["summary"])


def _curve(description: dict[str, Any], arrays: dict[str, Array], schema: Schema) -> FittedCurve:
    names, parameters = [column.name for column in schema.columns], description["parameters"]
    equation = parse_equation(description["formula"], [*names, schema.target], None, parameters)
    values, spread = arrays["values"], arrays["spread"]
    is_same = [*equation.parameters] == parameters and [*equation.columns] == names
    if not (is_same and values.shape == spread.shape[:-1] == (len(parameters),)):
        raise ValueError
    noise, freedom = float(description["noise"]), int(description["freedom"])
    mean_weight, scatters = float(description["mean_weight"]), [arrays[name] for name in _SCATTERS]
    if not all(each.ndim == 1 and len(each) for each in scatters):
        raise ValueError
    return FittedCurve(equation, values, spread, noise, freedom, mean_weight, *scatters)


def _layers(description: dict[str, Any], arrays: dict[str, Array], schema: Schema) -> Predictor:
    classes, first = description["classes"], [arrays.pop(name) for name in _ARRAYS]
    parts: dict[str, Any] = {
        name.removeprefix("intervals."): array if (array := arrays.pop(name)).ndim else float(array)
        for name in list(arrays)
        if name.startswith("intervals.")
    }
    layers = tuple(arrays[f"layer{at}"] for at in range(len(arrays)))
    model = Predictor(
        first[0],
        first[1],
        first[2],
        classes,
        description["exponential"],
        layers,
        Intervals(**parts) if parts else None,
    )
    outputs, features = model.slopes.shape
    sound = [
        features == len(schema.features),
        model.centres.shape == (features,) and model.offsets.shape == (outputs,),
        all(column.width == len(column.buckets or column.fills) for column in schema.columns),
        not schema.numbered or schema.numbered.width <= MOST_COLUMNS,
    ]
    for layer in layers:
        inputs, following = layer.shape
        sound, outputs = [*sound, inputs == outputs + 1], following
    if not all(sound) or (len(classes) != max(outputs, 2) if classes else outputs != 1):
        raise ValueError
    return model
