"""The commands. Their options come from the declarations."""

import codecs
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

import gradrace
from gradrace.base.errors import InputError
from gradrace.base.files import output_path, replacing
from gradrace.base.language import speaking
from gradrace.base.language_choice import chosen_language
from gradrace.base.messages import say
from gradrace.base.wording import WIDTH, number, printable, wrapped
from gradrace.options import DECLARED, Options, flag_of, options_of

Command = Callable[..., None]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def _output_option(text: str) -> Any:
    return typer.Option("--output", "-o", metavar="FILE", help=text, show_default=False)


def _with_options(verb: str) -> Callable[[Command], Command]:
    """Returns a decorator that gives a command a flag for each of its declared options.

    Typer reads the flags from a signature, so it writes one.
    """
    declared = {name: each for name, each in options_of(verb).items() if each.metavar is not None}

    def decorate(command: Command) -> Command:
        def run(**given: Any) -> None:
            for name, each in declared.items():
                if isinstance(each.default, bool):
                    # A switch that is set turns its option away from the default.
                    given[name] = given[name] != each.default
                elif each.repeats == "joined" and given[name]:
                    given[name] = ",".join(given[name])
            with speaking(chosen_language(given["lang"])):
                command(**given)

        *parameters, _ = signature(command).parameters.values()
        for name, each in declared.items():
            is_switch, flag = isinstance(each.default, bool), flag_of(name)
            option = typer.Option(flag, metavar=each.metavar, help=each.help, show_default=False)
            text: Any = list[str] | None if each.repeats else str | None
            kind = bool if is_switch else text
            parameter = Parameter(name, Parameter.KEYWORD_ONLY, annotation=Annotated[kind, option])
            parameters.append(parameter.replace(default=False if is_switch else None))
        run.__doc__ = command.__doc__
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        vars(run)["__signature__"] = Signature(parameters)
        return run

    return decorate


@_with_options("race")
def race_command(
    problem: Annotated[
        str, typer.Argument(help="A formula, a data file, or a name from `gradrace list`.")
    ],
    as_json: Json = False,
    **options: Any,
) -> None:
    """Race optimizers and learning rates on a formula or a table."""
    race = gradrace.race(problem, **options)
    print(json.dumps(race.to_dict(), allow_nan=False) if as_json else race)


@_with_options("fit")
def fit_command(
    data: Annotated[str, typer.Argument(help="A data file, - for standard input, or a built-in.")],
    output: Annotated[
        str | None, _output_option("Where to save the model. A name in .onnx exports it.")
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Fit a model to a table, with no scaling, tuning or clean-up."""
    from gradrace.api.fit import fit_with
    from gradrace.export.onnx_model import is_onnx, require_onnx

    path = None if output is None else output_path(output, [data, options["validation"]])
    for flag, names in (("--report", options["report"]), ("--checkpoint", [options["checkpoint"]])):
        others = [Path(name).expanduser().resolve() for name in names or () if name]
        if path and path.resolve() in others:
            raise InputError("-o and {flag} both name {path}.", flag=flag, path=path)
    if for_onnx := bool(path and is_onnx(path)):
        require_onnx()
    model = fit_with(data, Options.of("fit", options), for_onnx)
    if path:
        model.save(path)
    if as_json:
        print(json.dumps(model.to_dict(), allow_nan=False))
    else:
        saved = say("Saved as {path}", path=path) if path else say("Add -o FILE to save it.")
        print(model, printable(saved), sep="\n\n")


@_with_options("predict")
def predict_command(
    model: Annotated[str, typer.Argument(help="A model file from `gradrace fit`.")],
    data: Annotated[str, typer.Argument(help="A data file, or - for standard input.")],
    output: Annotated[
        str | None,
        _output_option(".csv, .xlsx, .parquet or .jsonl. Default: CSV on standard output."),
    ] = None,
    **options: Any,
) -> None:
    """Predict for each row of a table."""
    from gradrace.base.spill import explained
    from gradrace.tables.formats.writing import ending_of, write_frames

    path = None if output is None else output_path(output, [model, data])
    ending = ending_of(path)
    frames = gradrace.load(model).predict_frames(data, **options)
    # Nothing is written until every row has its answer.
    with explained(), tempfile.TemporaryFile() as rows:
        needs_mark = write_frames(frames, rows, ending)
        rows.seek(0)
        if not path:
            shutil.copyfileobj(rows, sys.stdout.buffer)
            return
        with replacing(path) as draft, draft.open("wb") as file:
            file.write(codecs.BOM_UTF8 if needs_mark else b"")
            shutil.copyfileobj(rows, file)


def export_command(
    model: Annotated[str, typer.Argument(help="A model file from `gradrace fit`.")],
    output: Annotated[str, _output_option("The .onnx file to write.")],
) -> None:
    """Write a model as ONNX, which other programs can run on the raw columns."""
    gradrace.load(model).export(path := output_path(output, [model]))
    print(printable(say("Saved as {path}", path=path)))


def play_command(
    problem: Annotated[
        str, typer.Argument(help="A formula, a small data file, or a name from `gradrace list`.")
    ] = "rosenbrock",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page.")] = True,
    lang: Annotated[str | None, typer.Option(metavar="en|zh", help=DECLARED["lang"].help)] = None,
) -> None:
    """Try the optimizers in a live page, on your own formula or table."""
    import signal

    from gradrace.play.server import serve

    # Being told to stop then cleans up, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with speaking(chosen_language(lang)):
        serve(problem, port, browser)


def lesson_command(
    output: Annotated[str, _output_option("The page. Default: lesson.html.")] = "lesson.html",
    lang: Annotated[
        str | None, typer.Option(metavar="en|zh", help="The language that it opens in.")
    ] = None,
) -> None:
    """Write a lesson on gradient descent as one offline page, in English and Chinese."""
    from gradrace.lesson.page import page
    from gradrace.report.output import save_page

    with speaking(chosen_language(lang)):
        path = output_path(output, [])
        if path.suffix.lower() not in (".html", ".htm"):
            raise InputError("the lesson is a web page, so {path} must end in .html.", path=path)
        save_page(page(), path)
        print(printable(say("Saved as {path}", path=path)))


def list_command(as_json: Json = False) -> None:
    """Show the optimizers, schedules, losses and built-in problems."""

    def typed(value: object) -> str:
        return number(value, 4) if isinstance(value, float) else str(value).lower()

    sections = _sections()
    if as_json:
        print(json.dumps(sections))
        return
    for title, entries in sections.items():
        print(title.capitalize())
        indent = " " * (max(map(len, entries)) + 4)
        for name, entry in entries.items():
            settings = [f"{key}={typed(v)}" for key, v in entry.get("settings", {}).items()]
            about = wrapped(entry["about"], "", WIDTH - len(indent))
            details = wrapped(" ".join(settings), "", WIDTH - len(indent)) if settings else []
            print(f"  {name:{len(indent) - 2}}" + f"\n{indent}".join([*about, *details]))
        print()
    print(
        say(
            "Every optimizer also takes lr, weight_decay, decoupled, clip, schedule, warmup,\n"
            "batch_size and label, as in --optimizer adam:beta1=0.8:clip=1\n"
            "In a race, each value may be a list: --optimizer momentum:gamma=0.5,0.9,0.99"
        )
    )


def _sections() -> dict[str, dict[str, dict[str, Any]]]:
    """Returns what `gradrace list` shows, by section and by name."""
    from gradrace.losses.catalog import all_losses
    from gradrace.problems.catalog import FORMULAS, TABLES
    from gradrace.rules.catalog import RULES
    from gradrace.rules.rule import Rule
    from gradrace.rules.schedules import SCHEDULES, Schedule
    from gradrace.solvers.yardsticks import SOLVERS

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
        "losses": {
            name: {"about": about(loss), "task": loss.link.task}
            for name, loss in all_losses().items()
        },
        "formulas": {name: formula._asdict() for name, formula in FORMULAS.items()},
        "tables": {name: {"about": t.about, "task": t.task} for name, t in TABLES.items()},
    }
