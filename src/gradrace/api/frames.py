"""A race as Polars data frames."""

import json
from collections.abc import Sequence

import numpy as np
import polars as pl

from gradrace.api.run import Run

_MOST_PARAMETER_COLUMNS = 200


def runs_frame(runs: Sequence[Run], names: Sequence[str]) -> pl.DataFrame:
    rows = [run.to_dict(with_params=False) | {"settings": json.dumps(run.settings)} for run in runs]
    frame = pl.DataFrame(rows, infer_schema_length=None).cast({pl.Null: pl.Float64})
    return _with_parameters(frame, names, [run.params[None] for run in runs if names])


def history_frame(runs: Sequence[Run], names: Sequence[str]) -> pl.DataFrame:
    keys = ("optimizer", "label", "lr", "seed")
    owners = np.repeat(np.arange(len(runs)), [len(run.history_steps) for run in runs])
    frame = pl.DataFrame({key: [getattr(run, key) for run in runs] for key in keys})[owners]
    frame = frame.with_columns(
        step=np.concatenate([run.history_steps for run in runs]),
        loss=np.concatenate([run.losses for run in runs]),
    )
    paths = [run.path for run in runs if run.path is not None]
    return _with_parameters(frame, names if paths else [], paths)


def _with_parameters(
    frame: pl.DataFrame, names: Sequence[str], values: Sequence[np.ndarray]
) -> pl.DataFrame:
    if not 0 < len(names) <= _MOST_PARAMETER_COLUMNS:
        return frame
    for name, column in zip(names, np.concatenate(values).T, strict=True):
        while name in frame.columns:
            name += "_"
        frame = frame.with_columns(pl.Series(name, column))
    return frame
