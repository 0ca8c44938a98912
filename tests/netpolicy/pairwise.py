"""`widens` and `overreaches` with no index: every rule is compared with every other."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tightbox.netpolicy.addresses import destination_of, is_off_limits, is_public
from tightbox.netpolicy.names import is_address
from tightbox.netpolicy.policy import STRICTNESS, Policy
from tightbox.netpolicy.presets.model_api import is_model_rule, names_endpoints
from tightbox.netpolicy.presets.model_endpoints import names_endpoint
from tightbox.netpolicy.rule_compare import (
    Overreach,
    _atoms,
    _paths_meet,
    _ranges_within,
    budget_within,
    covers,
    host_covers,
    may_overlap,
    pieces,
)
from tightbox.netpolicy.rules import OnLeak, PresetName, Rule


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
