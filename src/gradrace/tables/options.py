"""What a user may settle about a file that leaves it ambiguous."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gradrace.base.errors import InputError
from gradrace.options import Options

# As a delimiter: any run of spaces and tabs.
SPACES = " "

_NAMED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": SPACES, "spaces": SPACES}
_NAMED_DELIMITERS |= {"comma": ",", "semicolon": ";", "pipe": "|"}


@dataclass(frozen=True)
class ReadOptions:
    """Options as users type them. None means "work it out from the file"."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: int | str | None = None
    sheet: int | str | None = None
    missing: tuple[str, ...] = ()
    date_order: str | None = None

    @classmethod
    def of(cls, options: Options) -> "ReadOptions":
        return cls(**{name: getattr(options, name) for name in options.about("reading")})

    def __post_init__(self) -> None:
        if self.date_order not in (None, "dmy", "mdy", "ymd"):
            raise InputError(f"--date-order takes dmy, mdy or ymd, and not {self.date_order!r}.")

    def delimiter_character(self) -> str | None:
        if self.delimiter is None:
            return None
        character = _NAMED_DELIMITERS.get(self.delimiter.lower(), self.delimiter)
        if len(character) != 1 or character in '"\r\n.+-' or character.isalnum():
            raise InputError(
                f"--delimiter {self.delimiter!r} cannot separate columns. "
                "Give one character such as ';', or tab, or space."
            )
        return character

    def decimal_mark(self) -> str | None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal takes . or , and not {self.decimal!r}.")
        return self.decimal

    def header_line(self) -> int | Literal["none"] | None:
        if self.header is None:
            return None
        typed = str(self.header).strip().lower()
        if typed == "none":
            return "none"
        if not (typed.isdecimal() and len(typed) < 12 and int(typed) >= 1):
            raise InputError(f"--header takes a line number from 1, or none, not {self.header!r}.")
        return int(typed)


@dataclass(frozen=True)
class Hints:
    """What is known of a file beforehand: from the command, or from a model."""

    target: str | None = None
    # The keys of its columns' names.
    names: frozenset[str] = frozenset()
    # For numbers that could be read either way.
    decimal: str | None = None
    encoding: str | None = None
    headerless: bool = False
    # The user's own words for "no value".
    missing: Sequence[str] = ()
    # Training's categories.
    levels: Container[str] = ()
    # Training had no header, and only a label and a text. So each line may be a text alone.
    lone_text: bool = False


def is_partitioned(given: Any) -> bool:
    """Whether it is a Dask data frame, or like one."""
    return hasattr(type(given), "npartitions")
