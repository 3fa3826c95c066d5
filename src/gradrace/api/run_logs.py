"""Writes the checks of a race for TensorBoard."""

from __future__ import annotations

import os
import re
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from gradrace.base.errors import InputError
from gradrace.racing.watching import Check

_MEASURES = "loss", "validation_loss", "accuracy", "score"
# Matches what some file system does not take in a name, or would read as a path.
_UNSAFE = re.compile(r"[^\w.=+-]+")
# A longer name keeps so many characters of each end, where the optimizer and the rate stand.
_KEPT_AT_EACH_END = 30


class RunLogs:
    """One TensorBoard run for each run of a race, in a new folder of its own."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        """Raises an error if TensorBoard is missing, or if the folder cannot be written."""
        try:
            import_module("tensorboard")
            self._writer_class = import_module("torch.utils.tensorboard").SummaryWriter
        except ImportError:
            raise InputError("log_dir needs TensorBoard. Run: pip install tensorboard") from None
        if not isinstance(folder, str | os.PathLike):
            raise InputError("log_dir must name a folder, not {given!r}.", given=folder)
        self._folder = Path(folder).expanduser()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                "cannot make the folder {folder} for log_dir: {cause}.",
                folder=folder,
                cause=error.strerror,
            ) from None
        if not os.access(self._folder, os.W_OK):
            raise InputError("cannot write in {folder}, which log_dir names.", folder=folder)
        self._writers: dict[str, Any] = {}

    def write(self, check: Check) -> None:
        if check.name not in self._writers:
            self._writers[check.name] = self._writer_class(str(self._new_folder(check.name)))
        writer = self._writers[check.name]
        for measure in _MEASURES:
            if (value := getattr(check, measure)) is not None:
                writer.add_scalar(measure, value, check.step)
        # Someone may be following the race.
        writer.flush()

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

    def _new_folder(self, run: str) -> Path:
        """Makes a folder for the run. An earlier race's curves are never added to."""
        name = _UNSAFE.sub("_", run).strip("._-")
        if len(name) > 2 * _KEPT_AT_EACH_END:
            name = f"{name[:_KEPT_AT_EACH_END]}_{name[-_KEPT_AT_EACH_END:]}"
        numbered = (f"{name}_{number}" if number > 1 else name for number in count(1))
        path = next(self._folder / one for one in numbered if not (self._folder / one).exists())
        path.mkdir()
        return path
