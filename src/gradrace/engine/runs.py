"""Runs as a value: arrays and plain numbers that can be stored, split and joined."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.stored import within
from gradrace.engine.solvers import Solver
from gradrace.problems.problem import Compiled, Sampling
from gradrace.rules.rule import Rule
from gradrace.rules.step import MatrixStep, Step
from gradrace.rules.tracing import Target, retraced, trace_matrix, trace_step


@dataclass(frozen=True, eq=False)
class Recipe:
    """What runs share when they differ only in numbers: the rate, and their rule's settings."""

    optimizer: Rule | Solver
    sampling: Sampling
    budget: int
    # The steps after which history is recorded, from 0 to the budget.
    marks: Array
    # Where the path would not fit in memory, history holds the losses instead.
    keeps_path: bool = True
    target: Target = Target()  # noqa: RUF009

    @property
    def rule(self) -> Rule:
        assert isinstance(self.optimizer, Rule)
        return self.optimizer

    @cached_property
    def step(self) -> Step:
        return trace_step(self.rule, self.target)

    def matrix_step(self, shape: tuple[int, ...]) -> MatrixStep:
        if shape not in self._matrix_steps:
            self._matrix_steps[shape] = trace_matrix(self.rule, self.step, shape, self.target)
        return self._matrix_steps[shape]

    @cached_property
    def _matrix_steps(self) -> dict[tuple[int, ...], MatrixStep]:
        return {}

    def for_other(self, optimizer: Rule | Solver, **changes: Any) -> Recipe:
        """Returns a copy for another optimizer, which is traced again only if it must be."""
        twin = replace(self, optimizer=optimizer, **changes)
        if isinstance(optimizer, Rule) and isinstance(self.optimizer, Rule):
            step = (
                self.step if optimizer is self.rule else retraced(self.step, self.rule, optimizer)
            )
            vars(twin).update({"step": step} if step else {})
            if optimizer is self.rule:
                vars(twin)["_matrix_steps"] = self._matrix_steps
        return twin

    @property
    def state(self) -> Mapping[str, float]:
        """What each parameter starts by remembering."""
        return self.step.state if isinstance(self.optimizer, Rule) else {}

    @property
    def carry(self) -> Mapping[str, float]:
        return self.step.carry if isinstance(self.optimizer, Rule) else {}

    @property
    def reports_elsewhere(self) -> bool:
        return isinstance(self.optimizer, Rule) and self.step.reports_elsewhere


@dataclass(frozen=True, eq=False)
class Runs:
    """The last axis of every array is the run. A run that has broken holds NaN from then on."""

    recipe: Recipe
    step: int
    rates: Array
    # Those in which the runs differ, by the names of the clock's inputs.
    settings: Mapping[str, Array]
    # Fewer than `step` where a run overflowed or left the domain.
    taken: Array
    params: Array
    # The parameters as they are reported, which a rule may set apart from `params`.
    positions: Array
    state: Mapping[str, Array]
    carry: Mapping[str, Array]
    # For each mark so far: the positions, or the loss where the recipe keeps no path.
    history: Array
    # The state of a rule's matrices, by tensor and name. It gets its shapes in the first steps.
    shaped: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def begin(
        cls,
        problem: Compiled,
        recipe: Recipe,
        rates: Sequence[float],
        variants: Sequence[tuple[Recipe, int]] = (),
    ) -> Runs:
        """Returns runs at their start, one for each rate.

        `variants` gives the settings of so many runs each. Their programs are the recipe's.
        """
        count, start = len(rates), problem.start_for(recipe.sampling.seed)
        params = np.broadcast_to(start[:, None], (len(start), count))
        recipes, counts = zip(*variants or [(recipe, count)], strict=True)

        def by_run(values: list[Mapping[str, float]]) -> dict[str, Array]:
            return {name: np.repeat([one[name] for one in values], counts) for name in values[0]}

        settings = by_run([each.step.settings for each in recipes]) if recipes[1:] else {}
        return cls(
            recipe,
            step=0,
            rates=np.array(rates, np.float64),
            settings={name: values for name, values in settings.items() if np.ptp(values)},
            taken=np.zeros(count, np.int64),
            params=params,
            positions=params,
            state={
                name: np.broadcast_to(values if np.ptp(values) else values[0], params.shape)
                for name, starts in by_run([each.state for each in recipes]).items()
                for values in [starts.astype(params.dtype)]
            },
            carry={
                name: starts.astype(float)
                for name, starts in by_run([each.carry for each in recipes]).items()
            },
            history=params[None] if recipe.keeps_path else np.full((1, count), problem.start_loss),
        )

    def __len__(self) -> int:
        return len(self.rates)

    def blank(self, by_run: bool) -> Runs:
        """Returns room for the same runs at a later step. `by_run` keeps each run together."""

        def room() -> Array:
            return np.empty(self.params.shape, self.params.dtype, "F" if by_run else "C")

        params = room()
        return replace(
            self,
            taken=self.taken.copy(),
            params=params,
            positions=room() if self.recipe.reports_elsewhere else params,
            state={name: room() for name in self.state},
            carry={name: array.copy() for name, array in self.carry.items()},
        )

    def without_parameters(self) -> Runs:
        """Returns the runs with only what ranking needs."""
        nothing = np.zeros((0, len(self)), self.params.dtype)
        return replace(self, params=nothing, positions=nothing, state={}, shaped={})

    def stored(self, to_go_on: bool = True) -> dict[str, Array]:
        """Returns the arrays for a checkpoint. Runs that will not go on need no state."""
        arrays = {"step": np.array(self.step), "rates": self.rates, "taken": self.taken}
        arrays |= {"positions": self.positions, "history": self.history}
        if to_go_on and self.step:
            arrays |= {"params": self.params} if self.recipe.reports_elsewhere else {}
            arrays |= {f"state.{name}": array for name, array in self.state.items()}
            arrays |= {f"carry.{name}": array for name, array in self.carry.items()}
            arrays |= {f"shaped.{name}": array for name, array in self.shaped.items()}
        return arrays

    def restored(self, stored: Mapping[str, Array]) -> Runs:
        """Returns these runs, as far as an earlier process got with them."""
        if (
            not np.array_equal(stored["rates"], self.rates)
            or stored["positions"].shape != self.params.shape
            or stored["history"].shape[1:] != self.history.shape[1:]
        ):
            raise InputError("the checkpoint holds other runs than this job has. Name a new file.")
        return replace(
            self,
            step=int(stored["step"]),
            taken=stored["taken"],
            params=stored.get("params", stored["positions"]),
            positions=stored["positions"],
            state={name: stored.get(f"state.{name}", array) for name, array in self.state.items()},
            carry={name: stored.get(f"carry.{name}", array) for name, array in self.carry.items()},
            history=stored["history"],
            shaped=within(stored, "shaped."),
        )

    def select(self, indices: Array | Sequence[int]) -> Runs:
        return _combine([self], lambda arrays: arrays[0][..., indices])

    def join(self, other: Runs) -> Runs:
        if other.recipe is not self.recipe or other.step != self.step:
            raise ValueError("only runs of one recipe, at one step, can be joined")
        return _combine([self, other], lambda arrays: np.concatenate(arrays, axis=-1))


def _combine(parts: Sequence[Runs], merge: Callable[[list[Array]], Array]) -> Runs:
    first = parts[0]
    return replace(
        first,
        rates=merge([part.rates for part in parts]),
        settings={name: merge([part.settings[name] for part in parts]) for name in first.settings},
        taken=merge([part.taken for part in parts]),
        params=merge([part.params for part in parts]),
        positions=merge([part.positions for part in parts]),
        state={name: merge([part.state[name] for part in parts]) for name in first.state},
        carry={name: merge([part.carry[name] for part in parts]) for name in first.carry},
        shaped={name: merge([part.shaped[name] for part in parts]) for name in first.shaped},
        history=merge([part.history for part in parts]),
    )
