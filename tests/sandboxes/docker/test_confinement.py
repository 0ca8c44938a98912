"""The limit on disk and a caller's rights in mounts, against a real engine."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab.boxes import output
from tests.lab.callers import eventually
from tests.lab.docker import BUSYBOX
from tests.sandboxes.docker.test_docker import containers, on_docker
from tightbox import SandboxError
from tightbox.sandboxes.docker.runtime_bundle import PYTHON

pytestmark = pytest.mark.usefixtures("docker_host")

RUNTIMES = pytest.mark.parametrize("runtime", ["runc", "runsc"])
SMALL = {"disk": "8MiB"}
# Slow enough for a watcher that stalls, and bounded.
KEEP_WRITING = "for n in $(seq 400); do head -c 262144 /dev/zero || exit 7; sleep 0.02; done"


@RUNTIMES
def test_writes_fail_at_the_limit_on_disk_until_room_is_made(boxes, engine, runtime):
    with boxes.new(on_docker(engine.image(BUSYBOX), runtime=runtime, limits=SMALL)) as box:
        assert box.exec("fallocate -l 4194304 fits && rm fits").limit is None
        assert "No space left" in box.exec("fallocate -l 1073741824 big").stderr
        for opening in ("exec > /tmp/big", "exec > gone; rm gone", "exec >> /etc/hosts"):
            result = box.exec(f"{opening}; head -c 7340032 /dev/zero; {KEEP_WRITING}")
            assert (result.exit_code, result.limit) == (7, "disk"), opening
            output(box, "rm -f /tmp/big; : > /etc/hosts")
            assert box.exec("head -c 4194304 /dev/zero > small && rm small").exit_code == 0
    assert box.summary["complete"]
    assert box.summary["limits"]["disk"]["enforced_by"] == "watcher"


HIDER = """
import os, socket, time
ours, theirs = socket.socketpair()
for _ in range(400):
    fd = os.open("/tmp/hidden", os.O_RDWR | os.O_CREAT)
    os.unlink("/tmp/hidden")
    os.write(fd, bytes(2 << 20))
    os.write(fd, b"x")
    socket.send_fds(ours, [b"x"], [fd])
    os.close(fd)
    time.sleep(0.05)
"""
MAPPER = """
import ctypes, os, time
libc = ctypes.CDLL(None)
for _ in range(400):
    fd = os.open("/tmp/hidden", os.O_RDWR | os.O_CREAT)
    os.unlink("/tmp/hidden")
    os.write(fd, bytes(2 << 20))
    os.write(fd, b"x")
    libc.mmap(None, ctypes.c_size_t(4096), 1, 1, fd, ctypes.c_long(0))
    os.close(fd)
    time.sleep(0.05)
"""
LANDLOCK = """
import ctypes, errno
libc = ctypes.CDLL(None, use_errno=True)
print(libc.syscall(444, None, 0, 1), errno.errorcode[ctypes.get_errno()])
"""
DEFIER = """
import os, resource, time
fd = os.open("big", os.O_WRONLY | os.O_CREAT)
for _ in range(80):
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    try:
        os.write(fd, bytes(8 << 20))
    except OSError:
        pass
    time.sleep(0.02)
time.sleep(20)
"""


@pytest.mark.parametrize("script", [HIDER, DEFIER], ids=["hider", "defier"])
def test_a_workload_can_neither_hide_its_files_nor_lift_the_limit(boxes, engine, script):
    # PID 1's own, since an image with Python takes seconds to read.
    python = [*PYTHON, "-I", "-S", "-B", "-c"]
    with boxes.new(on_docker(engine.image(BUSYBOX), limits=SMALL)) as box:
        assert box.exec([*python, LANDLOCK]).stdout == "-1 ENOSYS\n"
        hidden = box.exec([*python, MAPPER])
        assert (hidden.limit, "File too large" in hidden.stderr) == ("disk", True)
        with pytest.raises(SandboxError, match="ended unexpectedly"):
            box.exec([*python, script])
    assert not box.summary["complete"]


def test_the_holder_is_confined_and_unseen_and_no_trial_outlives_it(boxes, engine):
    before = containers(engine)
    with boxes.new(on_docker(engine.image(BUSYBOX))) as box:
        found = [*map(engine.client.api.inspect_container, containers(engine) - before)]
        (holder,) = (e["State"]["Pid"] for e in found if e["HostConfig"]["PidMode"] == "host")
        status = Path(f"/proc/{holder}/status").read_text()
        assert "Seccomp:\t2" in status
        assert "CapPrm:\t00000000002800e2" in status
        assert "docker.holder" not in output(box, "ps; cat /proc/net/unix")
        job = box.spawn("sleep 100")
        os.kill(holder, signal.SIGKILL)
        with pytest.raises(SandboxError):
            job.wait()
    assert not box.summary["complete"]
    assert containers(engine) == before


def test_one_service_stays_on_docker_for_a_caller_with_one_id(member):
    """Natively its agent would own the files that the image keeps for root."""
    member.write("compose.yaml", f"services: {{default: {{image: {BUSYBOX}, user: agent}}}}")
    program = """
        with Sandbox(load_compose("compose.yaml")) as box:
            print(box.exec("ls /root").exit_code, box.task.sandbox.backend)
    """
    assert member.python(program) == "1 docker\n"


@RUNTIMES
def test_a_mount_gives_root_inside_only_the_callers_rights(member, engine, runtime):
    shared = member.mkdir("shared")
    member.write("shared/own", "own\n").chmod(0o600)
    (shared / "closed").mkdir(0o700)
    for name, mode in (("closed/file", 0o644), ("secret", 0o640), ("public", 0o644)):
        (shared / name).write_text(f"{name}\n")
        (shared / name).chmod(mode)
    script = (
        "cd /shared; touch made; until [ -e later ]; do sleep 0.05; done; "
        "chown 0:0 secret closed later; ln -s /shared/public /link; chown 0:0 /link; "
        "su agent -c 'chown 0:0 secret'; chmod 666 secret public; echo changed >> public; "
        "touch /tmp/a; chown agent:agent /tmp/a; chown -h agent /link; stat -c %U /tmp/a /link; "
        "cat own public secret closed/file later /read/secret /read/later"
    )

    def add_later():
        assert eventually((shared / "made").exists, 60)
        (shared / "draft").touch(0o600)
        (shared / "draft").write_text("later\n")
        (shared / "draft").rename(shared / "later")

    mounts = [
        {"source": "shared", "target": "/shared", "writable": True},
        {"source": "shared", "target": "/read"},
    ]
    grader = "grader: {run: 'cd /shared; cat own made && ! grep . secret', score: exit-code}"
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(add_later)
        outcome = member.run(on_docker(runtime=runtime, mounts=mounts) + grader, "sh", "-c", script)
    # gVisor has no listener, by which PID 1 changes the owners of the container's own files.
    owners = "agent\n" * 2 if runtime == "runc" else "root\n" * 2
    assert outcome.stdout == f"{owners}own\npublic\n", outcome.stderr
    adding.result()
    assert json.loads((outcome.folder / "trial.json").read_text())["score"] == 1
    assert (shared / "made").stat().st_uid == member.uid
    for name, mode in (("secret", 0o640), ("public", 0o644), ("later", 0o600)):
        assert ((shared / name).stat().st_uid, (shared / name).stat().st_mode & 0o777) == (0, mode)
    assert not any(Path(f"/proc/{engine.process.pid}/root/run/tightbox-mounts").iterdir())
    # The control: a plain bind shows them all.
    plain = {"volumes": [f"{shared}:/a:ro"], "network_mode": "none", "remove": True}
    shown = engine.client.containers.run(BUSYBOX, "cat /a/secret /a/closed/file /a/later", **plain)
    assert shown == b"secret\nclosed/file\nlater\n"


def test_a_mount_does_not_uncover_what_another_hides(member, engine):
    member.mkdir("shared")
    ((covered := member.mkdir("shared/inner")) / "file").touch()
    mounting = ["nsenter", f"--mount=/proc/{engine.process.pid}/ns/mnt"]
    subprocess.run([*mounting, "mount", "-t", "tmpfs", "tmpfs", covered], check=True)
    try:
        outcome = member.run(on_docker(mounts=[{"source": "shared", "target": "/a"}]), "true")
    finally:
        subprocess.run([*mounting, "umount", covered], check=True)
    assert (outcome.status, "covers files that you cannot see" in outcome.stderr) == (125, True)
