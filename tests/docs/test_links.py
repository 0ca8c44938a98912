"""Every relative link leads to a file, and every anchor to a heading."""

import re

import pytest

from tests.docs.manual import MANUAL, PROJECT, name_of, prose_of


def links_of(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose_of(page))
    return [target for target in targets if not re.match(r"\w+:", target)]


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", sorted({*MANUAL, *PROJECT.glob("*.md")}), ids=name_of)
def test_links_resolve(page):
    assert [link for link in links_of(page) if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    readme, *pages = MANUAL
    assert set(map(name_of, pages)) <= set(links_of(readme))
