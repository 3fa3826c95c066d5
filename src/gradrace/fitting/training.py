"""Trains a model on data. A linear model is solved, unless the user names an optimizer."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import FitError, InputError
from gradrace.diagnosis.outcome import Outcome
from gradrace.diagnosis.verdict import Verdict
from gradrace.engine.advance import Resources
from gradrace.engine.checkpoint import Slot
from gradrace.facts import fitting as facts
from gradrace.facts.coefficients import NothingFiniteToGain
from gradrace.fitting.best import Comparison, Contest, Search
from gradrace.fitting.data import Data, Prepared
from gradrace.fitting.extrapolation import with_limits
from gradrace.fitting.network_scores import cross_validated, has_chosen, with_test_rows
from gradrace.fitting.penalties import PenaltyChoice
from gradrace.fitting.separation import Limit, is_tractable
from gradrace.fitting.solving import Method, Solved
from gradrace.fitting.splits import Split
from gradrace.kernels.threads import blas_on_one_thread
from gradrace.models.blend import Blend
from gradrace.models.predictor import Predictor, Scorer
from gradrace.models.scoring import Evaluation
from gradrace.problems.data import DataProblem, Task
from gradrace.problems.linear import LinearProblem
from gradrace.problems.network import NetworkProblem
from gradrace.problems.objective import LARGE_MATRIX
from gradrace.racing.entrants import Entrant, entrants_for
from gradrace.racing.network_race import NetworkRace, race_network
from gradrace.racing.planning import RacePlan
from gradrace.racing.ranking import Budget, Ranking
from gradrace.racing.records import Record
from gradrace.racing.search import Progress
from gradrace.solvers.newton import is_wide
from gradrace.solvers.optimum import Optimum, find_optimum

# A run whose loss ends above this multiple of the start's has diverged.
_WORSE_THAN_THE_START = 1.5


@dataclass(frozen=True)
class Trained:
    """A trained model, and how it came about."""

    # It has the loss and the penalty that the model minimises, as far as one number can say.
    problem: DataProblem
    model: Predictor
    loss: float
    verdict: Verdict
    # Models that were trained in the same way without some rows, each with those rows.
    trials: Sequence[Evaluation]
    # How the penalty was chosen, if it was.
    choice: PenaltyChoice | None = None
    # Either an optimizer's run did the work, or the solver.
    run: Record | None = None
    outcome: Outcome | None = None
    solved: Solved | None = None
    # Where only the weights that separate some rows have a penalty: the limit of the others.
    limit: Limit | None = None
    # Rows that only scored a network, and so are no part of its problem.
    test_rows: int = 0
    # Under --model best: the blend that is handed back in place of the linear `model`, if it is
    # better, and how the two compared.
    blend: Blend | None = None
    comparison: Comparison | None = None

    @property
    def scorer(self) -> Predictor | Blend:
        """The model that is handed back."""
        return self.blend or self.model

    @property
    def is_linear(self) -> bool:
        return not (self.blend or self.model.layers)

    @classmethod
    def by(cls, problem: DataProblem, run: Record, verdict: Verdict) -> Trained:
        """Returns the model that a run has learnt."""
        model = Predictor.of(problem, run.position)
        return cls(problem, model, run.loss, verdict, _trials(problem, model), run=run)

    def effect_sizes(self) -> Array:
        """Returns how far one standard deviation of each feature moves a linear model's score."""
        slopes = np.abs(self.model.slopes).max(axis=0)
        return np.asarray(slopes * self.problem.training.moments.spreads)

    def scored_afresh(self, race: NetworkRace, resources: Resources, split: Split) -> Trained:
        """Returns a network scored on fresh splits, if its held-out rows helped to choose it."""
        # No training rows can stand in for the latest ones, or for a file of other rows.
        is_random = split != "time" and all(trial.rows.set_aside for trial in self.trials)
        if not (self.run and self.trials and is_random and has_chosen(race, self.run)):
            return self
        trials = cross_validated(self.problem, race, self.run, split, resources)
        return replace(self, trials=list(trials))


def _trials(problem: DataProblem, model: Scorer) -> list[Evaluation]:
    """Returns the model's evaluation on the problem's held-out rows, if it has any."""
    if not problem.held_out:
        return []
    return [Evaluation(model, problem.loss, problem.training, problem.held_out)]


def _linear(problem: DataProblem) -> LinearProblem:
    """Returns the linear model's problem on the same rows, which alone the solver can take."""
    if isinstance(problem, LinearProblem):
        return problem
    task = replace(problem.task, hidden=())
    return LinearProblem(problem.training, problem.held_out, task, problem.names)


@dataclass(frozen=True)
class Fitter:
    """Trains one model on some data, in the way that the data's options ask for."""

    data: Data
    resources: Resources
    progress: Progress | None = None
    # A model to start from.
    earlier: Predictor | None = None
    # When a time limit began, by the monotonic clock.
    began: float = field(default_factory=time.monotonic)

    def train(self) -> Trained:
        """Returns the model, trained on all rows and scored on splits of them."""
        problem = self.data.whole.problem
        if isinstance(problem, NetworkProblem):
            return self._network(problem)
        if self.data.options.wants_best:
            return self._best()
        if self.data.options.rank_by:
            raise InputError("a linear fit ends at its optimum, so --rank-by needs --hidden.")
        return (
            self._solved(self._on_all_rows())
            if self.data.options.optimizer is None
            else self._by_named()
        )

    def on_threads(self) -> AbstractContextManager[None]:
        """Returns a context that keeps BLAS on one thread, unless the matrices are large.

        On small matrices BLAS's own threads only wait, above all where the cores are shared.
        """
        rows = self.data.first_problem.training
        return (
            blas_on_one_thread() if rows.columns <= LARGE_MATRIX or is_wide(rows) else nullcontext()
        )

    def check_options(self) -> None:
        """Raises an error for a bad option, even one that a solved model will not need."""
        if self.data.options.wants_best:
            return
        problem = self.data.divided.problem
        Budget.of(problem, self.data.options)
        if self.data.options.given.keys() & {"lr", "batch_size", "schedule", "budget", "baseline"}:
            self._entrants(problem)

    def solve(self, problem: LinearProblem, name: str = "") -> Solved:
        """Solves a problem on all its rows. Only work with a `name` is kept in the checkpoint."""
        start = problem.to_standard(self.earlier.point(problem)) if self.earlier else None
        return self._method(name).solve(problem, self.data.whole.columns, start)

    def on_latest(self, solved: Solved) -> Evaluation | None:
        """Returns the same fit without the latest rows, to be scored on them.

        It is None unless the rows run in time order and were split at random.
        """
        earlier_rows = self.data.without_latest()
        if not earlier_rows:
            return None
        problem = _linear(earlier_rows)
        if not (model := solved.without_held_out(problem)):
            objective = replace(solved.objective, rows=problem.standard_objective.rows, gram=None)
            found = find_optimum(problem, solved.optimum.weights, None, objective, 1e-6)
            model = Predictor.of_standard(problem, found.weights)
        (trial,) = _trials(problem, model)
        return trial._replace(loss=solved.objective.loss)

    def _method(self, name: str) -> Method:
        def slot(work: str) -> Slot | None:
            return self.resources.slot(f"{name}: {work}") if name else None

        return Method(self.data.wanted, self.data.splitting.by, self.data.is_natural, slot)

    def _plan(self, problem: DataProblem, name: str = "") -> RacePlan:
        options = self.data.options
        ranking = Ranking.of(problem, options)
        return RacePlan(ranking, self.resources, [options.seed], options.tune, self.progress, name)

    def _entrants(self, problem: DataProblem, schedule: str | None = None) -> list[Entrant]:
        options = self.data.options
        return entrants_for(problem, replace(options, schedule=options.schedule or schedule))

    def _on_all_rows(self) -> Solved:
        return self.solve(_linear(self.data.whole.problem), "all rows")

    def _solved(self, solved: Solved) -> Trained:
        """Returns the linear model on all rows, which it solves again on each split to score it."""
        loss, trials = solved.objective.loss, list[Evaluation]()
        for at, split in enumerate(self.data.splits()):
            problem, model = _linear(split.problem), solved.model
            if problem is not solved.problem:
                model = self._method(f"split {at}").to_score(problem, split.columns, solved)
            trials += _trials(problem, model)
        trained = Trained(
            self._settled(solved.problem, replace(solved.problem.task, loss=loss), solved.choice),
            solved.model,
            max(solved.optimum.loss, 0.0),
            _verdict(solved.optimum),
            [scored._replace(loss=loss) for scored in trials],
            solved.choice,
            solved=solved,
        )
        return _penalised_only_where_separated(trained, solved)

    def _best(self) -> Trained:
        """Returns the blend if it is better than the linear model, and else that."""
        data, solved = self.data, self._on_all_rows()
        splits = list(data.splits()) if data.has_own_split else []
        # A validation file needs no second search, since it takes no rows away.
        searches = 1 if data.splitting.is_given else 1 + len(splits)
        options = data.options
        search = Search(self.resources, options.seed, options.budget, self.began, self.progress)
        search = search.first_of(searches)
        contest = search.run(solved, data.whole.columns, self._method(""), "all rows")
        if not (contest and (blend := contest.blend)):
            trained = self._solved(solved)
            limits = with_limits(solved, data.whole.columns, data.splitting.by, True).limits
            limited = replace(trained.model, limits=limits)
            return replace(trained, model=limited, comparison=Comparison.of(contest, ()))
        if not np.isnan(blend.bins.blanks).all():
            data.notes.append(facts.NetworksKnowBlanks())
        if splits or data.splitting.by == "time":
            trials, linear_trials = self._best_on(splits, contest, search)
        else:
            trials, linear_trials = contest.trials(), contest.linear_trials()
            if data.table and data.table.order:
                data.notes.append(facts.ScoredBetweenDates())
        return Trained(
            self._settled(solved.problem, contest.rows.task, solved.choice),
            blend.linear,
            contest.training_loss(blend),
            Verdict("undecided", facts.BlendHasNoOptimum()),
            trials,
            blend=blend,
            comparison=Comparison.of(contest, linear_trials),
        )

    def _best_on(
        self, splits: Sequence[Prepared], contest: Contest, search: Search
    ) -> tuple[list[Evaluation], list[Evaluation]]:
        """Returns the trials of the best model and of the linear one, on the user's own splits."""
        trials: tuple[list[Evaluation], list[Evaluation]] = [], []
        for at, (problem, columns) in enumerate((one.problem, one.columns) for one in splits):
            models = contest.models
            if not self.data.splitting.is_given:
                solved = self._method(name := f"split {at}").solve(_linear(problem), columns)
                again = search.repeating(contest, at + 1)
                models = again.models(solved, columns, self._method(""), name)
            for found, model in zip(trials, models, strict=True):
                found += (one._replace(loss=contest.rows.loss) for one in _trials(problem, model))
        return trials

    def _settled(
        self, problem: DataProblem, task: Task, choice: PenaltyChoice | None
    ) -> DataProblem:
        """Returns the problem with this task, and with the penalty that was chosen if one was."""
        if choice and self.data.wanted:
            if self.data.wanted.name == "l2":
                task = replace(task, l2=choice.strength)
            else:
                task = replace(task, l1=choice.strength)
        return problem.with_task(task)

    def _for_optimizer(
        self, prepared: Prepared, name: str
    ) -> tuple[DataProblem, PenaltyChoice | None]:
        """Returns the problem that an optimizer trains on, with its penalty and its start."""
        problem, choice = prepared.problem, None
        if self.data.wanted:
            objective, choice = self._method(name).settled(_linear(problem), prepared.columns)
            problem = self._settled(problem, replace(problem.task, loss=objective.loss), choice)
        if self.earlier:
            problem.start_at(self.earlier.point(problem))
        return problem, choice

    def _decaying(self, problem: DataProblem) -> list[Entrant]:
        """Returns the entrants, with a cosine decay unless the user gave a rate or a schedule.

        The decay takes a run below the noise of its mini-batches.
        """
        entrants = self._entrants(problem)
        chosen = any(each.rates or "schedule" in each.optimizer.description() for each in entrants)
        return entrants if chosen else self._entrants(problem, "cosine")

    def _network(self, problem: NetworkProblem) -> Trained:
        """Races recipes for a network, and returns the winner's model."""
        data, test = self.data, None
        if self.earlier:
            problem.start_at(self.earlier.point(problem))
        if data.sets_test_rows_aside:
            problem, test = with_test_rows(problem, data.splitting.by, data.options)
        ranking = Ranking.of(problem, data.options)
        race = race_network(ranking, data.options, self.resources, self.progress)
        outcome = Outcome.of_network(race, self.resources)
        run = _winner(outcome)
        trained = replace(Trained.by(problem, run, outcome.diagnosis.verdict(run)), outcome=outcome)
        if test:
            test_trial = Evaluation(trained.model, problem.loss, problem.training, test)
            return replace(trained, trials=[test_trial], test_rows=test.count * test.set_aside)
        if not data.is_scored:
            return trained
        return trained.scored_afresh(race, self.resources, data.splitting.by)

    def _by_named(self) -> Trained:
        """Trains a linear model with the user's optimizer, and each split at the winning rate."""
        whole, choice = self._for_optimizer(self.data.whole, "all rows")
        outcome = Outcome.of(self._plan(whole), self._decaying(whole))
        run, trials = _winner(outcome), list[Evaluation]()
        for at, split in enumerate(self.data.splits()):
            problem, trial = whole, run
            if split is not self.data.whole:
                name = f"split {at}"
                problem, _ = self._for_optimizer(split, name)
                (trial,) = self._plan(problem, name).at_rates({run.setup: [run.rate]})
            if trial.diverged:
                trials = []
                break
            trials += _trials(problem, Predictor.of(problem, trial.position))
        trained = Trained.by(whole, run, outcome.diagnosis.verdict(run))
        return replace(trained, trials=trials, choice=choice, outcome=outcome)


def _penalised_only_where_separated(trained: Trained, solved: Solved) -> Trained:
    """Returns the model with no penalty on the weights that the rows determine.

    That is only for a model whose penalty stayed because some weights would grow for ever. The
    models that scored it were made in the same way, by `ridge.py`.
    """
    choice, penalised = solved.choice, solved.objective
    if not (choice and choice.separates and is_tractable(penalised)):
        return trained
    objective = replace(penalised, penalties=0 * penalised.penalties)
    limit = Limit.of(objective, choice.weights)
    if not limit or (weights := limit.finite_weights(penalised.penalties)) is None:
        return trained
    loss = objective.at(weights)[0] * objective.rows.scaling.units(objective.loss).loss
    return replace(
        trained,
        problem=trained.problem.with_task(replace(trained.problem.task, l2=0.0)),
        model=Predictor.of_standard(solved.problem, weights),
        loss=loss,
        limit=limit,
        verdict=Verdict("minimum", NothingFiniteToGain(loss=loss)),
        choice=replace(choice, strength=0.0, strengths=np.zeros(0)),
    )


def _winner(outcome: Outcome) -> Record:
    """Returns the race's best run, and raises an error if even that diverged."""
    run = outcome.winner
    if run and not run.loss > _WORSE_THAN_THE_START * outcome.problem.start_loss:
        return run
    run = run or min(outcome.records, key=lambda run: run.rate)
    raise FitError(
        "{optimizer} diverged at lr {rate:number}, so there is no model. {reason} Try a smaller "
        "--lr, or leave it out.",
        optimizer=run.entrant.label,
        rate=run.rate,
        reason=outcome.diagnosis.blow_up(run),
    )


def _verdict(optimum: Optimum) -> Verdict:
    """Returns the verdict on the solver's result."""
    loss = max(optimum.loss, 0.0)
    if optimum.checked:
        return Verdict("minimum", facts.NothingToGain(loss=loss))
    if optimum.separable:
        return Verdict("undecided", facts.ClassesSeparate(loss=loss))
    return Verdict("undecided", facts.SolverStopped(loss=loss))
