"""`gradrace list`."""

import json
from typing import Annotated, Any

import typer


def list_command(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Show the optimizers, schedules, losses and built-in problems."""
    from gradrace.base.terminal import WIDTH, wrapped

    sections = _sections()
    if as_json:
        print(json.dumps(sections))
        return
    for title, entries in sections.items():
        print(title.capitalize())
        indent = " " * (max(map(len, entries)) + 4)
        for name, entry in entries.items():
            settings = [f"{key}={_typed(v)}" for key, v in entry.get("settings", {}).items()]
            about = wrapped(entry["about"], "", WIDTH - len(indent))
            details = wrapped(" ".join(settings), "", WIDTH - len(indent)) if settings else []
            print(f"  {name:{len(indent) - 2}}" + f"\n{indent}".join([*about, *details]))
        print()
    print("Every optimizer also takes lr, weight_decay, decoupled, clip, schedule, warmup,")
    print("batch_size and label, as in --optimizer adam:beta1=0.8:clip=1")
    print("In a race, each value may be a list: --optimizer momentum:gamma=0.5,0.9,0.99")


def _typed(value: object) -> str:
    from gradrace.base.wording import number

    return number(value, 4) if isinstance(value, float) else str(value).lower()


def _sections() -> dict[str, dict[str, dict[str, Any]]]:
    from gradrace.engine.solvers import SOLVERS
    from gradrace.problems.catalog import FORMULAS, TABLES
    from gradrace.problems.losses import LOSSES
    from gradrace.rules.catalog import RULES
    from gradrace.rules.rule import Rule
    from gradrace.rules.schedules import SCHEDULES, Schedule

    def about(kind: Any) -> str:
        return str(kind.__doc__ or "").partition("\n")[0].rstrip(".")

    def entry(kind: Any, base: Any) -> dict[str, Any]:
        shared = base.defaults().items()
        settings = dict(item for item in kind.defaults().items() if item not in shared)
        return {"about": about(kind), "settings": settings}

    return {
        "optimizers": {name: entry(rule, Rule) for name, rule in RULES.items()},
        "yardsticks": {name: {"about": about(s), "settings": {}} for name, s in SOLVERS.items()},
        "schedules": {name: entry(schedule, Schedule) for name, schedule in SCHEDULES.items()},
        "losses": {name: {"about": loss.about, "task": loss.task} for name, loss in LOSSES.items()},
        "formulas": {name: formula._asdict() for name, formula in FORMULAS.items()},
        "tables": {name: {"about": t.about, "task": t.task} for name, t in TABLES.items()},
    }
