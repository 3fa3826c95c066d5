"""Times contenders in turn, so that a drift in the machine's speed touches all alike."""

import statistics
import time

from threadpoolctl import threadpool_info

from gradrace.kernels import machine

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


def instruction_sets():
    """Names the vectors of gradrace's kernels, and the kernel that each loaded BLAS has chosen."""
    ours = {64: "AVX-512", 32: "AVX2 or AVX"}
    libraries = (one for one in threadpool_info() if one["user_api"] == "blas")
    kernels = {f"{one['internal_api']} {one.get('architecture', '')}".strip() for one in libraries}
    return (
        f"gradrace's kernels: {ours.get(machine.vector_bytes(), '128-bit vectors')}. "
        f"BLAS: {', '.join(sorted(kernels)) or 'unknown'}"
    )


def against(figure, goal, at_least=True):
    met = figure >= goal if at_least else figure <= goal
    return f"goal {'>=' if at_least else '<='} {goal:g}: {'met' if met else 'MISSED'}"
