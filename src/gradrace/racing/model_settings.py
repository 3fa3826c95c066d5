"""The settings of a user's model that a race chooses among, such as its width or its dropout."""

from __future__ import annotations

import math
import numbers
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from typing import Any

import numpy as np

from gradrace.base.errors import InputError
from gradrace.facts import networks as facts
from gradrace.facts.fact import Fact
from gradrace.racing.model_size import ModelSize

# For each setting, the place of one value in its list. The values may be any objects, which need
# not be hashable or comparable, so they are told apart by their places alone.
Places = tuple[int, ...]

# Samples are picked from among at most so many combinations.
_POOL = 256
# A value's text is cut to so many characters.
_LONGEST_TEXT = 40
# Of the choices that failed, so many get a note.
_MOST_FAILURES_NOTED = 3
_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+")


@dataclass(frozen=True, eq=False)
class ModelChoice:
    """One value for each of the model's settings, and the size of the model that they make."""

    places: Places
    values: Mapping[str, Any]
    # The settings that have several values, as text such as "dropout=0.2, width=64".
    label: str
    # All the settings as text, with no value cut short.
    keywords: str
    size: ModelSize
    # The size of the first choice, whose training is the unit of cost.
    unit: ModelSize

    def cost(self, optimizer: str) -> float:
        """Returns what a run of it costs with the optimizer of this name, in trainings."""
        return self.size.step_effort(optimizer) / self.unit.step_effort(optimizer)


class ModelSpace:
    """The user's lists of values, and the choices from them that have been made into models.

    Attributes:
        first: the first choice that works, which the baseline has.
        failures: the error of each choice that did not work.
    """

    first: ModelChoice

    def __init__(self, lists: Mapping[str, Sequence[Any]], seed: int) -> None:
        self.lists, self._seed = _checked(lists), seed
        self.failures: dict[Places, Exception] = {}
        self._choices: dict[Places, ModelChoice] = {}
        self._measure: Callable[[Places], ModelSize] | None = None

    def begin(self, first: Places, measure: Callable[[Places], ModelSize]) -> None:
        """Sets the first choice. `measure` makes the model for any choice, and returns its size."""
        self._measure, size = measure, measure(first)
        self.first = self._choices[first] = self._new_choice(first, size, size)

    def _new_choice(self, places: Places, size: ModelSize, unit: ModelSize) -> ModelChoice:
        named = zip(self.lists, places, strict=True)
        keywords = ", ".join(self._keyword(key, at, None) for key, at in named)
        return ModelChoice(places, self.values(places), self.label(places), keywords, size, unit)

    @property
    def combinations(self) -> int:
        return math.prod(map(len, self.lists.values()))

    @property
    def varying(self) -> int:
        """How many settings have several values."""
        return sum(len(values) > 1 for values in self.lists.values())

    @property
    def longest_list(self) -> int:
        """The fewest choices in which every value can occur."""
        return max(map(len, self.lists.values()))

    def values(self, places: Places) -> dict[str, Any]:
        """Returns the keywords for `make_model`."""
        return {key: self.lists[key][at] for key, at in zip(self.lists, places, strict=True)}

    def label(self, places: Places) -> str:
        """Returns the values that tell this choice from the others, as text."""
        named = list(zip(self.lists, places, strict=True))
        varying = [(key, at) for key, at in named if len(self.lists[key]) > 1]
        return ", ".join(self._keyword(key, at) for key, at in varying or named)

    def _keyword(self, key: str, place: int, longest: int | None = _LONGEST_TEXT) -> str:
        """Returns one setting as text. A value that reads like another also gets its index."""
        texts = [_cut_short(value_text(value), longest) for value in self.lists[key]]
        text = texts[place]
        return f"{key}={text}" if texts.count(text) == 1 else f"{key}[{place}]={text}"

    def choice(self, places: Places) -> ModelChoice | None:
        """Returns the choice with these values, or None if no model can be made with them."""
        if places not in self._choices and places not in self.failures:
            assert self._measure
            try:
                size = self._measure(places)
            except Exception as error:
                # Its traceback would keep the model alive.
                self.failures[places] = error.with_traceback(None)
            else:
                self._choices[places] = self._new_choice(places, size, self.first.size)
        return self._choices.get(places)

    def spread(self) -> Iterator[Places]:
        """Yields the first value of each list, and then always the values that have come least."""
        lengths = [len(values) for values in self.lists.values()]
        rng = np.random.default_rng(self._seed)
        if self.combinations <= _POOL:
            drawn = rng.permutation(list(product(*map(range, lengths))))
        else:
            drawn = rng.integers(lengths, size=(_POOL, len(lengths)))
        pool = dict.fromkeys([(0,) * len(lengths), *map(tuple, drawn.tolist())])
        uses: Counter[tuple[int, int]] = Counter()
        while pool:
            places = min(pool, key=lambda one: sum(uses[value] for value in enumerate(one)))
            del pool[places]
            yield places
            # A value is not at fault because it met one that failed, so it comes again soon.
            if places not in self.failures:
                uses.update(enumerate(places))

    def samples(self, tries: int) -> Iterator[ModelChoice]:
        """Yields those that work of so many choices, which are spread over all the values."""
        return filter(None, map(self.choice, islice(self.spread(), tries)))

    def neighbours(self, choice: ModelChoice) -> Iterator[tuple[int, Places]]:
        """Yields each setting's index with the choices that differ a little, and in it alone."""
        for index, values in enumerate(self.lists.values()):
            for other in _beside(values, choice.places[index]):
                yield index, (*choice.places[:index], other, *choice.places[index + 1 :])

    def notes(self, runs: Iterable[tuple[ModelChoice | None, Exception | None]]) -> list[Fact]:
        """Returns what the user should know after these runs, each a choice and any error."""
        ended = [(choice.places, error) for choice, error in runs if choice]
        tried = {places for places, error in ended if not error}
        never_ran = {places: error for places, error in ended if error and places not in tried}
        failures = self.failures | never_ran
        notes: list[Fact] = []
        if self.varying:
            counts = {"tried": len(tried), "combinations": self.combinations}
            notes.append(facts.ModelsTried(first=self.first.label, **counts))
        for places, error in islice(failures.items(), _MOST_FAILURES_NOTED):
            # An error that wraps the user's own keeps that as its `cause`.
            error = getattr(error, "cause", error)
            cause = {"error_type": type(error).__name__, "error": str(error).partition("\n")[0]}
            notes.append(facts.ModelFailed(settings=self.label(places), **cause))
        met = {value for places in (*tried, *failures) for value in enumerate(places)}
        untried = [
            self._keyword(key, at)
            for index, (key, values) in enumerate(self.lists.items())
            for at in range(len(values))
            if (index, at) not in met
        ]
        return [*notes, facts.ValuesNotTried(settings=untried)] if untried else notes

    def __getstate__(self) -> dict[str, Any]:
        """A pickled race makes no further models."""
        return vars(self) | {"_measure": None, "failures": {}}


def _checked(given: Any) -> dict[str, list[Any]]:
    """Returns the user's values for each keyword as a list."""
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise InputError('model_settings must be a dict of lists, as in {"dropout": [0, 0.2]}.')
    for key, values in given.items():
        is_list = isinstance(values, Sequence) and not isinstance(values, str | bytes)
        if not (is_list or np.ndim(values)) or not len(values):
            raise InputError(
                "in model_settings, {key!r} needs a list of one or more values, not {given!r}.",
                key=key,
                given=values,
            )
    # NumPy's numbers become Python's, since some of torch's layers refuse them.
    return {
        key: values.tolist() if isinstance(values, np.ndarray) else list(values)
        for key, values in given.items()
    }


def _beside(values: Sequence[Any], place: int) -> list[int]:
    """Returns the places of the next lower and higher numbers, or of all other kinds of value."""
    places = range(len(values))
    if not all(isinstance(value, numbers.Real) for value in values):
        return [other for other in places if other != place]
    rising = sorted(places, key=values.__getitem__)
    rank = rising.index(place)
    return [*rising[max(rank - 1, 0) : rank], *rising[rank + 1 : rank + 2]]


def with_new_containers(value: Any) -> Any:
    """Returns the value with its lists, dicts and sets copied, which `make_model` may change."""
    if type(value) is dict:
        return {key: with_new_containers(each) for key, each in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(with_new_containers, value))
    return value


def plain_value(value: Any) -> Any:
    """Returns a value as JSON can hold it. Any other object becomes its name, or its `repr`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, list | tuple):
        return list(map(plain_value, value))
    if isinstance(value, Mapping):
        return {str(key): plain_value(each) for key, each in value.items()}
    return value_text(value)


def value_text(value: Any) -> str:
    """Returns a value on one line, much as the user wrote it."""
    if isinstance(value, partial):
        keywords = (f"{key}={value_text(each)}" for key, each in value.keywords.items())
        arguments = [*map(value_text, (value.func, *value.args)), *keywords]
        return f"partial({', '.join(arguments)})"
    name = getattr(value, "__name__", None)
    if isinstance(name, str):
        return name
    shown = value.item() if isinstance(value, np.generic) else value
    return " ".join(_ADDRESS.sub("", repr(shown)).split())


def _cut_short(text: str, longest: int | None) -> str:
    return text if longest is None or len(text) <= longest else text[:longest] + "..."
