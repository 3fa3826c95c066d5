"""The lesson in a real browser."""

import numpy as np
import pytest
from browser_helpers import PHONE
from pytest import approx

from gradrace.base.language import speaking
from gradrace.lesson.chapters import CHAPTERS
from gradrace.lesson.page import page as lesson_page

pytestmark = pytest.mark.slow

PATHS = """([chapter, scene]) => {
    figures[chapter].load(scene);
    const { runs } = figures[chapter];
    return Object.fromEntries(runs.map((run) => [run.name, [run.path, run.losses]]));
}"""
# Drives each scene of each figure to both ends of its sliders, and returns what went wrong.
EXTREMES = """() => Object.values(figures).flatMap((figure) => Object.keys(figure.scenes)
  .filter((name) => {
    figure.load(name);
    figure.show();
    return ["min", "max"].some((end) => {
        for (const slider of figure.host.querySelectorAll("[type=range]")) {
            slider.value = slider[end];
            slider.dispatchEvent(new Event("input"));
        }
        figure.drawPanels();
        const isTooWide = figure.host.scrollWidth > figure.host.clientWidth;
        return isTooWide || /undefined|NaN|Infinity/.test(figure.host.innerText);
    });
}))"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("lesson") / "lesson.html"
    with speaking("en"):
        path.write_text(lesson_page(), "utf-8")
    return path


@pytest.fixture
def open_lesson(file, open_page):
    return lambda place="", **device: open_page(file.as_uri() + place, **device)


def test_the_pages_paths_are_pythons(open_lesson):
    page = open_lesson()
    for make in CHAPTERS:
        for name, scene in make().scenes.items():
            runs = page.evaluate(PATHS, [make.__name__, name])
            assert list(runs) == list(scene.tracks)
            for runner, track in scene.tracks.items():
                path, losses = map(np.array, runs[runner])
                assert path.shape == track.path.shape
                # At the edge of stability, a run magnifies each difference in rounding.
                steps = 30 if make.__name__ == "free_race" else None
                assert path[:steps] == approx(track.path[:steps], abs=1e-7), (name, runner)
                assert losses[:steps] == approx(track.losses[:steps], abs=1e-7), (name, runner)


def test_the_keyboard(open_lesson):
    page = open_lesson()
    figure = page.locator("#en-gradient figure")
    figure.locator("canvas[tabindex]").focus()
    page.keyboard.press("ArrowLeft")
    x, y = page.evaluate("figures.gradient.start")
    assert x < 2 and y == 1
    for _ in range(15):
        page.keyboard.press("ArrowUp")
    plot = page.evaluate(
        "(({ x, y, width, height }) => ({ x, y, width, height }))(figures.gradient.panels[0].plot)"
    )
    assert page.evaluate("figures.gradient.start[1]") == plot["y"][1]
    # Right angles look right only on equal axes.
    assert np.ptp(plot["x"]) / plot["width"] == approx(np.ptp(plot["y"]) / plot["height"])

    for key in ("Tab", "Tab", "End"):
        page.keyboard.press(key)
    assert "step 12" in figure.inner_text()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    assert "step 1\n" in figure.inner_text() and "loss 3.04" in figure.inner_text()
    for key in ("Tab", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    assert page.evaluate("[...figures.gradient.rates.values()]")[0] > 0.1

    answer = page.locator("#en-gradient details p")
    assert not answer.is_visible()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    assert "(1.28,\N{NO-BREAK SPACE}0.16)" in answer.inner_text()


def test_touch_and_the_switch_of_language(open_lesson):
    page = open_lesson("#en-momentum", **PHONE)
    page.locator("#en-momentum .scenes button").nth(1).tap()
    page.locator("#en-momentum canvas[tabindex]").tap(position={"x": 300, "y": 60})
    start = page.evaluate("figures.momentum.start")
    assert start[0] > 0 and start[1] > 0
    page.locator("#en-momentum .play").tap()
    page.wait_for_function("() => figures.momentum.tick > 41")
    page.locator("#en-momentum .play").tap()

    page.get_by_role("button", name="中文").tap()
    figure = page.locator("#zh-momentum figure")
    assert page.title() == "一步一步学梯度下降" and not page.locator("#en").is_visible()
    assert figure.locator("[aria-pressed=true]").inner_text() == "各取最佳学习率"
    assert page.evaluate("figures.momentum.start") == start
    assert -400 < figure.bounding_box()["y"] < 800
    page.reload()
    assert page.locator("#zh").is_visible()


def test_the_narrow_parabolas_have_a_scale(open_lesson):
    page = open_lesson("#en-rate", **PHONE)
    written = page.evaluate("""() => {
        const texts = [];
        figures.rate.panels[0].canvas.getContext("2d").fillText = (text) => texts.push(text);
        figures.rate.drawPanels();
        return texts;
    }""")
    assert written[: written.index("x")] == ["−2", "0", "2"]


@pytest.mark.parametrize("place", ["#en", "#zh"])
def test_every_scene_fits_a_phone_and_survives_its_sliders(open_lesson, place):
    page = open_lesson(place, **PHONE)
    assert page.evaluate(EXTREMES) == []
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
