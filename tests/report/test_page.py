"""The HTML report in a real browser."""

import re

import numpy as np
import polars as pl
import pytest
from browser_helpers import PHONE
from helpers import served

import gradrace

HOSTILE = "</script><img src=x onerror=alert(1)><b>$x$"
FIRST_PATH = "document.querySelector('#paths > div').data[1]"
# Each optimizer's positions in the user's units, after the given steps.
LIVE_PATHS = """(marks) => playground.live.entrants.map((entrant) => marks[entrant.label].map(
    (step) => playground.inUserUnits(playground.runOf(entrant).at(step))))"""
LIVE_LOSSES = """playground.live.entrants.map(
    (entrant) => [entrant.label, playground.runOf(entrant).losses.at(-1)[1]])"""
RNG = np.random.default_rng(0)
X = RNG.uniform(1, 4, (40, 2))


class Shrinking(gradrace.Rule):
    keep = 0.7

    def update(self, param, grad, state, lr, t):
        state.mean = self.keep * state.mean + gradrace.ops.tanh(grad)
        return param - lr * state.mean / gradrace.ops.sqrt(t)


@pytest.fixture(scope="module")
def bowl(tmp_path_factory):
    file = tmp_path_factory.mktemp("page") / "bowl.html"
    optimizers = ["momentum", "gd", "adam"]
    gradrace.race(
        "x^2 + 10y^2", start=(2, 1), optimizer=optimizers, lr=0.02, steps=900, report=file
    )
    return file


def numbers(page):
    """The table of one step, by column."""
    page.evaluate("new Promise(requestAnimationFrame)")
    heading, *rows = (row.split("\t") for row in page.inner_text("#numbers").splitlines())
    return {name: [float(row[at]) for row in rows] for at, name in enumerate(heading) if at}


def test_the_controls(open_page, tmp_path):
    gradrace.race("rosenbrock", steps=500, report=tmp_path / "race.html")
    page = open_page(tmp_path / "race.html")
    assert page.locator("#conclusion p").first.inner_text().startswith("Winner: ")
    for name in ("paths", "alone", "surface", "loss", "rates", "four", "sizes", "step"):
        assert page.locator(f"#{name} .main-svg").count()
    assert page.locator("#four > div").count() == 4
    assert page.locator("#surface canvas").count()
    assert "gradrace race rosenbrock --steps 500" in page.locator("pre").last.inner_text()

    length = f"{FIRST_PATH}.x.length"
    whole = page.evaluate(length)
    page.click("#play")
    page.wait_for_function(f"() => {length} > 3 && {length} < {whole}")
    page.click("#play")
    paused = page.evaluate(length)
    page.wait_for_timeout(400)
    assert page.evaluate(length) == paused

    page.locator("#time").fill("2")
    assert (page.evaluate(length), page.inner_text("#clock")) == (3, "step 2")
    places = "document.querySelector('#paths > div').data.map((trace) => trace.x)"
    best = page.evaluate(places)
    page.check("input[name=mode][value='1']")
    assert page.evaluate(places) != best
    page.locator("#entrants button").first.click()
    assert page.evaluate(f"{FIRST_PATH}.visible") is False
    assert page.locator("#alone > div[hidden]").count() == 1
    assert not page.locator("#runners input").first.is_checked()


def test_users_text_stays_text(open_page, tmp_path):
    (table := tmp_path / "table.csv").write_text(f"{HOSTILE},价格\n1,2\n2,5\n3,6\n5,9\n", "utf-8")
    race = gradrace.race(table, optimizer=f"gd:label={HOSTILE}", epochs=20)
    race.save(tmp_path / "race.html", title=HOSTILE)
    page = open_page(tmp_path / "race.html")
    assert page.inner_text("h1") == page.title() == HOSTILE
    assert page.locator("#paths .xtitle").last.text_content() == HOSTILE
    assert page.locator("#paths .ytitle").last.text_content() == "价格"
    assert page.locator("main img, main b").count() == 0


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_a_legend_of_several_lines_lies_between_title_and_chart(open_page, tmp_path, device):
    x, batch = np.tile(np.arange(8.0), 9), np.repeat(np.arange(1, 10), 8)
    table = {"x": x, "batch": [f"number {at}" for at in batch], "y": batch * np.exp(-x / 2)}
    gradrace.fit(pl.DataFrame(table), formula="y = a[batch]*exp(-k*x)", report=tmp_path / "f.html")
    chart = open_page(tmp_path / "f.html", **device).locator("#more > div").first
    title, legend, area = (
        chart.locator(part).bounding_box() for part in (".gtitle", ".legend .bg", ".nsewdrag")
    )
    assert legend["height"] > 3 * title["height"]
    assert title["y"] + title["height"] <= legend["y"] <= area["y"] - legend["height"] + 1


def test_in_a_notebook(open_page, tmp_path):
    race = gradrace.race("double-well", noise=1, seeds=2, optimizer=["gd", "sgd"], steps=100)
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{race._repr_html_()}", "utf-8")
    frame = open_page(tmp_path / "notebook.html").frames[-1]
    assert frame.locator("#paths .scatterlayer .trace").count() > 2
    frame.click("#forth")
    frame.locator("#live-clock", has_text="step 1 of 100").wait_for()


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        ("rosenbrock", {"optimizer": "all", "noise": 0.3}),
        ("erf(x - y) + |x|^1.5 + max(y, -2y) + sigmoid(x*z) + atan(z)^2", {"optimizer": Shrinking}),
        ("himmelblau", {"optimizer": ["nag:form=textbook", "adam:clip=1:weight_decay=0.1"]}),
        ("rosenbrock", {"optimizer": "rmsprop:schedule=cosine:warmup=9", "bounds": "x=:-1.1"}),
        ((X[:, 0], 3 * X[:, 1]), {"weight": X[:, 1], "l2": 0.1, "loss": "huber"}),
        ((X, X[:, 0] > X[:, 1]), {}),
        ((X[:, 0], np.exp(-X[:, 0]) + X[:, 1] / 30), {"formula": "y = a*exp(-b*x) + c"}),
    ],
)
def test_live_paths_are_pythons(open_page, tmp_path, problem, options):
    length = {"steps": 60} if isinstance(problem, str) else {"epochs": 4}
    race = gradrace.race(
        problem, lr=0.001, seed=3, report=tmp_path / "race.html", **length, **options
    )
    page, runs = open_page(tmp_path / "race.html"), {run.label: run for run in race.runs}
    labels = page.evaluate("playground.live.entrants.map((entrant) => entrant.label)")
    assert len(labels) >= min(len(runs), 15)
    found = page.evaluate(LIVE_PATHS, {name: runs[name].history_steps.tolist() for name in labels})
    for label, path in zip(labels, found, strict=True):
        assert np.array(path) == pytest.approx(runs[label].path, rel=1e-9, abs=1e-12), label
    loss = page.evaluate("playground.runOf(playground.chosen).losses.at(-1)[1]")
    assert loss == pytest.approx(runs[labels[0]].loss)


def test_a_click_and_sliders_give_a_link_that_restores_them(open_page, bowl):
    page = open_page(bowl)
    page.click("#live-map", position={"x": 300, "y": 150})
    page.click("#runners button:has-text('momentum')")
    page.get_by_label("gamma, as a number").fill("0.5")
    page.get_by_label("rate", exact=True).press("ArrowLeft")
    for button in ("#first", "#forth", "#forth", "#forth"):
        page.click(button)
    shown, rate = numbers(page), float(page.get_by_label("rate, as a number").input_value())
    start = [float(box.input_value()) for box in page.locator("#starts input").all()]
    assert start != [2, 1] and rate < 0.02
    race = gradrace.race("x^2 + 10y^2", start=start, optimizer="momentum:gamma=0.5", lr=rate)
    third = race.runs[0].trace(3)[-1]
    expected = third["position"], third["gradient"], third["state"]["v"], third["change"]
    assert np.array(list(shown.values())[:4]) == pytest.approx(np.array(expected), rel=1e-4)
    page.wait_for_function("() => location.hash.includes('step=3')")
    assert numbers(open_page(page.url)) == shown


def test_on_a_phone_by_touch_and_without_webgl(open_page, bowl):
    page = open_page(bowl, ["--disable-3d-apis"], **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator("#surface").count() == 0
    assert page.locator("nav").bounding_box()["height"] < 60
    assert page.locator("#ranking tbody tr").first.bounding_box()["height"] < 40
    page.tap("#live-map", position={"x": 150, "y": 200})
    page.wait_for_function("() => location.hash.includes('start=')")
    browser = page.context.new_cdp_session(page)
    for chart in ("#live-map", "#loss"):
        page.locator(chart).evaluate("(chart) => chart.scrollIntoView()")
        before, top = page.evaluate("scrollY"), page.locator(chart).bounding_box()["y"]
        for kind, y in (("Start", 300), *(("Move", y) for y in range(290, 100, -20)), ("End", 0)):
            fingers = [{"x": 300, "y": top + y}] * bool(y)
            browser.send(
                "Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": fingers}
            )
        page.wait_for_function(f"() => scrollY > {before} + 50")


def test_by_keyboard_and_wheel(open_page, bowl):
    page = open_page(bowl)
    page.locator("#live-map").press("ArrowLeft")
    page.wait_for_function("() => playground.now.start[0] < 2")
    page.locator("#surface").hover()
    before = page.evaluate("scrollY")
    page.mouse.wheel(0, 200)
    page.wait_for_function(f"() => scrollY > {before} + 50")
    page.locator("#entrants button").first.focus()
    bar, focused = (page.locator(one).first.bounding_box() for one in ("nav", ":focus"))
    assert focused["y"] >= bar["y"] + bar["height"]


def test_tooltips_tell_the_true_loss_and_a_download_has_a_legend(open_page, bowl):
    page = open_page(bowl)
    traces = page.evaluate("document.querySelector('#loss > div').data")
    last = next(trace["text"][-1] for trace in traces if trace["name"] == "gd")
    assert float(last) == pytest.approx(4 * 0.96**1800, rel=1e-3, abs=0)
    assert "gd, below the scale" in [trace["name"] for trace in traces]
    page.evaluate("() => { Plotly.downloadImage = (picture) => (window.saved = picture) }")
    page.locator("#loss").hover()
    page.locator("#loss .modebar-btn").first.click()
    named = page.evaluate("saved.data.filter((trace) => trace.showlegend).map(({name}) => name)")
    assert sorted(named) == ["adam", "gd", "momentum"]


def test_play(open_page, tmp_path):
    (table := tmp_path / "表.csv").write_text(f"{HOSTILE},价格\n1,2\n2,5\n3,6\n5,9\n", "utf-8")
    with served("x^2") as address:
        page = open_page(address)
        page.locator("h1", has_text="f(x) = x²").wait_for(timeout=90_000)
        page.fill("#text", "(x - 2)^2 + 3y^")
        page.press("#text", "Enter")
        page.locator("#status.error").wait_for()
        page.press("#text", "2")
        page.press("#text", "Enter")
        page.locator("#conclusion", has_text="x = 2, y = 0").wait_for()
        page.click("#runners button:has-text('gd')")
        page.get_by_label("rate, as a number").fill("0.34")
        page.click("#check")
        page.locator("#verdicts p", has_text="gd: diverged").wait_for()
        page.evaluate("dispatchEvent(new Event('resize'))")
        assert "gd: diverged" in page.inner_text("#verdicts")
        page.wait_for_function("() => location.hash.includes('lr=0.34')")
        again = open_page(page.url)
        again.locator("#runners button", has_text="rate 0.34").wait_for()
        page.set_input_files("#file", table)
        page.locator("h1", has_text="Regression of 价格").wait_for(timeout=60_000)
        assert page.locator("main img, main b").count() == 0
        with page.expect_download() as download:
            page.click("#save")
        download.value.save_as(tmp_path / "saved.html")
    assert open_page(tmp_path / "saved.html").locator("#live-over").is_visible()


def checked(page):
    """Each verdict's line, by its optimizer."""
    page.click("#check")
    page.locator("#verdicts p").first.wait_for(timeout=60_000)
    return dict(line.split(": ", 1) for line in page.locator("#verdicts p").all_inner_texts())


def test_play_draws_a_saddle_and_names_runs_that_blow_up(open_page):
    with served("x^2 - y^2") as address:
        page = open_page(address)
        page.locator("#runners button").first.wait_for(timeout=90_000)
        assert page.evaluate("playground.onMap(playground.now.start)") == [1, 1]
        page.click("#runners button:has-text('gd')")
        page.get_by_label("rate, as a number").fill("0.9")
        page.locator("#runners button", has_text="rate 0.9, unbounded").wait_for()
        page.fill("#text", "x^2")
        page.press("#text", "Enter")
        page.locator("h1", has_text="f(x) = x²").wait_for()
        page.click("#runners button:has-text('gd')")
        # The loss ends at 1.38 ** 2000, which is still a number.
        page.get_by_label("rate, as a number").fill("1.19")
        page.locator("#runners button", has_text="rate 1.19, diverged").wait_for()
        assert checked(page)["gd"].startswith("diverged")

        # An answer that arrives after the rate has moved is about other runs.
        page.evaluate("() => { byId('check').click(); playground.change({ '0.lr': 0.1 }) }")
        page.locator("#status", has_text="The runs changed").wait_for()
        assert page.locator("#verdicts p").count() == 0


@pytest.mark.parametrize("model", ["", "y = a*exp(b*x)"])
def test_play_checks_the_runs_that_it_shows(open_page, tmp_path, model):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 2, 2500)
    rows = np.column_stack([x, 3 * np.exp(x / 2) + rng.normal(0, 0.3, len(x))])
    np.savetxt(table := tmp_path / "table.csv", rows, "%.5f", ",", header="x,y", comments="")
    with served(table) as address:
        page = open_page(address)
        page.locator("#live-note", has_text="1000 of the 2500 rows").wait_for(timeout=90_000)
        if model:
            page.fill("#model", model)
            page.press("#model", "Enter")
            page.locator("#starts label", has_text="a").first.wait_for()
        page.click("#live-map", position={"x": 150, "y": 90})
        page.get_by_label("epochs, as a number").fill("2")
        page.get_by_label("rate, as a number").fill("0.0002")
        page.check("#same")
        start, verdicts = page.evaluate("playground.now.start"), checked(page)
        assert (
            page.evaluate("playground.now.start") == start != page.evaluate("playground.live.start")
        )
        losses = page.evaluate(LIVE_LOSSES)
    assert len(losses) == len(verdicts) > 8
    for label, loss in losses:
        said = [float(word) for word in re.findall(r"\d+(?:\.\d+)?(?:e-?\d+)?", verdicts[label])]
        assert any(word == pytest.approx(loss, rel=6e-3) for word in said), verdicts[label]


def test_play_reads_a_mended_file_again(open_page, tmp_path):
    (table := tmp_path / "table.csv").write_text("x,y\n")
    with served("x^2") as address:
        page = open_page(address)
        page.set_input_files("#file", table)
        page.locator("#status.error").wait_for(timeout=90_000)
        # Only an empty chooser reports the same file again.
        assert page.input_value("#file") == ""
        table.write_text("x,y\n1,2\n2,5\n3,6\n")
        page.set_input_files("#file", table)
        page.locator("h1", has_text="Regression of y").wait_for(timeout=60_000)


def in_view(page, selector):
    box, view = page.locator(selector).bounding_box(), page.viewport_size
    across = box["x"] >= 0 and box["x"] + box["width"] <= view["width"]
    return across and box["y"] >= 0 and box["y"] + box["height"] <= view["height"]


def test_a_phone_shows_every_column_and_a_tap_shows_a_value(open_page, tmp_path):
    optimizers = ["gd", f"adam:label={'long_' * 14}"]
    gradrace.race("x^2 + 10y^2", optimizer=optimizers, steps=50, report=tmp_path / "race.html")
    page = open_page(tmp_path / "race.html", ["--disable-3d-apis"], **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.locator("#ranking").scroll_into_view_if_needed()
    for heading in ("rates that work", "verdict"):
        assert in_view(page, f"#ranking th:text-is('{heading}')")

    ranges = "(chart) => [chart.layout.xaxis.range, chart.layout.yaxis.range]"
    for chart in (page.locator("#rates > div"), page.locator("#paths > div")):
        chart.evaluate("(chart) => chart.scrollIntoView({ block: 'center' })")
        before, point = chart.evaluate(ranges), chart.locator(".point").first.bounding_box()
        for _ in range(2):
            page.touchscreen.tap(point["x"] + 6, point["y"] + 6)
            chart.locator(".hovertext").wait_for(timeout=5000)
        assert chart.evaluate(ranges) == before


def test_keys_turn_the_surface_follow_a_line_and_keep_the_start_on_the_map(open_page, bowl):
    page = open_page(bowl)
    surface, eye = page.locator("#surface > div"), "(chart) => chart.layout.scene.camera.eye"
    before = surface.evaluate(eye)
    surface.press("ArrowLeft")
    turned = surface.evaluate(eye)
    assert turned["x"] > before["x"] and turned["z"] == pytest.approx(before["z"])
    page.evaluate("refresh()")
    assert surface.evaluate(eye) == pytest.approx(turned)

    page.locator("#time").press("Tab")
    lines = "document.querySelector('#paths > div').data.filter((trace) => trace.meta)"
    page.locator("#paths").scroll_into_view_if_needed()
    page.wait_for_function(f"() => {lines}.filter((line) => line.opacity === 1).length === 1")

    for key in ["ArrowRight"] * 12 + ["ArrowUp"] * 25:
        page.locator("#live-map").press(key)
    corner = page.evaluate("[playground.map.chart.x.limits[1], playground.map.chart.y.limits[1]]")
    start = page.evaluate("playground.now.start")
    assert start == pytest.approx(corner, abs=2e-3) and all(np.less_equal(start, corner))


def test_the_numbers_are_of_the_clocks_step_and_a_shared_rate_stays(open_page, bowl):
    page = open_page(bowl)
    page.click("#runners button:has-text('gd')")
    assert numbers(page)["new position"][0] == pytest.approx(2 * 0.96**900, rel=1e-4, abs=0)
    assert page.inner_text("#live-clock") == "step 900 of 900"
    assert page.locator("#numbers th").first.inner_text() == "step 900"
    page.click("#first")
    assert numbers(page) == {"position": [2, 1], "gradient": [4, 20]}

    rate, rates = page.get_by_label("rate, as a number"), page.locator("#runners span")
    page.check("#same")
    rate.fill("0.007")
    page.click("#runners button:has-text('adam')")
    numbers(page)
    assert rate.input_value() == "0.007"
    assert all("rate 0.007," in text for text in rates.all_inner_texts())
    page.uncheck("#same")
    numbers(page)
    assert all("rate 0.02," in text for text in rates.all_inner_texts())


def test_the_map_zooms_out_to_a_zigzag(open_page, bowl, tmp_path):
    gradrace.race("x^2", optimizer="gd", steps=30, report=tmp_path / "race.html")
    page = open_page(tmp_path / "race.html")
    page.get_by_label("rate, as a number").fill("0.95")
    assert page.evaluate("playground.map.chart.x.limits[0]") > -0.9
    page.click("#whole-path")
    page.wait_for_function("() => playground.map.chart.x.limits[0] < -0.9")
    curve = page.evaluate("playground.map.chart.lines[0]")
    assert curve["y"] == pytest.approx(np.square(curve["x"]))

    page = open_page(bowl)
    width = np.ptp(page.evaluate("playground.map.chart.x.limits"))
    page.locator("#live-map").press("-")
    page.wait_for_function("() => location.hash.includes('bounds=')")
    page.reload()
    ground = page.evaluate("DATA.heightMaps[playground.map.chart.height_map]")
    x, y = np.meshgrid(ground["x"], ground["y"])
    assert np.ptp(x) == pytest.approx(2 * width)
    by_loss = np.ravel(ground["heights"])[(x**2 + 10 * y**2).ravel().argsort()]
    assert np.diff(by_loss).min() > -1e-3


def test_play_keeps_a_table_and_what_was_chosen(open_page, tmp_path):
    (first := tmp_path / "first.csv").write_text("x,one\n1,2\n2,5\n3,6\n")
    (second := tmp_path / "second.csv").write_text("x,two\n1,7\n2,5\n3,1\n5,0\n")
    with served(first) as address:
        page = open_page(address, **PHONE)
        page.locator("h1", has_text="Regression of one").wait_for(timeout=90_000)
        page.set_input_files("#file", second)
        page.locator("h1", has_text="Regression of two").wait_for(timeout=60_000)
        page.get_by_label("Show sgd").tap()
        page.tap("#runners button:has-text('adagrad')")
        page.get_by_label("rate, as a number").fill("0.125")
        page.wait_for_function("() => location.hash.includes('0.125')")
        page.reload()
        page.locator("h1", has_text="Regression of two").wait_for(timeout=60_000)
        with page.expect_download() as download:
            page.tap("#save")
        download.value.save_as(tmp_path / "saved.html")
        # Another tab has no copy of the table.
        other = open_page(page.url)
        other.locator("#status.error", has_text="Open second.csv again").wait_for(timeout=60_000)

        page.get_by_label("rate, as a number").fill("0")
        page.tap("#check")
        page.locator("#status.error").wait_for(timeout=60_000)
        assert page.evaluate("scrollY") > 300 and in_view(page, "#status")
    saved = open_page(tmp_path / "saved.html", ["--disable-3d-apis"])
    chosen = saved.inner_text("#runners button[aria-pressed=true]")
    assert "adagrad" in chosen and "rate 0.125," in chosen
    assert saved.locator("#entrants button[aria-pressed=false]").all_inner_texts() == ["sgd"]
    assert "gradrace race second.csv" in saved.locator("pre").last.inner_text()
