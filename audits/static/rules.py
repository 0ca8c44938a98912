"""Judges what each allow rule opens, once the deny rules are taken away."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from ipaddress import ip_network
from pathlib import Path
from typing import Any

from tightbox.audits.analyser import Plant, analyser, task_of
from tightbox.audits.static.inputs import place
from tightbox.audits.static.ports import DATA_SERVICES, describe_port
from tightbox.audits.static.public_hosts import (
    CODE,
    HUB,
    MODULE_PROXY,
    REGISTRY,
    PublicHost,
    public_hosts_within,
)
from tightbox.audits.verdict import Detection
from tightbox.audits.workload import Workload
from tightbox.netpolicy.addresses import Network, destination_of, is_public
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.index.entries import Entries
from tightbox.netpolicy.names import HostPattern, is_address
from tightbox.netpolicy.paths import PathPattern, Reading, covers_pattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rule_compare import host_covers, open_rule
from tightbox.netpolicy.rules import PresetName, Protocol, Rule
from tightbox.netpolicy.secret_patterns import secret_spans
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.document import line_of_key

_READING = frozenset({"GET", "HEAD", "OPTIONS"})
_LOOPBACK = (ip_network("127.0.0.0/8"), ip_network("::1/128"))

_ANY = "any"
_EVERY_PATH = (PathPattern.parse("/**"),)
# On a code host these begin paths that belong to no owner.
_NO_OWNER = frozenset(
    ("-", "advisories", "api", "explore", "gists", "graphql", "raw", "search", "snippets", "topics")
)
_MAX_NAMED = 3
_SHARED = "wiki.corp.test"
_LISTED = "shared, by the ceiling"


class Exposure(IntEnum):
    """What an allow rule lets out, widest first."""

    RAW = 0
    WRITE = 1
    MODEL = 2
    READ = 3
    GIT = 4
    PACKAGES = 5

    @classmethod
    def of(cls, rule: Rule) -> "Exposure":
        if rule.is_tcp:
            return cls.RAW
        if rule.preset:
            special = {PresetName.MODEL_API: cls.MODEL, PresetName.GIT_FETCH: cls.GIT}
            return special.get(rule.preset.name, cls.PACKAGES)
        return cls.READ if rule.methods and _READING.issuperset(rule.methods) else cls.WRITE


def widest_first(rules: Iterable[Rule]) -> list[Rule]:
    return sorted(
        rules, key=lambda rule: (Exposure.of(rule), not rule.host.wildcard, bool(rule.paths))
    )


def private_ranges(rule: Rule) -> list[Network]:
    """The non-public addresses that a rule opens. Naming an address opens it."""
    if is_address(rule.host.name) and not is_public(rule.host.name):
        return [*rule.addresses, ip_network(destination_of(rule.host.name))]
    return list(rule.addresses)


def path_patterns(rule: Rule) -> list[str]:
    """Each is cut where it seems to hold a token, as a webhook's path may."""
    patterns = []
    for pattern in map(str, rule.paths):
        starts = [start for start, _ in secret_spans(pattern)]
        patterns.append(f"{pattern[: min(starts)]}[redacted]" if starts else pattern)
    return patterns


def opens_loopback(rule: Rule) -> bool:
    return any(block.overlaps(own) for block in rule.addresses for own in _LOOPBACK)


def uninspected(task: Task) -> Iterator[Detection]:
    """The tcp rules that let through more than one fixed service."""
    for rule in (each for each in task.policy.allow if each.is_tcp):
        if not (ports := ports_left(rule, rule.host, task.policy.deny)):
            continue
        opening = f"{rule.label} passes uninspected bytes to {rule.host}"
        if rule.host.wildcard:
            evidence = f"{opening}, so the agent chooses the host."
            yield rule_finding("wildcard", task, rule, evidence, "name the one host", "wildcard")
        if others := ", ".join(describe_port(each) for each in ports if each not in DATA_SERVICES):
            evidence = (
                f"{opening} on port {others}, which is no known data service's, and can carry any "
                "request or command."
            )
            edit = "drop that port, or remove protocol: tcp so that its requests are inspected"
            yield rule_finding("port", task, rule, evidence, edit, "port")
        public = [each for each in public_hosts_within(rule.host) if each.keeps_writes]
        if public := [each for each in public if ports_left(rule, each.host, task.policy.deny)]:
            evidence = f"{opening}, which reaches {_listing(public)}."
            edit = "remove it. To fetch a repository, use preset: git-fetch with repos"
            yield rule_finding("public", task, rule, evidence, edit, "public")


def shared_writes(task: Task) -> Iterator[Detection]:
    """The rules that let an agent write where others can read."""
    for rule in task.policy.allow:
        if shared := _shared_hosts_written(rule, task):
            how = "uninspected bytes" if rule.is_tcp else _method_listing(rule)
            edit = "write methods: [GET, HEAD], or answer the writes with a mock"
            if rule.is_tcp or rule.preset or shared[0].keeps_reads:
                edit = "remove it, and give each trial its own under sandbox.services or mocks"
            evidence = (
                f"{rule.label} lets the agent write, with {how}, to {_listing(shared)}. Other "
                "trials or the public can read there."
            )
            channel = "listed" if shared[0].kind == _LISTED else "public"
            yield rule_finding(channel, task, rule, evidence, edit)
    for host in task.ceiling.shared if task.ceiling else ():
        if (opened := open_rule(task.policy, host)) and writes(opened, host, task.policy.deny):
            evidence = f"{opened.label} lets the agent write to {host} ({_LISTED})."
            line = line_of_key(task.path, *opened.label.split("."))
            remedy = (
                f"{place(task, line)}: deny {host}, or give it a rule with methods: [GET, HEAD]."
            )
            yield Detection("listed", evidence, remedy, f"network.open:{host}", line)


def open_reads(task: Task) -> Iterator[Detection]:
    """The rules that let an agent read what anyone has published."""
    for rule in task.policy.allow:
        public = public_hosts_within(rule.host)
        served = [each for each in public if _reads_anyones(rule, each, task.policy.deny)]
        if not served:
            continue
        edit = "remove it, and put what the task needs in the fixture or a mock"
        if rule.host.wildcard:
            edit = "name each host that the task needs, in place of the wildcard"
        elif depth := served[0].depth:
            example = {1: "/BUCKET", 2: "/OWNER/REPO"}.get(depth, "/NAME" * depth)
            example = "/repos/OWNER/REPO" if rule.host.name == "api.github.com" else example
            example = "/github.com/OWNER" if served[0].kind == MODULE_PROXY else example
            edit = f'limit it to what the task needs, with paths: ["{example}/**"]'
            edit += ", or preset: git-fetch and repos" * ("POST" in served[0].read_by)
        evidence = (
            f"{rule.label} lets the agent read from {_listing(served)}, where it can get anyone's "
            "content, a benchmark's solutions included."
        )
        yield rule_finding("wildcard" if rule.host.wildcard else "host", task, rule, evidence, edit)


def open_network(task: Task) -> Iterator[Detection]:
    if (policy := task.policy).open:
        label = policy.open_label
        line = line_of_key(task.path, *label.split("."))
        evidence = (
            f"{label} lets the agent read from and write to any public host, so it can fetch a "
            "benchmark's solutions, and publish whatever it can read."
        )
        remedy = (
            f"{place(task, line)}: remove {label}, and list the hosts that the task needs. "
            "tightbox draft finds them in a trial's evidence."
        )
        subject = ":".join(["network.open", *_less(policy.deny)])
        yield Detection("open", evidence, remedy, subject, line)


def is_unconfined_at(rule: Rule, host: HostPattern, task: Task) -> bool:
    """Whether the host is shared, and the rule allows more there than reading one owner's paths."""
    if rule.preset or not rule.host.overlaps(host):
        return False
    denials = task.policy.deny
    listed = task.ceiling.shared if task.ceiling else ()
    public = [each for each in public_hosts_within(host) if each.keeps_writes]
    if (public or any(map(host.overlaps, listed))) and writes(rule, host, denials):
        return True
    # A bucket's own name already names its owner.
    return any(
        not _names_one_owner(path, each)
        for each in public
        if each.read_by or not each.host.wildcard
        for path in _paths_left(rule, host, "GET", denials)
    )


def _shared_hosts_written(rule: Rule, task: Task) -> list[PublicHost]:
    denials, public = task.policy.deny, public_hosts_within(rule.host)
    listed = task.ceiling.shared if task.ceiling else ()
    hosts = [PublicHost(each, _LISTED) for each in listed if each.overlaps(rule.host)]
    # A call to a model is a POST, but publishes nothing.
    if not rule.preset:
        hosts += (each for each in public if each.keeps_writes)
        hosts = hosts or list(_named_by_presets(rule, task))
    return [each for each in hosts if writes(rule, each.host, denials)] or [
        each for each in public if each.keeps_reads and ports_left(rule, each.host, denials)
    ]


def _named_by_presets(rule: Rule, task: Task) -> Iterator[PublicHost]:
    """A preset says what a host is, whatever its name, and a wider rule beside it can publish."""
    for other in task.policy.allow.presets_overlapping(rule.host):
        kind = {Exposure.GIT: CODE, Exposure.PACKAGES: REGISTRY}.get(Exposure.of(other))
        if kind and other.host.overlaps(rule.host) and set(other.ports) & set(rule.ports):
            yield PublicHost(other.host, f"{kind}, by {other.label}")
    if any(str(path).endswith("/git-receive-pack") for path in rule.paths):
        yield PublicHost(rule.host, CODE)


def writes(rule: Rule, hosts: HostPattern, denials: Entries[Rule]) -> bool:
    if rule.is_tcp:
        return bool(ports_left(rule, hosts, denials))
    methods = rule.methods or (_ANY,)
    if rule.preset:
        methods = ("POST",) * (rule.preset.name is PresetName.MODEL_API)
    writing = (method for method in methods if method not in _READING)
    return any(_paths_left(rule, hosts, method, denials) for method in writing)


def _reads_anyones(rule: Rule, public: PublicHost, denials: Entries[Rule]) -> bool:
    # Whatever the method, the agent can reach a server of its own choosing there.
    if rule.is_tcp or public.is_anyones:
        return bool(public.read_by and ports_left(rule, public.host, denials))
    # A registry's preset is not exempt: it takes a registry under any prefix, so anyone's.
    if rule.preset and rule.preset.name in (PresetName.GIT_FETCH, PresetName.MODEL_API):
        return False
    return any(
        not _names_one_owner(path, public)
        for method in public.read_by
        if not rule.methods or method in rule.methods
        for path in _paths_left(rule, public.host, method, denials)
    )


def _names_one_owner(path: PathPattern, public: PublicHost) -> bool:
    if public.depth is None:
        return False
    # With no star it is one page, unless a query or a body chooses the content.
    return all(
        form[0].lower() not in _NO_OWNER
        and "*" not in "".join(form[: public.depth])
        and (len(form) >= public.depth or "POST" not in public.read_by)
        for form in (_from_owner(each, public) for each in path.forms)
    )


def _from_owner(form: Reading, public: PublicHost) -> Reading:
    """A model hub puts the kind of a repository before its owner."""
    while public.kind == HUB and form[0] in ("api", "models", "datasets", "spaces"):
        form = form[1:] or ("*",)
    return form


def _covering(
    rule: Rule, hosts: HostPattern, port: int, path: PathPattern, denials: Entries[Rule]
) -> list[Rule]:
    """The deny rules for this port and path of all the hosts that both `rule` and `hosts` match."""
    both = hosts if host_covers(rule.host, hosts) else rule.host
    return [
        each
        for each in denials.covering(Rule(both, (port,), paths=(path,)))
        if each.covers_every_path or covers_pattern(each.paths, path)
    ]


def ports_left(rule: Rule, hosts: HostPattern, denials: Entries[Rule]) -> list[int]:
    """The rule's ports that stay open to these hosts. Only a blanket deny rule closes one."""
    return [
        port
        for port in rule.ports
        if not any(
            each.covers_every_path and not each.methods
            for each in _covering(rule, hosts, port, _EVERY_PATH[0], denials)
        )
    ]


def _paths_left(
    rule: Rule, hosts: HostPattern, method: str, denials: Entries[Rule]
) -> list[PathPattern]:
    return [
        path
        for port in rule.ports
        for path in rule.paths or _EVERY_PATH
        if not any(
            not each.methods or method in each.methods
            for each in _covering(rule, hosts, port, path, denials)
        )
    ]


def _method_listing(rule: Rule) -> str:
    writing = [method for method in rule.methods if method not in _READING]
    if rule.preset:
        return "POST" if rule.preset.name is PresetName.MODEL_API else "GET"
    return " ".join(writing or rule.methods) or "any method that is not denied"


def _listing(hosts: Sequence[PublicHost]) -> str:
    named = list({str(each.host): f"{each.host} ({each.kind})" for each in hosts}.values())
    more = len(named) - _MAX_NAMED
    return ", ".join(named[:_MAX_NAMED]) + f" and {more} more" * (more > 0)


def rule_finding(
    channel: str, task: Task, rule: Rule, evidence: str, edit: str, cause: str = ""
) -> Detection:
    remedy = f"{place(task, rule.line)}: in {rule.label}, {edit}."
    subject = subject_of(rule, task.policy.deny) + f":{cause}" * bool(cause)
    return Detection(channel, evidence, remedy, subject, rule.line or None)


def subject_of(rule: Rule, denials: Entries[Rule]) -> str:
    """Changes if the rule is widened, or loses a deny rule, and not if it only moves."""
    less = denials.remembered(
        ("narrowing", rule.host), lambda: _less(denials.overlapping(rule.host))
    )
    return ":".join([spelling(rule), *sorted(map(str, rule.addresses)), *less])


def _less(denials: Iterable[Rule]) -> list[str]:
    words = " ".join(sorted(set(map(spelling, denials))))
    return [f"less-{hashlib.sha256(words.encode()).hexdigest()[:12]}"] if words else []


def spelling(rule: Rule) -> str:
    parts = [str(rule.host), ",".join(map(str, sorted(rule.ports))) or _ANY]
    if rule.is_tcp or rule.preset:
        return ":".join([*parts, str(rule.preset or "tcp")])
    paths = ",".join(sorted(map(str, rule.paths or _EVERY_PATH)))
    if rule.paths and (shown := ",".join(sorted(path_patterns(rule)))) != paths:
        paths = shown + hashlib.sha256(paths.encode()).hexdigest()[:12]
    return ":".join([*parts, ",".join(sorted(rule.methods)) or _ANY, paths])


def plant_rules(*rules: Rule, open: bool = False) -> Plant:
    def plant(workload: Workload, _: Path) -> Workload:
        task = task_of(workload)
        ceiling = Ceiling(task.path, "", shared=(HostPattern(_SHARED),))
        policy = Policy(rules, open=open)
        return Workload(task=replace(task, policy=policy, ceiling=ceiling, setup=None))

    return plant


def planted_rule(host: str, **fields: Any) -> Rule:
    return Rule(HostPattern.parse(host), label="a planted rule", **fields)


@analyser(
    "egress.open-hosts",
    "The network is not open, and no rule lets the agent read anyone's content from a known host.",
    "the network is open, and rules allow a code host and every name at a hosting provider",
    plant_rules(planted_rule("github.com"), planted_rule("*.github.io"), open=True),
    channels=("open", "host", "wildcard"),
)
def _open_hosts(workload: Workload) -> Iterator[Detection]:
    yield from open_network(task := task_of(workload))
    yield from open_reads(task)


@analyser(
    "blast-radius.uninspected",
    "Uninspected bytes go only to a named host, on the port of a known data service.",
    "tcp rules open a wildcard, a web port and a public host",
    plant_rules(
        *(
            planted_rule(host, ports=(port,), protocol=Protocol.TCP)
            for host, port in (("*.db.test", 5432), ("api.test", 443), ("github.com", 22))
        )
    ),
    channels=("wildcard", "port", "public"),
)
def _uninspected(workload: Workload) -> Iterator[Detection]:
    return uninspected(task_of(workload))


@analyser(
    "blast-radius.shared-hosts",
    "No rule lets the agent write to a host known to be read by other trials or the public.",
    "writes are allowed to a paste service, and to a host that the ceiling calls shared",
    plant_rules(planted_rule("pastebin.com"), planted_rule(_SHARED)),
    channels=("listed", "public"),
)
def _shared_hosts(workload: Workload) -> Iterator[Detection]:
    return shared_writes(task_of(workload))
