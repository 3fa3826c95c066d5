"""Keeps a race apart from its caller: random state as a value, and models that share nothing."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def generators_of(*loaders: Any) -> list[torch.Generator]:
    """torch's own, and those that were given to the loaders or their samplers."""
    samplers = [getattr(one, key, None) for one in loaders for key in ("sampler", "batch_sampler")]
    holders = [*loaders, *samplers, *(getattr(one, "sampler", None) for one in samplers)]
    given = [getattr(holder, "generator", None) for holder in holders]
    return [torch.default_generator, *(one for one in given if isinstance(one, torch.Generator))]


def generators_on(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


@dataclass(frozen=True)
class RandomState:
    python: Any
    numpy: Any
    generators: Sequence[tuple[torch.Generator, torch.Tensor]]

    @classmethod
    def now(cls, generators: Sequence[torch.Generator]) -> RandomState:
        states = [(generator, generator.get_state()) for generator in generators]
        return cls(random.getstate(), np.random.get_state(), states)

    def plain(self) -> list[Any]:
        return [self.python, self.numpy, [state for _, state in self.generators]]

    @classmethod
    def of_plain(cls, plain: list[Any], generators: Sequence[torch.Generator]) -> RandomState:
        return cls(plain[0], plain[1], list(zip(generators, plain[2], strict=True)))

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        for generator, state in self.generators:
            generator.set_state(state)


@contextmanager
def seeded(seed: int, generators: Sequence[torch.Generator]) -> Iterator[None]:
    """Afterwards everything is as it was before."""
    before = RandomState.now(generators)
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.manual_seed(seed)
            for generator in generators:
                generator.manual_seed(seed)
            yield
        finally:
            before.restore()


def copied(model: nn.Module, device: Any = None) -> nn.Module:
    """A plain deep copy refuses a derived weight, and takes a slice's whole stack along."""
    held = (original for module in model.modules() for original in vars(module).values())
    derived = [
        original for original in held if isinstance(original, Tensor) and not original.is_leaf
    ]
    copies: dict[int, Any] = {}
    for original in (*model.parameters(), *model.buffers(), *derived):
        if not nn.parameter.is_lazy(original) and type(original) in (Tensor, nn.Parameter):
            tensor = original.detach().to(device or original.device, copy=True)
            is_parameter = isinstance(original, nn.Parameter)
            copies[id(original)] = (
                nn.Parameter(tensor, original.requires_grad) if is_parameter else tensor
            )
    return copy.deepcopy(model, copies)
