"""Compares rules: with each other, with those that they replace, and with a ceiling's.

Each answer errs on the safe side. `covers` and `host_covers` are true only where that is certain,
and `may_overlap` and `widens` are false only where that is. Whatever is in doubt counts as beyond
a ceiling.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, product

from tightbox.netpolicy.addresses import Network, destination_of, is_off_limits, is_public
from tightbox.netpolicy.destinations import is_public_host
from tightbox.netpolicy.index.entries import Entries, indexed
from tightbox.netpolicy.names import PRIVATE_DOMAINS, HostPattern, is_address
from tightbox.netpolicy.paths import Reading, covers_pattern, literal_start, near
from tightbox.netpolicy.policy import STRICTNESS, Policy, partial_address_rules
from tightbox.netpolicy.presets.match import REGISTRIES
from tightbox.netpolicy.presets.model_api import is_model_rule, names_endpoints
from tightbox.netpolicy.presets.model_endpoints import names_endpoint
from tightbox.netpolicy.rules import WEB_PORTS, Budget, OnLeak, PresetName, Rule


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
    return all(covers_pattern(outer.paths, path) for path in inner.paths)


def covering(rules: Entries[Rule], inner: Rule) -> list[Rule]:
    return [each for each in rules.covering(inner) if covers(each, inner)]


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


def _opens_no_more(piece: Rule, rules: Entries[Rule]) -> bool:
    """Whether `rules` open each endpoint that the piece opens at a model host."""
    if piece.preset:
        return is_model_rule(piece) or any(each.preset for each in covering(rules, piece))
    return not names_endpoints(piece) or all(
        any(
            all(
                any(names_endpoint(own, form) for own in near(each.paths, [form]))
                for form in path.forms
            )
            for each in filter(names_endpoints, covering(rules, replace(piece, paths=(path,))))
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


def open_rule(policy: Policy, host: HostPattern, ports: tuple[int, ...] = WEB_PORTS) -> Rule | None:
    """The rule that an open network amounts to at these hosts, unless it surely leaves them out."""
    if not (policy.open and is_public_host(f"any.{host.name}" if host.wildcard else host.name)):
        return None
    is_named = policy.allow.covers_host(host) or policy.mocks.covers_host(host)
    is_production = any(host_covers(each, host) for each in policy.production_hosts)
    if is_named or is_production or covering(policy.deny, Rule(host, ())):
        return None
    return Rule(host, ports, label=policy.open_label)


def _is_within_open(rule: Rule, named: Entries[Rule]) -> bool:
    """Whether an open network, in which these rules govern their hosts, allows all of this one."""
    host = rule.host
    is_plain = not (rule.is_tcp or rule.addresses or rule.on_leak is OnLeak.PASS)
    return (
        is_plain
        and is_public_host(f"any.{host.name}" if host.wildcard else host.name)
        and not any(map(host.matches, PRIVATE_DOMAINS))
        and not named.outline_overlapping(host)
    )


def _gets_around(rule: Rule, denials: Entries[Rule], policy: Policy) -> bool:
    """A deny rule for part of an address binds the names that are open, but no listed one."""
    return not is_address(rule.host.name) and any(
        _meet(rule.ports, each.ports) and not covering(policy.deny, Rule(each.host, ()))
        for each in partial_address_rules(denials)
    )


def _open_lets_in(denial: Rule, policy: Policy) -> bool:
    """Whether it may reach what this denies, only because its network is open."""
    if all(covering(policy.deny, piece) for piece in _atoms(denial)):
        return False
    if is_address(denial.host.name):
        address = destination_of(denial.host.name)
        is_closed = any(address in block for block in policy.production_ranges)
        return policy.open and is_public(address) and not is_closed
    return open_rule(policy, denial.host) is not None


def widens(new: Policy, old: Policy) -> bool:
    """False only if it is certain that `new` lets out nothing that `old` did not.

    An allow rule also restricts the rules that it overlaps, by its `on_leak`, budget and preset, so
    dropping one can widen a policy.
    """
    granted = indexed(piece for rule in new.allow for piece in pieces(rule))
    return not (
        (new.mocks is old.mocks or new.mocks == old.mocks)
        and new.replay is old.replay
        and (old.open or not new.open)
        and not any(open_rule(new, rule.host) for rule in old.allow)
        and not (new.open and any(_open_lets_in(rule, new) for rule in old.deny))
        and _ranges_within(old.production_ranges, new.production_ranges)
        and budget_within(new.budget, old.budget)
        and all(_was_granted(piece, new, old) for piece in granted)
        and all(_still_denied(piece, new) for rule in old.deny for piece in pieces(rule))
        and all(
            _keeps_terms(rule, heirs, piece, new)
            and _keeps_asking(rule, heirs, piece, new)
            and _keeps_preset_checks(rule, piece, new, old)
            for rule, heirs in _one_of_each_demand(old.allow, new)
            for piece in granted.overlapping(rule.host, () if rule.preset else rule.ports)
        )
    )


def _one_of_each_demand(rules: Iterable[Rule], new: Policy) -> Iterator[tuple[Rule, list[Rule]]]:
    """Former rules, each with the new ones that cover it.

    Of those that agree in all that the three `_keeps` tests read, one stands for the rest.
    """
    seen: set[Hashable] = set()
    for rule in rules:
        heirs = covering(new.allow, rule)
        is_unpaid = not _is_paid_for(rule, heirs) and any(
            may_overlap(rule, each) for each in new.allow.outline_overlapping(rule.host, rule.ports)
        )
        demand = (
            (rule.host, rule.ports, rule.methods, rule.on_leak, rule.ask),
            rule.preset and replace(rule.preset, repos=()),
            (rule.budget, rule.label) if is_unpaid else rule.budget is None,
            frozenset((each.on_leak, each.ask) for each in heirs),
        )
        if demand not in seen:
            seen.add(demand)
            yield rule, heirs


def _was_granted(piece: Rule, new: Policy, old: Policy) -> bool:
    is_open = old.open and not old.mocks.outline_overlapping(piece.host)
    if is_open and _is_within_open(piece, old.allow) and not _gets_around(piece, old.deny, new):
        return True
    rules = covering(old.allow, piece)
    opened = [block for rule in rules for block in rule.addresses]
    return bool(rules) and _ranges_within(piece.addresses, opened)


def _still_denied(piece: Rule, new: Policy) -> bool:
    if covering(new.deny, piece):
        return True
    # A rule for an address also refuses every name that resolves to it.
    if is_address(piece.host.name) and new.allow:
        return False
    # Methods are left out: a deny rule ignores their case, and a WebSocket stands for two.
    return not new.allow.outline_overlapping(piece.host, piece.ports)


def _keeps_terms(former: Rule, heirs: list[Rule], piece: Rule, new: Policy) -> bool:
    """Whether requests that match both rules stay under the former's `on_leak` and budget."""
    strictness = STRICTNESS[former.on_leak]
    if (former.budget is None and STRICTNESS[piece.on_leak] >= strictness) or not may_overlap(
        former, piece
    ):
        return True
    heirs = heirs + covering(new.allow, piece)
    is_as_strict = any(STRICTNESS[rule.on_leak] >= strictness for rule in heirs)
    return is_as_strict and _is_paid_for(former, heirs)


def _is_paid_for(former: Rule, heirs: Iterable[Rule]) -> bool:
    # What has been spent is kept by label and host, so under others a budget starts afresh.
    accounts = (rule for rule in heirs if (rule.label, rule.host) == (former.label, former.host))
    return former.budget is None or any(budget_within(r.budget, former.budget) for r in accounts)


def _keeps_asking(former: Rule, heirs: list[Rule], piece: Rule, new: Policy) -> bool:
    if not (former.ask and may_overlap(replace(former, methods=()), piece)):
        return True
    return any(rule.ask for rule in heirs + covering(new.allow, piece))


def _presets_like(
    limit: Rule, rule: Rule, policy: Policy
) -> list[tuple[tuple[int, ...], tuple[str, ...]]]:
    """The ports and `deny_packages` of the rules with the limit's preset, over either's host."""
    return [
        (each.ports, each.preset.deny_packages)
        for each in policy.allow.presets_covering(rule.host, limit.host)
        if each.preset and limit.preset and each.preset.name is limit.preset.name
    ]


def _keeps_preset_checks(former: Rule, piece: Rule, new: Policy, old: Policy) -> bool:
    """`deny_packages` and `model-api` bind a whole host, and a list of tools its port."""
    if not (preset := former.preset):
        return True
    heirs = _presets_like(former, piece, new)
    if preset.name is not PresetName.MODEL_API:
        return set(preset.deny_packages) <= {name for _, names in heirs for name in names}
    if piece.is_tcp and piece.ports[0] not in former.ports:
        return True
    if not (heirs and _opens_no_more(piece, old.allow)):
        return False
    presets = [rule.preset for rule in covering(old.allow, piece) if rule.preset]
    permitted = {tool for each in presets for tool in each.tools}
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


def overreaches(
    policy: Policy,
    allow: Sequence[Rule],
    deny: Sequence[Rule],
    open_except: Sequence[Rule] | None = None,
) -> Iterator[Overreach]:
    """Yield each way in which a policy's rules exceed a ceiling's `allow` and `deny` rules.

    With `open_except`, the ceiling allows every public host that none of those rules names.
    """
    named = None if open_except is None else indexed(open_except)
    allow, deny, parts = indexed(allow), indexed(deny), _Parts(policy)
    unkept: list[list[Overreach]] = [[] for _ in policy.allow]
    for limit in allow:
        for position, term in _dropped_terms(limit, parts).items():
            rule = policy.allow[position]
            cause = f"is not under the {term} that the ceiling sets for {limit.host}"
            remedy = f"give {rule.label} the same {term}"
            unkept[position].append(Overreach(rule, cause, remedy, limit))
    for limit in deny:
        for position in _letting_in(limit, parts):
            rule = policy.allow[position]
            cause = f"can reach what the ceiling denies ({limit.describe()})"
            remedy = f"narrow {rule.label}, add that deny rule"
            unkept[position].append(Overreach(rule, cause, remedy, limit))
    for rule, own in zip(policy.allow, unkept, strict=True):
        is_open = named is not None and _is_within_open(rule, named)
        atoms = () if is_open and not _gets_around(rule, deny, policy) else _atoms(rule)
        if gap := next(filter(None, (_ungranted(atom, allow) for atom in atoms)), None):
            yield Overreach(rule, gap, f"narrow or remove {rule.label}")
        yield from own


def open_overreaches(
    policy: Policy, deny: Sequence[Rule], open_except: Sequence[Rule] | None
) -> Iterator[tuple[str, str, Rule | None]]:
    """The same for its open network: each cause and remedy, and the ceiling's rule if any."""
    if not policy.open:
        return
    if open_except is None:
        remedy = f"list the hosts that it needs in place of {policy.open_label}"
        yield "allows any public host, which the ceiling does not", remedy, None
    for limit in (each for each in open_except or () if open_rule(policy, each.host)):
        cause = f"allows more at {limit.host} than the ceiling does ({limit.describe()})"
        yield cause, "add that allow rule, or deny the host", limit
    for limit in (each for each in deny if _open_lets_in(each, policy)):
        yield f"can reach what the ceiling denies ({limit.describe()})", "add that deny rule", limit


def is_granted(rule: Rule, allow: Sequence[Rule], *, is_open: bool = False) -> bool:
    """Whether a ceiling's `allow` rules, or its open network, cover all that this one matches."""
    allow = indexed(allow)
    if is_open and _is_within_open(rule, allow):
        return True
    return not any(_ungranted(atom, allow) for atom in _atoms(rule))


class _Parts:
    """A policy's allow rules, whole and as atoms. The `line` of each is its rule's position."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @cached_property
    def rules(self) -> Entries[Rule]:
        return indexed(replace(rule, line=n) for n, rule in enumerate(self.policy.allow))

    @cached_property
    def atoms(self) -> Entries[Rule]:
        return indexed(atom for rule in self.rules for atom in _atoms(rule))

    @cached_property
    def unkilled(self) -> Entries[Rule]:
        return indexed(atom for atom in self.atoms if not self.kills(atom))

    def kills(self, rule: Rule) -> bool:
        return any(each.on_leak is OnLeak.KILL for each in covering(self.policy.allow, rule))


def _atoms(rule: Rule) -> Iterator[Rule]:
    """One port, method, and path or repository each, so that several rules can cover it."""
    for piece in pieces(rule):
        if piece.preset and piece.preset.repos:
            for repo in piece.preset.repos:
                yield replace(piece, preset=replace(piece.preset, repos=(repo,)))
        else:
            yield from [replace(piece, paths=(path,)) for path in piece.paths] or [piece]


def _ungranted(atom: Rule, allow: Entries[Rule]) -> str | None:
    if not allow.covers_host(atom.host):
        return f"allows {atom.host}, which no rule of the ceiling covers"
    if not (limits := covering(allow, atom)):
        wanted = replace(atom, addresses=(), on_leak=OnLeak.BLOCK, budget=None).describe()
        return f"allows more than the ceiling does ({wanted})"
    if atom.on_leak is OnLeak.PASS and all(each.on_leak is not OnLeak.PASS for each in limits):
        return f"lets planted credentials pass to {atom.host} (on_leak: pass), unlike the ceiling"
    opened = [block for limit in limits for block in limit.addresses]
    for block in atom.addresses:
        if not _ranges_within([block], opened):
            return f"lets {atom.host} resolve to {block}, which the ceiling does not"
    is_at_model = allow.remembered(
        ("is at model", atom.host),
        lambda: any(map(is_model_rule, allow.presets_overlapping(atom.host))),
    )
    if is_at_model and not _opens_no_more(atom, allow):
        return f"opens an endpoint of the model host {atom.host}, which the ceiling does not name"
    permitted = {tool for limit in limits if limit.preset for tool in limit.preset.tools}
    for tool in atom.preset.tools if atom.preset else ():
        if tool not in permitted:
            return f"allows the hosted tool {tool}, which the ceiling does not"
    return None


def _dropped_terms(limit: Rule, parts: _Parts) -> dict[int, str]:
    """By position. An allow rule also restricts the rules that it overlaps, in a ceiling too."""
    terms = dict.fromkeys(_over_budget(limit, parts), "budget")
    if limit.on_leak is OnLeak.KILL and not parts.kills(limit):
        terms |= {atom.line: "on_leak: kill" for atom in _meeting(parts.unkilled, limit)}
    if (preset := limit.preset) and (preset.deny_packages or is_model_rule(limit)):
        for rule in parts.rules.overlapping(limit.host):
            heirs = _presets_like(limit, rule, parts.policy)
            checked = {port for ports, _ in heirs for port in ports}
            unchecked = set(rule.ports) & set(limit.ports) - checked
            if not set(preset.deny_packages) <= {name for _, names in heirs for name in names}:
                terms[rule.line] = "deny_packages"
            elif is_model_rule(limit) and (unchecked or not (heirs or rule.is_tcp)):
                terms[rule.line] = "model-api preset"
    return terms


def _over_budget(limit: Rule, parts: _Parts) -> list[int]:
    def accounts(rule: Rule) -> list[Rule]:
        rules = covering(parts.policy.allow, rule)
        return [each for each in rules if budget_within(each.budget, limit.budget)]

    if budget_within(parts.policy.budget, limit.budget) or accounts(limit):
        return []
    if not (spenders := _meeting(parts.atoms, limit)):
        return []
    # One account must pay for it all, or splitting a rule in two would double its budget.
    is_kept = any(all(covers(each, atom) for atom in spenders) for each in accounts(spenders[0]))
    return [] if is_kept else [atom.line for atom in spenders]


def _letting_in(denial: Rule, parts: _Parts) -> set[int]:
    """The positions of the rules that can reach what this denies."""
    policy = parts.policy
    if covering(policy.deny, denial):
        return set()
    found = set()
    # A deny rule for a whole address also refuses every name that leads there.
    is_whole = not (denial.ports or denial.methods) and denial.covers_every_path
    if is_whole and is_address(denial.host.name):
        found = {rule.line for rule in parts.rules if _may_resolve_to(rule, denial, policy)}
    for piece in (each for each in _atoms(denial) if not covering(policy.deny, each)):
        for atom in _meeting(parts.atoms, piece):
            host = atom.host if host_covers(denial.host, atom.host) else denial.host
            both = Rule(host, atom.ports, piece.methods or atom.methods)
            either = (replace(both, paths=piece.paths), replace(both, paths=atom.paths))
            if not (atom.line in found or any(covering(policy.deny, part) for part in either)):
                found.add(atom.line)
    return found


def _may_resolve_to(rule: Rule, denial: Rule, policy: Policy) -> bool:
    address = destination_of(denial.host.name)
    if is_address(rule.host.name):
        return rule.host != denial.host and destination_of(rule.host.name) == address
    if is_off_limits(address) or any(address in block for block in policy.production_ranges):
        return False
    return is_public(address) or any(address in block for block in rule.addresses)


def _meeting(atoms: Entries[Rule], limit: Rule) -> list[Rule]:
    return [
        atom
        for part in [replace(limit, paths=(path,)) for path in limit.paths] or [limit]
        for atom in atoms.meeting(part)
        if may_overlap(atom, part) and _paths_meet(atom, part)
    ]


def _paths_meet(one: Rule, other: Rule) -> bool:
    if one.covers_every_path or other.covers_every_path:
        return True
    forms = ([form for path in rule.paths for form in path.loose_forms] for rule in (one, other))
    return not all(_are_apart(*pair) for pair in product(*forms))


def _are_apart(one: Reading, other: Reading) -> bool:
    """Judged by the segments before the first star alone."""
    first, second = literal_start(one), literal_start(other)
    return (
        any(mine != theirs for mine, theirs in zip(first, second, strict=False))
        or (first == one and len(first) < len(second))
        or (second == other and len(second) < len(first))
    )
