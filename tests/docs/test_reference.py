"""The manual's generated tables say what the code says."""

from scripts.reference import BLOCK, DOCS, filled, writers

PAGES = {path: path.read_text() for path in DOCS.rglob("*.md")}


def test_each_table_is_in_the_manual_once():
    marked = [found[2] for text in PAGES.values() for found in BLOCK.finditer(text)]
    assert sorted(marked) == sorted(writers())


def test_each_table_is_current():
    stale = [path.name for path, text in PAGES.items() if filled(text) != text]
    assert not stale, "Run `make docs`."
