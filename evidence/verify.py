"""Checks a trial's log, artifacts and grader against its seal. The folder may be hostile."""

import hashlib
import os
import stat
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import open_regular
from tightbox.evidence.folders import (
    ARTIFACTS_NAME,
    GRADER_NAME,
    LOG_NAME,
    MOCK_STATE_NAME,
    SUMMARY_NAME,
)
from tightbox.evidence.keys import KeyPaths, fingerprint, load_public_keys, own_public_key, paths_of
from tightbox.evidence.log import START, Event, Position, parse_event, read_lines
from tightbox.evidence.seal import read_sealed, read_unverified
from tightbox.evidence.text import printable

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_CHUNK = 1024 * 1024

# Reading stops here, so a file of junk gets a quick answer.
_MAX_LOG_PROBLEMS = 10
MAX_ARTIFACT_PROBLEMS = 10


@dataclass(frozen=True, slots=True)
class Verification:
    intact: bool
    problems: tuple[str, ...]
    events: int


def verify_trial(folder: Path, public_key: Ed25519PublicKey | None = None) -> Verification:
    """Trusts `public_key`, or else this user's own key. Nothing in the folder can name another."""
    return _verify(folder, public_key or own_public_key())


def trusted_keys(given: KeyPaths | None) -> list[Ed25519PublicKey]:
    """The keys in these files, or with None this user's own. A folder's add to the user's own."""
    paths = paths_of(given or ())
    adds_own = not paths or any(each.is_dir() for each in paths)
    return [*load_public_keys(paths), *filter(None, [own_public_key() if adds_own else None])]


def signer_among(keys: Sequence[Ed25519PublicKey], folder: Path) -> Ed25519PublicKey | None:
    """The one that the trial's seal names, or else any, with which it will not verify."""
    with suppress(EvidenceError, KeyError, TypeError, StopIteration):
        if len(keys) > 1:
            named = read_unverified(folder)["seal"]["key"]
            return next(key for key in keys if fingerprint(key) == named)
    return next(iter(keys), None)


def _verify(
    folder: Path, trusted: Ed25519PublicKey | None, grader_id: object = None
) -> Verification:
    """With `grader_id`, the folder must hold that trial, which has no grader of its own."""
    problems: list[str] = []
    summary: dict[str, Any] = {}
    try:
        summary, end = read_sealed(folder, trusted)
    except EvidenceError as error:
        problems.append(str(error))
        chain = _Chain(None, None)
    else:
        chain = _Chain(summary.get("trial"), end)
        if summary.get("trial") is None:
            problems.append("The seal names no trial.")
        if grader_id is not None and summary.get("trial") != grader_id:
            found, wanted = printable(str(summary.get("trial"))), printable(str(grader_id))
            problems.append(f"It holds another trial: {found}, where the grader's was {wanted}.")
        if summary.get("complete") is not True:
            cause = printable(str(summary.get("problem") or "no cause was recorded"), 500)
            whose = "trial" if grader_id is None else "grader"
            problems.append(f"The {whose}'s evidence is incomplete: {cause}")
    problems += islice(chain.problems(folder), _MAX_LOG_PROBLEMS)
    if "artifacts" in summary:
        problems += islice(_artifact_problems(folder, summary["artifacts"]), MAX_ARTIFACT_PROBLEMS)
    if "mock_state" in summary:
        problems += _mock_state_problems(folder, summary["mock_state"])
    grader = summary.get("grader")
    if grader_id is None and isinstance(grader, dict) and grader.get("trial") is not None:
        problems += _grader_problems(folder / GRADER_NAME, trusted, grader["trial"])
    return Verification(not problems, tuple(problems), chain.events)


def _mock_state_problems(folder: Path, sealed: object) -> list[str]:
    match sealed:
        case {"size": int(size), "sha256": str(digest)}:
            pass
        case _:
            return [f"The entry for {MOCK_STATE_NAME} in {SUMMARY_NAME} is malformed."]
    try:
        with open_regular(folder / MOCK_STATE_NAME) as file:
            is_intact = (
                os.fstat(file.fileno()).st_size == size
                and hashlib.sha256(file.read(size + 1)).hexdigest() == digest
            )
    except EvidenceError as error:
        return [str(error)]
    except OSError as error:
        return [f"{MOCK_STATE_NAME} cannot be read: {error.strerror}."]
    return [] if is_intact else [f"{MOCK_STATE_NAME} was changed: its hash does not match."]


def _grader_problems(folder: Path, trusted: Ed25519PublicKey | None, trial: object) -> list[str]:
    if not os.path.lexists(folder):
        return [f"{GRADER_NAME} is missing: it held the grader's evidence."]
    if os.path.islink(folder) or not os.path.isdir(folder):
        return [f"{GRADER_NAME} is not a folder."]
    return [f"{GRADER_NAME}/: {each}" for each in _verify(folder, trusted, trial).problems]


class _Chain:
    """One walk along a log. Without a trusted seal, it can check only the links."""

    def __init__(self, trial: str | None, sealed_end: Position | None) -> None:
        self._trial = trial
        self._sealed_end = sealed_end
        self._position = START
        self._due = 1
        self._after_damage = False
        self.events = 0

    def problems(self, folder: Path) -> Iterator[str]:
        try:
            with open_regular(folder / LOG_NAME) as file:
                yield from self._walk(read_lines(file))
        except EvidenceError as error:
            yield str(error)
        except OSError as error:
            yield f"{LOG_NAME} cannot be read: {error.strerror}."

    def _walk(self, lines: Iterable[bytes]) -> Iterator[str]:
        sound = True
        for line in lines:
            number = self._position.count + 1
            if self._sealed_end and number > self._sealed_end.count:
                cause = "was added after the seal" if sound else "is beyond the sealed end"
                yield f"{LOG_NAME}:{number}: the line {cause}."
                return
            event = parse_event(line) if line.endswith(b"\n") else None
            if event is not None and number == 1 and self._trial not in (None, event["trial"]):
                yield (
                    f"The seal is from another trial: it names {printable(str(self._trial))}, "
                    f"and {LOG_NAME}:1 names {printable(event['trial'])}."
                )
                return
            if problem := self._check_line(number, line, event):
                sound = False
                yield problem
            self._position = self._position.after(line)
            self._due = event["seq"] + 1 if event else self._due + 1
            self._after_damage = event is None
            self.events += event is not None
        if problem := self._check_end(sound):
            yield problem

    def _check_line(self, number: int, line: bytes, event: Event | None) -> str | None:
        place = f"{LOG_NAME}:{number}"
        if not line.endswith(b"\n"):
            return f"{place}: the line is cut off."
        if event is None:
            return f"{place}: the line is not an event. It was edited, added or torn."
        if self._after_damage:
            # The broken link from the line before has been reported already.
            return None
        if event["seq"] != self._due:
            cause = "removed" if event["seq"] > self._due else "added"
            found = printable(str(event["seq"]), 20)
            return f"{place}: event {found} is out of sequence. Lines were {cause} or reordered."
        if event["prev"] == self._position.digest:
            return None
        if number == 1:
            return f"{place}: the line was edited: it does not start a chain."
        return f"{LOG_NAME}:{number - 1}: the line was edited, or line {number}'s hash of it was."

    def _check_end(self, sound: bool) -> str | None:
        end, count = self._sealed_end, self._position.count
        if end is None or end == self._position:
            return None
        if count < end.count:
            cause = "Its end was cut off." if sound else "Lines are missing."
            return f"{LOG_NAME} has {count} lines, but {end.count} were sealed. {cause}"
        if sound:
            return f"{LOG_NAME}:{count}: the line was edited, or the whole log was rewritten."
        return f"{LOG_NAME} does not match the seal."


@dataclass(slots=True)
class _Sealed:
    """A folder, or a file if it has `content`: its size and its hash."""

    children: dict[str, "_Sealed"] = field(default_factory=dict)
    content: tuple[int, str] | None = None


def _artifact_problems(folder: Path, listed: object) -> Iterator[str]:
    """Only what the seal's list names is entered or read, so the list bounds the work."""
    try:
        root = _tree(listed)
        # Git and some archivers drop an empty folder.
        if root.children or os.path.lexists(folder / ARTIFACTS_NAME):
            yield from _ArtifactWalk(folder).problems(root)
    except EvidenceError as error:
        yield str(error)
    except OSError as error:
        yield f"{ARTIFACTS_NAME} cannot be read: {error.strerror}."


def _tree(listed: object) -> _Sealed:
    malformed = EvidenceError(f"The list of artifacts in {SUMMARY_NAME} is malformed.")
    if not isinstance(listed, list):
        raise malformed
    root = _Sealed()
    for entry in listed:
        match entry:
            case {"path": str(path), "size": int(size), "sha256": str(digest)}:
                node = root
                for name in path.split("/"):
                    if not _is_a_name(name) or node.content:
                        raise malformed
                    node = node.children.setdefault(name, _Sealed())
                if node.children or node.content:
                    raise malformed
                node.content = size, digest
            case _:
                raise malformed
    return root


def _is_a_name(name: str) -> bool:
    try:
        return name not in ("", ".", "..") and b"\0" not in os.fsencode(name)
    except UnicodeEncodeError:
        return False


class _ArtifactWalk:
    """Opens names one step at a time, which follows no link and works at any depth.

    It holds one folder open at a time, so depth cannot use up descriptors.
    """

    def __init__(self, folder: Path) -> None:
        self._here = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._names: list[str] = []

    def problems(self, root: _Sealed) -> Iterator[str]:
        try:
            levels = [(iter({ARTIFACTS_NAME: root}.items()), os.fstat(self._here))]
            while levels:
                name, node = next(levels[-1][0], ("", None))
                if node is None:
                    levels.pop()
                    if levels:
                        self._leave(levels[-1][1])
                elif (yield from self._check_entry(name, node)):
                    levels.append((iter(node.children.items()), os.fstat(self._here)))
        finally:
            os.close(self._here)

    def _check_entry(self, name: str, node: _Sealed) -> Generator[str, None, bool]:
        """Returns whether it went into a folder."""
        try:
            if node.content:
                if problem := self._check_file(name, *node.content):
                    yield f"{self._place(name)} {problem}."
                return False
            self._move(name)
        except FileNotFoundError:
            yield f"{self._place(name)} is missing."
        except NotADirectoryError:
            yield f"{self._place(name)} is not a folder."
        except OSError as error:
            yield f"{self._place(name)} cannot be read: {error.strerror}."
        else:
            self._names.append(name)
            with os.scandir(self._here) as entries:
                for entry in entries:
                    if entry.name not in node.children:
                        yield f"{self._place(entry.name)} was added: the seal does not list it."
            return True
        return False

    def _check_file(self, name: str, size: int, digest: str) -> str | None:
        status = os.lstat(name, dir_fd=self._here)
        if not stat.S_ISREG(status.st_mode):
            return "is not a regular file"
        if status.st_size != size:
            return f"was changed: it has {status.st_size} bytes, but {size} were sealed"
        # The flags and the count keep those promises if the file is swapped after the check.
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._here)
        try:
            found, left = hashlib.sha256(), size + 1
            while left and (chunk := os.read(fd, min(left, _CHUNK))):
                found.update(chunk)
                left -= len(chunk)
        finally:
            os.close(fd)
        return None if found.hexdigest() == digest else "was changed: its hash does not match"

    def _leave(self, parent: os.stat_result) -> None:
        self._move("..")
        self._names.pop()
        if not os.path.samestat(os.fstat(self._here), parent):
            raise EvidenceError(f"{ARTIFACTS_NAME} was moved while it was being checked.")

    def _move(self, name: str) -> None:
        previous, self._here = self._here, os.open(name, _FOLDER, dir_fd=self._here)
        os.close(previous)

    def _place(self, name: str) -> str:
        return printable("/".join([*self._names, name]), 300)
