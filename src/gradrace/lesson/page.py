"""Builds the lesson's page: one file that holds both languages, its data and its scripts."""

import json
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from gradrace.base.language import LANGUAGES, language
from gradrace.base.wording import number
from gradrace.lesson.chapters import CHAPTERS, Chapter
from gradrace.lesson.figures import scene_data
from gradrace.lesson.mathml import with_mathml

# A line does not break within a point.
_COMMA = ",\N{NO-BREAK SPACE}"
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@np.errstate(all="ignore")
def page() -> str:
    """Returns the lesson as HTML. It opens in the present language."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gradrace.lesson", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=as_text,
    )
    templates.filters["digits"] = as_text
    chapters = {make.__name__: make() for make in CHAPTERS}
    # Each text has a macro for each chapter, and the `words` of the page and its figures.
    texts: dict[str, Any] = {
        code: templates.get_template(f"{code}.html").module for code in LANGUAGES
    }
    data = {
        "words": {code: text.words for code, text in texts.items()},
        "figures": {name: _figure(chapter) for name, chapter in chapters.items()},
    }
    assets = files("gradrace.lesson") / "assets"
    scripts = [
        files("gradrace.report") / "assets" / "runs.js",
        *(assets / name for name in ("plot.js", "panels.js", "figure.js", "lesson.js")),
    ]
    return templates.get_template("page.html").render(
        language=language(),
        words=data["words"],
        chapters={code: _typeset(text, chapters) for code, text in texts.items()},
        # With no < left in it, the data cannot end its script element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c"),
        css=(assets / "lesson.css").read_text("utf-8"),
        scripts=[script.read_text("utf-8") for script in scripts],
    )


def as_text(value: Any, digits: int = 3) -> Any:
    """Returns a number or a point as a textbook prints it, and anything else as it is.

    >>> as_text(-3.3554e-5)
    '−3.36×10⁻⁵'
    """
    if isinstance(value, np.ndarray):
        return f"({_COMMA.join(as_text(float(each), digits) for each in value)})"
    if not isinstance(value, float):
        return value
    mantissa, _, exponent = number(value, digits).partition("e")
    power = f"×10{exponent.translate(_SUPERSCRIPTS)}" if exponent else ""
    return mantissa.replace("-", "−") + power


def _figure(chapter: Chapter) -> dict[str, Any]:
    return {name: scene_data(scene) for name, scene in chapter.scenes.items()}


def _typeset(text: Any, chapters: dict[str, Chapter]) -> dict[str, str]:
    """Returns each chapter's HTML in one language, with its numbers and its formulas."""
    return {
        name: with_mathml(str(getattr(text, name)(chapter.numbers)))
        for name, chapter in chapters.items()
    }
