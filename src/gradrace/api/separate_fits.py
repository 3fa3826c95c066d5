"""`gradrace.fit` with `by`."""

from gradrace.api.job import Job
from gradrace.api.model import Model
from gradrace.api.sources import curve_inputs
from gradrace.base.errors import InputError
from gradrace.facts.fact import Fact, sentences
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
    fits = SeparateFits(*curve_inputs(request.source, request.options, notes, job.storage))
    summary = group_text.summarise(fits, sentences(notes))
    return Model(fits.model, fits.schema, summary, request.inputs)
