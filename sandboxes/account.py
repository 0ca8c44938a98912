"""Finds a user in an operating system's tables, as Docker does.

The C library is not asked: it would read the host's tables, or load the sandbox's modules.
"""

import errno
from dataclasses import dataclass, replace

_MAX_ID = 2**32 - 2


@dataclass(frozen=True, slots=True)
class Account:
    name: str
    """Its number, if the tables lack it."""
    id: int
    group: int
    home: str
    groups: tuple[int, ...] = ()
    """Those that list it as a member."""

    @property
    def variables(self) -> dict[str, str]:
        return {"HOME": self.home, "USER": self.name, "LOGNAME": self.name}


ROOT = Account("root", 0, 0, "/root")


def new_account(name: str, number: int | None = None) -> Account:
    """One that tightbox adds to the tables."""
    number = 1000 if number is None else number
    return ROOT if name == ROOT.name else Account(name, number, number, f"/home/{name}")


def find_account(user: str, passwd: str, group: str, otherwise: Account | None = None) -> Account:
    """`user` is a name or a number, and perhaps a colon and the one group that it is to have.

    A name that the tables lack raises `FileNotFoundError`, unless it is a user's with `otherwise`.
    """
    user, _, chosen = user.partition(":")
    groups = _rows(group, 4)
    account = _listed(user or "0", _rows(passwd, 7), groups) or _unlisted(user or "0", otherwise)
    if not chosen:
        return account
    number = next((row[2] for row in groups if row[0] == chosen), "0" * (chosen == ROOT.name))
    if not _is_id(number := number or chosen):
        raise FileNotFoundError(errno.ENOENT, f"no group {chosen!r}")
    return replace(account, group=int(number), groups=())


def _listed(user: str, users: list[list[str]], groups: list[list[str]]) -> Account | None:
    for name, _, number, group, _, home, _ in users:
        if _is_id(group) and (int(user) == int(number) if _is_id(user) else user == name):
            joined = (int(row[2]) for row in groups if name in row[3].split(","))
            return Account(name, int(number), int(group), home or "/", tuple(dict.fromkeys(joined)))
    return None


def _unlisted(user: str, otherwise: Account | None) -> Account:
    if user in (ROOT.name, "0"):
        return ROOT
    if _is_id(user):
        return Account(user, int(user), 0, "/")
    if otherwise is None:
        raise FileNotFoundError(errno.ENOENT, f"no user {user!r}")
    return otherwise


def _rows(table: str, columns: int) -> list[list[str]]:
    """Docker allows a row to lack its last fields."""
    lines = (line.strip() for line in table.split("\n"))
    rows = ([*line.split(":"), *[""] * columns][:columns] for line in lines if line[:1] != "#")
    return [row for row in rows if _is_id(row[2])]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 10 and int(text) <= _MAX_ID
