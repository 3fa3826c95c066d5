"""`gradrace.torch.check` on whole tasks, its `ignore`, and what its findings do to a race."""

import pytest
import torch
from torch import nn

import gradrace
from benchmarks import fault_cases_tasks as tasks
from benchmarks import fault_cases_varied as varied
from gradrace.torch import check, race

FAULTS = {
    name: (kind, case)
    for cases in (tasks, varied)
    for kind, own in cases.FAULTS.items()
    for name, case in own.items()
}
HEALTHY = tasks.HEALTHY | varied.HEALTHY
# What its reason must name.
TOLD = {
    "no causal mask": "not causal",
    "labels shifted back": "shifted the wrong way",
    "the target among the columns": "column 13",
    "masks of 255": "from 0 to 255",
    "ReLU on the logits": "no output is below 0",
    # log(1 + 9 exp(-2)), with the right class at 1 and nine others at -1.
    "tanh on the logits": "a loss of 0.797",
    "reshape before the loss": "(32, 12, 20) into (32, 20, 12)",
    "the wrong variable": "the layer b (Linear)",
    "first_step_read": "first of the input's 8 positions",
}


def kinds(*arguments, **options):
    return [finding.kind for finding in check(*arguments, **options)]


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named_alone(name):
    kind, case = FAULTS[name]
    findings = check(*case())
    assert {finding.kind for finding in findings} == {kind}
    assert TOLD.get(name, "") in findings[0].reason


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_raises_no_alarm(name):
    assert check(*HEALTHY[name]()) == []


def test_a_check_that_cannot_run_says_so():
    make, loss, train, held = varied.HEALTHY["unused_head"]()

    def picky(output, target):
        if len(output) > 16 and len(output.unique(dim=0)) < 0.6 * len(output):
            raise ValueError("half of the batch is one row")
        return loss(output, target)

    (finding,) = check(make, picky, train, held)
    assert finding.kind == "not-checked"
    assert "eval mode" in finding.reason and "ValueError: half of the batch" in finding.reason


@pytest.mark.parametrize("name", ["labels_shuffled_apart", "sentences paired at random", "prices"])
def test_float64_as_the_default_type(name):
    kind, case = FAULTS[name]
    make, loss, *loaders = case()
    doubled = [
        [[one.double() if one.is_floating_point() else one for one in batch] for batch in loader]
        for loader in loaders
    ]
    torch.set_default_dtype(torch.float64)
    try:
        assert kinds(make, loss, *doubled) == [kind]
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_expected_finding_is_left_out(capsys):
    arguments = varied.functional_dropout()
    assert kinds(*arguments, ignore=["leak"]) == ["random-in-eval"]
    assert kinds(*arguments, ignore=["random-in-eval"]) == []
    found = race(*arguments, steps=20, optimizer="adamw", lr=0.01, ignore="random-in-eval")
    assert found.findings == [] and "random-in-eval" not in capsys.readouterr().err


@pytest.mark.parametrize("call", [check, race])
@pytest.mark.parametrize("given", [["random"], "leaks", 3, [None], ["non-finite"]])
def test_only_known_kinds_can_be_ignored(call, given):
    with pytest.raises(gradrace.InputError, match=r"no kind of finding|cannot be ignored"):
        call(*varied.functional_dropout(), ignore=given)


@pytest.mark.parametrize(
    "name", ["no causal mask", "masks of 255", "signs under BCE", "raw pixels", "scores_into_nll"]
)
def test_a_race_claims_nothing_that_a_finding_explains(name):
    kind, case = FAULTS[name]
    found = race(*case(), steps=60, optimizer="adamw", lr=[0.003, 0.03])
    assert [finding.kind for finding in found.findings] == [kind]
    for claim in ("Winner", "beats", "overfits", "Standardise", "Its recipe"):
        assert claim not in str(found)


def test_an_ignored_finding_leaves_the_race_its_winner():
    arguments = FAULTS["no causal mask"][1]()
    assert "Winner" in str(race(*arguments, steps=40, optimizer="adamw", ignore=["sees-target"]))


def test_a_model_can_still_be_compiled_afterwards():
    class Fresh(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.body = nn.Linear(8, 8).requires_grad_(False), varied.mlp(8, 1)

        def forward(self, x):
            return self.body(self.frozen(x))

    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def make():
        return torch.compile(Fresh(), backend=backend)

    assert check(*varied.case(make, varied.MSE, varied.column(varied.curve()))) == []
    assert not graphs
    make()(torch.zeros(4, 8))
    assert graphs


@pytest.mark.parametrize("name", ["variational_autoencoder", "signs under a hinge", "preferences"])
def test_autocast_raises_no_alarm(name):
    assert check(*HEALTHY[name](), precision="bfloat16", seed=2) == []
