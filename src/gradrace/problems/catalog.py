"""The built-in problems."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class BuiltInFormula(NamedTuple):
    """A classic test function, with its usual start."""

    formula: str
    start: tuple[float, ...]
    about: str


class BuiltInTable(NamedTuple):
    """A table that comes with gradrace or with scikit-learn."""

    # Gives the features, the target and the column names.
    load: Callable[[], tuple[Any, Any, list[str]]]
    task: str
    about: str
    scalable: bool = True


FORMULAS = {
    "saddle-valley": BuiltInFormula(
        "x^2 - 2x + 100xy + 10y^2 + 20y", (1, 1), "a saddle, and no minimum at all"
    ),
    "double-well": BuiltInFormula(
        "(x^2 - 1)^2 + 0.3x", (1.5,), "starts beside the shallower of two wells"
    ),
    "plateau": BuiltInFormula(
        "1 - exp(-(x^2 + y^2)/2)", (4, 3), "starts on almost flat ground, far from a pit"
    ),
    "ackley": BuiltInFormula(
        "20 + e - 20exp(-0.2sqrt((x^2 + y^2)/2)) - exp((cos(2pi x) + cos(2pi y))/2)",
        (2.6, 1.7),
        "a rippled funnel with a sharp tip",
    ),
    "beale": BuiltInFormula(
        "(1.5 - x + xy)^2 + (2.25 - x + xy^2)^2 + (2.625 - x + xy^3)^2",
        (1, 1),
        "flat valleys between steep corners",
    ),
    "booth": BuiltInFormula("(x + 2y - 7)^2 + (2x + y - 5)^2", (0, 0), "a tilted bowl"),
    "branin": BuiltInFormula(
        "(y - 5.1x^2/(4pi^2) + 5x/pi - 6)^2 + 10(1 - 1/(8pi))cos(x) + 10",
        (2.5, 7.5),
        "three equal minima along a curve",
    ),
    "goldstein-price": BuiltInFormula(
        "(1 + (x + y + 1)^2 (19 - 14x + 3x^2 - 14y + 6xy + 3y^2))"
        "(30 + (2x - 3y)^2 (18 - 32x + 12x^2 + 48y - 36xy + 27y^2))",
        (-0.5, 0.25),
        "four minima, with values from 3 to a million",
    ),
    "himmelblau": BuiltInFormula("(x^2 + y - 11)^2 + (x + y^2 - 7)^2", (0, 0), "four equal minima"),
    "matyas": BuiltInFormula("0.26(x^2 + y^2) - 0.48xy", (8, -2), "a long, shallow trough"),
    "rastrigin": BuiltInFormula(
        "20 + x^2 + y^2 - 10cos(2pi x) - 10cos(2pi y)", (2.4, 3.3), "a bowl full of local minima"
    ),
    "rosenbrock": BuiltInFormula(
        "(1 - x)^2 + 100(y - x^2)^2", (-1.2, 1), "a narrow, curved valley"
    ),
    "six-hump-camel": BuiltInFormula(
        "(4 - 2.1x^2 + x^4/3)x^2 + xy + (4y^2 - 4)y^2", (1, 1), "six minima, two of them lowest"
    ),
    "wood": BuiltInFormula(
        "100(x2 - x1^2)^2 + (1 - x1)^2 + 90(x4 - x3^2)^2 + (1 - x3)^2"
        " + 10(x2 + x4 - 2)^2 + 0.1(x2 - x4)^2",
        (-3, -1, -3, -1),
        "four variables, with a saddle on the way",
    ),
}


def _line() -> tuple[Any, Any, list[str]]:
    x = np.array([0, 1, 3, 2.2, 9, 6, 4, 4.5, 5.5, 7.7])
    return x[:, None], 3 * x + 1, ["x"]


def _bundled(name: str, **options: bool) -> tuple[Any, Any, list[str]]:
    from sklearn import datasets

    bunch = getattr(datasets, f"load_{name}")(**options)
    return bunch.data, bunch.target, list(bunch.feature_names)


TABLES = {
    "line": BuiltInTable(_line, "regression", "ten points on y = 3x + 1, never scaled", False),
    "diabetes": BuiltInTable(
        lambda: _bundled("diabetes", scaled=False),
        "regression",
        "442 patients, 10 measurements (Efron et al.)",
    ),
    "digits": BuiltInTable(
        lambda: _bundled("digits"),
        "classification",
        "1,797 handwritten digits (Alpaydin and Kaynak)",
    ),
}
