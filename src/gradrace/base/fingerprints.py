"""Checksums of a user's objects by their contents, which are the same in every process."""

import hashlib
import json
import numbers
import os
from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from gradrace.base.arrays import is_sparse

_DEEPEST = 30


def digest(*values: Any) -> str:
    """Returns a short checksum of values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:12]


def fingerprint(value: Any, within: tuple[int, ...] = ()) -> str:
    """Returns a checksum of an object's contents, or of its class's name if that is unknown.

    `within` holds the ids of the objects around it, so that a circle ends.
    """
    if id(value) in within or len(within) > _DEEPEST:
        return ""
    inner = partial(fingerprint, within=(*within, id(value)))
    if value is None or isinstance(value, str | bytes | numbers.Number | range | os.PathLike):
        return digest(type(value).__name__, str(value))
    if isinstance(value, Mapping):
        return digest(sorted(map(inner, value.items())))
    if isinstance(value, Set):
        return digest(sorted(map(inner, value)))
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        content = hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return digest(value.dtype.str, value.shape, content.hexdigest())
    return digest(type(value).__name__, list(map(inner, _parts(value))))


def _code_parts(value: Any) -> list[Any] | None:
    """Returns what a function or a piece of one consists of, or None for any other value."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]
    return None


def _parts(value: Any) -> list[Any]:
    """Returns the values that an object consists of."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, np.ndarray | np.generic):
        return [value.tolist()]
    if (parts := _code_parts(value)) is not None:
        return parts
    if isinstance(value, SimpleNamespace):
        return [vars(value)]
    if is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in fields(value)]
    if is_sparse(value):
        rows = value.tocsr()
        return [rows.shape, rows.data, rows.indices, rows.indptr]
    if hasattr(type(value), "to_numpy"):
        return [list(getattr(value, "columns", ())), value.to_numpy()]
    return [getattr(value, "__name__", None)]
