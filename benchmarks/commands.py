"""Whole commands, with a warm kernel cache and with none, and peak memory."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import against, compare

DATA = Path(os.environ.get("GRADRACE_TEST_DATA", "../shared/data"))
RACES = {
    "Rosenbrock": ["race", "(1-x)^2 + 100(y-x^2)^2", "--start", "-1.2,1"],
    "wine": ["race", str(DATA / "winequality-red.csv"), "--target", "quality"],
}
VERDICTS = """
import sys, time, gradrace
race = gradrace.race(sys.argv[1], **{sys.argv[2][2:]: sys.argv[3]})
began = time.perf_counter()
str(race), race.to_dict()
print(time.perf_counter() - began)
"""
PEAK = """
import resource
from benchmarks import dense
x, y = dense.table()
dense.race(x, y, 32).winner
print(x.nbytes + y.nbytes, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def gradrace(args, cache):
    environment = {**os.environ, "GRADRACE_CACHE_DIR": cache}
    command = [sys.executable, "-m", "gradrace", *args]
    subprocess.run(command, env=environment, check=True, capture_output=True)


def cold(args):
    with tempfile.TemporaryDirectory() as cache:
        gradrace(args, cache)


def verdicts():
    """All that the text and --json add to the ranking, in a process of its own."""
    for name, args in RACES.items():
        if name == "Rosenbrock" or DATA.is_dir():
            script = [sys.executable, "-c", VERDICTS, *args[1:]]
            runs = [subprocess.run(script, check=True, capture_output=True) for _ in range(3)]
            seconds = statistics.median(float(run.stdout) for run in runs)
            print(f"  {name + ', verdicts':18} {seconds:5.2f} s ({against(seconds, 0.5, False)})")


def main():
    print("Whole commands")
    with tempfile.TemporaryDirectory() as cache:
        commands = {"--help": (lambda: gradrace(["--help"], cache), 0.5)}
        for name, args in RACES.items():
            if name == "wine" and not DATA.is_dir():
                print("  wine: left out; set GRADRACE_TEST_DATA to the folder that holds it")
                continue
            commands[f"{name}, warm"] = (lambda args=args: gradrace(args, cache), 3)
            commands[f"{name}, cold"] = (lambda args=args: cold(args), 15)
        fresh = (f"(1-x)^2 + {weight}(y-x^2)^2 + x^4/{weight}" for weight in range(50, 99))
        commands["a new formula, warm"] = (lambda: gradrace(["race", next(fresh)], cache), 2)
        seconds, _ = compare({name: work for name, (work, _) in commands.items()}, repeats=3)
    for name, (_, goal) in commands.items():
        print(f"  {name:18} {seconds[name]:5.2f} s ({against(seconds[name], goal, False)})")
    verdicts()
    output = subprocess.run([sys.executable, "-c", PEAK], check=True, capture_output=True).stdout
    data, peak = (int(size) / 1e6 for size in output.split())
    limit = round(1.25 * data + 400)
    print(f"Peak memory on {data:.0f} MB of data: {peak:.0f} MB ({against(peak, limit, False)})")
