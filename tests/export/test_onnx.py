"""Exported models, run in onnxruntime, against `predict`."""

import json
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import polars as pl
import pytest
from scipy import sparse

import gradrace
from gradrace.export.onnx_model import require_onnx, write_onnx
from gradrace.models.predictor import Predictor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOWNS = ["north", "South End", "北京", "NA"]


@pytest.fixture
def export(tmp_path):
    """Returns a function that exports a model, checks the file, and opens it."""

    def session(model):
        write_onnx(tmp_path / "m.onnx", model._numbers, model._schema)
        onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(tmp_path / "m.onnx", options)

    return session


def run(session, frame):
    feed = {}
    for given in session.get_inputs():
        is_text = given.type == "tensor(string)"
        cells = frame[given.name].cast(pl.String if is_text else pl.Float64)
        feed[given.name] = (cells.fill_null("") if is_text else cells).to_numpy()[:, None]
    return session.run(None, feed)


def assert_same(outputs, model, data):
    expected = model.predict(data)
    assert outputs[0].shape == expected.shape
    if len(outputs) == 1:
        np.testing.assert_allclose(outputs[0], expected, rtol=1e-10, atol=1e-10)
    else:
        assert outputs[0].tolist() == expected.tolist()
        np.testing.assert_allclose(outputs[1], model.predict_proba(data), rtol=1e-8, atol=1e-12)


def assert_matches(session, model, frame):
    """Compares them on many rows, on one, and on none."""
    assert_same(outputs := run(session, frame), model, frame)
    assert_same(run(session, frame[1]), model, frame[1])
    assert [each.shape for each in run(session, frame[:0])] == [each[:0].shape for each in outputs]


def table(rows=400, seed=0):
    """Returns columns of every kind, and a score that depends on all of them."""
    rng = np.random.default_rng(seed)
    size, stamp = rng.normal(size=(2, rows))
    town, code, day = (
        rng.integers(0, 5, rows),
        rng.integers(7, 10, rows),
        rng.integers(0, 900, rows),
    )
    is_member, is_blank = rng.random((2, rows)) < [[0.5], [0.1]]
    frame = pl.DataFrame(
        {
            "城市": np.array([*TOWNS, ""])[town],
            "size (m²)": pl.Series(np.where(is_blank, np.nan, size), nan_to_null=True),
            "day": np.where(
                rng.random(rows) < 0.05,
                "",
                (np.datetime64("2019-06") + day.astype("m8[D]")).astype(str),
            ),
            "shop_id": code,
            "t0": 1e9 + stamp,
            "member": is_member,
        }
    )
    score = np.where(is_blank, 1, np.sin(3 * size)) + stamp * (town % 2) + (code == 8) * 0.5
    return frame, score + day / 900 - is_member + 0.1 * rng.normal(size=rows)


def new_rows():
    """Returns rows with other spellings, unseen levels, blanks and wild values."""
    frame, _ = table(60, seed=1)
    odd = {
        "城市": ["NORTH", " south end", "北京 ", "上海", "", "?", "NA", "na", "NaN", "South end"],
        "size (m²)": [1e6, -1e6, None, 0.0, 40.0],
        "day": ["1999-12-31", "2024/2/29", "2100-03-01T07:05", "2020-01-05 23:59:59.5", "NaT"],
        "shop_id": ["7", "8.0", "11", "", "nan"],
        "member": ["True", "FALSE", "", "maybe"],
    }
    return frame.with_columns(
        pl.concat([cells := pl.Series(name, values), frame[name][len(cells) :].cast(cells.dtype)])
        for name, values in odd.items()
    )


def thirds(score, labels):
    return np.array(labels)[np.digitize(score, np.quantile(score, [1 / 3, 2 / 3]))]


FITS = {
    "squared": (lambda score: score, {}),
    # Without an intercept, terms near 1e9 would cancel, and `predict` itself would lose digits.
    "no intercept": (lambda score: score, {"fit_intercept": False, "drop": ["t0"]}),
    "log target": (np.exp, {"log_target": True}),
    "poisson": (lambda score: np.exp(score / 2).round(), {"loss": "poisson"}),
    "gamma": (np.exp, {"loss": "gamma"}),
    "truth values": (lambda score: score > 0.5, {}),
    "two numbers": (lambda score: np.where(score > 0.5, 4, -1), {}),
    "softmax": (lambda score: thirds(score, ["低", "mid", "high"]), {}),
    "network": (
        np.exp,
        {"hidden": [8, 5], "log_target": True, "optimizer": "adam", "lr": 0.01, "epochs": 5},
    ),
    "blend": (lambda score: score, {"model": "best", "budget": 2}),
    "blend of classes": (lambda score: thirds(score, list("abc")), {"model": "best", "budget": 1}),
    "blend of counts": (
        lambda score: np.exp(score).round(),
        {"model": "best", "budget": 1, "loss": "poisson"},
    ),
}


@pytest.mark.parametrize("name", FITS)
def test_each_kind_of_model_matches_predict(name, export):
    (frame, score), (target, options) = table(), FITS[name]
    model = gradrace.fit(frame.with_columns(y=target(score)), target="y", **options)
    assert (model.model == "blend") == name.startswith("blend")
    session = export(model)
    assert [(each.name, each.shape) for each in session.get_inputs()] == [
        (column, ["rows", 1]) for column in frame.drop(options.get("drop", [])).columns
    ]
    names = [each.name for each in session.get_outputs()]
    assert names == ["prediction", "probabilities"][: 2 if model.classes else 1]
    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata["target"] == "y"
    assert json.loads(metadata.get("classes", "null")) == model.classes
    assert_matches(session, model, new_rows())
    assert_matches(session, model, frame)


def test_a_linear_model_keeps_its_limits(export):
    frame, score = table(19)
    model = gradrace.fit(
        frame.with_columns(y=score), target="y", model="best", categorical=["城市"]
    )
    assert model._numbers.limits is not None
    assert_matches(export(model), model, new_rows())


def test_thousands_of_levels_are_looked_up(export, tmp_path):
    rng = np.random.default_rng(0)
    shop = rng.integers(0, 3000, 9000)
    frame = pl.DataFrame({"shop": [f"Shop {at}" for at in shop], "y": np.sin(shop)})
    model = gradrace.fit(frame, target="y", l2=1e-4, categorical=["shop"])
    new = pl.DataFrame({"shop": ["new", "SHOP 5", "", *frame["shop"][:50]], "other": 0})
    assert len(model.coef) > 2500
    assert_matches(export(model), model, new)
    saved = onnx.load(tmp_path / "m.onnx")
    assert "Gemm" not in {node.op_type for node in saved.graph.node}
    assert (saved.ir_version, saved.opset_import[0].version) == (7, 13)


def test_rare_and_new_levels_join_the_pooled_one(export):
    names = [f"name{at}" if at % 4 else "AB"[at // 4 % 2] for at in range(400)]
    frame = pl.DataFrame({"cabin": names, "x": np.sin(np.arange(400))})
    frame = frame.with_columns(y=pl.col("x") + 3 * (pl.col("cabin") == "A"))
    model = gradrace.fit(frame, target="y")
    assert "cabin=(any other)" in model.coef
    new = pl.DataFrame({"cabin": ["A", "b", "name1", "new", ""], "x": 0.5})
    assert_matches(export(model), model, new)


def test_levels_that_differ_only_in_case_or_zeros_stay_apart(export):
    gene, code = np.tile(["AA", "Aa", "aa"], 100), np.tile(["007", "3.1", "3.10", "12"], 75)
    y = np.tile([1, 5, 2.0], 100) + np.tile([0, 10, 30, 70], 75)
    frame = pl.DataFrame({"gene": gene, "code": code, "y": y})
    model = gradrace.fit(frame, target="y", task="regression", categorical=["code"])
    assert len(model.coef) == 7
    new = pl.DataFrame({"gene": ["AA", "Aa", "aa", " Aa"], "code": ["7", "3.1", "3.10", "12.0"]})
    assert_matches(export(model), model, new)


def test_declared_blanks_and_placeholder_zeros_are_filled(export):
    rng = np.random.default_rng(0)
    power, depth = rng.integers(70, 99, 200), rng.normal(size=200)
    frame = pl.DataFrame(
        {
            "power": ["0", *(f"{each} bhp" for each in power[1:])],
            "depth": [-999, *depth[1:].tolist()],
            "kind": np.tile(["a", "b", "Unknown", "-999"], 50),
            "y": power + depth + np.tile([0, 1, 5, 5], 50),
        },
        strict=False,
    )
    model = gradrace.fit(frame, target="y", missing=["-999", "unknown"])
    assert model._schema.columns[0].zero_is_blank
    new = pl.DataFrame(
        {"power": [0, 80, 90], "depth": [0, -999, 1], "kind": ["UNKNOWN", "-999.0", "a"]}
    )
    assert_matches(export(model), model, new)


@pytest.mark.parametrize("form", ["%Y-%m-%dT%H:%M:%S", "%d.%m.%Y %H:%M", "%m/%d/%Y", "%H:%M"])
def test_dates_are_read_as_in_training(form, export):
    seconds = np.random.default_rng(0).integers(-3e9, 5e9, 2000)
    when = pl.Series(seconds.astype("M8[s]").astype("M8[ms]")).dt.strftime(form)
    frame = pl.DataFrame({"when": when, "y": np.sin(seconds) + seconds / 1e9})
    model = gradrace.fit(frame, target="y")
    assert model._schema.columns[0].kind == "date"
    assert_matches(export(model), model, frame)


def test_a_blend_sees_the_same_hours_and_weekdays(export):
    hours = np.random.default_rng(0).integers(0, 2000, 600)
    when = (np.datetime64("2024-01-01T00:00") + hours.astype("m8[h]")).astype(str)
    frame = pl.DataFrame({"when": when, "y": (hours % 24 == 7) + np.sin(hours // 24 % 7 * 3)})
    model = gradrace.fit(frame, target="y", model="best", budget=1)
    assert model.model == "blend"
    assert_matches(export(model), model, frame)


def test_an_unreadable_date_stops_the_run(export):
    frame, score = table()
    session = export(gradrace.fit(frame.with_columns(y=score), target="y"))
    for day in ("5 Mar 2024", "01/02/2024", "2023-02-29", "2024-13-01", "2024-03-05T01:00+08:00"):
        with pytest.raises(Exception, match="Column 'day' needs dates such as"):
            run(session, frame.with_columns(day=pl.lit(day)))


def test_arrays_get_an_input_for_each_column(export):
    x = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    model = gradrace.fit((x, x @ [1, 2, 3]))
    frame = pl.DataFrame(x, list(model.coef))
    assert_same(run(export(model), frame), model, x.astype(float))


@pytest.mark.parametrize("options", [{}, {"model": "best", "budget": 1}])
def test_sparse_rows_get_one_matrix(options, export):
    values = np.random.default_rng(0).normal(size=(300, 3)).clip(0)
    x = np.zeros((300, 5000))
    x[:, [7, 900, 4999]] = values
    model = gradrace.fit((sparse.csr_array(x), np.sin(3 * values).sum(axis=1)), **options)
    assert model._schema.numbered.places is not None
    x[:, 8] = 1
    assert_same(export(model).run(None, {"features": x}), model, sparse.csr_array(x))


def test_a_formula_gives_nan_where_predict_does(export):
    x = np.linspace(0.1, 5, 50)
    frame = pl.DataFrame({"剂量": x, "t": x[::-1] ** 2, "y": np.exp(2 * np.log(x) + x[::-1])})
    model = gradrace.fit(frame, formula="ln(y) = a*ln(剂量) + b*sqrt(max(t, 0))", missing=["99"])
    new = pl.DataFrame({"剂量": [1, 2, None, -1, 0, 3, 99], "t": [1, -5, 1, 1, 1, None, 1]})
    session = export(model)
    assert np.isnan(run(session, new)[0]).tolist() == [False, False, *[True] * 5]
    assert_matches(session, model, new)


@pytest.mark.parametrize(
    "times",
    [
        [f"2023-03-{day:02}" for day in range(1, 21)],
        [f"{(22 + quarter // 4) % 24:02}:{quarter % 4 * 15:02}" for quarter in range(20)],
    ],
)
def test_a_formula_of_dates_or_times(export, times):
    steps = np.arange(20)
    frame = pl.DataFrame({"t": times, "y": 3 * np.exp(-steps / 7) + 0.01 * np.sin(steps)})
    model = gradrace.fit(frame, formula="y = a*exp(-t/tau)")
    session, new = export(model), pl.DataFrame({"t": [*times[::3], None]})
    assert np.isnan(run(session, new)[0]).tolist() == [*[False] * 7, True]
    assert_matches(session, model, new)


@pytest.mark.parametrize(
    ("formula", "by"),
    [("y = A[run]*exp(-t/tau) + c[day]", None), ("y = if(t < 0, 0, A*exp(-t/tau))", "run")],
)
def test_a_formula_with_groups(export, formula, by):
    t, runs = np.tile(np.arange(8.0), 3), np.repeat(["north", "北京", "lone"], 8)
    y = np.repeat([5, 3, 8], 8) * np.exp(-t / 2) + 0.01 * np.sin(np.arange(24))
    frame = pl.DataFrame({"run": runs, "day": np.arange(24) % 2, "t": t, "y": y})[:17]
    model = gradrace.fit(frame, formula=formula, by=by)
    levels = ["北京", "North", "lone", "new", None]
    new = pl.DataFrame({"run": levels, "day": [0, 1, 0, 1, 0], "t": [1, 2, -1, -1, 2]})
    session = export(model)
    assert np.isnan(run(session, new)[0]).tolist() == [False, False, bool(by), True, True]
    assert_matches(session, model, new)


def test_a_column_may_have_the_name_of_an_output(export):
    x = np.random.default_rng(0).normal(size=(100, 4))
    frame = pl.DataFrame(x, ["prediction", "prediction_", "probabilities", "t1"])
    model = gradrace.fit(frame.with_columns(y=x.sum(axis=1) > np.sin(np.arange(100))), target="y")
    session = export(model)
    assert [each.name for each in session.get_outputs()] == ["prediction__", "probabilities_"]
    assert_matches(session, model, frame)


@pytest.fixture(scope="module")
def line():
    x = np.arange(20.0)
    return gradrace.fit(pl.DataFrame({"x": x, "y": 2 * x + np.sin(x)}), formula="y = a*x")


def test_text_is_refused_by_name_and_the_old_file_stays(tmp_path):
    frame = pl.DataFrame({"review": ["very good film", "a bad film"] * 20, "y": [1, 0] * 20})
    model, path = gradrace.fit(frame, target="y", text=["review"]), tmp_path / "m.onnx"
    path.write_text("old")
    with pytest.raises(gradrace.InputError, match="'review' holds free text"):
        write_onnx(path, model._numbers, model._schema)
    assert path.read_text() == "old"


def test_unknown_kinds_of_model_and_of_column_are_refused(line, tmp_path):
    class Other(Predictor):
        pass

    other = Other(np.zeros(1), np.ones((1, 1)), np.zeros(1), None, False)
    with pytest.raises(gradrace.InputError, match="kind of model"):
        write_onnx(tmp_path / "m.onnx", other, line._schema)
    grouped = line._schema.with_columns([replace(line._schema.columns[0], kind="category")])
    with pytest.raises(gradrace.InputError, match="'x' does not"):
        write_onnx(tmp_path / "m.onnx", line._numbers, grouped)


def test_the_missing_extra_is_named(line, monkeypatch, tmp_path):
    require_onnx()
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(gradrace.InputError, match=r"gradrace\[onnx\]"):
        write_onnx(tmp_path / "m.onnx", line._numbers, line._schema)
