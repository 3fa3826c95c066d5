"""What an engineer would run in place of a race: a grid of AdamW, a grid of Muon, or Optuna.

Each searches until its time is up, and hands back the model with the lowest held-out loss.
"""

import copy
import itertools
import math
import time

import numpy as np
import torch

from gradrace.torch.optim.matrices import hidden_matrices

# The shares of a run after which it is scored, and kept if it is the best so far.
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


def stepping(task, model, optimizers, schedulers, steps):
    """Trains the model, and yields the number of each step that it has taken."""
    batches = itertools.chain.from_iterable(itertools.repeat(task.train))
    model.train()
    for step, batch in enumerate(itertools.islice(batches, steps), 1):
        model.zero_grad()
        batch_loss(task, model, batch)[0].backward()
        if task.is_fine_tuning:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for part in (*optimizers, *schedulers):
            part.step()
        yield step


def by_torch(model, steps, optimizer, rate, decay=0.01, warmup=0.05):
    """Returns torch's own optimizers, and schedulers that warm up and then follow a cosine."""
    hidden = hidden_matrices(model) if optimizer == "muon" else []
    matrices = [one for one in hidden if one.requires_grad and one.ndim == 2]
    rest = [p for p in model.parameters() if p.requires_grad and id(p) not in map(id, matrices)]
    groups = [
        {"params": [p for p in rest if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in rest if p.ndim < 2], "weight_decay": 0},
    ]
    optimizers = [torch.optim.AdamW(groups, rate, fused=True)] if rest else []
    if matrices:
        optimizers.append(torch.optim.Muon(matrices, rate, decay, adjust_lr_fn="match_rms_adamw"))
    rising = math.ceil(warmup * steps)

    def factor(step):
        falling = max(step - rising, 0) / (steps - rising)
        return min((step + 1) / rising, 1) * (1 + math.cos(math.pi * falling)) / 2

    return optimizers, [torch.optim.lr_scheduler.LambdaLR(one, factor) for one in optimizers]


class Search:
    """Runs that share a deadline in processor time, and the best model among them."""

    def __init__(self, task, seed, seconds):
        self._task, self._seed, self._deadline = task, seed, time.process_time() + seconds
        self._lowest, self.best = math.inf, None

    @property
    def is_over(self):
        return self.best is not None and time.process_time() > self._deadline

    def run(self, settings, *recipe):
        """Yields the step and the held-out loss at each check, for as long as there is time."""
        task, checks = self._task, {int(share * self._task.steps) for share in CHECKS}
        torch.manual_seed(self._seed)
        model = task.make(**settings)
        for step in stepping(task, model, *by_torch(model, task.steps, *recipe), task.steps):
            if step in checks:
                loss = np.nan_to_num(mean_loss(task, model, task.held), nan=math.inf)
                if loss < self._lowest:
                    self._lowest, self.best = loss, copy.deepcopy(model)
                model.train()
                yield step, loss
            if self.is_over:
                return


def grid(optimizer, task, seed, seconds):
    """Tries six rates. It then tries the best with other settings, and rates in between."""
    search, lists = Search(task, seed, seconds), task.model_settings or {}
    models = [dict(zip(lists, one, strict=True)) for one in itertools.product(*lists.values())]
    losses = {}

    def attempt(model, rate, decay):
        if not search.is_over and (model, rate, decay) not in losses:
            checks = search.run(models[model], optimizer, rate, decay)
            losses[model, rate, decay] = min((loss for _, loss in checks), default=math.inf)

    for rate in task.rates:
        attempt(0, rate, 0.01)
    _, rate, _ = min(losses, key=losses.get)
    for model in np.random.default_rng(seed).permutation(len(models)).tolist():
        attempt(model, rate, 0.01)
    for factor in (1.8, 1.35, 1.16, 1.08, 1.04):
        model, rate, _ = min(losses, key=losses.get)
        for decay, each in itertools.product((0.01, 0.1, 0.5), (1, factor, 1 / factor)):
            attempt(model, rate * each, decay)
    return search.best


def tpe(task, seed, seconds):
    """Searches AdamW and Muon, the rate, decay and warm-up, and any settings of the model."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    search = Search(task, seed, seconds)
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(n_startup_trials=5, seed=seed),
        pruner=optuna.pruners.SuccessiveHalvingPruner(int(CHECKS[0] * task.steps), 3),
    )
    while not search.is_over:
        trial, state, loss = study.ask(), optuna.trial.TrialState.COMPLETE, math.inf
        recipe = (
            trial.suggest_categorical("optimizer", ["adamw", "muon"]),
            trial.suggest_float("rate", min(task.rates), 3 * max(task.rates), log=True),
            trial.suggest_float("decay", 1e-3, 1, log=True),
            trial.suggest_float("warmup", 0.01, 0.2, log=True),
        )
        settings = {
            key: values[trial.suggest_categorical(key, range(len(values)))]
            for key, values in (task.model_settings or {}).items()
        }
        for step, loss in search.run(settings, *recipe):
            trial.report(loss, step)
            if step < task.steps and trial.should_prune():
                state = optuna.trial.TrialState.PRUNED
                break
        study.tell(trial, loss if state is optuna.trial.TrialState.COMPLETE else None, state)
    return search.best
