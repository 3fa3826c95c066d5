"""What a user asks of a picture, checked before any racing."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradrace.base.checks import to_number
from gradrace.base.errors import InputError, suggest
from gradrace.base.files import check_output

VIEWS = ("paths", "surface", "loss", "rates", "step", "frequency")
ENDINGS = (".html", ".png", ".svg", ".pdf", ".gif")

Limits = tuple[float, float]


@dataclass(frozen=True)
class Look:
    # None shows the paths beside the loss curves.
    view: str | None = None
    xlim: Limits | None = None
    ylim: Limits | None = None
    axes: tuple[str, str] | None = None
    title: str | None = None

    @classmethod
    def of(cls, view: Any, xlim: Any, ylim: Any, axes: Any, title: Any) -> "Look":
        if view is not None and (view := str(view).lower()) not in VIEWS:
            raise InputError(f"unknown view {view!r}. {suggest(view, VIEWS)}")
        names = None
        if axes is not None:
            first, second = (str(name).strip() for name in _pair("--axes", axes))
            if first == second:
                raise InputError(f"--axes names {first} twice.")
            names = first, second
        shown = None if title is None else str(title)
        return cls(view, _limits("--xlim", xlim), _limits("--ylim", ylim), names, shown)

    def check_file(self, file: str | os.PathLike[str], inputs: Iterable[object]) -> Path:
        path = Path(file).expanduser()
        if path.suffix.lower() not in ENDINGS:
            raise InputError(f"a report's name must end in {', '.join(ENDINGS)}, unlike {path}.")
        if path.suffix.lower() == ".gif" and self.view not in (None, "paths", "loss"):
            raise InputError(f"nothing moves in the {self.view} view. Save it as .png.")
        check_output(path, inputs)
        return path


def _pair(name: str, given: Any) -> list[Any]:
    if isinstance(given, str):
        given = given.replace("，", ",").split(",")
    if not isinstance(given, Iterable) or len(pair := list(given)) != 2:
        raise InputError(f"{name} takes two values with a comma between them.")
    return pair


def _limits(name: str, given: Any) -> Limits | None:
    if given is None:
        return None
    low, high = (to_number(name, value) for value in _pair(name, given))
    if not (low < high and high - low < 1e300):
        raise InputError(f"{name} must go from a lower value to a higher one.")
    return low, high
