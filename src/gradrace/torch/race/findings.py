"""What a race finds wrong with a model: before its runs train, and once they have."""

import math
import sys
from collections.abc import Collection, Sequence

from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.base.wording import wrapped
from gradrace.diagnosis.findings import Finding
from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact, paragraph
from gradrace.options import Options
from gradrace.racing.ranking import Budget
from gradrace.racing.records import Record
from gradrace.torch.checks.check import STEPS, before_race
from gradrace.torch.checks.comparison import Comparison
from gradrace.torch.checks.data import CLEAR
from gradrace.torch.race.problem import TorchProblem
from gradrace.torch.workload.batches import first_rows

# A loss below this share of the best constant's shows that a model has learnt something.
_LEARNT = 0.7
# Before a race says that nothing was learnt, it looks at so many held-out rows if it has them.
_TELLING_ROWS = 1000


def findings_before(
    problem: TorchProblem, options: Options, ignored: Collection[str]
) -> tuple[list[Finding], float]:
    """Runs the checks. Returns their findings, and how many trainings their trials cost."""
    steps = Budget.of(problem, options).steps(problem, None)
    suspects = () if math.isfinite(problem.start_loss) else problem.scorer.probe
    batches = steps * problem.accumulate
    findings, taken = before_race(
        problem.workload, batches, _trial_steps(steps, options), suspects, ignored
    )
    for finding in findings:
        if finding.kind == "non-finite":
            raise InputError(
                "the loss or its gradient is not finite. {reason}", reason=finding.reason
            )
        # A long race need not be waited for.
        lines = wrapped(say("gradrace: {finding}", finding=finding))
        print(*lines, sep="\n", file=sys.stderr, flush=True)
    if suspects:
        raise InputError("the loss on the first batches is not finite in eval mode.")
    return findings, taken / steps / problem.accumulate


def _trial_steps(steps: int, options: Options) -> int:
    """Returns the length of a cure's trial, which is 0 if the runs or the budget are too small."""
    if options.budget and options.budget.trainings < 4 * options.seeds:
        return 0
    trial = min(STEPS, steps // 3)
    return trial if trial >= STEPS / 2 else 0


def findings_after(problem: TorchProblem, run: Record, records: Sequence[Record]) -> list[Finding]:
    """Returns a finding if the best run is no better than a constant on the held-out rows."""
    if not problem.held_out_rows:
        return []
    # A loss that is far below the constant's needs no further pass.
    if run.result.by("validation-loss") < _LEARNT * problem.constant_loss:
        return []
    workload, scorer = problem.workload, problem.scorer
    model = workload.model_with(run.learnt)
    held = Comparison.of(workload, model, list(scorer.in_parts(sampled=True)))
    if held and not _has_signal(problem, held) and scorer.is_sampled and held.rows < _TELLING_ROWS:
        # A small sample may hide a real gain in its noise.
        held = Comparison.of(workload, model, first_rows(scorer.in_parts(), _TELLING_ROWS))
    if not held or _has_signal(problem, held):
        return []
    lowest = min(one.loss for each in records for one in each.readings if math.isfinite(one.loss))
    reason: list[Fact] = [
        facts.BestRunLearntNothing(rows=held.rows, loss=held.loss, constant=held.constant_loss)
    ]
    if lowest < _LEARNT * held.constant_loss:
        reason.append(facts.LowestTrainingLoss(loss=lowest))
    return [Finding("no-signal", paragraph(reason))]


def _has_signal(problem: TorchProblem, held: Comparison) -> bool:
    # The best of many runs on the same rows is lucky by more than the usual noise.
    is_linked = held.link > CLEAR + 1 and (held.gain.gain > 0 or problem.has_classes)
    return is_linked or held.beats_constant
