"""What a user may settle about a file that leaves it ambiguous."""

from dataclasses import dataclass
from typing import Literal

from gradrace.results.errors import InputError

SPACES = " "
"""As a delimiter: any run of spaces and tabs."""

_NAMED_DELIMITERS = {
    "tab": "\t",
    "\\t": "\t",
    "space": SPACES,
    "spaces": SPACES,
    "comma": ",",
    "semicolon": ";",
    "pipe": "|",
}


@dataclass(frozen=True)
class ReadOptions:
    """Options as users type them. None means "work it out from the file"."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: int | str | None = None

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
