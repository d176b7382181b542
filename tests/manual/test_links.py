"""Every link leads to a file and a heading that exist, and every page can be reached."""

import os

import pytest

from tests.manual.pages import PAGES, ROOT, anchors_of, links_of


def destination(page, link):
    """The file that a link on `page` leads to, named from the root, and the anchor in it."""
    path, _, anchor = link.partition("#")
    return os.path.normpath(os.path.join(os.path.dirname(page), path)) if path else page, anchor


def leads_somewhere(page, link):
    path, anchor = destination(page, link)
    return (ROOT / path).exists() and (not anchor or anchor in anchors_of(path))


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    assert [link for link in links_of(page) if not leads_somewhere(page, link)] == []


def test_broken_links_are_noticed():
    assert leads_somewhere("docs/api.md", "tapes.md#jit")
    for link in ("absent.md", "tapes.md#absent", "#jit", "README.md"):
        assert not leads_somewhere("docs/api.md", link)


def test_every_page_is_linked_from_another():
    linked = {"README.md"}
    for page in PAGES:
        linked |= {destination(page, link)[0] for link in links_of(page)} - {page}
    assert set(PAGES) - linked == set()
