"""`gradrace.fit` with `by`."""

from gradrace.api.job import Job
from gradrace.api.model import Model
from gradrace.api.sources import curve_inputs
from gradrace.base.errors import InputError
from gradrace.facts.fact import Fact, sentences
from gradrace.fitting.derived import quantities_of
from gradrace.fitting.separate_fits import SeparateFits
from gradrace.report import group_text


def fit_separately(job: Job, notes: list[Fact]) -> Model:
    """Fits the formula to each level alone, and writes the reports."""
    request = job.request
    if isinstance(request.options.formula, list) or request.options.nested:
        raise InputError(
            "--by takes one --formula. To compare formulas over groups, write their parameters "
            "as in A[run]."
        )
    rows, start, box, options = curve_inputs(request.source, request.options, notes, job.storage)
    if any("[" in definition for definition in options.derive or ()):
        raise InputError(
            "With --by, --derive works on each level alone, so name parameters without a level. "
            "To combine levels, leave out --by and write each parameter as in A[run]."
        )
    # A faulty definition is no failure of any one level.
    quantities_of(options.derive or (), rows.equation)
    fits = SeparateFits(rows, start, box, options)
    summary = group_text.summarise(fits, sentences(notes))
    if job.reports:
        from gradrace.api.fit_pictures import save_curve

        save_curve(summary, fits, job)
    return Model(fits.model, fits.schema, summary, request.inputs, rows=fits.sample)
