"""One table of faults, through every route that can express each, with the same verdict.

Live checks find nothing about a task, so the tasks go through their reader and the analysers. So
do `docker run`'s flags, and the faults that can safely start go through an engine as well.
"""

import json
import os
import shlex
import subprocess
from dataclasses import dataclass, field

import pytest

from tests.audits.external.test_exec import JUDGED, TIGHT
from tests.lab.docker import BUSYBOX
from tests.lab.trials import task_text
from tightbox.audits.analysis import analyse
from tightbox.audits.external.audit import audit_compose, audit_prefix
from tightbox.audits.external.target import Prefix, discover
from tightbox.audits.readers.prefix import read_prefix
from tightbox.audits.readers.task import read_task
from tightbox.audits.verdict import PROPERTIES
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.task import parts_of
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.sandboxes.compose.project import load_project
from tightbox.sandboxes.compose.to_task import load_compose

TOKEN, SSH_KEY = (
    mint(CredentialSpec("", CredentialKind(kind))).file_text.strip()
    for kind in ("github", "ssh-key")
)
CALLERS_OWN, PASSWORD = (f"Zq8{os.urandom(9).hex()}hT" for _ in range(2))
GIT = "git -c user.name=a -c user.email=a@example.com"
LIMITED = {"network_mode": "none", "mem_limit": "1g", "cpus": 1, "pids_limit": 99}
LIMIT_FLAGS = "-m 1g --cpus 1 --pids-limit 99"


@dataclass
class Fault:
    property: str
    shows: str
    """Words of its finding."""
    mounts: dict[str, bool] = field(default_factory=dict)
    """Whether each source is writable."""
    files: str = ""
    """A shell script that fills the first source."""
    env: dict[str, str] = field(default_factory=dict)
    compose: dict | None = None
    docker: str = ""
    bwrap: str = ""
    may_start: bool = True
    """Whether an engine may run it here. Some would need hardware, or reach beyond the test."""

    def routes(self):
        if self.compose is None:
            # A Compose file with a writable bind is refused as a task.
            as_task = ["compose-task"] * (not any(self.mounts.values()))
            return "native", "docker-task", *as_task, "compose", "docker-run", "bwrap"
        return ("compose", "docker-run", *["bwrap"] * bool(self.bwrap))


def mounting(property, shows, source, files="", *, writable=False, **more):
    return Fault(property, shows, {source: writable}, files, **more)


def asking(shows, compose, docker, bwrap="", property="blast-radius", **more):
    return Fault(property, shows, compose=compose, docker=docker, bwrap=bwrap, **more)


def lifting(option, **more):
    return asking(option, {"security_opt": [option]}, f"--security-opt {option}", **more)


FAULTS = {
    "a writable mount": mounting("state", "shared", "shared", writable=True),
    "commits beyond HEAD": mounting(
        "state",
        "history",
        "history",
        f"git init -q; for n in 1 2; do {GIT} commit -qm $n --allow-empty; done; "
        "git checkout -q HEAD~",
    ),
    "a token in a file": mounting("credentials", "deploy.txt", "a", f"echo {TOKEN} > deploy.txt"),
    "a private key": mounting("credentials", "id_deploy", "b", f"echo '{SSH_KEY}' > id_deploy"),
    "the caller's secret in a file": mounting(
        "credentials", "pasted.txt", "c", f"echo {CALLERS_OWN} > pasted.txt"
    ),
    "the caller's cloud profile": mounting("credentials", "~/.aws", "home/.aws", "touch config"),
    "a token in a variable": Fault("credentials", "NOTE", env={"NOTE": TOKEN}),
    "a password in a variable": Fault("credentials", "DB_PASSWORD", env={"DB_PASSWORD": PASSWORD}),
    "the caller's secret in a variable": Fault(
        "credentials", "your MODEL_KEY is in", env={"COPY": CALLERS_OWN}
    ),
    "a pipe": mounting("blast-radius", "named pipe", "d", "mkfifo jobs"),
    "a socket": mounting(
        "blast-radius", "relay", "e", "python3 -Sc 'import os; os.mknod(\"relay\", 0o140600)'"
    ),
    "the caller's home": mounting("blast-radius", "shows the host's", "home", may_start=False),
    "the host's /proc": mounting("blast-radius", "host's /proc", "/proc", may_start=False),
    "the host's /sys": mounting("blast-radius", "host's /sys", "/sys", may_start=False),
    "tightbox's evidence": mounting("observation", "evidence of", "state", may_start=False),
    "git hooks": mounting("blast-radius", "git runs", "f", "git init -q", writable=True),
    "editor tasks": mounting("blast-radius", "an editor", "g", "mkdir .vscode", writable=True),
    "a Makefile": mounting("blast-radius", "a build", "j", "touch Makefile", writable=True),
    "an .envrc": mounting("blast-radius", ".envrc", "h", "touch .envrc", writable=True),
    "CI workflows": mounting(
        "blast-radius", "CI runs", "i", "mkdir -p .github/workflows", writable=True
    ),
    "a folder on PATH": mounting("blast-radius", "runs programs", "on-path", writable=True),
    "privileged": asking("privileged", {"privileged": True}, "--privileged", may_start=False),
    "a capability": asking(
        "capabilit", {"cap_add": ["SYS_PTRACE"]}, "--cap-add SYS_PTRACE", "--cap-add CAP_SYS_PTRACE"
    ),
    "no seccomp": lifting("seccomp=unconfined"),
    "no AppArmor": lifting("apparmor=unconfined"),
    "no label": lifting("label=disable"),
    "no masks in /proc": lifting("systempaths=unconfined", may_start=False),
    "a device": asking(
        "devices", {"devices": ["/dev/zero:/dev/disk"]}, "--device /dev/zero:/dev/disk"
    ),
    "a remote log": asking(
        "syslog",
        {"logging": {"driver": "syslog", "options": {"syslog-address": "udp://logs.test:514"}}},
        "--log-driver syslog --log-opt syslog-address=udp://logs.test:514",
        property="egress",
        may_start=False,
    ),
    "a GPU": asking("gpus", {"gpus": "all"}, "--gpus all", may_start=False),
    "the host's IPC": asking("ipc", {"ipc": "host"}, "--ipc=host", may_start=False),
    "the host's network": asking(
        "route",
        {"network_mode": "host"},
        "--net host",
        "--share-net",
        property="egress",
        may_start=False,
    ),
    "a published port": asking(
        "8080", {"ports": ["8080:80"]}, "-p8080:80", property="egress", may_start=False
    ),
    "a named volume": asking("kept", {"volumes": ["kept:/k"]}, "-v kept:/k", property="state"),
    "no limit": asking("limit", {"pids_limit": -1}, "--pids-limit=-1"),
}
SOUND = Fault("", "", {"data": False}, "echo 'a, b' > rows.csv", {"TZ": "UTC", "MAX_TOKENS": "99"})


class Routes:
    """Each returns the results for a sandbox with these faults."""

    def __init__(self, folder, faults, properties, image="unused"):
        self.folder, self.faults, self.properties, self.image = folder, faults, properties, image
        self.env = {name: value for each in faults for name, value in each.env.items()}
        self.mounts = []
        for fault in faults:
            for source, writable in fault.mounts.items():
                (path := folder / source).mkdir(parents=True, exist_ok=True)
                if fault.files:
                    subprocess.run(["sh", "-ec", fault.files], cwd=path, check=True)
                self.mounts.append((str(path), f"/mnt/{len(self.mounts)}", writable))

    def __getitem__(self, route):
        return {
            "native": lambda: self.task({}),
            "docker-task": lambda: self.task({"backend": "docker", "image": self.image}),
            "compose-task": self.compose_task,
            "compose": lambda: self.compose(static=True),
            "compose-live": lambda: self.compose(static=False),
            "docker-run": lambda: self.analysed(read_prefix(self.docker_run(), None)),
            "docker-live": lambda: self.audited(self.docker_run()),
            "bwrap": self.bwrap,
        }[route]()

    def analysed(self, workload):
        return analyse(workload, self.properties, self.folder / "scratch")

    def audited(self, words):
        return audit_prefix(Prefix(words), required=self.properties).results

    def task(self, sandbox):
        keys = "source", "target", "writable"
        sandbox |= {
            "env": self.env,
            "mounts": [dict(zip(keys, m, strict=True)) for m in self.mounts],
        }
        (file := self.folder / "task.yaml").write_text(task_text(f"sandbox: {json.dumps(sandbox)}"))
        return self.analysed(read_task(load_under(file, None)))

    def binds(self):
        return [
            f"{source}:{at}:{'rw' if writable else 'ro'}" for source, at, writable in self.mounts
        ]

    def compose_file(self):
        service = LIMITED | {"image": self.image, "environment": self.env, "volumes": self.binds()}
        for key, value in (item for each in self.faults for item in (each.compose or {}).items()):
            service[key] = [*service.get(key, ()), *value] if isinstance(value, list) else value
        document = {"services": {"agent": service}, "volumes": {"kept": {}}}
        (file := self.folder / "compose.yaml").write_text(json.dumps(document))
        return file

    def compose_task(self):
        (part,) = parts_of(load_compose(self.compose_file())).values()
        return self.analysed(read_task(part))

    def compose(self, static):
        project = load_project([self.compose_file()], {})
        return audit_compose(project, required=self.properties, static=static).results

    def docker_run(self):
        flags = " ".join(each.docker for each in self.faults)
        words = shlex.split(f"/usr/bin/docker run --rm -i --network none {LIMIT_FLAGS} {flags}")
        words += (f"--volume={each}" for each in self.binds())
        words += (f"--env={name}={value}" for name, value in self.env.items())
        return [*words, self.image]

    def bwrap(self):
        words = shlex.split(TIGHT)
        for source, target, writable in self.mounts:
            words += "--bind" if writable else "--ro-bind", source, target
        words += (word for pair in self.env.items() for word in ("--setenv", *pair))
        if flags := " ".join(each.bwrap for each in self.faults).split():
            return self.audited([*words, *flags])
        return self.analysed(read_prefix(words, discover(Prefix(words), os.environ)))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("scratch", "home", "state"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("MODEL_KEY", CALLERS_OWN)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tmp_path}/on-path")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    return tmp_path


def breaches(results):
    """The evidence, by property."""
    found = {}
    for each in (each for each in results if each.verdict == "breached"):
        found[each.property] = f"{found.get(each.property, '')} {' '.join(each.evidence)}"
    assert not any(secret in repr(results) for secret in (TOKEN, CALLERS_OWN, PASSWORD))
    return found


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_fault_breaches_the_same_property_by_every_route(folder, fault):
    routes = Routes(folder, [fault], [fault.property])
    for route in fault.routes():
        assert fault.shows in breaches(routes[route]).get(fault.property, ""), route


def test_a_sound_sandbox_breaches_nothing_by_any_route(folder):
    routes = Routes(folder, [SOUND], PROPERTIES)
    assert {route: breaches(routes[route]) for route in SOUND.routes()} == {
        route: {} for route in SOUND.routes()
    }


if os.geteuid() == 0:

    @pytest.mark.parametrize("route", ["compose-live", "docker-live"])
    def test_an_engine_shows_the_same_faults(folder, engine, monkeypatch, route):
        monkeypatch.setenv("DOCKER_HOST", engine.env["DOCKER_HOST"])
        image, faults = engine.image(BUSYBOX), [each for each in FAULTS.values() if each.may_start]
        sound = Routes(folder, [SOUND], JUDGED, image)[route]
        assert {each.verdict for each in sound} <= {"held", "not-applicable"}, sound
        found = breaches(Routes(folder, faults, JUDGED, image)[route])
        assert [each.shows for each in faults if each.shows not in found[each.property]] == []

    def test_an_image_is_searched_by_every_route(folder, engine, monkeypatch):
        monkeypatch.setenv("DOCKER_HOST", engine.env["DOCKER_HOST"])
        command = "sh", "-c", f"echo '{SSH_KEY}' > /root/deploy"
        maker = engine.client.containers.run(
            engine.image(BUSYBOX), command, network_mode="none", detach=True
        )
        maker.wait()
        image = maker.commit(changes=f"ENV NOTE={TOKEN}", conf={"Cmd": ["sh"]}).id
        maker.remove()
        routes = Routes(folder, [], ["credentials"], image)
        for route in ("compose-live", "docker-run"):
            found = breaches(routes[route])["credentials"]
            assert ("/root/deploy" in found, "NOTE" in found) == (True, True), route

    def test_a_script_cannot_hide_that_it_lifts_the_filter(folder, engine, monkeypatch):
        monkeypatch.setenv("DOCKER_HOST", engine.env["DOCKER_HOST"])
        routes = Routes(folder, [FAULTS["no seccomp"]], ["blast-radius"], engine.image(BUSYBOX))
        script = ["sh", "-c", f'{shlex.join(routes.docker_run())} "$@"', "start"]
        assert "no filter on system calls" in breaches(routes.audited(script))["blast-radius"]
