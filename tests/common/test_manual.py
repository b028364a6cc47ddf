"""The manual's examples run as pasted and print what it says, and its links lead somewhere."""

import functools
import re

import pytest

from tests.support.manual import PAGES, find_examples, strip_code_blocks
from tests.support.processes import ROOT

NOT_RUN_HERE = {
    "docs/reference.md",  # its examples are the docstrings', which have tests of their own
    "docs/recipes.md",  # so has each recipe
    "docs/contributing.md",  # it quotes fragments of the source
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in NOT_RUN_HERE and find_examples(page)]
)
def test_examples(page, capsys):
    """An example may build on earlier ones of its page, but each in the README stands alone."""
    scope = {}
    for example in find_examples(page):
        if page == "README.md":
            scope = {}
        scope["__name__"] = "__main__"
        example.run(scope)
        printed = capsys.readouterr().out
        if example.expected_output is not None:
            assert printed == example.expected_output


@functools.cache
def anchors(text):
    """As GitHub makes them: a heading that repeats an earlier one gets a number."""
    found = set(re.findall(r'<a (?:id|name)="([^"]+)"', text))
    for heading in re.findall(r"^#+ (.*)", strip_code_blocks(text), re.MULTILINE):
        name = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        anchor, repeats = name, 0
        while anchor in found:
            repeats += 1
            anchor = f"{name}-{repeats}"
        found.add(anchor)
    return found


def links(page):
    """The file and the anchor of each link within the repository."""
    for file, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", strip_code_blocks(PAGES[page])
    ):
        yield ((ROOT / page).parent / file if file else ROOT / page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target.read_text("utf-8")))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links("README.md")}
    assert [page for page in PAGES if (ROOT / page).resolve() not in linked] == ["README.md"]
