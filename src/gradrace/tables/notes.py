"""Sentences that tell the user what was done to each column."""

from gradrace.tables.kinds import Field
from gradrace.tables.wording import listed, quoted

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
        *_blanks("Took blanks as a category of their own", categories, counts),
        *_naming("Turned dates and times into a trend and cycles", dates),
        *_naming("Hashed as words and pairs of words", [f.name for f in fields if f.bag]),
        *notes_on_spelling(fields),
    ]


def notes_on_spelling(fields: list[Field]) -> list[str]:
    units = {field.name: field.form for field in fields if field.kind == "number" and field.form}
    shares = ", and 5% as 0.05" * ("%" in units.values())
    return [
        *_naming(f"Read as numbers without their unit{shares}", list(units)),
        *_naming("Joined to another spelling", [name for field in fields for name in field.joined]),
    ]


def _naming(act: str, names: list[str]) -> list[str]:
    return [f"{act}: {listed(names)}."] if names else []


def _blanks(act: str, fields: list[Field], blanks: dict[str, int]) -> list[str]:
    counts = [f"{blanks[own.name]:,} in {quoted(own.name)}" for own in fields if blanks[own.name]]
    more = f" and more in {len(counts) - _MOST_COUNTS} columns" if counts[_MOST_COUNTS:] else ""
    return [f"{act}: {', '.join(counts[:_MOST_COUNTS])}{more}."] if counts else []
