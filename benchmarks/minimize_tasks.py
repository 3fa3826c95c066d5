"""Functions to minimise, with their starts and known minima."""

import numpy as np
from scipy.optimize import rosen, rosen_der
from scipy.special import expit, logsumexp

_rng = np.random.default_rng(0)
_X = _rng.normal(size=(200, 8))
_LABELS = _X @ np.linspace(-1, 1, 8) + _rng.normal(size=200) > 0
_TIMES = np.linspace(0, 5, 40)
_SIGNAL = 3 * np.exp(-1.3 * _TIMES) + 0.5 + 0.02 * _rng.normal(size=40)
_SAMPLE = _rng.normal(5e4, 300, 100)
_ROOT = _rng.normal(size=(30, 20))


def _logistic(w):
    scores = _X @ w
    return np.mean(np.logaddexp(0, scores) - _LABELS * scores) + 0.005 * w @ w


def _decay(p):
    return np.sum((p[0] * np.exp(-p[1] * _TIMES) + p[2] - _SIGNAL) ** 2)


def _wood(x):
    pairs = 100 * (x[1] - x[0] ** 2) ** 2 + 90 * (x[3] - x[2] ** 2) ** 2
    coupling = 10 * (x[1] + x[3] - 2) ** 2 + 0.1 * (x[1] - x[3]) ** 2
    return pairs + (1 - x[0]) ** 2 + (1 - x[2]) ** 2 + coupling


def _in_units(function, start, units):
    return {"fun": lambda x: function(x / units), "x0": np.multiply(start, units)}


TUNED = {
    "Rosenbrock": {"fun": rosen, "x0": [-1.2, 1]},
    "Rosenbrock, with jac": {"fun": rosen, "x0": [-1.2, 1], "jac": rosen_der},
    "Rosenbrock in 10": {"fun": rosen, "x0": np.zeros(10)},
    "Rosenbrock in 10, with jac": {"fun": rosen, "x0": np.zeros(10), "jac": rosen_der},
    "Rosenbrock, bounded": {"fun": rosen, "x0": [-1.2, 1], "bounds": [(None, 0.5), (None, None)]},
    "Rosenbrock in units of 1e-3 and 1e3": _in_units(rosen, [-1.2, 1], np.array([1e-3, 1e3])),
    "a bowl": {"fun": lambda x: (x[0] - 1) ** 2 + 10 * (x[1] + 2) ** 2, "x0": [0, 0]},
    "a bowl at 1e-4 and 1e4, from 1": {
        "fun": lambda x: (x[0] * 1e4 - 3) ** 2 + (x[1] / 1e4 - 2) ** 2,
        "x0": [1, 1],
    },
    "logistic": {"fun": _logistic, "x0": np.zeros(8)},
    "logistic, with jac": {
        "fun": _logistic,
        "x0": np.zeros(8),
        "jac": lambda w: _X.T @ (expit(_X @ w) - _LABELS) / len(_X) + 0.01 * w,
    },
    "a decay": {"fun": _decay, "x0": [1, 1, 0]},
    "a decay in units of 1e6, 1e-4 and 1": _in_units(_decay, [1, 1, 0], np.array([1e6, 1e-4, 1])),
    "Brown's badly scaled": {
        "fun": lambda x: (x[0] - 1e6) ** 2 + (x[1] - 2e-6) ** 2 + (x[0] * x[1] - 2) ** 2,
        "x0": [1, 1],
    },
}
KEPT_OUT = {
    "Wood": {"fun": _wood, "x0": [-3, -1, -3, -1]},
    "Beale": {
        "fun": lambda x: sum(
            (c - x[0] + x[0] * x[1] ** k) ** 2 for k, c in enumerate((1.5, 2.25, 2.625), 1)
        ),
        "x0": [1, 1],
    },
    "Himmelblau": {
        "fun": lambda x: (x[0] ** 2 + x[1] - 11) ** 2 + (x[0] + x[1] ** 2 - 7) ** 2,
        "x0": [0, 0],
    },
    "Powell's badly scaled": {
        "fun": lambda x: (1e4 * x[0] * x[1] - 1) ** 2 + (np.exp(-x).sum() - 1.0001) ** 2,
        "x0": [0, 1],
    },
    "a normal likelihood near 50,000": {
        "fun": lambda p: np.sum((_SAMPLE - p[0]) ** 2) / (2 * p[1] ** 2) + 100 * np.log(p[1]),
        "x0": [4e4, 1e3],
        "bounds": [(None, None), (1e-6, None)],
    },
    "least squares in 20": {"fun": lambda x: np.sum((_ROOT @ x - 1) ** 2), "x0": np.zeros(20)},
    "log-sum-exp in 5": {"fun": lambda x: logsumexp(_ROOT[:, :5] @ x), "x0": np.ones(5)},
    "Wood in units from 1e-3 to 1e3": _in_units(_wood, [-3, -1, -3, -1], np.logspace(-3, 3, 4)),
}
