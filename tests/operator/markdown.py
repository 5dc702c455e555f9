"""The manual's pages, parsed."""

import re
from functools import cache

from markdown_it import MarkdownIt

from tests.operator.installing import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]


@cache
def tokens(page):
    """Blocks, each followed by what is inside it."""
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def fences(page, *languages):
    return [one.content for one in tokens(page) if one.type == "fence" and one.info in languages]


def code(*pages):
    """All that is written as code, in a line or in a block."""
    return [one.content for page in pages for one in tokens(page) if one.type in ("fence", "code_inline")]


def links(page):
    found = (one for one in tokens(page) if one.type in ("link_open", "image"))
    return [one.attrs.get("href") or one.attrs["src"] for one in found]


def anchors(page):
    """As GitHub makes them of the headings."""
    every = tokens(page)
    headings = (every[place + 1].content for place, one in enumerate(every) if one.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def first_column(page, title):
    """What is written as code in the first column of the tables whose first title matches."""
    found, cells, wanted = [], 0, False
    for token, following in zip(tokens(page), tokens(page)[1:], strict=False):
        cells = 0 if token.type == "tr_open" else cells + (token.type in ("th_open", "td_open"))
        if cells == 1 and token.type == "th_open":
            wanted = re.fullmatch(title, following.content)
        elif cells == 1 and token.type == "td_open" and wanted:
            found += [one.content for one in following.children if one.type == "code_inline"]
    return found
