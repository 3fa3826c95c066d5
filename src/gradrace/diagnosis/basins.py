"""Sorts a formula's runs by the local minimum that they ended in."""

from dataclasses import dataclass, field

import numpy as np

from gradrace.diagnosis.functions import FunctionDiagnosis
from gradrace.diagnosis.verdict import Diagnosis, Minimum
from gradrace.racing.finishes import Finish

_MOST_BATCHES, _SMALLEST_BATCH = 16, 100
# A run that has not arrived belongs to a minimum once this share of the way down is left.
_LEFT = 0.1


@dataclass(eq=False)
class Basin:
    minimum: Minimum
    # The runs that reached it, or nearly.
    runs: set[Finish] = field(default_factory=set)
    # Small steps from the start lead here.
    home: bool = False


def basins(diagnosis: Diagnosis) -> list[Basin]:
    """The start's own first, and then the lowest. Empty where judging every run would be slow."""
    runs = diagnosis.runs
    if not isinstance(diagnosis, FunctionDiagnosis) or diagnosis.batch < _SMALLEST_BATCH:
        return []
    if len(runs) > _MOST_BATCHES * diagnosis.batch or diagnosis.unbounded:
        return []
    function, found = diagnosis.function, list[Basin]()
    for run, verdict in zip(runs, diagnosis.verdicts(runs), strict=True):
        if not (minimum := verdict.minimum):
            continue
        way_down = abs(function.start_loss - minimum.value)
        if verdict.name == "minimum" or (verdict.gap or 0) <= _LEFT * way_down:
            if not (basin := _holding(diagnosis, found, minimum)):
                found.append(basin := Basin(minimum))
            basin.runs.add(run)
    if len(found) > 1:
        with np.errstate(all="ignore"):
            below = diagnosis.survey.sight(function.start[:, None])[0]
        if home := _holding(diagnosis, found, Minimum(below.goal, below.value, below.isolated)):
            home.home = True
    return sorted(found, key=lambda basin: (not basin.home, basin.minimum.value))


def _holding(diagnosis: FunctionDiagnosis, found: list[Basin], minimum: Minimum) -> Basin | None:
    near = diagnosis.survey.tolerances(minimum.at[:, None])[:, 0]
    for basin in found:
        # A square or a convex quadratic has one lowest level, however far it stretches.
        floor = not (basin.minimum.isolated or minimum.isolated)
        if floor or (np.abs(basin.minimum.at - minimum.at) <= 2 * near).all():
            return basin
    return None
