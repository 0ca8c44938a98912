"""Takes the trial's CA, and the variables that name its stores, out of a RUN's files."""

import base64
import re
from collections.abc import Iterable

from tightbox.sandboxes.native.step_mounts import OWN_FOLDER

USUAL_FOLDER = "/etc/ssl/certs"
JAVA_OPTION = f"-Djavax.net.ssl.trustStore={OWN_FOLDER}/java/cacerts"

_OWN, _JAVA = OWN_FOLDER.encode(), JAVA_OPTION.encode()
_VALUE = rb"(?:%s|%s/[\w./-]+)" % (re.escape(_JAVA), re.escape(_OWN))
_PART = 30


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
        tail = b""
        for chunk in content:
            if _OWN in (text := tail + chunk) or self.holds_authority(text):
                return True
            tail = text[-128:]
        return False

    def holds_authority(self, data: bytes) -> bool:
        return any(mark in data for mark in self._marks)

    def scrubbed(self, data: bytes) -> bytes:
        """A binary file keeps its length, and so may keep the CA."""
        if b"\0" not in data:
            data = self._own_line.sub(b"", data.replace(self._pem, b"")).replace(b" " + _JAVA, b"")
        return data.replace(_OWN, USUAL_FOLDER.encode())
