"""The relative links of the README and the pages under docs/."""

import re

import pytest

from tests.support.markdown import PAGES, read_prose


def iterate_links(path):
    """Yield the target file and the anchor of each relative link in the page at `path`."""
    for target in re.findall(r"\]\(([^)\s]+)\)", read_prose(path)):
        if "://" not in target:
            file, _, anchor = target.partition("#")
            yield (path.parent / file).resolve() if file else path, anchor


def list_anchors(path):
    """Return the anchors that GitHub generates for the headings of the page at `path`."""
    headings = re.findall(r"(?m)^#+ (.+)$", read_prose(path))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_resolves(page):
    broken_links = [
        f"{file.name}#{anchor}"
        for file, anchor in iterate_links(PAGES[page])
        if not file.exists() or (anchor and anchor not in list_anchors(file))
    ]
    assert broken_links == []


def test_every_page_is_reachable_from_readme():
    visited = set()
    pending = [PAGES["README"]]
    while pending:
        if (path := pending.pop()) not in visited and path in PAGES.values():
            visited.add(path)
            pending += [file for file, _ in iterate_links(path)]
    assert visited == set(PAGES.values())
