"""`--model best`, on made-up tables whose truth is known."""

import json
import pickle
import warnings

import numpy as np
import polars as pl
import pytest
from helpers import command
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import log_loss

import gradrace
from gradrace.engine import advance
from gradrace.models.file import MODEL
from gradrace.sklearn import GDClassifier, GDRegressor

NOISE = 0.3


def curved(rows, seed=0):
    """A table with a wave, an interaction, a category, a date, and blanks that mean something."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, rows))
    town, day, is_blank = (
        rng.integers(0, 6, rows),
        rng.integers(0, 700, rows),
        rng.random(rows) < 0.1,
    )
    truth = np.sin(2 * a) + np.where(is_blank, 2, b * (town % 2)) + np.sin(day / 58.13) ** 2
    return pl.DataFrame(
        {
            "a": a,
            "b": pl.Series(np.where(is_blank, np.nan, b), nan_to_null=True),
            "c": c,
            "town": np.array(list("甲乙丙丁戊己"))[town],
            "day": (np.datetime64("2020-01-01") + day).astype(str),
            "y": truth + NOISE * rng.normal(size=rows),
        }
    ), truth


def rmse(predicted, truth):
    return float(np.sqrt(np.mean((np.asarray(predicted) - np.asarray(truth)) ** 2)))


def best(data, **options):
    return gradrace.fit(data, model="best", **options)


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        yield


@pytest.fixture(scope="module")
def fitted():
    return best(curved(2000)[0])


def test_it_beats_boosted_trees_and_its_score_is_honest(fitted):
    (training, _), (test, _) = curved(2000), curved(4000, 1)

    def coded(frame):
        town, day = frame["town"].rank("dense"), frame["day"].str.to_date().cast(pl.Int32)
        return frame.with_columns(town, day).drop("y").to_numpy()

    trees = HistGradientBoostingRegressor(random_state=0).fit(coded(training), training["y"])
    error, score = rmse(fitted.predict(test), test["y"]), fitted.score
    assert fitted.model == "blend"
    assert error < min(1.15 * NOISE, rmse(trees.predict(coded(test)), test["y"]))
    assert 0.97 * error < score["rmse"] < 1.12 * error
    linear = gradrace.fit(training)
    assert score["linear"]["rmse"] == pytest.approx(rmse(linear.predict(test), test["y"]), rel=0.05)
    assert "the linear model" in str(fitted) and not hasattr(fitted, "coef")


def test_intervals_cover_their_share(fitted):
    test, _ = curved(4000, 1)
    found = fitted.predict_frame(test, interval=0.9)
    assert 0.88 < ((found["low"] <= test["y"]) & (test["y"] <= found["high"])).mean() < 0.94


def test_a_saved_model_predicts_the_same_and_one_row_as_many(fitted, tmp_path):
    test, _ = curved(50, 1)
    fitted.save(tmp_path / "m")
    loaded = gradrace.load(tmp_path / "m")
    assert loaded.predict_frame(test, interval=0.8).equals(fitted.predict_frame(test, interval=0.8))
    assert str(loaded) == str(fitted)
    assert (
        pickle.loads(pickle.dumps(fitted)).predict(test).tolist() == fitted.predict(test).tolist()
    )
    model = best(curved(500)[0].drop("day"), budget=2)
    for frame in (test, test.to_pandas()):
        singly = [model.predict(frame[at : at + 1])[0] for at in range(50)]
        np.testing.assert_allclose(singly, model.predict(test), atol=1e-12)


@pytest.mark.parametrize("name", ["codes", "knot_counts", "members0", "features", "weights"])
def test_a_file_whose_parts_disagree_is_refused(fitted, tmp_path, name):
    fitted.save(path := tmp_path / "m")
    description, arrays = MODEL.read(path, lambda *parts: parts)
    array = arrays[f"blend.{name}"]
    arrays[f"blend.{name}"] = array + 50 if array.dtype == np.int64 else array[..., 1:]
    MODEL.write(path, description, arrays)
    with pytest.raises(gradrace.InputError, match="damaged"):
        gradrace.load(path)


def test_wild_values_and_unseen_levels_give_tame_predictions(fitted):
    test, _ = curved(200, 1)
    straight = best(curved(300)[0].with_columns(y=pl.col("a") + pl.col("y").shuffle(0) / 9))
    assert straight.model == "linear"
    for change in (
        {"a": 1e12},
        {"b": -1e12},
        {"town": pl.lit("new")},
        {"day": pl.lit("2900-01-01")},
    ):
        for model in (fitted, straight):
            assert np.abs(model.predict(test.with_columns(**change))).max() < 9


@pytest.mark.parametrize("rows", [12, 20, 60, 400])
def test_a_straight_table_gets_the_linear_model_and_is_told_so(rows):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, 3))
    y = x @ [1, -2, 0.5] + 0.5 * rng.normal(size=rows)
    model, linear = best((x, y)), gradrace.fit((x, y))
    assert (model.model, model.coef, model.score) == ("linear", linear.coef, linear.score)
    assert "model that you get" in " ".join(model.notes)


def test_coin_flips_score_a_half():
    rng, scores = np.random.default_rng(0), []
    for _ in range(4):
        scores.append(best((rng.normal(size=(600, 12)), rng.integers(0, 2, 600))).score)
    assert np.mean([score["accuracy"] for score in scores]) == pytest.approx(0.5, abs=0.03)
    assert min(score["log_loss"] for score in scores) > 0.68


@pytest.mark.parametrize("classes", [2, 5])
def test_probabilities_are_calibrated(classes):
    rng = np.random.default_rng(classes)
    x = rng.normal(size=(12_000, 4))
    logits = (
        np.sin(x[:, :1] * 2 + np.arange(classes)) * 2
        + np.outer(x[:, 1] * x[:, 2], range(classes)) / 2
    )
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    model = best((x[:2000], y[:2000]), task="classification")
    found, truth = model.predict_proba(x[2000:]), np.exp(logits[2000:])
    assert log_loss(y[2000:], found) < 1.1 * log_loss(y[2000:], truth / truth.sum(1, keepdims=True))
    bins, happened = (found * 5).astype(int).ravel(), np.eye(classes)[y[2000:]].ravel()
    gaps = np.bincount(bins, happened - found.ravel()) / np.bincount(bins)
    assert np.abs(gaps).max() < 0.06


def test_the_seed_alone_decides_the_model(monkeypatch):
    (training, _), (test, _) = curved(1500), curved(20, 1)
    found = []
    for threads, seed in (("1", 0), ("3", 0), ("3", 1)):
        monkeypatch.setenv("GRADRACE_THREADS", threads)
        found.append(best(training, seed=seed, budget=2).predict(test).tolist())
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(
    "options", [{"loss": "poisson"}, {"loss": "gamma"}, {"loss": "huber"}, {"log_target": True}]
)
def test_other_losses_find_the_curve(options):
    (training, _), (test, truth) = curved(1200), curved(1000, 1)
    predicted = best(training.with_columns((pl.col("y") / 2).exp()), **options).predict(test)
    assert rmse(2 * np.log(predicted.clip(0.05)), truth) < 0.33


def test_a_quantile_is_exceeded_as_often_as_it_should_be():
    test, truth = curved(4000, 1)
    predicted = best(curved(1200)[0], loss="quantile:q=0.8").predict(test)
    assert 0.76 < (test["y"] <= predicted).mean() < 0.86
    assert np.std(predicted - truth) < NOISE


def test_weights_decide_which_rows_count():
    (training, _), (test, truth) = curved(1600), curved(500, 1)
    is_junk = np.arange(1600) % 2 == 0
    spoilt = training.with_columns(y=pl.col("y") + 3 * is_junk, w=np.where(is_junk, 1e-4, 1))
    assert rmse(best(spoilt, target="y", weight="w").predict(test), truth) < NOISE


def test_groups_are_not_scored_by_memory():
    rng = np.random.default_rng(0)
    group = np.arange(1500) % 50
    x = rng.normal(size=(50, 3))[group] + 0.01 * rng.normal(size=(1500, 3))
    y = rng.normal(size=50)[group] + 0.1 * rng.normal(size=1500)
    assert best((x, y), group=group).score["r2"] < 0.15


def test_in_time_the_latest_rows_score_and_a_trend_goes_on():
    rng, when = np.random.default_rng(0), np.arange(2300.0)
    x = np.column_stack([when, rng.normal(size=2300)])
    y = when / 100 + np.sin(3 * x[:, 1]) + 0.1 * rng.normal(size=2300)
    model = best((x[:2000], y[:2000]), time=when[:2000])
    assert (model.model, model.score["split"], model.score["rows"]) == ("blend", "time", 400)
    assert model.score["rmse"] < 0.6 * model.score["linear"]["rmse"]
    assert rmse(model.predict(x[2000:]), y[2000:]) < 0.4


def test_the_users_own_split_scores_it():
    (training, _), (test, _) = curved(600), curved(300, 1)
    given = best(training, validation=test, budget=1)
    assert given.score["rmse"] == pytest.approx(rmse(given.predict(test), test["y"]))
    assert best(training, validation=0.25, budget=1).score["rows"] == 150
    assert best(training, cv=3, budget=1).score["folds"] == 3


def test_text_and_thousands_of_levels_count_beside_a_curve():
    rng, rows = np.random.default_rng(0), 7000
    shop, a, mood = rng.integers(0, 1200, rows), rng.normal(size=rows), rng.integers(0, 2, rows)
    words = [f"it was {['poor', 'fine'][one]} on day {rng.integers(40)}" for one in mood]
    truth = rng.normal(size=1200)[shop] + np.sin(3 * a) + mood
    frame = pl.DataFrame({"shop": [f"s{at}" for at in shop], "a": a, "words": words})
    training = frame.with_columns(y=truth + 0.2 * rng.normal(size=rows))[:6000]
    model, linear = best(training, text="words"), gradrace.fit(training, text="words")
    errors = [rmse(each.predict(frame[6000:]), truth[6000:]) for each in (model, linear)]
    assert errors[0] < 0.65 * errors[1]


def test_a_table_beyond_the_memory_is_streamed(tmp_path):
    curved(12_000)[0].write_csv(path := tmp_path / "rows.csv")
    model, (test, truth) = best(path, memory="1MB", budget=1), curved(500, 1)
    assert "disk" in " ".join(model.notes)
    assert rmse(model.predict(test), truth) < 0.15


def test_an_interrupted_fit_goes_on_from_its_checkpoint(tmp_path, monkeypatch):
    (training, _), (test, _) = curved(600), curved(20, 1)
    whole, calls, train = best(training, budget=2), [], advance.run_segments

    def interrupted(problem, groups, *others):
        if groups[0].step > 50 and not calls:
            calls.append(groups[0].step)
            raise KeyboardInterrupt
        if calls:
            calls.append(groups[0].step)
        return train(problem, groups, *others)

    monkeypatch.setattr(advance, "run_segments", interrupted)
    with pytest.raises(KeyboardInterrupt):
        best(training, budget=2, checkpoint=tmp_path / "c")
    resumed = best(training, budget=2, checkpoint=tmp_path / "c")
    assert calls[1] == calls[0]
    assert resumed.predict(test).tolist() == whole.predict(test).tolist()


def test_the_command(tmp_path):
    curved(500)[0].write_csv(path := tmp_path / "rows.csv")
    page = tmp_path / "page.html"
    done = command("fit", path, "--model", "best", "--budget", "7", "--json", "--report", page)
    found = json.loads(done.stdout)
    assert (found["model"], len(found["recipes"])) == ("blend", 8)
    assert "the linear model" in page.read_text()


@pytest.mark.parametrize(
    "options", [{"hidden": 8}, {"lr": 0.1}, {"formula": "y = k*a"}, {"fit_intercept": False}]
)
def test_options_that_would_do_nothing_are_refused(options):
    with pytest.raises(gradrace.InputError, match="does not apply"):
        best(curved(50)[0], **options)


def test_the_estimators_take_it_and_pickle_it():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 3))
    y = x[:, 0] * x[:, 1]
    wide = sparse.hstack([sparse.csr_array((900, 200_000)), sparse.csr_array(x)], format="csr")
    for estimator, features, target in ((GDRegressor, wide, y), (GDClassifier, x, y > 0)):
        model = estimator(model="best", budget=1).fit(features[:700], target[:700])
        assert model.model_ == "blend" and model.score(features[700:], target[700:]) > 0.9
        assert not hasattr(model, "coef_") and not hasattr(model, "partial_fit")
        copy = pickle.loads(pickle.dumps(model))
        assert copy.predict(features).tolist() == model.predict(features).tolist()


def advises_best(data, **options):
    return [note for note in gradrace.fit(data, **options).notes if "--model best" in note]


def test_a_linear_fit_names_the_pattern_that_it_misses():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(rng.normal(size=(600, 5)), schema=list("abcde"))
    noise, (a, b, c) = rng.normal(size=600), (frame[name] for name in "abc")
    assert "'a'," in advises_best(frame.with_columns(y=c + (3 * a).sin() + noise))[0]
    assert "'a', 'b'" in advises_best(frame.with_columns(y=c + a * b + noise))[0]
    assert advises_best(frame.with_columns(y=a * b + noise / 3 > 0))


@pytest.mark.parametrize("seed", range(6))
def test_a_linear_fit_sees_no_pattern_where_there_is_none(seed):
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.lognormal(size=(3000, 4)), rng.random((3000, 4)) < 0.05])
    scores = x @ rng.normal(size=8) / 3
    assert not advises_best((x, scores + x[:, 0] * rng.standard_t(3, 3000)))
    assert not advises_best((x, scores + rng.logistic(size=3000) > 3))
    assert not advises_best((x, scores + rng.normal(size=3000)), l2=1.0)


def test_a_trend_in_a_date_goes_on_without_being_named():
    frame, days = curved(1500)[0], np.arange(1500)
    frame = frame.with_columns(
        day=np.datetime64("2020-01-01") + days, y=pl.col("a").abs() + days / 50
    )
    model = best(frame[:1000], budget=2)
    assert rmse(model.predict(frame[1000:]), frame["y"][1000:]) < 0.3
    assert "--time" in " ".join(model.notes)


def test_the_limits_spare_a_long_tail_and_later_times():
    rng = np.random.default_rng(0)
    x = rng.lognormal(sigma=1.5, size=(2080, 3))
    y = x @ [1, 0.5, -1] + NOISE * rng.normal(size=2080)
    assert rmse(best((x[:80], y[:80])).predict(x[80:]), y[80:]) < 1.3 * NOISE
    x[:, 0] = np.arange(2080)
    y = x[:, 0] / 50 + NOISE * rng.normal(size=2080)
    assert rmse(best((x[:300], y[:300]), time=x[:300, 0]).predict(x[300:]), y[300:]) < 2 * NOISE


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_a_wild_target_does_not_spoil_a_robust_loss(loss):
    (training, _), (test, truth) = curved(1200), curved(500, 1)
    training[5, "y"] = 1e6
    assert rmse(best(training, loss=loss).predict(test), truth) < NOISE


def test_two_groups_score_the_blend():
    frame = curved(800)[0].with_columns(shop=np.arange(800) % 2)
    score = best(frame, target="y", group="shop", budget=1).score
    assert score["rmse"] < 0.7 * score["linear"]["rmse"]
