"""What is said about a fitted formula: as JSON values, and in words."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import columns, counted, listed, number, strict, wrapped
from gradrace.fitting.curves import CurveData
from gradrace.report.curve_findings import findings
from gradrace.report.race_text import objective

LEVEL = 0.95


def summary_at(data: CurveData, point: Array, rss: float, notes: Sequence[str]) -> dict[str, Any]:
    """What can be said of any values of the parameters, such as a run's."""
    equation, sample, delta = data.equation, data.sample, data.solution.delta
    mean = np.average(sample.targets, weights=sample.weights)
    away = sample.targets - mean
    total = float(away @ (away if sample.weights is None else away * sample.weights))
    weight = len(sample) if sample.weights is None else float(sample.weights.sum())
    score = {"rmse": (rss / weight) ** 0.5, "r2": 1 - rss / total if total else None}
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
    solution, model, names = data.solution, data.model, data.equation.parameters
    end, found, errors, rival = solution.end, solution.found, solution.errors, solution.rival
    widths = errors * (model.reach(LEVEL) if model.freedom else np.nan)
    intervals = [
        [max(value - width, low), min(value + width, high)] if np.isfinite(width) else None
        for value, width, low, high in np.transpose([end.point, widths, *data.curve.box]).tolist()
    ]
    summary = summary_at(data, end.point, solution.rss, notes) | {
        "errors": dict(zip(names, errors.tolist(), strict=True)),
        "intervals": dict(zip(names, intervals, strict=True)),
        "noise": model.noise if model.freedom else None,
        "degrees_of_freedom": model.freedom,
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
        "verdict": "minimum" if end.is_minimum else "undecided",
        "reason": _reason(data),
    }
    summary["findings"] = list(findings(data, summary))
    checked: dict[str, Any] = strict(summary)
    return checked


def _reason(data: CurveData) -> str:
    end, found = data.solution.end, data.solution.found
    if data.solution.shifted and data.solution.shifted.overflowing.any():
        return "This is not the best fit, which needs numbers that a float cannot hold."
    if end.runaway.any():
        return "The fit keeps improving, or stays as good, as parameters grow without limit."
    if not end.is_level:
        return (
            "This is the best fit found, but its slope is not 0: it lies on a kink, at the edge of "
            "the formula's domain, or far along a narrow valley."
        )
    if not end.is_minimum:
        return "This is the best fit found. It is level, but could not be shown to be a minimum."
    if not data.curve.others:
        return "The formula is linear in its parameters, so no other fit is better."
    return (
        f"This is a checked local minimum, and the lowest found. Of {found.drawn:,} starts, the "
        f"{found.followed:,} likeliest were followed to the end, and {found.agreeing:,} reached it."
    )


def opening(summary: Mapping[str, Any]) -> list[str]:
    weighted = ", weighted" * summary["score"]["weighted"]
    return [
        summary["formula"],
        f"Columns: {listed([summary['target'], *summary['columns']])}. "
        f"Parameters: {listed(list(summary['params']))}. "
        f"{counted(summary['rows'], 'rows')}{weighted}, {objective(summary['objective'])}.",
        *summary["notes"],
    ]


def table(summary: Mapping[str, Any]) -> list[list[str]]:
    rows = [["parameter", "value", "std. error", f"{LEVEL:.0%} interval"]]
    for name, value in summary["params"].items():
        error, ends = summary["errors"][name], summary["intervals"][name]
        # Enough digits to show the error beside a large value.
        digits = int(np.clip(3 + np.log10(abs(value) / error), 3, 15)) if error and value else 3
        interval = " to ".join(number(end, digits + 1) for end in ends) if ends else "-"
        shown = number(value, max(digits, 6))
        rows.append([name, shown, "-" if error is None else number(error, 3), interval])
    return rows


def conclusion(summary: Mapping[str, Any]) -> list[str]:
    noise, r2 = summary.get("noise"), summary["score"]["r2"]
    scatter = f"; rows scatter by {number(noise, 3)} around the curve" if noise else ""
    explained = "" if r2 is None else f"; R² {number(r2, 4 + 2 * (r2 > 0.999))}"
    return [
        f"Residual sum of squares {number(summary['rss'], 7)}{scatter}{explained}.",
        f"Verdict: {summary['verdict']}. {summary['reason']}",
        *summary.get("findings", ()),
    ]


def describe(summary: Mapping[str, Any]) -> str:
    parts = (
        map(wrapped, opening(summary)),
        columns(table(summary), {1, 2}, 0),
        map(wrapped, conclusion(summary)),
    )
    return "\n\n".join("\n".join(line for lines in part for line in lines) for part in parts)
