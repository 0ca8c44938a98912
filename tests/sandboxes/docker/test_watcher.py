"""The parts of the holder's watch that need no engine."""

import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from tightbox.sandboxes.docker import disk_limit
from tightbox.sandboxes.docker.disk_usage import root_overlay
from tightbox.sandboxes.native.seccomp import watchers_filter
from tightbox.sandboxes.spec import GIB

TRIES = """
import os, socket, sys
from tightbox.system import syscalls

syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
if program := sys.stdin.buffer.read():
    syscalls.load_seccomp_filter(program)
tries = {
    "read": lambda: os.open("file", os.O_RDONLY),
    "write": lambda: os.open("file", os.O_WRONLY),
    "truncate": lambda: os.open("file", os.O_RDONLY | os.O_TRUNC),
    "chmod": lambda: os.chmod("file", 0o600),
    "socket": lambda: socket.socket(socket.AF_UNIX),
    "fork": lambda: os.fork() or os._exit(0),
}
worked = 0
for bit, attempt in enumerate(tries.values()):
    try:
        attempt()
        worked |= 1 << bit
    except OSError:
        pass
os._exit(worked)
"""


@pytest.mark.parametrize(("is_filtered", "worked"), [(True, 0b1), (False, 0b111111)])
def test_the_watcher_can_only_read(tmp_path, is_filtered, worked):
    (tmp_path / "file").touch()
    given = watchers_filter() * is_filtered
    done = subprocess.run([sys.executable, "-c", TRIES], input=given, cwd=tmp_path, check=False)
    assert done.returncode == worked


@pytest.mark.parametrize("upper", ["/data/overlay2/abc/diff", "abc/diff"])
def test_the_upper_folder_is_found_for_an_image_with_many_layers(upper):
    point = "/data/overlay2/abc/merged"
    table = f"9 1 0:50 / {point} rw - overlay overlay rw,lowerdir=l/A,upperdir={upper},workdir=w"
    assert root_overlay(table, ["abc"]) == (point, "/data/overlay2/abc/diff")


@pytest.mark.parametrize(
    ("lost", "spare", "is_killed"), [(6 * GIB, GIB, True), (GIB, 0, True), (GIB, GIB, False)]
)
def test_a_slow_count_is_no_cover_for_filling_the_disk(monkeypatch, lost, spare, is_killed):
    monkeypatch.setattr(disk_limit, "_SLOW_COUNT", 0.001)
    looks, kills = [], []

    def free():
        looks.append(None)
        return 9 * GIB - lost * (len(looks) > 1)

    def count():
        deadline = time.monotonic() + 30
        while len(looks) < 2:
            assert time.monotonic() < deadline

    meter = SimpleNamespace(free=free, spare=lambda: spare, count=count)
    handler = signal.getsignal(signal.SIGPROF)
    try:
        disk_limit.guarded_count(meter, 5 * GIB, lambda: kills.append(None))
    finally:
        signal.signal(signal.SIGPROF, handler)
    assert bool(kills) == is_killed
