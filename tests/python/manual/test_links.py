"""What the manual points to is there."""

from support.manual import PAGES, ROOT, each_page, links, sections


@each_page
def test_links_and_their_anchors_resolve(page):
    broken = []
    for link in links(page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if "://" not in link and (not target.exists() or (anchor and anchor not in sections(target))):
            broken.append(link)
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    reached = {ROOT / link.partition("#")[0] for link in links(readme.read_text("utf-8"))}
    assert [page.name for page in others if page not in reached] == []
