"""From data to a trained model: a linear one is solved, and otherwise an optimizer trains it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gradrace.api.heat import Heat
from gradrace.api.networks import network_heat
from gradrace.api.terms import budget_for, measure_for
from gradrace.base.errors import FitError, InputError
from gradrace.base.wording import number
from gradrace.diagnosis.newton import is_wide
from gradrace.diagnosis.optimum import Optimum, find_optimum
from gradrace.diagnosis.verdict import Verdict
from gradrace.fitting.data import Data, Prepared
from gradrace.fitting.penalties import Choice
from gradrace.fitting.solving import Method, Solved
from gradrace.kernels.threads import blas_on_one_thread
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import Trial
from gradrace.problems.data import DataProblem, Task
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import LARGE_MATRIX
from gradrace.problems.supervised import problem_for
from gradrace.racing.contest import Progress, contest
from gradrace.racing.entrants import Entrant, Shared, entrants_for
from gradrace.racing.finishes import Finish
from gradrace.racing.ranking import Judge
from gradrace.racing.venue import Venue

_FOR_NETWORKS = ("adam", "nesterov", "rmsprop")


@dataclass(frozen=True)
class Trained:
    # With the loss and the penalty that the model minimises, as far as one number can say.
    problem: DataProblem
    model: Predictor
    loss: float
    verdict: Verdict
    # Models that were trained in the same way without some rows.
    trials: Sequence[Trial]
    choice: Choice | None = None
    # Either an optimizer's run did the work, or the solver.
    run: Finish | None = None
    heat: Heat | None = None
    solved: Solved | None = None

    @classmethod
    def by(cls, problem: DataProblem, run: Finish, verdict: Verdict) -> Trained:
        model = Predictor.of(problem, run.position)
        return cls(problem, model, run.loss, verdict, _trials(problem, model), run=run)


def _trials(problem: DataProblem, model: Predictor) -> list[Trial]:
    return [Trial(model, problem.loss, problem.training, own) for own in [problem.held_out] if own]


@dataclass(frozen=True)
class Trainer:
    data: Data
    options: Mapping[str, Any]
    progress: Progress | None = None
    venue: Venue = field(default_factory=Venue)
    # A model to start from.
    earlier: Predictor | None = None

    def train(self) -> Trained:
        if self.data.task.hidden:
            return self._network()
        if self.options.get("rank_by"):
            raise InputError("a linear fit ends at its optimum, so --rank-by needs --hidden.")
        return self._solved() if self.options["optimizer"] is None else self._by_named()

    def on_threads(self) -> AbstractContextManager[None]:
        """On small matrices BLAS's own threads only wait, above all where the cores are shared."""
        rows = self.data.divided.problem.training
        return (
            blas_on_one_thread() if rows.columns <= LARGE_MATRIX or is_wide(rows) else nullcontext()
        )

    def check_options(self) -> None:
        """Even those that a solved model will not need."""
        self._judge(problem := self.data.divided.problem)
        if any(self.options[name] is not None for name in ("lr", "batch_size", "schedule")):
            self._entrants(problem, None)

    def solve(self, problem: DataProblem) -> Solved:
        """A problem on all rows."""
        assert isinstance(problem, LinearProblem)
        start = problem.to_standard(self.earlier.point(problem)) if self.earlier else None
        return self._method.solve(problem, self.data.whole.columns, start)

    def on_latest(self, solved: Solved) -> Trial | None:
        """Where rows run in time order: the same objective without the latest, scored on them."""
        if not (problem := self.data.without_latest()):
            return None
        assert isinstance(problem, LinearProblem)
        objective = replace(solved.objective, rows=problem.standard_objective.rows, gram=None)
        found = find_optimum(problem, solved.optimum.weights, None, objective, 1e-6)
        (trial,) = _trials(problem, Predictor.of(problem, found.weights, standard=True))
        return trial._replace(loss=objective.loss)

    def full_race(self, trained: Trained) -> tuple[Judge, list[Entrant]]:
        """For a report, on the objective that `race` would have."""
        whole = trained.problem
        task = replace(
            self.data.task, loss=whole.loss, intercept=whole.task.intercept or whole.sparse_rows
        )
        rows = whole.training.with_scaling(replace(whole.training.scaling, ones=1.0))
        problem = problem_for(rows, None, task, whole.names)
        return self._judge(problem), self._entrants(problem, None)

    @property
    def _method(self) -> Method:
        data = self.data
        return Method(data.options.wanted, data.splitting.by, data.is_natural, self.venue)

    def _judge(self, problem: DataProblem) -> Judge:
        budget = budget_for(problem, self.options["steps"], self.options["epochs"])
        return Judge(problem, budget, "loss", self.venue)

    def _entrants(
        self, problem: DataProblem, schedule: str | None, usual: Sequence[str] | None = None
    ) -> list[Entrant]:
        given = self.options
        shared = Shared(given["lr"], given["batch_size"], given["schedule"] or schedule)
        return entrants_for(problem, given["optimizer"] or usual, shared)

    def _solved(self) -> Trained:
        solved = self.solve(self.data.whole.problem)
        loss, trials = solved.objective.loss, list[Trial]()
        for own in self.data.splits():
            assert isinstance(own.problem, LinearProblem)
            same = own.problem is solved.problem
            trials += _trials(
                own.problem,
                solved.model if same else self._method.to_score(own.problem, own.columns, solved),
            )
        return Trained(
            self._settled(solved.problem, replace(solved.problem.task, loss=loss), solved.choice),
            solved.model,
            max(solved.optimum.loss, 0.0),
            _verdict(solved.optimum),
            [own._replace(loss=loss) for own in trials],
            solved.choice,
            solved=solved,
        )

    def _settled(self, problem: DataProblem, task: Task, choice: Choice | None) -> DataProblem:
        if choice and (wanted := self.data.options.wanted):
            task = (
                replace(task, l2=choice.strength)
                if wanted.name == "l2"
                else replace(task, l1=choice.strength)
            )
        return problem.with_task(task)

    def _for_optimizer(self, prepared: Prepared) -> tuple[DataProblem, Choice | None]:
        problem, choice = prepared.problem, None
        if self.data.options.wanted:
            assert isinstance(problem, LinearProblem)
            objective, choice = self._method.settled(problem, prepared.columns)
            problem = self._settled(problem, replace(problem.task, loss=objective.loss), choice)
        if self.earlier:
            problem.start_at(self.earlier.point(problem))
        return problem, choice

    def _decaying(self, problem: DataProblem, usual: Sequence[str] | None = None) -> list[Entrant]:
        """Where the rate is ours to choose, so is a decay that takes the run below its noise."""
        entrants = self._entrants(problem, None, usual)
        chosen = any(own.rates or own.rule.schedule.name != "constant" for own in entrants)
        return entrants if chosen else self._entrants(problem, "cosine", usual)

    def _network(self) -> Trained:
        (problem, _), given = self._for_optimizer(self.data.whole), self.options
        judge = replace(self._judge(problem), measure=measure_for(problem, given.get("rank_by")))
        has_budget = given["steps"] is not None or given["epochs"] is not None
        entrants = self._decaying(problem, _FOR_NETWORKS)
        heat = network_heat(judge, entrants, [self.data.seed], has_budget, self.progress)
        run = _winner(heat)
        return replace(Trained.by(problem, run, heat.diagnosis.verdict(run)), heat=heat)

    def _by_named(self) -> Trained:
        (whole, choice), seeds = self._for_optimizer(self.data.whole), [self.data.seed]
        heat = Heat.hold(self._judge(whole), self._decaying(whole), seeds, self.progress)
        run, trials = _winner(heat), list[Trial]()
        for own in self.data.splits():
            problem, trial = whole, run
            if own is not self.data.whole:
                problem, entrant = (
                    self._for_optimizer(own)[0],
                    replace(run.entrant, rates=(run.rate,)),
                )
                (trial,) = contest(self._judge(problem), [entrant], seeds, self.progress)
            if trial.diverged or not np.isfinite(trial.loss):
                trials = []
                break
            trials += _trials(problem, Predictor.of(problem, trial.position))
        trained = Trained.by(whole, run, heat.diagnosis.verdict(run))
        return replace(trained, trials=trials, choice=choice, heat=heat)


def _winner(heat: Heat) -> Finish:
    if not (run := heat.winner) or run.loss > 1.5 * heat.judge.problem.start_loss:
        run = run or min(heat.runs, key=lambda run: run.rate)
        raise FitError(
            f"{run.entrant.label} diverged at lr {number(run.rate)}, so there is no model. "
            f"{heat.diagnosis.blow_up(run)} Try a smaller --lr, or leave it out."
        )
    return run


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
            "Leave out --l2, and a penalty is chosen.",
        )
    return Verdict(
        "undecided", f"The solver stopped at a loss of {loss}, not confirmed as the optimum."
    )
