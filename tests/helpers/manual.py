"""Reads the manual's pages: their code blocks, links and headings."""

import ast
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_FENCE = re.compile(r"^( *)(`{3,})(\w*)[^\n]*\n(.*?)^\1\2 *$", re.M | re.S)


class Block(NamedTuple):
    page: Path
    line: int
    source: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT).as_posix()}:{self.line}"

    def parsed(self):
        """With the page's line numbers, so that a traceback points into the page."""
        return ast.parse("\n" * (self.line - 1) + self.source, str(self.page))


def blocks(page, *languages):
    text = page.read_text(encoding="utf-8")
    return [
        Block(page, text.count("\n", 0, found.start(4)) + 1, textwrap.dedent(found[4]))
        for found in _FENCE.finditer(text)
        if found[3] in languages
    ]


def anchors(page):
    """As GitHub makes them from headings."""
    found = set()
    for heading in re.findall(r"^#+ +(.*)", _FENCE.sub("", page.read_text("utf-8")), re.M):
        words = re.sub(r"\]\(.*?\)", "", heading.strip().lower())
        anchor = re.sub(r"[^\w\- ]", "", words).replace(" ", "-")
        repeats = (f"{anchor}-{n}" if n else anchor for n in range(len(found) + 1))
        found.add(next(name for name in repeats if name not in found))
    return found


def broken_links(text, page):
    """The relative links in ``text`` that lead to no file, or to no heading."""
    prose = re.sub(r"`[^`\n]*`", "code", _FENCE.sub("", text))
    broken = []
    for link in re.findall(r'(?:\]\(|src=")(?!\w+:)([^)"\s]+)', prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        has_headings = anchor and target.suffix == ".md"
        if not target.exists() or (has_headings and anchor not in anchors(target)):
            broken.append(link)
    return broken
