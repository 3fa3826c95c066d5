"""Contrasts, p-values and rare levels, against statsmodels with treatment coding."""

import math

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import stats

import gradrace
from gradrace.inference.p_values import p_value

ROWS, RARE = 600, 3
rng = np.random.default_rng(0)
ARM = rng.choice(["ctrl", "high", "low"], ROWS, p=[0.45, 0.3, 0.25])
X = rng.normal(size=ROWS)
SCORES = 0.8 * X + 0.9 * (ARM == "high") - 0.6 * (ARM == "low")
AMOUNTS = SCORES + rng.normal(size=ROWS)
COUNTS = rng.poisson(np.exp(SCORES))
COSTS = rng.gamma(3, np.exp(SCORES) / 3)
FLAGS = (SCORES + rng.logistic(size=ROWS) > 0).astype(int)
KINDS = (np.outer(SCORES, [0, 1, -1]) + rng.gumbel(size=(ROWS, 3))).argmax(axis=1)
WEIGHTS, GROUPS = rng.integers(1, 5, ROWS), rng.integers(0, 25, ROWS)
DESIGN = np.column_stack([ARM == "high", ARM == "low", X, np.ones(ROWS)])
POISSON, BINOMIAL = sm.families.Poisson(), sm.families.Binomial()
GAMMA, TWEEDIE = sm.families.Gamma(sm.families.links.Log()), sm.families.Tweedie(var_power=1.5)
CLUSTERED = {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS}}


def fit(y, arm=ARM, **options):
    frame = pl.DataFrame({"arm": arm, "x": X, "y": y})
    return gradrace.fit(frame, target="y", **{"validation": 0, **options})


def glm(y, family, use_t=False, **weights):
    return sm.GLM(y, DESIGN, family, **weights).fit(use_t=use_t, tol=1e-13)


def numbers(contrasts):
    """Returns the values, the errors and the p-values of the two common levels."""
    pair = contrasts["arm=high"], contrasts["arm=low"]
    return np.array([[each[key] for each in pair] for key in ("value", "error", "p")])


def expected(peer):
    return np.array([peer.params, peer.bse, peer.pvalues])[:, :2]


@pytest.mark.parametrize("freedom", [1, 2, 7.5, 40, 1e4, 1e7, math.inf])
def test_p_values_are_students(freedom):
    ts = np.array([0, 1e-6, 0.3, 1, 1.7, 1.8, 3, 9, 30])
    found = [p_value(-2 * t, 2, freedom) for t in ts]
    assert found == pytest.approx(2 * stats.t.sf(ts, freedom), rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("y", "options", "peer"),
    [
        (AMOUNTS, {}, lambda y: sm.OLS(y, DESIGN).fit()),
        (AMOUNTS, {"weight": WEIGHTS}, lambda y: sm.WLS(y, DESIGN, WEIGHTS).fit()),
        (AMOUNTS, {"count": WEIGHTS}, lambda y: glm(y, None, True, freq_weights=WEIGHTS)),
        (AMOUNTS, {"group": GROUPS}, lambda y: sm.OLS(y, DESIGN).fit(use_t=True, **CLUSTERED)),
        (FLAGS, {}, lambda y: glm(y, BINOMIAL)),
        (FLAGS, {"count": WEIGHTS}, lambda y: glm(y, BINOMIAL, freq_weights=WEIGHTS)),
        (FLAGS, {"group": GROUPS}, lambda y: sm.Logit(y, DESIGN).fit(disp=0, **CLUSTERED)),
        (
            COUNTS,
            {"loss": "poisson", "weight": WEIGHTS},
            lambda y: glm(y, POISSON, var_weights=WEIGHTS),
        ),
        (COSTS, {"loss": "gamma"}, lambda y: glm(y, GAMMA, True)),
        (COSTS * FLAGS, {"loss": "tweedie"}, lambda y: glm(y, TWEEDIE, True)),
    ],
)
def test_contrasts_are_those_of_statsmodels(y, options, peer):
    columns = {name: options[name] for name in options.keys() & {"weight", "count", "group"}}
    frame = pl.DataFrame({"arm": ARM, "x": X, "y": y, **columns})
    named = options | {name: name for name in columns}
    model, peer = gradrace.fit(frame, target="y", l2=0, validation=0, **named), peer(y)
    assert [each["against"] for each in model.contrasts.values()] == ["ctrl", "ctrl"]
    assert numbers(model.contrasts) == pytest.approx(expected(peer), rel=1e-4, abs=0)
    assert model.p_values["x"] == pytest.approx(peer.pvalues[2], rel=1e-4, abs=0)
    assert model.p_values["arm=low"] is None and model.why_no_errors is None
    odds_ratio = model.contrasts["arm=high"].get("odds_ratio")
    assert odds_ratio == (pytest.approx(np.exp(peer.params[0])) if model.classes else None)


@pytest.mark.parametrize(("loss", "peer"), [("huber", sm.RLM), ("quantile", sm.QuantReg)])
def test_robust_contrasts(loss, peer):
    found = numbers(fit(AMOUNTS, loss=loss, l2=0).contrasts)
    assert found[:2] == pytest.approx(expected(peer(AMOUNTS, DESIGN).fit())[:2], rel=0.02)


@pytest.mark.parametrize("grouped", [False, True])
def test_softmax_is_measured_against_its_first_class(grouped):
    frame = pl.DataFrame({"arm": ARM, "x": X, "y": KINDS, "site": GROUPS})
    options = {"group": "site"} if grouped else {"drop": "site"}
    model = gradrace.fit(frame, target="y", task="classification", l2=0, validation=0, **options)
    peer = sm.MNLogit(KINDS, DESIGN).fit(disp=0, **(CLUSTERED if grouped else {}))
    assert model.reference_class == 0 and list(model.contrasts) == [1, 2]
    for at, contrasts in enumerate(model.contrasts.values()):
        assert numbers(contrasts) == pytest.approx(expected(peer)[..., at], rel=1e-5, abs=0)


def test_the_reference_is_the_heaviest_level_or_the_named_one():
    frame = pl.DataFrame({"Study Arm": ARM, "y": AMOUNTS, "w": np.where(ARM == "low", 9, 1)})
    options = {"target": "y", "weight": "w", "l2": 0}
    usual = gradrace.fit(frame, **options)
    named = gradrace.fit(frame, reference={"study_arm": "HIGH"}, **options)
    there, back = usual.contrasts["Study Arm=high"], named.contrasts["Study Arm=low"]
    assert there["against"] == "low" and named.coef == usual.coef
    assert back == pytest.approx(there | {"against": "high", "value": -there["value"]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "arms=low"}, "Did you mean arm"),
        ({"reference": "arm=hihg"}, "Did you mean high"),
        ({"reference": "x=1"}, "--categorical x"),
        ({"reference": "arm=low", "hidden": 4}, "--hidden"),
        ({"reference": "arm=low", "model": "best"}, "--model best"),
    ],
)
def test_a_reference_that_can_do_nothing_is_refused(options, message):
    with pytest.raises(gradrace.InputError, match=message):
        fit(AMOUNTS, **options)


def test_arrays_have_no_levels():
    assert gradrace.fit((X, AMOUNTS)).contrasts == {}
    with pytest.raises(gradrace.InputError, match="only numbers"):
        gradrace.fit((X, AMOUNTS), reference="0=1")


def test_a_penalty_leaves_the_values_alone():
    model = fit(AMOUNTS, l2=0.5)
    difference = pytest.approx(model.coef["arm=low"] - model.coef["arm=ctrl"])
    assert model.contrasts["arm=low"] == {
        "against": "ctrl",
        "value": difference,
        "error": None,
        "p": None,
    }
    assert model.p_values is None and "--l2 0" in model.why_no_errors


def with_rare_rows(y, outcomes):
    """Returns the arms and the target, with a rare level in the first rows."""
    return ["rare"] * RARE + ARM[RARE:].tolist(), np.append(outcomes, y[RARE:])


@pytest.mark.parametrize("l2", [None, 0])
@pytest.mark.parametrize(
    ("y", "outcome", "loss", "family"),
    [(FLAGS, 1, "logistic", BINOMIAL), (COUNTS, 0, "poisson", POISSON)],
)
def test_a_level_that_separates_costs_only_its_own_error(y, outcome, loss, family, l2):
    arm, y = with_rare_rows(y, [outcome] * RARE)
    model = fit(y, arm, loss=loss, l2=l2)
    # In the limit, the rows of that level have no say in the other coefficients.
    peer = sm.GLM(y[RARE:], DESIGN[RARE:], family).fit(tol=1e-13)
    assert numbers(model.contrasts) == pytest.approx(expected(peer), rel=1e-4, abs=0)
    assert [model.coef["x"], model.errors["x"]] == pytest.approx(
        [peer.params[2], peer.bse[2]], 1e-5
    )
    rare = model.contrasts["arm=rare"]
    assert (rare["error"], rare["p"], model.objective["l2"]) == (None, None, 0)
    assert "by 'arm=rare'." in model.notes[-1] and model.verdict == "minimum"
    assert l2 == 0 or abs(rare["value"]) < 3


def test_the_separated_level_is_where_its_penalty_puts_it():
    arm, y = with_rare_rows(FLAGS, [1] * RARE)
    model = fit(y, arm)
    levels = np.array([value for name, value in model.coef.items() if name != "x"])
    chances = model.predict_proba(pl.DataFrame({"arm": arm, "x": X})[:RARE])
    pull = (model.coef["arm=rare"] - levels.mean()) * ROWS
    strengths = np.array(model.penalty["tried"])
    # The pull of its rows balances that of a penalty within the range that was tried.
    assert strengths.min() <= chances[:, 0].sum() / pull <= strengths.max()


@pytest.mark.parametrize("l2", [None, 0])
def test_a_level_that_lacks_one_class_keeps_its_other_errors(l2):
    arm, y = with_rare_rows(KINDS, [0, 1, 1])
    model = fit(y, arm, task="classification", l2=l2)
    design = np.column_stack([DESIGN, np.arange(ROWS) < RARE])
    design[:RARE, :2] = 0
    with pytest.warns(sm.tools.sm_exceptions.ConvergenceWarning):
        peer = sm.MNLogit(y, design).fit(disp=0, maxiter=17)
    for at, contrasts in enumerate(model.contrasts.values()):
        assert numbers(contrasts) == pytest.approx(expected(peer)[..., at], rel=1e-4, abs=0)
    assert model.contrasts[1]["arm=rare"]["error"] == pytest.approx(peer.bse[4, 0], rel=1e-4)
    assert model.contrasts[2]["arm=rare"]["error"] is None
    assert l2 == 0 or abs(model.contrasts[2]["arm=rare"]["value"]) < 4


def test_levels_of_one_row_cost_only_their_own_errors():
    model = fit(FLAGS, ["one", "two", "three", *ARM[RARE:]])
    peer = sm.Logit(FLAGS[RARE:], DESIGN[RARE:]).fit(disp=0)
    assert numbers(model.contrasts) == pytest.approx(expected(peer), rel=1e-4, abs=0)
    assert model.contrasts["arm=one"]["error"] is None


def test_where_most_rows_separate_the_penalty_stays():
    model = fit(np.where(X > 1, 2, FLAGS), task="classification")
    assert model.objective["l2"] > 0 and model.errors is None


def test_streamed_rows_separate_alike(tmp_path):
    rng = np.random.default_rng(1)
    x, rare = rng.normal(size=(6000, 30)), np.arange(6000) < RARE
    y = rare | (x[:, 0] + rng.logistic(size=6000) > 0)
    frame = pl.DataFrame(x).with_columns(rare=rare * 1.0, w=rng.uniform(1, 3, 6000), y=y)
    frame.write_parquet(path := tmp_path / "rows.parquet")
    streamed, whole = (
        gradrace.fit(path, weight="w", validation=0, memory=m) for m in ("2MB", None)
    )
    assert "streamed" in " ".join(streamed.notes)
    assert streamed.errors.pop("rare") is whole.errors.pop("rare") is None
    assert streamed.coef == pytest.approx(whole.coef, rel=1e-5)
    assert streamed.errors == pytest.approx(whole.errors, rel=1e-5)


def test_a_rare_indicator_in_an_array():
    rare = np.arange(ROWS) < RARE
    y = np.where(rare, 0, FLAGS)
    model = gradrace.fit((np.column_stack([X, rare]), y), weight=WEIGHTS)
    peer = sm.GLM(y[RARE:], DESIGN[RARE:, 2:], BINOMIAL, var_weights=WEIGHTS[RARE:]).fit(tol=1e-13)
    assert model.errors == {"0": pytest.approx(peer.bse[0], rel=1e-5), "1": None}
    assert model.intercept_error == pytest.approx(peer.bse[1], rel=1e-5)
    assert -6 < model.coef["1"] < 0
