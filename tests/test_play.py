"""The server of `gradrace play`, and `--trace`. The page itself is in test_page.py."""

import base64
import json
import urllib.request

import numpy as np
import pytest
from helpers import command, served

import gradrace
from gradrace import InputError
from gradrace.play import worker
from gradrace.play.answers import answer
from gradrace.play.server import application


@pytest.fixture(scope="module")
def client():
    return application({"text": "x^2"}, answer).test_client()


def test_the_command_serves_a_page_and_verdicts():
    with served() as address:
        assert b"Race the rates" in urllib.request.urlopen(address).read()
        question = {"text": "x^2", "optimizer": ["gd:lr=0.3"], "want": "verdicts"}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{address}ask", json.dumps(question).encode(), headers)
        assert json.load(urllib.request.urlopen(request))["verdicts"][0].startswith("gd: minimum")
        taken = command("play", "--no-browser", "--port", address.strip("/").rpartition(":")[2])
    assert (taken.returncode, "cannot listen" in taken.stderr) == (2, True)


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
    assert client.post("/ask", json={"text": "x^2"}, headers=headers).status_code in (400, 403)
    assert client.post("/ask", json={"text": "x^2"}).status_code == 200


def test_typed_text_is_never_a_file(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("table.csv", "line"):
        (tmp_path / name).write_text("secret,y\n1,2\n2,5\n3,6\n")
    for text in ("table.csv", "*.csv", str(tmp_path), "-", "line"):
        for more in ({}, {"target": "y"}, {"formula": "y = a*b"}, {"report": "out.html"}):
            assert "secret" not in client.post("/ask", json={"text": text, **more}).text
    assert not (tmp_path / "out.html").exists()
    table = base64.b64encode((tmp_path / "table.csv").read_bytes()).decode()
    assert client.post("/ask", json={"table": table}).json["live"]["names"][0] == "secret"


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"table": "A" * 4 * 10**6}, "2 MB"),
        ({"text": "x+" * 2000 + "x"}, "2,000 characters"),
        ({"text": "x", "length": 10**9}, "10,000"),
        ({"text": "+".join(f"x{n}^2" for n in range(13))}, "12 variables"),
        ([], "not one that the page sends"),
    ],
)
def test_limits(client, question, message):
    assert message in client.post("/ask", json=question).json["error"]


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
