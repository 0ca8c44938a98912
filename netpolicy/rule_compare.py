"""Compares rules: with each other, with those that they replace, and with a ceiling's.

Each answer errs on the safe side. `covers` and `host_covers` are true only where that is certain,
and `may_overlap` and `widens` are false only where that is. Whatever is in doubt counts as beyond
a ceiling.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, product, takewhile

from tightbox.netpolicy.addresses import Network, destination_of, is_off_limits, is_public
from tightbox.netpolicy.names import HostPattern, is_address
from tightbox.netpolicy.paths import Reading
from tightbox.netpolicy.policy import STRICTNESS, Policy
from tightbox.netpolicy.presets.match import REGISTRIES
from tightbox.netpolicy.presets.model_api import is_model_rule, names_endpoints
from tightbox.netpolicy.presets.model_endpoints import names_endpoint
from tightbox.netpolicy.rules import Budget, OnLeak, PresetName, Rule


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
        and _meet(_methods_sent(one), _methods_sent(other))
    )


def pieces(rule: Rule) -> Iterator[Rule]:
    """Rules of one port and one method each, which together match what this one does.

    Paths stay together: a request's readings may match one pattern each.
    """
    for ports in list(batched(rule.ports, 1)) or [()]:
        for methods in list(batched(rule.methods, 1)) or [()]:
            yield replace(rule, ports=ports, methods=methods)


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


def _methods_of(rule: Rule) -> tuple[str, ...]:
    if rule.preset:
        return ("GET", "HEAD") if rule.preset.name in REGISTRIES else ("GET", "POST")
    return rule.methods


def _methods_sent(rule: Rule) -> tuple[str, ...]:
    """Deleting the trial's own response only undoes a POST, so it needs no grant of its own."""
    return (*_methods_of(rule), "DELETE") if is_model_rule(rule) else _methods_of(rule)


def _opens_no_more(piece: Rule, rules: Sequence[Rule]) -> bool:
    """Whether `rules` open each endpoint that the piece opens at a model host."""
    if piece.preset:
        return is_model_rule(piece) or any(each.preset and covers(each, piece) for each in rules)
    return not names_endpoints(piece) or all(
        any(
            covers(each, replace(piece, paths=(path,)))
            and all(any(names_endpoint(own, form) for own in each.paths) for form in path.forms)
            for each in filter(names_endpoints, rules)
        )
        for path in piece.paths
        if "**" not in path.text
    )


# In these two, as in a rule, an empty list stands for everything.
def _includes(outer: Collection[object], inner: Collection[object]) -> bool:
    return not outer or (bool(inner) and set(inner) <= set(outer))


def _meet(one: Collection[object], other: Collection[object]) -> bool:
    return not one or not other or not set(one).isdisjoint(other)


def _ranges_within(inner: Sequence[Network], outer: Sequence[Network]) -> bool:
    return all(
        any(block.network_address in wide and block.broadcast_address in wide for wide in outer)
        for block in inner
    )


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
        and budget_within(new.budget, old.budget)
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
    strictness = STRICTNESS[former.on_leak]
    if not may_overlap(former, piece) or (
        former.budget is None and STRICTNESS[piece.on_leak] >= strictness
    ):
        return True
    heirs = [rule for rule in new.allow if covers(rule, piece) or covers(rule, former)]
    # What has been spent is kept by label and host, so under others a budget starts afresh.
    accounts = [rule for rule in heirs if (rule.label, rule.host) == (former.label, former.host)]
    return any(STRICTNESS[rule.on_leak] >= strictness for rule in heirs) and (
        former.budget is None or any(budget_within(r.budget, former.budget) for r in accounts)
    )


def _keeps_asking(former: Rule, piece: Rule, new: Policy) -> bool:
    if not (former.ask and may_overlap(replace(former, methods=()), piece)):
        return True
    return any(rule.ask and (covers(rule, piece) or covers(rule, former)) for rule in new.allow)


def _keeps_preset_checks(former: Rule, piece: Rule, new: Policy, old: Policy) -> bool:
    """`deny_packages` and `model-api` bind a whole host, and a list of tools its port."""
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
    if piece.is_tcp and piece.ports[0] not in former.ports:
        return True
    if not (heirs and _opens_no_more(piece, old.allow)):
        return False
    covering = [rule.preset for rule in old.allow if rule.preset and covers(rule, piece)]
    permitted = {tool for each in covering for tool in each.tools}
    asked = set(piece.preset.tools if piece.preset else ())
    is_checked = piece.ports[0] not in former.ports or any(
        piece.ports[0] in ports for ports, _ in heirs
    )
    return asked <= permitted and is_checked


@dataclass(frozen=True, slots=True)
class Overreach:
    """One way in which a task's rule exceeds a ceiling."""

    rule: Rule
    cause: str
    """The rest of a sentence that starts with the rule."""
    remedy: str
    limit: Rule | None = None
    """The ceiling's rule whose restriction is not kept, if that is the cause."""


def overreaches(policy: Policy, allow: Sequence[Rule], deny: Sequence[Rule]) -> Iterator[Overreach]:
    """Yield each way in which a policy exceeds a ceiling's `allow` and `deny` rules."""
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


def is_granted(rule: Rule, allow: Sequence[Rule]) -> bool:
    """Whether a ceiling's `allow` rules cover all that this one matches."""
    return not any(_ungranted(atom, allow) for atom in _atoms(rule))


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
        if not _ranges_within([block], opened):
            return f"lets {atom.host} resolve to {block}, which the ceiling does not"
    is_at_model = any(is_model_rule(limit) and limit.host.overlaps(atom.host) for limit in allow)
    if is_at_model and not _opens_no_more(atom, allow):
        return f"opens an endpoint of the model host {atom.host}, which the ceiling does not name"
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
        if preset.name is PresetName.MODEL_API and (unchecked or not (heirs or rule.is_tcp)):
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
