"""From problems to a trained model: by a race, and for a linear one a direct finish."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gradrace.api.heat import Heat
from gradrace.api.networks import network_heat
from gradrace.api.terms import budget_for, measure_for
from gradrace.diagnosis.linear import head_start
from gradrace.diagnosis.optimum import Optimum, find_optimum
from gradrace.diagnosis.verdict import Verdict
from gradrace.models.predictor import Predictor
from gradrace.problems.data import DataProblem
from gradrace.problems.linear import LinearProblem
from gradrace.racing.budget import Budget
from gradrace.racing.contest import Progress, contest
from gradrace.racing.entrants import Entrant, Shared, entrants_for
from gradrace.racing.finishes import Finish
from gradrace.racing.halving import halve
from gradrace.racing.ranking import Judge
from gradrace.racing.venue import Venue
from gradrace.results.errors import FitError, InputError
from gradrace.results.wording import number

_MOST_EPOCHS, _MOST_ROWS_SEEN = 30, 10**6
_FOR_NETWORKS = ("adam", "nesterov", "rmsprop")


@dataclass(frozen=True)
class Trained:
    model: Predictor
    loss: float
    verdict: Verdict
    # The race's winner, and the Newton steps that finished its work, if any did.
    run: Finish
    newton_steps: int | None
    # Trained without the held-out rows, and its mean loss on them.
    trial_model: Predictor | None
    validation_loss: float | None
    heat: Heat | None = None

    @classmethod
    def by(cls, problem: DataProblem, run: Finish, verdict: Verdict) -> Trained:
        model = Predictor.of(problem, run.position)
        trial = model if problem.held_out else None
        return cls(model, run.loss, verdict, run, None, trial, run.validation_loss)


@dataclass(frozen=True)
class Trainer:
    """`divided` may hold rows out; `whole` never does, or is the same problem."""

    whole: DataProblem
    divided: DataProblem
    options: Mapping[str, Any]
    seed: int
    progress: Progress | None = None
    venue: Venue = field(default_factory=Venue)

    def train(self) -> Trained:
        if self.whole.is_network:
            return self._network()
        if self.options.get("rank_by"):
            raise InputError("a linear fit ends at its optimum, so --rank-by needs --hidden.")
        return self._finished() if self.options["optimizer"] is None else self._by_named()

    def full_race(self) -> tuple[Judge, list[Entrant]]:
        return self._judge(self.whole), self._entrants(self.whole, None)

    def _judge(self, problem: DataProblem) -> Judge:
        return Judge(
            problem,
            budget_for(problem, self.options["steps"], self.options["epochs"]),
            "loss",
            self.venue,
        )

    def _entrants(
        self, problem: DataProblem, schedule: str | None, usual: Sequence[str] | None = None
    ) -> list[Entrant]:
        given = self.options
        shared = Shared(given["lr"], given["batch_size"], given["schedule"] or schedule)
        return entrants_for(problem, given["optimizer"] or usual, shared)

    def _finished(self) -> Trained:
        whole, divided, judge = self.whole, self.divided, self._judge(self.divided)
        assert isinstance(whole, LinearProblem) and isinstance(divided, LinearProblem)
        if self.options["steps"] is None and self.options["epochs"] is None:
            epochs = min(judge.budget.amount, _MOST_EPOCHS, _MOST_ROWS_SEEN // divided.rows + 1)
            judge = replace(judge, budget=Budget(epochs, "epochs"))
        if not (run := halve(judge, self._entrants(divided, None), self.seed, self.progress)):
            raise FitError(
                "every run diverged, so there is no model. Leave out --lr to have one found."
            )
        first = best = find_optimum(divided, head_start(divided, run), self.venue.page())
        if whole is not divided:
            alike = whole.names.columns == divided.names.columns
            best = find_optimum(whole, first.weights if alike else None, self.venue.page())
        trial = Predictor.of(divided, first.weights, standard=True) if divided.held_out else None
        held = divided.held_out_scores(divided.from_standard(first.weights)[:, None])
        model = Predictor.of(whole, best.weights, standard=True)
        loss = max(best.loss, 0.0)
        return Trained(
            model, loss, _verdict(best), run, best.steps, trial, held and float(held.loss[0])
        )

    def _decaying(self, usual: Sequence[str] | None = None) -> list[Entrant]:
        """Where the rate is ours to choose, so is a decay that takes the run below its noise."""
        entrants = self._entrants(self.whole, None, usual)
        chosen = any(own.rates or own.rule.schedule.name != "constant" for own in entrants)
        return entrants if chosen else self._entrants(self.whole, "cosine", usual)

    def _winner(self, heat: Heat) -> Finish:
        if not (run := heat.winner) or run.loss > 1.5 * self.whole.start_loss:
            run = run or min(heat.runs, key=lambda run: run.rate)
            raise FitError(
                f"{run.entrant.label} diverged at lr {number(run.rate)}, so there is no model. "
                f"{heat.diagnosis.blow_up(run)} Try a smaller --lr, or leave it out."
            )
        return run

    def _network(self) -> Trained:
        problem, given = self.whole, self.options
        judge = replace(self._judge(problem), measure=measure_for(problem, given.get("rank_by")))
        has_budget = given["steps"] is not None or given["epochs"] is not None
        entrants = self._decaying(_FOR_NETWORKS)
        heat = network_heat(judge, entrants, [self.seed], has_budget, self.progress)
        run = self._winner(heat)
        return replace(Trained.by(problem, run, heat.diagnosis.verdict(run)), heat=heat)

    def _by_named(self) -> Trained:
        heat = Heat.hold(self._judge(self.whole), self._decaying(), [self.seed], self.progress)
        trial = run = self._winner(heat)
        if self.divided is not self.whole:
            entrant = replace(run.entrant, rates=(run.rate,))
            (trial,) = contest(self._judge(self.divided), [entrant], [self.seed], self.progress)
        usable = self.divided.held_out and not trial.diverged
        return Trained(
            Predictor.of(self.whole, run.position),
            run.loss,
            heat.diagnosis.verdict(run),
            run,
            None,
            Predictor.of(self.divided, trial.position) if usable else None,
            trial.validation_loss if usable else None,
            heat,
        )


def _verdict(optimum: Optimum) -> Verdict:
    loss = number(max(optimum.loss, 0.0), 7)
    if optimum.checked:
        return Verdict(
            "minimum", f"Newton's method finds nothing to gain below its loss of {loss}."
        )
    if optimum.separable:
        return Verdict(
            "undecided",
            f"The classes separate perfectly, so its loss of {loss} can always fall further. "
            "Add a penalty, such as --l2 1e-4.",
        )
    return Verdict(
        "undecided", f"The solver stopped at a loss of {loss}, not confirmed as the optimum."
    )
