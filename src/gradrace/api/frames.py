"""Lays out a race's runs as Polars frames."""

import json
from collections.abc import Sequence

import numpy as np
import polars

from gradrace.api.run import Run
from gradrace.base.arrays import Array
from gradrace.racing.model_settings import plain_value


def runs_frame(runs: Sequence[Run], names: Sequence[str]) -> polars.DataFrame:
    """Returns a row for each run. The parameters get columns if their `names` are given."""
    rows = [run.to_dict(with_params=False) | _as_json(run) for run in runs]
    frame = polars.DataFrame(rows, infer_schema_length=None).cast({polars.Null: polars.Float64})
    return _with_params(frame, names, [run.params[None] for run in runs]) if names else frame


def history_frame(
    runs: Sequence[Run], names: Sequence[str], with_settings: bool
) -> polars.DataFrame:
    """Returns a row for each recorded step of each run, with the parameters that were kept."""
    keys = "optimizer", "label", "lr", "seed"
    columns = {key: [getattr(run, key) for run in runs] for key in keys}
    if with_settings:
        columns["settings"] = [json.dumps(run.settings) for run in runs]
    if runs[0].model_settings:
        columns["model_settings"] = [_as_json(run)["model_settings"] for run in runs]
    steps = [run.history_steps for run in runs]
    run_of_each_row = np.repeat(np.arange(len(runs)), [len(each) for each in steps])
    frame = polars.DataFrame(columns)[run_of_each_row].with_columns(
        step=np.concatenate(steps), loss=np.concatenate([run.losses for run in runs])
    )
    paths = [run.path for run in runs if run.path is not None]
    return _with_params(frame, names, paths) if names and paths else frame


def _as_json(run: Run) -> dict[str, str]:
    """Returns the run's settings, and any of its model, as text that fits in a column."""
    texts = {"settings": json.dumps(run.settings)}
    if run.model_settings:
        texts["model_settings"] = json.dumps(plain_value(run.model_settings))
    return texts


def _with_params(
    frame: polars.DataFrame, names: Sequence[str], points: Sequence[Array]
) -> polars.DataFrame:
    """Returns the frame with a column for each parameter. A name that is taken gains a `_`."""
    for name, column in zip(names, np.concatenate(points).T, strict=True):
        while name in frame.columns:
            name += "_"
        frame = frame.with_columns(polars.Series(name, column))
    return frame
