"""The README and the pages under docs/, parsed."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


class Block(NamedTuple):
    language: str
    file_name: str  # if the fence gives one after the language
    text: str
    line: int  # of the fence


@functools.cache
def _tokens(markdown):
    return MarkdownIt("commonmark").enable("table").parse(markdown)


def blocks(page):
    fences = (token for token in _tokens(page.read_text("utf-8")) if token.type == "fence")
    return [Block(*fence.info.partition(" ")[::2], fence.content, fence.map[0] + 1) for fence in fences]


def _inline(markdown, kind):
    return [child for token in _tokens(markdown) for child in token.children or () if child.type == kind]


def code_spans(markdown):
    return [span.content for span in _inline(markdown, "code_inline")]


def links(markdown):
    images = [image.attrs["src"] for image in _inline(markdown, "image")]
    return [link.attrs["href"] for link in _inline(markdown, "link_open")] + images


def sections(page):
    """By GitHub's anchors. A section's text holds those below it, and the empty anchor's is the whole page."""
    text = page.read_text("utf-8")
    lines, tokens = text.splitlines(), _tokens(text)
    headings = [
        (token.map[0], token.tag, "".join(child.content for child in tokens[index + 1].children))
        for index, token in enumerate(tokens)
        if token.type == "heading_open"
    ]
    found = {"": text}
    for index, (start, level, title) in enumerate(headings):
        end = next((line for line, other, _ in headings[index + 1 :] if other <= level), len(lines))
        found.setdefault(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-"), "\n".join(lines[start:end]))
    return found


def table_rows(markdown):
    """Each row of each table, from its columns' titles to its cells' Markdown."""
    rows, titles, cells = [], [], []
    for token in _tokens(markdown):
        if token.type == "tr_open":
            cells = []
        elif token.type == "inline":
            cells.append(token.content)
        elif token.type == "thead_close":
            titles = rows.pop()[1]
        elif token.type == "tr_close":
            rows.append((titles, list(cells)))
    return [dict(zip(names, values, strict=True)) for names, values in rows]
