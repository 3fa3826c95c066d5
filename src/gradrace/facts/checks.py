"""Why a PyTorch model does not learn, and the cures that were tried."""

from collections.abc import Sequence

from gradrace.facts.fact import Fact

Shape = tuple[int, ...]

# Places in a model and parts of a batch, which the facts below point to.


class Layer(Fact):
    name: str
    kind: str
    sentence = "the layer {name} ({kind})"


class OwnForward(Fact):
    sentence = "the model's own forward"


class JustBefore(Fact):
    layer: Fact
    sentence = "the code just before {layer}"


class TheModel(Fact):
    sentence = "the model"


class TheLoss(Fact):
    sentence = "the loss"


class TheInput(Fact):
    sentence = "the input"


class NamedInput(Fact):
    name: str
    sentence = "the input {name}"


class TheTarget(Fact):
    sentence = "the target"


class More(Fact):
    count: int
    sentence = "{count:,} more"


# The name of one of torch's losses, or `TheLoss`.
LossName = str | Fact

# non-finite


class NonFiniteTrainingData(Fact):
    part: Fact
    count: int
    sentence = "In a training batch, {part} holds {count:# values} of NaN or infinity."


class NonFiniteHeldOutData(Fact):
    part: Fact
    count: int
    sentence = "In a held-out batch, {part} holds {count:# values} of NaN or infinity."


class NonFiniteParameter(Fact):
    name: str
    count: int
    sentence = "The parameter {name} starts with {count:# values} of NaN or infinity."


class OperationGivesNaN(Fact):
    place: Fact
    operation: str
    count: int
    sentence = "In {place}, {operation} gives {count:# values} of NaN, before any step."


class OperationGivesInfinity(Fact):
    place: Fact
    operation: str
    count: int
    sentence = "In {place}, {operation} gives {count:# values} of infinity, before any step."


class NonFiniteLoss(Fact):
    sentence = "The loss is not finite, before any step."


class NonFiniteGradientOf(Fact):
    place: Fact
    operation: str
    count: int
    loss: float
    sentence = (
        "In {place}, the gradient of {operation} has {count:# values} of NaN or infinity, "
        "though the loss is {loss:4 digits}."
    )


class NonFiniteGradient(Fact):
    loss: float
    sentence = "A gradient is not finite, though the loss is {loss:4 digits}."


# no-gradient


class UnlistedWeights(Fact):
    weights: int
    shapes: Sequence[Shape | More]
    sentence = (
        "The loss depends on {weights:# weights}, of the shapes {shapes:and}, that "
        "model.parameters() does not list, so no optimizer moves them."
    )


class ResultThrownAway(Fact):
    layers: Sequence[Fact]
    sentence = (
        "The result of {layers:and} is worked out and then thrown away, so no gradient reaches "
        "its weights."
    )


class NoGradientAtAll(Fact):
    loss: float
    sentence = (
        "No gradient reaches any weight, and the loss stays at {loss:3 digits} when they change."
    )


class DeadWeights(Fact):
    names: Sequence[str | More]
    weights: int
    sentence = (
        "No gradient reaches {names:and}, with {weights:# weights}, and the output is the same "
        "for every row."
    )


class DetachedWeights(Fact):
    names: Sequence[str | More]
    weights: int
    sentence = (
        "No gradient reaches {names:and}, with {weights:# weights}, though the loss changes when "
        "they do."
    )


# probabilities-as-logits


class SoftmaxTwice(Fact):
    loss: LossName
    sentence = "The values given to {loss} sum to 1, and it applies a softmax of its own."


class SigmoidBeforeSoftmax(Fact):
    loss: LossName
    sentence = (
        "The values given to {loss} lie between 0 and 1, whatever the weights, and it applies a "
        "softmax of its own."
    )


class SigmoidTwice(Fact):
    loss: LossName
    sentence = (
        "The values given to {loss} lie between 0 and 1, whatever the weights, and it applies a "
        "sigmoid of its own."
    )


class LossOfPerfectAnswer(Fact):
    loss: float
    sentence = "Even a perfect answer has a loss of {loss:3 digits}."


class NotLogProbabilities(Fact):
    loss: LossName
    total: float
    shift: float
    fall: float
    sentence = (
        "The values given to {loss} are read as logarithms of probabilities, but those would sum "
        "to {total:3 digits}, not 1. Raising them all by {shift} lowers the loss by "
        "{fall:2 digits}."
    )


# broadcast


class OutputBroadcastsWithTarget(Fact):
    operation: str
    first: Shape
    second: Shape
    result: Shape
    sentence = (
        "In {operation}, an output of the shape {first} meets a target of the shape {second}. "
        "That makes {result}, so each row is compared with every row's target."
    )


class TermsBroadcast(Fact):
    operation: str
    first: Shape
    second: Shape
    result: Shape
    sentence = (
        "In {operation}, a term of the shape {first} meets one of the shape {second}. That makes "
        "{result}, so each target is compared with outputs that mix all the rows."
    )


# target-range


class TargetsAreNotShares(Fact):
    loss: str
    low: float
    high: float
    sentence = (
        "The targets given to {loss} run from {low:3 digits} to {high:3 digits}, but it is "
        "defined for targets from 0 to 1."
    )


class TargetsAreNegative(Fact):
    loss: str
    low: float
    high: float
    sentence = (
        "The targets given to {loss} run from {low:3 digits} to {high:3 digits}, but it is "
        "defined for targets of 0 or more."
    )


class LowerLossMisleads(Fact):
    sentence = "With others, a lower loss does not mean a better model."


class LabelsOutOfRange(Fact):
    loss: str
    low: int
    high: int
    last: int
    sentence = (
        "The labels given to {loss} run from {low} to {high} in one batch, but the output has "
        "scores only for the classes from 0 to {last}."
    )


class TargetsDoNotSumToOne(Fact):
    low: float
    high: float
    sentence = (
        "cross_entropy reads targets of the output's shape as probabilities, but their sums over "
        "the classes run from {low:3 digits} to {high:3 digits}, where each should be 1."
    )


class LossHasNoFloor(Fact):
    low: float
    high: float
    loss: float
    sentence = (
        "The targets run from {low:3 digits} to {high:3 digits}, and ever more extreme outputs "
        "take the loss to {loss:3 digits} and below. With targets from 0 to 1 it stays above 0, "
        "so it is made for those."
    )


class TargetsNeedSigns(Fact):
    sentence = (
        "The targets are 0 and 1, and the loss is made for -1 and 1: rows whose target is 0 give "
        "no gradient, and they do give one when it is -1."
    )


# output-range


class SoftmaxForSeveralLabels(Fact):
    share: float
    sentence = (
        "The outputs sum to 1 over the classes, as after a softmax, but {share:.0%} of a batch's "
        "targets have several classes at once."
    )


class OutputsBoundedBelow(Fact):
    low: float
    sentence = "Whatever the last layer gives, no output is below {low:3 digits}."


class OutputsBoundedAbove(Fact):
    high: float
    sentence = "Whatever the last layer gives, no output is above {high:3 digits}."


class OutputsBounded(Fact):
    low: float
    high: float
    sentence = (
        "Whatever the last layer gives, the outputs lie between {low:3 digits} and {high:3 digits}."
    )


class LogitsCutOff(Fact):
    loss: LossName
    sentence = (
        "They are the logits of {loss}, and one that is cut off there gets no gradient to come "
        "back with."
    )


class LogitsTooSmall(Fact):
    loss: LossName
    lowest: float
    sentence = (
        "They are the logits of {loss}, so even a perfect answer has a loss of {lowest:3 digits}."
    )


class TargetsOutOfReach(Fact):
    low: float
    high: float
    share: float
    lowest: float
    sentence = (
        "A batch's targets run from {low:3 digits} to {high:3 digits}, and {share:.0%} of them "
        "are out of reach, so its loss cannot fall below {lowest:3 digits}."
    )


# rows-mix and random-in-eval


class ReshapeForTranspose(Fact):
    operation: str
    before: Shape
    after: Shape
    sentence = (
        "A {operation} turns the shape {before} into {after}. That keeps the values in their "
        "order, so it does not swap the axes, but mixes values from different places."
    )


class ClassesScattered(Fact):
    loss: LossName
    units: int
    sentence = (
        "The last layer has one unit for each class, but the scores that {loss} takes for one "
        "class come from {units:# units}. A reshape on the way has mixed classes with positions, "
        "where the axes had to be swapped."
    )


class LossDependsOnRowOrder(Fact):
    before: float
    after: float
    sentence = (
        "A batch's loss changes from {before:5 digits} to {after:5 digits} when its rows are put "
        "in another order, so outputs meet the targets of other rows."
    )


class RowDependsOnOthers(Fact):
    gap: float
    place: Fact
    sentence = (
        "In eval mode, a row's output changes by up to {gap:2 digits} when other rows of its "
        "batch are replaced. It begins in {place}."
    )


class PassesDiffer(Fact):
    gap: float
    place: Fact
    sentence = (
        "In eval mode, two passes over the same batch differ by up to {gap:2 digits}. "
        "It begins in {place}."
    )


# sees-target


class TargetAmongColumns(Fact):
    rows: int
    column: int
    sentence = (
        "In all of {rows:,} rows, the input repeats the target, from its column {column}. The "
        "output moves with that, so the model can copy its answers."
    )


class OutputReadsOwnTarget(Fact):
    sentence = (
        "The output for a position moves when the input that holds its own target is changed, so "
        "the model can copy its answers."
    )


class NotCausal(Fact):
    ahead: int
    sentence = "That input is {ahead} further on, so the model is not causal."


class ShiftedBackwards(Fact):
    sentence = "The targets are shifted the wrong way: each is the input before it."


class NotShiftedOrNotCausal(Fact):
    sentence = "Either the targets are not shifted or masked, or the model is not causal."


# unscaled, sorted-batches, leak and held-out-differs


class Unscaled(Fact):
    part: Fact
    mean: float
    deviation: float
    sentence = (
        "The values of {part} have a mean of {mean:3 digits} and a standard deviation of "
        "{deviation:3 digits}."
    )


class UnscaledColumn(Fact):
    part: Fact
    column: int
    mean: float
    deviation: float
    sentence = (
        "The values in column {column} of {part} have a mean of {mean:3 digits} and a standard "
        "deviation of {deviation:3 digits}."
    )


class SortedRows(Fact):
    share: float
    by_chance: float
    sentence = (
        "A row's place in the loader explains {share:.0%} of the variation in its target, where "
        "shuffled rows would give {by_chance:.0%}."
    )


class HeldOutRowsInTraining(Fact):
    found: int
    held_out: int
    training: int
    sentence = (
        "The inputs of {found:,} of {held_out:,} held-out rows are also among {training:,} "
        "training rows, so the held-out scores flatter the model."
    )


class HeldOutInputsDiffer(Fact):
    sentence = (
        "The held-out inputs are on another scale than the training inputs, so held-out scores do "
        "not measure the model."
    )


class HeldOutTargetsDiffer(Fact):
    sentence = (
        "The held-out targets are on another scale than the training targets, so held-out scores "
        "do not measure the model."
    )


class HeldOutMoments(Fact):
    mean: float
    deviation: float
    training_mean: float
    training_deviation: float
    sentence = (
        "They have a mean of {mean:3 digits} and a standard deviation of {deviation:3 digits}, "
        "against a mean of {training_mean:3 digits} and a standard deviation of "
        "{training_deviation:3 digits} in training."
    )


class HeldOutMomentsOfColumn(HeldOutMoments):
    column: int
    sentence = (
        "In column or channel {column} they have a mean of {mean:3 digits} and a standard "
        "deviation of {deviation:3 digits}, against a mean of {training_mean:3 digits} and a "
        "standard deviation of {training_deviation:3 digits} in training."
    )


# cannot-memorise and no-signal


class CannotFitTwoRows(Fact):
    loss: float
    constant: float
    sentence = (
        "No step size fits two training rows: their loss stays at {loss:3 digits}, where one "
        "constant output has {constant:3 digits}."
    )


class SameOutputForBoth(Fact):
    sentence = "The output is the same for both."


class NoBetterThanConstant(Fact):
    steps: int
    rows: int
    loss: float
    constant: float
    sentence = (
        "After {steps} steps, its loss on {rows:# held-out rows} is {loss:4 digits}, and that of "
        "one constant output is {constant:4 digits}."
    )


class LoadersDisagree(Fact):
    loss: float
    constant: float
    sentence = (
        "Yet on training rows that it had not seen, it has {loss:4 digits} against "
        "{constant:4 digits}. So the two loaders tie their targets to their inputs in different "
        "ways."
    )


class NoLinkInRows(Fact):
    sentence = "Nor do the nearest rows or a linear fit link the inputs to the target."


class ReadsOnlyFirstPosition(Fact):
    positions: int
    sentence = (
        "The output stays the same when all but the first of the input's {positions} positions "
        "are replaced, so the model cannot learn from them."
    )


class BestRunLearntNothing(Fact):
    rows: int
    loss: float
    constant: float
    sentence = (
        "The best run has learnt nothing that carries over: its loss on {rows:# held-out rows} is "
        "{loss:4 digits}, and that of one constant output is {constant:4 digits}."
    )


class LowestTrainingLoss(Fact):
    loss: float
    sentence = "On training rows some run reached {loss:3 digits}."


# not-checked, and the topics of the checks


class CheckFailed(Fact):
    topic: Fact
    error: str
    message: str
    sentence = "The check of {topic} could not run. It met {error}: {message}"


class TargetRange(Fact):
    sentence = "the targets' range"


class LossShapes(Fact):
    sentence = "the shapes in the loss"


class LossArguments(Fact):
    sentence = "what the loss takes"


class OutputRange(Fact):
    sentence = "the outputs' range"


class DataScale(Fact):
    sentence = "the data's scale"


class RowOrder(Fact):
    sentence = "the rows' order"


class Reshapes(Fact):
    sentence = "reshapes"


class EvalMode(Fact):
    sentence = "eval mode"


class TargetsAmongInputs(Fact):
    sentence = "targets among the inputs"


class UnreadPositions(Fact):
    sentence = "unread positions"


class SharedRows(Fact):
    sentence = "shared rows"


class HeldOutScale(Fact):
    sentence = "the held-out scale"


class FittingTwoRows(Fact):
    sentence = "fitting two rows"


class LinkToTargets(Fact):
    sentence = "the link from inputs to targets"


class CureFor(Fact):
    kind: str
    sentence = "a cure for {kind}"


# Cures, and what they gained.


class RemoveDetach(Fact):
    sentence = "Remove the detach() between them and the loss."


class RemoveSoftmax(Fact):
    sentence = "Remove the last softmax."


class RemoveSigmoid(Fact):
    sentence = "Remove the last sigmoid."


class ReplaceSoftmax(Fact):
    sentence = "End the model with log_softmax in place of softmax."


class AddLogSoftmax(Fact):
    sentence = "End the model with log_softmax over the classes."


class MatchShapes(Fact):
    sentence = "Give both the same shape."


class Shuffle(Fact):
    sentence = "Shuffle the training rows."


class StandardiseInputs(Fact):
    sentence = "Standardise the inputs."


class StandardiseTarget(Fact):
    sentence = "Standardise the target."


class StandardiseBoth(Fact):
    sentence = "Standardise the inputs and the target."


class UsePermute(Fact):
    order: tuple[int, ...]
    sentence = "Use permute{order} in its place."


class HeldOutGain(Fact):
    steps: int
    loss: float
    before: float
    sentence = (
        "That was tried: after {steps} steps, the held-out loss was {loss:3 digits} in place of "
        "{before:3 digits}."
    )


class TrainingGain(Fact):
    steps: int
    loss: float
    before: float
    sentence = (
        "That was tried: after {steps} steps, the training loss was {loss:3 digits} in place of "
        "{before:3 digits}."
    )


class HeldOutGainInAccuracy(HeldOutGain):
    accuracy: float
    accuracy_before: float
    sentence = (
        "That was tried: after {steps} steps, the held-out loss was {loss:3 digits} in place of "
        "{before:3 digits}, and the accuracy {accuracy:.2f} in place of {accuracy_before:.2f}."
    )


class TrainingGainInAccuracy(TrainingGain):
    accuracy: float
    accuracy_before: float
    sentence = (
        "That was tried: after {steps} steps, the training loss was {loss:3 digits} in place of "
        "{before:3 digits}, and the accuracy {accuracy:.2f} in place of {accuracy_before:.2f}."
    )
