"""Real cgroups, of whichever kind the host gives. What it does not give must be reported."""

import asyncio
import os
import select
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.lab.callers import eventually
from tightbox.sandboxes.cgroups import cgroup, root
from tightbox.sandboxes.cgroups.cgroup import Place, locate, places_of
from tightbox.sandboxes.cgroups.fs import Gauges, sweep
from tightbox.sandboxes.cgroups.root import CgroupHome, delegate, explain
from tightbox.sandboxes.errors import SandboxError

MIB = 2**20
ROOMY = {"cpus": 2, "memory": 256 * MIB, "processes": 64}
JOIN_AND_RUN = """
import os, sys, time
from tightbox.sandboxes.cgroups.fs import Gauges
Gauges(eval(sys.argv[1])).join()
exec(sys.argv[2])
"""
WAIT = "print(flush=True); time.sleep(60)"
TICK = "for _ in range(3000): print(flush=True); time.sleep(0.01)"


class Guest:
    """A cgroup, and the programs that a test runs in it."""

    def __init__(self, home, ending, limits):
        self.cgroup = home.create(**ROOMY | limits)
        self.handles = self.cgroup.open_handles()
        self.gauges = Gauges(self.handles)
        self._ending = ending
        for fd in self.handles.values():
            ending.callback(os.close, fd)

    def start(self, code):
        process = subprocess.Popen(
            [sys.executable, "-c", JOIN_AND_RUN, repr(self.handles), code],
            pass_fds=self.handles.values(),
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self._ending.enter_context(process)
        self._ending.callback(self.cgroup.thaw)
        self._ending.callback(process.kill)
        process.stdout.readline()
        return process


@pytest.fixture
def home():
    with closing(CgroupHome.claim(os.getpid())) as claimed:
        yield claimed


@pytest.fixture
def guest(home):
    with ExitStack() as ending:
        yield lambda **limits: Guest(home, ending, limits)


def freeze_if_possible(home, box):
    if "pause" in home.mechanisms:
        asyncio.run(box.cgroup.freeze())


def test_a_home_gives_everything_or_says_why_not(home):
    assert set(home.mechanisms.values()) <= {"cgroup-v1", "cgroup-v2"}
    assert bool(home.remedy) == (set(home.mechanisms) != {"cpus", "memory", "processes", "pause"})


def test_every_v1_controller_that_can_be_written_is_used(home):
    names = {"cpu": "cpus", "memory": "memory", "pids": "processes", "freezer": "pause"}
    for place in places_of(os.getpid()):
        if os.access(place.folder, os.W_OK):
            for controller in place.controllers & names.keys():
                assert home.mechanisms[names[controller]] == "cgroup-v1"


def test_a_home_lies_beneath_our_own_cgroups_and_goes_when_closed(home, guest):
    own = {each.folder.removesuffix("/tightbox.leaf") for each in places_of(os.getpid())}
    assert {os.path.dirname(each) for each in home.paths} <= own
    assert len(guest().handles) <= 16
    home.close()
    assert not any(map(os.path.exists, home.paths))
    with pytest.raises(SandboxError, match="closed"):
        home.create(**ROOMY)


def test_a_memory_hog_is_killed_and_its_neighbour_is_not(home, guest):
    hog = f"kept = b'x' * {96 * MIB}"
    tight, roomy = guest(memory=32 * MIB), guest()
    limited = "memory" in home.mechanisms
    assert tight.start(hog).wait() == (-signal.SIGKILL if limited else 0)
    assert roomy.start(hog).wait() == 0
    assert (tight.gauges.hits()["memory"], roomy.gauges.hits()["memory"]) == (int(limited), 0)


def test_memory_tells_private_from_shared_and_leaves_out_the_page_cache(home, guest, tmp_path):
    box = guest()
    box.start(
        f"kept = b'x' * {40 * MIB}\n"
        f"os.write(os.memfd_create('shared'), kept[:{16 * MIB}])\n"
        f"open({str(tmp_path / 'cached')!r}, 'wb').write(kept)\n{WAIT}"
    )
    if "memory" not in home.mechanisms:
        assert box.gauges.memory() is None
        return
    assert eventually(lambda: 38 * MIB < box.gauges.memory()[0] < 56 * MIB)
    # The folder may itself be in a tmpfs.
    assert eventually(lambda: round(box.gauges.memory()[1] / (8 * MIB)) in (2, 7))


def test_forks_beyond_the_limit_are_refused(home, guest):
    box = guest(processes=5)
    box.start(
        "done, running = os.pipe()\n"
        "for _ in range(10):\n"
        "    try:\n"
        "        if os.fork() == 0: os.close(running); os.read(done, 1); os._exit(0)\n"
        f"    except BlockingIOError: pass\n{WAIT}"
    )
    expected = (5, 6) if "processes" in home.mechanisms else (None, 0)
    assert (box.gauges.tasks(), box.gauges.hits()["processes"]) == expected


def test_a_busy_loop_is_throttled(home, guest):
    box = guest(cpus=0.1)
    loop = "end = time.process_time() + 0.15\nwhile time.process_time() < end: pass"
    began = time.monotonic()
    assert box.start(loop).wait() == 0
    if "cpus" not in home.mechanisms:
        assert box.gauges.hits()["cpus"] == 0
        return
    assert time.monotonic() - began > 1
    assert box.gauges.hits()["cpus"] > 0
    asyncio.run(box.cgroup.remove())
    assert box.cgroup.cpu_seconds() > 0.14


def test_a_quota_above_the_parents_is_clamped(home, guest):
    for folder in home.paths:
        if (quota := Path(folder, "cpu.cfs_quota_us")).exists():
            quota.write_text("30000")
    for folder in guest(cpus=4).cgroup.paths:
        if (quota := Path(folder, "cpu.cfs_quota_us")).exists():
            assert int(quota.read_text()) == 30000


@pytest.mark.parametrize("cpus", [1e-9, 0.005, 1e12])
def test_extreme_limits_are_taken(guest, cpus):
    guest(cpus=cpus, memory=2**70, processes=2**40)


def test_a_frozen_program_stands_still_until_thawed(home, guest):
    box = guest()
    ticks = box.start(TICK).stdout
    if "pause" not in home.mechanisms:
        with pytest.raises(SandboxError, match="cannot be paused"):
            asyncio.run(box.cgroup.freeze())
        return
    asyncio.run(box.cgroup.freeze())
    os.set_blocking(ticks.fileno(), False)
    ticks.read()
    time.sleep(0.2)
    assert not ticks.read()
    box.cgroup.thaw()
    assert select.select([ticks], [], [], 15)[0]
    assert ticks.read()


def test_a_freeze_that_does_not_finish_is_undone(guest, monkeypatch):
    real = cgroup._try_to_freeze
    monkeypatch.setattr(cgroup, "_try_to_freeze", lambda place: real(place) and False)
    monkeypatch.setattr(cgroup, "_SECONDS_TO_FREEZE", 0.1)
    box = guest()
    process = box.start("print(flush=True); time.sleep(0.5)")
    with pytest.raises(SandboxError, match="pause"):
        asyncio.run(box.cgroup.freeze())
    assert process.wait(15) == 0


def test_removal_waits_for_killed_processes_even_frozen_ones(home, guest):
    box = guest()
    process, paths = box.start(WAIT), box.cgroup.paths
    freeze_if_possible(home, box)
    process.kill()
    for _ in range(2):
        asyncio.run(box.cgroup.remove())
    assert not any(map(os.path.exists, paths))
    assert (box.gauges.memory(), box.gauges.tasks(), box.gauges.hits()["memory"]) == (None, None, 0)


def test_threads_get_cgroups_of_their_own(home):
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda _: home.create(**ROOMY), range(20)))
    assert len({path for each in made for path in each.paths}) == 20 * len(home.paths)


def test_homes_claimed_at_once_leave_each_other_alone(home):
    def claim_and_use(_):
        with closing(CgroupHome.claim(os.getpid())) as other:
            other.create(**ROOMY)
            return other.mechanisms

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(claim_and_use, range(40))) == [home.mechanisms] * 40


def test_a_sweep_ends_frozen_processes(home, guest):
    box = guest()
    process = box.start(WAIT)
    freeze_if_possible(home, box)
    sweep(home.paths)
    assert not any(map(os.path.exists, home.paths))
    assert not home.paths or process.wait(15) == -signal.SIGKILL


def test_a_sweep_ignores_what_is_not_a_home(tmp_path):
    (other := tmp_path / "tightbox-notes").mkdir()
    sweep([str(other), str(tmp_path / f"tightbox-{'0' * 16}"), ""])
    assert other.exists()


def test_the_next_claim_reclaims_a_dead_home_and_spares_a_live_one(home, guest):
    box = guest()
    process = box.start(WAIT)
    freeze_if_possible(home, box)
    CgroupHome.claim(os.getpid()).close()
    assert all(map(os.path.exists, box.cgroup.paths))
    assert process.poll() is None

    home._locks.close()  # What its supervisor's death would do.

    def reclaimed():
        CgroupHome.claim(os.getpid()).close()
        return not any(map(os.path.exists, home.paths))

    assert eventually(reclaimed)
    assert not home.paths or process.wait(15) == -signal.SIGKILL


def test_an_ordinary_user_gets_a_working_home_or_a_remedy(caller):
    code = (
        "import os; from tightbox.sandboxes.cgroups.root import CgroupHome\n"
        "home = CgroupHome.claim(os.getpid())\n"
        f"handles = home.create(**{ROOMY}).open_handles()\n"
        "assert bool(handles) == bool(home.paths)\n"
        "assert len(home.mechanisms) == 4 or home.remedy\n"
        "home.close()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, **caller.options())


def test_a_fork_server_that_is_gone_gets_an_empty_home():
    with closing(CgroupHome.claim(2**22 + 1)) as home:
        assert (home.mechanisms, home.create(**ROOMY).open_handles()) == ({}, {})


def test_systemd_is_never_asked_from_the_lab(monkeypatch):
    monkeypatch.setattr(root, "runs_here", lambda: True)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("It ran a program."))
    assert root.start_scope(os.getpid()) is None
    assert root.has_delegated("/cg/some.scope") is None
    delegate(os.getpid())


V1_MOUNT = "1 0 0:1 {} /cg/cpu rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n"
V2_MOUNT = "2 0 0:2 {} /cg/all\\040two rw - cgroup2 none rw,nsdelegate\n"
CPU = frozenset({"cpu", "cpuacct"})


@pytest.mark.parametrize(
    ("memberships", "mounts", "places"),
    [
        ("0::/a/b:c\n", V2_MOUNT.format("/"), [Place("/cg/all two/a/b:c", 2)]),
        ("0::/../a\n", V2_MOUNT.format("/"), []),
        ("0::/\n", V2_MOUNT.format("/../.."), []),
        ("1:cpu,cpuacct:/box/a\n", V1_MOUNT.format("/box"), [Place("/cg/cpu/a", 1, CPU)]),
        ("1:cpu,cpuacct:/boxes\n", V1_MOUNT.format("/box"), []),
        (
            "2:pids:/\n1:cpu,cpuacct:/\n0::/\n",
            V2_MOUNT.format("/") + V1_MOUNT.format("/"),
            [Place("/cg/cpu", 1, CPU), Place("/cg/all two", 2)],
        ),
    ],
)
def test_cgroups_are_found_under_their_mounts(memberships, mounts, places):
    assert locate(memberships, mounts) == places


@pytest.mark.parametrize(
    ("own", "has_systemd", "delegated", "advice"),
    [
        ([], False, False, "No cgroup file system"),
        ([Place("/cg", 1, CPU)], True, False, "unified_cgroup_hierarchy"),
        ([Place("/cg", 2)], True, True, "Delegate=cpu memory pids"),
        ([Place("/cg", 2)], True, False, "enable-linger"),
        ([Place("/cg", 2)], False, True, "subtree_control"),
        ([Place("/cg", 2)], False, False, "In a container"),
    ],
)
def test_the_remedy_fits_the_host(monkeypatch, own, has_systemd, delegated, advice):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(root, "runs_here", lambda: has_systemd)
    monkeypatch.setattr(root, "shares_our_pids", lambda: True)
    assert advice in explain({"cpu"}, own, delegated=delegated)
