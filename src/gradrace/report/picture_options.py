"""What a user asks of a picture, checked before any racing."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path

from gradrace.base.errors import InputError, suggest
from gradrace.base.files import check_output
from gradrace.notation.tokens import canonical
from gradrace.options import Options
from gradrace.problems.problem import Problem

ENDINGS = (".html", ".png", ".svg", ".pdf", ".gif")

Limits = tuple[float, float]


@dataclass(frozen=True)
class PictureOptions:
    # None shows the paths beside the loss curves.
    view: str | None = None
    xlim: Limits | None = None
    ylim: Limits | None = None
    axes: tuple[str, str] | None = None
    title: str | None = None

    @classmethod
    def of(cls, options: Options) -> "PictureOptions":
        return cls(*(getattr(options, each.name) for each in fields(cls)))

    def check_file(self, file: str | os.PathLike[str], inputs: Iterable[object]) -> Path:
        path = Path(file).expanduser()
        if path.suffix.lower() not in ENDINGS:
            raise InputError(f"a report's name must end in {', '.join(ENDINGS)}, unlike {path}.")
        if path.suffix.lower() == ".gif" and self.view not in (None, "paths", "loss"):
            raise InputError(f"nothing moves in the {self.view} view. Save it as .png.")
        check_output(path, inputs)
        return path

    def check_problem(self, problem: Problem, has_lists: bool) -> None:
        if self.axes:
            axis_places(problem, self.axes)
        if self.view == "surface" and problem.size == 1:
            raise InputError("one variable has a curve, not a surface. Use --view paths.")
        if self.view == "settings" and not has_lists:
            raise InputError(
                "the settings view needs --tune, or a list as in --optimizer momentum:gamma=0.5,0.9"
            )


def axis_places(problem: Problem, axes: tuple[str, str]) -> list[int]:
    names = problem.parameter_names()
    if len(names) < 2:
        raise InputError("--axes needs a problem with two or more named parameters.")
    wanted = [name if name in names else canonical(name) for name in axes]
    for name in wanted:
        if name not in names:
            raise InputError(f"--axes names {name!r}, which is unknown. {suggest(name, names)}")
    return [names.index(name) for name in wanted]
