"""The `tightbox_preflight` fixture. pytest loads this in every project, so it imports little."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest

import tightbox


@pytest.fixture(scope="session")
def tightbox_preflight() -> Callable[..., tightbox.Preflight]:
    """Takes the arguments of `tightbox.preflight`, and fails the test unless the gate holds."""

    def require(*arguments: Any, **options: Any) -> tightbox.Preflight:
        if not (result := tightbox.preflight(*arguments, **options)):
            pytest.fail(repr(result), pytrace=False)
        return result

    return require
