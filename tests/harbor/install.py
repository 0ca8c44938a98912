"""Installs Harbor from wheels into `.programs/harbor`, with this checkout of tightbox.

Harbor needs other versions of some libraries than constraints.txt gives the other tools.
"""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.clients import programs

PROJECT = Path(__file__).resolve().parents[2]
FOLDER = Path(programs.FOLDER, "harbor").resolve()

_PINNED = ["harbor==0.26.0", "litellm==1.115.1", "mini-swe-agent==2.4.6"]
_FOR_TESTS = ["hypothesis", "pytest", "pytest-timeout", "pytest-xdist"]


def _uv(*arguments):
    subprocess.run([Path(sys.executable).with_name("uv"), "--quiet", *arguments], check=True)


def _install(wanted):
    print("Installing Harbor.", flush=True)
    shutil.rmtree(FOLDER, ignore_errors=True)
    _uv("venv", "--python", sys.executable, FOLDER)
    _uv("pip", "install", "--python", FOLDER, "--only-binary=:all:", *wanted)
    # mypy reads Harbor's source from here, and none of the other libraries.
    (FOLDER / "typed").mkdir()
    (FOLDER / "typed/harbor").symlink_to(next(FOLDER.glob("lib/*/site-packages/harbor")))


def main():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["harbor"]]
    wanted += [*_PINNED, *_FOR_TESTS]
    mark = FOLDER / "installed"
    if not (mark.exists() and mark.read_text() == repr(wanted)):
        _install(wanted)
        mark.write_text(repr(wanted))
    (next(FOLDER.glob("lib/*/site-packages")) / "tightbox.pth").write_text(f"{PROJECT}\n")


if __name__ == "__main__":
    main()
