"""How a table's columns shape the bowl that gradient descent must cross."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.linear import LinearProblem
from gradrace.solvers.newton import is_wide

POOR_CONDITION = 1e3
_LANCZOS_STEPS, _LANCZOS_CELLS = 60, 2**23
_MOST_BLAMED = 4


@dataclass(frozen=True)
class Conditioning:
    """The shape of the Hessian at the start, which for classes is where it is largest."""

    stable_lr: float
    # Over the directions that change the model. For a very wide table, it is at least this.
    condition: float
    # The columns that make up the steepest direction, and the flattest.
    steep: list[str]
    flat: list[str]


def conditioning(problem: LinearProblem) -> Conditioning:
    curvatures, axes = _by_products(problem) if is_wide(problem.training) else _by_matrix(problem)
    names = problem.names.columns
    steep, flat = _main_columns(axes[0], names), _main_columns(axes[-1], names)
    sharpest, flattest = curvatures[0], curvatures[-1]
    return Conditioning(float(2 / sharpest), float(sharpest / flattest), steep, flat)


def _by_matrix(problem: LinearProblem) -> tuple[Array, Array]:
    """Falling curvatures with their directions, from the root so that small ones keep digits."""
    standard = problem.standard_objective
    root, scaling = standard.root, standard.rows.scaling
    sizes = np.linalg.svd(root, compute_uv=False)
    rank = int((sizes > 1e-12 * sizes[0]).sum())
    if standard is not problem.objective:
        spreads = np.divide(1, scaling.factors, where=scaling.factors > 0, out=0 * scaling.factors)
        as_trained = problem.training.scaling
        raw = root[:, :-1] * spreads + np.outer(root[:, -1], scaling.centres - as_trained.centres)
        root = np.column_stack([raw * as_trained.factors, root[:, -1]])
    curvature = problem.loss.start_curvature_of(problem.outputs)
    _, sizes, axes = np.linalg.svd(root, full_matrices=False)
    sizes, axes = sizes[:rank], axes[:rank]
    penalised = axes * np.sqrt(problem.objective.penalties)
    if penalised.any():
        stacked = np.vstack([np.diag(sizes), penalised.T / curvature**0.5])
        _, sizes, turn = np.linalg.svd(stacked, full_matrices=False)
        axes = turn @ axes
    return curvature * np.maximum(sizes, 1e-150 * sizes[0]) ** 2, axes


def _by_products(problem: LinearProblem) -> tuple[Array, Array]:
    """The same within a Krylov space, which finds the steepest direction well."""
    shape = problem.outputs, problem.training.columns + 1
    product = problem.objective.hessian_product(np.zeros(shape))
    basis: list[Array] = []
    images = [product(np.random.default_rng(0).normal(size=shape)).ravel()]
    for _ in range(int(np.clip(_LANCZOS_CELLS // len(problem.start), 8, _LANCZOS_STEPS))):
        fresh = images[-1]
        for earlier in basis * 2:
            fresh = fresh - earlier * (earlier @ fresh)
        if np.linalg.norm(fresh) <= 1e-8 * np.linalg.norm(images[-1]):
            break
        basis.append(fresh / np.linalg.norm(fresh))
        images.append(product(basis[-1].reshape(shape)).ravel())
    values, vectors = np.linalg.eigh(np.array(basis) @ np.array(images[1:]).T)
    kept = values > 1e-12 * values[-1]
    axes = (vectors[:, kept].T @ np.array(basis)).reshape(-1, *shape)
    return values[kept][::-1], np.linalg.norm(axes, axis=1)[::-1]


def _main_columns(axis: Array, names: Sequence[str]) -> list[str]:
    shares = axis**2
    largest = np.argsort(-shares)[:_MOST_BLAMED]
    main = [place for place in largest if shares[place] >= shares.max() / 4]
    found = [names[place] if place < len(names) else "the intercept" for place in main]
    return [f"column {name}" if name.isdigit() else name for name in found]
