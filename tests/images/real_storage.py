"""Trials that write gigabytes, or fill a small disk that stands for the host's."""

import json
import os

import pytest

from tests.lab.boxes import output
from tests.lab.images import write_layout
from tightbox import SandboxError
from tightbox.sandboxes.spec import MIB
from tightbox.sandboxes.storage import place
from tightbox.sandboxes.storage.volume import make_volume
from tightbox.system import syscalls


def test_six_gibibytes_are_written_in_little_memory(caller):
    image = write_layout(caller.folder / "image")
    task = f"sandbox: {{image: '{image}', limits: {{memory: 512MiB}}}}"
    script = "dd if=/dev/zero of=big bs=1M count=6144 2>/dev/null; du -m big; rm big"
    outcome = caller.run(task, "sh", "-c", script)
    assert int(outcome.stdout.split()[0]) >= 6144, outcome.stderr
    summary = json.loads((outcome.folder / "trial.json").read_text())
    assert summary["limits_hit"] == []
    assert summary["peak_memory"] < 64 * MIB


NAMED = "for n in $(seq 300); do head -c 1M /dev/zero > $n || exit; sleep 0.01; done"
# Measuring cannot see these files.
MAPPED = """python3 -c '
import ctypes, os, tempfile, time
open("100", "wb").write(bytes(2**20))
for _ in range(300):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(bytes(2**20)); time.sleep(0.01)
        ctypes.CDLL(None).mmap(None, 4096, 1, 2, file.fileno(), 0)
'"""


@pytest.mark.parametrize(
    ("has_volumes", "script"),
    [(True, NAMED), (False, NAMED), (False, MAPPED)],
    ids=["volume", "measuring", "hidden"],
)
def test_the_hosts_disk_is_not_filled(boxes, monkeypatch, has_volumes, script):
    (disk := boxes.folder / "disk").mkdir()
    volume, image = make_volume(boxes.folder, 600 * MIB, 4096)
    syscalls.move_mount(volume, str(disk))
    monkeypatch.setenv(place.VARIABLE, str(disk))
    monkeypatch.setattr(place, "can_make_volumes", lambda: has_volumes)
    try:
        with open(disk / "other", "wb") as other:
            os.posix_fallocate(other.fileno(), 0, 400 * MIB)
        with boxes.new("sandbox: {storage: disk}") as box:
            assert box.exec(script).limit == "disk"
            assert output(box, "cat 100 | wc -c") == f"{MIB}\n"
            free = os.statvfs(disk)
            assert free.f_bavail * free.f_frsize > 16 * MIB
            with open(disk / "more", "wb") as other:
                os.posix_fallocate(other.fileno(), 0, free.f_bavail * free.f_frsize - 8 * MIB)
            with pytest.raises(SandboxError, match="nearly full"):
                boxes.new("sandbox: {storage: disk}").open()
    finally:
        syscalls.detach_mount(str(disk))
        os.close(volume)
        os.close(image)
