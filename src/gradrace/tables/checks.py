"""Checks the options that say how a file is read."""

from dataclasses import replace
from typing import Any, Literal

from gradrace.base.errors import InputError
from gradrace.options import Options

_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "spaces": " "}
_DELIMITERS |= {"comma": ",", "semicolon": ";", "pipe": "|"}


def checked(options: Options) -> Options:
    """Returns the options with the delimiter as a character and the header's line as a number."""
    if options.date_order not in (None, "dmy", "mdy", "ymd"):
        raise InputError(
            "--date-order takes dmy, mdy or ymd, and not {given!r}.", given=options.date_order
        )
    if options.decimal not in (None, ".", ","):
        raise InputError("--decimal takes . or , and not {given!r}.", given=options.decimal)
    return replace(
        options,
        delimiter=None if options.delimiter is None else _delimiter(options.delimiter),
        header=None if options.header is None else _header_line(options.header),
    )


def _delimiter(given: Any) -> str:
    character = _DELIMITERS.get(str(given).lower(), str(given))
    if len(character) != 1 or character in '"\r\n.+-' or character.isalnum():
        raise InputError(
            "--delimiter {given!r} cannot separate columns. "
            "Give one character such as ';', or tab, or space.",
            given=given,
        )
    return character


def _header_line(given: Any) -> int | Literal["none"]:
    typed = str(given).strip().lower()
    if typed == "none":
        return "none"
    if not (typed.isdecimal() and len(typed) < 12 and int(typed) >= 1):
        raise InputError(
            "--header takes a line number from 1, or none, not {given!r}.", given=given
        )
    return int(typed)
