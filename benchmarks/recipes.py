"""The PyTorch race beside grids of AdamW and Muon and beside Optuna, at equal time.

Times are one thread's processor time. Losses are on test rows that chose nothing.
"""

import contextlib
import io
import time
from collections import deque
from functools import partial

import numpy as np
import torch

import gradrace.torch
from benchmarks.commands import DATA
from benchmarks.recipe_peers import by_torch, grid, mean_loss, stepping, tpe
from benchmarks.recipe_tasks import KEPT_OUT, TUNED
from benchmarks.timing import against

SEEDS = range(3)
PEERS = {"AdamW": partial(grid, "adamw"), "Muon": partial(grid, "muon"), "Optuna": tpe}
# In fine-tuning the race has half of its usual budget, and each peer has twice the race's time.
FINE_TUNING_BUDGET = 3


def raced(task, seed, steps=None):
    """Returns the race's winner, and the seconds that it took."""
    began = time.process_time()
    with contextlib.redirect_stderr(io.StringIO()):
        found = gradrace.torch.race(
            *(task.make, task.loss, task.train, task.held),
            steps=steps or task.steps,
            seed=seed,
            budget=FINE_TUNING_BUDGET if task.is_fine_tuning else None,
            model_settings=task.model_settings,
        )
    assert found.winner.model
    return found.winner, time.process_time() - began


def by_recipe(task, winner, make, steps, is_adjusted=True):
    """Returns the test loss of the winner's recipe, for another model or length."""
    lines = [line for line in winner.recipe.splitlines() if is_adjusted or "rescaled" not in line]
    exec("\n".join(lines), names := {})
    torch.manual_seed(winner.seed)
    optimizer, scheduler = names["configure"](model := make(), steps)
    deque(stepping(task, model, [optimizer], [scheduler], steps), 0)
    return mean_loss(task, model, task.test)


def scaled(task, winner):
    """Returns three test losses at twice the width and length.

    They are those of the recipe, of the recipe as it was found, and of Muon at its usual rate.
    """
    steps = 2 * task.steps
    losses = [by_recipe(task, winner, task.wider, steps, each) for each in (True, False)]
    torch.manual_seed(winner.seed)
    model = task.wider()
    deque(stepping(task, model, *by_torch(model, steps, "muon", task.rates[0]), steps), 0)
    return [*losses, mean_loss(task, model, task.test)]


def compared(name, task):
    """Prints a task's line, and returns the race's loss over tuned AdamW's and the best peer's."""
    # This compiles the kernels and imports the modules, which a user pays for only once.
    raced(task, 0, steps=12)
    winners, seconds = zip(*(raced(task, seed) for seed in SEEDS), strict=True)
    ours = np.array([mean_loss(task, winner.model, task.test) for winner in winners])
    allowed = np.array(seconds) * (2 if task.is_fine_tuning else 1)
    theirs = np.array(
        [
            [mean_loss(task, peer(task, seed, allowed[seed]), task.test) for seed in SEEDS]
            for peer in PEERS.values()
        ]
    )
    means = theirs.mean(1)
    error = np.std(ours / theirs[means.argmin()], ddof=1) / len(SEEDS) ** 0.5
    ratios = ours.mean() / means[0], ours.mean() / means.min()
    losses = "".join(f"{loss:9.4g}" for loss in (ours.mean(), *means))
    print(f"  {name:15}{np.mean(seconds):7.1f}{losses}{ratios[0]:12.3f}", end="")
    print(f"{ratios[1]:11.3f} ±{error:.3f}", flush=True)
    if task.wider:
        report_transfer(task, winners, ours)
    return ratios


def report_transfer(task, winners, losses):
    """Prints how the recipes do on a larger job, and whether their verdicts on length held."""
    recipe, unadjusted, muon = np.mean([scaled(task, winner) for winner in winners], axis=0)
    print(f"    twice as wide and long: {recipe:.4g}, unadjusted {unadjusted:.4g}, Muon {muon:.4g}")
    longer = [by_recipe(task, winner, task.make, 3 * task.steps) for winner in winners]
    cells = (
        f"{winner.verdict} {after / before:.3f}"
        for winner, before, after in zip(winners, losses, longer, strict=True)
    )
    print(f"    the verdict, and the loss's share at three times the length: {', '.join(cells)}")


def report(title, makers):
    peers = "".join(f"{name:>9}" for name in PEERS)
    print(f"{title:17}seconds     race{peers}  over AdamW  over best")
    ratios = {False: [], True: []}
    for make in makers:
        task = make()
        ratios[task.is_fine_tuning].append(compared(make.__name__, task))
    for is_fine_tuning, kind, goal in ((False, "from scratch", 0.9), (True, "fine-tuning", 1)):
        if ratios[is_fine_tuning]:
            adamw, best = np.mean(ratios[is_fine_tuning], axis=0)
            verdict = against(best, goal, at_least=False)
            print(f"  {kind}: {adamw:.3f} of AdamW's, {best:.3f} of the best peer's ({verdict})")


def main():
    if not DATA.is_dir():
        print("Recipes: skipped, since GRADRACE_TEST_DATA names no folder")
        return
    torch.set_num_threads(1)
    print(__doc__)
    report("Tuned on", TUNED)
    report("Kept out", KEPT_OUT)
