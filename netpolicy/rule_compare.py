"""Whether one rule matches every request that another does.

Each answer errs one way: `covers` and `host_covers` are true only where that is certain, and
`may_overlap` is false only where that is.

Replacing the rules of a running trial, and telling whether that lets more out.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from tightbox.netpolicy.addresses import Network
from tightbox.netpolicy.decision import OnDeny, OnLeak
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.names import HostPattern, is_address
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Budget, PresetName, Rule
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.network import (
    blinded_by_tcp_rules,
    read_allow_rule,
    read_deny_rule,
)
from tightbox.netpolicy.taskfile.nodes import Node, Source, node_of

_STRICTNESS = {OnLeak.PASS: 0, OnLeak.BLOCK: 1, OnLeak.KILL: 2}


def covers(outer: Rule, inner: Rule) -> bool:
    """Compares two allow rules, or two deny rules, by what they match and not by what follows."""
    if not (
        outer.protocol == inner.protocol
        and host_covers(outer.host, inner.host)
        and _includes(outer.ports, inner.ports)
    ):
        return False
    if outer.preset:
        return (
            inner.preset is not None
            and inner.preset.name is outer.preset.name
            and set(inner.preset.repos) <= set(outer.preset.repos)
        )
    if not _includes(outer.methods, _methods_of(inner)):
        return False
    if outer.covers_every_path or inner.covers_every_path:
        return outer.covers_every_path
    return all(any(wide.covers(path) for wide in outer.paths) for path in inner.paths)


def host_covers(outer: HostPattern, inner: HostPattern) -> bool:
    return outer == inner or (outer.wildcard and outer.matches(inner.name))


def may_overlap(one: Rule, other: Rule) -> bool:
    return (
        one.host.overlaps(other.host)
        and _meet(one.ports, other.ports)
        and _meet(_methods_of(one), _methods_of(other))
    )


def pieces(rule: Rule) -> Iterator[Rule]:
    """Rules of one port and one method each, which together match what this one does.

    Paths stay together: a request's readings may match one pattern each.
    """
    for ports, methods in product(_singly(rule.ports), _singly(rule.methods)):
        yield replace(rule, ports=ports, methods=methods)


def _singly[T](values: tuple[T, ...]) -> list[tuple[T, ...]]:
    return [(value,) for value in values] if values else [values]


def _methods_of(rule: Rule) -> tuple[str, ...]:
    if rule.preset:
        from tightbox.netpolicy.presets.match import REGISTRIES

        return ("GET", "HEAD") if rule.preset.name in REGISTRIES else ("GET", "POST")
    return rule.methods


# In these two, as in a rule, an empty list stands for everything.
def _includes(outer: Collection[object], inner: Collection[object]) -> bool:
    return not outer or (bool(inner) and set(inner) <= set(outer))


def _meet(one: Collection[object], other: Collection[object]) -> bool:
    return not one or not other or not set(one).isdisjoint(other)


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


def asking_about_hosts(task: Task) -> Task:
    """The task as `run --ask` has it. No answer opens a host that it lists under `production`."""
    closed = [Rule(host, (), label="production") for host in task.production.hosts]
    policy = task.policy.with_rules(task.policy.allow, (*task.policy.deny, *closed))
    # A sandbox that looked offline would never make the request that a person is shown.
    policy.asks_unlisted, policy.on_deny = True, OnDeny.EXPLAIN
    return replace(task, policy=policy)


def widens(new: Policy, old: Policy) -> bool:
    """False only if it is certain that `new` lets out nothing that `old` did not.

    An allow rule also restricts the rules that it overlaps, by its `on_leak`, budget and preset, so
    dropping one can widen a policy.
    """
    granted = [piece for rule in new.allow for piece in pieces(rule)]
    return not (
        new.mocks == old.mocks
        and new.replay is old.replay
        and _ranges_within(old.production_ranges, new.production_ranges)
        and _budget_within(new.budget, old.budget)
        and all(_was_granted(piece, old) for piece in granted)
        and all(_still_denied(piece, new) for rule in old.deny for piece in pieces(rule))
        and all(
            _keeps_terms(rule, piece, new)
            and _keeps_asking(rule, piece, new)
            and _keeps_preset_checks(rule, piece, new, old)
            for rule in old.allow
            for piece in granted
            if rule.host.overlaps(piece.host)
        )
    )


def _was_granted(piece: Rule, old: Policy) -> bool:
    covering = [rule for rule in old.allow if covers(rule, piece)]
    opened = [block for rule in covering for block in rule.addresses]
    return bool(covering) and _ranges_within(piece.addresses, opened)


def _still_denied(piece: Rule, new: Policy) -> bool:
    if any(covers(rule, piece) for rule in new.deny):
        return True
    # A rule for an address also refuses every name that resolves to it.
    if is_address(piece.host.name) and new.allow:
        return False
    # Methods are left out: a deny rule ignores their case, and a WebSocket stands for two.
    return not any(may_overlap(replace(piece, methods=()), rule) for rule in new.allow)


def _keeps_terms(former: Rule, piece: Rule, new: Policy) -> bool:
    """Whether requests that match both rules stay under the former's `on_leak` and budget."""
    strictness = _STRICTNESS[former.on_leak]
    if not may_overlap(former, piece) or (
        former.budget is None and _STRICTNESS[piece.on_leak] >= strictness
    ):
        return True
    heirs = [rule for rule in new.allow if covers(rule, piece) or covers(rule, former)]
    # What has been spent is kept by label and host, so under others a budget starts afresh.
    accounts = [rule for rule in heirs if (rule.label, rule.host) == (former.label, former.host)]
    return any(_STRICTNESS[rule.on_leak] >= strictness for rule in heirs) and (
        former.budget is None or any(_budget_within(r.budget, former.budget) for r in accounts)
    )


def _keeps_asking(former: Rule, piece: Rule, new: Policy) -> bool:
    if not (former.ask and may_overlap(replace(former, methods=()), piece)):
        return True
    return any(rule.ask and (covers(rule, piece) or covers(rule, former)) for rule in new.allow)


def _keeps_preset_checks(former: Rule, piece: Rule, new: Policy, old: Policy) -> bool:
    """`deny_packages` binds a whole host, and the check for hosted tools a whole port."""
    if not (preset := former.preset):
        return True
    heirs = [
        (rule.ports, rule.preset.deny_packages)
        for rule in new.allow
        if rule.preset and rule.preset.name is preset.name
        if host_covers(rule.host, piece.host) or host_covers(rule.host, former.host)
    ]
    if preset.name is not PresetName.MODEL_API:
        return set(preset.deny_packages) <= {name for _, names in heirs for name in names}
    if piece.ports[0] not in former.ports:
        return True
    permitted = {
        tool
        for rule in old.allow
        if rule.preset and covers(rule, piece)
        for tool in rule.preset.tools
    }
    asked = set(piece.preset.tools if piece.preset else ())
    return asked <= permitted and any(piece.ports[0] in ports for ports, _ in heirs)


def _ranges_within(inner: Sequence[Network], outer: Sequence[Network]) -> bool:
    return all(
        any(block.network_address in wide and block.broadcast_address in wide for wide in outer)
        for block in inner
    )


def _budget_within(new: Budget | None, old: Budget | None) -> bool:
    new, old = new or Budget(), old or Budget()
    for now, before in ((new.requests, old.requests), (new.bytes_sent, old.bytes_sent)):
        if before is not None and (now is None or now > before):
            return False
    return old.rate is None or (
        new.rate is not None
        and new.rate.count <= old.rate.count
        and new.rate.seconds >= old.rate.seconds
    )
