"""Every link in the manual, and every page that another file names, exists."""

import functools
import itertools
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
OTHER_DIRECTORIES = ("src", "tests", "bench", "dashboards", "deploy", "policies", "examples", ".ci")
NOT_OUR_WORDS = re.compile(
    r"(?<![a-z])(?:aftermath|courier|door|doorstep|errand|passage|patience|porch|roster|steward|stranger|warden"
    r"|whereabouts|folder(?![\"`]))s?(?![a-z])",  # `folder` is also a key of stored and printed JSON
    re.IGNORECASE,
)


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    """Each link and image that stays in the repository: as written, its file and its anchor."""
    for block in tokens(page):
        for token in block.children or ():
            written = token.attrGet("href") or token.attrGet("src")
            if written and not (url := urlsplit(written)).scheme:
                yield written, (page.parent / unquote(url.path or page.name)).resolve(), unquote(url.fragment)


def anchors(page):
    """As GitHub names headings."""
    seen = Counter()
    for opening, heading in itertools.pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(token.content for token in heading.children)
            name = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1


def broken(page):
    return [
        f"{page.name}: {written}"
        for written, file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def test_every_link_and_anchor_resolves():
    assert [link for page in PAGES for link in broken(page)] == []


def missing_pages(text):
    """The paths of manual pages in a text that name no page, or no heading of it."""
    return [
        found[0]
        for found in re.finditer(r"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?", text)
        if not (page := ROOT / found[1]).exists() or (found[2] and found[2] not in anchors(page))
    ]


def other_files():
    files = [ROOT / "pyproject.toml"]
    files += [file for directory in OTHER_DIRECTORIES for file in (ROOT / directory).rglob("*")]
    return [
        file for file in files if file.is_file() and file.suffix != ".pyc" and not file.samefile(__file__)
    ]


def test_every_page_that_another_file_names_exists():
    assert [
        f"{file.relative_to(ROOT)}: {path}"
        for file in other_files()
        for path in missing_pages(file.read_text(errors="replace"))
    ] == []


def test_no_file_uses_a_metaphor_in_place_of_the_fields_own_word():
    assert NOT_OUR_WORDS.findall("a Folder, the_door, outdoors") == ["Folder", "door"]
    assert [
        f"{file.relative_to(ROOT)}: {word}"
        for file in (*PAGES, *other_files())
        if not file.is_relative_to(ROOT / "tests/release/data")
        for word in NOT_OUR_WORDS.findall(file.read_text(errors="replace"))
    ] == []


def test_a_missing_page_is_noticed():
    text = "See docs/security.md, docs/security.md#security, docs/security.md#none and docs/guides/none.md."
    assert missing_pages(text) == ["docs/security.md#none", "docs/guides/none.md"]


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# `a b`, c\n\n```\n# code\n[no link](x.md)\n```\n\n[fine](#a-b-c) [fine](a.md)\n\n"
        "| table |\n|---|\n| [no heading](a.md#code) ![no file](b.png) |\n"
    )
    assert broken(page) == ["a.md: a.md#code", "a.md: b.png"]
