"""A race in words."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gradrace.base.wording import MOST_LISTED, counted, listed, number
from gradrace.diagnosis.conditioning import POOR_CONDITION

if TYPE_CHECKING:
    from gradrace.api.advice import Advice
    from gradrace.api.result import Race
    from gradrace.api.run import Run

_LONGEST_FORMULA_SHOWN = 600
_MOST_POINTS_SHOWN = 4
_RAISED = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
_PLURALS = {"minimum": "minima", "maximum": "maxima", "saddle": "saddles"}


def headline(race: Race) -> str:
    problem = race.problem
    if problem["kind"] == "data":
        task = "Classification" if problem["classes"] else "Regression"
        return f"{task} of {problem['target']}, {counted(problem['rows'], 'rows')}"
    if problem["kind"] in ("function", "torch"):
        return str(problem["name"])
    text = re.sub(r"\^(\d+)(?![\d.e])", lambda m: m[1].translate(_RAISED), problem["formula"][:200])
    text = re.sub(r"(?<=\d)\*(?=[^\W\de]|\()", "", text).replace("*", "·").replace(" - ", " − ")
    return f"f({listed(problem['variables'])}) = {text}{' …' * (len(problem['formula']) > 200)}"


def opening(race: Race) -> list[str]:
    about = {"data": _data, "torch": _torch}.get(race.problem["kind"], _function)
    errors = [
        f"{label} failed with {type(e).__name__}: {e}"[:400] for label, e in race.failed.items()
    ]
    return [*about(race.problem), _effort(race), *race.notes, *errors]


def findings(race: Race) -> list[str]:
    """What is true of the problem, whichever optimizer runs on it."""
    problem = race.problem
    if problem["kind"] == "data" and not problem.get("network"):
        return _optimum(problem)
    if problem["kind"] != "formula":
        return []
    convex = {True: "f is convex. ", False: "f is not convex. ", None: ""}[problem["convex"]]
    return [convex + _critical_points(problem["critical_points"])]


def conclusion(race: Race) -> list[str]:
    if race.problem.get("unbounded"):
        lines = ["No winner: f falls without limit, so a lower loss is only a faster fall."]
        runs = [place.run for place in race.ranking if place.run]
        resting = [run for run in runs if run.verdict in ("minimum", "saddle")]
        return lines + [f"{run.label} stopped on the way. {run.reason}" for run in resting[:1]]
    if not (winner := race.winner):
        gentlest = min(race.runs, key=lambda run: run.lr)
        return [f"Every run diverged, even {_named(gentlest)}. {gentlest.reason}"]
    return [
        f"Winner: {_named(winner)}, {_showing(race, winner)}.",
        f"Verdict: {winner.verdict}. {winner.reason}",
        *_luck(race),
        *_parameters(race.problem, winner),
    ]


def advice(given: Advice) -> str:
    outcome = "the minimum" if given.verdict == "minimum" else "closer, though not the minimum"
    changes = " and ".join(given.changes)
    return f"Advice: {changes}. This was tried, and reached {number(given.loss, 7)}, {outcome}:"


def _showing(race: Race, run: Run) -> str:
    if not race.problem.get("network") or race.rank_by == "loss":
        return f"loss {number(run.loss, 7)}"
    value = getattr(run, race.rank_by.replace("-", "_"))
    return f"{race.rank_by.replace('-', ' ')} {number(value, 4)}"


def network(problem: Mapping[str, Any]) -> str:
    sizes = [str(size) for size in problem.get("hidden", ())]
    return f" A network with {' + '.join(sizes)} hidden ReLU units." if sizes else ""


def _torch(problem: dict[str, Any]) -> list[str]:
    size, held_out = counted(problem["parameters"], "parameters"), problem["validation_rows"]
    turns = problem["turns"] and f"Runs took turns, since {problem['turns']}."
    return [
        f"{problem['name']}: {size} on {problem['device']}, {counted(problem['rows'], 'rows')}."
        + (f" {held_out:,} more are held out." if held_out else ""),
        turns or "Runs trained side by side.",
        f"The training loss is always taken on the same {problem['loss_rows']:,} rows.",
    ]


def _named(run: Run) -> str:
    return run.label if run.optimizer == "lbfgs" else f"{run.label} at lr {number(run.lr)}"


def _function(problem: dict[str, Any]) -> list[str]:
    names = problem["variables"]
    start = f"Start: {listed(names, problem['start'])}"
    if problem["kind"] == "function":
        return [f"The Python function {problem['name']}; gradient: {problem['gradient']}.", start]
    text = problem["formula"]
    if len(text) > _LONGEST_FORMULA_SHOWN:
        text = f"{text[:_LONGEST_FORMULA_SHOWN]} ..."
    lines = [f"f({listed(names)}) = {text}", start]
    if problem["noise"]:
        lines.append(f"Gradients carry noise of size {number(problem['noise'])}; gd's is exact.")
    return lines


def objective(problem: dict[str, Any]) -> str:
    settings = [
        f", {key} = {number(problem[key])}"
        for key in ("delta", "q", "l2", "l1")
        if problem.get(key)
    ]
    return f"{problem['loss']} loss{''.join(settings)}"


def _data(problem: dict[str, Any]) -> list[str]:
    classes, held_out = problem["classes"], problem["validation_rows"]
    task = f"Classification ({len(classes)} classes)" if classes else "Regression"
    features = counted(problem["features"], "sparse features" if problem["sparse"] else "features")
    size = f"{counted(problem['rows'], 'rows')}, {features}"
    return [
        f"{task} of {problem['target']}: {size}, {objective(problem)}."
        + network(problem)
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
    fixed = ("gd", "sgd", "newton", "lbfgs")
    batches = {run.batch_size for run in race.runs if run.optimizer not in fixed} - {None}
    diverged = f"; {race.failures:,} of {counted(len(race.runs), 'runs')} diverged"
    diverged += " or failed" if race.failed else ""
    if dropped := race.problem.get("dropped"):
        diverged += f", and {dropped:,} fell behind and stopped early"
    return (
        f"{counted(len(race.ranking), 'optimizers')}{each}, {counted(amount, unit)} a run"
        + (f", batches of {batches.pop():,}" if len(batches) == 1 else "")
        + (f", {seeds} seeds" if seeds > 1 else "")
        + ("; rates are not tuned." if race.problem.get("unbounded") else f"{diverged}.")
    )


def _optimum(problem: dict[str, Any]) -> list[str]:
    optimum, condition = problem["optimum"], problem["condition"]
    known = (
        "" if optimum is None else f"The optimum, solved for directly, is {number(optimum, 7)}. "
    )
    blame = (
        f": steepest along {listed(problem['steep_columns'])}; "
        f"flattest along {listed(problem['flat_columns'])}"
    )
    return [
        f"{known}gd is stable below a rate of {number(problem['stable_lr'], 5)}. The condition "
        f"number is {number(condition, 3)}{blame if condition > POOR_CONDITION else ''}."
    ]


def _critical_points(points: list[dict[str, Any]]) -> str:
    if not points:
        return "No critical point was found in the region visited."
    if len(points) > _MOST_POINTS_SHOWN or len(points[0]["at"]) > _MOST_POINTS_SHOWN:
        counts = Counter(point["kind"] for point in points)
        shown = [f"{n} {_PLURALS.get(kind, kind) if n > 1 else kind}" for kind, n in counts.items()]
        return f"Critical points found in the region visited: {', '.join(shown)}."
    shown = [
        f"{point['kind']} f = {number(point['value'])} at ({', '.join(map(number, point['at']))})"
        for point in points
    ]
    return f"Critical points in the region visited: {'; '.join(shown)}."


def ranking_rule(race: Race) -> list[str]:
    if not race.winner:
        return []
    (unit,) = race.budget
    if race.rank_by == "loss":
        equal = "" if race.problem.get("network") else f", and equal losses by the {unit} they took"
        rule = f"Ranked by loss{equal}."
    elif race.rank_by == "score":
        rule = "Ranked by the score of your function, highest first."
    else:
        rows = "held-out" if race.problem["validation_rows"] else "training"
        rule = f"Ranked by {race.rank_by.removeprefix('validation-')} on the {rows} rows."
    if len({run.seed for run in race.runs}) > 1:
        rule += " Each line is the median seed; = marks a tie with the winner, within the noise."
    elif race.problem.get("network") and any(place.tied for place in race.ranking):
        rule += " = marks a tie with the winner: the gap is as small as the noise of one seed."
    return [rule]


def _luck(race: Race) -> list[str]:
    home = next((group for group in race.groups if group.home), None)
    if not home or home.holds_winner or not (best := home.ranking[0].run):
        return []
    return [
        "It left the minimum below the start, which says more about its rate than about the "
        f"optimizer. Of the runs that stayed, {_named(best)} did best."
    ]


def _parameters(problem: dict[str, Any], run: Run) -> list[str]:
    if problem["kind"] == "torch":
        return [f"Its optimizer: {run.code}"]
    if problem["kind"] != "data":
        place = listed(problem["variables"], run.params)
        return [] if place in run.reason else [f"It ends at {place}."]
    if problem["features"] >= MOST_LISTED or problem.get("hidden") or run.params.ndim > 1:
        return []
    positive = f" for class {problem['classes'][1]}" if problem["classes"] else ""
    return [f"Coefficients{positive}: {listed([*problem['columns'], 'intercept'], run.params)}."]
