"""`gradrace.torch.check`, the findings of a race, and the trials behind a network's verdict."""

import random
import re

import numpy as np
import pytest
import torch
from torch import nn

import gradrace
from benchmarks import fault_cases as cases
from gradrace.torch import check, race

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")
FAULTS = {name: (kind, case) for kind, own in cases.FAULTS.items() for name, case in own.items()}
# What its reason must name.
TOLD = {
    "NaN in one row": "the input holds 1 value",
    "log of a ReLU": "layer 2 (Apply), log gives",
    "root of 0, backward": "layer 2 (Apply), the gradient of sqrt",
    "detached layer": "0.weight and 0.bias, with 3,120 weights",
    "Softmax layer": f"a loss of {np.log(np.e + 9) - 1:.2f}",
    "(N, 1) and (N,)": "(32, 32)",
    "BatchNorm without statistics": "layer 2 (BatchNorm2d)",
    "functional dropout": "layer 2 (Apply)",
    "one huge column": "in column 4",
    "sorted digits": "shuffled rows would give 3%",
    "a tenth of them": "37 of 375",
}
# These must come with a cure that helped, and no other may.
CURED = {
    "detached layer",
    "detached loss",
    "own loss, detached",
    *cases.FAULTS["probabilities-as-logits"].keys() - {"two sigmoids"},
    *cases.FAULTS["broadcast"],
    *cases.FAULTS["unscaled"],
    *cases.FAULTS["sorted-batches"],
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named(name):
    kind, case = FAULTS[name]
    findings = {finding.kind: finding for finding in check(*case())}
    # Units that pass nothing on also get no gradient.
    assert kind in findings and findings.keys() <= {
        kind,
        "no-gradient" if kind == "cannot-memorise" else kind,
    }
    assert TOLD.get(name, "") in findings[kind].reason
    assert bool(findings[kind].cure) == (name in CURED)
    if name in CURED:
        after, before = re.search(
            r"loss was (\S+) in place of (\S+?)[.,]( |$)", findings[kind].cure
        ).groups()[:2]
        assert float(after) < float(before)


@pytest.mark.parametrize("name", cases.HEALTHY)
def test_a_healthy_model_raises_no_alarm(name):
    assert check(*cases.HEALTHY[name]()) == []


@pytest.mark.parametrize("name", ["pixels to 255", "shuffled labels", "sigmoid on a wide target"])
def test_it_costs_under_100_steps_and_changes_nothing(name):
    make, loss, train, held = FAULTS[name][1]()
    model, passes = make(), []
    train.generator = train.sampler.generator = torch.Generator().manual_seed(4)

    def counting(output, target):
        passes.append(len(output) / 32 * (1 if output.requires_grad else 1 / 3))
        return loss(output, target)

    def state():
        tensors = torch.get_rng_state(), train.generator.get_state(), *model.parameters()
        others = random.getstate(), np.random.get_state()[1].tolist(), model.training
        return [one.tolist() for one in tensors], [p.grad for p in model.parameters()], others

    before = state()
    assert check(model, counting, train, held) and state() == before
    assert sum(passes) < 100


def test_a_model_gets_its_own_error_back_with_the_shapes():
    class Late(nn.Linear):
        def forward(self, x):
            if x[0, 0] > 1:
                raise ZeroDivisionError("too large")
            return super().forward(x)

    x, y = torch.rand(9, 8, 4), torch.zeros(9, 8, dtype=torch.long)
    with pytest.raises(
        RuntimeError, match=r"cannot be multiplied.*\n.*\(8, 4\) float32, \(8,\) int64"
    ):
        check(nn.Linear(5, 2), cases.CE, list(zip(x, y, strict=True)))
    x[-1] += 1
    with pytest.raises(ZeroDivisionError, match=r"too large\n.*\(8, 4\) float32"):
        check(Late(4, 2), cases.CE, list(zip(x, y, strict=True)))


@pytest.mark.parametrize(
    ("name", "can_learn"),
    [
        ("Softmax layer", True),
        ("detached layer", True),
        ("pixels to 255", True),
        ("shuffled labels", False),
        ("(N, 1) and (N,)", False),
    ],
)
def test_a_race_shows_its_findings_first(name, can_learn, tmp_path, capsys):
    kind, case = FAULTS[name]
    found = race(*case(), steps=60, optimizer="adamw", budget=4, report=tmp_path / "race.html")
    assert kind in [finding.kind for finding in found.findings] and found.cost <= 4
    assert str(found).startswith(f"Finding, {kind}") and ("Winner" in str(found)) == can_learn
    assert (kind in capsys.readouterr().err) == (kind != "no-signal")
    page = (tmp_path / "race.html").read_text("utf-8")
    assert page.index(f"Finding, {kind}") < page.index('<section id="conclusion">')


def test_a_race_refuses_a_model_that_is_not_finite():
    with pytest.raises(gradrace.InputError, match=r"layer 2 \(Apply\), log gives"):
        race(*FAULTS["log of a ReLU"][1]())


def noisy(rows, columns, noise):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows + 1500, columns))
    y = x[:, :3].sum(1, keepdims=True) / 2 + noise * rng.normal(size=(len(x), 1))
    return (x[:rows], y[:rows]), (x[rows:], y[rows:])


@pytest.mark.parametrize("kind", ["torch", "built-in"])
@pytest.mark.parametrize(
    ("data", "options", "verdict", "words"),
    [
        (noisy(640, 4, 0.1), {"lr": 1e-4}, "slow", "A longer run was tried, and helps"),
        (noisy(640, 4, 0.3), {"lr": 0.15}, "oscillating", "A cool-down was tried, and helps"),
        (
            noisy(64, 40, 1),
            {"lr": 0.01, "schedule": "cosine"},
            "undecided",
            "More weight decay was",
        ),
        (noisy(3200, 3, 0.5), {"lr": 0.02, "schedule": "cosine"}, "undecided", "No tried change"),
    ],
)
def test_the_winners_verdict_rests_on_trials(kind, data, options, verdict, words):
    options = options | {"optimizer": "adam", "steps": 300}
    if kind == "torch":
        train, held = (
            [*zip(*(torch.tensor(one).float().split(32) for one in part), strict=True)]
            for part in data
        )
        found = race(
            lambda: cases.mlp(inputs=data[0][0].shape[1], outputs=1),
            cases.MSE,
            train,
            held,
            halving=False,
            **options,
        )
    else:
        train, held = ((x, y[:, 0]) for x, y in data)
        found = gradrace.race(train, validation=held, hidden=48, **options)
    assert found.winner.verdict == verdict and found.winner.reason.startswith(words)
    assert 1.4 < found.cost <= 1.75
