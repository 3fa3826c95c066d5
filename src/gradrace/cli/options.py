"""The options that several commands share."""

from typing import Annotated, Any

import typer


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


Text = str | None
Texts = list[str] | None
Number = float | None

Lr = Annotated[Texts, option("A[,B...]", "Learning rates. Default: a grid for each optimizer.")]
Steps = Annotated[Text, option("N", "The budget in steps. Default for a formula: 10000.")]
Epochs = Annotated[Text, option("N", "The budget in passes over the data.")]
BatchSize = Annotated[Text, option("N|full", "For all but gd and sgd. Default: 32.")]
Schedule = Annotated[Text, option("NAME[:key=value...]", "Such as cosine:warmup=100.")]
Seed = Annotated[int, option("N", "For shuffles, noise and held-out rows. Default: 0.")]

Target = Annotated[Text, option("COLUMN", "A name, or a position. Default: the last.")]
Drop = Annotated[Texts, option("A,B", "Columns to leave out.")]
Categorical = Annotated[Texts, option("A,B", "Columns to read as categories.")]
TextColumns = Annotated[Texts, option("A,B", "Columns of free text, to read as words.")]
Weight = Annotated[Text, option("COLUMN", "How much each row counts.")]
Encoding = Annotated[Text, option("NAME", "The file's encoding, such as gbk.")]
Delimiter = Annotated[Text, option("CHARACTER", "Between columns; also tab or space.")]
Decimal = Annotated[Text, option("MARK", "The decimal mark: . or ,")]
Header = Annotated[Text, option("N|none", "The line that holds the column names.")]
Sheet = Annotated[Text, option("NAME|N", "A workbook's sheet. Default: the first with the table.")]
Missing = Annotated[Texts, option("WORD", "Repeatable: a word or number that means no value.")]
DateOrder = Annotated[Text, option("dmy|mdy|ymd", "How to read dates such as 01/02/2024.")]

Task = Annotated[Text, option("TASK", "regression or classification.")]
Loss = Annotated[Text, option("NAME", "From `gradrace list`, such as huber or quantile:q=0.9.")]
L2 = Annotated[Number, option("X", "L2 penalty. Default: 1e-4 for classes, else 0.")]
L1 = Annotated[Number, option("X", "L1 penalty, which sets weights to exactly 0.")]
Hidden = Annotated[Text, option("64,32", "A network with these layers. Default: linear.")]
RankBy = Annotated[Text, option("MEASURE", "loss, validation-loss or accuracy.")]
ClassWeight = Annotated[Text, option("balanced|A=X,B=Y", "How much each class counts.")]
LogTarget = Annotated[bool, option("", "Model the target's logarithm.", "--log-target")]
NoScale = Annotated[bool, option("", "Train on the data as it is.", "--no-scale")]

Checkpoint = Annotated[Text, option("FILE", "Save as it goes; the same command then goes on.")]
Memory = Annotated[Text, option("1GB", "Larger data is streamed. Default: half of the memory.")]
Scheduler = Annotated[Text, option("ADDRESS", "Run on this Dask cluster.")]

Title = Annotated[Text, option("TEXT", "The picture's title.")]
Json = Annotated[bool, option("", "Print one JSON document.", "--json")]


def keywords(context: typer.Context) -> dict[str, Any]:
    """A command's options under the names, and in the forms, that Python takes."""
    given = dict(context.params)
    for key, value in given.items():
        if isinstance(value, list | tuple):
            joined = key in ("lr", "drop", "categorical", "text", "keep")
            given[key] = (",".join(value) if joined else list(value)) or None
    for switch, keyword in (("no_scale", "scale"), ("no_intercept", "fit_intercept")):
        if switch in given:
            given[keyword] = not given.pop(switch)
    return {key: value for key, value in given.items() if key not in ("as_json", "output")}
