"""A linear model's coefficients as a table, with the most important columns first."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

from gradrace.base.messages import say
from gradrace.base.wording import number, quoted
from gradrace.losses.catalog import described_loss
from gradrace.tables.columns.encoding import ColumnEncoding

# In a table that has no room for all features, each column may still show so many.
_FEWEST_OF_A_COLUMN = 3
_SMALLEST_P = 0.0001
# Beyond this, an exponential would overflow.
_LARGEST_EXPONENT = 700


class _Term(NamedTuple):
    """One line of the table. A reference level has no value."""

    name: str
    value: float | None
    error: float | None = None
    p: float | None = None
    # The typical change of a number, and what that or a level adds to the score.
    change: float | None = None
    effect: float | None = None


@dataclass(frozen=True)
class CoefficientTable:
    """At most so many coefficients, from a model's `to_dict`. Softmax has a table for each class.

    A level is shown as its difference from the reference level, which alone the rows determine.
    """

    summary: Mapping[str, Any]
    encodings: Sequence[ColumnEncoding]
    most: int
    # Under softmax, the place of the class.
    output: int | None = None

    def rows(self) -> list[list[str]]:
        """Returns a heading and a row for each term, without the columns that would be empty."""
        heading = [say("feature"), self._value_heading, say("std. error"), say("p")]
        heading += [say("change"), self._effect_heading]
        rows = list(map(self._cells, [*self._terms, *self._intercept()]))
        filled = [at for at in range(len(heading)) if any(row[at] for row in rows)]
        return [[row[at] for at in filled] for row in (heading, *rows)]

    def remarks(self) -> list[str]:
        """Returns sentences on how to read the table, and on what it leaves out."""
        remarks, objective, count = [], self.summary["objective"], len(self._coef)
        if any(term.change for term in self._terms):
            remarks.append(
                say("For a number, the last column goes with the typical change beside it.")
            )
        if self._references:
            remarks.append(say("Levels and the intercept are measured from the reference levels."))
        remarks += [
            say(
                "The reference {level:quoted} separates its rows from the others, so differences "
                "from it mean little and have no errors. With --reference {choice:shell} the other "
                "levels get them.",
                level=level,
                choice=choice,
            )
            for level, choice in self._poor_references.items()
        ]
        if objective["l1"]:
            used = sum(map(bool, self._coef.values()))
            remarks.append(say("{used:,} of {all:,} features have a weight.", used=used, all=count))
        if len(self._terms) < count:
            remarks.append(say("These count most. --json lists all {count:,}.", count=count))
        if reason := self.summary.get("why_no_errors"):
            remarks.append(reason)
        return remarks

    def _own(self, key: str) -> Any:
        """Returns an entry of the summary, or under softmax this class's part of it."""
        found = self.summary.get(key)
        # A stored summary has its classes as text, so they are found by their places.
        return found if self.output is None or not found else list(found.values())[self.output]

    @cached_property
    def _coef(self) -> Mapping[str, float]:
        return dict(self._own("coef" if self.output is None else "class_coef"))

    @cached_property
    def _statistics(self) -> tuple[Mapping[str, Any], ...]:
        """The errors, the p-values and the contrasts. Those of softmax are the second class's."""
        contrasts = self.summary.get("contrasts") or {}
        if self.output is not None:
            contrasts = next(iter(contrasts.values()), {})
        return self._own("errors") or {}, self._own("p_values") or {}, contrasts

    @cached_property
    def _references(self) -> dict[str, int]:
        """The place of each category's reference level.

        Without an intercept or under L1, a level's own coefficient has a meaning, and is shown.
        """
        if self.summary["objective"]["l1"] or not self.summary.get("fit_intercept", True):
            return {}
        categories = (column for column in self.encodings if column.kind == "category")
        return {column.name: self._reference(column) for column in categories}

    def _reference(self, column: ColumnEncoding) -> int:
        *_, contrasts = self._statistics
        compared = (contrasts[name]["against"] for name in column.features if name in contrasts)
        level = next(compared, None)
        return column.fills.index(max(column.fills)) if level is None else column.parts.index(level)

    @cached_property
    def _poor_references(self) -> dict[str, str]:
        """For each reference that separates rows, its column's commonest level that does not."""
        better = {}
        for column in self.encodings:
            if column.name not in self._references or not self.summary.get("errors"):
                continue
            names, reference = column.features, self._references[column.name]
            if not (self._separates(names[reference]) and self._lacks_errors(column)):
                continue
            sound = [at for at, name in enumerate(names) if not self._separates(name)]
            # One sound level alone would have nothing to be compared with.
            if len(sound) > 1:
                better[names[reference]] = names[max(sound, key=column.fills.__getitem__)]
        return better

    def _separates(self, feature: str) -> bool:
        """Returns whether a note names this level, as the one on separated rows does."""
        return any(quoted(feature) in note for note in self.summary["notes"])

    def _lacks_errors(self, column: ColumnEncoding) -> bool:
        """Returns whether none of a column's contrasts has an error, for some class at least."""
        contrasts = self.summary.get("contrasts") or {}
        return any(
            all(own[name]["error"] is None for name in column.features if name in own)
            for own in ([contrasts] if self.output is None else contrasts.values())
        )

    @cached_property
    def _terms(self) -> list[_Term]:
        ranked = self.summary.get("importance", ())
        has_room = len(self._coef) <= self.most
        if not self.encodings:
            names = dict.fromkeys(chain(ranked, self.summary.get("weightiest", ()), self._coef))
            terms: Iterator[_Term] = map(self._term, names)
        else:
            by_name = {column.name: column for column in self.encodings}
            each = self.most if has_room else self.most // len(by_name)
            ordered = (by_name[name] for name in dict.fromkeys(chain(ranked, by_name)))
            limit = max(each, _FEWEST_OF_A_COLUMN)
            terms = chain.from_iterable(self._terms_of(column, limit) for column in ordered)
        return list(islice((term for term in terms if has_room or term.value != 0), self.most))

    def _terms_of(self, column: ColumnEncoding, limit: int) -> list[_Term]:
        """Returns so many of a column's terms: those that move the scores most."""
        names = column.features
        if column.kind == "text":
            weightiest = {name: -at for at, name in enumerate(self.summary.get("weightiest", ()))}
            shown = heapq.nlargest(
                limit, names, lambda name: (weightiest.get(name, -math.inf), abs(self._coef[name]))
            )
            return list(map(self._term, shown))
        if column.kind != "category":
            return list(map(self._term, names[:limit]))
        reference = self._references.get(column.name)
        origin = 0.0 if reference is None else self._coef[names[reference]]

        def size(at: int) -> float:
            distance = abs(self._coef[names[at]] - origin) * math.sqrt(column.fills[at])
            return math.inf if at == reference else distance

        places = heapq.nlargest(limit, range(len(names)), size)
        if reference is None:
            return [self._term(names[at]) for at in places]
        levels = [self._level(names[at], origin) for at in places[1:]]
        if names[reference] in self._poor_references:
            # Only the penalty, or where the solver stopped, would set these ratios.
            levels = [level._replace(effect=None) for level in levels]
        return [_Term(names[reference], None), *levels]

    def _term(self, name: str) -> _Term:
        (errors, p_values, _), value = self._statistics, self._coef[name]
        change = self.summary.get("typical_change", {}).get(name) or None
        return _Term(
            name, value, errors.get(name), p_values.get(name), change, change and change * value
        )

    def _level(self, name: str, origin: float) -> _Term:
        *_, contrasts = self._statistics
        value = self._coef[name] - origin
        # Softmax's contrasts are between two classes, and have a table of their own.
        contrast = contrasts.get(name, {}) if self.output is None else {}
        return _Term(name, value, contrast.get("error"), contrast.get("p"), effect=value)

    def _intercept(self) -> list[_Term]:
        if not self.summary.get("fit_intercept", True):
            return []
        value = self._own("intercept" if self.output is None else "class_intercept")
        for column in self.encodings:
            if column.name in self._references:
                value += self._coef[column.features[self._references[column.name]]]
        keys = () if self._references else ("intercept_error", "intercept_p_value")
        return [_Term(say("(intercept)"), value, *map(self._own, keys))]

    def _cells(self, term: _Term) -> list[str]:
        return [
            term.name,
            say("reference") if term.value is None else number(term.value),
            "" if term.error is None else number(term.error, 3),
            "" if term.p is None else _p_value(term.p),
            "" if term.change is None else _signed(term.change),
            "" if term.effect is None else self._effect(term.effect),
        ]

    def _effect(self, effect: float) -> str:
        multiplies = self.summary["classes"] or self._is_logarithmic
        return _factor(effect) if multiplies else _signed(effect)

    @cached_property
    def _is_logarithmic(self) -> bool:
        """Whether the coefficients act on the logarithm of the prediction."""
        link = described_loss(self.summary["objective"]).link
        return bool(self.summary["log_target"] or link.is_logarithm)

    @property
    def _value_heading(self) -> str:
        if (classes := self.summary["classes"]) and self.output is None:
            return say("log-odds of {name}", name=classes[1])
        return say("log of prediction") if self._is_logarithmic else say("coefficient")

    @property
    def _effect_heading(self) -> str:
        return say("odds ratio") if self.summary["classes"] else say("effect")


def _signed(value: float) -> str:
    return f"+{number(value, 3)}" if value > 0 else number(value, 3)


def _p_value(p: float) -> str:
    return f"<{_SMALLEST_P}" if p < _SMALLEST_P else number(p, 2)


def class_contrasts(summary: Mapping[str, Any], most: int) -> list[list[str]]:
    """Returns a heading and the tested contrasts of a softmax model, or nothing if it has none."""
    rows = (
        [
            name,
            contrast["against"],
            str(label),
            number(contrast["value"]),
            number(contrast["error"], 3),
            "" if contrast["p"] is None else _p_value(contrast["p"]),
            _factor(contrast["value"]),
        ]
        for label, contrasts in (summary["contrasts"] or {}).items()
        for name, contrast in contrasts.items()
        if contrast["error"] is not None
    )
    heading = [say("level"), say("against"), say("class"), say("log-odds"), say("std. error")]
    shown = list(islice(rows, most))
    return [[*heading, say("p"), say("odds ratio")], *shown] if shown else []


def _factor(exponent: float) -> str:
    return f"×{number(math.exp(min(exponent, _LARGEST_EXPONENT)), 3)}"
