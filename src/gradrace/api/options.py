"""The options that say what to race on, as every front passes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

from gradrace.base.errors import InputError

if TYPE_CHECKING:
    from gradrace.fitting.penalties import Wanted

Columns = str | int | Sequence[str | int]

_DEFAULTS = {"scale": True, "log_target": False, "noise": 0, "args": (), "fit_intercept": True}
SWITCHED_OFF = {"scale": "--no-scale", "fit_intercept": "--no-intercept"}


def flag_of(keyword: str) -> str:
    return SWITCHED_OFF.get(keyword) or f"--{keyword.replace('_', '-')}"


@dataclass(frozen=True)
class Options:
    """Each is None, or else what the user gave, not yet checked."""

    @classmethod
    def picked(cls, options: Mapping[str, Any]) -> Self:
        """This group's share of a call's keywords. A switch at its default counts as not given."""
        given = {field.name: options.get(field.name) for field in fields(cls)}
        for name, default in _DEFAULTS.items():
            if type(given.get(name)) in (bool, int, float, tuple) and given[name] == default:
                given[name] = None
        return cls(**given)

    def refuse_for(self, what: str) -> None:
        """An option that would do nothing is an error, never ignored."""
        for name in self.given():
            raise InputError(f"{flag_of(name)} does not apply to {what}.")

    def given(self) -> list[str]:
        names = (own.name for own in fields(self) if own.name not in ("wanted", "scores"))
        return [name for name in names if getattr(self, name) is not None]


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
    drop: Columns | None = None
    categorical: Columns | None = None
    text: Columns | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: int | str | None = None
    sheet: int | str | None = None
    missing: str | float | Sequence[str | float] | None = None
    date_order: str | None = None


@dataclass(frozen=True)
class DataOptions(Options):
    task: str | None = None
    loss: str | None = None
    l2: float | None = None
    l1: float | None = None
    hidden: Any = None
    # A column, or for arrays a weight for each row.
    weight: Any = None
    class_weight: str | Mapping[Any, float] | None = None
    log_target: bool | None = None
    scale: bool | None = None
    validation: Any = None
    # A fit's alone. The first two name a column, or for arrays have a value for each row.
    group: Any = None
    time: Any = None
    cv: Any = None
    fit_intercept: bool | None = None
    # No user gives these: the penalty that is to be chosen, and whether the model is to be scored.
    wanted: Wanted | None = None
    scores: bool | None = None
