"""What released versions wrote still opens. Each folder's expected.json comes from its version."""

import io
import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

from gradrace.cli.main import app
from gradrace.engine import advance
from gradrace.sklearn import GDRegressor

FOLDERS = sorted((Path(__file__).parents[1] / "released").iterdir())


def expected(folder):
    return json.loads((folder / "expected.json").read_text("utf-8"))


def each(kind):
    cases = [
        pytest.param(folder, case, id=f"{folder.name}-{case[kind]}")
        for folder in FOLDERS
        for case in expected(folder)[f"{kind}s"]
    ]
    return pytest.mark.parametrize(("folder", "case"), cases)


def run(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.filterwarnings("ignore:Filled 1 blank")
@each("model")
def test_models_predict_the_same(folder, case):
    found = run("predict", folder / case["model"], folder / case["input"], *case.get("options", []))
    assert_frame_equal(
        pl.read_csv(io.StringIO(found)),
        pl.read_csv(folder / case["predictions"]),
        rel_tol=1e-11,
        abs_tol=0,
    )


@each("checkpoint")
def test_checkpoints_go_on_from_where_they_were(folder, case, tmp_path, monkeypatch):
    for name in (case["checkpoint"], case["command"].split()[1]):
        shutil.copyfile(folder / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    saved = safetensors.numpy.load_file(case["checkpoint"])
    reached = {
        (int(step), weights.tobytes())
        for name, step in saved.items()
        if name.endswith("/step")
        for weights in saved[name.removesuffix("step") + "positions"].T
    }
    segments = []

    def watched(train):
        def segment(problem, groups, *others):
            if not segments:
                segments.extend(
                    (runs.step, w.tobytes()) for runs in groups for w in runs.positions.T
                )
            return train(problem, groups, *others)

        return segment

    for name in ("run_segments", "run_in_chunks"):
        monkeypatch.setattr(advance, name, watched(getattr(advance, name)))
    found = json.loads(run(*case["command"].split(), "--checkpoint", case["checkpoint"], "--json"))
    # The first training of all starts from the saved steps and weights.
    # A default fit no longer races at all.
    assert bool(segments) != case["command"].startswith("fit")
    # A job that was cut off before its first save has only its identity to go on from.
    assert set(segments) <= reached if reached else not any(step for step, _ in segments)
    loss = min(own["loss"] for own in found.get("runs", [found]) if own["loss"] is not None)
    if case["same_result"]:
        assert loss == pytest.approx(case["best_loss"], rel=1e-9)
    else:
        assert loss < 2 * case["best_loss"]


@pytest.mark.slow
def test_a_pytorch_checkpoint_is_taken_for_its_job(tmp_path, monkeypatch):
    folder = FOLDERS[1]
    for name in ("torch.checkpoint", "rows.csv"):
        shutil.copyfile(folder / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    job = [sys.executable, folder / "torch_job.py"]
    printed = subprocess.run(job, capture_output=True, text=True, check=True).stdout
    assert float(printed) == pytest.approx(expected(folder)["torch_loss"], rel=1e-4)


def test_grown_grids_go_back_to_their_own_entrants(tmp_path):
    """0.3.0 stored them unnamed, in the order of its ranking, and several have the same rates."""
    copy = shutil.copyfile(FOLDERS[0] / "grown.checkpoint", tmp_path / "grown")
    command = "race", "rosenbrock", "--steps", 30, "--json"
    resumed, fresh = (json.loads(run(*command, *more)) for more in (["--checkpoint", copy], []))
    assert resumed["runs"] == fresh["runs"]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_pickled_estimators_predict_and_go_on(folder):
    rows = np.loadtxt(folder / "rows.csv", delimiter=",", skiprows=1)
    x, y = rows[:, :-1], rows[:, -1]
    estimators = pickle.loads((folder / "estimators.pickle").read_bytes())
    for name, predictions in expected(folder)["estimators"].items():
        model = estimators[name]
        assert model.predict(x[:5]).tolist() == pytest.approx(predictions, rel=1e-11)
        target = y > 0 if hasattr(model, "classes_") else y
        before, curve = model.score(x, target), len(model.loss_curve_)
        # A fresh model would know next to nothing after ten rows at this rate.
        model.set_params(lr=1e-4).partial_fit(x[:10], target[:10])
        assert before > 0.5 and model.score(x, target) == pytest.approx(before, abs=0.01)
        # It still learns, even the opposite of what it knew.
        opposite = ~target if target.dtype == bool else -target
        model.set_params(lr=0.1, optimizer="adam").partial_fit(x, opposite)
        assert model.score(x, opposite) > 0.4 and len(model.loss_curve_) == curve + 2


def test_a_new_pickle_names_no_inner_class():
    x = np.random.default_rng(0).normal(size=(50, 2))
    model = GDRegressor(loss="quantile:q=0.8").fit(x, x[:, 0]).partial_fit(x, x[:, 0])
    stored = pickle.dumps(model)
    assert set(re.findall(rb"gradrace[.a-z_]*", stored)) == {b"gradrace.sklearn.estimators"}
    twin = pickle.loads(stored).partial_fit(x, x[:, 1])
    assert twin.predict(x).tolist() == model.partial_fit(x, x[:, 1]).predict(x).tolist()
