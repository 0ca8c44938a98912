"""Fills the manual's generated tables from the code. `make docs` runs it.

A page marks a table with `<!-- generated: NAME -->` and `<!-- /generated -->`. Each module here has
`TABLES`, which gives the function that writes the Markdown for each name.
"""

import pkgutil
import re
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- /generated -->)", re.DOTALL)


def table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head = list(head)
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row).strip() for row in (head, *rows)]
    lines.insert(1, "|".join(["---"] * len(head)))
    return "\n".join(lines)


def writers() -> dict[str, Callable[[], str]]:
    names = (each.name for each in pkgutil.iter_modules(__path__) if each.name != "__main__")
    modules = (import_module(f"{__name__}.{name}") for name in names)
    return {name: write for module in modules for name, write in module.TABLES.items()}


def filled(page: str) -> str:
    return BLOCK.sub(lambda found: f"{found[1]}\n{writers()[found[2]]()}\n\n{found[3]}", page)
