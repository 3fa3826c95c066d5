"""Saves and loads model files. Its migrations are all that knows of earlier formats."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from gradrace.base.arrays import MOST_COLUMNS, Array, Numbered
from gradrace.base.errors import InputError
from gradrace.base.stored import Format, within
from gradrace.models.blend import Blend, Ensemble
from gradrace.models.curve import FittedCurve
from gradrace.models.grouped import SeparateCurves
from gradrace.models.intervals import Intervals
from gradrace.models.outline import Outline
from gradrace.models.predictor import Predictor
from gradrace.notation.equation import parse_equation
from gradrace.notation.groups import with_levels
from gradrace.rows.bins import Bins
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.schema import Schema
from gradrace.tables.weighting import Weighting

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


def _from_4(description: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Version 4 had no blends, and no limits on a linear model's features."""
    if description.get("kind") != "formula":
        description["summary"].setdefault("model", description.get("kind", "linear"))


MODEL = Format(
    "model",
    "{path} is not a gradrace model, or is cut off or damaged. A model is what "
    "`gradrace fit ... -o FILE` writes.",
    "{path} is a safetensors file, but not a gradrace model.",
    (_from_1, _from_2, _from_3, _from_4),
    last_in_header=2,
    first=_ARRAYS,
)

Contents = tuple[Predictor | Blend | FittedCurve, Schema, dict[str, Any]]


def save_model(
    path: Path, model: Predictor | Blend | FittedCurve, schema: Schema, summary: dict[str, Any]
) -> None:
    """Writes the model with what it remembers of its table, and the summary of its fit."""
    if isinstance(model, FittedCurve):
        description, arrays = _describe_curve(model)
    elif isinstance(model, Blend):
        description, arrays = describe_blend(model)
    else:
        description, arrays = _describe_predictor(model)
    stored = _fields_of(schema) | {"columns": list(map(_fields_of, schema.columns))}
    if numbered := schema.numbered:
        stored["numbered"] = {"width": int(numbered.width), "base": numbered.base}
        if numbered.places is not None:
            arrays["places"] = numbered.places
    MODEL.write(path, description | {"schema": stored, "summary": summary}, arrays)


def _describe_curve(model: FittedCurve) -> tuple[dict[str, Any], dict[str, Array]]:
    """Returns a fitted formula's description and arrays. The formula is stored as text."""
    equation = model.equation
    description = {
        "kind": "formula",
        "formula": equation.text,
        "parameters": equation.parameters,
        "noise": model.noise,
        "freedom": model.freedom,
        "mean_weight": model.mean_weight,
    }
    if weighting := model.weighting:
        text, columns = weighting.expression.text, weighting.columns
        description["weighting"] = {
            "text": text,
            "columns": columns,
            "is_sigma": weighting.is_sigma,
        }
    if model.outline:
        description["outline"] = _fields_of(model.outline)
    arrays = {name: getattr(model, name) for name in ("values", "spread", *_SCATTERS)}
    if isinstance(model, SeparateCurves):
        description |= {"by": equation.columns[-1], "parameters": model.equation.base.parameters}
        arrays |= {f"groups.{name}": array for name, array in model.to_store().items()}
    return description, arrays


def _describe_predictor(model: Predictor) -> tuple[dict[str, Any], dict[str, Array]]:
    """Returns the description and the arrays of a linear model or a network."""
    arrays = {name: np.asarray(getattr(model, name), np.float64) for name in _ARRAYS}
    arrays |= {f"layer{at}": layer for at, layer in enumerate(model.layers)}
    if model.limits is not None:
        arrays["limits"] = model.limits
    if intervals := model.intervals:
        parts = _fields_of(intervals).items()
        arrays |= {
            f"intervals.{name}": np.asarray(part) for name, part in parts if part is not None
        }
    kind = "network" if model.layers else "linear"
    return {"kind": kind, "classes": model.classes, "exponential": model.exponential}, arrays


def describe_blend(model: Blend) -> tuple[dict[str, Any], dict[str, Array]]:
    """Returns a blend's description and arrays, which include those of its linear model."""
    description, arrays = _describe_predictor(replace(model.linear, intervals=model.intervals))
    ensembles = list(map(_fields_of, model.ensembles))
    own = {f"members{at}": ensemble.pop("members") for at, ensemble in enumerate(ensembles)}
    own |= {"weights": model.weights, "biases": model.biases, **_fields_of(model.bins)}
    arrays |= {f"blend.{name}": array for name, array in own.items()}
    return description | {"kind": "blend", "ensembles": ensembles}, arrays


def load_model(path: Path) -> Contents:
    if not path.is_file():
        raise InputError("no such model file: {path}", path=path)
    return MODEL.read(path, _read_contents)


def _fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _read_contents(description: dict[str, Any], arrays: dict[str, Array]) -> Contents:
    """Builds the model from the current format, and raises ValueError if its parts disagree."""
    schema = _read_schema(description["schema"], arrays)
    kind, summary = description.get("kind"), dict(description["summary"])
    if kind == "formula":
        return _read_curve(description, arrays, schema), schema, summary
    model = (
        read_blend(description, arrays) if kind == "blend" else _read_predictor(description, arrays)
    )
    if not _fits_schema(model.linear if isinstance(model, Blend) else model, schema):
        raise ValueError
    return model, schema, summary


def _read_schema(stored: dict[str, Any], arrays: dict[str, Array]) -> Schema:
    stored["columns"] = [ColumnEncoding(**column) for column in stored["columns"]]
    if numbered := stored["numbered"]:
        places = arrays.pop("places", None)
        if places is not None and places.ndim != 1:
            raise ValueError
        stored["numbered"] = Numbered(**numbered, places=places)
    return Schema(**stored)


def _read_curve(
    description: dict[str, Any], arrays: dict[str, Array], schema: Schema
) -> FittedCurve:
    names, parameters = [column.name for column in schema.columns], description["parameters"]
    levels = {column.name: column.parts for column in schema.columns if column.kind == "category"}
    known = list(dict.fromkeys([*names, schema.target]))
    declared = [name.partition("[")[0] for name in parameters]
    equation = with_levels(parse_equation(description["formula"], known, None, declared), levels)
    by, size = description.get("by"), len(parameters)
    if by is not None:
        names, size = names[:-1], size * len(levels[by])
    values, spread = arrays["values"], arrays["spread"]
    is_same = [*equation.parameters] == parameters and [*equation.columns] == names
    if not (is_same and values.shape == spread.shape[:-1] == (size,)):
        raise ValueError
    noise, freedom = float(description["noise"]), int(description["freedom"])
    mean_weight, scatters = float(description["mean_weight"]), [arrays[name] for name in _SCATTERS]
    if not all(each.ndim == 1 and len(each) for each in scatters):
        raise ValueError
    model = FittedCurve(
        equation, values, spread, noise, freedom, mean_weight, scatters[0], scatters[1]
    )
    if stored := description.get("weighting"):
        model = replace(model, weighting=Weighting.parsed(**stored))
    if stored := description.get("outline"):
        model = replace(model, outline=Outline(**stored).checked(equation.width))
    if by is not None:
        return SeparateCurves.from_stored(model, by, levels[by], within(arrays, "groups."))
    return model


def _read_predictor(description: dict[str, Any], arrays: dict[str, Array]) -> Predictor:
    centres, slopes, offsets = (arrays.pop(name) for name in _ARRAYS)
    intervals, limits = _read_intervals(arrays), arrays.pop("limits", None)
    # Only the layers are left.
    layers = tuple(arrays[f"layer{at}"] for at in range(len(arrays)))
    classes, exponential = description["classes"], description["exponential"]
    model = Predictor(centres, slopes, offsets, classes, exponential, layers, intervals, limits)
    if not (_layers_fit_together(model) and (limits is None or limits.shape == (2, len(centres)))):
        raise ValueError
    return model


def read_blend(description: dict[str, Any], arrays: dict[str, Array]) -> Blend:
    """Returns the blend that `describe_blend` gave these for, or raises ValueError."""
    own = within(arrays, "blend.")
    others = {name: array for name, array in arrays.items() if not name.startswith("blend.")}
    linear = _read_predictor(description, others)
    ensembles = [
        Ensemble(**stored | {"widths": tuple(stored["widths"]), "members": own[f"members{at}"]})
        for at, stored in enumerate(description["ensembles"])
    ]
    bins = Bins(**{field.name: own[field.name] for field in fields(Bins)})
    plain = replace(linear, intervals=None)
    model = Blend(bins, ensembles, plain, own["weights"], own["biases"], linear.intervals)
    if not model.is_sound():
        raise ValueError
    return model


def _read_intervals(arrays: dict[str, Array]) -> Intervals | None:
    """Takes the arrays of the prediction intervals out of `arrays`, if it has any."""
    parts: dict[str, Any] = {}
    for name in [name for name in arrays if name.startswith("intervals.")]:
        array = arrays.pop(name)
        parts[name.removeprefix("intervals.")] = array if array.ndim else float(array)
    return Intervals(**parts) if parts else None


def _fits_schema(model: Predictor, schema: Schema) -> bool:
    _, features = model.slopes.shape
    return (
        features == len(schema.features)
        and all(column.width == len(column.buckets or column.fills) for column in schema.columns)
        and (not schema.numbered or schema.numbered.width <= MOST_COLUMNS)
    )


def _layers_fit_together(model: Predictor) -> bool:
    """Returns whether each layer takes what the one before gives, and the last suits the target."""
    outputs, features = model.slopes.shape
    if model.centres.shape != (features,) or model.offsets.shape != (outputs,):
        return False
    for layer in model.layers:
        inputs, following = layer.shape
        # A layer has one more row, for its biases.
        if inputs != outputs + 1:
            return False
        outputs = following
    return len(model.classes) == max(outputs, 2) if model.classes else outputs == 1
