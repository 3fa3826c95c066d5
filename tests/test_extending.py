"""A rule or a loss that is added in its one place works everywhere, in a copy of the package."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import command, regression_data, with_ones
from scipy.optimize import minimize

import gradrace

RULE = '''

class Signs(Rule):
    """Moves by the gradient's sign."""

    def update(self, param, grad, state, lr, t):
        return param - lr * sign(grad)
'''
LOSS = '''

class Soft(RowLoss):
    """A smooth Huber loss."""

    link, degree, start_curvature = IDENTITY, 2.0, 2.0
    estimates_delta = True

    def row(self, score, target, delta):
        error = score - target
        root = (1 + (error / delta) ** 2) ** 0.5
        return Row(2 * delta**2 * (root - 1), 2 * error / root, 2 / root**3)
'''


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(gradrace.__file__).parent, folder / "gradrace")
    for name, more in (("rules/classic.py", RULE), ("losses/catalog.py", LOSS)):
        with (package / name).open("a") as file:
            file.write(more)
    return str(folder)


def test_a_rule(extended, monkeypatch):
    listed = json.loads(command("list", "--json", PYTHONPATH=extended).stdout)
    assert "signs" in listed["optimizers"] and "soft" in listed["losses"]
    monkeypatch.setenv("PYTHONPATH", extended)
    code = (
        "from gradrace import *\n"
        "run = race('x^2', start=1, optimizer='signs', lr=0.125, steps=3).winner\n"
        "print(Signs.name, run.code, *run.params)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == "signs gradrace.Signs(lr=0.125) 0.625"


def test_a_loss(extended, tmp_path):
    x, y = regression_data(columns=2)
    y[:9] += 30
    np.savetxt(table := tmp_path / "a.csv", np.column_stack([x, y]), delimiter=",")
    done = command("fit", table, "--loss", "soft:delta=2", "--json", PYTHONPATH=extended)
    fitted = json.loads(done.stdout)
    best = minimize(lambda w: 8 * (np.hypot(1, (with_ones(x) @ w - y) / 2) - 1).mean(), np.zeros(3))
    assert (fitted["verdict"], fitted["loss"]) == ("minimum", pytest.approx(best.fun, rel=1e-8))
    assert [*fitted["coef"].values(), fitted["intercept"]] == pytest.approx(best.x, rel=1e-4)
