"""The driver stores an attempt's evidence as a node returns it, and delivers its alarms.

The log is copied as it grows. So an alarm reaches its sinks while the trial runs, and what a lost
node had logged is kept. The names, kinds and sizes of what a node returns may be hostile.
"""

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

from tightbox.batches.layout import FORMAT_VERSION, NODE_NAME, OUTPUT_NAMES
from tightbox.batches.plan import PlannedTrial
from tightbox.evidence.alarms.dispatcher import Dispatcher, Feed, deliver_finished
from tightbox.evidence.alarms.sinks import OpenSink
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
from tightbox.evidence.text import printable
from tightbox.netpolicy.secret_patterns import secret_values
from tightbox.sandboxes.spec import GIB, MIB, ResolvedLimits

# More folders than the summary's list of artifacts can name, or an agent could earn a retry.
MAX_ENTRIES = 400_000
ROOM_BESIDE_ARTIFACTS = 2 * GIB

_FILES = (SUMMARY_NAME, MOCK_STATE_NAME, *OUTPUT_NAMES)
_FOLDERS = (ARTIFACTS_NAME, GRADER_NAME)
_MAX_DEPTH = 300
_UNFINISHED_SUMMARY = f".{SUMMARY_NAME}.received"
_MAX_LINE = MIB
# An id names a file in the pending index.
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


class EvidenceReceiver:
    """Takes in the evidence of one attempt. Its methods raise `EvidenceError` or `OSError`."""

    def __init__(
        self, planned: PlannedTrial, folder: Path, sinks: Sequence[OpenSink], dispatcher: Dispatcher
    ) -> None:
        self._planned = planned
        self._folder = folder
        self._sinks = sinks
        self._dispatcher = dispatcher
        self._machine: str | None = None
        self._feed: Feed | None = None
        self._archive: IO[bytes] | None = None
        self._unfinished_line = b""
        artifacts = planned.loaded.task.sandbox.limits.artifacts or ResolvedLimits().artifacts
        self._bytes_left = artifacts + ROOM_BESIDE_ARTIFACTS

    def begin(self, node: str, key: str) -> None:
        self._folder.mkdir(mode=0o700, parents=True)
        recorded = {"v": FORMAT_VERSION, "node": node, "key": key}
        write_atomically(self._folder / NODE_NAME, json.dumps(recorded).encode() + b"\n")
        self._machine = node

    def add_to_log(self, piece: bytes) -> list[Event]:
        """Returns the alarms in it."""
        self._count(piece)
        with open(self._folder / LOG_NAME, "ab") as log:
            log.write(piece)
        *lines, self._unfinished_line = (self._unfinished_line + piece).split(b"\n")
        if len(self._unfinished_line) > _MAX_LINE:
            raise EvidenceError("The node returned a line that is longer than any event.")
        events = list(filter(None, map(parse_event, lines)))
        if events and self._sinks:
            self._feed = self._feed or self._register(events[0]["trial"])
            self._feed.notify()
        return list(filter(is_alarm, events))

    def add_to_archive(self, piece: bytes) -> None:
        self._count(piece)
        self._archive = self._archive or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._archive.write(piece)

    def finish(self) -> None:
        if self._archive:
            self._archive.seek(0)
            unpack(self._archive, self._folder)
        if self._feed:
            # For the grader's alarms. The dispatcher knows the trial itself already.
            folder, task = self._folder, self._planned.loaded.task.path
            deliver_finished(folder, task, self._sinks, self._dispatcher, machine=self._machine)

    def close(self) -> None:
        """A log that has no seal by now is itself an alarm."""
        if self._feed:
            self._feed.end(is_sealed=(self._folder / SUMMARY_NAME).exists())
        if self._archive:
            with suppress(OSError):
                self._archive.close()

    def _count(self, piece: bytes) -> None:
        if self._machine is None:
            raise EvidenceError("A node returned evidence without saying which node it is.")
        self._bytes_left -= len(piece)
        if self._bytes_left < 0:
            raise EvidenceError("The node returned more than a trial can hold.")

    def _register(self, trial: str) -> Feed:
        if not _TRIAL_ID.fullmatch(trial):
            raise EvidenceError("The node returned a log that does not start as a trial's does.")
        request = self._planned.request
        return self._dispatcher.register(
            trial,
            self._folder,
            self._sinks,
            task=self._planned.loaded.task.name,
            task_path=self._planned.loaded.task.path,
            labels=request.labels,
            machine=self._machine,
            secrets=secret_values(os.environ) | secret_values(request.env),
        )
