"""Takes the trial's CA, and the variables that name its stores, out of a RUN's files."""

import base64
import encodings.cp437  # noqa: F401  # For zipfile, in a helper that can import nothing.
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from tightbox.sandboxes.dockerfile.archives import opener_for
from tightbox.sandboxes.native.step_mounts import OWN_FOLDER
from tightbox.sandboxes.spec import MIB

USUAL_FOLDER = "/etc/ssl/certs"
JAVA_OPTION = f"-Djavax.net.ssl.trustStore={OWN_FOLDER}/java/cacerts"

_OWN, _JAVA = OWN_FOLDER.encode(), JAVA_OPTION.encode()
_VALUE = rb"(?:%s|%s/[\w./-]+)" % (re.escape(_JAVA), re.escape(_OWN))
_PART = 30
_MAX_RATIO = 200


class Scrubber:
    def __init__(self, authority_pem: str, variables: Iterable[str]) -> None:
        self._pem = authority_pem.encode()
        lines = self._pem.split(b"\n")[1:-2]
        # Its signature is like no other's: as bytes, in hexadecimal, and in base64 from any offset.
        part = base64.b64decode(b"".join(lines))[-_PART - 2 :]
        encoded = (base64.b64encode(part[skip : skip + _PART]) for skip in range(3))
        self._marks = part, part.hex().encode(), lines[-2], *encoded
        names = "|".join(map(re.escape, variables)).encode()
        # As env, export and Java print them.
        self._own_line = re.compile(
            rb"""(?m)^(?:export |declare -x |Picked up )?(?:%s)(?:=|: )["']?%s["']?\n"""
            % (names, _VALUE)
        )

    def has_traces(self, content: Iterable[bytes]) -> bool:
        return any(_OWN in text or self.holds_authority(text) for text in _overlapping(content))

    def holds_packed_authority(self, file: int, size: int) -> bool:
        """In a compressed file or a zip file, one level deep."""
        # A file that only starts like one, or is encrypted, fails in a great many ways.
        with suppress(Exception):
            room = _MAX_RATIO * size + MIB
            for text in _overlapping(_unpacked(file)):
                if self.holds_authority(text):
                    return True
                if (room := room - len(text)) < 0:
                    break
        return False

    def holds_authority(self, data: bytes) -> bool:
        return any(mark in data for mark in self._marks)

    def scrubbed(self, data: bytes) -> bytes:
        """A binary file keeps its length, and so may keep the CA."""
        if b"\0" not in data:
            data = self._own_line.sub(b"", data.replace(self._pem, b"")).replace(b" " + _JAVA, b"")
        return data.replace(_OWN, USUAL_FOLDER.encode())


def _overlapping(content: Iterable[bytes]) -> Iterator[bytes]:
    text = b""
    for chunk in content:
        yield (text := text[-128:] + chunk)


def _unpacked(fd: int) -> Iterator[bytes]:
    opener, is_zip = opener_for(start := os.pread(fd, 8, 0)), start.startswith(b"PK\x03\x04")
    if not (opener or is_zip):
        return
    with open(fd, "rb", closefd=False) as file:
        file.seek(0)
        if opener:
            yield from iter(partial(opener(file).read, MIB), b"")
            return
        with zipfile.ZipFile(file) as archive:
            for each in archive.infolist():
                yield from iter(partial(archive.open(each).read, MIB), b"")
