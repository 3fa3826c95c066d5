"""The PyTorch race's recipe beside AdamW's grid and Optuna's, on test rows that chose nothing."""

import copy
import itertools
import math
import time

import numpy as np
import torch

from benchmarks.commands import DATA
from benchmarks.recipe_tasks import FINE_TUNING, KEPT_OUT, TUNED
from benchmarks.timing import against

SEEDS, TRAININGS = range(3), 6
# The shares of a run after which the peers score it, and keep it if it is their best so far.
CHECKS = 0.1, 0.3, 0.6, 1.0


def batch_loss(task, model, batch):
    """The loss, and what it is the mean of."""
    if task.loss:
        return task.loss(model(batch[0]), batch[1]), len(batch[1])
    labels = batch["labels"]
    return model(**batch).loss, int((labels[:, 1:] >= 0).sum()) if labels.ndim > 1 else len(labels)


@torch.no_grad()
def mean_loss(task, model, loader):
    with torch.random.fork_rng():
        pairs = [batch_loss(task, model.eval(), batch) for batch in loader]
    return sum(float(loss) * count for loss, count in pairs) / sum(count for _, count in pairs)


def adamw_run(task, seed, rate, decay=0.01, warmup=0.05):
    """Yields its steps so far, its validation loss and its model at each check."""
    torch.manual_seed(seed)
    model, rising = task.make(), math.ceil(warmup * task.steps)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, rate, fused=True)

    def factor(step):
        falling = max(step - rising, 0) / (task.steps - rising)
        return min((step + 1) / rising, 1) * (1 + math.cos(math.pi * falling)) / 2

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    batches = itertools.chain.from_iterable(itertools.repeat(task.train))
    for step, batch in enumerate(itertools.islice(batches, task.steps), 1):
        optimizer.zero_grad()
        batch_loss(task, model.train(), batch)[0].backward()
        if task.rates is FINE_TUNING:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        scheduler.step()
        if step in {int(share * task.steps) for share in CHECKS}:
            yield step, np.nan_to_num(mean_loss(task, model, task.held), nan=math.inf), model


def grid(task, seed):
    lowest, best = math.inf, None
    for rate in task.rates:
        for _, loss, model in adamw_run(task, seed, rate):
            if loss < lowest:
                lowest, best = loss, copy.deepcopy(model)
    return best


def tpe(task, seed):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(n_startup_trials=5, seed=seed),
        pruner=optuna.pruners.SuccessiveHalvingPruner(int(CHECKS[0] * task.steps), 3),
    )
    left, lowest, best = TRAININGS * task.steps, math.inf, None
    while True:
        trial, state = study.ask(), optuna.trial.TrialState.COMPLETE
        settings = (
            trial.suggest_float("rate", task.rates[0], 3 * task.rates[-1], log=True),
            trial.suggest_float("decay", 1e-3, 1, log=True),
            trial.suggest_float("warmup", 0.01, 0.2, log=True),
        )
        for step, loss, model in adamw_run(task, seed, *settings):
            if step > left:
                return best
            if loss < lowest:
                lowest, best = loss, copy.deepcopy(model)
            trial.report(loss, step)
            if step < task.steps and trial.should_prune():
                state = optuna.trial.TrialState.PRUNED
                break
        study.tell(trial, None if step < task.steps else loss, state)
        left -= step


def race(task, seed, budget=TRAININGS):
    import gradrace.torch

    arguments = task.make, task.loss, task.train, task.held
    found = gradrace.torch.race(*arguments, steps=task.steps, seed=seed, budget=budget)
    assert found.cost <= budget + 1e-6
    return found.winner.model


def race_of_three(task, seed):
    return race(task, seed, 3)


def measured(contender, task, seed):
    """The test loss, the seconds, and the share of them that the race spent on scoring."""
    from gradrace.torch.race.scoring import Scorer

    scoring, originals = [0.0], {name: getattr(Scorer, name) for name in ("means", "in_full")}

    def timed(method):
        def call(*args):
            began, result = time.perf_counter(), method(*args)
            scoring.append(time.perf_counter() - began)
            return result

        return call

    for name, method in originals.items():
        setattr(Scorer, name, timed(method))
    began, model = time.perf_counter(), contender(task, seed)
    seconds = time.perf_counter() - began
    for name, method in originals.items():
        setattr(Scorer, name, method)
    return mean_loss(task, model, task.test), seconds, sum(scoring) / seconds


CONTENDERS = grid, tpe, race, race_of_three


def report(title, results):
    """`results` has (contenders, seeds, 3) for each task."""
    print(f"{title}: test loss over the grid's, with the standard error over {len(SEEDS)} seeds")
    print(f"  {'':15}{'grid':>8}{'TPE':>14}{'race, 6':>14}{'race, 3':>14}   time  checks")
    means = []
    for name, figures in results.items():
        losses, seconds, scoring = np.moveaxis(figures, 2, 0)
        ratios = losses[1:] / losses[0]
        means.append(ratios.mean(axis=1))
        errors = ratios.std(axis=1, ddof=1) / len(SEEDS) ** 0.5
        cells = "".join(f"{m:8.3f} ±{e:.2f}" for m, e in zip(means[-1], errors, strict=True))
        spent = f"{seconds[2].sum() / seconds[0].sum():7.2f}{scoring[2].mean():8.0%}"
        print(f"  {name:15}{losses[0].mean():8.4f}{cells}{spent}")
    peer, six, three = np.mean(means, axis=0)
    print(
        f"  mean: at six {six:.3f} ({against(six, 0.95, False)}); TPE {peer:.3f} "
        f"({against(peer / six, 1)}); at three {three:.3f} ({against(three, 1, False)})"
    )


def main():
    if not DATA.is_dir():
        print("Recipes: skipped, since GRADRACE_TEST_DATA names no folder")
        return
    for title, makers in (("Tuned on", TUNED), ("Kept out", KEPT_OUT)):
        results = {}
        for make in makers:
            task = make()
            results[make.__name__] = np.array(
                [[measured(contender, task, seed) for seed in SEEDS] for contender in CONTENDERS]
            )
        report(title, results)
