"""A typed formula as a problem."""

import copy
from collections.abc import Sequence
from functools import cached_property, reduce
from operator import or_
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels.call import Call, bind
from gradrace.kernels.formula import Tape, formula_gradient
from gradrace.kernels.threads import StopFlag
from gradrace.notation.parser import Formula
from gradrace.problems.function import Function
from gradrace.problems.problem import Sampling
from gradrace.tracing.conditions import with_guarded_branches
from gradrace.tracing.derivatives import gradient
from gradrace.tracing.intervals import Enclosure, Interval, enclose
from gradrace.tracing.levels import SUM, is_worthwhile, run_levels
from gradrace.tracing.program import Program
from gradrace.tracing.value import NUMPY_OPS, Value, lift, variable

# A longer gradient is interpreted from a tape, since compiling it would take too long.
_MOST_COMPILED_INSTRUCTIONS = 1000
# From so many variables on, it pays to find the zeros of the Hessian.
_FEWEST_TO_SHARE = 30
_QUICK = {"input", "constant", "add", "subtract", "negative", "multiply", "chain", "divide", "abs"}
# In quick operations: what any other costs, and the most that one run takes by default.
_CALL_COST, _MOST_USUAL_WORK = 40, 1.5e8


class FormulaProblem(Function):
    """A formula, recorded as programs for its value, its gradient and its Hessian.

    The programs name inputs and outputs by position, so formulas that differ only in their
    variables' names share kernels.
    """

    def __init__(
        self,
        formula: Formula,
        start: Sequence[float],
        noise: float = 0.0,
        box: Interval | None = None,
    ) -> None:
        self.formula, self.noise = formula, noise
        self._inputs = [variable(str(place)) for place in range(len(start))]
        given = dict(zip(formula.variables, self._inputs, strict=True))
        self.value = Program.record({"value": formula.value}).expanded.applied(given)["value"]
        self._slopes = gradient(with_guarded_branches(self.value), self._inputs)
        self.value_program = _record([self.value])
        # log(x) has a finite slope outside its domain, so the value must signal the break.
        self.slope_program = _record([*self._slopes[:-1], self._slopes[-1] + 0.0 * self.value])
        is_long = len(self.slope_program.instructions) > _MOST_COMPILED_INSTRUCTIONS
        self._tape = Tape.of(self.slope_program, len(start)) if is_long else None
        super().__init__(list(formula.variables), start, box)

    def from_start(self, start: Sequence[float]) -> "FormulaProblem":
        """Returns the same problem with another start."""
        return FormulaProblem(self.formula, start, self.noise, self.box)

    @cached_property
    def curvature_program(self) -> Program:
        """The program for the Hessian times a vector, whose entries are the inputs v0, v1, ..."""
        terms = (variable(f"v{place}") * slope for place, slope in enumerate(self._slopes))
        return _record(gradient(sum(terms, lift(0.0)), self._inputs))

    def lanes(self, runs: int) -> int:
        # An interpreted operation costs about the same however many runs share it.
        usual = super().lanes(runs)
        return 2 * usual if self._tape and runs > usual > 1 else usual

    def bind_gradient(
        self, params: Array, grads: Array, sampling: Sampling, stop: StopFlag
    ) -> Call:
        packs, size, lanes = params.shape
        return bind(
            formula_gradient,
            self._tape.operations if self._tape else self.slope_program,
            lanes,
            tape=self._tape.arguments(lanes) if self._tape else {},
            params=params,
            grads=grads,
            box=self.box and np.concatenate(self.box),
            size=size,
            packs=packs,
            noise=float(self.noise if sampling.batch_size else 0),
            seed=sampling.seed,
            stop=stop,
        )

    def evaluate(self, points: Array) -> Array:
        values = np.array(_run(self.value_program, _named(points), points.shape[1:])[0])
        return np.where(self.allows(points), values, np.nan) if self.box else values

    def gradient(self, points: Array) -> Array:
        slopes = _run(self.slope_program, _named(points), points.shape[1:])
        return np.where(self.held(points, slopes), 0.0, slopes) if self.box else slopes

    def hessians(self, points: Array) -> Array:
        probes = self._probes[0]
        inputs = _named(points) | _named(probes[..., None], "v")
        found = self._spread(
            _run(self.curvature_program, inputs, (probes.shape[1], points.shape[1]))
        )
        return self.freed(self.pinned(points).T, found) if self.box else found

    def slope_bounds(self, points: Array) -> Interval:
        found = bounds(self.slope_program, Interval.around(points))
        return Interval(*np.where(self.pinned(points), 0.0, found)) if self.box else found

    def curvature_bounds(self, points: Array, radii: Array) -> Interval:
        held = self.pinned(points)
        box = Interval.around(points, np.where(held, 0.0, radii))
        units = _named_bounds(Interval.around(self._probes[0][..., None]), "v")
        results = enclose(self.curvature_program, _named_bounds(box) | units).results
        smooth = self.enclosure(box).smooth
        ends = _stacked_bounds(results, (self._probes[0].shape[1], points.shape[1]))
        found = (self._spread(np.where(smooth, end, np.nan)) for end in ends)
        if not self.box:
            return Interval(*found)
        # The slope on a bound says nothing if the formula jumps just inside it.
        whole = Interval(*map(self.confine, Interval.around(points, radii)))
        continuous = enclose(self.value_program, _named_bounds(whole)).continuous
        is_known = np.reshape(continuous, (-1, 1, 1))
        return Interval(*(np.where(is_known, self.freed(held.T, end), np.nan) for end in found))

    @cached_property
    def _probes(self) -> tuple[Array, Array]:
        """Vectors whose products with the Hessian give all of it, and where it can be other than 0.

        Variables that no slope depends on together share one vector (Curtis, Powell and Reid 1974).
        """
        if self.size < _FEWEST_TO_SHARE:
            return np.eye(self.size), np.ones((self.size, self.size), bool)
        # Bit i of a slope's mask says whether that slope depends on variable i.
        bits = {str(at): 1 << at for at in range(self.size)}
        needs = _record(self._slopes).run(bits, lambda _, *args: reduce(or_, args), lambda _: 0)
        pattern = np.array(
            [[mask >> at & 1 for at in range(self.size)] for mask in needs.values()], bool
        )
        clashes = (pattern.T.astype(np.float32) @ pattern) > 0
        # Each variable gets the first colour that no earlier variable that it clashes with has.
        colours = np.zeros(self.size, int)
        for at in range(self.size):
            taken = colours[:at][clashes[at, :at]]
            colours[at] = np.isin(np.arange(at + 1), taken).argmin()
        return np.eye(colours.max() + 1)[colours], pattern

    def _spread(self, products: Array) -> Array:
        """Returns whole Hessians from their products with the probes.

        The shape goes from (variables, probes, points) to (points, variables, variables).
        """
        probes, pattern = self._probes
        return np.where(pattern, products.transpose(2, 0, 1)[..., probes.argmax(axis=1)], 0.0)

    def pinned(self, points: Array) -> Array:
        """Returns where a bound holds a variable back, beyond any rounding."""
        if not self.box:
            return np.zeros(points.shape, bool)
        low, high = bounds(self.slope_program, Interval.around(points))
        slopes = _run(self.slope_program, _named(points), points.shape[1:])
        return self.held(points, np.where((low > 0) | (high < 0) | np.isinf(slopes), slopes, 0))

    @cached_property
    def without_bounds(self) -> "FormulaProblem":
        """The same formula over its whole domain."""
        twin = copy.copy(self)
        twin.box = None
        return twin

    def enclosure(self, box: Interval) -> Enclosure:
        """Returns bounds on the value. Where none are known, it counts as not continuous."""
        results, continuous, smooth = enclose(self.value_program, _named_bounds(box))
        known = ~np.isnan(results["0"].low) & ~np.isnan(results["0"].high)
        return Enclosure(results, continuous & known, smooth & known)

    def effort(self, batch_size: int | None) -> float:
        return 3.0 * (self._work if self._tape else len(self.slope_program.instructions))

    def usual_budget(self) -> int:
        # A formula so long that a race would take minutes gets fewer steps.
        return next((n for n in (10_000, 1000, 100) if n * self._work <= _MOST_USUAL_WORK), 30)

    @cached_property
    def _work(self) -> int:
        """The cost of one gradient, counted in quick operations."""
        return sum(
            1 if step.op in _QUICK else _CALL_COST for step in self.slope_program.instructions
        )

    def summary(self) -> dict[str, Any]:
        return {
            "kind": "formula",
            "formula": self.formula.text,
            "variables": self.variables,
            "start": self.start.tolist(),
            "noise": self.noise,
            **({"bounds": np.transpose(self.box).tolist()} if self.box else {}),
        }


def bounds(program: Program, box: Interval) -> Interval:
    """Returns bounds on the program's outputs over each box."""
    return _stacked_bounds(enclose(program, _named_bounds(box)).results, box.low.shape[1:])


def _record(values: Sequence[Value]) -> Program:
    return Program.record(_named(values))


def _named(rows: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the rows by their positions, which is how programs name inputs and outputs."""
    return {f"{prefix}{place}": row for place, row in enumerate(rows)}


def _named_bounds(box: Interval, prefix: str = "") -> dict[str, Interval]:
    return _named(map(Interval, *box), prefix)


def _stacked(results: Any, shape: tuple[int, ...]) -> Array:
    return np.stack([np.broadcast_to(result, shape) for result in results])


def _stacked_bounds(results: dict[str, Interval], shape: tuple[int, ...]) -> Interval:
    return Interval(*(_stacked(ends, shape) for ends in zip(*results.values(), strict=True)))


def _run(program: Program, inputs: dict[str, Any], shape: tuple[int, ...]) -> Array:
    """Returns the program's outputs in this shape. A long one takes like operations together."""
    if not is_worthwhile(program, shape):
        return _stacked(program.run_numpy(inputs).values(), shape)

    def operate(op: str, *args: Array) -> Any:
        return (args[0] * args[1]).cumsum(axis=0)[-1] if op == SUM else NUMPY_OPS[op](*args)

    with np.errstate(all="ignore"):
        return np.asarray(run_levels(program, inputs, shape, operate))
