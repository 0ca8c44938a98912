"""How long tests take. A few have a long form, or are long, which `make test-long` runs."""

import os

import pytest

from tests.lab.callers import CALLER_KINDS

SHORT_LIMIT = 3
"""Seconds, for a limit that a test waits out. What must happen first fits even after a stall."""


def sized(short, long):
    return long if os.environ.get("TIGHTBOX_LONG_TESTS") else short


def long_only(test):
    test.__test__ = sized(False, True)
    return test


def one_caller(kind):
    """Only the long form of this test is run by each kind of caller."""
    quick = [kind] if kind in CALLER_KINDS else CALLER_KINDS
    return pytest.mark.parametrize("caller", sized(quick, CALLER_KINDS), indirect=True)
