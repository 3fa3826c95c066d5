"""The table, the verdicts, the advice and its command all tell the same story."""

import shlex

import numpy as np
import pytest

import gradrace


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        ("(x-3)^4+1", {}),
        ("(x-3)^4 + y^2 + 5", {"steps": 2000}),
        ("(x-3)^2 + 1e9", {"steps": 300}),
        ("(x-3)^6", {"steps": 2000}),
        ("line", {"epochs": 300}),
        (lambda x: (x[0] - 3) ** 4, {"start": [1], "optimizer": ["gd", "adagrad"], "steps": 100}),
    ],
)
def test_a_run_that_arrived_ranks_above_those_that_did_not(problem, options):
    race = gradrace.race(problem, **options)
    arrived = [place.run.verdict == "minimum" for place in race.ranking if place.run]
    assert any(arrived) and race.winner.verdict == "minimum"
    assert arrived == sorted(arrived, reverse=True)
    for place in race.ranking:
        own = [run for run in race.runs if run.label == place.label]
        as_low = [run.verdict for run in own if run.loss <= place.run.loss]
        assert place.run.verdict == "minimum" or "minimum" not in as_low


def test_near_the_edge_of_a_linear_models_tolerance():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 1))
    data = x, x[:, 0] + rng.normal(size=50)
    rates = np.linspace(0.8, 0.95, 300)
    runs = gradrace.race(data, optimizer="gd", lr=rates, steps=20).runs
    last = max(at for at, run in enumerate(runs) if run.verdict == "minimum")
    assert runs[last + 1].loss == pytest.approx(runs[last].loss, rel=1e-4)
    for leader in ([], ["gd:lr=0.5"]):
        entrants = [*leader, *(f"gd:lr={run.lr!r}" for run in runs[last + 3 : last - 1 : -1])]
        race = gradrace.race(data, optimizer=entrants, steps=20)
        arrived = [place.run.verdict == "minimum" for place in race.ranking]
        assert arrived == sorted(arrived, reverse=True)
        assert race.winner is race.ranking[0].run and race.winner.verdict == "minimum"


def test_a_slow_run_in_a_deeper_well_still_wins():
    entrants = ["gd:lr=0.01", "gd:lr=0.15:schedule=step:every=1:drop=0.001"]
    race = gradrace.race("x^4 - 2x^2 + 0.3x", start=1.9, optimizer=entrants, steps=400)
    assert [place.run.verdict for place in race.ranking] == ["slow", "minimum"]


def options_in(command):
    words = shlex.split(command)[3:]
    return dict(zip(words[::2], words[1::2], strict=True))


def test_a_decay_that_needs_no_other_rate():
    race = gradrace.race("line", optimizer="rmsprop", lr=0.001, steps=10_000, batch_size="full")
    assert (race.winner.verdict, race.advice.changes) == ("oscillating", ["let the rate decay"])
    assert options_in(race.advice.command)["--lr"] == "0.001"


@pytest.mark.parametrize("optimizer", ["gd", "rmsprop", "lion"])
@pytest.mark.parametrize("problem", ["line", "x^2 + 10y^2"])
def test_the_command_does_what_the_advice_says(problem, optimizer):
    advised = 0
    for rate in (1e-4, 0.01, 0.5):
        race = gradrace.race(problem, optimizer=optimizer, lr=rate, steps=300)
        if not (advice := race.advice):
            continue
        advised += 1
        given = options_in(advice.command)
        new_rate, steps = float(given["--lr"]), int(given["--steps"])
        assert set(advice.changes) == {
            change
            for change, is_made in [
                ("raise the rate", new_rate > rate),
                ("lower the rate", new_rate < rate),
                ("let the rate decay", "cosine" in given["--optimizer"]),
                ("run longer", steps > 300),
            ]
            if is_made
        }
        assert race.runs[0].verdict not in ("oscillating", "diverged") or new_rate <= rate
        batch = {"batch_size": given["--batch-size"]} if "--batch-size" in given else {}
        again = gradrace.race(
            problem, optimizer=given["--optimizer"], lr=new_rate, steps=steps, **batch
        ).winner
        assert (again.loss, again.verdict) == (advice.loss, advice.verdict)
    assert advised
