"""The guide to tuning a network runs as typed, and prints what it shows."""

import re
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("sklearn")

GUIDE = Path(__file__).parents[3] / "docs" / "guides" / "tune-a-network.md"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE.read_text(), re.S)


def wording(text):
    """Numbers differ between processors, and so do the spaces that align them."""
    return " ".join(re.sub(r"\d+(\.\d+)?", "0", text).split())


def test_guide_runs_as_typed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("python")), names)
    printed = wording(capsys.readouterr().out)
    for piece in "...".join(blocks("text")).split("..."):
        assert wording(piece) in printed
    race = names["race"]
    assert race.winner.accuracy == pytest.approx(0.938, abs=0.02)
    assert race.baseline.accuracy == pytest.approx(0.7504, abs=0.02)
    assert names["right"].float().mean() == pytest.approx(race.winner.accuracy, abs=1e-6)
    assert (tmp_path / "tune-a-network.png").exists()
