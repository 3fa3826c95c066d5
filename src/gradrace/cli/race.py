"""`gradrace race`."""

import json
from typing import Annotated

import typer

import gradrace
from gradrace.cli import options as o
from gradrace.cli.options import Text, Texts, option


def race_command(
    context: typer.Context,
    problem: Annotated[
        str, typer.Argument(help="A formula, a data file, or a name from `gradrace list`.")
    ],
    optimizer: Annotated[
        Texts,
        option(
            "NAME[:key=value...]", "Repeatable. Default: the usual eleven; `all` adds the rest."
        ),
    ] = None,
    lr: o.Lr = None,
    steps: o.Steps = None,
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    schedule: o.Schedule = None,
    seed: o.Seed = 0,
    seeds: Annotated[int, option("N", "Repeat each stochastic run and rank by the median.")] = 1,
    rank_by: o.RankBy = None,
    start: Annotated[Text, option("A,B|x=A,y=B", "Where a formula starts.")] = None,
    noise: Annotated[float | None, option("SIGMA", "Noise on a formula's gradient.")] = None,
    target: o.Target = None,
    drop: o.Drop = None,
    categorical: o.Categorical = None,
    text: o.TextColumns = None,
    weight: o.Weight = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    decimal: o.Decimal = None,
    header: o.Header = None,
    sheet: o.Sheet = None,
    missing: o.Missing = None,
    date_order: o.DateOrder = None,
    task: o.Task = None,
    loss: o.Loss = None,
    l2: o.L2 = None,
    l1: o.L1 = None,
    hidden: o.Hidden = None,
    class_weight: o.ClassWeight = None,
    log_target: o.LogTarget = False,
    no_scale: o.NoScale = False,
    validation: Annotated[
        Text, option("FRACTION|FILE", "Rows to hold out. Default: 0, or 0.2 for a network.")
    ] = None,
    checkpoint: o.Checkpoint = None,
    memory: o.Memory = None,
    scheduler: o.Scheduler = None,
    report: Annotated[Texts, option("FILE", "Repeatable: .html, .png, .svg, .pdf or .gif.")] = None,
    view: Annotated[Text, option("NAME", "paths, surface, loss, rates, step or frequency.")] = None,
    xlim: Annotated[Text, option("LOW,HIGH", "The picture's horizontal range.")] = None,
    ylim: Annotated[Text, option("LOW,HIGH", "The picture's vertical range.")] = None,
    axes: Annotated[Text, option("A,B", "The two parameters that a map shows.")] = None,
    title: o.Title = None,
    as_json: o.Json = False,
) -> None:
    """Race optimizers and learning rates on a formula or a table."""
    race = gradrace.race(**o.keywords(context))
    print(json.dumps(race.to_dict(), allow_nan=False) if as_json else race)
