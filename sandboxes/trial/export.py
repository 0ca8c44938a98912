"""Files leave a sandbox as artifacts, as a patch or as a snapshot.

Artifacts and a patch are scanned first, and any of their files may be withheld.
"""

import asyncio
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

from tightbox.evidence.folders import ARTIFACTS_NAME
from tightbox.evidence.log import timestamp
from tightbox.evidence.patch import Version, file_patch, git_accepts
from tightbox.evidence.redact import Redactor
from tightbox.evidence.summary import BoundedList, Traffic
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.severity import Severity
from tightbox.sandboxes import snapshots
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.cache import remove_tree
from tightbox.sandboxes.errors import SandboxError, SnapshotError
from tightbox.sandboxes.layers.export import (
    TOO_LARGE,
    ExportArtifacts,
    ExportChanges,
    Exported,
    ExportEdits,
)
from tightbox.sandboxes.layers.helper import FileJob, KeepAsSnapshot
from tightbox.sandboxes.layers.layer import write_file
from tightbox.sandboxes.trial.lifecycle import BaseTrial
from tightbox.sandboxes.trial.plan import path_inside
from tightbox.system.syscalls import memfd_create, open_beneath

_CREDENTIAL, _UNSCANNABLE, _BAD_NAME = "credential", "unscannable", "bad-name"

_ARTIFACT_LIST_BYTES = 768 * 1024
_CHUNK = 256 * 1024
# What a terminal would obey, bytes that are not UTF-8, and another system's separator.
_ODD = re.compile("[\x00-\x1f\x7f-\x9f\\\\\u202a-\u202e\u2066-\u2069\udc80-\udcff]")
_MAX_NAME = 255

_WITHHELD_LIST_BYTES = 128 * 1024
_SECONDS_TO_EXPORT = 600


@dataclass(frozen=True, slots=True)
class Withheld:
    """A file that was not let out, and why."""

    path: str
    reason: str
    findings: Sequence[Finding] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True)
class Patch:
    """The changes to a workspace."""

    content: bytes = field(repr=False)
    """What `git apply` takes. Its paths are relative to the fixture."""
    files: int
    withheld: Sequence[Withheld]
    apply_in: Path | None = None
    """The top of the git repository that holds the fixture, or else the fixture."""
    directory: str | None = None
    """For `git apply --directory`, without which git passes over every file of a subfolder."""


class _Bundle:
    """A memory file that the file helper fills, and the scan of what it holds. For one thread."""

    def __init__(self, fd: int, scanner: Scanner) -> None:
        self._fd = fd
        self._scanner = scanner

    def chunks(self, at: Sequence[int]) -> Iterator[bytes]:
        start, size = at
        for place in range(start, start + size, _CHUNK):
            yield os.pread(self._fd, min(_CHUNK, start + size - place), place)

    def examine(self, path: str, at: Sequence[int] | None) -> Withheld | None:
        """Scan a file's name, and the content at this offset and size."""
        findings, unreadable = self._scanner.examine(os.fsencode(path))
        stream = self._scanner.stream()
        for chunk in self.chunks(at) if at else ():
            stream.feed(chunk)
        stream.finish()
        if findings := findings + stream.findings:
            return Withheld(path, _CREDENTIAL, findings)
        return Withheld(path, _UNSCANNABLE) if unreadable or stream.unreadable else None


def _keep_artifacts(
    exported: list[Exported], bundle: _Bundle, folder: Path, redactor: Redactor
) -> tuple[BoundedList, list[Withheld]]:
    kept, withheld = BoundedList(_ARTIFACT_LIST_BYTES), []
    names = _Names()
    top = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        for each in exported:
            path, at = each["path"], each.get("at")
            name = _ODD.sub(lambda odd: quote(odd[0], errors="surrogateescape"), path)
            entry = {"path": name, "size": at and at[1], "sha256": "0" * 64}
            if refused := bundle.examine(path, at):
                withheld.append(refused)
            elif at is None:
                withheld.append(Withheld(path, each["reason"]))
            elif redactor.path(name) != name or not names.claim(name):
                withheld.append(Withheld(path, _BAD_NAME))
            elif not kept.append(entry):
                withheld.append(Withheld(path, TOO_LARGE))
            else:
                entry["sha256"] = _write(top, name, bundle.chunks(at))
    finally:
        os.close(top)
    kept.omitted = 0
    return kept, withheld


def _make_patch(exported: list[Exported], bundle: _Bundle) -> Patch:
    parts, withheld = [], []
    for each in exported:
        path, versions = each["path"], [each.get("before"), each.get("after")]
        if "reason" in each:
            withheld.append(Withheld(path, each["reason"]))
        elif not all(git_accepts(path, version["mode"]) for version in versions if version):
            withheld.append(Withheld(path, _BAD_NAME))
        elif refused := bundle.examine(path, each["after"]["at"] if each["after"] else None):
            withheld.append(refused)
        else:
            before, after = (
                Version(b"".join(bundle.chunks(side["at"])), side["mode"]) if side else None
                for side in versions
            )
            parts.append(file_patch(path, before, after))
    return Patch(b"".join(parts), sum(map(bool, parts)), withheld)


class _Names:
    """Escaping can make two names alike, or one too long."""

    def __init__(self) -> None:
        self._files: set[str] = set()
        self._folders: set[str] = set()

    def claim(self, name: str) -> bool:
        parts = name.split("/")
        folders = {"/".join(parts[:end]) for end in range(1, len(parts))}
        if name in self._files or name in self._folders or folders & self._files:
            return False
        # A repository's own settings would make the reader's git run a program.
        if any(len(part.encode()) > _MAX_NAME or part.lower() == ".git" for part in parts):
            return False
        self._files.add(name)
        self._folders |= folders
        return True


def _write(top: int, path: str, chunks: Iterator[bytes]) -> str:
    *parents, name = path.split("/")
    folder = os.dup(top)
    try:
        for parent in parents:
            with suppress(FileExistsError):
                os.mkdir(parent, 0o700, dir_fd=folder)
            inner = open_beneath(folder, parent, os.O_PATH | os.O_DIRECTORY)
            os.close(folder)
            folder = inner
        return write_file(folder, name, chunks)
    finally:
        os.close(folder)


async def collect_patch(trial: BaseTrial) -> Patch:
    scratch = trial.task.agent.scratch if trial.task.agent else ()
    patch = await _export(trial, _edits(trial, scratch), _make_patch)
    _report(trial, patch.withheld, "patch")
    if trial.task.sandbox.workspace is None:
        return patch
    fixture = trial.task.sandbox.workspace.resolve()
    top = next(filter(_is_repository, (fixture, *fixture.parents)), fixture)
    directory = None if top == fixture else str(fixture.relative_to(top))
    return replace(patch, apply_in=top, directory=directory)


async def credentials_in_edits(trial: BaseTrial, *, anywhere: bool) -> set[str]:
    """The names of those that the workload wrote into its workspace, or `anywhere`.

    Nothing is reported.
    """

    def scan(exported: list[Exported], bundle: _Bundle) -> set[str]:
        found = (bundle.examine(e["path"], new["at"]) for e in exported if (new := e.get("after")))
        return {finding.credential for each in found if each for finding in each.findings}

    job = _edits(trial)
    whole = ExportChanges(job.identity, job.workspace, job.own_files, job.max_bytes, job.layers)
    return await _export(trial, whole if anywhere else job, scan)


def _edits(trial: BaseTrial, excluded: tuple[str, ...] = ()) -> ExportEdits:
    spec, room = trial.spec, trial.limits.artifacts
    return ExportEdits(
        spec.identity, spec.workspace, _own_files(trial), room, trial.backend.layers, excluded
    )


def _own_files(trial: BaseTrial) -> frozenset[str]:
    """What tightbox wrote, and the task did not plant in the workspace as such."""
    spec, planted = trial.spec, (each.file for each in trial.task.credentials if each.file)
    meant = {path_inside(each, trial.baseline) for each in planted if not each.startswith("~/")}
    return frozenset(file.path for file in spec.files) - meant


def _is_repository(folder: Path) -> bool:
    """In a submodule or a linked work tree, `.git` is a file."""
    return os.path.isfile(folder / ".git") or os.path.lexists(folder / ".git/HEAD")


async def collect_artifacts(trial: BaseTrial) -> dict[str, BoundedList]:
    """Copy the artifacts into the trial's folder. Returns the summary's two lists."""
    kept, listed = BoundedList(0), BoundedList(_WITHHELD_LIST_BYTES)
    if trial.task.artifacts:
        # The trial's own redactor belongs to the event loop's thread.
        redactor = Redactor(Scanner(()), trial.secrets)
        folder = trial.folder / ARTIFACTS_NAME
        spec, room = trial.spec, trial.limits.artifacts
        job = ExportArtifacts(
            spec.identity, spec.workspace, _own_files(trial), room, spec.artifacts
        )
        keep = partial(_keep_artifacts, folder=folder, redactor=redactor)
        kept, withheld = await _export(trial, job, keep)
        _report(trial, withheld, "artifact")
        for each in withheld:
            path = each.path if listed.omitted else trial.telemetry.redactor.path(each.path)
            listed.append({"path": path, "reason": each.reason})
    return {"artifacts": kept, "withheld_artifacts": listed}


async def _export[T](
    trial: BaseTrial,
    job: FileJob[list[Exported]],
    use: Callable[[list[Exported], _Bundle], T],
) -> T:
    with open(memfd_create("bundle"), "rb", buffering=0) as file:
        try:
            async with asyncio.timeout(_SECONDS_TO_EXPORT):
                exported = await trial.backend.run_file_job(job, bundle=file.fileno())
        except TimeoutError:
            raise SandboxError(f"reading them took over {_SECONDS_TO_EXPORT} s") from None
        # The thread's own, since it may outlast a cancelled wait.
        own = os.dup(file.fileno())

    def work() -> T:
        with open(own, "rb", buffering=0):
            return use(exported, _Bundle(own, Scanner(trial.watched)))

    return await in_thread(work)


def _report(trial: BaseTrial, withheld: Sequence[Withheld], where: str) -> None:
    found = {finding.credential: finding for each in withheld for finding in each.findings}
    trial.report_withheld_leaks(list(found.values()), where)
    if any(each.reason == TOO_LARGE for each in withheld):
        trial.hit_limit("artifacts")


async def take_snapshot(trial: BaseTrial) -> snapshots.Snapshot:
    """Save a live trial's files, while its processes are held still."""
    baseline, backend = trial.baseline, trial.backend
    draft, lock = snapshots.new_draft_name(), None
    try:
        lock = await in_thread(snapshots.lock_store, undo=os.close)
        draft.mkdir()
        async with backend.held_still():
            job = KeepAsSnapshot(baseline.identity, backend.layers, baseline.digest, draft)
            made = await backend.run_file_job(job)
        traffic = Traffic()
        for event in await trial.events():
            traffic.add(event)
        changes = trial.telemetry.changes(made["changes"], baseline.workspace)
        description = {
            "snapshot": made["id"],
            "task": trial.task.name,
            "trial": trial.id,
            "created": timestamp(),
            "size": made["size"],
            "baseline_digest": baseline.digest,
            "baseline": baseline.as_record(),
            **trial.telemetry.activity(traffic, {"changes": changes}),
        }
        for entry in (baseline.kept_entries() | baseline.layers).values():
            entry.pin(draft.with_name(made["id"]))
        known = [snapshots.as_ancestor(each) for each in trial.watched]
        saved = await in_thread(lambda: snapshots.publish(draft, description, trial.id, known))
    except (SandboxError, OSError) as error:
        raise SnapshotError(f"No snapshot was made: {error}") from error
    finally:
        with suppress(OSError):
            remove_tree(draft)
        if lock is not None:
            os.close(lock)
    if certificate := trial.certified_by:
        saved.mark_certified_by(certificate)
    trial.record("lifecycle", Severity.INFO, state="snapshot", snapshot=saved.id)
    return saved
