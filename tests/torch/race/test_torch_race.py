"""`gradrace.torch.race`, against a loop written by hand."""

import contextlib
import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.datasets import make_moons
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradrace
from gradrace.rules.catalog import RULES
from gradrace.torch import race

X, Y = (torch.tensor(own) for own in make_moons(320, noise=0.2, random_state=0))
TRAIN = [(X[at : at + 40], Y[at : at + 40]) for at in range(0, 240, 40)]
HELD = [(X[240:300], Y[240:300]), (X[300:], Y[300:])]
# Enough to go side by side.
RATES = [0.002, 0.005, 0.01, 0.02, 0.05, 0.1]
LOSS = nn.CrossEntropyLoss()
DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
    ),
]


def network(*middle):
    return nn.Sequential(nn.Linear(2, 12), *middle, nn.Tanh(), nn.Linear(12, 2)).double()


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = network()

    def forward(self, x):
        out = self.inner(x.mul_(2))
        return out if out.sum() > -1e9 else -out


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen = self.seen + self.training
        return x


def by_hand(make, code, epochs, device="cpu"):
    torch.manual_seed(0)
    model = make().to(device)
    built = eval(code)
    for _ in range(epochs):
        for x, y in TRAIN:
            model.zero_grad()
            LOSS(model(x.to(device, copy=True)), y.to(device)).backward()
            for optimizer in built if isinstance(built, list) else [built]:
                optimizer.step()
    if "ScheduleFree" in code:
        built.eval()
        norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d)]
        torch.optim.swa_utils.update_bn(TRAIN if norms else [], model, device)
    return model.eval()


def assert_same(ours, theirs, tolerance=1e-6):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("make", "together"),
    [
        (network, True),
        (lambda: network(nn.BatchNorm1d(12)), True),
        (lambda: network(Counting()), False),
        (Branching, False),
    ],
)
def test_each_run_is_what_its_line_of_code_trains(make, together, device):
    others = [
        "adam:beta1=0.5",
        "mbgd:clip=0.1",
        torch.optim.Rprop,
        partial(torch.optim.SGD, momentum=0.5),
    ]
    # Side by side, runs round differently, and rounding picks SOAP's bases for low-rank gradients.
    rules = [name for name in RULES if not (together and name == "soap")]
    options = {"optimizer": [*rules, *others], "lr": 0.01, "halving": False, "device": device}

    # Before BatchNorm a bias has no gradient but rounding, which adaptive rules would magnify.
    def frozen():
        model = make()
        list(model.parameters())[1].requires_grad_(False)
        return model

    found = race(frozen, LOSS, TRAIN, HELD, epochs=2, **options)
    assert (found.problem["turns"] is None) == together and not found.failed
    for run in found.runs:
        expected = by_hand(frozen, run.code, 2, device)
        assert_same(run.model, expected)
        out = expected(X[240:].to(device, copy=True)).cpu()
        assert run.validation_loss == pytest.approx(LOSS(out, Y[240:]).item(), abs=1e-6)
        assert run.accuracy == (out.argmax(1) == Y[240:]).double().mean()


def test_muon_and_lbfgs_enter():
    found = race(
        network,
        LOSS,
        TRAIN,
        HELD,
        epochs=2,
        optimizer=[torch.optim.Muon, torch.optim.LBFGS],
        lr=0.05,
        halving=False,
    )
    muon, lbfgs = found.runs
    assert muon.code == "gradrace.torch.Muon(model, lr=0.05)" and lbfgs.loss < 0.4
    assert_same(muon.model, by_hand(network, muon.code, 2))


class Explodes(gradrace.Rule):
    """A high rate starts best, and blows up later."""

    def update(self, param, grad, state, lr, t):
        return param - lr * grad * gradrace.ops.where((t > 8) & (lr > 0.01), 1e30, 1)


@pytest.mark.parametrize("budget", [1.3, 2.6])
def test_a_dropped_rate_takes_over_from_one_that_diverges(budget):
    options = {"epochs": 4, "optimizer": Explodes(), "lr": [1e-5, 1e-4, 0.1], "budget": budget}
    found = race(network, LOSS, TRAIN, **options)
    assert found.winner.lr < 0.1 and (found.winner.steps == 24) == (budget > 2)
    assert LOSS(found.winner.model(X[:240]), Y[:240]).item() == pytest.approx(found.winner.loss)
    assert found.cost <= budget


def test_a_listed_batch_size_keeps_its_number():
    found = race(network, LOSS, shuffled(), optimizer="adam", lr=0.01, batch_size=[32, 100])
    assert [run.settings for run in found.runs] == [{"batch_size": 32}, {"batch_size": 100}]


def shuffled(**options):
    return DataLoader(TensorDataset(X[:240], Y[:240]), 32, shuffle=True, **options)


@pytest.mark.parametrize("own_generator", [False, True])
def test_turns_and_dropout_change_nothing_and_the_random_state_is_kept(own_generator):
    generator = torch.Generator().manual_seed(5) if own_generator else None

    def state():
        tensors = [own.get_state().tolist() for own in (torch.default_generator, generator) if own]
        return tensors, random.getstate(), np.random.get_state()[1].tolist()

    def make():
        random.random(), np.random.rand()
        return network(nn.Dropout(0.3))

    options = {"epochs": 3, "optimizer": "adam", "lr": RATES, "halving": False}
    before, loader = state(), shuffled(generator=generator)
    together = race(make, LOSS, loader, HELD, **options)
    assert state() == before
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gradrace.base.memory.machine_memory", lambda: 2)
        apart = race(make, LOSS, loader, HELD, **options)
    assert (
        "side by side" in " ".join(str(together).split())
        and "do not fit in memory" in apart.problem["turns"]
    )
    for ours, theirs in zip(together.runs, apart.runs, strict=True):
        assert_same(ours.model, theirs.model, 1e-10)


def test_losers_are_dropped_and_the_winner_is_its_best_check(tmp_path):
    found = race(network, LOSS, shuffled(), HELD, epochs=10, optimizer=["sgd", "adam"], seeds=2)
    assert sum(run.steps for run in found.runs) / 80 < found.cost <= 12 < len(found.runs) / 2
    assert found.rank_by == "accuracy" and found.winner.accuracy > 0.9
    assert (
        found.winner.accuracy == (found.winner.model(X[240:]).argmax(1) == Y[240:]).double().mean()
    )
    assert found.winner.code in str(found).replace("\n  ", " ")
    assert {run.verdict for run in found.runs} <= {"diverged", "oscillating", "slow", "undecided"}
    for name in ("a.html", "a.png"):
        found.save(tmp_path / name)
    assert found.to_dict()["winner"][
        "code"
    ] == found.winner.code and found.to_frame().height == len(found.runs)


def test_a_function_ranks():
    def small(model):
        return -float(model[0].weight.detach().norm())

    found = race(
        network,
        LOSS,
        TRAIN,
        epochs=4,
        optimizer="adamw:weight_decay=9",
        lr=[1e-4, 0.02],
        rank_by=small,
    )
    assert found.winner.lr == 0.02 and found.winner.score == small(found.winner.model)


def test_failures_do_not_end_the_race():
    class Fragile(torch.optim.SGD):
        def step(self):
            raise RuntimeError("no luck")

    def strict(out, y):
        return nn.functional.binary_cross_entropy(out.softmax(1)[:, 1], y.double())

    found = race(
        network,
        strict,
        TRAIN,
        HELD,
        epochs=3,
        optimizer=[Fragile, "momentum:lr=1e308:gamma=9", "adam"],
    )
    assert found.winner.optimizer == "adam" and found.winner.validation_loss < 0.4
    assert found.failures > 1 and "diverged" in {run.verdict for run in found.runs}
    assert list(found.failed) == ["fragile"]
    assert "fragile failed with RuntimeError: no luck" in str(found)
    assert [place.run for place in found.ranking[1:]] == [None, None] and found.to_dict()
    with pytest.raises(RuntimeError, match="no luck"):
        race(network, LOSS, TRAIN, epochs=1, optimizer=Fragile)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = network()

    def forward(self, a, b):
        return self.inner(torch.stack([a, b], 1))


class Whole(Pair):
    def forward(self, batch):
        return super().forward(batch["a"], batch["b"])


@pytest.mark.parametrize(
    ("make", "form", "split"),
    [
        (Pair, lambda x, y: (x[:, 0], x[:, 1], y), None),
        (Pair, lambda x, y: [[x[:, 0], x[:, 1]], y], None),
        (Pair, lambda x, y: {"b": x[:, 1], "a": x[:, 0], "labels": y, "id": ["n"] * len(y)}, None),
        (Whole, lambda x, y: {"b": x[:, 1], "a": x[:, 0], "y": y}, None),
        (network, lambda x, y: {"image": x, "label": y}, None),
        (network, lambda x, y: (y, x, y), lambda batch: (batch[1], batch[0])),
    ],
)
def test_forms_of_batches(make, form, split):
    options = {"epochs": 1, "optimizer": "adam", "lr": RATES}
    loaders = ([form(*batch) for batch in own] for own in (TRAIN, HELD))
    found, plain = (
        race(make, LOSS, *loaders, split=split, **options),
        race(network, LOSS, TRAIN, HELD, **options),
    )
    assert found.winner.validation_loss == pytest.approx(plain.winner.validation_loss)
    assert found.problem["turns"] is None and found.problem["rows"] == 240


def test_bad_input():
    for arguments, message in [
        ((network, LOSS, iter(TRAIN)), "only once"),
        ((network, LOSS, []), "no batches"),
        ((list, LOSS, TRAIN), "must give an nn.Module"),
        ((network, nn.CrossEntropyLoss(reduction="none"), TRAIN), "one number"),
        ((network, LOSS, [{"x": X, "z": Y}]), "split="),
        ((network, LOSS, [(X, Y, Y)]), "failed on the first batch"),
    ]:
        with pytest.raises(gradrace.InputError, match=message):
            race(*arguments, epochs=1)


def test_checks_within_an_epoch_see_the_same_rows():
    rates = [1e-7, 0.003, 0.01, 0.03]
    found = race(network, LOSS, shuffled(), epochs=2, optimizer="sgd", lr=rates)
    assert found.winner.lr == 0.03
    assert found.winner.loss == pytest.approx(LOSS(found.winner.model(X[:240]), Y[:240]).item())
    assert (np.diff(found.winner.losses) < 0).all()
    with pytest.raises(gradrace.InputError, match="rank_by function gave nan"):
        race(network, LOSS, TRAIN, epochs=1, optimizer="sgd", rank_by=lambda _: np.nan)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_derived_and_lazy_weights():
    def make():
        return nn.Sequential(nn.LazyLinear(4), nn.utils.weight_norm(nn.Linear(4, 2))).double()

    found = race(make, LOSS, TRAIN, HELD, epochs=3, optimizer="adam", lr=[0.03, 0.1])
    assert (
        found.winner.accuracy
        == (found.winner.model(X[240:]).argmax(1) == Y[240:]).double().mean()
        > 0.8
    )


def test_a_shared_pass_that_fails_on_the_way_is_reported():
    x, calls = torch.linspace(-1, 1, 16)[:, None], itertools.count()

    def loss(output, target):
        # From its first steps on it reads a number, which no shared pass allows.
        error = ((output - target) ** 2).mean()
        return error * (error.item() >= 0) if next(calls) > 40 else error

    options = {"optimizer": "sgd", "lr": RATES, "epochs": 9, "halving": False}
    found = gradrace.torch.race(lambda: nn.Linear(1, 1), loss, [(x, x)] * 2, **options)
    assert "shared pass failed" in found.problem["turns"] and not found.failed


def test_lists_of_settings_schedules_and_batch_sizes_are_what_a_loop_trains():
    loader = DataLoader(TensorDataset(X[:240], Y[:240]), 40)
    optimizers = ["momentum:gamma=0.5,0.9", torch.optim.Adam]
    options = {"schedule": "constant,cosine", "batch_size": [40, 120], "lr": 0.05, "halving": False}
    found = race(network, LOSS, loader, HELD, epochs=2, optimizer=optimizers, **options)
    assert len(found.runs) == 12 and len(found.ranking) == 2
    for run in found.runs:
        torch.manual_seed(0)
        model = network()
        optimizer = eval(run.code)
        cosine = run.settings["schedule"] == "cosine"
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, run.steps if cosine else 1e99
        )
        for x, y in [*DataLoader(loader.dataset, run.batch_size)] * 2:
            model.zero_grad()
            LOSS(model(x), y).backward()
            optimizer.step(), scheduler.step()
        assert_same(run.model, model)
    with pytest.raises(gradrace.InputError, match="must be a DataLoader"):
        race(network, LOSS, TRAIN, batch_size=8)


def test_the_scheduler_follows_torchs():
    ours, theirs = (torch.optim.SGD(network().parameters(), 0.1) for _ in range(2))
    schedulers = (
        gradrace.torch.scheduler(ours, "cosine", 9),
        torch.optim.lr_scheduler.CosineAnnealingLR(theirs, 9),
    )
    for _ in range(9):
        assert ours.param_groups[0]["lr"] == pytest.approx(theirs.param_groups[0]["lr"])
        [each.step() for each in (ours, theirs, *schedulers)]


def test_a_checkpoint_goes_on_from_within_an_epoch(tmp_path):
    class Killed(BaseException):
        pass

    def score(model):
        if next(calls) > 12:
            raise Killed
        return -LOSS(model(X[240:]), Y[240:]).item()

    def run(make=lambda: network(nn.Dropout(0.2), nn.BatchNorm1d(12)), **more):
        optimizers = ["nadam:beta1=0.5,0.9", "adam:clip=1", partial(torch.optim.SGD, momentum=0.5)]
        options = {"lr": [0.01, 0.1], "schedule": "cosine", "rank_by": score, "epochs": 2}
        return race(make, LOSS, shuffled(), HELD, optimizer=optimizers, **options, **more)

    calls, found, deaths = itertools.repeat(0), None, -1
    expected, path = run(), tmp_path / "saved"
    while not found:
        calls, deaths = itertools.count(), deaths + 1
        with contextlib.suppress(Killed):
            found = run(checkpoint=path, report=tmp_path / "race.html")
    assert deaths > 2 and found.to_dict() == expected.to_dict()
    assert_same(found.winner.model, expected.winner.model, 0)
    assert "nadam:beta1=" in (tmp_path / "race.html").read_text("utf-8")
    with pytest.raises(gradrace.InputError, match="the model was"):
        run(network, checkpoint=path)
