"""Shows on standard error how far a race has come and who leads, and tells the user's logs."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

from gradrace.api.run_logs import RunLogs
from gradrace.base.messages import say
from gradrace.options import Options
from gradrace.racing.watching import Check, Watcher

if TYPE_CHECKING:
    import rich.progress

# Work that ends sooner than this shows no bar, and the bar is redrawn at most this often.
_QUIET_SECONDS, _REDRAW_SECONDS = 0.7, 0.05
# A log gets its first line after so many seconds. The gaps then double, up to the longest.
_FIRST_LOGGED, _LONGEST_GAP = 2, 60
_BAR_WIDTH = 30


@contextmanager
def watching(options: Options) -> Iterator[Watcher]:
    """Yields the watcher of a PyTorch race, which also serves `on_check` and `log_dir`."""
    with ExitStack() as afterwards:
        # Such a race may take hours, so a file that takes standard error gets lines too.
        kind = _Bar if _is_terminal() else _Log
        display = kind(say("racing")) if sys.stderr else None
        watcher = Watcher(afterwards.enter_context(closing(display)).show if display else None)
        if options.log_dir is not None:
            logs = afterwards.enter_context(closing(RunLogs(options.log_dir)))
            watcher.listeners.append(logs.write)
        if options.on_check is not None:
            if display:
                # The function may print, and the bar comes back afterwards.
                watcher.listeners.append(lambda _: display.close())
            watcher.listeners.append(options.on_check)
        yield watcher


@contextmanager
def progress_line(is_race: bool = True) -> Iterator[Watcher | None]:
    """Yields a watcher that draws a bar if standard error is a terminal, and otherwise None."""
    if not _is_terminal():
        yield None
        return
    with closing(_Bar(say("racing") if is_race else say("training"))) as bar:
        yield Watcher(bar.show)


def _is_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


def _stage(activity: str, extension: int) -> str:
    return say("more rates ({round})", round=extension) if extension else activity


def _standing(leader: Check | None) -> str:
    """Returns the words that name the leader and its loss, or none before the first check."""
    if not leader:
        return ""
    # Its settings would push the loss off the line.
    label = leader.label.partition(":")[0]
    if leader.validation_loss is None:
        template = "leader {label} at {lr:3 digits}, training loss {loss:4 digits}"
        return say(template, label=label, lr=leader.lr, loss=leader.loss)
    template = "leader {label} at {lr:3 digits}, held-out loss {loss:4 digits}"
    return say(template, label=label, lr=leader.lr, loss=leader.validation_loss)


class _Bar:
    """A bar that appears once the work has taken a while, and is wiped at its end."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._began, self._due = time.monotonic(), _QUIET_SECONDS
        self._display: rich.progress.Progress | None = None

    def show(self, extension: int, share: float, leader: Check | None) -> None:
        seconds = time.monotonic() - self._began
        if seconds < self._due:
            return
        self._due = seconds + _REDRAW_SECONDS
        display = self._display = self._display or _new_display()
        (task,) = display.task_ids
        fields: dict[str, Any] = {"seconds": seconds, "leader": _standing(leader)}
        stage = _stage(self._activity, extension)
        display.update(task, description=stage, completed=share, **fields)
        display.start()
        display.refresh()

    def close(self) -> None:
        if self._display:
            self._display.stop()


def _new_display() -> rich.progress.Progress:
    # rich loads only now, so that a short command does not wait for it.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    display = Progress(
        "{task.description}",
        BarColumn(_BAR_WIDTH),
        TaskProgressColumn(),
        "{task.fields[seconds]:.0f} s",
        # A label is the user's text, and so no markup.
        TextColumn("{task.fields[leader]}", markup=False),
        console=Console(file=sys.stderr, force_jupyter=False),
        transient=True,
        # No thread is started, and the user's own output goes where it went before.
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    display.add_task("", total=1, seconds=0, leader="")
    return display


class _Log:
    """Writes whole lines, ever further apart, for a file that someone may be following."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._began = time.monotonic()
        self._due: float = _FIRST_LOGGED

    def show(self, extension: int, share: float, leader: Check | None) -> None:
        seconds = time.monotonic() - self._began
        if seconds < self._due:
            return
        self._due = seconds + min(seconds, _LONGEST_GAP)
        line = say(
            "gradrace: {stage} [{bar}] {share:4.0%}  {seconds:.0f} s  {leader}",
            stage=_stage(self._activity, extension),
            bar=("#" * int(share * _BAR_WIDTH)).ljust(_BAR_WIDTH),
            share=share,
            seconds=seconds,
            leader=_standing(leader),
        )
        print(line.rstrip(), file=sys.stderr, flush=True)

    def close(self) -> None:
        """Does nothing, since its lines stay."""
