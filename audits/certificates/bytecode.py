"""Python's caches, which appear wherever Python runs. They are not bound.

One that the audit did not see is left out of a copy. In a mount it must claim to come from the
certified source beside it (PEP 552 gives the header), and hold no secret or answer that this lacks.
"""

import _imp
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tightbox.audits.certificates.inputs import Examiner
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import open_regular

FOLDER = "__pycache__"

_NAME = re.compile(rf"(?:^|/){FOLDER}/[^/]+\.pyc\Z")
_HEADER = 16
_MAX_SIZE = 64 * 1024 * 1024


def is_bytecode(name: str) -> bool:
    return bool(_NAME.search(name))


def with_folders(caches: set[Path]) -> tuple[Path, ...]:
    """And each folder that has nothing else, so that a copy without them is the audited one."""
    found = set(caches)
    for folder in {each.parent for each in caches if each.parent.name == FOLDER}:
        with suppress(OSError):
            if caches.issuperset(folder.iterdir()):
                found.add(folder)
    return tuple(sorted(found))


def faults_of(root: Path, name: str, examiner: Examiner) -> Iterator[str]:
    """`name` is the cache's path from `root`."""
    path = root / name
    source = path.parent.with_name(f"{path.name.partition('.')[0]}.py")
    try:
        with open_regular(path) as file:
            data = file.read(_MAX_SIZE + 1)
    except EvidenceError:
        # Python replaces its caches as it runs.
        yield from [f"{name} cannot be read."] * os.path.lexists(path)
        return
    if len(data) > _MAX_SIZE:
        yield f"{name} is too large to examine."
    elif data[2:4] == b"\r\n" and len(data) > _HEADER and not _is_compiled_from(data, source):
        yield f"{name} was not compiled from the certified {source.name}."
    else:
        faults = examiner.of_file(name, name, data)
        # The audit has judged the source, where a secret may be waived or be a sample.
        yield from (each.cause for each in faults if not _repeats(source, each.value))


def _is_compiled_from(data: bytes, source: Path) -> bool:
    try:
        status = source.stat()
        if data[4] & 1:
            # Keyed by the compiler's magic number, which need not be this interpreter's.
            key = int.from_bytes(data[:4], "little")
            return data[8:_HEADER] == _imp.source_hash(key, source.read_bytes())
    except OSError:
        return False
    stamp = (int(status.st_mtime), status.st_size)
    return data[8:_HEADER] == b"".join((each % 2**32).to_bytes(4, "little") for each in stamp)


def _repeats(source: Path, value: bytes) -> bool:
    try:
        text = source.read_bytes() if source.is_file() else b""
    except OSError:
        return False
    # In bytecode, a match may take in the tag that follows its string.
    return bool(value) and all(line in text for line in value[:-2].splitlines())
