"""Affine arithmetic in exact fractions. Unlike intervals, it knows that a - a is 0."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from gradrace.tracing.intervals import Interval, operate
from gradrace.tracing.program import Program

# A sum of symbols, each with its factor.
Form = dict[str, Fraction]
Range = tuple[Fraction, Fraction]

ONE = "one"
# Repeated squaring makes fractions so long that exact arithmetic would never end.
_MOST_BITS = 8000
_COMPARED = ("less", "less_equal", "equal", "not_equal")


class Unbounded(Exception):
    """Some step has no finite bounds."""


def as_typed(constant: float) -> Fraction:
    """Returns a constant as the decimal that was typed, so that 0.1 + 0.2 is 0.3."""
    return Fraction(str(constant))


def combined(*terms: tuple[Fraction | int, Form]) -> Form:
    """Returns the sum of the forms, each times its factor."""
    total: Form = {}
    for factor, form in terms:
        for symbol, value in form.items() if factor else ():
            total[symbol] = total.get(symbol, 0) + factor * value
    return {symbol: value for symbol, value in total.items() if value}


class Affine:
    """Each result that is not linear becomes a new symbol, with a range of its own."""

    def __init__(self, ranges: Mapping[str, Range]) -> None:
        self._ranges = {ONE: (Fraction(1), Fraction(1)), **ranges}
        # The arguments of kinks and powers that may be 0.
        self.vanishing: list[Form] = []

    def run(self, program: Program, inputs: Mapping[str, Form]) -> dict[str, Form]:
        def constant(value: float) -> Form:
            if not math.isfinite(value):
                raise Unbounded
            return {ONE: as_typed(value)}

        with np.errstate(all="ignore"):
            return program.run(inputs, self._operate, constant)

    def range(self, form: Form) -> Range:
        """Returns the least and the most that a form can be."""
        low = high = Fraction(0)
        for symbol, factor in form.items():
            least, most = self._ranges[symbol][:: 1 if factor > 0 else -1]
            low, high = low + factor * least, high + factor * most
        return low, high

    def _operate(self, op: str, *args: Form) -> Form:
        match op, args:
            case "add" | "subtract", (a, b):
                return combined((1, a), (1 if op == "add" else -1, b))
            case "negative", (a,):
                return combined((-1, a))
            case "abs" | "maximum" | "minimum", _:
                return self._kink(op, args[0], combined((-1, args[0])) if op == "abs" else args[1])
            case "multiply" | "chain", (a, b):
                if op == "multiply" and a is b:
                    self._note_if_vanishing(a)
                return self._product(a, b)
            case "power", (base, _):
                self._note_if_vanishing(base)
            case _, (a, b) if op in _COMPARED:
                args = combined((1, a), (-1, b)), {}
        return self._bounded(op, args)

    def _note_if_vanishing(self, form: Form) -> None:
        low, high = self.range(form)
        if low <= 0 <= high:
            self.vanishing.append(form)

    def _kink(self, op: str, a: Form, b: Form) -> Form:
        """Returns the larger or the smaller of two forms. For `abs` they are x and -x."""
        low, high = self.range(lead := combined((1, a), (-1, b)))
        if low >= 0 or high <= 0:
            return a if (low >= 0) != (op == "minimum") else b
        self.vanishing.append(lead)
        if op == "abs":
            return self._symbol(Fraction(0), max(-low, high) / 2)
        ends = (low, Fraction(0)) if op == "minimum" else (Fraction(0), high)
        return combined((1, b), (1, self._symbol(*ends)))

    def _product(self, a: Form, b: Form) -> Form:
        """Returns a product, which is still linear if either factor is a constant."""
        (low, high), (least, most) = self.range(a), self.range(b)
        if low == high or least == most:
            return combined((low, b) if low == high else (least, a))
        products = [p * q for p in (low, high) for q in (least, most)]
        lowest = max(min(products), Fraction(0)) if a is b else min(products)
        return self._symbol(lowest, max(products))

    def _bounded(self, op: str, args: tuple[Form, ...]) -> Form:
        """Returns a new symbol with the bounds of intervals, unless a constant makes it linear."""
        ranges = [self.range(arg) for arg in args]
        (low, high), (least, most) = ranges[0], ranges[-1]
        if op == "where" and low == high:
            return args[1] if low else args[2]
        if op == "divide" and least == most != 0:
            return combined((1 / least, args[0]))
        ends = operate(op, *(Interval(_rounded(p, -1), _rounded(q, 1)) for p, q in ranges))
        if not np.isfinite(ends).all():
            raise Unbounded
        return self._symbol(*(Fraction(float(end)) for end in ends))

    def _symbol(self, low: Fraction, high: Fraction) -> Form:
        if any(max(abs(end.numerator), end.denominator) >> _MOST_BITS for end in (low, high)):
            raise Unbounded
        if low == high:
            return {ONE: low}
        self._ranges[name := f"result {len(self._ranges)}"] = low, high
        return {name: Fraction(1)}


def _rounded(value: Fraction, way: int) -> np.float64:
    """Returns the nearest float at or above the value, or at or below it if `way` is -1."""
    if abs(value) > 1e300:
        raise Unbounded
    near = float(value)
    return np.float64(
        near if (Fraction(near) - value) * way >= 0 else math.nextafter(near, way * math.inf)
    )
