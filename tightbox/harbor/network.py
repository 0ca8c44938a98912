"""Turns Harbor's network modes into rules. It does no I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harbor.models.task.config import NetworkMode, NetworkPolicy

from tightbox.audits.static.model_apis import is_model_provider
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rule_compare import host_covers
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.taskfile.network import changed_policy
from tightbox.sandboxes.errors import SandboxError

_LABEL = "allowed_hosts"


def is_public(phases: Sequence[NetworkPolicy]) -> bool:
    return any(each.network_mode is NetworkMode.PUBLIC for each in phases)


def policy_for(phases: Sequence[NetworkPolicy], operators: Policy) -> Policy:
    """All that these phases allow together. The operator's deny rules and mocks always hold."""
    hosts = dict.fromkeys(host for each in phases for host in each.allowed_hosts)
    allow = [*(operators.allow if is_public(phases) else ())]
    allow += (rule for host in hosts for rule in _rules_for(host, operators))
    policy = operators.with_rules(dict.fromkeys(allow), operators.deny)
    if not is_public(phases):
        policy.open, policy.origin = False, f"the task's {_LABEL}"
    return policy


def _rules_for(name: str, operators: Policy) -> Iterator[Rule]:
    """Harbor lists bare hosts. Where the operator has rules for one, they give its terms."""
    host = HostPattern.parse(name)
    wider = [each for each in operators.allow if host_covers(each.host, host)]
    yield from (replace(each, host=host) for each in wider)
    yield from (each for each in operators.allow if host_covers(host, each.host))
    if wider:
        return
    preset = {"preset": "model-api"} if is_model_provider(host.name) else {}
    try:
        (rule,) = changed_policy(operators, [{"host": name, **preset}]).allow
    except TaskError as error:
        causes = (each.message.replace("network.allow[0].host", "It") for each in error.problems)
        raise SandboxError(f"{name} cannot be among the {_LABEL}. {' '.join(causes)}") from None
    yield replace(rule, label=f"{_LABEL} {name}")
