"""Gathers the notes on what was done to each column."""

from gradrace.facts import columns as facts
from gradrace.facts.fact import Fact
from gradrace.tables.columns.durations import FORMS, LONG, MIXED, SHORT
from gradrace.tables.columns.kinds import Field
from gradrace.tables.columns.levels import POOLED_LEVEL
from gradrace.tables.formats.amounts import TIMES
from gradrace.tables.formats.raw import BLANK_WORDS

_MOST_COUNTS_SHOWN = 12
_MOST_LEVELS_SEARCHED = 1000


def notes_on_features(fields: list[Field], blanks: list[int]) -> list[Fact]:
    """Returns the notes on how the columns become features, given how many blanks each has."""
    with_blanks = [
        (field.kind, facts.BlanksIn(column=field.name, blanks=count))
        for field, count in zip(fields, blanks, strict=True)
        if count
    ]
    filled = [count for kind, count in with_blanks if kind in ("number", "date")]
    as_level = [count for kind, count in with_blanks if kind == "category"]
    categories = [field for field in fields if field.kind == "category"]
    pooled = [field.name for field in categories if POOLED_LEVEL in field.levels[-1:]]
    return [
        *_on_blanks(filled, facts.FilledBlanks, facts.FilledBlanksInMany),
        *worth_noting(
            facts.Categories(names=[field.name for field in categories]),
            facts.PooledLevels(names=pooled, level=POOLED_LEVEL),
        ),
        *_on_blanks(as_level, facts.BlanksAsCategory, facts.BlanksAsCategoryInMany),
        *worth_noting(
            facts.Dates(names=[field.name for field in fields if field.kind == "date"]),
            facts.HashedText(names=[field.name for field in fields if field.bag]),
        ),
        *notes_on_spelling(fields),
    ]


def notes_on_spelling(fields: list[Field]) -> list[Fact]:
    """Returns the notes on units, durations and levels that were not read as they are written."""
    forms = {field.name: field.form for field in fields if field.kind == "number" and field.form}
    units = {name: form for name, form in forms.items() if form not in FORMS and form[0] != TIMES}
    levels = (level for field in fields for level in field.levels[:_MOST_LEVELS_SEARCHED])
    return worth_noting(
        facts.UnitsRemoved(names=[name for name, unit in units.items() if unit != "%"]),
        facts.Percentages(names=[name for name, unit in units.items() if unit == "%"]),
        facts.ZerosAsBlanks(names=[field.name for field in fields if field.zero_is_blank]),
        facts.Multipliers(names=[field.name for field in fields if field.multiplied]),
        facts.Durations(names=[name for name, form in forms.items() if form in (LONG, MIXED)]),
        facts.ShortDurations(names=[name for name, form in forms.items() if form == SHORT]),
        facts.JoinedSpellings(names=[spelling for field in fields for spelling in field.joined]),
        facts.BlankWordsAsValues(names=[level for level in levels if level.lower() in BLANK_WORDS]),
    )


def worth_noting(*listings: facts.Listing) -> list[Fact]:
    """Returns the listings that are not empty."""
    return [listing for listing in listings if listing.names]


def _on_blanks(
    counts: list[facts.BlanksIn], in_few: type[facts.Blanks], in_many: type[facts.Blanks]
) -> list[Fact]:
    if not counts:
        return []
    shown, more = counts[:_MOST_COUNTS_SHOWN], len(counts[_MOST_COUNTS_SHOWN:])
    kind = in_many if more else in_few
    return [kind(counts=shown, more=more)]
