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
