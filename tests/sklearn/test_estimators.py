import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import regression_data
from joblib import Parallel, cpu_count, delayed, parallel_config
from sklearn.datasets import load_diabetes, load_iris
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import check_estimator

from gradrace import FitError
from gradrace.kernels.threads import thread_count
from gradrace.sklearn import GDClassifier, GDRegressor

BEST = [
    pytest.param(kind(model="best", budget=1), marks=pytest.mark.slow)
    for kind in (GDRegressor, GDClassifier)
]


@pytest.mark.parametrize("estimator", [GDRegressor(), GDClassifier(), *BEST], ids=str)
def test_scikit_learns_checks(estimator):
    results = check_estimator(estimator, on_skip=None, on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("library", [pd, pl])
def test_unscaled_frames(library):
    x, y = load_diabetes(return_X_y=True, scaled=False)
    frame = library.DataFrame({f"c{at}": column for at, column in enumerate(x.T)})
    model = pickle.loads(pickle.dumps(GDRegressor().fit(frame, library.Series(y))))
    assert model.coef_ == pytest.approx(LinearRegression().fit(x, y).coef_)
    assert (model.score(frame, y), model.verdict_) == (pytest.approx(0.5177, abs=1e-4), "minimum")
    assert model.loss_curve_[0] > model.loss_curve_[-1] == model.loss_


def test_in_a_pipeline_and_a_search():
    x, y = load_iris(return_X_y=True)
    pipeline = make_pipeline(PolynomialFeatures(), GDClassifier())
    search = GridSearchCV(pipeline, {"gdclassifier__l2": [1e-3, 1e3]}, cv=3, scoring="neg_log_loss")
    assert search.fit(x, y).best_params_ == {"gdclassifier__l2": 1e-3}


def test_partial_fit_learns_from_single_unscaled_rows_and_survives_a_pickle():
    x, y = regression_data(1500, 3)
    x, model = x * [1, 1000, 0.01] + 50, GDRegressor()
    for rows in [*np.arange(20)[:, None], *np.array_split(np.arange(20, 1500), 40)] * 3:
        model = pickle.loads(pickle.dumps(model.partial_fit(x[rows], y[rows])))
    assert model.score(x, y) > LinearRegression().fit(x, y).score(x, y) - 0.01


def test_partial_fit_is_the_race_one_epoch_at_a_time():
    x, y = regression_data()
    options = {"optimizer": "adam", "lr": 0.1, "batch_size": "full"}
    stepwise = GDRegressor(**options)
    for _ in range(9):
        stepwise.partial_fit(x, y)
    with pytest.warns(UserWarning, match="not the optimum"):
        assert stepwise.coef_ == pytest.approx(GDRegressor(epochs=9, **options).fit(x, y).coef_)


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (GDRegressor, "f8", {"loss": "huber", "fit_intercept": False, "batch_size": 8}),
        (GDRegressor, "f4", {"optimizer": "prodigy", "l2": 0.1}),
        (GDRegressor, "f8", {"hidden": 4, "l1": 0.01}),
        (GDClassifier, "f8", {"class_weight": {0: 2, 1: 1}, "scale": False}),
    ],
)
def test_kept_kernels_change_no_bit_and_no_array(kind, dtype, options, monkeypatch):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(3, 2, (200, 5)).astype(dtype), rng.uniform(0.1, 2, 200)
    y, more = x.sum(axis=1), {}
    if kind is GDClassifier:
        y, more = (y > 15).astype(int), {"classes": [0, 1]}
    given = x.copy(), y.copy()

    def history():
        model, copies = kind(**copy.deepcopy(options)), []
        for first in range(0, 200, 24):
            rows = slice(first, first + 24)
            copies.append(
                copy.copy(model.partial_fit(x[rows], y[rows], **more, sample_weight=weights[rows]))
            )
            if first == 48:
                model.set_params(lr=0.01)
            if first == 96:
                getattr(model, "class_weight", {})[0] = 5
            if first == 144:
                model = pickle.loads(pickle.dumps(model))
        scores = "decision_function" if more else "predict"
        return [model.loss_curve_, *(getattr(each, scores)(x).tolist() for each in copies)]

    kept = history()
    monkeypatch.setattr("gradrace.fitting.online._MOST_ROWS_KEPT", 0)
    assert kept == history()
    assert all(map(np.array_equal, given, (x, y)))


def test_partial_fit_sees_a_parameter_that_was_changed_in_place():
    x, y = np.arange(8.0)[:, None], np.arange(8) % 2
    changed, replaced = (GDClassifier(class_weight={0: 1, 1: 1}) for _ in range(2))
    for model in (changed, replaced):
        model.partial_fit(x, y, classes=[0, 1])
    changed.class_weight[0] = 9
    replaced.set_params(class_weight={0: 9, 1: 1})
    assert changed.partial_fit(x, y).loss_ == replaced.partial_fit(x, y).loss_


def test_partial_fit_goes_on_from_the_last_sound_model_after_diverging():
    x = np.arange(8.0)[:, None]
    hit, spared = (GDRegressor(optimizer="momentum", lr=0.01, scale=False) for _ in range(2))
    for model in (hit, spared):
        model.partial_fit(x, x[:, 0])
    with pytest.raises(FitError, match="diverged"):
        hit.partial_fit(x * 1e130, x[:, 0])
    assert hit.partial_fit(x, x[:, 0]).coef_ == spared.partial_fit(x, x[:, 0]).coef_


def test_partial_fit_on_batches_that_lack_a_class():
    x, y = load_iris(return_X_y=True)
    names, model = np.array(["a", "b", "c"])[y], GDClassifier()
    model.partial_fit(x[:5], names[:5], classes=["c", "b", "a"])
    for rows in np.array_split(np.random.default_rng(0).permutation(1500) % 150, 60):
        model.partial_fit(x[rows], names[rows])
    assert model.score(x, names) > 0.93


@pytest.mark.parametrize("kind", [GDRegressor, GDClassifier])
def test_a_batch_without_weight_changes_nothing(kind):
    x, y = regression_data()
    y, first = (y > 2, {"classes": [False, True]}) if kind is GDClassifier else (y, {})
    expected, model = kind().partial_fit(x, y, **first).partial_fit(x, y), kind()
    for given in (first, {}):
        model.partial_fit(x[:9] * 50, y[:9], sample_weight=np.zeros(9), **given).partial_fit(x, y)
    assert np.array_equal(model.coef_, expected.coef_)
    assert model.loss_curve_ == expected.loss_curve_
    with pytest.raises(ValueError, match="each of the 9 rows"):
        model.partial_fit(x[:9], y[:9], sample_weight=np.zeros(8))


def test_joblibs_thread_limit_holds(monkeypatch):
    for name in ("GRADRACE_THREADS", "MALLOC_TRIM_THRESHOLD_"):
        monkeypatch.delenv(name, raising=False)
    with parallel_config("loky", inner_max_num_threads=1):
        assert Parallel(2)(delayed(thread_count)() for _ in range(2)) == [1, 1]
    for limit, expected in [("1,4", 1), *((own, cpu_count()) for own in ("9999", "0", "", "x"))]:
        monkeypatch.setenv("OMP_NUM_THREADS", limit)
        assert thread_count() == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GRADRACE_THREADS", "3")
    assert thread_count() == 3
