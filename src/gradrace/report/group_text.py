"""Sums up the fits of `--by` in JSON values, and describes that summary in words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from rich.cells import cell_len

from gradrace.base.messages import say
from gradrace.base.wording import number, printable, strict, wrapped
from gradrace.facts import groups as facts
from gradrace.facts.fact import Fact, sentences
from gradrace.fitting.estimates import chi_squared
from gradrace.fitting.separate_fits import SeparateFits
from gradrace.fitting.unused_columns import on_unused_columns
from gradrace.notation.groups import of_level
from gradrace.report import curve_text
from gradrace.report.problem_text import objective
from gradrace.report.race_text import verdict_line, verdict_word

# Of a single fit's summary: the keys that all groups share, those with a value for each parameter,
# those that list parameters, and those that `groups` keeps for each level.
_COMMON = "task", "classes", "formula", "target", "columns", "time_scales", "profile"
_BY_PARAMETER = "params", "errors", "intervals"
_LISTS = "derived", "undetermined", "runaway", "on_bound"
_OWN = (
    *("rows", "verdict", "reason", "findings", "rss", "noise", "degrees_of_freedom", "score"),
    *("objective", "chi2", "reduced_chi2", "chi2_p", "starts", "agreeing_starts", "rival"),
)
_MOST_FINDINGS = 12


def summarise(fits: SeparateFits, notes: Sequence[str]) -> dict[str, Any]:
    """Returns the summary of all groups. Parameters are named as A[first]."""
    each = {level: curve_text.summarise(group, ()) for level, group in fits.groups.items()}
    first = next(iter(each.values()))
    groups = {level: _of_group(fits, level, each.get(level)) for level in fits.levels}
    summary = {key: first[key] for key in _COMMON if key in first}
    summary |= {"by": fits.column, "objective": {"loss": first["objective"]["loss"]}}
    for key in _BY_PARAMETER:
        summary[key] = {
            of_level(name, level): each[level][key][name] if level in each else None
            for name in first[key]
            for level in fits.levels
        }
    for key in _LISTS:
        summary[key] = [of_level(name, level) for level, one in each.items() for name in one[key]]
    summary["covariance"] = {
        of_level(name, level): _for_level(row, level)
        for level, one in each.items()
        for name, row in one["covariance"].items()
    }
    if "dates" in first:
        dates = (_for_level(one["dates"], level) for level, one in each.items())
        summary["dates"] = {name: date for one in dates for name, date in one.items()}
    unused = on_unused_columns(list(fits.groups.values()), fits.rows.unused(), fits.places)
    checked = sum(group["verdict"] == "minimum" for group in groups.values())
    reason: Fact = facts.SomeGroupsAtAMinimum(groups=len(groups), checked=checked)
    if checked == len(groups):
        reason = facts.EveryGroupAtAMinimum(groups=checked)
    return (
        summary
        | _totals(fits, first)
        | {
            "groups": groups,
            "notes": list(notes),
            "verdict": "minimum" if checked == len(groups) else "undecided",
            "reason": str(reason),
            "findings": sentences([*unused, *_findings(groups)]),
        }
    )


def _for_level(values: Mapping[str, Any], level: str) -> dict[str, Any]:
    return {of_level(name, level): value for name, value in values.items()}


def _of_group(fits: SeparateFits, level: str, summary: Mapping[str, Any] | None) -> dict[str, Any]:
    if summary:
        return {key: summary[key] for key in _OWN if key in summary}
    reason = str(fits.failures[level])
    return {
        "rows": len(fits.members[level]),
        "verdict": "failed",
        "reason": reason,
        "findings": [],
        "rss": None,
    }


def _totals(fits: SeparateFits, first: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the figures of all fitted groups together."""
    groups = fits.groups.values()
    rss, freedom = sum(one.solution.rss for one in groups), sum(one.freedom for one in groups)
    targets = np.concatenate([one.sample.targets for one in groups])
    weights = np.concatenate([one.sample.row_weights for one in groups])
    total = float(weights @ (targets - np.average(targets, weights=weights)) ** 2)
    score = {"rows": len(targets), "rmse": float(rss / weights.sum()) ** 0.5}
    totals = {
        "rows": len(fits.rows.targets),
        "rss": rss,
        "degrees_of_freedom": freedom,
        "score": first["score"] | score | {"r2": 1 - rss / total if total else None},
        **(chi_squared(rss, freedom) if "chi2" in first else {}),
    }
    return dict(strict(totals))


def _findings(groups: Mapping[str, Mapping[str, Any]]) -> Iterator[Fact]:
    """Yields each finding once, with all its levels. The reasons of verdicts come first."""
    levels_of: dict[str, list[str]] = {}
    for level, group in groups.items():
        if group["verdict"] != "minimum":
            levels_of.setdefault(group["reason"], []).append(level)
    for level, group in groups.items():
        for finding in group["findings"]:
            levels_of.setdefault(finding, []).append(level)
    for finding, levels in list(levels_of.items())[:_MOST_FINDINGS]:
        if len(levels) == len(groups):
            yield facts.AboutEveryGroup(finding=finding)
        else:
            yield facts.AboutGroups(levels=levels, finding=finding)
    if len(levels_of) > _MOST_FINDINGS:
        yield facts.MoreAboutGroups(count=len(levels_of) - _MOST_FINDINGS)


def _names(summary: Mapping[str, Any]) -> list[str]:
    """Returns the parameters and the derived quantities of one group."""
    return list(dict.fromkeys(name.partition("[")[0] for name in summary["params"]))


def opening(summary: Mapping[str, Any]) -> list[str]:
    """Returns the paragraphs that say what was fitted."""
    described = say(
        "Fitted to each of the {count:,} levels of {column:quoted} alone. Columns: {columns:list}. "
        "{details:list}.",
        count=len(summary["groups"]),
        column=summary["by"],
        columns=[summary["target"], *summary["columns"]],
        details=[curve_text.counted_rows(summary), *objective(summary["objective"])],
    )
    return [summary["formula"], described, *summary["notes"]]


def table(summary: Mapping[str, Any]) -> list[list[str]]:
    """Returns a heading, and a row for each level."""
    names, has_chi2 = _names(summary), "chi2" in summary
    rows = [[summary["by"], say("rows"), *names, "χ²" if has_chi2 else "R²", say("verdict")]]
    for level, group in summary["groups"].items():
        cells = [_estimate(summary, of_level(name, level)) for name in names]
        figure = group.get("chi2") if has_chi2 else group.get("score", {}).get("r2")
        shown = "-" if figure is None else number(figure, 4)
        rows.append([level, f"{group['rows']:,}", *cells, shown, verdict_word(group["verdict"])])
    return rows


def _estimate(summary: Mapping[str, Any], name: str) -> str:
    """Returns a value with its standard error or, after --profile, with its interval."""
    value, error, ends = (summary[key][name] for key in _BY_PARAMETER)
    if value is None:
        return "-"
    # Enough digits to show the error beside a large value.
    digits = int(np.clip(2 + np.log10(abs(value) / error), 3, 15)) if error and value else 4
    shown = summary.get("dates", {}).get(name) or number(value, digits)
    if summary.get("profile") and ends:
        low, high = (say("open") if end is None else number(end, digits) for end in ends)
        return say("{value} ({low} to {high})", value=shown, low=low, high=high)
    return shown if error is None else f"{shown} ± {number(error, 2)}"


def conclusion(summary: Mapping[str, Any]) -> list[str]:
    """Returns the paragraphs on how to read the table, with the verdict and the findings."""
    key = (
        "Each value has its {level:.0%} profile interval. The residual sums add up to "
        "{rss:7 digits}."
        if summary.get("profile")
        else "Each value has its standard error. The residual sums add up to {rss:7 digits}."
    )
    verdict = verdict_line(summary["verdict"], summary["reason"])
    return [say(key, level=curve_text.LEVEL, rss=summary["rss"]), verdict, *summary["findings"]]


def describe(summary: Mapping[str, Any]) -> str:
    """Returns the fits as text for a terminal. A level keeps one line, however wide."""
    rows = [[printable(cell) for cell in row] for row in table(summary)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = (
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        for row in rows
    )
    parts = (
        [line for text in opening(summary) for line in wrapped(text)],
        ["  ".join(row).rstrip() for row in padded],
        [line for text in conclusion(summary) for line in wrapped(text)],
    )
    return "\n\n".join(map("\n".join, parts))
