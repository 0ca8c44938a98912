"""The manual's pages, taken apart into code blocks and prose."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
MANUAL = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def file_name(self):
        """The name that a first line such as `# ceiling.yaml` gives to a YAML block."""
        named = re.match(r"# ([\w-]+\.yaml)\n", self.text)
        return named[1] if named else "task.yaml"


def name_of(page):
    return str(page.relative_to(PROJECT))


def blocks_of(page):
    text = page.read_text()
    return [
        Block(
            name_of(page), text.count("\n", 0, each.start()) + 1, each[2], textwrap.dedent(each[3])
        )
        for each in _FENCE.finditer(text)
    ]


def blocks_in(*languages):
    found = [block for page in MANUAL for block in blocks_of(page) if block.language in languages]
    assert found, f"The manual has no block in {languages}."
    return found


def prose_of(page):
    return _FENCE.sub("", page.read_text())


def code_spans_of(page):
    return re.findall(r"`([^`]+)`", prose_of(page))
