"""Measures how well conditioned a linear model's loss is, and finds the columns to blame."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.facts import verdicts as reasons
from gradrace.facts.fact import Fact
from gradrace.problems.linear import LinearProblem
from gradrace.solvers.newton import is_wide

# Above this condition number, the columns are blamed for a slow run.
POOR_CONDITION = 1e3
# The most vectors in a Krylov basis, and the most numbers that they may hold together.
_LANCZOS_STEPS, _LANCZOS_CELLS = 60, 2**23
_MOST_BLAMED = 4


@dataclass(frozen=True)
class Conditioning:
    """The shape of the Hessian at the start, which for classes is where it is largest."""

    # The rate below which gradient descent is stable.
    stable_lr: float
    # The condition number, over the directions that change the model. For a very wide table, it
    # is a lower bound.
    condition: float
    # The columns that make up the steepest direction, and the flattest.
    steep: list[str | Fact]
    flat: list[str | Fact]


def conditioning(problem: LinearProblem) -> Conditioning:
    """Returns the conditioning of the loss, in the scaling that runs train on."""
    curvatures, axes = _by_products(problem) if is_wide(problem.training) else _by_matrix(problem)
    names = problem.names.columns
    steep, flat = _main_columns(axes[0], names), _main_columns(axes[-1], names)
    sharpest, flattest = curvatures[0], curvatures[-1]
    return Conditioning(float(2 / sharpest), float(sharpest / flattest), steep, flat)


def _by_matrix(problem: LinearProblem) -> tuple[Array, Array]:
    """Returns the Hessian's eigenvalues from the largest down, and its eigenvectors as rows."""
    # A root of the Gram matrix keeps the digits of small curvatures.
    standard = problem.standard_objective
    sizes = np.linalg.svd(standard.root, compute_uv=False)
    rank = int((sizes > 1e-12 * sizes[0]).sum())
    root = standard.root if standard is problem.objective else _root_as_trained(problem)
    curvature = problem.loss.start_curvature_of(problem.outputs)
    _, sizes, axes = np.linalg.svd(root, full_matrices=False)
    sizes, axes = sizes[:rank], axes[:rank]
    penalised = axes * np.sqrt(problem.objective.penalties)
    if penalised.any():
        stacked = np.vstack([np.diag(sizes), penalised.T / curvature**0.5])
        _, sizes, turn = np.linalg.svd(stacked, full_matrices=False)
        axes = turn @ axes
    return curvature * np.maximum(sizes, 1e-150 * sizes[0]) ** 2, axes


def _root_as_trained(problem: LinearProblem) -> Array:
    """Returns the root of the standardised columns, converted to the scaling that runs train on."""
    root, scaling = problem.standard_objective.root, problem.standard_objective.rows.scaling
    spreads = np.divide(1, scaling.factors, where=scaling.factors > 0, out=0 * scaling.factors)
    as_trained = problem.training.scaling
    raw = root[:, :-1] * spreads + np.outer(root[:, -1], scaling.centres - as_trained.centres)
    return np.column_stack([raw * as_trained.factors, root[:, -1]])


def _by_products(problem: LinearProblem) -> tuple[Array, Array]:
    """Returns what `_by_matrix` does, but within a Krylov space and without forming the Hessian.

    That finds the steepest direction well, and may miss the flattest.
    """
    shape = problem.outputs, problem.training.columns + 1
    product = problem.objective.hessian_product(np.zeros(shape))
    basis: list[Array] = []
    images = [product(np.random.default_rng(0).normal(size=shape)).ravel()]
    for _ in range(int(np.clip(_LANCZOS_CELLS // len(problem.start), 8, _LANCZOS_STEPS))):
        fresh = images[-1]
        # A second pass removes what rounding left of the earlier vectors.
        for earlier in (*basis, *basis):
            fresh = fresh - earlier * (earlier @ fresh)
        if np.linalg.norm(fresh) <= 1e-8 * np.linalg.norm(images[-1]):
            break
        basis.append(fresh / np.linalg.norm(fresh))
        images.append(product(basis[-1].reshape(shape)).ravel())
    values, vectors = np.linalg.eigh(np.array(basis) @ np.array(images[1:]).T)
    kept = values > 1e-12 * values[-1]
    axes = (vectors[:, kept].T @ np.array(basis)).reshape(-1, *shape)
    return values[kept][::-1], np.linalg.norm(axes, axis=1)[::-1]


def _main_columns(axis: Array, names: Sequence[str]) -> list[str | Fact]:
    """Returns the few columns that have the largest shares in a direction."""
    shares = axis**2
    largest = np.argsort(-shares)[:_MOST_BLAMED]
    return [_column(index, names) for index in largest if shares[index] >= shares.max() / 4]


def _column(index: int, names: Sequence[str]) -> str | Fact:
    """Returns the column as a sentence names it. The intercept comes after all columns."""
    if index >= len(names):
        return reasons.TheIntercept()
    return reasons.NumberedColumn(number=names[index]) if names[index].isdigit() else names[index]
