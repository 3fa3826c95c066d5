"""The commands in the manual print what it shows. pytest runs its Python examples as doctests."""

import re
import shlex
from pathlib import Path

import pytest
from helpers import command

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("README*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"```console\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_commands(name, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in re.split(r"^\$ gradrace ", BLOCKS[name], flags=re.M)[1:]:
        typed, *shown = example.splitlines()
        args = shlex.split(typed)
        for arg in args:
            if arg.endswith(".csv") and arg not in re.findall(r"-o (\S+)", BLOCKS[name]):
                (tmp_path / arg).unlink(missing_ok=True)
                (tmp_path / arg).symlink_to(request.getfixturevalue("data_dir").resolve() / arg)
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
