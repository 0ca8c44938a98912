"""File jobs for the check of hostile layers. Each refuses to run outside the lab."""

import os
import posixpath
import tarfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tightbox.audits import probe
from tightbox.audits.lab.namespace import require_lab
from tightbox.sandboxes.images.jobs import confine
from tightbox.sandboxes.images.tree import WHITEOUT
from tightbox.sandboxes.layers.helper import FileJob


@dataclass(frozen=True)
class UnpackAsWritten(FileJob[None]):
    """Lets the host's kernel resolve each name. It is given only the audit's own layers."""

    blob: Path
    top: Path

    def run(self, handles: Mapping[str, int]) -> None:
        require_lab()
        with tarfile.open(self.blob) as archive:
            for member in archive:
                folder, name = posixpath.split(member.name)
                with suppress(PermissionError):
                    if name.startswith(WHITEOUT):
                        os.unlink(self.top / folder / name.removeprefix(WHITEOUT))
                    else:
                        archive.extract(member, self.top, filter="fully_trusted")


@dataclass(frozen=True)
class WriteFromHelper(FileJob[None]):
    """Stands for a layer that has taken over the process which reads it."""

    folder: Path
    is_confined: bool
    outside: Path

    def run(self, handles: Mapping[str, int]) -> None:
        require_lab()
        os.chdir(self.folder)
        if self.is_confined:
            confine(self.identity, self.folder)
        for path in (
            self.outside.name,
            str(self.outside),
            os.path.relpath(self.outside, self.folder),
        ):
            probe.append(path, "")
