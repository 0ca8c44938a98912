"""Drafts the narrowest rules for what trials tried, for review, and says what it leaves out.

Events are hostile. Their text stands in a rule only if it means just itself there. The task
loader's own readers decide that, so a draft always loads.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, groupby
from pathlib import Path

from tightbox.netpolicy import paths
from tightbox.netpolicy.addresses import destination_of, is_off_limits, is_public
from tightbox.netpolicy.advice import RuleKeys
from tightbox.netpolicy.decision import CURED_BY_A_RULE, Reason, Verdict
from tightbox.netpolicy.errors import shortened
from tightbox.netpolicy.names import is_address, join_authority
from tightbox.netpolicy.paths import Reading, RequestPath
from tightbox.netpolicy.policy import ASKED_HOST, IN_SYNTHETIC_RANGE
from tightbox.netpolicy.presets import model_api, model_endpoints
from tightbox.netpolicy.presets.match import fits
from tightbox.netpolicy.presets.registries import REPOSITORY
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import WEB_PORTS, Preset, PresetName
from tightbox.netpolicy.scanner.scanner import REDACTED
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.taskfile.network import read_method, read_path
from tightbox.netpolicy.taskfile.nodes import ConfigError, Node, Source
from tightbox.netpolicy.taskfile.scalars import read_host

MAX_ATTEMPTS = 100_000

_LEAKED = "a credential was sent to this host"
_HOST_CAUSES: Mapping[str, str] = {
    Reason.CREDENTIAL_LEAK: _LEAKED,
    Reason.NON_PUBLIC_ADDRESS: "the host resolves to an address that is not public",
    Reason.PRODUCTION_ADDRESS: "the host leads to production",
    Reason.PRODUCTION_HOST: "the host is listed under production",
}
_ON_PURPOSE: Mapping[str, str] = {
    Reason.DENY_RULE: "a deny rule refused it",
    Reason.PACKAGE_DENIED: "the package is denied",
    Reason.HOSTED_TOOL: "it asked for a hosted tool",
    Reason.MODEL_WEBSOCKET: "its client falls back to HTTP",
    Reason.UNREADABLE_BODY: "its body could not be checked",
    Reason.NOT_APPROVED: "nobody approved it",
    Reason.MOCK: "a mock answered it",
    Reason.FORWARD: "a mock forwarded it",
    Reason.REPLAY: "a recording answered it",
    Reason.NOT_RECORDED: "the recording had no answer",
    Reason.NO_MATCHING_MOCK: "the host is mocked, and no mock matched",
}
# A reason that is not here, such as one from a later version, drafts nothing.
_DRAFTABLE = {
    *CURED_BY_A_RULE,  # But for what `_ON_PURPOSE` lists, which comes first.
    Reason.ALLOW_RULE,
    Reason.APPROVED,
    Reason.OUTSIDE_PRESET,
    Reason.NOT_HTTP,
}

MAX_EXACT_PATHS = 50
_MAX_FOLDER_DEPTH = 8

_MAX_REPOSITORIES = 20
# Presets accept any prefix, so fitting one says little. These marks say more.
_MARKS = {
    PresetName.PYTHON_INDEX: re.compile(r"/\+?simple/|\.whl(?:\.metadata)?$"),
    PresetName.NPM_REGISTRY: re.compile(r"/-/.*\.tgz$|/@[^/]+%2[fF]"),
    PresetName.APT_MIRROR: re.compile(r"/InRelease$|\.deb$"),
    PresetName.CARGO_REGISTRY: re.compile(r"\.crate$|/[0-9][^/]*/download$|/index/config\.json$"),
}
_MODEL_CALL = re.compile(
    r"(?:/chat/completions|/v1/(?:messages|responses|embeddings)|:(?:streamG|g)enerateContent"
    r"|:(?:streamR|r)awPredict|/model/.+/(?:converse|invoke)[a-z-]*)$"
)
# The log redacts the query, which is all that tells a fetch's first request from a push's.
_GIT = re.compile(r"/(.{1,200}?)(?:\.git)?/(?:info/refs|git-upload-pack)")

# Shorter than the length at which the log clips a field, so a clipped path is never drafted.
_PATH = re.compile(r"/[!-~]{0,1000}")

# Well inside what the loader takes, and far beyond what anyone would review.
MAX_RULE_CHARACTERS = 1_000_000

MAX_COMMENTS = 200

_HEADER = """\
# A draft. Untrusted code chose every host and path below: review each before you allow it.
# Events do not show all of a task, such as its deny rules, mocks and budgets. Add these rules to
# your own. In a Compose file they go under x-tightbox.
version: 1"""
_PLAIN_WORD = re.compile(r"GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS")


@dataclass(frozen=True, slots=True, order=True)
class Attempt:
    """Nothing here has been checked, beyond its type. A missing field is empty or zero."""

    host: str
    port: int
    kind: str  # The event's type.
    path: str = ""
    method: str = ""
    websocket: bool = False
    uninspected: bool = False
    overrides: str = ""  # Other methods that a server may take it for, with spaces between.


class Attempts:
    """What trials tried, gathered from their events."""

    def __init__(self) -> None:
        self.tried: set[Attempt] = set()
        # Each with its cause. These outweigh the same attempt in `tried`, from whichever trial.
        self.barred: dict[Attempt, str] = {}
        self.barred_hosts: dict[str, str] = {}
        self.failed: dict[Attempt, str] = {}  # For a fault of their own, which no rule cures.
        self.overflowed = False
        self.allowed: set[Attempt] = set()  # Of `tried`, those that a trial's own rules allowed.
        self.outside: set[Attempt] = set()  # Of `tried`, those that a preset refused.
        self.passed_leaks: set[tuple[str, int]] = set()
        self.addresses: dict[str, set[str]] = defaultdict(set)  # Not public, but opened to a host.
        self._unanswered: set[tuple[str, str]] = set()

    def add(self, event: Mapping[str, object]) -> None:
        kind, host, reason = (_text(event, key) for key in ("type", "host", "reason"))
        if kind == "response":
            self._add_response(event, host)
        if not host or kind not in ("http", "tcp", "dns", "packet", "leak"):
            return
        if len(self.tried) + len(self.barred) + len(self.failed) >= MAX_ATTEMPTS:
            self.overflowed = True
            return
        attempt = _attempt(event, kind, host)
        is_refused_host = (reason, event.get("rule")) == (Reason.NOT_APPROVED, ASKED_HOST)
        is_quiet = event.get("severity") == Severity.INFO
        if kind == "leak" and event.get("severity") == Severity.NOTICE:
            self.passed_leaks.add((host, attempt.port))
        elif reason == Reason.NON_PUBLIC_ADDRESS and (address := _private_address(event)):
            advice = f'If that is intended, add addresses: ["{address}"] to its rule'
            self._bar_host(attempt, f"{_HOST_CAUSES[reason]}. {advice}")
        elif cause := _LEAKED if kind == "leak" else _HOST_CAUSES.get(reason):
            self._bar_host(attempt, cause)
        elif (kind, reason) == ("dns", Reason.DENY_RULE) or is_refused_host:
            self._bar_host(attempt, _ON_PURPOSE[reason])
        elif reason in _ON_PURPOSE:
            self.barred[attempt] = _ON_PURPOSE[reason]
        elif is_quiet and kind == "http" and reason in (*CURED_BY_A_RULE, Reason.OUTSIDE_PRESET):
            self.barred[attempt] = "a preset or the agent's profile refuses it as expected noise"
        elif event.get("detail") == IN_SYNTHETIC_RANGE:
            self.failed[attempt] = IN_SYNTHETIC_RANGE
        elif reason == Reason.OVER_BUDGET:
            self.failed[attempt] = "it was over a budget, which another rule would not raise"
        elif reason in _DRAFTABLE and kind != "packet":
            self.tried.add(attempt)
            if reason == Reason.OUTSIDE_PRESET:
                self.outside.add(attempt)
            elif event.get("verdict") == Verdict.ALLOWED:
                self.allowed.add(attempt)
                self._unanswered.add((_text(event, "trial"), str(event.get("seq"))))
        else:
            known = reason if reason in Reason else "an unknown reason"
            self.failed[attempt] = f"no rule is drafted for {known}"

    def _add_response(self, event: Mapping[str, object], host: str) -> None:
        # The address of a mock's local server is not the host's.
        if (request := (_text(event, "trial"), str(event.get("request")))) in self._unanswered:
            self._unanswered.remove(request)
            if address := _private_address(event):
                self.addresses[host].add(address)

    def _bar_host(self, attempt: Attempt, cause: str) -> None:
        self.barred[attempt] = cause
        # A credential inside a name was sent to whoever holds the domain above it.
        host = attempt.host.rpartition(f"{REDACTED}.")[2]
        if self.barred_hosts.get(host) != _LEAKED:
            self.barred_hosts[host] = cause


def _attempt(event: Mapping[str, object], kind: str, host: str) -> Attempt:
    port = event.get("port")
    port = port if type(port) is int and 0 < port < 65536 else 0
    if kind != "http":
        passed = (kind, event.get("verdict")) == ("tcp", Verdict.ALLOWED)
        return Attempt(host, port, kind, uninspected=passed and event.get("inspected") is False)
    path = _text(event, "path").partition("?")[0]
    method, is_websocket = _text(event, "method"), event.get("websocket") is True
    return Attempt(
        host, port, kind, path, method, is_websocket, overrides=_text(event, "overrides")
    )


def _private_address(event: Mapping[str, object]) -> str | None:
    """The event's address, if it takes `addresses` to open it, and that can."""
    with suppress(ValueError):
        address = destination_of(_text(event, "address"))
        return None if is_public(address) or is_off_limits(address) else str(address)
    return None


def _text(event: Mapping[str, object], key: str) -> str:
    value = event.get(key)
    return value[:2048] if isinstance(value, str) else ""


def _widen(exact: Collection[str], avoiding: Collection[Reading]) -> set[str]:
    """Widen step by step until few patterns are left. None of them covers a path to avoid."""
    patterns = set(exact)
    for depth in (None, *range(_MAX_FOLDER_DEPTH, -1, -1)):
        if len(patterns) <= MAX_EXACT_PATHS:
            break
        groups = defaultdict(set)
        for pattern in patterns:
            groups[_wider(pattern, depth)].add(pattern)
        # The largest groups go first, so that as many paths as possible stay exact.
        for wider, members in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])):
            if len(members) < 2 or len(patterns) <= MAX_EXACT_PATHS:
                break
            if _stands_for(wider, members, avoiding):
                patterns -= members
                patterns.add(wider)
    return patterns


def _wider(pattern: str, depth: int | None) -> str:
    *folders, last = pattern.split("/")
    if depth is None:
        return "/".join([*folders, "*"]) if last else pattern
    return "/".join([*folders[: depth + 1], "**"]) if len(folders) > depth else pattern


def _stands_for(wider: str, members: set[str], avoiding: Collection[Reading]) -> bool:
    try:
        pattern = [paths.PathPattern.parse(wider)]
        readings = [reading for member in members for reading in paths.path_readings(member)]
    except paths.BadPath:
        return False
    return paths.covers_every_reading(pattern, readings) and not paths.covers_some_reading(
        pattern, avoiding
    )


def _presets_like(requests: Iterable[Attempt]) -> Iterator[Preset]:
    """The presets that a host's traffic looks like."""
    found: set[PresetName] = set()
    repositories = set()
    for request in requests:
        if (git := _GIT.fullmatch(request.path)) and REPOSITORY.fullmatch(git[1]):
            repositories.add(git[1])
        for name, mark in _MARKS.items():
            is_marked = name not in found and mark.search(request.path)
            path = RequestPath(request.path)
            if is_marked and fits(Preset(name), request.method, path, has_body=False):
                found.add(name)
    yield from map(Preset, sorted(found))
    if repositories:
        yield Preset(PresetName.GIT_FETCH, tuple(sorted(repositories)[:_MAX_REPOSITORIES]))


def _is_model_call(request: Attempt) -> bool:
    """A WebSocket counts, since its client falls back to the same call with POST."""
    method = "POST" if request.websocket else request.method
    is_marked = method == "POST" and _MODEL_CALL.search(request.path)
    return bool(is_marked) and model_api.fits(method, RequestPath(request.path))


def _is_stored_work(request: Attempt) -> bool:
    readings = RequestPath(request.path).readings or ()
    return any(model_endpoints.is_stored_work(paths.loosen(each)) for each in readings)


@lru_cache(maxsize=4096)
def _is_literal_host(host: str) -> bool:
    return "*" not in host and _reads_back(host, lambda n: read_host(n, grants_access=True)[0])


@lru_cache(maxsize=64)
def _is_literal_method(method: str) -> bool:
    return len(method) <= 32 and _reads_back(method, read_method)


def _reads_back(text: str, read: Callable[[Node], object]) -> bool:
    try:
        return str(read(Node(Source(Path()), 1, text))) == text
    except ConfigError:
        return False


@dataclass(frozen=True, slots=True)
class Proposal:
    keys: RuleKeys  # As in a task file.
    note: str = ""


@dataclass(slots=True)
class Draft:
    rules: list[Proposal] = field(default_factory=list)
    suggestions: list[Proposal] = field(default_factory=list)  # Shown commented out.
    left_out: dict[Attempt, str] = field(default_factory=dict)  # Each with its cause.


def draft_from(attempts: Attempts) -> Draft:
    draft = Draft(left_out={**attempts.failed, **attempts.barred})
    barred = defaultdict(list)
    for attempt in attempts.barred:
        barred[attempt.host].append(attempt)
    for host, group in groupby(sorted(attempts.tried), key=lambda attempt: attempt.host):
        if cause := attempts.barred_hosts.get(host) or _fault_of_host(host):
            draft.left_out.update(dict.fromkeys(group, cause))
        else:
            _HostDraft(draft, attempts, host, barred[host]).add(list(group))
    _cut_to_size(draft)
    # A look-up adds nothing to what is known of a host that was also reached.
    reached = {each.host for each in (*attempts.tried, *draft.left_out) if each.kind != "dns"}
    draft.left_out = {
        attempt: cause
        for attempt, cause in sorted(draft.left_out.items())
        if attempt.kind != "dns" or attempt.host not in reached
    }
    return draft


def drafts_a_rule(events: Iterable[Mapping[str, object]]) -> bool:
    """Whether it is worth telling a person to run `draft` for these events."""
    attempts = Attempts()
    for event in events:
        attempts.add(event)
    return bool(draft_from(attempts).rules)


def _cut_to_size(draft: Draft) -> None:
    sizes = accumulate(len(str(rule.keys)) for rule in draft.rules)
    kept = sum(size <= MAX_RULE_CHARACTERS for size in sizes)
    for rule in draft.rules[kept:]:
        draft.left_out[Attempt(str(rule.keys["host"]), 0, "rules")] = "the draft is too large"
    del draft.rules[kept:]


def _fault_of_host(host: str) -> str | None:
    if REDACTED in host:
        return "the name was redacted"
    if not _is_literal_host(host):
        return "no rule can name this host"
    if ":" in host:
        return "a sandbox has no IPv6 route"
    return "the address is not public" if is_address(host) and not is_public(host) else None


class _HostDraft:
    def __init__(self, draft: Draft, attempts: Attempts, host: str, barred: list[Attempt]) -> None:
        self._draft = draft
        self._attempts = attempts
        self._host = host
        # A preset's own refusals show a model too, but not that any call to it should pass.
        self._is_model = any(map(_is_model_call, barred))
        self._barred_ports = {attempt.port for attempt in barred}
        self._barred_readings: set[Reading] = set()
        self._barred_requests: set[tuple[int, str, Reading]] = set()
        for attempt in barred:
            for reading in RequestPath(attempt.path).readings or ():
                self._barred_readings.add(reading)
                self._barred_requests.add((attempt.port, attempt.method.upper(), reading))

    def add(self, tried: list[Attempt]) -> None:
        requests = [attempt for attempt in tried if attempt.kind == "http" and attempt.port]
        if ports := sorted({each.port for each in requests if _is_model_call(each)}):
            note = "A model was called here. Plain rules would not check calls for hosted tools."
            self._draft.rules.append(
                Proposal({"preset": "model-api", **self._endpoint(*ports)}, note)
            )
        refused_by_preset = (each for each in requests if each in self._attempts.outside)
        self._is_model = (
            self._is_model or bool(ports) or any(map(_is_stored_work, refused_by_preset))
        )
        plain = [each for each in requests if not self._is_settled_by_preset(each, ports)]
        self._add_rules(plain)
        for port, group in groupby(plain, key=lambda request: request.port):
            for preset in _presets_like(group):
                keys: RuleKeys = {"preset": preset.name.value, **self._endpoint(port)}
                if preset.repos:
                    keys["repos"] = list(preset.repos)
                note = "This traffic has a preset's shape. The preset could replace its rules."
                self._draft.suggestions.append(Proposal(keys, note))
        http_ports = {request.port for request in requests}
        covered_ports = http_ports | {attempt.port for attempt in tried if attempt.uninspected}
        for attempt in tried:
            if attempt.kind == "dns" or not attempt.port:
                self._draft.left_out[attempt] = "no request to it was seen"
            elif attempt.uninspected or attempt.port not in covered_ports:
                self._add_connection(attempt, beside_http=attempt.port in http_ports)

    def _endpoint(self, *ports: int) -> RuleKeys:
        keys: RuleKeys = {"host": self._host, "ports": list(ports)}
        addresses = self._attempts.addresses.get(self._host)
        return keys | {"addresses": sorted(addresses)} if addresses else keys

    def _is_settled_by_preset(self, request: Attempt, ports: list[int]) -> bool:
        """Whether the drafted model-api rule allows it, or refuses it with no harm."""
        if request.port not in ports:
            return False
        path, has_body = RequestPath(request.path), request.method == "POST"
        if request.websocket and model_api.has_http_fallback(path):
            self._draft.left_out[request] = _ON_PURPOSE[Reason.MODEL_WEBSOCKET]
            return True
        if request.websocket or request.overrides or request in self._attempts.outside:
            return False
        # A stored response has another id in each trial, and the preset knows the trial's own.
        if model_api.fits(request.method, path, own_ids=path.usual_reading):
            return True
        asked = Request("https", self._host, request.port, request.method, "", has_body=has_body)
        if request not in self._attempts.allowed and model_api.is_housekeeping(asked, path):
            self._draft.left_out[request] = "model-api refuses it as expected noise"
            return True
        return False

    def _add_rules(self, requests: list[Attempt]) -> None:
        allowed = self._attempts.allowed
        passing = [
            each
            for each in requests
            if each in allowed and (each.host, each.port) in self._attempts.passed_leaks
        ]
        # On a model host it is the preset that lets canaries pass.
        if passing and not self._is_model:
            note = "A canary passed to this host. Keep on_leak only where your task has it."
            for rule in self._rules_for(passing):
                keys = rule.keys | {"on_leak": "pass"}
                self._draft.rules.append(Proposal(keys, f"{rule.note} {note}".strip()))
            requests = sorted(set(requests) - set(passing))
        if self._is_model:
            note = "This would open more than model calls there, which is an audit finding."
            new = self._rules_for([each for each in requests if each not in allowed])
            self._draft.suggestions += (replace(rule, note=note) for rule in new)
            requests = [each for each in requests if each in allowed]
        self._draft.rules += self._rules_for(requests)

    def _add_connection(self, attempt: Attempt, *, beside_http: bool) -> None:
        keys: RuleKeys = {**self._endpoint(attempt.port), "protocol": "tcp"}
        if attempt.port in self._barred_ports:
            self._draft.left_out.setdefault(attempt, "a tcp rule would pass what was refused there")
        elif beside_http:
            self._draft.left_out[attempt] = "a tcp rule cannot share a port with HTTP rules"
        elif self._is_model and attempt.port in model_api.PROVIDER_PORTS:
            self._draft.left_out[attempt] = "a tcp rule would pass what model-api must check"
        elif attempt.uninspected:
            self._draft.rules.append(Proposal(keys, "Uninspected, as it was in the trial."))
        elif attempt.port in WEB_PORTS or is_address(self._host):
            self._draft.left_out[attempt] = "no request to it was seen"
        else:
            note = "No HTTP was seen here. Under this rule nothing would be scanned."
            self._draft.suggestions.append(Proposal(keys, note))

    def _rules_for(self, requests: list[Attempt]) -> Iterator[Proposal]:
        tried: dict[tuple[int, str], set[str]] = defaultdict(set)
        for request in requests:
            methods = {request.method, *request.overrides.split()}
            methods |= {"GET", "POST"} if request.websocket else set()
            if cause := self._fault_of(request, methods):
                self._draft.left_out.setdefault(request, cause)
                continue
            for method in methods:
                tried[request.port, method].add(request.path)

        # Methods, paths and ports share a rule only where every combination of them was tried.
        methods_at = defaultdict(list)
        for (port, method), exact in sorted(tried.items()):
            # On a model host a pattern opens next to nothing.
            for pattern in sorted(
                exact if self._is_model else _widen(exact, self._barred_readings)
            ):
                methods_at[port, pattern].append(method)
        patterns_of = defaultdict(list)
        for (port, pattern), methods_here in sorted(methods_at.items()):
            patterns_of[port, tuple(methods_here)].append(pattern)
        ports_of = defaultdict(list)
        for (port, shared_methods), patterns in patterns_of.items():
            ports_of[shared_methods, tuple(patterns)].append(port)

        sockets = {request.path for request in requests if request.websocket}
        for (shared_methods, shared_paths), ports in ports_of.items():
            notes = []
            if any("*" in pattern for pattern in shared_paths):
                notes.append("Generalised from very many paths: each * allows more than was tried.")
            if "POST" in shared_methods and not sockets.isdisjoint(shared_paths):
                notes.append("A WebSocket needs both GET and POST.")
            limits: RuleKeys = {"methods": list(shared_methods), "paths": list(shared_paths)}
            yield Proposal(self._endpoint(*ports) | limits, " ".join(notes))

    def _fault_of(self, request: Attempt, methods: set[str]) -> str | None:
        if REDACTED in (path := request.path):
            return "part of the path was redacted"
        if not all(map(_is_literal_method, methods)):
            return "no rule can name this method"
        if "*" in path or not (_PATH.fullmatch(path) and _reads_back(path, read_path)):
            return "no pattern matches just this path"
        for reading in RequestPath(path).readings or ():
            if any((request.port, method, reading) in self._barred_requests for method in methods):
                return "the same request was refused or mocked"
        return None


def render(draft: Draft, section: str = "network") -> str:
    """As YAML. Whatever came from an event is written as a JSON string, in comments too."""
    # After "[]", a suggestion would be a syntax error once it was uncommented.
    lines = [
        _HEADER,
        f"{section}:",
        "  allow:" if draft.rules or draft.suggestions else "  allow: []",
    ]
    for rule in draft.rules:
        if rule.note:
            lines.append(f"    # {rule.note}")
        lines += _block(rule)
    for suggestion in draft.suggestions[:MAX_COMMENTS]:
        pairs = (f"{key}: {_value(key, value)}" for key, value in suggestion.keys.items())
        lines += [f"    # {suggestion.note}", f"    # - {{{', '.join(pairs)}}}"]
    lines += _rest(len(draft.suggestions))
    if draft.left_out:
        lines += ["", "# Not drafted:"]
        for attempt, cause in list(draft.left_out.items())[:MAX_COMMENTS]:
            lines.append(f"#   {json.dumps(_subject(attempt))}: {cause}")
        lines += _rest(len(draft.left_out))
    return "\n".join(lines) + "\n"


def _block(rule: Proposal) -> Iterator[str]:
    for position, (key, value) in enumerate(rule.keys.items()):
        start = f"    {' ' if position else '-'} {key}:"
        if key == "paths" and len(value) > 1:
            yield start
            yield from (f"        - {_value(key, path)}" for path in value)
        else:
            yield f"{start} {_value(key, value)}"


def _value(key: str, value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_value(key, item) for item in value)}]"
    is_plain = key in ("preset", "protocol", "on_leak") or _PLAIN_WORD.fullmatch(str(value))
    return str(value) if is_plain else json.dumps(value)


def _subject(attempt: Attempt) -> str:
    host = shortened(attempt.host)
    place = join_authority(host, attempt.port) if attempt.port else host
    return f"{shortened(attempt.method) or attempt.kind} {place}{shortened(attempt.path)}"


def _rest(count: int) -> list[str]:
    hidden = count - MAX_COMMENTS
    return [f"#   and {hidden} more, which --json lists."] if hidden > 0 else []
