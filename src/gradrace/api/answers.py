"""Lays out what a model says of new rows, and checks the options that shape that."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from gradrace.api.batches import Batch
from gradrace.base.arrays import Array
from gradrace.base.checks import to_number
from gradrace.base.errors import InputError
from gradrace.explaining.contributions import likeliest
from gradrace.explaining.effects import Effect
from gradrace.explaining.explainer import Explainer
from gradrace.models.blend import Blend
from gradrace.models.curve import FittedCurve
from gradrace.models.intervals import WIDEST
from gradrace.models.predictor import Predictor, label_array, probabilities

_MILLISECONDS_IN_A_DAY = 86_400_000


def checked_share(model: Predictor | Blend | FittedCurve, interval: Any) -> float | None:
    """Returns the share that intervals are to cover, if the model can give any."""
    if interval is None:
        return None
    if not 0 < (share := to_number("--interval", interval)) <= WIDEST:
        raise InputError(
            "--interval takes a share above 0 and up to {widest}, such as 0.9.", widest=WIDEST
        )
    if isinstance(model, FittedCurve):
        if not model.freedom:
            raise InputError("--interval needs a fit with more rows than parameters.")
    elif model.classes:
        raise InputError("--interval is for regression. Classes have their probabilities.")
    elif not model.intervals:
        raise InputError(
            "this model has no record of its errors on unseen rows. Fit it again, with enough "
            "rows to hold some out."
        )
    return share


def checked_weight(
    model: Predictor | Blend | FittedCurve, share: float | None, weight: Any, sigma: Any
) -> Any:
    """Returns the new rows' weight or sigma as it was given, or else whether to use training's."""
    if sigma is not None and weight is not None:
        raise InputError("--sigma sets the weights already, to 1/σ². Leave out --weight.")
    if sigma is not None and not (isinstance(model, FittedCurve) and model.knows_noise):
        raise InputError("In predict, --sigma is for a formula that was fitted with --sigma.")
    if (given := weight if sigma is None else sigma) is None:
        return bool(share)
    if not share:
        flag = "--weight" if sigma is None else "--sigma"
        raise InputError("In predict, {flag} shapes the intervals. Add --interval 0.9", flag=flag)
    return given


def checked_threshold(classes: Sequence[Any] | None, given: Any) -> float | None:
    """Returns the probability from which the second of two classes is predicted."""
    if given is None:
        return None
    if not 0 <= (threshold := to_number("--threshold", given)) <= 1:
        raise InputError("--threshold takes a probability from 0 to 1, such as 0.3.")
    if len(classes or ()) != 2:
        raise InputError("--threshold is for a model of two classes.")
    return threshold


def predictions(batch: Batch, threshold: float | None) -> Array:
    """Returns a value or a class for each row."""
    model = batch.model
    if isinstance(model, FittedCurve):
        return model.predict(batch.features)
    if threshold is None:
        return np.asarray(model.predictions_at(batch.scores()))
    is_second = class_probabilities(batch)[:, 1] >= threshold
    return np.asarray(label_array(model.classes)[is_second.astype(int)])


def class_probabilities(batch: Batch) -> Array:
    """Returns each row's probability of each class."""
    return probabilities(batch.scores())


def joined(parts: Sequence[Array]) -> Array:
    """Returns the answers for all batches as one array, and copies none that is alone."""
    return np.concatenate(parts) if parts[1:] else parts[0]


def frame(
    batch: Batch, share: float | None, threshold: float | None, explainer: Explainer | None
) -> pl.DataFrame:
    """Returns the kept columns and the predictions, with all else that was asked for."""
    model, features, kept, weights, _ = batch
    classes = None
    if not isinstance(model, FittedCurve):
        classes, batch = model.classes, batch._replace(known_scores=batch.scores())
    results = {"prediction": predictions(batch, threshold)}
    if classes:
        labels = (str(one).lower() if isinstance(one, bool) else one for one in classes)
        shares = class_probabilities(batch).T
        results |= {f"p_{label}": column for label, column in zip(labels, shares, strict=True)}
    if share and isinstance(model, FittedCurve):
        results["low"], results["high"] = model.interval(features, share, weights)
    elif share:
        ends = model.interval(features, results["prediction"], share, weights)
        results["low"], results["high"] = ends
    if explainer:
        if classes and len(classes) > 2:
            results["runner_up"] = label_array(classes)[likeliest(batch.scores())[:, 1]]
        results |= contributions(explainer, batch, taken=[*kept, *results])
    return with_kept(batch, results)


def with_kept(batch: Batch, results: Mapping[str, Any]) -> pl.DataFrame:
    """Returns the columns that were to be copied, followed by the results."""
    for name in batch.kept.keys() & results.keys():
        raise InputError(
            "--keep {name} would clash with a column of the output. Rename it.", name=name
        )
    return pl.DataFrame({**batch.kept, **results}, nan_to_null=True)


def contributions(
    explainer: Explainer, batch: Batch, taken: Collection[str] = ()
) -> dict[str, Array]:
    """Returns `base` and each input column's contribution, by names that are not `taken`."""
    base, by_column = explainer.contributions(batch.model, batch.features)
    names, reserved = explainer.inputs.names, {*taken, "base"}
    in_use, found = {*reserved, *names}, {"base": base}
    for name, column in zip(names, by_column.T, strict=True):
        if name in reserved:
            while name in in_use:
                name += "_contribution"
            in_use.add(name)
        found[name] = column
    return found


def effect_frame(effect: Effect, classes: Sequence[Any] | None) -> pl.DataFrame:
    """Returns an effect with a row for each value or, of several classes, for each pair."""
    values, predicted = pl.Series(effect.values), np.array(effect.predictions)
    if effect.kind == "date":
        moments = (values * _MILLISECONDS_IN_A_DAY).round().cast(pl.Int64).cast(pl.Datetime("ms"))
        values = moments.cast(pl.Date) if (values == values.round()).all() else moments
    if not classes or len(classes) != predicted.shape[1]:
        return pl.DataFrame({"value": values, "effect": predicted[:, 0]})
    places, codes = np.indices(predicted.shape).reshape(2, -1)
    columns = {"value": values[places], "effect": predicted.ravel()}
    return pl.DataFrame(columns | {"class": label_array(classes)[codes]})
