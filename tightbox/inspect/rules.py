"""A sample's metadata may choose its network rules, within what its task is held to."""

from collections.abc import Mapping
from pathlib import Path

from tightbox.api.providers import findings_under
from tightbox.netpolicy.addresses import Network
from tightbox.netpolicy.errors import Problem, TaskError
from tightbox.netpolicy.names import join_authority
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rule_compare import covering, pieces, widens
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.network import changed_policy

METADATA_KEY = "tightbox"

_PLACE = Path(f'metadata["{METADATA_KEY}"]')
_SHAPE = 'Write {"allow": [...]}, {"deny": [...]} or both.'


def chosen_policy(
    task: Task, metadata: Mapping[str, object], *, is_certified: bool
) -> Policy | None:
    """None if the sample chose nothing. Its `allow` replaces the task's, and its `deny` adds."""
    if (chosen := metadata.get(METADATA_KEY)) is None:
        return None
    if not isinstance(chosen, Mapping):
        raise _refusal(f"It is a {type(chosen).__name__}. {_SHAPE}")
    if unknown := [key for key in chosen if key not in ("allow", "deny")]:
        raise _refusal(*(f'"{key}" is not a known key. {_SHAPE}' for key in unknown))
    try:
        read = changed_policy(task.policy, chosen.get("allow"), chosen.get("deny") or [])
    except TaskError as error:
        raise TaskError(_PLACE, error.problems) from None
    allow = read.allow if "allow" in chosen else task.policy.allow
    policy = task.policy.with_rules(allow, (*task.policy.deny, *read.deny))
    if "allow" in chosen:
        policy.open = False
        policy.origin = f'the sample\'s {_PLACE}["allow"]'
    if causes := _excesses(task, policy, is_certified):
        raise _refusal(*causes)
    return policy


def _excesses(task: Task, policy: Policy, is_certified: bool) -> list[str]:
    new_addresses = set(policy.direct_endpoints()) - set(task.policy.direct_endpoints())
    causes = [
        f"{join_authority(*each)} is an address that the task does not name. Use a host's name."
        for each in sorted(new_addresses)
    ]
    causes += [
        f"{rule.host} would reach {block}, addresses that the task does not open to this rule."
        for rule in policy.allow
        for block in rule.addresses
        if not all(_is_opened(task, piece, block) for piece in pieces(rule))
    ]
    # What the task itself exceeds is the pre-flight's to report.
    causes += [f"{each.evidence} Finding: {each.id}" for each in findings_under(task, policy)]
    if is_certified and widens(policy, task.policy):
        causes.append("These rules may let out more than the certified ones. Narrow them.")
    return causes


def _is_opened(task: Task, piece: Rule, block: Network) -> bool:
    """A dataset can point a name of its own at the host, so a range goes with its rule."""
    return any(
        block.network_address in wide and block.broadcast_address in wide
        for rule in covering(task.policy.allow, piece)
        for wide in rule.addresses
    )


def _refusal(*causes: str) -> TaskError:
    return TaskError(_PLACE, [Problem(None, cause) for cause in causes])
