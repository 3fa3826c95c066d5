"""Every message is a whole template, whose placeholders are the values that it is given."""

import ast
import importlib
import pickle
import pkgutil
from pathlib import Path
from string import Formatter

import pytest

import gradrace
from gradrace import facts
from gradrace.base.messages import Plural, say
from gradrace.facts.fact import Fact

SOURCES = sorted(Path(gradrace.__file__).parent.rglob("*.py"))


def placeholders(*templates):
    """Those within a format, as in {loss:{digits} digits}, count too."""
    fields = [field for text in templates for field in Formatter().parse(text)]
    inner = [spec for _, name, spec, _ in fields if name and "{" in spec]
    names = {name for _, name, _, _ in fields if name is not None}
    return names | placeholders(*inner) if inner else names


def kinds_of(base):
    return [kind for child in base.__subclasses__() for kind in (child, *kinds_of(child))]


def test_each_facts_sentence_uses_its_own_fields():
    for module in pkgutil.iter_modules(facts.__path__):
        importlib.import_module(f"{facts.__name__}.{module.name}")
    for kind in kinds_of(Fact):
        assert kind.__module__.startswith(facts.__name__), kind
        fields = {name for base in kind.__mro__ for name in getattr(base, "__annotations__", ())}
        forms = kind.sentence[1:] if isinstance(kind.sentence, Plural) else [kind.sentence]
        assert placeholders(*forms) <= fields, kind


def worded_calls():
    """Yields each place that words a message, with its first argument and its keywords."""
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
            if is_call and node.func.id in ("InputError", "FitError", "say") and node.args:
                yield f"{path.name}:{node.lineno}", node.args[0], {k.arg for k in node.keywords}


def test_each_templates_placeholders_are_the_values_that_it_gets():
    wrong = []
    for place, template, given in worded_calls():
        parts = template.args[1:] if isinstance(template, ast.Call) else [template]
        is_literal = parts and all(isinstance(part, ast.Constant) for part in parts)
        # Without values a message is plain text, and may show braces.
        if is_literal and given and None not in given:
            counted = {template.args[0].value} if isinstance(template, ast.Call) else set()
            if placeholders(*(part.value for part in parts)) | counted != given:
                wrong.append(place)
    assert not wrong


def test_no_message_is_glued_from_pieces():
    glued = [
        place
        for place, template, _ in worded_calls()
        if isinstance(template, ast.JoinedStr | ast.BinOp)
    ]
    assert not glued


@pytest.mark.parametrize(
    ("template", "value", "expected"),
    [
        ("{x:number}", 0.00001, "1e-5"),
        ("{x:2 digits}", 1234.5, "1200"),
        ("{x:# empty rows}", 2000, "2,000 empty rows"),
        ("{x:list}", {"a": 1.0, "b": 0.5}, "a = 1, b = 0.5"),
        ("{x:shell}", "a b; c", "'a b; c'"),
        ("{x:.0%}", 0.25, "25%"),
        ("{x}", "{y.__class__}", "{y.__class__}"),
    ],
)
def test_formats(template, value, expected):
    assert say(template, x=value) == expected


def test_an_error_keeps_users_braces_when_it_crosses_processes():
    error = gradrace.InputError("there is no column {name:quoted}.", name="{a}")
    assert str(pickle.loads(pickle.dumps(error))) == "there is no column '{a}'."
