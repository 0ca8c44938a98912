"""Rebuilds a folder of an overlay's lower layers in its upper one, where it can be renamed.

Each file is first copied up by the kernel, which changes nothing that a program can see. Then,
deepest folder first, the entries move to a new folder, which takes the old one's name. No file is
ever overwritten, and a folder that cannot be finished gets its entries back.

It runs with PID 1's rights, so it follows no link and changes no owner or mode of what exists.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from tightbox.system import syscalls
from tightbox.system.syscalls import closing_fd

_PAGE = 4096
_ROUNDS = 16
_UNMAPPED_ID = 65534

type _Inode = tuple[int, int]


def is_lower(parent: int, name: str) -> bool:
    """Whether a lower layer has a part in this folder of an overlay."""
    # Once it is copied up such a folder is a merged one, whose links an overlay does not count.
    _copy_up(parent, name)
    return _status(parent, name).st_nlink == 1


class Rebuild:
    """Of one folder and all beneath it. Call `prepare`, then `move`. Both raise OSError."""

    def __init__(self, parent: int, name: str, check: Callable[[], None]) -> None:
        """`check` is called between steps, and raises to give the work up."""
        self._parent, self._name, self._check = parent, name, check
        self._device = os.fstat(parent).st_dev
        self._first_names: dict[_Inode, tuple[str, _Inode]] = {}
        """A lower file with several names: the first that was copied up, and its copy."""

    def prepare(self, began: int) -> None:
        """`began` is when the sandbox did. A file that has not changed since is a lower one."""
        sizes = {}
        for folder, name, _, status in self._files():
            if status.st_uid == _UNMAPPED_ID and status.st_nlink == 1:
                # The host's files cannot be copied up, which ends the walk at the first of them.
                _copy_up(folder, name)
            elif stat.S_ISREG(status.st_mode) and status.st_ctime_ns < began:
                sizes[_inode(status)] = min(status.st_blocks * 512, status.st_size + _PAGE)
        disk = os.fstatvfs(self._parent)
        # Copies that were made in vain would leave the disk full.
        if sum(sizes.values()) > disk.f_bavail * disk.f_frsize:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        for folder, name, path, status in self._files():
            if _inode(status) not in self._first_names:
                with suppress(FileNotFoundError):
                    _copy_up(folder, name)
                    copy = _inode(_status(folder, name))
                    if status.st_nlink > 1 and copy != _inode(status):
                        self._first_names[_inode(status)] = path, copy

    def move(self) -> None:
        """Nothing else should run meanwhile, or it may miss a file that is on its way."""
        for folder, name, _, status in self._files() if self._first_names else ():
            if first := self._first_names.get(_inode(status)):
                self._link(folder, name, *first)
        for parent, name, _, folder in self._folders(self._parent, self._name, self._name):
            with _times_kept(parent):
                _replace(parent, name, folder)

    def _folders(self, parent: int, name: str, path: str) -> Iterator[tuple[int, str, str, int]]:
        """The lower ones, deepest first. The workload can add none, so the walk has an end."""
        with _open_folder(parent, name) as folder:
            if os.fstat(folder).st_dev != self._device:
                raise OSError(errno.EBUSY, "it holds a mount")
            if is_lower(parent, name):
                with os.scandir(folder) as entries:
                    inner = [each.name for each in entries if each.is_dir(follow_symlinks=False)]
                for child in inner:
                    with suppress(FileNotFoundError):
                        yield from self._folders(folder, child, f"{path}/{child}")
                self._check()
                yield parent, name, path, folder

    def _files(self) -> Iterator[tuple[int, str, str, os.stat_result]]:
        for _, _, path, folder in self._folders(self._parent, self._name, self._name):
            for name in os.listdir(folder):
                self._check()
                with suppress(FileNotFoundError):
                    if not stat.S_ISDIR((status := _status(folder, name)).st_mode):
                        yield folder, name, f"{path}/{name}", status

    def _link(self, folder: int, name: str, first: str, copy: _Inode) -> None:
        """The kernel would give each name of a lower file a copy of its own."""
        with (
            suppress(FileNotFoundError),
            closing_fd(os.open(first, os.O_PATH | os.O_NOFOLLOW, dir_fd=self._parent)) as file,
            _times_kept(folder),
        ):
            if _inode(os.fstat(file)) == copy:
                os.link(f"/proc/self/fd/{file}", spare := _spare_name(), dst_dir_fd=folder)
                try:
                    os.rename(spare, name, src_dir_fd=folder, dst_dir_fd=folder)
                finally:
                    with suppress(FileNotFoundError):
                        os.unlink(spare, dir_fd=folder)


def rebuild_beneath(folder: int) -> None:
    """Every folder in this one, before the first command. One that holds a mount stays as it is."""
    with os.scandir(folder) as entries:
        names = [each.name for each in entries if each.is_dir(follow_symlinks=False)]
    with _times_kept(folder):
        for name in names:
            with suppress(OSError), _open_folder(folder, name) as inner:
                if os.fstat(inner).st_dev == os.fstat(folder).st_dev:
                    rebuild_beneath(inner)
                    _replace(folder, name, inner)


def _replace(parent: int, name: str, old: int) -> None:
    status = os.fstat(old)
    os.mkdir(spare := _spare_name(), 0o700, dir_fd=parent)
    try:
        with _open_folder(parent, spare) as new:
            # Whoever may write to the parent could have put a folder of their own there.
            if os.fstat(new).st_uid != os.geteuid() or os.listdir(new):
                raise OSError(errno.EBUSY, "the new folder was replaced")
            _copy_attributes(old, new, status)
            try:
                _move_in(parent, name, old, spare, new, status)
            except OSError:
                for child in os.listdir(new):
                    with suppress(OSError):
                        syscalls.rename_noreplace(new, child, old, child)
                _set_times(old, status)
                raise
    finally:
        with suppress(OSError):
            os.rmdir(spare, dir_fd=parent)


def _move_in(parent: int, name: str, old: int, spare: str, new: int, was: os.stat_result) -> None:
    # A call that was under way may still add an entry.
    for rounds_left in reversed(range(_ROUNDS)):
        for child in os.listdir(old):
            with suppress(FileNotFoundError):
                syscalls.rename_noreplace(old, child, new, child)
        _set_times(new, was)
        with syscalls.suppress_errno(*[errno.ENOTEMPTY] if rounds_left else []):
            os.rename(spare, name, src_dir_fd=parent, dst_dir_fd=parent)
            return


def _copy_attributes(old: int, new: int, status: os.stat_result) -> None:
    os.fchown(new, status.st_uid, status.st_gid)
    with syscalls.suppress_errno(errno.EOPNOTSUPP):
        wanted = {name: os.getxattr(old, name) for name in os.listxattr(old)}
        # The parent's default ACL has been handed down.
        for name in os.listxattr(new):
            if name not in wanted and name.startswith("system."):
                os.removexattr(new, name)
        for name, value in wanted.items():
            if not name.startswith("security."):
                os.setxattr(new, name, value)
    if os.fstat(new).st_mode != status.st_mode:
        os.fchmod(new, stat.S_IMODE(status.st_mode))


@contextmanager
def _times_kept(folder: int) -> Iterator[None]:
    status = os.fstat(folder)
    try:
        yield
    finally:
        # It may be a folder of the host's, which anyone may write to.
        with suppress(PermissionError):
            _set_times(folder, status)


def _set_times(folder: int, status: os.stat_result) -> None:
    os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))


def _copy_up(folder: int, name: str) -> None:
    syscalls.set_access_time(folder, name, _status(folder, name).st_atime_ns)


def _open_folder(parent: int, name: str) -> AbstractContextManager[int]:
    return closing_fd(os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent))


def _status(folder: int, name: str) -> os.stat_result:
    return os.stat(name, dir_fd=folder, follow_symlinks=False)


def _inode(status: os.stat_result) -> _Inode:
    return status.st_dev, status.st_ino


def _spare_name() -> str:
    return f".renaming-{os.urandom(8).hex()}"
