"""The recipe that `gradrace.torch.race` finds, its budget, and the models that it takes."""

import itertools
import math
import pickle
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import gradrace
from gradrace.torch import race

_PIXELS, _DIGITS = load_digits(return_X_y=True)
_ORDER = np.random.default_rng(0).permutation(len(_DIGITS))
X, Y = torch.tensor(_PIXELS[_ORDER] / 16).float(), torch.tensor(_DIGITS[_ORDER])
LOSS = nn.CrossEntropyLoss()
HELD = [(X[1200:1500], Y[1200:1500]), (X[1500:], Y[1500:])]
FIXED = [(X[at : at + 60], Y[at : at + 60]) for at in range(0, 1200, 60)]
ONE = {"optimizer": "adam", "lr": 0.01, "halving": False, "budget": 1, "steps": 40}


def shuffled(rows=1200):
    return DataLoader(TensorDataset(X[:rows], Y[:rows]), 60, shuffle=True)


def network(*middle):
    return nn.Sequential(nn.Linear(64, 24), nn.ReLU(), *middle, nn.Linear(24, 10))


def by_recipe(run, make, loader, steps, loss=lambda model, x, y: LOSS(model(x), y), accumulate=1):
    exec(run.recipe, names := {})
    torch.manual_seed(run.seed)
    optimizer, scheduler = names["configure"](model := make())
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for _ in range(steps):
        optimizer.zero_grad()
        for batch in itertools.islice(batches, accumulate):
            (loss(model, *batch) / accumulate).backward()
        optimizer.step()
        scheduler.step()
    return model.eval()


def assert_same(ours, theirs, tolerance=0.0):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=tolerance)


def with_dropout():
    return network(nn.Dropout(0.1))


@pytest.fixture(scope="module")
def usual():
    return race(with_dropout, LOSS, shuffled(), HELD, epochs=3, seed=1)


@pytest.mark.xdist_group("usual")
def test_the_usual_race_keeps_its_budget_and_beats_its_baseline(usual):
    assert [*dict.fromkeys(run.optimizer for run in usual.runs)] == ["adamw", "muon", "soap"]
    assert 5 < sum(run.steps for run in usual.runs) / 60 <= usual.cost <= 6
    baseline, winner = usual.baseline, usual.winner
    assert (baseline.optimizer, baseline.lr, baseline.steps) == ("adamw", 1e-3, 60)
    assert winner.settings["warmup"] == 0.05 and winner.settings["decay_biases"] is False
    losses = [
        functional.cross_entropy(run.model(X[1200:]), Y[1200:], reduction="none").detach()
        for run in (baseline, winner)
    ]
    gains, (gain, noise) = losses[0] - losses[1], usual.gain["validation-loss"]
    assert gain == pytest.approx(gains.mean().item(), rel=1e-4) and gain > 1
    assert noise == pytest.approx(2 * gains.std().item() / len(gains) ** 0.5, rel=0.5)
    assert "It beats the baseline" in str(usual)


@pytest.mark.xdist_group("usual")
def test_a_dropped_run_that_beat_the_baseline_is_named(usual):
    dropped = [run for run in usual.runs if run.optimizer == "adamw" and run.steps < 60]
    best, text = max(dropped, key=lambda run: run.accuracy), " ".join(str(usual).split())
    assert best.accuracy > usual.baseline.accuracy
    assert f"adamw at lr {best.lr} had reached accuracy {best.accuracy:.4g} when" in text


@pytest.mark.xdist_group("usual")
def test_each_recipe_gives_its_run_bit_for_bit(usual):
    for run in [usual.baseline, *(place.run for place in usual.ranking)]:
        assert_same(run.model, by_recipe(run, with_dropout, shuffled(), 60))
    assert usual.winner.recipe in str(usual) + "\n"


@pytest.mark.xdist_group("usual")
def test_the_headline_is_the_first_line_of_the_table(usual, tmp_path):
    text = " ".join(str(usual).split())
    headline, row = text[text.index("Winner") :].split(". It has")[0], text.split("verdict 1 ")[1]
    figures = headline.split(" at lr ")[1].replace(",", "").split()
    assert {word for word in figures if word[0].isdigit()} <= set(row.split()[:12])
    assert all((place.label in headline) == place.tied for place in usual.ranking[1:])
    assert usual.plot("rates").get_ylabel() == "accuracy"
    usual.save(tmp_path / "race.html")
    assert "def configure(model, steps=60):" in (tmp_path / "race.html").read_text("utf-8")


@pytest.mark.xdist_group("usual")
def test_a_race_can_be_pickled_without_its_data(usual):
    again = pickle.loads(stored := pickle.dumps(usual))
    assert str(again) == str(usual) and again.to_dict() == usual.to_dict()
    assert_same(again.ranking[1].run.model, usual.ranking[1].run.model)
    assert X[7].numpy().tobytes() not in stored


@pytest.mark.parametrize(
    "arguments",
    [
        {"problem": "x^2"},
        {"problem": lambda x: x @ x, "start": [1, 2], "steps": 5},
        {"problem": (X[:90].numpy(), X[:90, 20].numpy()), "epochs": 2},
        {"problem": (X[:90].numpy(), X[:90, 20].numpy()), "epochs": 2, "hidden": 3},
    ],
)
def test_so_can_any_other(arguments):
    found = gradrace.race(**arguments, optimizer="adam")
    assert str(pickle.loads(pickle.dumps(found))) == str(found)


@pytest.mark.parametrize(("budget", "memory"), [(1, None), (2.5, None), (3, 1), (6, 1), (9, None)])
def test_any_budget_is_kept(budget, memory, monkeypatch):
    steps = itertools.count()

    def loss(output, target):
        output.requires_grad and output.register_hook(lambda _: next(steps) * 0 or None)
        return LOSS(output, target)

    if memory:
        monkeypatch.setattr("gradrace.base.memory.machine_memory", lambda: memory)
    options = {"optimizer": ["adamw", "momentum"], "steps": 30, "budget": budget}
    found = race(network, loss, FIXED, HELD, **options)
    # The checks before the race take a few backward passes of their own.
    assert budget - 1.5 < found.cost <= budget and 0 <= next(steps) - 30 * found.cost < 8
    assert found.baseline.steps == 30 and (budget == 1 or found.winner.steps == 30)
    assert budget == 1 or found.winner.validation_loss < found.baseline.validation_loss / 2


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            rows = torch.randint(1200, (60,))
            yield X[rows], Y[rows]


def test_a_time_is_kept_by_the_clock(monkeypatch):
    """Each step takes a second of a clock of the test's own."""
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def loss(output, target):
        now[0] += output.requires_grad
        return LOSS(output, target)

    for steps, is_cut in ((40, False), (10**6, True)):
        began = now[0]
        found = race(network, loss, DataLoader(Endless(), None), HELD, steps=steps, budget="4min")
        assert 120 < now[0] - began <= 240 and ("time ran out" in str(found)) == is_cut
        assert found.winner.model and (
            found.winner.steps > 150 if is_cut else found.winner.accuracy > 0.85
        )


def test_endless_loaders_need_steps(monkeypatch):
    monkeypatch.setattr(sys.modules["gradrace.torch.race.problem"], "MOST_COUNTED", 300)
    with pytest.raises(gradrace.InputError, match="Give steps="):
        race(network, LOSS, DataLoader(Endless(), None), epochs=1)
    cycled = race(network, LOSS, itertools.cycle(FIXED), Endless(), **ONE)
    assert_same(cycled.winner.model, race(network, LOSS, FIXED, **ONE).winner.model)
    assert "first 100 batches" in cycled.notes[0]


def test_the_users_baseline_runs_to_the_end_and_may_be_no_worse():
    options = {"steps": 30, "optimizer": "adam", "lr": [0.01, 0.03]}
    found = race(network, LOSS, FIXED, HELD, baseline="adam:lr=0.0301", **options)
    assert found.winner is found.baseline
    assert "It is the baseline: nothing did better." in str(found)
    assert all("schedule" not in run.settings for run in found.runs)
    poor = race(network, LOSS, FIXED, HELD, baseline="sgd:lr=1e-6:schedule=cosine", **options)
    assert poor.baseline.steps == 30 and poor.ranking[-1].run is poor.baseline
    assert race(network, LOSS, FIXED, HELD, **options).baseline is None


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_starter_is_not_dropped(seed):
    def make():
        return nn.Sequential(nn.Linear(64, 32), nn.Sigmoid(), nn.Linear(32, 10))

    found = race(make, LOSS, shuffled(), HELD, steps=40, optimizer="momentum", seed=seed)
    assert found.winner.accuracy > 0.8 and found.winner.optimizer == "momentum"


def test_a_pretrained_model_gets_low_rates():
    def make():
        return network(nn.Linear(24, 24), nn.ReLU())

    fresh = race(make, LOSS, FIXED, HELD, **ONE | {"steps": 300})
    tuned = race(fresh.winner.model, LOSS, FIXED, HELD, steps=10, optimizer="adamw")
    assert not fresh.problem["pretrained"] and tuned.problem["pretrained"]
    assert tuned.baseline.lr == 5e-5 and max(run.lr for run in tuned.runs) <= 2e-3


def test_checks_take_few_of_many_held_out_rows_and_the_result_all():
    rows = {True: 0, False: 0}

    class Counted(nn.Sequential):
        def forward(self, x):
            rows[self.training] += len(x)
            return super().forward(x)

    def make():
        return Counted(nn.Linear(64, 4000), nn.ReLU(), nn.Linear(4000, 10))

    # In the order of their labels, so that the first rows would mislead.
    order = Y[1200:].argsort()
    held = DataLoader(TensorDataset(X[1200:][order], Y[1200:][order]), 50)
    found = race(make, LOSS, FIXED, held, steps=40, optimizer="adamw")
    assert rows[False] < 0.75 * rows[True] and found.problem["checked_rows"] < 300
    expected = LOSS(found.winner.model(X[1200:]), Y[1200:]).item()
    assert found.winner.validation_loss == pytest.approx(expected, rel=1e-5)
    assert found.winner.validation_losses.min() == pytest.approx(expected, rel=0.6)


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = network()

    def forward(self, pixels, labels=None):
        logits = self.inner(pixels)
        return SimpleNamespace(logits=logits, loss=None if labels is None else LOSS(logits, labels))


@pytest.mark.parametrize(
    ("loss", "key"),
    [(None, "labels"), (None, "label"), (LOSS, "labels"), (lambda o, y: LOSS(o.logits, y), "y")],
)
def test_own_losses_logits_and_dicts(loss, key):
    loaders = ([{"pixels": x, key: y} for x, y in each] for each in (FIXED, HELD))
    found, plain = race(OwnLoss, loss, *loaders, **ONE), race(network, LOSS, FIXED, HELD, **ONE)
    assert_same(found.winner.model.inner, plain.winner.model)
    assert found.winner.accuracy == plain.winner.accuracy


def test_a_language_model_ranks_by_the_loss_of_its_tokens():
    class Bigram(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(7, 7)

        def forward(self, input_ids, labels):
            logits = self.table(input_ids)
            return {"logits": logits, "loss": LOSS(logits[:, :-1].mT, labels[:, 1:])}

    text = (torch.arange(9) + torch.arange(40)[:, None]) % 7
    text[::3, 4] = 0
    labels = text.masked_fill(torch.arange(9) > 1 + torch.arange(40)[:, None] // 5, -100)
    batches = [{"input_ids": text[at], "labels": labels[at]} for at in torch.arange(40).split(10)]
    found = race(Bigram, None, batches, batches, **ONE | {"lr": 0.3})
    whole = found.winner.model(text, labels)["loss"].item()
    assert found.rank_by == "validation-loss" and found.winner.accuracy > 0.9
    assert found.winner.validation_loss == pytest.approx(whole, rel=1e-5)


def test_a_frozen_base_is_shared_unless_the_model_changes_it():
    base = nn.Linear(64, 24).requires_grad_(False)
    before = base.weight.clone()

    class Drifting(nn.Sequential):
        def forward(self, x):
            self[0].weight.data.mul_(0.99 if self.training else 1)
            return super().forward(x)

    options = ONE | {"lr": np.geomspace(1e-3, 0.1, 6), "budget": 6}
    for kind in (nn.Sequential, Drifting):
        make = partial(lambda kind: kind(base, nn.Linear(24, 10)), kind)
        found = race(make, LOSS, FIXED, HELD, **options)
        is_shared = found.winner.model[0].weight.data_ptr() == base.weight.data_ptr()
        assert is_shared == (kind is nn.Sequential) and base.weight.equal(before)
    assert found.winner.model[0].weight.norm().item() == pytest.approx(
        before.norm().item() * 0.99**40, rel=1e-4
    )


class Lambda(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = network()
        self.call = lambda x: self.inner(x)

    def forward(self, x):
        return self.call(x)


def local_class():
    layers = network()

    class Holder(nn.Module):
        def forward(self, x):
            return layers(x)

    (model := Holder()).inner = layers
    return model


@pytest.mark.parametrize("make", [Lambda, local_class, "an instance"])
def test_layers_behind_a_function_are_trained(make):
    torch.manual_seed(0)
    make = Lambda() if isinstance(make, str) else make
    found, plain = (race(each, LOSS, FIXED, HELD, **ONE).winner for each in (make, network))
    assert_same(found.model.inner, plain.model)
    assert found.model(X).equal(plain.model(X))


def test_a_model_that_cannot_be_copied_is_refused():
    with pytest.raises(gradrace.InputError, match="builds those layers afresh"):
        race(local_class(), LOSS, FIXED, **ONE)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("script", [torch.jit.script, lambda model: torch.jit.trace(model, X[:2])])
def test_torchscript(script):
    options = ONE | {"optimizer": "muon"}
    found = race(lambda: script(network()), LOSS, FIXED, HELD, **options)
    assert_same(found.winner.model, race(network, LOSS, FIXED, HELD, **options).winner.model, 1e-3)
    assert_same(
        pickle.loads(
            pickle.dumps(race(lambda: script(network()), LOSS, FIXED, **options))
        ).winner.model,
        found.winner.model,
        1e-3,
    )


def in_autocast(model, x, y, dtype=torch.bfloat16):
    with torch.autocast("cpu", dtype):
        return LOSS(model(x), y)


def test_mixed_precision():
    options = ONE | {"optimizer": "muon", "steps": 20}
    with torch.autocast("cpu", torch.bfloat16):
        inside = race(network, LOSS, FIXED, HELD, **options).winner
        assert torch.is_autocast_enabled("cpu")
    assert_same(inside.model, by_recipe(inside, network, FIXED, 20, in_autocast))
    assert_same(inside.model, race(network, LOSS, FIXED, precision="bf16", **options).winner.model)

    # Without scaling, gradients this small vanish in float16.
    def faint(output, target):
        return LOSS(output, target) * 1e-6

    options = ONE | {"optimizer": "adam:eps=1e-20"}
    assert (
        race(network, faint, FIXED, HELD, precision=torch.float16, **options).winner.accuracy > 0.8
    )


def test_accumulated_batches_are_one_large_batch():
    halves = [part for x, y in FIXED for part in zip(x.chunk(2), y.chunk(2), strict=True)]
    found = race(network, LOSS, halves, accumulate=2, **ONE | {"steps": None, "epochs": 2}).winner
    assert (found.steps, found.batch_size) == (40, 60)
    assert_same(found.model, race(network, LOSS, FIXED, **ONE).winner.model, 1e-4)


class MatricesOnly(torch.optim.SGD):
    def __init__(self, params, lr):
        if any(param.ndim != 2 for param in params):
            raise ValueError
        super().__init__(params, lr)


@pytest.mark.parametrize("optimizer", ["sgd", torch.optim.SGD])
def test_clipping_and_groups_for_any_optimizer(optimizer):
    groups = {"0": 0.1, "*.bias": {"lr_factor": 3, "weight_decay": 0.5}}
    options = ONE | {"optimizer": optimizer, "lr": 0.3, "steps": 5, "clip": 0.2, "groups": groups}
    found = race(network, LOSS, FIXED, **options).winner
    torch.manual_seed(0)
    model = network()
    settings = [
        (model[0].parameters(), 0.03, 0),
        ([model[2].bias], 0.9, 0.5),
        ([model[2].weight], 0.3, 0),
    ]
    peer = torch.optim.SGD([{"params": p, "lr": lr, "weight_decay": d} for p, lr, d in settings])
    for x, y in FIXED[:5]:
        peer.zero_grad()
        LOSS(model(x), y).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.2) > 0.2
        peer.step()
    assert_same(found.model, model, 1e-6)
    assert_same(found.model, by_recipe(found, network, FIXED, 5), 1e-6)


def test_an_optimizer_for_matrices_has_a_recipe_too():
    found = race(network, LOSS, FIXED, **ONE | {"optimizer": MatricesOnly, "schedule": "cosine"})
    assert_same(found.winner.model, by_recipe(found.winner, network, FIXED, 40))


def test_biases_are_spared_the_decay_in_both_kinds_of_network():
    x = X[:200].double().numpy()
    options = {"hidden": 5, "task": "classification", "scale": False, "validation": 0, "l2": 0}
    options |= {"batch_size": "full", "steps": 20}
    start = gradrace.race((x, Y[:200].numpy()), optimizer="gd", lr=1e-300, **options).runs[0].params
    spec = "adamw:weight_decay=2:decay_biases=false:lr=0.05"
    ours = gradrace.race((x, Y[:200].numpy()), optimizer=spec, **options).runs[0].params
    for kind in ("gradrace", "torch"):
        parts = torch.tensor(start).split([64 * 5, 5, 5 * 10, 10])
        w1, b1, w2, b2 = params = [
            part.reshape(shape).clone().requires_grad_()
            for part, shape in zip(parts, [(64, 5), 5, (5, 10), 10], strict=True)
        ]
        groups = [{"params": [w1, w2]}, {"params": [b1, b2], "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, 0.05, weight_decay=2)
        if kind == "gradrace":
            optimizer = gradrace.torch.RuleOptimizer(params, gradrace.optimizer(spec))
        for _ in range(20):
            optimizer.zero_grad()
            LOSS((torch.tensor(x) @ w1 + b1).relu() @ w2 + b2, Y[:200]).backward()
            optimizer.step()
        assert ours == pytest.approx(torch.cat([p.detach().ravel() for p in params]), abs=1e-7)


@pytest.mark.parametrize("after", [3, 47, 60])
def test_ctrl_c_hands_back_what_was_learnt(after):
    steps = itertools.count()

    def loss(output, target):
        if output.requires_grad and next(steps) == after + 12:
            raise KeyboardInterrupt
        return LOSS(output, target)

    found = race(network, loss, FIXED, HELD, steps=40)
    expected = LOSS(found.winner.model(X[1200:]), Y[1200:]).item()
    assert found.winner.validation_loss == pytest.approx(expected, rel=1e-5)
    assert "interrupted" in str(found) and found.cost < 2 and found.to_dict()["halted"] == "Ctrl-C"


SCRIPT = """
import os, signal, sys, torch
sys.path.insert(0, sys.argv[1])
from test_torch_recipes import HELD, LOSS, race, shuffled, with_dropout
import gradrace.api.progress, gradrace.engine.checkpoint as saving
gradrace.api.progress._FIRST_LOGGED, saving._SECONDS_APART, saving._SHARE_OF_TIME = 0, 0, 1e9
steps = []
def loss(output, target):
    steps.extend([0] * output.requires_grad)
    if len(steps) == 170:
        os.kill(os.getpid(), signal.SIGKILL)
    return LOSS(output, target)
race(with_dropout, loss, shuffled(), HELD, epochs=3, seed=1, checkpoint=sys.argv[2])
"""


@pytest.mark.xdist_group("usual")
@pytest.mark.skipif(sys.platform == "win32", reason="no SIGKILL")
@pytest.mark.slow
def test_a_race_goes_on_after_kill_9_and_logs_its_progress(usual, tmp_path, request):
    command = [sys.executable, "-c", SCRIPT, request.path.parent, tmp_path / "saved"]
    killed = subprocess.run(command, capture_output=True, text=True)
    assert killed.returncode == -9 and "gradrace: racing" in killed.stderr
    assert "\r" not in killed.stderr
    steps = []

    def loss(output, target):
        steps.extend([0] * output.requires_grad)
        return LOSS(output, target)

    options = {"epochs": 3, "seed": 1, "checkpoint": tmp_path / "saved"}
    found = race(with_dropout, loss, shuffled(), HELD, **options)
    assert found.to_dict() == usual.to_dict() and len(steps) < 60 * usual.cost - 100
    assert_same(found.winner.model, usual.winner.model)


def test_an_accelerator_is_left_alone_until_it_runs(monkeypatch):
    states, device = {0: "theirs"}, SimpleNamespace(is_available=lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch, "get_device_module", lambda kind: device)
    # It has nothing else that could be called.
    device.is_initialized = lambda: False
    with gradrace.torch.workload.randomness.seeded(3):
        device.is_initialized, device.device_count = lambda: True, lambda: 1
    device.get_rng_state = lambda at: states[at.index]
    device.set_rng_state = lambda state, at: states.update({at.index: state})
    monkeypatch.setattr(
        "gradrace.torch.workload.randomness._Accelerator.manual_seed", lambda *_: states.clear()
    )
    with gradrace.torch.workload.randomness.seeded(3):
        assert not states
    assert states == {0: "theirs"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 5, "epochs": 1}, "give steps= or epochs=, not both"),
        ({"budget": "soon"}, "budget= takes a number of trainings"),
        ({"budget": 0.5}, "budget= takes"),
        ({"budget": 2, "optimizer": "sgd", "lr": [1, 2, 3], "halving": False}, "at least 3"),
        ({"baseline": "adam:lr=1,2"}, "baseline= takes one recipe"),
        ({"groups": {"body": 0.1}}, "'body' fits no trainable parameter"),
        ({"groups": {"0": {"lrr": 1}}, "optimizer": "adam", "lr": 1}, "no setting 'lrr'"),
        ({"precision": "int8"}, "precision must be"),
        ({"title": "x"}, "title= shapes a picture"),
    ],
)
def test_errors_name_keywords(options, message):
    with pytest.raises(gradrace.InputError, match=message) as caught:
        race(network, LOSS, FIXED, **options)
    assert "--" not in str(caught.value)


def test_soap_survives_inputs_that_are_always_zero():
    for seed in range(8):
        torch.manual_seed(seed)
        layer = nn.Linear(400, 32, bias=False)
        optimizer = gradrace.torch.SOAP(layer.parameters())
        for _ in range(2):
            layer(
                torch.rand(16, 400) * (torch.rand(400) < 0.6) * (torch.rand(16, 400) < 0.2)
            ).square().mean().backward()
            optimizer.step()
        assert math.isfinite(layer.weight.sum().item())


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9)])
def test_a_class_without_a_rate_gets_a_recipe(optimizer):
    found = race(network, LOSS, FIXED, HELD, steps=40, optimizer=optimizer, budget=12)
    assert found.winner.accuracy > 0.85 and any("clip" in run.settings for run in found.runs)
    assert_same(found.winner.model, by_recipe(found.winner, network, FIXED, 40))


class Prototypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(10, 10, generator=torch.Generator().manual_seed(0)))

    def forward(self, embedding, labels):
        return LOSS(embedding @ self.centres, labels)


def test_an_embedding_is_no_class_score_and_a_loss_keeps_its_parameters():
    found = race(network, loss := Prototypes(), FIXED, HELD, steps=40, optimizer="adamw", budget=3)
    assert (found.rank_by, found.winner.accuracy) == ("validation-loss", None)
    assert not found.problem["pretrained"] and loss.centres.grad is None
    assert "(10, 10), that model.parameters() does not list" in found.findings[0].reason


def test_a_model_may_take_a_gradient_in_its_pass():
    class Force(nn.Sequential):
        def forward(self, x):
            energy = super().forward(x.requires_grad_()).sum()
            return torch.autograd.grad(energy, x, create_graph=True)[0]

    def make():
        return Force(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))

    batches = [(x[:, 20:22].clone(), -x[:, 20:22]) for x, _ in FIXED]
    found = race(make, nn.MSELoss(), batches, batches[:2], **ONE | {"lr": 0.1, "steps": 80})
    assert found.winner.validation_loss < 0.02 and not batches[0][0].requires_grad


def test_a_checkpoint_notices_a_change_in_forward(tmp_path):
    class Thinned(nn.Sequential):
        def forward(self, x):
            return super().forward(functional.dropout(x, share, self.training))

    share, options = 0.1, ONE | {"checkpoint": tmp_path / "saved"}
    race(lambda: Thinned(network()), LOSS, FIXED, **options)
    share = 0.8
    with pytest.raises(gradrace.InputError, match="the first step's loss and slope was"):
        race(lambda: Thinned(network()), LOSS, FIXED, **options)


def test_common_slips_are_named():
    with pytest.raises(gradrace.InputError, match="Put it in a DataLoader"):
        race(network, LOSS, TensorDataset(X, Y))
    with pytest.raises(gradrace.InputError, match=r"as in CrossEntropyLoss\(\)"):
        race(network, nn.CrossEntropyLoss, FIXED)
