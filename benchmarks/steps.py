"""The cost of a step: one row at a time, on a formula, and once a run is at rest or has broken."""

import numpy as np

import gradrace
from benchmarks.dense import table
from benchmarks.timing import against, compare
from gradrace.rules.catalog import RULES

RUNS, STEPS = 4096, 2000


def one_row_at_a_time():
    from sklearn.linear_model import SGDRegressor

    x, y = table()
    print(f"One run, batch 1, one epoch of {x.shape[0]:,} x {x.shape[1]} float32")
    peer = SGDRegressor(penalty=None, learning_rate="constant", eta0=1e-4, max_iter=1, tol=None)
    options = {"lr": 1e-4, "batch_size": 1, "epochs": 1, "scale": False}
    contenders = {
        name: lambda name=name: gradrace.race((x, y), optimizer=name, **options)
        for name in RULES
        if name not in ("gd", "mbgd")
    }
    seconds, _ = compare({"SGDRegressor": lambda: peer.fit(x, y), **contenders}, repeats=3)
    print(f"  SGDRegressor {(theirs := seconds.pop('SGDRegressor')):.3f} s")
    for name, taken in seconds.items():
        print(
            f"  {name:9} {taken:.3f} s: {theirs / taken:.2f} times ({against(theirs / taken, 2)})"
        )


def rosenbrock():
    import jax
    import jax.numpy as jnp
    import optax

    jax.config.update("jax_enable_x64", True)
    rates = np.geomspace(1e-4, 1e-1, RUNS)

    def value(point):
        return (1 - point[0]) ** 2 + 100 * (point[1] - point[0] ** 2) ** 2

    def train(rate):
        adam, start = optax.adam(rate), jnp.array([-1.2, 1.0])

        def step(_, carry):
            updates, state = adam.update(jax.grad(value)(carry[0]), carry[1])
            return carry[0] + updates, state

        return value(jax.lax.fori_loop(0, STEPS, step, (start, adam.init(start)))[0])

    def race():
        options = {"optimizer": "adam", "lr": rates, "steps": STEPS, "start": [-1.2, 1]}
        return [run.loss for run in gradrace.race("rosenbrock", **options).runs]

    sweep = jax.jit(jax.vmap(train))
    seconds, losses = compare({"gradrace": race, "Optax": lambda: np.asarray(sweep(rates))}, 9)
    each = (
        f"{name} {own * 1e3:.0f} ms, median loss {np.median(losses[name]):.4f}"
        for name, own in seconds.items()
    )
    ratio = seconds["Optax"] / seconds["gradrace"]
    print(f"{RUNS:,} Adam runs of {STEPS:,} steps on Rosenbrock, float64")
    print(f"  {'; '.join(each)}: {ratio:.2f} times ({against(ratio, 2)})")


def at_rest():
    """A run that falls to 0 passes through the denormal numbers, and may stay among them."""
    x, _ = table(4096)
    bowl, moving = "x^2 + 2y^2", np.geomspace(1e-9, 1e-8, 32)
    problems = {
        "formula": (bowl, {"steps": 10**6}),
        "table": ((x, x[:, 0]), {"epochs": 300, "scale": False}),
    }
    kinds = {
        "moving": moving,
        "converged": moving * 1e6,
        "half overflowed": np.r_[moving[::2], [1e300] * 16],
    }
    print("32 runs that are moving, have converged, or of which half have overflowed")
    for title, (problem, options) in problems.items():
        for rule in ("momentum", "adam"):

            def race(rates, problem=problem, options=options, rule=rule):
                return lambda: gradrace.race(problem, optimizer=rule, lr=rates, **options)

            seconds, _ = compare({name: race(rates) for name, rates in kinds.items()})
            ratio = max(list(seconds.values())[1:]) / seconds["moving"]
            each = ", ".join(f"{name} {own * 1e3:.0f} ms" for name, own in seconds.items())
            print(
                f"  {title}, {rule}: {each}: "
                f"at worst {ratio:.2f} times ({against(round(ratio, 2), 1, False)})"
            )


def main():
    one_row_at_a_time()
    rosenbrock()
    at_rest()
