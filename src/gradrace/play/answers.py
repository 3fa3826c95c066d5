"""What the page can ask of Python. A question holds all that it needs, so nothing is kept."""

import base64
import binascii
import shlex
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradrace.api.pictures import Pictures
from gradrace.api.race import race
from gradrace.api.result import Race
from gradrace.api.sources import Typed, is_data
from gradrace.base.checks import to_whole_number
from gradrace.base.errors import FitError, InputError
from gradrace.base.messages import say
from gradrace.diagnosis.outcome import Outcome
from gradrace.play.shown import as_on_the_page
from gradrace.play.wording import error_for_the_page, for_the_page, refuse_unknown_name
from gradrace.report.drawn_race import DrawnRace
from gradrace.report.live import MOST_PARAMETERS, MOST_STEPS, live
from gradrace.report.maps import Maps
from gradrace.report.page_data import as_json
from gradrace.report.picture_options import PictureOptions

MOST_CHARACTERS, _USUAL_STEPS = 2000, 1000
_TEXTS = "text", "table", "file", "target", "formula"


def answer(question: Any) -> str:
    """Returns the JSON for a question, whose `want` is "race", "verdicts" or "page"."""
    if not isinstance(question, dict) or any(
        not isinstance(question.get(key, ""), str) for key in _TEXTS
    ):
        raise InputError("the request is not one that the page sends.")
    if max(len(question.get(key, "")) for key in _TEXTS if key != "table") > MOST_CHARACTERS:
        raise InputError(
            "the limit here is {most:,} characters. Use `gradrace race`.", most=MOST_CHARACTERS
        )
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        table = _Upload(Path(folder, "table"), question.get("file") or "FILE")
        try:
            return as_json(_reply(question, _raced(question, table.path), table))
        except (InputError, FitError) as error:
            raise InputError(error_for_the_page(table.named_in(str(error)))) from None


class _Upload(NamedTuple):
    """Where the user's table lies while it is raced, and the name by which the user knows it."""

    path: Path
    name: str

    def named_in(self, text: str) -> str:
        return text.replace(str(self.path), self.name)

    def named_in_command(self, command: str) -> str:
        return command.replace(shlex.quote(str(self.path)), shlex.quote(self.name))


def _reply(question: Mapping[str, Any], result: Race, table: _Upload) -> dict[str, Any]:
    """Returns what the question wants to know of its race."""
    if question.get("want") == "verdicts":
        verdicts = _verdicts(result._outcome, question.get("moved"))
        return {"verdicts": list(map(for_the_page, verdicts))}
    if question.get("want") == "page":
        return {"page": _page_to_save(result, table)}
    story = result._pictures.page_text(PictureOptions(), with_advice=False)
    conclusion, background = (
        [kept for line in lines if (kept := for_the_page(table.named_in(line)))]
        for lines in (story.conclusion, story.background)
    )
    if not (found := _live(result._outcome)):
        raise InputError(
            "{problem} The page takes up to {variables} variables or {features} features, and "
            "two classes. For a table, name another target, or type a formula such as "
            "y = a*x + b with two of its columns.",
            problem=background[0][:200],
            variables=MOST_PARAMETERS,
            features=MOST_PARAMETERS - 1,
        )
    story = replace(story, conclusion=conclusion, background=background, command="")
    return {"live": found, "story": story, "words": story.words}


def _page_to_save(result: Race, table: _Upload) -> str:
    """Returns the race's report. Its commands name the user's own file."""
    story = result._pictures.page_text(PictureOptions())
    return result._pictures.page(
        PictureOptions(),
        background=list(map(table.named_in, story.background)),
        command=table.named_in_command(story.command),
        advice=story.advice and (story.advice[0], table.named_in_command(story.advice[1])),
    )


def _live(whole: Outcome) -> dict[str, Any] | None:
    """Returns what the page needs to draw the race's best runs, and to take them again."""
    if whole.problem.size > MOST_PARAMETERS:
        return None
    shown = as_on_the_page(whole, DrawnRace(whole).shown)
    drawn = Pictures(shown, [], "").drawn_race(PictureOptions("paths"))
    if not drawn.paths:
        return None
    found = live(Maps(drawn, drawn.paths, PictureOptions()), any_table=True)
    return found and found | {"allRows": whole.problem.rows}


def _verdicts(whole: Outcome, moved: Any) -> list[str]:
    """Returns a line for each of the page's runs. `moved` is their start, as training sees it."""
    shown = as_on_the_page(whole, whole.records, moved)
    verdicts = shown.diagnosis.verdicts(shown.records)
    return [
        say(
            "{label}: {verdict}. {reason}",
            label=run.setup.optimizer.name,
            verdict=say(verdict.name),
            reason=verdict.reason,
        )
        for run, verdict in zip(shown.records, verdicts, strict=True)
    ]


def _raced(question: Mapping[str, Any], file: Path) -> Race:
    """Returns the race for a question.

    Only a few of its keys are passed on, so that no question can name a file or an address.
    """
    given: dict[str, Any] = {
        key: question[key] for key in ("target", "formula") if question.get(key, "").strip()
    }
    given |= {key: question.get(key) for key in ("start", "noise", "optimizer")}
    source: Any = Typed(question.get("text", ""))
    if question.get("table"):
        try:
            file.write_bytes(base64.b64decode(question["table"], validate=True))
        except binascii.Error:
            raise InputError("the table did not arrive whole. Open it again.") from None
        source = file
    else:
        refuse_unknown_name(source)
    is_table = is_data(source, False)
    length = question.get("length") or (None if is_table else _USUAL_STEPS)
    unit = "epochs" if is_table else "steps"
    given[unit] = length and to_whole_number(unit, length, 1, MOST_STEPS)
    return race(source, **given)
