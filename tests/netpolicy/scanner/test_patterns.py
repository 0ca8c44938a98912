"""Searching in Python and searching with Hyperscan give the same answers."""

import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from tightbox.netpolicy.scanner import arrays
from tightbox.netpolicy.scanner.needles import (
    Anchors,
    Expressions,
    Literals,
    ManyLiterals,
    PatternSet,
    in_order,
)

ENDLESS = sys.maxsize
EXPRESSIONS = [b"a..b|.ba", b"b{3}a|ab[ab]{4}"]
COMPILED = Expressions(EXPRESSIONS, compile_after=0)
ANCHORS = [*EXPRESSIONS, b"(?i)AA", b"(?:^|b)a{3}"]
ALL_ANCHORS = PatternSet(ANCHORS)


def texts(shortest, longest):
    return st.text("ab", min_size=shortest, max_size=longest).map(str.encode)


@settings(max_examples=60)
@given(st.lists(texts(2, 6), min_size=1, max_size=12), texts(0, 40), st.booleans())
def test_compiling_literals_changes_no_answer(literals, data, once):
    found = Literals(literals, ENDLESS, once=once).ends(data)
    assert sorted(found) == [number for number, each in enumerate(literals) if each in data]
    assert Literals(literals, 0, once=once).ends(data) == found


@settings(max_examples=60)
@given(texts(0, 20))
def test_compiling_expressions_changes_no_answer(data):
    assert Expressions(EXPRESSIONS, ENDLESS).ends(data) == COMPILED.ends(data)


@settings(max_examples=60)
@given(texts(0, 20))
def test_compiling_anchors_changes_no_answer(data):
    assert Anchors(ANCHORS).ends(data) == ALL_ANCHORS.ends(data)


@settings(max_examples=40)
@given(texts(16, 30), st.integers(6, 13), st.integers(0, 8), st.integers(0, 20))
def test_looking_only_where_grams_are_changes_no_answer(secret, length, shift, start):
    arrays.load()
    literals = [secret[n : n + length + n % 2] for n in range(len(secret) - length)]
    data = secret[start:] + b"c" * (400 + shift) + secret[:start]
    expected = Literals(literals, ENDLESS, once=True).ends(data)
    assert ManyLiterals(literals, ENDLESS).ends(data) == expected


def test_a_flood_of_grams_is_not_checked_one_by_one(monkeypatch):
    literals = ManyLiterals([b"abcdefghijkl"], 1000)
    arrays.load()
    monkeypatch.delattr(Literals, "_search_at")
    assert literals.ends(b"abcdefgh" * 5000 + b"ijkl") == {0: [40_004]}


def test_matches_are_ordered_by_their_ends():
    assert in_order(Literals([b"abcd", b"bc", b"cd"], ENDLESS).ends(b"abcd")) == [1, 0, 2]


def test_a_few_short_texts_load_no_large_library():
    program = """
import sys
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.scanner.scanner import Scanner

token = mint(CredentialSpec("token", CredentialKind("github")))
print(Scanner([token]).redact("/a%20long/path?key=" + token.value))
print("hyperscan" in sys.modules or "numpy" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "/a%20long/path?key=[redacted]\nFalse\n"
