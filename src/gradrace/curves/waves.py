"""Reads from a formula which waves it has, and along which axes they run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample, program_of
from gradrace.tracing.derivatives import gradient
from gradrace.tracing.program import in_order
from gradrace.tracing.value import Value, apply, lift

# What a wave adds to a fit is estimated on about so many rows.
_ESTIMATING_ROWS = 512


def names_in(node: Value, letter: str) -> frozenset[str]:
    """Returns the parameters ("p") or the columns ("x") on which a node depends."""
    return frozenset(one.name for one in in_order([node]) if one.name.startswith(letter))


def waves_in(node: Value) -> list[Value]:
    """Returns the sines and cosines whose angles hold both a column and a parameter."""
    sines = (one for one in in_order([node]) if one.op in ("sin", "cos"))
    return [sine for sine in sines if names_in(sine, "x") and names_in(sine, "p")]


def axes_of(waves: Iterable[Value]) -> list[Value]:
    """Returns what the waves run along: u and v for sin(k*u + w*v), log(x) for sin(w*log(x))."""
    axes: dict[int, Value] = {}
    for node in in_order(wave.args[0] for wave in waves):
        if names_in(node, "p"):
            fixed = (arg for arg in node.args if not names_in(arg, "p"))
            axes |= {id(arg): arg for arg in fixed if names_in(arg, "x")}
    return list(axes.values())


def spaces_of(curve: Curve) -> list[list[Value]]:
    """Returns the axes of each wave, and of each product of waves, with one axis for a column."""
    products = (node for node in in_order([curve.value]) if _is_product_of_waves(node))
    spaces: dict[frozenset[int], list[Value]] = {}
    for node in (*waves_in(curve.value), *products):
        by_columns = {names_in(axis, "x"): axis for axis in reversed(axes_of(waves_in(node)))}
        axes = list(by_columns.values())
        spaces[frozenset(map(id, axes))] = axes
    return [axes for axes in spaces.values() if axes]


def unsteady_waves(curve: Curve) -> list[Value]:
    """Returns the waves whose frequency or amplitude can change along a column."""
    waves = waves_in(curve.value)
    slopes = gradient(curve.value, waves)
    return [
        wave
        for wave, amplitude in zip(waves, slopes, strict=True)
        if _has_envelope(amplitude) or _drifts(curve, wave)
    ]


def values_of(
    curve: Curve, nodes: Sequence[Value], rows: Sample, point: Array | None = None
) -> Array:
    """Returns the values of some nodes of the formula, as (nodes, rows). Axes need no point."""
    point = np.zeros(curve.size) if point is None else point
    return curve.by_row(program_of(nodes), point, rows.columns)


def is_any_weak(curve: Curve, waves: Iterable[Value], rows: Sample, point: Array) -> bool:
    """Returns whether one of the waves explains less than the fit leaves, and so may be wrong.

    What the rest of the formula could do in the wave's place does not count.
    """
    few = rows.picked(slice(None, None, max(len(rows) // _ESTIMATING_ROWS, 1)))
    roots, parameters = few.row_weights**0.5, list(curve.inputs.values())[: curve.size]
    misfit = curve.misfit(point, few)
    for wave in waves:
        rest = _without(curve.value, wave)
        nodes = [curve.value - rest, *gradient(rest, parameters)]
        columns = values_of(curve, nodes, few, point) * roots
        if not np.isfinite(columns).all():
            return True
        part, slopes = columns[0], columns[1:]
        slopes /= np.abs(slopes).max(axis=1, keepdims=True) + 1e-300
        own = part - np.linalg.lstsq(slopes.T, part)[0] @ slopes
        if own @ own < misfit:
            return True
    return False


def _is_product_of_waves(node: Value) -> bool:
    return node.op == "multiply" and all(waves_in(arg) for arg in node.args)


def _has_envelope(amplitude: Value) -> bool:
    """Returns whether an amplitude depends on a column, other than through waves."""
    for wave in waves_in(amplitude):
        amplitude = _without(amplitude, wave, 1.0)
    return bool(names_in(amplitude, "x"))


def _drifts(curve: Curve, wave: Value) -> bool:
    """Returns whether the frequency along some column depends on a column."""
    columns = list(curve.inputs.values())[curve.size :]
    return any(names_in(slope, "x") for slope in gradient(wave.args[0], columns))


def _without(formula: Value, wave: Value, constant: float = 0.0) -> Value:
    """Returns the formula with a constant in place of the wave."""
    rebuilt = {id(wave): lift(constant)}
    for node in in_order([formula]):
        if node is not wave and any(id(arg) in rebuilt for arg in node.args):
            rebuilt[id(node)] = apply(node.op, *(rebuilt.get(id(arg), arg) for arg in node.args))
    return rebuilt.get(id(formula), formula)
