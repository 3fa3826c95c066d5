"""Answers questions about a model: from its rows after a fit, and else from what was stored."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError, suggest
from gradrace.base.wording import name_key, strict
from gradrace.explaining.contributions import Background, Walker, contributions
from gradrace.explaining.cycles import Cycle, cycles_of
from gradrace.explaining.effects import Effect
from gradrace.explaining.inputs import Input, Inputs
from gradrace.explaining.stages import Stages
from gradrace.explaining.study import MOST_DESCRIBED_COLUMNS, Study
from gradrace.kernels.threads import blas_on_one_thread
from gradrace.models.blend import Blend
from gradrace.models.predictor import Predictor

# A row with more contributions than this could be neither read nor opened in a spreadsheet.
_MOST_EXPLAINED_COLUMNS = 10_000


class NotMeasured(InputError, AttributeError):
    """Something that this model does not know of itself. `hasattr` takes it for absent."""


def never_measured() -> NotMeasured:
    """Returns the error for a model whose rows were never looked at."""
    return NotMeasured(
        "this needs the model's rows, which only `fit` looks at. The model comes from a race or "
        "from an earlier version of gradrace, so fit it again."
    )


@contextmanager
def _working() -> Iterator[None]:
    """Lets wild rows overflow quietly, and keeps BLAS's threads from waiting on small matrices."""
    with np.errstate(all="ignore"), blas_on_one_thread():
        yield


class Explainer:
    """Works out each answer once. `stored` is what `to_store` returned for the same model."""

    def __init__(
        self,
        model: Predictor | Blend,
        inputs: Inputs,
        stored: Mapping[str, Any],
        study: Study | None = None,
    ) -> None:
        self.inputs, self._model, self._stored, self._study = inputs, model, stored, study
        self._effects = {name: Effect(**each) for name, each in stored.get("effects", {}).items()}

    @cached_property
    def summary(self) -> dict[str, Any]:
        """What the rows add to the fit's summary. That of a stored model has it already."""
        if not self._study:
            return {}
        with _working():
            return self._study.summary()

    def effect(self, name: str) -> Effect:
        """Returns the effect of the column, or of the cycle of a date, that has this name."""
        return self._effects.get(name) or self._effect(self._subject(name))

    def contributions(self, model: Predictor | Blend, features: Any) -> tuple[Array, Array]:
        """Returns the rows' bases and contributions. `model` may have more features than usual."""
        stages = self._stages if model is self._model else Stages(model)
        with _working():
            return contributions(self._walker, self._background, stages, features)

    def for_rows(self) -> Explainer:
        """Returns itself, or raises an error if the model cannot explain a row."""
        if len(self.inputs) > _MOST_EXPLAINED_COLUMNS:
            raise InputError(
                "a row can be explained for up to {most:,} columns, and this model has {count:,}.",
                most=_MOST_EXPLAINED_COLUMNS,
                count=len(self.inputs),
            )
        if not (self._study or "background" in self._stored or self._stages.is_linear):
            raise never_measured()
        return self

    def to_store(self) -> Mapping[str, Any]:
        """Returns JSON values from which the model can answer without any row."""
        if not self._study:
            return self._stored
        with _working():
            columns = [column for column in self._study.described if column.kind != "text"]
            subjects: list[Input | Cycle] = [*columns, *self._cycles(columns)]
            effects = {subject.name: self._effect(subject)._asdict() for subject in subjects}
            stored: dict[str, Any] = {"effects": effects}
            if len(self.inputs) <= _MOST_EXPLAINED_COLUMNS:
                stored["background"] = strict(self._background._asdict())
        return stored

    def _cycles(self, columns: Iterable[Input]) -> list[Cycle]:
        return [cycle for column in columns for cycle in cycles_of(column, self.inputs)]

    def _subject(self, name: str) -> Input | Cycle:
        """Returns the column or the cycle that has this name, or else one that is like it."""
        cycles = self._cycles(self.inputs if self.inputs.encodings else ())
        names = [*self.inputs.names, *(cycle.name for cycle in cycles)]
        alike = (at for at, each in enumerate(names) if name_key(each) == name_key(name))
        at = names.index(name) if name in names else next(alike, None)
        if at is not None:
            return self.inputs[at] if at < len(self.inputs) else cycles[at - len(self.inputs)]
        raise InputError(
            "the model has no column {name:quoted}. {hint}", name=name, hint=suggest(name, names)
        )

    def _effect(self, column: Input | Cycle) -> Effect:
        if column.name in self._effects:
            return self._effects[column.name]
        if isinstance(column, Input) and column.kind == "text":
            raise InputError(
                "{name:quoted} is free text, which has no effect to draw.", name=column.name
            )
        if not self._study and not self._stored:
            raise never_measured()
        if not self._study:
            raise InputError(
                "a saved model has the effects of its {most} most important columns, and "
                "{name:quoted} is not among them.",
                most=MOST_DESCRIBED_COLUMNS,
                name=column.name,
            )
        with _working():
            return self._effects.setdefault(column.name, self._study.effect(column))

    @cached_property
    def _stages(self) -> Stages:
        return Stages(self._model)

    @cached_property
    def _background(self) -> Background:
        if self._study:
            return self._study.background()
        if "background" in self._stored:
            return Background(**self._stored["background"])
        return Background.of_means(self._stages, self.inputs, self._known_means())

    def _known_means(self) -> Array:
        """Returns the means that fill blanks. Text and sparse columns have none, and get 0."""
        means = np.zeros(self._stages.width)
        for encoding, first in zip(self.inputs.encodings, self.inputs.firsts, strict=False):
            if encoding.kind != "text":
                means[first : first + encoding.width] = encoding.fills
        return means

    @cached_property
    def _walker(self) -> Walker:
        return Walker(self._stages, self.inputs, np.array(self._background.values))
