"""What `sudo` needs in a sandbox beside its set-id bit, and what to advise when it fails."""

import os
import re
import shutil
import stat
from pathlib import Path

from tightbox.sandboxes.baseline.accounts import plain_text
from tightbox.sandboxes.baseline.etc import SYSTEM_PATH
from tightbox.sandboxes.baseline.trust_stores import (
    JAVA_VARIABLES,
    LOUD_JAVA_VARIABLE,
    TRUST_VARIABLES,
)
from tightbox.sandboxes.layers.layer import FILE, Item, Layer
from tightbox.sandboxes.spec import File

NO_SUBORDINATE_IDS = (
    "sandbox.sudo needs a second user inside, and you have no subordinate ids that work here. "
    "Install newuidmap (the package uidmap) and have 65,536 ids listed for you in /etc/subuid and "
    "/etc/subgid, or run as root, or remove the key and set sandbox.user: root."
)
IS_OFF = (
    "sudo cannot work in this sandbox, where set-id programs have no effect. To allow them, set "
    "sandbox.sudo: true (in a Compose file under x-tightbox, or for Inspect TIGHTBOX_SUDO=1)"
)
IS_MISSING = (
    "sandbox.sudo is on, but the sandbox has no sudo. Install it in the image or rootfs, or in "
    "setup with setup.user: root"
)

_PROGRAM = "/usr/bin/sudo"
_PLUGINS = ("/usr/libexec/sudo", "/usr/lib/sudo")
_SUDOERS, _RULES = "/etc/sudoers", "/etc/sudoers.d"
_DEFAULTS = f"""\
Defaults env_reset
Defaults secure_path="{SYSTEM_PATH}"
root ALL=(ALL:ALL) ALL
%sudo ALL=(ALL:ALL) ALL
#includedir {_RULES}
"""
_NOT_FOUND = rb"sudo: (?:command )?not found"
_FAILURES = {
    True: re.compile(_NOT_FOUND),
    False: re.compile(
        rb"sudo: [^\n]{0,80}(?:no new privileges|owned by uid|effective uid is not|/etc/sudoers)|"
        + _NOT_FOUND
    ),
}


def advice_on(output: bytes, *, is_allowed: bool) -> str | None:
    """If a command's output shows that `sudo` failed for a cause that the task can mend."""
    if not _FAILURES[is_allowed].search(output):
        return None
    return IS_MISSING if is_allowed else IS_OFF


def copy_hosts_sudo(skeleton: Path) -> Layer:
    """The host's own belongs to nobody inside. Returns the mode that the copy is to get there."""
    program = os.path.realpath(_PROGRAM)
    if not _copy(Path(program), skeleton):
        return {}
    # Before 1.9.13 it loads no plugin that is not root's.
    for folder in _PLUGINS:
        for plugin in Path(folder).glob("*"):
            _copy(plugin, skeleton)
    return {program: Item(FILE, stat.S_ISUID | 0o755)}


def _copy(file: Path, skeleton: Path) -> bool:
    copy = skeleton / file.relative_to("/")
    if file.is_symlink() or not (file.is_file() and copy.parent.is_dir()):
        return False
    if not (mode := file.stat().st_mode) & stat.S_IROTH:
        return False
    shutil.copyfile(file, copy)
    copy.chmod(mode & 0o755)
    return True


def kept_variables() -> File:
    """Otherwise `sudo pip` and `sudo npm` would not trust the trial's CA."""
    names = " ".join((*TRUST_VARIABLES, *JAVA_VARIABLES, *LOUD_JAVA_VARIABLE))
    return File(f"{_RULES}/trust", f'Defaults env_keep += "{names}"\n', mode=0o440)


def borrowed_rules(user: str, setup: Path | None) -> list[File]:
    """The borrowed system has no author to allow its user, unless `setup` wrote rules."""
    texts = {}
    # Where sudo is still to be installed, dpkg would stop to ask about this file.
    if os.path.exists(_PROGRAM):
        texts[_SUDOERS] = _DEFAULTS
    if not (setup and _has_own_rules(setup.resolve(), user)):
        texts[f"{_RULES}/local"] = f'"{user}" ALL=(ALL:ALL) NOPASSWD: ALL\n'
    return [File(path, text, is_default=True, mode=0o440) for path, text in texts.items()]


def _has_own_rules(setup: Path, user: str) -> bool:
    """Whether a rule names the user, everyone, or a group that the user was added to."""
    groups = (row.split(":") for row in plain_text(setup, "/etc/group").splitlines())
    names = {
        user,
        "ALL",
        f"%{user}",
        *(f"%{row[0]}" for row in groups if user in row[-1].split(",")),
    }
    paths = [_SUDOERS, *(f"{_RULES}/{each.name}" for each in (setup / _RULES[1:]).glob("*"))]
    lines = (line.split() for path in paths for line in plain_text(setup, path).splitlines())
    return any(names.intersection(words[0].split(",")) for words in lines if words)
