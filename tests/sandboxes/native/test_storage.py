"""Storage on disk: a volume for root, and a measured folder for everyone else."""

import json
import os
import signal
import tempfile
from pathlib import Path

import pytest

from tests.audits.run import run_by_id
from tests.lab.boxes import AS_ROOT, changes, events, output
from tests.lab.callers import eventually
from tests.lab.images import write_layout
from tightbox import SandboxError
from tightbox.audits.live import as_stated
from tightbox.audits.reference import reference_for
from tightbox.netpolicy.task import Limits, SandboxConfig
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.sandboxes.spec import GIB, MIB, shared_storage, wants_disk
from tightbox.sandboxes.storage import place, volume
from tightbox.sandboxes.storage.volume import make_volume
from tightbox.sandboxes.trial.gather import gather_baseline
from tightbox.system.descent import remove_beneath, sizes_beneath
from tightbox.system.ipc import close_all

SMALL = "sandbox: {storage: disk, limits: {disk: 16MiB, memory: 64MiB}}"
# Each writer is bounded, and slow enough that a stalled PID 1 still comes in time.
WRITER = """
import os, time
def filled(name):
    file = os.open(name, os.O_RDWR | os.O_CREAT)
    os.write(file, bytes(2**20))
    return file
def named(n): os.close(filled(f"/tmp/{n}"))
def opened(n): filled("x"); os.unlink("x")
def closed_folder(n): os.mkdir(f"d{n}"); os.close(filled(f"d{n}/x")); os.chmod(f"d{n}", 0)
def deep(n):
    for _ in range(8): os.mkdir("d" * 200); os.chdir("d" * 200)
    os.close(filled("x"))
def many(n):
    for each in range(100): os.symlink("x", f"{n}-{each}")
for n in range(200):
    %s(n); time.sleep(0.002 if n < 40 else 0.05)
"""
# It holds deleted files whose sizes cannot be read, and ends if it is ever stopped and continued.
BYSTANDER = """
import ctypes, os, signal, socket, tempfile, time
signal.signal(signal.SIGCONT, lambda *_: os._exit(1))
pair = socket.socketpair()
with tempfile.NamedTemporaryFile() as file:
    ctypes.CDLL(None).mmap(None, 4096, 3, 1, file.fileno(), 0)
    socket.send_fds(pair[0], [b"x"], [file.fileno()])
while not os.path.exists("stop"):
    open("file", "w").close(); time.sleep(0.005)
"""


@pytest.fixture(params=["volume", "measuring"] if AS_ROOT else ["measuring"])
def mechanism(request, monkeypatch):
    if request.param == "measuring":
        monkeypatch.setattr(place, "can_make_volumes", lambda: False)
    return request.param


@pytest.fixture
def measured(monkeypatch):
    monkeypatch.setattr(place, "can_make_volumes", lambda: False)


def stages(person=None):
    folder = Path(person.env["TIGHTBOX_STORAGE"]) if person else place.stages_folder().parent
    return list(folder.glob("tightbox-*/*"))


@pytest.mark.parametrize(
    ("config", "on_disk", "shared"),
    [
        (SandboxConfig(), False, None),
        (SandboxConfig(limits=Limits(disk=4 * GIB)), False, None),
        (SandboxConfig(limits=Limits(disk=5 * GIB)), True, "disk"),
        (SandboxConfig(limits=Limits(disk=5 * GIB), storage="memory"), False, "memory"),
        (SandboxConfig(image="a"), True, None),
        (SandboxConfig(build=Path("a")), True, None),
        (SandboxConfig(image="a", storage="memory"), False, "memory"),
    ],
)
def test_the_default_storage(config, on_disk, shared):
    assert (wants_disk(config), shared_storage(config)) == (on_disk, shared)


def test_a_tree_of_any_depth_is_measured_and_removed(tmp_path):
    top = folder = os.open(tmp_path, os.O_RDONLY)
    (tmp_path / "kept").write_bytes(bytes(MIB))
    os.link(tmp_path / "kept", tmp_path / "again")
    os.symlink("/usr", tmp_path / "link")
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(GIB)
    assert MIB <= sum(sizes_beneath(top)) < 1.1 * MIB
    for _ in range(1200):
        os.mkdir("deeper", dir_fd=folder)
        above, folder = folder, os.open("deeper", os.O_RDONLY, dir_fd=folder)
        if above != top:
            os.close(above)
    assert len(list(sizes_beneath(top))) == 1204
    os.fchmod(folder, 0)
    remove_beneath(top)
    assert os.listdir(top) == []
    os.close(folder)
    os.close(top)


@pytest.mark.parametrize("size", [MIB, GIB, 32 * GIB])
def test_a_volume_has_all_the_room_that_was_asked_for(scratch, size):
    assert place.can_make_volumes() == AS_ROOT
    if not AS_ROOT:
        return
    handles = make_volume(scratch, size, 5000)
    made, host = os.fstatvfs(handles[0]), os.statvfs(scratch)
    close_all(handles)
    assert made.f_bavail * made.f_frsize >= min(size, host.f_bavail * host.f_frsize)
    assert made.f_ffree > 4900


def test_a_loop_device_gets_the_node_that_a_container_lacks(scratch, monkeypatch):
    monkeypatch.setattr(volume, "_NODES", scratch)
    if AS_ROOT:
        close_all(make_volume(scratch, MIB, 100))
    assert any(each.is_block_device() for each in scratch.glob("loop*")) == AS_ROOT


def test_files_on_disk_are_no_memory_and_show_nothing_of_the_host(boxes, mechanism):
    boxes.write("fixture/folder/file", "old")
    task = "sandbox: {storage: disk, workspace: fixture, limits: {memory: 32MiB}}"
    grader = "grader: {run: 'mv folder moved && test $(stat -c %s big) = 67108864 && echo 1'}"
    with boxes.new(task, grader) as box:
        output(box, "head -c 64M /dev/zero > big; cat big > /dev/null; truncate -s 1T /tmp/holes")
        output(box, "mkdir /tmp/a; mv /tmp/a /tmp/b; rm -r /tmp/b /tmp/holes folder/file")
        assert place.stages_folder().name not in output(box, "cat /proc/self/mountinfo")
        assert changes(box) == {"/workspace/big": "added", "/workspace/folder/file": "removed"}
        assert box.exec("head -c 40M /dev/zero > /dev/shm/big").exit_code
        assert box.exec(["python3", "-c", "import time; a = b'x' * 2**24; time.sleep(9)"]).limit
    assert box.summary["limits"]["disk"] == {
        "value": 32 * GIB,
        "stated": False,
        "enforced_by": mechanism,
    }
    assert (box.summary["limits_hit"], box.summary["grader"]["score"]) == (["memory"], 1)
    assert eventually(lambda: not stages())


def test_a_writer_stops_at_the_limit_and_the_sandbox_goes_on(boxes, mechanism):
    with boxes.new(SMALL) as box:
        service = box.spawn("while sleep 0.05; do echo line >> log; done")
        assert box.exec("head -c 14M /dev/zero > fits; ln fits twice").limit is None
        assert box.exec("fallocate -l 1G big").limit == "disk"
        output(box, "rm big fits twice; fallocate -l 8M fits; rm fits")
        result = box.exec(["python3", "-c", WRITER % "named"])
        assert (result.limit, bool(result.exit_code)) == ("disk", True)
        assert 14 <= int(output(box, "du -sm /tmp").split()[0]) < 80
        assert box.exec("rm /tmp/*; head -c 8M /dev/zero > again").exit_code == 0
        output(box, "rm log; until [ -e log ]; do sleep 0.01; done", timeout=15)
        service.kill()
    assert box.summary["limits_hit"] == ["disk"]


@pytest.mark.parametrize("way", ["opened", "closed_folder", "deep", "many"])
def test_measuring_finds_what_is_hidden(boxes, measured, way):
    with boxes.new(SMALL) as box:
        result = box.exec(["python3", "-c", WRITER % way])
        assert (result.exit_code, result.limit) == (137, "disk"), result.stderr
    assert eventually(lambda: not stages())


def test_a_writer_that_has_detached_is_stopped(boxes, measured):
    with boxes.new(SMALL) as box:
        box.write_file("writer.py", WRITER % "named")
        output(box, "setsid python3 writer.py > /dev/null 2>&1 &")
        assert eventually(lambda: events(box, type="limit", limit="disk"))
        assert eventually(lambda: box.exec("grep -qs 'write[r].py' /proc/*/cmdline").exit_code)
        assert int(output(box, "ls /tmp | wc -l")) < 200


def test_a_neighbours_writes_are_not_charged_and_stop_nobody(boxes, measured, scratch):
    with boxes.new(SMALL) as box, tempfile.TemporaryFile(dir=scratch) as neighbour:
        working = box.spawn(["python3", "-c", BYSTANDER])
        output(box, "until [ -e file ]; do sleep 0.01; done")
        for _ in range(4):
            os.posix_fallocate(neighbour.fileno(), neighbour.seek(0, 2), 32 * MIB)
            output(box, "true")
        box.write_file("stop", "")
        assert working.wait().exit_code == 0
    assert box.summary["limits_hit"] == []


def test_under_a_ceiling_the_kernel_holds_the_limit(boxes, mechanism):
    ceiling = boxes.write("ceiling.yaml", "version: 1\nsandbox: {limits: {disk: 8GiB}}")
    task = "sandbox: {limits: {disk: 5GiB}}", "grader: {run: echo 1, limits: {disk: 1GiB}}"
    with boxes.new(*task, policy=ceiling) as box:
        pass
    assert box.summary["grader"]["score"] == 1
    expected = "volume" if mechanism == "volume" else "tmpfs"
    assert box.summary["limits"]["disk"]["enforced_by"] == expected
    if mechanism == "measuring":
        with pytest.raises(SandboxError, match='Remove "storage: disk"'):
            boxes.new(SMALL, policy=ceiling).open()


def test_an_ordinary_users_image_stops_at_its_limit_and_is_graded(caller):
    task = f"""
    sandbox: {{image: '{write_layout(caller.folder / "image")}', limits: {{disk: 8MiB}}}}
    grader: {{run: 'test -s 1 && echo 1'}}
    """
    script = "for n in $(seq 200); do head -c 1048576 /dev/zero > $n || exit; sleep 0.02; done"
    outcome = caller.run(task, "sh", "-c", script)
    summary = json.loads((outcome.folder / "trial.json").read_text())
    assert (summary["ended_by"], summary["grader"]["score"]) == ("disk-limit", 1), outcome.stderr
    assert summary["limits"]["disk"]["enforced_by"] == ("measuring" if caller.uid else "volume")


def test_a_killed_callers_files_are_reclaimed(subordinate):
    script = "mkdir d; touch d/f; chown -R 7:7 d; chmod 0 d; echo ready; sleep 60"
    with subordinate.start("sandbox: {storage: disk}", "sh", "-c", script) as running:
        assert running.stdout.readline() == "ready\n"
        (stage,) = stages(subordinate)
        assert stage.parent.stat().st_mode & 0o777 == 0o700
        running.send_signal(signal.SIGKILL)
    assert eventually(lambda: not stages(subordinate))
    # As after a power cut.
    (stage / "closed").mkdir(parents=True)
    os.chown(stage, subordinate.uid, subordinate.uid)
    os.chown(stage / "closed", 700007, 800007)
    assert subordinate.run("", "true").status == 0
    assert eventually(lambda: not stages(subordinate))


def test_with_no_disk_an_image_falls_back_and_a_demand_is_refused(boxes, scratch, monkeypatch):
    monkeypatch.setenv(place.VARIABLE, str(scratch / "cache"))
    with pytest.raises(SandboxError, match=r"in memory.*Set TIGHTBOX_STORAGE"):
        boxes.new(SMALL).open()
    with boxes.new(f"sandbox: {{image: '{write_layout(boxes.folder / 'image')}'}}") as box:
        pass
    assert box.summary["limits"]["disk"]["enforced_by"] == "tmpfs"


def test_the_audit_tries_the_storage_that_the_task_uses(boxes, mechanism, lab_resources):
    task = load_task(boxes.task(f"sandbox: {{image: '{write_layout(boxes.folder / 'image')}'}}"))
    baseline = gather_baseline(task, None)
    reference = reference_for(task, baseline)
    baseline.release()
    assert reference.sandbox.storage == "disk"
    result = run_by_id("blast-radius.disk-limit", reference, lab_resources)
    verdicts = [as_stated(result, each).verdict for each in (task, load_task(boxes.task(SMALL)))]
    if mechanism == "volume":
        assert verdicts == ["held", "held"]
    else:
        assert verdicts == ["not-applicable", "inconclusive"]
        assert "only measures" in result.detail


def test_a_build_is_on_disk_and_shows_nothing_of_the_host(caller):
    image = write_layout(caller.folder / "image")
    caller.mkdir("context")
    caller.write("context/Dockerfile", f"FROM {image}\nRUN cat /proc/self/mountinfo > /mounts\n")
    outcome = caller.run("sandbox: {build: context}", "cat", "/mounts")
    assert "volatile" in outcome.stdout, outcome.stderr
    assert "stage-" not in outcome.stdout


def test_setup_follows_a_large_limit_onto_the_disk(boxes):
    setup = "setup: {run: ['cat /proc/self/mountinfo > /tmp/mounts']}"
    with boxes.new("sandbox: {limits: {disk: 5GiB}}", setup) as box:
        assert "volatile" in output(box, "cat /tmp/mounts")
