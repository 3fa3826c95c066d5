"""`gradrace race`."""

import json
from typing import Annotated, Any

import typer

import gradrace


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


Text = str | None


def race_command(
    context: typer.Context,
    problem: Annotated[
        str, typer.Argument(help="A formula, a data file, or a name from `gradrace list`.")
    ],
    optimizer: Annotated[
        list[str] | None,
        option(
            "NAME[:key=value...]", "Repeatable. Default: the usual eleven; `all` adds the rest."
        ),
    ] = None,
    lr: Annotated[
        list[str] | None, option("A[,B...]", "Learning rates. Default: a grid for each optimizer.")
    ] = None,
    steps: Annotated[
        Text, option("N", "The budget in steps. Default for a formula: 10000.")
    ] = None,
    epochs: Annotated[Text, option("N", "The budget in passes over the data.")] = None,
    batch_size: Annotated[Text, option("N|full", "For all but gd and sgd. Default: 32.")] = None,
    schedule: Annotated[
        Text, option("NAME[:key=value...]", "Such as cosine:warmup=100. Default: constant.")
    ] = None,
    rank_by: Annotated[
        Text, option("MEASURE", "loss (default), validation-loss or accuracy.")
    ] = None,
    seed: Annotated[int, option("N", "For shuffles, noise and held-out rows. Default: 0.")] = 0,
    seeds: Annotated[int, option("N", "Repeat each stochastic run and rank by the median.")] = 1,
    start: Annotated[Text, option("A,B|x=A,y=B", "Where a formula starts.")] = None,
    noise: Annotated[float | None, option("SIGMA", "Noise on a formula's gradient.")] = None,
    target: Annotated[Text, option("COLUMN", "A name, or a position. Default: the last.")] = None,
    drop: Annotated[list[str] | None, option("A,B", "Columns to leave out.")] = None,
    encoding: Annotated[Text, option("NAME", "The file's encoding, such as gbk.")] = None,
    delimiter: Annotated[Text, option("CHARACTER", "Between columns; also tab or space.")] = None,
    decimal: Annotated[Text, option("MARK", "The decimal mark: . or ,")] = None,
    header: Annotated[Text, option("N|none", "The line that holds the column names.")] = None,
    task: Annotated[Text, option("TASK", "regression or classification.")] = None,
    loss: Annotated[Text, option("NAME", "squared, logistic or softmax.")] = None,
    l2: Annotated[
        float | None, option("X", "L2 penalty. Default: 1e-4 for classes, else 0.")
    ] = None,
    validation: Annotated[Text, option("FRACTION|FILE", "Rows to hold out. Default: 0.")] = None,
    no_scale: Annotated[bool, option("", "Train on the data as it is.", "--no-scale")] = False,
    report: Annotated[
        list[str] | None, option("FILE", "Repeatable: .html, .png, .svg, .pdf or .gif.")
    ] = None,
    view: Annotated[Text, option("NAME", "paths, surface, loss, rates or step.")] = None,
    xlim: Annotated[Text, option("LOW,HIGH", "The picture's horizontal range.")] = None,
    ylim: Annotated[Text, option("LOW,HIGH", "The picture's vertical range.")] = None,
    axes: Annotated[Text, option("A,B", "The two parameters that a map shows.")] = None,
    title: Annotated[Text, option("TEXT", "The picture's title.")] = None,
    as_json: Annotated[bool, option("", "Print one JSON document.", "--json")] = False,
) -> None:
    """Race optimizers and learning rates on a formula or a table."""
    options = {**context.params, "scale": not no_scale, "optimizer": optimizer or None}
    options |= {"lr": ",".join(lr) if lr else None, "drop": ",".join(drop) if drop else None}
    del options["no_scale"], options["as_json"]
    race = gradrace.race(**options)
    print(json.dumps(race.to_dict(), allow_nan=False) if as_json else race)
