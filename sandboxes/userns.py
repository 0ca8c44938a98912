"""Makes user namespaces, which map who the workload is inside to who that is on the host."""

import errno
import os
import pwd
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from tightbox.sandboxes.account import Account, new_account
from tightbox.sandboxes.errors import SandboxError
from tightbox.system.syscalls import idle_child, write_proc

# Started by root, the sandbox's ids map to this range: above every subordinate and systemd
# container range in common use, and below 2**31, so it belongs to no account.
_SPARE_BASE = 0x7F000000
_SPARE_COUNT = 65536
LARGE_ID = _SPARE_COUNT - 1
"""No account has this id. So in the spare range its place goes to a workload's larger one."""
_HELPER_PATH = "/usr/bin:/bin:/usr/local/bin:/run/wrappers/bin"


@dataclass(frozen=True, slots=True)
class IdRange:
    """One line of a uid_map or gid_map."""

    inside: int
    outside: int
    count: int

    def __str__(self) -> str:
        return f"{self.inside} {self.outside} {self.count}"


@dataclass(frozen=True, slots=True)
class Identity:
    """The workload's user, and the host's ids that the sandbox's ids map to."""

    account: Account
    users: tuple[IdRange, ...]
    groups: tuple[IdRange, ...]
    privileged: bool
    """Whether the caller is root, and so can map a whole range and remap mounts."""
    caller_owns_files: bool = False
    """If so no namespace maps these ids, and every copy on the host is the caller's own."""
    sudo: bool = False
    """Whether set-id programs work, and so the workload may become any user inside."""
    has_image: bool = False
    may_setcap: bool = False
    """Set for a build's step, whose packages give files capabilities. None of those is kept."""

    @property
    def name(self) -> str:
        return self.account.name

    @property
    def id(self) -> int:
        return self.account.id

    @property
    def owner(self) -> tuple[int, int]:
        """The workload's user and group inside."""
        return self.account.id, self.account.group

    @property
    def home(self) -> str:
        return self.account.home

    @property
    def needs_owned_system(self) -> bool:
        """An ordinary caller's copies are the workload's, but `sudo` and images need root's."""
        is_needed = self.sudo or (self.has_image and self.id != 0)
        return is_needed and not (self.privileged or self.caller_owns_files or self.is_sole_user)

    @property
    def is_sole_user(self) -> bool:
        return sum(each.count for each in self.users) == 1

    @property
    def system_owner(self) -> tuple[int, int]:
        """The host's user and group that own the sandbox's system files."""
        if self.caller_owns_files:
            return os.geteuid(), os.getegid()
        return self.users[0].outside, self.groups[0].outside

    @property
    def workload_owner(self) -> tuple[int, int]:
        """The host's user and group that the workload runs as."""
        if not self.privileged:
            return self.system_owner
        user, group = (_SPARE_BASE + min(each, LARGE_ID) for each in self.owner)
        return user, group

    def as_root(self) -> Self:
        """The same workload with the id 0. The host's ids stay the same."""
        root = replace(self, account=replace(self.account, id=0, group=0))
        if not self.is_sole_user:
            return root
        users, groups = ((replace(each[0], inside=0),) for each in (self.users, self.groups))
        return replace(root, users=users, groups=groups)


def identity_for(user: Account | str) -> Identity:
    account = new_account(user) if isinstance(user, str) else user
    if os.geteuid() == 0:
        own_map = parse_id_map(Path("/proc/self/uid_map").read_text())
        if has_spare_range(own_map):
            return Identity(account, _spare(account.id), _spare(account.group), privileged=True)
        if any(entry.inside == entry.outside == 0 for entry in own_map):
            raise SandboxError(
                "This process is the host's root, in a user namespace with no spare ids, so the "
                "workload would be the host's root too. Run tightbox as an ordinary user."
            )
    users, groups = IdRange(account.id, os.geteuid(), 1), IdRange(account.group, os.getegid(), 1)
    return Identity(account, (users,), (groups,), privileged=False)


def _spare(own: int) -> tuple[IdRange, ...]:
    if own <= LARGE_ID:
        return (IdRange(0, _SPARE_BASE, _SPARE_COUNT),)
    return IdRange(0, _SPARE_BASE, LARGE_ID), IdRange(own, _SPARE_BASE + LARGE_ID, 1)


def is_mapped(number: int, ranges: Sequence[IdRange]) -> bool:
    return any(0 <= number - each.inside < each.count for each in ranges)


def unmapped_identity(account: Account) -> Identity:
    """For a sandbox that has no user namespace of its own."""
    every = (IdRange(0, 0, 2**32 - 1),)
    return Identity(account, every, every, privileged=False, caller_owns_files=True)


def with_subordinate_ids(identity: Identity) -> Identity | None:
    """An ordinary user's sandbox with every id, if the host seems to grant them.

    The workload stays the caller on the host, so that it owns the fixture and writable mounts.
    """
    if not (identity.is_sole_user and _map_helper("uid") and _map_helper("gid")):
        return None
    users, groups = _subordinate_start("uid"), _subordinate_start("gid")
    if users is None or groups is None:
        return None

    def around(own: IdRange, start: int) -> tuple[IdRange, ...]:
        below = IdRange(0, start, min(own.inside, LARGE_ID))
        above = IdRange(own.inside + 1, start + own.inside, _SPARE_COUNT - 1 - own.inside)
        return own, *(each for each in (below, above) if each.count > 0)

    mapped = around(identity.users[0], users), around(identity.groups[0], groups)
    return replace(identity, users=mapped[0], groups=mapped[1])


def _map_helper(kind: str) -> str | None:
    return shutil.which(f"new{kind}map", path=_HELPER_PATH)


def _subordinate_start(kind: str) -> int | None:
    try:
        names = (pwd.getpwuid(os.geteuid()).pw_name, str(os.geteuid()))
        lines = Path(f"/etc/sub{kind}").read_text(errors="replace").splitlines()
    except (KeyError, OSError):
        return None
    for line in lines:
        name, start, count = [*line.strip().split(":"), "", ""][:3]
        if name in names and start.isdecimal() and count.isdecimal():
            return int(start) if int(count) >= _SPARE_COUNT - 1 else None
    return None


def parse_id_map(text: str) -> list[IdRange]:
    return [IdRange(*map(int, line.split())) for line in text.splitlines()]


def has_spare_range(own_map: list[IdRange]) -> bool:
    return any(
        entry.inside <= _SPARE_BASE <= entry.inside + entry.count - _SPARE_COUNT
        for entry in own_map
    )


def enter_user_namespace(identity: Identity) -> None:
    """Move this process into a new user namespace, where it has every capability."""
    if identity.is_sole_user:
        enter_as_sole_user(identity.users, identity.groups)
        return
    namespace = open_user_namespace(identity.users, identity.groups)
    os.setns(namespace, os.CLONE_NEWUSER)
    os.close(namespace)
    os.setgroups([])


def enter_as_sole_user(users: Sequence[IdRange], groups: Sequence[IdRange]) -> None:
    """The same, with only the caller's own id mapped. It takes no privilege."""
    os.unshare(os.CLONE_NEWUSER)
    # The kernel refuses gid_map from an unprivileged process until setgroups is denied.
    write_proc("self/setgroups", "deny")
    _write_maps("self", users, groups)


def open_user_namespace(users: Sequence[IdRange], groups: Sequence[IdRange]) -> int:
    """A descriptor for a new, empty user namespace. Takes root, or subordinate ids."""
    # Only a process outside the namespace may map a range, so a child holds it open meanwhile.
    with idle_child(os.CLONE_NEWUSER) as child:
        (_write_maps if os.geteuid() == 0 else _request_maps)(str(child), users, groups)
        return os.open(f"/proc/{child}/ns/user", os.O_RDONLY)


def _request_maps(process: str, users: Sequence[IdRange], groups: Sequence[IdRange]) -> None:
    for kind, ranges in (("uid", users), ("gid", groups)):
        command = [_map_helper(kind) or "false", process, *" ".join(map(str, ranges)).split()]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise OSError(errno.EPERM, done.stderr.strip())


def _write_maps(process: str, users: Sequence[IdRange], groups: Sequence[IdRange]) -> None:
    write_proc(f"{process}/uid_map", "\n".join(map(str, users)))
    write_proc(f"{process}/gid_map", "\n".join(map(str, groups)))
