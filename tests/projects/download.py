"""Downloads the real projects, and what they need, at pinned versions. It runs none of them."""

import getpass
import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
from pathlib import Path

from tests.clients import programs

SDISTS = {"markupsafe": "3.0.2", "itsdangerous": "2.2.0"}
SOURCES = {"jargs": "1.0.0-5", "bzip2": "1.0.8-5"}
DEBS = ["ant=1.10.13-1", "junit=3.8.2-9"]
WHEELS = """
    pytest==8.3.4 pluggy==1.5.0 iniconfig==2.0.0 packaging==24.2 setuptools==75.6.0 wheel==0.45.1
    freezegun==1.5.1 python-dateutil==2.9.0.post0 six==1.17.0
"""
NODE_PACKAGE = "minimist@1.2.8"
# The date pins what it depends on.
NODE_RUNNER = ["--before=2025-01-01", "tape@5.9.0"]

_PINS = repr((SDISTS, SOURCES, DEBS, WHEELS.split(), NODE_PACKAGE, NODE_RUNNER))
FOLDER = Path(programs.FOLDER).resolve() / "projects"
FOLDER /= hashlib.sha256(_PINS.encode()).hexdigest()[:12]
TOOLS = FOLDER / "tools"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _run(folder, *command):
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def _unpack(archive, folder):
    with tarfile.open(archive) as opened, tempfile.TemporaryDirectory(dir=folder.parent) as top:
        opened.extractall(top, filter="data")
        (only,) = Path(top).iterdir()
        only.rename(folder)


def _from_debian(scratch, draft):
    """With lists of its own, so that it needs no root and leaves the system's as they are."""
    mirrors = ("indextargets", "--no-release-info", "--format", "$(REPO_URI)", "Release: bookworm")
    mirror = _run(scratch, "apt-get", *mirrors).split()[0]
    lines = (
        f"{kind} [signed-by={_KEYRING}] {mirror} bookworm main\n" for kind in ("deb", "deb-src")
    )
    (scratch / "sources.list").write_text("".join(lines))
    (scratch / "lists/partial").mkdir(parents=True)
    settings = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": scratch / "lists",
        "Dir::Cache": scratch,
        "APT::Sandbox::User": getpass.getuser(),
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    _run(scratch, *apt, "update")
    _run(scratch, *apt, "source", "--download-only", *map("=".join, SOURCES.items()))
    _run(scratch, *apt, "download", *DEBS)
    for name in SOURCES:
        (archive,) = scratch.glob(f"{name}_*.orig.tar.?z")
        _unpack(archive, draft / name)
    for package in scratch.glob("*.deb"):
        _run(scratch, "dpkg-deb", "--extract", package, draft / TOOLS.name)


def _from_pip(scratch, draft):
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    wheels = ("--no-deps", "--only-binary=:all:", *WHEELS.split())
    _run(draft / TOOLS.name, *pip, "download", *wheels)
    # pip would run a project's build to learn its name. In an empty environment it stops short
    # of that, for want of a build tool, and leaves the project unpacked.
    venv.create(scratch / "empty")
    pip += ["--python", scratch / "empty", "download", "--no-deps", "--no-binary=:all:"]
    pip += ["--no-clean", "--no-build-isolation", "--check-build-dependencies"]
    for name, version in SDISTS.items():
        env = os.environ | {"TMPDIR": str(scratch)}
        done = subprocess.run([*pip, f"{name}=={version}"], env=env, capture_output=True, text=True)
        if not (found := list(scratch.glob(f"pip-download-*/{name}*/PKG-INFO"))):
            sys.exit(f"{name} could not be downloaded:\n{done.stderr}")
        found[0].parent.rename(draft / name)


def _from_npm(scratch, draft):
    npm = ["npm", "--loglevel=error", "--ignore-scripts", "--no-audit", "--no-fund"]
    _unpack(scratch / _run(scratch, *npm, "pack", NODE_PACKAGE).split()[-1], draft / "minimist")
    _run(scratch, *npm, "install", "--prefix", scratch / "runner", *NODE_RUNNER)
    (scratch / "runner/node_modules").rename(draft / "minimist/node_modules")


def main():
    if FOLDER.exists():
        return
    FOLDER.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=FOLDER.parent))
    try:
        (draft := scratch / "draft").mkdir()
        _from_debian(scratch, draft)
        _from_npm(scratch, draft)
        _from_pip(scratch, draft)
        _run(draft, "chmod", "-R", "a+rX", ".")
        draft.rename(FOLDER)
    finally:
        shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
