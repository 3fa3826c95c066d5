"""Turns data and its options into problems: one on all rows, and others with some held out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array, Numbered, is_sparse
from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.facts import data as facts
from gradrace.facts.fact import Fact
from gradrace.fitting.copies import NearCopies
from gradrace.fitting.examples import array_examples, array_keys, for_training, in_order_of
from gradrace.fitting.penalties import Wanted
from gradrace.fitting.robust import built, huber_delta
from gradrace.fitting.splits import Folds, Splitting, hold_out, separate_observations
from gradrace.fitting.tasks import Penalties, task_of, task_of_whole_numbers
from gradrace.options import Options
from gradrace.problems.data import DataProblem, Names, Task, class_weights
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import Objective
from gradrace.problems.supervised import Examples, check_ranges, rows_of
from gradrace.rows.arrays import as_features, as_targets
from gradrace.rows.rows import Chunk, Picker, Rows
from gradrace.tables.surprises import Surprises

if TYPE_CHECKING:
    from gradrace.tables.columns.encoding import ColumnEncoding
    from gradrace.tables.dataset import Dataset
    from gradrace.tables.schema import Schema
    from gradrace.tables.stream import Stream

# By what keeps rows together: the error if none can be held out, and the note for fewer folds.
_TOO_FEW_TO_SPLIT = {
    "rows": "there are too few different rows to hold some out.",
    "groups": "there are too few groups in --group to hold some out.",
    "time": "there are too few times in --time to hold some out.",
}
_TOO_FEW_FOR_FOLDS = {
    "rows": facts.TooFewRowsForFolds,
    "groups": facts.TooFewGroupsForFolds,
    "time": facts.TooFewTimesForFolds,
}
# Where rows run in time order, this share of the latest is scored too, given so many rows.
_LATEST_SHARE, _FEWEST_IN_TIME = 0.2, 30


class Prepared(NamedTuple):
    """A problem, and how the table's columns became its features."""

    problem: DataProblem
    # Arrays have none.
    schema: Schema | None

    @property
    def columns(self) -> Sequence[ColumnEncoding]:
        return self.schema.columns if self.schema else ()


@dataclass(frozen=True)
class Data:
    """A table in memory, which can be divided into training rows and held-out rows.

    Either `arrays` or `dataset` is set. A dataset's features depend on the training rows.
    """

    arrays: Examples | None
    dataset: Dataset | None
    options: Options
    notes: list[Fact]
    _: KW_ONLY
    # These rows are the single observations of a table of counts.
    is_separated: bool = False

    @property
    def table(self) -> Dataset | Stream | None:
        """The table that the rows came from, or None for arrays."""
        return self.dataset

    @cached_property
    def answers(self) -> Examples:
        """The target and the weights, as they were given."""
        if self.arrays:
            return self.arrays
        assert self.dataset
        table = self.dataset
        targets = as_targets(table.target, len(table.target))
        return Examples(
            np.zeros(0), targets, (), table.schema.target, table.weights, counts=table.counts
        )

    @property
    def rows(self) -> int:
        return len(self.answers.targets)

    @cached_property
    def task(self) -> Task:
        """What is to be learnt."""
        task = task_of(self.options, self.answers, self._guessed_task)
        boolean = bool(self.table and self.table.boolean)
        return replace(task, single_precision=self.arrays is None, boolean=boolean)

    @cached_property
    def wanted(self) -> Wanted | None:
        """The penalty that is to be chosen, if any is."""
        return Penalties.of(self.options).wanted

    @property
    def is_scored(self) -> bool:
        """Whether the model is to be scored on rows that it has not seen."""
        return self.options.verb == "fit"

    @property
    def sets_test_rows_aside(self) -> bool:
        """Whether a network is scored on other rows than those that chose it."""
        return self.is_scored

    @cached_property
    def splitting(self) -> Splitting:
        """How rows are held out."""
        return Splitting.of(self.options, self.rows, bool(self.task.hidden))

    def examples(self, training: Array | None = None) -> tuple[Examples, Schema | None]:
        """Returns all rows, encoded by what the `training` rows show."""
        examples, schema = self.answers, None
        if self.dataset:
            features, schema = self.dataset.encoded(training)
            examples = replace(
                examples,
                features=as_features(features),
                columns=schema.features,
                counts_words=schema.counts_words,
            )
        return self.as_trained(examples), schema

    def as_trained(self, examples: Examples) -> Examples:
        """Returns the examples with their class weights, and the target as the model takes it."""
        return for_training(examples, self.task, self.options.class_weight)

    def problem(self, training: Rows, held_out: Rows | None, names: Names) -> DataProblem:
        """Returns the problem on these rows. Huber's threshold waits for a penalty's choice."""
        find_delta = None if self.wanted else self._huber_delta
        return built(training, held_out, self.task, names, find_delta)

    @cached_property
    def divided(self) -> Prepared:
        """The problem with its held-out rows, if there is one such set, and else on all rows."""
        rows, examples, schema = self._encoded
        share = self.splitting.share
        if share is None:
            other = rows_of(self.validation_examples(examples, schema), self.task.classes)
            return Prepared(self.problem(rows, other, examples.names), schema)
        if share and (held := self._held(share)).any():
            return self._prepared(lambda _: ~held, lambda _: held) or self._all_rows
        self.refuse_empty_split()
        return self._all_rows

    @property
    def first_problem(self) -> DataProblem:
        """The problem that is prepared first, which stands for the data in a checkpoint."""
        needs_no_split = self.options.wants_best and not self.has_own_split
        return self._all_rows.problem if needs_no_split else self.divided.problem

    @property
    def has_own_split(self) -> bool:
        """Whether the user says which rows are to score the model."""
        options, splitting = self.options, self.splitting
        is_named = (
            splitting.by == "time" or options.cv is not None or options.validation is not None
        )
        return is_named and bool(splitting.share != 0 or splitting.folds)

    @property
    def whole(self) -> Prepared:
        """The problem on all rows. A network's keeps its held-out rows, which stop its training."""
        if self.options.wants_best:
            return self._all_rows
        if self.task.hidden or self.divided.problem.rows == self.rows:
            return self.divided
        return self._all_rows

    def splits(self) -> Iterator[Prepared]:
        """Yields a problem for each set of held-out rows: one, one for each fold, or none."""
        columns = []
        for split in self._splits():
            columns.append(split.columns)
            yield split
        vars(self)["split_columns"] = columns

    def _splits(self) -> Iterator[Prepared]:
        if self.splitting.share is not None and (separate := self._one_row_each()):
            yield from separate.splits()
            return
        if self.splitting.folds:
            yield from self._folds(self.splitting.folds)
        elif self.divided.problem.held_out:
            yield self.divided

    @cached_property
    def split_columns(self) -> list[Sequence[ColumnEncoding]]:
        """The columns of each of the `splits`, which remembers them once it has run."""
        return [split.columns for split in self._splits()]

    def _folds(self, count: int) -> Iterator[Prepared]:
        by, classes = self.splitting.by, len(self.task.classes or ())
        rows = self.whole.problem.training
        # In time, the earliest fold has nothing before it to learn from, so there is one more.
        folds = Folds.of(rows, count + (by == "time"), by, classes, self.options.seed + 1)
        if folds.count < 2 and (by != "rows" or self.options.cv is not None):
            raise self._too_few_to_split()
        if folds.count < count and self.options.cv is not None:
            self.notes.append(_TOO_FEW_FOR_FOLDS[by](folds=folds.count))
        yield from filter(None, (self._prepared(*pickers) for pickers in folds.pickers()))

    def without_latest(self) -> DataProblem | None:
        """Returns a problem that holds out the latest rows.

        There is one only where the rows run in time order, and yet were split at random.
        """
        order, splitting = self.table and self.table.order, self.splitting
        is_random = splitting.by != "time" and (splitting.share or splitting.folds)
        if not (order and is_random) or self.rows < _FEWEST_IN_TIME:
            return None
        whole = self.whole.problem
        first = float(np.quantile(order * whole.training.first.lines, 1 - _LATEST_SHARE))
        earlier, later = (
            whole.training.where(partial(_is_later, order, first, side)) for side in (False, True)
        )
        return self._problem_of(earlier, later, whole.names)

    @property
    def is_natural(self) -> bool:
        """Whether equal rows are so by chance, as in a table of few levels, and not copies."""
        return self._tags[1]

    def place(self, line: int) -> str:
        """Returns the words that tell the user where a row is."""
        return self.table.place(line) if self.table else say("Row {line}", line=line)

    def refuse_empty_split(self) -> None:
        """Raises an error if the user asked for held-out rows, since there are none."""
        if self.splitting.share and self.splitting.by != "rows":
            raise self._too_few_to_split()
        if self.splitting.share and self.options.validation is not None:
            raise InputError(
                "--validation {share:g} holds out none of the {rows} rows.",
                share=self.splitting.share,
                rows=self.rows,
            )

    def _guessed_task(self) -> str | None:
        return task_of_whole_numbers(self.answers, self.rows, self.notes, hints=self.is_scored)

    def _huber_delta(self, linear: LinearProblem, objective: Objective) -> float:
        return huber_delta(linear, objective)

    def _one_row_each(self) -> Data | None:
        """Returns a table of counts with a row for each observation, or None for other tables."""
        is_split = self.is_scored or self.splitting.share
        if self.is_separated or not (is_split and self.is_natural):
            return None
        if not (found := separate_observations(self._plain[0])):
            return None
        places, shares = found
        arrays = self.arrays and self.arrays.picked(places, shares)
        dataset = self.dataset and self.dataset.picked(places, shares)
        return replace(self, arrays=arrays, dataset=dataset, is_separated=True)

    def _too_few_to_split(self) -> InputError:
        return InputError(_TOO_FEW_TO_SPLIT[self.splitting.by])

    @cached_property
    def _plain(self) -> tuple[Chunk, Examples, Schema | None]:
        """All rows, encoded by what all of them show."""
        examples, schema = self.examples()
        rows = rows_of(examples, self.task.classes)
        check_ranges(rows, examples.names)
        return rows, examples, schema

    @cached_property
    def _encoded(self) -> tuple[Chunk, Examples, Schema | None]:
        """The same rows, with their tags if any may be held out."""
        has_folds = self.wanted or self.options.wants_best
        if self.is_scored or has_folds or self.splitting.share:
            self._plain[0].tags = self._tags[0]
        return self._plain

    @cached_property
    def _all_rows(self) -> Prepared:
        rows, examples, schema = self._encoded
        return Prepared(self.problem(rows, None, examples.names), schema)

    @cached_property
    def _keys(self) -> Array | None:
        """Each row's group or time as a number, if the user named either."""
        if self.dataset:
            return self.dataset.keys
        return array_keys(self.options, self.rows)

    @cached_property
    def _tags(self) -> tuple[Array, bool]:
        """Each row's split key and line, and whether equal rows are equal by chance."""
        rows, keys = self._plain[0], self._keys
        lines = (
            self.dataset.lines if self.dataset and not self.is_separated else np.arange(self.rows)
        )
        counts = self._counts(rows)
        total = self.rows if counts is None else float(np.maximum(counts, 1).sum())
        times = np.sort([] if keys is None else keys)
        copies = self.near_copies(rows, self._plain[2])
        return self.splitting.tags(rows, lines, keys, times, total, self.task.loss, copies)

    def _counts(self, rows: Chunk) -> Array | None:
        """Returns how many observations each row stands for."""
        return self.answers.counts

    def near_copies(self, rows: Chunk, schema: Schema | None) -> NearCopies | None:
        """Looks for rows that differ in only a few columns, and notes them."""
        is_split = self.splitting.share or self.splitting.folds or self.wanted
        is_split = is_split or self.options.wants_best
        if self.splitting.by != "rows" or self.is_separated or not is_split:
            return None
        columns = schema.columns if schema else []
        widths = [column.width for column in columns]
        if copies := NearCopies.of(rows, widths, self.rows, self.task.loss):
            names = [column.name for column in columns] or self.answers.columns
            self.notes.append(
                facts.EditedCopiesStayTogether()
                if copies.columns.all()
                else facts.NearCopiesStayTogether(columns=list(compress(names, copies.columns)))
            )
        return copies

    def _held(self, share: float) -> Array:
        """Returns a flag for each row that is held out."""
        rows, by = self._encoded[0], self.splitting.by
        strata = rows.targets if self.task.classes and by == "rows" else np.zeros(self.rows, int)
        if by == "time":
            assert self._keys is not None
            held = rows.split_keys >= self.splitting.latest(np.sort(self._keys))
        else:
            # A little over half a group is rounded up to one.
            least = 0.51 / len(np.unique(rows.split_keys)) if by == "groups" else 0
            held = self._held_at_random(rows, strata, max(share, least))
        # A class that no training row has could not be predicted.
        return held & np.isin(rows.targets, rows.targets[~held]) if self.task.classes else held

    def _held_at_random(self, rows: Chunk, strata: Array, share: float) -> Array:
        return hold_out(rows.split_keys, strata, share, self.options.seed)

    def _prepared(self, trains: Picker, is_held: Picker) -> Prepared | None:
        """Returns the problem with these two sides, or None if nothing could be learnt so."""
        rows, examples, schema = self._encoded
        if self.dataset and self.dataset.plain is None:
            if not (training := trains(rows)).any():
                return None
            examples, schema = self.examples(training)
            rows = rows_of(replace(examples, tags=rows.tags), self.task.classes)
        elif self.dataset and self.task.hidden:
            schema = self.dataset.encoded(trains(rows))[1]
        problem = self._problem_of(rows.where(trains), rows.where(is_held), examples.names)
        return Prepared(problem, schema) if problem else None

    def _problem_of(
        self, training: Rows | None, held: Rows | None, names: Names
    ) -> DataProblem | None:
        """Returns None if a side is empty, or training lacks a class or a target above 0."""
        if not (training and held):
            return None
        classes = self.task.classes
        if classes and not class_weights(training, len(classes)).all():
            return None
        needs_positive = self.task.loss.link.is_logarithm and self.splitting.folds
        if needs_positive and not training.target_moments.means > 0:
            return None
        return self.problem(training, held, names)

    def validation_examples(self, training: Examples, schema: Schema | None) -> Examples:
        """Returns the rows that the user gave for validation, in the columns of training."""
        given = self.options.validation
        if isinstance(given, tuple | list):
            return self.as_trained(_validation_arrays(given, training))
        if not schema:
            raise InputError("for arrays, validation takes a fraction or a pair (X, y).")
        return self.as_trained(self._validation_table(given, training, schema))

    def _validation_table(self, given: Any, training: Examples, schema: Schema) -> Examples:
        from gradrace.tables.columns.encoding import spelled_like
        from gradrace.tables.columns.levels import KnownLevels

        read_notes: list[Fact] = []
        classes = training.targets.dtype.kind == "U"
        try:
            (rows,) = schema.read(given, self.options, read_notes, classes=classes)
        except InputError as error:
            raise InputError("In the validation file: {error}", error=error) from None
        surprises = Surprises()
        features = as_features(schema.encode(rows, surprises))
        read_notes += surprises.notes()
        targets = as_targets(rows.target, features.shape[0])
        if targets.dtype.kind == "U" and self.task.classes:
            targets = spelled_like(targets, KnownLevels(self.task.classes))
        self.notes.extend(
            facts.InValidationFile(note=note) for note in read_notes if note not in self.notes
        )
        return replace(
            training, features=features, targets=targets, weights=rows.weights, counts=rows.counts
        )


def _validation_arrays(pair: Sequence[Any], training: Examples) -> Examples:
    if len(pair) != 2:
        raise InputError("validation takes a fraction, a file or a pair (X, y).")
    x, y = pair
    if isinstance(training.columns, Numbered):
        return array_examples(x, y, like=training.columns)
    like = Numbered(len(training.columns)) if is_sparse(x) else None
    return in_order_of(training, array_examples(x, y, like=like))


def _is_later(order: int, first: float, wanted: bool, rows: Chunk) -> Array:
    return np.asarray((order * rows.lines > first) == wanted)
