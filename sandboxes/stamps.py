"""Tells whether a cache entry is still what was built, by one `lstat` of each path.

An entry's stamp lists its paths, with two digests. The first is of their change times, which no
program can set, and which for a folder move with every name that comes or goes. The second is of
what they hold. It is consulted only if the times have moved, as in a cache that was restored from a
copy, and once after the machine has restarted, since a power cut can lose data and keep the times.

Where an entry has very many files, the version of their tree stands for their paths and times.
"""

import functools
import hashlib
import json
import os
import stat
import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tightbox.sandboxes.manifest import MANIFEST, differences, read_manifest
from tightbox.system.inotify import Watcher
from tightbox.system.syscalls import closing_fd
from tightbox.system.trees import content_of
from tightbox.system.versions import MANY, scanned_version, tree_version

STAMP = "stamp"
_FILES = "files"
_FOLDERS = f"{STAMP}-folders"

# Scanning so many takes longer than starting a process.
_VERY_MANY = 20_000

# With fewer, watching the folders would cost a program that never comes back too much.
_FILES_FOR_EACH_FOLDER = 3

# Watching costs more than a look, so it is for programs that come back.
_LOOKS_BEFORE_WATCHING = 2
_MAX_REMEMBERED = 4096

type _Listing = dict[bytes, os.stat_result]

_lock = threading.Lock()
_watcher = Watcher()
_looks: Counter[Hashable] = Counter()
_whole: set[Hashable] = set()
"""Entries that were found whole after their watch began."""
_thread = threading.local()


def _unlock() -> None:
    global _lock
    _lock = threading.Lock()


# The thread that held it at a fork does not exist in the child.
os.register_at_fork(after_in_child=_unlock)


def write_stamp(entry: Path) -> None:
    """The last step in building an entry."""
    listing = _list(entry)
    _write(entry, listing, _content(entry, listing), _boot())


def folders_to_scan(entry: Path) -> list[str]:
    """Those of its files, if a check takes long. Only a hint."""
    with suppress(OSError, ValueError, TypeError):
        return list(map(str, json.loads((entry / _FOLDERS).read_bytes())))
    return []


@contextmanager
def checking_once() -> Iterator[None]:
    """For one step that opens the same entries several times. Other threads still check."""
    outer = getattr(_thread, "checked", None)
    _thread.checked = set() if outer is None else outer
    try:
        yield
    finally:
        _thread.checked = outer


def is_whole(entry: Path) -> bool:
    if (checked := getattr(_thread, "checked", None)) is None:
        checked = set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        top = entry.lstat()
        key = entry, top.st_dev, top.st_ino
        if key in checked or _is_whole_now(entry, key):
            checked.add(key)
            return True
    return False


def _is_whole_now(entry: Path, key: Hashable) -> bool:
    with _lock:
        is_known = key in _whole and _watcher.is_unchanged(key)
    if is_known and _has_same_files(entry, _read(entry, is_head=True)[0]):
        return True
    with _lock:
        _whole.discard(key)
        if len(_looks) > _MAX_REMEMBERED:
            _looks.clear()
            _whole.clear()
        _looks[key] += 1
        if _looks[key] == _LOOKS_BEFORE_WATCHING + 1:
            return _watch_and_check(entry, key)
    return _check(entry)


def _watch_and_check(entry: Path, key: Hashable) -> bool:
    """In that order, so that no change falls between the two."""
    with suppress(OSError), closing_fd(os.open(entry, os.O_PATH)) as top:
        path = bytes(entry)
        found = {b"%s/%s" % (path, name): os.lstat(name, dir_fd=top) for name in _read(entry)[1]}
        folders = {name: each for name, each in found.items() if stat.S_ISDIR(each.st_mode)}
        files = [
            name for name, each in found.items() if stat.S_ISREG(each.st_mode) and _is_open(each)
        ]
        if all(map(_is_open, folders.values())):
            _watcher.watch(key, [path, *folders], files)
    if (is_sound := _check(entry)) and _watcher.is_unchanged(key):
        _whole.add(key)
        # After a change it is looked at, and then watched again.
        del _looks[key]
    return is_sound


def _check(entry: Path) -> bool:
    try:
        stamp, names = _read(entry)
    except FileNotFoundError:
        return _adopt(entry)
    is_on_disk = stamp["boot"] != _boot()
    if not (is_on_disk and stamp["boot"]):
        with suppress(OSError, ValueError), closing_fd(os.open(entry, os.O_PATH)) as top:
            statuses = (os.lstat(name, dir_fd=top) for name in names)
            if _times(entry, statuses) == stamp["times"] and _has_same_files(entry, stamp):
                return True
    listing = _list(entry)
    if _content(entry, listing) != stamp["content"] or _differs_from_manifest(entry):
        return False
    with suppress(OSError):
        _write(entry, listing, stamp["content"], "" if is_on_disk else stamp["boot"])
    return True


def _has_same_files(entry: Path, stamp: dict[str, str]) -> bool:
    return _FILES not in stamp or stamp[_FILES] == tree_version(entry / _FILES, is_ours=True).digest


def _adopt(entry: Path) -> bool:
    """An entry of a release that wrote no stamps may be all that a snapshot has to stand on."""
    listing = _list(entry)
    written = [status.st_mtime_ns for name, status in listing.items() if b"/" not in name]
    # The folder is newer than all in it if something, such as a stamp, has been removed.
    if os.fsencode(MANIFEST) not in listing or entry.stat().st_mtime_ns > max(written):
        return False
    if _differs_from_manifest(entry):
        return False
    with suppress(OSError):
        _write(entry, listing, _content(entry, listing), _boot())
    return True


def _differs_from_manifest(entry: Path) -> bool:
    return (entry / MANIFEST).exists() and any(differences(entry))


def _read(entry: Path, *, is_head: bool = False) -> tuple[dict[str, str], list[bytes]]:
    with open(entry / STAMP, "rb") as file:
        header, names = file.readline(), b"" if is_head else file.read()
    return json.loads(header), names.split(b"\0") if names else []


def _write(entry: Path, listing: _Listing, content: str, boot: str) -> None:
    stamp = {"content": content, "boot": boot}
    files = {name: each for name, each in listing.items() if name.startswith(b"files/")}
    folders = [each for each in files.values() if stat.S_ISDIR(each.st_mode)]
    is_large = len(files) > max(MANY, len(folders) * (_FILES_FOR_EACH_FOLDER + 1))
    if is_large and all(map(_is_open, [listing[b"files"], *folders])):
        version = scanned_version(entry / _FILES)
        stamp[_FILES] = version.digest
        if len(files) > _VERY_MANY:
            (entry / _FOLDERS).write_text(json.dumps(list(version.folders)))
        listing = {name: each for name, each in listing.items() if name not in files}
    stamp["times"] = _times(entry, listing.values())
    draft = entry / f"{STAMP}.{os.urandom(8).hex()}"
    try:
        draft.write_bytes(json.dumps(stamp).encode() + b"\n" + b"\0".join(listing))
        draft.rename(entry / STAMP)
    finally:
        draft.unlink(missing_ok=True)


def _times(entry: Path, statuses: Iterable[os.stat_result]) -> str:
    # The entry's own time moves when it gets its name, or a new stamp.
    digest = hashlib.sha256(ascii((entry.stat().st_mode, _top_names(entry))).encode())
    digest.update(b"".join(b"%d %d " % (each.st_ctime_ns, each.st_size) for each in statuses))
    return digest.hexdigest()


def _content(entry: Path, listing: _Listing) -> str:
    """Files that the manifest covers are not read here."""
    covered = read_manifest(entry) if (entry / MANIFEST).exists() else {}
    digest = hashlib.sha256(b"%o" % entry.stat().st_mode)
    for name, status in listing.items():
        path, mode = os.fsdecode(name), status.st_mode
        # Each user namespace numbers owners differently, and archives keep whole seconds.
        facts: list[object] = [name, mode, status.st_uid == os.geteuid()]
        if stat.S_ISREG(mode):
            facts += status.st_size, status.st_mtime_ns // 10**9
        if path not in covered:
            is_open = _is_open(status)
            facts.append(content_of(f"{entry}/{path}", mode) if is_open else status.st_ctime_ns)
        digest.update(ascii(facts).encode())
    return digest.hexdigest()


def _list(entry: Path) -> _Listing:
    listing: _Listing = {}
    waiting, top = _top_names(entry), bytes(entry)
    while waiting:
        name = waiting.pop()
        status = listing[name] = os.lstat(path := b"%s/%s" % (top, name))
        if stat.S_ISDIR(status.st_mode) and _is_open(status):
            waiting += (b"%s/%s" % (name, child) for child in sorted(os.listdir(path)))
    return listing


def _top_names(entry: Path) -> list[bytes]:
    return sorted(name for name in os.listdir(bytes(entry)) if not name.startswith(STAMP.encode()))


def _is_open(status: os.stat_result) -> bool:
    """By its mode, so that the answer is the same in a user namespace, which gives more rights."""
    needed, user = 0o5 if stat.S_ISDIR(status.st_mode) else 0o4, os.geteuid()
    if status.st_uid == user:
        return not user or status.st_mode >> 6 & needed == needed
    return not user or status.st_mode & status.st_mode >> 3 & needed == needed


@functools.cache
def _boot() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""
