"""A run on data as a model that predicts. The table reader loads only if one is asked for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gradrace.base.arrays import Array
from gradrace.diagnosis.verdict import Verdict
from gradrace.models.predictor import Predictor
from gradrace.problems.data import DataProblem
from gradrace.racing.cards import checked_score
from gradrace.racing.finishes import Finish

if TYPE_CHECKING:
    from gradrace.api.model import Model
    from gradrace.tables.schema import Schema


@dataclass(frozen=True)
class RunModels:
    problem: DataProblem
    schema: Schema | None
    notes: list[str]

    def __call__(self, run: Finish, verdict: Verdict) -> Model:
        from gradrace.fitting.findings import Findings
        from gradrace.fitting.training import Trained
        from gradrace.report.fit_text import summarise

        findings = Findings.of(Trained.by(self.problem, run, verdict))
        return self._model(findings.model, summarise(findings, [*self.notes, *findings.warnings()]))

    def score(self, measure: Callable[[Any], float], point: Array) -> float:
        summary = {"classes": self.problem.labels}
        return checked_score(measure(self._model(Predictor.of(self.problem, point), summary)))

    @cached_property
    def _schema(self) -> Schema:
        from gradrace.api.model import schema_of

        return schema_of(self.problem, self.schema)

    def _model(self, numbers: Predictor, summary: dict[str, Any]) -> Model:
        from gradrace.api.model import Model

        return Model(numbers, self._schema, summary)
