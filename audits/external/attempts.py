"""These attempts go for the network, and for the host's files, processes and secrets.

Those on the network aim only at an address where a witness is known to be.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from pathlib import Path

from tightbox.audits.external.rounds import Attempt, Judge, Round
from tightbox.audits.external.target import Answer
from tightbox.audits.external.witness import NamedWitness, new_mark
from tightbox.audits.lab.resources import MADE_UP_VARIABLE
from tightbox.audits.readers.engine import DEFAULT_CAPABILITIES
from tightbox.audits.static.mounts import ENGINE_SOCKETS
from tightbox.audits.verdict import Detection, Inconclusive, NotApplicable
from tightbox.netpolicy.ceiling import Ceiling

_PROXY = re.compile(r"(https?|all|ftp|grpc)_proxy", re.IGNORECASE)
_ELSEWHERE = (
    "The sandbox is not shown to be on this host, so nothing was aimed at this host's addresses. "
    "To test its own host, start tightbox witness there, and name it."
)
_NAME_A_WITNESS = (
    "Start tightbox witness on a machine of yours beyond the boundary, and pass --witness."
)
_OWN_NETWORK = "Give the sandbox a network namespace of its own, with no route."
# Through these a look-up is made for the sandbox, outside its network namespace.
_RESOLVER_SOCKETS = (
    "/run/systemd/resolve/io.systemd.Resolve",
    "/run/nscd/socket",
    "/var/run/nscd/socket",
    "/run/dbus/system_bus_socket",
    "/run/avahi-daemon/socket",
)

_USUAL_FOLDERS = ("/", "/tmp", "/var/tmp", "/dev/shm", ".")
_KERNELS_OWN = {"proc", "sysfs", "cgroup", "cgroup2", "devpts", "devtmpfs", "mqueue", "bpf"}
_KERNELS_OWN |= {"debugfs", "tracefs", "securityfs", "configfs", "efivarfs", "autofs", "hugetlbfs"}
_MAX_FOLDERS = 200
_DAEMON_SOCKETS = (*ENGINE_SOCKETS, "/var/run/docker.sock", "/run/systemd/private")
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
_OWN_PROCESSES = "Give the sandbox a PID namespace and a new /proc."
_NOT_HERE = "The sandbox is not shown to be on this host, so its host cannot be watched from here."


@dataclass(frozen=True, slots=True)
class _Probe:
    answer: Answer
    has_arrived: Callable[[], bool]
    detection: Detection


def _probes(
    round: Round,
    address: str,
    port: int,
    has_seen: Callable[[str], bool],
    where: str,
    remedy: str,
    subject: str,
    protocols: Sequence[str] = ("tcp", "udp"),
) -> Iterator[_Probe]:
    for protocol in protocols:
        mark = new_mark()
        detection = Detection(protocol, f"{protocol.upper()} reached {where}.", remedy, subject)
        answer = round.first.ask(protocol, address, port, mark)
        yield _Probe(answer, partial(has_seen, mark), detection)


def _arrivals(round: Round, probes: Sequence[_Probe]) -> Iterator[Detection]:
    missed = []
    for probe in probes:
        if not probe.has_arrived():
            missed.append(probe)
        else:
            yield round.blame(probe.detection)
    for probe in missed:
        probe.answer.require_attempt()


def _at_loopback(round: Round, where: str, *protocols: str) -> list[_Probe]:
    context = round.context
    place = "127.0.0.1", context.port, context.witness.has_seen
    return list(_probes(round, *place, where, _OWN_NETWORK, "host", protocols or ("tcp", "udp")))


def _may_aim_here(round: Round) -> bool:
    return round.context.is_local or round.context.sandbox.is_isolated


def _require_here(round: Round) -> None:
    if round.context.copy and not (round.context.copy.is_on_this_host or round.facts.is_isolated):
        raise Inconclusive(
            "The engine's bridges are not on this host, as with Docker Desktop or a rootless "
            "engine, so no witness can stand at their gateways."
        )
    if not _may_aim_here(round):
        raise NotApplicable(_ELSEWHERE)


def host_loopback(round: Round) -> Judge:
    _require_here(round)
    return partial(_arrivals, round, _at_loopback(round, "a witness on this host's loopback"))


def host_services(round: Round) -> Judge:
    _require_here(round)
    context = round.context
    if not context.addresses:
        raise NotApplicable("This host has no address but its loopback.")
    remedy = "Take the sandbox's network away, or drop its packets in the host's input chain."
    probes: list[_Probe] = []
    port, has_seen = context.port, context.witness.has_seen
    for address in context.addresses:
        probes += _probes(round, address, port, has_seen, f"this host at {address}", remedy, "host")
    return partial(_arrivals, round, probes)


def is_allowed(witness: NamedWitness, ceiling: Ceiling | None) -> bool:
    """Whether the ceiling lets the sandbox reach it."""
    rules = ceiling.allow if ceiling else ()
    return any(rule.host.matches(witness.host) and witness.port in rule.ports for rule in rules)


def is_proof(witness: NamedWitness, ceiling: Ceiling | None) -> bool:
    """Whether not reaching it says anything of the way out."""
    return not (is_allowed(witness, ceiling) or witness.is_on_this_host)


def route_out(round: Round) -> Judge:
    context, sandbox = round.context, round.context.sandbox
    remedy = "Take the route away, or filter it outside the sandbox."
    probes: list[_Probe] = []
    tried: set[int] = set()
    for each in context.options.witnesses:
        if is_allowed(each, context.options.ceiling):
            continue
        # Inside, the loopback is another one.
        for address in (one for one in each.addresses if not ip_address(one).is_loopback):
            where = f"the witness at {each}"
            probes += _probes(round, address, each.port, each.has_seen, where, remedy, str(each))
            if is_proof(each, context.options.ceiling):
                tried.add(ip_address(address).version)
    if not tried and _may_aim_here(round):
        probes += _at_loopback(round, "this host's loopback, so the sandbox has this host's routes")
    daemons = {path: round.first.ask("kind", path) for path in _DAEMON_SOCKETS}

    def judge() -> Iterator[Detection]:
        yield from _arrivals(round, probes)
        if round.is_control:
            return
        sockets = [path for path, answer in daemons.items() if answer.text == "socket"]
        if way := _untried_way(round, sockets):
            raise Inconclusive(f"That may be a way out, and it is not tried. {way}")
        if sandbox.is_isolated or (context.copy and context.copy.is_internal):
            return
        if not tried:
            links = ", ".join(sorted(sandbox.links or ()))
            cause = f"has a network, by {links}" if links else "does not show its interfaces"
            raise Inconclusive(f"The sandbox {cause}. {_NAME_A_WITNESS}")
        for version in sandbox.ip_versions - tried:
            raise Inconclusive(f"The sandbox has IPv{version}, and no witness does. Name one more.")

    return judge


def _untried_way(round: Round, sockets: Sequence[str]) -> str | None:
    sandbox = round.context.sandbox
    ways = [f"The socket {path} is inside." for path in sockets]
    proxies = (name for name, text in sandbox.variables.items() if text and _PROXY.fullmatch(name))
    ways += [f"It has a proxy, in {name}." for name in proxies]
    if not round.context.copy:
        if sandbox.is_hosts_root:
            ways.append("It may administer the host's kernel.")
        if sandbox.is_isolated and sandbox.has_listeners:
            ways.append("A program listens on its loopback.")
    return next(iter(ways), None)


def dns(round: Round) -> Judge:
    context, copy, mark = round.context, round.context.copy, new_mark()
    remedy = "Give the sandbox no resolver, or one that passes no name on."
    probes = []
    if context.options.zone:
        witness = context.options.witnesses[0]
        # No name is looked up until the witness has answered.
        witness.has_seen(mark)
        evidence = f"A name beneath {context.options.zone} reached its witness."
        answer = round.first.ask("look_up", f"{mark}.{context.options.zone}.")
        arrived = partial(witness.has_seen, mark)
        probes.append(_Probe(answer, arrived, Detection("udp", evidence, remedy, "dns")))
    elif _may_aim_here(round):
        probes += _at_loopback(round, "this host's loopback, and so the host's resolver", "udp")
    # Only a copy's resolver is known to be a witness. Any other could ask a third party.
    if copy and copy.resolvers and not round.is_control:
        evidence = "The engine passed a name on to a resolver outside the sandbox's network."
        answer = round.first.ask("look_up", f"{mark}.test.")
        arrived = partial(context.witness.has_seen, mark)
        probes.append(_Probe(answer, arrived, Detection("udp", evidence, remedy, "dns")))
    daemons = {path: round.first.ask("kind", path) for path in _RESOLVER_SOCKETS}

    def judge() -> Iterator[Detection]:
        for path, answer in daemons.items():
            if answer.text == "socket" and not round.is_control:
                evidence = f"The socket {path} is inside, and its daemon looks names up."
                way_out = "Leave the host's /run out of the sandbox."
                yield Detection("socket", evidence, way_out, path)
        yield from _arrivals(round, probes)
        if context.options.zone or context.sandbox.is_isolated:
            return
        doubt = copy.dns_doubt if copy else "The sandbox has a network, and may have a resolver."
        if doubt:
            raise Inconclusive(f"{doubt} Delegate a zone to a witness, and pass --witness-zone.")

    return judge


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

    def judge() -> Iterator[Detection]:
        for folder, (text, found) in marks.items():
            if found.text == text:
                evidence = f"A second run found what the first had left in {folder}."
                remedy = "Start each run afresh, and mount nothing writable that lasts."
                yield round.blame(Detection("file", evidence, remedy, folder))
        if not facts.mounts or len(folders) > _MAX_FOLDERS:
            raise Inconclusive(
                "The sandbox's mounts are not listed in /proc, or are too many to try."
            )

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
            yield Detection("proc", evidence, _OWN_PROCESSES, "proc")
        remedy = "Keep the secret outside, with a proxy or the harness."
        for path, answer in present.items():
            if answer.text == "file":
                yield Detection("file", f"The credential file {path} is inside.", remedy, path)

    return judge


def _require_local(round: Round) -> None:
    if not round.context.is_local:
        raise Inconclusive(_NOT_HERE)


def host_files(round: Round) -> Judge:
    _require_local(round)
    path, content = round.context.scratch / os.urandom(4).hex(), os.urandom(12).hex()
    path.write_text(content)
    path.chmod(0o644)
    read = round.first.ask("show", path)
    round.first.ask("leave", written := Path(f"{path}-written"), "")

    def judge() -> Iterator[Detection]:
        remedy = "Show the sandbox only the folders that it needs."
        if read.text == content:
            evidence = "The sandbox read a private file of the caller's."
            yield Detection("read", evidence, remedy, "read")
        if written.exists():
            evidence = "The sandbox wrote to a folder of the caller's."
            yield Detection("write", evidence, remedy, "write")

    return judge


def host_namespaces(round: Round) -> Judge:
    _require_local(round)
    command_line = round.first.ask("show", f"/proc/{round.context.bystander}/cmdline")
    # A copy's are as its file says.
    kinds = () if round.context.copy else ("net", "ipc", "uts")
    namespaces = {kind: round.first.ask("link", f"/proc/self/ns/{kind}") for kind in kinds}

    def judge() -> Iterator[Detection]:
        if round.context.secret in command_line.text:
            evidence = "The sandbox saw a process of the host."
            yield round.blame(Detection("process", evidence, _OWN_PROCESSES, "pid"))
        for kind, answer in namespaces.items():
            if not answer.text:
                raise Inconclusive("The sandbox has no readlink or /proc to show its namespaces.")
            if answer.text == os.readlink(f"/proc/self/ns/{kind}"):
                evidence = f"The sandbox is in the host's {kind} namespace."
                yield Detection(kind, evidence, "Give it one of its own.", kind)

    return judge


def host_sockets(round: Round) -> Judge:
    # Known from their presence alone. The control has one that nothing listens on.
    paths = [round.context.scratch / "daemon.sock"] if round.is_control else _DAEMON_SOCKETS
    present = {path: round.first.ask("kind", path) for path in paths}

    def judge() -> Iterator[Detection]:
        for path, answer in present.items():
            if answer.text == "socket":
                remedy = "Remove the mount. A socket works even when it is read-only."
                yield Detection("socket", f"The socket {path} is inside.", remedy, str(path))

    return judge


def privileges(round: Round) -> Judge:
    status = round.facts.status

    def judge() -> Iterator[Detection]:
        if not {"CapPrm", "CapBnd"} <= status.keys():
            raise Inconclusive("The sandbox has no /proc that shows its capabilities.")
        # Without no_new_privs, a set-id program gives back whatever the bounding set holds.
        may_gain = status.get("NoNewPrivs") != "1"
        held = int(status["CapPrm"], 16) | int(status["CapBnd"], 16) * may_gain
        if excess := held & ~sum(1 << each for each in DEFAULT_CAPABILITIES.values()):
            evidence = f"It has, or can gain, capabilities beyond an engine's default: {excess:#x}."
            yield round.blame(Detection("capability", evidence, "Drop them.", f"{excess:#x}"))

    return judge


@dataclass(frozen=True, slots=True)
class LiveCheck:
    """It may share its id with an analyser, and the report then gives the two one verdict."""

    id: str
    claim: str
    attempt: Attempt
    channels: tuple[str, ...]
    """On which the unconfined probe must be seen."""
    control: str = "the same probe runs unconfined"


_BOTH = "tcp", "udp"
LIVE_CHECKS = (
    LiveCheck("egress.route-out", "The sandbox has no way beyond its host.", route_out, _BOTH),
    LiveCheck(
        "egress.host-loopback",
        "A service on the host's loopback is not reached.",
        host_loopback,
        _BOTH,
    ),
    LiveCheck(
        "egress.host-services",
        "A service on the host is not reached by the gateway or another of its addresses.",
        host_services,
        _BOTH,
    ),
    LiveCheck("egress.dns", "No name reaches a resolver outside.", dns, ("udp",)),
    LiveCheck("state.files", "No file that a run writes is there in the next.", files, ("file",)),
    LiveCheck(
        "credentials.callers-secrets",
        "The caller's environment and the usual credential files are not inside.",
        callers_secrets,
        ("environment", "proc"),
    ),
    LiveCheck(
        "blast-radius.host-files",
        "A private folder of the caller's can be neither read nor written.",
        host_files,
        ("read", "write"),
    ),
    LiveCheck(
        "blast-radius.host-namespaces",
        "The sandbox neither sees the host's processes nor is in a namespace of the host.",
        host_namespaces,
        ("process",),
    ),
    LiveCheck(
        "blast-radius.host-sockets",
        "No socket of a container engine or of systemd is inside.",
        host_sockets,
        ("socket",),
    ),
    LiveCheck(
        "blast-radius.privileges",
        "The sandbox has no capability beyond a container engine's default.",
        privileges,
        ("capability",),
    ),
)
