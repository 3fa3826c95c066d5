"""The model file: safetensors, with JSON in its metadata. Loading one runs no code."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from gradrace.models.linear import LinearModel
from gradrace.problems.problem import Array
from gradrace.results.errors import InputError
from gradrace.results.files import replacing
from gradrace.tables.encoding import ColumnEncoding
from gradrace.tables.schema import Schema

FORMAT, VERSION = "gradrace model", 1
_ARRAYS = ("centres", "slopes", "offsets")

Contents = tuple[LinearModel, Schema, dict[str, Any]]


def save_model(path: Path, model: LinearModel, schema: Schema, summary: dict[str, Any]) -> None:
    arrays = {name: np.ascontiguousarray(getattr(model, name), np.float64) for name in _ARRAYS}
    description = {
        "kind": "linear",
        "classes": model.classes,
        "exponential": model.exponential,
        "schema": asdict(schema),
        "summary": summary,
    }
    text = json.dumps(description, allow_nan=False)
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "model": text,
        "sha256": _checksum(text, arrays),
    }
    with replacing(path) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays, metadata))


def load_model(path: Path) -> Contents:
    if not path.is_file():
        raise InputError(f"no such model file: {path}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            _check_format(path, metadata := file.metadata() or {})
            arrays = {name: file.get_tensor(name) for name in _ARRAYS}
        if metadata["sha256"] != _checksum(metadata["model"], arrays):
            raise ValueError
        return _contents(json.loads(metadata["model"]), arrays)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}.") from None
    except (safetensors.SafetensorError, ValueError, TypeError, LookupError, RecursionError):
        raise InputError(
            f"{path} is not a gradrace model, or is cut off or damaged. A model is what "
            "`gradrace fit ... -o FILE` writes."
        ) from None


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise InputError(f"{path} is a safetensors file, but not a gradrace model.")
    if (version := int(metadata["format_version"])) > VERSION:
        raise InputError(
            f"{path} comes from a newer gradrace: its format is version {version}, and this one "
            f"reads up to {VERSION}. Upgrade gradrace."
        )


def _checksum(text: str, arrays: dict[str, Array]) -> str:
    return hashlib.sha256(
        text.encode() + b"".join(arrays[n].tobytes() for n in _ARRAYS)
    ).hexdigest()


def _contents(description: dict[str, Any], arrays: dict[str, Array]) -> Contents:
    stored, classes = description["schema"], description["classes"]
    schema = Schema(**stored | {"columns": [ColumnEncoding(**own) for own in stored["columns"]]})
    outputs, features = arrays["slopes"].shape
    sizes = {features, len(schema.features), sum(len(own.fills) for own in schema.columns)}
    fitting = arrays["centres"].shape == (features,) and arrays["offsets"].shape == (outputs,)
    if len(sizes) > 1 or not fitting or (classes and len(classes) != max(outputs, 2)):
        raise ValueError
    model = LinearModel(**arrays, classes=classes, exponential=description["exponential"])
    return model, schema, dict(description["summary"])
