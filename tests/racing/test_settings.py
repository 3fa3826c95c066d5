"""Lists of settings, and --tune."""

import inspect
import json
import shlex
from collections import Counter
from functools import partial

import numpy as np
import pytest
from helpers import command, regression_data
from matplotlib.figure import Figure
from scipy import sparse

import gradrace
from gradrace.options import Options, options_of
from gradrace.rules.catalog import RULES
from gradrace.sklearn import GDRegressor

X, Y = regression_data(rows=120, columns=3)
PROBLEMS = {
    "formula": ("rosenbrock", {"steps": 60}),
    "noise": ("booth", {"steps": 60, "noise": 0.1}),
    "function": (lambda x: (x[0] - 1) ** 2 + 3 * x[1] ** 2, {"start": [0, 1], "steps": 20}),
    "table": ((X, Y), {"epochs": 3}),
    "float32": ((X.astype(np.float32), Y > 2), {"epochs": 3}),
    "sparse": ((sparse.csr_array(X * (X > 0.8)), Y), {"epochs": 2, "batch_size": 1}),
    "streamed": (None, {"epochs": 2, "memory": "100KB"}),
    "network": ((X, Y), {"epochs": 3, "hidden": 3}),
}
RATES = [1e-4, 3e-4, 1e-3]


class Mine(gradrace.Rule):
    beta = 0.5
    power = 1.0

    def initial(self):
        return {"m": self.beta}

    def update(self, param, grad, state, lr, t):
        state.m = self.beta * state.m + grad
        return param - lr * state.m / (t**self.power if self.power else 1)


def assert_each_equals_that_run_alone(problem, options, make, rtol):
    race = gradrace.race(problem, **options)
    for run in race.runs:
        changed = options | {"optimizer": make(**run.settings), "lr": run.lr}
        (alone,) = gradrace.race(problem, **changed).runs
        np.testing.assert_allclose(run.params, alone.params, rtol=rtol, atol=rtol / 100)
    assert len({run.loss for run in race.runs}) == len(race.runs)
    return race


@pytest.mark.parametrize("kind", PROBLEMS)
def test_a_run_in_a_lane_equals_that_run_alone(kind, tmp_path):
    problem, options = PROBLEMS[kind]
    if problem is None:
        np.savetxt(problem := tmp_path / "a.csv", np.tile(np.c_[X, Y], (12, 1)), delimiter=",")
    spec = "nadam:beta1=0.5,0.9:clip=0,0.01,0.2"
    options = options | {"optimizer": spec, "lr": RATES[: 2 + (kind != "streamed")]}
    rtol = {"formula": 0, "noise": 0, "float32": 1e-4}.get(kind, 1e-9)
    race = assert_each_equals_that_run_alone(problem, options, gradrace.NAdam, rtol)
    assert [place.label for place in race.ranking] == [spec]
    assert race.runs[0].settings == {"beta1": 0.5, "clip": 0}


@pytest.mark.parametrize("name", RULES)
def test_every_setting_of_every_rule(name):
    numbers = {k: v for k, v in RULES[name].defaults().items() if not isinstance(v, bool | str)}
    for key, default in numbers.items():
        values = [0.3, 0.6] if 0 < default < 1 and key != "weight_decay" else [0.01, 0.5]
        values = [2, 3] if key in ("ns_steps", "frequency", "longest") else values
        if key != "dampening" or name == "momentum":
            rule = RULES[name](**{key: values})
            options = {"optimizer": rule, "lr": [1e-3, 2e-3], "steps": 40, "noise": 0.5}
            race = gradrace.race("x^2 + 3y^2", start=[0.01, 0.02], **options)
            for run in race.runs[1:3]:
                options |= {"optimizer": RULES[name](**{key: run.settings[key]}), "lr": run.lr}
                (alone,) = gradrace.race("x^2 + 3y^2", start=[0.01, 0.02], **options).runs
                assert run.params.tolist() == alone.params.tolist()


def test_a_rule_of_ones_own_that_branches_and_starts_by_its_settings():
    options = {"optimizer": Mine(beta=np.array([0.2, 0.7]), power=[0, 0.5, 1]), "lr": RATES}
    race = assert_each_equals_that_run_alone("booth", options | {"steps": 30}, Mine, 0)
    assert len(race.runs) == 18
    with pytest.raises(gradrace.InputError, match="only a race"):
        Mine(beta=[0.2, 0.7]).init([1.0])


def test_schedules_and_batch_sizes_multiply():
    options = {"optimizer": ["gd", "mbgd"], "lr": 0.05, "epochs": 4}
    race = gradrace.race(
        (X, Y), schedule="constant,cosine:warmup=0,2", batch_size="8,full", **options
    )
    assert Counter(run.label for run in race.runs) == {"gd": 4, "mbgd": 8}
    for run in race.runs[4:]:
        given = run.settings
        schedule = f"{given['schedule']}:warmup={given['warmup']}"
        alone = gradrace.race((X, Y), schedule=schedule, batch_size=given["batch_size"], **options)
        assert run.loss == pytest.approx(alone.runs[1].loss, rel=1e-12)
        assert run.batch_size == (120 if given["batch_size"] == "full" else 8)


def test_the_table_shows_the_best_settings_and_its_command_repeats_it():
    spec = "momentum:gamma=0.3,0.9"
    race = gradrace.race("x^2 + 10y^2", optimizer=["gd", spec], schedule=["constant", "linear"])
    assert (race.winner.label, race.winner.settings["gamma"]) == (spec, 0.3)
    assert "momentum:gamma=0.3:schedule=" in str(race)
    again = json.loads(command(*shlex.split(race.command)[1:], "--json").stdout)
    assert again == json.loads(json.dumps(race.to_dict()))
    assert again["ranking"][0]["settings"] == race.winner.settings


@pytest.mark.parametrize("condition", [10, 100, 1000])
def test_tuned_momentum_comes_near_polyaks_values(condition):
    race = gradrace.race(f"x^2 + {condition}y^2", optimizer=["gd", "momentum"], tune=True)
    root, (first, second) = condition**0.5, race.ranking
    gamma, rate = ((root - 1) / (root + 1)) ** 2, 2 / (root + 1) ** 2
    assert first.label == "momentum" and first.work < 0.6 * second.work
    assert 1 - first.run.settings["gamma"] == pytest.approx(1 - gamma, rel=0.2)
    assert first.run.lr == pytest.approx(rate, rel=0.35)


@pytest.mark.parametrize("kind", ["formula", "noise", "table"])
def test_tuning_gives_every_entrant_as_many_runs(kind):
    problem, options = PROBLEMS[kind]
    race = gradrace.race(problem, optimizer=["all", Mine], tune=True, **options)
    assert len(set(Counter(run.label for run in race.runs).values())) == 1
    assert len({(run.label, str(run.settings), run.lr) for run in race.runs}) == len(race.runs)
    assert len({run.settings["beta"] for run in race.runs if run.label == "mine"}) > 3


@pytest.mark.parametrize("formula", ["branin", "beale", "rosenbrock"])
def test_tuning_holds_the_plain_race(formula):
    options = {"optimizer": ["adadelta", "gd", "adam"], "steps": 2000}
    plain, tuned = (gradrace.race(formula, tune=tune, **options) for tune in (False, True))
    few, many = ({(r.label, r.lr, repr(r.loss)) for r in race.runs} for race in (plain, tuned))
    assert few < many


def test_an_estimator_tunes_and_says_what_won():
    x = np.random.default_rng(0).normal(size=(200, 3))
    model = GDRegressor(optimizer="momentum", tune=True, epochs=3, l2=0).fit(x, x.sum(1))
    keys = ":".join(f"{key}={value}" for key, value in model.settings_.items())
    again = GDRegressor(optimizer=f"momentum:{keys}", lr=model.lr_, epochs=3, l2=0).fit(x, x.sum(1))
    assert "gamma" in model.settings_ and again.coef_ == pytest.approx(model.coef_, rel=1e-12)


def test_tuning_leaves_what_was_set():
    race = gradrace.race("booth", optimizer="adam:beta1=0.9", tune=True, steps=50)
    assert {key for run in race.runs for key in run.settings} == {"beta2"}


def test_advice_says_where_tuning_would_flip_the_ranking():
    race = gradrace.race("x^2 + 10y^2", optimizer=["gd", "momentum"])
    assert race.winner.label == "gd" and "flips" in str(race)
    tuned = json.loads(command(*shlex.split(race.advice.command)[1:], "--json").stdout)
    assert (tuned["winner"]["label"], tuned["advice"]) == ("momentum", None)
    assert gradrace.race("x^2", optimizer=["gd", "momentum"]).advice is None


@pytest.mark.parametrize("problem", ["x^2 + 10y^2", "rosenbrock", "diabetes"])
def test_an_entrant_does_not_depend_on_who_else_entered(problem):
    for place in gradrace.race(problem).ranking[::3]:
        (alone,) = gradrace.race(problem, optimizer=place.label).ranking
        assert (alone.work, alone.run.lr) == (place.work, place.run.lr)


def test_too_many_runs_are_refused_with_their_count():
    values = np.linspace(0.01, 0.99, 1000)
    with pytest.raises(gradrace.InputError, match="16,000,000 runs"):
        gradrace.race("booth", optimizer=gradrace.Adam(beta1=values, beta2=values))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("adam:beta1=0.5,1.5", "must be below 1"),
        ("adam:beta1=0.5,,0.9", "must be a number"),
        ("adam:schedule=cosine,cosign", "Did you mean cosine"),
        ("adam:batch_size=8,0", "whole number"),
    ],
)
def test_a_bad_value_in_a_list(spec, message):
    with pytest.raises(gradrace.InputError, match=message):
        gradrace.race((X, Y), optimizer=spec)


def test_a_fit_says_which_settings_trained_it():
    model = gradrace.fit(
        (X, Y), optimizer="momentum:gamma=0,0.6", lr=0.05, epochs=3, batch_size="full"
    )
    assert model.settings == {"gamma": 0.6} and "momentum:gamma=0.6" in str(model)


def test_the_settings_view_has_a_cell_for_each_run():
    gammas, rates = [0.1, 0.5, 0.9], [0.01, 0.03, 0.1, 0.3]
    race = gradrace.race(
        "x^2 + 10y^2", optimizer=gradrace.Momentum(gamma=gammas), lr=rates, steps=20
    )
    ax = race.plot("settings", Figure().add_subplot())
    (mesh,), losses = ax.collections, np.reshape([run.loss for run in race.runs], (3, 4))
    columns = np.searchsorted(mesh.get_coordinates()[0, :, 0], rates) - 1
    cells = mesh.get_array().reshape(3, -1)[:, columns]
    diverged = np.reshape([run.verdict == "diverged" for run in race.runs], (3, 4))
    assert np.array_equal(cells.mask, diverged) and diverged.any()
    assert np.array_equal(cells[~diverged].argsort(), losses[~diverged].argsort())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["0.1", "0.5", "0.9"]


def test_a_few_rates_are_all_drawn():
    race = gradrace.race("x^2", start=1, optimizer="gd", lr=[0.02, 0.3, 0.9, 1.05], steps=10)
    drawn = [line.get_xdata() for line in race.plot("paths", Figure().add_subplot()).lines]
    for run in race.runs:
        expected = (1 - 2 * run.lr) ** np.arange(11)
        assert any(len(x) == 11 and np.allclose(x, expected) for x in drawn)


@pytest.mark.parametrize("verb", ["race", "fit", "torch.race"])
def test_signatures_and_docstrings_follow_the_declarations(verb):
    function = gradrace.torch.race if "." in verb else getattr(gradrace, verb)
    parameters = inspect.signature(function).parameters
    written = {name: p.default for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    declared = {name: each.default for name, each in options_of(verb).items()}
    assert written == declared
    assert all(name in function.__doc__ for name in parameters)


def test_options_refuse_a_keyword_that_is_not_the_calls():
    with pytest.raises(gradrace.InputError, match=r"'epoch'. Did you mean epochs\?"):
        Options.of("race", {"problem": "x^2", "epoch": None}, besides=["problem"])
    with pytest.raises(gradrace.InputError, match="unknown option 'cv'"):
        Options.of("race", {}).changed(cv=3)
    assert "Any" not in Options.__annotations__.values()


def test_no_public_call_ignores_an_unknown_keyword(tmp_path):
    x, y = np.arange(6.0)[:, None], np.arange(6.0)
    model, race = gradrace.fit((x, y)), gradrace.race("x^2", optimizer="gd", lr=0.1, steps=2)
    calls = [
        partial(gradrace.race, "x^2"),
        partial(gradrace.fit, (x, y)),
        partial(gradrace.minimize, np.sum, [0.0]),
        lambda **options: gradrace.minimize(np.sum, [0.0], options=options),
        partial(gradrace.optimizer, "adam"),
        gradrace.Adam,
        gradrace.sklearn.GDRegressor,
        gradrace.sklearn.GDClassifier().set_params,
        partial(model.predict, x),
        partial(model.predict_frame, x),
        partial(model.predict_frames, x),
        partial(race.save, tmp_path / "race.png"),
        race.plot,
    ]
    for call in calls:
        with pytest.raises((TypeError, ValueError), match="nonsense"):
            call(nonsense=1)
