"""Notes on how a race was set up."""

from collections.abc import Sequence

from gradrace.facts.fact import Fact


class SameAsGradientDescent(Fact):
    optimizer: str
    sentence = "A formula has no rows, so without --noise {optimizer} is the same as gd."


class NoShortCutOverIdleSteps(Fact):
    entrants: Sequence[str]
    weights: int
    sentence = (
        "No short cut over idle steps is known for {entrants:list}, so there each step costs as "
        "much as on dense rows of {weights:,} weights."
    )


class SeedsRepeatNothing(Fact):
    sentence = "Nothing here is random, so --seeds repeats nothing."
