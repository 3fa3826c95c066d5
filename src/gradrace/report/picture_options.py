"""The options that shape a picture, and the checks on them that come before any racing."""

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
    """What a user asks of a picture. Without a view, it shows the paths beside the loss curves."""

    view: str | None = None
    xlim: Limits | None = None
    ylim: Limits | None = None
    axes: tuple[str, str] | None = None
    title: str | None = None

    @classmethod
    def of(cls, options: Options) -> "PictureOptions":
        """Returns those of a call's options that shape its pictures."""
        return cls(*(getattr(options, each.name) for each in fields(cls)))

    def check_file(self, file: str | os.PathLike[str], inputs: Iterable[object]) -> Path:
        """Returns the file's path, or raises if this picture cannot be written there."""
        path = Path(file).expanduser()
        if path.suffix.lower() not in ENDINGS:
            raise InputError(
                "a report's name must end in {endings:list}, unlike {path}.",
                endings=ENDINGS,
                path=path,
            )
        if path.suffix.lower() == ".gif" and self.view not in (None, "paths", "loss"):
            raise InputError("nothing moves in the {view} view. Save it as .png.", view=self.view)
        check_output(path, inputs)
        return path

    def check_problem(self, problem: Problem, has_lists: bool) -> None:
        """Raises if the race cannot be drawn so. `has_lists` says whether any setting varies."""
        if self.axes:
            axis_indices(problem, self.axes)
        if self.view == "surface" and problem.size == 1:
            raise InputError("one variable has a curve, not a surface. Use --view paths.")
        if self.view == "settings" and not has_lists:
            raise InputError(
                "the settings view needs --tune, or a list as in --optimizer momentum:gamma=0.5,0.9"
            )


def axis_indices(problem: Problem, axes: tuple[str, str]) -> list[int]:
    """Returns the indices of the two parameters that --axes names."""
    names = problem.parameter_names()
    if len(names) < 2:
        raise InputError("--axes needs a problem with two or more named parameters.")
    wanted = [name if name in names else canonical(name) for name in axes]
    for name in wanted:
        if name not in names:
            raise InputError(
                "--axes names {name!r}, which is unknown. {suggestion}",
                name=name,
                suggestion=suggest(name, names),
            )
    return [names.index(name) for name in wanted]
