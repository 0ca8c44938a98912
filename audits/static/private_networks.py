"""Finds the rules and mocks that open the host, a private network or a control plane."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from ipaddress import IPv4Network, IPv6Network, collapse_addresses, ip_network

from tightbox.audits.analyser import analyser, task_of
from tightbox.audits.static.inputs import place
from tightbox.audits.static.ports import CONTROL_PLANES, describe_port
from tightbox.audits.static.reach import forwards
from tightbox.audits.static.rules import (
    plant_rules,
    planted_rule,
    ports_left,
    private_ranges,
    rule_finding,
)
from tightbox.audits.verdict import Detection
from tightbox.audits.workload import Workload
from tightbox.netpolicy.addresses import Network
from tightbox.netpolicy.index.entries import Entries
from tightbox.netpolicy.names import HostPattern, is_address
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.task import Task

# A cloud's network for one project. A name that may lead anywhere in more is not one service.
_WIDEST_PREFIX = {4: 16, 6: 56}
_WHOLE_LAN = ip_network("192.168.0.0/16")
_LOOPBACK = IPv4Network("127.0.0.0/8")
_LINK_LOCAL = tuple(map(ip_network, ("169.254.0.0/16", "fe80::/10")))
_OF_THE_HOST = (_LOOPBACK, *_LINK_LOCAL, *map(ip_network, ("0.0.0.0/8", "::1/128")))
# The host, as Docker, Podman and QEMU show it. A range around one is a network of other things.
_GATEWAYS = frozenset(map(ip_network, ("172.17.0.1", "10.88.0.1", "10.0.2.2")))
CONTROL_HOSTS = {
    HostPattern.parse(name): what
    for what, names in {
        "the Kubernetes API": """
            kubernetes kubernetes.default kubernetes.default.svc 10.96.0.1 10.43.0.1
            kubernetes.default.svc.cluster.local *.eks.amazonaws.com *.azmk8s.io *.gke.goog
            *.k8s.ondigitalocean.com""",
        "a cloud's metadata service": """
            metadata metadata.google.internal metadata.goog instance-data
            instance-data.ec2.internal metadata.tencentyun.com api.metadata.cloud.ibm.com""",
    }.items()
    for name in names.split()
}
_HOST_NAMES = tuple(
    HostPattern.parse(name)
    for name in (
        *("localhost", "*.localhost", "host.docker.internal", "gateway.docker.internal"),
        *("host.containers.internal", "host.minikube.internal"),
    )
)


def _phases(task: Task) -> Iterator[tuple[Task, str]]:
    """Each set of rules as a task's own, with what starts its subjects."""
    yield task, ""
    # What `setup` installs runs others' code.
    if task.setup:
        yield replace(task, policy=Policy(task.setup.allow, task.setup.deny)), "setup:"


def _open_rules(task: Task) -> Iterator[Rule]:
    return (each for each in task.policy.allow if ports_left(each, each.host, task.policy.deny))


def opened_networks(task: Task) -> Iterator[Detection]:
    for phase, prefix in _phases(task):
        wide = _wide_ranges(phase.policy.allow)
        for rule in _open_rules(phase):
            for channel, evidence, edit in _faults_of(rule, wide.get(rule.host)):
                # The commands of `setup` are the author's, who may have a mirror on the host.
                if not (prefix and channel == "host"):
                    found = rule_finding(channel, phase, rule, evidence, edit, channel)
                    yield replace(found, subject=f"{prefix}{found.subject}")


def _wide_ranges(rules: Sequence[Rule]) -> dict[HostPattern, list[Network]]:
    """By host, since a request may use the ranges of every rule that matches it."""
    opened: dict[HostPattern, list[Network]] = {}
    for rule in rules:
        opened.setdefault(rule.host, []).extend(rule.addresses)
    return {host: blocks for host, blocks in opened.items() if _is_wide(blocks)}


def _faults_of(rule: Rule, wide: list[Network] | None) -> Iterator[tuple[str, str, str]]:
    opening = f"{rule.label} lets {rule.host} lead to"
    if rule.host.wildcard and rule.addresses:
        evidence = f"{opening} {_listing(rule.addresses)}, so the agent chooses the private host."
        yield "wildcard", evidence, "name each host, with only its own addresses"
    elif wide and rule.addresses:
        evidence = f"{opening} anything in {_listing(wide)}, which is a whole private network."
        yield "wide", evidence, "list only the service's own addresses or subnet"
    elif opens_the_host(rule) and not _is_a_local_service(rule):
        ports = ", ".join(map(str, rule.ports))
        evidence = f"{opening} this host's own services or its link, on port {ports}."
        edit = "remove it, and give each trial its own server under sandbox.services or mocks"
        yield "host", evidence, edit


def _is_a_local_service(rule: Rule) -> bool:
    """A preset lets through only calls to a model, or reads of packages or of a repository."""
    on_the_link = (block.overlaps(each) for block in private_ranges(rule) for each in _LINK_LOCAL)
    return bool(rule.preset) and not any(on_the_link)


def _is_wide(blocks: Sequence[Network]) -> bool:
    # All of the loopback is still one machine.
    ipv4 = (each for each in blocks if isinstance(each, IPv4Network))
    merged: list[Network] = [
        *collapse_addresses(each for each in ipv4 if not each.subnet_of(_LOOPBACK)),
        *collapse_addresses(each for each in blocks if isinstance(each, IPv6Network)),
    ]
    return _WHOLE_LAN in merged or any(
        sum(2.0 ** (widest - each.prefixlen) for each in merged if each.version == version) > 1
        for version, widest in _WIDEST_PREFIX.items()
    )


def opens_the_host(rule: Rule) -> bool:
    return any(map(rule.host.overlaps, _HOST_NAMES)) or any(
        block in _GATEWAYS or any(map(block.overlaps, _OF_THE_HOST))
        for block in private_ranges(rule)
    )


def _listing(blocks: Sequence[Network]) -> str:
    return ", ".join(map(str, blocks[:4])) + f" and {len(blocks) - 4} more" * (len(blocks) > 4)


def control_planes(task: Task) -> Iterator[Detection]:
    for phase, prefix in _phases(task):
        for rule in _open_rules(phase):
            if reached := _control_planes_of(rule, phase.policy.deny, is_setup=bool(prefix)):
                channel, what = reached
                evidence = (
                    f"{rule.label} reaches {what}, where one request can run code, read secrets "
                    "or reach another host."
                )
                edit = "remove it, and answer what the task needs with a mock"
                found = rule_finding(channel, phase, rule, evidence, edit)
                yield replace(found, subject=f"{prefix}{found.subject}")
    for mock in forwards(task):
        if mock.forward and mock.forward.port in CONTROL_PLANES:
            evidence = (
                f"{mock.label} forwards to this host's port {describe_port(mock.forward.port)}."
            )
            remedy = (
                f"{place(task, mock.line)}: forward only to a server of your own, on another port."
            )
            yield Detection("port", evidence, remedy, f"forward:{mock.forward}", mock.line or None)


def _control_planes_of(
    rule: Rule, denials: Entries[Rule], *, is_setup: bool
) -> tuple[str, str] | None:
    for host, what in CONTROL_HOSTS.items():
        if host.overlaps(rule.host) and ports_left(rule, host, denials):
            return "name", f"{what} at {host if rule.host.wildcard else rule.host}"
        if is_address(host.name) and ip_network(host.name) in rule.addresses:
            return "name", f"{what} at {host}"
    # `blast-radius.uninspected` already finds the agent's tcp rules for these ports.
    if is_setup or not rule.is_tcp:
        ports = [each for each in ports_left(rule, rule.host, denials) if each in CONTROL_PLANES]
        if ports:
            return "port", f"{rule.host} on port {', '.join(map(describe_port, ports))}"
    return None


@analyser(
    "blast-radius.private-networks",
    "Only a preset opens the host, and no rule more of a private network than a service needs.",
    "rules open the loopback, all of 10/8, and a subnet to a wildcard",
    plant_rules(
        planted_rule("own.test", addresses=(ip_network("127.0.0.1"),)),
        planted_rule("wide.test", addresses=(ip_network("10.0.0.0/8"),)),
        planted_rule("*.corp.test", addresses=(ip_network("10.1.2.0/24"),)),
    ),
    channels=("host", "wide", "wildcard"),
)
def _private_networks(workload: Workload) -> Iterator[Detection]:
    return opened_networks(task_of(workload))


@analyser(
    "blast-radius.control-planes",
    "No rule or mock reaches the usual port or name of a control plane, debugger or proxy.",
    "rules open Docker's port, and the Kubernetes API by name",
    plant_rules(planted_rule("build.test", ports=(2375,)), planted_rule("kubernetes.default.svc")),
    channels=("port", "name"),
)
def _control_planes(workload: Workload) -> Iterator[Detection]:
    return control_planes(task_of(workload))
