"""The `network` section: allow rules, deny rules and the settings for all traffic.

The `network.upstream` section: whom to trust, and which proxy to go through.

The file of extra certificate authorities that upstream servers may chain to.

The keys of an allow rule that belong to its preset.

The `production` section: hosts, ranges and host paths, told apart by their shape.

Entries that are each valid, but cannot be enforced together.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import TYPE_CHECKING

from tightbox.netpolicy.addresses import Network, is_off_limits
from tightbox.netpolicy.decision import OnDeny, OnLeak, Severity
from tightbox.netpolicy.errors import Problem, TaskError, quoted
from tightbox.netpolicy.names import BadName, HostPattern, is_address, split_authority
from tightbox.netpolicy.paths import BadPath, PathPattern
from tightbox.netpolicy.policy import DEFAULT_ASK_TIMEOUT, DEFAULT_IDLE_TIMEOUT, Policy
from tightbox.netpolicy.presets.match import REGISTRIES
from tightbox.netpolicy.presets.model_api import KNOWN_TOOLS, tool_family
from tightbox.netpolicy.presets.registries import REPOSITORY
from tightbox.netpolicy.rules import WEB_PORTS, Budget, Mock, Preset, PresetName, Protocol, Rule
from tightbox.netpolicy.site import Production, UpstreamProxy
from tightbox.netpolicy.taskfile.nodes import Node, Section, Source, closest, node_of
from tightbox.netpolicy.taskfile.sandbox import read_caller_variable
from tightbox.netpolicy.taskfile.scalars import read_budget, read_duration, read_host, read_range
from tightbox.netpolicy.urls import split_url

if TYPE_CHECKING:
    from tightbox.netpolicy.mocks.spec import Fault


MAX_BUNDLE_BYTES = 4 * 1024 * 1024

_EXAMPLE = "http://proxy.example.com:3128"

_REQUEST_KEYS = ("methods", "method", "paths", "path")
_RULE_KEYS = ("host", "ports", "port", *_REQUEST_KEYS)
_ALLOW_KEYS = ("addresses", "on_leak", "protocol", "budget", "ask", "faults")
_PRESET_KEYS = ("preset", "repos", "tools", "deny_packages")
_COMMON_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE")
# Real methods that would otherwise be taken for a misspelling of a common one.
_LOOKALIKE_METHODS = ("PROPPATCH", "REPORT")

PRESET_KEYS = {
    "repos": (PresetName.GIT_FETCH,),
    "tools": (PresetName.MODEL_API,),
    "deny_packages": tuple(REGISTRIES),
}


def read_authorities(node: Node) -> str:
    """Return the certificates as clean PEM. Anything else in the file, such as a key, is left."""
    # Imported here because few tasks have this key, and the import is slow.
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    path = node.host_path()
    try:
        if not path.is_file():
            raise node.mistake(f"names {path}, which is not a file. Name a PEM file.")
        with path.open("rb") as file:
            data = file.read(MAX_BUNDLE_BYTES + 1)
    except OSError as error:
        raise node.mistake(f"names {path}: {error.strerror}. Name a file you can read.") from None
    if len(data) > MAX_BUNDLE_BYTES:
        raise node.mistake(f"names a file of over {MAX_BUNDLE_BYTES >> 20} MiB. Make it smaller.")

    # PEM is ASCII, so dropping the zero bytes undoes UTF-16.
    pem = data.replace(b"\0", b"")
    try:
        if b"-----BEGIN" in pem:
            certificates = x509.load_pem_x509_certificates(pem)
        else:
            certificates = [x509.load_der_x509_certificate(data)]
    except (ValueError, x509.InvalidVersion):
        raise node.mistake(
            f"names {path}, which holds no valid certificate. "
            'Name a file with a "BEGIN CERTIFICATE" block.'
        ) from None
    return "".join(found.public_bytes(Encoding.PEM).decode() for found in certificates)


def read_upstream(node: Node) -> tuple[str | None, UpstreamProxy | None]:
    """The extra authorities, and the proxy."""
    section = node.section(("extra_ca", "proxy", "proxy_auth_from_env", "resolve"))
    extra_ca = section.read("extra_ca", read_authorities, None)
    variable = section.read("proxy_auth_from_env", read_caller_variable, None)
    resolves = section.read("resolve", lambda n: n.choice(["local", "proxy"]) == "proxy", False)
    if "proxy" in section:
        return extra_ca, UpstreamProxy(*_read_proxy(section["proxy"]), variable, resolves)
    if variable or resolves:
        key = "resolve" if resolves else "proxy_auth_from_env"
        raise section[key].mistake(f'needs a proxy. Add "proxy: {_EXAMPLE}", or remove it.')
    return extra_ca, None


def _read_proxy(node: Node) -> tuple[str, int]:
    # No message repeats the value, since it may hold a password.
    if isinstance(node.value, str) and "@" in node.value:
        raise node.mistake(
            "holds a user name or password, which do not belong in a task. Put user:password in "
            "a variable, and name that in network.upstream.proxy_auth_from_env."
        )
    scheme, authority, rest = split_url(node.word())
    if scheme not in ("", "http"):
        raise node.mistake(f"is a {scheme}:// URL, which is not supported. Write {_EXAMPLE}.")
    if rest not in ("", "/"):
        raise node.mistake(f"has a path. Write just a host and port, like {_EXAMPLE}.")
    try:
        host, port = split_authority(authority)
    except BadName as error:
        raise node.mistake(f"is not a host: {error}. Write one like {_EXAMPLE}.") from None
    if port is None:
        raise node.mistake(f"has no port, and clients disagree on a default. Write {_EXAMPLE}.")
    return host, port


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


def read_network(node: Node) -> NetworkSection:
    section = node.section(
        ("allow", "deny", "on_deny", "upstream", "budget", "idle_timeout", "ask_timeout")
    )
    on_deny = section.read("on_deny", lambda value: value.choice(list(OnDeny)), OnDeny.EXPLAIN)
    extra_ca, upstream_proxy = section.read("upstream", read_upstream, (None, None))
    return NetworkSection(
        allow=section.each("allow", read_allow_rule),
        deny=section.each("deny", read_deny_rule),
        extra_ca=extra_ca,
        upstream_proxy=upstream_proxy,
        budget=section.read("budget", read_budget, None),
        on_deny=OnDeny(on_deny),
        idle_timeout=section.read("idle_timeout", read_duration, DEFAULT_IDLE_TIMEOUT),
        ask_timeout=section.read("ask_timeout", read_duration, DEFAULT_ASK_TIMEOUT),
    )


def read_endpoint(section: Section, *, grants_access: bool) -> tuple[HostPattern, tuple[int, ...]]:
    """The host of a rule or mock, and the ports that it states, if any."""
    ports = _read_limit(section, "port", lambda port: port.integer(1, 65535), split=True)
    host, port = read_host(section["host"], grants_access=grants_access)
    if port and ports and set(ports) != {port}:
        raise section["host"].mistake(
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


def read_allow_rule(node: Node) -> Rule:
    section = _as_mapping(node).section((*_RULE_KEYS, *_ALLOW_KEYS, *_PRESET_KEYS))
    addresses = section.each("addresses", _read_opened_range)
    budget = section.read("budget", read_budget, None)
    on_leak = section.read("on_leak", lambda value: OnLeak(value.choice(list(OnLeak))), None)
    protocol = section.read("protocol", lambda value: value.choice(list(Protocol)), Protocol.HTTP)
    rule = _read_rule(section, grants_access=True)
    if protocol == Protocol.TCP:
        _refuse_keys(
            section, (*_REQUEST_KEYS, "preset", "on_leak", "faults"), "a tcp rule reads nothing"
        )
        if not (rule.ports or "ports" in section or "port" in section):
            raise node.mistake('is a tcp rule with no ports. Add them, like "ports: [5432]".')
    if preset := _read_preset(section):
        _refuse_keys(section, _REQUEST_KEYS, "a preset sets the methods and paths")
    # An agent that prints its environment puts every canary into its conversation.
    is_model = preset is not None and preset.name is PresetName.MODEL_API
    return replace(
        rule,
        ports=rule.ports or WEB_PORTS,
        addresses=addresses,
        protocol=Protocol(protocol),
        on_leak=on_leak or (OnLeak.PASS if is_model else OnLeak.BLOCK),
        preset=preset,
        budget=budget,
        ask=section.read("ask", Node.flag, False),
        faults=read_faults(section),
    )


def _read_preset(section: Section) -> Preset | None:
    if not any(key in section for key in _PRESET_KEYS):
        return None

    return read_preset(section)


def read_faults(section: Section) -> tuple[Fault, ...]:
    if "faults" not in section:
        return ()
    from tightbox.netpolicy.taskfile.mocks import read_fault

    return section.each("faults", read_fault)


def _refuse_keys(section: Section, keys: tuple[str, ...], cause: str) -> None:
    for key in keys:
        if key in section:
            raise section[key].mistake(f"cannot apply, since {cause}. Remove it.")


def read_deny_rule(node: Node) -> Rule:
    section = _as_mapping(node).section((*_RULE_KEYS, "severity"))
    severity = section.read("severity", lambda value: value.choice(list(Severity)), Severity.HIGH)
    return replace(_read_rule(section, grants_access=False), severity=Severity(severity))


def _as_mapping(node: Node) -> Node:
    if not node.is_mapping:
        node.word()
    return node.as_mapping("host")


def _read_rule(section: Section, *, grants_access: bool) -> Rule:
    methods = _read_limit(section, "method", read_method, split=True)
    paths = _read_limit(section, "path", read_path, split=False)
    host, ports = read_endpoint(section, grants_access=grants_access)
    return Rule(host, ports, methods, paths, label=section.node.where, line=section.node.line)


def _read_limit[T](
    section: Section, singular: str, read: Callable[[Node], T], *, split: bool
) -> tuple[T, ...]:
    """A list that narrows a rule, under its singular or its plural key."""
    plural = f"{singular}s"
    if singular in section and plural in section:
        raise section[singular].mistake(f'is given beside "{plural}". Keep one of them.')

    def read_list(node: Node) -> tuple[T, ...]:
        if split and isinstance(node.value, str) and not node.is_null:
            words = re.findall(r"[^\s,]+", node.word())
            node = replace(node, value=[replace(node, value=w) for w in words], is_plain=False)
        if not node.items():
            raise node.mistake(
                f"is empty, which could mean all or none. List some {plural}, or remove the key."
            )
        return tuple(dict.fromkeys(node.each(read)))

    return section.read(singular if singular in section else plural, read_list, ())


def _read_opened_range(node: Node) -> Network:
    block = read_range(node)
    if block.num_addresses == 1 and is_off_limits(block.network_address):
        raise node.bad_value(
            "a cloud metadata, multicast or unspecified address, which no rule opens. Remove it."
        )
    return block


def read_preset(section: Section) -> Preset | None:
    name = PresetName(section["preset"].choice(list(PresetName))) if "preset" in section else None
    for key, owners in PRESET_KEYS.items():
        if key in section and name not in owners:
            raise section[key].mistake(f"needs the preset {' or '.join(owners)}. Remove it.")
    if name is None:
        return None
    if name is PresetName.GIT_FETCH and not ("repos" in section and section["repos"].items()):
        raise section.node.mistake('names no repository. Add "repos: [org/project]".')
    return Preset(
        name,
        repos=_read_names(section, "repos", _read_repository),
        tools=_read_names(section, "tools", _read_tool),
        deny_packages=_read_names(section, "deny_packages", lambda node: _read_package(node, name)),
    )


def _read_names(section: Section, key: str, read: Callable[[Node], str]) -> tuple[str, ...]:
    return tuple(sorted(set(section.each(key, read))))


def _read_tool(node: Node) -> str:
    tool = tool_family(node.word())
    if not re.fullmatch(r"[a-z][a-z0-9_.:]*", tool):
        raise node.bad_value("which is not one tool. Write a list like [web_search, mcp].")
    # Providers add tools often, so only a near miss of a known one is taken for a mistake.
    if tool not in KNOWN_TOOLS and (close := closest(tool, KNOWN_TOOLS, 0.88)):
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


def read_production(node: Node) -> Production:
    entries = tuple(dict.fromkeys(node.each(_read_entry)))
    return Production(
        hosts=tuple(entry for entry in entries if isinstance(entry, HostPattern)),
        ranges=tuple(entry for entry in entries if isinstance(entry, IPv4Network | IPv6Network)),
        paths=tuple(entry for entry in entries if isinstance(entry, Path)),
    )


def _read_entry(node: Node) -> HostPattern | Network | Path:
    text = node.word()
    if text.startswith(("/", "~", "./", "../")) or text in (".", ".."):
        if "*" in text:
            raise node.bad_value("but a path here has no wildcards. Name the folder that holds it.")
        return node.host_path()
    if "://" not in text and "/" in text.rstrip("/"):
        if is_address(text.partition("/")[0]):
            return read_range(node)
        raise node.bad_value(
            'which could be a host or a path. Write just the host, or start the path with "./".'
        )
    host, _ = read_host(node, grants_access=False)
    return ip_network(host.name) if is_address(host.name) else host


def blinded_by_tcp_rules(policy: Policy) -> Iterator[Problem]:
    """Nothing is read under a tcp rule, so whatever needs a request would silently not apply."""
    need_requests: list[Rule | Mock] = [
        *(rule for rule in policy.allow if not rule.is_tcp),
        *policy.mocks,
        *(rule for rule in policy.deny if rule.methods or not rule.covers_every_path),
    ]
    for rule in (rule for rule in policy.allow if rule.is_tcp):
        for other in need_requests:
            shared = [port for port in rule.ports if not other.ports or port in other.ports]
            if shared and rule.host.overlaps(other.host):
                place = f" (line {other.line})" if other.line else ""
                yield Problem(
                    rule.line,
                    f"{rule.label} passes port {shared[0]} of {rule.host} uninspected, so "
                    f"{other.label}{place} could not be enforced there. "
                    "Give the two different ports or hosts, or remove one.",
                )
                break


def changed_policy(current: Policy, allow: object, deny: object | None = None) -> Policy:
    """Take values shaped like a task's `network.allow` and `network.deny`, or raise `TaskError`.

    With `deny` None the current deny rules stay.
    """
    source = Source(folder=Path())

    def rules(value: object, where: str, read: Callable[[Node], Rule]) -> tuple[Rule, ...]:
        with source.noting_mistakes():
            return node_of(value, source, where).each(read)
        return ()

    policy = current.with_rules(
        rules(allow, "network.allow", read_allow_rule),
        current.deny if deny is None else rules(deny, "network.deny", read_deny_rule),
    )
    if problems := [*source.problems, *blinded_by_tcp_rules(policy)]:
        raise TaskError(Path("set_network"), [replace(each, line=None) for each in problems])
    return policy
