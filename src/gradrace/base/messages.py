"""Fills in messages, in the present language. Each is whole sentences with named placeholders.

A message that is never glued from pieces can be found, reworded and translated as a whole.
Besides Python's own formats, a placeholder may have one of these:

| placeholder        | gives                                                   | in Chinese |
|--------------------|---------------------------------------------------------|------------|
| {loss:number}      | a number to six digits, as 1e-5 and not 1e-05           |            |
| {loss:3 digits}    | the same, to so many digits                             |            |
| {count:# rows}     | a count with its noun, as in 1 row and 2,000 rows       |            |
| {name:quoted}      | a name, or a list of them, in quotes and cut if long    | “a”、“b”   |
| {names:list}       | a, b, c. A mapping of numbers gives a = 1, b = 2        | a、b、c    |
| {names:and}        | a, b and c                                              | a、b 和 c  |
| {names:or}         | a or b or c                                             | a 或 b     |
| {parts:clauses}    | a, b, c                                                 | a，b，c    |
| {parts:semicolons} | a; b; c                                                 | a；b；c    |
| {point:commas}     | a, b, c, as in mathematics                              | a, b, c    |
| {word:shell}       | a word that is safe to paste into a shell               |            |
"""

import shlex
from collections.abc import Mapping, Sized
from string import Formatter
from typing import Any, NamedTuple

from gradrace.base.language import ENGLISH, catalogue, language, speaking
from gradrace.base.wording import (
    counted,
    in_quotes,
    joined,
    listed,
    number,
    punctuation,
    quoted,
    quoted_list,
    run_together,
    separated,
)


class Plural(NamedTuple):
    """Two forms of a message. `by` names the count, or the list, that chooses between them."""

    by: str
    one: str
    many: str


Template = str | Plural


class _Formatter(Formatter):
    def filled(self, template: str, values: Mapping[str, Any]) -> str:
        pieces = []
        for text, name, spec, conversion in self.parse(template):
            pieces.append(text)
            if name is not None:
                value = self.convert_field(values[name], conversion)
                pieces.append(self.format_field(value, (spec or "").format_map(values)))
        return run_together(pieces)

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        if conversion == "r" and isinstance(value, str):
            return in_quotes(value)
        return super().convert_field(value, conversion)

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
            case ["list" | "clauses" | "commas"] if isinstance(value, Mapping):
                return listed(list(map(str, value)), value.values())
            case ["list"]:
                return listed(list(map(str, value)), comma=punctuation().item)
            case ["clauses"]:
                return listed(list(map(str, value)), comma=punctuation().clause)
            case ["commas"]:
                return listed(list(map(str, value)))
            case ["semicolons"]:
                return separated(map(str, value), punctuation().semicolon)
            case ["and"]:
                return joined(list(map(str, value)))
            case ["or"]:
                return separated(map(str, value), punctuation().either)
            case ["shell"]:
                return shlex.quote(str(value))
        return format(value, format_spec)


def translatable(template: str) -> str:
    """Marks a template that is worded elsewhere, so that the catalogues get it."""
    return template


def translated(template: str) -> str:
    """Returns the template in the present language, with its placeholders still to be filled."""
    return catalogue(language()).get(template, template)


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
    translation = catalogue(language()).get(template)
    # A message without a translation is English throughout, in its lists and quotes too.
    with speaking(None if translation else ENGLISH):
        return _Formatter().filled(translation or template, values)
