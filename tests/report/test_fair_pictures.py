"""What a picture compares is fair, and what a page offers can be run."""

import html
import re
import shlex

import numpy as np
import pytest
from helpers import command

import gradrace


@pytest.mark.parametrize("problem", ["saddle-valley", "x^2 - 0.01y^2"])
def test_on_a_saddle_momentum_has_the_rate_of_gd(problem):
    race = gradrace.race(problem, optimizer=["gd", "momentum", "nesterov"])
    runs = {run.label: run for run in race.runs}
    for name in ("momentum", "nesterov"):
        assert runs[name].lr == runs["gd"].lr and runs[name].loss < runs["gd"].loss


def test_tuning_leaves_a_decay_that_was_given_as_gamma():
    race = gradrace.race("x^2", optimizer="rmsprop:gamma=0.9", tune=True, steps=20)
    assert {run.settings.get("rho", 0.9) for run in race.runs} == {0.9}


def test_a_networks_page_has_the_command_for_its_winner(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2))
    rows = np.column_stack([x, np.sin(x[:, 0]) + rng.normal(0, 0.5, 200)])
    np.savetxt(table := tmp_path / "t.csv", rows, "%.4f", ",", header="a,b,y", comments="")
    race = gradrace.race(table, hidden=16, optimizer="adamw", epochs=60, report=tmp_path / "n.html")
    offered = re.search(r"alone:</p><pre>(.*?)</pre>", (tmp_path / "n.html").read_text("utf-8"))[1]
    printed = command(*shlex.split(html.unescape(offered))[1:]).stdout
    scores = r"with validation loss .*? epochs"
    again, first = (re.search(scores, " ".join(text.split()))[0] for text in (printed, str(race)))
    assert "in 1 run" in printed and again == first
