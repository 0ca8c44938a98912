"""Clients for a test's sandbox. A missing one fails the test, and says what to install."""

import functools
from pathlib import Path

import pytest

from tests.clients import programs

_missing = functools.cache(programs.missing)


def require(*names):
    if absent := _missing(names):
        pytest.fail(programs.advice(absent), pytrace=False)


def debian_packages(*names):
    require(*names)
    return [Path(each) for name in names for each in programs.downloaded(name)]
