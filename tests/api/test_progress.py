"""The progress line on standard error."""

import io
import re
import sys
from types import SimpleNamespace

import pytest

import gradrace
from gradrace.api import progress
from gradrace.options import Options


@pytest.mark.parametrize(("is_terminal", "logs"), [(True, False), (False, True), (False, False)])
def test_progress_is_quiet_at_first_and_a_file_gets_few_lines(is_terminal, logs, monkeypatch):
    stream, clock = io.StringIO(), SimpleNamespace(monotonic=lambda: 0.0)
    stream.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "time", clock)
    with progress.watching(Options.of("race", {})) if logs else progress.progress_line() as show:
        assert bool(show) == (is_terminal or logs)
        for second in range(200 if show else 0):
            clock.monotonic = lambda now=second + 0.5: now
            show(0, second / 200)
            assert second or not stream.getvalue()
            assert sys.stderr is stream
    if logs:
        # After 2.5, 5.5, 11.5, 23.5, 47.5, 95.5 and 155.5 seconds.
        assert len(stream.getvalue().splitlines()) == 7 and "\x1b" not in stream.getvalue()
    assert ("racing" in stream.getvalue()) == (is_terminal or logs)


def test_a_built_in_networks_race_names_its_leader(monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stderr", stream)
    for name in ("_QUIET_SECONDS", "_REDRAW_SECONDS"):
        monkeypatch.setattr(progress, name, 0)
    winner = gradrace.race("diabetes", hidden=8, optimizer=["adamw", "nesterov"], epochs=10).winner
    shown = re.findall(r"leader (\S+) at (\S+), held-out loss ([\d.e-]+)", stream.getvalue())
    label, rate, loss = shown[-1]
    assert (label, float(rate)) == (winner.label, winner.lr)
    assert float(loss) == pytest.approx(winner.validation_loss, rel=1e-3)
