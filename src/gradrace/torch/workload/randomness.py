"""Random state as a value, so that a race leaves its caller's as it was."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gradrace.torch.workload.loaders import parts_of


class _Accelerator:
    """One device's generator, by the calls that every kind of accelerator has."""

    def __init__(self, kind: str, index: int) -> None:
        self._module, self._device = torch.get_device_module(kind), torch.device(kind, index)

    def get_state(self) -> torch.Tensor:
        state: torch.Tensor = self._module.get_rng_state(self._device)
        return state

    def set_state(self, state: torch.Tensor) -> None:
        self._module.set_rng_state(state, self._device)

    def manual_seed(self, seed: int) -> None:
        self.set_state(torch.Generator(self._device).manual_seed(seed).get_state())


Generator = torch.Generator | _Accelerator


def generators_on(device: torch.device) -> list[Generator]:
    """Returns the generators that a model on this device draws from."""
    if device.type in ("cpu", "meta"):
        return [torch.default_generator]
    return [torch.default_generator, _Accelerator(device.type, device.index or 0)]


def generators_in_use() -> list[Generator]:
    """Returns the generators of the devices that run. Asking any other would start it."""
    if kind := torch.accelerator.current_accelerator():
        module = torch.get_device_module(kind.type)
        if getattr(module, "is_initialized", module.is_available)():
            devices = range(module.device_count())
            return [torch.default_generator, *(_Accelerator(kind.type, at) for at in devices)]
    return [torch.default_generator]


def generators_of(*loaders: Any) -> list[torch.Generator]:
    """Returns the generators that were given to the loaders, their samplers or their data sets."""
    given = [getattr(part, "generator", None) for part in parts_of(*loaders)]
    return list(dict.fromkeys(one for one in given if isinstance(one, torch.Generator)))


@dataclass(frozen=True)
class RandomState:
    """The state of Python's and NumPy's global generators, and of some of torch's."""

    python: Any
    numpy: Any
    generators: Sequence[tuple[Generator, torch.Tensor]]

    @classmethod
    def now(cls, generators: Sequence[Generator]) -> RandomState:
        states = [(generator, generator.get_state()) for generator in generators]
        return cls(random.getstate(), np.random.get_state(), states)

    def plain(self) -> list[Any]:
        """Returns the states without their generators, for a checkpoint."""
        return [self.python, self.numpy, [state for _, state in self.generators]]

    @classmethod
    def of_plain(cls, plain: list[Any], generators: Sequence[Generator]) -> RandomState:
        return cls(plain[0], plain[1], list(zip(generators, plain[2], strict=False)))

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        for generator, state in self.generators:
            generator.set_state(state)


@contextmanager
def seeded(seed: int, more: Sequence[Generator] = ()) -> Iterator[None]:
    """Seeds the global generators and these `more`, and afterwards puts back their state."""
    generators = [*generators_in_use(), *more]
    before = RandomState.now(generators)
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        before.restore()
