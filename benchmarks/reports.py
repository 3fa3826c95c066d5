"""What a report adds to a whole command, and how large it is."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.commands import DATA, RACES, gradrace
from benchmarks.timing import against, compare

GOALS = {"html": 2, "gif": 15, "png": None}


def main():
    print("Seconds that a report adds to a command")
    races = {name: args for name, args in RACES.items() if name != "wine" or DATA.is_dir()}
    races["a million steps"] = [*RACES["Rosenbrock"], "--steps", "1000000"]
    with tempfile.TemporaryDirectory() as folder:
        for name, args in races.items():
            extras = {"none": [], **{e: ["--report", f"{folder}/race.{e}"] for e in GOALS}}
            commands = {e: partial(gradrace, args + extra, folder) for e, extra in extras.items()}
            seconds, _ = compare(commands, repeats=3)
            for ending, goal in GOALS.items():
                added = seconds[ending] - seconds["none"]
                size = Path(folder, f"race.{ending}").stat().st_size / 1e6
                met = f"({against(added, goal, False)})" if goal else ""
                print(f"  {name:16} {ending:4} {added:5.2f} s, {size:.1f} MB {met}")
