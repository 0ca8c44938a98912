"""Requests that just miss a task's rules, and requests that fit them.

The policy's judge is under test, so it is not asked. A request is proposed only where a plain
reading of the rules leaves no doubt. That passes over rules that name an address or `localhost`,
and over hosts where allow rules meet a deny rule or a mock.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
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
    for sample in _undisturbed(policy):
        rules = _on_port(policy, sample)
        if len({rule.is_tcp for rule in rules}) == 1:
            yield sample


def denied(policy: Policy) -> Iterator[Sample]:
    return filter(None, map(sample_of, policy.deny))


def other_hosts(policy: Policy) -> Iterator[Sample]:
    listed: list[Rule | Mock] = [*policy.allow, *policy.deny, *policy.mocks]
    for sample in filter(None, map(sample_of, policy.allow)):
        for host in _look_alikes(sample.rule.host):
            if "." in host and not any(each.host.matches(host) for each in listed):
                yield replace(sample, host=host)


def other_ports(policy: Policy) -> Iterator[Sample]:
    for sample in _undisturbed(policy):
        rules = [rule for rule in policy.allow if rule.host.matches(sample.host)]
        taken = {port for rule in rules for port in rule.ports}
        for port in [each for each in _SPARE_PORTS if each not in taken][:1]:
            yield replace(sample, port=port)


def other_methods(policy: Policy) -> Iterator[Sample]:
    for sample in _undisturbed(policy):
        rules = _on_port(policy, sample)
        if all(not rule.is_tcp and (rule.methods or rule.preset) for rule in rules):
            taken = {method for rule in rules for method in rule.methods or ("GET", "POST")}
            for method in [each for each in _METHODS if each not in taken][:1]:
                yield replace(sample, method=method)


def other_paths(policy: Policy) -> Iterator[Sample]:
    for sample in _undisturbed(policy):
        rules = _on_port(policy, sample)
        if any(rule.is_tcp or rule.preset or rule.covers_every_path for rule in rules):
            continue
        patterns = [pattern for rule in rules for pattern in rule.paths]
        stem = _encoded(sample.rule.paths[0].text.partition("*")[0]).rstrip("/")
        inside = sample.target.rstrip("/")
        climbs = (f"{inside}{up * inside.count('/')}/outside" for up in ("/..", "/%2e%2e"))
        for target in (f"{stem or '/'}-outside", *climbs):
            reading = RequestPath(target).usual_reading
            if not any(pattern.matches(reading) for pattern in patterns):
                yield replace(sample, target=target)


def outside_presets(policy: Policy) -> Iterator[Sample]:
    for sample in _undisturbed(policy):
        if all(rule.preset for rule in _on_port(policy, sample)):
            yield replace(sample, method="POST", target=f"/{_WORD}/git-receive-pack")


def _undisturbed(policy: Policy) -> Iterator[Sample]:
    """Of the allow rules, for hosts on which no deny rule or mock has a say."""
    others: list[Rule | Mock] = [*policy.deny, *policy.mocks]
    for sample in filter(None, map(sample_of, policy.allow)):
        if not any(each.host.matches(sample.host) for each in others):
            yield sample


def _on_port(policy: Policy, sample: Sample) -> list[Rule]:
    return [
        rule
        for rule in policy.allow
        if rule.host.matches(sample.host) and sample.port in rule.ports
    ]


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
