"""`gradrace fit` and `gradrace predict`."""

import codecs
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

import gradrace
from gradrace.base.errors import InputError
from gradrace.base.files import check_output, replacing, would_be_read
from gradrace.cli import options as o
from gradrace.cli.options import Text, Texts, option


def fit_command(
    context: typer.Context,
    data: Annotated[str, typer.Argument(help="A data file, - for standard input, or a built-in.")],
    output: Annotated[Text, option("FILE", "Where to save the model.", "--output", "-o")] = None,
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
    l2: Annotated[
        Text, option("auto|X[,Y...]", "L2 penalty. Default: chosen by cross-validation.")
    ] = None,
    l1: Annotated[Text, option("auto|X[,Y...]", "L1 penalty, which leaves columns out.")] = None,
    no_intercept: Annotated[
        bool, option("", "Fit without an intercept.", "--no-intercept")
    ] = False,
    hidden: o.Hidden = None,
    class_weight: o.ClassWeight = None,
    log_target: o.LogTarget = False,
    no_scale: o.NoScale = False,
    validation: Annotated[
        Text, option("FRACTION|FILE", "Rows to score on. Default: 0.2, or folds.")
    ] = None,
    cv: Annotated[Text, option("N", "Score by cross-validation in N folds.")] = None,
    group: Annotated[Text, option("COLUMN", "Rows that must be held out together.")] = None,
    time: Annotated[Text, option("COLUMN", "Hold out the latest rows.")] = None,
    optimizer: Annotated[
        Texts, option("NAME[:key=value...]", "Train by this optimizer alone.")
    ] = None,
    lr: o.Lr = None,
    steps: o.Steps = None,
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    schedule: o.Schedule = None,
    seed: o.Seed = 0,
    rank_by: o.RankBy = None,
    checkpoint: o.Checkpoint = None,
    memory: o.Memory = None,
    scheduler: o.Scheduler = None,
    report: Annotated[Texts, option("FILE", "Repeatable: .html, .png, .svg or .pdf.")] = None,
    title: o.Title = None,
    as_json: o.Json = False,
) -> None:
    """Fit a model to a table, with no scaling, tuning or clean-up."""
    path = _output(output, data, validation)
    for flag, names in (("--report", report or ()), ("--checkpoint", filter(None, [checkpoint]))):
        if path and path.resolve() in [Path(name).expanduser().resolve() for name in names]:
            raise InputError(f"-o and {flag} both name {path}.")
    model = gradrace.fit(**o.keywords(context))
    if path:
        model.save(path)
    if as_json:
        print(json.dumps(model.to_dict(), allow_nan=False))
    else:
        from gradrace.base.terminal import printable

        print(
            model, printable(f"Saved as {path}" if path else "Add -o FILE to save it."), sep="\n\n"
        )


def predict_command(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A model file from `gradrace fit`.")],
    data: Annotated[str, typer.Argument(help="A data file, or - for standard input.")],
    output: Annotated[
        Text,
        option(
            "FILE",
            ".csv, .xlsx, .parquet or .jsonl. Default: CSV on standard output.",
            "--output",
            "-o",
        ),
    ] = None,
    keep: Annotated[Texts, option("A,B", "Input columns to copy to the output.")] = None,
    interval: Annotated[Text, option("0.9", "Add low and high, to cover this share.")] = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    decimal: o.Decimal = None,
    header: o.Header = None,
    sheet: o.Sheet = None,
    missing: o.Missing = None,
    date_order: o.DateOrder = None,
    memory: o.Memory = None,
) -> None:
    """Predict for each row of a table."""
    from gradrace.base.spill import explained
    from gradrace.tables.formats.writing import ending_of, write_frames

    path, options = _output(output, model, data), o.keywords(context)
    ending = ending_of(path)
    frames = gradrace.load(options.pop("model")).predict_frames(**options)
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


def _output(name: str | None, *inputs: str | None) -> Path | None:
    if name is None:
        return None
    check_output(path := Path(name).expanduser(), inputs)
    if would_be_read(path, inputs):
        raise InputError(f"{name} would be read as data next time. Put it elsewhere.")
    return path
