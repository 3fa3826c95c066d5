"""What each loss states about itself is true, and the log-link losses match statsmodels."""

import pickle
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import with_ones
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics import mean_tweedie_deviance

import gradrace
from gradrace.losses.catalog import all_losses, parse_loss
from gradrace.sklearn import GDRegressor

POWERS = {"gamma": 2, "tweedie:power=1.5": 1.5, "tweedie:power=1.2": 1.2}
AMOUNTS = [name for name, kind in all_losses().items() if not kind().has_classes]

pytestmark = pytest.mark.filterwarnings("ignore:Predicted .* far outside")


def claims(loss, rows=400, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2))
    sizes = np.full(rows, 3) if loss == "gamma" else rng.poisson(2, rows)
    return x * [1, 50], np.exp(x @ [0.5, -0.3]) * rng.gamma(sizes)


@pytest.mark.parametrize("name", AMOUNTS)
def test_derivatives_and_degree_are_as_stated(name):
    loss, rng = replace(parse_loss(name), delta=0.7), np.random.default_rng(0)
    scores, targets = rng.normal(size=(50, 1)), rng.gamma(2, size=50)
    here, up, down = (loss.terms(scores + step, targets) for step in (0, 1e-6, -1e-6))
    assert here.slopes == pytest.approx((up.values - down.values) / 2e-6, abs=1e-6)
    assert here.curvatures == pytest.approx((up.slopes - down.slopes) / 2e-6, abs=1e-6)
    factor, offset = loss.link.score_units(0, 1000)
    larger = loss.terms(scores * factor + offset, targets * 1000, 1000).values
    assert larger == pytest.approx(here.values * 1000**loss.degree)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e9])
@pytest.mark.parametrize("loss", POWERS)
def test_coefficients_and_errors_are_those_of_statsmodels(loss, unit):
    (x, y), weights = claims(loss), np.arange(400) % 5 + 0.5
    family = sm.families.Tweedie(var_power=POWERS[loss])
    peer = sm.GLM(y, with_ones(x), family, var_weights=weights).fit(tol=1e-14)
    model = gradrace.fit((x, y * unit), loss=loss, weight=weights)
    found = [*model.coef.values(), model.intercept - np.log(unit)]
    assert model.verdict == "minimum" and found == pytest.approx(peer.params, rel=1e-6)
    assert [*model.errors.values(), model.intercept_error] == pytest.approx(peer.bse, rel=1e-6)


@pytest.mark.parametrize("loss", POWERS)
def test_a_penalty_means_what_it_does_in_scikit_learn(loss):
    x, y = claims(loss)
    peer = TweedieRegressor(
        power=POWERS[loss], link="log", alpha=2, solver="newton-cholesky", tol=1e-12
    )
    ours = pickle.loads(pickle.dumps(GDRegressor(loss=loss, l2=2, scale=False).fit(x, 300 * y)))
    assert ours.predict(x) == pytest.approx(peer.fit(x, 300 * y).predict(x), rel=1e-6)


@pytest.mark.parametrize("hidden", [None, 4])
@pytest.mark.parametrize("loss", POWERS)
def test_a_race_reports_half_the_deviance(loss, hidden):
    x, y = claims(loss)
    options = {"optimizer": "adam", "lr": 0.02, "epochs": 60, "schedule": "cosine", "validation": 0}
    run = gradrace.race((x, 300 * y), loss=loss, hidden=hidden, **options).winner
    deviance = mean_tweedie_deviance(300 * y, run.model.predict(x), power=POWERS[loss])
    assert run.loss == pytest.approx(deviance / 2, rel=1e-6) and (
        hidden or run.verdict == "minimum"
    )


@pytest.mark.parametrize("loss", list(POWERS)[:2])
def test_streamed_saved_and_with_intervals(loss, tmp_path):
    (x, y), (new_x, new_y) = claims(loss, 20_000), claims(loss, 5000, seed=1)
    pl.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y}).write_parquet(path := tmp_path / "a")
    gradrace.fit(path, loss=loss, memory="1MB").save(tmp_path / "m")
    model = gradrace.load(tmp_path / "m")
    assert "streamed" in " ".join(model.notes) and loss.partition(":")[0] in str(model)
    assert model.predict(new_x) == pytest.approx(gradrace.fit((x, y), loss=loss).predict(new_x))
    low, high = model.predict_frame(new_x, interval=0.9)["low", "high"].to_numpy().T
    assert np.mean(new_y > high) == pytest.approx(0.05, abs=0.015) and np.mean(new_y < low) < 0.065


@pytest.mark.parametrize(
    ("loss", "shift", "message"),
    [
        ("gamma", 0, "above 0, unlike y. For amounts that may be 0, use --loss tweedie"),
        ("tweedie", -1, "from 0 up"),
        ("tweedie:power=3", 0, "a power from 1 to 2"),
        ("tweedie:pwer=1.5", 0, "no setting 'pwer'. Did you mean power"),
        ("gamma:delta=1", 1, "no setting 'delta'. It has none"),
    ],
)
def test_wrong_targets_and_settings_are_refused(loss, shift, message):
    x, y = claims("tweedie")
    with pytest.raises(gradrace.InputError, match=message):
        gradrace.fit((x, y + shift), loss=loss)
    with pytest.raises(gradrace.InputError, match=message):
        GDRegressor(loss=loss).partial_fit(x, y + 1).partial_fit(x, y + shift)
