"""Fits several formulas to the same rows, and chooses among them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from gradrace.api.sources import curve_data
from gradrace.api.variables import named_values
from gradrace.base.errors import InputError
from gradrace.facts import laboratory as facts
from gradrace.facts.fact import Fact
from gradrace.fitting.comparison import compared
from gradrace.fitting.curves import CurveData
from gradrace.fitting.derived import quantities_of
from gradrace.fitting.storage import Storage
from gradrace.notation.tokens import canonical
from gradrace.options import Options
from gradrace.tables.formats.opening import readable_twice


def best_formula(
    source: Any, options: Options, notes: list[Fact], storage: Storage
) -> tuple[CurveData, list[dict[str, Any]]]:
    """Returns the best of the formulas in `options`, and the records of their comparison."""
    texts = list(options.formula or ())
    own_notes: list[list[Fact]] = [[] for _ in texts]
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            source = readable_twice(source, stack)
        fits = [
            curve_data(source, _options_for(text, texts, options), own, storage)
            for text, own in zip(texts, own_notes, strict=True)
        ]
    _check_comparable(fits)
    shared = _on_shared_rows(fits)
    records = compared(shared, options.nested)
    place = [record["best"] for record in records].index(True)
    best = shared[place]
    notes += own_notes[place]
    if lost := len(fits[place].sample) - len(best.sample):
        notes.append(facts.ComparedOnSharedRows(rows=lost))
    definitions = _derivable(options.derive or (), best, shared)
    if lacking := [text for text in options.derive or () if text not in definitions]:
        notes.append(facts.NotDerived(definitions=lacking))
    best.quantities = quantities_of(definitions, best.equation)
    return best, records


def _options_for(text: str, texts: Sequence[str], options: Options) -> Options:
    """Returns the options for one formula, without the starts and bounds of only the others."""
    foreign = set().union(*map(_words, texts)) - _words(text)
    own: dict[str, Any] = {}
    for option in ("start", "bounds"):
        if (given := getattr(options, option)) is None:
            continue
        if (pairs := named_values(given)) is None:
            raise InputError("With several formulas, --{option} needs names.", option=option)
        kept = {name: value for name, value in pairs if not _words(str(name)) & foreign}
        own[option] = kept or None
    return replace(options, formula=text, derive=None, **own)


def _words(text: str) -> set[str]:
    return set(map(canonical, re.findall(r"[^\W\d]\w*", text)))


def _check_comparable(fits: Sequence[CurveData]) -> None:
    if len(sides := list(dict.fromkeys(data.equation.left for data in fits))) > 1:
        raise InputError(
            "Formulas can be compared only if they have the same left side, unlike {sides:and}.",
            sides=sides,
        )
    if fits[0].task.loss.name != "squared":
        raise InputError("Formulas are compared by least squares, so leave out --loss.")


def _on_shared_rows(fits: Sequence[CurveData]) -> list[CurveData]:
    """Returns the fits without the rows that any of them had to drop for a blank."""
    lines = reduce(np.intersect1d, (data.rows.lines for data in fits))
    if not len(lines):
        raise InputError("No row has a value in all the columns that the formulas use.")
    return [
        data if len(data.sample) == len(lines) else data.on_rows(np.isin(data.rows.lines, lines))
        for data in fits
    ]


def _derivable(definitions: Sequence[str], best: CurveData, fits: Sequence[CurveData]) -> list[str]:
    """Returns the definitions that suit the best formula, and refuses one that suits none."""
    suited = {id(data): _suited(definitions, data) for data in fits}
    for definition in definitions:
        if not any(definition in own for own in suited.values()):
            quantities_of([*suited[id(best)], definition], best.equation)
    return suited[id(best)]


def _suited(definitions: Sequence[str], data: CurveData) -> list[str]:
    suited: list[str] = []
    for definition in definitions:
        with suppress(InputError):
            quantities_of([*suited, definition], data.equation)
            suited.append(definition)
    return suited
