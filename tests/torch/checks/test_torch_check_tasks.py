"""`gradrace.torch.check` on whole tasks, its `ignore`, and what its findings do to a race."""

import pytest
import torch
from torch import nn

import gradrace
from benchmarks import fault_cases_held_out as later
from benchmarks import fault_cases_tasks as tasks
from benchmarks import fault_cases_varied as varied
from gradrace.torch import check, race
from gradrace.torch.checks.links import association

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


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        (later.mean_over_empty_document, "non-finite", "div gives 16 values of NaN"),
        (later.item_bias_keeps_its_axis, "broadcast", "(32,) meets one of the shape (32, 1)"),
        (later.reshape_in_place_of_transpose, "rows-mix", "(32, 8, 4) into (8, 32, 4)"),
    ],
)
def test_a_fault_is_named_once_and_by_its_cause(case, kind, words):
    (finding,) = check(*case())
    assert finding.kind == kind and words in finding.reason


class Standardised(nn.Linear):
    def forward(self, x):
        return super().forward((x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True))


def table():
    x = torch.randn(320, 6, generator=torch.Generator().manual_seed(0))
    return x, x[:, :3].argmax(1)


def loaders(x, y):
    batches = list(zip(x.split(16), y.split(16), strict=True))
    return batches[:15], batches[15:]


@pytest.mark.parametrize("row", [100, 280])
def test_one_constant_row_in_either_loader_is_found(row):
    x, y = table()
    x[row] = 0.5
    (finding,) = check(Standardised(6, 3), nn.CrossEntropyLoss(), *loaders(x, y))
    assert finding.kind == "non-finite" and "div gives 6 values of NaN" in finding.reason


def test_a_batch_without_any_label_is_no_fault():
    x, y = table()
    y[32:48] = -100
    assert kinds(nn.Linear(6, 3), nn.CrossEntropyLoss(), *loaders(x, y)) == []


def test_scores_for_pairs_of_rows_are_no_broadcast():
    class Pairs(nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            return scores - scores[:, 0]

    def ranking(gaps, y):
        return nn.functional.softplus(-gaps * (y[:, None] - y).sign()).mean()

    x, _ = table()
    assert "broadcast" not in kinds(Pairs(6, 1), ranking, *loaders(x, x.sum(1)))


@pytest.mark.parametrize("row", [3, 100, 280])
@pytest.mark.parametrize(("label", "words"), [(3, "from 0 to 3"), (-1, "from -1 to 2")])
def test_a_label_that_torch_refuses_is_a_finding(row, label, words):
    x, y = table()
    y[row], y[50] = label, -100
    arguments = nn.Linear(6, 3), nn.CrossEntropyLoss(), *loaders(x, y)
    (finding,) = check(*arguments)
    assert finding.kind == "target-range" and words in finding.reason
    with pytest.raises(gradrace.InputError, match=words):
        check(*arguments, ignore="target-range")


def test_signs_under_bce_loss_are_a_finding_and_stop_a_race():
    x, _ = table()
    model = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())
    arguments = model, nn.BCELoss(), *loaders(x, x[:, :1].sign())
    assert kinds(*arguments) == ["target-range"]
    with pytest.raises(gradrace.InputError, match="binary_cross_entropy run from -1 to 1"):
        race(*arguments)


@pytest.mark.parametrize("columns", [5, 200])
def test_chance_pairings_have_an_association_of_one_standard_error(columns):
    generator = torch.Generator().manual_seed(0)
    guesses, targets = torch.randn(2, 100, 5, generator=generator).repeat(1, 1, columns // 5)
    orders = (torch.randperm(100, generator=generator) for _ in range(400))
    scores = torch.tensor([association(guesses[order], targets) for order in orders])
    assert scores.std().item() == pytest.approx(1, abs=0.12)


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
