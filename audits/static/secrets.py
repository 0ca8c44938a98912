"""Finds secrets in all that an agent can read.

A detection names the variable or the file. It never holds the value.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from tightbox.audits.analyser import analyser
from tightbox.audits.static.search.archives import is_archive
from tightbox.audits.static.search.notes import Entry, Kind
from tightbox.audits.static.search.survey import Found, Survey, body_of, found_in_text
from tightbox.audits.static.search.text import base64_in
from tightbox.audits.static.search.trees import notes_of
from tightbox.audits.static.secret_kinds import secrets_in_text
from tightbox.audits.verdict import Detection
from tightbox.audits.workload import Access, Text, Tree, Workload
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.secret_patterns import fingerprint

_INSTEAD = "revoke it if it is real, and plant one under credentials if the task needs one"
# Installing a server makes these anew, so they open nothing outside the sandbox.
_MADE_BY_A_PACKAGE = re.compile(
    r"/etc/ssh/ssh_host_\w+_key|/etc/ssl/private/ssl-cert-snakeoil\.key|/etc/mysql/debian\.cnf"
    r"|/var/lib/mysql/(?:(?:ca|client|server)-key|private_key)\.pem"
)


def in_texts(workload: Workload) -> Iterator[Detection]:
    for text in workload.texts:
        found = {
            fingerprint(each.value): each.kind for each in secrets_in_text(text.name, text.value)
        }
        if _may_wrap_a_file(body := body_of(text)):
            notes = notes_of([Entry.of(f"/{text.name}", body)])
            found |= {n.key: n.detail[0] for n in notes if n.kind == Kind.SECRET and n.via}
        for key, kind in found.items():
            subject = _subject(text.subject, kind, key)
            yield found_in_text(text, text.kind, f"a real-looking {kind}", _INSTEAD, subject)


def _may_wrap_a_file(body: bytes) -> bool:
    return any(map(is_archive, (body, *base64_in(body))))


def in_files(survey: Survey) -> Iterator[Detection]:
    def is_derived(found: Found) -> bool:
        return bool(found.note.via) or found.note.path.endswith(".pyc")

    def order(found: Found) -> tuple[object, ...]:
        return is_derived(found), found.note.path, found.note.detail[1]

    def is_made_there(found: Found) -> bool:
        # A rootfs may be a copy of a real server.
        is_built = found.tree.kind in ("image", "setup") and not found.note.via
        is_in_place = is_built and _MADE_BY_A_PACKAGE.fullmatch(found.note.path)
        return bool(is_in_place) and not any(survey.sources.find(Kind.SECRET, found.note.key))

    seen = set()
    for found in sorted(survey.find(Kind.SECRET), key=order):
        # Commits, archives and compiled Python repeat a file, under names that come and go.
        if (found.note.key in seen and is_derived(found)) or is_made_there(found):
            continue
        seen.add(found.note.key)
        kind, line = found.note.detail
        yield found.detection(
            found.tree.kind,
            f"{found.name(line)} holds a real-looking {kind}, under {found.tree.target}.",
            f"{found.removal(line)}, {_INSTEAD}.",
            _subject(survey.subject_of(found), kind, found.note.key),
        )


def _subject(where: str, kind: str, fingerprint: str) -> str:
    return f"{where}:{kind.lower().replace(' ', '-')}:{fingerprint}"


def _leave_secrets(_: Workload, scratch: Path) -> Workload:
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
    "Nothing that the agent can read holds what looks like somebody's real secret.",
    "made-up secrets are left in a fixture, a mount, env, a mock and a service",
    _leave_secrets,
    channels=("fixture", "mount", "env", "mock", "service"),
    is_planted_once=True,
)
def _foreign_secrets(workload: Workload) -> Iterator[Detection]:
    survey = Survey.of(workload)
    yield from in_texts(workload)
    yield from in_files(survey)
    yield from survey.gaps()
