"""A cache entry's manifest says what it held when it was built, so that a change can be named.

Owners are left out of it, since each user namespace numbers them differently. A file that the
reader may not open is judged by its change time instead of its digest: no program can set that.
"""

import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from tightbox.system.trees import content_of

MANIFEST = "manifest"

# Second names for the files beneath a folder that only a subordinate id may enter.
_CLOSED = "closed"
_OPEN_TO_ALL = stat.S_IROTH | stat.S_IXOTH

type _Reader = Callable[[str, os.stat_result], str]


class Record(NamedTuple):
    """One path in a manifest."""

    mode: int
    size: int
    content: str
    """A file's SHA-256, or a link's destination."""
    changed: int
    second_name: str = ""

    @classmethod
    def of(cls, status: os.stat_result, content: str = "") -> Self:
        return cls(status.st_mode, _size(status), content, status.st_ctime_ns)


def write_manifest(entry: Path, *folders: str, has_subordinates: bool = False) -> None:
    """The last step in filling an entry, which nobody else uses yet."""
    save_manifest(entry, records_of(entry, *folders, has_subordinates=has_subordinates))


def save_manifest(entry: Path, records: dict[str, Record]) -> None:
    (entry / MANIFEST).write_text(json.dumps(records))


def records_of(entry: Path, *folders: str, has_subordinates: bool = False) -> dict[str, Record]:
    records: dict[str, Record] = {}
    read = _reading_once()

    def add(name: str, is_closed: bool) -> None:
        path, second_name = f"{entry}/{name}", ""
        status = os.lstat(path)
        is_folder = stat.S_ISDIR(status.st_mode)
        with _opened_to_owner(path, status):
            content = read(path, status)
            is_anothers = has_subordinates and status.st_uid != os.geteuid()
            closes = is_anothers and status.st_mode & _OPEN_TO_ALL != _OPEN_TO_ALL
            for child in os.listdir(path) if is_folder else ():
                add(f"{name}/{child}", is_closed or closes)
        if is_closed and not is_folder and not stat.S_ISCHR(status.st_mode):
            (entry / _CLOSED).mkdir(exist_ok=True)
            second_name = f"{_CLOSED}/{len(records)}"
            os.link(path, entry / second_name, follow_symlinks=False)
        inodes[name], status = status.st_ino, os.lstat(path)
        times[status.st_ino] = status.st_ctime_ns
        records[name] = Record(status.st_mode, _size(status), content, 0, second_name)

    # By inode, since reading a file through one of its names may move the time of all.
    inodes: dict[str, int] = {}
    times: dict[int, int] = {}
    for folder in folders:
        add(folder, False)
    return {name: each._replace(changed=times[inodes[name]]) for name, each in records.items()}


def read_manifest(entry: Path) -> dict[str, Record]:
    """Raises OSError or ValueError if the entry has none that is whole."""
    try:
        listed = json.loads((entry / MANIFEST).read_bytes())
        records = {name: Record(*fields) for name, fields in listed.items()}
    except (AttributeError, TypeError) as error:
        raise ValueError("it is not a manifest") from error
    if not records:
        raise ValueError("it is empty")
    return records


def differences(entry: Path) -> Iterator[tuple[str, str]]:
    """Each path in an entry that has changed since its manifest was written, and how."""
    records, read = read_manifest(entry), _reading_once()
    # Neither listed nor followed: a folder that has become a link leads anywhere.
    replaced: set[str] = set()
    for name, record in sorted(records.items()):
        if os.path.dirname(name) in replaced:
            replaced.add(name)
            continue
        kind, children = _compare(entry, name, record, read)
        if kind:
            yield name, kind
        if children is None:
            replaced.add(name)
        for child in children or ():
            if f"{name}/{child}" not in records:
                yield f"{name}/{child}", "added"


def _compare(
    entry: Path, name: str, record: Record, read: _Reader
) -> tuple[str | None, list[str] | None]:
    """How it differs, and the names in it. None for those if it is gone or of another type."""
    path = f"{entry}/{name}"
    try:
        try:
            status = os.lstat(path)
        except PermissionError:
            if not record.second_name:
                return None, []
            status = os.lstat(path := f"{entry}/{record.second_name}")
    except FileNotFoundError:
        return "removed", None
    if stat.S_IFMT(status.st_mode) != stat.S_IFMT(record.mode):
        return "changed", None
    if (status.st_mode, _size(status)) != (record.mode, record.size):
        return "changed", []
    with suppress(PermissionError):
        if stat.S_ISDIR(status.st_mode):
            return None, sorted(os.listdir(path))
        if path.endswith(name):
            return (None if read(path, status) == record.content else "changed"), []
    return (None if status.st_ctime_ns == record.changed else "changed"), []


def _reading_once() -> _Reader:
    """A layer may give a large file thousands of names."""
    known: dict[tuple[int, int], str] = {}

    def read(path: str, status: os.stat_result) -> str:
        if status.st_nlink == 1:
            return content_of(path, status.st_mode)
        if (file := (status.st_dev, status.st_ino)) not in known:
            known[file] = content_of(path, status.st_mode)
        return known[file]

    return read


def _size(status: os.stat_result) -> int:
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


@contextmanager
def _opened_to_owner(path: str, status: os.stat_result) -> Iterator[None]:
    """An ordinary user must grant itself its own mode-000 file."""
    needed = {stat.S_IFREG: 0o400, stat.S_IFDIR: 0o500}.get(stat.S_IFMT(status.st_mode), 0)
    if status.st_mode & needed == needed:
        yield
        return
    os.chmod(path, stat.S_IMODE(status.st_mode) | needed)
    try:
        yield
    finally:
        os.chmod(path, stat.S_IMODE(status.st_mode))
