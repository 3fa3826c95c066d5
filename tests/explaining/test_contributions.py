"""A row's contributions, against Shapley's own sum over all sets of columns."""

import io
import pickle
from itertools import product
from math import comb
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import command

import gradrace

RNG = np.random.default_rng(0)
A, B, C, NOISE = RNG.normal(size=(4, 1500))
KIND = RNG.choice(["x", "y", "z"], 1500, p=[0.6, 0.3, 0.1])
TABLE = pl.DataFrame({"a": A, "b": 0.6 * A + 0.8 * B, "c": np.exp(C / 2), "kind": KIND, "flat": 1})
Y = (
    A * TABLE["b"].to_numpy()
    + TABLE["c"].to_numpy() * (1 + (KIND == "y") * (A > 0))
    + A
    + NOISE / 5
)
SMALL_NETWORK = {"hidden": 8, "optimizer": "adam", "lr": 0.01, "epochs": 30}
KINDS = {"linear": {}, "network": {"hidden": 32}, "blend": {"model": "best", "budget": 3}}


@pytest.fixture(scope="module", params=KINDS)
def model(request):
    fitted = gradrace.fit(TABLE.with_columns(y=Y), **KINDS[request.param])
    assert fitted.model == request.param
    return fitted


def shapley(predict, rows, background):
    """Returns the interventional Shapley values, as (rows, columns)."""
    names, values = rows.columns, np.zeros(rows.shape)
    own, others = np.indices((len(rows), len(background))).reshape(2, -1)
    for taken in product([False, True], repeat=len(names)):
        mixed = [
            rows[n][own] if t else background[n][others] for n, t in zip(names, taken, strict=True)
        ]
        worth, size = predict(pl.DataFrame(mixed)).reshape(len(rows), -1).mean(axis=1), sum(taken)
        for at, is_in in enumerate(taken):
            values[:, at] += (1 if is_in else -1) * worth / comb(len(names) - 1, size - is_in)
    return values / len(names)


def test_contributions_are_shapley_values(model):
    names = [name for name in TABLE.columns if name in model.importance]
    rows, is_linear = TABLE.select(names)[:8], model.model == "linear"
    found, expected = model.explain(rows), shapley(model.predict, rows, TABLE.select(names))
    assert found.columns == ["base", *names]
    assert found.drop("base").to_numpy() == pytest.approx(expected, abs=1e-9 if is_linear else 0.08)
    assert found["base"][0] == pytest.approx(model.predict(TABLE).mean(), abs=0.05)


def test_a_stored_model_explains_alike_and_holds_no_row(model, tmp_path):
    found = model.explain(TABLE[:50])
    assert found.sum_horizontal().to_numpy() == pytest.approx(model.predict(TABLE[:50]), abs=1e-12)
    assert model.explain(TABLE[7:9]).to_numpy() == pytest.approx(found[7:9].to_numpy(), abs=1e-6)
    model.save(path := tmp_path / "a.model")
    for twin in (gradrace.load(path), pickle.loads(pickle.dumps(model))):
        assert twin.explain(TABLE[:50]).equals(found) and twin.to_dict() == model.to_dict()
        assert twin.effect("c").equals(model.effect("c"))
    stored = path.read_bytes() + pickle.dumps(model)
    for value in A:
        forms = value.tobytes(), value.tobytes()[::-1], repr(float(value))[:11].encode()
        assert not any(form in stored for form in forms)


@pytest.mark.parametrize("options", [{"l1": 0.05}, SMALL_NETWORK])
def test_a_column_that_is_not_used_gets_0(options):
    x = np.column_stack([A, np.ones(1500), NOISE])
    found = gradrace.fit((x, A), **options).explain(x[:20] + 0.5).to_numpy()
    assert found[:, 1].all() and not found[:, 2].any()
    assert found[:, 3].any() == ("hidden" in options)


@pytest.mark.parametrize("options", [{}, SMALL_NETWORK])
def test_logarithms_and_log_odds(options):
    def total(y, **more):
        model = gradrace.fit(TABLE.with_columns(y=y), **options, **more)
        return model, model.explain(TABLE[:30]).sum_horizontal().to_numpy()

    model, found = total(np.exp(A + NOISE), log_target=True)
    assert found == pytest.approx(np.log(model.predict(TABLE[:30])))
    model, found = total(A + NOISE > 0)
    assert 1 / (1 + np.exp(-found)) == pytest.approx(model.predict_proba(TABLE[:30])[:, 1])
    model, found = total(np.array(["lo", "mid", "hi"])[np.digitize(A + NOISE, [-1, 1])])
    *_, second, first = np.sort(model.predict_proba(TABLE[:30])).T
    assert found == pytest.approx(np.log(first / second))
    sums = model.effect("a").group_by("value").agg(pl.col("effect").sum())["effect"]
    assert sums.to_numpy() == pytest.approx(1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, SMALL_NETWORK])
def test_text_blanks_and_unseen_levels(options):
    notes = np.where(B > 0, "very good", "rather bad")
    table = pl.DataFrame({"note": notes, "kind": KIND, "a": A, "y": A + (B > 0) + (KIND == "y")})
    model = gradrace.fit(table, text="note", **options)
    new = pl.DataFrame({"note": ["very good"], "kind": ["new"], "a": [None]})
    found = model.explain(new)
    assert sum(found.row(0)) == pytest.approx(model.predict(new)[0])
    assert found["note", "kind", "a"].row(0) == pytest.approx(
        (0.5, 0, 0), abs=0.2 if options else 0.05
    )


def test_a_races_model_is_explained_and_an_old_one_says_why_not():
    raced = gradrace.race((A[:, None], 2 * A), optimizer="gd").winner.model
    assert raced.explain([[1.0]]).row(0) == pytest.approx((2 * A.mean(), 2 - 2 * A.mean()), 1e-4)
    old = gradrace.load(Path(__file__).parents[1] / "stored" / "version2-network.model")
    assert not hasattr(old, "importance")
    assert raced.importance["0"] > 0
    with pytest.raises(gradrace.InputError, match="fit it again"):
        old.explain([[1.0]])


def test_the_command_keeps_names_apart_and_inert(tmp_path):
    table = pl.DataFrame({"base": A, "=b": B, "c": C, "y": A + B + NOISE > 0})
    table.write_csv(rows := tmp_path / "rows.csv")
    gradrace.fit(table).save(saved := tmp_path / "a.model")
    done = command("predict", saved, rows, "--explain", "--keep", "c", "--threshold", 0.2)
    found = pl.read_csv(io.StringIO(done.stdout))
    names = ["base", "base_contribution", "'=b", "c_contribution"]
    assert found.columns == ["c", "prediction", "p_false", "p_true", *names]
    assert (found["prediction"] == (found["p_true"] >= 0.2)).all()
    log_odds = np.log(found["p_true"] / found["p_false"]).to_numpy()
    assert found.select(names).sum_horizontal().to_numpy() == pytest.approx(log_odds)
