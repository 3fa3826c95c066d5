"""One run of a race, as users read it, and the model that it learnt."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gradrace.api import trace
from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.language import language
from gradrace.base.language_choice import in_own_language
from gradrace.diagnosis.outcome import Outcome
from gradrace.diagnosis.verdict import Verdict
from gradrace.facts.fact import Fact, sentences
from gradrace.problems.data import DataProblem
from gradrace.problems.problem import Solvable
from gradrace.racing.model_settings import plain_value
from gradrace.racing.records import Record, checked_score, losses_at

if TYPE_CHECKING:
    from gradrace.api.model import Model
    from gradrace.fitting.curves import CurveData
    from gradrace.models.predictor import Predictor
    from gradrace.tables.schema import Schema

# Makes the model that a run of a race has learnt.
Models = Callable[[Outcome, Record], Any]


@dataclass(frozen=True)
class RunModels:
    """Makes models from runs on data. The table reader is imported only when one is needed."""

    problem: DataProblem
    schema: Schema | None
    notes: list[Fact]

    def __call__(self, outcome: Outcome, run: Record) -> Model:
        from gradrace.api.model import Model
        from gradrace.api.studies import study_of
        from gradrace.fitting.findings import Findings
        from gradrace.fitting.network_scores import MANY_HELD_OUT
        from gradrace.fitting.training import Trained
        from gradrace.report.fit_summary import summarise

        trained = Trained.by(self.problem, run, outcome.diagnosis.verdict(run))
        # Many held-out rows hardly flatter the run that they chose, and training again takes long.
        if outcome.network and self.problem.held_out_rows < MANY_HELD_OUT:
            trained = trained.scored_afresh(outcome.network, outcome.resources, "rows")
        findings = Findings.of(trained)
        columns = self.schema.columns if self.schema else ()
        notes = sentences([*self.notes, *findings.warnings()])
        summary = summarise(findings, notes, columns=columns)
        study = study_of(findings, None, self._schema)
        return Model(findings.model, self._schema, summary, study=study)

    def score(self, measure: Callable[[Any], float], point: Array) -> float:
        """Returns the user's own measure of the model that has these parameters."""
        from gradrace.models.predictor import Predictor

        summary = {"classes": self.problem.labels}
        return checked_score(measure(self._model(Predictor.of(self.problem, point), summary)))

    @cached_property
    def _schema(self) -> Schema:
        from gradrace.api.model import schema_of

        return schema_of(self.problem, self.schema)

    def _model(self, numbers: Predictor, summary: dict[str, Any]) -> Model:
        from gradrace.api.model import Model

        return Model(numbers, self._schema, summary)


def curve_model(data: CurveData, notes: list[Fact], outcome: Outcome, run: Record) -> Model:
    """Returns a formula at a run's own values. It has no errors, which only a best fit has."""
    from gradrace.api.model import Model
    from gradrace.report.curve_text import summary_at

    point = data.problem.params_of(run.position)
    misfit = float(data.curve.misfits(point[None], data.sample)[0])
    summary = summary_at(data, point, misfit, sentences(notes))
    verdict = outcome.diagnosis.verdict(run)
    summary |= {"verdict": verdict.name, "reason": verdict.reason}
    return Model(data.model_at(point), data.schema, summary)


class Run:
    """One optimizer with one value for each setting, one rate and one seed, in the user's units."""

    # A pickle from an earlier version has none, and speaks the present language.
    _language: str | None = None

    def __init__(self, record: Record, outcome: Outcome, models: Models | None) -> None:
        self._record, self._outcome, self._models = record, outcome, models
        self._language = language()

    @property
    def optimizer(self) -> str:
        """The optimizer's name."""
        return str(self._record.setup.optimizer.name)

    @property
    def label(self) -> str:
        """The entrant that it belongs to."""
        return self._record.entrant.label

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that differ from the optimizer's defaults, or that had a list of values."""
        return self._record.setup.settings

    @property
    def model_settings(self) -> dict[str, Any]:
        """In PyTorch, the keywords that `make_model` was called with."""
        model = self._record.setup.model
        return dict(model.values) if model else {}

    @property
    def lr(self) -> float:
        """The learning rate, before any schedule."""
        return self._record.rate

    @property
    def batch_size(self) -> int | None:
        """The rows in each step, or None for a formula."""
        return self._outcome.problem.batch_rows(self._record.setup.batch_size)

    @property
    def seed(self) -> int:
        """The seed for its shuffles, its noise and a network's first weights."""
        return self._record.seed

    @property
    def steps(self) -> int:
        """The steps that it took. They are fewer than the budget if it diverged or was stopped."""
        return self._record.taken

    @property
    def epochs(self) -> float | None:
        """Its steps as passes over the data, or None for a formula."""
        problem, batch_size = self._outcome.problem, self._record.setup.batch_size
        return self.steps / problem.steps_per_epoch(batch_size) if problem.rows else None

    @property
    def loss(self) -> float:
        """The whole objective at `params`."""
        return self._record.loss

    @property
    def validation_loss(self) -> float | None:
        """The loss on the held-out rows, without any penalty."""
        return self._record.result.validation_loss

    @property
    def accuracy(self) -> float | None:
        """A classifier's accuracy on the held-out rows or, if there are none, on the others."""
        return self._record.result.accuracy

    @property
    def score(self) -> float | None:
        """The value of the function that was given as `rank_by`."""
        return self._record.result.score

    @property
    def verdict(self) -> str:
        """One of minimum, saddle, unbounded, diverged, oscillating, slow or undecided."""
        return self._verdict.name

    @property
    @in_own_language
    def reason(self) -> str:
        """The evidence for the verdict."""
        return self._verdict.reason

    @property
    def gap(self) -> float | None:
        """How far the loss lies above the optimum, or above the local minimum that it is near."""
        return self._verdict.gap

    @cached_property
    @in_own_language
    def model(self) -> Any:
        """The model that it learnt from data, unless it diverged or is a network that lost."""
        if not self._models or self._record.diverged or self._record.learnt is None:
            return None
        return self._models(self._outcome, self._record)

    @property
    def code(self) -> str:
        """The Python that builds its optimizer."""
        return self._outcome.problem.code(self._record.setup.optimizer, self.lr)

    @property
    def recipe(self) -> str | None:
        """In PyTorch, source that defines `configure(model)`, for its optimizer and scheduler."""
        return self._outcome.recipe(self._record)

    @cached_property
    def params(self) -> Array:
        """A formula's variables, or coefficients and then the intercept, a row for each class.

        For a built-in network that kept its model, each layer's (inputs + 1, units) in turn.
        """
        learnt = self._record.learnt
        return np.zeros(0) if learnt is None else self._outcome.problem.params_of(learnt)

    @property
    def history_steps(self) -> Array:
        """The steps that `path` and `losses` belong to: every one at first, then ever fewer."""
        return self._record.marks.copy()

    @cached_property
    def path(self) -> Array | None:
        """Its `params` at each of `history_steps`, or None if the race was too large for that."""
        path, problem = self._record.path, self._outcome.problem
        if path is None or not isinstance(problem, Solvable):
            return None
        return problem.in_user_units(path)

    @cached_property
    def losses(self) -> Array:
        """The whole objective at each of `history_steps`."""
        every = np.arange(len(self._record.marks))
        return losses_at(self._outcome.problem, [(self._record, every)])[0]

    @property
    def validation_losses(self) -> Array | None:
        """A network's held-out loss at each of `history_steps` but the first."""
        if not self._record.readings or self.validation_loss is None:
            return None
        return np.array([reading.validation_loss for reading in self._record.readings])

    @in_own_language
    def trace(self, steps: int) -> list[dict[str, Any]]:
        """Returns the `position`, `loss`, `gradient`, `state` and `change` of its first `steps`.

        `lr` is the rate under its schedule, and `gradient_at` is where the gradient was taken.
        """
        problem = trace.check_traceable(self._outcome.problem)
        if not self._record.setup.rule:
            raise InputError(
                "{label} is a solver, and has no steps of a rule to trace.", label=self.label
            )
        return list(trace.first_steps(problem, self._record, steps))

    def to_dict(self, with_params: bool = True) -> dict[str, Any]:
        """Returns its part of `--json`. Without `with_params`, `params` is left out."""
        names = (
            *("optimizer", "label", "lr", "settings", "batch_size", "seed", "steps", "epochs"),
            *("loss", "validation_loss", "accuracy", "verdict", "reason", "gap"),
        )
        document = {name: getattr(self, name) for name in names}
        if self.model_settings:
            document["model_settings"] = plain_value(self.model_settings)
        if with_params:
            document["params"] = self.params.tolist()
        # A run that was trained outside gradrace's own engine, as in PyTorch, has more to tell.
        if not self._record.runs:
            ended = self._record.fate or "finished"
            document |= {"score": self.score, "ended": ended, "code": self.code}
        return document

    @property
    def _verdict(self) -> Verdict:
        return self._outcome.diagnosis.verdict(self._record)

    def __repr__(self) -> str:
        label = self._record.setup.label
        return f"<Run {label} lr={self.lr:g} steps={self.steps} loss={self.loss:.6g}>"
