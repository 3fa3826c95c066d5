"""Notes on how a file was read: what was guessed, and which lines were skipped."""

from collections.abc import Sequence

from gradrace.facts.fact import Fact


class SeveralFiles(Fact):
    files: int
    sentence = "Read {files:,} files as one table."


class FolderKeysAsColumns(Fact):
    keys: Sequence[str]
    sentence = "Took as columns the keys in the folders' names: {keys:quoted}."


class FolderKeysPassedOver(Fact):
    keys: Sequence[str]
    sentence = "Passed over the keys in the folders' names: {keys:quoted}."


class GuessedEncoding(Fact):
    encoding: str
    sentence = "Guessed the encoding {encoding}; if names look wrong, set --encoding."


class RecordsUnderKey(Fact):
    key: str
    sentence = "Read the records under the key {key:quoted}."


class ChosenSheet(Fact):
    sheet: str
    sheets: Sequence[str]
    sentence = "Read the sheet {sheet:quoted}, of {sheets:quoted}; see --sheet."


class FilledMergedCells(Fact):
    sentence = "Gave the value of a merged cell to each of its rows."


class DecimalCommas(Fact):
    sentence = "Read commas as decimal marks."


class DecimalCommasInText(Fact):
    sentence = "Read commas in text as decimal marks."


class ThousandsSeparators(Fact):
    separator: str
    sentence = "Read thousands separators: 1{separator}234 is 1234."


class UncertaintiesLeftOut(Fact):
    sentence = "Read values without their uncertainty: 7.4 ± 0.1 is 7.4."


class QuotedLines(Fact):
    sentence = "Removed the quotation marks around each whole line."


class SkippedPreamble(Fact):
    lines: int
    sentence = "Skipped a preamble of {lines:,} lines."


class SkippedLineAbove(Fact):
    line: int
    sentence = "Skipped line {line} above the data."


class SkippedLinesAbove(Fact):
    line: int
    more: int
    sentence = "Skipped line {line} and {more:# more lines} above the data."


class JoinedHeader(Fact):
    upper: int
    lower: int
    sentence = "Joined lines {upper} and {lower} into the columns' names."


class NoHeader(Fact):
    sentence = "Found no header, so columns are numbered from 1."


class GuessedHeader(Fact):
    line: int
    sentence = "Took line {line} as the header. If it is data, add --header none"


class CellOverSeveralLines(Fact):
    line: int
    sentence = "A quoted cell runs over several lines from line {line}."


class StrayQuotationMark(Fact):
    line: int
    sentence = "Took as plain text a quotation mark in line {line}."


class SkippedLines(Fact):
    """Lines below the header that are no data. Each subclass says what they are."""

    count: int
    first: int
    sentence = "Skipped {count:# lines}, from line {first}."


class SkippedComments(SkippedLines):
    sentence = "Skipped {count:# comments}, from line {first}."


class SkippedHeaders(SkippedLines):
    sentence = "Skipped {count:# repeats} of the header, from line {first}."


class SkippedTitles(SkippedLines):
    sentence = (
        "Skipped {count:# lines} above a repeated header, from line {first}, and read the parts as "
        "one table."
    )


class SkippedAsides(SkippedLines):
    sentence = "Skipped words after the last column in {count:# lines}, from line {first}."


class SkippedFootnotes(SkippedLines):
    sentence = "Skipped {count:# lines} below the data, from line {first}."


class DroppedWithoutTarget(Fact):
    rows: int
    sentence = "Dropped {rows:# rows} without a target."


class DroppedWithoutWeight(Fact):
    rows: int
    sentence = "Dropped {rows:# rows} with a weight or count of 0."


class ScoredWithoutWeights(Fact):
    columns: Sequence[str]
    sentence = "Found no {columns:quoted}, so scored the rows without those weights or counts."


class DroppedWithBlanks(Fact):
    rows: int
    columns: Sequence[str]
    sentence = "Dropped {rows:# rows} with a blank in {columns:quoted}."
