"""Draws starting values from the data's own scales, so that the units do not matter.

A wanted size is handed down the formula. The argument of exp should be of the order of 1, so in
exp(-b*t) the parameter b gets that over the size of t. In t - c, the parameter c lands among the
values of t. A frequency comes from the spectrum.
"""

from __future__ import annotations

import math

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.spectrum import Spectrum, spectrum_of
from gradrace.tracing.program import Program, in_order
from gradrace.tracing.value import NUMPY_OPS, Value

_PROBE_ROWS = 16


class Starts:
    """One draw of many points. Values are (points, rows), or what broadcasts to that."""

    def __init__(
        self,
        curve: Curve,
        rows: Sample,
        signal: Sample,
        kept: Array,
        rng: np.random.Generator,
        spectra: dict[int, Spectrum],
    ) -> None:
        """`kept` is (points, parameters), with NaN where a value is to be drawn.

        `signal` has many rows, for a spectrum. `spectra` keeps those that were worked out.
        """
        self._curve, self._signal, self._rng, self._spectra = curve, signal, rng, spectra
        self._points, self._count = kept.copy(), len(kept)
        ends = [end(rows.columns, axis=1) for end in (np.argmin, np.argmax)]
        probe = np.concatenate([*ends, rng.permutation(len(rows))[:_PROBE_ROWS]])
        self._rows, self._values = rows, dict[int, Array]()
        self._columns = rows.columns[:, probe]
        # For each node, the inputs that it depends on.
        self._needs: dict[int, frozenset[str]] = {}
        for node in in_order([curve.value]):
            own = frozenset([node.name] if node.name else ())
            self._needs[id(node)] = own.union(*(self._needs[id(arg)] for arg in node.args))
        self._in_product, self._turn = rng.random((self._count, 1)) < 0.05, self._either(1, -1)
        self._open = {name for name in curve.inputs if name[0] == "p"}

    @np.errstate(all="ignore")
    def drawn(self) -> Array:
        targets = self._rows.targets
        sizes = self._either(
            np.abs(targets).max(),
            np.ptp(targets),
            np.abs(self._rng.choice(targets, (self._count, 1))),
        )
        self._fill(
            self._curve.value,
            sizes * self._either(1, np.sign(np.median(targets)), np.sign(np.median(targets)), -1),
        )
        return self._points

    def _fill(self, node: Value, size: Array, is_phase: bool = False) -> Array:
        """Draws the open parameters in a node, so that it is about as large as `size`."""
        if self._is_open(node):
            if node.name:
                self._choose(int(node.name[1:]), size)
            else:
                self._hand_down(node, size, is_phase)
        return self._value(node)

    def _choose(self, place: int, size: Array) -> None:
        low, high = (end[place] for end in self._curve.box)
        values = np.broadcast_to(size, (self._count, 1))[:, 0]
        values = np.where(np.isfinite(values), values, self._rng.normal(size=self._count))
        if math.isfinite(high - low):
            inside = (
                low + (high - low) * self._rng.random(self._count) ** self._either(1, 1, 4)[:, 0]
            )
        else:
            inside = low + np.abs(values) if math.isfinite(low) else high - np.abs(values)
        values = np.where((values >= low) & (values <= high), values, inside)
        np.copyto(self._points[:, place], values, where=np.isnan(self._points[:, place]))
        self._open.remove(f"p{place}")

    def _hand_down(self, node: Value, size: Array, is_phase: bool) -> None:
        op, (a, *_), b = node.op, node.args, node.args[-1]
        if op in ("negative", "abs"):
            self._fill(a, size if op == "abs" or is_phase else -size, is_phase)
        elif op in ("add", "subtract", "maximum", "minimum"):
            first, second = self._known_first(a, b)
            beside = self._fill(first, size, is_phase)
            if is_phase:
                turn = self._rng.uniform(-math.pi, math.pi, (self._count, 1))
                self._fill(
                    second,
                    size * self._either(1, self._spread(-2, 0)) if self._varies(second) else turn,
                    True,
                )
            else:
                self._fill(second, self._beside(first, beside, second, -1 if op == "add" else 1))
        elif op == "multiply" and a is b:
            self._fill(a, np.abs(size) ** 0.5 * (self._spread(0, 1.2) if self._varies(a) else 1))
        elif op in ("multiply", "divide"):
            first, second = self._known_first(a, b)
            values = self._fill(first, self._spread(-0.5, 0.5) if is_phase else np.ones((1, 1)))
            is_rate = is_phase and self._varies(first) and not self._varies(second)
            ratio = self._frequencies(first) if is_rate else size / self._typical(first, values)
            if op == "divide":
                ratio = 1 / ratio if first is a else size * self._typical(first, values)
            self._fill(second, ratio, is_phase and self._varies(second))
        elif op == "power":
            self._power(a, b, size)
        elif op in ("sqrt", "cbrt"):
            self._fill(a, np.abs(size) ** (2 if op == "sqrt" else 3))
        elif op in ("sin", "cos", "tan"):
            self._fill(a, self._spread(-0.5, 2), self._varies(a))
        elif op == "exp" and not self._varies(a):
            self._fill(a, np.log(np.abs(size)))
        else:
            signs = 1 if op.startswith("log") else self._either(1, -1)
            for arg in node.args:
                self._fill(
                    arg, signs * self._spread(-1, 0 if op in ("arcsin", "arccos", "arctanh") else 2)
                )

    def _power(self, base: Value, exponent: Value, size: Array) -> None:
        if self._varies(exponent) and not self._varies(base):
            wanted = self._either(1, -1) * self._spread(-1, 1.7)
            powers = self._fill(exponent, wanted)
            self._fill(base, np.exp(wanted / self._typical(exponent, powers)))
            return
        is_drawn = self._is_open(exponent)
        powers = self._fill(exponent, self._either(1, -1) * self._spread(-1, 0.9))
        matched = np.abs(size) ** (1 / self._typical(exponent, powers))
        is_free = is_drawn and self._varies(base)
        self._fill(base, self._spread(-0.7, 2) if is_free else matched)

    def _known_first(self, a: Value, b: Value) -> tuple[Value, Value]:
        """The side that has less freedom sets the scale for the other."""
        first, second = sorted((a, b), key=lambda one: (self._is_open(one), not self._varies(one)))
        return first, second

    def _beside(self, first: Value, values: Array, second: Value, cancels: int) -> Array:
        """A size for one term of a sum, given the other. `cancels` is the sign that undoes it."""
        largest, sign = np.abs(values).max(axis=1, keepdims=True), self._either(1, -1)
        if not self._varies(first) or self._varies(second):
            return np.asarray(
                self._either(sign, -cancels * np.sign(values[:, :1]))
                * largest
                * self._spread(-2, 2)
            )
        low, high = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
        anywhere = low + (high - low) * self._rng.random((self._count, 1))
        at_row, gap = self._at_row(first), (high - low) * self._spread(-2.5, 1.5)
        places = anywhere, anywhere, at_row, at_row, low - gap, high + gap
        return cancels * self._either(*places, -at_row, sign * largest * self._spread(-3, 1))

    def _typical(self, node: Value, values: Array) -> Array:
        if not self._varies(node):
            return values[:, :1]
        span = np.ptp(values, axis=1, keepdims=True)
        return self._either(
            span, span, np.abs(values).max(axis=1, keepdims=True), np.abs(self._at_row(node))
        )

    def _at_row(self, node: Value) -> Array:
        """Its value on another row for each point."""
        rows = self._rng.integers(len(self._rows), size=self._count)
        return self._on(node, self._points.T, self._rows.columns[:, rows])[:, None]

    def _frequencies(self, node: Value) -> Array:
        """In radians for each unit of the node: mostly the spectrum's peaks, and else any."""
        if id(node) not in self._spectra:
            times = self._on(node, np.nan_to_num(self._points[0]), self._signal.columns)
            self._spectra[id(node)] = spectrum_of(times, self._signal.targets)
        peaks, fastest = self._spectra[id(node)]
        span = np.ptp(self._value(node), axis=1, keepdims=True)
        ranks = (len(peaks) * self._rng.random((self._count, 1)) ** 2).astype(int)
        near = peaks[ranks] + self._rng.normal(size=(self._count, 1)) * self._spread(-1.5, 0.3)
        # A product of two waves shows their sum and their difference, so its factors take turns.
        self._turn = -self._turn
        halves = (peaks[0] + self._turn * peaks[min(1, len(peaks) - 1)]) / 2
        anywhere = 0.5 * (2 * fastest) ** self._rng.random((self._count, 1))
        chosen = np.where(self._in_product, halves, self._either(near, near, anywhere))
        return np.asarray(np.abs(chosen).clip(max=fastest) / span)

    def _on(self, node: Value, params: Array, columns: Array) -> Array:
        given = dict(zip(self._curve.inputs, (*params, *columns), strict=True))
        return np.broadcast_to(Program.record({"0": node}).run_numpy(given)["0"], columns.shape[1])

    def _value(self, node: Value) -> Array:
        for each in in_order([node]) if id(node) not in self._values else ():
            if id(each) not in self._values:
                self._values[id(each)] = self._worked_out(each)
        return self._values[id(node)]

    def _worked_out(self, node: Value) -> Array:
        if node.args:
            return np.asarray(NUMPY_OPS[node.op](*(self._values[id(arg)] for arg in node.args)))
        if not node.name:
            return np.full((1, 1), node.known)
        place = int(node.name[1:])
        return self._points[:, place, None] if node.name[0] == "p" else self._columns[None, place]

    def _is_open(self, node: Value) -> bool:
        return not self._open.isdisjoint(self._needs[id(node)])

    def _varies(self, node: Value) -> bool:
        return any(name[0] == "x" for name in self._needs[id(node)])

    def _spread(self, low: float, high: float) -> Array:
        """Evenly between these powers of ten."""
        return np.asarray(np.exp(math.log(10) * self._rng.uniform(low, high, (self._count, 1))))

    def _either(self, *options: Array | float) -> Array:
        picks = self._rng.integers(len(options), size=(self._count, 1))
        return np.asarray(np.choose(picks, [np.asarray(option) for option in options]))
