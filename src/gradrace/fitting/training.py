"""From data to a trained model: a linear one is solved, and otherwise an optimizer trains it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from gradrace.base.errors import FitError, InputError
from gradrace.base.wording import number
from gradrace.diagnosis.outcome import Outcome, RacePlan, race_network
from gradrace.diagnosis.verdict import Verdict
from gradrace.engine.advance import Resources
from gradrace.engine.checkpoint import Slot
from gradrace.fitting.data import Data, Prepared
from gradrace.fitting.network_scores import cross_validated, has_chosen, with_test_rows
from gradrace.fitting.penalties import PenaltyChoice
from gradrace.fitting.solving import Method, Solved
from gradrace.fitting.splits import Split
from gradrace.kernels.threads import blas_on_one_thread
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import Evaluation
from gradrace.problems.data import DataProblem, Task
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import LARGE_MATRIX
from gradrace.problems.supervised import problem_for
from gradrace.racing.entrants import Entrant, entrants_for
from gradrace.racing.ranking import Budget, Ranking
from gradrace.racing.records import Record
from gradrace.racing.search import Progress
from gradrace.solvers.newton import is_wide
from gradrace.solvers.optimum import Optimum, find_optimum


@dataclass(frozen=True)
class Trained:
    # With the loss and the penalty that the model minimises, as far as one number can say.
    problem: DataProblem
    model: Predictor
    loss: float
    verdict: Verdict
    # Models that were trained in the same way without some rows.
    trials: Sequence[Evaluation]
    choice: PenaltyChoice | None = None
    # Either an optimizer's run did the work, or the solver.
    run: Record | None = None
    outcome: Outcome | None = None
    solved: Solved | None = None
    # Rows that only scored a network, and so are no part of its problem.
    test_rows: int = 0

    @classmethod
    def by(cls, problem: DataProblem, run: Record, verdict: Verdict) -> Trained:
        model = Predictor.of(problem, run.position)
        return cls(problem, model, run.loss, verdict, _trials(problem, model), run=run)

    def scored_afresh(self, outcome: Outcome, split: Split) -> Trained:
        """Returns a network with other trials, if its held-out rows had a say in it."""
        # No training rows can stand in for the latest ones, or for a file of other rows.
        is_random = split != "time" and all(trial.rows.set_aside for trial in self.trials)
        if not (self.run and self.trials and is_random and has_chosen(outcome, self.run)):
            return self
        return replace(self, trials=list(cross_validated(outcome, self.run, split)))


def _trials(problem: DataProblem, model: Predictor) -> list[Evaluation]:
    return [
        Evaluation(model, problem.loss, problem.training, held)
        for held in [problem.held_out]
        if held
    ]


@dataclass(frozen=True)
class Fitter:
    data: Data
    resources: Resources
    progress: Progress | None = None
    # A model to start from.
    earlier: Predictor | None = None

    def train(self) -> Trained:
        if self.data.task.hidden:
            return self._network()
        if self.data.options.rank_by:
            raise InputError("a linear fit ends at its optimum, so --rank-by needs --hidden.")
        return self._solved() if self.data.options.optimizer is None else self._by_named()

    def on_threads(self) -> AbstractContextManager[None]:
        """On small matrices BLAS's own threads only wait, above all where the cores are shared."""
        rows = self.data.divided.problem.training
        return (
            blas_on_one_thread() if rows.columns <= LARGE_MATRIX or is_wide(rows) else nullcontext()
        )

    def check_options(self) -> None:
        """Even those that a solved model will not need."""
        Budget.of(problem := self.data.divided.problem, self.data.options)
        if self.data.options.given.keys() & {"lr", "batch_size", "schedule", "budget", "baseline"}:
            self._entrants(problem)

    def solve(self, problem: DataProblem, name: str = "") -> Solved:
        """A problem on all rows. Without a name it has no place in the checkpoint."""
        assert isinstance(problem, LinearProblem)
        start = problem.to_standard(self.earlier.point(problem)) if self.earlier else None
        return self._method(name).solve(problem, self.data.whole.columns, start)

    def on_latest(self, solved: Solved) -> Evaluation | None:
        """Where rows run in time order: the same objective without the latest, scored on them."""
        if not (problem := self.data.without_latest()):
            return None
        assert isinstance(problem, LinearProblem)
        objective = replace(solved.objective, rows=problem.standard_objective.rows, gram=None)
        found = find_optimum(problem, solved.optimum.weights, None, objective, 1e-6)
        (trial,) = _trials(problem, Predictor.of_standard(problem, found.weights))
        return trial._replace(loss=objective.loss)

    def full_race(self, trained: Trained) -> Outcome:
        """For a report, on the objective that `race` would have."""
        whole = trained.problem
        task = replace(
            self.data.task, loss=whole.loss, intercept=whole.task.intercept or whole.sparse_rows
        )
        rows = whole.training.with_scaling(replace(whole.training.scaling, ones=1.0))
        problem = problem_for(rows, None, task, whole.names)
        return self._plan(problem).hold(self._entrants(problem))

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

    def _solved(self) -> Trained:
        solved = self.solve(self.data.whole.problem, "all rows")
        loss, trials = solved.objective.loss, list[Evaluation]()
        for at, split in enumerate(self.data.splits()):
            problem, model = split.problem, solved.model
            assert isinstance(problem, LinearProblem)
            if problem is not solved.problem:
                model = self._method(f"split {at}").to_score(problem, split.columns, solved)
            trials += _trials(problem, model)
        return Trained(
            self._settled(solved.problem, replace(solved.problem.task, loss=loss), solved.choice),
            solved.model,
            max(solved.optimum.loss, 0.0),
            _verdict(solved.optimum),
            [scored._replace(loss=loss) for scored in trials],
            solved.choice,
            solved=solved,
        )

    def _settled(
        self, problem: DataProblem, task: Task, choice: PenaltyChoice | None
    ) -> DataProblem:
        if choice and (wanted := self.data.wanted):
            task = (
                replace(task, l2=choice.strength)
                if wanted.name == "l2"
                else replace(task, l1=choice.strength)
            )
        return problem.with_task(task)

    def _for_optimizer(
        self, prepared: Prepared, name: str
    ) -> tuple[DataProblem, PenaltyChoice | None]:
        problem, choice = prepared.problem, None
        if self.data.wanted:
            assert isinstance(problem, LinearProblem)
            objective, choice = self._method(name).settled(problem, prepared.columns)
            problem = self._settled(problem, replace(problem.task, loss=objective.loss), choice)
        if self.earlier:
            problem.start_at(self.earlier.point(problem))
        return problem, choice

    def _decaying(self, problem: DataProblem) -> list[Entrant]:
        """Where the rate is ours to choose, so is a decay that takes the run below its noise."""
        entrants = self._entrants(problem)
        chosen = any(each.rates or "schedule" in each.optimizer.description() for each in entrants)
        return entrants if chosen else self._entrants(problem, "cosine")

    def _network(self) -> Trained:
        data, test = self.data, None
        problem, _ = self._for_optimizer(data.whole, "all rows")
        if data.sets_test_rows_aside:
            problem, test = with_test_rows(problem, data.splitting.by, data.options)
        ranking = Ranking.of(problem, data.options)
        outcome = race_network(ranking, data.options, self.resources, self.progress)
        run = _winner(outcome)
        trained = replace(Trained.by(problem, run, outcome.diagnosis.verdict(run)), outcome=outcome)
        if test:
            test_trial = Evaluation(trained.model, problem.loss, problem.training, test)
            return replace(trained, trials=[test_trial], test_rows=test.count * test.set_aside)
        return trained.scored_afresh(outcome, data.splitting.by) if data.is_scored else trained

    def _by_named(self) -> Trained:
        whole, choice = self._for_optimizer(self.data.whole, "all rows")
        outcome = self._plan(whole).hold(self._decaying(whole))
        run, trials = _winner(outcome), list[Evaluation]()
        for at, split in enumerate(self.data.splits()):
            problem, trial = whole, run
            if split is not self.data.whole:
                problem, _ = self._for_optimizer(split, name := f"split {at}")
                (trial,) = self._plan(problem, name).at_rates({run.setup: [run.rate]})
            if trial.diverged:
                trials = []
                break
            trials += _trials(problem, Predictor.of(problem, trial.position))
        trained = Trained.by(whole, run, outcome.diagnosis.verdict(run))
        return replace(trained, trials=trials, choice=choice, outcome=outcome)


def _winner(outcome: Outcome) -> Record:
    if not (run := outcome.winner) or run.loss > 1.5 * outcome.problem.start_loss:
        run = run or min(outcome.records, key=lambda run: run.rate)
        raise FitError(
            f"{run.entrant.label} diverged at lr {number(run.rate)}, so there is no model. "
            f"{outcome.diagnosis.blow_up(run)} Try a smaller --lr, or leave it out."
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
