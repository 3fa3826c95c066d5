"""What the page can ask of Python. A question holds all that it needs, so nothing is kept."""

import base64
import binascii
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gradrace.api.race import race
from gradrace.api.result import Race
from gradrace.api.sources import Typed, is_data
from gradrace.base.checks import to_whole_number
from gradrace.base.errors import InputError
from gradrace.report.live import MOST_PARAMETERS, MOST_STEPS, live
from gradrace.report.look import Look
from gradrace.report.maps import Maps
from gradrace.report.page import as_json

MOST_CHARACTERS, _USUAL_STEPS = 2000, 1000
_TEXTS = "text", "table", "target", "formula"


def answer(question: Any) -> str:
    """JSON. `want` is "race", "verdicts" or "page"."""
    if not isinstance(question, dict) or any(
        not isinstance(question.get(key, ""), str) for key in _TEXTS
    ):
        raise InputError("the request is not one that the page sends.")
    if max(len(question.get(key, "")) for key in _TEXTS if key != "table") > MOST_CHARACTERS:
        raise InputError(f"the limit here is {MOST_CHARACTERS:,} characters. Use `gradrace race`.")
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        result = _raced(question, Path(folder, "table"))
        pictures, look = result._pictures, Look()
        if question.get("want") == "verdicts":
            lines = [f"{run.optimizer}: {run.verdict}. {run.reason}" for run in result.runs]
            return as_json({"verdicts": lines})
        if question.get("want") == "page":
            command = result.command.replace(str(Path(folder, "table")), "FILE")
            return as_json({"page": pictures.page(look, command=command)})
        subject = pictures.subject(replace(look, view="paths"))
        if not (found := subject.traced and live(Maps(subject, look), any_table=True)):
            raise InputError(
                f"{pictures.story(look, False).background[0][:200]} The page takes up to "
                f"{MOST_PARAMETERS} variables or {MOST_PARAMETERS - 1} features, and two classes. "
                "For a table, name another target, or type a formula such as y = a*x + b with two "
                "of its columns."
            )
        story = pictures.story(look, with_advice=False)
        return as_json({"live": found, "story": replace(story, command=""), "words": story.words})


def _raced(question: Mapping[str, Any], file: Path) -> Race:
    """Only these keys reach the race, so that no question can name a file or an address."""
    given: dict[str, Any] = {
        key: question[key] for key in _TEXTS[2:] if question.get(key, "").strip()
    }
    given |= {key: question.get(key) for key in ("start", "noise", "optimizer")}
    source: Any = Typed(question.get("text", ""))
    if question.get("table"):
        try:
            (source := file).write_bytes(base64.b64decode(question["table"], validate=True))
        except binascii.Error:
            raise InputError("the table did not arrive whole. Open it again.") from None
    is_table = is_data(source, False)
    length = question.get("length") or (None if is_table else _USUAL_STEPS)
    unit = "epochs" if is_table else "steps"
    given[unit] = length and to_whole_number(unit, length, 1, MOST_STEPS)
    return race(source, **given)
