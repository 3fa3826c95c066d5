"""Copies the few rows that explaining a model will need, before the fit frees its table."""

from collections.abc import Sequence

import numpy as np

from gradrace.base.arrays import Array
from gradrace.explaining.importance import Fold
from gradrace.explaining.inputs import Inputs
from gradrace.explaining.samples import Sample
from gradrace.explaining.study import Study
from gradrace.explaining.thresholds import Odds
from gradrace.fitting.data import Data
from gradrace.fitting.findings import Findings
from gradrace.models.blend import Blend
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import Evaluation
from gradrace.rows.rows import Rows
from gradrace.tables.schema import Schema

# Fewer held-out rows than this are too alike to shuffle, and get the cells of training rows.
_FEWEST_TO_SHUFFLE = 20


def study_of(findings: Findings, data: Data | None, schema: Schema) -> Study:
    """Returns the model with samples of its rows. Nothing is worked out from them yet.

    A race's model has no `data`, since all its trials share their columns.
    """
    model, problem, trials = findings.model, findings.trained.problem, findings.trained.trials
    inputs, training = Inputs(schema.columns, schema.numbered), Sample.of(problem.training)
    pairs = zip(trials, _inputs_by_trial(trials, inputs, data), strict=True)
    folds = [_fold(trial, own, 1 / len(trials)) for trial, own in pairs]
    odds = None
    if len(model.classes or ()) == 2:
        truth, predicted, weights, _, counts = findings.shown.outcomes
        # Class weights say what matters to the user, and not how many rows there are.
        weights = counts if data and data.options.class_weight is not None else weights
        odds = Odds(predicted[:, 1], truth, weights)
    return Study(
        model,
        inputs,
        training,
        _means(problem.training, training),
        problem.training.moments.spreads,
        folds or [Fold(model, inputs, problem.loss, training, training)],
        odds,
    )


def _inputs_by_trial(
    trials: Sequence[Evaluation], inputs: Inputs, data: Data | None
) -> list[Inputs]:
    """Returns each trial's columns. One that lacks some levels or terms has fewer features."""
    if not data or all(trial.rows.columns == inputs.firsts[-1] for trial in trials):
        return [inputs] * len(trials)
    return list(map(Inputs, data.split_columns))


def _fold(trial: Evaluation, inputs: Inputs, share: float) -> Fold:
    assert isinstance(trial.model, Predictor | Blend)
    rows = Sample.of(trial.rows, share)
    donors = rows if trial.rows.count >= _FEWEST_TO_SHUFFLE else Sample.of(trial.training, share)
    return Fold(trial.model, inputs, trial.loss, rows, donors)


def _means(rows: Rows, sample: Sample) -> Array:
    """Returns each feature's mean over the observations, whatever weights those have."""
    if np.array_equal(sample.weights, sample.counts):
        return rows.moments.means
    return np.asarray(sample.counts @ sample.features / sample.counts.sum())
