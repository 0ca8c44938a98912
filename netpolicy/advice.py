"""Finds the edits of a task that would let a refused request through.

An edit is offered only after it has been tried: the task loader reads the new rule, and the request
is judged again under it. So advice neither fails to load nor loses to another rule.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tightbox.netpolicy.addresses import can_be_named_in_a_rule, is_off_limits
from tightbox.netpolicy.decision import CURED_BY_A_RULE, Decision, Reason, deny
from tightbox.netpolicy.names import is_address
from tightbox.netpolicy.policy import ASKED_HOST, IN_SYNTHETIC_RANGE, Policy
from tightbox.netpolicy.presets.model_api import is_model_rule
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import WEB_PORTS, Mock, Rule

type RuleKeys = dict[str, str | list[str] | list[int]]

_NO_NETWORK = "A grader has no network, so no rule can allow it."
_NO_IPV6 = "A sandbox has no IPv6 route, so no rule can allow it. Use the server's host name."
_UNNAMEABLE = "No rule can name a loopback, link-local, multicast or cloud metadata address."

_LACKS_A_RULE = (*CURED_BY_A_RULE, Reason.OUTSIDE_PRESET, Reason.NOT_HTTP)
_ABOUT_THE_HOST = (Reason.HOST_NOT_LISTED, Reason.PORT_NOT_LISTED, Reason.DIRECT_ADDRESS)
_MAX_EDITS = 8
_MAX_PATH = 1000  # Vertex's paths and Bedrock's ARNs are long.
# What no YAML reader takes for a number, a date, a flag or null.
_PLAIN = re.compile(
    r"GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS|tcp|[a-z][a-z0-9_-]*(\.[a-z0-9_-]+)+|(\d+\.){3}\d+"
)


@dataclass(frozen=True, slots=True)
class Attempt:
    """What was refused. With no `request` it is a connection that carries something else."""

    host: str
    port: int
    request: Request | None = None
    overrides: tuple[str, ...] = ()  # Other methods that a server may take the request for.
    fault: Reason | None = None  # What the proxy holds against it, whatever the rules are.

    def judged_by(self, policy: Policy) -> Decision:
        """As in the proxy, up to the body and the look-up of a name."""
        decision = connection = policy.judge_connection(self.host, self.port)
        if self.request and not (connection.uninspected or connection.detail):
            if self.fault and not connection.denied:
                return deny(self.fault)
            for method in (*self.overrides, self.request.method):
                if (decision := policy.judge(replace(self.request, method=method))).denied:
                    break
        elif not (connection.uninspected or connection.denied):
            decision = deny(Reason.NOT_HTTP)
        if decision.rules and is_address(self.host):
            return policy.judge_address(decision, self.host)
        return decision


@dataclass(frozen=True, slots=True)
class Remedy:
    edits: tuple[str, ...] = ()  # Clauses, all of which are needed.
    rules: tuple[Rule, ...] = ()  # Those that the edits add.
    obstacle: Decision | None = None  # The refusal that would be left after them.
    why_none: str | None = None


def remedy_for(decision: Decision, policy: Policy, attempt: Attempt) -> Remedy:
    if policy.origin is None:
        return Remedy(why_none=_NO_NETWORK)
    policy = policy.about(attempt.host, attempt.request)
    edits: list[str] = []
    rules: list[Rule] = []
    if decision.reason is Reason.NON_PUBLIC_ADDRESS:
        return _open_address(decision, policy, attempt)
    if decision.reason in _LACKS_A_RULE:
        # A refused connection's requests share its decision, but may have more against them.
        decision = again if (again := attempt.judged_by(policy)).denied else decision
    for _ in range(_MAX_EDITS):
        rule = decision.rule
        if decision.reason is Reason.DENY_RULE and rule:
            edits.append(f"remove or narrow {name_of(rule)}")
            policy = policy.with_rules(policy.allow, (r for r in policy.deny if r is not rule))
        elif decision.reason is Reason.PACKAGE_DENIED and isinstance(rule, Rule) and rule.preset:
            edits.append(f"remove it from deny_packages in {name_of(rule)}")
            freed = replace(rule, preset=replace(rule.preset, deny_packages=()))
            policy = policy.with_rules(
                (freed if r is rule else r for r in policy.allow), policy.deny
            )
        elif decision.reason in _LACKS_A_RULE and decision.detail != IN_SYNTHETIC_RANGE:
            found, policy = _add_rule(decision, policy, attempt)
            if found.why_none:
                return found
            edits += found.edits
            rules += found.rules
        else:
            break
        decision = attempt.judged_by(policy)
    return Remedy(tuple(edits), tuple(rules), decision if decision.denied else None)


def tcp_remedy(policy: Policy, host: str, port: int) -> str:
    """How a connection that the proxy cannot read could pass, as a sentence with no full stop."""
    remedy = remedy_for(deny(Reason.NOT_HTTP), policy, Attempt(host, port))
    if remedy.why_none or remedy.obstacle or not remedy.edits:
        return (remedy.why_none or "No tcp rule could pass it on").removesuffix(".")
    return f"To pass it on uninspected, {', and '.join(remedy.edits)}"


def name_of(entry: Rule | Mock) -> str:
    return f"{entry.label} (line {entry.line})" if entry.line else entry.label


def _open_address(decision: Decision, policy: Policy, attempt: Attempt) -> Remedy:
    rule, address = decision.rule, decision.address
    if decision.detail == IN_SYNTHETIC_RANGE:
        return Remedy()
    if not (rule and address) or is_off_limits(address):
        return Remedy(why_none="No rule can open a cloud metadata, multicast or null address.")
    if rule.label == ASKED_HOST:
        keys: RuleKeys = {"host": attempt.host, "ports": [attempt.port], "addresses": [address]}
        return Remedy((f"add {_flow(keys)} to {policy.origin}",))
    # Here the sandbox chooses the name, and must not get to map the private network.
    if rule.label == policy.open_label:
        named = _flow({"host": attempt.host, "ports": [attempt.port]})
        return Remedy((f"add {named} to {policy.origin}, with its event's address in addresses",))
    shown = "the address in its event" if rule.host.wildcard else json.dumps([address])
    return Remedy((f"add {shown} to addresses in {name_of(rule)}",))


def _add_rule(decision: Decision, policy: Policy, attempt: Attempt) -> tuple[Remedy, Policy]:
    # Imported here, since it is slow to load and most trials are refused nothing.
    from tightbox.netpolicy.taskfile.network import conflicts_with_tcp_rules, read_allow_rule
    from tightbox.netpolicy.taskfile.nodes import Source, node_of

    if is_address(attempt.host) and not can_be_named_in_a_rule(attempt.host):
        return Remedy(why_none=_UNNAMEABLE), policy
    if ":" in attempt.host:
        return Remedy(why_none=_NO_IPV6), policy
    has_model = any(map(is_model_rule, policy.allow))
    for keys, warning in _candidates(decision, policy, attempt):
        source, rule = Source(Path()), None
        with source.collect_errors():
            rule = read_allow_rule(node_of(keys, source, "the new rule"))
        if rule is None or source.problems:
            continue
        rivals = _rivals_of_tcp(policy, attempt.port) if rule.is_tcp else []
        if any(isinstance(each, Mock) for each in rivals):
            why = f"No tcp rule can share a port with {name_of(rivals[-1])}."
            return Remedy(why_none=why), policy
        if any(isinstance(each, Rule) and is_model_rule(each) for each in rivals):
            break
        removed = set(map(id, rivals))
        changed = policy.with_rules(
            [*(each for each in policy.allow if id(each) not in removed), rule],
            (each for each in policy.deny if id(each) not in removed),
        )
        if rule.is_tcp and any(conflicts_with_tcp_rules(changed)):
            break
        if attempt.judged_by(changed).reason not in _LACKS_A_RULE:
            edits = [f"remove or narrow {name_of(each)}" for each in rivals]
            edits.append(f"add {_flow(keys)} to {policy.origin}{warning}")
            if policy.judge_connection(attempt.host, attempt.port).is_open:
                edits.append(
                    "add rules for whatever else it needs there, which open then leaves out"
                )
            return Remedy(tuple(edits), (rule,)), changed
    if has_model and attempt.request is None:
        return Remedy(why_none="No tcp rule can pass what model-api must check."), policy
    if has_model:
        return Remedy(why_none="No rule can spell out this path. Send its plain form."), policy
    return Remedy(why_none="No rule can allow it, beside this task's mocks and rules."), policy


def _candidates(
    decision: Decision, policy: Policy, attempt: Attempt
) -> Iterator[tuple[RuleKeys, str]]:
    """Rules to try in turn, each with what must be said of its width."""
    request = attempt.request
    place: RuleKeys = {"host": attempt.host}
    # With no ports it would also widen what the host's other rules allow on the other web port.
    is_narrowed = any(rule.ports != WEB_PORTS for rule in policy.allow)
    if request is None or attempt.port not in WEB_PORTS or is_narrowed:
        place["ports"] = [attempt.port]
    # Only the rules that match a request open addresses for it.
    blocks = dict.fromkeys(str(block) for rule in policy.allow for block in rule.addresses)
    addresses: RuleKeys = {"addresses": list(blocks)} if blocks else {}
    if request is None:
        yield place | {"protocol": "tcp"} | addresses, ""
        return
    if decision.reason in _ABOUT_THE_HOST:
        yield place | addresses, ""
    needed = [request.method, *attempt.overrides, *("GET", "POST") * request.websocket]
    methods: RuleKeys = {"methods": list(dict.fromkeys(needed))}
    path = request.target.partition("?")[0]
    # The sandbox chose this path: it must not get a wildcard into the rule unremarked.
    if "*" not in path and len(path) <= _MAX_PATH:
        paths: RuleKeys = {"paths": [path]}
        yield place | methods | paths | addresses, ""
        yield place | paths | addresses, " (for any method, as no rule can name this one)"
    yield place | methods | addresses, " (for any path, as no pattern matches just this one)"
    yield place | addresses, " (for any method and path, as no rule can name these)"


def _rivals_of_tcp(policy: Policy, port: int) -> Sequence[Rule | Mock]:
    """What needs the requests on that port, and so cannot stand beside a tcp rule. Mocks last."""
    entries: list[Rule | Mock] = [
        *(rule for rule in policy.allow if not rule.is_tcp),
        *(rule for rule in policy.deny if rule.methods or not rule.covers_every_path),
        *policy.mocks,
    ]
    return [each for each in entries if not each.ports or port in each.ports]


def _flow(keys: RuleKeys) -> str:
    def written(value: object) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(written, value))}]"
        return str(value) if _PLAIN.fullmatch(str(value)) else json.dumps(value)

    return f"{{{', '.join(f'{key}: {written(value)}' for key, value in keys.items())}}}"
