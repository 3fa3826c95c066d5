"""The `gradrace` program: its commands, and how it ends, even if its output is closed or full."""

import atexit
import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Annotated, Any

import typer

import gradrace
from gradrace.base.errors import FitError, InputError, cause_of
from gradrace.base.language import language_named, speaking
from gradrace.base.messages import say
from gradrace.base.wording import printable
from gradrace.cli.commands import (
    export_command,
    fit_command,
    lesson_command,
    list_command,
    play_command,
    predict_command,
    race_command,
)
from gradrace.cli.usage import Program, TranslatedCommand

# The program's exit statuses.
BAD_INPUT, UNWRITTEN, NO_MODEL, INTERRUPTED, CLOSED_PIPE = 2, 2, 3, 130, 141
_OBJECTS_BETWEEN_COLLECTIONS = 300_000

app = typer.Typer(
    cls=Program,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("race", cls=TranslatedCommand)(race_command)
app.command("fit", cls=TranslatedCommand)(fit_command)
app.command("predict", cls=TranslatedCommand)(predict_command)
app.command("export", cls=TranslatedCommand)(export_command)
app.command("play", cls=TranslatedCommand)(play_command)
app.command("lesson", cls=TranslatedCommand)(lesson_command)
app.command("list", cls=TranslatedCommand)(list_command)


class _Outlet(io.FileIO):
    """A stream that keeps its failure for the end.

    If it were raised at once, it would be taken for the failure of another file.
    """

    failure: OSError | None = None

    def write(self, data: Any, /) -> int:
        if not self.failure:
            try:
                return super().write(data)
            except OSError as error:
                self.failure = error
        return len(data)


@contextmanager
def _watched_streams() -> Iterator[None]:
    """Makes the program end with an error if its output could not be written."""
    if sys.stdin is None:
        _placeholder()
    output, errors = _watched("stdout", "replace"), _watched("stderr", "backslashreplace")
    try:
        yield
    except SystemExit as ending:
        sys.stdout.flush()
        failure = output and output.failure
        if failure and not isinstance(failure, BrokenPipeError):
            _show_error(_cannot_write(failure))
        sys.stderr.flush()
        if (failure := failure or (errors and errors.failure)) and not ending.code:
            sys.exit(CLOSED_PIPE if isinstance(failure, BrokenPipeError) else UNWRITTEN)
        raise


def _cannot_write(failure: OSError) -> str:
    if not sys.__stdout__:
        return say("cannot write to standard output: it is closed.")
    return say("cannot write to standard output: {cause}.", cause=cause_of(failure))


def _show_error(message: str) -> None:
    print(printable(say("error: {message}", message=message)), file=sys.stderr)


def _placeholder() -> int:
    """Opens a file that takes a closed stream's number before another does. Writes to it fail."""
    return os.open(os.devnull, os.O_RDONLY)


def _watched(name: str, errors: str) -> _Outlet | None:
    """Puts an outlet behind the standard stream of this name, if that is a file or a pipe."""
    stream = getattr(sys, name)
    # A terminal does not fill up, and on Windows it is no plain file.
    if stream and (stream is not getattr(sys, f"__{name}__") or stream.isatty()):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
        return None
    outlet = _Outlet(stream.fileno() if stream else _placeholder(), "w", closefd=False)
    encoding = stream.encoding if stream else "utf-8"
    text = io.TextIOWrapper(io.BufferedWriter(outlet), encoding, errors, line_buffering=True)
    setattr(sys, name, text)
    return outlet


def _show_version(asked: bool) -> None:
    if asked:
        print(gradrace.__version__)
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Race gradient descent optimizers over many learning rates at once.

    \b
      gradrace race "(1-x)^2 + 100(y-x^2)^2" --start -1.2,1
      gradrace race housing.csv --target price
      gradrace fit housing.csv --target price -o housing.model
      gradrace predict housing.model new.csv -o predictions.csv
      gradrace fit decay.csv --formula "signal = a*exp(-b*time) + c"
      gradrace play
      gradrace lesson -o lesson.html
    """


def _protect_formulas(args: list[str], program: Any) -> list[str]:
    """Returns the arguments with a space before a formula that starts with a minus.

    Otherwise `-cos(x)` would be read as the options -c, -o and -s.
    """
    options = [option for command in program.commands.values() for option in command.params]
    takes_value = {
        name: not getattr(option, "is_flag", False) for option in options for name in option.opts
    }

    def is_formula(arg: str, before: str) -> bool:
        short = arg.startswith("-") and not arg.startswith("--")
        return short and arg not in ("-", "-h", *takes_value) and not takes_value.get(before)

    return [f" {arg}" if is_formula(arg, before) else arg for before, arg in pairwise(["", *args])]


def _language_in(args: list[str]) -> str | None:
    """Returns the language that --lang names. Errors need it, whether or not a command starts."""
    words = [word for arg in args for word in arg.split("=", 1)]
    names = [name for flag, name in pairwise(words) if flag == "--lang"]
    return language_named(names[-1]) if names else None


def main() -> None:
    """Runs the command line."""
    with speaking(_language_in(sys.argv[1:])), _watched_streams():
        _run()


def _run() -> None:
    # Imports make very many objects that all stay. Searching them for cycles, and again at the
    # exit, would take a fifth of a short command's time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    warnings.formatwarning = lambda message, *_, **__: say("note: {note}\n", note=message)
    # What libraries log, such as Dask's lost connections, reaches the user as one error instead.
    logging.disable(logging.ERROR)
    program = typer.main.get_command(app)
    try:
        program(_protect_formulas(sys.argv[1:], program), prog_name="gradrace")
    except (InputError, FitError, MemoryError) as error:
        is_memory = isinstance(error, MemoryError)
        _show_error(say("out of memory. Give a lower --memory.") if is_memory else str(error))
        sys.exit(NO_MODEL if isinstance(error, FitError) else BAD_INPUT)
    except SystemExit as ending:
        if ending.code == INTERRUPTED:
            from gradrace.base.spill import remove_all

            remove_all()
            # A normal exit would wait for a thread that is still compiling.
            os._exit(INTERRUPTED)
        raise
