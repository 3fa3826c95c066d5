"""Sums up a fitted formula in JSON values, and describes that summary in words."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say
from gradrace.base.wording import columns, number, strict, wrapped
from gradrace.facts.fact import sentences
from gradrace.fitting.curve_dates import parameters_as_dates, time_scales
from gradrace.fitting.curve_findings import findings_on, verdict_on
from gradrace.fitting.curves import CurveData
from gradrace.fitting.estimates import chi_squared, covariance_of_fit, estimates_of
from gradrace.report.problem_text import objective
from gradrace.report.race_text import verdict_line

# The confidence level of intervals and bands.
LEVEL = 0.95
# The data hardly prefer one formula to another whose AICc is within this of its own.
_AS_GOOD_AN_AICC = 2.0


def summary_at(data: CurveData, point: Array, rss: float, notes: Sequence[str]) -> dict[str, Any]:
    """Returns what can be said of any values of the parameters, such as a run's."""
    equation, sample, delta = data.equation, data.sample, data.solution.delta
    mean = np.average(sample.targets, weights=sample.weights)
    away = sample.targets - mean
    total = float(away @ (away if sample.weights is None else away * sample.weights))
    weight = len(sample) if sample.weights is None else float(sample.weights.sum())
    score = {"rmse": (rss / weight) ** 0.5, "r2": 1 - rss / total if total else None}
    scales = time_scales(data)
    return {
        "rows": len(sample),
        "task": "regression",
        "classes": None,
        "formula": equation.text,
        "target": equation.target,
        "columns": list(equation.columns),
        **({"array_columns": list(data.rows.array_columns)} if data.rows.array_columns else {}),
        "objective": {"loss": data.task.loss.name, **({"delta": delta} if delta else {})},
        "params": dict(zip(equation.parameters, point.tolist(), strict=True)),
        "errors": dict.fromkeys(equation.parameters),
        "intervals": dict.fromkeys(equation.parameters),
        **({"time_scales": scales, "dates": parameters_as_dates(data, point)} if scales else {}),
        "rss": rss,
        "score": {
            "on": "training",
            "rows": len(sample),
            "weighted": sample.weights is not None,
            **score,
        },
        "notes": list(notes),
    }


def summarise(data: CurveData, notes: Sequence[str]) -> dict[str, Any]:
    """Returns the summary of the best fit, with its errors, its verdict and its findings."""
    solution, model, names = data.solution, data.model, data.equation.parameters
    end, found, rival = solution.end, solution.found, solution.rival
    estimates, verdict = estimates_of(data, LEVEL), verdict_on(data)
    summary = summary_at(data, end.point, solution.rss, notes) | {
        "params": {name: each.value for name, each in estimates.items()},
        "errors": {name: each.error for name, each in estimates.items()},
        "intervals": {name: each.interval for name, each in estimates.items()},
        "derived": [quantity.name for quantity in data.quantities],
        "profile": data.options.profile,
        "covariance": covariance_of_fit(data),
        **(chi_squared(solution.rss, data.freedom) if data.knows_errors else {}),
        "noise": model.noise if model.freedom else None,
        "degrees_of_freedom": data.freedom,
        "starts": found.followed,
        "agreeing_starts": found.agreeing,
        "undetermined": list(compress(names, end.undetermined & ~end.runaway)),
        "runaway": list(compress(names, end.runaway)),
        "on_bound": list(compress(names, end.on_bound)),
        "rival": rival
        and {
            "params": dict(zip(names, rival.points[0].tolist(), strict=True)),
            "rss": float(rival.misfits[0]),
        },
        "verdict": verdict.name,
        "reason": verdict.reason,
        "findings": sentences(findings_on(data)),
    }
    checked: dict[str, Any] = strict(summary)
    return checked


def counted_rows(summary: Mapping[str, Any]) -> str:
    """Returns how many rows were fitted, and how they were weighted."""
    rows = "{count:# rows}, weighted" if summary["score"]["weighted"] else "{count:# rows}"
    if "chi2" in summary:
        rows = "{count:# rows}, with known errors"
    return say(rows, count=summary["rows"])


def opening(summary: Mapping[str, Any]) -> list[str]:
    """Returns the paragraphs that say what was fitted."""
    described = say(
        "Columns: {columns:list}. Parameters: {parameters:list}. {details:list}.",
        columns=[summary["target"], *summary["columns"]],
        parameters=[name for name in summary["params"] if name not in summary.get("derived", ())],
        details=[counted_rows(summary), *objective(summary["objective"])],
    )
    return [summary["formula"], described, *summary["notes"]]


def table(summary: Mapping[str, Any]) -> list[list[str]]:
    """Returns a heading, and a row for each parameter."""
    heading = "{level:.0%} profile interval" if summary.get("profile") else "{level:.0%} interval"
    interval = say(heading, level=LEVEL)
    rows = [[say("parameter"), say("value"), say("std. error"), interval]]
    for name, value in summary["params"].items():
        error, ends = summary["errors"][name], summary["intervals"][name]
        # Enough digits to show the error beside a large value.
        digits = int(np.clip(3 + np.log10(abs(value) / error), 3, 15)) if error and value else 3
        if ends and error is None and None not in ends and ends[0] < ends[1]:
            # A jump has no error, and the ends of its interval must still differ.
            size = max(map(abs, ends)) / (ends[1] - ends[0])
            digits = int(np.clip(3 + np.log10(size), 3, 15))
        interval = "-"
        if ends:
            low, high = (say("open") if end is None else number(end, digits + 1) for end in ends)
            interval = say("{low} to {high}", low=low, high=high)
        shown = "-" if value is None else number(value, max(digits, 6))
        rows.append([name, shown, "-" if error is None else number(error, 3), interval])
    return rows


def conclusion(summary: Mapping[str, Any]) -> list[str]:
    """Returns the paragraphs on how well the formula fits, with the verdict and the findings."""
    noise, r2 = summary.get("noise"), summary["score"]["r2"]
    figures = [say("Residual sum of squares {rss:7 digits}", rss=summary["rss"])]
    if "chi2" in summary:
        figures = [_chi_squared(summary)]
    elif noise and summary["score"]["weighted"]:
        figures.append(say("a row of the mean weight scatters by {noise:3 digits}", noise=noise))
    elif noise:
        figures.append(say("rows scatter by {noise:3 digits} around the curve", noise=noise))
    if r2 is not None:
        figures.append(say("R² {r2:{digits} digits}", r2=r2, digits=6 if r2 > 0.999 else 4))
    return [
        *(
            say("{parameter} stands for {date}.", parameter=name, date=date)
            for name, date in summary.get("dates", {}).items()
        ),
        say("{figures:semicolons}.", figures=figures),
        verdict_line(summary["verdict"], summary["reason"]),
        *summary.get("findings", ()),
    ]


def _chi_squared(summary: Mapping[str, Any]) -> str:
    if summary["chi2_p"] is None:
        return say("χ² {chi2:5 digits}", chi2=summary["chi2"])
    return say(
        "χ² {chi2:5 digits} on {freedom:# degrees} of freedom (reduced {reduced:3 digits}, "
        "p = {p:3 digits})",
        chi2=summary["chi2"],
        freedom=summary["degrees_of_freedom"],
        reduced=summary["reduced_chi2"],
        p=summary["chi2_p"],
    )


def comparison_table(records: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Returns a heading, and a row for each formula that was compared."""
    rows = [
        ["", say("formula"), say("parameters"), say("residual sum"), say("AICc"), say("weight")]
    ]
    for place, record in enumerate(records, 1):
        aicc = "-" if record["aicc"] is None else format(record["aicc"], ".2f")
        figures = number(record["rss"], 5), aicc, format(record["akaike_weight"], ".1%")
        rows.append([str(place), record["formula"], str(record["parameters"]), *figures])
    return rows


def rivals(records: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns `comparison_table` as a line for each formula."""
    template = "Formula {place}, {formula}, has a residual sum of {rss} and an AICc of {aicc}."
    return [
        say(template, place=place, formula=formula, rss=rss, aicc=aicc)
        for place, formula, _, rss, aicc, _ in comparison_table(records)[1:]
    ]


def choice(records: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the paragraphs that say which formula is best, and what the F-tests give."""
    formulas, paragraphs = [record["formula"] for record in records], list[str]()
    for place, record in enumerate(records, 1):
        if record["best"]:
            paragraphs.insert(0, say("Formula {place} is the best by AICc.", place=place))
        elif (gap := record["delta_aicc"]) is not None and gap < _AS_GOOD_AN_AICC:
            paragraphs.append(say("Formula {place} is about as good as the best.", place=place))
        if not record["is_minimum"]:
            paragraphs.append(say("Formula {place} reached no checked minimum.", place=place))
        if test := record["f_test"]:
            paragraphs.append(
                say(
                    "Formula {smaller} is a special case of formula {place}. The F-test of what "
                    "that adds gives F({freedom:list}) = {f:4 digits}, p = {p:3 digits}.",
                    smaller=formulas.index(test["against"]) + 1,
                    place=place,
                    freedom=test["degrees_of_freedom"],
                    f=test["f"],
                    p=test["p"],
                )
            )
    return paragraphs


def describe(summary: Mapping[str, Any]) -> str:
    """Returns the fit as text for a terminal."""
    parts: list[Iterable[list[str]]] = [
        map(wrapped, opening(summary)),
        columns(table(summary), {1, 2}, 0),
        map(wrapped, conclusion(summary)),
    ]
    if records := summary.get("comparison"):
        parts[:0] = (
            columns(comparison_table(records), {2, 3, 4, 5}, 1),
            map(wrapped, choice(records)),
        )
    return "\n\n".join("\n".join(line for lines in part for line in lines) for part in parts)
