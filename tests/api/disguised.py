"""Functions whose minima are known, rotated, rescaled, shifted and raised by a constant."""

from dataclasses import dataclass

import numpy as np

# Each shape is a function of z[0], with its derivative. The other variables add a bowl.
SHAPES = {
    "bowl": ("z^2", lambda z, e: z**2, lambda z, e: 2 * z),
    "lopsided": ("exp(z) - z", lambda z, e: np.exp(z) - z, lambda z, e: np.exp(z) - 1),
    "quartic": ("z^4", lambda z, e: z**4, lambda z, e: 4 * z**3),
    "tail": ("exp(-z)", lambda z, e: np.exp(-z), lambda z, e: -np.exp(-z)),
    "bell": ("1/(1 + z^2)", lambda z, e: 1 / (1 + z**2), lambda z, e: -2 * z / (1 + z**2) ** 2),
    "shelf": ("z^3", lambda z, e: z**3, lambda z, e: 3 * z**2),
    "saddle": ("-E*z^2", lambda z, e: -e * z**2, lambda z, e: -2 * e * z),
    "wells": ("z^4 - E*z^2", lambda z, e: z**4 - e * z**2, lambda z, e: 4 * z**3 - 2 * e * z),
    "ramp": ("E*z", lambda z, e: e * z, lambda z, e: e),
}
WITHOUT_MINIMUM = ("tail", "bell", "shelf", "saddle", "ramp")


@dataclass
class Disguised:
    shape: str
    rotation: np.ndarray
    units: np.ndarray
    centre: np.ndarray
    weights: np.ndarray
    factor: float
    constant: float
    shallowness: float
    start: np.ndarray

    @classmethod
    def of(cls, shape, seed, most=4, decades=5, constants=(0, 1, -30, 1e3)):
        rng = np.random.default_rng([seed, list(SHAPES).index(shape)])
        size = int(rng.integers(1, most + 1))
        rotation = np.linalg.qr(rng.normal(size=(size, size)))[0] if seed % 4 else np.eye(size)
        units = 10 ** (rng.uniform(-decades, decades, size) * (seed % 3 > 0))
        centre, start = rng.normal(size=size) * rng.choice([0, 1, 10]), rng.normal(size=size)
        if shape in ("saddle", "wells", "ramp"):
            # From the ridge, the way down leads to the saddle.
            start[0] = 0
        factor = 10 ** rng.uniform(-3, 3)
        return cls(
            shape,
            rotation,
            units,
            centre,
            10 ** rng.uniform(-1, 1, size - 1),
            factor,
            factor * rng.choice(constants),
            10 ** rng.uniform(-9, -2),
            (rotation.T @ start + centre) * units,
        )

    def plain(self, x):
        """The point in the shape's own variables."""
        return self.rotation @ (x / self.units - self.centre)

    def __call__(self, x):
        z = self.plain(x)
        first = SHAPES[self.shape][1](z[0], self.shallowness)
        return self.factor * (first + self.weights @ z[1:] ** 2) + self.constant

    def jac(self, x):
        z = self.plain(x)
        slopes = [SHAPES[self.shape][2](z[0], self.shallowness), *(2 * self.weights * z[1:])]
        return self.factor * (self.rotation.T @ slopes) / self.units

    def wrong_jac(self, x):
        """It vanishes a little to one side in the variable that has the smallest unit."""
        return self.jac(x - 0.01 * self.units * (self.units == self.units.min()))

    @property
    def formula(self):
        scaled = [
            f"(x{at}/{unit:.17g} - ({centre:.17g}))"
            for at, (unit, centre) in enumerate(zip(self.units, self.centre, strict=True))
        ]
        first, *others = (
            "(" + " + ".join(f"({a:.17g})*{x}" for a, x in zip(row, scaled, strict=True)) + ")"
            for row in self.rotation
        )
        terms = [SHAPES[self.shape][0].replace("E", f"{self.shallowness:.17g}").replace("z", first)]
        terms += [f"{weight:.17g}*{z}^2" for weight, z in zip(self.weights, others, strict=True)]
        return f"{self.factor:.17g}*({' + '.join(terms)}) + ({self.constant:.17g})"

    def distance(self, x):
        """From the nearest minimum, in the shape's own variables."""
        if self.shape in WITHOUT_MINIMUM:
            return np.inf
        z = np.abs(self.plain(x))
        z[0] -= np.sqrt(self.shallowness / 2) if self.shape == "wells" else 0
        return np.abs(z).max()
