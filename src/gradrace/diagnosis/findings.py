"""The faults that the checks of a user's network can find, and what they mean for its race."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gradrace.base.errors import InputError
from gradrace.racing.records import Record

KINDS = (
    *("non-finite", "no-gradient", "probabilities-as-logits", "broadcast", "target-range"),
    *("output-range", "rows-mix", "sees-target", "random-in-eval", "unscaled", "sorted-batches"),
    *("leak", "held-out-differs", "cannot-memorise", "no-signal", "not-checked"),
)
# With one of these, a race's scores do not say how good a model is.
MISLEADING_KINDS = "broadcast", "target-range", "sees-target", "held-out-differs"


@dataclass(frozen=True)
class Finding:
    """Something that keeps a network from learning, or its scores from being true.

    Attributes:
        kind: its name, such as no-gradient.
        reason: the fact or the experiment behind it.
        cure: a change that was tried and helped, with the gain. None if there is none.
    """

    kind: str
    reason: str
    cure: str | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, (f"{self.kind}:", self.reason, self.cure)))


def kinds_to_ignore(given: Any) -> frozenset[str]:
    """Returns the kinds of finding that a user expects, from one name or several."""
    if given is None:
        return frozenset()
    kinds = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for kind in kinds:
        if kind not in KINDS:
            raise InputError(
                "ignore got {kind!r}, which is no kind of finding. The kinds are {kinds:and}.",
                kind=kind,
                kinds=KINDS,
            )
    if "non-finite" in kinds:
        raise InputError("non-finite cannot be ignored, since nothing can train on such a loss.")
    return frozenset(kinds)


def scores_mislead(findings: Sequence[Finding], leader: Record | None) -> bool:
    """Returns whether a finding shows that the race's scores do not say how good a model is."""
    kinds = {finding.kind for finding in findings}
    # Scores that are read as logarithms of probabilities take a loss below its floor of 0.
    if "probabilities-as-logits" in kinds and leader and leader.result.loss < 0:
        return True
    return not kinds.isdisjoint(MISLEADING_KINDS)


def explains_scores(findings: Sequence[Finding], leader: Record | None) -> bool:
    """Returns whether a finding, and not what the runs have learnt, accounts for their scores."""
    has_no_signal = any(finding.kind == "no-signal" for finding in findings)
    return has_no_signal or scores_mislead(findings, leader)
