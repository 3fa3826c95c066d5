import contextlib
import ctypes
import mmap
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from helpers import command

import gradrace
from gradrace.kernels import lanes, machine, maths
from gradrace.kernels.call import bind
from gradrace.kernels.sums import stretch_sums
from gradrace.kernels.threads import for_each_slice

RACE = ("race", "booth", "--optimizer", "adam", "--lr", "0.1", "--steps", "50", "--json")


def mapped(k, _, name, width, *, values, size):
    for at in k.range(0, size, width):
        values[at] = maths.OPERATIONS[name](values.load(at, width))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "log", "log1p"])
def test_vector_functions_against_numpy(name, dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    with np.errstate(all="ignore"):
        wide = 2.0 ** rng.uniform(info.minexp - info.nmant, info.maxexp, 2048) * rng.choice(
            [-1, 1], 2048
        )
        special = np.resize(
            [0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal], 64
        )
        parts = [wide, rng.uniform(-760, 720, 4096), rng.normal(size=2048), special]
        values = np.concatenate(parts).astype(dtype)
        expected = getattr(np, name)(values.astype(np.longdouble)).astype(dtype)
    bind(mapped, name, lanes.full_lanes(dtype), values=values, size=len(values))()
    np.testing.assert_allclose(values, expected, rtol=3 * info.eps, atol=info.smallest_subnormal)


def test_new_rates_settings_budgets_and_data_compile_nothing(monkeypatch):
    # A smaller table's moments come from NumPy, and would leave that kernel unloaded.
    x = np.random.default_rng(0).normal(size=(1000, 12))
    assert gradrace.race((x, x[:, 0]), optimizer="adam", lr=[1, 2, 3], epochs=2).winner
    monkeypatch.setattr(machine, "load", lambda *_: pytest.fail("a kernel was compiled"))
    race = gradrace.race(
        "diabetes", optimizer="adam:beta1=0.5", lr=np.geomspace(1e-3, 1, 30), seed=4
    )
    assert race.winner.loss < 2900


def stored(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}


def test_a_second_process_reads_the_cache_and_mends_a_damaged_one(tmp_path):
    first, files = command(*RACE, GRADRACE_CACHE_DIR=str(tmp_path)), stored(tmp_path)
    assert command(*RACE, GRADRACE_CACHE_DIR=str(tmp_path)).stdout == first.stdout != ""
    assert stored(tmp_path) == files != {}
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    assert command(*RACE, GRADRACE_CACHE_DIR=str(tmp_path)).stdout == first.stdout


def test_cold_processes_at_once(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        results = list(
            pool.map(lambda _: command(*RACE, GRADRACE_CACHE_DIR=str(tmp_path)), range(3))
        )
    assert {(result.returncode, result.stdout) for result in results} == {
        (0, command(*RACE).stdout)
    }


def test_a_home_that_cannot_be_written(tmp_path):
    # Not even root can make a folder under a file.
    home = tmp_path / "home"
    home.touch()
    result = command(*RACE, GRADRACE_CACHE_DIR="", XDG_CACHE_HOME="", HOME=str(home))
    assert (result.stdout, result.stderr) == (command(*RACE).stdout, "")


def test_an_edit_to_a_rules_helper_recompiles(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gradrace, helper\n"
        "class Mine(gradrace.Rule):\n"
        "    def update(self, param, grad, state, lr, t):\n"
        "        return param - lr * helper.shape(grad)\n"
        "print(gradrace.race('x^2', start=1, optimizer=Mine, lr=1, steps=1).runs[0].params[0])\n"
    )
    for body, expected in [
        ("g / 4", "0.5"),
        ("g / 8", "0.75"),
        ("g * g / 16", "0.75"),
        ("g - 2", "1.0"),
    ]:
        (tmp_path / "helper.py").write_text(f"def shape(g): return {body}\n")
        result = subprocess.run(
            [sys.executable, "-B", tmp_path / "mine.py"], capture_output=True, text=True
        )
        assert result.stdout.strip() == expected


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("problem", [("rosenbrock", "--steps"), ("line", "--epochs")])
def test_long_work_shows_progress_on_a_terminal_and_stops_at_ctrl_c(problem):
    screen, terminal = os.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "gradrace", "race", *problem, "1e9"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        try:
            shown = b""
            while not re.search(rb"racing .*\d%", shown):
                shown += os.read(screen, 1000)
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60)[0], process.returncode) == (b"", 130)
            with contextlib.suppress(OSError):
                while more := os.read(screen, 1000):
                    shown += more
            # The cursor, which the bar hid, is shown again.
            assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l") >= 0
        finally:
            process.kill()
            os.close(screen)


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize("size", [1, 5, 37])
def test_a_step_touches_nothing_past_a_tensors_end(size):
    torch = pytest.importorskip("torch")
    from gradrace.torch import RuleOptimizer
    from gradrace.torch.race.bound import BoundOptimizer, bound

    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 2 * page), np.float32)
    protect, second_page = ctypes.CDLL(None).mprotect, ctypes.c_void_p(memory.ctypes.data + page)
    assert protect(second_page, ctypes.c_size_t(page), 0) == 0
    param = torch.from_numpy(memory[page // 4 - size : page // 4])
    param.grad = torch.ones(size)
    optimizer = bound(RuleOptimizer([param], gradrace.Momentum(lr=0.25)))
    assert isinstance(optimizer, BoundOptimizer)
    optimizer.step()
    assert param.tolist() == [-0.25] * size


@pytest.mark.parametrize(("daemon", "steps", "printed"), [(False, 9, "9\n"), (True, 10**11, "")])
def test_a_race_in_a_thread_when_the_main_one_returns(daemon, steps, printed):
    code = f"""
import threading, time, gradrace
def race(steps):
    return gradrace.race("booth", optimizer="adam", lr=0.1, steps=steps).runs[0].steps
def later():
    {daemon} or threading.main_thread().join()
    print(race({steps}))
race(1)
threading.Thread(target=later, daemon={daemon}).start()
time.sleep(0.2)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, printed, "")


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_each_stretch_is_summed_apart_on_any_number_of_threads(monkeypatch, threads):
    monkeypatch.setenv("GRADRACE_THREADS", str(threads))
    tables = np.random.default_rng(0).normal(size=(3, 205))

    def bound(values, length, _):
        return bind(add_up, values=values, count=len(values), length=length, sums=np.zeros(1))

    stretches = [(first, 10) for first in range(0, 205, 10)]
    found = stretch_sums([partial(bound, values) for values in tables], stretches)
    for values, sums in zip(tables, found, strict=True):
        expected = [values[first : first + 10].cumsum()[-1] for first, _ in stretches]
        assert sums[:, 0].tolist() == expected


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("count", [0, 5, 205])
def test_slices_come_back_in_order_on_any_number_of_threads(monkeypatch, threads, count):
    monkeypatch.setenv("GRADRACE_THREADS", str(threads))
    items = list(range(count))
    found = for_each_slice(items.__getitem__, count, 3)
    assert found == [items[first : first + 3] for first in range(0, count, 3)]


def add_up(k, first, *, values, count, length, sums):
    for at in k.range(first, maths.minimum(first + length, count)):
        sums[0] += values[at]
