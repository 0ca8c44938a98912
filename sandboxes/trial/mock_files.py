"""The worker fills two memory files for a trial's mocks, which are written out when it ends."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tightbox.evidence.files import write_atomically
from tightbox.evidence.folders import MOCK_STATE_NAME
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.mocks.spec import Collection, Handler
from tightbox.netpolicy.task import Task
from tightbox.proxy.mocks.har_export import HarWriter, Scrubber
from tightbox.proxy.mocks.record import read_recording
from tightbox.sandboxes.errors import SandboxError
from tightbox.system.ipc import unpack_json
from tightbox.system.syscalls import memfd_create

_STATE_FORMAT = 1


class MockFiles:
    """The mocks' state and the recording. Its methods block, and raise `SandboxError`."""

    def __init__(self, task: Task, recording: Path | None) -> None:
        if recording:
            _check_place(recording, task)
        self._recording = recording
        answers = [mock.answer for mock in task.policy.mocks]
        self._has_state = any(isinstance(each, Collection | Handler) for each in answers)
        self.fds = [memfd_create("mock-state"), memfd_create("tape")]

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.pop())

    def write(
        self, folder: Path, watched: Sequence[Credential], secrets: Iterable[str]
    ) -> dict[str, Any]:
        """Returns the summary's fields, by which the seal binds what was written."""
        scrubber, report, facts = Scrubber(watched, secrets), self._report(), {}
        if self._has_state:
            facts["mock_state"] = self._write_state(folder, scrubber, report)
        if self._recording:
            found = self._write_recording(self._recording, scrubber)
            facts["recording"] = found | {"entries_left_out": report["unrecorded"]}
        return facts

    def _write_state(self, folder: Path, scrubber: Scrubber, state: Any) -> dict[str, Any]:
        kept = {part: scrubber.value(state[part]) for part in ("collections", "handlers")}
        # Not indented: deep nesting would then multiply its size.
        data = json.dumps({"v": _STATE_FORMAT, **kept}).encode() + b"\n"
        # The grader may be another user. The trial's folder is what keeps others out.
        _write(folder / MOCK_STATE_NAME, data, 0o644)
        return _digest(data)

    def _write_recording(self, path: Path, scrubber: Scrubber) -> dict[str, Any]:
        writer, exchanges = HarWriter(scrubber), read_recording(self.fds[1])
        _write(path, data := writer.write(exchanges), 0o600)
        return {
            "entries": len(exchanges),
            "bodies_left_out": writer.bodies_left_out,
            **_digest(data),
        }

    def _report(self) -> Any:
        try:
            return unpack_json(os.dup(self.fds[0]))
        except ValueError:
            raise SandboxError("The proxy ended without reporting its mocks' state.") from None


def _check_place(path: Path, task: Task) -> None:
    is_other = os.path.lexists(path) and not path.is_file()
    if is_other or not (path.parent.is_dir() and os.access(path.parent, os.W_OK | os.X_OK)):
        raise SandboxError(f"No recording can be written to {path}. Name a file in your folder.")
    if path.resolve() in (task.path, *task.mock_files):
        raise SandboxError(
            f"The task reads {path}, so it cannot be recorded to. Name another file."
        )
    # The agent could put a link there.
    writable = [mount.source for mount in task.sandbox.mounts if mount.writable]
    if any(map(path.parent.resolve().is_relative_to, writable)):
        raise SandboxError(f"The recording {path} is in a writable mount. Choose another place.")


def _write(path: Path, data: bytes, mode: int) -> None:
    try:
        write_atomically(path, data, mode=mode)
    except OSError as error:
        raise SandboxError(f"{path} could not be written: {error.strerror}.") from error


def _digest(data: bytes) -> dict[str, Any]:
    return {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
