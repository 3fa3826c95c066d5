"""The settings of a model in a race: how they are searched, counted and handed back."""

import contextlib
import itertools
import json
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradrace
from gradrace.torch import race

X = torch.randn(900, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :1] * X[:, 1:2] + X[:, 2:3].abs()
TRAIN, HELD = DataLoader(TensorDataset(X[:600], Y[:600]), 50, shuffle=True), [(X[600:], Y[600:])]
LOSS = nn.MSELoss()
SETTINGS = {"width": [2, 48, 8], "activation": [nn.Identity, nn.GELU], "dropout": [0.5, 0]}


def network(width=16, activation=nn.GELU, dropout=0):
    return nn.Sequential(
        nn.Linear(4, width), activation(), nn.Dropout(dropout), nn.Linear(width, 1)
    )


def said(found):
    return " ".join(str(found).split())


@pytest.fixture(scope="module")
def usual():
    return race(network, LOSS, TRAIN, HELD, steps=60, model_settings=SETTINGS)


@pytest.mark.xdist_group("settings")
def test_the_best_settings_are_found_from_the_worst(usual):
    assert usual.winner.model_settings == {"width": 48, "activation": nn.GELU, "dropout": 0}
    assert usual.baseline.model_settings == {"width": 2, "activation": nn.Identity, "dropout": 0.5}
    assert usual.winner.validation_loss < 0.2 * usual.baseline.validation_loss
    assert LOSS(usual.winner.model(X[600:]), Y[600:]).item() == pytest.approx(
        usual.winner.validation_loss, rel=1e-5
    )
    assert usual.cost <= 11 and len(usual.runs) < 3 * 12


@pytest.mark.xdist_group("settings")
def test_a_plain_loop_repeats_the_winner(usual):
    run = usual.winner
    exec(run.recipe, names := {})
    torch.manual_seed(run.seed)
    optimizer, scheduler = names["configure"](model := network(**run.model_settings))
    for x, y in itertools.islice(itertools.chain.from_iterable(itertools.repeat(TRAIN)), 60):
        optimizer.zero_grad()
        LOSS(model(x), y).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(model.state_dict(), run.model.state_dict(), rtol=0, atol=0)


@pytest.mark.xdist_group("settings")
def test_every_form_of_the_result_has_them(usual, tmp_path):
    text, plain = "width=48, activation=GELU, dropout=0", {"width": 48, "activation": "GELU"}
    assert f"({text}) at lr" in said(usual) and text in " ".join(
        usual.winner.recipe.replace("#", "").split()
    )
    document = json.loads(json.dumps(usual.to_dict()))
    for part in (document["winner"], document["ranking"][0]):
        assert part["model_settings"] == plain | {"dropout": 0}
    for frame in (usual.to_frame(), usual.to_frame(history=True)):
        assert json.dumps(plain | {"dropout": 0}) in frame["model_settings"]
    again = pickle.loads(stored := pickle.dumps(usual))
    assert str(again) == str(usual) and X[7].numpy().tobytes() not in stored
    assert again.winner.model(X).equal(usual.winner.model(X))
    usual.save(tmp_path / "race.html")
    assert text in (tmp_path / "race.html").read_text("utf-8")


@pytest.mark.parametrize(
    "options",
    [
        *({"budget": budget} for budget in (1, 2.6, 4)),
        {"budget": 7, "memory": "1MB"},
        {"budget": 5, "halving": False},
        {"budget": 3, "optimizer": "adam", "lr": 0.02},
        {"budget": 9, "seeds": 2, "optimizer": "adamw"},
    ],
    ids=str,
)
def test_many_combinations_keep_any_budget(options):
    made = []

    def make(**settings):
        made.append(tuple(settings.values()))
        return network(16 + settings["a"])

    settings = dict.fromkeys("abcdefgh", range(5))
    found = race(make, LOSS, TRAIN, HELD, steps=20, model_settings=settings, **options)
    assert options["budget"] - 1.5 * options.get("seeds", 1) < found.cost <= options["budget"]
    assert found.winner.steps == 20 and len(set(made)) < 30
    tried = {tuple(run.model_settings.values()) for run in found.runs}
    assert (len(tried) > 1) == (options["budget"] > 2)


def test_a_larger_model_costs_more_and_one_that_is_too_large_is_named():
    def make(width):
        return nn.Sequential(*network(width)[:2], nn.Linear(width, width), nn.Linear(width, 1))

    options = {"steps": 10, "optimizer": "adam", "lr": 0.003, "halving": False}
    lists = {"width": [128, 256, 2000]}
    found = race(make, LOSS, TRAIN, HELD, model_settings=lists, budget=4, **options)
    assert [run.model_settings["width"] for run in found.runs] == [128, 256]
    # Twice the width has four times the products, and the same number of calls.
    assert 1.5 < found._outcome.network.search_cost - 1 < 4
    assert "too small to try width=2000" in said(found)


@pytest.mark.parametrize("widths", [[-1, 8, 16], [8, -1, 16]])
def test_a_setting_that_fails_loses_only_its_own_runs(widths):
    found = race(network, LOSS, TRAIN, HELD, steps=20, model_settings={"width": widths}, budget=4)
    assert {run.model_settings["width"] for run in found.runs} == {8, 16}
    assert "The model with width=-1 was left out. It failed with RuntimeError" in said(found)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (network, {"depth": [1, 2]}, "With depth=1, it failed with TypeError"),
        (network, {"width": 8}, "'width' needs a list of one or more values, not 8"),
        (network, {"width": []}, "'width' needs a list"),
        (network, {"width": "48"}, "'width' needs a list"),
        (network, ["width"], "must be a dict of lists"),
        (network(), {"width": [1, 2]}, "needs a function that makes the model"),
    ],
)
def test_bad_settings(make, settings, message):
    with pytest.raises(gradrace.InputError, match=message):
        race(make, LOSS, TRAIN, HELD, model_settings=settings)


def test_values_may_be_any_objects_and_a_frozen_base_is_kept_once():
    def make(sizes, scale):
        model = network(sizes[0])
        model[0].requires_grad_(False)
        model[3].weight.data *= scale[0]
        return model

    scales = [torch.ones(2), torch.zeros(2)]
    options = {"steps": 10, "optimizer": "adam", "lr": 0.01, "halving": False}
    found = race(make, LOSS, TRAIN, model_settings={"sizes": [[8]], "scale": scales}, **options)
    first, second = found.runs
    assert (
        first.model_settings["scale"] is scales[0] and second.model_settings["scale"] is scales[1]
    )
    assert first.model[0].weight.data_ptr() == second.model[0].weight.data_ptr()
    assert not first.model[3].weight.equal(second.model[3].weight)
    assert json.dumps(found.to_dict())


@pytest.mark.parametrize("memory", [None, "1MB"])
def test_a_checkpoint_goes_on_with_the_same_runs(tmp_path, memory):
    class Killed(BaseException):
        pass

    def loss(output, target):
        if output.requires_grad and next(steps) == 110:
            raise Killed
        return LOSS(output, target)

    options = {"steps": 30, "budget": 6, "memory": memory, "optimizer": "adamw"}
    run = partial(race, network, loss, TRAIN, HELD, **options)
    steps, found, deaths = itertools.repeat(0), None, -1
    expected = run(model_settings=SETTINGS)
    while not found and deaths < 5:
        steps, deaths = itertools.count(), deaths + 1
        with contextlib.suppress(Killed):
            found = run(model_settings=SETTINGS, checkpoint=tmp_path / "saved")
    assert deaths and found.to_dict() == expected.to_dict()
    steps = itertools.repeat(0)
    with pytest.raises(gradrace.InputError, match="belongs to another job"):
        run(model_settings=SETTINGS | {"dropout": [0.5, 0.1]}, checkpoint=tmp_path / "saved")


SHORT = {"steps": 10, "optimizer": "adam", "lr": 0.01, "halving": False}


def test_a_checkpoint_refuses_another_function_of_the_same_name(tmp_path):
    run = partial(race, network, LOSS, TRAIN, HELD, checkpoint=tmp_path / "saved", **SHORT)
    first = run(model_settings={"activation": [nn.ReLU, lambda: nn.Tanh()]})
    again = run(model_settings={"activation": [nn.ReLU, lambda: nn.Tanh()]})
    assert again.to_dict() == first.to_dict()
    with pytest.raises(gradrace.InputError, match="the checksum of model_settings"):
        run(model_settings={"activation": [nn.ReLU, lambda: nn.Identity()]})


def test_a_model_that_changes_its_settings_gets_them_afresh():
    def make(sizes, activation):
        sizes.insert(0, 4)
        layers = [nn.Linear(*pair) for pair in itertools.pairwise([*sizes, 1])]
        return nn.Sequential(*layers, activation())

    settings = {"sizes": [[8]], "activation": [nn.Identity, nn.Tanh]}
    found = race(make, LOSS, TRAIN, HELD, model_settings=settings, **SHORT)
    assert settings["sizes"] == [[8]] == [found.winner.model_settings["sizes"]]
    assert [len(run.model) for run in found.runs] == [3, 3]


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([lambda: nn.Threshold(9, 0), lambda: nn.GELU()], "activation[1]=<lambda>"),
        ([partial(nn.Threshold, 9, 0), partial(nn.ELU, alpha=2)], "=partial(ELU, alpha=2)"),
    ],
)
def test_the_text_tells_which_value_won(values, text):
    found = race(network, LOSS, TRAIN, HELD, model_settings={"activation": values}, **SHORT)
    assert found.winner.model_settings["activation"] is values[1]
    assert f"{text}) at lr" in said(found)
    assert text in " ".join(found.winner.recipe.replace("#", "").split())


@pytest.mark.parametrize("values", [[True, False], [False, True]])
def test_a_setting_that_fails_in_the_backward_pass_is_left_out(values):
    def make(inplace):
        return network(activation=lambda: nn.Sequential(nn.Sigmoid(), nn.ReLU(inplace)))

    found = race(make, LOSS, TRAIN, HELD, model_settings={"inplace": values}, **SHORT)
    assert found.winner.model_settings == {"inplace": False} and not found.failed
    assert "with inplace=True was left out. It failed with RuntimeError: one of" in said(found)


def test_a_note_names_the_setting_and_its_own_error():
    def make(depth):
        return nn.Sequential(*[nn.Linear(4, 4) for _ in range(depth)], nn.Linear(4 + depth // 2, 1))

    settings = {"depth": [1, 0, 2]}
    found = race(make, LOSS, TRAIN, HELD, model_settings=settings, groups={"1": 0.5}, **SHORT)
    assert "depth=2 was left out. It failed with RuntimeError: mat1 and mat2" in said(found)
    assert "depth=0 was left out. It failed with InputError: in groups" in said(found)
