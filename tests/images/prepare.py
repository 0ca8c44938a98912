"""Downloads Debian's packages, and makes two base images of them in a lab. It needs root."""

import getpass
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.clients import programs
from tests.clients.servers import HOST

BASES = {"debian": [], "python": ["python3", "python3-pip", "python3-venv", "python-is-python3"]}
EVERY_BASE = ["apt", "ca-certificates"]
INSTALLABLE = ["curl", "file", "jq", "procps", "sqlite3", "sudo", "tmux", "tree"]
"""What the lab's apt repository has beside the bases' packages."""

# Each base installs from the lab's server. As in the usual images, pip may install for the system.
_HOOKS = [
    f"echo 'deb [trusted=yes] http://{HOST}/debian ./' > $1/etc/apt/sources.list",
    f"printf '[global]\\nindex-url = https://{HOST}/simple\\n' > $1/etc/pip.conf",
    "printf '#!/bin/sh\\nexit 101\\n' > $1/usr/sbin/policy-rc.d; chmod +x $1/usr/sbin/policy-rc.d",
    "rm -f $1/usr/lib/python3*/EXTERNALLY-MANAGED; : > $1/etc/hostname; : > $1/etc/resolv.conf",
]
_LEFT_OUT = [f"/usr/share/{each}/*" for each in ("doc", "info", "locale", "man")]
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"

_RECIPE = repr((BASES, EVERY_BASE, INSTALLABLE, _HOOKS, _LEFT_OUT))
FOLDER = Path(programs.FOLDER).resolve() / "images"
FOLDER /= hashlib.sha256(_RECIPE.encode()).hexdigest()[:12]
PACKAGES = FOLDER / "packages"


def _run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _download(scratch, packages):
    """With lists of its own, as for a system on which nothing is installed."""
    mirrors = ("indextargets", "--no-release-info", "--format", "$(REPO_URI)", "Release: bookworm")
    mirror = _run("apt-get", *mirrors).split()[0]
    (scratch / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} bookworm main\n")
    (scratch / "status").touch()
    for each in (scratch / "lists", packages):
        (each / "partial").mkdir(parents=True)
    settings = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": scratch / "lists",
        "Dir::State::Status": scratch / "status",
        "Dir::Cache": scratch,
        "Dir::Cache::Archives": packages,
        "APT::Sandbox::User": getpass.getuser(),
        "APT::Install-Recommends": "false",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    _run(*apt, "update")
    wanted = ["?essential", "mawk", *EVERY_BASE, *BASES["python"], *INSTALLABLE]
    _run(*apt, "install", "--download-only", *wanted)
    index = ""
    for package in sorted(packages.glob("*.deb")):
        package = package.rename(package.with_name(package.name.replace("%3a", "_")))
        index += _run("dpkg-deb", "--field", package)
        index += f"Filename: {package.name}\nSize: {len(content := package.read_bytes())}\n"
        index += f"SHA256: {hashlib.sha256(content).hexdigest()}\n\n"
    (packages / "Packages").write_text(index)


def _bootstrap(name, draft):
    _run(
        *(sys.executable, "-m", "tests.in_lab", "mmdebstrap", "--quiet", "--variant=essential"),
        f"--include={','.join(EVERY_BASE + BASES[name])}",
        *(f"--dpkgopt=path-exclude={each}" for each in _LEFT_OUT),
        "--dpkgopt=force-unsafe-io",
        *(f"--customize-hook={each}" for each in _HOOKS),
        *("", draft / f"{name}.tar", f"deb [trusted=yes] copy://{draft / PACKAGES.name} ./"),
    )


def _write_layout(name, draft):
    from tests.lab.images import write_layout

    layers = [(draft / f"{name}.tar").read_bytes()]
    write_layout(draft / "layout", layers, tag=name, compression="zstd", Cmd=["bash"])


def main():
    if FOLDER.exists():
        return
    if os.geteuid():
        sys.exit("Only root can make the base images. Run this once with sudo.")
    FOLDER.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=FOLDER.parent))
    try:
        scratch.chmod(0o755)
        _download(scratch, (draft := scratch / "draft") / PACKAGES.name)
        for name in BASES:
            _bootstrap(name, draft)
            _write_layout(name, draft)
        _run("chmod", "-R", "a+rX", draft)
        draft.rename(FOLDER)
    finally:
        shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
