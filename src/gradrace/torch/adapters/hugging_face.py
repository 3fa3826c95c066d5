"""Takes a race's parts from a Hugging Face `Trainer`, which is left as it was."""

from __future__ import annotations

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn

from gradrace.base.errors import InputError
from gradrace.facts import frameworks as facts
from gradrace.facts.fact import Fact
from gradrace.options import Options
from gradrace.torch.adapters.adapter import (
    Adapted,
    RunLength,
    base_class,
    overridden,
    own_copy,
    refuse_settings,
)
from gradrace.torch.adapters.own_optimizer import Built, OwnOptimizer, follows_metric, freeze
from gradrace.torch.adapters.trainer_steps import TrainerSteps
from gradrace.torch.workload.isolation import isolated
from gradrace.torch.workload.own_step import OwnStep
from gradrace.torch.workload.training import Training

# The race has a loop of its own, so it cannot follow a subclass that changes one of these.
_LOOP_METHODS = (
    *("training_step", "train", "_inner_training_loop", "_run_epoch", "_wrap_model"),
    "_clip_grad_norm",
)
# Nor can it follow these arguments, if they are set.
_REFUSED_ARGUMENTS = (
    *("deepspeed", "fsdp", "parallelism_config", "neftune_noise_alpha", "auto_find_batch_size"),
)
# The methods by which a subclass builds an optimizer that its arguments do not name.
_OPTIMIZER_METHODS = (
    *("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler"),
    *("get_optimizer_cls_and_kwargs", "get_decay_parameter_names"),
)
# Optimizers whose names hold one of these step inside the backward pass.
_IN_BACKWARD = "lomo", "layerwise"


def is_trainer(value: Any) -> bool:
    return _trainer_class(value) is not None


def _trainer_class(value: Any) -> Any:
    return base_class(value, "Trainer", ["transformers"])


def from_trainer(given: Training, keywords: Mapping[str, Any]) -> Adapted:
    """Returns the trainer's training. Keywords and loaders that the user gave override its own."""
    trainer = given.make_model
    _refuse_what_cannot_be_honoured(trainer, given, keywords)
    keywords = _keywords_of(trainer.args, keywords)
    options, notes = Options.of("torch.race", keywords), _notes_on_callbacks(trainer)
    held_out_name = _held_out_name(trainer)
    with isolated(options.seed, options.precision, trainer.train_dataset) as precisions:
        device = torch.device(keywords["device"])
        steps = TrainerSteps(trainer, device, precisions.get(device.type))
        training, validation = given.loaders
        if training is None:
            training = steps.train_loader()
        if validation is None and trainer.eval_dataset is not None:
            validation = steps.eval_loader(held_out_name)
            if held_out_name and len(trainer.eval_dataset) > 1:
                notes.append(facts.OneOfSeveralHeldOut(name=held_out_name))
    with isolated(options.seed, None, training):
        length = steps.plan(RunLength.of(training, options, trainer.args.num_train_epochs))
        own = None if "baseline" in keywords else _own_optimizer(trainer, steps, length.steps)
    if not (options.steps or options.epochs):
        keywords["steps"] = length.steps
    if "rank_by" not in keywords and validation is not None:
        keywords["rank_by"] = _measure(trainer, steps, held_out_name, given.validation_loader)
    if own:
        keywords["baseline"] = own.baseline
        notes += own.notes
    make_model = _ModelMaker.of(trainer, own.left_out if own else ())
    parts = Training(make_model, OwnStep(steps), training, validation, notes)
    return Adapted(parts, keywords, own, copy.copy(trainer.args))


def _refuse_what_cannot_be_honoured(
    trainer: Any, given: Training, keywords: Mapping[str, Any]
) -> None:
    if given.loss_fn is not None or "split" in keywords:
        raise InputError(
            "a Trainer brings its own loss, so it takes neither loss_fn nor split. For another "
            "loss, give the Trainer a compute_loss_func."
        )
    args = trainer.args
    if names := [name for name in _REFUSED_ARGUMENTS if getattr(args, name, None)]:
        raise InputError(
            "a race cannot honour {names:and} in the trainer's arguments. Race a trainer without "
            "that.",
            names=names,
        )
    if methods := overridden(trainer, _trainer_class(trainer), _LOOP_METHODS):
        raise InputError(
            "{trainer} overrides {methods:and}, which a race cannot honour, since it has its own "
            "loop. It does honour compute_loss.",
            trainer=type(trainer).__name__,
            methods=methods,
        )
    is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    if is_sharded or trainer.is_model_parallel or args.world_size > 1 or args.n_gpu > 1:
        raise InputError(
            "a race trains on one device, so it cannot honour DeepSpeed, FSDP or other parallel "
            "training. Run one process, and choose a GPU with CUDA_VISIBLE_DEVICES."
        )
    if trainer.train_dataset is None and given.train_loader is None:
        raise InputError("the trainer has no train_dataset.")
    if trainer.model_init is None:
        refuse_settings(keywords.get("model_settings"))


def _keywords_of(args: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the race's keywords for these `TrainingArguments`, and over them the given ones."""
    keywords = {
        "seed": args.seed,
        "device": args.device,
        "accumulate": args.gradient_accumulation_steps,
    }
    if args.max_grad_norm and args.max_grad_norm > 0:
        keywords["clip"] = args.max_grad_norm
    if args.bf16 or args.fp16:
        keywords["precision"] = "bfloat16" if args.bf16 else "float16"
    if given.keys().isdisjoint({"steps", "epochs"}):
        if args.max_steps > 0:
            keywords["steps"] = args.max_steps
        elif float(args.num_train_epochs).is_integer():
            keywords["epochs"] = int(args.num_train_epochs)
    return keywords | dict(given)


def _notes_on_callbacks(trainer: Any) -> list[Fact]:
    """Names the callbacks that may do more than to log, and that a race does not run."""
    kinds = [type(callback) for callback in trainer.callback_handler.callbacks]
    names = [
        kind.__name__
        for kind in kinds
        if not kind.__module__.startswith("transformers.") or "Stopping" in kind.__name__
    ]
    return [facts.CallbacksNotRun(names=names)] if names else []


def _metric_key(args: Any) -> str | None:
    """Returns the key of `metric_for_best_model` among the metrics of an evaluation."""
    name = args.metric_for_best_model
    return f"eval_{name.removeprefix('eval_')}" if name else None


def _held_out_name(trainer: Any) -> str | None:
    """Of several evaluation sets, returns the one that the trainer's metric names, or the first."""
    if not isinstance(trainer.eval_dataset, dict):
        return None
    key, names = _metric_key(trainer.args) or "", list(trainer.eval_dataset)
    named = [name for name in names if key.startswith(f"eval_{name}_")]
    return str(max(named, key=len, default=names[0]))


def _measure(trainer: Any, steps: TrainerSteps, name: str | None, loader: Any) -> Any:
    """Returns what ranks the runs as the trainer ranks its checkpoints, if it does."""
    args, prefix = trainer.args, f"eval_{name}" if name else "eval"
    if not (key := _metric_key(args)):
        return None
    if key in ("eval_loss", f"{prefix}_loss") and not args.greater_is_better:
        return "validation-loss"
    if loader is not None:
        raise InputError(
            "the trainer takes {metric:quoted} on its own eval_dataset. With a validation_loader, "
            "give rank_by too.",
            metric=args.metric_for_best_model,
        )
    return _Metric(steps, name, prefix, key, bool(args.greater_is_better))


@dataclass(frozen=True)
class _Metric:
    """A model's score by one of the trainer's metrics, negated if lower is better."""

    steps: TrainerSteps
    # The name of the evaluation set, if there are several, and what its metrics begin with.
    held_out: str | None
    prefix: str
    key: str
    is_greater_better: bool

    def __call__(self, model: nn.Module) -> float:
        metrics = self.steps.evaluate(model, self.held_out, self.prefix)
        if self.key not in metrics:
            raise InputError(
                "metric_for_best_model asks for {key:quoted}, but the trainer's evaluation gives "
                "only {keys:quoted}.",
                key=self.key,
                keys=list(metrics),
            )
        return float(metrics[self.key] if self.is_greater_better else -metrics[self.key])


@dataclass(frozen=True)
class _ModelMaker:
    """Makes the model as `Trainer.train` does before its first step."""

    model: nn.Module | None
    model_init: Callable[..., nn.Module] | None
    tokenizer: Any
    # The keywords for activation checkpointing, or None without it.
    checkpointing: Mapping[str, Any] | None
    frozen: Sequence[str]

    @classmethod
    def of(cls, trainer: Any, frozen: Sequence[str]) -> _ModelMaker:
        transformers, args = import_module("transformers"), trainer.args
        kinds = transformers.PreTrainedTokenizerBase, transformers.ProcessorMixin
        tokenizer = trainer.processing_class
        maker = cls(
            model=None if trainer.model_init else trainer.model,
            model_init=trainer.model_init,
            tokenizer=tokenizer if isinstance(tokenizer, kinds) else None,
            checkpointing=None,
            frozen=frozen,
        )
        if not args.gradient_checkpointing:
            return maker
        return replace(maker, checkpointing=args.gradient_checkpointing_kwargs or {})

    def __call__(self, **settings: Any) -> nn.Module:
        made = _initialised(self.model_init, settings) if self.model_init else self.model
        assert made is not None
        model: Any = own_copy(made)
        align = getattr(import_module("transformers.trainer"), "align_special_tokens", None)
        if align and self.tokenizer is not None and hasattr(model, "config"):
            align(model, self.tokenizer)
        if self.checkpointing is not None:
            _enable_checkpointing(model, dict(self.checkpointing))
        freeze(model, self.frozen)
        return model  # type: ignore[no-any-return]


def _enable_checkpointing(model: Any, keywords: dict[str, Any]) -> None:
    # Newer versions of transformers have renamed the method, and added these two settings.
    newer = {key: keywords.pop(key) for key in ("every_n_layers", "offload") if key in keywords}
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)(keywords or None, **newer)


def _initialised(model_init: Callable[..., nn.Module], settings: dict[str, Any]) -> nn.Module:
    """Calls `model_init` with the settings: as keywords if it has those, and else as its trial."""
    parameters = inspect.signature(model_init).parameters
    filled = model_init.keywords if isinstance(model_init, partial) else {}
    trial = [name for name in parameters if name not in filled][:1]
    if settings.keys() <= parameters.keys():
        return model_init(*(None for name in trial if name not in settings), **settings)
    if not trial:
        raise InputError(
            "model_init does not take {names:quoted}. Give it those keywords, or one argument for "
            "a dict of the settings.",
            names=[name for name in settings if name not in parameters],
        )
    return model_init(settings)


def _own_optimizer(trainer: Any, steps: TrainerSteps, length: int) -> OwnOptimizer:
    """Returns the optimizer and the scheduler that the trainer would train with."""
    args = trainer.args
    if any(word in args.optim.value for word in _IN_BACKWARD):
        raise InputError(
            "optim={name!r} steps inside the backward pass, which a race cannot honour. Give "
            "another as baseline=.",
            name=args.optim.value,
        )
    has_own_scheduler = trainer.lr_scheduler is not None and not trainer._created_lr_scheduler
    if has_own_scheduler and trainer.state.global_step:
        raise InputError(
            "the scheduler in the trainer's optimizers has been stepped, so it cannot begin "
            "again. Race a new trainer, or give baseline=."
        )
    # After a training, `model_init` builds everything anew, and a `model` keeps its optimizer.
    optimizer = None if trainer.model_init else trainer.optimizer
    scheduler = trainer.lr_scheduler if has_own_scheduler else None

    def build(model: nn.Module) -> Built:
        copies = _moved_over(optimizer, scheduler, trainer.model, model)
        made, schedule = steps.optimizers(model, *copies, length)
        is_stepped = not follows_metric(schedule)
        return Built(made, [schedule], lambda _: schedule.step() if is_stepped else None)

    own = OwnOptimizer(build, trainer.model, length)
    if not (scheduler or overridden(trainer, _trainer_class(trainer), _OPTIMIZER_METHODS)):
        own.settings["scheduler"] = args.lr_scheduler_type.value
        if warmup := args.get_warmup_steps(length):
            own.settings["warmup"] = warmup
        own.is_named = optimizer is None and trainer.optimizer_cls_and_kwargs is None
    return own


def _moved_over(optimizer: Any, scheduler: Any, old: nn.Module, new: nn.Module) -> tuple[Any, Any]:
    """Returns unused copies of the user's optimizer and scheduler, for another model."""
    if optimizer is None:
        return None, None
    # After a training, accelerate has wrapped it.
    is_used = type(optimizer).__module__.startswith("accelerate.")
    optimizer = optimizer.optimizer if is_used else optimizer
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise InputError(
            "the trainer's optimizer has hooks, which a copy would lose. Give baseline=."
        )
    twins = dict(new.named_parameters())
    copies: dict[int, Any] = {id(param): twins[name] for name, param in old.named_parameters()}
    if is_used:
        copies[id(optimizer.state)] = defaultdict(dict)
    optimizer, scheduler = copy.deepcopy((optimizer, scheduler), copies)
    for group in optimizer.param_groups if is_used else ():
        group["lr"] = group.pop("initial_lr", group["lr"])
    return optimizer, scheduler
