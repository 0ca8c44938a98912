"""Generates a sandbox's accounts: the distribution's base users and groups, and the workload's.

The base accounts come from the lists that the distribution ships, never from the host's /etc.
"""

import functools
from pathlib import Path

from tightbox.sandboxes.spec import File
from tightbox.sandboxes.userns import Identity

_SHIPPED = Path("/usr/share/base-passwd")
_HIGHEST_ID = 65534
_PASSWD, _GROUP = "/etc/passwd", "/etc/group"

type _Rows = dict[str, list[str]]
"""By name, the fields that follow the password."""


def account_files(identity: Identity, system: Path | None) -> list[File]:
    """An operating system at `system` keeps its own, and gains only the workload's user."""
    users, groups = dict(_shipped("passwd", 7)), dict(_shipped("group", 4))
    own = {"root": (0, "/root"), "nobody": (_HIGHEST_ID, "/nonexistent")}
    for name, (number, home) in (own | {identity.name: (identity.id, identity.home)}).items():
        users[name] = [str(number), str(number), name, home, "/bin/sh"]
        groups[name] = [str(number), ""]
    tables = {_PASSWD: users, _GROUP: groups}
    if system is None:
        # Nobody has a password.
        return [
            *(File(path, _text(rows)) for path, rows in tables.items()),
            File("/etc/shadow", "".join(f"{name}:*:::::::\n" for name in users), mode=0o600),
            File("/etc/gshadow", "".join(f"{name}:*::\n" for name in groups), mode=0o600),
        ]
    files = []
    for path, rows in tables.items():
        table, name = plain_text(system, path), identity.name
        if not table:
            files.append(File(path, _text({each: rows[each] for each in (*own, name)})))
        elif not any(row.startswith(f"{name}:") for row in table.splitlines()):
            # First, so that it wins over another account with the same number.
            files.append(File(path, _text({name: rows[name]}) + table))
    return files


def account_number(system: Path, name: str) -> int | None:
    """A user's id in the operating system at `system`."""
    for row in plain_text(system, _PASSWD).splitlines():
        user, _, number = [*row.split(":"), "", ""][:3]
        if user == name and number.isdecimal() and int(number) <= _HIGHEST_ID:
            return int(number)
    return None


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
