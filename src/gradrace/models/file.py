"""The model file."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from gradrace.base.arrays import MOST_COLUMNS, Array, Numbered
from gradrace.base.errors import InputError
from gradrace.base.stored import Format
from gradrace.models.intervals import Intervals
from gradrace.models.predictor import Predictor
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.schema import Schema

_ARRAYS = ("centres", "slopes", "offsets")


def _from_1(description: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Version 1 held linear models on tables alone."""
    description["schema"].setdefault("numbered", None)


def _from_2(description: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Version 2 kept lines from around the header, and had no checksum over its arrays' types."""
    description["schema"].pop("captions", None)
    for name, array in arrays.items():
        if array.dtype not in ((np.int32, np.int64) if name == "places" else (np.float64,)):
            raise ValueError


MODEL = Format(
    "model",
    "what `gradrace fit ... -o FILE` writes",
    (_from_1, _from_2),
    last_in_header=2,
    first=_ARRAYS,
)

Contents = tuple[Predictor, Schema, dict[str, Any]]


def save_model(path: Path, model: Predictor, schema: Schema, summary: dict[str, Any]) -> None:
    arrays = {name: np.asarray(getattr(model, name), np.float64) for name in _ARRAYS}
    arrays |= {f"layer{at}": layer for at, layer in enumerate(model.layers)}
    stored = _plain(schema) | {"columns": list(map(_plain, schema.columns))}
    if numbered := schema.numbered:
        stored["numbered"] = {"width": int(numbered.width), "base": numbered.base}
        arrays |= {} if numbered.places is None else {"places": numbered.places}
    description = {
        "kind": "network" if model.layers else "linear",
        "classes": model.classes,
        "exponential": model.exponential,
        "schema": stored,
        "summary": summary,
    }
    if intervals := model.intervals:
        parts = _plain(intervals).items()
        arrays |= {
            f"intervals.{name}": np.asarray(part) for name, part in parts if part is not None
        }
    MODEL.write(path, description, arrays)


def load_model(path: Path) -> Contents:
    if not path.is_file():
        raise InputError(f"no such model file: {path}")
    return MODEL.read(path, _contents)


def _plain(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _contents(description: dict[str, Any], arrays: dict[str, Array]) -> Contents:
    stored, classes = description["schema"], description["classes"]
    stored["columns"] = [ColumnEncoding(**column) for column in stored["columns"]]
    if numbered := stored["numbered"]:
        if (places := arrays.pop("places", None)) is not None and places.ndim != 1:
            raise ValueError
        stored["numbered"] = Numbered(**numbered, places=places)
    schema, first = Schema(**stored), [arrays.pop(name) for name in _ARRAYS]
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
        not numbered or numbered["width"] <= MOST_COLUMNS,
    ]
    for layer in layers:
        inputs, following = layer.shape
        sound, outputs = [*sound, inputs == outputs + 1], following
    if not all(sound) or (len(classes) != max(outputs, 2) if classes else outputs != 1):
        raise ValueError
    return model, schema, dict(description["summary"])
