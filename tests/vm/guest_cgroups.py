"""Getting v2 cgroups from a real systemd, and from a cgroup that was given to the program."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.lab.callers import eventually
from tightbox.sandboxes.cgroups.cgroup import unified_folder
from tightbox.sandboxes.cgroups.root import CgroupHome, delegate

EVERYTHING = dict.fromkeys(("cpus", "memory", "processes", "pause"), "cgroup-v2")
ROOMY = {"cpus": 1, "memory": 2**28, "processes": 32}
MANAGER = "--system" if os.geteuid() == 0 else "--user"
CLAIM = f"""
import json, os
from tightbox.sandboxes.cgroups.fs import Gauges
from tightbox.sandboxes.cgroups.root import CgroupHome
home = CgroupHome.claim(os.getpid())
gauges = Gauges(home.create(**{ROOMY}).open_handles())
if os.fork() == 0:
    gauges.join()
    os._exit(0)
assert os.wait()[1] == 0
print(json.dumps([home.mechanisms, home.remedy, home.paths]))
home.close()
"""
WITHOUT_SYSTEMD = """
from tightbox.sandboxes.cgroups import root
root.runs_here = lambda: False
"""
ENTER_LAB = "from tightbox.audits.lab.namespace import enter_lab; enter_lab()\n"


@pytest.fixture
def child():
    """Stands in for the fork server. It runs the first line that it is sent."""
    command = [sys.executable, "-c", "exec(eval(input()))"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        yield process
        process.kill()


def claim(code, *wrapper):
    return json.loads(subprocess.check_output([*wrapper, sys.executable, "-c", code + CLAIM]))


def in_scope(*properties):
    settings = [f"--property={each}" for each in properties]
    return ["systemd-run", MANAGER, "--quiet", "--scope", "--unit", os.urandom(4).hex(), *settings]


def test_only_the_child_moves_and_its_scope_ends_with_it(child):
    before = unified_folder(os.getpid())
    with closing(CgroupHome.claim(child.pid)) as home:
        assert (home.mechanisms, home.remedy) == (EVERYTHING, "")
        scope = Path(home.paths[0]).parent
        assert scope.match("tightbox-*.scope")
        assert unified_folder(child.pid) == str(scope / "tightbox.leaf")
        assert unified_folder(os.getpid()) == before
        assert delegate(child.pid) == str(scope)
    child.kill()
    assert eventually(lambda: not scope.exists())


def test_a_child_that_is_running_programs_is_settled_all_the_same():
    """The fork server runs some while it loads."""
    for _ in range(100):
        with subprocess.Popen(["sh", "-c", "for i in $(seq 5000); do /bin/true; done"]) as busy:
            with closing(CgroupHome.claim(busy.pid)) as home:
                busy.kill()
            assert home.mechanisms == EVERYTHING


def test_limits_outlast_a_reload_of_systemd(child):
    with closing(CgroupHome.claim(child.pid)) as home:
        (folder,) = home.create(**ROOMY).paths
        subprocess.run(["systemctl", MANAGER, "daemon-reload"], check=True)
        assert Path(folder, "pids.max").read_text() == "32\n"
        assert Path(folder, "cpu.max").read_text() == "100000 100000\n"
        assert Path(folder, "memory.swap.max").read_text() == "0\n"


def test_the_scope_outlives_a_kill_for_memory(child):
    with closing(CgroupHome.claim(child.pid)) as home:
        (folder,) = home.create(**ROOMY | {"memory": 2**24}).paths
        hog = f"""
import os, time
if os.fork() == 0:
    open("{folder}/cgroup.procs", "wb", 0).write(b"0")
    kept = b"x" * 2**26
    os._exit(0)
status = os.wait()[1]
time.sleep(3)
print(status)
"""
        assert child.communicate(repr(hog))[0] == f"{signal.SIGKILL:d}\n"


def test_a_home_whose_scope_has_gone_closes_quietly(child):
    with closing(CgroupHome.claim(child.pid)) as home:
        cgroup = home.create(**ROOMY)
        child.kill()
        assert eventually(lambda: not os.path.exists(home.paths[0]))
        asyncio.run(cgroup.remove())


def test_the_callers_environment_is_not_needed():
    assert claim("", "env", "--ignore-environment")[0] == EVERYTHING


def test_the_lab_has_cgroups_if_they_were_delegated_first(child):
    scope = delegate(child.pid)
    mechanisms, _, (path,) = json.loads(child.communicate(repr(ENTER_LAB + CLAIM))[0])
    assert (mechanisms, os.path.dirname(path)) == (EVERYTHING, scope)


def test_otherwise_the_lab_has_no_limits_and_a_remedy():
    mechanisms, remedy, _ = claim(ENTER_LAB)
    assert set(mechanisms) <= {"pause"}
    assert "systemd-run" in remedy


@pytest.mark.parametrize("code", ["", WITHOUT_SYSTEMD], ids=["systemd", "container"])
def test_a_cgroup_that_is_all_ours_is_used(code):
    mechanisms, _, (path,) = claim(code, *in_scope("Delegate=yes"))
    assert mechanisms == EVERYTHING
    assert not Path(path).parent.name.startswith("tightbox")


def test_a_unit_that_is_not_delegated_is_left_to_systemd():
    mechanisms, _, (path,) = claim("", *in_scope())
    assert mechanisms == EVERYTHING
    assert Path(path).parent.match("tightbox-*.scope")


def test_a_user_with_no_manager_gets_a_remedy():
    # Root becomes such a user. Anyone else can only look for that user's manager.
    become = "os.setuid(54321)" if os.geteuid() == 0 else "os.geteuid = lambda: 54321"
    mechanisms, remedy, _ = claim(f"import os; {become}\n")
    assert mechanisms == {}
    assert "enable-linger" in remedy


def test_a_cgroup_that_holds_another_program_is_left_as_it_is():
    unchanged = 'f=/sys/fs/cgroup$(cut -d: -f3 /proc/$$/cgroup); test "${f##*.}" = scope'
    unchanged += ' && test -z "$(cat $f/cgroup.subtree_control)"'
    shell = ("sh", "-c", f'"$@" && {unchanged}', "sh")
    mechanisms, remedy, _ = claim(WITHOUT_SYSTEMD, *in_scope("Delegate=yes"), *shell)
    assert mechanisms == {"pause": "cgroup-v2"}
    assert "other programs" in remedy


def test_a_missing_cpu_controller_is_named():
    unit = f"--slice=nocpu{os.urandom(4).hex()}"
    mechanisms, remedy, _ = claim("", *in_scope("Delegate=memory pids"), unit)
    assert set(mechanisms) == {"memory", "processes", "pause"}
    assert "no cpu controller" in remedy
