"""The rates and settings that a network's race starts from, where the user has given none."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradrace.base.wording import to_digits
from gradrace.options import Options
from gradrace.problems.problem import Network, Scale
from gradrace.racing import grid
from gradrace.racing.entrants import Entrant, Foreign, Setup
from gradrace.racing.ranking import Ranking
from gradrace.rules.adaptive import AdamW
from gradrace.rules.modern import ScheduleFree
from gradrace.rules.rule import Optimizer, Rule
from gradrace.rules.schedules import schedule_for
from gradrace.rules.tracing import trace_step

# The rates at which AdamW is commonly run, from scratch, on a pretrained model and on adapters.
USUAL_RATE, _FINE_TUNING_RATE, _ADAPTER_RATE = 1e-3, 5e-5, 2e-4
# The norm at which gradients are commonly clipped.
USUAL_CLIP = 1.0
# The share of a run that its warm-up takes.
_WARMUP = 0.05
# A grid's distances from its middle, in the order in which a growing budget takes them. From
# scratch and on adapters they count half decades, and in fine-tuning rungs of 1, 2, 5, 10.
PLACES = 0, 1, -1, -2, 2, -3, 3, -4
_FINE_TUNING_PLACES = 0, 1, -1, 2, -2, -3
# Adam's likeliest rate is this one for so many steps and so wide a layer.
_REFERENCE_RATE, _REFERENCE_STEPS, _REFERENCE_WIDTH = 0.01, 400, 64
# It falls with these powers of the steps and of the width,
_STEPS_POWER, _WIDTH_POWER = 0.3, 0.5
# which count as at least this much. It never falls below the lowest rate.
_FEWEST_STEPS, _LEAST_WIDTH, _LOWEST_RATE = 100, 32, 3e-4
# In fine-tuning it is so many times lower, and within this range.
_FINE_TUNING_DIVISOR, _FINE_TUNING_RANGE = 50, (3e-5, 1e-4)
# There, Muon's and SOAP's steps do so many times less than Adam's at the same rate.
_FINE_TUNING_MATRIX_FACTOR = 5
# Adapters take so many times the rate that their base would, with any of those optimizers.
_ADAPTER_FACTOR = 10
# A tuned rate falls with these powers of the width and of the steps, when it is carried over.
_WIDER_POWER, _LONGER_POWER = 0.75, 0.25
# A typical entry of a network's gradient, which converts Adam's rate to that of SGD and its kin.
_TYPICAL_GRADIENT = 0.02
# The strength of the decay, as `weight_decay_for` takes it, where a network can memorise its rows
# and where it cannot.
STRONG_DECAY, _WEAK_DECAY = 1, 0.1
# The first runs have no more weight decay than this. Only a change to the leader goes higher.
_MOST_FIRST_DECAY = 0.3


def open_settings(entrant: Entrant) -> set[str]:
    """Returns the names of the settings that the race may choose, since the user has not."""
    optimizer, names = entrant.optimizer, {"schedule", "clip"}
    if isinstance(optimizer, Rule) and optimizer.decoupled and not optimizer._sizes_itself:
        names.add("weight_decay")
    given = {*entrant.written, *entrant.lists, *entrant.fixed}
    if given & {"warmup", "warmup_steps"}:
        given.add("schedule")
    return names - given


def with_defaults(ranking: Ranking[Network], entrant: Entrant, options: Options) -> Entrant:
    """Returns the entrant with a schedule, decay and clipping, unless the user gave its rates."""
    if entrant.rates:
        return entrant
    shared = tuple(name for name in ("schedule", "clip") if getattr(options, name))
    entrant = replace(entrant, fixed=shared)
    free, optimizer = open_settings(entrant), copy.copy(entrant.optimizer)
    values: dict[str, Any] = {}
    if "schedule" in free:
        name = "constant" if isinstance(optimizer, ScheduleFree) else "linear"
        values["schedule"] = schedule_for(f"{name}:warmup={_WARMUP}")
    if "clip" in free and ranking.problem.is_pretrained:
        values["clip"] = USUAL_CLIP
    if "weight_decay" in free:
        values["weight_decay"] = _first_weight_decay(ranking, entrant.first)
    if isinstance(optimizer, Rule) and "decay_biases" not in entrant.written:
        has_decay = values.get("weight_decay") or optimizer.weight_decay
        if has_decay:
            values["decay_biases"] = False
    vars(optimizer).update(values)
    return replace(entrant, optimizer=optimizer)


def _first_weight_decay(ranking: Ranking[Network], setup: Setup) -> float:
    problem = ranking.problem
    sees_rows_again = ranking.steps_of(setup) >= 2 * problem.steps_per_epoch(setup.batch_size)
    can_memorise = sees_rows_again and problem.size > problem.targets
    if problem.is_pretrained:
        strength = 0.0
    elif can_memorise and problem.held_out_rows:
        strength = STRONG_DECAY
    else:
        strength = _WEAK_DECAY
    return min(weight_decay_for(ranking, setup, strength), _MOST_FIRST_DECAY)


def weight_decay_for(ranking: Ranking[Network], setup: Setup, strength: float) -> float:
    """Returns the weight decay that shrinks a weight by a factor of exp(strength) over the run.

    It assumes the middle rate of the grid, and lies between AdamW's default and 1.
    """
    rate = rate_like_adam(setup, _middle_rate(ranking, setup))
    decay = strength / (rate * ranking.steps_of(setup))
    return to_half_decade(min(max(decay, AdamW.weight_decay), 1))


def likeliest_rate(shapes: Sequence[tuple[int, int]], steps: int, is_pretrained: bool) -> float:
    """Returns Adam's likeliest rate, given the shapes of the hidden matrices.

    Short runs and narrow layers take higher rates.
    """
    sides = np.array(shapes or [(_REFERENCE_WIDTH, _REFERENCE_WIDTH)])
    # The geometric mean of the matrices' shorter sides, in which large matrices count more.
    width = np.exp(np.average(np.log(sides.min(1)), weights=sides.prod(1)))
    for_steps = (_REFERENCE_STEPS / max(steps, _FEWEST_STEPS)) ** _STEPS_POWER
    for_width = (_REFERENCE_WIDTH / max(width, _LEAST_WIDTH)) ** _WIDTH_POWER
    rate = float(_REFERENCE_RATE * for_steps * for_width)
    if not is_pretrained:
        return max(rate, _LOWEST_RATE)
    lowest, highest = _FINE_TUNING_RANGE
    return min(max(rate / _FINE_TUNING_DIVISOR, lowest), highest)


def usual_rate(problem: Network) -> float:
    """Returns the rate at which AdamW is commonly run on such a model."""
    if problem.adapted_shapes:
        return _ADAPTER_RATE
    return _FINE_TUNING_RATE if problem.is_pretrained else USUAL_RATE


def length_ratio(steps: int, before: int) -> float:
    """Returns how many times longer a run is than another. Very short runs all count alike."""
    return max(steps, _FEWEST_STEPS) / max(before, _FEWEST_STEPS)


def rate_factor(wider: float, longer: float) -> float:
    """Returns the factor on a tuned rate, for a model and a run so many times wider and longer."""
    return float(wider**-_WIDER_POWER * longer**-_LONGER_POWER)


def follows_size(optimizer: Optimizer) -> bool:
    """Returns whether its rate depends on the model. One that finds its own steps stays near 1."""
    if isinstance(optimizer, Foreign):
        return optimizer.usual_rate < 1
    return isinstance(optimizer, Rule) and not optimizer._sizes_itself


def _middle_rate(ranking: Ranking[Network], setup: Setup) -> float:
    """Returns the middle of the setup's grid, as a rate for Adam."""
    problem = ranking.problem
    steps = ranking.steps_of(setup)
    if problem.adapted_shapes:
        return _ADAPTER_FACTOR * likeliest_rate(problem.adapted_shapes, steps, True)
    rate = likeliest_rate(problem.hidden_shapes(), steps, problem.is_pretrained)
    if problem.is_pretrained and hasattr(setup.optimizer, "update_matrix"):
        return _FINE_TUNING_MATRIX_FACTOR * rate
    return rate


def rate_like_adam(setup: Setup, adams_rate: float, input_size: float = 1.0) -> float:
    """Returns the rate at which the setup's steps are as long as Adam's at `adams_rate`."""
    optimizer = setup.optimizer
    if isinstance(optimizer, Foreign):
        return optimizer.usual_rate * adams_rate / USUAL_RATE
    assert isinstance(optimizer, Rule)
    steady = optimizer.with_values({"schedule": "constant"})
    scale = Scale(_TYPICAL_GRADIENT * input_size, adams_rate / input_size)
    return to_digits(grid.unit_rate(steady, trace_step(steady), scale), 1)


def rates_for(ranking: Ranking[Network], setup: Setup) -> list[float]:
    """Returns the setup's whole grid of rates, with the likeliest first."""
    problem = ranking.problem
    middle = rate_like_adam(setup, _middle_rate(ranking, setup), problem.input_size)
    if problem.is_pretrained and not problem.adapted_shapes:
        return [grid.rate_at(grid.rung_of(middle) + place) for place in _FINE_TUNING_PLACES]
    return [to_half_decade(middle * 10 ** (place / 2)) for place in PLACES]


def to_half_decade(value: float) -> float:
    """Returns the nearest of 0.1, 0.3, 1, 3 and so on."""
    decade, is_half = divmod(round(2 * math.log10(value)), 2)
    return float(f"{3 if is_half else 1}e{decade}")
