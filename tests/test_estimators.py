import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import regression_data
from sklearn.datasets import load_diabetes, load_iris
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import check_estimator

from gradrace.sklearn import GDClassifier, GDRegressor


@pytest.mark.parametrize("estimator", [GDRegressor(), GDClassifier()], ids=str)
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


def test_partial_fit_on_batches_that_lack_a_class():
    x, y = load_iris(return_X_y=True)
    names, model = np.array(["a", "b", "c"])[y], GDClassifier()
    model.partial_fit(x[:5], names[:5], classes=["c", "b", "a"])
    for rows in np.array_split(np.random.default_rng(0).permutation(1500) % 150, 60):
        model.partial_fit(x[rows], names[rows])
    assert model.score(x, names) > 0.93
