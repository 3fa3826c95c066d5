"""Steps the matrices in a pack of runs by library calls, between the kernels."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.engine.runs import Runs
from gradrace.kernels.lanes import Packing
from gradrace.problems.problem import Gradient
from gradrace.rules.rule import Rule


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


class Matrices:
    """Their state is kept apart from the kernels' arrays, with the run as its first axis."""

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
