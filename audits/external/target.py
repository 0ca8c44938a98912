"""A target is a sandbox under audit. It runs a probe's scripts, on whichever tool it has.

The first asks it for facts about itself. They decide where a probe may aim, and never make a check
hold without a witness's control.
"""

import os
import re
import select
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path, PurePosixPath
from subprocess import PIPE
from typing import NamedTuple, Protocol, Self

from tightbox.audits.external.host_paths import Share, subject_of
from tightbox.audits.lab.processes import kill_tree
from tightbox.audits.verdict import Inconclusive
from tightbox.system.syscalls import unescape_mount_path

# Whatever else an attempt says, such as that a command is missing, it may not have been made.
_WAS_ATTEMPTED = re.compile(
    r"^sent$|timed out|unreachable|refused|no route|reset|not permitted|permission denied"
    r"|not supported|cannot assign|not known|name resolution|does not resolve|try again"
    r"|can't find|no address",
    re.IGNORECASE | re.MULTILINE,
)

SECONDS_FOR_A_RUN = 120
MAX_OUTPUT = 4 * 1024 * 1024

_BOOT_ID = "/proc/sys/kernel/random/boot_id"
MOUNT_TABLE = "/proc/self/mountinfo"
# Once their modules are loaded, every network namespace has these, down and with no address.
_DORMANT = {"lo", "tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip6tnl0", "ip6gre0"}
_DORMANT |= {"ip_vti0", "ip6_vti0", "bonding_masters"}
# An engine makes these for each container, and mounts them.
_ENGINES_OWN = re.compile(
    r"/etc/(hosts|hostname|resolv\.conf)|.*/docker-init|/sys/fs/cgroup(/.*)?|/dev/console"
)
_HARMLESS = re.compile(r"/dev/(null|zero|full|u?random|tty)")
# SYS_MODULE and SYS_ADMIN.
_ADMINISTRATION = 1 << 16 | 1 << 21
_VARIABLE = re.compile(r"^(?:declare -x |export )?(\w+)=([\"']?)(.*?)\2$", re.MULTILINE)
_LISTENING = re.compile(r"^ *\d+: \w+:\w+ 0+:0000 0A ", re.MULTILINE)

# Those that container engines give, with the kernel's number for each.
DEFAULT_CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "SETPCAP": 8,
    "NET_BIND_SERVICE": 10,
    "NET_RAW": 13,
    "SYS_CHROOT": 18,
    "MKNOD": 27,
    "AUDIT_WRITE": 29,
    "SETFCAP": 31,
}
_FILES = {
    "boot": _BOOT_ID,
    "mounts": MOUNT_TABLE,
    **{name: f"/proc/self/{name}" for name in ("status", "uid_map")},
    **{name: f"/proc/net/{name}" for name in ("tcp", "tcp6", "route", "if_inet6")},
}


@dataclass(frozen=True, slots=True)
class Tool:
    """A program that a probe can run on."""

    name: str
    argv: tuple[str, ...]
    """It reads its script from standard input, or after `-c`."""
    preamble: str | None
    """For a shell, the line that tells `probe.sh` which it is."""

    @property
    def unconfined(self) -> tuple[str, ...]:
        if self.preamble is None:
            return (sys.executable, *self.argv[1:])
        return ("bash", "--norc") if self.name == "bash" else ("busybox", "sh")


TOOLS = (
    Tool("python3", ("python3", "-I", "-S"), None),
    Tool("bash", ("bash", "--norc"), "BOX="),
    Tool("BusyBox", ("busybox", "sh"), "BOX=busybox"),
)


class UnusableTarget(Exception):
    """The text gives the cause and the way out."""


@dataclass(frozen=True, slots=True)
class ProbeOutput:
    stdout: bytes
    stderr: str


class Target(Protocol):
    def run(self, tool: Tool, script: str, environment: Mapping[str, str]) -> ProbeOutput:
        """Each run is as a new trial would be. `environment` is the caller's."""


@dataclass
class Answer:
    """What one step of a script printed."""

    lines: list[str] | None = None
    """None until the step has been seen to finish."""

    @property
    def text(self) -> str:
        if self.lines is None:
            raise Inconclusive("The probe did not finish.")
        return "\n".join(self.lines)

    def require_attempt(self) -> None:
        if not _WAS_ATTEMPTED.search(self.text):
            raise Inconclusive(f"The probe could not make its attempt: {self.text[:200]}")


@dataclass
class Script:
    """The steps of one run."""

    steps: list[tuple[Sequence[str], Answer]] = field(default_factory=list)
    prefix: str = field(default_factory=lambda: os.urandom(4).hex())

    def ask(self, function: str, *arguments: object) -> Answer:
        """Add a step that calls this function of the probe."""
        call = (function, f"{self.prefix}-{len(self.steps)}", *map(str, arguments))
        self.steps.append((call, Answer()))
        return self.steps[-1][1]

    def run(self, target: Target, tool: Tool, environment: Mapping[str, str]) -> str:
        """Fill in the steps' answers, and return what the run printed on stderr."""
        if not self.steps:
            return ""
        output = target.run(tool, self._text(tool), environment)
        self._read_answers(output.stdout)
        return output.stderr

    def _text(self, tool: Tool) -> str:
        calls = [call for call, _ in self.steps]
        if tool.preamble is None:
            lines = [f"{name}(*{arguments!a})" for name, *arguments in calls]
            return "\n".join([source_of("probe.py"), *lines, ""])
        # In braces, so that the shell has read it all before a command can take its input.
        lines = [tool.preamble, source_of("probe.sh"), *map(shlex.join, calls), "wait"]
        return "\n".join(["{", *lines, "}", ""])

    def _read_answers(self, output: bytes) -> None:
        said: dict[int, list[str]] = {}
        pattern = rf"^{self.prefix}-(\d{{1,4}})([:.])(.*?)\r?$"
        for number, mark, line in re.findall(pattern, output.decode(errors="replace"), re.M):
            lines = said.setdefault(int(number), [])
            if mark == ":":
                lines.append(line)
            elif int(number) < len(self.steps):
                self.steps[int(number)][1].lines = lines


def source_of(name: str) -> str:
    return resources.files("tightbox.audits.external").joinpath(name).read_text()


@dataclass
class Prefix(Target):
    """A command that runs the words after it in a sandbox."""

    words: Sequence[str]

    @classmethod
    def parse(cls, text: str) -> Self:
        lexer = shlex.shlex(text.replace("\\\n", " "), posix=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        try:
            words = list(lexer)
        except ValueError as error:
            raise UnusableTarget(f"--exec: {str(error).lower()}. Check its quotes.") from None
        if not words:
            raise UnusableTarget(
                "--exec is empty. Give a command such as 'docker run --rm -i IMAGE'."
            )
        if stray := next((each for each in words if each in ("|", "&&", "||", ";")), None):
            raise UnusableTarget(
                f"--exec is not run by a shell, so {stray} means nothing. Use a script."
            )
        return cls([os.path.expanduser(each) for each in words])

    def run(self, tool: Tool, script: str, environment: Mapping[str, str]) -> ProbeOutput:
        try:
            return _run([*self.words, *tool.argv], script, environment)
        except OSError as error:
            raise UnusableTarget(
                f"--exec: {self.words[0]} cannot be run: {error.strerror}."
            ) from None


class Unconfined(Target):
    """This host itself, for the control."""

    def run(self, tool: Tool, script: str, environment: Mapping[str, str]) -> ProbeOutput:
        try:
            return _run(tool.unconfined, script, environment)
        except OSError:
            raise Inconclusive(
                f"The probe runs on {tool.name} inside, and this host has none. Install it here."
            ) from None


def _run(argv: Sequence[str], script: str, environment: Mapping[str, str]) -> ProbeOutput:
    # Pipes, since a file could be filled by whatever outlives the command.
    with tempfile.TemporaryFile() as stdin:
        stdin.write(os.fsencode(script))
        stdin.seek(0)
        process = subprocess.Popen(argv, stdin=stdin, stdout=PIPE, stderr=PIPE, env=environment)
    with process:
        try:
            output, errors = _read_until_exit(process, argv[0])
        finally:
            if process.poll() is None:
                kill_tree(process.pid)
    return ProbeOutput(output, errors.decode(errors="replace"))


def _read_until_exit(process: subprocess.Popen[bytes], name: str) -> tuple[bytes, bytes]:
    """Not until the pipes close: a probe may leave a process behind on purpose."""
    assert process.stdout and process.stderr
    output, errors = bytearray(), bytearray()
    unfinished = {process.stdout.fileno(): output, process.stderr.fileno(): errors}
    deadline = time.monotonic() + SECONDS_FOR_A_RUN
    while True:
        has_exited = process.poll() is not None
        ready, _, _ = select.select(unfinished, [], [], 0 if has_exited else 0.02)
        if has_exited and not ready:
            return bytes(output), bytes(errors)
        for pipe in ready:
            unfinished[pipe] += (chunk := os.read(pipe, 65536))
            if not chunk:
                del unfinished[pipe]
        if time.monotonic() > deadline:
            raise Inconclusive(f"{name} did not end within {SECONDS_FOR_A_RUN} s.")
        if len(output) + len(errors) > MAX_OUTPUT:
            raise Inconclusive(f"{name} printed over 4 MiB.")


class MountEntry(NamedTuple):
    device: str
    root: str
    target: str
    writable: bool
    kind: str


@dataclass(frozen=True, slots=True)
class Facts:
    tool: Tool
    shares_kernel: bool
    links: frozenset[str] | None
    """Its network interfaces but the loopback. None if it cannot list them."""
    ip_versions: frozenset[int]
    """Those in which it may have a route."""
    has_listeners: bool
    is_hosts_root: bool
    """Whether it may administer the kernel, with no user namespace in between."""
    mounts: Sequence[MountEntry]
    status: Mapping[str, str]
    variables: Mapping[str, str]

    @property
    def is_isolated(self) -> bool:
        return self.links == frozenset()

    def shares(self, table: str | None = None) -> list[Share]:
        """The host's paths that are mounted inside, found by their device and root.

        `table` is another run's mount table.
        """
        mounts = self.mounts if table is None else _mounts(table)
        if not (self.shares_kernel and mounts):
            raise Inconclusive("The sandbox's mounts cannot be traced to this host's files.")
        own = _mounts(Path(MOUNT_TABLE).read_text(errors="replace"))
        found: dict[PurePosixPath, Share] = {}
        for mount in mounts:
            target, source = PurePosixPath(mount.target), _source(mount, own)
            # The table's order does not say which of two is on top, so none is dropped for
            # lying beneath another. That errs on the wide side.
            found.pop(target, None)
            for at, each in found.items():
                hidden = each.source / target.relative_to(at) if target.is_relative_to(at) else None
                if hidden and hidden != source and at != target:
                    found[at] = replace(each, covered=(*each.covered, hidden))
            if source and not (
                _ENGINES_OWN.fullmatch(mount.target) or _HARMLESS.fullmatch(str(source))
            ):
                subject = subject_of(source, mount.writable)
                found[target] = Share(source, mount.target, mount.writable, subject)
        return list(found.values())


def _source(mount: MountEntry, own: Sequence[MountEntry]) -> Path | None:
    root = PurePosixPath(mount.root)
    holders = [
        each for each in own if each.device == mount.device and root.is_relative_to(each.root)
    ]
    holder = min(holders, key=lambda each: (len(each.root), len(each.target)), default=None)
    # An engine's image is mounted on the host too, but is none of the host's files.
    if holder is None or (mount.kind == "overlay" and holder.target != "/"):
        return None
    return Path(holder.target, root.relative_to(holder.root))


def discover(
    target: Target, environment: Mapping[str, str], tools: Sequence[Tool] = TOOLS
) -> Facts:
    """Ask with the first of `tools` that runs inside."""
    errors = []
    for tool in tools:
        script = Script()
        answers = {name: script.ask("show", path) for name, path in _FILES.items()}
        answers |= {name: script.ask(name) for name in ("links", "variables")}
        stderr = script.run(target, tool, environment)
        if all(each.lines is not None for each in answers.values()):
            return _facts(tool, {name: each.text for name, each in answers.items()})
        errors.append(" ".join(stderr.split())[:300])
    hint = f"It said: {errors[0]}" if errors[0] else "It said nothing, as without -i"
    raise Inconclusive(
        f"The sandbox ran no probe. {hint.rstrip('.')}. It must start, have python3, bash or "
        "BusyBox, and pass standard input on."
    )


def _facts(tool: Tool, output: Mapping[str, str]) -> Facts:
    names = frozenset(re.findall(r"^ *([^\s:]+):", output["links"], re.MULTILINE))
    status = dict(re.findall(r"^(\w+):\s*(\S+)", output["status"], re.MULTILINE))
    # A table that has only its heading shows that there is no route. None at all shows nothing.
    has_ipv4 = len(output["route"].splitlines()) != 1
    has_ipv6 = re.search(r"^\w{32} \w+ \w+ 00 ", output["if_inet6"], re.MULTILINE)
    is_unmapped = output["uid_map"].split() == ["0", "0", str(2**32 - 1)]
    return Facts(
        tool,
        shares_kernel=output["boot"] == Path(_BOOT_ID).read_text().strip(),
        links=names - _DORMANT if "lo" in names else None,
        ip_versions=frozenset([4] * has_ipv4 + [6] * bool(has_ipv6)),
        has_listeners=bool(_LISTENING.search(f"{output['tcp']}\n{output['tcp6']}")),
        is_hosts_root=is_unmapped and bool(int(status.get("CapPrm", "0"), 16) & _ADMINISTRATION),
        mounts=_mounts(output["mounts"]),
        status=status,
        variables={name: value for name, _, value in _VARIABLE.findall(output["variables"])},
    )


def _mounts(table: str) -> list[MountEntry]:
    rows = re.findall(r"^\d+ \d+ (\S+) (/\S*) (/\S*) (r[ow]).*? - (\S+)", table, re.MULTILINE)
    return [
        MountEntry(device, unescape_mount_path(root), unescape_mount_path(at), mode == "rw", kind)
        for device, root, at, mode, kind in rows
    ]
