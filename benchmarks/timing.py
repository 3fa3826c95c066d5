"""Times contenders in turn, so that a drift in the machine's speed touches all alike."""

import statistics
import time

REPEATS = 5


def compare(contenders, repeats=REPEATS):
    """Each contender's median seconds and last result, after one call that may compile."""
    results = {name: work() for name, work in contenders.items()}
    times = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, work in contenders.items():
            began = time.perf_counter()
            results[name] = work()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(taken) for name, taken in times.items()}, results


def against(figure, goal, at_least=True):
    met = figure >= goal if at_least else figure <= goal
    return f"goal {'>=' if at_least else '<='} {goal:g}: {'met' if met else 'MISSED'}"
