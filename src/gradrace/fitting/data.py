"""Data and its options into problems: one on all rows, and others with some held out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array, Numbered, is_sparse
from gradrace.base.errors import InputError
from gradrace.base.wording import quoted_list
from gradrace.facts.fact import Note
from gradrace.fitting.copies import NearCopies
from gradrace.fitting.examples import array_examples, array_keys, for_training, in_order_of
from gradrace.fitting.penalties import Wanted
from gradrace.fitting.robust import built
from gradrace.fitting.splits import Folds, Splitting, hold_out, separate_observations
from gradrace.fitting.tasks import Penalties, task_of
from gradrace.options import Options
from gradrace.problems.data import DataProblem, Names, Task, class_weights
from gradrace.problems.supervised import Examples, check_ranges, rows_of
from gradrace.rows.arrays import as_features, as_targets
from gradrace.rows.rows import Chunk, Picker, Rows
from gradrace.tables.surprises import Surprises

if TYPE_CHECKING:
    from gradrace.cluster.connection import Cluster
    from gradrace.tables.columns.encoding import ColumnEncoding
    from gradrace.tables.dataset import Dataset
    from gradrace.tables.schema import Schema
    from gradrace.tables.stream import Stream

_UNITS = {"rows": "different rows", "groups": "groups in --group", "time": "times in --time"}
_LATEST, _FEWEST_IN_TIME = 0.2, 30


class Storage(NamedTuple):
    """Where a job's rows may lie."""

    memory: int
    cluster: Cluster | None
    chunk_bytes: int
    # The job goes on from a checkpoint of 0.3.0.
    old_defaults: bool
    # The job goes on from a checkpoint of 0.4.0 or earlier.
    old_splits: bool


class Prepared(NamedTuple):
    problem: DataProblem
    # Arrays have none.
    schema: Schema | None

    @property
    def columns(self) -> Sequence[ColumnEncoding]:
        return self.schema.columns if self.schema else ()


@dataclass(frozen=True)
class Data:
    """Either `arrays` or `dataset` is set. A dataset's features depend on the training rows."""

    arrays: Examples | None
    dataset: Dataset | None
    options: Options
    notes: list[Note]
    _: KW_ONLY
    # The job goes on from a checkpoint of 0.3.0, and so must see the rows as that did.
    old_defaults: bool = False
    # Likewise for 0.4.0, which knew no near copies and took whole weights for counts.
    old_splits: bool = False
    # These rows are the single observations of a table of counts.
    is_separated: bool = False

    @property
    def table(self) -> Dataset | Stream | None:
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
        task = task_of(self.options, self.answers, self.rows, self.notes, not self.old_defaults)
        boolean = bool(self.table and self.table.boolean)
        return replace(task, single_precision=self.arrays is None, boolean=boolean)

    @cached_property
    def wanted(self) -> Wanted | None:
        return Penalties.of(self.options).wanted

    @property
    def is_scored(self) -> bool:
        return self.options.verb == "fit"

    @cached_property
    def splitting(self) -> Splitting:
        return Splitting.of(self.options, self.rows, bool(self.task.hidden), not self.old_defaults)

    def examples(self, training: Array | None = None) -> tuple[Examples, Schema | None]:
        """All rows, encoded by what the `training` rows show."""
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
        return for_training(examples, self.task, self.options.class_weight)

    def problem(self, training: Rows, held_out: Rows | None, names: Names) -> DataProblem:
        if self.wanted:
            return built(training, held_out, self.task, names, None)
        return built(training, held_out, self.task, names, "old" if self.old_defaults else "new")

    @cached_property
    def divided(self) -> Prepared:
        """With the rows that are held out, if there is one such set."""
        (rows, examples, schema), share = self._encoded, self.splitting.share
        if share is None:
            other = rows_of(self.validation_examples(examples, schema), self.task.classes)
            return Prepared(self.problem(rows, other, examples.names), schema)
        if share and (held := self._held(share)).any():
            return self._prepared(lambda _: ~held, lambda _: held) or self._all_rows
        self.refuse_empty_split()
        return self._all_rows

    @property
    def whole(self) -> Prepared:
        """With all rows. A network stays with its training rows."""
        if self.task.hidden or self.divided.problem.rows == self.rows:
            return self.divided
        return self._all_rows

    def splits(self) -> Iterator[Prepared]:
        """Each with rows held out."""
        if self.splitting.share is not None and (separate := self._one_row_each()):
            yield from separate.splits()
            return
        if not (count := self.splitting.folds):
            yield from [self.divided] if self.divided.problem.held_out else []
            return
        by, classes = self.splitting.by, len(self.task.classes or ())
        rows = self.whole.problem.training
        folds = Folds.of(rows, count + (by == "time"), by, classes, self.options.seed + 1)
        if folds.count < 2 and (by != "rows" or self.options.cv is not None):
            raise self._too_few_to_split()
        if folds.count < count and self.options.cv is not None:
            self.notes.append(f"There are too few {_UNITS[by]} for more than {folds.count} folds.")
        yield from filter(None, (self._prepared(*pickers) for pickers in folds.pickers()))

    def without_latest(self) -> DataProblem | None:
        """Where the rows run in time order, and were split at random."""
        order, (by, share, folds) = self.table and self.table.order, vars(self.splitting).values()
        if not order or by == "time" or not (share or folds) or self.rows < _FEWEST_IN_TIME:
            return None
        whole = self.whole.problem
        first = float(np.quantile(order * whole.training.first.lines, 1 - _LATEST))
        earlier, later = (
            whole.training.where(partial(_is_later, order, first, side)) for side in (False, True)
        )
        return self._problem_of(earlier, later, whole.names)

    @property
    def is_natural(self) -> bool:
        """Whether rows coincide by nature."""
        return self._tags[1]

    def place(self, line: int) -> str:
        return self.table.place(line) if self.table else f"Row {line}"

    def refuse_empty_split(self) -> None:
        if self.splitting.share and self.splitting.by != "rows":
            raise self._too_few_to_split()
        if self.splitting.share and self.options.validation is not None:
            raise InputError(
                f"--validation {self.splitting.share:g} holds out none of the {self.rows} rows."
            )

    def _one_row_each(self) -> Data | None:
        """Returns a table of counts with a row for each observation, or None for other tables."""
        is_split = self.is_scored or self.splitting.share
        if self.is_separated or self.old_splits or not (is_split and self.is_natural):
            return None
        if not (found := separate_observations(self._plain[0])):
            return None
        places, shares = found
        arrays = self.arrays and self.arrays.picked(places, shares)
        dataset = self.dataset and self.dataset.picked(places, shares)
        return replace(self, arrays=arrays, dataset=dataset, is_separated=True)

    def _too_few_to_split(self) -> InputError:
        return InputError(f"there are too few {_UNITS[self.splitting.by]} to hold some out.")

    @cached_property
    def _plain(self) -> tuple[Chunk, Examples, Schema | None]:
        examples, schema = self.examples()
        check_ranges(rows := rows_of(examples, self.task.classes), examples.names)
        return rows, examples, schema

    @cached_property
    def _encoded(self) -> tuple[Chunk, Examples, Schema | None]:
        """All rows, with their tags where those may be needed."""
        if self.is_scored or self.wanted or self.splitting.share or self.task.hidden:
            self._plain[0].tags = self._tags[0]
        return self._plain

    @cached_property
    def _all_rows(self) -> Prepared:
        rows, examples, schema = self._encoded
        return Prepared(self.problem(rows, None, examples.names), schema)

    @cached_property
    def _keys(self) -> Array | None:
        if self.dataset:
            return self.dataset.keys
        return array_keys(self.options, self.rows)

    @cached_property
    def _tags(self) -> tuple[Array, bool]:
        rows, keys = self._plain[0], self._keys
        lines = (
            self.dataset.lines if self.dataset and not self.is_separated else np.arange(self.rows)
        )
        counts = self.answers.counts
        if self.old_splits and rows.weights is not None and not (rows.weights % 1).any():
            counts = rows.weights
        total = self.rows if counts is None else float(np.maximum(counts, 1).sum())
        times = np.sort([] if keys is None else keys)
        copies = self.near_copies(rows, self._plain[2])
        return self.splitting.tags(rows, lines, keys, times, total, self.task.loss, copies)

    def near_copies(self, rows: Chunk, schema: Schema | None) -> NearCopies | None:
        """Looks for rows that differ in only a few columns, and notes them."""
        if self.splitting.by != "rows" or self.old_splits or self.is_separated:
            return None
        columns = schema.columns if schema else []
        widths = [column.width for column in columns]
        if copies := NearCopies.of(rows, widths, self.rows, self.task.loss):
            names = [column.name for column in columns] or self.answers.columns
            self.notes.append(
                f"Rows that differ only in {quoted_list(list(compress(names, copies.columns)))} "
                "are taken to be copies, and are held out together."
            )
        return copies

    def _held(self, share: float) -> Array:
        rows, by = self._encoded[0], self.splitting.by
        strata = rows.targets if self.task.classes and by == "rows" else np.zeros(self.rows, int)
        if by == "time":
            assert self._keys is not None
            held = rows.split_keys >= self.splitting.latest(np.sort(self._keys))
        else:
            least = 0.51 / len(np.unique(rows.split_keys)) if by == "groups" else 0
            split_keys = None if self.old_defaults else rows.split_keys
            held = hold_out(split_keys, strata, max(share, least), self.options.seed)
        # A class that no training row has could not be predicted.
        return held & np.isin(rows.targets, rows.targets[~held]) if self.task.classes else held

    def _prepared(self, trains: Picker, is_held: Picker) -> Prepared | None:
        """None where a side would be empty, or the training rows lack a class."""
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
        classes = self.task.classes
        if not (training and held) or (classes and not class_weights(training, len(classes)).all()):
            return None
        if (
            self.task.loss.link.is_logarithm
            and not training.target_moments.means > 0
            and self.splitting.folds
        ):
            return None
        return self.problem(training, held, names)

    def validation_examples(self, training: Examples, schema: Schema | None) -> Examples:
        return self.as_trained(self._validation_examples(self.options.validation, training, schema))

    def _validation_examples(
        self, given: Any, training: Examples, schema: Schema | None
    ) -> Examples:
        if isinstance(given, tuple | list):
            if len(given) != 2:
                raise InputError("validation takes a fraction, a file or a pair (X, y).")
            if isinstance(training.columns, Numbered):
                return array_examples(given[0], given[1], like=training.columns)
            like = Numbered(len(training.columns)) if is_sparse(given[0]) else None
            return in_order_of(training, array_examples(given[0], given[1], like=like))
        if not schema:
            raise InputError("for arrays, validation takes a fraction or a pair (X, y).")
        from gradrace.tables.columns.encoding import spelled_like
        from gradrace.tables.columns.levels import KnownLevels

        read_notes: list[Note] = []
        classes = training.targets.dtype.kind == "U"
        try:
            (rows,) = schema.read(given, self.options, read_notes, classes=classes)
        except InputError as error:
            raise InputError(f"In the validation file: {error}") from None
        features = as_features(schema.encode(rows, surprises := Surprises()))
        read_notes += surprises.notes()
        targets = as_targets(rows.target, features.shape[0])
        if targets.dtype.kind == "U" and self.task.classes:
            targets = spelled_like(targets, KnownLevels(self.task.classes))
        self.notes.extend(
            f"In the validation file: {note}" for note in read_notes if note not in self.notes
        )
        return replace(
            training, features=features, targets=targets, weights=rows.weights, counts=rows.counts
        )


def _is_later(order: int, first: float, wanted: bool, rows: Chunk) -> Array:
    return np.asarray((order * rows.lines > first) == wanted)
