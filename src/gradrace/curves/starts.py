"""Draws starting values from the data's own scales, so that the units do not matter.

A wanted size is handed down the formula. The argument of exp should be of the order of 1, so in
exp(-b*t) the parameter b gets that over the size of t. In t - c, the parameter c lands among the
values of t. A frequency comes from the spectrum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.spectrum import Spectrum, spectrum_of
from gradrace.tracing.program import Program, in_order, on_arrays
from gradrace.tracing.value import Value

# The sizes of values are judged on so many random rows, and on the outermost ones.
_PROBE_ROWS = 16
# This share of the starts takes the two highest peaks of a spectrum as a product of two waves.
_PRODUCTS_OF_WAVES = 0.05


class Starts:
    """One draw of many points. Values are (points, rows), or what broadcasts to that."""

    def __init__(
        self,
        curve: Curve,
        groups: Sequence[Sample],
        kept: Array,
        rng: np.random.Generator,
        signal: Sample | None = None,
        spectra: dict[int, Spectrum] | None = None,
    ) -> None:
        """`kept` is (points, parameters), with NaN where a value is to be drawn.

        Each group of rows gives its scales to an equal share of the points, in order. Frequencies
        come from `signal`, or else from the first group. `spectra` keeps those that are known.
        """
        self._curve, self._groups, self._rng = curve, groups, rng
        self._signal, self._spectra = signal or groups[0], {} if spectra is None else spectra
        self._points, self._count = kept.copy(), len(kept)
        self._values = dict[int, Array]()
        self._lengths = np.array([[len(rows)] for rows in groups])
        self._columns = np.hstack([rows.columns for rows in groups])
        # Each group's probe rows, as (columns, groups, rows).
        self._probes = np.stack([rows.columns[:, self._probe(rows)] for rows in groups], axis=1)
        # For each node, the inputs that it depends on.
        self._needs: dict[int, frozenset[str]] = {}
        for node in in_order([curve.value]):
            own = frozenset([node.name] if node.name else ())
            self._needs[id(node)] = own.union(*(self._needs[id(arg)] for arg in node.args))
        self._in_product = rng.random((self._count, 1)) < _PRODUCTS_OF_WAVES
        self._turn = self._either(1, -1)
        # The parameters that are still to be drawn.
        self._open = {name for name in curve.inputs if name[0] == "p"}

    @np.errstate(all="ignore")
    def drawn(self) -> Array:
        """Returns the points, with every gap filled."""
        targets = np.concatenate([rows.targets for rows in self._groups])
        some_target = np.abs(targets[self._random_rows(), None])
        marks = np.array([_lowest_middle_highest(rows.targets) for rows in self._groups])
        low, middle, high = np.hsplit(self._for_each_point(marks), 3)
        sizes = self._either(np.maximum(-low, high), high - low, some_target)
        usual_sign = np.sign(middle)
        self._fill(self._curve.value, sizes * self._either(1, usual_sign, usual_sign, -1))
        return self._points

    def _probe(self, rows: Sample) -> Array:
        """Returns the places of a group's probe rows. A small group repeats some."""
        shuffled, count = self._rng.permutation(len(rows)), min(self._lengths.max(), _PROBE_ROWS)
        return np.concatenate([rows.outermost(), shuffled[np.arange(count) % len(rows)]])

    def _random_rows(self) -> Array:
        """Returns a place in `_columns` for each point, among the rows of its own group."""
        lengths = self._lengths
        places = self._rng.integers(lengths, size=(len(lengths), self._count // len(lengths)))
        return np.asarray(places + lengths.cumsum(axis=0) - lengths).ravel()

    def _for_each_point(self, by_group: Array) -> Array:
        """Repeats each group's values for its points, unless broadcasting does that."""
        if len(by_group) == 1:
            return by_group
        # With the points adjacent in memory, a maximum over the few rows is much faster.
        return by_group.T.repeat(self._count // len(by_group), axis=1).T

    def _fill(self, node: Value, size: Array, is_phase: bool = False) -> None:
        """Draws the open parameters in a node, so that it is about as large as `size`.

        `is_phase` says that it is part of a wave's angle.
        """
        if self._is_open(node):
            if node.name:
                self._choose(int(node.name[1:]), size)
            else:
                self._hand_down(node, size, is_phase)

    def _filled(self, node: Value, size: Array, is_phase: bool = False) -> Array:
        """Fills the node, and returns its values."""
        self._fill(node, size, is_phase)
        return self._value(node)

    def _choose(self, place: int, size: Array) -> None:
        """Sets a parameter to the size, or to a value within its bounds if the size is not."""
        low, high = (end[place] for end in self._curve.box)
        values = np.broadcast_to(size, (self._count, 1))[:, 0]
        values = np.where(np.isfinite(values), values, self._rng.normal(size=self._count))
        if math.isfinite(high - low):
            # The power puts some draws close to the lower bound.
            shares = self._rng.random(self._count) ** self._either(1, 1, 4)[:, 0]
            inside = low + (high - low) * shares
        else:
            inside = low + np.abs(values) if math.isfinite(low) else high - np.abs(values)
        values = np.where((values >= low) & (values <= high), values, inside)
        np.copyto(self._points[:, place], values, where=np.isnan(self._points[:, place]))
        self._open.remove(f"p{place}")

    def _hand_down(self, node: Value, size: Array, is_phase: bool) -> None:
        """Gives each argument of an operation the size that leads to the wanted one."""
        op, a, b = node.op, node.args[0], node.args[-1]
        if op in ("negative", "abs"):
            self._fill(a, size if op == "abs" or is_phase else -size, is_phase)
        elif op in ("add", "subtract", "maximum", "minimum"):
            self._sum(a, b, size, is_phase, cancelling_sign=-1 if op == "add" else 1)
        elif op == "multiply" and a is b:
            self._fill(
                a, np.abs(size) ** 0.5 * (self._log_uniform(0, 1.2) if self._varies(a) else 1)
            )
        elif op in ("multiply", "divide"):
            self._product(a, b, size, is_phase, divides=op == "divide")
        elif op == "power":
            self._power(a, b, size)
        elif op == "where":
            # The condition comes first, so that a breakpoint lands among the column's values.
            for argument in node.args:
                self._fill(argument, size, is_phase and argument is not a)
        elif op == "voigt":
            self._peak(a, node.args[1:])
        else:
            self._function(node, size)

    def _sum(self, a: Value, b: Value, size: Array, is_phase: bool, cancelling_sign: int) -> None:
        first, second = self._known_first(a, b)
        values = self._filled(first, size, is_phase)
        if not is_phase:
            self._fill(second, self._beside(first, values, second, cancelling_sign))
            return
        wanted = self._rng.uniform(-math.pi, math.pi, (self._count, 1))
        if self._varies(second):
            wanted = size * self._either(1, self._log_uniform(-2, 0))
        self._fill(second, wanted, is_phase=True)

    def _product(self, a: Value, b: Value, size: Array, is_phase: bool, divides: bool) -> None:
        first, second = self._known_first(a, b)
        values = self._filled(first, self._log_uniform(-0.5, 0.5) if is_phase else np.ones((1, 1)))
        is_frequency = is_phase and self._varies(first) and not self._varies(second)
        wanted = self._frequencies(first) if is_frequency else size / self._typical(first, values)
        if divides:
            wanted = 1 / wanted if first is a else size * self._typical(first, values)
        self._fill(second, wanted, is_phase and self._varies(second))

    def _function(self, node: Value, size: Array) -> None:
        op, argument = node.op, node.args[0]
        if op in ("sqrt", "cbrt"):
            self._fill(argument, np.abs(size) ** (2 if op == "sqrt" else 3))
        elif op in ("sin", "cos", "tan"):
            self._fill(argument, self._log_uniform(-0.5, 2), is_phase=self._varies(argument))
        elif op == "exp" and not self._varies(argument):
            self._fill(argument, np.log(np.abs(size)))
        else:
            # Other functions bend where their argument is of the order of 1.
            signs = 1 if op.startswith("log") else self._either(1, -1)
            highest = 0 if op in ("arcsin", "arccos", "arctanh") else 2
            for argument in node.args:
                self._fill(argument, signs * self._log_uniform(-1, highest))

    def _peak(self, offset: Value, widths: tuple[Value, ...]) -> None:
        """Draws a peak's place, and then widths that are a fraction of the span around it."""
        offsets = self._filled(offset, self._log_uniform(0, 2))
        span = np.ptp(offsets, axis=1, keepdims=True) if self._varies(offset) else np.abs(offsets)
        whole_width = span * self._log_uniform(-2.3, -0.5)
        for width in widths:
            self._fill(width, whole_width * self._log_uniform(-0.7, 0))

    def _power(self, base: Value, exponent: Value, size: Array) -> None:
        if self._varies(exponent) and not self._varies(base):
            wanted = self._either(1, -1) * self._log_uniform(-1, 1.7)
            powers = self._filled(exponent, wanted)
            self._fill(base, np.exp(wanted / self._typical(exponent, powers)))
            return
        is_drawn = self._is_open(exponent)
        powers = self._filled(exponent, self._either(1, -1) * self._log_uniform(-1, 0.9))
        matched = np.abs(size) ** (1 / self._typical(exponent, powers))
        is_free = is_drawn and self._varies(base)
        self._fill(base, self._log_uniform(-0.7, 2) if is_free else matched)

    def _known_first(self, a: Value, b: Value) -> tuple[Value, Value]:
        """Returns first the side that has less freedom, since it sets the scale for the other."""
        first, second = sorted((a, b), key=lambda one: (self._is_open(one), not self._varies(one)))
        return first, second

    def _beside(self, first: Value, values: Array, second: Value, cancels: int) -> Array:
        """Returns a size for a sum's second term. `cancels` is the sign that undoes the first."""
        largest, sign = np.abs(values).max(axis=1, keepdims=True), self._either(1, -1)
        if not self._varies(first) or self._varies(second):
            sign = self._either(sign, -cancels * np.sign(values[:, :1]))
            return np.asarray(sign * largest * self._log_uniform(-2, 2))
        # A constant beside a column is mostly a place among the column's values, as in t - c.
        low, high = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
        anywhere = low + (high - low) * self._rng.random((self._count, 1))
        at_row, gap = self._at_row(first), (high - low) * self._log_uniform(-2.5, 1.5)
        places = anywhere, anywhere, at_row, at_row, low - gap, high + gap
        return cancels * self._either(*places, -at_row, sign * largest * self._log_uniform(-3, 1))

    def _typical(self, node: Value, values: Array) -> Array:
        """Returns a size of the node over the rows: its span, its largest value or any value."""
        if not self._varies(node):
            return values[:, :1]
        span = np.ptp(values, axis=1, keepdims=True)
        return self._either(
            span, span, np.abs(values).max(axis=1, keepdims=True), np.abs(self._at_row(node))
        )

    def _at_row(self, node: Value) -> Array:
        """Returns the node's value on a random row for each point."""
        return self._on(node, self._points.T, self._columns[:, self._random_rows()])[:, None]

    def _frequencies(self, node: Value) -> Array:
        """Returns radians for each unit of the node: mostly a spectrum's peaks, and else any."""
        if id(node) not in self._spectra:
            times = self._on(node, np.nan_to_num(self._points[0]), self._signal.columns)
            self._spectra[id(node)] = spectrum_of(times, self._signal.targets)
        peaks, fastest = self._spectra[id(node)]
        span = np.ptp(self._value(node), axis=1, keepdims=True)
        ranks = (len(peaks) * self._rng.random((self._count, 1)) ** 2).astype(int)
        near = peaks[ranks] + self._rng.normal(size=(self._count, 1)) * self._log_uniform(-1.5, 0.3)
        # A product of two waves shows their sum and their difference, so its factors take turns.
        self._turn = -self._turn
        halves = (peaks[0] + self._turn * peaks[min(1, len(peaks) - 1)]) / 2
        anywhere = 0.5 * (2 * fastest) ** self._rng.random((self._count, 1))
        chosen = np.where(self._in_product, halves, self._either(near, near, anywhere))
        return np.asarray(np.abs(chosen).clip(max=fastest) / span)

    def _on(self, node: Value, params: Array, columns: Array) -> Array:
        """Returns the node's values for these parameters and columns."""
        given = dict(zip(self._curve.inputs, (*params, *columns), strict=True))
        return np.broadcast_to(Program.record({"0": node}).run_numpy(given)["0"], columns.shape[1])

    def _value(self, node: Value) -> Array:
        """Returns the node's values on the probe rows."""
        if id(node) not in self._values:
            for each in in_order([node]):
                if id(each) not in self._values:
                    self._values[id(each)] = self._worked_out(each)
        return self._values[id(node)]

    def _worked_out(self, node: Value) -> Array:
        if node.args:
            return np.asarray(on_arrays(node.op, *(self._values[id(arg)] for arg in node.args)))
        if not node.name:
            return np.full((1, 1), node.known)
        place = int(node.name[1:])
        if node.name[0] == "p":
            return self._points[:, place, None]
        return self._for_each_point(self._probes[place])

    def _is_open(self, node: Value) -> bool:
        """Returns whether the node holds a parameter that is still to be drawn."""
        return not self._open.isdisjoint(self._needs[id(node)])

    def _varies(self, node: Value) -> bool:
        """Returns whether the node depends on a column."""
        return any(name[0] == "x" for name in self._needs[id(node)])

    def _log_uniform(self, low: float, high: float) -> Array:
        """Draws a number for each point, between these powers of ten."""
        return np.asarray(np.exp(math.log(10) * self._rng.uniform(low, high, (self._count, 1))))

    def _either(self, *options: Array | float) -> Array:
        """Picks one of the options for each point. A repeated option is likelier."""
        picks = self._rng.integers(len(options), size=self._count)
        table = np.empty((len(options), self._count, 1))
        for row, option in zip(table, options, strict=True):
            row[:] = option
        return np.asarray(table.reshape(-1, 1)[picks * self._count + np.arange(self._count)])


def _lowest_middle_highest(values: Array) -> tuple[float, float, float]:
    ordered, half = np.sort(values), len(values) // 2
    return ordered[0], (ordered[half] + ordered[~half]) / 2, ordered[-1]
