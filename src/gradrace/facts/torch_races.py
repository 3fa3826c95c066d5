"""What a PyTorch race says of its model and its rows."""

from gradrace.facts.fact import Fact


class ModelOnRows(Fact):
    name: str
    parameters: int
    trained: int
    device: str
    rows: int
    sentence = "{name}: {parameters:# parameters} on {device}, {rows:# rows}."


class ModelOnStream(ModelOnRows):
    sentence = "{name}: {parameters:# parameters} on {device}, a stream of batches."


class PartlyFrozenOnRows(ModelOnRows):
    sentence = (
        "{name}: {parameters:# parameters}, of which {trained:,} train, on {device}, {rows:# rows}."
    )


class PartlyFrozenOnStream(ModelOnRows):
    sentence = (
        "{name}: {parameters:# parameters}, of which {trained:,} train, on {device}, a stream of "
        "batches."
    )


class RowsHeldOut(Fact):
    rows: int
    sentence = "{rows:,} more rows are held out."


class Pretrained(Fact):
    sentence = "Its weights have been trained before, so rates are low."


class Adapted(Fact):
    sentence = "It trains low-rank adapters, so rates are placed for those."


class CheckedOnTraining(Fact):
    training: int
    sentence = "While runs train, their training loss is measured on {training:,} rows."


class CheckedOnSample(Fact):
    training: int
    held_out: int
    sentence = (
        "While runs train, they are scored on {training:,} training rows and {held_out:,} of the "
        "held-out rows."
    )


class SideBySide(Fact):
    sentence = "Runs trained side by side."


class ValidationHasNoLength(Fact):
    batches: int
    sentence = "validation_loader has no length, so its first {batches:,} batches judge."


# Why runs took turns, and did not share their passes.


class NotASweep(Fact):
    sentence = "they are not a sweep of given rates"


class TooLargeTogether(Fact):
    sentence = "they do not fit in memory together"


class Accumulating(Fact):
    sentence = "they accumulate gradients"


class LargeModel(Fact):
    sentence = "the model is large"


class MixedPrecision(Fact):
    sentence = "they use mixed precision"


class ConvolutionsOnCpu(Fact):
    sentence = "convolutions are faster that way on a CPU"


class FailsUnderVmap(Fact):
    sentence = "the model cannot run under torch.vmap"


class DiffersUnderVmap(Fact):
    sentence = "the model behaves differently under torch.vmap"


class LossHasState(Fact):
    sentence = "the loss has a state, which each run needs for itself"


class SharedPassFailed(Fact):
    sentence = "a shared pass failed at times"
