"""Says which of a network's best rates lie at an edge of those that were tried."""

from gradrace.base.messages import say
from gradrace.diagnosis.outcome import Outcome


def rates_at_edges(outcome: Outcome) -> list[str]:
    """Returns a sentence for each edge at which an entrant had its best rate.

    Other races grow their grids past such an edge. A network's budget may end before it can.
    """
    if not (outcome.network and outcome.winner and outcome.can_learn):
        return []
    highest, lowest = [], []
    for best in outcome.shown:
        tried = {run.rate for run in outcome.records if run.entrant is best.entrant}
        if len(tried) > 1 and best.rate == max(tried):
            highest.append(best.entrant.label)
        if len(tried) > 1 and best.rate == min(tried):
            lowest.append(best.entrant.label)
    sentences = []
    if highest:
        sentences.append(
            say(
                "For {names:and}, the best rate is the highest that was tried, so a higher one "
                "may do better.",
                names=highest,
            )
        )
    if lowest:
        sentences.append(
            say(
                "For {names:and}, the best rate is the lowest that was tried, so a lower one may "
                "do better.",
                names=lowest,
            )
        )
    return sentences
