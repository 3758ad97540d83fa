"""Parsing the README and the pages under docs/."""

import re

from tests.support.paths import PROJECT_ROOT

PAGES = {
    path.stem: path
    for path in [PROJECT_ROOT / "README.md", *sorted(PROJECT_ROOT.glob("docs/*.md"))]
}

_FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def list_blocks(page, *languages, before_heading=None):
    """Return the language and the text of each fenced block of `page` in one of `languages`.

    With `before_heading`, the page ends at the first line that starts with that string.
    """
    markdown = PAGES[page].read_text()
    if before_heading:
        markdown = markdown[: markdown.index(f"\n{before_heading}")]
    all_blocks = _FENCED_BLOCK.findall(markdown)
    return [(language, text) for language, text in all_blocks if language in languages]


def list_code(page, language, before_heading=None):
    """Return the text of each fenced block of `page` in `language`."""
    return [text for _, text in list_blocks(page, language, before_heading=before_heading)]


def read_prose(path):
    """Return the Markdown file at `path` without its fenced blocks."""
    return _FENCED_BLOCK.sub("", path.read_text())
