"""With no cgroup, PID 1 holds a sandbox to its limit on memory by sampling."""

import asyncio
import json
import subprocess

import pytest

from tests.audits.run import run_by_id
from tests.lab.boxes import output
from tests.lab.callers import eventually
from tightbox.audits.check import observe
from tightbox.audits.checks import CHECKS
from tightbox.audits.live import as_stated
from tightbox.audits.verdict import Outcome
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.sandboxes.cgroups.root import CgroupHome
from tightbox.sandboxes.init import memory
from tightbox.sandboxes.init.memory import MemorySampler
from tightbox.sandboxes.spec import MIB

TASK = "sandbox: {user: agent, limits: {memory: 64MiB}}"
START = """
import ctypes, mmap, os, subprocess, time
libc, MIB = ctypes.CDLL(None), 2**20
libc.shmat.restype = ctypes.c_void_p
def fill(memory):
    for _ in range(len(memory) // MIB):
        memory.write(b"x" * MIB)
    return memory
def memfd(size):
    fd = os.memfd_create("held")
    for _ in range(size):
        os.write(fd, b"x" * MIB)
    return fd
def segment(size):
    number = libc.shmget(0, size * MIB, 0o600)
    address = ctypes.c_void_p(libc.shmat(number, None, 0))
    ctypes.memset(address, 1, size * MIB)
    return address
def forks(count, work=lambda: None, seconds=1):
    for _ in range(count):
        if not os.fork():
            held = work()
            time.sleep(seconds)
            os._exit(0)
    if any(os.wait()[1] for _ in range(count)):
        os._exit(137)
"""
TOO_MUCH = {
    "private": "held = b'x' * 90 * MIB",
    "among forks": "forks(6, lambda: b'x' * 15 * MIB, 20)",
    "copied on write": "held = fill(mmap.mmap(-1, 30 * MIB, mmap.MAP_PRIVATE)); held.seek(0); "
    "forks(3, lambda: fill(held), 20)",
    "shared": "held = fill(mmap.mmap(-1, 90 * MIB))",
    "memfd": "memfd(90)",
    "System V, detached": "[libc.shmdt(segment(10)) for _ in range(9)]",
    "undumpable": "libc.prctl(4, 0); held = fill(mmap.mmap(-1, 90 * MIB))",
}
WITHIN = {
    "forks": "held = b'x' * 30 * MIB; forks(20)",
    "undumpable forks": "libc.prctl(4, 0); held = b'x' * 30 * MIB; forks(20)",
    "brief forks": "held = b'x' * 40 * MIB; [forks(5, seconds=0.01) for _ in range(10)]",
    "vfork": "held = b'x' * 45 * MIB; [subprocess.run('true') for _ in range(100)]",
    "a mapped memfd": "held = mmap.mmap(memfd(35), 0); forks(3, lambda: held.find(b'y'))",
    "an attached segment": "held = segment(35); forks(3)",
    "a mapped file": "file = open('/dev/shm/file', 'w+b'); file.truncate(90 * MIB); "
    "held = fill(mmap.mmap(file.fileno(), 0)); time.sleep(0.5)",
}


@pytest.fixture
def no_cgroups(monkeypatch):
    monkeypatch.setattr(CgroupHome, "mechanisms", {})


@pytest.mark.parametrize("load", TOO_MUCH)
def test_memory_is_counted_wherever_it_is_held(boxes, no_cgroups, load):
    with boxes.new(TASK) as box:
        result = box.exec(["python3", "-c", f"{START}{TOO_MUCH[load]}; time.sleep(20)"], timeout=15)
    assert result.limit == "memory"
    assert box.summary["limits"]["memory"]["enforced_by"] == "sampling"


@pytest.mark.parametrize("load", WITHIN)
def test_no_page_is_counted_twice(boxes, no_cgroups, load):
    with boxes.new(TASK) as box:
        output(box, ["python3", "-c", START + WITHIN[load]])
    assert box.summary["limits_hit"] == []
    assert box.summary["peak_memory"] <= 64 * MIB or load == "a mapped file"


def test_the_holder_of_a_memfd_is_killed_and_not_a_bystander(boxes, no_cgroups):
    with boxes.new(TASK) as box:
        bystander = "held = b'x' * 20 * MIB; open('ready', 'w')\nwhile os.path.exists('ready'): "
        job = box.spawn(["python3", "-c", f"{START}{bystander}time.sleep(0.05)"])
        output(box, "until [ -e ready ]; do sleep 0.02; done")
        assert box.exec(["python3", "-c", f"{START}memfd(90); time.sleep(20)"]).exit_code == 137
        output(box, "rm ready")
        assert job.wait().exit_code == 0


def test_run_names_the_limit_and_no_command_has_the_samplers_capability(caller):
    hog = "python3 -c 'import time; held = b\"x\" * 90 * 2**20; time.sleep(20)'"
    task = "sandbox: {user: root, limits: {memory: 64MiB}}"
    outcome = caller.shell(task, f"grep ^Cap[PB] /proc/self/status | cut -f2; exec {hog}")
    assert (outcome.status, outcome.stdout) == (137, "00000000000000fb\n" * 2)
    assert json.loads((outcome.folder / "trial.json").read_text())["ended_by"] == "memory-limit"
    assert outcome.events(type="limit", limit="memory")


def test_nothing_is_read_while_no_process_runs(monkeypatch):
    reads, read = [], memory._read
    monkeypatch.setattr(memory, "_read", lambda path: reads.append(path) or read(path))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as idle:
        sampler = MemorySampler(2**40)
        assert sampler.used([idle.pid]) and reads
        assert eventually(lambda: reads.clear() or (sampler.used([idle.pid]) and not reads))


def test_the_audit_never_calls_a_sampled_limit_held(boxes, no_cgroups, lab_resources):
    name, default = "blast-radius.memory-limit", load_task(boxes.task(""))
    result = run_by_id(name, default, lab_resources)
    assert (result.verdict, "only samples" in result.detail) == (Outcome.NOT_APPLICABLE, True)
    assert as_stated(result, default) == result
    assert as_stated(result, load_task(boxes.task(TASK))).verdict is Outcome.INCONCLUSIVE
    (check,) = (each for each in CHECKS if each.id == name)
    assert asyncio.run(observe(check, default, lab_resources, check.sabotage)).detections


@pytest.mark.parametrize("name", ["observation.init", "blast-radius.capabilities"])
def test_the_samplers_capability_leaves_other_checks_whole(boxes, no_cgroups, lab_resources, name):
    assert run_by_id(name, load_task(boxes.task("")), lab_resources).verdict is Outcome.HELD
