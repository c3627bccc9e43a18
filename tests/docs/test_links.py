"""The manual's links lead somewhere, and its index leaves nothing out."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("examples/*/README.md")),
]


def prose(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each link within the repository."""
    for address in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"\w+:", address):
            path, _, anchor = address.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ +(.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    broken = [(file, at) for file, at in links(page) if not file.exists() or (at and at not in anchors(file))]
    assert not broken


def test_the_index_lists_every_page():
    index = ROOT.resolve() / "docs/README.md"
    assert set(index.parent.glob("*.md")) - {file for file, _ in links(index)} == {index}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_source_files_that_a_page_names_exist(page):
    sources = [path.as_posix().replace("terrazzo_", "") for path in ROOT.glob("[!.]*/**/*.py")]
    named = re.findall(r"`([\w/]+/\w+\.py)`", prose(page))
    written_by_the_reader = [name for name in named if name.startswith("acme/")]
    missing = [
        name for name in named if not any(path.endswith(name.replace("terrazzo_", "")) for path in sources)
    ]
    assert missing == written_by_the_reader
