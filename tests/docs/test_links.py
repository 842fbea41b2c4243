"""Every relative link in the manual leads to a file, and to a heading in it."""

import re
from collections import Counter
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
README = CHECKOUT / "README.md"
MANUAL = sorted((CHECKOUT / "docs").rglob("*.md"))


def prose(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """GitHub drops a heading's punctuation, joins its words with hyphens, and numbers any repeats."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{number}" if number else slug for slug, count in counts.items() for number in range(count)}


def links(page):
    """Yield the file and the anchor of each relative link and picture."""
    for target in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in target:
            file, _, anchor = target.partition("#")
            yield (page.parent / file).resolve() if file else page, anchor


def broken_links(page):
    missing = [file.name for file, _ in links(page) if not file.exists()]
    with_anchor = [(file, anchor) for file, anchor in links(page) if anchor and file.exists()]
    return missing + [f"{file.name}#{anchor}" for file, anchor in with_anchor if anchor not in anchors(file)]


@pytest.mark.parametrize("page", [README, CHECKOUT / "CHANGELOG.md", *MANUAL], ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_the_readme_lists_every_page():
    assert set(MANUAL) - {file for file, _ in links(README)} == set()


def test_a_missing_file_and_a_missing_heading_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `flow.h5` file\n\n```sh\n# comment\n```\n\n"
        "[`good`](#the-flowh5-file), [a comment](page.md#comment), ![gone](gone.png), [web](https://example.org)\n"
    )
    assert broken_links(page) == ["gone.png", "page.md#comment"]
