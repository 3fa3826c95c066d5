"""`gradrace.fit`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from gradrace.api.data import Data
from gradrace.api.fit_summary import summarise
from gradrace.api.model import Model, array_schema
from gradrace.api.options import Columns
from gradrace.api.progress import progress_line
from gradrace.api.reports import Reports
from gradrace.api.request import Request
from gradrace.api.site import Site
from gradrace.api.sources import resolve
from gradrace.api.training import Trainer
from gradrace.racing.entrants import OptimizerSpec
from gradrace.results.errors import InputError
from gradrace.rules.settings import to_whole_number


def fit(
    data: Any,
    *,
    target: str | int | None = None,
    drop: Columns | None = None,
    categorical: Columns | None = None,
    text: Columns | None = None,
    weight: str | int | ArrayLike | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: int | str | None = None,
    sheet: int | str | None = None,
    missing: str | float | Sequence[str | float] | None = None,
    date_order: str | None = None,
    task: str | None = None,
    loss: str | None = None,
    l2: float | None = None,
    l1: float | None = None,
    hidden: int | str | Sequence[int] | None = None,
    class_weight: str | Mapping[Any, float] | None = None,
    log_target: bool = False,
    validation: Any = None,
    scale: bool = True,
    optimizer: OptimizerSpec | Iterable[OptimizerSpec] | None = None,
    lr: ArrayLike | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | str | None = None,
    schedule: str | None = None,
    seed: int = 0,
    rank_by: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    scheduler: Any = None,
    report: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    title: str | None = None,
) -> Model:
    """Fits a model to a file, a data frame, a built-in table or (X, y).

    The keywords are the command's options. Bad input raises `InputError`, and a fit that diverges
    `FitError`.

    >>> fit(([1, 2, 3], [5, 7, 9])).predict([[10]]).round(9)
    array([23.])
    """
    options = {key: value for key, value in locals().items() if key != "data"}
    reports, notes = Reports.of(options, [data, validation]), list[str]()
    checked_seed = to_whole_number("--seed", seed, 0, 2**62)
    for file in reports.files:
        if file.suffix.lower() == ".gif":
            raise InputError("nothing moves in a fit's report. Use .html, .png, .svg or .pdf.")
    site = Site(options, data, reports.files)
    if not isinstance(found := resolve(data, options, checked_seed, notes, site), Data):
        raise InputError("fit needs a table. To minimise a formula, use `gradrace race`.")
    divided, whole, schema = found.divided_and_whole(scores=True)
    with site.venue("fit", divided) as venue, progress_line() as progress:
        trainer = Trainer(whole, divided, options, checked_seed, progress, venue)
        trained = trainer.train()
    request, summary = Request(data, options), summarise(whole, divided, trained, notes)
    model = Model(trained.model, schema or array_schema(whole), summary, request.inputs)
    if reports.files:
        from gradrace.api.fit_report import save_reports

        save_reports(model, trainer, trained, request, reports)
    site.leave()
    return model
