"""Interrupting a real `inspect eval`, and looking for what it left."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.lab.callers import eventually, live_processes
from tightbox.sandboxes.cgroups.cgroup import places_of

INSPECT = Path(sys.executable).with_name("inspect")
EVAL = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def waiting():
    async def solve(state, generate):
        await sandbox().exec(["sleep", "7301"])
    return solve

@task
def waits():
    return Task([Sample("Wait.") for _ in range(6)], solver=waiting(), sandbox="tightbox")
"""


def interrupt(me, number, at, task="", env=None):
    """Signal its process group, as a terminal does, once `at` is in a command line.

    Returns the summary of each trial that began, or None for one with no seal.
    """
    me.write("waits.py", EVAL)
    me.write("tightbox.yaml", f"version: 1\n{task}")
    evidence = me.folder / "evidence"
    env = me.env | {"TIGHTBOX_EVIDENCE": str(evidence), "TIGHTBOX_REQUIRE": "state"} | (env or {})
    # With nothing to reuse, the pre-flight makes a lab.
    env["XDG_STATE_HOME"] = str(me.mkdir("state"))
    before, mounts = set(live_processes()), _mounts()
    own_cgroups = _cgroups_of(os.getpid())

    def ours():
        return {pid: name for pid, (_, name) in live_processes().items() if pid not in before}

    def has_got_there():
        return any(at in name for name in ours().values()) or running.poll() is not None

    command = [INSPECT, "eval", "waits.py", "--model", "mockllm/model", "--display", "plain"]
    with (me.folder / "printed").open("w+") as printed:
        streams = {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": printed}
        options = me.options(env=env, start_new_session=True, **streams)
        running = subprocess.Popen(command, **options)
        try:
            assert eventually(has_got_there, 150)
            assert running.poll() is None, Path(printed.name).read_text()
            cgroups = {each for pid in ours() for each in _cgroups_of(pid)} - own_cgroups
            os.killpg(running.pid, number)
            running.wait(60)
        finally:
            running.kill()
    assert eventually(lambda: not ours(), 60), ours()
    # On cgroup v1 a process that is exiting shows the hierarchy's root, which is not of our making.
    made = [
        each for each in cgroups if not any(Path(own).is_relative_to(each) for own in own_cgroups)
    ]
    left = [each for each in made if os.path.isdir(each)]
    assert not left, left
    assert _mounts() <= mounts
    seals = [each / "trial.json" for each in evidence.glob("*/*")]
    return [json.loads(each.read_text()) if each.exists() else None for each in seals]


def _mounts():
    return {line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()}


def _cgroups_of(pid):
    try:
        return {str(place.folder) for place in places_of(pid)}
    except OSError:
        return set()
