"""A typed formula as a problem."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gradrace.kernels.call import Call, bind
from gradrace.kernels.formula import formula_gradient
from gradrace.kernels.tape import Tape
from gradrace.kernels.threads import StopFlag
from gradrace.problems.notation.parser import Formula
from gradrace.problems.problem import Array, Problem, Sampling, Scale
from gradrace.results.errors import InputError
from gradrace.tracing.derivatives import gradient
from gradrace.tracing.program import Program
from gradrace.tracing.value import Value, lift, variable

_BLOW_UP = 1e3
_SAME_LOSS = 1e-9
_MOST_COMPILED_INSTRUCTIONS = 1000


class FormulaProblem(Problem):
    working_share = 1e-3

    def __init__(self, formula: Formula, start: Sequence[float], noise: float = 0.0) -> None:
        self.formula, self.noise = formula, noise
        self.dtype, self.start = np.dtype(np.float64), np.array(start, np.float64)
        # Named by position, formulas that differ only in their letters share a kernel.
        inputs = [variable(str(place)) for place in range(len(self.start))]
        value = Program.record({"value": formula.value}).run(
            dict(zip(formula.variables, inputs, strict=True)),
            lambda op, *args: Value(op, args),
            lift,
        )["value"]
        slopes = gradient(value, inputs)
        # log(x) has a finite slope outside its domain, so the value must signal the break.
        slopes[-1] = slopes[-1] + 0.0 * value
        self._value = Program.record({"value": value})
        self._slopes = Program.record({str(place): slope for place, slope in enumerate(slopes)})
        long = len(self._slopes.instructions) > _MOST_COMPILED_INSTRUCTIONS
        self._tape = Tape.of(self._slopes, len(inputs)) if long else None
        self.start_loss = float(self.evaluate(self.start[:, None])[0])
        self.start_gradient = self.gradient(self.start[:, None])[:, 0]
        self._check_start()
        self._reach = max(float(np.abs(self.start).max()), 1.0)
        self.ceiling = self.start_loss + _BLOW_UP * self._relief()

    def bind_gradient(
        self, params: Array, grads: Array, sampling: Sampling, stop: StopFlag
    ) -> Call:
        packs, size, lanes = params.shape
        return bind(
            formula_gradient,
            self._tape.operations if self._tape else self._slopes,
            lanes,
            tape=self._tape.arguments(lanes) if self._tape else {},
            params=params,
            grads=grads,
            size=size,
            packs=packs,
            noise=float(self.noise if sampling.batch_size else 0),
            seed=sampling.seed,
            stop=stop,
        )

    def evaluate(self, points: Array) -> Array:
        return np.array(_run(self._value, points)[0])

    def gradient(self, points: Array) -> Array:
        return _run(self._slopes, points)

    def is_stochastic(self, batch_size: int | None) -> bool:
        return bool(self.noise and batch_size)

    def scale(self, batch_size: int | None) -> Scale:
        steepest = float(np.abs(self.start_gradient).max())
        if self.is_stochastic(batch_size) and self.noise > steepest:
            return Scale(self.noise, self._reach)
        return Scale(steepest or 1.0, self._line_minimum)

    def tolerance(self, loss: float) -> float:
        # Tied to the descent, it survives rescaling; capped, it survives a very high start.
        descent = max(self.start_loss - loss, 0.0)
        return _SAME_LOSS * min(descent, max(abs(loss), 1.0)) + 4 * math.ulp(loss)

    def summary(self) -> dict[str, Any]:
        return {
            "kind": "formula",
            "formula": self.formula.text,
            "variables": list(self.formula.variables),
            "start": self.start.tolist(),
            "noise": self.noise,
        }

    @cached_property
    def _line_minimum(self) -> float:
        """How far downhill from the start the formula first stops falling."""
        steepest = np.abs(self.start_gradient).max()
        if not steepest:
            return self._reach
        downhill = -self.start_gradient[:, None] / steepest
        distances = self._reach * 2.0 ** np.arange(-40, 40)
        slopes = self.gradient(self.start[:, None] + downhill * distances)
        with np.errstate(all="ignore"):
            along = (slopes * downhill).sum(axis=0)
        stopped = ~(along < 0) & (along != -np.inf)
        return float(distances[stopped.argmax()]) if stopped.any() else self._reach

    def _relief(self) -> float:
        """How much the formula varies around its start."""
        directions = np.random.default_rng(0).choice([-1.0, 1.0], (len(self.start), 8))
        around = self.evaluate(self.start[:, None] + self._reach * directions)
        with np.errstate(all="ignore"):
            changes = np.abs(around - self.start_loss)
        return float(max(abs(self.start_loss), changes[np.isfinite(changes)].max(initial=0.0)))

    def _check_start(self) -> None:
        if math.isfinite(self.start_loss) and np.isfinite(self.start_gradient).all():
            return
        shown = [f"{n}={v:g}" for n, v in zip(self.formula.variables, self.start, strict=True)][:8]
        what = "has no finite gradient" if math.isfinite(self.start_loss) else "has no finite value"
        raise InputError(
            f"the formula {what} at the start ({', '.join(shown)}). "
            "Give a --start inside its domain."
        )


def _run(program: Program, points: Array) -> Array:
    results = program.run_numpy({name: points[int(name)] for name in program.inputs})
    return np.stack([np.broadcast_to(result, points.shape[1:]) for result in results.values()])
