"""Finds the templates of gradrace's messages, and holds the catalogues to them.

    python tools/catalogue.py            lists what is untranslated, as entries to fill in
    python tools/catalogue.py update     rewrites the catalogues: adds those, and drops stale ones

A template is text that reaches one of `WORDING`, a fact's `sentence`, or any other text with a
named placeholder. The script follows variables, constants and imports to the text.
"""

import ast
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import polib

PACKAGE = Path(__file__).parents[1] / "src" / "gradrace"
# The PyTorch part and what is written into an ONNX file stay in English.
ENGLISH_ONLY = "torch/", "facts/checks.py", "facts/frameworks.py", "facts/torch_", "export/dates.py"
# The calls that word a template. A formula's `error` may take a position before it.
WORDING = "say", "translated", "translatable", "InputError", "FitError", "NotMeasured", "error"
_PLACEHOLDER = re.compile(r"\{[a-z]\w*(![rs])?(:[^{}]*(\{\w+\}[^{}]*)?)?\}")
_PROSE = re.compile(r"[A-Za-z]{2}")
_IN_PAGE = re.compile(r"""\b(?:say|translated)\(\s*("(?:[^"\\]|\\.)*")""")

# A template, and its plural form or "".
Message = tuple[str, str]


class Module:
    """One source file, with the values that its names are given."""

    def __init__(self, path: Path) -> None:
        self.tree = ast.parse(path.read_text("utf-8"))
        nodes = list(ast.walk(self.tree))
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}

    def messages(self) -> Iterator[Message]:
        """Yields each message that is worded here."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Call):
                if _name_of(node.func) in WORDING:
                    for argument in node.args:
                        yield from self.texts(argument)
                elif _name_of(node.func) == "Plural":
                    yield from self.texts(node)
            elif isinstance(node, ast.Assign) and _name_of(node.targets[0]) == "sentence":
                if isinstance(self._parents[node], ast.ClassDef):
                    yield from self.texts(node.value)
            elif isinstance(node, ast.Constant) and self._has_placeholders(node):
                yield node.value, ""

    def texts(self, node: ast.AST, seen: frozenset[ast.AST] = frozenset()) -> Iterator[Message]:
        """Yields each literal text that an expression may stand for."""
        match node:
            case ast.Constant(str(text)) if re.search(r"\w", text):
                yield text, ""
            case ast.Call(ast.Name("Plural"), [_, ast.Constant(one), ast.Constant(many)]):
                yield one, many
            case ast.Name(name) if node not in seen:
                for module, value in self._values_of(name, node):
                    yield from module.texts(value, seen | {node})
            case _:
                for part in _parts(node):
                    yield from self.texts(part, seen)

    def _has_placeholders(self, node: ast.Constant) -> bool:
        """Returns whether this is words around a placeholder, which nothing else formats."""
        parent = self._parents[node]
        if isinstance(parent, ast.Expr | ast.JoinedStr | ast.Attribute):
            return False
        if isinstance(parent, ast.Call) and _name_of(parent.func) in ("Plural", "Punctuation"):
            return False
        words, count = _PLACEHOLDER.subn("", node.value) if isinstance(node.value, str) else ("", 0)
        return bool(count and " " in words and _PROSE.search(words) and "\n" not in words)

    def _values_of(self, name: str, use: ast.AST) -> Iterator[tuple["Module", ast.AST]]:
        """Yields what the name is set to, in the innermost function that sets it or at the top."""
        scope = use
        while scope is not self.tree:
            scope = self._parents[scope]
            if isinstance(scope, ast.FunctionDef):
                values = [value for node in ast.walk(scope) for value in _assigned(name, node)]
                if values or name in (argument.arg for argument in scope.args.args):
                    yield from ((self, value) for value in values)
                    return
        for node in self.tree.body:
            yield from ((self, value) for value in _assigned(name, node))
            is_import = isinstance(node, ast.ImportFrom) and name in (a.name for a in node.names)
            if is_import and name.isupper() and node.module.startswith("gradrace."):
                other = module_at(PACKAGE.joinpath(*node.module.split(".")[1:]).with_suffix(".py"))
                yield from other._values_of(name, other.tree)


def _name_of(node: ast.AST) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _parts(node: ast.AST) -> list[ast.AST]:
    """Returns the parts of an expression that its value may come from."""
    match node:
        case ast.IfExp(_, one, other) | ast.BinOp(one, ast.BitOr(), other):
            return [one, other]
        case ast.Dict(_, parts) | ast.Tuple(parts) | ast.List(parts) | ast.BoolOp(_, parts):
            return list(parts)
        case ast.Subscript(whole) | ast.Attribute(whole) | ast.Starred(whole):
            return [whole]
        case ast.Call(ast.Attribute(whole, "get" | "items" | "values")):
            return [whole]
        case ast.Call(ast.Name(record), fields) if record.lstrip("_")[:1].isupper():
            return list(fields)
    return []


def _assigned(name: str, node: ast.AST) -> list[ast.AST]:
    """Returns what a statement puts into the variable of this name."""
    match node:
        case (
            ast.Assign([target], value)
            | ast.AnnAssign(target, _, ast.AST() as value)
            | ast.NamedExpr(target, value)
            | ast.For(target, value)
            | ast.comprehension(target, value)
            | ast.Call(ast.Attribute(target, "append"), [value])
        ):
            names = list(map(_name_of, getattr(target, "elts", [target])))
            if name in names:
                is_pairwise = len(names) > 1 and isinstance(node, ast.Assign)
                is_pairwise &= isinstance(value, ast.Tuple)
                return [value.elts[names.index(name)] if is_pairwise else value]
    return []


module_at = cache(Module)


def messages() -> dict[Message, str]:
    """Returns every message that is to be translated, with the first file that words it."""
    found: dict[Message, str] = {}
    for path in sorted([*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.html")]):
        place = path.relative_to(PACKAGE).as_posix()
        if place.startswith(ENGLISH_ONLY):
            continue
        if path.suffix == ".py":
            own = sorted(module_at(path).messages())
        else:
            own = [(ast.literal_eval(t), "") for t in _IN_PAGE.findall(path.read_text("utf-8"))]
        for message in own:
            found.setdefault(message, place)
    # A catalogue cannot hold one text both alone and as the singular of a pair.
    singulars = {one for one, many in found if many}
    return {each: at for each, at in found.items() if each[1] or each[0] not in singulars}


def updated(catalogue: polib.POFile) -> polib.POFile:
    """Returns the catalogue with an entry for each message and no other, in the source's order."""
    known = {(entry.msgid, entry.msgid_plural): entry for entry in catalogue}
    result = polib.POFile(wrapwidth=0)
    result.header, result.metadata = catalogue.header, catalogue.metadata
    for (one, many), place in messages().items():
        blank = polib.POEntry(msgid=one, msgid_plural=many, msgstr_plural={0: ""} if many else {})
        result.append(entry := known.get((one, many), blank))
        entry.occurrences = [(place, "")]
    return result


def main(arguments: list[str]) -> int:
    """Lists the untranslated entries, and returns 1 if there are any."""
    missing = []
    for path in sorted(PACKAGE.glob("locales/*.po")):
        catalogue = updated(polib.pofile(str(path)))
        missing += catalogue.untranslated_entries()
        if arguments == ["update"]:
            catalogue.save(str(path))
    print(*(entry.__unicode__(wrapwidth=0) for entry in missing), sep="\n")
    print(f"{len(missing)} untranslated", file=sys.stderr)
    return int(bool(missing))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
