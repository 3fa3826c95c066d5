"""Sentences that tell the user what was done to each column."""

from gradrace.base.wording import quoted, quoted_list
from gradrace.tables.columns.durations import FORMS, LONG, MIXED, SHORT
from gradrace.tables.columns.kinds import Field
from gradrace.tables.columns.levels import POOLED_LEVEL
from gradrace.tables.formats.amounts import TIMES
from gradrace.tables.formats.raw import BLANK_WORDS

_MOST_COUNTS = 12


def notes_on_features(fields: list[Field], blanks: list[int]) -> list[str]:
    categories = [field for field in fields if field.kind == "category"]
    counts = dict(zip((field.name for field in fields), blanks, strict=True))
    dates = [field.name for field in fields if field.kind == "date"]
    return [
        *_blanks(
            "Filled blanks with the column's mean",
            [f for f in fields if f.kind in ("number", "date")],
            counts,
        ),
        *_naming("Encoded as categories", [field.name for field in categories]),
        *_naming(
            f"Joined the rare values into one category, {POOLED_LEVEL}",
            [field.name for field in categories if POOLED_LEVEL in field.levels[-1:]],
        ),
        *_blanks("Took blanks as a category of their own", categories, counts),
        *_naming("Turned dates and times into a trend and cycles", dates),
        *_naming("Hashed as words and pairs of words", [f.name for f in fields if f.bag]),
        *notes_on_spelling(fields),
    ]


def notes_on_spelling(fields: list[Field]) -> list[str]:
    forms = {field.name: field.form for field in fields if field.kind == "number" and field.form}
    units = [name for name, form in forms.items() if form not in FORMS and form[0] != TIMES]
    shares = [name for name in units if forms[name] == "%"]
    return [
        *_naming("Read as numbers without their unit", [n for n in units if n not in shares]),
        *_naming("Read percentages as fractions, so 5% as 0.05", shares),
        *_naming(
            "Took a 0 without the unit as a blank, since it lies far below the other values",
            [field.name for field in fields if field.zero_is_blank],
        ),
        *_naming(
            "Read forms such as 5k, 1.2万 and (40) as 5000, 12000 and -40",
            [f.name for f in fields if f.multiplied],
        ),
        *_naming(
            "Read as durations in seconds",
            [n for n, form in forms.items() if form in (LONG, MIXED)],
        ),
        *_naming(
            "Read as durations, with 1:30 as 90", [n for n, form in forms.items() if form == SHORT]
        ),
        *_naming("Joined to another spelling", [name for field in fields for name in field.joined]),
        *_naming(
            "Took as a value, and not as a blank",
            [
                level
                for column in fields
                for level in column.levels[:1000]
                if level.lower() in BLANK_WORDS
            ],
        ),
    ]


def _naming(act: str, names: list[str]) -> list[str]:
    return [f"{act}: {quoted_list(names)}."] if names else []


def _blanks(act: str, fields: list[Field], blanks: dict[str, int]) -> list[str]:
    counts = [
        f"{blanks[column.name]:,} in {quoted(column.name)}"
        for column in fields
        if blanks[column.name]
    ]
    more = f" and more in {len(counts) - _MOST_COUNTS} columns" if counts[_MOST_COUNTS:] else ""
    return [f"{act}: {', '.join(counts[:_MOST_COUNTS])}{more}."] if counts else []
