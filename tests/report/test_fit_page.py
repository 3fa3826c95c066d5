"""A fit's page, read as a browser would parse it."""

import re
from html.parser import HTMLParser

import numpy as np
import polars as pl
import pytest

import gradrace

HOSTILE = "</svg><img src=x onerror=alert(1)><b>$x$"
RNG = np.random.default_rng(0)
A, B, NOISE = RNG.normal(size=(3, 1500))
TABLE = pl.DataFrame({HOSTILE: A, "kind": np.where(B > 0.5, HOSTILE, "plain")})


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), {}
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "section":
            self.text[dict(attributes).get("id")] = ""

    def handle_data(self, data):
        if self.text:
            self.text[next(reversed(self.text))] += data


def page_of(tmp_path, y, table=TABLE, **options):
    model = gradrace.fit(table.with_columns(y=y), report=tmp_path / "a.html", **options)
    assert (tmp_path / "a.html").stat().st_size < 400_000
    page = Page(tmp_path / "a.html")
    assert not page.tags & {"script", "img"} and HOSTILE in page.text["importance"]
    return model, page.text


def test_a_leak_comes_straight_after_the_score(tmp_path):
    _, text = page_of(tmp_path, A > 0, TABLE.with_columns(leak=(A > 0) * 1.0))
    assert list(text)[:-1] == [
        *("conclusion", "warnings", "importance", "effects", "errors", "thresholds"),
        *("coefficients", "making"),
    ]
    assert "100% of rows" in text["conclusion"] and "leak" in text["warnings"]


def test_the_first_sentence_and_the_row_counts_are_true(tmp_path):
    y = 50 * A + 20 * (B > 0.5) + 10 * NOISE
    model, text = page_of(tmp_path, y, validation=0)
    miss = float(re.search(r"by ([\d.]+) on average", text["conclusion"])[1])
    assert miss == pytest.approx(np.abs(model.predict(TABLE) - y).mean(), rel=0.005)
    assert "None were held out" in text["conclusion"] and "warnings" not in text
    assert "On 1,000 of the 1,500 training rows" in text["errors"]
    assert f"{model.contrasts[f'kind={HOSTILE}']['value']:.6g}" in text["coefficients"]


def test_every_class_has_its_coefficients(tmp_path):
    labels = np.array([f"class{code}" for code in range(8)])
    y = labels[np.digitize(A + B + NOISE, np.linspace(-2, 2, 7))]
    model, text = page_of(tmp_path, y, l2=0)
    for label in labels:
        assert f"{model.coef[label][HOSTILE]:.6g}" in text["coefficients"]
    assert "other classes" in text["effects"] and "against class0" in text["coefficients"]


def test_a_date_shows_the_cycles_that_matter_and_a_long_tail_its_decades(tmp_path):
    days = pl.Series(np.datetime64("2022-01-01") + np.arange(len(A)))
    income = np.exp(1.5 * B) * 1e4
    y = 5 * (days.dt.weekday() // 6) + A + income / 1e5
    _, text = page_of(tmp_path, y, TABLE.drop("kind").with_columns(day=days, income=income))
    assert "day, by weekday" in text["effects"] and "Saturday" in text["effects"]
    assert "by month" not in text["effects"]
    assert {"1,000", "10,000", "100,000"} <= set(text["effects"].split())
    assert re.search(r"relies most on 'day', '.+' and 'income'\.", text["importance"])
    assert text["conclusion"].index("had not seen") < text["conclusion"].index("Always guessing")


def test_a_blank_is_marked_for_every_class(tmp_path):
    table = TABLE.drop("kind").with_columns(b=np.where(B > 0.5, np.nan, NOISE))[:400]
    y = np.where(B > 0.5, "gone", np.where(A + NOISE > 0, "high", "low"))[:400]
    _, text = page_of(tmp_path, y, table, model="best", budget=1)
    assert text["effects"].count("(blank)") == 1


@pytest.mark.parametrize("options", [{}, {"l2": 0}])
def test_a_reference_that_separates_gets_advice_that_works(options):
    levels = np.array(["a"] * 800 + ["b"] * 697 + ["rare"] * 3)
    table = pl.DataFrame({"c": levels, "x": A, "y": (A + 2 * NOISE > 0) | (levels == "rare")})
    text = " ".join(str(gradrace.fit(table, reference="c=rare", **options)).split())
    advised = gradrace.fit(table, reference=re.search(r"--reference (\S+)", text)[1], **options)
    assert text.count("×") == 1
    assert advised.contrasts["c=b"]["error"] > 0 and "--reference" not in str(advised)
