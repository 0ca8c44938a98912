"""Read files that may be hostile, and write files that are never seen half done."""

import os
import stat
import tempfile
from pathlib import Path
from typing import BinaryIO

from tightbox.evidence.errors import EvidenceError


def open_regular(path: Path) -> BinaryIO:
    """Refuses links, FIFOs and devices, which could block or never end."""
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            raise EvidenceError(f"{path.name} is not a regular file.")
        # The flags keep that promise if the file is swapped after the check.
        return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
    except FileNotFoundError:
        raise EvidenceError(f"{path.name} is missing.") from None
    except OSError as error:
        raise EvidenceError(f"{path.name} cannot be read: {error.strerror}.") from error


def read_start(path: Path, size: int, what: str) -> bytes:
    """At most `size` bytes of a file that the user named, which may be a link or a pipe."""
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise EvidenceError(f"Cannot read the {what} {path}: {error.strerror}.") from error


def write_atomically(path: Path, data: bytes, *, mode: int = 0o600, replace: bool = True) -> None:
    """With `replace` off, raises FileExistsError if another writer came first."""
    fd, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with open(fd, "wb") as file:
            os.fchmod(fd, mode)
            file.write(data)
            file.flush()
            os.fsync(fd)
        if replace:
            os.replace(name, path)
        else:
            os.link(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
