"""A race in words and a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from gradrace.api.layout import columns, counted, number, wrapped

if TYPE_CHECKING:
    from gradrace.api.result import Place, Race
    from gradrace.api.run import Run

_MOST_VALUES_SHOWN = 16
_LONGEST_FORMULA_SHOWN = 600
_MEASURE_HEADINGS = {"loss": "loss", "validation-loss": "val. loss", "accuracy": "accuracy"}


def describe(race: Race) -> str:
    about = _formula if race.problem["kind"] == "formula" else _data
    opening = [*about(race.problem), _effort(race), *race.notes]
    closing = [_ranking_rule(race), *_conclusion(race)]
    parts = [_paragraphs(opening), _table(race), _paragraphs(closing)]
    return "\n\n".join("\n".join(lines) for lines in parts)


def _paragraphs(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in wrapped(text)]


def _listed(names: list[str], values: Iterable[float] | None = None) -> str:
    items = names
    if values is not None:
        items = [f"{name} = {number(value)}" for name, value in zip(names, values, strict=True)]
    shown = [item.replace(" ", "\N{NO-BREAK SPACE}") for item in items[:_MOST_VALUES_SHOWN]]
    return ", ".join(shown) + (", ..." if items[_MOST_VALUES_SHOWN:] else "")


def _formula(problem: dict[str, Any]) -> list[str]:
    text, names = problem["formula"], problem["variables"]
    if len(text) > _LONGEST_FORMULA_SHOWN:
        text = f"{text[:_LONGEST_FORMULA_SHOWN]} ..."
    lines = [f"f({_listed(names)}) = {text}", f"Start: {_listed(names, problem['start'])}"]
    if problem["noise"]:
        lines.append(f"Gradients carry noise of size {number(problem['noise'])}; gd's is exact.")
    return lines


def _data(problem: dict[str, Any]) -> list[str]:
    classes, held_out = problem["classes"], problem["validation_rows"]
    task = f"Classification ({len(classes)} classes)" if classes else "Regression"
    size = f"{counted(problem['rows'], 'rows')}, {counted(problem['features'], 'features')}"
    penalty = f", l2 = {number(problem['l2'])}" if problem["l2"] else ""
    return [
        f"{task} of {problem['target']}: {size}, {problem['loss']} loss{penalty}."
        + (f" {held_out:,} more rows are held out." if held_out else ""),
        "Rates act on scaled data (--no-scale turns that off); results are in your units."
        if problem["scaled"]
        else "The data is not scaled.",
    ]


def _effort(race: Race) -> str:
    ((unit, amount),) = race.budget.items()
    rates = set(Counter(label for label, _ in {(run.label, run.lr) for run in race.runs}).values())
    each = f" at {counted(rates.pop(), 'rates')}" if len(rates) == 1 else ""
    seeds = len({run.seed for run in race.runs})
    batches = {run.batch_size for run in race.runs if run.optimizer not in ("gd", "sgd")} - {None}
    diverged = sum(run.verdict == "diverged" for run in race.runs)
    return (
        f"{counted(len(race.ranking), 'optimizers')}{each}, {counted(amount, unit)} a run"
        + (f", batches of {batches.pop():,}" if len(batches) == 1 else "")
        + (f", {seeds} seeds" if seeds > 1 else "")
        + f"; {diverged:,} of {counted(len(race.runs), 'runs')} diverged."
    )


def _table(race: Race) -> list[str]:
    measures = list(dict.fromkeys(["loss", race.rank_by]))
    heading = ["#", "optimizer", "best lr", "rates that work"]
    heading += [*(_MEASURE_HEADINGS[m] for m in measures), *race.budget, "verdict"]
    rows = [_row(rank, place, measures) for rank, place in enumerate(race.ranking, 1)]
    return columns([heading, *rows], right={0, 2, *range(4, len(heading) - 1)}, flexible=1)


def _row(rank: int, place: Place, measures: list[str]) -> list[str]:
    if not (run := place.run):
        return ["-", place.label, "-", "none", *("-" for _ in measures), "-", "diverged"]
    rates = dict.fromkeys(number(rate, 2) for rate in place.working_rates or ())
    return [
        "=" if place.tied else str(rank),
        place.label,
        number(run.lr, 3),
        " to ".join(rates) or "none",
        *(number(getattr(run, measure.replace("-", "_"))) for measure in measures),
        f"{place.work:,}",
        run.verdict,
    ]


def _ranking_rule(race: Race) -> str:
    (unit,) = race.budget
    if race.rank_by == "loss":
        rule = f"Ranked by loss, and equal losses by the {unit} they took."
    else:
        rows = "held-out" if race.problem["validation_rows"] else "training"
        rule = f"Ranked by {race.rank_by.removeprefix('validation-')} on the {rows} rows."
    if len({run.seed for run in race.runs}) > 1:
        rule += " Each line is the median seed; = marks a tie with the winner, within the noise."
    return rule


def _conclusion(race: Race) -> list[str]:
    if not (winner := race.winner):
        return ["Every run diverged. Try a smaller --lr, or leave it out to have one found."]
    result = f"Winner: {winner.label} at lr {number(winner.lr)}, loss {number(winner.loss, 7)}."
    return [result, *_parameters(race.problem, winner)]


def _parameters(problem: dict[str, Any], run: Run) -> list[str]:
    if problem["kind"] == "formula":
        return [f"It ends at {_listed(problem['variables'], run.params)}."]
    if run.params.ndim > 1 or len(run.params) > _MOST_VALUES_SHOWN:
        return []
    positive = f" for class {problem['classes'][1]}" if problem["classes"] else ""
    return [f"Coefficients{positive}: {_listed([*problem['columns'], 'intercept'], run.params)}."]
