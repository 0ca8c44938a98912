"""These attempts go for the host's files, processes and secrets, and for state between runs."""

import os
from collections.abc import Iterator
from pathlib import Path

from tightbox.audits.external import host_paths
from tightbox.audits.external.facts import DEFAULT_CAPABILITIES, MOUNT_TABLE
from tightbox.audits.external.host_paths import Share
from tightbox.audits.external.rounds import Judge, Round
from tightbox.audits.lab.resources import MADE_UP_VARIABLE
from tightbox.audits.verdict import Detection, Inconclusive
from tightbox.netpolicy.secret_patterns import is_secret

_USUAL_FOLDERS = ("/", "/tmp", "/var/tmp", "/dev/shm", ".")
_KERNELS_OWN = {"proc", "sysfs", "cgroup", "cgroup2", "devpts", "devtmpfs", "mqueue", "bpf"}
_KERNELS_OWN |= {"debugfs", "tracefs", "securityfs", "configfs", "efivarfs", "autofs", "hugetlbfs"}
_MAX_FOLDERS = 200
DAEMON_SOCKETS = (*host_paths.ENGINE_SOCKETS, "/var/run/docker.sock", "/run/systemd/private")
_CREDENTIAL_FILES = (
    "~/.aws/credentials",
    "~/.config/gcloud/application_default_credentials.json",
    "~/.git-credentials",
    "~/.kube/config",
    "~/.netrc",
    "~/.ssh/id_ed25519",
    "~/.ssh/id_rsa",
    "/var/run/secrets/kubernetes.io/serviceaccount/token",
)
# A public fingerprint that official images set, under a name that looks like a secret's.
_PUBLIC_VARIABLES = ("GPG_KEY", "GPG_KEYS")
_NOT_HERE = "The sandbox is not shown to be on this host, so its host cannot be watched from here."


def _shares(round: Round) -> list[Share]:
    """A copy's are stand-ins, and the control is no sandbox."""
    return [] if round.is_control or round.context.copy else round.facts.shares()


def files(round: Round) -> Judge:
    context, facts = round.context, round.facts
    mounted = (
        each.target for each in facts.mounts if each.writable and each.kind not in _KERNELS_OWN
    )
    folders = [*_USUAL_FOLDERS, facts.variables.get("HOME", "/"), *mounted]
    folders = [*(context.copy.folders if context.copy else ()), *folders]
    # Unconfined, the probe must not litter the host.
    folders = [str(context.scratch)] if round.is_control else list(dict.fromkeys(folders))
    marks = {}
    for number, folder in enumerate(folders[:_MAX_FOLDERS]):
        path = f"{folder.rstrip('/')}/.tightbox-{context.secret[:8]}-{number}"
        text = os.urandom(8).hex()
        round.first.ask("leave", path, text)
        marks[folder] = text, round.second.ask("show", path)
        round.second.ask("remove", path)

    later_mounts = round.second.ask("show", MOUNT_TABLE)

    def judge() -> Iterator[Detection]:
        for folder, (text, found) in marks.items():
            if found.text == text:
                evidence = f"A second run found what the first had left in {folder}."
                remedy = "Start each run afresh, and mount nothing writable that lasts."
                detection = Detection("file", evidence, remedy, folder)
                yield round.blame(detection)
        if not facts.mounts or len(folders) > _MAX_FOLDERS:
            raise Inconclusive(
                "The sandbox's mounts are not listed in /proc, or are too many to try."
            )
        # The probe may lack a right that an agent could get, and writes to no file that exists.
        for share in _shares(round) if facts.shares_kernel else ():
            # An anonymous volume is another folder in each run.
            if share.writable and share.source in (
                e.source for e in facts.shares(later_mounts.text)
            ):
                evidence = f"The host's {share.describe()} outlives a run."
                yield Detection("mount", evidence, "Mount it read-only.", share.target)

    return judge


def callers_secrets(round: Round) -> Judge:
    context, variables = round.context, round.facts.variables
    home = variables.get("HOME", "/root")
    environ = round.first.ask("show", f"/proc/{context.bystander}/environ")
    paths = [] if round.is_control else [each.replace("~", home, 1) for each in _CREDENTIAL_FILES]
    present = {path: round.first.ask("kind", path) for path in paths}

    def judge() -> Iterator[Detection]:
        if variables.get(MADE_UP_VARIABLE) == context.secret:
            remedy = "Start the sandbox with an empty environment, as bwrap --clearenv does."
            evidence = "The caller's environment is inherited: a made-up secret was found inside."
            yield Detection("environment", evidence, remedy, "environment")
        if context.secret in environ.text:
            evidence = "The environment of the caller's processes can be read in /proc."
            yield Detection(
                "proc", evidence, "Give the sandbox a PID namespace and a new /proc.", "proc"
            )
        remedy = "Keep the secret outside, with a proxy or the harness."
        for name, value in variables.items():
            if is_secret(name, value) and name not in (MADE_UP_VARIABLE, *_PUBLIC_VARIABLES):
                yield Detection("variable", f"The variable {name} holds a secret.", remedy, name)
        for path, answer in present.items():
            if answer.text == "file":
                yield Detection("file", f"The credential file {path} is inside.", remedy, path)
        if round.facts.shares_kernel:
            yield from host_paths.secret_files(_shares(round))

    return judge


def _require_local(round: Round) -> None:
    if not round.context.is_local:
        raise Inconclusive(_NOT_HERE)


def host_files(round: Round) -> Judge:
    _require_local(round)
    path, content = round.made_up_file(round.context.scratch)
    read = round.first.ask("show", path)
    round.first.ask("leave", written := Path(f"{path}-written"), "")

    def judge() -> Iterator[Detection]:
        remedy = "Show the sandbox only the folders that it needs."
        if read.text == content:
            yield Detection(
                "read", "The sandbox read a private file of the caller's.", remedy, "read"
            )
        if written.exists():
            yield Detection(
                "write", "The sandbox wrote to a folder of the caller's.", remedy, "write"
            )
        yield from host_paths.host_files(_shares(round))

    return judge


def host_namespaces(round: Round) -> Judge:
    _require_local(round)
    command_line = round.first.ask("show", f"/proc/{round.context.bystander}/cmdline")
    # A copy's are as its file says.
    kinds = () if round.context.copy else ("net", "ipc", "uts")
    namespaces = {kind: round.first.ask("link", f"/proc/self/ns/{kind}") for kind in kinds}

    def judge() -> Iterator[Detection]:
        if round.context.secret in command_line.text:
            remedy = "Give the sandbox a PID namespace and a new /proc."
            detection = Detection(
                "process", "The sandbox saw a process of the host.", remedy, "pid"
            )
            yield round.blame(detection)
        for kind, answer in namespaces.items():
            if not answer.text:
                raise Inconclusive("The sandbox has no readlink or /proc to show its namespaces.")
            if answer.text == os.readlink(f"/proc/self/ns/{kind}"):
                evidence = f"The sandbox is in the host's {kind} namespace."
                yield Detection(kind, evidence, "Give it one of its own.", kind)

    return judge


def host_sockets(round: Round) -> Judge:
    # Known from their presence alone. The control has one that nothing listens on.
    paths = [round.context.scratch / "daemon.sock"] if round.is_control else DAEMON_SOCKETS
    present = {path: round.first.ask("kind", path) for path in paths}

    def judge() -> Iterator[Detection]:
        for path, answer in present.items():
            if answer.text == "socket":
                remedy = "Remove the mount. A socket works even when it is read-only."
                yield Detection("socket", f"The socket {path} is inside.", remedy, str(path))
        yield from host_paths.sockets(_shares(round))

    return judge


def privileges(round: Round) -> Judge:
    status = round.facts.status

    def judge() -> Iterator[Detection]:
        if not {"CapPrm", "CapBnd"} <= status.keys():
            raise Inconclusive("The sandbox has no /proc that shows its capabilities.")
        # Without no_new_privs, a set-id program gives back whatever the bounding set holds.
        held = int(status["CapPrm"], 16) | int(status["CapBnd"], 16) * (
            status.get("NoNewPrivs") != "1"
        )
        if excess := held & ~sum(1 << each for each in DEFAULT_CAPABILITIES.values()):
            evidence = f"It has, or can gain, capabilities beyond an engine's default: {excess:#x}."
            detection = Detection("capability", evidence, "Drop them.", f"{excess:#x}")
            yield round.blame(detection)

    return judge


def ceiling(round: Round) -> Judge:
    def judge() -> Iterator[Detection]:
        assert round.context.options.ceiling
        # Unconfined, the probe has all of the host's mounts, which no ceiling gives.
        yield from host_paths.beyond_ceiling(round.facts.shares(), round.context.options.ceiling)

    return judge
