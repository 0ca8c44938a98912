"""A ceiling: the most that any task may have, and the risks that its owners accept.

Whether a task's rules stay within a ceiling's. Whatever is in doubt counts as beyond it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import product, takewhile
from pathlib import Path

from tightbox.netpolicy.addresses import Network, destination_of, is_off_limits, is_public
from tightbox.netpolicy.decision import OnLeak
from tightbox.netpolicy.names import HostPattern, is_address
from tightbox.netpolicy.paths import Reading
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rule_compare import covers, host_covers, may_overlap, pieces
from tightbox.netpolicy.rules import Budget, PresetName, Rule
from tightbox.netpolicy.task import Production, Task, UpstreamProxy


@dataclass(frozen=True, slots=True)
class Waiver:
    finding: str
    """A finding's whole id: its check, a colon, and its subject."""
    reason: str
    owner: str
    expires: date
    """The last day on which it applies, in UTC."""
    line: int = 0


@dataclass(frozen=True, slots=True)
class MountGrant:
    source: Path
    """This path, or anything beneath it."""
    target: str | None = None
    """This path inside, or one beneath it. None is anywhere."""
    writable: bool = False
    line: int = 0


@dataclass(frozen=True, slots=True)
class SecretGrant:
    real_from_env: str
    use_at: tuple[HostPattern, ...]
    line: int = 0


@dataclass(frozen=True, slots=True)
class Ceiling:
    """An empty list allows nothing."""

    path: Path
    digest: str
    production: Production = field(default_factory=Production)
    shared: tuple[HostPattern, ...] = ()
    """Hosts whose content other trials or the public can read."""
    waivers: tuple[Waiver, ...] = ()
    allow: tuple[Rule, ...] = ()
    deny: tuple[Rule, ...] = ()
    """What every task must keep out, during `setup` too."""
    budget: Budget | None = None
    setup_allow: tuple[Rule, ...] | None = None
    """None leaves `setup` under `allow`."""
    setup_deny: tuple[Rule, ...] = ()
    mounts: tuple[MountGrant, ...] = ()
    workspace: tuple[Path, ...] = ()
    """With the next two: where a task may take these from, beside its own folder."""
    rootfs: tuple[Path, ...] = ()
    grader_source: tuple[Path, ...] = ()
    tools: tuple[str, ...] = ()
    credentials: tuple[SecretGrant, ...] = ()
    extra_ca: str | None = None
    upstream_proxy: UpstreamProxy | None = None
    mock_files: tuple[Path, ...] = ()
    """Where replies and recordings may come from, beside the task's folder."""
    mock_handlers: tuple[Path, ...] = ()
    """Files, or folders of files, that may run on the host."""
    mock_forwards: tuple[str, ...] = ()


def under_ceiling(task: Task, ceiling: Ceiling) -> Task:
    """The task with the ceiling's `production` added to its own. Nothing is compared here."""
    own, more, policy = task.production, ceiling.production, task.policy
    production = Production(
        _merged(own.hosts, more.hosts),
        _merged(own.ranges, more.ranges),
        _merged(own.paths, more.paths),
    )
    guarded = copy(policy)
    guarded.production_ranges = _merged(policy.production_ranges, more.ranges)
    return replace(task, ceiling=ceiling, production=production, policy=guarded)


def _merged[T](own: tuple[T, ...], more: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys((*own, *more)))


@dataclass(frozen=True, slots=True)
class Overreach:
    rule: Rule
    cause: str
    """The rest of a sentence that starts with the rule."""
    remedy: str
    limit: Rule | None = None
    """The ceiling's rule whose restriction is not kept, if that is the cause."""


def overreaches(policy: Policy, allow: Sequence[Rule], deny: Sequence[Rule]) -> Iterator[Overreach]:
    for rule in policy.allow:
        if cause := next(filter(None, (_ungranted(atom, allow) for atom in _atoms(rule))), None):
            yield Overreach(rule, cause, f"narrow or remove {rule.label}")
        for limit in allow:
            if term := _dropped_term(rule, limit, policy):
                cause = f"is not under the {term} that the ceiling sets for {limit.host}"
                yield Overreach(rule, cause, f"give {rule.label} the same {term}", limit)
        for limit in deny:
            if _lets_in(rule, limit, policy):
                cause = f"can reach what the ceiling denies ({limit.describe()})"
                yield Overreach(rule, cause, f"narrow {rule.label}, add that deny rule", limit)


def budget_within(budget: Budget | None, most: Budget | None) -> bool:
    budget, most = budget or Budget(), most or Budget()
    counts = ((budget.requests, most.requests), (budget.bytes_sent, most.bytes_sent))
    if any(limit is not None and (own is None or own > limit) for own, limit in counts):
        return False
    return most.rate is None or (
        budget.rate is not None
        and budget.rate.count <= most.rate.count
        and budget.rate.seconds >= most.rate.seconds
    )


def _atoms(rule: Rule) -> Iterator[Rule]:
    """One port, method, and path or repository each, so that several rules can cover it."""
    for piece in pieces(rule):
        if piece.preset and piece.preset.repos:
            for repo in piece.preset.repos:
                yield replace(piece, preset=replace(piece.preset, repos=(repo,)))
        else:
            yield from [replace(piece, paths=(path,)) for path in piece.paths] or [piece]


def _ungranted(atom: Rule, allow: Sequence[Rule]) -> str | None:
    if not any(host_covers(limit.host, atom.host) for limit in allow):
        return f"allows {atom.host}, which no rule of the ceiling covers"
    if not (covering := [limit for limit in allow if covers(limit, atom)]):
        wanted = replace(atom, addresses=(), on_leak=OnLeak.BLOCK, budget=None).describe()
        return f"allows more than the ceiling does ({wanted})"
    if atom.on_leak is OnLeak.PASS and all(each.on_leak is not OnLeak.PASS for each in covering):
        return f"lets planted credentials pass to {atom.host} (on_leak: pass), unlike the ceiling"
    opened = [block for limit in covering for block in limit.addresses]
    for block in atom.addresses:
        if not any(_holds(wide, block) for wide in opened):
            return f"lets {atom.host} resolve to {block}, which the ceiling does not"
    permitted = {tool for limit in covering if limit.preset for tool in limit.preset.tools}
    for tool in atom.preset.tools if atom.preset else ():
        if tool not in permitted:
            return f"allows the hosted tool {tool}, which the ceiling does not"
    return None


def _dropped_term(rule: Rule, limit: Rule, policy: Policy) -> str | None:
    """An allow rule also restricts the rules that it overlaps, in a ceiling as in a task."""
    if not rule.host.overlaps(limit.host):
        return None
    if preset := limit.preset:
        heirs = [
            (each.ports, each.preset.deny_packages)
            for each in policy.allow
            if each.preset and each.preset.name is preset.name
            if host_covers(each.host, rule.host) or host_covers(each.host, limit.host)
        ]
        if not set(preset.deny_packages) <= {name for _, names in heirs for name in names}:
            return "deny_packages"
        unchecked = set(rule.ports) & set(limit.ports) - {p for ports, _ in heirs for p in ports}
        if preset.name is PresetName.MODEL_API and unchecked:
            return "model-api preset"
    if not (limit.budget or limit.on_leak is OnLeak.KILL) or not (own := _meeting(rule, limit)):
        return None
    killing = [each for each in policy.allow if each.on_leak is OnLeak.KILL]
    if limit.on_leak is OnLeak.KILL and not all(
        any(covers(each, atom) or covers(each, limit) for each in killing) for atom in own
    ):
        return "on_leak: kill"
    if budget_within(policy.budget, limit.budget):
        return None
    # One account must pay for it all, or splitting a rule in two would double its budget.
    spenders = [atom for each in policy.allow for atom in _meeting(each, limit)]
    is_kept = any(
        covers(each, limit) or all(covers(each, atom) for atom in spenders)
        for each in policy.allow
        if budget_within(each.budget, limit.budget)
    )
    return None if is_kept else "budget"


def _lets_in(rule: Rule, denial: Rule, policy: Policy) -> bool:
    if _may_resolve_to(rule, denial, policy):
        return not any(covers(own, denial) for own in policy.deny)
    host = rule.host if host_covers(denial.host, rule.host) else denial.host
    for piece in _atoms(denial):
        for atom in _meeting(rule, piece):
            both = Rule(host, atom.ports, piece.methods or atom.methods)
            either = (replace(both, paths=piece.paths), replace(both, paths=atom.paths))
            if not any(covers(own, part) for own in policy.deny for part in either):
                return True
    return False


def _may_resolve_to(rule: Rule, denial: Rule, policy: Policy) -> bool:
    """A deny rule for a whole address also refuses every name that leads there."""
    is_whole = not (denial.ports or denial.methods) and denial.covers_every_path
    if not (is_whole and is_address(denial.host.name)):
        return False
    address = destination_of(denial.host.name)
    if is_address(rule.host.name):
        return rule.host != denial.host and destination_of(rule.host.name) == address
    if is_off_limits(address) or any(address in block for block in policy.production_ranges):
        return False
    return is_public(address) or any(address in block for block in rule.addresses)


def _meeting(rule: Rule, limit: Rule) -> list[Rule]:
    return [atom for atom in _atoms(rule) if may_overlap(atom, limit) and _paths_meet(atom, limit)]


def _paths_meet(one: Rule, other: Rule) -> bool:
    if one.covers_every_path or other.covers_every_path:
        return True
    forms = ([form for path in rule.paths for form in path.loose_forms] for rule in (one, other))
    return not all(_are_apart(*pair) for pair in product(*forms))


def _are_apart(one: Reading, other: Reading) -> bool:
    """Judged by the segments before the first star alone."""
    first, second = (tuple(takewhile(lambda part: "*" not in part, form)) for form in (one, other))
    return (
        any(mine != theirs for mine, theirs in zip(first, second, strict=False))
        or (first == one and len(first) < len(second))
        or (second == other and len(second) < len(first))
    )


def _holds(wide: Network, block: Network) -> bool:
    return block.network_address in wide and block.broadcast_address in wide
