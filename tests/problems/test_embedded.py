"""The embedded network's kernels, against PyTorch's autograd on the definition of the layer."""

import numpy as np
import pytest
import torch

import gradrace
from gradrace.engine.advance import advance
from gradrace.engine.matrices import has_compiled_matrices
from gradrace.engine.runs import Recipe, Runs
from gradrace.kernels import lanes
from gradrace.losses.catalog import Logistic, Softmax, Squared
from gradrace.models.blend import Ensemble
from gradrace.problems.data import Task
from gradrace.problems.embedded import Design, EmbeddedNetwork, Spread
from gradrace.problems.network import NetworkProblem
from gradrace.problems.problem import Sampling
from gradrace.problems.supervised import Examples, rows_of
from gradrace.rows.bins import Bins, Source
from gradrace.rows.dense import DenseRows
from gradrace.rows.scaling import Scaling

ROWS, FILL = 333, 0.125


def table():
    """Two numbers, the first with blanks, and a category of three levels."""
    rng = np.random.default_rng(0)
    numbers = np.column_stack([rng.lognormal(size=ROWS), rng.integers(0, 5, ROWS)])
    numbers[::9, 0] = FILL
    features = np.hstack([numbers, np.eye(3)[rng.integers(0, 3, ROWS)]])
    rows = DenseRows(features, np.zeros(ROWS), Scaling.none(5))
    return features, Bins.of(rows, [Source(0, 0, FILL), Source(1), Source(2, 3)])


def embedded(loss, classes, design):
    (features, bins), rng = table(), np.random.default_rng(1)
    outputs = loss.outputs(classes)
    coded = bins.positions(features, np.float32, outputs)
    coded[:, 3:] = rng.normal(size=(ROWS, outputs))
    targets = rng.integers(0, classes, ROWS, np.int32) if classes else rng.normal(size=ROWS)
    rows = DenseRows(coded, targets, Scaling.none(3 + outputs), weights=rng.uniform(1, 3, ROWS))
    task = Task(loss, list(range(classes)) or None, 0.0, 0.0, True)
    spread = Spread.of(bins, coded[:, :3])
    return EmbeddedNetwork(rows, task, design, spread, [], np.zeros(outputs)), spread


def gradient(problem, point, step=1):
    params = lanes.zeros((1, len(point), 1), np.float32)
    params[0, :, 0], grads = point, lanes.zeros(params.shape, np.float32)
    problem.bind_gradient(params, grads, Sampling(), np.zeros(1, np.int64))(step)
    return grads[0, :, 0]


def reference_scores(problem, spread, point):
    """Each number is a line plus dense, centred ramps, as the docs define it."""
    bins, positions = spread.bins, torch.tensor(problem.training.features, dtype=torch.float64)
    shapes = [tensor.shape for tensor in problem.tensors()]
    parts = torch.split(point, [int(np.prod(shape)) for shape in shapes])
    entries, extras, *layers = (part.reshape(one) for part, one in zip(parts, shapes, strict=True))
    lines, scales, values = *extras.reshape(2, 3, 4), []
    for column in range(3):
        first, count, at = bins.firsts[column], bins.knot_counts[column], positions[:, column]
        own, value = slice(first, first + count), entries[first + at.long()]
        if count:
            ramps = (at[:, None] - torch.arange(count)).clip(0, 1)
            ramps = ramps - ramps[at < count].mean(0)
            gain = problem.design.ramp_gain * (48 / (count - 1)) ** 0.5
            heights = gain * entries[own] + torch.tensor(spread.rises[own])[:, None] * lines[column]
            value = torch.where((at < count)[:, None], ramps @ heights, value)
        values.append(value * (1 + 8 * scales[column]))
    x = torch.cat(values, 1)
    for weights, biases in zip(layers[:-2:2], layers[1:-2:2], strict=True):
        x = x @ weights + biases
        step = ((x + 3) / 6).clip(0, 1)
        x = x.relu() if problem.design.activation == "relu" else x * step**2 * (3 - 2 * step)
    return x @ layers[-2] + layers[-1], positions[:, 3:]


@pytest.mark.parametrize(
    ("loss", "classes", "design"),
    [
        (Squared(), 0, Design((20, 7), "smooth", 0.0, 0.7)),
        (Logistic(), 2, Design((70,), "relu", 0.0, 0.3, corrects_linear=True)),
        (Softmax(), 19, Design((33, 16), "smooth", 0.0, 1.0, corrects_linear=True)),
    ],
)
def test_gradient_and_scores_match_autograd(loss, classes, design):
    problem, spread = embedded(loss, classes, design)
    point = np.random.default_rng(2).normal(0, 0.1, problem.size).astype(np.float32)
    leaf = torch.tensor(point, dtype=torch.float64, requires_grad=True)
    own, offsets = reference_scores(problem, spread, leaf)
    scores = own + design.corrects_linear * offsets
    targets, rows = torch.tensor(problem.training.targets), problem.training
    if classes > 2:
        losses = torch.nn.functional.cross_entropy(scores, targets.long(), reduction="none")
    elif classes:
        losses = torch.nn.functional.softplus(scores[:, 0] * (1 - 2 * targets))
    else:
        losses = (scores[:, 0] - targets) ** 2
    losses = losses + bool(classes) * 4 / ROWS * (scores**2).sum(1) / 2
    (losses * torch.tensor(rows.used_weights())).mean().backward()
    np.testing.assert_allclose(gradient(problem, point), leaf.grad, rtol=1e-4, atol=2e-6)
    ensemble = Ensemble(problem.widths, design.activation, problem.member(point)[None])
    found = ensemble.scores(spread.bins, spread.bins.positions(table()[0]))
    np.testing.assert_allclose(found, own.detach(), atol=2e-5)


def test_dropout_differs_by_step_and_keeps_the_mean():
    plain, _ = embedded(Squared(), 0, Design((40,), "relu", 0.0))
    dropping, _ = embedded(Squared(), 0, Design((40,), "relu", 0.4))
    point = np.random.default_rng(2).normal(0, 0.3, plain.size).astype(np.float32)
    # The output bias's gradient is linear in the units, so dropout must not move its mean.
    draws = np.array([gradient(dropping, point, step)[-1] for step in range(1, 401)])
    assert draws.std() > 1e-3
    assert abs(draws.mean() - gradient(plain, point)[-1]) < 4 * draws.std() / 20


def test_wild_blank_and_unseen_cells_have_their_places():
    features, bins = table()
    new = features[[1, 1, 1, 1]]
    new[0, 0], new[1, 0], new[2, 0], new[3, 2:] = 1e300, -1e300, FILL, 1 / 3
    positions, knots = bins.positions(new), bins.knot_counts[0]
    assert positions[:3, 0].tolist() == [knots - 1, 0, knots]
    assert positions[3, 2] == 0 < positions[0, 2]
    assert not np.isin(bins.knots[:knots], features[:, 0]).any()


@pytest.mark.parametrize("hidden", [(5,), (37, 37), (70, 9), (16, 80)])
@pytest.mark.parametrize("settings", [{}, {"clip": 0.1, "nesterov": False, "weight_decay": 0.3}])
def test_the_compiled_muon_step_matches_the_librarys(hidden, settings, monkeypatch):
    rng = np.random.default_rng(0)
    examples = Examples(rng.normal(size=(90, 21)), rng.normal(size=90), list(map(str, range(21))))
    task = Task(Squared(), None, 0.0, 1e-4, True, hidden=hidden)
    problem = NetworkProblem(rows_of(examples, None), None, task, examples.names)
    rule = gradrace.Muon(schedule="cosine", **settings)
    recipe = Recipe(rule, Sampling(32), 12, np.zeros(1, int), False, problem.target())

    def trained():
        (halfway,) = advance(problem, [Runs.begin(problem, recipe, [0.01, 0.03])], [5])
        return advance(problem, [halfway])[0].params

    assert has_compiled_matrices(problem, recipe)
    compiled = trained()
    for module in ("packs", "segments"):
        monkeypatch.setattr(f"gradrace.engine.{module}.has_compiled_matrices", lambda *_: False)
    np.testing.assert_allclose(compiled, trained(), rtol=1e-8, atol=1e-10)


def test_values_that_differ_only_by_rounding_share_a_knot():
    cosines = np.cos(2 * np.pi * (np.arange(700) % 7) / 7)[:, None]
    bins = Bins.of(DenseRows(cosines, np.zeros(700), Scaling.none(1)), [Source(0)])
    assert len(np.unique(cosines)) > bins.knot_counts[0] == 4
