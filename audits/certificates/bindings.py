"""Reads everything that an audit's verdict depends on, and says how it differs from a record.

In a folder, names, kinds, bytes and the bits that make a file run count. Times, owners and the
caller's umask do not, so two checkouts agree.
"""

from __future__ import annotations

import glob
import hashlib
import json
import os
import platform
import stat
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cache, cached_property, lru_cache
from importlib import metadata
from itertools import islice, zip_longest
from os.path import basename
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from tightbox.audits.certificates import bytecode, ceiling_fit
from tightbox.audits.certificates.certificate import Certificate
from tightbox.audits.certificates.inputs import Examiner
from tightbox.audits.certificates.settings import Setting, Settings, settings_of
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.baseline import SETUPS, Baseline, Image
from tightbox.sandboxes.baseline.fixture import DIGEST
from tightbox.sandboxes.baseline.host_tools import HostTools, find_tools
from tightbox.sandboxes.cache import cached, find
from tightbox.sandboxes.cgroups.root import CgroupHome
from tightbox.sandboxes.errors import NotBuilt, SandboxError
from tightbox.sandboxes.layers.special import is_set_id, read_special
from tightbox.sandboxes.private_paths import exposures, hidden_from_agent
from tightbox.sandboxes.trial.gather import gather_baseline
from tightbox.system.code import code_digest
from tightbox.system.trees import FileReplaced, Listing, content_of, version_of, walk
from tightbox.system.versions import tree_version
from tightbox.version import __version__

if TYPE_CHECKING:
    from tightbox.sandboxes.supervisor import Supervisor

FIXTURE = "fixture"
GRADER = "grader's source"
SETUP_RESULT = "result of setup"
ROOTFS = "rootfs"
IMAGE = "image"
BUILD = "build"
BUILD_RESULT = "built image"

# The host's system is too large to read at every start, so its records of packages stand for it.
_PACKAGE_RECORDS = (
    "/usr/lib/os-release",
    "/var/lib/dpkg/status",
    "/var/lib/rpm/rpmdb.sqlite",
    "/usr/lib/sysimage/rpm/rpmdb.sqlite",
    "/lib/apk/db/installed",
)
_PACKAGE_NAMES = (
    "/var/lib/pacman/local/*",
    "/usr/local/*bin/*",
    "/usr/local/lib/node_modules/*",
    "/usr/local/lib/*/*-packages/*-info",
)

# What parses, scans or confines on tightbox's behalf, or judges for the audit.
_LIBRARIES = """
    brotli cryptography detect_secrets dnspython dulwich h2 hpack httptools hyperscan idna mitmproxy
    numpy publicsuffixlist pybase64 pyopenssl pyroute2 pyseccomp uvloop wsproto
"""

type Trees = dict[str, dict[str, str]]

MAX_LISTED = 2000

_MAX_ENTRIES = 1_000_000
_MAX_GROUPING_DEPTH = 8
_KERNEL_FOLDERS = (Path("/proc"), Path("/sys"), Path("/dev"))
_HARMLESS = Path("/dev/shm")
_RUNNING_BITS = stat.S_IXUSR | stat.S_ISUID

# Below these, reading a folder costs no more than looking it up.
_BYTES_WORTH_KEEPING, _FILES_WORTH_KEEPING = 4 * 1024 * 1024, 500
# Within one tick of a file system's clock, a second edit could leave a change time as it was.
_SETTLED_NANOSECONDS = 2 * 10**9

_MAX_FILES_NAMED = 10

type Record = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Bytecode:
    """One of Python's caches, in a folder that is otherwise bound."""

    tree: str
    root: Path
    name: str
    digest: str

    @property
    def id(self) -> str:
        return digest_of_tree({f"{self.tree}/{self.name}": self.digest})[:32]


@dataclass(frozen=True, slots=True)
class Bindings:
    task: Settings
    ceiling: Settings | None
    host: dict[str, str]
    files: Trees = field(repr=False)
    """What stays on the host: read-only mounts, tools, the grader, a borrowed system."""
    baseline: Trees = field(repr=False)
    """What is copied or built. A result of `setup` that is not built is missing.

    It is empty while the task's image is not built.
    """
    bytecode: list[Bytecode] = field(default_factory=list, repr=False, compare=False)


def read_settings(task: Task, salt: str) -> tuple[Settings, Settings | None]:
    return settings_of(task, salt), settings_of(task.ceiling, salt) if task.ceiling else None


def read_bindings(task: Task, salt: str, supervisor: Supervisor | None = None) -> Bindings:
    if found := exposures(task, hidden_from_agent(task, None)):
        raise SandboxError(found[0])
    caches: list[Bytecode] = []
    try:
        copied, tools = _read_baseline(task, caches)
    except OSError as error:
        raise SandboxError(f"The sandbox's files could not be prepared: {error}") from error
    files = _host_files(task, tools, caches)
    uses_engine = task.sandbox.capabilities.uses_engine
    host = _engine(task) if uses_engine else _machine(_mechanisms(supervisor))
    return Bindings(*read_settings(task, salt), host, files, copied, caches)


def _read_baseline(task: Task, caches: list[Bytecode]) -> tuple[Trees, HostTools]:
    """Neither `setup` nor a build's step is run, so their results are read only if they exist."""
    try:
        baseline = gather_baseline(task)
    except NotBuilt:
        return {}, find_tools(task, os.environ)
    try:
        if task.setup and (entry := find(SETUPS, baseline.setup_key)):
            baseline = baseline.with_entry("setup", entry)
        return baseline_trees(baseline, caches, task), baseline.host_tools
    finally:
        baseline.release()


def baseline_trees(baseline: Baseline, caches: list[Bytecode], task: Task | None = None) -> Trees:
    """Read from the cache's copies, which are what a trial stands on. Adds to `caches`.

    If the `task` builds its image, the digest differs each time, so the content stands for it.
    """
    trees: Trees = {}
    if folder := baseline.files_of("fixture"):
        trees[FIXTURE], found = _read_fixture(Path(folder))
        caches += found
    if folder := baseline.readable_files_of("setup"):
        trees[SETUP_RESULT] = made = read_tree(Path(folder))
        # The cached files lack these bits.
        for path, item in read_special(baseline.entries["setup"].path).items():
            if baseline.identity.sudo and is_set_id(item):
                made[path[1:]] = _digest((made.get(path[1:]), item.essence))
    image = baseline.image
    if image and task and task.sandbox.build and (built := _built_image(task, image)):
        trees[BUILD_RESULT] = built
    elif image:
        trees[IMAGE] = {".": image.digest}
    elif baseline.own_system:
        trees[ROOTFS] = {".": (baseline.entries["system"].path / DIGEST).read_text()}
    return trees


class _KeptTree(dict[str, str]):
    """Never changed, so that its digest is worked out once."""

    @cached_property
    def digest(self) -> str:
        return digest_of_tree(dict(self))


_last_built: dict[str, _KeptTree] = {}


def _built_image(task: Task, image: Image) -> _KeptTree | None:
    """Once for all of a program's trials, while they run the same one."""
    from tightbox.audits.certificates.built_images import result_of, stored_form

    if not (tree := _last_built.get(image.digest)) and (stored := stored_form(task, image)):
        _last_built.clear()
        tree = _last_built[image.digest] = _KeptTree(result_of(stored))
    return tree


def _read_fixture(copy: Path) -> tuple[_KeptTree, list[Bytecode]]:
    """Once for all of a program's trials, while nothing in the copy changes."""
    try:
        version: object = tree_version(copy, is_ours=True).digest
    except OSError:
        version = object()
    return _fixture_at(copy, version)


@lru_cache(maxsize=2)
def _fixture_at(copy: Path, version: object) -> tuple[_KeptTree, list[Bytecode]]:
    caches: list[Bytecode] = []
    return _KeptTree(_without_bytecode(FIXTURE, copy, caches)), caches


def _without_bytecode(tree: str, root: Path, caches: list[Bytecode]) -> dict[str, str]:
    entries = read_tree(root)
    for name in [each for each in entries if bytecode.FOLDER in each]:
        with suppress(OSError):
            mode = os.lstat(root / name).st_mode
            if stat.S_ISDIR(mode) and basename(name) == bytecode.FOLDER:
                del entries[name]
            elif stat.S_ISREG(mode) and bytecode.is_bytecode(name):
                caches.append(Bytecode(tree, root, name, entries.pop(name)))
    return entries


def _host_files(task: Task, tools: HostTools, caches: list[Bytecode]) -> Trees:
    mounts = (each for each in task.sandbox.mounts if not each.writable)
    roots = {f"mount at {each.target}": each.source for each in mounts}
    if task.grader and task.grader.source:
        roots[GRADER] = task.grader.source
    trees = {name: _without_bytecode(name, root, caches) for name, root in roots.items()}
    if shown := tools.shown:
        # Python writes its caches whenever the host uses the tool.
        digests = {str(path): digest_of_tree(read_tree(path, ["__pycache__"])) for path in shown}
        trees["installation of the tools"] = digests | dict(tools.links)
    if task.sandbox.borrows_system:
        trees["host's system"] = _installed_packages()
    if task.sandbox.build:
        from tightbox.audits.certificates.built_images import inputs_of

        trees[BUILD] = inputs_of(task)
    return trees


def _installed_packages() -> dict[str, str]:
    found = {path: "" for pattern in _PACKAGE_NAMES for path in glob.glob(pattern)}
    for path in filter(os.path.isfile, _PACKAGE_RECORDS):
        found[path] = digest_of_tree(read_tree(Path(path).resolve()))
    return found


def _engine(task: Task) -> dict[str, str]:
    # The Docker SDK is heavy.
    from tightbox.sandboxes.docker.client import connect

    engine = connect()
    return _machine(engine.mechanisms) | {
        "Docker version": engine.version,
        "tier": task.sandbox.tier,
        # It is every container's PID 1.
        "Python version": platform.python_version(),
    }


def _machine(mechanisms: Mapping[str, str]) -> dict[str, str]:
    return {
        "tightbox version": __version__,
        "code version": code_digest(),
        **_library_versions(),
        "kernel": platform.release(),
        "architecture": platform.machine(),
        # Root's sandboxes run as another user of the host, and anyone else's as the caller.
        "caller": "root" if os.geteuid() == 0 else "an ordinary user",
        **{
            f"mechanism for {name}": mechanisms.get(name, "no cgroup")
            for name in ("cpus", "memory", "processes", "pause")
        },
    }


@cache
def _library_versions() -> dict[str, str]:
    return {f"{name} version": metadata.version(name) for name in _LIBRARIES.split()}


def _mechanisms(supervisor: Supervisor | None) -> Mapping[str, str]:
    return supervisor.cgroups().mechanisms if supervisor else _mechanisms_of_a_child()


@cache
def _mechanisms_of_a_child() -> Mapping[str, str]:
    """What a supervisor would be given. A shell stands in for its two interpreters."""
    with subprocess.Popen(["/bin/sh", "-c", "read _"], stdin=subprocess.PIPE, env={}) as child:
        try:
            with closing(CgroupHome.claim(child.pid)) as home:
                return home.mechanisms
        finally:
            child.kill()


class Tree(TypedDict):
    """A folder as a certificate records it."""

    sha256: str
    depth: int | None
    """If set, each name in `files` stands for everything beneath it too."""
    files: dict[str, str]


def read_tree(root: Path, left_out: Collection[str] = ()) -> dict[str, str]:
    """A digest for each entry, by its path from `root`. No link is followed."""
    for folder in _KERNEL_FOLDERS if not root.is_relative_to(_HARMLESS) else ():
        # Reading some of these files blocks, or takes what another reader waits for.
        if root.is_relative_to(folder) or folder.is_relative_to(root):
            raise SandboxError(f"{root} shows the host's {folder}, which has no fixed content.")
    top = os.path.normpath(root)
    entries: dict[str, str] = {}

    def add_unreadable(name: str, error: PermissionError) -> None:
        # A folder that can be entered but not listed still serves names that are known.
        if os.path.isdir(path := Path(top, name)) and os.access(path, os.X_OK):
            raise error
        entries[name or "."] = _digest("unreadable")

    try:
        found = walk(top, lambda path: basename(path) in left_out, add_unreadable)
        if len(listing := list(islice(found, _MAX_ENTRIES + 1))) > _MAX_ENTRIES:
            raise SandboxError(f"{root} holds over {_MAX_ENTRIES} files, too many to certify.")
        # Apart, so that a new cache does not have the rest read again.
        entries |= _digests(top, [each for each in listing if bytecode.FOLDER not in each[0]])
        entries |= _digests(top, [each for each in listing if bytecode.FOLDER in each[0]])
    except FileReplaced as error:
        raise SandboxError(f"{error.filename} changed while it was read.") from None
    except OSError as error:
        raise SandboxError(f"{error.filename or root} cannot be read: {error.strerror}.") from error
    return entries


def _digests(top: str, listing: Listing) -> dict[str, str]:
    """Those of a large folder are kept in the cache until one of its files changes."""

    def read() -> dict[str, str]:
        return {
            name or ".": _digest(_essence(os.path.normpath(f"{top}/{name}"), status))
            for name, status in listing
        }

    files = [status for _, status in listing if not stat.S_ISDIR(status.st_mode)]
    size = sum(each.st_size for each in files)
    if size < _BYTES_WORTH_KEEPING and len(files) < _FILES_WORTH_KEEPING:
        return read()
    if max(each.st_ctime_ns for each in files) > time.time_ns() - _SETTLED_NANOSECONDS:
        return read()

    def fill(folder: Path) -> None:
        (folder / DIGEST).write_text(json.dumps(read()))

    reader = os.geteuid(), os.getgroups(), sorted({each.st_dev for each in files})
    entry = cached("digests", version_of(Path(top), reader, listing), fill)
    try:
        return dict(json.loads((entry.path / DIGEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return read()
    finally:
        entry.release()


def _digest(essence: object) -> str:
    return hashlib.sha256(ascii(essence).encode()).hexdigest()


def summarise(entries: Mapping[str, str]) -> Tree:
    """Lists the entries as deeply as `MAX_LISTED` names allow."""
    for depth in (None, *range(_MAX_GROUPING_DEPTH, -1, -1)):
        if len(files := grouped(entries, depth)) <= MAX_LISTED:
            break
    return {"sha256": digest_of_tree(entries), "depth": depth, "files": files}


def digest_of_tree(entries: Mapping[str, str]) -> str:
    if isinstance(entries, _KeptTree):
        return entries.digest
    return hashlib.sha256(ascii(sorted(entries.items())).encode()).hexdigest()


def grouped(entries: Mapping[str, str], depth: int | None) -> dict[str, str]:
    """Short digests. They only name a change that the whole digest has shown."""
    groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, digest in entries.items():
        groups["/".join(name.split("/")[:depth]) or "."][name] = digest
    return {name: digest_of_tree(group)[:16] for name, group in sorted(groups.items())}


def _essence(path: str, status: os.stat_result) -> object:
    kind = stat.S_IFMT(status.st_mode)
    if kind == stat.S_IFLNK:
        return kind, os.readlink(path)
    if kind != stat.S_IFREG:
        return kind
    version = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
    try:
        return kind, status.st_mode & _RUNNING_BITS, _content(path, version)
    except PermissionError:
        return "unreadable"


@lru_cache(maxsize=65536)
def _content(path: str, version: object) -> str:
    """Read once for all of a program's trials. No edit leaves a file's change time as it was."""
    return content_of(path, stat.S_IFREG)


def record_of(now: Bindings, redact: Callable[[str], str], *, family: bool) -> dict[str, Any]:
    """The bindings in the form that a certificate stores."""

    def settings(found: Settings) -> dict[str, Any]:
        return {
            key: [{"hmac": each.digest, "text": each.text and redact(each.text)} for each in values]
            for key, values in found.items()
        }

    shared = _shared_part(now.baseline, family)
    return {
        "task": settings(now.task),
        "ceiling": None if now.ceiling is None else settings(now.ceiling),
        "host": now.host,
        "files": {name: summarise(tree) for name, tree in now.files.items()},
        "baseline": {name: summarise(tree) for name, tree in shared.items()},
    }


def _shared_part(baseline: Trees, family: bool) -> Trees:
    """What `setup` makes of a fixture is that member's own too."""
    own = (FIXTURE, SETUP_RESULT) if family else ()
    return {name: tree for name, tree in baseline.items() if name not in own}


def task_drift(certificate: Certificate, task: Task) -> list[str]:
    """The part of `fit` that reads no folder, and does not depend on the host."""
    if "foreign" in certificate.predicate:
        return ["It certifies a Compose service or a command, and not a task."]
    if task.compose:
        return ["No certificate covers the services of a Compose file. Run without one."]
    record, salt = certificate.predicate["bindings"], certificate.predicate["salt"]
    recorded, (settings, ceiling) = record["task"], read_settings(task, salt)
    found = []
    if (record["ceiling"] is None) != (ceiling is None):
        found.append(
            "It was certified under a ceiling, and none is given. Pass the same --policy."
            if ceiling is None
            else "It was certified with no ceiling, and one is given. Audit it with that --policy."
        )
    if record["ceiling"] is not None or ceiling is not None:
        # A task's `production` includes its ceiling's, so it would seem to have changed too.
        recorded, settings = _without_production(recorded), _without_production(settings)
    found += _of_settings(recorded, settings, task.path, "")
    if found or ceiling is None or not task.ceiling:
        return found
    found += ceiling_fit.withdrawn(record.get("relies_on", {}), task, salt)
    if edits := list(_of_settings(record["ceiling"], ceiling, task.ceiling.path, "the ceiling's ")):
        found += ceiling_fit.objections(task, certificate.properties)
    return found and found + edits[:_MAX_FILES_NAMED]


def bytecode_drift(certificate: Certificate, task: Task, caches: list[Bytecode]) -> list[str]:
    examiner = Examiner(task)
    return [
        f"The {each.tree} changed: {cause} Delete its {bytecode.FOLDER} folder."
        for each in _unaudited(certificate, caches)
        for cause in islice(bytecode.faults_of(each.root, each.name, examiner), 1)
    ]


def _unaudited(certificate: Certificate, caches: list[Bytecode]) -> list[Bytecode]:
    """A family's fixture is left to its pre-flight."""
    audited = set(certificate.predicate["bindings"].get("bytecode", ()))
    own = (each for each in caches if not (certificate.is_family and each.tree == FIXTURE))
    return [each for each in own if each.id not in audited]


def host_drift(record: Record, now: Bindings) -> Iterator[str]:
    for name in dict.fromkeys([*record["host"], *now.host]):
        if (before := record["host"].get(name)) != (after := now.host.get(name)):
            yield f"The {name} changed from {before or 'none recorded'} to {after}."
    yield from trees_drift(record["files"], now.files)


def trees_drift(recorded: Mapping[str, Tree], now: Trees) -> Iterator[str]:
    for name in dict.fromkeys([*recorded, *now]):
        if name not in now:
            yield f"The {name} is gone."
        elif name not in recorded:
            yield f"The {name} is new."
        elif recorded[name]["sha256"] != digest_of_tree(now[name]):
            yield f"The {name} changed{_changed_files(recorded[name], now[name])}."


def _without_production[T](settings: Mapping[str, T]) -> dict[str, T]:
    return {key: value for key, value in settings.items() if not key.startswith("production.")}


def _changed_files(before: Tree, entries: Mapping[str, str]) -> str:
    old, new = before["files"], grouped(entries, before["depth"])
    changes = [
        f"{name} was {'added' if name not in old else 'changed' if name in new else 'removed'}"
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name) and name != "."
    ]
    if hidden := changes[_MAX_FILES_NAMED:]:
        changes[_MAX_FILES_NAMED:] = [f"and {len(hidden)} more"]
    return f": {', '.join(changes)}" if changes else ""


def _of_settings(record: Record, now: Settings, path: Path, owner: str) -> Iterator[str]:
    for key in dict.fromkeys([*record, *now]):
        before = [Setting(each["hmac"], each["text"]) for each in record.get(key, ())]
        after = now.get(key, [])
        for number, old, new in _edits(before, after):
            place = f"{path}:{new.line}" if new and new.line else str(path)
            is_entry = max(len(before), len(after)) > 1 or (new and new.line and key != "replay")
            yield f"{place}: {owner}{key}{f'[{number}]' if is_entry else ''} {_edit(old, new)}."


def _edits(
    before: Sequence[Setting], after: Sequence[Setting]
) -> Iterator[tuple[int, Setting | None, Setting | None]]:
    olds, news = ([each.digest for each in side] for side in (before, after))
    matcher = SequenceMatcher(None, olds, news, autojunk=False)
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        pairs = zip_longest(before[old_start:old_end], after[new_start:new_end])
        for offset, (old, new) in enumerate(pairs if kind != "equal" else ()):
            yield (new_start if new else old_start) + offset, old, new


def _edit(old: Setting | None, new: Setting | None) -> str:
    if old and new and old.text != new.text:
        return f'was changed from "{old.text}" to "{new.text}"'
    verb = "changed" if old and new else "added" if new else "removed"
    text = (new or old or Setting("")).text
    return f"was {verb}: {text}" if text else f"was {verb}"


@dataclass(frozen=True, slots=True)
class Fit:
    drift: list[str]
    """Each reason why the certificate does not fit."""
    baseline: Trees = field(default_factory=dict, repr=False)
    """As it was read. A result of `setup` or of a build that it lacks is still to be compared."""
    bytecode: list[Bytecode] = field(default_factory=list, repr=False)
    left_out: tuple[Path, ...] = ()
    """For `Task.left_out`: it fits only without these."""


def fit(
    certificate: Certificate,
    task: Task,
    required: Collection[str],
    supervisor: Supervisor | None = None,
) -> Fit:
    """Whether a certificate fits a task, asked in the order that is safe."""
    found = [*certificate.shortfalls(required, task.ceiling), *task_drift(certificate, task)]
    # The folders of a task that has drifted are not read: it may name any.
    if found:
        return Fit(found)
    record = certificate.predicate["bindings"]
    now = read_bindings(task, certificate.predicate["salt"], supervisor)
    is_built = SETUP_RESULT in now.baseline
    found += host_drift(record, now)
    if now.baseline or not task.sandbox.build:
        found += baseline_drift(certificate, now.baseline, is_built=is_built)
    # Nothing shows that a cache does what its source says, so a copy goes without a new one.
    copied = {FIXTURE: task.sandbox.workspace, GRADER: task.grader and task.grader.source}
    new = _unaudited(certificate, now.bytecode)
    paths = {source / each.name for each in new if (source := copied.get(each.tree))}
    found = found or bytecode_drift(certificate, task, [e for e in new if e.tree not in copied])
    return Fit(found, now.baseline, now.bytecode, bytecode.with_folders({*paths, *task.left_out}))


def baseline_drift(certificate: Certificate, now: Trees, *, is_built: bool = True) -> list[str]:
    recorded = certificate.predicate["bindings"]["baseline"]
    recorded = {name: tree for name, tree in recorded.items() if is_built or name != SETUP_RESULT}
    now = _shared_part(now, certificate.is_family)
    before, after = certificate.predicate.get("image"), now.get(IMAGE, {}).get(".")
    named = {f"The {IMAGE} changed.": f"The {IMAGE} changed from {before} to {after}."}
    return [named.get(each, each) for each in trees_drift(recorded, now)]
