"""Notes on new rows that hold something which training did not."""

from collections.abc import Sequence

from gradrace.facts.fact import Fact


class NoPrediction(Fact):
    rows: int
    sentence = "No prediction for {rows:# rows} with a blank, or where the formula is not defined."


class PassedOverEmptyRows(Fact):
    rows: int
    sentence = (
        "Passed over {rows:# empty rows}, so the predictions do not line up with the file. "
        "--keep copies a column to match them by."
    )


class FilledFromTraining(Fact):
    blanks: int
    sentence = "Filled {blanks:# blanks} with the mean from training."


class UnknownIndices(Fact):
    values: int
    sentence = "Left out {values:# values} at indices that training lacked."


class UnexpectedUnit(Fact):
    column: str
    unit: str
    sentence = "Passed over the unit {unit:quoted} in {column:quoted}; training had none."


class UnseenLevels(Fact):
    column: str
    rows: int
    levels: Sequence[str]
    sentence = (
        "Column {column:quoted} has unseen categories in {rows:# rows}, taken as average: "
        "{levels:quoted}."
    )


class FarOutside(Fact):
    rows: int
    columns: Sequence[str]
    sentence = (
        "Predicted {rows:# rows} far outside the training range, in {columns:quoted}. "
        "Such predictions may be far off."
    )


class WithoutMultiplier(Fact):
    column: str
    multiplier: str
    sentence = (
        "Column {column:quoted} has numbers without the {multiplier} of other rows in training. "
        "Took 5 as 5, and not as 5{multiplier}."
    )
