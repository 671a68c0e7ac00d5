"""Reads the code blocks of the README and docs/, and compares what they show with what happens."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]

# A page goes by its path without "docs/", such as "README.md" or "guide/errors.md".
PAGES = {
    str(path.relative_to(ROOT)).removeprefix("docs/"): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}

HOST_AND_PID = r"(?<=host )\w+|(?<=pid )\d+"


class Block(NamedTuple):
    page: str
    language: str
    text: str

    @property
    def is_shell(self):
        return self.language == "sh" or self.text.startswith("$ ")

    def __str__(self):
        return f"{self.page}: {self.text.splitlines()[0][:40]}"


BLOCKS = [
    Block(page, language, textwrap.dedent(text))
    for page, content in PAGES.items()
    for language, text in re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```$", content)
]


def block(page, words):
    """The one block of a page that has these words."""
    found = [each for each in BLOCKS if each.page == page and words in each.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} have {words!r}"
    return found[0]


def assert_shows(shown, printed, varies=None):
    """Asserts that the shown lines were printed, one after another.

    Spaces and "..." stand for any spaces and any text. A match of the pattern `varies` stands for any word.
    """

    def literal(text):
        return ".*".join(" +".join(map(re.escape, re.split(" +", part))) for part in text.split("..."))

    lines = (re.split(varies, line.strip()) if varies else [line.strip()] for line in shown.splitlines())
    pattern = " *\n *".join(r"\S+".join(map(literal, parts)) for parts in lines)
    assert re.search(pattern + " *$", printed, re.MULTILINE), f"The manual shows:\n{shown}\nBut this came:\n{printed}"
