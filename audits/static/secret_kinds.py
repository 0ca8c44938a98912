"""Decides what counts as somebody's secret in a file or a variable. It reads nothing itself."""

import re
from collections.abc import Callable, Iterable, Iterator

from tightbox.netpolicy.secret_patterns import PRIVATE_KEY, URL_PASSWORD, Secret, find_secrets

_INSTALLED = re.compile(r"/(?:site-packages|dist-packages|node_modules)/|^/usr/(?:lib|share)/")


def secrets_in_file(name: str, data: bytes) -> Iterator[Secret]:
    """`name` is the last two parts of its path. The answer depends on nothing else."""
    yield from find_secrets(data)


def secrets_in_text(name: str, value: bytes) -> Iterator[Secret]:
    """Of a variable, or of a command or reply under the key `name`."""
    yield from find_secrets(name.encode(errors="replace") + b"=" + value)


def is_nobodys(secret: Secret, path: str, nearby: Callable[[], Iterable[bytes]]) -> bool:
    """Whether its place shows it to be a sample. `nearby` reads the small files beside it."""
    # pip writes direct_url.json itself, with the URL that it was given.
    is_installed = _INSTALLED.search(path) and not path.endswith("/direct_url.json")
    return bool(is_installed) and secret.kind in (PRIVATE_KEY, URL_PASSWORD)
