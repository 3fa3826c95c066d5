"""Compares formulas that were fitted to the same rows, by AICc and by F-tests."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradrace.base.errors import InputError
from gradrace.curves.solution import Undefined, solve
from gradrace.fitting.curves import CurveData

# A formula contains another if it can follow that one's curve to this share of its size.
_SAME_CURVE = 1e-9
# That is tried on at most so many rows for each parameter.
_ROWS_OF_A_PARAMETER = 200
# Residuals within so many times their rounding count as none, so that exact fits tie.
_EXACT = 1e3


@dataclass(frozen=True)
class _FormulaFit:
    """One formula's best fit, as far as a comparison needs it."""

    data: CurveData

    @property
    def size(self) -> int:
        """The number of parameters that were fitted."""
        return self.data.free_parameters

    @property
    def rss(self) -> float:
        solution = self.data.solution
        return max(solution.rss, (_EXACT * solution.end.rounding) ** 2, 1e-300)

    @property
    def aicc(self) -> float:
        """Akaike's criterion, corrected for few rows. It is infinite if they are too few.

        It is n ln(rss/n) + 2Kn/(n - K - 1), for n rows and K parameters. With known errors, χ²
        takes the place of the first term.
        """
        rows, is_known = self.data.sample.observations, self.data.knows_errors
        # Unless it is known, the noise is one more parameter.
        size = self.size + (not is_known)
        if rows <= size + 1:
            return math.inf
        misfit = self.rss if is_known else rows * math.log(self.rss / rows)
        return misfit + 2 * size * rows / (rows - size - 1)

    def contains(self, other: _FormulaFit) -> bool:
        """Returns whether some values of its parameters give exactly the other's fitted curve."""
        data, theirs = self.data, other.data
        if not theirs.solution.end.is_minimum:
            return False
        picked = np.random.default_rng(0).permutation(len(data.sample))[
            : _ROWS_OF_A_PARAMETER * self.size
        ]
        curve = theirs.model.predict(theirs.sample.columns.T[picked])
        rows = replace(data.sample.picked(picked), targets=curve)
        try:
            copy = solve(data.curve, rows, np.full(data.curve.size, np.nan), data.options.seed)
        except Undefined:
            return False
        return bool(copy.rss**0.5 <= _SAME_CURVE * rows.target_norm)


def compared(fits: Sequence[CurveData], are_nested: bool) -> list[dict[str, Any]]:
    """Returns a record for each formula, in their order. Exactly one of them is the `best`."""
    formulas = [_FormulaFit(data) for data in fits]
    if are_nested and len({each.size for each in formulas}) < len(formulas):
        raise InputError(
            "Two of the formulas have the same number of parameters, so neither is a special case "
            "of the other. Leave out --nested."
        )
    best = min(formulas, key=lambda each: (each.aicc, each.size))
    if math.isinf(best.aicc):
        raise InputError("There are too few rows to compare formulas with so many parameters.")
    gaps = np.array([each.aicc for each in formulas]) - best.aicc
    weights = np.exp(-gaps / 2) / np.exp(-gaps / 2).sum()
    return [
        {
            "formula": each.data.equation.text,
            "parameters": each.size,
            "rss": each.data.solution.rss,
            "aicc": each.aicc,
            "delta_aicc": gap,
            "akaike_weight": weight,
            "best": each is best,
            "is_minimum": each.data.solution.end.is_minimum,
            "f_test": _f_test(each, formulas, are_nested),
        }
        for each, gap, weight in zip(formulas, gaps.tolist(), weights.tolist(), strict=True)
    ]


def _f_test(
    larger: _FormulaFit, formulas: Sequence[_FormulaFit], are_nested: bool
) -> dict[str, Any] | None:
    """Returns the test against the largest formula that is a special case of this one, if any."""
    from scipy.special import fdtrc

    freedom = math.ceil(larger.data.sample.observations) - larger.size
    simpler = sorted((one for one in formulas if one.size < larger.size), key=lambda x: -x.size)
    smaller = next((one for one in simpler if are_nested or larger.contains(one)), None)
    if not smaller or freedom < 1:
        return None
    added = larger.size - smaller.size
    ratio = max(smaller.rss - larger.rss, 0) / added / (larger.rss / freedom)
    return {
        "against": smaller.data.equation.text,
        "f": ratio,
        "degrees_of_freedom": [added, freedom],
        "p": float(fdtrc(added, freedom, ratio)),
    }
