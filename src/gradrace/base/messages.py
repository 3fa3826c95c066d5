"""Fills in messages. Each is written as whole sentences with named placeholders.

A message that is never glued from pieces can be found, reworded and translated as a whole.
Besides Python's own formats, a placeholder may have one of these:

| placeholder        | gives                                                   |
|--------------------|---------------------------------------------------------|
| {loss:number}      | a number to six digits, as 1e-5 and not 1e-05           |
| {loss:3 digits}    | the same, to so many digits                             |
| {count:# rows}     | a count with its noun, as in 1 row and 2,000 rows       |
| {name:quoted}      | a name, or a list of them, in quotes and cut if long    |
| {names:list}       | a, b, c. A mapping of numbers gives a = 1, b = 2        |
| {names:and}        | a, b and c                                              |
| {names:or}         | a or b or c                                             |
| {word:shell}       | a word that is safe to paste into a shell               |
"""

import shlex
from collections.abc import Mapping, Sized
from string import Formatter
from typing import Any, NamedTuple

from gradrace.base.language import language as language
from gradrace.base.language import speaking as speaking
from gradrace.base.wording import counted, joined, listed, number, quoted, quoted_list


class Plural(NamedTuple):
    """Two forms of a message. `by` names the count, or the list, that chooses between them."""

    by: str
    one: str
    many: str


Template = str | Plural


class _Formatter(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        match format_spec.split(" ", 1):
            case ["number"]:
                return number(value)
            case [digits, "digits"]:
                return number(value, int(digits))
            case ["#", noun]:
                return counted(value, noun)
            case ["quoted"]:
                return quoted(value) if isinstance(value, str) else quoted_list(list(value))
            case ["list"]:
                values = value.values() if isinstance(value, Mapping) else None
                return listed(list(map(str, value)), values)
            case ["and"]:
                return joined(list(map(str, value)))
            case ["or"]:
                return " or ".join(map(str, value))
            case ["shell"]:
                return shlex.quote(str(value))
        return format(value, format_spec)


def translated(template: str) -> str:
    """Returns the template in the present language, with its placeholders still to be filled."""
    return template


def say(template: Template, /, **values: Any) -> str:
    """Returns the message with its placeholders filled in. Values are never read as templates.

    >>> say("Dropped {count:# rows} with a blank in {columns:quoted}.", count=1, columns=["a", "b"])
    "Dropped 1 row with a blank in 'a', 'b'."
    >>> say(Plural("names", "{names:and} is fixed.", "{names:and} are fixed."), names=["a", "b"])
    'a and b are fixed.'
    """
    if isinstance(template, Plural):
        amount = values[template.by]
        is_one = (len(amount) if isinstance(amount, Sized) else amount) == 1
        template = template.one if is_one else template.many
    return _Formatter().vformat(translated(template), (), values)
