"""The reports that a command was asked for, checked before it sets to work."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from gradrace.base.errors import InputError
from gradrace.problems.problem import Problem
from gradrace.report.options import Look
from gradrace.report.plane import axis_places


@dataclass(frozen=True)
class Reports:
    files: list[Path]
    look: Look

    @classmethod
    def of(cls, options: dict[str, Any], inputs: Iterable[object]) -> "Reports":
        """Takes its own options out of `options`."""
        given = {field.name: options.pop(field.name, None) for field in fields(Look)}
        named = options.pop("report") or []
        for name, value in given.items():
            if value is not None and not named:
                raise InputError(
                    f"--{name} shapes a picture. Ask for one, as with --report race.png."
                )
        look, listed = Look.of(**given), [named] if isinstance(named, str | os.PathLike) else named
        return cls([look.check_file(file, inputs) for file in listed], look)

    def check_axes(self, problem: Problem) -> None:
        if self.look.axes:
            axis_places(problem, self.look.axes)
        if self.look.view == "surface" and len(problem.start) == 1:
            raise InputError("one variable has a curve, not a surface. Use --view paths.")
