"""Chooses the adapter for what the user gave. No framework is imported to find that out."""

from collections.abc import Iterator, Mapping
from typing import Any

from gradrace.api.request import TORCH_ARGUMENTS
from gradrace.base.errors import InputError
from gradrace.options import Options
from gradrace.torch.adapters.adapter import Adapted
from gradrace.torch.adapters.hugging_face import from_trainer, is_trainer
from gradrace.torch.adapters.lightning import from_module, lightning_module
from gradrace.torch.workload.isolation import isolated
from gradrace.torch.workload.training import Training


class Default(int):
    """A keyword's default. Unlike the same number from the user, it gives way to a `Trainer`'s."""


DEFAULT_SEED, DEFAULT_ACCUMULATE = Default(0), Default(1)


def given_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords that the user gave, in a form that can be read more than once."""
    return {
        name: list(value) if isinstance(value, Iterator) else value
        for name, value in arguments.items()
        if not (name in TORCH_ARGUMENTS or value is None or isinstance(value, Default))
    }


def adapted(given: Training, keywords: Mapping[str, Any]) -> Adapted | None:
    """Returns a framework's training as a race takes it, or None for a plain model."""
    options = Options.of("torch.race", keywords)
    if is_trainer(given.make_model):
        return from_trainer(given, keywords)
    if (module := lightning_module(given.make_model, options)) is not None:
        with isolated(options.seed, None, *given.loaders):
            return from_module(module, given, keywords)
    if given.train_loader is None:
        raise InputError(
            "train_loader is missing. Only a Hugging Face Trainer or a LightningModule brings "
            "its own."
        )
    return None
