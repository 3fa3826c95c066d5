"""`--model best`: trains ensembles of embedded networks, and blends them with the linear model.

The rows are divided into folds. Each member of an ensemble leaves one fold out, and so does a copy
of the linear model. Their scores on those folds choose the blend. A fold is in turn scored by the
blend that the other folds chose, which makes an honest score without a second training.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.option_values import Allowance
from gradrace.engine.advance import Resources
from gradrace.fitting.blending import HeldOut, Weights
from gradrace.fitting.ensemble_rows import EnsembleRows
from gradrace.fitting.extrapolation import with_limits
from gradrace.fitting.portfolio import USUAL_RECIPES, Recipe, all_recipes
from gradrace.fitting.solving import Method, Solved
from gradrace.models.blend import Blend, Ensemble
from gradrace.models.predictor import Predictor, Scorer
from gradrace.models.scoring import Evaluation
from gradrace.racing.members import train_members
from gradrace.racing.search import OutOfTime, Progress

if TYPE_CHECKING:
    from gradrace.tables.columns.encoding import ColumnEncoding

# More recipes than this would gain nothing, and make a model large and slow.
MOST_RECIPES = 60
# The share of a time limit that training may take. The rest is for blending and scoring.
_TRAINING_SHARE = 0.85
# The training loss is taken on so many rows.
_TRAINING_SAMPLE = 1000


class Entry(NamedTuple):
    """A trained recipe, with its members and their scores on the rows that they left out."""

    recipe: Recipe
    ensemble: Ensemble
    scores: Array


@dataclass(frozen=True)
class Contest:
    """The trained recipes and the linear model, and what their held-out scores say of them."""

    rows: EnsembleRows
    entries: Sequence[Entry]

    @cached_property
    def held_out(self) -> HeldOut:
        scores = [*(entry.scores for entry in self.entries), self.rows.linear_scores]
        is_usual = [not entry.recipe.design.corrects_linear for entry in self.entries]
        if not any(is_usual):
            is_usual = [True] * len(is_usual)
        return self.rows.held_out(np.array(scores), np.array([*is_usual, False]))

    @cached_property
    def weights(self) -> Weights:
        return self.held_out.weights()

    @cached_property
    def blend(self) -> Blend | None:
        """The blend of all members, or None if the linear model is as good."""
        if not (self.held_out.beats_linear() and self.weights.models[:-1].any()):
            return None
        return self._blended(self.weights, self.rows.linear, None)

    @property
    def models(self) -> tuple[Scorer, Predictor]:
        """The winner, and the linear model."""
        return self.blend or self.rows.linear, self.rows.linear

    def trials(self) -> list[Evaluation]:
        """Returns, for each fold, the model that the other folds chose of its own members."""
        trials, parts = [], self.held_out.by_part
        for fold, linear in enumerate(self.linear_trials()):
            model: Scorer = linear.model
            # One other fold cannot tell which model is better.
            if fold in parts and (len(parts) < 3 or self.held_out.beats_linear(fold)):
                model = self._blended(parts[fold], self.rows.fold_linears[fold], fold)
            trials.append(linear._replace(model=model))
        return trials

    def linear_trials(self) -> list[Evaluation]:
        pairs = zip(self.rows.fold_linears, self.rows.sides, strict=True)
        return [Evaluation(linear, self.rows.loss, *sides) for linear, sides in pairs]

    def training_loss(self, blend: Blend) -> float:
        """Returns the blend's mean loss on a sample of its training rows."""
        rows = self.rows.rows.first
        picked = rows.spread_out(_TRAINING_SAMPLE)
        scores, targets = (
            blend.scores(rows.features[rows.used(picked)]),
            rows.used_targets()[picked],
        )
        weights = np.broadcast_to(rows.used_weights(picked), len(picked))
        return float(
            np.average(self.rows.loss.terms(scores, targets).values[:, 0], weights=weights)
        )

    def _blended(self, weights: Weights, linear: Predictor, member: int | None) -> Blend:
        """Returns the blend of all members, or of one from each ensemble."""
        *of_entries, of_linear = weights.models
        used = [
            (entry, weight)
            for entry, weight in zip(self.entries, of_entries, strict=True)
            if weight
        ]
        # A correction's scores include the linear model's.
        of_linear += sum(weight for entry, weight in used if entry.recipe.design.corrects_linear)
        ensembles = [
            entry.ensemble if member is None else entry.ensemble.only(member) for entry, _ in used
        ]
        all_weights = np.array([*(weight for _, weight in used), of_linear])
        return Blend(self.rows.bins, ensembles, linear, all_weights, weights.biases)


class Standing(NamedTuple):
    """How one recipe did. The linear model has no recipe."""

    recipe: Recipe | None
    weight: float
    # The mean loss of single members, on the rows that they left out.
    loss: float


class Comparison(NamedTuple):
    """How the networks compared with the linear model."""

    # It is empty if no network was trained. The linear model comes last.
    standings: Sequence[Standing]
    members: int
    # The share of the linear model's held-out loss that the blend saves.
    gain: float
    # The linear model on the rows that score the blend.
    linear_trials: Sequence[Evaluation]

    @classmethod
    def of(cls, contest: Contest | None, linear_trials: Sequence[Evaluation]) -> Comparison:
        if not contest:
            return cls((), 0, 0.0, linear_trials)
        recipes, losses = (
            [*(entry.recipe for entry in contest.entries), None],
            contest.held_out.model_losses,
        )
        standings = list(map(Standing, recipes, contest.weights.models.tolist(), losses.tolist()))
        gain = 1 - contest.held_out.blend_losses.mean() / (losses[-1] or 1.0)
        return cls(standings, contest.rows.folds.count, float(gain), linear_trials)


@dataclass(frozen=True)
class Search:
    """Trains recipes one after the other, for as long as the budget allows."""

    resources: Resources
    seed: int
    # A number of recipes or a time. Without one, the usual recipes are trained.
    allowance: Allowance | None
    # When the time began, by the monotonic clock.
    began: float
    progress: Progress | None
    # It is this one, counted from 0, of so many searches in a fit.
    turn: int = 0
    turns: int = 1
    # The recipes to train, where an earlier search has settled them.
    recipes: Sequence[Recipe] = ()

    def first_of(self, turns: int) -> Search:
        """Returns the search on all rows, which leaves time for the others."""
        allowance = self.allowance and self.allowance._replace(seconds=self._seconds / turns)
        return replace(self, allowance=allowance, turns=turns)

    def repeating(self, contest: Contest, turn: int) -> Search:
        """Returns a search that tries the recipes of this contest, however long they take."""
        recipes = [entry.recipe for entry in contest.entries]
        return replace(self, allowance=None, turn=turn, recipes=recipes)

    def models(
        self, solved: Solved, columns: Sequence[ColumnEncoding], method: Method, name: str
    ) -> tuple[Scorer, Predictor]:
        """Returns the model that the search would hand back, and the linear one."""
        if contest := self.run(solved, columns, method, name):
            return contest.models
        linear = with_limits(solved, columns, method.split)
        return linear, linear

    def run(
        self, solved: Solved, columns: Sequence[ColumnEncoding], method: Method, name: str
    ) -> Contest | None:
        """Returns the contest, or None if no network was trained. `name` is for the checkpoint."""
        rows = EnsembleRows.of(solved, columns, method, self.seed)
        if not rows:
            return None
        recipes, entries = list(map(rows.adapted, self.recipes or self._recipes())), list[Entry]()
        efforts = np.array([recipe.effort(rows.member_rows, rows.inputs) for recipe in recipes])
        shares, done, began = efforts / efforts.sum(), 0.0, time.monotonic()
        for place, (recipe, share) in enumerate(zip(recipes, shares, strict=True)):
            now = time.monotonic()
            if entries and now + (now - began) * share / done > self._deadline:
                continue
            try:
                watch = partial(self._watch, bool(entries), done, share)
                entries += self._trained(rows, recipe, place, name, watch)
            except OutOfTime:
                break
            done += share
        return Contest(rows, entries) if entries else None

    def _recipes(self) -> Iterator[Recipe]:
        if not self.allowance:
            return iter(USUAL_RECIPES)
        return islice(all_recipes(), int(min(self.allowance.trainings, MOST_RECIPES)))

    @property
    def _seconds(self) -> float:
        return self.allowance.seconds if self.allowance else np.inf

    @property
    def _deadline(self) -> float:
        return self.began + _TRAINING_SHARE * self._seconds

    def _watch(self, may_stop: bool, before: float, own: float, _: int, done: float) -> None:
        """Shows the progress, and ends a recipe that overruns the time if there is another."""
        if may_stop and time.monotonic() > self._deadline:
            raise OutOfTime
        if self.progress:
            share = max(before + own * done, (time.monotonic() - self.began) / self._seconds)
            self.progress(0, (self.turn + min(share, 1)) / self.turns)

    def _trained(
        self, rows: EnsembleRows, recipe: Recipe, place: int, name: str, watch: Progress
    ) -> list[Entry]:
        """Returns the recipe's entry, or none if a member diverged."""
        problem, size = rows.problem(recipe), rows.member_rows
        seed = int(np.random.SeedSequence([self.seed, place]).generate_state(1)[0])
        entrant, steps = recipe.entrant(size), recipe.steps(size, rows.inputs)
        members = train_members(problem, entrant, steps, seed, self.resources, name, watch)
        if not members:
            return []
        design, is_logarithm = recipe.design, problem.loss != rows.loss
        offset = 0.0 if design.corrects_linear else problem.units.offset
        ensemble = Ensemble(
            problem.widths, design.activation, np.array(members), offset, is_logarithm
        )
        scores = rows.held_out_scores(ensemble) + design.corrects_linear * rows.linear_scores
        return [Entry(recipe, ensemble, scores)] if np.isfinite(scores).all() else []
