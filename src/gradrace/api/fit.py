"""`gradrace.fit`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from gradrace.api.job import Job
from gradrace.api.model import Model, schema_of
from gradrace.api.progress import progress_line
from gradrace.api.request import Request
from gradrace.api.sources import curve_data, resolve
from gradrace.api.studies import study_of
from gradrace.base.errors import InputError
from gradrace.base.language_choice import takes_language
from gradrace.base.wording import strict
from gradrace.export.onnx_model import refuse_text
from gradrace.facts import data as facts
from gradrace.facts.fact import Fact, sentences
from gradrace.fitting.contrasts import named_references
from gradrace.fitting.data import Data
from gradrace.fitting.findings import Findings
from gradrace.fitting.training import Fitter
from gradrace.options import Columns, Options, documented, flag_of
from gradrace.racing.entrants import OptimizerSpec
from gradrace.report.fit_summary import penalty_summary, summarise

if TYPE_CHECKING:
    from gradrace.fitting.curves import CurveData

_STEPPING = {"lr", "tune", "steps", "epochs", "batch_size", "schedule"}
_RACING = {*_STEPPING, "optimizer", "budget", "baseline", "rank_by", "checkpoint"}


@documented("fit")
@takes_language
def fit(
    data: Any,
    *,
    formula: str | Sequence[str] | None = None,
    nested: bool = False,
    by: str | int | None = None,
    sigma: str | ArrayLike | None = None,
    derive: str | Sequence[str] | None = None,
    profile: bool = False,
    start: str | float | Sequence[float] | Mapping[str, float] | None = None,
    bounds: str | Mapping[str, Any] | Sequence[Any] | None = None,
    target: str | int | None = None,
    drop: Columns | None = None,
    categorical: Columns | None = None,
    text: Columns | None = None,
    weight: str | int | ArrayLike | None = None,
    count: str | int | ArrayLike | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: int | str | None = None,
    sheet: int | str | None = None,
    missing: str | float | Sequence[str | float] | None = None,
    date_order: str | None = None,
    model: str = "linear",
    task: str | None = None,
    loss: str | None = None,
    l2: float | str | Sequence[float] | None = None,
    l1: float | str | Sequence[float] | None = None,
    fit_intercept: bool = True,
    hidden: int | str | Sequence[int] | None = None,
    class_weight: str | Mapping[Any, float] | None = None,
    reference: str | Sequence[str] | Mapping[str, Any] | None = None,
    log_target: bool = False,
    validation: Any = None,
    cv: int | None = None,
    group: str | int | ArrayLike | None = None,
    time: str | int | ArrayLike | None = None,
    scale: bool = True,
    optimizer: OptimizerSpec | Iterable[OptimizerSpec] | None = None,
    lr: ArrayLike | None = None,
    tune: bool = False,
    steps: int | None = None,
    epochs: int | None = None,
    budget: float | str | None = None,
    baseline: OptimizerSpec | None = None,
    batch_size: int | str | Sequence[int | str] | None = None,
    schedule: str | Sequence[str] | None = None,
    seed: int = 0,
    rank_by: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    scheduler: Any = None,
    report: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    xlim: Sequence[float] | None = None,
    ylim: Sequence[float] | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    xscale: str | None = None,
    yscale: str | None = None,
    residuals: bool = True,
    terms: bool = True,
    title: str | None = None,
    lang: str | None = None,
) -> Model:
    """Fits a model to a file, a data frame, a built-in table or (X, y).

    Bad input raises `InputError`, and a fit that diverges `FitError`.

    >>> fit(([1, 2, 3], [5, 7, 9])).predict([[10]]).round(9)
    array([23.])
    """
    return fit_with(data, Options.of("fit", locals(), besides=["data"]))


def fit_with(data: Any, options: Options, for_onnx: bool = False) -> Model:
    """Does what `fit` does. `for_onnx` refuses, before any training, what cannot be exported."""
    job, notes = Job(Request(data, options)), list[Fact]()
    if any(file.suffix.lower() == ".gif" for file in job.reports):
        raise InputError("nothing moves in a fit's report. Use .html, .png, .svg or .pdf.")
    if options.formula is not None:
        return _fit_formula(job, notes)
    options.refuse(
        "In a fit, {flag} shapes a formula's figure.", "picture", but=("report", "title")
    )
    if not isinstance(found := resolve(data, options, notes, job.storage), Data):
        raise InputError("fit needs a table. To minimise a formula, use `gradrace race`.")
    with job.resources(found.first_problem) as resources, progress_line(is_race=False) as progress:
        fitter = Fitter(found, resources, progress, began=job.began)
        fitter.check_options()
        refuse_text(found.whole.columns if for_onnx else ())
        references = named_references(options, found.whole.columns)
        with fitter.on_threads():
            findings = Findings.of(fitter.train(), fitter)
    trained = findings.trained
    whole, wanted = trained.problem, found.wanted
    if wanted and not (trained.choice or trained.blend):
        notes.append(facts.TooFewRowsToChoosePenalty(penalty=wanted.name))
    if trained.solved and _STEPPING & options.given.keys():
        notes.append(facts.SolvedWithoutSteps())
    all_notes = sentences([*notes, *findings.notes()])
    summary = summarise(findings, all_notes, found.splitting.by, found.whole.columns, references)
    if wanted and trained.choice and not trained.blend:
        columns = whole.names.columns, found.whole.columns
        summary["penalty"] = penalty_summary(trained.choice, wanted, *columns)
    schema = schema_of(whole, found.whole.schema)
    study = study_of(findings, found, schema)
    job.close()
    fitted = Model(study.model, schema, summary, job.request.inputs, study)
    if job.reports:
        from gradrace.api.fit_pictures import save_fit

        save_fit(fitted.to_dict(), study, findings, job)
    return fitted


def _fit_formula(job: Job, notes: list[Fact]) -> Model:
    from gradrace.report import curve_text

    request = job.request
    for name in sorted(request.options.given.keys() & _RACING):
        raise InputError(
            "{flag} does not apply to a fit with --formula, which is solved by least "
            "squares. `gradrace race` takes --formula too.",
            flag=flag_of(name),
        )
    if request.options.by is not None:
        from gradrace.api.separate_fits import fit_separately

        return fit_separately(job, notes)
    data, comparison = _best_formula(job, notes)
    summary = curve_text.summarise(data, sentences(notes)) | comparison
    if job.reports:
        from gradrace.api.fit_pictures import save_curve

        save_curve(summary, data, job)
    return Model(data.model, data.schema, summary, request.inputs, rows=data.sample)


def _best_formula(job: Job, notes: list[Fact]) -> tuple["CurveData", dict[str, Any]]:
    """Returns the only formula or the best one, and what their comparison adds to a summary."""
    from gradrace.api.rival_formulas import best_formula

    source, options = job.request.source, job.request.options
    if isinstance(options.formula, list):
        best, records = best_formula(source, options, notes, job.storage)
        return best, {"comparison": strict(records)}
    if options.nested:
        raise InputError("--nested compares formulas, so give --formula twice or more.")
    return curve_data(source, options, notes, job.storage), {}
