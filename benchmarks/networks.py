"""The built-in network beside scikit-learn and Optax, and the PyTorch race beside a plain loop."""

import time
import warnings

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import gradrace
from benchmarks.commands import DATA
from benchmarks.timing import against, compare, instruction_sets

HIDDEN, EPOCHS = 128, 5
RATES = np.geomspace(1e-4, 1e-2, 16)


def mnist():
    table = np.loadtxt(DATA / "mnist_5k.csv.gz", np.float32, delimiter=",")
    x, y = table[:, :-1] / 255, table[:, -1].astype(np.int64)
    return train_test_split(x, y, test_size=0.2, stratify=y, random_state=0)


def race(x, y, rates, batch, epochs):
    options = {
        "task": "classification",
        "validation": 0,
        "scale": False,
        "l2": 0,
        "optimizer": "adam",
    }
    runs = gradrace.race(
        (x, y), hidden=HIDDEN, lr=rates, batch_size=batch, epochs=epochs, **options
    )
    return min(run.loss for run in runs.runs)


def one_run(x, y):
    print(
        f"One Adam run, 784-{HIDDEN}-10 float32, {len(x):,} rows. gradrace includes its final loss"
    )
    warnings.simplefilter("ignore")
    for batch in (32, 200):
        for epochs in (1, 10):
            peer = MLPClassifier(HIDDEN, alpha=0, batch_size=batch, max_iter=epochs, random_state=0)
            seconds, _ = compare(
                {
                    "ours": lambda size=(batch, epochs): race(x, y, 1e-3, *size),
                    "peer": lambda peer=peer: peer.fit(x, y),
                },
                repeats=9,
            )
            ours, theirs = (1e3 * own / epochs for own in seconds.values())
            print(
                f"  batch {batch:3}, {epochs:2} epochs: {ours:.1f} ms an epoch, MLPClassifier "
                f"{theirs:.1f} ms: {theirs / ours:.2f} times ({against(theirs / ours, 2)})"
            )


def optax_sweep(x, y, batch):
    import jax
    import jax.numpy as jnp
    import optax

    def loss(params, rows, labels):
        scores = jax.nn.relu(rows @ params[0] + params[1]) @ params[2] + params[3]
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    def train(rate, x, y, batches):
        first = jax.nn.initializers.glorot_uniform()(jax.random.key(0), (x.shape[1], HIDDEN))
        adam, params = optax.adam(rate), (first, *map(jnp.zeros, (HIDDEN, (HIDDEN, 10), 10)))

        def step(carry, picked):
            params, state = carry
            updates, state = adam.update(jax.grad(loss)(params, x[picked], y[picked]), state)
            return (optax.apply_updates(params, updates), state), None

        return loss(jax.lax.scan(step, (params, adam.init(params)), batches)[0][0], x, y)

    sweep = jax.jit(jax.vmap(train, in_axes=(0, None, None, None)))
    arrays = jnp.asarray(RATES, jnp.float32), jnp.asarray(x), jnp.asarray(y)

    def run():
        rng = np.random.default_rng(0)
        order = np.concatenate([rng.permutation(len(x)) for _ in range(EPOCHS)])
        return float(sweep(*arrays, order.reshape(-1, batch)).min())

    return run


def many_runs(x, y):
    print(f"{len(RATES)} Adam rates, {EPOCHS} epochs, final losses")
    for batch in (32, 200):
        contenders = {"ours": lambda batch=batch: race(x, y, RATES, batch, EPOCHS)}
        seconds, losses = compare(contenders | {"Optax": optax_sweep(x, y, batch)}, repeats=3)
        ratio = seconds["Optax"] / seconds["ours"]
        print(
            f"  batch {batch:3}: {seconds['ours']:.2f} s, loss {losses['ours']:.4f}; Optax "
            f"{seconds['Optax']:.2f} s, loss {losses['Optax']:.4f}: "
            f"{ratio:.2f} times ({against(ratio, 2)})"
        )


def torch_race(x, x_held, y, y_held, device):
    import torch
    from torch import nn

    training, held = (
        torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(*map(torch.from_numpy, own)), size, shuffle=size == 64
        )
        for own, size in (((x, y), 64), ((x_held, y_held), 1000))
    )
    rates = np.geomspace(3e-4, 1, 8).tolist()
    peers = {
        "sgd": lambda params, lr: torch.optim.SGD(params, lr, fused=True),
        "momentum": lambda params, lr: torch.optim.SGD(params, lr, 0.9, fused=True),
        "rmsprop": lambda params, lr: torch.optim.RMSprop(params, lr, 0.9, foreach=True),
        "adam": lambda params, lr: torch.optim.Adam(params, lr, fused=True),
    }

    def make():
        return nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)

    @torch.no_grad()
    def accuracy(model):
        return float(
            (model(torch.from_numpy(x_held).to(device)).argmax(1).cpu().numpy() == y_held).mean()
        )

    def plain(build, rate, seed):
        torch.manual_seed(seed)
        model, best = make(), 0
        optimizer = build(model.parameters(), rate)
        for _ in range(EPOCHS):
            for rows, labels in training:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(rows.to(device)), labels.to(device)).backward()
                optimizer.step()
            best = max(best, accuracy(model))
        return best

    def looped(seed):
        return max(plain(build, rate, seed) for build in peers.values() for rate in rates)

    def raced(seed):
        options = {"epochs": EPOCHS, "optimizer": list(peers), "lr": rates, "seed": seed}
        found = gradrace.torch.race(make, nn.CrossEntropyLoss(), training, held, **options)
        return accuracy(found.winner.model)

    raced(9)
    results = {raced: [], looped: []}
    for seed in range(3):
        for work, own in results.items():
            began = time.perf_counter()
            own.append((work(seed), time.perf_counter() - began))
    (ours, quick), (theirs, slow) = (np.mean(own, axis=0) for own in results.values())
    print(
        f"PyTorch on {device}: 32 runs of 784-64-10, batch 64, {EPOCHS} epochs, three seeds\n"
        f"  race {quick:.2f} s, accuracy {ours:.4f}; "
        f"plain loop {slow:.2f} s, accuracy {theirs:.4f}\n"
        f"  {slow / quick:.2f} times as fast ({against(slow / quick, 5)}), "
        f"{100 * (theirs - ours):.2f} points behind ({against(100 * (theirs - ours), 0.5, False)})"
    )


def main():
    if not DATA.is_dir():
        print("Networks: skipped, since GRADRACE_TEST_DATA names no folder")
        return
    print(instruction_sets())
    x, x_held, y, y_held = mnist()
    one_run(x, y)
    many_runs(x, y)
    import torch

    for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:
        torch_race(x, x_held, y, y_held, device)
