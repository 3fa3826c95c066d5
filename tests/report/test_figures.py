import contextlib
import json
import re
import warnings

import matplotlib
import numpy as np
import pytest
from helpers import command, regression_data
from matplotlib.figure import Figure
from PIL import Image

import gradrace
from gradrace.base.option_values import VIEWS
from gradrace.report import fonts
from gradrace.report.chart import Axis, Chart
from gradrace.report.figure import draw
from gradrace.report.height_maps import height_at, heights
from gradrace.report.picture_options import PictureOptions
from gradrace.report.views import charts_for
from gradrace.rules.catalog import RULES

HOSTILE = "_</script><b> $\\bad{$"


def new_axes(view="paths"):
    return Figure().add_subplot(projection="3d" if view == "surface" else None)


def charts_of(race, picture):
    return charts_for(race._pictures.drawn_race(picture), picture)


def page_data(race, path, **picture):
    race.save(path / "race.html", **picture)
    text = (path / "race.html").read_text("utf-8")
    return json.loads(re.search(r'application/json">(.*?)</script>', text)[1])


@pytest.mark.slow
def test_every_form_from_one_command(tmp_path):
    names = {
        ".html": b"<!doctype",
        ".png": b"\x89PNG",
        ".svg": b"<?xml",
        ".pdf": b"%PDF",
        ".gif": b"GIF",
    }
    reports = [word for ending in names for word in ("--report", tmp_path / f"race{ending}")]
    result = command("race", "booth", "--optimizer", "gd", "--steps", 30, "--json", *reports)
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout)["winner"]["optimizer"] == "gd"
    for ending, signature in names.items():
        assert (tmp_path / f"race{ending}").read_bytes().startswith(signature)
    with Image.open(tmp_path / "race.gif") as animation:
        assert animation.n_frames == 31
    assert len(list(tmp_path.iterdir())) == len(names)


def test_a_path_is_drawn_where_the_run_went():
    race = gradrace.race("line", optimizer="gd", lr=0.01, steps=50)
    settings, ax = dict(matplotlib.rcParams.copy()), new_axes()
    assert race.plot("paths", ax=ax, xlim=(-1, 5)) is ax
    assert ax.lines[0].get_xydata() == pytest.approx(race.winner.path)
    assert (ax.get_xlim(), ax.get_xlabel(), ax.get_ylabel()) == ((-1, 5), "slope of x", "intercept")
    assert dict(matplotlib.rcParams.copy()) == settings


@pytest.mark.parametrize("axes", [None, ("2", "0")])
def test_the_ground_is_the_true_loss(axes):
    x, y = regression_data(columns=3)
    x = x * [1, 10, 0.1]
    race = gradrace.race((x, y), optimizer=["gd", "adam"], epochs=60)
    (chart,) = charts_of(race, PictureOptions("paths", axes=axes))
    assert ("slice" if axes else "projection") in chart.title
    for row, column in [(20, 150), (90, 90), (170, 140), (150, 160)] if axes else ():
        params = race.winner.params.copy()
        params[[2, 0]] = chart.height_map.x[column], chart.height_map.y[row]
        loss = np.mean((x @ params[:3] + params[3] - y) ** 2)
        places, values = zip(*chart.height_map.ticks.items(), strict=True)
        above = chart.height_map.heights[row, column] > np.array(places)
        assert list(above) == [loss > float(value) for value in values]
    lowest = np.unravel_index(chart.height_map.heights.argmin(), chart.height_map.heights.shape)
    end = chart.lines[0].x[-1], chart.lines[0].y[-1]
    assert abs(chart.height_map.x[lowest[1]] - end[0]) < 0.03 * np.ptp(chart.height_map.x)
    assert abs(chart.height_map.y[lowest[0]] - end[1]) < 0.03 * np.ptp(chart.height_map.y)


def test_a_diverging_run_leaves_the_axes_alone():
    alone, beside = (
        charts_of(gradrace.race("booth", optimizer=names, steps=300), PictureOptions())
        for names in (["gd:lr=0.05"], ["gd:lr=0.05", "momentum:lr=9"])
    )
    assert [(c.x, c.y) for c in alone] == [(c.x, c.y) for c in beside]


@pytest.mark.parametrize("shift", [0, -1e4])
def test_contours_reach_into_a_steep_valley(shift):
    x, y = np.meshgrid(np.linspace(-2, 2, 150), np.linspace(-1, 3, 150))
    losses = (1 - x) ** 2 + 100 * (y - x**2) ** 2
    assert heights(losses + shift)[0][losses < 10].max() > 0.2


def test_the_arrows_are_a_step_of_momentum():
    race = gradrace.race("x^2 + 10y^2", start=[4, 1], steps=50)
    momentum, nesterov = charts_of(race, PictureOptions("step"))
    for chart in (momentum, nesterov):
        carried, pushed, total = (np.subtract(a.head, a.tail) for a in chart.arrows)
        rate = float(chart.title.split()[-1])
        assert carried + pushed == pytest.approx(total)
        assert pushed == pytest.approx(-rate * np.multiply([2, 20], chart.arrows[1].tail))
        assert (chart.arrows[1].tail == chart.arrows[0].head) == (chart is nesterov)


ODD_RACES = {
    "all diverged": lambda: gradrace.race("x^2 + y^2", optimizer="gd", lr=1e200),
    "at rest": lambda: gradrace.race("x^2 + y^2", start=[0, 0], steps=3),
    "flat": lambda: gradrace.race("0x + 0y", steps=1),
    "domain": lambda: gradrace.race("x log(x) + y - sqrt(y)", steps=99),
    "pole": lambda: gradrace.race("1/x^2 + x^2", start=2, steps=99),
    "huge": lambda: gradrace.race("1e150(x^2 + y^2) + 1e160", steps=99),
    "far": lambda: gradrace.race("(x - 1e9)^2 + (1e9y)^2", start=[1e9 + 1, 1e-9], steps=99),
    "four variables": lambda: gradrace.race("wood", steps=99),
    "yardsticks": lambda: gradrace.race("rosenbrock", optimizer=["newton", "lbfgs"]),
    "function": lambda: gradrace.race(lambda x: x @ x, start=[1, 2], optimizer="gd", steps=9),
    "constant column": lambda: gradrace.race((np.ones((9, 1)), np.arange(9.0)), epochs=9),
    "classes": lambda: gradrace.race((regression_data()[0], list("abcd") * 50), epochs=3),
    "one feature": lambda: gradrace.race(([1, 2, 3, 4], [0, 1, 0, 1]), seeds=2, epochs=9),
}
# One variable has no surface, and where nothing visibly moves there is no step.
REFUSED_VIEWS = {
    ("pole", "surface"),
    *((name, "step") for name in ("at rest", "flat", "far", "constant column")),
}


@pytest.mark.parametrize("name", ODD_RACES)
@pytest.mark.slow
def test_odd_races_get_sound_pictures(name, tmp_path):
    race = ODD_RACES[name]()
    data = page_data(race, tmp_path)
    for group in [*data["groups"].values(), *data["modes"][0].values()]:
        for axis in (chart[name] for chart in group for name in "xy"):
            low, high = axis["limits"]
            assert low < high
            assert low > 0 or not axis["log"]
    for view in VIEWS:
        if view in ("frequency", "settings") or (name, view) in REFUSED_VIEWS:
            with pytest.raises(gradrace.InputError):
                race.plot(view, new_axes(view))
        else:
            race.plot(view, new_axes(view)).figure.draw_without_rendering()


def test_a_race_too_large_for_paths_is_traced_again(monkeypatch, tmp_path):
    monkeypatch.setattr("gradrace.racing.lanes._PATH_BYTES", 10_000)
    race = gradrace.race("booth", steps=50)
    assert race.winner.path is None
    assert len(page_data(race, tmp_path)["modes"][0]["paths"][0]["lines"]) == 9


def test_a_million_steps_stay_small_and_keep_the_first_steps(tmp_path):
    data = page_data(
        gradrace.race("rosenbrock", optimizer="all", lr=[1e-5, 1e-4, 1e-3], steps=10**6), tmp_path
    )
    assert (tmp_path / "race.html").stat().st_size < 8e6
    for line in data["modes"][0]["paths"][0]["lines"]:
        assert line["times"][:100] == list(range(100))
    assert data["times"][:10] == list(range(10))


def test_each_entrant_has_one_style_of_its_own(tmp_path):
    race = gradrace.race(
        "booth", optimizer=[*list(RULES)[-12:], "adam:beta1=0.5", "adam:beta1=0.6"], steps=20
    )
    data, styles = page_data(race, tmp_path), set()
    for group in [*data["groups"].values(), *data["modes"][0].values(), *data["modes"][1].values()]:
        lines = (line for chart in group for line in chart["lines"] if line["label"])
        styles |= {
            (line["label"], line["style"]["colour"], line["style"]["dash"]) for line in lines
        }
    assert len(styles) == len({style[1:] for style in styles}) == len(race.ranking)


def test_users_text_stays_text_in_a_figure(tmp_path):
    race = gradrace.race("booth", optimizer=f"gd:label={HOSTILE}", steps=5)
    ax = race.plot("loss", new_axes(), title=HOSTILE)
    ax.figure.draw_without_rendering()
    assert ax.get_title() == ax.get_legend().get_texts()[0].get_text() == HOSTILE
    race.save(tmp_path / "race.pdf", title=HOSTILE)


def test_chinese_names_are_drawn_or_the_font_is_named_once(tmp_path, monkeypatch):
    race = gradrace.race("价格^2 + 数量^2", optimizer="gd", steps=5)
    monkeypatch.setattr(fonts.font_manager, "findSystemFonts", list)
    for cached in (fonts._family_with, fonts._warn_once):
        cached.cache_clear()
    with pytest.warns(UserWarning, match="Noto Sans CJK") as said:
        race.save(tmp_path / "race.png")
    assert len(said) == 1
    monkeypatch.undo()
    fonts._family_with.cache_clear()
    if not any(has_letters(path, "价格数量") for path in fonts.font_manager.findSystemFonts()):
        pytest.skip("no Chinese font is installed")
    with warnings.catch_warnings(action="error"):
        race.plot("paths", new_axes()).figure.savefig(tmp_path / "race.pdf")


def test_the_command_draws_chinese_classes_or_names_the_font(tmp_path):
    table = "x,y\n" + "".join(f"{x},{'否是'[x > 5]}\n" for x in range(12))
    done = command("fit", "-", "--report", tmp_path / "fit.png", stdin=table)
    assert done.returncode == 0 and (tmp_path / "fit.png").stat().st_size > 10_000
    if any(has_letters(path, "否是") for path in fonts.font_manager.findSystemFonts()):
        assert done.stderr == ""
    else:
        assert done.stderr.startswith("note: No installed font") and done.stderr.count("\n") == 1


def has_letters(path, letters):
    with contextlib.suppress(OSError, RuntimeError):
        return set(map(ord, letters)) <= fonts.FT2Font(path).get_charmap().keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"report": "a.jpg"}, "must end in"),
        ({"report": "missing/a.png"}, "no folder"),
        ({"report": "a.png", "view": "path"}, "Did you mean paths"),
        ({"report": "a.gif", "view": "rates"}, "nothing moves"),
        ({"report": "a.png", "xlim": "2,1"}, "lower value"),
        ({"report": "a.png", "axes": "x,z"}, "unknown"),
        ({"title": "a"}, "--report"),
    ],
)
def test_bad_options_are_refused_before_the_race(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gradrace.InputError, match=message):
        gradrace.race("booth", steps=10**12, **options)


def test_a_report_overwrites_no_input_and_a_failure_loses_nothing(tmp_path, monkeypatch):
    (table := tmp_path / "table.html").write_text("x,y\n1,2\n2,5\n3,6\n")
    with pytest.raises(gradrace.InputError, match="is an input"):
        gradrace.race(table, report=table)
    (old := tmp_path / "race.png").write_text("old")

    def full_disk(_):
        raise OSError(28, "No space left")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(gradrace.InputError, match="No space left"):
        gradrace.race("x^2", steps=3, report=old)
    assert (old.read_text(), len(list(tmp_path.iterdir()))) == ("old", 2)


def test_frames():
    race = gradrace.race(
        "(loss - 1)^2 + x^2", start=[0, 1], optimizer="gd", lr=[0.25, 0.5], steps=3
    )
    runs, history = race.to_frame(), race.to_frame(history=True)
    assert runs["lr", "verdict", "x"].rows() == [(0.25, "slow", 0.125), (0.5, "minimum", 0)]
    assert history["step"].to_list() == [0, 1, 2, 3] * 2
    assert history["loss", "loss_"].rows()[:2] == [(2, 0), (0.5, 0.5)]


def test_the_figure_draws_runs_of_the_table(tmp_path):
    race = gradrace.race("rastrigin", start=(3.3, 2.2))
    listed = {place.label: place.run for place in race.groups[0].ranking} | {
        race.winner.label: race.winner
    }
    for line in page_data(race, tmp_path)["modes"][0]["paths"][0]["lines"]:
        assert [line["x"][-1], line["y"][-1]] == pytest.approx(
            listed[line["label"]].params, abs=1e-4
        )


def test_step_sizes_are_in_the_users_units_and_limits_go_to_their_view(tmp_path):
    x = np.linspace(0, 1000, 30)
    race = gradrace.race((x, 5 * x + np.sin(x)), optimizer=["gd", "sgd"], lr=0.01, epochs=60)
    data = page_data(race, tmp_path, view="loss", xlim=(2, 9))["modes"][0]
    first = next(line for line in data["sizes"][0]["lines"] if line["label"] == "gd")
    assert first["values"][0] == pytest.approx(race.runs[0].path[1, 0], rel=1e-4)
    assert data["loss"][0]["x"]["limits"] == [2, 9] != data["paths"][0]["x"]["limits"]
    assert "Its R² on the training rows is 1." in (tmp_path / "race.html").read_text("utf-8")


def test_a_projected_map_passes_through_the_optimum(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(99, 4)) * [1, 30, 0.1, 5] + 3
    race = gradrace.race((x, x @ [1, 0, 40, 2]), scale=False, optimizer="gd", epochs=20)
    data = page_data(race, tmp_path)
    chart = data["modes"][0]["paths"][0]
    ground, star = data["heightMaps"][chart["height_map"]], chart["points"][0]
    row, column = (np.abs(np.subtract(ground[key], star[key][0])).argmin() for key in "yx")
    assert ground["heights"][row][column] < np.quantile(ground["heights"], 0.03)


def test_a_narrow_peak_is_drawn_to_its_top(monkeypatch, tmp_path):
    drawn = []
    monkeypatch.setattr(
        "gradrace.api.fit_pictures.save_figure", lambda charts, *_: drawn.extend(charts)
    )
    x = np.arange(30_000.0)
    y = 50 * np.exp(-((x - 12_345) ** 2) / 8) + np.random.default_rng(0).normal(size=len(x))
    gradrace.fit((x, y), formula="y = a*exp(-(x-m)^2/(2s^2))", report=tmp_path / "a.png")
    assert drawn[0].lines[-1].y.max() == pytest.approx(50, abs=2)


def test_a_page_finds_a_good_rate_beyond_the_users_own(tmp_path):
    race = gradrace.race("x^2 + 10y^2", start=[2, 1], optimizer="gd", lr=0.01, steps=300)
    charts = page_data(race, tmp_path)["groups"]["four"]
    (good,) = (chart for chart in charts if chart["title"].startswith("Good"))
    # The steeper direction has a curvature of 20, so gd diverges above a rate of 0.1.
    assert 0.01 < float(good["title"].split()[-1]) < 0.1


LINE_X = np.random.default_rng(0).uniform(10, 40, 30)


@pytest.mark.parametrize("problem", ["x^2 + 10y^2 + xy", "line", (LINE_X, LINE_X > 20)])
def test_the_gradient_is_drawn_at_right_angles_to_the_contours(problem):
    race = gradrace.race(problem, optimizer="gd", steps=50)
    chart, ax = charts_of(race, PictureOptions("step"))[-1], race.plot("step", new_axes())
    ax.figure.draw_without_rendering()
    arrow, ground = chart.arrows[1], chart.height_map
    drawn = np.diff(ax.transData.transform([arrow.tail, arrow.head]), axis=0)[0]
    # The heights' slope on the screen, at the look-ahead point.
    at = ax.transData.transform([chart.points[-1].x[0], chart.points[-1].y[0]])
    around = ax.transData.inverted().transform(
        at + 5 * np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
    )
    downhill = np.diff(height_at(ground, around.T).reshape(2, 2), axis=0)[0]
    assert drawn / np.hypot(*drawn) == pytest.approx(downhill / np.hypot(*downhill), abs=0.02)


def test_a_networks_page_explains_epochs_and_a_rate_at_the_edge():
    def story(rates):
        race = gradrace.race(
            (LINE_X, np.sin(LINE_X / 9)), hidden=4, optimizer="gd", lr=rates, epochs=30
        )
        return race._pictures.page_text(PictureOptions())

    at_edge = story([1e-5, 1e-3])
    assert "For gd, the best rate is the highest" in at_edge.conclusion[-1]
    assert "when the scores beside it were measured" in at_edge.words["epochs"]
    assert "that was tried" not in " ".join(story([1e-5, 0.05, 1e4]).conclusion)


def test_long_names_that_begin_alike_stay_apart():
    names = {float(at): f"a rather long class name {at}" for at in range(3)}
    ax = Figure().subplots()
    draw(Chart("", Axis("", (0, 2), ticks=names), Axis("", (0, 1))), ax)
    labels = [label.get_text() for label in ax.get_xticklabels()]
    assert labels == ["a rather l…ame 0", "a rather l…ame 1", "a rather l…ame 2"]
