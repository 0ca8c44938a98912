"""Gives a checkout a repository of its own, with its HEAD's history and tags, and its index.

The original is untrusted, and its settings can name programs. So git never runs in it, only in a
repository made here, which borrows its objects. There it finds no hook, filter, monitor or remote.
"""

import functools
import hashlib
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.git_folders import Checkout, find_checkouts, read_file, read_line
from tightbox.sandboxes.errors import SandboxError
from tightbox.system.trees import Listing

# Those that decide what `git status` says and who commits. None names a program or a secret.
_KEPT_SETTINGS = re.compile(
    r"core\.(autocrlf|eol|filemode|ignorecase|symlinks|sparsecheckout|sparsecheckoutcone)"
    r"|user\.(name|email)|extensions\.objectformat"
)
_OBJECT_NAME = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_NAMES = r"(?:/[^\0- ./~^:?*\[\\\x7f][^\0- /~^:?*\[\\\x7f]*)+"
_BRANCH = re.compile(f"refs/heads{_NAMES}")
_TAG = re.compile(f"^({_OBJECT_NAME.pattern}) (refs/tags{_NAMES})$", re.MULTILINE)
_MAX_HOPS = 5
_LISTED = re.compile(rb"(\d+) (\w+) (\d)\t([^\0]+)\0(?:  .*\n)*?.*\tflags: (\w+)\n")
# An index entry's flags: assume-unchanged, and then intent-to-add and skip-worktree.
_ASSUMED, _EXTENDED_FLAGS, _IS_EXTENDED = 0x8000, 0x6000 << 16, 0x4000
_SUBMODULE = 0o160000
_PROMISOR = b'[remote "origin"]\n\tpromisor = true\n'


class _Staged(NamedTuple):
    mode: int
    name: str
    stage: int
    path: bytes
    flags: int


@dataclass(frozen=True, slots=True)
class Repository:
    """All that decides what a checkout's own repository holds."""

    checkout: Checkout
    head: str | None
    """None on a branch that has no commit yet."""
    files: dict[str, bytes] = field(repr=False)
    """Everything but the objects."""
    staged: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, checkout: Checkout) -> Self:
        with _failing_for(checkout), tempfile.TemporaryDirectory() as scratch:
            return cls._read(checkout, Path(scratch, "git"))

    @classmethod
    def _read(cls, checkout: Checkout, git: Path) -> Self:
        own, common = checkout.own, checkout.common
        settings = _settings(checkout, git)
        branch, head = _head(checkout)
        files = {
            "HEAD": os.fsencode(f"ref: {branch}\n" if branch else f"{head}\n"),
            "config": _config(settings),
            "info/exclude": read_file(common, "info/exclude"),
            "info/attributes": read_file(common, "info/attributes"),
            "info/sparse-checkout": read_file(own, "info/sparse-checkout"),
        } | ({branch: f"{head}\n".encode()} if branch and head else {})
        index, shallow = read_file(own, "index"), read_file(common, "shallow")
        parts = {each.name: read_file(own, each.name) for each in own.glob("sharedindex.*")}
        _write(git, files | parts | {"index": index, "shallow": shallow})
        # A sparse index names whole trees.
        if shallow or b"sdir" in index:
            _borrow_objects(checkout, git, git.parent)
        # Builds take their version from `git describe`.
        if head and (
            tags := _tags_in_history(checkout, head, _tags(common), files["config"], shallow)
        ):
            files["packed-refs"] = tags
        if shallow and head:
            roots = _git(git, "rev-list", "--max-parents=0", head).split()
            files["shallow"] = b"".join(e + b"\n" for e in sorted({*roots} & {*shallow.split()}))
        entries = _staged(_git(git, "ls-files", "--stage", "--debug", "-z"))
        if index:
            files["index"] = _index(entries, settings.get("extensions.objectformat", "sha1"))
        if any(each.mode == _SUBMODULE for each in entries):
            files["config"] += b"[submodule]\n\tactive = .\n"
        return cls(checkout, head, files, tuple(e.name for e in entries if e.mode != _SUBMODULE))

    @property
    def digest(self) -> str:
        """The same however the original is packed, and whatever else it gains."""
        sums = {name: hashlib.sha256(content).digest() for name, content in self.files.items()}
        return hashlib.sha256(ascii(sorted(sums.items())).encode()).hexdigest()

    def write(self, git: Path) -> None:
        with _failing_for(self.checkout), tempfile.TemporaryDirectory() as scratch:
            _write(git, self.files)
            _borrow_objects(self.checkout, git, Path(scratch))
            self._pack(git)
            (git / "objects/info/alternates").unlink()
            for parent, _, names in git.walk():
                parent.chmod(0o755)
                for name in names:
                    (parent / name).chmod(0o644)

    def _pack(self, git: Path) -> None:
        tags = self.files.get("packed-refs", b"").decode(errors="replace")
        objects = (self.head, *self.staged, *(name for name, _ in _TAG.findall(tags)))
        wanted = "".join(f"{name}\n" for name in objects if name).encode()
        # One thread, so that the same original gives the same bytes, which a certificate binds.
        options = ["--revs", "--quiet", "--threads=1", "--delta-base-offset", "--non-empty"]
        if is_partial := any(any(e.glob("pack/*.promisor")) for e in self.checkout.stores):
            found = _git(git, "cat-file", "--batch-check=%(objectname)", stdin=wanted)
            wanted = re.sub(rb"\w+ missing\n", b"", found)
            options.append("--missing=allow-any")
        pack = git / "objects/pack/pack"
        names = _git(
            git, "pack-objects", *options, "--no-use-bitmap-index", str(pack), stdin=wanted
        )
        for name in names.decode().split() if is_partial else ():
            # Only now, when nothing more runs here: git then accepts that objects are missing.
            Path(f"{pack}-{name}.promisor").touch()
            (git / "config").write_bytes(self.files["config"] + _PROMISOR)


def repositories_of(
    task: Task, markers: Iterable[str], private: Collection[Path]
) -> dict[str, Repository]:
    """Those that the task's workspace is given, by the path of the `.git` that each replaces."""
    found = {}
    for name, checkout in find_checkouts(task, markers).items():
        for source, hidden in product(checkout.sources, private):
            if source.is_relative_to(hidden):
                raise SandboxError(
                    f"{checkout.marker} leads into {hidden}, which no agent may see. Keep the "
                    "repository elsewhere."
                )
        found[name] = Repository.of(checkout)
    return found


def without(listing: Listing, names: Collection[str]) -> Listing:
    beneath = tuple(f"{name}/" for name in names)
    return [each for each in listing if not f"{each[0]}/".startswith(beneath)] if names else listing


def digest_with(digest: str, repositories: Mapping[str, Repository]) -> str:
    """That of a workspace's files, and of its repositories if it is given any."""
    if not repositories:
        return digest
    digests = sorted((name, each.digest) for name, each in repositories.items())
    return hashlib.sha256(ascii((digest, digests)).encode()).hexdigest()[: len(digest)]


@contextmanager
def _failing_for(checkout: Checkout) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise SandboxError(
            f"The history of {checkout.marker.parent} could not be copied from {checkout.common}: "
            f"{error}. Give the task a plain clone, or remove {checkout.marker} to do without git."
        ) from error


def _git(git: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    if not (program := shutil.which("git", path=os.defpath) or shutil.which("git")):
        raise ValueError("git is not installed on this host")
    variables = {"GIT_DIR": str(git), "GIT_CONFIG_NOSYSTEM": "1", "GIT_ALLOW_PROTOCOL": ""}
    done = subprocess.run(
        [program, *arguments], input=stdin, env=variables, cwd="/", capture_output=True, check=False
    )
    if done.returncode:
        raise ValueError(f"git says {done.stderr.decode(errors='replace').strip()[-300:]!r}")
    return done.stdout


def _settings(checkout: Checkout, git: Path) -> dict[str, str]:
    text = b"\n".join(
        (read_file(checkout.common, "config"), read_file(checkout.own, "config.worktree"))
    )
    listed = os.fsdecode(_git(git, "config", "--file=-", "--no-includes", "-z", "-l", stdin=text))
    rows = (each.partition("\n") for each in listed.split("\0"))
    settings = {key: value if has_value else "true" for key, has_value, value in rows}
    if settings.get("extensions.refstorage", "files") != "files":
        raise ValueError("its refs are in a reftable, which `git refs migrate` can undo")
    return {key: value for key, value in settings.items() if _KEPT_SETTINGS.fullmatch(key)}


def _config(settings: dict[str, str]) -> bytes:
    version = int("extensions.objectformat" in settings)
    text = f"[core]\n\trepositoryformatversion = {version}\n\tbare = false\n"
    for key, value in sorted(settings.items()):
        section, name = key.split(".")
        quoted = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        text += f'[{section}]\n\t{name} = "{quoted}"\n'
    return os.fsencode(text)


def _head(checkout: Checkout) -> tuple[str | None, str | None]:
    """The branch, unless HEAD is detached, and the commit, unless there is none yet."""
    branch, value = None, read_line(checkout.own, "HEAD")
    for _ in range(_MAX_HOPS):
        if value.startswith("ref:"):
            if not _BRANCH.fullmatch(branch := value[4:].strip()):
                raise ValueError("its HEAD names no branch")
            value = read_line(checkout.common, branch) or _packed(checkout, branch)
    if value and not _OBJECT_NAME.fullmatch(value):
        raise ValueError("its HEAD names no commit")
    return branch, value or None


def _packed(checkout: Checkout, branch: str) -> str:
    line = rb"^(\w+) %s$" % re.escape(os.fsencode(branch))
    found = re.search(line, read_file(checkout.common, "packed-refs"), re.MULTILINE)
    return found[1].decode() if found else ""


def _tags(common: Path) -> bytes:
    """All of them, in the form of `packed-refs`."""
    lines = [os.fsdecode(read_file(common, "packed-refs"))]
    loose = common / "refs/tags"
    for parent, _, names in loose.walk() if loose.resolve() == loose else ():
        refs = (str(parent.relative_to(common) / name) for name in names)
        lines += (f"{read_line(common, ref)} {ref}" for ref in refs)
    found = {ref: name for name, ref in _TAG.findall("\n".join(lines))}
    return os.fsencode("".join(f"{name} {ref}\n" for ref, name in found.items()))


@functools.lru_cache(maxsize=64)
def _tags_in_history(
    checkout: Checkout, head: str, tags: bytes, config: bytes, shallow: bytes
) -> bytes:
    """Remembered, since git walks the whole history for it."""
    if not tags:
        return b""
    with tempfile.TemporaryDirectory() as scratch:
        files = {"HEAD": head.encode(), "config": config, "shallow": shallow, "packed-refs": tags}
        _write(git := Path(scratch, "git"), files)
        _borrow_objects(checkout, git, git.parent)
        return _git(git, "for-each-ref", "--format=%(objectname) %(refname)", f"--merged={head}")


def _write(git: Path, files: dict[str, bytes]) -> None:
    for folder in ("objects/info", "objects/pack", "refs/heads", "refs/tags", "hooks", "info"):
        (git / folder).mkdir(parents=True)
    for name, content in files.items():
        if content:
            (git / name).parent.mkdir(parents=True, exist_ok=True)
            (git / name).write_bytes(content)


def _borrow_objects(checkout: Checkout, git: Path, scratch: Path) -> None:
    """Through folders that leave out `info`, so that git follows no path but those judged."""
    views = [scratch / str(number) for number in range(len(checkout.stores))]
    for store, view in zip(checkout.stores, views, strict=True):
        view.mkdir()
        for name in filter(re.compile("pack|[0-9a-f]{2}").fullmatch, os.listdir(store)):
            with os.scandir(folder := store / name) as entries:
                is_plain = all(each.is_file(follow_symlinks=False) for each in entries)
            if folder.is_symlink() or not is_plain:
                raise ValueError(f"{folder} is a link, or holds something that is no plain file")
            (view / name).symlink_to(folder)
    (git / "objects/info/alternates").write_bytes(b"".join(bytes(e) + b"\n" for e in views))


def _staged(listing: bytes) -> list[_Staged]:
    found = _LISTED.findall(listing)
    if len(found) != listing.count(b"\0"):
        raise ValueError("this version of git lists an index in an unknown form")
    return [
        _Staged(int(mode, 8), name.decode(), int(stage), path, int(flags, 16))
        for mode, name, stage, path, flags in found
    ]


def _index(entries: list[_Staged], algorithm: str) -> bytes:
    """With no times and no extensions, which any `git status` changes, and which name the host."""
    version = 3 if any(each.flags & _EXTENDED_FLAGS for each in entries) else 2
    content = bytearray(struct.pack(">4sII", b"DIRC", version, len(entries)))
    for each in entries:
        flags = each.flags & _ASSUMED | each.stage << 12 | min(len(each.path), 0xFFF)
        more = (each.flags & _EXTENDED_FLAGS) >> 16
        entry = struct.pack(">24xI12x", each.mode) + bytes.fromhex(each.name)
        entry += (
            struct.pack(">HH", flags | _IS_EXTENDED, more) if more else struct.pack(">H", flags)
        )
        entry += each.path
        content += entry + bytes(8 - len(entry) % 8)
    return bytes(content) + hashlib.new(algorithm, content, usedforsecurity=False).digest()
