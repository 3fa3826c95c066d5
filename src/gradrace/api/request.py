"""What the user asked for, and the command or the call that asks for it again."""

from __future__ import annotations

import os
import shlex
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gradrace.api.options import SWITCHED_OFF, flag_of
from gradrace.base.wording import number
from gradrace.problems.catalog import TABLES

_DEFAULTS = {
    "seed": 0,
    "seeds": 1,
    "scale": True,
    "log_target": False,
    "args": (),
    "fit_intercept": True,
}
# For arrays, these have a value for each row.
_BY_ROW = ("weight", "group", "time")
_TORCH_ARGUMENTS = "make_model, loss_fn, train_loader, validation_loader"


@dataclass(frozen=True)
class Request:
    source: Any
    options: Mapping[str, Any]
    verb: str = "race"

    def changed(self, **options: Any) -> Request:
        """Another job, which must not take this one's checkpoint."""
        return Request(self.source, {**self.options, **options, "checkpoint": None}, self.verb)

    @property
    def inputs(self) -> list[Any]:
        """Whatever may name a file that was read."""
        return [self.source, self.options.get("validation"), self.options.get("checkpoint")]

    @property
    def can_scale(self) -> bool:
        """Whether leaving out --no-scale would scale the data."""
        built_in = isinstance(self.source, str) and TABLES.get(self.source.strip().lower())
        return not self.options["scale"] and (not built_in or built_in.scalable)

    @property
    def command(self) -> str:
        """For a shell, or in Python where the race holds something that a shell cannot name."""
        given, source = _given(self.options), _plain(self.source)
        if isinstance(source, str) and all(map(_can_be_typed, given.items())):
            words = [word for key, value in given.items() for word in _flag(key, value)]
            return shlex.join(["gradrace", self.verb, source.strip(), *words])
        shown = [f"{key}={_literal(key, value)}" for key, value in given.items()]
        first = _TORCH_ARGUMENTS if self.verb == "torch.race" else _literal("problem", source)
        return f"gradrace.{self.verb}({', '.join([first, *shown])})"


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _plain(value)
        for key, value in options.items()
        if value is not None and not (key in _DEFAULTS and _same(value, _DEFAULTS[key]))
    }


def described(options: Mapping[str, Any]) -> dict[str, str]:
    """Each option that was given, by its flag, as short text that tells its values apart."""
    texts = {}
    for key, value in _given(options).items():
        typed = _can_be_typed((key, value)) and key not in _BY_ROW
        flag, *words = (
            _flag(key, value) if typed else [f"--{key.replace('_', '-')}", _literal(key, value)]
        )
        text = " ".join(word for word in words if word != flag) or "on"
        texts[flag] = (
            text if len(text) <= 200 else f"{text[:60]}... ({zlib.crc32(text.encode()):x})"
        )
    return texts


def _same(value: Any, default: Any) -> bool:
    return bool(len(value) == 0 if isinstance(value, tuple) else str(value) == str(default))


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(value) if isinstance(value, range) else value


def _can_be_typed(option: tuple[str, Any]) -> bool:
    value = option[1]
    if hasattr(value, "columns"):
        return False
    values = value.values() if isinstance(value, Mapping) else _items(value)
    return all(isinstance(_plain(each), str | int | float) for each in values)


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _word(value: Any) -> str:
    if not isinstance(value := _plain(value), float):
        return str(value)
    return next(text for n in (6, 15, 17) if float(text := number(value, n)) == value)


def _flag(key: str, value: Any) -> list[str]:
    flag = flag_of(key)
    if key in SWITCHED_OFF:
        return [] if value else [flag]
    if value is True:
        return [flag]
    if key in ("optimizer", "missing"):
        return [word for each in _items(value) for word in (flag, _word(each))]
    if isinstance(value, Mapping):
        return [flag, ",".join(f"{name}={_word(each)}" for name, each in value.items())]
    return [flag, ",".join(map(_word, _items(value)))]


def _literal(key: str, value: Any) -> str:
    if key == "args" or (key in _BY_ROW and not isinstance(value, str | int)):
        return key
    if key == "scheduler" and not isinstance(value, str):
        return "client"
    if hasattr(value, "columns"):
        return "frame" if key == "problem" else key
    if key in ("problem", "validation") and isinstance(value, tuple | list):
        return "(X, y)" if key == "problem" else "(X_validation, y_validation)"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_literal('', _plain(each)) for each in value)}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{name!r}: {_literal(key, own)}' for name, own in value.items())}}}"
    if isinstance(value, partial):
        given = "".join(f", {name}={own!r}" for name, own in value.keywords.items())
        return f"partial({_literal(key, value.func)}{given})"
    if callable(value):
        name = getattr(value, "__name__", "")
        return name if name.isidentifier() else "jac" if key == "jac" else "fun"
    return repr(value)
