"""The container of models and checkpoints, and writing beside a user's other files."""

import glob
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

import gradrace
from gradrace.base.files import check_output, replacing, would_be_read
from gradrace.base.spill import Spill
from gradrace.engine.checkpoint import CHECKPOINT
from gradrace.models.file import MODEL, load_model, save_model
from gradrace.models.predictor import Predictor
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.schema import Schema

HERE = Path(__file__).parents[1]
OLD = sorted([*HERE.glob("stored/*"), *HERE.glob("released/*/*.model")])
OLD += [HERE / "released" / "0.3.0" / "network-rates.checkpoint"]
BYTES = {"F64": 8, "I64": 8, "U64": 8, "F32": 4, "I32": 4, "U32": 4, "BF16": 2, "U8": 1, "BOOL": 1}


def test_a_description_beyond_the_limit_of_a_safetensors_header(tmp_path):
    count = 1_000_000
    levels = [f"{'北京市海淀区中关村大街' * 3}{number}号" for number in range(count)]
    schema = Schema("y", [ColumnEncoding("地址", "category", parts=levels, fills=[0.0] * count)])
    slopes = np.arange(count, dtype=float)[None]
    model = Predictor(np.zeros(count), slopes, np.zeros(1), None, False)
    save_model(path := tmp_path / "a.model", model, schema, {})
    assert path.stat().st_size - 16 * count > 100_000_000
    found, stored, _ = load_model(path)
    assert stored.columns[0].parts == levels and np.array_equal(found.slopes, slopes)
    path.unlink()


def altered(content):
    """The file with each array's bytes under every other type, and in other shapes."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    for name in header.keys() - {"__metadata__"}:
        own = header[name]
        count, size = math.prod(own["shape"]), BYTES[own["dtype"]]
        shapes = [own["shape"][::-1], [count], [1, *own["shape"]], [*own["shape"], 1]]
        changes = [{"shape": shape} for shape in shapes] + [
            {"dtype": dtype, "shape": own["shape"] if width == size else [count * size // width]}
            for dtype, width in BYTES.items()
        ]
        for change in (change for change in changes if own | change != own):
            text = json.dumps(header | {name: own | change}).encode()
            yield len(text).to_bytes(8, "little") + text + content[end:]


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("old", OLD, ids=lambda path: path.name)
def test_an_altered_type_or_shape_is_refused(tmp_path, old, saved_again):
    path, is_model = Path(shutil.copyfile(old, tmp_path / old.name)), old.suffix == ".model"
    read = load_model if is_model else lambda path: CHECKPOINT.read(path, lambda *both: both)
    contents = read(path)
    if saved_again:
        (save_model if is_model else CHECKPOINT.write)(path, *contents)
        read(path)
    for content in altered(path.read_bytes()):
        path.write_bytes(content)
        with pytest.raises(gradrace.InputError, match="damaged"):
            read(path)


def test_a_renamed_array_is_refused(tmp_path):
    CHECKPOINT.write(path := tmp_path / "saved", {}, {"1/0/state.m": np.ones(2)})
    path.write_bytes(path.read_bytes().replace(b"state.m", b"state.n"))
    with pytest.raises(gradrace.InputError, match="damaged"):
        CHECKPOINT.read(path, lambda *both: both)


@pytest.mark.parametrize(
    "old", [own for own in OLD if own.suffix == ".model"], ids=lambda p: p.name
)
def test_an_old_model_is_saved_again_in_the_present_format(tmp_path, old):
    model = gradrace.load(old)
    model.save(path := tmp_path / "a.model")
    assert gradrace.load(path).to_dict() == model.to_dict()
    assert b"captions" not in path.read_bytes()
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["format_version"] == str(MODEL.version) == "5"


WRITER = """
import os, sys
from pathlib import Path
from gradrace.base.files import replacing
from gradrace.base.spill import Spill
if sys.argv[2] == "named" and hasattr(os, "O_TMPFILE"):
    del os.O_TMPFILE
shared = Spill(shared=True)
with replacing(Path(sys.argv[1])) as draft:
    draft.write_text("half")
    print(draft, flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("drafts", ["usual", "named"])
def test_what_a_killed_writer_leaves(tmp_path, monkeypatch, drafts):
    def other_job():
        with replacing(tmp_path / "other.html") as draft:
            draft.write_text("whole")
        Spill(shared=True).close()
        return sorted(own.suffix for own in tmp_path.iterdir())

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (path := tmp_path / "a.model").write_text("old")
    (tmp_path / ".download.part").write_text("of another program")
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, path, drafts],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as writer:
        named = not writer.stdout.readline().startswith(b"/proc")
        assert other_job() == [".html", ".model", *[".part"] * (1 + named), ".rows"]
        writer.kill()
    assert len(list(tmp_path.glob(".*.part"))) == 1 + named
    assert other_job() == [".html", ".model", ".part"] and path.read_text() == "old"


def test_drafts_of_older_versions_and_other_machines(tmp_path):
    fresh, stale = (tmp_path / f".gradrace-00000000-1-{own * 32}.part" for own in "ab")
    for path in (fresh, stale, tmp_path / f".a.model.{'c' * 32}.part"):
        path.touch()
    os.utime(stale, (0, 0))
    with replacing(tmp_path / "a.model") as draft:
        draft.write_text("whole")
    assert sorted(tmp_path.iterdir()) == [fresh, tmp_path / "a.model"]


@pytest.mark.parametrize(
    "formula", ["x*y/2", "x**2/3 + y**2/4", "x**2/9+" * 1500 + "y*y"], ids=["a", "b", "long"]
)
def test_a_formula_never_searches_the_disk(tmp_path, monkeypatch, formula):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "xy").mkdir()
    pl.DataFrame({"a": [1, 2, 3], "b": [2, 4, 7]}).write_csv(tmp_path / "xy" / "2")
    (report := tmp_path / "race.html").touch()
    for name in ("glob", "iglob"):
        monkeypatch.setattr(glob, name, lambda *_, **__: pytest.fail("it was searched for"))
    race = gradrace.race(formula, optimizer="gd", lr=1e-4, steps=2, checkpoint="saved")
    check_output(report, [formula])
    assert race.to_dict()["problem"]["kind"] == "formula"


def test_a_pattern_too_deep_to_search_is_bad_input():
    with pytest.raises(gradrace.InputError):
        gradrace.race("**/" * 2000 + "*.csv")


@pytest.mark.parametrize(
    "pattern",
    [
        "**/*.csv",
        "data/**/*.csv",
        "data/**",
        "data/*/*/*.csv",
        "data/*.csv",
        "*.csv",
        "a*v",
        "d*/a.csv",
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "data/a.csv", "data/k=1/m=2/a.csv", "data/k=1/a.txt"])
def test_an_output_that_a_glob_would_find(tmp_path, monkeypatch, pattern, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/k=1/m=2").mkdir(parents=True)
    foreseen = would_be_read(path := Path(name), [pattern])
    path.touch()
    assert foreseen == (name in glob.glob(pattern, recursive=True))  # noqa: PTH207
    if foreseen:
        with pytest.raises(gradrace.InputError, match="is an input"):
            check_output(path, [pattern])
    else:
        check_output(path, [pattern])


@pytest.mark.parametrize("source", ["data", "data/", "data/k=*", "link"])
def test_an_output_deep_in_an_input_folder(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    for folder in ("data/k=1/m=2", "data/k=1/_out", "data2"):
        Path(folder).mkdir(parents=True)
    Path("link").symlink_to("data")
    inside = Path("data/k=1/m=2/a.csv")
    assert would_be_read(inside, [source])
    inside.touch()
    with pytest.raises(gradrace.InputError, match="is an input"):
        check_output(inside, [source])
    for outside in map(Path, ["a.csv", "data2/a.csv", "data/k=1/_out/a.csv"]):
        assert not would_be_read(outside, [source])
        outside.touch()
        check_output(outside, [source])
