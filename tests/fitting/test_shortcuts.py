"""The solver's shortcuts give what a fit from scratch gives."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.preprocessing import StandardScaler

import gradrace
from gradrace.fitting import solving
from gradrace.solvers.positive_definite import Inverses


@pytest.mark.parametrize("size", [1, 32, 33, 150])
def test_inverses_match_numpy(size):
    rng = np.random.default_rng(size)
    roots, added = rng.normal(size=(3, size, size)), rng.uniform(0.1, 1, (3, size))
    matrices, vectors = roots @ roots.mT, rng.normal(size=(3, size))
    expected = np.linalg.inv(matrices + added[:, None] * np.eye(size))
    inverses = Inverses.of(matrices, added)
    np.testing.assert_allclose(inverses.diagonals, np.einsum("lii->li", expected), rtol=1e-9)
    np.testing.assert_allclose(
        inverses.times(vectors), np.einsum("lij,lj->li", expected, vectors), atol=1e-9
    )


@pytest.fixture
def shortcuts(monkeypatch):
    """Says of each held-out fit whether it came from the fit on all rows."""
    taken, original = [], solving.optimum_without

    def spy(*arguments):
        weights = original(*arguments)
        taken.append(weights is not None)
        return weights

    monkeypatch.setattr(solving, "optimum_without", spy)
    return taken


def table(rows, columns=4):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    y = x @ rng.normal(size=columns) + rng.logistic(size=rows)
    return x * np.geomspace(0.01, 100, columns) + 7, y


@pytest.mark.parametrize("l2", [0, 1e-3])
def test_a_regressions_held_out_score_is_that_of_a_fit_without_those_rows(shortcuts, l2):
    x, y = table(50_000)
    score = gradrace.fit((x, y), l2=l2, time=np.arange(len(x))).score
    cut = len(x) - score["rows"]
    scaled = StandardScaler().fit(x[:cut]).transform(x)
    peer = Ridge(l2 * cut / 2).fit(scaled[:cut], y[:cut])
    expected = mean_squared_error(y[cut:], peer.predict(scaled[cut:]))
    assert shortcuts == [True] and score["rmse"] ** 2 == pytest.approx(expected, rel=1e-6)


def test_a_classifiers_held_out_score_is_that_of_a_fit_without_those_rows(shortcuts):
    x, y = table(50_000)
    score = gradrace.fit((x, y > 0), l2=0, time=np.arange(len(x))).score
    cut = len(x) - score["rows"]
    peer = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12)
    expected = log_loss(y[cut:] > 0, peer.fit(x[:cut], y[:cut] > 0).predict_proba(x[cut:]))
    assert shortcuts == [True] and score["log_loss"] == pytest.approx(expected, rel=1e-6)


def test_a_column_that_only_held_out_rows_determine_does_not_help_their_score(shortcuts):
    x, y = table(50_000)
    x[:, 0] = np.arange(len(x)) >= 45_000
    y += 30 * x[:, 0]
    score = gradrace.fit((x, y), l2=0, time=np.arange(len(x))).score
    assert not any(shortcuts) and score["rmse"] == pytest.approx(30 / 2**0.5, rel=0.02)


@pytest.mark.parametrize("l2", [0, 1e-6])
def test_a_start_from_a_sample_that_separates_still_ends_at_the_optimum(l2):
    x, y = table(40_000)
    labels = y > 0
    # So rare a column is all of one class in the sample, but not in the whole table.
    x[:, 0] = 0
    x[:40, 0], labels[:40] = 1, np.arange(40) > 0
    scaled = StandardScaler().fit_transform(x)
    peer = LogisticRegression(C=1 / l2 / len(x) if l2 else np.inf, solver="newton-cholesky")
    peer.set_params(tol=1e-13).fit(scaled, labels)
    model = gradrace.fit((x, labels), l2=l2)
    assert model.verdict == "minimum"
    np.testing.assert_allclose(model.predict_proba(x), peer.predict_proba(scaled), atol=1e-6)


def test_a_start_from_a_sample_that_misses_a_huge_count_still_ends_at_the_optimum():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40_000, 3))
    counts = rng.poisson(np.exp(x[:, 0])).astype(float)
    x[0, 0], counts[0] = 900, 5
    model = gradrace.fit((x, counts), loss="poisson", l2=0)
    peer = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-13).fit(x, counts)
    assert model.verdict == "minimum"
    np.testing.assert_allclose(list(model.coef.values()), peer.coef_, atol=1e-7)
