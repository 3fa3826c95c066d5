"""What a network's race tries: optimizers, schedules, rates, decay, and changes to a leader."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.errors import InputError
from gradrace.base.wording import joined, number
from gradrace.options import Options
from gradrace.problems.problem import Network, Scale
from gradrace.racing import grid, tuning
from gradrace.racing.entrants import Entrant, Foreign, Setup, entrants_for, spec_text
from gradrace.racing.ranking import Ranking
from gradrace.racing.records import Record
from gradrace.rules.adaptive import AdamW
from gradrace.rules.modern import SOAP, ScheduleFree
from gradrace.rules.rule import Rule
from gradrace.rules.schedules import schedule_for
from gradrace.rules.tracing import trace_step

COOL_DOWN, LONGER, MORE_DECAY = "a cool-down", "a longer run", "more weight decay"
_WARMUP, _LONG_WARMUP = 0.05, 0.2
_USUAL_RATE, _FINE_TUNING_RATE = 1e-3, 5e-5
# A grid's places beside its middle, in the order in which a growing budget takes them.
_PLACES = 0, 1, -1, -2, 2, -3, 3, -4
_FINE_TUNING_PLACES = 0, 1, -1, 2, -2, -3
# Muon and SOAP sit out where their own arithmetic is so many times that of the model's two passes.
_DEAREST_MATRICES = 3
# A run overfits once its held-out loss is this many times its training loss.
_OVERFIT = 1.3


class Choice(NamedTuple):
    """A recipe: with a seed, it is a candidate."""

    setup: Setup
    rate: float


@dataclass(frozen=True)
class Lineup:
    """All that is settled before a network is raced."""

    ranking: Ranking
    entrants: Sequence[Entrant]
    # It is one entrant's recipe, or else is trained for comparison alone.
    baseline: Choice | None
    # Whether the race chose the entrants, so that only the best of them matters.
    is_usual: bool
    notes: Sequence[str] = ()

    @classmethod
    def of(
        cls, ranking: Ranking, options: Options, entrants_of: Callable[[Options], list[Entrant]]
    ) -> Lineup:
        names, notes = (
            _usual(ranking, options) if options.optimizer is None else (options.optimizer, [])
        )
        named = entrants_of(replace(options, optimizer=names))
        entrants = [_completed(ranking, each, options) for each in named]
        if options.tune:
            entrants = [tuning.tuned(ranking.problem, each, 4) for each in entrants]
        baseline, alone = None, replace(options, lr=None, schedule=None)
        usual = _FINE_TUNING_RATE if _network(ranking).is_pretrained else _USUAL_RATE
        if options.baseline is False or options.baseline in ("none", "None"):
            pass
        elif options.baseline is not None:
            theirs, *others = entrants_of(replace(alone, optimizer=[options.baseline]))
            if others or theirs.optimizer.lists or (theirs.rates or ())[1:]:
                raise InputError("--baseline takes one recipe, without lists.")
            (rate,) = theirs.rates or [_usual_rate(theirs.first, usual)]
            label = theirs.label + " (baseline)" * any(e.label == theirs.label for e in entrants)
            sizes = theirs.batch_sizes[:1]
            entrants.append(replace(theirs, label=label, rates=(rate,), batch_sizes=sizes))
            baseline = Choice(entrants[-1].first, rate)
        elif not all(each.rates for each in entrants):
            plain = (
                each
                for each in entrants
                if each.label == "adamw" and isinstance(each.optimizer, AdamW) and not each.rates
            )
            adamw = next(plain, None) or _completed(
                ranking, entrants_of(replace(alone, optimizer="adamw"))[0], alone
            )
            setup = _changed(adamw.first, weight_decay=AdamW.weight_decay)
            baseline = Choice(setup, _rounded(usual / _network(ranking).input_size))
        return cls(ranking, entrants, baseline, options.optimizer is None, notes)

    def first_rates(self, trainings: float) -> dict[Setup, Sequence[float]]:
        """The likeliest first, where the race chooses. The baseline's are left out."""
        setups = [setup for entrant in self.entrants for setup in entrant.setups]
        count = max(round(min(2 * trainings / len(setups), len(_PLACES))), 3)
        rates = {one: one.entrant.rates or _grid(self.ranking, one)[:count] for one in setups}
        if self.baseline:
            entrant, taken = self.baseline.setup.entrant, self.baseline.rate
            if entrant.first in rates:
                rates[entrant.first] = [rate for rate in rates[entrant.first] if rate != taken]
        return {setup: each for setup, each in rates.items() if each}

    def variants(self, leader: Record, ended: Sequence[Record]) -> Iterator[Choice]:
        """Changes to one setting of a run, the likeliest first, apart from those that `ended`."""
        setup, rate, entrant = leader.setup, leader.rate, leader.entrant
        if entrant.rates:
            return
        rule, free = setup.rule, _open_settings(entrant)
        others = [run.rate / rate for run in ended if run.setup is setup and run is not leader]

        def at(factor: float) -> list[Choice]:
            is_new = all(abs(math.log(other / factor)) > 0.25 for other in others)
            return [Choice(setup, float(f"{rate * factor:.2g}"))] * is_new

        def beyond(factor: float) -> list[Choice]:
            """Unless a run on that side did worse."""
            is_known = any(0 < math.log(other, factor) < 2 for other in others)
            return [] if is_known else at(factor)

        def with_(**values: Any) -> list[Choice]:
            return [Choice(_changed(setup, **values), rate)] if values.keys() <= free else []

        decay = rule.weight_decay if rule else 0.0
        more = with_(weight_decay=_on_ladder(max(3 * decay, _decay(self.ranking, setup, 1))))
        less = with_(weight_decay=_rounded(decay / 10)) if decay > AdamW.weight_decay else []
        if self.overfits(leader):
            first = [*more, *beyond(1 / 2), *beyond(2)]
        else:
            first = [*beyond(2), *less, *beyond(1 / 2), *more]
        timing = spec_text(setup.schedule.name, {"warmup": _LONG_WARMUP})
        later = [*at(2), *at(1 / 2), *with_(clip=1.0), *with_(schedule=timing)]
        tried = {Choice(run.setup, run.rate) for run in ended}
        yield from (one for one in (*first, *later, *at(1.4), *at(1 / 1.4)) if one not in tried)

    def overfits(self, run: Record) -> bool:
        held, is_early = run.result.validation_loss, run.result.step < 0.7 * run.taken
        return held is not None and (is_early or held > _OVERFIT * run.loss > 0)

    def continuations(self, run: Record, steps: int) -> dict[str, Choice]:
        """By what they would show: ways to go on from a run's model for so many steps."""
        setup, length = (
            run.setup,
            self.ranking.budget.steps(self.ranking.problem, run.setup.batch_size),
        )
        factor = setup.schedule.at(run.result.step, length)
        if has_decayed := factor < 0.2:
            factor = 0.3

        def going_on(name: str, **values: Any) -> Choice:
            # The optimizer's state begins afresh, and so needs a warm-up.
            return Choice(_changed(setup, schedule=f"{name}:warmup=0.1", **values), rate)

        rate = float(f"{run.rate * factor:.2g}")
        found = {} if has_decayed else {COOL_DOWN: going_on("linear")}
        found[LONGER] = going_on("linear" if has_decayed else "constant")
        if (rule := setup.rule) and run.result.validation_loss is not None:
            decay = _rounded(max(3 * rule.weight_decay * rule.decoupled, 0.3 / (rate * steps)))
            settings = {"weight_decay": decay, "decoupled": True, "decay_biases": False}
            found |= {} if rule._sizes_itself else {MORE_DECAY: going_on("linear", **settings)}
        return found


def _network(ranking: Ranking) -> Network:
    assert isinstance(ranking.problem, Network)
    return ranking.problem


def _usual(ranking: Ranking, options: Options) -> tuple[list[str], list[str]]:
    """The optimizers, and a note if any sit out."""
    problem, budget = _network(ranking), ranking.budget
    batch, keys = problem.batch_for(AdamW(), None), ""
    if options.batch_size is not None:
        batch = entrants_for(problem, replace(options, optimizer="adamw"))[0].batch_sizes[0]
    while options.batch_size is None and budget.unit == "epochs" and batch:
        if budget.steps(problem, batch) <= problem.most_matrix_steps or 4 * batch > problem.rows:
            break
        keys = f":batch_size={(batch := 2 * batch)}"
    sides = [sorted(shape) for shape in problem.hidden_shapes()]
    efforts = {
        # Five rounds of three products.
        "muon": sum(5 * m * m * (2 * n + m) for m, n in sides),
        # For each side, five products, and now and then a QR.
        "soap": sum(
            5 * m * n * k + k**3 / 2 for m, n in sides for k in (m, n) if k <= SOAP.longest
        ),
    }
    times = {name: effort / (3 * problem.effort(batch)) for name, effort in efforts.items()}
    dear = [
        n for n in efforts if times[n] > _DEAREST_MATRICES and efforts[n] > problem.trifling_effort
    ]
    # SOAP's eigenvectors cannot be averaged over workers.
    unfit = {*dear, *["soap"] * problem.in_parallel, *["muon"] * (not sides)}
    names = ["adamw", *(name + keys for name in efforts if name not in unfit)]
    note = (
        f"Left out: {joined(dear)}, whose own arithmetic would be "
        f"{joined([number(times[name], 2) for name in dear])} times the model's on batches of this "
        "size. To race one anyway, name it in --optimizer."
    )
    return names + ["nesterov"] * bool(unfit and not problem.is_pretrained), [note] * bool(dear)


def _open_settings(entrant: Entrant) -> set[str]:
    """Those that the race may choose, since the user has not."""
    optimizer = entrant.optimizer
    decays = isinstance(optimizer, Rule) and optimizer.decoupled and not optimizer._sizes_itself
    taken = {*entrant.written, *entrant.lists, *entrant.fixed}
    taken |= {"schedule"} if taken & {"warmup", "warmup_steps"} else set()
    return {"schedule", "clip", *["weight_decay"] * decays} - taken


def _completed(ranking: Ranking, entrant: Entrant, options: Options) -> Entrant:
    """With a schedule, decay and clipping, where its rates are the race's to choose."""
    if entrant.rates:
        return entrant
    shared = {key: value for key in ("schedule", "clip") if (value := getattr(options, key))}
    entrant = replace(entrant, fixed=tuple(shared))
    free, optimizer = _open_settings(entrant), copy.copy(entrant.optimizer)
    problem, values = _network(ranking), dict[str, Any]()
    if "schedule" in free:
        name = "constant" if isinstance(optimizer, ScheduleFree) else "linear"
        values["schedule"] = schedule_for(f"{name}:warmup={_WARMUP}")
    if "clip" in free and problem.is_pretrained:
        values["clip"] = 1.0
    if "weight_decay" in free:
        size = entrant.batch_sizes[0]
        repeats = ranking.budget.steps(problem, size) >= 2 * problem.steps_per_epoch(size)
        can_memorise = repeats and problem.size > problem.targets and problem.held_out_rows
        strength = 0 if problem.is_pretrained else 1 if can_memorise else 0.1
        values["weight_decay"] = min(_decay(ranking, entrant.first, strength), 0.3)
    if isinstance(optimizer, Rule) and "decay_biases" not in entrant.written:
        decays = values.get("weight_decay") or optimizer.weight_decay
        values |= {"decay_biases": False} if decays else {}
    vars(optimizer).update(values)
    return replace(entrant, optimizer=optimizer)


def _changed(setup: Setup, **values: Any) -> Setup:
    """The same settings always give the same object."""
    entrant, merged = setup.entrant, {**setup.values, **values}
    lists, plain = entrant.lists, entrant.optimizer
    changes = {
        key: merged[key]
        for key in sorted(merged)
        if key not in lists and merged[key] != getattr(plain, key)
    }
    return entrant.setup({key: merged[key] for key in lists} | changes)


def _decay(ranking: Ranking, setup: Setup, strength: float) -> float:
    """That which alone would shrink a weight by e to the `strength`, at a middling rate."""
    steps = ranking.budget.steps(ranking.problem, setup.batch_size)
    rate = _usual_rate(setup, _middle(ranking, setup))
    return _on_ladder(min(max(strength / (rate * steps), AdamW.weight_decay), 1))


def likeliest_rate(shapes: Sequence[tuple[int, int]], steps: int, is_pretrained: bool) -> float:
    """Adam's, given the hidden matrices' shapes. Short runs and narrow layers take higher ones."""
    sides = np.array(shapes or [(64, 64)])
    width = np.exp(np.average(np.log(sides.min(1)), weights=sides.prod(1)))
    rate = float(0.01 * (400 / max(steps, 100)) ** 0.3 * (64 / max(width, 32)) ** 0.5)
    return min(max(rate / 50, 3e-5), 1e-4) if is_pretrained else max(rate, 3e-4)


def _middle(ranking: Ranking, setup: Setup) -> float:
    problem = _network(ranking)
    steps = ranking.budget.steps(problem, setup.batch_size)
    # In fine-tuning, Muon's and SOAP's steps do far less than Adam's at the same rate.
    factor = 5 if problem.is_pretrained and hasattr(setup.optimizer, "update_matrix") else 1
    return factor * likeliest_rate(problem.hidden_shapes(), steps, problem.is_pretrained)


def _usual_rate(setup: Setup, like_adam: float, input_size: float = 1.0) -> float:
    """The rate at which its steps are as long as Adam's at that one."""
    if isinstance(optimizer := setup.optimizer, Foreign):
        return optimizer.usual_rate * like_adam / _USUAL_RATE
    assert isinstance(optimizer, Rule)
    steady = optimizer.with_values({"schedule": "constant"})
    scale = Scale(0.02 * input_size, like_adam / input_size)
    return _rounded(grid.unit_rate(steady, trace_step(steady), scale))


def _grid(ranking: Ranking, setup: Setup) -> list[float]:
    problem = _network(ranking)
    middle = _usual_rate(setup, _middle(ranking, setup), problem.input_size)
    if problem.is_pretrained:
        return [grid.rate_at(grid.rung_of(middle) + place) for place in _FINE_TUNING_PLACES]
    return [_on_ladder(middle * 10 ** (place / 2)) for place in _PLACES]


def _on_ladder(value: float) -> float:
    """The nearest of 0.1, 0.3, 1, 3 and so on."""
    decade, is_half = divmod(round(2 * math.log10(value)), 2)
    return float(f"{3 if is_half else 1}e{decade}")


def _rounded(value: float) -> float:
    return float(f"{value:.1g}")
