"""Curves to fit: NIST's 27 sets, and seeded ones of other families."""

import re
from typing import NamedTuple

import numpy as np

from benchmarks.commands import DATA


class Task(NamedTuple):
    formula: str
    columns: dict[str, np.ndarray]
    # The best residual sum that is known, with its parameters and, for NIST, their errors.
    rss: float
    values: np.ndarray
    errors: np.ndarray | None = None
    starts: np.ndarray | None = None

    def function(self):
        """For the peers, which take Python. The formulas here are the benchmark's own."""
        right = self.formula.split("=")[1].replace("^", "**")
        inputs = [name for name in self.columns if name != "y"]
        source = f"lambda x, {', '.join(self.names)}: (lambda {', '.join(inputs)}: {right})(*x)"
        return eval(source, dict(vars(np)))

    @property
    def names(self):
        return [f"b{at + 1}" for at in range(len(self.values))]

    @property
    def x(self):
        return np.array([values for name, values in self.columns.items() if name != "y"])

    def rescaled(self, across, up):
        """The same problem in other units. A formula's own numbers change with them."""
        columns = {
            name: one * (up if name == "y" else across) for name, one in self.columns.items()
        }
        formula = self.formula.replace("x/12", f"x/{12 * across!r}").replace("/pi", f"*{up!r}/pi")
        return self._replace(formula=formula, columns=columns, rss=self.rss * up**2)


def nist():
    tasks = {}
    for file in sorted((DATA / "nist").glob("*.dat")):
        text = file.read_text()
        model = re.search(r"\n *(y|log\[y\]) *=(.*?)\+ *e\s", text, re.S)
        table = np.array(re.findall(r"\n *b\d+ *=" + r" +(\S+)" * 4, text), float)
        rows = np.loadtxt(file, skiprows=60).T
        names = ["y", "x"] if len(rows) == 2 else ["y", "x1", "x2"]
        rows[0] = rows[0] if model[1] == "y" else np.log(rows[0])
        right = " ".join(model[2].split()).replace("[", "(").replace("]", ")")
        rss = float(re.search(r"Residual Sum of Squares: +(\S+)", text)[1])
        columns = dict(zip(names, rows, strict=True))
        tasks[file.stem] = Task(
            f"y = {right}", columns, rss, table[:, 2], table[:, 3], table[:, :2].T
        )
    return tasks


PEAK = "b{}*exp(-(x - b{})^2/(2*b{}^2))"
# Each formula, the range of x, and the range of each parameter.
TUNED = {
    "decay": ("b1*exp(-b2*x) + b3", (0, 10), [(1, 9), (0.2, 3), (-2, 2)]),
    "damped wave": (
        "b1*exp(-b2*x)*sin(b3*x + b4) + b5",
        (0, 20),
        [(1, 5), (0.05, 0.3), (1, 25), (-3, 3), (-1, 1)],
    ),
    "narrow peak": (
        PEAK.format(1, 2, 3) + " + b4",
        (400, 700),
        [(1, 5), (420, 680), (1, 5), (0, 9)],
    ),
    "three peaks": (
        " + ".join(PEAK.format(*range(at, at + 3)) for at in (1, 4, 7)),
        (0, 100),
        [*[(1, 5), (10, 35), (1, 6)], *[(1, 5), (40, 60), (1, 6)], *[(1, 5), (65, 90), (1, 6)]],
    ),
    "dose": (
        "b1 + (b2 - b1)/(1 + (b3/x)^b4)",
        (0.01, 100),
        [(0, 10), (50, 100), (1, 30), (0.7, 4)],
    ),
    "growth by year": (
        "b1/(1 + exp(-b2*(x - b3)))",
        (1950, 2020),
        [(1e5, 1e7), (0.08, 0.8), (1970, 2005)],
    ),
    "two waves": (
        "b1*sin(b2*x + b3) + b4*sin(b5*x + b6)",
        (0, 30),
        [(2, 4), (0.5, 6), (-3, 3), (0.5, 2), (7, 20), (-3, 3)],
    ),
    "power law": ("b1*(x + b2)^b3", (1, 500), [(1, 50), (1, 40), (-2.5, -0.3)]),
    "beats": ("b1*cos(b2*x)*cos(b3*x)", (0, 40), [(1, 5), (0.2, 0.9), (4, 12)]),
}
KEPT_OUT = {
    "Lorentzians": (
        "b1/(1 + ((x - b2)/b3)^2) + b4/(1 + ((x - b5)/b6)^2) + b7 + b8*x",
        (1000, 2000),
        [(2, 9), (1100, 1450), (5, 40), (2, 9), (1500, 1900), (5, 40), (0, 2), (-1e-3, 1e-3)],
    ),
    "Gompertz": ("b1*exp(-b2*exp(-b3*x))", (0, 48), [(1, 900), (2, 30), (0.1, 0.4)]),
    "stretched decay": ("b1*exp(-(x/b2)^b3)", (1e-9, 1e-6), [(1, 9), (5e-8, 4e-7), (0.4, 2.5)]),
    "Arrhenius": ("b1*exp(-b2/(8.314*x))", (280, 400), [(1e6, 1e9), (2e4, 7e4)]),
    "inhibition": ("b1*x/(b2 + x + x^2/b3)", (0.1, 200), [(1, 90), (1, 20), (20, 200)]),
    "resonance": (
        "b1/sqrt((b2^2 - x^2)^2 + (b3*x)^2)",
        (10, 300),
        [(1e3, 1e5), (50, 250), (3, 30)],
    ),
    "chirp": ("b1*cos(b2*x^2 + b3)", (0, 6), [(1, 5), (0.5, 4), (-3, 3)]),
    "two steps": (
        "b1*tanh((x - b2)/b3) + b4*tanh((x - b5)/b6) + b7",
        (-5, 5),
        [(1, 3), (-4, -1), (0.1, 0.8), (-3, -1), (1, 4), (0.1, 0.8), (-9, 9)],
    ),
    "absorption": ("b1*(exp(-b2*x) - exp(-b3*x))", (0, 24), [(5, 90), (0.05, 0.3), (0.8, 4)]),
    "diffraction": ("b1*(sin(b2*(x - b3))/(x - b3))^2", (-9, 9), [(1, 5), (0.7, 3), (-2, 2)]),
}


def seeded(family, seed, rows=300):
    """With 3% noise. The best residual sum is SciPy's, from the true values."""
    from scipy.optimize import least_squares

    right, (low, high), ranges = family
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(low, high, rows)) if seed % 2 else np.linspace(low, high, rows)
    values = np.array([rng.uniform(*ends) for ends in ranges])
    function = Task(f"y = {right}", {"x": x}, 0, values).function()
    y = (exact := function([x], *values)) + 0.03 * exact.std() * rng.normal(size=rows)
    with np.errstate(all="ignore"):
        best = least_squares(
            lambda point: function([x], *point) - y, values, x_scale="jac", method="lm"
        )
    return Task(f"y = {right}", {"x": x, "y": y}, 2 * best.cost, best.x)
