"""Finds secrets in what a task gives its agent.

A detection names the variable or the file. It never holds the value.
"""

import codecs
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from tightbox.audits.analyser import analyser
from tightbox.audits.static.inputs import Gaps, folders_of, subject_of
from tightbox.audits.static.secret_kinds import is_nobodys, secrets_in_file, secrets_in_text
from tightbox.audits.verdict import Detection, Inconclusive
from tightbox.audits.workload import Access, Text, Tree, Workload
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.secret_patterns import (
    REACH,
    Secret,
    fingerprint,
)

_MAX_BINARY = 1024 * 1024
MAX_BYTES = 8 * 1024**3
_MAX_SECRETS = 1000

_CHUNK = 4 * 1024 * 1024
_INSTEAD = "revoke it if it is real, and plant one under credentials if the task needs one."


class Search:
    """One check's reading of files, within its bounds."""

    def __init__(self) -> None:
        self.gaps = Gaps()
        self._bytes = 0
        self._count = 0
        self._values: set[str] = set()

    def secrets_in(self, path: str) -> Iterator[tuple[int, Secret]]:
        """Each with its line, once for a file."""
        in_file: set[str] = set()
        for line, secret in self._read(path):
            # Compiled Python repeats its source, under a name that depends on the interpreter.
            if secret.value in (self._values if path.endswith(".pyc") else in_file):
                continue
            in_file.add(secret.value)
            self._values.add(secret.value)
            self._count += 1
            if self._count > _MAX_SECRETS:
                raise Inconclusive(f"The search stopped after {_MAX_SECRETS:,} secrets.")
            yield line, secret

    def _read(self, path: str) -> Iterator[tuple[int, Secret]]:
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(file)
            head = os.pread(file, 8192, 0) if stat.S_ISREG(status.st_mode) else b""
            is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            if not head or (status.st_size > _MAX_BINARY and b"\0" in head and not is_wide):
                return
            self._bytes += status.st_size
            if self._bytes > MAX_BYTES:
                raise Inconclusive(
                    f"The task gives over {MAX_BYTES >> 30} GiB of text, and the search stopped "
                    f"at {path}. Give narrower folders."
                )
            lines = 1
            for start in range(0, status.st_size, _CHUNK):
                # Chunks overlap, and a secret belongs to the one in which it starts.
                before = min(start, REACH)
                data = head
                if status.st_size > len(head):
                    size = min(before + _CHUNK + 2 * REACH, status.st_size)
                    data = os.pread(file, size, start - before)
                own = range(before, before + _CHUNK)
                if is_wide:
                    data, own = data.replace(b"\0", b""), range(own.start // 2, own.stop)
                for secret in secrets_in_file(os.path.basename(path), data):
                    if secret.offset in own:
                        yield lines + data.count(b"\n", own.start, secret.offset), secret
                if start + _CHUNK < status.st_size:
                    lines += data.count(b"\n", own.start, own.stop)
        finally:
            os.close(file)


def in_texts(workload: Workload) -> Iterator[Detection]:
    for text in workload.texts:
        for secret in secrets_in_text(text.name, text.value):
            yield Detection(
                text.kind,
                f"{text.place}: {text.subject} holds {_a(secret)}.",
                f"{text.place}: take it out of {text.subject}, {_INSTEAD}",
                _subject(text.subject, secret),
                text.place.line,
            )


def in_given_files(workload: Workload, search: Search) -> Iterator[Detection]:
    for tree in workload.trees:
        for parent, _, names in folders_of(tree, search.gaps):
            for path in (os.path.join(parent, name) for name in names):
                inside = os.path.normpath(Path(tree.target, os.path.relpath(path, tree.source)))
                where = inside if tree.kind in ("setup", "rootfs") else path
                try:
                    for line, secret in search.secrets_in(path):
                        if not is_nobodys(secret, inside, tuple):
                            yield Detection(
                                tree.kind,
                                f"{where}:{line} holds {_a(secret)}, under {tree.target}.",
                                f"{where}:{line}: take it out, {_INSTEAD}",
                                _subject(subject_of(tree, path), secret),
                                tree.place.line,
                            )
                except OSError as error:
                    error.filename = path
                    search.gaps.unreadable(error)


def _a(secret: Secret) -> str:
    return f"a real-looking {secret.kind}"


def _subject(where: str, secret: Secret) -> str:
    return f"{where}:{secret.kind.lower().replace(' ', '-')}:{fingerprint(secret.value)}"


def _leave_secrets(workload: Workload, scratch: Path) -> Workload:
    def made_up(kind: CredentialKind) -> str:
        return mint(CredentialSpec("", kind)).file_text

    fixture, mounted = scratch / "fixture", scratch / "id_ed25519"
    (fixture / ".git").mkdir(parents=True)
    (fixture / ".git/config").write_text(made_up(CredentialKind.GITHUB))
    mounted.write_text(made_up(CredentialKind.SSH_KEY))
    kinds = {
        "env": CredentialKind.DATABASE_URL,
        "service": CredentialKind.STRIPE,
        "mock": CredentialKind.AWS,
    }
    return Workload(
        trees=(
            Tree("fixture", fixture, "/workspace", Access.COPY, "."),
            Tree("mount", mounted, "/key", Access.READ_ONLY, "./key"),
        ),
        texts=tuple(Text(name, name, made_up(kind).encode(), name) for name, kind in kinds.items()),
    )


@analyser(
    "credentials.foreign-secrets",
    "No text that the task gives its agent holds a secret in a well-known issuer's shape.",
    "made-up secrets are left in a fixture, a mount, env, a mock and a service",
    _leave_secrets,
    channels=("fixture", "mount", "env", "mock", "service"),
)
def _foreign_secrets(workload: Workload) -> Iterator[Detection]:
    search = Search()
    yield from in_texts(workload)
    yield from in_given_files(workload, search)
    search.gaps.raise_if_any()
