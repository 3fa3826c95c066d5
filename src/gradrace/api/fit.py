"""`gradrace.fit`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from gradrace.api.model import Model, schema_of
from gradrace.api.options import Columns
from gradrace.api.penalty_options import parsed_penalty, penalty_options
from gradrace.api.progress import progress_line
from gradrace.api.reports import Reports
from gradrace.api.request import Request
from gradrace.api.site import Site
from gradrace.api.sources import resolve
from gradrace.base.checks import to_whole_number
from gradrace.base.errors import InputError
from gradrace.fitting.data import Data
from gradrace.fitting.findings import Findings
from gradrace.fitting.training import Trainer
from gradrace.racing.entrants import OptimizerSpec
from gradrace.report.fit_text import penalty_summary, summarise

_STEPPING = ("lr", "steps", "epochs", "batch_size", "schedule")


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
    l2: float | str | Sequence[float] | None = None,
    l1: float | str | Sequence[float] | None = None,
    fit_intercept: bool = True,
    hidden: int | str | Sequence[int] | None = None,
    class_weight: str | Mapping[Any, float] | None = None,
    log_target: bool = False,
    validation: Any = None,
    cv: int | None = None,
    group: str | int | ArrayLike | None = None,
    time: str | int | ArrayLike | None = None,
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
    options |= {name: parsed_penalty(f"--{name}", options[name]) for name in ("l2", "l1")}
    site, settled = Site(options, data, reports.files), penalty_options(options) | {"scores": True}
    if not isinstance(found := resolve(data, options | settled, checked_seed, notes, site), Data):
        raise InputError("fit needs a table. To minimise a formula, use `gradrace race`.")
    with site.venue("fit", found.divided.problem) as venue, progress_line() as progress:
        trainer = Trainer(found, options, progress, venue)
        trainer.check_options()
        with trainer.on_threads():
            findings = Findings.of(trained := trainer.train(), trainer)
    whole, wanted = trained.problem, found.options.wanted
    if wanted and not trained.choice:
        notes.append(f"There are too few rows or groups to choose --{wanted.name} by.")
    if (
        trained.solved
        and not reports.files
        and any(options[name] is not None for name in _STEPPING)
    ):
        notes.append("A linear model is solved, so rates and budgets matter only with --optimizer.")
    summary = summarise(findings, [*notes, *findings.warnings(found.place)], found.splitting.by)
    if wanted and trained.choice:
        columns = whole.names.columns, found.whole.columns
        summary["penalty"] = penalty_summary(trained.choice, wanted, *columns)
    request = Request(data, options)
    model = Model(findings.model, schema_of(whole, found.whole.schema), summary, request.inputs)
    if reports.files:
        from gradrace.api.fit_report import save_reports

        save_reports(model, trainer, findings, request, reports)
    site.leave()
    return model
