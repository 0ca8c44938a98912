"""The architecture page leads to code that exists, in folders that a reader can take in."""

import pkgutil
import re
from collections import Counter

from tests.docs.manual import PROJECT, code_spans_of

PLACES = [
    span
    for span in code_spans_of(PROJECT / "docs/project/architecture.md")
    if re.fullmatch(r"\w[\w/]*(/|\.py(:[\w.]+)?)", span)
]
PACKAGES = ("audits", "evidence", "netpolicy", "proxy", "sandboxes", "tests", "tightbox")
MAX_MODULES = 30


def test_each_place_exists():
    assert "proxy/gate/exchange.py:judge_request" in PLACES
    for path, _, name in (each.partition(":") for each in PLACES):
        assert (PROJECT / path).exists(), path
        if name:
            module = path.removeprefix("tightbox/").removesuffix(".py").replace("/", ".")
            pkgutil.resolve_name(f"tightbox.{module}:{name}")


def test_no_folder_has_too_many_modules():
    counts = Counter(path.parent for each in PACKAGES for path in (PROJECT / each).rglob("*.py"))
    assert counts[PROJECT / "proxy"] > 1
    assert [folder for folder, count in counts.items() if count > MAX_MODULES] == []
