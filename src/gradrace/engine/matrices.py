"""Steps the tensors that a rule takes as whole matrices.

Products and reductions are compiled into the step. A rule that needs more, such as SOAP with its
eigenvectors, is run by library calls between the kernels.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.stored import within
from gradrace.engine.runs import Recipe, Runs
from gradrace.kernels.call import Call, bind
from gradrace.kernels.lanes import Packing, zeros
from gradrace.kernels.matrix_step import step_matrix
from gradrace.kernels.random import CACHE_LINE
from gradrace.problems.problem import Gradient
from gradrace.rules.rule import Rule
from gradrace.tracing.tensors import is_run_wide


def matrices_of(problem: Gradient, rule: Rule) -> dict[int, tuple[slice, tuple[int, ...]]]:
    """Returns the parameters and the shape of each tensor that the rule takes as a matrix.

    The keys are their places among the problem's tensors.
    """
    found, first = {}, 0
    for place, (shape, hidden) in enumerate(problem.tensors()):
        span = slice(first, first := first + math.prod(shape))
        if rule.takes_matrix(shape, hidden):
            found[place] = span, shape
    return found


def has_compiled_matrices(problem: Gradient, recipe: Recipe) -> bool:
    """Returns whether the rule takes matrices, and a kernel can step them all."""
    shapes = [shape for _, shape in matrices_of(problem, recipe.rule).values()]
    return bool(shapes) and all(recipe.matrix_step(shape).plan for shape in shapes)


class CompiledMatrices:
    """Steps the matrices of a run that lies alone. Their state has the run as its first axis."""

    def __init__(self, problem: Gradient, runs: Runs, packing: Packing) -> None:
        self._recipe = recipe = runs.recipe
        self._spans, self._dtype = matrices_of(problem, recipe.rule), problem.dtype
        numbers = recipe.step.constants(problem.dtype, recipe.budget)
        numbers["lr"] = runs.rates[packing.first]
        self._scalars = {name: np.array([value]) for name, value in numbers.items()}
        # The kernel of the other tensors leaves its reductions over the whole run here.
        totals = (name for each in recipe.step.update.passes for name, _ in each.outputs)
        self.shared = {name: np.zeros(1) for name in filter(is_run_wide, totals)}
        self.state: dict[str, Array] = {}
        for place, (_, shape) in self._spans.items():
            for name, start in recipe.matrix_step(shape).state.items():
                key, array = f"{place}.state.{name}", zeros((1, *shape), problem.dtype)
                array[0] = runs.shaped[key][..., packing.first] if key in runs.shaped else start
                self.state[key] = array

    def after(self, others: Call, arrays: Mapping[str, Array]) -> Call:
        """Returns the whole step, given that of the other tensors."""
        step = others
        for place, (span, shape) in self._spans.items():
            matrix = self._recipe.matrix_step(shape)
            assert matrix.plan
            plan, constants = matrix.plan
            own = {
                name: arrays[name][0, span] for name in ("param", "grad", "stops") if name in arrays
            }
            sizes = (
                math.prod(shape[side] for side in sides)
                for each in plan.passes
                for sides in each.sides
            )
            buffer_size = -(-max(sizes) // CACHE_LINE) * CACHE_LINE
            numbers = {name: np.array([value]) for name, value in constants.items()}
            step = bind(
                step_matrix,
                matrix.staged.clock,
                plan,
                before=step,
                scalars=self._scalars | self.shared | numbers,
                arrays=own | within(self.state, f"{place}."),
                rows=shape[0],
                columns=shape[1],
                space=zeros((plan.buffer_count, buffer_size), self._dtype),
                buffer_size=buffer_size,
            )
        return step


class LibraryMatrices:
    """Steps the matrices of a pack of runs. Their state has the run as its first axis."""

    def __init__(self, problem: Gradient, runs: Runs, packing: Packing) -> None:
        self._recipe = recipe = runs.recipe
        self._spans, mine = matrices_of(problem, recipe.rule), slice(packing.first, packing.stop)
        self._steps = {
            place: recipe.matrix_step(shape) for place, (_, shape) in self._spans.items()
        }
        self._rates, self._count = runs.rates[mine].astype(problem.dtype), len(runs.rates[mine])
        self._constants = recipe.step.constants(problem.dtype, recipe.budget)
        self.state = {
            name: np.ascontiguousarray(np.moveaxis(array[..., mine], -1, 0))
            for name, array in runs.shaped.items()
        }

    def moved(self, t: int, arrays: Mapping[str, Array]) -> dict[int, Array]:
        """Returns their new values. The `arrays`, (packs, parameters, lanes), stay as they are."""
        flat = {
            name: arrays[name].swapaxes(1, 2).reshape(-1, arrays[name].shape[1])[: self._count]
            for name in ("param", "grad", "stops", "is_weight")
            if name in arrays
        }
        shared: dict[str, Any] = {**self._constants, "t": t, "lr": self._rates}
        if (update := self._recipe.step.update).passes:
            given = {**flat, **update.clock.run_numpy(shared), "lr": self._rates[:, None]}
            totals = update.totals(given, flat["grad"], run_wide=True)
            shared |= {
                name: total[:, 0].astype(self._rates.dtype) for name, total in totals.items()
            }
        moved = {}
        for place, (span, shape) in self._spans.items():
            inputs = {
                name: np.ascontiguousarray(each[:, span]).reshape(-1, *shape)
                for name, each in flat.items()
            }
            prefix = f"{place}."
            inputs |= {
                name.removeprefix(prefix): at
                for name, at in self.state.items()
                if name.startswith(prefix)
            }
            results = self._steps[place].run_numpy(shared | inputs)
            moved[place] = results.pop("param", inputs["param"])
            self.state |= {prefix + name: array for name, array in results.items()}
        return moved

    def write(self, moved: Mapping[int, Array], params: Array) -> None:
        packs, _, lanes = params.shape
        # Spare lanes repeat the last run.
        runs = np.arange(packs * lanes).clip(max=self._count - 1)
        for place, values in moved.items():
            params[:, self._spans[place][0]] = values[runs].reshape(packs, lanes, -1).swapaxes(1, 2)
