"""Installs the agent programs into `.programs/agents`, each in a folder of its own.

Nothing that was downloaded runs here: pip takes only wheels, and npm's scripts run in the lab.
"""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.clients import programs

FOLDER = Path(programs.FOLDER, "agents").resolve()
# Gemini CLI needs a newer Node than Debian 12 has.
NODE = FOLDER / "node/bin"

_FROM_NPM = {
    "claude-code": "@anthropic-ai/claude-code@2.1.358",
    "codex": "@openai/codex@0.177.4",
    "gemini-cli": "@google/gemini-cli@0.72.0",
    "opencode": "opencode-ai@1.19.5",
}
_FROM_PYPI = {
    "aider": "aider-chat==0.86.2",
    "mini-swe-agent": "mini-swe-agent==2.4.6 litellm==1.115.1",
}


def _run(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _conda(prefix, package):
    channel = ("--override-channels", "--channel", "conda-forge")
    _run("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *channel, package)


def _npm(prefix, package):
    options = ("--global", "--prefix", prefix, "--loglevel=error")
    npm = ("env", f"PATH={NODE}:/usr/bin:/bin", "npm")
    _run(*npm, "install", *options, "--ignore-scripts", "--no-audit", "--no-fund", package)
    # These two put their binary in place with a script.
    if prefix.name in ("claude-code", "opencode"):
        in_lab = (sys.executable, "-m", "tests.in_lab", "env", "-i", f"HOME={prefix}")
        _run(*in_lab, *npm, "rebuild", "--offline", *options)


def _pip(prefix, packages):
    # aider does not support Python 3.13, and Debian 12 has 3.11.
    _run("/usr/bin/python3", "-m", "venv", prefix)
    options = ("-qq", "--no-compile", "--only-binary=:all:")
    _run(prefix / "bin/pip", "install", *options, *packages.split())


def _ensure(install, name, packages):
    prefix = FOLDER / name
    mark = prefix / "installed"
    if not (mark.exists() and mark.read_text() == packages):
        print(f"Installing {packages}.", flush=True)
        shutil.rmtree(prefix, ignore_errors=True)
        install(prefix, packages)
        mark.write_text(packages)


def main():
    with ThreadPoolExecutor(len(_FROM_PYPI) + len(_FROM_NPM)) as pool:
        jobs = [pool.submit(_ensure, _pip, *each) for each in _FROM_PYPI.items()]
        _ensure(_conda, "node", "nodejs=22")
        jobs += [pool.submit(_ensure, _npm, *each) for each in _FROM_NPM.items()]
    for job in jobs:
        job.result()


if __name__ == "__main__":
    main()
