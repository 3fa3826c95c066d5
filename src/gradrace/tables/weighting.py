"""How precise the rows of a fitted formula are: `--sigma`, and formulas for it and `--weight`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.notation.expression import Expression, parse_expression
from gradrace.notation.names import spelled
from gradrace.options import Options

_UNKNOWN_IN_SIGMA = "--sigma: there is no column {name:quoted}. {hint}"
_UNKNOWN_IN_WEIGHT = "--weight: there is no column {name:quoted}. {hint}"
# A word in a column's name shows that it holds standard deviations, variances, or true weights.
_DEVIATION = re.compile(
    r"[xy]?(sig(ma)?s?|σ|sd|std|st(d|andard)?(dev(iation)?|err(or)?)s?|deviation|sem?"
    r"|err(or)?(bar)?s?|unc(ert(aint(y|ies))?)?)|dy|.*(误差|标准差|标准误|不确定度).*"
)
_VARIANCE = re.compile(r"var(iances?)?|.*方差.*")
_WEIGHT = re.compile(r"inv(erse)?|reciprocal|over|w|wt|weights?|precision|.*(权重|倒数).*")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")


@dataclass(frozen=True)
class Weighting:
    """A formula of columns that gives each row's weight, or its known standard deviation."""

    expression: Expression
    is_sigma: bool

    @classmethod
    def parsed(cls, text: str, columns: Sequence[str], is_sigma: bool) -> Weighting:
        unknown = _UNKNOWN_IN_SIGMA if is_sigma else _UNKNOWN_IN_WEIGHT
        return cls(parse_expression(text, columns, unknown), is_sigma)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.expression.names

    def weights(self, columns: Mapping[str, Array], rows: int) -> Array:
        """Returns each row's weight, which is NaN where the formula gives no usable one."""
        values = np.broadcast_to(self.expression.at(columns), rows)
        if self.is_sigma:
            return weights_of_sigmas(values)
        return np.where(np.isfinite(values) & (values >= 0), values, np.nan)

    def checked_weights(
        self, columns: Mapping[str, Array], needed: Array, place: Callable[[int], str]
    ) -> Array:
        """Returns each row's weight, and refuses a `needed` row that has none."""
        weights = self.weights(columns, len(needed))
        if not (lacking := needed & np.isnan(weights)).any():
            return weights
        message = (
            "{place}: --sigma {text:quoted} is no finite number above 0 there."
            if self.is_sigma
            else "{place}: --weight {text:quoted} is no finite number from 0 up there."
        )
        raise InputError(message, place=place(int(lacking.argmax())), text=self.expression.text)

    def lone_column_besides(self, others: Sequence[str]) -> str | None:
        """Returns the one column that it needs besides these, which new rows may have too."""
        further = [name for name in self.columns if name not in others]
        return further[0] if len(further) == 1 else None


@np.errstate(all="ignore")
def weights_of_sigmas(sigmas: Array) -> Array:
    """Returns 1/σ², with NaN where that is no usable weight."""
    weights = 1 / sigmas**2
    return np.where((sigmas > 0) & (weights > 0) & np.isfinite(weights), weights, np.nan)


def weighting_of(
    options: Options, columns: Sequence[str], named: Callable[[str], list[int]] | None = None
) -> Weighting | None:
    """Returns the weighting that the options ask for, or None for plain weights or none.

    For a table, `named` finds a column by its name. Arrays may have a value for each row instead.
    """
    if options.sigma is not None and options.weight is not None:
        raise InputError("--sigma sets the weights already, to 1/σ². Leave out --weight.")
    is_sigma = options.sigma is not None
    given = options.sigma if is_sigma else options.weight
    if is_sigma and named and not isinstance(given, str | Real):
        raise InputError("For a table, --sigma takes a column, a formula of columns or a number.")
    if not isinstance(given, str) and not (is_sigma and isinstance(given, Real)):
        return None
    text = str(given).strip()
    places = named(text) if named else []
    if is_sigma:
        column = spelled(columns[places[0]]) if len(places) == 1 else text
        return Weighting.parsed(column, columns, is_sigma)
    if places or text.lstrip("-").isdecimal():
        return None
    weighting = Weighting.parsed(text, columns, is_sigma)
    _refuse_backward_formula(weighting.expression)
    return weighting


@np.errstate(all="ignore")
def _refuse_backward_formula(weight: Expression) -> None:
    """Refuses a weight that grows with a column named like an error, unless it begins with 1*."""
    if weight.text.replace(" ", "").startswith("1*"):
        return
    for column in filter(_power_of_deviation, weight.names):
        values = {name: np.array([2.0, 3.0 if name == column else 2.0]) for name in weight.names}
        before, after = np.broadcast_to(weight.at(values), 2)
        if after > before:
            raise InputError(
                "--weight {text:shell} grows with {column:quoted}, which is named like an error, "
                "so the least precise rows would count most. Give the standard deviation as "
                "--sigma, or 1 over its square as --weight. If you do mean these weights, give "
                "--weight {plain:shell}.",
                text=weight.text,
                column=column,
                plain=f"1*({weight.text})",
            )


def _power_of_deviation(column: str) -> int:
    """Returns 1 for a name like that of a standard deviation, 2 for a variance, and else 0."""
    words = [word.lower() for word in _WORDS.findall(column)]
    if column.startswith("1/") or any(map(_WEIGHT.fullmatch, words)):
        return 0
    return 2 if any(map(_VARIANCE.fullmatch, words)) else int(any(map(_DEVIATION.fullmatch, words)))


def refuse_error_as_weight(column: str, target: str, takes_formulas: bool = True) -> None:
    """Refuses a column of weights that is named like an error, since it would weight backwards."""
    name, power = spelled(column), _power_of_deviation(column)
    if power == 2:
        sigma, weight = f"sqrt({name})", f"1/{name}"
    elif power == 1 or column in (f"d{target}", f"{target}err"):
        sigma, weight = name, f"1/{name}^2"
    else:
        return
    if not takes_formulas:
        raise InputError(
            "Column {column:quoted} is named like an error, and --weight would make the least "
            "precise rows count most. Give a column that holds {weight} or, if this one does hold "
            "weights, rename it.",
            column=column,
            weight=weight,
        )
    raise InputError(
        "Column {column:quoted} is named like an error, and --weight would make the least precise "
        "rows count most. For known errors, give --sigma {sigma:shell}. For errors that are known "
        "up to a factor, give --weight {weight:shell}. If it does hold weights, give "
        "--weight {plain:shell}.",
        column=column,
        sigma=sigma,
        weight=weight,
        plain=f"1*{name}",
    )


def array_weights(sigma: Any, rows: int) -> Array:
    """Returns the weights for a standard deviation of each row."""
    try:
        weights = weights_of_sigmas(np.broadcast_to(np.asarray(sigma, np.float64), rows))
    except (TypeError, ValueError):
        weights = np.array([np.nan])
    if np.isnan(weights).any():
        raise InputError(
            "For arrays, sigma needs a finite number above 0 for each of the {rows:,} rows.",
            rows=rows,
        )
    return weights
