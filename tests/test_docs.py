"""The commands in the manual print what it shows. pytest runs its Python examples as doctests."""

import re
import shlex
from pathlib import Path

import pytest
from helpers import command

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("README*.md"), *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def sessions(page):
    """Returns the commands that share a folder: all of a guide, or one block of another page."""
    found = blocks(page, "console")
    return ["".join(found)] if found and page.parent.name == "guides" else found


SESSIONS = {
    f"{page.name}-{number}": session
    for page in PAGES
    for number, session in enumerate(sessions(page))
}
# The code in the manual that writes each of these tables.
MAKERS = {
    name: code
    for page in PAGES
    for code in blocks(page, "python")
    for name in re.findall(r'(?:_csv|savetxt)\("(\w+\.csv)"', code)
    if f'read_csv("{name}"' not in code
}


@pytest.mark.parametrize("name", SESSIONS)
def test_commands(name, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = re.findall(r"-o (\S+)", SESSIONS[name])
    for example in re.split(r"^\$ gradrace ", SESSIONS[name], flags=re.M)[1:]:
        typed, *shown = example.splitlines()
        args = shlex.split(typed)
        for arg in args:
            if not arg.endswith(".csv") or arg in outputs or Path(arg).exists():
                continue
            if arg in MAKERS:
                exec(MAKERS[arg], {})
            else:
                Path(arg).symlink_to(request.getfixturevalue("data_dir").resolve() / arg)
        result = command(*args)
        assert result.returncode == (2 if example.count("\nerror:") else 0), result.stderr
        printed = " ".join((result.stdout + result.stderr).split())
        for piece in "\n".join(shown).split("..."):
            for line in piece.splitlines():
                assert " ".join(line.split()) in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            # GitHub drops punctuation from anchors.
            plain = [re.sub(r"[^\w -]", "", heading) for heading in headings]
            assert anchor in [heading.lower().replace(" ", "-") for heading in plain]
