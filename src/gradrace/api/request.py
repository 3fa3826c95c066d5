"""What one call asked for: the command that asks again, and what tells it from other jobs."""

from __future__ import annotations

import os
import re
import shlex
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gradrace.base.checks import as_items
from gradrace.base.fingerprints import digest, fingerprint
from gradrace.base.messages import translatable
from gradrace.base.wording import number
from gradrace.options import BY_ROW, DECLARED, Options, flag_of
from gradrace.rules.catalog import RULES
from gradrace.rules.rule import Rule
from gradrace.rules.tracing import checksum_of

# In an object's repr, it differs from process to process.
_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+")
TORCH_ARGUMENTS = "make_model", "loss_fn", "train_loader", "validation_loader"
# An option's text that is longer than this is cut to its start, and gets a checksum.
_LONGEST_TEXT, _START_OF_TEXT = 200, 60


@dataclass(frozen=True)
class Request:
    """The problem as the user gave it, and the options."""

    source: Any
    options: Options

    def changed(self, **keywords: Any) -> Request:
        """Returns the same request with some other options."""
        return Request(self.source, self.options.changed(**keywords))

    @property
    def inputs(self) -> list[Any]:
        """Everything in it that may name a file that is read."""
        return [self.source, self.options.validation, self.options.checkpoint]

    @property
    def command(self) -> str:
        """The call for a shell, or in Python if it holds something that a shell cannot name."""
        verb, source = self.options.verb, _plain(self.source)
        given = self.options.given.items()
        shown = {key: _plain(value) for key, value in given if DECLARED[key].subject != "picture"}
        if isinstance(source, str) and _fits_a_shell(shown):
            words = [word for key, value in shown.items() for word in _words(key, value)]
            return shlex.join(["gradrace", verb, source.strip(), *words])
        keywords = [f"{key}={_literal(key, value)}" for key, value in shown.items()]
        arguments = TORCH_ARGUMENTS if verb == "torch.race" else [_literal("problem", source)]
        return f"gradrace.{verb}({', '.join([*arguments, *keywords])})"

    def identity(self) -> dict[str, str]:
        """Returns each option that the result depends on, as short text.

        Checkpoints store these names and texts, so neither may be reworded.
        """
        options, texts = self.options, {translatable("the command"): self.options.verb}
        for key, value in options.given.items():
            if DECLARED[key].identifies:
                texts[flag_of(key)] = _identifying_text(key, _plain(value))
        # A user's rule or function may have been edited since, and kept its name.
        if rules := _users_rules(options.optimizer):
            texts["the checksum of your rule's code"] = digest(list(map(checksum_of, rules)))
        for key in ("rank_by", "split"):
            if callable(function := getattr(options, key)):
                texts[f"the checksum of your {key} function"] = fingerprint(function)
        return texts


def _identifying_text(key: str, value: Any) -> str:
    is_typed = _can_be_typed(value) and key not in BY_ROW
    words = _words(key, value) if is_typed else [_literal(key, value)]
    text = _ADDRESS.sub("", " ".join(word for word in words if word != flag_of(key))) or "on"
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_START_OF_TEXT]}... ({zlib.crc32(text.encode()):x})"


def _users_rules(optimizers: Any) -> list[Rule]:
    """Returns those of the named optimizers that are rules, but not built-in ones."""
    named = optimizers.values() if isinstance(optimizers, Mapping) else as_items(optimizers)
    built = [one() if isinstance(one, type) and issubclass(one, Rule) else one for one in named]
    return [one for one in built if isinstance(one, Rule) and type(one) not in RULES.values()]


def _fits_a_shell(options: Mapping[str, Any]) -> bool:
    schedules = as_items(options.get("schedule"))
    # With keys of their own, several schedules cannot be joined by commas.
    if len(schedules) > 1 and ":" in str(schedules):
        return False
    return all(map(_can_be_typed, options.values()))


def _plain(value: Any) -> Any:
    """Returns a path, an array or a range as Python's own text, number or list."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(value) if isinstance(value, range) else value


def _can_be_typed(value: Any) -> bool:
    if hasattr(value, "columns"):
        return False
    values = value.values() if isinstance(value, Mapping) else as_items(value)
    return all(isinstance(_plain(each), str | int | float) for each in values)


def _word(value: Any) -> str:
    """Returns a value as text, a float with no more digits than it needs to read back the same."""
    value = _plain(value)
    if not isinstance(value, float):
        return str(value)
    texts = (number(value, digits) for digits in (6, 15, 17))
    return next(text for text in texts if float(text) == value)


def _words(key: str, value: Any) -> list[str]:
    """Returns one option as the words of a command."""
    declared, flag = DECLARED[key], flag_of(key)
    if isinstance(declared.default, bool):
        return [flag]
    if declared.repeats == "listed":
        return [word for each in as_items(value) for word in (flag, _word(each))]
    if isinstance(value, Mapping):
        return [flag, ",".join(f"{name}={_word(each)}" for name, each in value.items())]
    return [flag, ",".join(map(_word, as_items(value)))]


def _variable_for(key: str, value: Any) -> str | None:
    """Returns the name that stands in for a value that is too large to write out."""
    if key == "args" or (key in (*BY_ROW, "sigma") and not isinstance(value, str | int | float)):
        return key
    if key == "scheduler" and not isinstance(value, str):
        return "client"
    if hasattr(value, "columns"):
        return "frame" if key == "problem" else key
    if key in ("problem", "validation") and isinstance(value, tuple | list):
        return "(X, y)" if key == "problem" else "(X_validation, y_validation)"
    return None


def _literal(key: str, value: Any) -> str:
    """Returns an option's value as Python source."""
    if variable := _variable_for(key, value):
        return variable
    if isinstance(value, list | tuple):
        return f"[{', '.join(_literal('', _plain(each)) for each in value)}]"
    if isinstance(value, Mapping):
        pairs = (f"{name!r}: {_literal(key, each)}" for name, each in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, partial):
        given = "".join(f", {name}={each!r}" for name, each in value.keywords.items())
        return f"partial({_literal(key, value.func)}{given})"
    if callable(value):
        name = getattr(value, "__name__", "")
        for_a_lambda = "jac" if key == "jac" else "fun"
        return name if name.isidentifier() else for_a_lambda
    return repr(value)
