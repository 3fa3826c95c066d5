"""64 Adam rates on a dense table, beside Optax and a large matrix product.

XLA_FLAGS=--xla_cpu_max_isa=AVX2 does not hold Optax to AVX2. XLA hands its matrix products to
YNNPACK, which picks the widest instructions that the processor has.
"""

import numpy as np

import gradrace
from benchmarks.timing import against, compare, instruction_sets

ROWS, COLUMNS, EPOCHS = 2**20, 100, 5
RATES = np.geomspace(1e-5, 1e-1, 64)
GOALS = {256: 3.5, 32: 5}
VARIANTS = {
    "logistic": {"classes": True},
    "10 features": {"columns": 10},
    "1,000 features, 2^17 rows": {"rows": 2**17, "columns": 1000},
    "float64": {"dtype": np.float64},
}


def table(rows=ROWS, columns=COLUMNS, dtype=np.float32, classes=False):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns), dtype)
    y = x @ rng.standard_normal(columns, dtype) + rng.standard_normal(rows, dtype)
    return x, (y > 0).astype(np.int32) if classes else y


def race(x, y, batch):
    options = {"batch_size": batch, "epochs": EPOCHS, "scale": False, "l2": 0}
    return gradrace.race((x, y), optimizer="adam", lr=RATES, **options)


def optax_sweep(x, y, batch):
    """All rates share each gathered batch, and NumPy shuffles, being faster at it than JAX."""
    import jax
    import jax.numpy as jnp
    import optax

    jax.config.update("jax_enable_x64", x.dtype == np.float64)
    error = optax.sigmoid_binary_cross_entropy if y.dtype.kind == "i" else optax.squared_error

    def loss(params, rows, targets):
        return jnp.mean(error(rows @ params[0] + params[1], targets))

    def train(rate, x, y, batches):
        adam, params = optax.adam(rate), (jnp.zeros(x.shape[1]), jnp.zeros(()))

        def step(carry, picked):
            params, state = carry
            updates, state = adam.update(jax.grad(loss)(params, x[picked], y[picked]), state)
            return (optax.apply_updates(params, updates), state), None

        (params, _), _ = jax.lax.scan(step, (params, adam.init(params)), batches)
        return loss(params, x, y)

    sweep = jax.jit(jax.vmap(train, in_axes=(0, None, None, None)))
    arrays = [jnp.asarray(own, x.dtype) for own in (RATES, x, y)]

    def run():
        rng = np.random.default_rng(0)
        order = np.concatenate([rng.permutation(len(x)).astype(np.int32) for _ in range(EPOCHS)])
        return np.asarray(sweep(*arrays, order.reshape(-1, batch)))

    return run


def measure(title, x, y, batch, goal, repeats):
    contenders = {
        "gradrace": lambda: [run.loss for run in race(x, y, batch).runs],
        "Optax": optax_sweep(x, y, batch),
    }
    seconds, losses = compare(contenders, repeats)
    ratio = seconds["Optax"] / seconds["gradrace"]
    each = (
        f"{name} {taken:.2f} s, loss {min(losses[name]):.5f}" for name, taken in seconds.items()
    )
    print(
        f"  {title}, batch {batch}: {'; '.join(each)}: {ratio:.2f} times ({against(ratio, goal)})"
    )
    return seconds["gradrace"]


def main():
    print(instruction_sets())
    x, y = table()
    print(f"{len(RATES)} Adam rates, {ROWS:,} x {COLUMNS} float32, {EPOCHS} epochs, final losses")
    taken = {batch: measure("squared", x, y, batch, goal, 3) for batch, goal in GOALS.items()}
    square = np.ascontiguousarray(x[: 4096 * 41].reshape(-1)[: 4096**2].reshape(4096, 4096))
    peak = 2 * 4096**3 / compare({"sgemm": lambda: square @ square}, 3)[0]["sgemm"]
    # Two products in each step, and one for the final losses.
    ours = 2 * x.size * len(RATES) * (2 * EPOCHS + 1) / taken[256]
    print(
        f"  {ours / 1e9:.0f} GFLOP/s at batch 256, and a large sgemm {peak / 1e9:.0f}: "
        f"{ours / peak:.2f} of it ({against(ours / peak, 0.5)})"
    )
    for title, shape in VARIANTS.items():
        measure(title, *table(**shape), 256, 1, 1)
