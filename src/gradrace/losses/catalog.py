"""The built-in losses. Each public class here is one, so a new one needs no mention elsewhere."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.checks import parse_spec, to_number
from gradrace.base.errors import InputError, suggest
from gradrace.base.messages import say
from gradrace.losses.links import IDENTITY, LOG, LOGIT
from gradrace.losses.loss import Loss, Row, RowLoss, Terms
from gradrace.tracing.functions import exp, log, log1p, maximum, minimum, sqrt, where
from gradrace.tracing.value import Value

# Odds this small change no sum, and NumPy takes ten times as long over those that underflow.
_LEAST_LOG_ODDS = -200.0


class Squared(RowLoss):
    """The squared error."""

    link, degree, start_curvature = IDENTITY, 2.0, 2.0
    is_quadratic = True

    def row(self, score: Value, target: Value, delta: Value) -> Row:
        return Row((score - target) ** 2, 2 * (score - target), 2)


class Huber(RowLoss):
    """Squared up to delta, and then a line, so outliers count less."""

    link, degree, start_curvature = IDENTITY, 2.0, 2.0
    curvature_jumps = estimates_delta = True
    # Wild targets would make the mean too easy to beat, so the median is its best constant.
    quantile = 0.5

    def row(self, score: Value, target: Value, delta: Value) -> Row:
        error = score - target
        inner = maximum(minimum(error, delta), -delta)
        # A trace of curvature beyond the threshold keeps Newton's step finite.
        curvature = where(abs(error) <= delta, 2, 1e-8 * delta / abs(error))
        return Row(inner * (2 * error - inner), 2 * inner, curvature)


@dataclass(frozen=True)
class Quantile(RowLoss):
    """Predicts the quantile q; by default the median."""

    q: float = 0.5

    link, degree, start_curvature = IDENTITY, 1.0, 1.0
    has_kink = True

    @property
    def quantile(self) -> float:
        return self.q

    def row(self, score: Value, target: Value, delta: Value) -> Row:
        """With a delta above 0, the kink is rounded as an interior-point method's barrier does."""
        error, delta = score - target, maximum(delta, 1e-30)
        size = sqrt(delta**2 + error**2)
        rounded = size - delta - delta * log((delta + size) / (2 * delta))
        slope = 0.5 - self.q + error / (2 * (delta + size))
        return Row((0.5 - self.q) * error + rounded / 2, slope, delta / (2 * size * (delta + size)))

    def check_settings(self) -> None:
        if not 0 < self.q < 1:
            raise InputError("the quantile loss takes a q between 0 and 1, as in quantile:q=0.9.")

    def dispersion(self, mean_loss: float) -> float:
        return mean_loss

    def smoothed(self, scale: float) -> Self:
        return replace(self, delta=0.3 * min(self.q, 1 - self.q) * scale)


class _Deviance(RowLoss):
    """Half the deviance of an amount whose variance is a power of its mean, with a log link."""

    link, start_curvature = LOG, 1.0

    @property
    def degree(self) -> float:
        return 2 - self.variance_power

    def row(self, score: Value, target: Value, delta: Value) -> Row:
        power, log_target = self.variance_power, log(where(target > 0, target, 1))
        if power == 1:
            mean = exp(score)
            return Row(mean - target + target * (log_target - score), mean - target, mean)
        if power == 2:
            ratio = target * exp(-score)
            return Row(ratio - 1 + score - log_target, 1 - ratio, ratio)
        rising, falling = exp((2 - power) * score), target * exp((1 - power) * score)
        at_target = target * exp((1 - power) * log_target)
        value = (rising - at_target) / (2 - power) + (falling - at_target) / (power - 1)
        return Row(value, rising - falling, (2 - power) * rising + (power - 1) * falling)

    def check_targets(self, targets: Array, name: str) -> None:
        if self.variance_power == 2 and not targets.min() > 0:
            raise InputError(
                "the {loss} loss needs a target above 0, unlike {target}. "
                "For amounts that may be 0, use --loss tweedie:power=1.5",
                loss=self.name,
                target=name,
            )
        if not targets.min() >= 0:
            raise InputError(
                "the {loss} loss needs a target from 0 up, unlike {target}.",
                loss=self.name,
                target=name,
            )


class Poisson(_Deviance):
    """For counts; predictions stay above 0."""

    variance_power = 1.0
    has_fixed_dispersion = True


class Gamma(_Deviance):
    """For amounts above 0 whose scatter grows in proportion to them."""

    variance_power = 2.0


@dataclass(frozen=True)
class Tweedie(_Deviance):
    """For amounts that are often exactly 0, such as claims; between poisson and gamma."""

    power: float = 1.5

    @property
    def variance_power(self) -> float:
        return self.power

    def check_settings(self) -> None:
        if not 1 <= self.power <= 2:
            raise InputError("the tweedie loss takes a power from 1 to 2, as in tweedie:power=1.5.")


class Logistic(RowLoss):
    """For two classes."""

    link, degree, start_curvature = LOGIT, 0.0, 0.25
    has_fixed_dispersion = True

    def row(self, score: Value, target: Value, delta: Value) -> Row:
        away = 1 - 2 * target
        error, odds = score * away, exp(-abs(score))
        slope = away * where(error > 0, 1, odds) / (1 + odds)
        value, curvature = maximum(error, 0) + log1p(odds), odds / (1 + odds) ** 2
        return Row(value, slope, curvature, (score > 0) == target)


class Softmax(Loss):
    """For any number of classes."""

    link, degree, start_curvature = LOGIT, 0.0, 0.5
    has_fixed_dispersion = True
    program = None

    def terms(self, scores: Array, targets: Array, target_factor: float = 1.0) -> Terms:
        """The classes' probabilities stand in for the curvatures, which follow from them."""
        odds = scores - scores.max(axis=1, keepdims=True)
        true_class = np.arange(len(scores)), targets.astype(np.int64)
        own = odds[true_class][:, None]
        if odds.min() < _LEAST_LOG_ODDS:
            np.maximum(odds, _LEAST_LOG_ODDS, out=odds)
        total = np.exp(odds, out=odds).sum(axis=1, keepdims=True)
        odds *= 1 / total
        slopes = odds.copy("K")
        slopes[true_class] -= 1
        return Terms(np.log(total) - own, slopes, odds)

    def outputs(self, classes: int) -> int:
        return classes

    def start_curvature_of(self, outputs: int) -> float:
        return 1 / outputs

    def curvature_times(self, curvatures: Array, changes: Array) -> Array:
        product = curvatures * changes
        product -= curvatures * product.sum(axis=1, keepdims=True)
        return np.asarray(product)

    def own_curvatures(self, curvatures: Array) -> Array:
        return np.asarray(curvatures * (1 - curvatures))


def all_losses() -> dict[str, type[Loss]]:
    """Returns the public classes of this module, by their names."""
    return {
        title.lower(): kind
        for title, kind in globals().items()
        if isinstance(kind, type) and kind.__module__ == __name__ and not title.startswith("_")
    }


def parse_loss(text: str) -> Loss:
    """Returns the loss that a user typed, such as huber or quantile:q=0.9."""
    (name, given), known = parse_spec(text), all_losses()
    if name not in known:
        raise InputError("unknown loss {name!r}. {hint}", name=name, hint=suggest(name, known))
    usual = known[name]()
    for key in given.keys() - usual.settings.keys():
        hint = suggest(key, usual.settings) if usual.settings else say("It has none.")
        raise InputError(
            "the {name} loss has no setting {key!r}. {hint}", name=name, key=key, hint=hint
        )
    loss = replace(usual, **{key: to_number(key, value) for key, value in given.items()})
    if "delta" in given and not 0 < loss.delta < np.inf:
        raise InputError("the {name} loss takes a delta above 0, as in {name}:delta=2.", name=name)
    loss.check_settings()
    return loss


def describe_loss(loss: Loss) -> dict[str, Any]:
    """Returns its name and its settings as plain values, for JSON and for pickles."""
    # A delta of 0 is one that is still to be estimated.
    settings = {key: value for key, value in loss.settings.items() if value or key != "delta"}
    return {"loss": loss.name, **settings}


def described_loss(description: Mapping[str, Any]) -> Loss:
    """Returns the loss that `describe_loss` described. Other keys are passed over."""
    usual = all_losses()[description["loss"]]()
    return replace(usual, **{key: description[key] for key in usual.settings if key in description})
