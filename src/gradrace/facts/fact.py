"""The base of all facts."""

from collections.abc import Iterable
from typing import Any, ClassVar, dataclass_transform

from gradrace.base.messages import Template, say
from gradrace.base.wording import separated


# Making hundreds of real dataclasses would add a tenth of a second to every command.
@dataclass_transform(kw_only_default=True, frozen_default=True)
class Fact:
    """Something that was found out. A subclass declares its fields, and `str` words it."""

    sentence: ClassVar[Template]

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def __str__(self) -> str:
        return say(self.sentence, **vars(self))

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({values})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)


def sentences(facts: Iterable[Fact]) -> list[str]:
    """Returns the wording of each fact."""
    return [str(fact) for fact in facts]


def paragraph(parts: Iterable[Fact | str]) -> str:
    """Returns facts, or sentences that are worded already, side by side."""
    return separated(map(str, parts), " ")
