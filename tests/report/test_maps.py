"""A map's start, contours and marks, against losses that are worked out here."""

import json
import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.optimize import brentq
from scipy.special import logsumexp

import gradrace
from gradrace.problems.catalog import FORMULAS, TABLES
from gradrace.report.landmarks import false_climb
from gradrace.report.maps import Maps
from gradrace.report.picture_options import PictureOptions

PI = np.pi
LOSSES = {
    "saddle-valley": lambda x, y: x**2 - 2 * x + 100 * x * y + 10 * y**2 + 20 * y,
    "plateau": lambda x, y: 1 - np.exp(-(x**2 + y**2) / 2),
    "ackley": lambda x, y: (
        20
        + np.e
        - 20 * np.exp(-0.2 * np.sqrt((x**2 + y**2) / 2))
        - np.exp((np.cos(2 * PI * x) + np.cos(2 * PI * y)) / 2)
    ),
    "beale": lambda x, y: sum((c - x + x * y**n) ** 2 for n, c in enumerate([1.5, 2.25, 2.625], 1)),
    "booth": lambda x, y: (x + 2 * y - 7) ** 2 + (2 * x + y - 5) ** 2,
    "branin": lambda x, y: (
        (y - 5.1 * x**2 / (4 * PI**2) + 5 * x / PI - 6) ** 2
        + 10 * (1 - 1 / (8 * PI)) * np.cos(x)
        + 10
    ),
    "goldstein-price": lambda x, y: (
        (1 + (x + y + 1) ** 2 * (19 - 14 * x + 3 * x**2 - 14 * y + 6 * x * y + 3 * y**2))
        * (30 + (2 * x - 3 * y) ** 2 * (18 - 32 * x + 12 * x**2 + 48 * y - 36 * x * y + 27 * y**2))
    ),
    "himmelblau": lambda x, y: (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2,
    "matyas": lambda x, y: 0.26 * (x**2 + y**2) - 0.48 * x * y,
    "rastrigin": lambda *point: sum(10 + x**2 - 10 * np.cos(2 * PI * x) for x in point),
    "rosenbrock": lambda x, y: (1 - x) ** 2 + 100 * (y - x**2) ** 2,
    "six-hump-camel": lambda x, y: (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + 4 * y**4 - 4 * y**2,
    "x^2 - y^2": lambda x, y: x**2 - y**2,
    "x + y": lambda x, y: x + y,
    "exp(-x) + y^2": lambda x, y: np.exp(-x) + y**2,
}
PROJECTED = {
    "wood": lambda a, b, c, d: (
        100 * (b - a**2) ** 2
        + (1 - a) ** 2
        + 90 * (d - c**2) ** 2
        + (1 - c) ** 2
        + 10.1 * ((b - 1) ** 2 + (d - 1) ** 2)
        + 19.8 * (b - 1) * (d - 1)
    ),
    "x^2 - y^2 + z^2": lambda x, y, z: x**2 - y**2 + z**2,
}
OPTIMIZERS = ["gd", "momentum", "adam"]


def maps_of(race, picture):
    drawn_race = race._pictures.drawn_race(picture)
    return Maps(drawn_race, drawn_race.paths, picture)


def drawn(problem, picture=None, **options):
    picture, race = (
        picture or PictureOptions("paths"),
        gradrace.race(problem, optimizer=OPTIMIZERS, **options),
    )
    maps = maps_of(race, picture)
    return maps, maps.chart("", maps.paths.runs)


def start_of(name, size=2):
    return list(FORMULAS[name].start) if name in FORMULAS else [1] * size


def marked(chart, label):
    (points,) = (one for one in chart.points if one.label == label)
    return np.column_stack([points.x, points.y])


def assert_contours(heights, ticks, losses, rounding=0.0):
    """Each value on the scale parts the ground just as it parts the true losses."""
    assert len(ticks) >= 3 and np.ptp(heights) > 0.9
    for height, label in ticks.items():
        is_clear = np.abs(heights - float(height)) > rounding + 1e-6
        assert is_clear.mean() > 0.9
        assert ((heights > float(height)) == (losses > float(label)))[is_clear].all()


def test_every_built_in_problem_is_covered():
    assert {*FORMULAS, *TABLES} <= {
        *LOSSES,
        *PROJECTED,
        "double-well",
        "line",
        "diabetes",
        "digits",
    }


@pytest.mark.parametrize("name", LOSSES)
def test_a_plane_has_its_true_start_and_contours(name):
    _, chart = drawn(name, steps=1000)
    (start,), ground = marked(chart, "start"), chart.height_map
    assert list(start) == start_of(name)
    assert all([line.x[0], line.y[0]] == start_of(name) for line in chart.lines)
    for at, (low, high) in zip(start, (chart.x.limits, chart.y.limits), strict=True):
        assert low < at < high and high - low < 1000
    assert_contours(ground.heights, ground.ticks, LOSSES[name](*np.meshgrid(ground.x, ground.y)))


def test_the_figure_and_the_page_show_that_map(tmp_path):
    race = gradrace.race("saddle-valley", steps=1000, report=tmp_path / "race.html")
    assert max(np.abs(run.params).max() for run in race.runs) > 1e16
    ax = race.plot("paths", Figure().add_subplot())
    assert [text.xy for text in ax.texts if text.get_text() == "start"] == [(1, 1)]
    text = (tmp_path / "race.html").read_text("utf-8")
    data = json.loads(re.search(r'application/json">(.*?)</script>', text)[1])
    for chart in (data["modes"][0]["paths"][0], data["live"]["map"]):
        ground = data["heightMaps"][chart["height_map"]]
        losses = LOSSES["saddle-valley"](*np.meshgrid(ground["x"], ground["y"]))
        assert_contours(np.array(ground["heights"]), ground["ticks"], losses, rounding=1e-4)
        assert chart["x"]["limits"] == list(ax.get_xlim())


def test_a_curve_has_its_true_start_and_heights():
    _, chart = drawn("double-well", steps=1000)
    curve = chart.lines[0]
    shown = curve.y < chart.y.limits[1]
    assert curve.y[shown] == pytest.approx(((curve.x**2 - 1) ** 2 + 0.3 * curve.x)[shown])
    assert marked(chart, "start")[0] == pytest.approx([1.5, 1.25**2 + 0.45])


def points_of(maps, chart):
    """The points below the start's mark and below the whole ground."""
    grid = np.reshape(np.meshgrid(chart.height_map.x, chart.height_map.y), (2, -1))
    return maps.plane.points(marked(chart, "start").T)[:, 0], maps.plane.points(grid)


@pytest.mark.parametrize("name", PROJECTED)
def test_a_projection_passes_through_the_start(name):
    maps, chart = drawn(name, steps=1000)
    (start, points), ground = points_of(maps, chart), chart.height_map
    assert list(start) == start_of(name, 3) and np.ptp(ground.x) < 100
    assert_contours(ground.heights.ravel(), ground.ticks, PROJECTED[name](*points))


def test_a_slice_of_a_function_without_a_floor_passes_through_the_start():
    _, chart = drawn(
        "x^2 + y^2 - z^2", PictureOptions("paths", axes=("y", "x")), steps=1000, start=(1, 2, 3)
    )
    x, y = np.meshgrid(chart.height_map.x, chart.height_map.y)
    assert marked(chart, "start").tolist() == [[2, 1]]
    assert_contours(chart.height_map.heights, chart.height_map.ticks, x**2 + y**2 - 9)


@pytest.mark.parametrize("name", ["line", "diabetes"])
def test_a_regression_has_its_true_start_and_contours(name):
    (features, targets, _), (maps, chart) = TABLES[name].load(), drawn(name, epochs=50)
    start, points = points_of(maps, chart)
    params = maps.problem.in_user_units(points)
    if name == "line":
        params = np.reshape(np.meshgrid(chart.height_map.x, chart.height_map.y), (2, -1)).T
    rows = np.column_stack([features, np.ones(len(targets)), targets])
    params = np.column_stack([params, -np.ones(len(params))])
    losses = ((params @ (rows.T @ rows)) * params).sum(axis=1) / len(rows)
    assert start == pytest.approx(0, abs=1e-12)
    assert_contours(chart.height_map.heights.ravel(), chart.height_map.ticks, losses)


def test_many_classes_have_their_true_start_and_contours():
    (features, targets, _), (maps, chart) = TABLES["digits"].load(), drawn("digits", epochs=2, l2=0)
    start, points = points_of(maps, chart)
    picked = np.random.default_rng(0).choice(points.shape[1], 60)
    heights, losses = chart.height_map.heights.ravel()[picked], []
    for weights in maps.problem.in_user_units(points[:, picked]).reshape(-1, 10, 65):
        scores = features @ weights[:, :-1].T + weights[:, -1]
        losses.append(np.mean(logsumexp(scores, axis=1) - scores[range(len(targets)), targets]))
    assert not start.any()
    for height, label in chart.height_map.ticks.items():
        # So costly a ground is interpolated, which may be off by a part of one contour's band.
        is_clear = np.abs(heights - height) > 0.03
        assert ((heights > height) == (np.array(losses) > float(label)))[is_clear].all()


@pytest.mark.parametrize(
    "picture",
    [PictureOptions("paths"), PictureOptions("paths", xlim=(-7.5, 7.5), ylim=(-1.5, 9.5))],
)
def test_every_minimum_in_view_has_one_star(picture):
    _, chart = drawn("rastrigin", picture, steps=300)
    # Each coordinate of a minimum solves 2x + 20π sin(2πx) = 0 near a whole number.
    roots = [
        brentq(lambda x: x + 10 * PI * np.sin(2 * PI * x), n - 0.2, n + 0.2) for n in range(-20, 21)
    ]
    across, up = ([x for x in roots if a < x < b] for a, b in (chart.x.limits, chart.y.limits))
    stars = sorted(marked(chart, "minimum").round(4).tolist())
    assert np.array(stars) == pytest.approx(
        np.array([[x, y] for x in across for y in up]), abs=1e-4
    )


def test_a_climb_is_false_only_where_the_loss_did_not_rise():
    heights = np.array([0.9, 0.3, 0.5, 0.6, 0.1])
    assert false_climb(heights, np.array([9, 5, 4, 3, 1])) == 3
    assert false_climb(heights, np.array([9, 3, 5, 6, 1])) is None


def test_a_descent_that_seems_to_climb_is_marked():
    formula = "(1 - x)^2 + 100(y - x^2)^2 + (1 - y)^2 + 100(z - y^2)^2"
    race = gradrace.race(formula, start=(-1, 1, 1), optimizer="gd", lr=0.001, steps=30_000)
    maps = maps_of(race, PictureOptions("paths"))
    chart = maps.chart("", maps.paths.runs)
    (line,), (mark,) = chart.lines, marked(chart, "seems to climb")
    at = np.flatnonzero((line.x == mark[0]) & (line.y == mark[1]))[0]
    assert (np.diff(race.winner.losses[: at + 1]) <= 0).all()
    assert line.heights[at] > line.heights[:at].min() + 0.06


def test_each_axis_fits_its_variable_where_units_are_mixed():
    race = gradrace.race("x*log(x) + (y/1000 - 2)^2", start=[2, 500], optimizer="adam", steps=3000)
    axes = race.plot(ax=Figure().add_subplot())
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    assert -2 < left < 1 / np.e and 2 < right < 5 and bottom < 500 and top > 2000
