"""Notes on how a table's rows were understood, divided and stored."""

from collections.abc import Sequence

from gradrace.facts.fact import Fact


class WholeNumbersAreClasses(Fact):
    values: int
    target: str
    sentence = (
        "Took the {values} whole numbers in {target!r} as classes. If they are amounts, add "
        "--task regression"
    )


class WholeNumbersAreAmounts(Fact):
    values: int
    sentence = (
        "The target holds only {values} whole numbers, and is taken as an amount. "
        "If they name classes, add --task classification"
    )


class TooFewRowsForFolds(Fact):
    folds: int
    sentence = "There are too few different rows for more than {folds} folds."


class TooFewGroupsForFolds(Fact):
    folds: int
    sentence = "There are too few groups in --group for more than {folds} folds."


class TooFewTimesForFolds(Fact):
    folds: int
    sentence = "There are too few times in --time for more than {folds} folds."


class NearCopiesStayTogether(Fact):
    columns: Sequence[str]
    sentence = (
        "Rows that differ only in {columns:quoted} are taken to be copies, and are held out "
        "together."
    )


class EditedCopiesStayTogether(Fact):
    sentence = (
        "Rows with the same target that differ in only a few cells are taken to be copies, and "
        "are held out together."
    )


class InValidationFile(Fact):
    note: Fact
    sentence = "In the validation file: {note}"


class StreamedFromDisk(Fact):
    chunks: int
    sentence = (
        "The rows do not fit in memory, so they are streamed from disk, in "
        "{chunks:# shuffled chunks}."
    )


class KeptOnWorkers(Fact):
    chunks: int
    sentence = (
        "The rows do not fit in memory, so they stay on the workers, in {chunks:# shuffled chunks}."
    )


class TooFewRowsToChoosePenalty(Fact):
    penalty: str
    sentence = "There are too few rows or groups to choose --{penalty} by."


class SolvedWithoutSteps(Fact):
    sentence = "A linear model is solved, so rates and budgets matter only with --optimizer."


class PredictsExpression(Fact):
    expression: str
    sentence = "The predictions are of {expression}."


class StartsAtOne(Fact):
    sentence = "No --start was given, so every variable starts at 1."


class StartsNearOne(Fact):
    sentence = (
        "No --start was given, so every variable starts at 1, or as near as its bounds allow."
    )


class FlatAtStart(Fact):
    sentence = "The gradient is 0 at the start, so no run moves. Try another --start."


class TrainedOnBatches(Fact):
    loss: float
    sentence = "Its loss on the last batch is {loss:.6g}; batches show no optimum."
