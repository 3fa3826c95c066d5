"""Notes on a network's race, and the reasons for the verdicts on its runs.

A fact whose wording has no full stop is a noun phrase, which other facts take as a field.
"""

from collections.abc import Sequence

from gradrace.facts.fact import Fact

# Lengths of a run.


class StepCount(Fact):
    steps: int
    sentence = "{steps:# steps}"


class EpochCount(Fact):
    epochs: int
    sentence = "{epochs:# epochs}"


class PartialEpochs(Fact):
    epochs: float
    sentence = "{epochs:3 digits} epochs"


# The measures that rank runs.


class Loss(Fact):
    sentence = "loss"


class TrainingLoss(Fact):
    sentence = "training loss"


class ValidationLoss(Fact):
    sentence = "validation loss"


class Accuracy(Fact):
    sentence = "accuracy"


class Score(Fact):
    sentence = "score"


MEASURE_NAMES = {
    "loss": Loss(),
    "validation-loss": ValidationLoss(),
    "accuracy": Accuracy(),
    "score": Score(),
}


# Who takes part.


class Multiple(Fact):
    factor: float
    sentence = "{factor:2 digits}"


class OptimizersLeftOut(Fact):
    names: Sequence[str]
    costs: Sequence[Multiple]
    sentence = (
        "Left out: {names:and}, whose own arithmetic would be {costs:and} times the model's on "
        "batches of this size. To race one anyway, name it in --optimizer."
    )


# The settings of a model.


class ModelsTried(Fact):
    tried: int
    combinations: int
    first: str
    sentence = (
        "Of the model's {combinations:,} combinations of settings, {tried:,} raced. Rates were "
        "first tried on the one with {first}, and costs are counted in its trainings."
    )


class ModelFailed(Fact):
    settings: str
    error_type: str
    error: str
    sentence = "The model with {settings} was left out. It failed with {error_type}: {error}"


class ValuesNotTried(Fact):
    settings: Sequence[str]
    sentence = "The budget was too small to try {settings:and}."


# How a run ended.


class RunFailed(Fact):
    error_type: str
    error: str
    sentence = "It failed with {error_type}: {error}"


class Dropped(Fact):
    length: Fact
    sentence = "It fell behind other runs and was dropped after {length}."


class StoppedEarly(Fact):
    length: Fact
    sentence = "It stopped early, after {length}."


class CutShort(Fact):
    length: Fact
    sentence = "It was cut short after {length}."


# What its curves show.


class TrainingLossBounces(Fact):
    low: float
    high: float
    sentence = "Its training loss bounces between {low:3 digits} and {high:3 digits}."


class TrainingLossStillFalls(Fact):
    sentence = "At its last check its training loss was still falling."


class TrainingLossLevelledOff(Fact):
    sentence = "Its training loss had levelled off; a network has no known optimum."


class Overfits(Fact):
    sentence = "It overfits: its held-out loss later rose, while its training loss fell."


class OverfitsBy(Fact):
    rise: float
    sentence = (
        "It overfits: its held-out loss later rose by {rise:.0%}, while its training loss fell."
    )


# What the follow-ups on the winner show.


class CoolDown(Fact):
    sentence = "a cool-down"


class LongerRun(Fact):
    sentence = "a longer run"


class MoreDecay(Fact):
    sentence = "more weight decay"


class NoChangeHelps(Fact):
    tried: Sequence[Fact]
    sentence = "No tried change helps. Tried: {tried:and}."


class CoolDownHelps(Fact):
    steps: int
    measure: Fact
    before: float
    after: float
    sentence = (
        "A cool-down was tried, and helps: {steps:# more steps} took its {measure} from "
        "{before:4 digits} to {after:4 digits}."
    )


class LongerRunHelps(Fact):
    steps: int
    measure: Fact
    before: float
    after: float
    sentence = (
        "A longer run was tried, and helps: {steps:# more steps} took its {measure} from "
        "{before:4 digits} to {after:4 digits}."
    )


class LengthStillPays(Fact):
    steps: int
    measure: Fact
    shorter: float
    full: float
    sentence = (
        "A longer run is likely to help, since a shorter one did worse: {steps:# steps} of "
        "the same recipe ended with {measure} {shorter:4 digits}, against {full:4 digits}."
    )


class LengthGainsLittle(Fact):
    steps: int
    sentence = (
        "More length is unlikely to gain much: a run of only {steps:# steps} with the same recipe "
        "was not clearly worse."
    )


class LengthBeatsTuning(Fact):
    sentence = "So a longer run is a better use of your time than a larger search."


class MoreDecayHelps(Fact):
    steps: int
    measure: Fact
    before: float
    after: float
    sentence = (
        "More weight decay was tried, and helps: {steps:# more steps} took its {measure} from "
        "{before:4 digits} to {after:4 digits}."
    )
