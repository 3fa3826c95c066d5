"""Notes on what was done to a table's columns on their way to features."""

from collections.abc import Sequence

from gradrace.facts.fact import Fact


class Listing(Fact):
    """Something that was done to several columns or values. Each subclass says what."""

    names: Sequence[str]
    sentence = "{names:quoted}"


class LeftOutIndex(Listing):
    sentence = "Left out the saved index: {names:quoted}."


class LeftOutOpaque(Listing):
    sentence = "Left out, since they hold bytes or uneven lists: {names:quoted}."


class LeftOutEmpty(Listing):
    sentence = "Left out as empty: {names:quoted}."


class LeftOutIdentifiers(Listing):
    sentence = "Left out as identifiers: {names:quoted}. --categorical keeps one."


class LeftOutProse(Listing):
    sentence = "Left out as identifiers: {names:quoted}. --text reads one as words."


class LeftOutRowNumbers(Fact):
    sentence = "Left out the first column, a row index without a name."


class LastColumnAsTarget(Fact):
    column: str
    sentence = "Took the last column, {column:quoted}, as the target."


class Categories(Listing):
    sentence = "Encoded as categories: {names:quoted}."


class PooledLevels(Listing):
    level: str
    sentence = "Joined the rare values into one category, {level}: {names:quoted}."


class Dates(Listing):
    sentence = "Turned dates and times into a trend and cycles: {names:quoted}."


class HashedText(Listing):
    sentence = "Hashed as words and pairs of words: {names:quoted}."


class UnitsRemoved(Listing):
    sentence = "Read as numbers without their unit: {names:quoted}."


class Percentages(Listing):
    sentence = "Read percentages as fractions, so 5% as 0.05: {names:quoted}."


class ZerosAsBlanks(Listing):
    sentence = (
        "Took a 0 without the unit as a blank, since it lies far below the other values: "
        "{names:quoted}."
    )


class Multipliers(Listing):
    sentence = "Read forms such as 5k, 1.2万 and (40) as 5000, 12000 and -40: {names:quoted}."


class Durations(Listing):
    sentence = "Read as durations in seconds: {names:quoted}."


class ShortDurations(Listing):
    sentence = "Read as durations, with 1:30 as 90: {names:quoted}."


class JoinedSpellings(Listing):
    sentence = "Joined to another spelling: {names:quoted}."


class BlankWordsAsValues(Listing):
    sentence = "Took as a value, and not as a blank: {names:quoted}."


class BlanksIn(Fact):
    column: str
    blanks: int
    sentence = "{blanks:,} in {column:quoted}"


class Blanks(Fact):
    """What became of blanks. `more` counts the columns that are not listed."""

    counts: Sequence[BlanksIn]
    more: int
    sentence = "{counts:list}"


class FilledBlanks(Blanks):
    sentence = "Filled blanks with the column's mean: {counts:list}."


class FilledBlanksInMany(Blanks):
    sentence = "Filled blanks with the column's mean: {counts:list} and more in {more:# columns}."


class BlanksAsCategory(Blanks):
    sentence = "Took blanks as a category of their own: {counts:list}."


class BlanksAsCategoryInMany(Blanks):
    sentence = "Took blanks as a category of their own: {counts:list} and more in {more:# columns}."
