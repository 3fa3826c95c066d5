from collections import Counter

import numpy as np
import pytest
from helpers import regression_data, with_ones

import gradrace
from gradrace.engine.advance import advance
from gradrace.engine.runs import Recipe, Runs
from gradrace.notation.parser import parse
from gradrace.problems.catalog import FORMULAS
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.problem import Sampling
from gradrace.racing.lanes import thinned
from gradrace.rules.catalog import RULES


def problems():
    x, y = regression_data(5000, 5, np.float32)
    tables = {"squared": ((x, y), None), "softmax": ((x, x[:, :3].argmax(1)), "softmax")}
    return {
        "formula": FormulaProblem(parse(FORMULAS["rosenbrock"].formula), [-1.2, 1], noise=0.1),
        **{
            kind: gradrace.race(data, loss=loss, optimizer="gd", lr=1, steps=1)._outcome.problem
            for kind, (data, loss) in tables.items()
        },
    }


def assert_identical(a, b):
    for name in ("params", "positions", "taken", "history"):
        np.testing.assert_array_equal(getattr(a, name), getattr(b, name), strict=True)
    np.testing.assert_equal([a.state, a.carry], [b.state, b.carry])


@pytest.mark.parametrize("kind", ["formula", "squared", "softmax"])
@pytest.mark.parametrize("spec", ["nadam:schedule=cosine", "nesterov:form=textbook"])
@pytest.mark.parametrize("keeps_path", [True, False])
def test_stopping_splitting_and_threads_change_no_bit(monkeypatch, kind, spec, keeps_path):
    problem = problems()[kind]
    recipe = Recipe(gradrace.optimizer(spec), Sampling(70, 3), 300, thinned(300, 12), keeps_path)
    begun = Runs.begin(problem, recipe, np.geomspace(1e-4, 1e3, 40))
    monkeypatch.setenv("GRADRACE_THREADS", "1")
    (whole,) = advance(problem, [begun])
    monkeypatch.setenv("GRADRACE_THREADS", "5")
    parts = [begun.select(range(7)), begun.select(range(7, 40))]
    for stops in [[1, 72], [33, 72], [145, 73], [299, 150], None]:
        parts = advance(problem, parts, stops)
    assert_identical(parts[0].join(parts[1]), whole)
    assert np.isfinite(whole.params[:, 0]).all() and begun.step == 0


def test_a_seed_repeats_whatever_the_thread_count(monkeypatch):
    def document(threads, seed):
        monkeypatch.setenv("GRADRACE_THREADS", threads)
        data = regression_data(40_000, 3, np.float32)
        return gradrace.race(data, optimizer=["gd", "adam"], epochs=2, seed=seed).to_dict()

    assert document("1", 0) == document("3", 0)
    assert document("3", 0)["runs"][-1]["loss"] != document("3", 1)["runs"][-1]["loss"]


@pytest.mark.parametrize("name", RULES)
def test_a_run_among_overflowing_neighbours_equals_that_run_alone(name):
    alone, calm, wild = (
        gradrace.race(regression_data(), optimizer=name, lr=rates, epochs=3).runs
        for rates in ([0.002], [0.001, 0.002, 0.003], [1e300, 0.002, 1e308])
    )
    assert [run.verdict == "diverged" for run in wild] == [True, False, True]
    assert wild[1].params.tolist() == calm[1].params.tolist()
    np.testing.assert_allclose(wild[1].params, alone[0].params, rtol=1e-10)


def test_shuffles_are_uniform():
    from scipy.stats import chisquare

    def order(seed):
        options = {"optimizer": "sgd", "lr": 1e-6, "epochs": 19, "scale": False, "seed": seed}
        path = gradrace.race((np.eye(5), np.arange(5) + 9.0), **options).runs[0].path
        return map(tuple, np.diff(path[:, :5], axis=0).argmax(axis=1).reshape(-1, 5))

    counts = Counter(each for seed in range(100) for each in order(seed))
    assert len(counts) == 120 and chisquare(list(counts.values())).pvalue > 0.001


def test_an_epoch_visits_each_row_once_across_many_windows():
    y = np.random.default_rng(0).normal(size=7001) + 5

    class Tally(gradrace.Rule):
        def update(self, param, grad, state, lr, t):
            state.total += (grad - 2 * param) ** 2
            return gradrace.ops.where(t == len(y), state.total, 0)

    race = gradrace.race(
        (np.zeros(len(y)), y), optimizer=Tally, lr=1, batch_size=1, epochs=1, scale=False
    )
    assert race.runs[0].params[1] == pytest.approx(4 * y @ y, rel=1e-12)


def test_a_run_that_leaves_the_domain_is_diverged_though_its_slope_is_finite():
    (run,) = gradrace.race("log(x)", start=1, optimizer="gd", lr=0.6, steps=50).runs
    assert (run.verdict, run.steps) == ("diverged", 2)
    np.testing.assert_allclose(run.path[:, 0], [1, 0.4, -1.1])


def test_all_diverged_is_a_result_without_a_winner():
    race = gradrace.race("x^2", optimizer="gd", lr=[2, 3])
    assert race.winner is None and "Every run diverged" in str(race)


def test_equal_losses_rank_by_work_and_the_others_by_loss():
    specs = [f"gd:lr={lr}:label={lr}" for lr in (1e-5, 0.1, 0.5, 1e-4, 0.3)]
    race = gradrace.race("(x - 1)^2 + 7", start=0, optimizer=specs, steps=500)
    assert [place.label for place in race.ranking] == ["0.5", "0.3", "0.1", "0.0001", "1e-05"]
    # The gap of 1 shrinks by (1 - 2 lr)^2 a step, and counts as closed at 1e-9.
    closed = [int(np.ceil(np.log(1e-9) / np.log((1 - 2 * lr) ** 2))) for lr in (0.3, 0.1)]
    assert [place.work for place in race.ranking] == [1, *closed, 500, 500]


def test_rates_that_work():
    race = gradrace.race("x^2", optimizer="gd", lr=[1e-3, 0.02, 0.5, 0.9, 1.0, 1.5], steps=100)
    assert (race.winner.lr, race.ranking[0].working_rates) == (0.5, (0.02, 0.9))


@pytest.mark.parametrize("factor", ["1e-12", "1", "1e12"])
def test_the_grid_follows_the_problems_scale(factor):
    race = gradrace.race(f"{factor}*((x - 3e4)^2 + 4(y + 1e4)^2)", optimizer=["gd", "momentum"])
    for place in race.ranking:
        np.testing.assert_allclose(place.run.params, [3e4, -1e4], rtol=1e-6)


def test_a_grid_grows_past_its_edge_and_every_entrant_gets_as_many_rates():
    race = gradrace.race("x^2 + 1e-6(y - 1e5)^2", optimizer=["adagrad", "gd"], steps=2000)
    counts = Counter(run.label for run in race.runs)
    assert counts["adagrad"] == counts["gd"] > 16
    assert len({(run.label, run.lr) for run in race.runs}) == len(race.runs)
    assert race.winner.params[1] == pytest.approx(1e5, rel=1e-4)


def test_default_entrants():
    def labels(problem, **options):
        return [run.label for run in gradrace.race(problem, lr=1e-3, steps=1, **options).runs]

    rest = ["momentum", "nesterov", "adagrad", "rmsprop", "adadelta", "adam", "adamax", "nadam"]
    assert labels("booth") == ["gd", *rest]
    assert labels("booth", noise=1) == ["gd", "sgd", *rest]
    assert labels("line") == ["gd", "sgd", "mbgd", *rest]
    assert labels("line", optimizer="all")[11:] == [
        "adamw",
        "amsgrad",
        "radam",
        "lion",
        "muon",
        "soap",
        "prodigy",
        "schedule-free",
        "lamb",
    ]
    assert labels("line", optimizer=["adam", "Adam"]) == ["adam", "adam #2"]


def test_budgets_are_equal_in_epochs():
    race = gradrace.race(regression_data(), lr=1e-3, epochs=4)
    assert {run.epochs for run in race.runs} == {4}
    assert {run.steps for run in race.runs} == {4, 28, 800}


def test_seeds_rank_by_the_median_and_mark_ties():
    specs = ["sgd:lr=0.002", "sgd:lr=0.00201", "mbgd:lr=1e-5", "gd:lr=1e-5"]
    race = gradrace.race(regression_data(), optimizer=specs, epochs=20, seeds=5)
    assert Counter(run.optimizer for run in race.runs) == {"sgd": 10, "mbgd": 5, "gd": 1}
    assert race.winner.loss == np.median(
        [r.loss for r in race.runs if r.label == race.winner.label]
    )
    assert [place.tied for place in race.ranking] == [False, True, False, False]


def test_the_measure_decides_the_winner():
    x, y = regression_data(40, 25)
    options = {"optimizer": "gd", "lr": np.geomspace(1e-3, 0.2, 12), "validation": 0.4}
    noisy = x, y + 8 * np.random.default_rng(1).normal(size=40)
    by_loss, by_held_out = (
        gradrace.race(noisy, rank_by=m, **options) for m in (None, "validation-loss")
    )
    assert by_held_out.winner.validation_loss == min(run.validation_loss for run in by_loss.runs)
    assert by_held_out.winner.lr < by_loss.winner.lr
    by_accuracy = gradrace.race((x, noisy[1] > 2), rank_by="accuracy", **options)
    assert by_accuracy.winner.accuracy == max(run.accuracy for run in by_accuracy.runs)


def test_history_is_dense_at_first_and_bounded():
    (run,) = gradrace.race("x^2", optimizer="gd", lr=1e-7, steps=3_000_000).runs
    steps = run.history_steps
    assert steps[:100].tolist() == list(range(100)) and steps[-1] == 3_000_000 and len(steps) <= 400
    np.testing.assert_allclose(run.path[:, 0], (1 - 2e-7) ** steps, rtol=1e-8)
    np.testing.assert_array_equal(run.losses, run.path[:, 0] ** 2)


def test_a_race_too_large_for_paths_still_has_losses(monkeypatch):
    x, y = regression_data()
    options = {"optimizer": "adam", "lr": [0.001, 0.01, 0.1], "epochs": 6}
    kept = gradrace.race((x, y), **options).winner
    np.testing.assert_allclose(kept.losses, ((kept.path @ with_ones(x).T - y) ** 2).mean(axis=1))
    monkeypatch.setattr("gradrace.racing.lanes._PATH_BYTES", 0)
    lean = gradrace.race((x, y), **options).winner
    assert lean.path is None and lean.history_steps.tolist() == list(range(0, 43, 7))
    np.testing.assert_allclose(
        lean.losses, kept.losses[np.isin(kept.history_steps, lean.history_steps)]
    )
