"""The options that say what to race on, as every front passes them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from gradrace.results.errors import InputError


@dataclass(frozen=True)
class Options:
    """Each is None, or else what the user gave, not yet checked."""

    def refuse_for(self, what: str) -> None:
        """An option that would do nothing is an error, never ignored."""
        for name in self.given():
            flag = "no-scale" if name == "scale" else name.replace("_", "-")
            raise InputError(f"--{flag} does not apply to {what}.")

    def given(self) -> list[str]:
        return [f.name for f in fields(self) if getattr(self, f.name) is not None]


@dataclass(frozen=True)
class FormulaOptions(Options):
    start: str | float | Sequence[float] | Mapping[str, float] | None = None
    noise: float | None = None


@dataclass(frozen=True)
class FunctionOptions(Options):
    jac: Any = None
    args: Any = None


@dataclass(frozen=True)
class FileOptions(Options):
    target: str | int | None = None
    drop: str | int | Sequence[str | int] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: int | str | None = None


@dataclass(frozen=True)
class DataOptions(Options):
    task: str | None = None
    loss: str | None = None
    l2: float | None = None
    scale: bool | None = None
    validation: float | str | os.PathLike[str] | tuple[Any, Any] | None = None
