"""Writes charts as the JSON that the page's scripts read."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from gradrace.base.wording import to_digits
from gradrace.report.chart import HeightMap

# Arrays under these names are rounded, unless they are so short that it would save nothing.
_COORDINATES, _FEW_POINTS = ("x", "y", "heights", "values"), 8


@np.errstate(all="ignore")
def as_json(data: dict[str, Any]) -> str:
    """Returns the data as JSON. Each height map is stored once, and charts hold its index."""
    height_maps: dict[HeightMap, int] = {}
    plain = _plain(data, height_maps)
    plain["heightMaps"] = [_height_map(each) for each in height_maps]
    return json.dumps(plain, separators=(",", ":"), allow_nan=False)


def _plain(value: Any, height_maps: dict[HeightMap, int]) -> Any:
    """Returns JSON values, and numbers any height maps that it meets."""
    if isinstance(value, HeightMap):
        return height_maps.setdefault(value, len(height_maps))
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {
            key: _plain(_rounded(item) if key in _COORDINATES else item, height_maps)
            for key, item in value.items()
        }
    if isinstance(value, np.ndarray):
        return np.where(np.isfinite(value), value, None).tolist()  # type: ignore[call-overload]
    if isinstance(value, list | tuple):
        return [_plain(item, height_maps) for item in value]
    if isinstance(value, float | np.number):
        return float(value) if math.isfinite(value) else None
    return bool(value) if isinstance(value, np.bool_) else value


def _rounded(value: Any) -> Any:
    """Rounds coordinates to six digits of their spread, which is more than any zoom shows."""
    if not isinstance(value, np.ndarray):
        return value
    finite = value[np.isfinite(value)]
    if finite.size <= _FEW_POINTS:
        return value
    largest = np.abs(finite).max()
    spread = np.ptp(finite) or largest or 1
    digits = int(6 + np.log10(max(largest / spread, 1)))
    return np.reshape([to_digits(each, digits) for each in value.ravel().tolist()], value.shape)


def _height_map(height_map: HeightMap) -> dict[str, Any]:
    heights = height_map.heights.round(4).astype(object)
    heights[np.isnan(height_map.heights)] = None
    return {
        "x": _plain(height_map.x, {}),
        "y": _plain(height_map.y, {}),
        "heights": heights.tolist(),
        "ticks": height_map.ticks,
        "cells": height_map.cells,
    }
