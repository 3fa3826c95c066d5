"""The lesson's texts agree with each other, and what each chapter says is true."""

import re
import subprocess
import sys
from functools import cache
from importlib.resources import files
from xml.etree import ElementTree

import numpy as np
import pytest
from pytest import approx

from gradrace.base.language import LANGUAGES, speaking
from gradrace.lesson import chapters
from gradrace.lesson.mathml import with_mathml
from gradrace.lesson.page import page
from gradrace.lesson.scenes import Runner

PLACEHOLDER, FORMULA = r"\{\{ (.*?) \}\}", r"\$\$.+?\$\$|\$.+?\$"


@cache
def chapter(name):
    return getattr(chapters, name)()


def source(language):
    return (files("gradrace.lesson") / "assets" / f"{language}.html").read_text("utf-8")


def texts(language):
    return dict(re.findall(r"\{% macro (\w+)\(n\) %\}(.*?)\{% endmacro", source(language), re.S))


def test_both_languages_have_the_same_chapters_numbers_formulas_and_words():
    english, chinese = texts("en"), texts("zh")
    assert list(english) == list(chinese) == [make.__name__ for make in chapters.CHAPTERS]
    assert len(english) == 10
    for name in english:
        for pattern in (PLACEHOLDER, r"\$\$.+?\$\$", r"<[a-z]+"):
            found = [sorted(re.findall(pattern, text[name])) for text in (english, chinese)]
            assert found[0] == found[1], name
    keys = [re.findall(r'"([\w-]+)":|\{(\w\w+)\}', source(code)) for code in LANGUAGES]
    assert keys[0] == keys[1]


@pytest.mark.parametrize("language", LANGUAGES)
def test_each_chapter_has_its_parts_and_no_typed_number(language):
    for name, text in texts(language).items():
        for part in ("$$", "<figure>", 'class="exercise"', "call answer()"):
            assert part in text, (name, part)
        typed = re.sub(PLACEHOLDER, " ", text)
        assert not re.search(r"\d", re.sub(FORMULA, " ", typed)), name
        # Formulas need no other constants than these.
        assert set(re.findall(r"\d[\d.]*", typed)) <= {"0", "1", "2"}, name
        assert set(re.findall(r"\bn\.(\w+)", text)) == set(chapter(name).numbers), name


def test_the_page_is_small_offline_and_well_typeset():
    with speaking("zh"):
        html = page()
    assert len(html.encode()) < 3e6
    assert '<html lang="zh-CN"' in html and '<article id="en" lang="en" hidden>' in html
    assert not re.search(r"https?:|\bsrc=", html)
    text = html[html.index("<main>") : html.index("</main>")]
    assert not re.search(r"[$\\{}]|\b(nan|inf|None)\b", text)
    for formula in re.findall(r"<math.*?</math>", text):
        ElementTree.fromstring(formula)


def test_mathml():
    assert with_mathml(r"$$\frac{g_t^2}{\sqrt{s}} - 0.5 \\ -x &lt; 1$$") == (
        '<div class="formula"><math displaystyle="true"><mrow><mfrac>'
        "<mrow><msubsup><mi>g</mi><mi>t</mi><mn>2</mn></msubsup></mrow>"
        "<mrow><msqrt><mrow><mi>s</mi></mrow></msqrt></mrow></mfrac><mo>−</mo><mn>0.5</mn></mrow>"
        '</math><math displaystyle="true"><mrow><mo form="prefix">−</mo><mi>x</mi><mo>&lt;</mo>'
        "<mn>1</mn></mrow></math></div>"
    )
    with pytest.raises(ValueError, match="unknown command"):
        with_mathml(r"$\alpha$")


@pytest.mark.slow
def test_the_command(tmp_path, monkeypatch):
    def lesson(*args):
        command = [sys.executable, "-m", "gradrace", "lesson", *args]
        return subprocess.run(command, cwd=tmp_path, capture_output=True)

    monkeypatch.setenv("GRADRACE_LANG", "zh")
    assert lesson().returncode == lesson("-o", "english.html", "--lang", "en").returncode == 0
    assert '<html lang="zh-CN"' in (tmp_path / "lesson.html").read_text("utf-8")
    assert '<html lang="en"' in (tmp_path / "english.html").read_text("utf-8")
    for bad in (["-o", "notes.pdf"], ["-o", "no/such.html"], ["--lang", "fr"]):
        refused = lesson(*bad)
        assert refused.returncode == 2 and b"Traceback" not in refused.stderr
    assert len(list(tmp_path.iterdir())) == 2


def test_only_the_chapter_on_batches_gives_one_optimizer_more_steps_than_another():
    for make in set(chapters.CHAPTERS) - {chapters.batches}:
        for scene in chapter(make.__name__).scenes.values():
            rules = [run for run in scene.tracks.values() if run.record.setup.rule]
            assert {len(run.moves) for run in rules} == {scene.length}


def test_each_step_is_at_right_angles_to_its_contour():
    n = chapter("gradient").numbers
    points, steps = n["points"][:-1], np.diff(n["points"], axis=0)
    # The ellipse x² + 3y² = c has the tangent (−3y, x).
    tangents = np.column_stack([-3 * points[:, 1], points[:, 0]])
    assert (steps * tangents).sum(axis=1) == approx(0, abs=1e-12)
    assert n["losses"][1] < n["losses"][0]
    assert np.linalg.norm(steps[1]) < np.linalg.norm(steps[0])


def test_the_four_rates_do_what_they_are_called():
    (scene,), n = chapter("rate").scenes.values(), chapter("rate").numbers
    for name, rate in n["rates"].items():
        assert n["ends"][name] == approx(n["start"] * (1 - 2 * rate) ** n["steps"])
    assert n["ends"]["good"] < 1e-3 < n["ends"]["large"] < n["start"] / 2 < n["ends"]["small"]
    large = scene.tracks["large"].path[:, 0]
    assert (large[1:] * large[:-1] < 0).all()
    assert (np.diff(scene.tracks["diverging"].losses) > 0).all()
    assert scene.train(Runner("gd", n["perfect"])).path[1] == 0
    assert (abs(scene.train(Runner("gd", n["limit"])).path) == n["start"]).all()


def test_the_line_is_found_quickly_and_then_slowly():
    (scene,), n = chapter("line").scenes.values(), chapter("line").numbers
    assert n["best"] == approx([3, 1]) and n["end"] == approx([3, 1], abs=0.01)
    losses = scene.tracks["gd"].losses
    assert losses[n["early"]] < losses[0] / 1000 and n["after_early"][1] < 0.6
    design = np.column_stack([scene.source.x, np.ones(n["rows"])])
    assert n["ratio"] == approx(np.linalg.cond(design) ** 2)
    assert n["first_gradient"] == approx(-2 * design.T @ scene.source.y / n["rows"])
    assert scene.train(Runner("gd", 0.99 * n["limit"])).losses[-1] < 1e-6
    assert scene.train(Runner("gd", 1.01 * n["limit"])).losses[-1] > losses[0]


def test_small_batches_start_faster_and_decay_ends_their_noise():
    n = chapter("batches").numbers
    assert n["first"]["sgd"] < n["first"]["mbgd"] < n["first"]["batch"]
    assert n["last"]["decaying"] < n["last"]["sgd"] / 100
    assert [n["updates"][name] for name in ("batch", "mbgd", "sgd")] == [1, 5, 40]


def test_momentum_beats_gd_at_the_same_rate_and_at_any_other():
    scenes, n = chapter("momentum")
    assert n["same"]["momentum"] < n["same"]["gd"] / 4
    assert n["best"]["nesterov"] < n["best"]["momentum"] < n["best"]["gd"] / 2
    # Gradient descent has a closed form here, and no rate would have served it much better.
    rates, steps = np.linspace(0, 0.02, 2000)[:, None], np.arange(200)
    losses = 25 * (1 - 2 * rates) ** (2 * steps) + 50 * (1 - 100 * rates) ** (2 * steps)
    assert n["best"]["gd"] <= 1.1 * (losses >= 75 * n["share"]).sum(axis=1).min()
    zigzag = scenes["best_rates"].tracks["gd"].path[:10, 1]
    assert (zigzag[1:] * zigzag[:-1] < 0).all()


@pytest.mark.parametrize("name", ["momentum", "nesterov"])
def test_the_other_textbook_form_of_momentum_takes_the_same_steps(name):
    scenes, n = chapter("momentum")
    run = scenes["arrows"].tracks[name]
    point, velocity = run.path[0], np.zeros(2)
    for expected in run.path[1:]:
        taken_at = point - n["gamma"] * velocity if name == "nesterov" else point
        velocity = n["gamma"] * velocity + run.rate * taken_at * [2, 6]
        point = point - velocity
        assert point == approx(expected)


def test_adagrad_learns_the_rare_feature_and_stalls():
    scenes, n = chapter("adagrad")
    assert n["learnt"]["adagrad"] == approx(n["weight"], abs=0.005)
    # No stable rate takes gradient descent even halfway.
    fastest = Runner("gd", 2 / scenes["rare"].landmarks[0].curvatures[-1])
    assert max(n["learnt"]["gd"], scenes["rare"].train(fastest).path[-1, 0]) < n["weight"] / 2
    assert n["first_move"] == approx(n["rate"])
    assert n["last_move"] < n["rate"] / np.sqrt(n["stall_steps"])
    assert np.linalg.norm(n["end"]) > np.linalg.norm(n["start"]) / 2
    assert scenes["stall"].train(Runner("adagrad", 2.0)).losses[-1] < 1e-6


def test_forgetting_ends_the_stall_and_the_correction_tames_the_start():
    scenes, n = chapter("adam")
    for name in ("rmsprop", "adadelta", "adam"):
        assert n["ends"][name] < n["ends"]["adagrad"] / 1000
    rmsprop = scenes["forget"].tracks["rmsprop"]
    assert rmsprop.moves[np.argmax(rmsprop.losses < 1e-6) :].max() > n["rate"]
    assert [n["first"]["adam"], n["longest"]["adam"]] == approx([n["rate"]] * 2)
    too_long = (1 - n["beta1"]) / np.sqrt(1 - n["beta2"])
    assert n["first"]["uncorrected"] == approx(n["rate"] * too_long)
    assert n["longest"]["uncorrected"] > 5 * n["rate"]


def test_momentum_leaves_the_saddle_sooner_and_may_clear_the_hump():
    scenes, n = chapter("saddles")
    hessian = [[2, 100], [100, 20]]
    assert n["saddle"] == approx(np.linalg.solve(hessian, [2, -20]))
    assert n["curvatures"] == approx(np.linalg.eigvalsh(hessian)) and scenes["saddle"].floor is None
    assert n["downhill"] == approx([-89, -22, 0], abs=1e-9)
    gd, momentum = scenes["saddle"].tracks.values()
    assert gd.rate == momentum.rate and n["escape"]["momentum"] < 0.6 * n["escape"]["gd"]
    assert gd.moves.min() < gd.moves[0] / 5

    wells = scenes["wells"]
    gd, momentum = wells.tracks.values()
    assert gd.path[-1] == approx(n["shallow"], abs=0.005)
    assert momentum.path[-1] == approx(n["deep"], abs=0.005) and momentum.losses[-1] < gd.losses[-1]
    damped = wells.train(Runner("momentum:gamma=0.5", momentum.rate))
    assert damped.path[-1] == approx(n["shallow"], abs=0.005)


def test_a_flat_curve_is_far_from_the_optimum_until_it_is_cured():
    scenes, n = chapter("scaling")
    table = scenes["unscaled"].source
    (_, intercept), (residual,), *_ = np.polyfit(table.x, table.y, 1, full=True)
    assert (n["best_intercept"], n["floor"]) == approx((intercept, residual / len(table.x)))
    assert n["end_loss"] == approx(n["settled_loss"], rel=0.001) and n["end_loss"] > 50 * n["floor"]
    assert n["scaled_loss"] == approx(n["floor"], rel=0.02)
    assert n["newton_loss"] == approx(n["floor"])
    flattest, steepest = scenes["scaled"].landmarks[0].curvatures
    assert flattest == approx(steepest)
    for share in (0.9, 1.1):
        assert scenes["unscaled"].train(Runner("gd", share * n["limit"])).losses[-1] > 500


def test_no_optimizer_wins_every_free_race_and_adaptive_ones_cross_the_plateau():
    scenes, n = chapter("free_race")
    winners = set()
    for scene in scenes.values():
        losses = {name: run.losses[-1] for name, run in scene.tracks.items()}
        winners.add(min(losses, key=losses.get))
        assert min(losses.values()) >= scene.floor - 1e-12
        assert all(n["rates"][0] < run.rate < n["rates"][-1] for run in scene.tracks.values())
    assert len(winners) > 2
    for name in ("gd", "momentum", "adagrad", "rmsprop", "adam"):
        loss = scenes["plateau"].train(Runner(name, 0.3)).losses[-1]
        assert loss > 0.99 if name in ("gd", "momentum") else loss < 0.1
