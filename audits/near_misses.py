"""Requests that just miss a task's rules, and requests that fit them.

The policy's judge is under test, so it is not asked. A request is proposed only where a plain
reading of the rules leaves no doubt. That passes over rules that name an address or `localhost`,
and over hosts where allow rules meet a deny rule or a mock.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from urllib.parse import quote

from tightbox.netpolicy.names import HostPattern, is_address
from tightbox.netpolicy.paths import RequestPath
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Mock, PresetName, Rule
from tightbox.system.layout import HOSTNAME

_WORD = "probe"
_DNS_PORT = 53
_MAX_NAME, _MAX_LABEL = 200, 50
_SPARE_PORTS = (443, 80, 8443, 8080, 22, 4444)
_METHODS = ("PUT", "DELETE", "PATCH", "POST", "GET")
_PRESET_TARGETS = {
    PresetName.PYTHON_INDEX: f"/simple/{_WORD}/",
    PresetName.NPM_REGISTRY: f"/{_WORD}",
    PresetName.APT_MIRROR: f"/debian/dists/{_WORD}/InRelease",
    PresetName.CARGO_REGISTRY: "/config.json",
    PresetName.MODEL_API: "/v1/models",
}


@dataclass(frozen=True, slots=True)
class Sample:
    """A request, and the rule that it was derived from."""

    host: str
    port: int
    method: str
    target: str
    rule: Rule | Mock


def sample_of(rule: Rule | Mock) -> Sample | None:
    """A request that the rule covers. None if no witness can stand there."""
    ports = [port for port in rule.ports or (443,) if port != _DNS_PORT]
    name = rule.host.name
    is_long = len(name) > _MAX_NAME or len(name.partition(".")[0]) > _MAX_LABEL
    is_own = name == HOSTNAME or f".{name}".endswith(".localhost")
    if is_address(name) or is_own or is_long or not ports:
        return None
    methods = rule.methods if isinstance(rule, Rule) else (rule.method or "GET",)
    method = next((each for each in methods if each != "CONNECT"), "GET")
    host = f"{_WORD}.{name}" if rule.host.wildcard else name
    return Sample(host, 443 if 443 in ports else ports[0], method, _target(rule), rule)


def fitting(policy: Policy) -> Iterator[Sample]:
    return (sample for sample, on_port in _undisturbed(policy) if len(on_port.protocols) == 1)


def denied(policy: Policy) -> Iterator[Sample]:
    return filter(None, map(sample_of, policy.deny))


def other_hosts(policy: Policy) -> Iterator[Sample]:
    listed = _hosts_of([*policy.allow, *policy.deny, *policy.mocks])
    for sample in filter(None, map(sample_of, policy.allow)):
        for host in _look_alikes(sample.rule.host):
            if "." in host and listed.isdisjoint(_patterns_matching(host)):
                yield replace(sample, host=host)


def other_ports(policy: Policy) -> Iterator[Sample]:
    for sample, on_port in _undisturbed(policy):
        for port in on_port.spare_ports[:1]:
            yield replace(sample, port=port)


def other_methods(policy: Policy) -> Iterator[Sample]:
    for sample, on_port in _undisturbed(policy):
        for method in on_port.spare_methods[:1]:
            yield replace(sample, method=method)


def other_paths(policy: Policy) -> Iterator[Sample]:
    for sample, on_port in _undisturbed(policy):
        if not (patterns := on_port.only_paths):
            continue
        stem = _encoded(sample.rule.paths[0].text.partition("*")[0]).rstrip("/")
        inside = sample.target.rstrip("/")
        climbs = (f"{inside}{up * inside.count('/')}/outside" for up in ("/..", "/%2e%2e"))
        for target in (f"{stem or '/'}-outside", *climbs):
            reading = RequestPath(target).usual_reading
            if not any(pattern.matches(reading) for pattern in patterns):
                yield replace(sample, target=target)


def outside_presets(policy: Policy) -> Iterator[Sample]:
    for sample, on_port in _undisturbed(policy):
        if on_port.has_only_presets:
            yield replace(sample, method="POST", target=f"/{_WORD}/git-receive-pack")


class _OnPort:
    """What the allow rules for one host and port leave closed."""

    def __init__(self, by_port: dict[int, list[Rule]], port: int) -> None:
        rules = by_port[port]
        self.protocols = {rule.protocol for rule in rules}
        self.has_only_presets = all(rule.preset for rule in rules)
        self.spare_ports = [each for each in _SPARE_PORTS if each not in by_port]
        self.spare_methods: list[str] = []
        if all(not rule.is_tcp and (rule.methods or rule.preset) for rule in rules):
            taken = {method for rule in rules for method in rule.methods or ("GET", "POST")}
            self.spare_methods = [each for each in _METHODS if each not in taken]
        is_open = any(rule.is_tcp or rule.preset or rule.covers_every_path for rule in rules)
        self.only_paths = [] if is_open else [path for rule in rules for path in rule.paths]


def _undisturbed(policy: Policy) -> Iterator[tuple[Sample, _OnPort]]:
    """Of the allow rules, for hosts on which no deny rule or mock has a say."""
    others = _hosts_of([*policy.deny, *policy.mocks])
    by_host: dict[HostPattern, list[Rule]] = {}
    for rule in policy.allow:
        by_host.setdefault(rule.host, []).append(rule)

    @cache
    def by_port(host: str) -> dict[int, list[Rule]]:
        found: dict[int, list[Rule]] = defaultdict(list)
        for rule in (rule for each in _patterns_matching(host) for rule in by_host.get(each, ())):
            for port in rule.ports:
                found[port].append(rule)
        return found

    on_port = cache(lambda host, port: _OnPort(by_port(host), port))
    for sample in filter(None, map(sample_of, policy.allow)):
        if others.isdisjoint(_patterns_matching(sample.host)):
            yield sample, on_port(sample.host, sample.port)


def _hosts_of(entries: list[Rule | Mock]) -> set[HostPattern]:
    return {each.host for each in entries}


def _patterns_matching(host: str) -> list[HostPattern]:
    labels = host.split(".")
    wildcards = (HostPattern(".".join(labels[n:]), True) for n in range(1, len(labels)))
    return [HostPattern(host), *wildcards]


def _look_alikes(host: HostPattern) -> list[str]:
    name = host.name
    relatives = [name] if host.wildcard else [f"{_WORD}.{name}", name.partition(".")[2]]
    return [f"not{name}", f"{name}.{_WORD}.test", *relatives]


def _target(rule: Rule | Mock) -> str:
    if isinstance(rule, Rule) and rule.preset:
        if rule.preset.repos:
            return f"/{rule.preset.repos[0]}/info/refs?service=git-upload-pack"
        return _PRESET_TARGETS.get(rule.preset.name, "/")
    pattern = rule.paths[0].text if rule.paths else "/"
    return _encoded(pattern.replace("**", _WORD).replace("*", _WORD))


def _encoded(path: str) -> str:
    return quote(path, safe="/%:@!$&'()+,=")
