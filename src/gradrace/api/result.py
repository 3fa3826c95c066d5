"""The result of a race, as users read it."""

from __future__ import annotations

import html
import math
import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import repeat
from typing import TYPE_CHECKING, Any

from gradrace.api import trace
from gradrace.api.advice import Advice, advise
from gradrace.api.request import Request
from gradrace.api.run import Models, Run
from gradrace.base.language import language
from gradrace.base.language_choice import in_own_language
from gradrace.base.wording import strict
from gradrace.diagnosis.findings import Finding
from gradrace.diagnosis.outcome import Outcome
from gradrace.options import Options, documented, options_of
from gradrace.problems.problem import Solvable
from gradrace.racing.model_settings import plain_value
from gradrace.racing.noise import Difference
from gradrace.racing.records import Record
from gradrace.racing.standings import Standing
from gradrace.report.picture_options import PictureOptions

if TYPE_CHECKING:
    import polars

    from gradrace.api.pictures import Pictures

# JSON and frames list the parameters of each run, or of the winner alone, up to these sizes.
_MOST_PARAMS_LISTED, _MOST_WINNER_PARAMS = 200, 100_000
_ADVICE_KEYS = "changes", "command", "loss", "verdict"
_PICTURE_OPTIONS = [each.name for each in fields(PictureOptions)]
_with_picture_options_documented = documented(
    "race", *(name for name in options_of("race") if name not in _PICTURE_OPTIONS)
)


@dataclass(frozen=True)
class Place:
    """One line of the ranking: an entrant at its best settings and rate.

    Attributes:
        label: the entrant.
        run: its best run, or with several seeds the median one. None where all diverged.
        working_rates: the lowest and highest rate that descend almost as far as the best.
        work: the steps or epochs after which the loss stayed at its final level.
        tied: whether it is as good as the winner, within the noise.
    """

    label: str
    run: Run | None
    working_rates: tuple[float, float] | None
    work: int | None
    tied: bool


@dataclass(frozen=True)
class Group:
    """The entrants that reached one local minimum.

    Attributes:
        at, value: where the minimum lies, and the function there.
        home: whether small steps from the start lead here.
        holds_winner: whether the race's winner ended here.
        ranking: these entrants, ranked among themselves.
    """

    at: list[float]
    value: float
    home: bool
    holds_winner: bool
    ranking: list[Place]


class Race:
    """Every run of a race, their ranking and the winner. `print` shows the table.

    Verdicts, the optimum and advice are worked out when first read.

    Attributes:
        runs: every `Run`, by entrant, settings, seed and rate.
        budget: each run's steps or epochs, by that word.
        rank_by: the measure that ranks the runs.
        notes: what was guessed or skipped.
    """

    # A pickle from an earlier version has none, and speaks the present language.
    _language: str | None = None

    def __init__(
        self, request: Request, outcome: Outcome, notes: Sequence[str], models: Models | None = None
    ) -> None:
        self._request, self._outcome, self._models = request, outcome, models
        self._language = language()
        ranking = outcome.ranking
        self.runs: list[Run] = list(map(Run, outcome.records, repeat(outcome), repeat(models)))
        self.budget: dict[str, int] = {ranking.budget.unit: ranking.budget.amount}
        self.rank_by: str = ranking.measure
        self.notes: list[str] = list(notes)

    @property
    def failures(self) -> int:
        """How many runs blew up or overflowed, which is known without a verdict."""
        return sum(record.diverged for record in self._outcome.records)

    @property
    def cost(self) -> float:
        """The steps of all runs, counted in full trainings, with any trials of a network."""
        outcome = self._outcome
        return outcome.network.cost if outcome.network else outcome.ranking.cost(outcome.records)

    @cached_property
    @in_own_language
    def baseline(self) -> Run | None:
        """The run that a network's winner is compared with."""
        trial = self._outcome.baseline
        if not trial:
            return None
        return self._runs.get(trial.typical) or Run(trial.typical, self._outcome, self._models)

    @property
    def findings(self) -> list[Finding]:
        """In PyTorch, what keeps the model from learning, or its scores from being true."""
        return list(self._outcome.findings)

    @property
    def gain(self) -> dict[str, Difference]:
        """By measure, how much better the winner did than the baseline: `gain` and `noise`."""
        return self._outcome.gain

    @property
    def failed(self) -> dict[str, Exception]:
        """By entrant, the first error that one of its runs raised."""
        return self._outcome.errors

    @cached_property
    @in_own_language
    def problem(self) -> dict[str, Any]:
        """What was raced on, and what was found out about it, such as its optimum."""
        return self._outcome.problem.summary() | self._outcome.facts

    @cached_property
    def ranking(self) -> list[Place]:
        """The table's lines, best first."""
        return list(map(self._place, self._outcome.standings))

    @property
    def winner(self) -> Run | None:
        """The best run. None if all diverged, or if the loss is unbounded or below its floor."""
        return self._runs[self._outcome.winner] if self._outcome.winner else None

    @cached_property
    def groups(self) -> list[Group]:
        """Where runs ended in different local minima: the start's own, then from the lowest."""
        return [
            Group(
                basin.minimum.at.tolist(),
                basin.minimum.value,
                basin.home,
                self._outcome.winner in basin.runs,
                list(map(self._place, standings)),
            )
            for basin, standings in self._outcome.groups.items()
        ]

    @cached_property
    @in_own_language
    def advice(self) -> Advice | None:
        """A change that was tried and did better: a cure for a failure, or tuned settings."""
        return advise(self._request, self._outcome)

    @property
    def command(self) -> str:
        """The command, or the Python call, that runs this race again."""
        return self._request.command

    @in_own_language
    def to_dict(self) -> dict[str, Any]:
        """Returns what `--json` prints. Numbers that are not finite are None."""
        problem = self._outcome.problem
        # A network's parameters are never listed.
        size = math.inf
        if isinstance(problem, Solvable):
            size = max(problem.size, self.problem.get("features", 0))
        document: dict[str, Any] = {
            "problem": self.problem,
            "budget": self.budget,
            "rank_by": self.rank_by,
            "notes": self.notes,
            "ranking": list(map(_place_as_dict, self.ranking)),
            "groups": list(map(_group_as_dict, self.groups)),
            "runs": [run.to_dict(size <= _MOST_PARAMS_LISTED) for run in self.runs],
            "winner": self.winner and self.winner.to_dict(size <= _MOST_WINNER_PARAMS),
            "advice": self.advice and {key: getattr(self.advice, key) for key in _ADVICE_KEYS},
        }
        if self._request.options.trace:
            document["trace"] = [
                {"label": run.setup.label, "lr": run.rate, "steps": steps}
                for run, steps in self._traces.items()
            ]
        if network := self._outcome.network:
            document |= {
                "findings": list(map(vars, self.findings)),
                "cost": self.cost,
                "halted": network.halted,
                "baseline": self.baseline and self.baseline.to_dict(with_params=False),
                "gain": {measure: each._asdict() for measure, each in self.gain.items()},
                "recipe": self.winner and self.winner.recipe,
            }
        return {key: strict(value) for key, value in document.items()}

    @in_own_language
    def to_frame(self, history: bool = False) -> polars.DataFrame:
        """Returns a Polars frame with a row for each run or, with `history`, each recorded step."""
        from gradrace.api.frames import history_frame, runs_frame

        names = self._outcome.problem.parameter_names()
        if len(names) > _MOST_PARAMS_LISTED:
            names = []
        if not history:
            return runs_frame(self.runs, names)
        has_lists = any(record.setup.values for record in self._outcome.records)
        return history_frame(self.runs, names, with_settings=has_lists)

    @_with_picture_options_documented
    @in_own_language
    def save(
        self,
        file: str | os.PathLike[str],
        view: str | None = None,
        *,
        xlim: Any = None,
        ylim: Any = None,
        axes: Any = None,
        title: str | None = None,
    ) -> None:
        """Writes a report. The ending of `file` chooses .html, .png, .svg, .pdf or .gif."""
        options = PictureOptions.of(Options.of("race", locals(), besides=["self", "file"]))
        self._pictures.save(options, options.check_file(file, self._request.inputs))

    @_with_picture_options_documented
    @in_own_language
    def plot(
        self,
        view: str = "paths",
        ax: Any = None,
        *,
        xlim: Any = None,
        ylim: Any = None,
        axes: Any = None,
        title: str | None = None,
    ) -> Any:
        """Draws a view on the Matplotlib axes `ax`, or on new ones, and returns them."""
        options = PictureOptions.of(Options.of("race", locals(), besides=["self", "ax"]))
        return self._pictures.plot(options, ax)

    @in_own_language
    def _repr_html_(self) -> str:
        """Returns the page in a frame, so that its scripts and styles cannot touch a notebook."""
        page = html.escape(self._pictures.page(PictureOptions()))
        return (
            '<iframe sandbox="allow-scripts allow-downloads" title="gradrace report" '
            f'style="width: 100%; height: 860px; border: 0" srcdoc="{page}"></iframe>'
        )

    @cached_property
    def _pictures(self) -> Pictures:
        from gradrace.api.pictures import Pictures

        return Pictures(self._outcome, self.notes, self.command, self._next_command)

    @cached_property
    def _traces(self) -> dict[Record, list[dict[str, Any]]]:
        """The first steps of the runs that a picture would show, if --trace asked for them."""
        steps = self._request.options.trace
        if not steps:
            return {}
        from gradrace.report.drawn_race import DrawnRace

        shown = DrawnRace(self._outcome).shown
        return {run: self._runs[run].trace(steps) for run in shown if run.setup.rule}

    def _advice_given(self) -> tuple[str, str] | None:
        """Returns the advice as a sentence and its command."""
        return (self.advice.sentence, self.advice.command) if self.advice else None

    def _next_command(self) -> tuple[str, str] | None:
        """Returns the advice or, for a network, the command that trains its winner alone."""
        from gradrace.api.one_run import winning_recipe

        return self._advice_given() or winning_recipe(self._request, self._outcome)

    @cached_property
    def _runs(self) -> dict[Record, Run]:
        return dict(zip(self._outcome.records, self.runs, strict=True))

    def _place(self, standing: Standing) -> Place:
        run = self._runs[standing.best.typical] if standing.best else None
        label = standing.entrant.label
        return Place(label, run, standing.working_rates, standing.work, standing.tied)

    def __getstate__(self) -> bytes:
        """Uses cloudpickle, as plain pickle may not find the user's functions and classes."""
        import cloudpickle

        state = {name: value for name, value in vars(self).items() if name != "_pictures"}
        return bytes(cloudpickle.dumps(state))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    @in_own_language
    def __repr__(self) -> str:
        from gradrace.report.race_text import describe

        traces = (
            trace.describe(trace.check_traceable(self._outcome.problem), run, steps)
            for run, steps in self._traces.items()
        )
        return "\n\n".join([describe(self._outcome, self.notes, self._advice_given()), *traces])


def _place_as_dict(place: Place) -> dict[str, Any]:
    run, line = place.run, dict[str, Any](label=place.label)
    if run and run._record.setup.values:
        line["settings"] = run.settings
    if run and run.model_settings:
        line["model_settings"] = plain_value(run.model_settings)
    return line | {
        "lr": run and run.lr,
        "loss": run and run.loss,
        "working_rates": place.working_rates,
        "work": place.work,
        "tied": place.tied,
    }


def _group_as_dict(group: Group) -> dict[str, Any]:
    return vars(group) | {"ranking": list(map(_place_as_dict, group.ranking))}
