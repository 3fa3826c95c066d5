"""A fit's report, for someone who will decide from it: a page without scripts, or one figure."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import numpy as np

from gradrace.base.language import language
from gradrace.base.messages import Plural, say
from gradrace.base.wording import number, quoted
from gradrace.explaining.cycles import cycles_of
from gradrace.explaining.effects import Effect
from gradrace.explaining.inputs import Input
from gradrace.explaining.study import Study
from gradrace.facts.fact import paragraph
from gradrace.models.scoring import Outcomes
from gradrace.report import fit_text
from gradrace.report.chart import Chart
from gradrace.report.coefficients import CoefficientTable, class_contrasts
from gradrace.report.effect_charts import WHISKER, EffectCharts, importance_chart
from gradrace.report.figure import inline_svg
from gradrace.report.fit_verdict import how_good
from gradrace.report.labels import percent
from gradrace.report.model_charts import outcome_chart, penalty_chart, threshold_charts

_FLAG = re.compile(r"(?<![\w-])(--[a-z][a-z\d-]*)", re.ASCII)
_TITLES = {"regression": "Regression of {target}", "classification": "Classification of {target}"}
_MOST_EFFECTS, _MOST_NAMED, _CHARTS_IN_A_FIGURE = 9, 3, 6
# A date's cycle is drawn if its effect spans this share of the date's widest.
_LEAST_CYCLE = 0.2
# All tables of coefficients together have at most so many rows, unless a class would get fewer.
_MOST_COEFFICIENTS, _FEWEST_OF_A_CLASS = 3000, 20


class Table(NamedTuple):
    """A heading and rows. A table with a title can be folded away."""

    rows: Sequence[Sequence[str]]
    title: str = ""


class Section(NamedTuple):
    """One part of the page, in the order in which it is shown."""

    name: str
    title: str
    paragraphs: Sequence[str] = ()
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    remarks: Sequence[str] = ()


@dataclass(frozen=True)
class FitReport:
    """All that is drawn of one model. `summary` is its `to_dict`."""

    summary: Mapping[str, Any]
    study: Study
    outcomes: Outcomes
    given_title: str | None

    @property
    def title(self) -> str:
        return self.given_title or say(_TITLES[self.summary["task"]], target=self.summary["target"])

    def main_charts(self) -> list[Chart]:
        """Returns the charts of a figure: the errors, what matters, and the largest effects."""
        charts = [outcome_chart(self.outcomes, self.summary), importance_chart(self.summary)]
        last = [*self._threshold_charts[:1], *self._penalty_charts]
        return [*charts, *self._effects.charts()[: _CHARTS_IN_A_FIGURE - 2 - len(last)], *last]

    def page(self, command: str) -> str:
        """Returns the page's HTML."""
        headline, *others = how_good(self.summary, self.outcomes)
        sections = [
            self._importance_section(),
            self._effects_section(),
            self._errors_section(),
            self._thresholds_section(),
            self._coefficients_section(),
            self._making_section(),
        ]
        assets = files("gradrace.report") / "assets"
        template = jinja2.Template((assets / "fit.html").read_text("utf-8"), autoescape=True)
        html: str = template.render(
            language=language(),
            split_at_flags=_FLAG.split,
            title=self.title,
            headline=headline,
            conclusion=paragraph(others),
            warnings=self.summary.get("warnings", ()),
            sections=filter(None, sections),
            command=command,
            css=(assets / "fit.css").read_text("utf-8"),
            svg=inline_svg,
            say=say,
        )
        return html

    @cached_property
    def _clear(self) -> list[str]:
        """The columns whose importance lies clearly above its noise."""
        noise, rises = self.summary["importance_error"], self.summary["importance"]
        return [name for name, rise in rises.items() if rise > WHISKER * noise[name]]

    @cached_property
    def _effects(self) -> EffectCharts:
        drawable = [column for column in self.study.described if column.kind != "text"]
        clear = sum(column.name in self._clear for column in drawable)
        shown = drawable[: min(max(clear, _MOST_NAMED), _MOST_EFFECTS)]
        effects = dict(pair for column in shown for pair in self._effects_of(column))
        return EffectCharts(effects, self.summary)

    def _effects_of(self, column: Input) -> list[tuple[str, Effect]]:
        """Returns a column's effect and those of its cycles that matter, with the widest first."""
        cycles = cycles_of(column, self.study.inputs) if column.name in self._clear else []
        effects = {column.name: self.study.effect(column)}
        effects |= {cycle.name: self.study.effect(cycle) for cycle in cycles}
        spans = {name: np.ptp(each.predictions, axis=0).max() for name, each in effects.items()}
        least = _LEAST_CYCLE * max(spans.values())
        names = [name for name, span in spans.items() if span > least or name == column.name]
        return [(name, effects[name]) for name in sorted(names, key=lambda name: -spans[name])]

    @cached_property
    def _threshold_charts(self) -> list[Chart]:
        return threshold_charts(self.study.odds, self.summary) if self.study.odds else []

    @cached_property
    def _penalty_charts(self) -> list[Chart]:
        penalty = self.summary["penalty"]
        return [penalty_chart(penalty)] if penalty and penalty["tried"] else []

    def _importance_section(self) -> Section:
        leaders = say("No column matters clearly more than noise.")
        if self._clear:
            leaders = say(
                Plural(
                    "names",
                    "The model relies on {names:and}.",
                    "The model relies most on {names:and}.",
                ),
                names=list(map(quoted, self._clear[:_MOST_NAMED])),
            )
        about = say(
            "Each bar shows how much worse it predicts when one column is shuffled. The thin line "
            "is the range that chance leaves: where it reaches 0, the column may not matter."
        )
        return Section(
            "importance",
            say("What matters"),
            [paragraph([leaders, about])],
            [importance_chart(self.summary)],
            remarks=fit_text.stand_ins(self.summary),
        )

    def _effects_section(self) -> Section | None:
        if not self._effects.effects:
            return None
        about = say(
            "Each chart shows the average prediction if every row had that value, and kept its "
            "other columns. The curves share one scale, and only values that rows have are drawn. "
            "They show what the model has learnt, which need not be cause and effect."
        )
        return Section("effects", say("In which direction"), [about], self._effects.charts())

    def _errors_section(self) -> Section:
        return Section(
            "errors",
            say("Where it errs"),
            charts=[outcome_chart(self.outcomes, self.summary)],
            tables=[Table(fit_text.score_table(self.summary))],
            remarks=fit_text.rare_class(self.summary),
        )

    def _thresholds_section(self) -> Section | None:
        if not self._threshold_charts:
            return None
        about = say(
            "A row is flagged as {name:quoted} if its probability reaches the threshold, which is "
            "0.5 unless predict --threshold sets another. Recall is the share of the true "
            "{name:quoted} rows that are flagged, and precision the share of flags that are right. "
            "False alarms are the share of the other rows that are flagged.",
            name=str(self.summary["classes"][1]),
        )
        headings = {
            "flagged": say("flagged"),
            "recall": say("recall"),
            "precision": say("precision"),
            "false_positive_rate": say("false alarms"),
            "accuracy": say("accuracy"),
        }
        rows = [[say("threshold"), *headings.values()]]
        for rates in self.summary["thresholds"]:
            shares = ("-" if rates[key] is None else percent(rates[key]) for key in headings)
            rows.append([number(rates["threshold"]), *shares])
        title = say("Where to draw the line")
        return Section("thresholds", title, [about], self._threshold_charts, [Table(rows)])

    def _coefficients_section(self) -> Section | None:
        if "class_coef" in self.summary:
            return self._class_coefficients_section()
        if "coef" not in self.summary:
            return None
        table = CoefficientTable(self.summary, self.study.inputs.encodings, _MOST_COEFFICIENTS)
        about = table.remarks()
        if classes := self.summary["classes"]:
            meaning = say(
                "They are log-odds of {second} against {first}. A positive one favours {second}.",
                first=classes[0],
                second=classes[1],
            )
            about.insert(0, meaning)
        title = say("The coefficients")
        return Section("coefficients", title, [paragraph(about)], tables=[Table(table.rows())])

    def _class_coefficients_section(self) -> Section:
        summary, classes = self.summary, self.summary["classes"]
        most = max(_MOST_COEFFICIENTS // len(classes), _FEWEST_OF_A_CLASS)
        of_classes = [
            CoefficientTable(summary, self.study.inputs.encodings, most, at)
            for at in range(len(classes))
        ]
        tables = [Table(own.rows(), str(classes[at])) for at, own in enumerate(of_classes)]
        if contrasts := class_contrasts(summary, _MOST_COEFFICIENTS):
            title = say("Levels, for each class against {name}", name=summary["reference_class"])
            tables.append(Table(contrasts, title))
        meaning = say("Each class's coefficients are log-odds against the average class.")
        about = paragraph([meaning, *of_classes[0].remarks()])
        return Section("coefficients", say("The coefficients"), [about], tables=tables)

    def _making_section(self) -> Section:
        summary = self.summary
        return Section(
            "making",
            say("How it was made"),
            [fit_text.opening(summary), *fit_text.plain_notes(summary), *fit_text.work(summary)],
            self._penalty_charts,
            [Table(fit_text.recipe_table(summary))] if fit_text.is_blend(summary) else [],
        )
