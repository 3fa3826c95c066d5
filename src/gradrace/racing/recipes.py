"""Chooses who takes part in a network's race: the optimizers, their first rates, and a baseline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from gradrace.base.errors import InputError
from gradrace.base.wording import to_digits
from gradrace.facts.fact import Fact
from gradrace.facts.networks import Multiple, OptimizersLeftOut
from gradrace.options import Options
from gradrace.problems.problem import Network
from gradrace.racing import defaults, tuning
from gradrace.racing.entrants import Entrant, Setup, entrants_for
from gradrace.racing.model_settings import ModelSpace
from gradrace.racing.model_size import PASSES_PER_STEP, matrix_efforts
from gradrace.racing.ranking import Ranking
from gradrace.racing.records import Record
from gradrace.rules.adaptive import AdamW

# A sweep has so many rates for each training in the budget, and at least so many for each setup.
_RATES_PER_TRAINING, _FEWEST_RATES = 2, 3
# Muon and SOAP sit out where their own arithmetic is so many times that of the model's two passes.
_COSTLIEST_MATRICES = 3

# Makes entrants of the optimizers that the options name. PyTorch's race knows more kinds of them.
EntrantMaker = Callable[[Options], list[Entrant]]


class Proposal(NamedTuple):
    """A setup at one rate. With a seed, it is a candidate."""

    setup: Setup
    rate: float


@dataclass(frozen=True)
class Lineup:
    """The entrants and the baseline of a network's race, and the ranking that judges them."""

    ranking: Ranking[Network]
    entrants: Sequence[Entrant]
    # It is one entrant's recipe, or else is trained for comparison alone.
    baseline: Proposal | None = None
    # Whether the race chose the entrants, so that only the best of them matters.
    is_usual: bool = False
    notes: Sequence[Fact] = ()
    # The settings of the model that are to be searched, if there are any.
    models: ModelSpace | None = None
    # A migration may turn off all that `is_fine_tuning` stands for.
    knows_fine_tuning: ClassVar[bool] = True

    @classmethod
    def of(cls, ranking: Ranking[Network], options: Options, entrants_of: EntrantMaker) -> Lineup:
        """Returns the lineup that the options ask for, with defaults for all that they leave."""
        names, notes = options.optimizer, list[Fact]()
        if names is None:
            is_fine_tuning = cls.knows_fine_tuning and ranking.problem.is_pretrained
            names, notes = _usual_optimizers(ranking, options, is_fine_tuning)
        named = entrants_of(replace(options, optimizer=names))
        entrants = [defaults.with_defaults(ranking, entrant, options) for entrant in named]
        if options.tune:
            entrants = [tuning.tuned(ranking.problem, each, tuning.EFFORT) for each in entrants]
        baseline = None
        if options.baseline is None:
            baseline = _usual_baseline(ranking, entrants, options, entrants_of)
        elif options.baseline is not False and options.baseline not in ("none", "None"):
            alone = replace(options, optimizer=[options.baseline], lr=None, schedule=None)
            baseline = _given_baseline(ranking.problem, entrants, entrants_of(alone))
            entrants.append(baseline.setup.entrant)
        return cls(ranking, entrants, baseline, options.optimizer is None, notes)

    @property
    def is_fine_tuning(self) -> bool:
        """Whether the model starts out good, so that small gains count and any loss is telling."""
        return self.knows_fine_tuning and self.ranking.problem.is_pretrained

    @property
    def fewest_recipes(self) -> int:
        """How many pairs of setup and rate the sweep wants, however small the budget."""
        return sum(
            entrant.setup_count * (len(entrant.rates) if entrant.rates else _FEWEST_RATES)
            for entrant in self.entrants
        )

    def first_rates(self, trainings: float) -> dict[Setup, Sequence[float]]:
        """Returns each setup's rates for a sweep within this budget, without the baseline's.

        Where the race chooses them, the likeliest come first.
        """
        setups = [setup for entrant in self.entrants for setup in entrant.setups]
        wanted = min(_RATES_PER_TRAINING * trainings / len(setups), len(defaults.PLACES))
        # In fine-tuning, one of the likeliest rates is the baseline's.
        count = max(round(wanted), _FEWEST_RATES + self.is_fine_tuning)
        rates = {
            setup: setup.entrant.rates or defaults.rates_for(self.ranking, setup)[:count]
            for setup in setups
        }
        if self.baseline and (first := self.baseline.setup.entrant.first) in rates:
            rates[first] = [rate for rate in rates[first] if rate != self.baseline.rate]
        return {setup: each for setup, each in rates.items() if each}

    def is_baseline(self, run: Record) -> bool:
        """Returns whether the run is the baseline, at any seed."""
        return Proposal(run.setup, run.rate) == self.baseline


def _usual_baseline(
    ranking: Ranking[Network], entrants: list[Entrant], options: Options, entrants_of: EntrantMaker
) -> Proposal | None:
    """Returns AdamW as it is commonly run, unless the user gave every entrant its rates."""
    if all(entrant.rates for entrant in entrants):
        return None
    adamw = next(filter(_is_plain_adamw, entrants), None)
    if not adamw:
        alone = replace(options, optimizer="adamw", lr=None, schedule=None)
        adamw = defaults.with_defaults(ranking, entrants_of(alone)[0], alone)
    rate = to_digits(defaults.usual_rate(ranking.problem) / ranking.problem.input_size, 1)
    return Proposal(adamw.first.changed(weight_decay=AdamW.weight_decay), rate)


def _is_plain_adamw(entrant: Entrant) -> bool:
    return entrant.label == "adamw" and isinstance(entrant.optimizer, AdamW) and not entrant.rates


def _given_baseline(problem: Network, entrants: list[Entrant], named: list[Entrant]) -> Proposal:
    """Returns the baseline that the user has `named`, as a new entrant with one rate."""
    given, *others = named
    if others or given.optimizer.lists or len(given.rates or ()) > 1:
        raise InputError("--baseline takes one recipe, without lists.")
    (rate,) = given.rates or [defaults.rate_like_adam(given.first, defaults.usual_rate(problem))]
    is_label_taken = any(entrant.label == given.label for entrant in entrants)
    label = f"{given.label} (baseline)" if is_label_taken else given.label
    entrant = replace(given, label=label, rates=(rate,), batch_sizes=given.batch_sizes[:1])
    return Proposal(entrant.first, rate)


def _usual_optimizers(
    ranking: Ranking[Network], options: Options, is_fine_tuning: bool
) -> tuple[list[str], list[Fact]]:
    """Returns the optimizers that race by default, and a note if any are too costly."""
    problem = ranking.problem
    batch, keys = _batch_for_matrices(ranking, options)
    efforts = matrix_efforts(problem.hidden_shapes())
    if is_fine_tuning:
        # There SOAP did no better than Muon, in twice the time or more.
        del efforts["soap"]
    step_effort = PASSES_PER_STEP * problem.effort(batch)
    costly = {
        name: effort / step_effort
        for name, effort in efforts.items()
        if effort / step_effort > _COSTLIEST_MATRICES and effort > problem.trifling_effort
    }
    left_out = set(costly)
    if problem.in_parallel:
        # SOAP's eigenvectors cannot be averaged over workers.
        left_out.add("soap")
    if not problem.hidden_shapes():
        left_out.add("muon")
    names = ["adamw", *(name + keys for name in efforts if name not in left_out)]
    if left_out and not problem.is_pretrained:
        names.append("nesterov")
    if not costly:
        return names, []
    costs = [Multiple(factor=factor) for factor in costly.values()]
    return names, [OptimizersLeftOut(names=list(costly), costs=costs)]


def _batch_for_matrices(ranking: Ranking[Network], options: Options) -> tuple[int | None, str]:
    """Returns the batch size for Muon and SOAP, and the text that sets it after their names.

    Each of their steps has a fixed cost, so in a long run their batches are doubled, up to half
    of the rows.
    """
    problem, budget = ranking.problem, ranking.budget
    if options.batch_size is not None:
        return entrants_for(problem, replace(options, optimizer="adamw"))[0].batch_sizes[0], ""
    batch = usual = problem.batch_for(AdamW(), None)
    if batch and budget.unit == "epochs":
        most_steps = problem.most_matrix_steps
        while budget.steps(problem, batch) > most_steps and 4 * batch <= problem.rows:
            batch *= 2
    return batch, "" if batch == usual else f":batch_size={batch}"
