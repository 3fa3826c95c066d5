"""Follows a network's race from check to check, for a progress line and for the user's logs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, cast

from gradrace.racing.entrants import Setup
from gradrace.racing.ranking import P, Ranking
from gradrace.racing.records import Reading, Record
from gradrace.racing.search import Progress, Trainer, Wave

# A setup, a rate and a seed.
_Candidate = tuple[Setup, float, int]


@dataclass(frozen=True, repr=False)
class Check:
    """One run's scores at one check.

    Attributes:
        name: text that tells the run from all others in its race.
        label, lr, settings, model_settings, seed: as in `Run`.
        step: the steps that the run has taken.
        loss, validation_loss, accuracy, score: as in `Run`, but for the model at this step.
    """

    name: str
    label: str
    lr: float
    settings: Mapping[str, Any]
    model_settings: Mapping[str, Any]
    seed: int
    step: int
    loss: float
    validation_loss: float | None
    accuracy: float | None
    score: float | None

    def __repr__(self) -> str:
        scores = {name: getattr(self, name) for name in Reading._fields[1:]}
        shown = [f"{name}={value:.4g}" for name, value in scores.items() if value is not None]
        return f"<Check {self.name} step={self.step} {' '.join(shown)}>"


class Watcher:
    """A `Progress` that also follows the checks of a trainer that is `watched` by it.

    Attributes:
        listeners: each gets every run's every check, once.
    """

    def __init__(self, show: Callable[[int, float, Check | None], None] | None) -> None:
        """`show` takes the arguments of a `Progress`, and the leader's best check."""
        self.listeners: list[Callable[[Check], Any]] = []
        self._show, self._reached = show, (0, 0.0)
        self._leader: Check | None = None
        # For each candidate that has been scored: its latest run, and its name.
        self._runs: dict[_Candidate, Record] = {}
        self._names: dict[_Candidate, str] = {}
        # A candidate that begins again repeats its first checks, which are not told twice.
        self._told: Counter[_Candidate] = Counter()

    def __call__(self, extension: int, share: float) -> None:
        self._reached = extension, share
        if self._show:
            self._show(extension, share, self._leader)

    def note(self, ranking: Ranking, runs: Sequence[Record]) -> None:
        """Takes in the checks that these runs have had since it last saw them."""
        scored = {_candidate(run): run for run in runs if run.readings}
        self._runs |= scored
        for candidate, run in scored.items():
            if candidate not in self._names:
                self._names[candidate] = self._new_name(run, len({one.seed for one in runs}) > 1)
            for reading in run.readings[self._told[candidate] :]:
                self._told[candidate] += 1
                self._tell(self._check(run, reading))
        leaders = [trial.typical for trial in ranking.ranked_bests(list(self._runs.values()))]
        self._leader = self._check(leaders[0], leaders[0].result) if leaders else None
        self(*self._reached)

    def _tell(self, check: Check) -> None:
        # A listener that ends the race with KeyboardInterrupt must not do so again as it ends.
        listeners, self.listeners = self.listeners, []
        for listener in listeners:
            listener(check)
        self.listeners = listeners

    def _check(self, run: Record, reading: Reading) -> Check:
        name, setup = self._names[_candidate(run)], run.setup
        model = dict(setup.model.values) if setup.model else {}
        return Check(name, run.entrant.label, run.rate, setup.settings, model, run.seed, *reading)

    def _new_name(self, run: Record, has_seeds: bool) -> str:
        name = f"{run.setup.label} lr={run.rate:g}"
        if has_seeds:
            name = f"{name} seed={run.seed}"
        numbered = (f"{name} #{number}" if number > 1 else name for number in count(1))
        return next(one for one in numbered if one not in self._names.values())


def _candidate(run: Record) -> _Candidate:
    return run.setup, run.rate, run.seed


def watched(trainer: Trainer[P], progress: Progress | None) -> Trainer[P]:
    """Returns a trainer that tells of its checks, if the progress is a `Watcher`."""
    if not isinstance(progress, Watcher):
        return trainer
    return cast(Trainer[P], _Watched(trainer, progress))


class _Watched:
    """Stands for a trainer in all respects, and tells a watcher when runs have been judged."""

    def __init__(self, trainer: Trainer, watcher: Watcher) -> None:
        self._trainer, self._watcher = trainer, watcher
        self._runs: Sequence[Record] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def begin(self, wave: Wave) -> int:
        self._runs = wave.records
        reached = self._trainer.begin(wave)
        # A checkpoint may have given the runs their earlier checks.
        self._watcher.note(self._trainer.ranking, self._runs)
        return reached

    def keep(self, check: int) -> None:
        self._trainer.keep(check)
        self._watcher.note(self._trainer.ranking, self._runs)
