"""A job that is broken off anywhere ends as an unbroken one does."""

import errno
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import command, messy_table, regression_data
from scipy import sparse

import gradrace
from gradrace.racing import journal

FIXTURE = Path(__file__).parent / "models" / "version1.checkpoint"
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
    "fit": ("fit", (X, np.digitize(Y, [0, 3])), {"task": "classification"}),
    "streamed": ("fit", messy_table(3000), {"target": "kind", "memory": "1MB", "epochs": 2}),
}


# The command, saving so often that even a fast machine is caught half way.
EAGER = """
from gradrace.cli.main import main
from gradrace.racing import journal
journal._SECONDS_APART = 0
main()
"""


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("verb", "source", "options"), JOBS.values(), ids=JOBS)
def test_going_on_after_every_few_saves(tmp_path, monkeypatch, verb, source, options):
    job, path = getattr(gradrace, verb), tmp_path / "saved"
    expected, write = job(source, **options).to_dict(), journal.Journal.write

    def dying(self, page, entry):
        write(self, page, entry)
        if next(writes) > 3 + deaths:
            raise Killed

    monkeypatch.setattr(journal.Journal, "write", dying)
    for deaths in range(200):  # noqa: B007
        writes = itertools.count(1)
        try:
            found = job(source, checkpoint=path, **options).to_dict()
            break
        except Killed:
            pass
    assert 0 < deaths < 199 and found == expected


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
    step = journal.CHECKPOINT.read(path, lambda _, arrays: arrays["1/0/step"])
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
        (saved.replace(b'"format_version":"1"', b'"format_version":"7"'), "newer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(gradrace.InputError, match=message):
            gradrace.race((X, Y), **options)
        assert path.read_bytes() == content


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    options = {"optimizer": "adam", "lr": 0.1, "epochs": 50}
    path, write, writes = tmp_path / "saved", Path.write_bytes, itertools.count()

    def filling(self, content):
        if self.parent == tmp_path and next(writes) >= 3:
            write(self, content[:50])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", filling)
        patch.setattr(journal, "_SECONDS_APART", 0)
        patch.setattr(journal, "_SHARE_OF_TIME", np.inf)
        with pytest.raises(gradrace.InputError, match="No space left"):
            gradrace.race((X, Y), checkpoint=path, **options)
    assert list(tmp_path.iterdir()) == [path]
    assert journal.CHECKPOINT.read(path, lambda _, arrays: arrays["1/0/step"]) > 0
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
    assert 0 < journal.CHECKPOINT.read(path, lambda _, arrays: arrays["1/0/step"]) < 900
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


def test_checkpoints_from_before_rules_and_rates_were_noted_go_on(tmp_path):
    class Mine(gradrace.Momentum):
        pass

    options = {"hidden": 3, "optimizer": Mine, "epochs": 3, "scale": False}
    data, path = (X / 1000, Y - 2), tmp_path / "saved"
    expected = gradrace.race(data, checkpoint=path, **options).to_dict()
    description, arrays = journal.CHECKPOINT.read(path, lambda *contents: contents)
    del description["settings"][journal.ARITHMETIC]
    older = {name: own for name, own in arrays.items() if name.split("/")[1:] != ["rates"]}
    # A grid that had grown is raced again, since nothing shows by which rates it grew.
    older["2/card0/readings"] = older["2/card0/readings"] * 0
    journal.CHECKPOINT.write(path, description, older)
    assert gradrace.race(data, checkpoint=path, **options).to_dict() == expected
