"""A job that is broken off anywhere ends as an unbroken one does."""

import errno
import itertools
import json
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import command, messy_table, regression_data
from scipy import sparse

import gradrace
from gradrace.engine import checkpoint as saving

FIXTURE = Path(__file__).parents[1] / "stored" / "version1.checkpoint"
X, Y = regression_data(rows=600)
WIDE = sparse.random_array((600, 2000), density=0.01, rng=np.random.default_rng(0), format="csr")
JOBS = {
    "formula": (
        "race",
        "rosenbrock",
        {"optimizer": ["nadam", "nesterov:form=textbook", "lbfgs"], "noise": 0.1},
    ),
    "table": ("race", (X, Y > 2), {"optimizer": ["adam", "sgd"], "seeds": 2, "epochs": 9}),
    "sparse": (
        "race",
        (WIDE, Y),
        {"optimizer": "nadam", "lr": [0.01, 0.1], "batch_size": 1, "epochs": 9},
    ),
    "network": ("race", (X, Y), {"hidden": 5, "optimizer": ["nadam", "gd"], "epochs": 12}),
    "lists": (
        "race",
        (X, Y),
        {
            "optimizer": "nadam:beta1=0.5,0.9:schedule=constant,cosine",
            "batch_size": [16, 64],
            "epochs": 3,
        },
    ),
    "network lists": (
        "race",
        (X, Y),
        {"hidden": 4, "optimizer": "adam:beta2=0.9,0.99", "epochs": 10},
    ),
    "tuned": ("race", "booth", {"optimizer": ["gd", "momentum"], "tune": True, "steps": 100}),
    "fit": ("fit", (X, np.digitize(Y, [0, 3])), {"task": "classification"}),
    "streamed": ("fit", messy_table(3000), {"target": "kind", "memory": "1MB", "epochs": 2}),
}


# The command, saving so often that even a fast machine is caught half way.
EAGER = """
from gradrace.cli.main import main
from gradrace.engine import checkpoint as saving
saving._SECONDS_APART = 0
main()
"""


def saved_step(path):
    arrays = saving.CHECKPOINT.read(path, lambda _, arrays: arrays)
    return max(step for name, step in arrays.items() if name.endswith("/step"))


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("verb", "source", "options"), JOBS.values(), ids=JOBS)
def test_going_on_after_every_few_saves(tmp_path, monkeypatch, verb, source, options):
    job, path = getattr(gradrace, verb), tmp_path / "saved"
    expected, write = job(source, **options).to_dict(), saving.Checkpoint.write

    def dying(self, entries):
        write(self, entries)
        if next(writes) > 3 + deaths:
            raise Killed

    monkeypatch.setattr(saving.Checkpoint, "write", dying)
    for deaths in range(200):  # noqa: B007
        writes = itertools.count(1)
        try:
            found = job(source, checkpoint=path, **options).to_dict()
            break
        except Killed:
            pass
    assert 0 < deaths < 199 and found == expected


@pytest.mark.slow
def test_kill_9(tmp_path):
    arguments = [
        "race",
        "diabetes",
        "--optimizer",
        "adam",
        "--lr",
        "1e-4,1e-3,0.01",
        "--epochs",
        "30000",
        "--json",
    ]
    path, began = tmp_path / "saved", time.monotonic()
    expected = command(*arguments).stdout
    deadline, versions = time.monotonic() + 20 * (time.monotonic() - began), set()
    with subprocess.Popen(
        [sys.executable, "-c", EAGER, *arguments, "--checkpoint", path]
    ) as process:
        while len(versions) < 2 and time.monotonic() < deadline:
            versions |= {path.stat().st_size} if path.exists() else set()
            time.sleep(0.01)
        process.kill()
    step = saved_step(path)
    assert 0 < step < json.loads(expected)["runs"][0]["steps"]
    assert command(*arguments, "--checkpoint", path).stdout == expected
    assert [own.name for own in tmp_path.iterdir()] == ["saved"]


def test_another_job_is_refused_by_name(tmp_path):
    options = {
        "optimizer": "adam",
        "lr": 0.1,
        "epochs": 2,
        "checkpoint": (path := tmp_path / "saved"),
    }
    gradrace.race((X, Y), **options)
    saved, edited = path.read_bytes(), X.copy()
    edited[300, 3] += 1e-9
    for job, data, change, message in [
        (gradrace.race, X, {"lr": 0.2}, r"--lr was 0\.1, and is now 0\.2"),
        (gradrace.race, X, {"seed": 3}, "--seed was not given, and is now 3"),
        (gradrace.race, X, {"scale": False}, "--no-scale was not given"),
        (gradrace.race, edited, {}, "the data was 600 rows of 7 features with checksum"),
        (gradrace.fit, X, {}, "the command was race, and is now fit"),
    ]:
        with pytest.raises(gradrace.InputError, match=message):
            job((data, Y), **options | change)
    assert path.read_bytes() == saved
    for content, message in [
        (saved[:-9], "cut off"),
        (b"my notes", "not a gradrace checkpoint"),
        (saved.replace(b'"format_version":"3"', b'"format_version":"7"'), "newer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(gradrace.InputError, match=message):
            gradrace.race((X, Y), **options)
        assert path.read_bytes() == content


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    options = {"optimizer": "adam", "lr": 0.1, "epochs": 50}
    path, write, writes = tmp_path / "saved", Path.write_bytes, itertools.count()

    def filling(self, content):
        if b"gradrace checkpoint" in content and next(writes) >= 3:
            write(self, content[:50])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", filling)
        patch.setattr(saving, "_SECONDS_APART", 0)
        patch.setattr(saving, "_SHARE_OF_TIME", np.inf)
        with pytest.raises(gradrace.InputError, match="No space left"):
            gradrace.race((X, Y), checkpoint=path, **options)
    assert list(tmp_path.iterdir()) == [path]
    assert saved_step(path) > 0
    assert (
        gradrace.race((X, Y), checkpoint=path, **options).to_dict()
        == gradrace.race((X, Y), **options).to_dict()
    )


def test_a_checkpoint_among_the_data_is_refused_at_once(tmp_path):
    messy_table(50).write_csv(tmp_path / "a.csv")
    for source in (tmp_path, f"{tmp_path}/*"):
        with pytest.raises(gradrace.InputError, match="would be read as data"):
            gradrace.race(source, checkpoint=tmp_path / "saved")


def test_a_version_1_checkpoint_goes_on(tmp_path):
    options = {"optimizer": "nadam", "lr": [1e-4, 1e-3, 1e-2], "steps": 900}
    (path := tmp_path / "saved").write_bytes(FIXTURE.read_bytes())
    assert 0 < saved_step(path) < 900
    found, expected = (gradrace.race("line", checkpoint=own, **options) for own in (path, None))
    assert [run.loss for run in found.runs] == pytest.approx([run.loss for run in expected.runs])


def test_an_edited_rule_of_the_same_name_is_another_job(tmp_path):
    def mine(shape):
        def update(self, param, grad, state, lr, t):
            return param - lr * shape(grad)

        return type("Mine", (gradrace.Rule,), {"update": update})

    options = {"lr": 0.01, "steps": 9, "checkpoint": tmp_path / "saved"}
    first, again = (gradrace.race("booth", optimizer=mine(abs), **options) for _ in range(2))
    assert first.runs[0].loss == again.runs[0].loss
    with pytest.raises(gradrace.InputError, match="checksum of your rule's code"):
        gradrace.race("booth", optimizer=mine(gradrace.ops.sign), **options)


FUNCTION = {"start": [0.0], "optimizer": "gd", "lr": [0.01, 0.1], "steps": 200}


def shifted(x, centre):
    return (x[0] - np.sum(centre)) ** 2


def closure(centre):
    return lambda x: shifted(x, centre)


def walled(wall):
    """The same for any wall, as far as x = 2."""
    return lambda x: (x[0] - 3) ** 2 + wall * max(x[0] - 2, 0) ** 2


def long(sign):
    """They differ only where a repr leaves out the values."""
    return np.eye(1, 10_000, 5000)[0] * 3 * sign


class Shifted:
    def __init__(self, centre):
        self.centre = centre

    def __call__(self, x):
        return shifted(x, self.centre)


# For either sign, the function has the same name and the same value at the start.
FUNCTION_JOBS = {
    "args": lambda sign: (shifted, {"args": (3 * sign,)}),
    "large args": lambda sign: (shifted, {"args": (long(sign),)}),
    "object in args": lambda sign: (lambda x, own: own(x), {"args": (Shifted(3 * sign),)}),
    "args not yet used": lambda sign: (
        lambda x, _: shifted(x, 3),
        {"args": ({"a": [pd.DataFrame({"b": long(sign), "c": "d"})], "e": WIDE},)},
    ),
    "jac": lambda sign: (closure(3), {"jac": lambda x: 2 * (x - 3 * sign)}),
    "jac=True": lambda sign: (lambda x: (shifted(x, 3), 2 * (x - 3 * sign)), {"jac": True}),
    "closure": lambda sign: (closure(long(sign)), {}),
    "partial": lambda sign: (partial(shifted, centre=long(sign)), {}),
    "object": lambda sign: (Shifted(3 * sign), {}),
    "far from the start": lambda sign: (walled(2 + sign), {}),
}


@pytest.mark.parametrize("job", FUNCTION_JOBS.values(), ids=FUNCTION_JOBS)
def test_functions_are_told_apart(tmp_path, job):
    def race(sign):
        function, options = job(sign)
        return gradrace.race(function, checkpoint=tmp_path / "saved", **FUNCTION, **options)

    expected, saved = race(1).to_dict(), (tmp_path / "saved").read_bytes()
    with pytest.raises(gradrace.InputError, match="another job"):
        race(-1)
    assert (tmp_path / "saved").read_bytes() == saved
    assert race(1).to_dict() == expected


def test_a_function_that_counts_its_calls_goes_on(tmp_path):
    calls, limit = [], np.inf

    def counting(x):
        calls.append(x)
        if len(calls) > limit:
            raise Killed
        return shifted(x, 3)

    options = FUNCTION | {"steps": 2000}
    expected, whole = gradrace.race(counting, **options).winner.params, len(calls)
    limit = 1.6 * whole
    with pytest.raises(Killed):
        gradrace.race(counting, checkpoint=tmp_path / "saved", **options)
    before, limit = len(calls), np.inf
    assert (
        gradrace.race(counting, checkpoint=tmp_path / "saved", **options).winner.params == expected
    )
    assert len(calls) - before < 0.8 * whole


def test_a_version_1_checkpoint_of_a_function_serves_only_its_own_job(tmp_path):
    path = shutil.copy(FIXTURE.with_name("version1-function.checkpoint"), tmp_path)
    with pytest.raises(gradrace.InputError, match="another job"):
        gradrace.race(shifted, args=(-3,), checkpoint=path, **FUNCTION)
    assert 0 < saved_step(Path(path)) < 200
    found = gradrace.race(shifted, args=(3,), checkpoint=path, **FUNCTION)
    assert [run.loss for run in found.runs] == pytest.approx([9 * 0.98**400, 0])


def test_ranking_functions_are_told_apart(tmp_path):
    def race(sign):
        def score(model, unused):
            return sign * float(model.predict(X[:1])[0])

        options = {"hidden": 2, "optimizer": "adam", "lr": 0.01, "epochs": 2}
        by = partial(score, unused=object())
        return gradrace.race((X, Y), rank_by=by, checkpoint=tmp_path / "saved", **options)

    first, again = race(1), race(1)
    assert first.winner.loss == again.winner.loss
    with pytest.raises(gradrace.InputError, match="rank_by function"):
        race(-1)
