"""How 0.4.0 held out rows and planned a race, where that differs from today."""

from gradrace.base.arrays import Array
from gradrace.fitting.data import Data
from gradrace.fitting.streamed import StreamedData
from gradrace.options import Options
from gradrace.problems.problem import Network
from gradrace.racing.ranking import Ranking
from gradrace.racing.recipes import EntrantMaker, Lineup
from gradrace.rows.rows import Chunk
from gradrace.tables.schema import Schema


class Data04(Data):
    """It knew no near copies, no tables of counts, and no test rows for a network."""

    @property
    def sets_test_rows_aside(self) -> bool:
        return False

    def near_copies(self, rows: Chunk, schema: Schema | None) -> None:
        return None

    def _one_row_each(self) -> None:
        return None

    def _counts(self, rows: Chunk) -> Array | None:
        """Takes weights that are all whole numbers for counts."""
        if rows.weights is not None and not (rows.weights % 1).any():
            return rows.weights
        return super()._counts(rows)


class StreamedData04(Data04, StreamedData):
    """The same for rows that do not fit in memory."""


DATA_CLASSES: dict[type[Data], type[Data]] = {Data: Data04, StreamedData: StreamedData04}


class Lineup04(Lineup):
    """It knew no adapters, and chose and pruned runs in fine-tuning as it did from scratch."""

    knows_fine_tuning = False

    @classmethod
    def of(cls, ranking: Ranking[Network], options: Options, entrants_of: EntrantMaker) -> Lineup:
        ranking.problem.adapted_shapes = ()
        return super().of(ranking, options, entrants_of)
