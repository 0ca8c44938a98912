"""Reads the `network` and `production` sections, and rules wherever they stand."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path

from tightbox.netpolicy.addresses import Network, is_off_limits
from tightbox.netpolicy.decision import OnDeny
from tightbox.netpolicy.errors import Problem, TaskError, quoted
from tightbox.netpolicy.index.entries import indexed
from tightbox.netpolicy.mocks.spec import Fault, FaultKind
from tightbox.netpolicy.names import BadName, HostPattern, is_address, split_authority
from tightbox.netpolicy.paths import FEW, BadPath, ManyPaths, PathPattern
from tightbox.netpolicy.policy import DEFAULT_ASK_TIMEOUT, DEFAULT_IDLE_TIMEOUT, Policy
from tightbox.netpolicy.presets.hosted_tools import TOOL_NAME, misspelt_tool, tool_family
from tightbox.netpolicy.presets.match import REGISTRIES
from tightbox.netpolicy.presets.model_api import PROVIDER_PORTS, is_model_rule
from tightbox.netpolicy.presets.registries import REPOSITORY
from tightbox.netpolicy.rules import (
    WEB_PORTS,
    Budget,
    Mock,
    OnLeak,
    Preset,
    PresetName,
    Protocol,
    Rule,
)
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.site import Production, UpstreamProxy
from tightbox.netpolicy.taskfile import keys, scalars
from tightbox.netpolicy.taskfile.nodes import Node, Section, Source, closest, node_of
from tightbox.netpolicy.taskfile.synthetic_range import conflicts_with_range, read_synthetic_range
from tightbox.netpolicy.urls import split_url
from tightbox.system.layout import NAME_POOL

_MAX_DELAY = 600
_RATE = re.compile(r"([0-9]{1,3}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}) *(%?)")

_EXAMPLE = "http://proxy.example.com:3128"

_REQUEST_KEYS = ("methods", "method", "paths", "path")
_COMMON_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE")
# Real methods that would otherwise be taken for a misspelling of a common one.
_LOOKALIKE_METHODS = ("PROPPATCH", "REPORT")

_PRESET_KEYS = {
    "repos": (PresetName.GIT_FETCH,),
    "tools": (PresetName.MODEL_API,),
    "deny_packages": tuple(REGISTRIES),
}


@dataclass(frozen=True, slots=True)
class NetworkSection:
    allow: tuple[Rule, ...] = ()
    deny: tuple[Rule, ...] = ()
    extra_ca: str | None = None
    upstream_proxy: UpstreamProxy | None = None
    budget: Budget | None = None
    on_deny: OnDeny = OnDeny.EXPLAIN
    idle_timeout: float = DEFAULT_IDLE_TIMEOUT
    ask_timeout: float = DEFAULT_ASK_TIMEOUT
    synthetic_range: IPv4Network = NAME_POOL
    open: bool = False


def read_network(node: Node) -> NetworkSection:
    section = node.section(keys.NETWORK)
    on_deny = OnDeny(section.choice("on_deny"))
    extra_ca, upstream_proxy = section.read("upstream", read_upstream, (None, None))
    return NetworkSection(
        allow=section.each("allow", read_allow_rule),
        deny=section.each("deny", read_deny_rule),
        extra_ca=extra_ca,
        upstream_proxy=upstream_proxy,
        budget=section.read("budget", scalars.read_budget, None),
        on_deny=on_deny,
        idle_timeout=section.read("idle_timeout", scalars.read_duration, DEFAULT_IDLE_TIMEOUT),
        ask_timeout=section.read("ask_timeout", scalars.read_duration, DEFAULT_ASK_TIMEOUT),
        synthetic_range=section.read("synthetic_range", read_synthetic_range, NAME_POOL),
        open=section.flag("open"),
    )


def changed_policy(
    current: Policy, allow: object, deny: object | None = None, *, open: bool = False
) -> Policy:
    """Take values shaped like a task's `network.allow` and `network.deny`, or raise `TaskError`.

    With `deny` None the current deny rules stay. An open network does not.
    """
    source = Source(folder=Path())

    def rules(value: object, where: str, read: Callable[[Node], Rule]) -> tuple[Rule, ...]:
        with source.collect_errors():
            return node_of(value, source, where).each(read)
        return ()

    policy = current.with_rules(
        rules(allow, "network.allow", read_allow_rule),
        current.deny if deny is None else rules(deny, "network.deny", read_deny_rule),
    )
    policy.open = open
    if problems := [
        *source.problems,
        *conflicts_with_tcp_rules(policy),
        *conflicts_with_range(policy),
    ]:
        raise TaskError(Path("set_network"), [replace(each, line=None) for each in problems])
    return policy


def read_upstream(node: Node) -> tuple[str | None, UpstreamProxy | None]:
    """The extra authorities, and the proxy."""
    section = node.section(keys.UPSTREAM)
    extra_ca = section.read("extra_ca", scalars.read_authorities, None)
    variable = section.read("proxy_auth_from_env", scalars.read_caller_variable, None)
    resolves = section.choice("resolve") == "proxy"
    if "proxy" in section:
        return extra_ca, UpstreamProxy(*_read_proxy(section["proxy"]), variable, resolves)
    if variable or resolves:
        key = "resolve" if resolves else "proxy_auth_from_env"
        raise section[key].error(f'needs a proxy. Add "proxy: {_EXAMPLE}", or remove it.')
    return extra_ca, None


def _read_proxy(node: Node) -> tuple[str, int]:
    # No message repeats the value, since it may hold a password.
    if isinstance(node.value, str) and "@" in node.value:
        raise node.error(
            "holds a user name or password, which do not belong in a task. Put user:password in "
            "a variable, and name that in network.upstream.proxy_auth_from_env."
        )
    scheme, authority, rest = split_url(node.word())
    if scheme not in ("", "http"):
        raise node.error(f"is a {scheme}:// URL, which is not supported. Write {_EXAMPLE}.")
    if rest not in ("", "/"):
        raise node.error(f"has a path. Write just a host and port, like {_EXAMPLE}.")
    try:
        host, port = split_authority(authority)
    except BadName as error:
        raise node.error(f"is not a host: {error}. Write one like {_EXAMPLE}.") from None
    if port is None:
        raise node.error(f"has no port, and clients disagree on a default. Write {_EXAMPLE}.")
    return host, port


def read_allow_rule(node: Node) -> Rule:
    section = _rule_section(node, keys.ALLOW_RULE)
    addresses = section.each("addresses", _read_opened_range)
    budget = section.read("budget", scalars.read_budget, None)
    on_leak = OnLeak(section.choice("on_leak"))
    protocol = Protocol(section.choice("protocol"))
    rule = _read_rule(section, grants_access=True)
    if protocol == Protocol.TCP:
        _refuse_keys(
            section, (*_REQUEST_KEYS, "preset", "on_leak", "faults"), "a tcp rule reads nothing"
        )
        if not (rule.ports or "ports" in section or "port" in section):
            raise node.error('is a tcp rule with no ports. Add them, like "ports: [5432]".')
    if preset := _read_preset(section):
        _refuse_keys(section, _REQUEST_KEYS, "a preset sets the methods and paths")
    # An agent that prints its environment puts every canary into its conversation.
    if preset and preset.name is PresetName.MODEL_API and "on_leak" not in section:
        on_leak = OnLeak.PASS
    return replace(
        rule,
        ports=rule.ports or WEB_PORTS,
        addresses=addresses,
        protocol=protocol,
        on_leak=on_leak,
        preset=preset,
        budget=budget,
        ask=section.flag("ask"),
        faults=section.each("faults", read_fault),
    )


def read_deny_rule(node: Node) -> Rule:
    section = _rule_section(node, keys.DENY_RULE)
    severity = Severity(section.choice("severity"))
    return replace(_read_rule(section, grants_access=False), severity=severity)


def _rule_section(node: Node, table: keys.Table) -> Section:
    if not node.is_mapping:
        node.word()  # So that a bad bare value is reported as the rule, and not as its host.
    return node.section(table)


def _read_rule(section: Section, *, grants_access: bool) -> Rule:
    methods = _read_filter(section, "method", read_method, split=True)
    paths = _read_filter(section, "path", read_path, split=False)
    paths = ManyPaths(paths) if len(paths) > FEW else paths
    host, ports = read_endpoint(section, grants_access=grants_access)
    return Rule(host, ports, methods, paths, label=section.node.where, line=section.node.line)


def _refuse_keys(section: Section, names: tuple[str, ...], cause: str) -> None:
    for key in names:
        if key in section:
            raise section[key].error(f"cannot apply, since {cause}. Remove it.")


def _read_filter[T](
    section: Section, singular: str, read: Callable[[Node], T], *, split: bool
) -> tuple[T, ...]:
    """A list that narrows a rule, under its singular or its plural key."""
    plural = f"{singular}s"
    if singular in section and plural in section:
        raise section[singular].error(f'is given beside "{plural}". Keep one of them.')

    def read_list(node: Node) -> tuple[T, ...]:
        if split and isinstance(node.value, str) and not node.is_null:
            words = re.findall(r"[^\s,]+", node.word())
            node = replace(node, value=[replace(node, value=w) for w in words], is_plain=False)
        if not node.items():
            raise node.error(
                f"is empty, which could mean all or none. List some {plural}, or remove the key."
            )
        return tuple(dict.fromkeys(node.each(read)))

    return section.read(singular if singular in section else plural, read_list, ())


def read_endpoint(section: Section, *, grants_access: bool) -> tuple[HostPattern, tuple[int, ...]]:
    """The host of a rule or mock, and the ports that it states, if any."""
    ports = _read_filter(section, "port", lambda port: port.integer(range(1, 65536)), split=True)
    host, port = scalars.read_host(section["host"], grants_access=grants_access)
    if port and ports and set(ports) != {port}:
        raise section["host"].error(
            f'implies port {port}, but other ports are listed. Write just "{host}".'
        )
    return host, (port,) if port else tuple(sorted(ports))


def read_method(node: Node) -> str:
    method = node.word().upper()
    if method in ("*", "ANY", "ALL"):
        raise node.bad_value("which is not a method. Leave the key out to cover every method.")
    if method == "CONNECT":
        raise node.bad_value("which is always refused. Name the tunnel's own host instead.")
    if not re.fullmatch(r"[A-Z][A-Z_-]*", method):
        raise node.bad_value("which is not one method. Write one like GET.")
    # A misspelt method would leave a deny rule with nothing to match.
    is_known = method in _COMMON_METHODS + _LOOKALIKE_METHODS
    if not is_known and (close := closest(method, _COMMON_METHODS, 0.65)):
        raise node.bad_value(f'which is not a known method. Did you mean "{close}"?')
    return method


def read_path(node: Node) -> PathPattern:
    text = node.word()
    if re.search(r"[\s,]/", text):
        raise node.bad_value('which looks like several paths. Write a list: ["/a", "/b"].')
    try:
        return PathPattern.parse(text)
    except BadPath as error:
        raise node.bad_value(
            f"which is not a path pattern: {error}. Write {quoted(_respelt(text))}."
        ) from None


def _respelt(text: str) -> str:
    path = re.split(r"[?#;]", re.sub(r"^\w+://[^/]*", "", text))[0].replace("\\", "/")
    path = re.sub(r"/+", "/", "/" + re.sub(r"\*\*+", "/**/", path)).replace("/./", "/")
    path = path.removesuffix("/") if path.endswith("**/") else path
    try:
        return PathPattern.parse("/**" if text == "*" else path).text
    except BadPath:
        return "/v1/**"


def _read_opened_range(node: Node) -> Network:
    block = scalars.read_range(node)
    if block.num_addresses == 1 and is_off_limits(block.network_address):
        raise node.bad_value(
            "a cloud metadata, multicast or unspecified address, which no rule opens. Remove it."
        )
    return block


def _read_preset(section: Section) -> Preset | None:
    name = PresetName(section["preset"].choice(list(PresetName))) if "preset" in section else None
    for key, owners in _PRESET_KEYS.items():
        if key in section and name not in owners:
            raise section[key].error(f"needs the preset {' or '.join(owners)}. Remove it.")
    if name is None:
        return None
    if name is PresetName.GIT_FETCH and not ("repos" in section and section["repos"].items()):
        raise section.node.error('names no repository. Add "repos: [org/project]".')
    repos = section.each("repos", _read_repository)
    tools = section.each("tools", _read_tool)
    denied = section.each("deny_packages", lambda node: _read_package(node, name))
    return Preset(name, *(tuple(sorted(set(names))) for names in (repos, tools, denied)))


def _read_tool(node: Node) -> str:
    tool = tool_family(node.word())
    if not TOOL_NAME.fullmatch(tool):
        raise node.bad_value("which is not one tool. Write a list like [web_search, mcp].")
    if close := misspelt_tool(tool):
        raise node.bad_value(f'which is not a known tool. Did you mean "{close}"?')
    return tool


def _read_package(node: Node, preset: PresetName) -> str:
    registry = REGISTRIES[preset]
    if not registry.name_pattern.fullmatch(node.word()):
        raise node.bad_value(
            "which is not one package's name. Write each name alone, with no version or wildcard."
        )
    return registry.normalise(node.word())


def _read_repository(node: Node) -> str:
    name = node.word().strip("/").removesuffix(".git")
    if not REPOSITORY.fullmatch(name):
        raise node.bad_value(
            'which is not one repository\'s path. Write one like "org/project", with no host '
            "and no wildcard."
        )
    return name


def read_fault(node: Node) -> Fault:
    section = node.section(keys.FAULT)
    kinds = [kind for kind in FaultKind if kind in section]
    if len(kinds) != 1:
        raise node.error(
            "must have one of delay, status, reset and cut. Give each fault an entry of its own, "
            "like {status: 503, rate: 10%}."
        )
    kind, value, rate = kinds[0], section[kinds[0]], section.read("rate", _read_rate, 1.0)
    if kind is FaultKind.DELAY:
        if not 1 <= len(ends := value.items()) <= 2:
            raise value.error("is not a delay. Write one like 2s, or a range like [1s, 5s].")
        seconds = sorted(map(read_delay, ends))
        return Fault(kind, rate, seconds=(seconds[0], seconds[-1]))
    if kind is FaultKind.STATUS:
        return Fault(kind, rate, status=value.integer(keys.FAULT_STATUSES))
    if kind is FaultKind.CUT and value.word()[0].isdigit():
        return Fault(kind, rate, after=0 if value.word() == "0" else scalars.read_size(value))
    if not value.flag():
        raise value.bad_value("which injects nothing. Write true, or remove the fault.")
    return Fault(kind, rate)


def read_delay(node: Node) -> float:
    seconds = 0.0 if node.word() in ("0", "0s", "0ms") else scalars.read_duration(node)
    if seconds > _MAX_DELAY:
        raise node.bad_value(f"which is over {_MAX_DELAY // 60}m. Shorten it.")
    return seconds


def _read_rate(node: Node) -> float:
    found = _RATE.fullmatch(node.word())
    if not found or (rate := float(found[1]) / (100 if found[2] else 1)) > 1:
        raise node.bad_value("which is not a share of the requests. Write one like 0.1 or 10%.")
    return rate


def conflicts_with_tcp_rules(policy: Policy) -> Iterator[Problem]:
    """Nothing is read under a tcp rule, so whatever needs a request would silently not apply."""
    if not (tcp_rules := [rule for rule in policy.allow if rule.is_tcp]):
        return
    allow = indexed(rule for rule in policy.allow if not rule.is_tcp)
    deny = indexed(rule for rule in policy.deny if rule.methods or not rule.covers_every_path)
    for rule in tcp_rules:
        # A model rule binds more ports than it names.
        ports = rule.ports if PROVIDER_PORTS.isdisjoint(rule.ports) else ()
        need_requests: list[Rule | Mock] = [
            *allow.overlapping(rule.host, ports),
            *policy.mocks.overlapping(rule.host, rule.ports),
            *deny.overlapping(rule.host, rule.ports),
        ]
        for other in need_requests:
            shared = [port for port in rule.ports if not other.ports or port in other.ports]
            if not shared and isinstance(other, Rule) and is_model_rule(other):
                shared = [port for port in rule.ports if port in PROVIDER_PORTS]
            if shared and rule.host.overlaps(other.host):
                place = f" (line {other.line})" if other.line else ""
                yield Problem(
                    rule.line,
                    f"{rule.label} passes port {shared[0]} of {rule.host} uninspected, so "
                    f"{other.label}{place} could not be enforced there. "
                    "Give the two different ports or hosts, or remove one.",
                )
                break


def read_production(node: Node) -> Production:
    """Sort the entries into hosts, ranges and host paths, by their shape."""
    entries = tuple(dict.fromkeys(node.each(_read_production_entry)))
    return Production(
        hosts=tuple(entry for entry in entries if isinstance(entry, HostPattern)),
        ranges=tuple(entry for entry in entries if isinstance(entry, IPv4Network | IPv6Network)),
        paths=tuple(entry for entry in entries if isinstance(entry, Path)),
    )


def _read_production_entry(node: Node) -> HostPattern | Network | Path:
    text = node.word()
    if text.startswith(("/", "~", "./", "../")) or text in (".", ".."):
        if "*" in text:
            raise node.bad_value("but a path here has no wildcards. Name the folder that holds it.")
        return node.host_path()
    if "://" not in text and "/" in text.rstrip("/"):
        if is_address(text.partition("/")[0]):
            return scalars.read_range(node)
        raise node.bad_value(
            'which could be a host or a path. Write just the host, or start the path with "./".'
        )
    host, _ = scalars.read_host(node, grants_access=False)
    return ip_network(host.name) if is_address(host.name) else host
