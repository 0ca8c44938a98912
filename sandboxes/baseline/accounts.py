"""Generates a sandbox's accounts: the distribution's base users and groups, and the workload's.

The base accounts come from the lists that the distribution ships, never from the host's /etc.
"""

import functools
from dataclasses import replace
from pathlib import Path

from tightbox.netpolicy.task import Task
from tightbox.sandboxes.account import ROOT, Account, find_account, new_account
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.image import Settings
from tightbox.sandboxes.layers.layer import inside_path
from tightbox.sandboxes.spec import File
from tightbox.sandboxes.userns import Identity
from tightbox.system.layout import KERNEL_FOLDERS
from tightbox.system.paths import is_within

_SHIPPED = Path("/usr/share/base-passwd")
_HIGHEST_ID = 65534
_PASSWD, _GROUP = "/etc/passwd", "/etc/group"

type _Rows = dict[str, list[str]]
"""By name, the fields that follow the password."""


def account_files(identity: Identity, system: Path | None) -> list[File]:
    """An operating system at `system` keeps its own, and gains only the workload's user."""
    users, groups = dict(_shipped("passwd", 7)), dict(_shipped("group", 4))
    own = ROOT, Account("nobody", _HIGHEST_ID, _HIGHEST_ID, "/nonexistent")
    for each in (*own, identity.account):
        users[each.name] = [str(each.id), str(each.group), each.name, each.home, "/bin/sh"]
        groups[each.name] = [str(each.group), ""]
    tables = {_PASSWD: users, _GROUP: groups}
    if system is None:
        # Nobody has a password.
        return [
            *(File(path, _text(rows)) for path, rows in tables.items()),
            File("/etc/shadow", "".join(f"{name}:*:::::::\n" for name in users), mode=0o600),
            File("/etc/gshadow", "".join(f"{name}:*::\n" for name in groups), mode=0o600),
        ]
    files, name = [], identity.name
    is_images = identity.has_image and (name.isdecimal() or _has(plain_text(system, _PASSWD), name))
    names = [*(each.name for each in own), *[name] * (not is_images)]
    for path, rows in tables.items():
        if not (table := plain_text(system, path)):
            files.append(File(path, _text({each: rows[each] for each in names})))
        elif not (is_images or _has(table, name)):
            # First, so that it wins over another account with the same number.
            files.append(File(path, _text({name: rows[name]}) + table))
    return files


def _has(table: str, name: str) -> bool:
    return any(row.lstrip().startswith(f"{name}:") for row in table.splitlines())


def account_for(user: str, task: Task, system: Path, settings: Settings | None) -> Account:
    """`settings` are an image's, whose tables are at `system`, as are those of a rootfs."""
    usual = new_account(user.partition(":")[0])
    if task.sandbox.borrows_system:
        return usual
    tables = plain_text(system, _PASSWD), plain_text(system, _GROUP)
    if settings is None:
        number = find_account(user, *tables, usual).id
        return new_account(user, number if number <= _HIGHEST_ID else None)
    try:
        account = find_account(user, *tables, None if user == settings.user else usual)
    except FileNotFoundError as error:
        raise SandboxError(
            f"{task.path}: commands cannot run as {user}: the image has {error.strerror}. "
            "Add it to the image, or name another user in sandbox.user."
        ) from None
    # Programs look for their files in $HOME, whatever the tables say.
    home = (account is not usual and settings.env.get("HOME")) or account.home
    home = inside_path(home) if home.startswith("/") else ""
    return replace(account, home=home if home and not is_within(home, *KERNEL_FOLDERS) else "/")


def plain_text(layer: Path, path: str) -> str:
    """Empty unless it is a regular file that is reached through no link."""
    file = layer / path[1:]
    if file.resolve() != file or not file.is_file():
        return ""
    return file.read_text(errors="replace")


@functools.cache
def _shipped(table: str, columns: int) -> _Rows:
    try:
        lines = (_SHIPPED / f"{table}.master").read_text(errors="replace").splitlines()
    except OSError:
        return {}
    rows = (line.split(":") for line in lines)
    return {row[0]: row[2:] for row in rows if len(row) == columns}


def _text(rows: _Rows) -> str:
    return "".join(":".join([name, "x", *fields]) + "\n" for name, fields in rows.items())
