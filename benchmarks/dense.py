"""64 Adam rates on a dense table, beside Optax and scikit-learn."""

import numpy as np

import gradrace
from benchmarks.timing import against, compare

ROWS, COLUMNS, EPOCHS = 2**20, 100, 5
RATES = np.geomspace(1e-5, 1e-1, 64)
GOALS = {256: 1.5, 32: 3}


def table():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROWS, COLUMNS), np.float32)
    return x, x @ rng.standard_normal(COLUMNS, np.float32) + rng.standard_normal(ROWS, np.float32)


def race(x, y, batch):
    return gradrace.race(
        (x, y), optimizer="adam", lr=RATES, batch_size=batch, epochs=EPOCHS, scale=False
    )


def optax_sweep(x, y, batch):
    """All rates share each gathered batch, and NumPy shuffles, being faster at it than JAX."""
    import jax
    import jax.numpy as jnp
    import optax

    def loss(params, rows, targets):
        return jnp.mean((rows @ params[0] + params[1] - targets) ** 2)

    def train(rate, x, y, batches):
        adam, params = optax.adam(rate), (jnp.zeros(COLUMNS), jnp.zeros(()))

        def step(carry, picked):
            params, state = carry
            updates, state = adam.update(jax.grad(loss)(params, x[picked], y[picked]), state)
            return (optax.apply_updates(params, updates), state), None

        (params, _), _ = jax.lax.scan(step, (params, adam.init(params)), batches)
        return loss(params, x, y)

    sweep = jax.jit(jax.vmap(train, in_axes=(0, None, None, None)))
    x, y, rates = jnp.asarray(x), jnp.asarray(y), jnp.asarray(RATES, jnp.float32)

    def run():
        rng = np.random.default_rng(0)
        order = np.concatenate([rng.permutation(ROWS).astype(np.int32) for _ in range(EPOCHS)])
        return np.asarray(sweep(rates, x, y, order.reshape(-1, batch)))

    return run


def sgd_regressor(x, y):
    from sklearn.linear_model import SGDRegressor

    model = SGDRegressor(penalty=None, max_iter=EPOCHS, tol=None, random_state=0).fit(x, y)
    return [np.mean((model.predict(x) - y) ** 2, dtype=np.float64)]


def main():
    x, y = table()
    print(f"{len(RATES)} Adam rates, {ROWS:,} x {COLUMNS} float32, {EPOCHS} epochs, final losses")
    for batch, goal in GOALS.items():
        seconds, losses = compare(
            {
                "gradrace": lambda batch=batch: [run.loss for run in race(x, y, batch).runs],
                "gradrace, with the winner": lambda batch=batch: [race(x, y, batch).winner.loss],
                "Optax": optax_sweep(x, y, batch),
            },
            repeats=3,
        )
        for name, taken in seconds.items():
            print(
                f"  batch {batch:3}  {name:26} {taken:6.2f} s, {taken / len(RATES):.3f} s a run, "
                f"loss {min(losses[name]):.5f}"
            )
        ratio = seconds["Optax"] / seconds["gradrace"]
        print(f"  batch {batch:3}  {ratio:.2f} times as fast as Optax ({against(ratio, goal)})")
    seconds, losses = compare({"SGD": lambda: sgd_regressor(x, y)}, repeats=1)
    print(
        f"  SGDRegressor, whose batch is one row: {seconds['SGD']:.2f} s for one run, "
        f"loss {losses['SGD'][0]:.5f}"
    )
