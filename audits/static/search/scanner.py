"""Makes notes of files, and of all that is wrapped in them, in one pass."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain, islice, pairwise

from tightbox.audits.static.search import archives, git_files, text
from tightbox.audits.static.search.memo import Memo, key_of
from tightbox.audits.static.search.notes import (
    Cause,
    Entry,
    Kind,
    Note,
    Sought,
    TooLarge,
    note_from,
)
from tightbox.audits.static.secret_kinds import is_nobodys, secrets_in_file
from tightbox.netpolicy.secret_patterns import REACH, Secret, fingerprint

MIB = 1024 * 1024
MAX_BYTES = 64 * 1024 * MIB
"""Of one tree, with all that its files expand to."""
MAX_SECRETS = 1000
MAX_DEPTH = 6
# What one archive or repository may expand to: this much, and so many times its size.
ALLOWANCE, _RATIO, _RATIO_OF_GIT = 256 * MIB, 200, 2000

# Larger ones are programs and data, of which only the start is read.
_MAX_PROGRAM, _MAX_BINARY = MIB, 64 * MIB
_HEAD, _OVERLAP = 8192, 256 * 1024
_MAX_NEARBY, _MAX_SIZE_NEARBY = 500, 64 * 1024
_TEXT = bytes(range(32, 256)) + b"\t\r\n"

type Nearby = Callable[[], Iterable[bytes]]


class _Stopped(Exception):
    """A bound on the whole tree was passed."""


class Scanner:
    """For one tree."""

    def __init__(self, memo: Memo | None) -> None:
        self._memo = memo
        self._bytes = 0
        self._room = 0
        self._depth = 0
        self._has_used_nearby = False
        self._fingerprints: dict[str, str] = {}

    def notes(self, entries: Sequence[Entry]) -> list[Note]:
        notes: list[Note] = []
        try:
            notes.extend(self._of_folder(entries))
        except _Stopped as error:
            notes.append(Note(Kind.GAP, Cause.FAILED, "", "", (), str(error)))
        return notes

    def _of_folder(self, entries: Sequence[Entry]) -> Iterator[Note]:
        by_path = {entry.path: entry for entry in entries}
        by_folder, stores = defaultdict(list), defaultdict(list)
        for entry in entries:
            if entry.size <= _MAX_SIZE_NEARBY:
                by_folder[posixpath.dirname(entry.path)].append(entry)
        for entry in (each for each in entries if each.size):
            try:
                if (store := git_files.store_of(entry)) is not None:
                    stores[store].append(entry)
                    continue
            except OSError as error:
                yield _unreadable(entry, error)
                continue
            nearby = partial(self._read_nearby, entry, by_folder[posixpath.dirname(entry.path)])
            yield from self._of_unit([entry], _RATIO, partial(self._of_file, entry, nearby))
        for store, files in stores.items():
            indexes = {each.path: by_path.get(f"{each.path[:-5]}.idx") for each in files}
            scan = partial(self._of_git, store, files, indexes)
            yield from self._of_unit([*files, *filter(None, indexes.values())], _RATIO_OF_GIT, scan)

    def _of_unit(
        self, files: Sequence[Entry], ratio: int, scan: Callable[[], Iterator[Note]]
    ) -> Iterator[Note]:
        """At the top, `scan` has bounds of its own, and its answer is remembered by content."""
        if self._depth:
            yield from scan()
            return
        self._room = ALLOWANCE + ratio * sum(each.size for each in files)
        self._has_used_nearby = False
        try:
            digests = list(map(self._digest, files))
            key = key_of([each.path for each in files], digests)
            if self._memo and (kept := self._memo.get(key)) is not None:
                notes = list(map(note_from, kept))
            else:
                notes = list(scan())
                is_kept = not self._has_used_nearby
                if self._memo and is_kept and digests == list(map(self._digest, files)):
                    self._memo.put(key, notes)
        except OSError as error:
            yield _unreadable(files[0], error)
            return
        yield from notes
        if len(files) == 1:
            yield Note(Kind.DIGEST, digests[0], files[0].path, files[0].path)

    def _digest(self, entry: Entry) -> str:
        """Of all of it that the search reads."""
        if entry.size > _MAX_BINARY and _is_bulk(entry, entry.read(_HEAD)):
            return _sample(entry)
        self._count(entry.size // 2)
        return entry.digest()

    def _read_nearby(self, entry: Entry, others: Sequence[Entry]) -> Iterator[bytes]:
        self._has_used_nearby |= not self._depth
        stem = posixpath.splitext(entry.path)[0]
        for each in sorted(others, key=lambda each: not each.path.startswith(stem))[:_MAX_NEARBY]:
            with suppress(OSError):
                yield each.read(each.size)

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_BYTES:
            raise _Stopped(f"the search stopped after {MAX_BYTES >> 30} GiB")

    def _charge(self, size: int) -> None:
        self._count(size)
        self._room -= size
        if self._room < 0:
            raise TooLarge("it expands too far to search")

    def _of_file(self, entry: Entry, nearby: Nearby) -> Iterator[Note]:
        head, note = entry.read(_HEAD), partial(Note, file=entry.path, path=entry.path)
        if (names := git_files.names_in(entry, head)) is not None:
            yield note(Kind.GIT_FILE, entry.path, detail=names)
        is_opened = False
        try:
            for each in self._inside(entry, head):
                is_opened = True
                yield each
        except TooLarge as error:
            # Only the outermost file can say so once, and stop.
            if self._depth and self._room < 0:
                raise
            yield note(Kind.GAP, Cause.UNOPENED, detail=str(error))
        if entry.size > _MAX_BINARY and (b"\0" in head and not text.encoding_of(head)):
            yield note(Kind.CONTENT, _sample(entry)[:32], detail=entry.size)
            if not (is_opened or _is_bulk(entry, head)):
                yield note(Kind.GAP, Cause.UNOPENED, detail="it is a damaged archive")
            return
        is_program = entry.size > _MAX_PROGRAM and head.startswith(b"\x7fELF")
        yield from self._of_content(entry, head, None if is_opened or is_program else nearby)

    def _inside(self, entry: Entry, head: bytes) -> Iterator[Note]:
        is_bundle = head.startswith(git_files.BUNDLES)
        if not (is_bundle or archives.is_archive(head)):
            return
        if self._depth >= MAX_DEPTH:
            raise TooLarge(f"it lies in {MAX_DEPTH} other archives")
        if is_bundle:
            yield from self._of_git(entry.path, [entry], {})
            return
        with ExitStack() as held:
            members = archives.members(entry, head, held, self._charge)
            # Hard links cost an archive almost nothing.
            self._charge(sum(each.size + 512 for each in members))
            yield from self._wrapped("archive", entry.path, self._of_folder(members))

    def _wrapped(self, via: str, file: str, notes: Iterator[Note]) -> Iterator[Note]:
        self._depth += 1
        try:
            for note in notes:
                yield note._replace(file=file, via=(via, *note.via))
        finally:
            self._depth -= 1

    def _of_content(self, entry: Entry, head: bytes, nearby: Nearby | None) -> Iterator[Note]:
        """With no `nearby`, it is only digested."""
        note = partial(Note, file=entry.path, path=entry.path)
        digest, length, lines, before = hashlib.sha256(), 0, 1, b""
        values: set[str] = set()
        encoding = text.encoding_of(head)
        with entry.open() as file:
            for chunk, following in pairwise(chain(text.chunks_of(file, encoding), [b""])):
                if nearby and not length and (what := text.evidence_in(chunk)):
                    yield note(Kind.EVIDENCE, what)
                digest.update(squeezed := text.squeezed(chunk))
                length += len(squeezed)
                if not nearby:
                    continue
                for line, secret in _secrets_in(entry.path, before, chunk, following):
                    if secret.value not in values and not is_nobodys(secret, entry.path, nearby):
                        values.add(secret.value)
                        detail = [secret.kind, lines + line]
                        yield note(Kind.SECRET, self._fingerprint(secret.value), detail=detail)
                if encoding or b"\0" not in head:
                    yield from self._of_base64(entry.path, chunk)
                lines, before = lines + chunk.count(b"\n"), chunk[-REACH:]
        if length:
            yield note(Kind.CONTENT, digest.hexdigest()[:32], detail=length)

    def _of_base64(self, path: str, chunk: bytes) -> Iterator[Note]:
        pieces = []
        for data in text.base64_in(chunk) if self._depth < MAX_DEPTH else ():
            if archives.is_archive(data) or data.startswith((*git_files.BUNDLES, b"{")):
                notes = self._of_file(Entry.of(path, data), tuple)
                with suppress(TooLarge):
                    yield from self._wrapped("base64", path, notes)
                if self._room < 0:
                    yield Note(Kind.GAP, Cause.UNOPENED, path, path, (), "it expands too far")
                    return
            # Short binary data is a digest or a key.
            elif len(data) > 128 or not data.translate(None, _TEXT):
                pieces.append(data)
        yield from self._of_decoded(path, pieces)

    def _of_decoded(self, path: str, pieces: list[bytes]) -> Iterator[Note]:
        # `secrets_in_file` decodes for itself.
        for data in pieces:
            key, length = text.content_key(data), len(text.squeezed(data))
            yield Note(Kind.CONTENT, key, path, path, ("base64",), length)

    def _fingerprint(self, value: str) -> str:
        if value not in self._fingerprints:
            if len(self._fingerprints) >= MAX_SECRETS:
                raise _Stopped(f"the search stopped after {MAX_SECRETS:,} secrets")
            self._fingerprints[value] = fingerprint(value)
        return self._fingerprints[value]

    def _of_version(self, entry: Entry, nearby: Nearby) -> Iterator[Note]:
        """Remembered one by one: clones of a project share their files' versions, but no pack."""
        if not self._memo or self._depth > 1:
            yield from self._of_file(entry, nearby)
            return
        if (
            kept := self._memo.get(key := key_of("version", entry.path, entry.digest()))
        ) is not None:
            yield from map(note_from, kept)
            return
        notes, is_kept = [], True

        def watched() -> Iterable[bytes]:
            nonlocal is_kept
            is_kept = False
            return nearby()

        for note in self._of_file(entry, watched):
            notes.append(note)
            yield note
        if is_kept and all(each.kind != Kind.GAP for each in notes):
            self._memo.put(key, notes)

    def _of_git(
        self, store: str, files: Sequence[Entry], indexes: dict[str, Entry | None]
    ) -> Iterator[Note]:
        # Dulwich is slow to load.
        from tightbox.audits.static.search.git_objects import Damaged, Objects

        top = store.removesuffix("/objects").removesuffix("/.git")
        by_folder: defaultdict[str, list[tuple[str, bytes]]] = defaultdict(list)

        def nearby(path: str) -> Iterator[bytes]:
            stem, others = posixpath.splitext(path)[0], by_folder[posixpath.dirname(path)]
            closest = sorted(others, key=lambda each: not each[0].startswith(stem))
            contents = (objects.content(name) for _, name in islice(closest, _MAX_NEARBY))
            return (each for each in contents if len(each) <= _MAX_SIZE_NEARBY)

        with Objects(self._charge) as objects:
            try:
                for entry in files:
                    if entry.path == store:
                        objects.add_bundle(entry)
                    elif git_files.LOOSE.fullmatch(entry.path):
                        objects.add_loose(entry)
                    else:
                        objects.add_pack(entry, indexes[entry.path])
                versions = sorted(objects.versions())
                for path, name in versions:
                    by_folder[posixpath.dirname(path)].append((path, name))
                for path, name in chain(versions, objects.messages()):
                    file = objects.file_of(name)
                    entry = Entry.of(f"{top}/{path}", objects.content(name))
                    notes = self._of_version(entry, partial(nearby, path))
                    for note in self._wrapped("git", file, notes):
                        if note.kind == Kind.CONTENT and note.via == ("git",):
                            yield Note(Kind.VERSION, path, file, entry.path, note.via, note.key)
                        if note.kind != Kind.GIT_FILE or note.via != ("git",):
                            yield note
            except _Stopped:
                raise
            # A damaged repository makes dulwich raise errors of many classes.
            except Exception as error:
                if isinstance(error, OSError) and error.errno:
                    raise
                cause = str(error) if isinstance(error, Damaged | TooLarge) else "it is damaged"
                yield Note(Kind.GAP, Cause.GIT, files[0].path, top, (), cause)
            for file, facts in objects.facts.items():
                yield Note(Kind.OBJECTS, store, file, store, (), facts)


class Seeker(Scanner):
    """Opens all that a `Scanner` does, but notes only what is sought, which is far quicker."""

    def __init__(self, sought: Sought) -> None:
        super().__init__(None)
        self._sought = sought

    def notes(self, entries: Sequence[Entry]) -> list[Note]:
        return [each for each in super().notes(entries) if each.kind in (Kind.SOUGHT, Kind.GAP)]

    def _digest(self, entry: Entry) -> str:
        return ""

    def _of_content(self, entry: Entry, head: bytes, nearby: Nearby | None) -> Iterator[Note]:
        # What a tar file holds is noted under its members' names.
        if not nearby and archives.is_archive(head):
            return
        found: dict[str, int] = {}
        lines, encoding = 1, text.encoding_of(head)
        with entry.open() as file:
            for chunk, following in pairwise(chain(text.chunks_of(file, encoding), [b""])):
                self._count(len(chunk))
                for name, line in self._sought.find(entry.path, chunk + following[:_OVERLAP]):
                    found.setdefault(name, lines + line)
                if encoding or b"\0" not in head:
                    yield from self._of_base64(entry.path, chunk)
                lines += chunk.count(b"\n")
        for name, line in found.items():
            yield Note(Kind.SOUGHT, name, entry.path, entry.path, (), line)

    def _of_decoded(self, path: str, pieces: list[bytes]) -> Iterator[Note]:
        for name, _ in self._sought.find(path, b"\n".join(pieces)) if pieces else ():
            yield Note(Kind.SOUGHT, name, path, path, ("base64",))


def _secrets_in(
    path: str, before: bytes, chunk: bytes, following: bytes
) -> Iterator[tuple[int, Secret]]:
    """Those that start in `chunk`, each with the number of its line there, from 0."""
    data = before + chunk + following[: 2 * REACH]
    line, counted = 0, len(before)
    found = secrets_in_file("/".join(path.rsplit("/", 2)[-2:]), data)
    for secret in sorted(found, key=lambda each: each.offset):
        if 0 <= secret.offset - len(before) < len(chunk):
            line, counted = line + data.count(b"\n", counted, secret.offset), secret.offset
            yield line, secret


def _is_bulk(entry: Entry, head: bytes) -> bool:
    """Of a large file: whether it is binary, and wraps nothing."""
    wraps = archives.is_archive(head) or head.startswith((*git_files.BUNDLES, b"PACK", b"\xfftOc"))
    return b"\0" in head and not (wraps or text.encoding_of(head))


def _sample(entry: Entry) -> str:
    return hashlib.sha256(b"%d " % entry.size + entry.read(MIB)).hexdigest()


def _unreadable(entry: Entry, error: OSError) -> Note:
    cause = Cause.DENIED if isinstance(error, PermissionError) else Cause.FAILED
    return Note(Kind.GAP, cause, entry.path, entry.path, (), error.strerror or str(error))
