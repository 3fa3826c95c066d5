"""What a PyTorch race tells while it runs: its progress line, `on_check` and `log_dir`."""

import io
import pickle
import re
import sys
import threading
from collections import defaultdict
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import gradrace.torch  # noqa: E402
from gradrace import InputError  # noqa: E402
from gradrace.api import progress  # noqa: E402
from gradrace.torch.race.trainer import TorchTrainer  # noqa: E402

X = torch.randn(160, 3, generator=torch.Generator().manual_seed(0))
Y = (X.sum(1) > 0).long()
BATCHES = list(zip(X.split(16), Y.split(16), strict=True))


def race(**keywords):
    keywords = {"optimizer": ["adamw", "sgd"], "steps": 20, "budget": 4} | keywords
    make_model = partial(nn.Linear, 3, 2)
    loss_fn = nn.CrossEntropyLoss()
    return gradrace.torch.race(make_model, loss_fn, BATCHES[:6], BATCHES[6:], **keywords)


@pytest.mark.parametrize(("room", "seeds"), [(99, 1), (99, 2), (1, 1)])
def test_on_check_gets_each_check_of_each_run_once(room, seeds, monkeypatch):
    # With room for only one, runs that survive a cut begin again, and repeat their first checks.
    monkeypatch.setattr(TorchTrainer, "room", lambda *_: room)
    by_name, lock = defaultdict(list), threading.Lock()

    def note(check):
        with lock:
            by_name[check.name].append(check)

    result = race(on_check=note, seeds=seeds, budget=4 * seeds)
    assert len(by_name) == len(result.runs)
    for run in result.runs:
        wanted = run.label, run.lr, run.seed, run.settings
        (checks,) = (
            checks
            for checks in by_name.values()
            if (checks[0].label, checks[0].lr, checks[0].seed, checks[0].settings) == wanted
        )
        assert [check.step for check in checks] == run.history_steps[1:].tolist()
        assert [check.loss for check in checks] == run.losses[1:].tolist()
        assert [check.validation_loss for check in checks] == run.validation_losses.tolist()
    pattern = r"<Check \S+ lr=\S+ (seed=\d )?step=\d+ loss=\S+ validation_loss=\S+ accuracy=\S+>"
    assert re.fullmatch(pattern, str(checks[0]))
    assert pickle.loads(pickle.dumps(result)).winner.lr == result.winner.lr


def test_an_error_in_on_check_reaches_the_user_and_an_interrupt_ends_the_race():
    def raising(error, check):
        if check.step >= 10:
            raise error

    with pytest.raises(ZeroDivisionError):
        race(on_check=partial(raising, ZeroDivisionError))
    assert race(on_check=partial(raising, KeyboardInterrupt)).winner.steps == 10
    with pytest.raises(InputError, match="on_check must be a function"):
        race(on_check=True)


def test_a_checkpoint_goes_on_with_another_logger_and_repeats_the_checks(tmp_path):
    first, again = [], []
    for checks in (first, again):
        race(checkpoint=tmp_path / "saved", on_check=lambda check, to=checks: to.append(check))
    assert first and sorted(map(repr, first)) == sorted(map(repr, again))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_names_the_leader_and_its_held_out_loss(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys, "stderr", stream)
    for name in ("_QUIET_SECONDS", "_REDRAW_SECONDS", "_FIRST_LOGGED", "_LONGEST_GAP"):
        monkeypatch.setattr(progress, name, 0)
    winner = race(optimizer={"[red]a": "adamw", "[red]b": "sgd"}).winner
    shown = re.findall(r"leader (\S+) at (\S+), held-out loss ([\d.e-]+)", stream.getvalue())
    label, rate, loss = shown[-1]
    assert (label, float(rate)) == (winner.label, winner.lr)
    assert float(loss) == pytest.approx(winner.validation_loss, rel=1e-3)


@pytest.mark.slow
def test_log_dir_has_one_tensorboard_run_for_each_run(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    optimizers = {"../../up: a\\b": "adamw:lr=0.1", "名" * 200: "sgd:lr=0.1"}
    threads = threading.active_count()
    for _ in range(2):
        result = race(optimizer=optimizers, log_dir=tmp_path / "a" / "logs")
    assert threading.active_count() == threads
    folders = sorted({path.parent for path in tmp_path.rglob("*tfevents*")})
    assert len(folders) == 4 and {path.parent for path in folders} == {tmp_path / "a" / "logs"}
    assert [path.name for path in folders[:2]] == ["up_a_b_lr=0.1", "up_a_b_lr=0.1_2"]
    for folder, run in zip(folders[::2], result.runs, strict=True):
        curve = events.EventAccumulator(str(folder)).Reload().Scalars("validation_loss")
        assert [point.step for point in curve] == run.history_steps[1:].tolist()
        assert [point.value for point in curve] == pytest.approx(run.validation_losses)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot make the folder"):
        race(log_dir=tmp_path / "file")


def test_log_dir_without_tensorboard_is_refused_before_a_model_is_made(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match="pip install tensorboard"):
        gradrace.torch.race(pytest.fail, nn.MSELoss(), BATCHES, log_dir=tmp_path)
