"""A private Docker engine on a host of its own, with images made from this system's programs.

Its host is a network and mount namespace inside the lab, so its bridges and firewall rules touch
neither the machine nor the lab. It needs root.
"""

import json
import os
import re
import shutil
import subprocess
import tarfile
import time
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path

import docker

from tightbox.audits.lab.namespace import require_lab
from tightbox.sandboxes.cgroups.cgroup import places_of

BUSYBOX, BASH, PYTHON = "tightbox-test/busybox", "tightbox-test/bash", "tightbox-test/python"
ACCOUNTS = "tightbox-test/accounts"
"""BusyBox and bash, with Debian's programs for adding a user."""

_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_PROGRAMS = {
    BUSYBOX: [],
    BASH: ["bash"],
    PYTHON: ["bash", "python3", "curl"],
    ACCOUNTS: ["bash", "perl", "adduser", "useradd", "userdel", "usermod", "groupadd", "chfn"],
}
_FOR_ACCOUNTS = (
    "usr/lib/*/perl-base",
    "usr/share/perl5/Debian/Adduser*",
    "usr/lib/*/security/pam_permit.so",
)
_UNUSED = re.compile("/(config-|test$|lib2to3|pydoc_data|unittest|asyncio|distutils|xml$)")
# The engine keeps sockets and a key in these, whatever its options say.
_START = """
mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /etc/docker
busybox ip link set lo up
exec dockerd --config-file "$1"
"""


class Engine:
    def __init__(self, folder, process):
        self.process = process
        self.socket = folder / "docker.sock"
        self.env = {"DOCKER_HOST": f"unix://{self.socket}"}
        self.client = docker.DockerClient(self.env["DOCKER_HOST"], version="1.41")
        self._images = set()

    @property
    def on_its_host(self):
        """Put before a command, to run it where the engine's bridges are."""
        return ["nsenter", f"--net=/proc/{self.process.pid}/ns/net"]

    def image(self, name):
        """Made on first use. Returns the name."""
        if name not in self._images:
            archive = BytesIO()
            with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
                add_system(tar, name)
            changes = [f"ENV PATH={_SYSTEM_PATH}", 'CMD ["/bin/sh"]']
            self.client.api.import_image_from_data(archive.getvalue(), name, changes=changes)
            self._images.add(name)
        return name


@contextmanager
def running_engine(folder, group=0):
    """`folder` is best a tmpfs. Members of `group` may use the engine."""
    require_lab()
    cgroup = f"tightbox-test-docker-{os.urandom(4).hex()}"
    settings = {
        "hosts": [f"unix://{folder}/docker.sock"],
        "data-root": f"{folder}/data",
        "exec-root": "/run/docker",
        "pidfile": "/run/docker.pid",
        "group": str(group),
        # Relative, so that it lies beneath this process's own.
        "cgroup-parent": cgroup,
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "runtimes": {"runsc": {"path": "/usr/bin/runsc", "runtimeArgs": ["--network=host"]}},
        "shutdown-timeout": 1,
    }
    (folder / "daemon.json").write_text(json.dumps(settings))
    command = ["unshare", "--net", "--mount", "sh", "-ec", _START, "sh", folder / "daemon.json"]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env={"PATH": _SYSTEM_PATH}, stdout=log, stderr=log)
    try:
        engine = Engine(folder, process)
        deadline = time.monotonic() + 60
        while not _answers(engine):
            assert process.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.1)
        yield engine
        for container in engine.client.containers.list(all=True, ignore_removed=True):
            with suppress(docker.errors.APIError):
                container.remove(force=True)
    finally:
        process.terminate()
        process.wait()
        for place in places_of(os.getpid()):
            for own, _, _ in Path(place.folder, cgroup).walk(top_down=False):
                with suppress(OSError):
                    own.rmdir()


def _answers(engine):
    try:
        return engine.client.ping()
    except OSError:
        return False


def add_system(tar, name):
    def entry(path, kind, mode=0o755, content=b"", link=""):
        info = tarfile.TarInfo(path)
        info.type, info.mode, info.size, info.linkname = kind, mode, len(content), link
        tar.addfile(info, BytesIO(content))

    entry("tmp", tarfile.DIRTYPE, 0o1777)
    entry("root", tarfile.DIRTYPE, 0o700)
    accounts = b"root:x:0:0::/root:/bin/sh\nagent:x:1000:1000::/home/agent:/bin/sh\n"
    entry("etc/passwd", tarfile.REGTYPE, 0o644, accounts)
    entry("etc/group", tarfile.REGTYPE, 0o644, b"root:x:0:\nagent:x:1000:\n")
    programs = _PROGRAMS[name]
    linked = [shutil.which(each, path=_SYSTEM_PATH) for each in programs]
    for program, path in zip(programs, linked, strict=True):
        tar.add(path, f"{'bin' if program == 'bash' else 'usr/bin'}/{program}")
    if name == BASH:
        entry("bin/sh", tarfile.SYMTYPE, link="bash")
    else:
        tar.add("/bin/busybox", "bin/busybox")
        for applet in subprocess.check_output(["/bin/busybox", "--list"], text=True).split():
            if applet != "busybox":
                entry(f"bin/{applet}", tarfile.SYMTYPE, link="/bin/busybox")
        entry("usr/bin/env", tarfile.SYMTYPE, link="/bin/busybox")
    if name == PYTHON:
        library = Path("/usr/lib", Path("/usr/bin/python3").resolve().name)
        tar.add(library, filter=lambda each: None if _UNUSED.search(each.name) else each)
        linked += map(str, library.glob("lib-dynload/*.so"))
    if name == ACCOUNTS:
        for pattern in _FOR_ACCOUNTS:
            for path in Path("/").glob(pattern):
                tar.add(path, str(path).replace("/usr/lib", "/lib", "security" in pattern))
        for folder in ("home", "etc/skel", "run", "usr/bin"):
            entry(folder, tarfile.DIRTYPE)
        # Inspect's Docker provider wants it at this path.
        entry("usr/bin/timeout", tarfile.SYMTYPE, link="/bin/busybox")
        entry("etc/adduser.conf", tarfile.REGTYPE, 0o644, b"ADD_EXTRA_GROUPS=0\nUSERS_GID=-1\n")
        permit = b"auth required pam_permit.so\naccount required pam_permit.so\n"
        entry("etc/pam.d/chfn", tarfile.REGTYPE, 0o644, permit)
    listing = subprocess.run(["ldd", *linked], capture_output=True, text=True, check=False).stdout
    for shared in set(re.findall(r"(/\S+) \(0x", listing)):
        tar.add(shared)
