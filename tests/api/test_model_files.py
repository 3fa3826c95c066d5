"""A model file is what its name promises."""

import pytest
from typer.testing import CliRunner

import gradrace
from gradrace.cli.main import app
from gradrace.fitting.training import Fitter

TABLE = "note,x,y\n" + "".join(f"word{x % 3},{x},{2 * x + x % 3}\n" for x in range(30))


def run(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def test_every_way_to_onnx_writes_the_same(write, tmp_path):
    onnx = pytest.importorskip("onnx")
    model, names = gradrace.fit(rows := write(TABLE)), [tmp_path / f"{n}.onnx" for n in "abcd"]
    model.export(names[0])
    model.save(names[1])
    model.save(saved := tmp_path / "a.model")
    run("export", saved, "-o", names[2])
    run("fit", rows, "-o", names[3])
    for name in names:
        assert [each.name for each in onnx.load(name).graph.input] == ["note", "x"]
    with pytest.raises(gradrace.InputError, match=r"must end in \.onnx"):
        model.export(saved)


def test_text_is_refused_for_onnx_before_training(write, monkeypatch):
    monkeypatch.setattr(Fitter, "train", lambda _: pytest.fail("it trained"))
    rows = write(TABLE)
    with pytest.raises(gradrace.InputError, match=r"onnx|ONNX"):
        run("fit", rows, "-o", rows.with_name("a.onnx"), "--text", "note")
