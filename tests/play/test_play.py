"""The server of `gradrace play`, and `--trace`. The page itself is in test_page.py."""

import base64
import json
import os
import tempfile
import time
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from helpers import command, served

import gradrace
from gradrace import InputError
from gradrace.base.language import speaking
from gradrace.play import worker
from gradrace.play.answers import answer
from gradrace.play.server import application
from gradrace.play.wording import for_the_page

ASK = "/ask?token=sesame"


@pytest.fixture(scope="module")
def client():
    return application({"text": "x^2"}, answer, "sesame").test_client()


def test_the_command_serves_a_page_and_verdicts():
    with served() as address:
        assert b"Race the rates" in urllib.request.urlopen(address).read()
        question = {"text": "x^2", "optimizer": ["gd:lr=0.3"], "want": "verdicts"}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            address.replace("/?", "/ask?"), json.dumps(question).encode(), headers
        )
        assert json.load(urllib.request.urlopen(request))["verdicts"][0].startswith("gd: minimum")
        taken = command("play", "--no-browser", "--port", urlsplit(address).port)
    assert (taken.returncode, "cannot listen" in taken.stderr) == (2, True)


@pytest.mark.parametrize("query", ["", "?token=", "?token=sesam", "?token=sesame0", "?token=é"])
def test_every_route_needs_the_token(client, query):
    routes = [
        (method, rule.rule)
        for rule in client.application.url_map.iter_rules()
        for method in rule.methods
    ]
    assert {("GET", "/"), ("POST", "/ask")} <= set(routes)
    for method, path in routes:
        refused = client.open(path + query, method=method, json={"text": "x^2"})
        assert refused.status_code == 403 and "sesame" not in refused.text
        allowed = client.open(f"{path}?token=sesame", method=method, json={"text": "x^2"})
        assert allowed.status_code == 200 and "sesame" not in f"{allowed.headers}{allowed.text}"
        assert "Set-Cookie" not in allowed.headers


@pytest.mark.skipif(os.name != "posix", reason="it checks a file's mode")
def test_the_token_reaches_the_browser_through_a_private_file(tmp_path):
    (table := tmp_path / "table.csv").write_text("salary,y\n1,2\n2,5\n3,6\n")
    browser, log = tmp_path / "browser", tmp_path / "arguments"
    browser.write_text(f'#!/bin/sh\necho "$@" > "{log}.part" && mv "{log}.part" "{log}"\n')
    browser.chmod(0o700)
    with served(table, browser=browser) as address:
        deadline = time.monotonic() + 30
        while not log.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        bare, token = address.split("?token=")
        assert len(token) >= 32 and token not in log.read_text()
        file = Path(urllib.request.url2pathname(urlsplit(log.read_text().strip()).path))
        assert address in file.read_text() and file.stat().st_mode & 0o077 == 0
        assert base64.b64encode(table.read_bytes()) in urllib.request.urlopen(address).read()
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(bare)
    assert not file.exists()


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.test"},
        {"Origin": "http://other.test"},
        {"Origin": "http://localhost:9"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_other_hosts_and_origins_are_refused(client, headers):
    assert client.post(ASK, json={"text": "x^2"}, headers=headers).status_code in (400, 403)
    assert client.post(ASK, json={"text": "x^2"}).status_code == 200


def test_typed_text_is_never_a_file(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("table.csv", "line"):
        (tmp_path / name).write_text("secret,y\n1,2\n2,5\n3,6\n")
    for text in ("table.csv", "*.csv", str(tmp_path), "-", "line"):
        for more in ({}, {"target": "y"}, {"formula": "y = a*b"}, {"report": "out.html"}):
            assert "secret" not in client.post(ASK, json={"text": text, **more}).text
    assert not (tmp_path / "out.html").exists()
    table = base64.b64encode((tmp_path / "table.csv").read_bytes()).decode()
    assert client.post(ASK, json={"table": table}).json["live"]["names"][0] == "secret"


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"table": "A" * 4 * 10**6}, "2 MB"),
        ({"text": "x+" * 2000 + "x"}, "2,000 characters"),
        ({"text": "x", "length": 10**9}, "10,000"),
        ({"text": "+".join(f"x{n}^2" for n in range(13))}, "12 variables"),
        ({"text": "line", "want": "verdicts", "moved": ["a"]}, "not one that the page sends"),
        ([], "not one that the page sends"),
    ],
)
def test_limits(client, question, message):
    assert message in client.post(ASK, json=question).json["error"]


def test_verdicts_are_of_the_pages_rows_and_start():
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    text = "x,y\n" + "".join(
        f"{a},{b}\n" for a, b in zip(x, x + rng.normal(size=3000), strict=True)
    )
    question = {"table": base64.b64encode(text.encode()).decode(), "length": 3}
    live = json.loads(answer(question | {"optimizer": ["gd"]}))["live"]
    *columns, targets, _ = np.transpose(live["rows"])
    features, point = np.transpose(columns), np.array([5.0, -4.0])
    assert (len(targets), live["allRows"]) == (1000, 3000)
    question |= {"want": "verdicts", "optimizer": ["gd:lr=0.1"], "moved": point.tolist()}
    (verdict,) = json.loads(answer(question))["verdicts"]
    for _ in range(3):
        point -= 0.1 * 2 * features.T @ (features @ point - targets) / 1000
    # The loss in the user's units is in proportion to the page's scaled one.
    unit = live["floor"] / (np.linalg.lstsq(features, targets)[1][0] / 1000)
    loss = unit * np.mean((features @ point - targets) ** 2)
    assert verdict.startswith(
        f"gd: slow. {loss:.3g} is not the optimum; that is {live['floor']:.3g}"
    )


def test_the_pages_rows_hold_a_rare_class():
    text = "x,kind\n" + "".join(f"{row % 97},{'ab'[row < 2]}\n" for row in range(20_000))
    question = {"table": base64.b64encode(text.encode()).decode(), "optimizer": ["gd"], "length": 1}
    rows = json.loads(answer(question))["live"]["rows"]
    assert len(rows) == 1000 and {row[2] for row in rows} == {0, 1}


def test_a_long_answer_is_stopped_and_a_grown_process_replaced(monkeypatch):
    asker = worker.Worker()
    try:
        with monkeypatch.context() as patch, pytest.raises(InputError, match="seconds"):
            patch.setattr(worker, "MOST_SECONDS", 0)
            asker.ask({"text": "digits"})
        monkeypatch.setattr(worker, "_RENEWING_BYTES", -(2**40))
        assert "live" in json.loads(asker.ask({"text": "x^2"}))
        first = asker._current
        asker._next.is_ready(wait=True)
        asker.ask({"text": "x^4"})
        assert not first._process.is_alive()
    finally:
        asker.close()


def test_a_trace_is_the_homework():
    done = command("race", "x^2", "--optimizer", "momentum", "--lr", 0.1, "--trace", 2)
    rows = [line.split() for line in done.stdout.splitlines()[-2:]]
    assert rows == [["1", "x", "1", "2", "2", "-0.2"], ["2", "x", "0.8", "1.6", "3.4", "-0.34"]]


def test_a_trace_has_the_batches_of_its_run():
    race = gradrace.race("line", optimizer="sgd", lr=0.01, epochs=2, trace=15)
    steps = race.to_dict()["trace"][0]["steps"]
    path, slopes = (np.array([step[key] for step in steps]) for key in ("position", "gradient"))
    assert path == pytest.approx(race.runs[0].path[:15])
    assert -0.01 * slopes == pytest.approx(np.diff(race.runs[0].path[:16], axis=0))
    with pytest.raises(InputError, match="--trace needs"):
        gradrace.race("line", hidden=4, trace=1)


def encoded(content):
    return base64.b64encode(content).decode()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rosenbrok", "Did you mean rosenbrock?"),
        ("double well", "Did you mean double-well?"),
        ("banana", "no built-in problem 'banana'"),
        ("log(x - 3)", "Give a “Start” inside its domain"),
    ],
)
def test_text_that_cannot_be_raced(client, text, message):
    assert message in client.post(ASK, json={"text": text}).json["error"]


def test_a_field_in_a_chinese_sentence_has_no_spaces_around_it():
    with speaking("zh"):
        assert for_the_page("请用 --start 给出 2 个值。") == "请用“起点”给出 2 个值。"


@pytest.mark.parametrize(
    "question",
    [
        {"text": "xyz"},
        {"text": "x - y"},
        {"text": "log(x - 3)^2", "start": "5"},
        {"table": encoded(b"id,x,y\nab1,1,2\nab2,2,5\nab3,3,6\nab4,5,9\n")},
        {"table": encoded("重量,价格\n1,2\n2,5\n3,6\n".encode("gbk"))},
    ],
)
def test_the_page_names_no_option(client, question):
    story = client.post(ASK, json=question | {"optimizer": ["gd"], "length": 5}).json["story"]
    assert story["background"] and "--" not in " ".join(story["background"] + story["conclusion"])


@pytest.mark.parametrize("content", [b"x\n1\n2\n", b"\x1f\x8b\x08 cut", b"PAR1 cut", b"PK\x03\x04"])
def test_an_error_names_no_option_and_no_temporary_file(client, content):
    error = client.post(ASK, json={"table": encoded(content), "file": "mine.csv"}).json["error"]
    assert "--" not in error and tempfile.gettempdir() not in error


def test_a_saved_pages_commands_name_the_users_file(client):
    question = {"table": encoded(b"x,y\n1,2\n2,5\n3,6\n"), "file": "my table.csv", "want": "page"}
    page = client.post(ASK, json=question | {"optimizer": ["gd:lr=1e-6"], "length": 5}).json["page"]
    # One command repeats the race, and the other is the advice to raise the rate.
    assert page.count("gradrace race &#39;my table.csv&#39;") == 2
