"""Keeps a race or a check apart from its caller's random state, modes and loaders."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradrace.base.errors import InputError
from gradrace.torch.workload.loaders import borrowed
from gradrace.torch.workload.randomness import RandomState, generators_of, seeded

_PRECISIONS = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    **dict.fromkeys(("float32", "fp32"), None),
}


@contextmanager
def isolated(seed: int, precision: Any, *loaders: Any) -> Iterator[dict[str, torch.dtype | None]]:
    """Sets the caller's random state, modes and loaders aside. Gives autocast's type, by device.

    Inside the caller's autocast, the optimizers' own products would lose their precision, and the
    cast weights would be cached, and so never change. Nothing is compiled, since Dynamo's marks on
    the user's code would last: it gives up on code that it meets under a dispatch mode, or in too
    many variants.
    """
    name = str(precision).lower().removeprefix("torch.").removesuffix("-mixed")
    if precision is not None and name not in _PRECISIONS:
        raise InputError(
            "precision must be bfloat16, float16 or float32, not {given!r}.", given=precision
        )
    kinds = {"cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")}
    active = {
        kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)
    }
    generators = generators_of(*loaders)
    theirs = RandomState.now(generators)
    with (
        borrowed(*loaders),
        seeded(seed),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
    ):
        try:
            for kind in active:
                torch.set_autocast_enabled(kind, False)
            yield {**active} if precision is None else dict.fromkeys(kinds, _PRECISIONS[name])
        finally:
            theirs.restore()
            for kind in active:
                torch.set_autocast_enabled(kind, True)
