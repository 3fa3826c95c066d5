"""What a PyTorch race says of how it read a `Trainer` or a `LightningModule`."""

from collections.abc import Sequence

from gradrace.base.messages import Plural
from gradrace.facts.fact import Fact


class CallbacksNotRun(Fact):
    names: Sequence[str]
    sentence = Plural(
        "names",
        "The trainer's callback {names:and} did not run in the race.",
        "The trainer's callbacks {names:and} did not run in the race.",
    )


class OneOfSeveralHeldOut(Fact):
    name: str
    sentence = "Of the trainer's several evaluation sets, {name:quoted} judged the runs."


class HooksNotCalled(Fact):
    names: Sequence[str]
    sentence = Plural(
        "names",
        "The module's {names:and} was not called in the race.",
        "The module's {names:and} were not called in the race.",
    )


class LossReplacesSteps(Fact):
    names: Sequence[str]
    sentence = (
        "The runs trained on loss_fn and the module's forward, and not through its {names:and}. "
        "To train through training_step, give None as loss_fn."
    )


class ValidationStepHasNoLoss(Fact):
    sentence = (
        "validation_step neither returns a loss nor logs a val_loss, so training_step gave the "
        "held-out loss, in eval mode."
    )


class SchedulerNotFollowed(Fact):
    name: str
    sentence = (
        "{name} follows a metric that only the framework's own loop gathers, so the baseline "
        "kept its first rate."
    )


class LeftOutOfOptimizer(Fact):
    parameters: int
    name: str
    sentence = (
        "Your optimizer leaves out {parameters:# parameters}, such as those of {name:quoted}, so "
        "every run had them frozen. Freeze them too before you use a recipe."
    )
