"""A task and its files travel as a bundle, since nodes share no file system with the driver.

The driver packs it. A node unpacks it beneath a folder of its own, with the driver's layout.
"""

import hashlib
import io
import os
import pickle
import re
import tarfile
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from tightbox.audits.admission import Admission
from tightbox.audits.certificates.bindings import Bindings, read_settings, record_of
from tightbox.audits.certificates.ceiling_fit import withdrawn
from tightbox.audits.certificates.certificate import read_certificate
from tightbox.batches.plan import PlannedTrial, Requirements
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import cache_folder
from tightbox.evidence.keys import public_pem
from tightbox.netpolicy.ceiling import Ceiling, CertificateRules, stacked
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.images import LocalImage
from tightbox.netpolicy.site import Production
from tightbox.netpolicy.task import Task, under_ceiling, with_production
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force
from tightbox.sandboxes.baseline.git_copy import Repository, repositories_of
from tightbox.sandboxes.cache import cached
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.private_paths import hidden_from_agent
from tightbox.sandboxes.trial.gate import Gate
from tightbox.system.trees import list_files
from tightbox.system.versions import tree_version

_PIECE_BYTES = 64 * 1024 * 1024

_CONTENT = "content"
_FILES = "files"
_RECEIVED = "tightbox-received"
_TASK, _CERTIFICATE, _KEY = "task.pickle", "certificate", "key.pem"

type _Fetch = Callable[[Any], bytes]


@dataclass(frozen=True, slots=True)
class Blob:
    """A file's content, in Ray's object store."""

    digest: str
    pieces: tuple[Any, ...]
    """References into the object store. A node fetches them only if it lacks the digest."""


@dataclass(frozen=True, slots=True)
class TaskBundle:
    task: Blob
    """Pickled."""
    files: dict[str, Blob]
    """Tar files, by their paths on the driver."""
    certificate: tuple[Blob, Blob] | None
    """With the public key to trust."""
    require: str | Collection[str] | None

    @property
    def digest(self) -> str:
        blobs = (self.task, *self.files.values(), *(self.certificate or ()))
        content = ascii(([*self.files], [each.digest for each in blobs], self.require))
        return hashlib.sha256(content.encode()).hexdigest()[:32]


def obstacles(planned: PlannedTrial) -> list[str]:
    """What ties a trial to this machine."""
    task, remedy = planned.loaded.task, "or run without --ray."
    found = [
        f"{task.path}:{mount.line}: A writable mount cannot travel. Use artifacts, {remedy}"
        for mount in task.sandbox.mounts
        if mount.writable
    ]
    found += [
        f"{task.path}:{mock.line}: A local server cannot travel. Use a handler, {remedy}"
        for mock in task.policy.mocks
        if mock.forward
    ]
    if planned.request.snapshot:
        found.append(f"{planned.place}: A snapshot cannot travel. Use a workspace, {remedy}")
    return found


class Packer:
    """Makes bundles, on the driver. Its methods block. What several tasks share is stored once."""

    def __init__(self, requirements: Requirements, store: Callable[[bytes], Any]) -> None:
        self._requirements = requirements
        self._store = store
        self._lock = threading.Lock()
        self._by_digest: dict[str, Blob] = {}
        self._by_repository: dict[str, Blob] = {}
        self._by_source: dict[tuple[Path, frozenset[Path]], Blob] = {}

    def pack(self, task: Task, gate: Gate | None) -> TaskBundle:
        grader = [task.grader.source] if task.grader and task.grader.source else []
        # The node hides these from the agent itself. The rest, such as keys, never leave.
        needed = {*grader, *task.mock_files}
        private = frozenset(hidden_from_agent(task, None).values()) - needed
        spec = task.sandbox
        sources = {spec.workspace, spec.rootfs, spec.build, *(each.source for each in spec.mounts)}
        paths = {each for each in (*sources, *needed, spec.image_path) if each}
        outermost = sorted(
            each for each in paths if paths.isdisjoint(each.parents) or private & {*each.parents}
        )
        given = _repositories(task)
        with self._lock:
            files = {str(each): self._archive(each, private.union(given)) for each in outermost}
            files |= {str(path): self._repository(each) for path, each in given.items()}
            pickled = self._blob(_pickled(task))
            return TaskBundle(pickled, files, self._certificate(gate), self._requirements.require)

    def _certificate(self, gate: Gate | None) -> tuple[Blob, Blob] | None:
        """The one that the driver trusts, whatever has become of its file since."""
        if not (isinstance(gate, Admission) and (found := gate.certificate)):
            return None
        return self._blob(io.BytesIO(found.data)), self._blob(io.BytesIO(public_pem(found.signer)))

    def _archive(self, source: Path, left_out: frozenset[Path]) -> Blob:
        if (source, left_out) not in self._by_source:
            with tempfile.TemporaryFile() as file:
                with tarfile.open(fileobj=file, mode="w") as archive:
                    for name in dict.fromkeys(["", *dict(list_files(source, left_out))]):
                        archive.add(source / name, name or ".", recursive=False)
                self._by_source[source, left_out] = self._blob(file)
        return self._by_source[source, left_out]

    def _repository(self, repository: Repository) -> Blob:
        if (digest := repository.digest) not in self._by_repository:
            with tempfile.TemporaryDirectory() as scratch:
                repository.write(git := Path(scratch, "git"))
                self._by_repository[digest] = self._archive(git, frozenset())
        return self._by_repository[digest]

    def _blob(self, file: io.BufferedIOBase) -> Blob:
        file.seek(0)
        if (digest := hashlib.file_digest(file, "sha256").hexdigest()) not in self._by_digest:
            file.seek(0)
            pieces = iter(lambda: file.read(_PIECE_BYTES), b"")
            self._by_digest[digest] = Blob(digest, tuple(map(self._store, pieces)))
        return self._by_digest[digest]


def _pickled(task: Task) -> io.BytesIO:
    """Each path is marked, so that the node can put it beneath a folder of its own."""
    # These name what must be out of reach on whichever machine runs the trial.
    layers = task.ceiling.layers if task.ceiling else ()
    fixed = (*task.production.paths, *(path for each in layers for path in each.production.paths))

    class Marking(pickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            moves = isinstance(value, Path) and not any(value is each for each in fixed)
            return str(value) if moves else None

    # A sink's URL may be a secret, and the driver does the delivering.
    ceiling = stacked(replace(each, alarms=(), certificates=_demand_of(each)) for each in layers)
    Marking(file := io.BytesIO()).dump(replace(task, alarms=(), ceiling=ceiling))
    return file


def _demand_of(ceiling: Ceiling) -> CertificateRules | None:
    """Its keys and revocations stay on the driver, which consults them before each attempt."""
    return ceiling.certificates and CertificateRules(ceiling.certificates.required)


@contextmanager
def received(bundle: TaskBundle, fetch: _Fetch) -> Iterator[tuple[Task, Gate | None]]:
    """On a node: the bundle's task, whose files stay unpacked until the block ends."""
    # Beside the cache, since no sandbox may mount anything in it.
    root = str(cache_folder().with_name(_RECEIVED))
    entry = cached(root, bundle.digest, partial(_unpack, bundle, fetch))
    try:
        require = bundle.require
        wanted = require if isinstance(require, str | None) else ",".join(require)
        folder = entry.path.resolve()
        yield _load(folder, wanted, _own_production(folder))
    finally:
        entry.release()


def with_drivers_paths(text: str) -> str:
    """A node's message, with each unpacked path as it is on the driver."""
    root = re.escape(os.path.realpath(cache_folder().with_name(_RECEIVED)))
    return re.sub(rf"{root}/\w+/{_FILES}(?=/)", "", text)


def _repositories(task: Task) -> dict[Path, Repository]:
    """A node cannot follow a worktree's `.git`, so it is sent what a sandbox would be given."""
    if not (workspace := task.sandbox.workspace):
        return {}
    hidden = hidden_from_agent(task, None).values()
    found = repositories_of(task, tree_version(workspace, hidden).git_markers, hidden)
    return {workspace / name: each for name, each in found.items()}


def _unpack(bundle: TaskBundle, fetch: _Fetch, folder: Path) -> None:
    blobs = (bundle.task, *(bundle.certificate or ()))
    for name, blob in zip((_TASK, _CERTIFICATE, _KEY), blobs, strict=False):
        with _fetched(blob, fetch) as path:
            (folder / name).write_bytes(path.read_bytes())
    for place, blob in bundle.files.items():
        with _fetched(blob, fetch) as path, tarfile.open(path) as archive:
            archive.extractall(folder / _FILES, filter=partial(_placed, place.lstrip("/")))


def _placed(place: str, member: tarfile.TarInfo, root: str) -> tarfile.TarInfo:
    def beneath(name: str) -> str:
        return os.path.normpath(os.path.join(place, name))

    link = beneath(member.linkname) if member.islnk() else member.linkname
    placed = tarfile.tar_filter(member.replace(name=beneath(member.name), linkname=link), root)
    nobody: dict[str, Any] = dict.fromkeys(("uid", "gid", "uname", "gname"))
    return placed.replace(mode=member.mode & 0o777, **nobody)


@contextmanager
def _fetched(blob: Blob, fetch: _Fetch) -> Iterator[Path]:
    def fill(folder: Path) -> None:
        with open(folder / _CONTENT, "wb") as file:
            file.writelines(map(fetch, blob.pieces))

    entry = cached("parcels", blob.digest, fill)
    try:
        yield entry.path / _CONTENT
    finally:
        entry.release()


def _unpickled(folder: Path, root: Path) -> Task:
    class Placing(pickle.Unpickler):
        def persistent_load(self, path: str) -> Path:
            return root / path.lstrip("/")

    with open(folder / _TASK, "rb") as file:
        task: Task = Placing(file).load()
    if local := LocalImage.parse(task.sandbox.image or ""):
        moved = replace(local, path=str(root / local.path.lstrip("/")))
        task = replace(task, sandbox=replace(task.sandbox, image=str(moved)))
    return task


def _own_production(folder: Path) -> Production:
    """Holds the task, as the driver has it, to the ceilings that only this node imposes."""
    try:
        imposed = ceiling_in_force()
    except TaskError as error:
        raise SandboxError(str(error)) from None
    if not imposed:
        return Production()
    task = _unpickled(folder, Path("/"))
    applied = {each.digest for each in task.ceiling.layers} if task.ceiling else set()
    own = stacked(each for each in imposed.layers if each.digest not in applied)
    if not own:
        return Production()
    if own.sinks:
        raise SandboxError(
            f"This node is under {own.describe()}, whose sinks only the driver could serve. "
            "Give the batch the same ceiling."
        )
    if (folder / _CERTIFICATE).exists():
        try:
            certificate = read_certificate(folder / _CERTIFICATE, folder / _KEY, own)
        except EvidenceError as error:
            raise SandboxError(f"This node refuses the certificate. {error}") from None
        here, predicate = under_ceiling(task, own), certificate.predicate
        # The driver has not asked this ceiling about the waivers, which may be the task's own.
        if causes := [
            *certificate.shortfalls((), own),
            *withdrawn(predicate["bindings"].get("relies_on", {}), here, predicate["salt"]),
        ]:
            raise SandboxError(" ".join([f"This node is under {own.describe()}.", *causes]))
        own = stacked(replace(each, certificates=None) for each in own.layers) or own
    Admission(under_ceiling(task, own)).check_standing()
    return own.production


@lru_cache(maxsize=8)
def _load(folder: Path, require: str | None, more: Production) -> tuple[Task, Gate | None]:
    task = with_production(_unpickled(folder, folder / _FILES), more)
    if (folder / _CERTIFICATE).exists():
        return task, _MovedAdmission(task, folder / _CERTIFICATE, folder / _KEY, require)
    return task, Admission(task) if task.ceiling or task.production.paths else None


class _MovedAdmission(Admission):
    """Compares the host and the files. The driver compares the settings, which hold its paths."""

    has_moved = True

    def __init__(
        self, task: Task, certificate: Path, key: Path, required: str | Collection[str] | None
    ) -> None:
        super().__init__(task, certificate, key, required)
        assert self.certificate
        predicate = self.certificate.predicate
        settings = Bindings(*read_settings(task, predicate["salt"]), {}, {}, {})
        moved = record_of(settings, str, family=False)
        predicate["bindings"].update(task=moved["task"], ceiling=moved["ceiling"])
