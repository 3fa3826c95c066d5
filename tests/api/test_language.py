"""`lang` words one call and its result in Chinese, and changes nothing else."""

import pickle
import re
import subprocess
import sys
import warnings

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from matplotlib.font_manager import findSystemFonts
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from rich.cells import cell_len

import gradrace
from gradrace.base.language import speaking
from gradrace.base.messages import Plural, say
from gradrace.base.wording import wrapped
from gradrace.cli.main import main
from gradrace.facts.fact import paragraph
from gradrace.kernels.threads import Workers

RACE = {"optimizer": ["gd", "adam"], "steps": 200, "start": [1, 2]}
FORMULA = "x^2 + 10y^2"
HAN = re.compile("[\u4e00-\u9fff]")


def english_words(text, *names):
    """The Latin words of a text, but for flags and these names."""
    return set(re.findall(r"(?<![\w-])[A-Za-z]{3,}", text, re.ASCII)) - set(names)


def without_sentences(value):
    """A JSON document with a mark in place of each worded text."""
    if isinstance(value, dict):
        worded = "reason", "notes", "warnings", "why_no_errors", "changes", "command"
        return {k: "..." if k in worded else without_sentences(v) for k, v in value.items()}
    return list(map(without_sentences, value)) if isinstance(value, list) else value


def warnings_of(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return caught


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    area, district = rng.uniform(40, 140, 80), rng.choice(["东", "西"], 80)
    price = 3 * area + 20 * (district == "东") + rng.normal(0, 10, 80)
    return pl.DataFrame({"面积": area, "城区": district, "价格": price})


def test_a_result_keeps_its_language_and_the_next_call_is_english():
    chinese, english = gradrace.race(FORMULA, lang="zh", **RACE), gradrace.race(FORMULA, **RACE)
    assert not HAN.search(str(english))
    for race in (chinese, pickle.loads(pickle.dumps(chinese))):
        assert not english_words(str(race), "adam", "beta", "gradrace", "race")
        assert HAN.search(race.winner.reason)
    assert without_sentences(chinese.to_dict()) == without_sentences(english.to_dict())


def test_a_tables_columns_line_up():
    text = str(gradrace.race(FORMULA, lang="zh", **RACE))
    (table,) = [part.splitlines() for part in text.split("\n\n") if part.startswith("#")]
    assert len({cell_len(line.rpartition("  ")[0]) for line in table}) == 1


def test_a_fit_is_chinese_and_its_numbers_and_names_are_the_same(frame, tmp_path):
    page = tmp_path / "fit.html"
    chinese, english = gradrace.fit(frame, lang="zh", report=page), gradrace.fit(frame)
    assert not english_words(str(chinese), "squared", "RMSE")
    assert max(map(cell_len, str(chinese).splitlines())) <= 80
    assert without_sentences(chinese.to_dict()) == without_sentences(english.to_dict())
    assert '<html lang="zh">' in page.read_text("utf-8")


def test_predictions_warn_in_the_models_language_or_the_calls(frame):
    new = pl.DataFrame({"面积": [90.0], "城区": ["南"]})
    chinese, english = gradrace.fit(frame, lang="zh"), gradrace.fit(frame)
    with pytest.warns(UserWarning, match="未见过的类别") as caught:
        chinese.predict(new)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="未见过的类别"):
        for _ in english.predict_frames(new, lang="zh"):
            assert say("loss") == "loss"
    with pytest.warns(UserWarning, match="unseen categories"):
        english.predict(new)


def test_the_variable_sets_the_default_and_the_keyword_overrides_it(monkeypatch):
    monkeypatch.setenv("GRADRACE_LANG", "zh_CN.UTF-8")
    with pytest.raises(gradrace.InputError, match="这个括号没有闭合"):
        gradrace.race("(x + 1")
    with pytest.raises(gradrace.InputError, match="never closed"):
        gradrace.race("(x + 1", lang="en")
    monkeypatch.setenv("GRADRACE_LANG", "chinese")
    with pytest.raises(gradrace.InputError, match="GRADRACE_LANG takes en or zh"):
        gradrace.race("x^2")


def test_a_checkpoint_serves_either_language(tmp_path):
    options = RACE | {"checkpoint": tmp_path / "race.ckpt"}
    first = gradrace.race(FORMULA, **options)
    assert gradrace.race(FORMULA, lang="zh", **options).winner.loss == first.winner.loss


def test_a_worker_thread_speaks_its_callers_language():
    workers = Workers(1)
    with speaking("zh"):
        assert workers.submit(lambda: say("loss")).result() == "损失"
    assert workers.submit(lambda: say("loss")).result() == "loss"


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["fit", "none.csv", "--lang", "zh"], "错误：找不到文件：none.csv"),
        (["predict", "none.model", "none.csv", "--lang=zh"], "错误：找不到模型文件"),
        (
            ["race", "x^2", "--stpes", "5", "--lang", "zh"],
            "错误：没有 --stpes 这个选项。你是想写 --steps",
        ),
        (["fit", "--lang", "zh"], "错误：data 缺失或无效。"),
        (["race", "x^2", "--lang", "fr"], "error: --lang takes en or zh, not 'fr'."),
    ],
)
def test_the_commands_errors(args, expected, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gradrace", *args])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert capsys.readouterr().err.startswith(expected)


def test_lists_counts_and_spaces_read_as_chinese():
    rows = "Dropped {rows:# rows} with a blank in {columns:quoted}."
    saddles = Plural("count", "1 saddle", "{count} saddles")
    with speaking("zh"):
        dropped = say(rows, rows=2000, columns=["房屋 面积", "b"])
        assert dropped == "已去掉“房屋 面积”、“b”中有空值的 2,000 行。"
        assert [say(saddles, count=count) for count in (1, 2)] == ["1 个鞍点", "2 个鞍点"]
        titles = [say("Regression of {target}", target=name) for name in ("y", "价格")]
        assert titles == ["y 的回归", "价格的回归"]
        assert paragraph(["一。", "加上 --l2 0", "二。"]) == "一。加上 --l2 0 二。"
        assert say("No entry has {names:and}.", names="ab") == "No entry has a and b."


@pytest.mark.parametrize("width", range(16, 40))
def test_chinese_lines_are_full_and_break_at_no_mark_or_flag(width):
    text = "学习率作用于“标准化”后的数据（可用 --no-scale 关闭）；结果采用原始单位，损失 1e-5。"
    with speaking("zh"):
        lines = wrapped(text, "", width)
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert all(width - len(" --no-scale") < cell_len(line) <= width for line in lines[:-1])
    assert not any(line[0] in "，。；）”" or line[-1] in "（“" for line in lines)
    assert any("--no-scale" in line for line in lines)


@pytest.mark.parametrize("view", ["paths", "surface", "rates", "step"])
def test_a_chinese_figure_has_a_font_for_every_letter(view):
    if not any(FT2Font(path).get_char_index(ord("起")) for path in findSystemFonts()):
        pytest.skip("needs a Chinese font")
    race = gradrace.race(FORMULA, lang="zh", **RACE)
    figure = Figure()
    race.plot(view, figure.add_subplot(projection="3d" if view == "surface" else None))
    assert HAN.search("".join(text.get_text() for text in figure.findobj(Text)))
    assert not warnings_of(figure.draw_without_rendering)


def test_english_reads_no_catalogue():
    code = "import sys, gradrace.base.messages as m; m.say('loss'); print('polib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
