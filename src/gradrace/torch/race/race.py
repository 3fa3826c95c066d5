"""`gradrace.torch.race`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import ArrayLike
from torch import Tensor, nn

from gradrace.api.job import with_keywords
from gradrace.api.request import Request
from gradrace.api.result import Race
from gradrace.api.run_logs import RunLogs
from gradrace.base.errors import InputError
from gradrace.base.language import ENGLISH, speaking
from gradrace.options import Options, documented
from gradrace.racing.watching import Check
from gradrace.torch.adapters.choice import DEFAULT_ACCUMULATE, DEFAULT_SEED, adapted, given_keywords
from gradrace.torch.race.adapted import AdaptedRace
from gradrace.torch.race.setup import run_race
from gradrace.torch.workload.training import Training


@documented("torch.race")
@speaking(ENGLISH)
@with_keywords
def race(
    make_model: Any,
    loss_fn: Callable[[Any, Any], Tensor] | None = None,
    train_loader: Any = None,
    validation_loader: Any = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    budget: float | str | None = None,
    baseline: Any = None,
    optimizer: Any = None,
    lr: ArrayLike | None = None,
    tune: bool = False,
    batch_size: int | str | Sequence[int | str] | None = None,
    schedule: str | Sequence[str] | None = None,
    clip: float | None = None,
    groups: Mapping[str, Any] | None = None,
    model_settings: Mapping[str, Sequence[Any]] | None = None,
    accumulate: int = DEFAULT_ACCUMULATE,
    precision: Any = None,
    pretrained: bool | None = None,
    rank_by: str | Callable[[nn.Module], float] | None = None,
    seed: int = DEFAULT_SEED,
    seeds: int = 1,
    halving: bool = True,
    ignore: str | Iterable[str] | None = None,
    on_check: Callable[[Check], Any] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    split: Callable[[Any], tuple[Any, Any]] | None = None,
    device: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    report: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    view: str | None = None,
    title: str | None = None,
) -> Race:
    """Finds a training recipe for a PyTorch model: see `winner.model` and `winner.recipe`.

    `make_model` gives a fresh model, and `loss_fn(output, target)` a batch's mean loss; None takes
    the model's own. Runs train on `train_loader`, for 5 epochs unless told otherwise, and are
    judged on `validation_loader` if there is one. An optimizer is a name, a `gradrace.Rule`, or
    anything that is called as `make(params, lr=...)`. `ignore` lists the kinds of finding that
    are expected, as in `check`.

    A Hugging Face `Trainer` takes the place of all four arguments, and a `LightningModule` trains
    through its `training_step` if `loss_fn` is None. Their own optimizer is then the baseline.
    `groups` does not apply to it, and it runs on the first values of `model_settings` only.

    The model:
        All runs start from the same weights, and get the same batches and dropout masks. A plain
        loop that sets the run's seed, makes the model and follows the recipe gets the same weights
        up to rounding, or on a CPU exactly if the recipe names `RuleOptimizer`. Frozen parameters
        are shared with your own model, unless it writes to them. A compiled model races
        uncompiled. With a `precision` of float16, the weights that train must be float32.

    The loss:
        It gets `output.logits` if it fails on the whole output. A loss that is an `nn.Module` is
        copied for each run, and its parameters do not train. A function is not copied, so all
        runs share any state that it has. A run fails if its cross-entropy turns negative.

    The batches:
        Without `split`, the target is the last item of a tuple, or a dict's "labels", "label",
        "targets", "target" or "y". Several inputs go to `forward` by position or by name. A batch
        with a `to` method is moved by that, and lengths of sequences stay on the CPU unless the
        model needs them moved. A sampler, data set or loader with `set_epoch` is told each epoch.
        The random state of torch, NumPy, Python and the loaders is put back afterwards. A data
        set's own NumPy or Python generator is not rewound between runs.

    The optimizers:
        A dict gives them labels. One that takes only matrices gets those, and AdamW gets the other
        parameters. The default baseline cannot win against optimizers that you name. `groups` is
        as in `parameter_groups`. A rate that the race chose follows the width that
        `model_settings` gives, and your own rates stay as they are.

    The result:
        A run that raises an error is out, and if all runs fail, that error is raised. A run's
        `loss` is taken in eval mode on up to 256 training rows, or 4,096 without a validation
        loader. At a constant rate, a run stops once it has long failed to improve. If a time
        budget ends before any run does, you get the runs as they stand. The `Race` can be pickled
        for the same version of gradrace, with its models and without your data.
    """
    keywords = given_keywords(locals())
    training = Training(make_model, loss_fn, train_loader, validation_loader)
    options = Options.of("torch.race", keywords)
    _check_logging(options)
    # The result keeps the user's own call, but no logger, which may be impossible to pickle.
    request = Request(None, Options.of("torch.race", keywords | {"on_check": None}))
    if not (framework := adapted(training, keywords)):
        return run_race(training, options, partial(Race, request))
    options = Options.of("torch.race", framework.keywords)
    return run_race(framework.training, options, partial(AdaptedRace, framework, request))


def _check_logging(options: Options) -> None:
    """Raises an error for logs that cannot be written, before anything has been trained."""
    if not (options.on_check is None or callable(options.on_check)):
        raise InputError("on_check must be a function that takes one record, such as print.")
    if options.log_dir is not None:
        RunLogs(options.log_dir).close()
