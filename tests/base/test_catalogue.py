"""Every message has a translation that takes the same values, and no translation is stale."""

import re
import runpy
from pathlib import Path
from string import Formatter

import polib
import pytest

from gradrace.base.language import CATALOGUES

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "catalogue.py"))
ENTRIES = polib.pofile(str(CATALOGUES / "zh.po"), check_for_duplicates=False)
CURE = "Run `python tools/catalogue.py update`, and fill in what it lists."
LISTS = "list", "and", "or", "clauses", "semicolons", "commas"


def pairs():
    """Each English template, in its plural if it has one, with its translation."""
    for entry in ENTRIES.translated_entries():
        yield entry.msgid_plural or entry.msgid, entry.msgstr or entry.msgstr_plural[0]


def placeholders(template):
    """Each name with its format. A translation may choose another noun or list separator."""

    def kind(spec, conversion):
        if spec.startswith("# ") or spec == ",":
            return "count"
        return "list" if spec in LISTS else "quoted" if conversion or spec == "shell" else spec

    fields = Formatter().parse(template)
    return {(name, kind(spec, how)) for _, name, spec, how in fields if name is not None}


@pytest.fixture(scope="module")
def messages():
    return set(TOOL["messages"]())


def test_every_message_is_translated(messages):
    done = {(entry.msgid, entry.msgid_plural) for entry in ENTRIES.translated_entries()}
    assert len(messages) > 1000
    assert not messages - done, CURE


def test_no_entry_is_stale_or_repeated(messages):
    keys = [(entry.msgid, entry.msgid_plural) for entry in ENTRIES]
    assert not set(keys) - messages, CURE
    assert len({one for one, _ in keys}) == len(keys)


def test_translations_keep_their_placeholders():
    assert not [pair for pair in pairs() if placeholders(pair[0]) != placeholders(pair[1])]


def test_translations_keep_what_is_to_be_typed():
    typed = re.compile(r"(?<![\w-])--[a-z][a-z\d-]*|`[^`]+`", re.ASCII)
    changed = [pair for pair in pairs() if len({frozenset(typed.findall(t)) for t in pair}) > 1]
    assert not changed


def test_every_sentence_becomes_chinese():
    def is_sentence(template):
        return len(re.findall("[a-z]{2,}", re.sub(r"\{[^}]*\}", "", template))) > 2

    english = [one for one, other in pairs() if is_sentence(one) and other.isascii()]
    assert not english


def test_the_script_follows_variables_and_constants_to_a_template(tmp_path):
    source = tmp_path / "words.py"
    source.write_text(
        'TITLES = {"key": "From a table."}\n'
        "def describe(kind, many):\n"
        '    """No {message} is here."""\n'
        '    text = "One." if many else "Other."\n'
        '    count = Plural("n", "1 row", "{n} rows")\n'
        '    return say(text), say(TITLES[kind]), say(count, n=1), f"not {kind}", "unworded"\n'
    )
    expected = {("From a table.", ""), ("One.", ""), ("Other.", ""), ("1 row", "{n} rows")}
    assert set(TOOL["Module"](source).messages()) == expected
