"""The chapters' experiments: the scenes of each figure, and the numbers that its text quotes.

The texts are in assets/en.html and assets/zh.html.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradrace.lesson.scenes import RATES, LineData, Panel, Runner, Scene
from gradrace.problems.catalog import FORMULAS, TABLES
from gradrace.rules.adaptive import Adadelta, Adam, RMSprop
from gradrace.rules.classic import average
from gradrace.rules.step import State
from gradrace.tracing.value import Value

_BOWL = "x^2 + 3y^2"
_MAP, _GAP, _LOSS, _DATA, _MOVES = map(Panel, ("map", "gap", "loss", "data", "moves"))
# The free race's functions. Each has its window, and points near its lowest minima.
_MENU: dict[str, tuple[list[tuple[float, float]], list[tuple[float, float]]]] = {
    "rosenbrock": ([(-2, 2), (-0.7, 1.8)], [(1, 1)]),
    "himmelblau": ([(-5, 5), (-4.5, 4.5)], [(3, 2), (-2.8, 3.1), (-3.8, -3.3), (3.6, -1.8)]),
    "beale": ([(-1, 4), (-1.5, 2)], [(3, 0.5)]),
    "booth": ([(-3, 5), (-1, 5)], [(1, 3)]),
    "six-hump-camel": ([(-2, 2), (-1.3, 1.3)], [(0.1, -0.7), (-0.1, 0.7)]),
    "plateau": ([(-3, 5), (-2, 4)], [(0, 0)]),
    "rastrigin": ([(-4, 4), (-2, 4)], [(0, 0)]),
}


class Chapter(NamedTuple):
    """A chapter's scenes, and the values of the placeholders in its text, both by name."""

    scenes: dict[str, Scene]
    numbers: dict[str, Any]


class UncorrectedAdam(Adam):
    """Adam without its bias correction, which shows what the correction is for."""

    def update(self, param: Value, grad: Value, state: State, lr: Value, t: Value) -> Value:
        state.m = average(state.m, grad, self.beta1)
        return param - lr * state.m / self.root(self.mean_square(grad, state))


def gradient() -> Chapter:
    """One step against the gradient, at right angles to the contour."""
    scene = Scene(
        _BOWL,
        {"gd": Runner("gd", 0.1)},
        length=12,
        window=[(-1, 3.2), (-1.2, 1.9)],
        panels=[Panel("normal"), _LOSS],
        start=(2, 1),
        opens_at=1,
    )
    run = scene.tracks["gd"]
    numbers = {
        "formula": scene.source,
        "rate": run.rate,
        "points": run.path,
        "losses": run.losses,
        "gradients": [scene.problem.value_and_gradient(point)[1] for point in run.path],
    }
    return Chapter({"bowl": scene}, numbers)


def rate() -> Chapter:
    """Four learning rates on a parabola."""
    rates = {"small": 0.02, "good": 0.3, "large": 0.93, "diverging": 1.05}
    scene = Scene(
        "x^2",
        {name: Runner("gd", each) for name, each in rates.items()},
        length=12,
        window=[(-3.5, 3.5)],
        panels=[*(Panel("curve", name) for name in rates), _GAP],
        start=(2,),
    )
    (curvature,) = scene.landmarks[0].curvatures
    numbers = {
        "formula": scene.source,
        "steps": scene.length,
        "start": scene.start[0],
        "rates": rates,
        "ends": {name: run.path[-1, 0] for name, run in scene.tracks.items()},
        "curvature": curvature,
        "limit": 2 / curvature,
        "perfect": 1 / curvature,
    }
    return Chapter({"parabola": scene}, numbers)


def line() -> Chapter:
    """Fitting a line, seen both in the plane of its parameters and over the data."""
    x, y, _ = TABLES["line"].load()
    scene = Scene(
        LineData(x[:, 0], y),
        {"gd": Runner("gd", 0.01)},
        length=800,
        window=[(-0.3, 4), (-0.6, 2)],
        panels=[_MAP, _DATA],
        opens_at=2,
    )
    run, best, early = scene.tracks["gd"], scene.landmarks[0], 10
    numbers = {
        "rows": len(y),
        "rate": run.rate,
        "early": early,
        "steps": scene.length,
        "best": best.at,
        "first_gradient": scene.problem.value_and_gradient(run.path[0])[1],
        "after_one": run.path[1],
        "after_early": run.path[early],
        "end": run.path[-1],
        "steepest": best.curvatures[-1],
        "ratio": best.curvatures[-1] / best.curvatures[0],
        "limit": 2 / best.curvatures[-1],
    }
    return Chapter({"line": scene}, numbers)


def batches() -> Chapter:
    """Gradients from all rows, a few rows and one row, and a rate that decays."""
    x, batch, step_size = np.linspace(-1.5, 2, 40), 8, 0.05
    table = LineData(x, 3 * x + 1 + np.random.default_rng(0).normal(0, 1, len(x)))
    sgd = Runner("sgd", step_size)
    runners = {
        "sgd": sgd,
        "mbgd": Runner(f"mbgd:batch_size={batch}", step_size),
        "batch": Runner("gd", step_size),
    }
    sizes = Scene(table, runners, 20, [(-0.2, 3.8), (-0.5, 2)])
    slope, intercept = sizes.landmarks[0].at
    decay = replace(
        sizes,
        runners={"sgd": sgd, "decaying": Runner("sgd:schedule=linear", step_size)},
        window=[(slope - 0.6, slope + 0.6), (intercept - 0.5, intercept + 0.5)],
    )
    tracks, floor = sizes.tracks | decay.tracks, sizes.landmarks[0].loss
    updates = {name: (len(run.path) - 1) // sizes.length for name, run in tracks.items()}
    gaps = {name: run.losses - floor for name, run in tracks.items()}
    numbers = {
        "rows": len(x),
        "batch": batch,
        "rate": step_size,
        "epochs": sizes.length,
        "updates": updates,
        "first": {name: gap[updates[name]] for name, gap in gaps.items()},
        "last": {name: gap[-updates[name] :].mean() for name, gap in gaps.items()},
    }
    return Chapter({"sizes": sizes, "decay": decay}, numbers)


def momentum() -> Chapter:
    """Momentum in a narrow valley, and its step beside Nesterov's."""
    gamma, high_gamma, share = 0.8, 0.99, 0.001
    heavy = {
        "momentum": f"momentum:gamma={gamma}",
        "nesterov": f"nesterov:gamma={gamma}:form=textbook",
    }

    def runners(step_size: float | None, **specs: str) -> dict[str, Runner]:
        return {name: Runner(spec, step_size) for name, spec in specs.items()}

    same = Scene(
        "x^2 + 50y^2",
        runners(0.005, gd="gd", momentum=heavy["momentum"]),
        length=400,
        window=[(-5.5, 1.5), (-1.5, 1.5)],
        start=(-5, 1),
        opens_at=40,
        sliders={"gamma": "γ"},
    )
    best = replace(same, runners=runners(None, gd="gd", **heavy), length=120)
    arrows = replace(
        same,
        source=_BOWL,
        runners=runners(0.08, **heavy),
        length=20,
        panels=[Panel("arrows", name) for name in heavy],
        start=(-3, 2),
        opens_at=2,
    )
    goal = share * same.problem.start_loss

    def steps_needed(scene: Scene) -> dict[str, int]:
        return {name: run.steps_to_stay_below(goal) for name, run in scene.tracks.items()}

    flattest, steepest = same.landmarks[0].curvatures
    numbers = {
        "formula": same.source,
        "ratio": steepest / flattest,
        "gamma": gamma,
        "gain": 1 / (1 - gamma),
        "high_gamma": high_gamma,
        "high_gain": 1 / (1 - high_gamma),
        "share": share,
        "rate": same.tracks["gd"].rate,
        "same": steps_needed(same),
        "best": steps_needed(best),
        "bowl": arrows.source,
    }
    return Chapter({"same_rate": same, "best_rates": best, "arrows": arrows}, numbers)


def _far_from_the_bottom(runners: dict[str, Runner]) -> Scene:
    return Scene(_BOWL, runners, 150, [(-9, 2), (-2, 5)], [_MAP, _MOVES], start=(-8, 4))


def adagrad() -> Chapter:
    """A rate for each parameter: good for a rare feature, but ever smaller."""
    has_feature = np.arange(100) < 2
    rare = Scene(
        LineData(has_feature.astype(float), 2.0 + 3 * has_feature),
        {"gd": Runner("gd"), "adagrad": Runner("adagrad:batch_size=full")},
        length=15,
        window=[(-0.5, 4.5), (-0.3, 4.2)],
    )
    stall = _far_from_the_bottom({"adagrad": Runner("adagrad", 0.1)})
    run = stall.tracks["adagrad"]
    numbers = {
        "rows": len(has_feature),
        "rare_rows": int(has_feature.sum()),
        "steps": rare.length,
        "first_gradient": rare.problem.value_and_gradient(rare.problem.start)[1],
        "weight": rare.landmarks[0].at[0],
        "learnt": {name: each.path[-1, 0] for name, each in rare.tracks.items()},
        "rate": run.rate,
        "bowl": stall.source,
        "stall_steps": stall.length,
        "first_move": run.moves[0],
        "last_move": run.moves[-1],
        "start": run.path[0],
        "end": run.path[-1],
    }
    return Chapter({"rare": rare, "stall": stall}, numbers)


def adam() -> Chapter:
    """Forgetting old gradients, and correcting averages that start at 0."""
    step_size, adadelta, rule = 0.1, Adadelta(eps=0.001), Adam()
    runners = {name: Runner(name, step_size) for name in ("adagrad", "rmsprop", "adam")}
    forget = _far_from_the_bottom(runners | {"adadelta": Runner(adadelta, 1.0)})
    pair = {"adam": runners["adam"], "uncorrected": Runner(UncorrectedAdam, step_size)}
    bias = replace(forget, runners=pair, length=40)
    numbers = {
        "rate": step_size,
        "steps": forget.length,
        "rho": RMSprop().rho,
        "eps": adadelta.eps,
        "adadelta_rate": forget.tracks["adadelta"].rate,
        "beta1": rule.beta1,
        "beta2": rule.beta2,
        "start_loss": forget.problem.start_loss,
        "ends": {name: run.losses[-1] for name, run in forget.tracks.items()},
        "first": {name: run.moves[0] for name, run in bias.tracks.items()},
        "longest": {name: run.moves.max() for name, run in bias.tracks.items()},
    }
    return Chapter({"forget": forget, "bias": bias}, numbers)


def saddles() -> Chapter:
    """A saddle of a function without a minimum, and a well that is not the deepest."""

    def at_one_rate(step_size: float) -> dict[str, Runner]:
        return {name: Runner(name, step_size) for name in ("gd", "momentum")}

    saddle = Scene(
        FORMULAS["saddle-valley"].formula,
        at_one_rate(0.002),
        length=32,
        window=[(-2, 1.8), (-1.5, 1.5)],
        panels=[_MAP, _LOSS],
        start=(0.7, 1),
    )
    wells = Scene(
        FORMULAS["double-well"].formula,
        at_one_rate(0.01),
        length=120,
        window=[(-1.9, 1.9)],
        panels=[Panel("curve", "gd"), Panel("curve", "momentum"), _LOSS],
        start=(1.8,),
        landmarks_near=[(-1,), (1,)],
        sliders={"gamma": "γ"},
    )
    point, (deep, shallow) = saddle.landmarks[0], wells.landmarks
    level, along = -10.0, np.arange(3.0)
    numbers = {
        "formula": saddle.source,
        "saddle": point.at,
        "curvatures": point.curvatures,
        "rate": saddle.tracks["gd"].rate,
        "level": level,
        "escape": {name: run.steps_to_stay_below(level) for name, run in saddle.tracks.items()},
        "downhill": np.polyfit(along, saddle.problem.evaluate(np.array([along, -along])), 2),
        "wells": wells.source,
        "deep": deep.at[0],
        "shallow": shallow.at[0],
    }
    return Chapter({"saddle": saddle, "wells": wells}, numbers)


def scaling() -> Chapter:
    """A loss curve that is flat far from the optimum, and two cures."""
    area = np.linspace(50, 150, 21)
    table = LineData(area, 80 + area + np.random.default_rng(1).normal(0, 6, len(area)))
    stuck = Scene(
        table, {"gd": Runner("gd", 2e-5)}, 100, [(-60, 60), (-10, 90)], [_LOSS, _DATA, _MAP]
    )
    scaled = replace(
        stuck,
        source=table._replace(scaled=True),
        runners={"gd": Runner("gd", 0.1)},
        window=[(-0.5, 2), (-1, 1)],
    )
    newton = replace(stuck, runners={**stuck.runners, "newton": Runner("newton", 1.0)})
    best, run, settled = stuck.landmarks[0], stuck.tracks["gd"], 20
    numbers = {
        "areas": (area.min(), area.max()),
        "settled": settled,
        "steps": stuck.length,
        "settled_loss": run.losses[settled],
        "end_loss": run.losses[-1],
        "floor": best.loss,
        "intercept": run.path[-1, 1],
        "best_intercept": best.at[1],
        "ratio": best.curvatures[-1] / best.curvatures[0],
        "limit": 2 / best.curvatures[-1],
        "scaled_loss": scaled.tracks["gd"].losses[settled],
        "newton_loss": newton.tracks["newton"].losses[1],
    }
    return Chapter({"unscaled": stuck, "scaled": scaled, "newton": newton}, numbers)


def free_race() -> Chapter:
    """All the lesson's optimizers on a menu of functions, each at its best rate."""
    names, steps = ("gd", "momentum", "nesterov", "adagrad", "rmsprop", "adadelta", "adam"), 200
    runners = {name: Runner(name) for name in names}
    scenes = {
        name: Scene(
            FORMULAS[name].formula,
            runners,
            steps,
            window,
            start=FORMULAS[name].start,
            landmarks_near=minima,
        )
        for name, (window, minima) in _MENU.items()
    }
    plateau = scenes["plateau"]
    numbers = {
        "steps": steps,
        "rates": RATES,
        "slope": np.linalg.norm(plateau.problem.value_and_gradient(plateau.problem.start)[1]),
    }
    return Chapter(scenes, numbers)


CHAPTERS: tuple[Callable[[], Chapter], ...] = (
    *(gradient, rate, line, batches, momentum),
    *(adagrad, adam, saddles, scaling, free_race),
)
