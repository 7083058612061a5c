"""What the manual points to is there."""

import re

import pytest

from support.manual import PAGES, ROOT, blocks, code_spans, links, sections

OF_THE_REPOSITORY = re.compile(r"(benchmarks|csrc|docs|examples|include|src|tests|tools|\.ci|\.github)/[\w./*-]*")
each_page = pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)


@each_page
def test_links_and_their_anchors_resolve(page):
    broken = []
    for link in links(page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if "://" not in link and (not target.exists() or (anchor and anchor not in sections(target))):
            broken.append(link)
    assert broken == []


@each_page
def test_named_files_exist(page):
    words = [word for span in code_spans(page.read_text("utf-8")) for word in span.split()]
    words = set(words) - {block.file_name for block in blocks(page)}  # a recipe's new files
    assert [word for word in words if OF_THE_REPOSITORY.fullmatch(word) and not list(ROOT.glob(word))] == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    reached = {ROOT / link.partition("#")[0] for link in links(readme.read_text("utf-8"))}
    assert [page.name for page in others if page not in reached] == []
