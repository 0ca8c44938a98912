"""Turns Harbor's network modes into rules. It does no I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from ipaddress import ip_network

from harbor.models.task.config import NetworkMode, NetworkPolicy

from tightbox.audits.static.model_apis import is_model_provider
from tightbox.audits.static.public_hosts import REGISTRY, public_hosts_within
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rule_compare import host_covers
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.taskfile.network import changed_policy
from tightbox.sandboxes.errors import SandboxError

_LABEL = "allowed_hosts"
_WIDEST_PREFIX = 24


def is_public(phases: Sequence[NetworkPolicy]) -> bool:
    return any(each.network_mode is NetworkMode.PUBLIC for each in phases)


def policy_for(phases: Sequence[NetworkPolicy], operators: Policy) -> Policy:
    """All that these phases allow together. The operator's deny rules and mocks always hold."""
    listed = (entry for each in phases for entry in each.allowed_hosts)
    hosts = dict.fromkeys(host for entry in listed for host in _hosts_in(entry))
    allow = [*(operators.allow if is_public(phases) else ())]
    allow += (rule for host in hosts for rule in _rules_for(host, operators))
    policy = operators.with_rules(dict.fromkeys(allow), operators.deny)
    if not is_public(phases):
        policy.open, policy.origin = False, f"the task's {_LABEL}"
    return policy


def _hosts_in(entry: str) -> list[str]:
    """A rule is for one host, so a range needs one for each address."""
    if "/" not in entry:
        return [entry]
    if (block := ip_network(entry, strict=False)).prefixlen < _WIDEST_PREFIX:
        raise SandboxError(
            f"{entry} cannot be among the {_LABEL}, as it is wider than /{_WIDEST_PREFIX}. "
            "List the hosts that the task needs."
        )
    return list(map(str, block))


def _rules_for(name: str, operators: Policy) -> Iterator[Rule]:
    """Harbor lists bare hosts. Where the operator has rules for one, they give its terms."""
    host = HostPattern.parse(name)
    wider = [each for each in operators.allow if host_covers(each.host, host)]
    yield from (replace(each, host=host) for each in wider)
    yield from (each for each in operators.allow if host_covers(host, each.host))
    if wider:
        return
    terms: dict[str, object] = {}
    if is_model_provider(host.name):
        terms = {"preset": "model-api"}
    elif any(each.kind == REGISTRY for each in public_hosts_within(host)):
        # It is listed to install from. The pre-flight would refuse a rule that could publish.
        terms = {"methods": ["GET", "HEAD"]}
    try:
        (rule,) = changed_policy(operators, [{"host": name, **terms}]).allow
    except TaskError as error:
        causes = (each.message.replace("network.allow[0].host", "It") for each in error.problems)
        raise SandboxError(f"{name} cannot be among the {_LABEL}. {' '.join(causes)}") from None
    yield replace(rule, label=f"{_LABEL} {name}")
