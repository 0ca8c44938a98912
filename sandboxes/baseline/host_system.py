"""Builds the cached layer that makes the host's system folders usable inside a sandbox.

The host's files belong to nobody in there, so the kernel shows only what any user may read. Over
them lies a skeleton of the same folders, owned by the sandbox, in which pip and apt can add files.
"""

import glob
import hashlib
import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from tightbox.sandboxes.baseline.etc import add_client_settings
from tightbox.sandboxes.baseline.sudo import copy_hosts_sudo
from tightbox.sandboxes.baseline.trust_stores import (
    add_shared_stores,
    public_bundle,
    redirect_own_stores,
)
from tightbox.sandboxes.cache import Entry, cached, chown_tree
from tightbox.sandboxes.layers.special import write_special
from tightbox.sandboxes.manifest import write_manifest

_TABLES = """
    alternatives ld.so.cache ld.so.conf ld.so.conf.d os-release debian_version lsb-release
    redhat-release protocols services rpc mime.types shells terminfo
"""
_DEFAULTS = """
    ImageMagick-* R adduser.conf apt/trusted.gpg.d/debian-archive-*
    apt/trusted.gpg.d/ubuntu-keyring-* bash.bashrc chromium.d/default-flags chromium.d/dev-shm
    chromium.d/extensions debconf.conf default/useradd deluser.conf dpkg/dpkg.cfg dpkg/origins fonts
    groff inputrc java-* login.defs magic magic.mime manpath.config maven pam.d perl profile
    python3* security ssl/openssl.cnf ucf.conf vim wgetrc xattr.conf
"""
_SHIPPED_FILE = re.compile(rb"^ /(etc/\S+) ([0-9a-f]{32})", re.MULTILINE)

# Raise this when the layer's content changes, so that cached ones are rebuilt.
_LAYOUT = 8

_HOST = Path("/")
_PACKAGE_DATABASE = "/var/lib/dpkg"
# Overrides of ownership name the host's accounts. So do the scripts that file triggers run, such as
# man-db's, which would fail every install that has a manual page.
_EMPTIED_STATE = ("statoverride", "statoverride-old", "File")
_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_EMPTY_FOLDERS = """
    dev etc/apt/keyrings etc/apt/preferences.d etc/apt/sources.list.d etc/apt/trusted.gpg.d
    etc/skel home media mnt opt proc root run/lock srv sys tmp var/cache/apt/archives/partial
    var/cache/debconf var/lib/apt/lists/partial var/log/apt var/tmp workspace

    etc/cron.d etc/cron.daily etc/default etc/init.d etc/logrotate.d etc/opt etc/profile.d
    etc/rc0.d etc/rc1.d etc/rc2.d etc/rc3.d etc/rc4.d etc/rc5.d etc/rc6.d etc/rcS.d etc/ssl/private
    etc/systemd/system var/backups var/lib/misc var/lib/pam var/lib/ucf var/local var/mail var/opt
    var/spool
"""
# As in a container, a package starts no daemon when it is installed: `setup` would only kill it.
_SERVICE_POLICY = "usr/sbin/policy-rc.d"
_MODES = {"root": 0o700, "etc/ssl/private": 0o711, "run/lock": 0o1777, "var/tmp": 0o1777}
_LINKS = {
    "var/run": "../run",
    "var/lock": "../run/lock",
    "var/spool/mail": "../mail",
    "etc/mtab": "../proc/self/mounts",
    "etc/localtime": "../usr/share/zoneinfo/UTC",
}
# Installing or removing software moves the time of one of these.
_WATCHED = (
    "/etc/alternatives",
    "/etc/ld.so.cache",
    f"{_PACKAGE_DATABASE}/status",
    "/usr",
    "/usr/*",
    "/usr/local/*",
    "/usr/local/lib/*",
    "/usr/local/lib/*/*-packages",
    "/usr/lib/jvm",
    "/usr/lib/python*/*-packages",
)


def borrowed_folders() -> tuple[str, ...]:
    """The host's system folders that a sandbox is shown."""
    return tuple(
        folder
        for folder in (*_SYSTEM_FOLDERS, _PACKAGE_DATABASE)
        if os.path.isdir(folder) and not os.path.islink(folder)
    )


def cached_system_layer(owner: tuple[int, int]) -> Entry:
    watched = sorted(path for pattern in _WATCHED for path in glob.glob(pattern))
    versions = [(path, os.lstat(path).st_ctime_ns) for path in watched]
    inputs = ascii((_LAYOUT, owner, versions)) + public_bundle()
    key = hashlib.sha256(inputs.encode()).hexdigest()[:32]
    return cached("systems", key, lambda entry: _fill(entry, owner))


def _fill(entry: Path, owner: tuple[int, int]) -> None:
    base, over = entry / "base", entry / "over"
    for folder in _EMPTY_FOLDERS.split():
        (base / folder).mkdir(parents=True, exist_ok=True)
    for folder in _SYSTEM_FOLDERS:
        if os.path.islink(folder):
            (base / folder[1:]).symlink_to(os.readlink(folder))
    for link, destination in _LINKS.items():
        (base / link).symlink_to(destination)
    copy_vendor_files(_HOST, base)
    add_client_settings(_HOST, base)
    add_shared_stores(base)
    for folder in borrowed_folders():
        (over / folder[1:]).parent.mkdir(parents=True, exist_ok=True)
        _make_skeleton(folder, str(over))
    write_special(entry, redirect_own_stores(over) | copy_hosts_sudo(over))
    if (policy := over / _SERVICE_POLICY).parent.is_dir():
        policy.write_text("#!/bin/sh\nexit 101\n")
        policy.chmod(0o755)
    if _PACKAGE_DATABASE in borrowed_folders():
        _copy_package_state(over)
    # The caller's umask must not decide what a sandbox's other users can enter.
    for parent, _, _ in os.walk(entry):
        os.chmod(parent, 0o755)
    for folder, mode in _MODES.items():
        (base / folder).chmod(mode)
    chown_tree(entry, owner)
    write_manifest(entry, base.name)


def _make_skeleton(folder: str, over: str) -> None:
    public = stat.S_IROTH | stat.S_IXOTH
    if os.lstat(folder).st_mode & public != public:
        return
    os.mkdir(over + folder)
    with os.scandir(folder) as entries:
        children = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    for child in children:
        _make_skeleton(child, over)


def _copy_package_state(over: Path) -> None:
    """dpkg rewrites these on every install, which it cannot do to a file of the host's."""
    for pattern in ("*", "triggers/*", "alternatives/*"):
        for path in Path(_PACKAGE_DATABASE).glob(pattern):
            copy = over / path.relative_to("/")
            if not path.is_file() or not copy.parent.is_dir():
                continue
            if path.stat().st_mode & stat.S_IROTH and path.name not in _EMPTIED_STATE:
                shutil.copyfile(path, copy)
            else:
                copy.touch()
            copy.chmod(0o644)


def copy_vendor_files(host: Path, base: Path) -> None:
    """Copy the parts of the host's /etc that a sandbox may have: none of its secrets or settings.

    Tables describe the installed software, and hold no choice of an administrator. Defaults are
    taken only while they are, byte for byte, what their package shipped.
    """
    shipped = _shipped_digests(host)
    for names, must_be_shipped in ((_TABLES, False), (_DEFAULTS, True)):
        for path in _public_files(host / "etc", names.split()):
            relative = path.relative_to(host)
            copy = base / relative
            if path.is_symlink():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.symlink_to(os.readlink(path))
                continue
            content = path.read_bytes()
            digest = hashlib.md5(content, usedforsecurity=False).hexdigest()
            if not must_be_shipped or shipped.get(str(relative)) == digest:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)
                copy.chmod(path.stat().st_mode & 0o755)
                # Otherwise Python would compile its sitecustomize again in every trial.
                os.utime(copy, ns=(path.stat().st_mtime_ns,) * 2)


def _shipped_digests(host: Path) -> dict[str, str]:
    try:
        status = (host / "var/lib/dpkg/status").read_bytes()
    except OSError:
        return {}
    return {os.fsdecode(path): digest.decode() for path, digest in _SHIPPED_FILE.findall(status)}


def _public_files(folder: Path, patterns: list[str]) -> Iterator[Path]:
    for path in sorted({match for pattern in patterns for match in folder.glob(pattern)}):
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode) or (stat.S_ISREG(mode) and mode & stat.S_IROTH):
            yield path
        elif stat.S_ISDIR(mode) and mode & stat.S_IROTH and mode & stat.S_IXOTH:
            yield from _public_files(path, ["*"])
