"""The manual's links lead to files and headings that exist."""

import re

import pytest

from tests.manual import PAGES, ROOT


def prose(text):
    return re.sub(r"(?s)```.*?```", "", text)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page.read_text("utf-8")))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = ROOT / name
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(PAGES[name])):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
