"""Sparse rows against the same numbers stored dense, and against other libraries."""

import tracemalloc

import numpy as np
import pytest
from helpers import numpy_loop
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge

import gradrace
from gradrace.rules.catalog import RULES
from gradrace.sklearn import GDClassifier, GDRegressor

VARIANTS = [
    "adam:beta2=0.95",
    "adam:eps=1e-3",
    "adam:eps_root=1e-6",
    "adamax:beta2=0.99",
    "momentum:gamma=0.99:dampening=0.5",
    "nesterov:form=textbook",
    "rmsprop:centered=true:momentum=0.8",
    "adagrad:lr_decay=0.001:initial_accumulator=0.1",
    "mbgd:weight_decay=0.1",
    "adamw:weight_decay=0.1",
    "lion:beta2=0.1",
    "adam:clip=0.05",
    "adam:weight_decay=0.01",
    "adam:beta2=0.5",
]


def zipf(rows=1500, columns=400, each=5, seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    chances = np.arange(1, columns + 1) ** -1.2
    places = rng.choice(columns, rows * each, p=chances / chances.sum())
    cells = rng.uniform(0.5, 1.5, rows * each), (np.repeat(np.arange(rows), each), places)
    x = sparse.csr_array(cells, shape=(rows, columns)).astype(dtype)
    return x, x @ rng.normal(size=columns) + rng.logistic(size=rows)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def on_both(x, y, **options):
    return (gradrace.race((own, y), scale=False, l2=0, **options) for own in (x, x.toarray()))


@pytest.mark.parametrize("spec", [*RULES, *VARIANTS])
def test_every_rule_ends_where_its_dense_run_does(spec):
    x, y = zipf()
    for batch, schedule in ((1, "constant"), (7, "cosine:warmup=0.1")):
        options = {"optimizer": spec, "epochs": 3, "batch_size": batch, "schedule": schedule}
        lazy, dense = on_both(x, y > 0, lr=np.geomspace(1e-4, 3, 16), **options)
        pairs = [
            (a, b) for a, b in zip(lazy.runs, dense.runs, strict=True) if b.lr <= dense.winner.lr
        ]
        assert max(distance(a.params, b.params) for a, b in pairs) < 1e-3
        assert lazy.winner.loss == pytest.approx(dense.winner.loss, rel=1e-3)


def test_adam_goes_on_moving_through_idle_steps():
    """A lazy Adam would stop at 0.1. Rows come shuffled, so the seed is one that leads with it."""
    x, y = sparse.csr_array(([1.0], ([0], [0])), shape=(50, 1)), np.eye(50)[0] * -0.5
    options = {
        "optimizer": "adam",
        "lr": 0.1,
        "batch_size": 1,
        "task": "regression",
        "scale": False,
    }
    runs = gradrace.race((x, y), steps=1, seeds=300, **options).runs
    seed = next(run.seed for run in runs if run.params[0])
    moved = gradrace.race((x, y), steps=50, seed=seed, **options).runs[0].params[0]
    assert moved == pytest.approx(-0.5965, abs=5e-5)


def test_own_rules_are_replayed_and_the_cost_is_named():
    class Restless(gradrace.Adam):
        def update(self, param, grad, state, lr, t):
            return super().update(param, grad, state, lr, t) + lr / t

    class Plain(gradrace.NAdam):
        def initial(self):
            return {}

    x, y = zipf(rows=700)
    lazy, dense = on_both(
        x, y, optimizer=[Restless, Plain, "nadam"], lr=0.003, epochs=2, batch_size=1
    )
    for ours, theirs in zip(lazy.runs[:2], dense.runs, strict=False):
        assert distance(ours.params, theirs.params) < 1e-12
    assert distance(lazy.runs[2].params, lazy.runs[1].params) < 1e-5
    assert "known for restless, plain, so" in lazy.notes[0] and not dense.notes


@pytest.mark.parametrize("penalty", [{"l2": 0.1}, {"l1": 0.01, "l2": 0}])
def test_full_batches_with_a_penalty_and_weights_match_dense(penalty):
    x, y = zipf(rows=300, columns=40)
    options = {"optimizer": "gd", "lr": 0.05, "steps": 200, "scale": False, **penalty}
    options |= {"weight": np.arange(300) % 3, "task": "classification"}
    lazy, dense = (
        gradrace.race((own, np.digitize(y, [-1, 1])), **options) for own in (x, x.toarray())
    )
    assert distance(lazy.runs[0].params, dense.runs[0].params) < 1e-12
    assert lazy.runs[0].loss == pytest.approx(dense.runs[0].loss, rel=1e-12)


def test_a_full_batch_follows_the_numpy_rule():
    x, y = zipf(rows=200, columns=30)
    ones = np.column_stack([x.toarray(), np.ones(200)])
    expected = numpy_loop(
        gradrace.Adam(0.01), lambda w: (ones @ w - y) @ ones / 100, np.zeros(31), 80
    )
    race = gradrace.race(
        (x, y), optimizer="adam", lr=0.01, steps=80, batch_size="full", scale=False
    )
    assert distance(race.runs[0].params, expected) < 1e-10


@pytest.mark.parametrize("spec", ["sgd", "momentum", "adagrad"])
def test_rare_columns_pay_a_strong_penalty_without_blowing_up(spec):
    x, y = zipf()
    race = gradrace.race(
        (x, y > 0), optimizer=spec, l2=0.1, scale=False, schedule="cosine", epochs=60
    )
    assert race.winner.verdict == "minimum"


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("penalty", [{"l2": 1e-2}, {"l1": 3e-3, "l2": 0}, {"l1": 3e-3}])
def test_storage_does_not_move_the_optimum(penalty, scale):
    x, y = zipf(rows=600, columns=120)
    year = 1e6 + np.arange(600.0)[:, None] % 7
    x = sparse.hstack([x, sparse.csr_array(year)], format="csr")
    lazy, dense = (
        gradrace.fit((own, y > 0), scale=scale, epochs=1, **penalty) for own in (x, x.toarray())
    )
    assert lazy.verdict == "minimum" and lazy.loss == pytest.approx(dense.loss, rel=1e-9)
    assert lazy.predict_proba(x) == pytest.approx(dense.predict_proba(x.toarray()), abs=1e-5)
    assert dense.predict_proba(x) == pytest.approx(lazy.predict_proba(x.toarray()), abs=1e-5)


@pytest.mark.parametrize("l1", [0, 1])
def test_wide_models_reach_the_optimum_of_scikit_learn(l1):
    x, y = zipf(rows=3000, columns=5000, each=12)
    strength, y = 3e-4, y > 0
    ours = GDClassifier(l2=strength * (1 - l1), l1=strength * l1, scale=False, epochs=1).fit(x, y)
    solver = {"solver": "liblinear", "intercept_scaling": 100} if l1 else {"solver": "newton-cg"}
    x.indices, x.indptr = x.indices.astype(np.int32), x.indptr.astype(np.int32)
    peer = LogisticRegression(C=1 / strength / 3000, l1_ratio=l1, tol=1e-7, max_iter=300, **solver)
    w, scores = peer.fit(x, y).coef_[0], peer.decision_function(x)
    best = np.logaddexp(0, np.where(y, -scores, scores)).mean()
    best += strength * (np.abs(w).sum() if l1 else w @ w / 2)
    assert ours.verdict_ == "minimum" and best * (1 - 1e-5) < ours.loss_ < best * (1 + 1e-8)
    assert not l1 or np.mean(ours.coef_ == 0) > 0.9


def test_every_format_gives_the_same_run_and_is_left_as_it_was():
    x, y = zipf(rows=200, columns=50)
    halves = x.data.repeat(2)[::-1] / 2, x.indices.repeat(2)[::-1], (x.nnz - x.indptr[::-1]) * 2
    messy = sparse.csr_matrix(halves, shape=x.shape)
    wide = sparse.csr_array(
        (x.data, x.indices.astype(np.int64), x.indptr.astype(np.int64)), x.shape
    )

    def params(matrix, targets=y):
        return gradrace.race((matrix, targets), optimizer="adam", lr=0.01, epochs=2).runs[0].params

    for form in (wide, *map(x.asformat, ("csc", "coo", "lil", "dok", "bsr"))):
        assert np.array_equal(params(form), params(x))
    assert np.array_equal(params(messy, y[::-1]), params(x[::-1], y[::-1]))
    assert messy.nnz == 2 * x.nnz
    assert np.array_equal(params((x > 1).astype(np.int8)), params((x > 1).astype(float)))


def test_bad_matrices_are_refused():
    x, y = zipf(rows=20, columns=9)
    x.data[x.indptr[3]] = np.nan
    with pytest.raises(gradrace.InputError, match=f"NaN at row 3, column {x.indices[x.indptr[3]]}"):
        gradrace.race((x, y))
    x.indices[0] = 9
    with pytest.raises(gradrace.InputError, match="not a valid sparse matrix"):
        gradrace.race((x, y))
    with pytest.raises(gradrace.InputError, match="the limit is 134,217,728"):
        gradrace.race((sparse.csr_array((20, 2 * 10**9)), y))


def test_a_matrix_without_entries_gets_the_mean():
    assert gradrace.fit((sparse.csr_array((4, 3)), [1, 2, 3, 6])).intercept == pytest.approx(3)


def test_empty_columns_cost_nothing(tmp_path):
    x, y = zipf(rows=300, columns=50)
    wide = sparse.csr_array((x.data, x.indices * 2_000_000, x.indptr), shape=(300, 10**8))
    expected = gradrace.fit((x, y), l2=0.01, epochs=1)
    tracemalloc.start()
    gradrace.fit((wide, y), l2=0.01, epochs=1).save(tmp_path / "wide.model")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    model = gradrace.load(tmp_path / "wide.model")
    assert peak < 80e6 and model.features == 10**8
    assert model.predict(wide) == pytest.approx(expected.predict(x))
    assert model.coef["2000000"] == pytest.approx(expected.coef["1"])


def test_estimators_report_all_columns_and_go_on_from_a_fit():
    x, y = zipf(rows=400, columns=6000)
    ours = GDRegressor(l2=0.01, scale=False, epochs=1).fit(x, y)
    assert ours.coef_ == pytest.approx(
        Ridge(2, solver="cholesky").fit(x.toarray(), y).coef_, abs=1e-4
    )
    more, answers = zipf(rows=400, columns=6000, seed=1)
    before = ours.score(more, answers)
    assert ours.partial_fit(more, answers).score(more, answers) > before


def test_partial_fit_matches_dense():
    x, y = zipf()
    models = [GDRegressor(optimizer="adam", lr=0.01, batch_size=2, scale=False) for _ in "ab"]
    for first in range(0, 1500, 500):
        part = x[first : first + 500]
        for model, rows in zip(models, (part, part.toarray()), strict=True):
            model.partial_fit(rows, y[first : first + 500])
    assert distance(models[0].coef_, models[1].coef_) < 1e-4


def test_the_frequency_view_shows_what_adagrad_does():
    x, y = zipf(rows=4000)
    race = gradrace.race(
        (x, y > 0), optimizer=["adagrad", "sgd"], lr=0.05, l2=0, batch_size=1, epochs=2
    )
    drawn = (line.get_ydata() for line in race.plot("frequency").get_lines())
    lines = dict(zip((place.label for place in race.ranking), drawn, strict=True))
    assert lines["sgd"] == pytest.approx(0.05 * 0.5)
    assert lines["adagrad"][0] > 20 * lines["adagrad"][-1]
    with pytest.raises(gradrace.InputError, match="needs a linear model on sparse data"):
        gradrace.race("line").plot("frequency")


def test_a_race_too_large_for_its_memory_gives_the_same_runs(monkeypatch):
    x, y = zipf(rows=300, columns=2000)
    options = {"optimizer": ["adam", "adagrad"], "epochs": 2}
    roomy = gradrace.race((x, y), **options)
    monkeypatch.setattr("gradrace.racing.lanes._TRIFLE", 0)
    monkeypatch.setattr("gradrace.base.memory.machine_memory", lambda: 3 * 10**6)
    tight = gradrace.race((x, y), **options)
    assert [run.loss for run in tight.runs] == [run.loss for run in roomy.runs]
    assert all(
        np.array_equal(a.params, b.params) for a, b in zip(tight.runs, roomy.runs, strict=True)
    )
    monkeypatch.setattr("gradrace.base.memory.machine_memory", lambda: 10**5)
    with pytest.raises(gradrace.InputError, match=r"one run of 2,001 parameters needs 192 KB"):
        gradrace.race((x, y), **options)


def test_validation_rows_may_be_stored_either_way():
    x, y = zipf(rows=90, columns=2500)
    forms = (x[:60], x[:60].toarray()), (x[60:], x[60:].toarray())
    options = {"optimizer": "adagrad", "lr": 0.1, "epochs": 2, "scale": False}
    losses = [
        gradrace.race((own, y[:60]), validation=(held, y[60:]), **options).winner.validation_loss
        for own in forms[0]
        for held in forms[1]
    ]
    assert losses == pytest.approx([losses[0]] * 4)


@pytest.mark.parametrize(("effect", "l2"), [(5, 0), (0, 0), (0, 1e-3)])
def test_a_wide_optimum_that_one_step_reaches_is_confirmed(effect, l2):
    levels = np.repeat(np.arange(3000), 2)
    x = sparse.csr_array((np.ones(6000), levels, np.arange(6001)))
    y = np.tile([1.0, 3.0], 3000) + effect * (-1) ** levels
    model = gradrace.fit((x, y), l2=l2, validation=0, task="regression", epochs=1)
    assert (model.verdict, model.loss) == ("minimum", pytest.approx(1))
