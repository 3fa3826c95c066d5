"""The chosen penalty, judged on rows that chose nothing and beside scikit-learn."""

import numpy as np
import polars as pl
import pytest
from helpers import command, regression_data
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gradrace
from gradrace.sklearn import GDClassifier, GDRegressor


def correlated(rows, columns, seed=0):
    rng, places = np.random.default_rng(seed), np.arange(columns)
    mixing = np.linalg.cholesky(0.8 ** abs(places - places[:, None]))
    x = rng.normal(size=(rows, columns)) @ mixing.T
    scores = x @ rng.normal(size=columns)
    # Folds follow the rows' values, whose last bits would otherwise depend on the processor.
    return x.round(6), (scores / scores.std()).round(6), rng


def error(model, x, y):
    return np.mean((model.predict(x) - y) ** 2)


pytestmark = pytest.mark.filterwarnings(
    "ignore:Predicted .* far outside", "ignore:Column .* unseen"
)


@pytest.mark.parametrize(("rows", "columns"), [(45, 41), (60, 400), (300, 250)])
def test_as_good_as_ridge_cv(rows, columns):
    losses = []
    for seed in range(4):
        x, scores, rng = correlated(rows + 500, columns, seed)
        y = scores + 0.3 * rng.normal(size=len(x))
        peer = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 4, 15)))
        models = (own.fit(x[:rows], y[:rows]) for own in (GDRegressor(), peer))
        losses.append([error(own, x[rows:], y[rows:]) for own in models])
    ours, theirs = np.mean(losses, axis=0)
    assert ours < 1.03 * theirs


@pytest.mark.parametrize("loss", ["huber", "quantile", "poisson", "logistic", "softmax"])
def test_every_loss_gains_where_rows_are_few(loss):
    x, scores, rng = correlated(1080, 50)
    noisy = scores + 0.5 * rng.normal(size=len(x))
    y = {
        "poisson": rng.poisson(np.exp(1 + scores / 2)),
        "logistic": noisy > 0,
        "softmax": np.digitize(noisy, [-0.5, 0.5]),
    }.get(loss, noisy)
    chosen, plain = (
        gradrace.fit((x[:80], y[:80]), loss=loss, l2=l2, validation=(x[80:], y[80:]))
        for l2 in (None, 1e-4)
    )
    assert chosen.verdict == "minimum"
    if loss == "huber":
        # Each fit has its own threshold, so their losses cannot be compared.
        assert error(chosen, x[80:], y[80:]) < 0.7 * error(plain, x[80:], y[80:])
        return
    # The quantile loss is in the units of the target, and not of its square.
    assert (
        chosen.validation_loss < 0.7 ** (0.5 if loss == "quantile" else 1) * plain.validation_loss
    )


def test_the_chosen_strength_means_what_the_option_does():
    fits = []
    for seed in range(6):
        x, scores, rng = correlated(60, 45, seed)
        data = x, scores + rng.normal(size=60) / 2
        fits.append((data, gradrace.fit(data)))
    gains = [chosen.penalty["loss"] / chosen.penalty["unpenalised_loss"] for _, chosen in fits]
    # About one such table in ten gets a strength for each column, which no option can repeat.
    alike = [(data, chosen) for data, chosen in fits if chosen.penalty["by_column"] is None]
    assert np.median(gains) < 0.5 and len(alike) >= 4
    for data, chosen in alike:
        given = gradrace.fit(data, l2=chosen.objective["l2"])
        assert given.penalty is None and chosen.coef == pytest.approx(given.coef, rel=1e-9)
        assert f"chose l2 = {chosen.objective['l2']:g}" in str(chosen)


@pytest.mark.parametrize("rows", [5, 12, 40, 3000])
def test_an_exact_line_stays_exact(rows):
    x = regression_data(rows, 3)[0]
    model = gradrace.fit((x, x @ [2, -3, 1e-3] + 5))
    assert model.objective["l2"] == 0
    assert list(model.coef.values()) == pytest.approx([2, -3, 1e-3], rel=1e-9)


def test_ample_rows_get_no_penalty():
    x, scores, rng = correlated(5000, 4)
    labels = scores + rng.logistic(size=5000) > 0
    peer = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(x, labels)
    assert GDClassifier().fit(x, labels).coef_ == pytest.approx(peer.coef_, rel=1e-7)


@pytest.mark.parametrize("rows", [300, 4000])
def test_a_level_of_one_class_gets_no_endless_weight(rows):
    x, scores, rng = correlated(rows, 2)
    labels = 2 * scores + rng.logistic(size=rows) > 0
    rare = np.isin(np.arange(rows), np.flatnonzero(~labels)[:2])
    frame = pl.DataFrame({"a": x[:, 0], "b": x[:, 1], "c": np.where(rare, "r", "s"), "y": labels})
    assert abs((coef := gradrace.fit(frame).coef)["c=r"] - coef["c=s"]) < 4


@pytest.mark.parametrize("levels", [150, 1500])
@pytest.mark.parametrize("effect", [0, 1])
def test_rare_levels_shrink_and_a_column_of_noise_fades(levels, effect):
    rng, rows = np.random.default_rng(0), 2 * levels + 50
    codes, (a, noise) = rng.integers(levels, size=5 * rows), rng.normal(size=(2, 5 * rows))
    effects = effect * rng.normal(size=levels)
    y = 2 * a + effects[codes] + noise
    frame = pl.DataFrame({"code": codes, "a": a, "y": y})
    model = gradrace.fit(frame[:rows], categorical="code")
    # The best predictor, which knows both variances.
    sums, counts = (np.bincount(codes[:rows], own, levels) for own in ((y - 2 * a)[:rows], None))
    best = np.mean((y - 2 * a - (effect * sums / (counts + 1))[codes])[rows:] ** 2)
    assert error(model, frame[rows:], y[rows:]) < 1.04 * best


def test_columns_of_noise_fade_beside_a_few_that_matter():
    x, _, rng = correlated(2100, 40)
    y = x[:, 0] - x[:, 20] + rng.normal(size=2100) / 2
    ours, peer = GDRegressor().fit(x[:100], y[:100]), RidgeCV().fit(x[:100], y[:100])
    assert error(ours, x[100:], y[100:]) < 0.85 * error(peer, x[100:], y[100:])


def test_near_separable_classes():
    x, y = load_breast_cancer(return_X_y=True)
    ours, fixed = (GDClassifier(l2=l2).fit(x[::2], y[::2]) for l2 in ("auto", 1e-4))
    losses = [log_loss(y[1::2], own.predict_proba(x[1::2])) for own in (ours, fixed)]
    assert losses[0] < 0.6 * losses[1]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("rows", [60, 150])
def test_a_few_near_separable_rows_do_not_get_too_weak_a_penalty(rows):
    x, y = load_breast_cancer(return_X_y=True)
    tuned = LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000)
    losses = []
    for seed in range(100, 108):
        few, others = train_test_split(np.arange(len(y)), train_size=rows, random_state=seed)
        models = GDClassifier(), make_pipeline(StandardScaler(), tuned)
        chances = (model.fit(x[few], y[few]).predict_proba(x[others]) for model in models)
        losses.append([log_loss(y[others], each) for each in chances])
    ours, theirs = np.mean(losses, axis=0)
    assert ours < theirs


def test_text_has_the_weights_of_tf_idf(tmp_path):
    rng = np.random.default_rng(0)
    texts = [
        " ".join(f"w{n}" for n in rng.zipf(1.5, size) % 40) for size in rng.integers(1, 30, 90)
    ]
    frame = pl.DataFrame({"t": texts, "y": [own.count("w2") + rng.normal() for own in texts]})
    gradrace.fit(frame, text="t").save(tmp_path / "model")
    model = gradrace.load(tmp_path / "model")
    features = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit_transform(texts)
    peer = RidgeCV([model.objective["l2"] * 90 / 2]).fit(features.toarray(), frame["y"])
    assert model.predict(frame) == pytest.approx(peer.predict(features.toarray()), abs=2e-3)


def test_storage_threads_and_the_seed_change_nothing(monkeypatch):
    rng = np.random.default_rng(0)
    x = sparse.random_array((400, 120), density=0.1, rng=rng, format="csr")
    y = x @ rng.normal(size=120) + rng.logistic(size=400) > 0
    expected = gradrace.fit((x, y))
    monkeypatch.setenv("GRADRACE_THREADS", "1")
    assert gradrace.fit((x, y)).to_dict() == expected.to_dict()
    assert gradrace.fit((x.toarray(), y), seed=7).coef == pytest.approx(expected.coef, rel=1e-6)


@pytest.mark.parametrize("classes", [False, True])
def test_streamed_rows_get_the_same_penalty(tmp_path, classes):
    x, scores, rng = correlated(2500, 150)
    y = scores + 3 * rng.normal(size=2500)
    pl.DataFrame(x).with_columns(y=y > 0 if classes else y).write_parquet(path := tmp_path / "a")
    streamed, whole = (gradrace.fit(path, memory=own) for own in ("4MB", None))
    assert "streamed" in " ".join(streamed.notes) and whole.objective["l2"] > 0
    assert streamed.coef == pytest.approx(whole.coef, rel=1e-6)


@pytest.mark.parametrize("optimizer", [None, "gd"])
def test_a_list_of_strengths(optimizer):
    x, scores, rng = correlated(60, 45)
    data = x, scores + rng.normal(size=60) / 2
    model = gradrace.fit(data, l2="1e-6,0.5,1e4", optimizer=optimizer)
    assert model.penalty["tried"] == [1e-6, 0.5, 1e4]
    assert model.loss == pytest.approx(gradrace.fit(data, l2=0.5).loss, rel=1e-6)


@pytest.mark.parametrize("classes", [False, True])
def test_l1_selects_columns(classes):
    x, _ = regression_data(300, 30)
    y = 3 * x[:, 2] - 2 * x[:, 7] + np.random.default_rng(1).normal(size=300)
    model = gradrace.fit((x, y > 0 if classes else y), l1="auto", validation=0)
    kept = {name for name, value in model.coef.items() if value}
    assert {"2", "7"} <= kept and len(kept) < (20 if classes else 12) and model.verdict == "minimum"


def test_a_race_keeps_its_objective():
    x, scores, _ = correlated(45, 41)
    assert gradrace.race((x, scores), optimizer="gd", lr=0.01, steps=1).problem["l2"] == 0
    with pytest.raises(gradrace.InputError, match="--l2"):
        gradrace.race((x, scores), l2="auto")


def test_too_little_to_choose_from():
    x, y = regression_data(40, 2)
    assert "too few rows" in " ".join(gradrace.fit((x[:6], y[:6])).notes)
    labels = ["lone", *np.where(y[1:] > 2, "a", "b")]
    model = gradrace.fit((x, labels))
    assert model.verdict == "minimum" and model.score["accuracy"] > 0.8
    with pytest.raises(gradrace.InputError, match="too few groups"):
        gradrace.fit((x, y), group=np.zeros(40))


def test_the_command_says_what_did_the_work_and_draws_the_choice(tmp_path):
    x, scores, rng = correlated(60, 45)
    pl.DataFrame(x).with_columns(y=scores + rng.normal(size=60) / 2).write_csv(tmp_path / "a.csv")
    result = command("fit", tmp_path / "a.csv", "--report", page := tmp_path / "a.html")
    assert "Newton" in result.stdout and " won " not in result.stdout
    assert "Cross-validated loss against the penalty" in page.read_text("utf-8")


def test_a_new_level_is_like_the_rare_ones():
    rng = np.random.default_rng(0)
    makers = np.append(np.repeat(["big"], 300), [f"small{at % 40}" for at in range(60)])
    y = np.where(makers == "big", 200.0, 10.0) + rng.normal(size=len(makers))
    model = gradrace.fit(pl.DataFrame({"maker": makers, "y": y}), categorical="maker")
    with pytest.warns(UserWarning):
        (new,) = model.predict(pl.DataFrame({"maker": ["unknown"]}))
    assert abs(new - 10) < 10


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_passing_over_zeros_changes_nothing(monkeypatch, classes, weighted):
    rng = np.random.default_rng(0)
    levels, (a, noise) = rng.integers(60, size=3000), rng.normal(size=(2, 3000))
    x = np.column_stack([np.eye(60)[levels], 1e9 + a, np.full(3000, 7.0)])
    y = rng.normal(size=60)[levels] + a + noise
    data, weight = (x, y > 0 if classes else y), rng.uniform(1, 2, 3000) if weighted else None
    for l2 in (None, 0):
        with monkeypatch.context() as patch:
            patch.setattr("gradrace.rows.dense._FEWEST_CELLS_TO_THIN", 0)
            patch.setattr("gradrace.rows.dense._CELLS_AT_ONCE", 2**15)
            thinned = gradrace.fit((x, y) if l2 == 0 else data, weight=weight, l2=l2)
        plain = gradrace.fit((x, y) if l2 == 0 else data, weight=weight, l2=l2)
        assert thinned.verdict == "minimum" and thinned.objective == plain.objective
        assert thinned.coef == pytest.approx(plain.coef, rel=1e-8)
        assert thinned.validation_loss == pytest.approx(plain.validation_loss, rel=1e-8)
    assert thinned.errors["60"] == pytest.approx(plain.errors["60"], rel=1e-8)


def test_text_on_several_threads_gives_the_same_bits(monkeypatch):
    monkeypatch.setattr("gradrace.rows.scaling._FEWEST_ENTRIES_FOR_THREADS", 0)
    monkeypatch.setattr("gradrace.rows.scaling._MOST_VECTORS_APART", 6)
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{n}" for n in rng.zipf(1.3, 30) % 500) for _ in range(200)]
    frame = pl.DataFrame({"t": texts, "y": ["w5 " in text for text in texts]})
    monkeypatch.setenv("GRADRACE_THREADS", "1")
    expected = gradrace.fit(frame, text="t").to_dict()
    monkeypatch.setenv("GRADRACE_THREADS", "3")
    monkeypatch.setattr("gradrace.tables.columns.terms._CHARACTERS_AT_ONCE", 2000)
    assert gradrace.fit(frame, text="t").to_dict() == expected


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_rare_flags_share_a_strength():
    rng, shares = np.random.default_rng(0), np.geomspace(0.003, 0.4, 100)
    x = (rng.random((5000, 100)) < shares) * 1.0
    y = (x - shares) @ rng.normal(size=100) + rng.logistic(size=5000) > 1
    peer, losses = LogisticRegressionCV(Cs=np.logspace(-2, 1, 7), scoring="neg_log_loss"), []
    for rows in np.split(np.arange(1200), 4):
        ours = gradrace.fit((x[rows], y[rows]), validation=0)
        assert len(set((ours.penalty["by_column"] or {}).values())) < 10
        models = ours, peer.fit(x[rows], y[rows])
        losses.append([log_loss(y[1200:], model.predict_proba(x[1200:])) for model in models])
    assert np.divide(*np.mean(losses, axis=0)) < 1.03


def test_a_few_rows_are_not_interpolated():
    x, y = load_diabetes(return_X_y=True, scaled=False)
    peer, losses = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 4, 15))), []
    for rows in np.split(np.arange(90), 10):
        models = (model.fit(x[rows], y[rows]) for model in (GDRegressor(), peer))
        losses.append([error(model, x[90:], y[90:]) for model in models])
    assert np.divide(*np.mean(losses, axis=0)) < 1.03


def test_the_units_of_the_target_do_not_change_a_quantile_fit():
    x, scores, rng = correlated(80, 40)
    y = scores + rng.normal(size=80) / 2
    small, large = (GDRegressor(loss="quantile").fit(x, y * k).coef_ / k for k in (1e-3, 1e4))
    assert small == pytest.approx(large, abs=1e-4)


@pytest.mark.parametrize("memory", [None, "100KB"])
def test_levels_that_mostly_repeat_are_no_identifiers(tmp_path, memory):
    rng = np.random.default_rng(0)
    shops, (x, noise) = rng.integers(700, size=1000), rng.normal(size=(2, 1000))
    y = 3 * rng.normal(size=700)[shops] + x + noise
    pl.DataFrame({"shop": [f"s{at}" for at in shops], "x": x, "y": y}).write_csv(tmp_path / "a")
    # Without the shops, R² could be 1/11 at best.
    assert gradrace.fit(tmp_path / "a", memory=memory).score["r2"] > 0.4
    assert "identifiers" in " ".join(gradrace.fit(tmp_path / "a", l2=0, memory=memory).notes)


@pytest.mark.filterwarnings("ignore:Filled")
@pytest.mark.parametrize("seed", [2, 3])
def test_few_rows_for_many_weights_keep_their_penalty(data_dir, seed):
    """In these draws the folds show no gain, but new rows do."""
    homes, target = pl.read_csv(data_dir / "california_housing.csv"), "median_house_value"
    few, others = (
        homes[rows]
        for rows in train_test_split(np.arange(len(homes)), train_size=100, random_state=seed)
    )
    chosen, plain = (gradrace.fit(few, target=target, l2=l2) for l2 in (None, 0))
    truth = others[target].to_numpy()
    assert error(chosen, others, truth) < 0.9 * error(plain, others, truth)


def test_correlated_numbers_beside_many_levels_keep_a_weak_penalty():
    rng, rows = np.random.default_rng(0), 3050
    codes, (a, apart, noise) = rng.integers(1500, size=7 * rows), rng.normal(size=(3, 7 * rows))
    y = a - apart / 10 + noise
    frame = pl.DataFrame({"code": codes, "a": a, "b": a + apart / 10, "y": y})
    model = gradrace.fit(frame[:rows], categorical="code")
    assert error(model, frame[rows:], y[rows:]) < 1.01 * np.mean(noise[rows:] ** 2)
