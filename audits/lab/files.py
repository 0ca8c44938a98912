"""Lists a running sandbox's files from outside it. No link is followed and no file is opened.

For a container this runs in a sidecar, so it imports little, and its answers fit JSON.
"""

import os
import stat
from collections.abc import Collection
from contextlib import suppress

# System folders hold hundreds of thousands of files. The probe writes near their top.
_SHALLOW_DEPTH = 2

FileListing = dict[str, list[int]]
"""Each path with its mode and owner and, for a file, its size and time."""


def list_files(top: str, skipped: Collection[str], shallow: Collection[str]) -> FileListing:
    """All but `skipped`. Beneath the `shallow` system folders it goes two levels deep.

    The empty text among those stands for the root.
    """
    found: FileListing = {}

    def walk(folder: int, path: str, depth_left: int | None) -> None:
        for name in os.listdir(folder):
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            child = f"{path}/{name}"
            if child in skipped:
                continue
            found[child] = [status.st_mode, status.st_uid, status.st_gid]
            if stat.S_ISREG(status.st_mode):
                found[child] += (status.st_size, status.st_mtime_ns)
            left = _SHALLOW_DEPTH if child in shallow else depth_left
            if stat.S_ISDIR(status.st_mode) and left != 0:
                with suppress(PermissionError):
                    enter(folder, name, child, None if left is None else left - 1)

    def enter(parent: int | None, name: str, path: str, depth_left: int | None) -> None:
        folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            walk(folder, path, depth_left)
        finally:
            os.close(folder)

    enter(None, f"{top}/.", "", _SHALLOW_DEPTH - 1 if "" in shallow else None)
    return found


def differences(before: FileListing, after: FileListing) -> list[str]:
    changed = [path for path, entry in before.items() if after.get(path) != entry]
    return sorted([*changed, *(after.keys() - before.keys())])
