"""Identifies the code of tightbox that is running, which its version number alone does not."""

import hashlib
import os
from functools import cache
from pathlib import Path


@cache
def code_digest() -> str:
    """Alike for a checkout and a wheel. Compiled files do not count."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    # In a checkout, each layer is a link.
    for folder, folders, names in os.walk(package, followlinks=True):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for path in (f"{folder}/{name}" for name in sorted(names) if not name.endswith(".pyc")):
            digest.update(os.fsencode(path.removeprefix(f"{package}/")) + b"\0")
            with open(path, "rb", buffering=0) as file:
                digest.update(hashlib.sha256(file.read()).digest())
    return digest.hexdigest()
