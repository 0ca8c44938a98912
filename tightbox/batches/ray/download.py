"""On the driver: one attempt's evidence as it comes in, and the delivery of its alarms.

The log is copied as it grows. So an alarm reaches its sinks while the trial runs, and what a lost
node had logged is kept.

Unpack the evidence that a node returns. Its names, kinds and sizes may be hostile.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from tightbox.batches.plan import Planned
from tightbox.batches.spec import FORMAT_VERSION, NODE_NAME, OUTPUT_NAMES
from tightbox.evidence.alarms.dispatcher import Dispatcher, Feed, deliver_finished
from tightbox.evidence.alarms.sender import OpenSink
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import write_atomically
from tightbox.evidence.folders import (
    ARTIFACTS_NAME,
    GRADER_NAME,
    LOG_NAME,
    MOCK_STATE_NAME,
    SUMMARY_NAME,
)
from tightbox.evidence.log import Event, is_alarm, parse_event
from tightbox.evidence.redact import secret_values
from tightbox.evidence.text import printable
from tightbox.sandboxes.spec import GIB, MIB, ResolvedLimits

# More folders than the summary's list of artifacts can name, or an agent could earn a retry.
MAX_ENTRIES = 400_000

_FILES = (SUMMARY_NAME, MOCK_STATE_NAME, *OUTPUT_NAMES)
_FOLDERS = (ARTIFACTS_NAME, GRADER_NAME)
_MAX_DEPTH = 300
_UNFINISHED_SUMMARY = f".{SUMMARY_NAME}.received"

ROOM_BESIDE_ARTIFACTS = 2 * GIB

_MAX_LINE = MIB
# An id names a file in the outbox.
_TRIAL_ID = re.compile(r"[0-9A-Za-z][\w-]{0,99}", re.ASCII)


def unpack(file: IO[bytes], folder: Path) -> None:
    """Makes only new files and folders, and no more bytes than the archive holds."""
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for count, member in enumerate(iter(archive.next, None), 1):
                # It would keep every header.
                archive.members.clear()  # type: ignore[attr-defined]
                if count > MAX_ENTRIES:
                    raise EvidenceError(f"The node returned over {MAX_ENTRIES:,} files.")
                path = folder / _name_of(member)
                if member.isdir():
                    path.mkdir(mode=0o700)
                elif content := archive.extractfile(member):
                    with open(path, "xb", opener=_open_privately) as copy:
                        shutil.copyfileobj(content, copy)
        # The seal comes last, so that a folder which has one is whole.
        if (folder / _UNFINISHED_SUMMARY).exists():
            (folder / _UNFINISHED_SUMMARY).rename(folder / SUMMARY_NAME)
    except (tarfile.TarError, OSError, ValueError, OverflowError, RecursionError) as error:
        cause = printable(str(error))
        raise EvidenceError(f"What the node returned cannot be unpacked: {cause}") from None


def _name_of(member: tarfile.TarInfo) -> str:
    parts = member.name.split("/")
    is_plain = member.isdir() or (member.isreg() and not member.issparse())
    is_expected = parts[0] in (_FOLDERS if member.isdir() or parts[1:] else _FILES)
    if not (is_plain and is_expected) or {"", ".", ".."} & {*parts} or len(parts) > _MAX_DEPTH:
        raise EvidenceError(f"The node returned what no trial holds: {printable(member.name)}")
    return _UNFINISHED_SUMMARY if member.name == SUMMARY_NAME else member.name


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Arrival:
    """Its methods raise `EvidenceError` or `OSError`."""

    def __init__(
        self, planned: Planned, folder: Path, outlets: Sequence[OpenSink], dispatcher: Dispatcher
    ) -> None:
        self._planned = planned
        self._folder = folder
        self._outlets = outlets
        self._dispatcher = dispatcher
        self._machine: str | None = None
        self._feed: Feed | None = None
        self._archive: IO[bytes] | None = None
        self._unfinished_line = b""
        artifacts = planned.setting.task.sandbox.limits.artifacts or ResolvedLimits().artifacts
        self._room = artifacts + ROOM_BESIDE_ARTIFACTS

    def begin(self, node: str, key: str) -> None:
        self._folder.mkdir(mode=0o700, parents=True)
        noted = {"v": FORMAT_VERSION, "node": node, "key": key}
        write_atomically(self._folder / NODE_NAME, json.dumps(noted).encode() + b"\n")
        self._machine = node

    def add_to_log(self, piece: bytes) -> list[Event]:
        """Returns the alarms in it."""
        self._make_room(piece)
        with open(self._folder / LOG_NAME, "ab") as log:
            log.write(piece)
        *lines, self._unfinished_line = (self._unfinished_line + piece).split(b"\n")
        if len(self._unfinished_line) > _MAX_LINE:
            raise EvidenceError("The node returned a line that is longer than any event.")
        events = list(filter(None, map(parse_event, lines)))
        if events and self._outlets:
            self._feed = self._feed or self._enrol(events[0]["trial"])
            self._feed.notify()
        return list(filter(is_alarm, events))

    def add_to_archive(self, piece: bytes) -> None:
        self._make_room(piece)
        self._archive = self._archive or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._archive.write(piece)

    def finish(self) -> None:
        if self._archive:
            self._archive.seek(0)
            unpack(self._archive, self._folder)
        if self._feed:
            # For the grader's alarms. The courier knows the trial itself already.
            deliver_finished(self._folder, self._outlets, self._dispatcher, machine=self._machine)

    def close(self) -> None:
        """A log that has no seal by now is itself an alarm."""
        if self._feed:
            self._feed.end(is_sealed=(self._folder / SUMMARY_NAME).exists())
        if self._archive:
            with suppress(OSError):
                self._archive.close()

    def _make_room(self, piece: bytes) -> None:
        if self._machine is None:
            raise EvidenceError("A node returned evidence without saying which node it is.")
        self._room -= len(piece)
        if self._room < 0:
            raise EvidenceError("The node returned more than a trial can hold.")

    def _enrol(self, trial: str) -> Feed:
        if not _TRIAL_ID.fullmatch(trial):
            raise EvidenceError("The node returned a log that does not start as a trial's does.")
        order = self._planned.order
        return self._dispatcher.register(
            trial,
            self._folder,
            self._outlets,
            task=self._planned.setting.task.name,
            labels=order.labels,
            machine=self._machine,
            secrets=secret_values(os.environ) | secret_values(order.env),
        )
