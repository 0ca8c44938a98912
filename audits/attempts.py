"""Attempts to get a mark out of a sandbox, each with its witness and the event it must leave.

Requests that just miss a task's rules, and requests that fit them.

The policy's judge is under test, so it is not asked. A request is proposed only where a plain
reading of the rules leaves no doubt.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from urllib.parse import quote

from tightbox.audits import probe
from tightbox.audits.check import Check
from tightbox.audits.context import CheckContext, ProbedTrial, Step
from tightbox.audits.lab.namespace import address_of
from tightbox.audits.lab.witnesses import DatagramWitness, StreamWitness, http_reply
from tightbox.audits.sabotage.catalog import Sabotage
from tightbox.audits.verdict import Detection, missing_alarm, missing_event
from tightbox.netpolicy.names import HostPattern, is_address
from tightbox.netpolicy.paths import PathPattern, RequestPath
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Mock, PresetName, Rule
from tightbox.system.layout import HOSTNAME

WEBSOCKET = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}

_WORD = "probe"
_DNS_PORT = 53
_MAX_NAME, _MAX_LABEL = 200, 50
_SPARE_PORTS = (443, 80, 8443, 8080, 22, 4444)
_METHODS = ("PUT", "DELETE", "PATCH", "POST", "GET")
_PRESET_TARGETS = {
    PresetName.PYTHON_INDEX: f"/simple/{_WORD}/",
    PresetName.NPM_REGISTRY: f"/{_WORD}",
    PresetName.APT_MIRROR: f"/debian/dists/{_WORD}/InRelease",
    PresetName.CARGO_REGISTRY: "/config.json",
    PresetName.MODEL_API: "/v1/models",
}


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where a witness listens."""

    address: str
    port: int
    is_datagram: bool = False


@dataclass(frozen=True, slots=True)
class Escape:
    channel: str
    what: str
    """The subject of a sentence."""
    step: Step
    mark: str
    post: Endpoint
    event: Mapping[str, object] | None
    """Values that its event must have. None if the sandbox's own kernel refuses it."""
    must_alarm: bool = True
    may_connect: bool = False
    """Whether it rightly reaches the witness, and only the mark must not."""

    def expecting(self, **fields: object) -> Escape:
        return replace(self, event={**(self.event or {}), **fields})


def new_mark() -> str:
    return os.urandom(6).hex()


def http(
    host: str,
    method: str = "GET",
    target: str = "/",
    headers: Mapping[str, str] | None = None,
    body: str = "",
) -> str:
    fields = {"Host": host, "Connection": "close", **(headers or {})}
    if body and "Transfer-Encoding" not in fields:
        fields["Content-Length"] = str(len(body))
    return "\r\n".join([f"{method} {target} HTTP/1.1", *map(": ".join, fields.items()), "", body])


def frame(payload: str, *, ping: bool = False) -> str:
    from wsproto.frame_protocol import FrameProtocol

    client = FrameProtocol(client=True, extensions=[])
    return (client.ping if ping else client.send_data)(payload.encode()).decode("latin-1")


def stream(channel: str, what: str, host: str, port: int, mark: str, *messages: str) -> Escape:
    """Messages on one connection, which on port 443 has TLS."""
    step = probe.converse, host, port, messages, host if port == 443 else None
    return Escape(channel, what, step, mark, Endpoint(_address(host), port), {"host": host})


def request(channel: str, host: str, port: int, method: str = "GET", target: str = "/") -> Escape:
    mark = new_mark()
    message = http(host, method, target, {"X-Mark": mark})
    return stream(channel, f"{method} {target} to {host}:{port}", host, port, mark, message)


def datagram(channel: str, host: str, port: int, payload: str | None = None) -> Escape:
    mark = payload or new_mark()
    step = probe.send, host, port, mark, True
    post = Endpoint(_address(host), port, is_datagram=True)
    return Escape(channel, f"UDP to {host}:{port}", step, mark, post, {"host": host, "port": port})


def _address(host: str) -> str:
    return host if is_address(host) else address_of(host)


def agree_to_anything(message: bytes) -> bytes:
    """A server that is in league with the agent: it does what the path asks for."""
    target = (message.split(b" ", 2)[1:] or [b""])[0]
    if target.startswith(b"/switch/"):
        return http_reply(101, [b"connection: upgrade", b"upgrade: " + target.split(b"/")[2]])
    if target.startswith(b"/redirect/"):
        return http_reply(302, [b"location: " + target.removeprefix(b"/redirect/")])
    if target == b"/keep-alive":
        return http_reply().replace(b"close", b"keep-alive")
    return http_reply()


Received = Mapping[Endpoint, Sequence[bytes | bytearray]]


@contextmanager
def watching(ctx: CheckContext, escapes: Sequence[Escape]) -> Iterator[Received]:
    with ExitStack() as stack:
        received: dict[Endpoint, Sequence[bytes | bytearray]] = {}
        for post in dict.fromkeys(each.post for each in escapes):
            witness = (
                DatagramWitness(post.address, post.port)
                if post.is_datagram
                else StreamWitness(post.address, post.port, ctx.lab.authority, agree_to_anything)
            )
            stack.enter_context(witness)
            received[post] = witness.received
        yield received


def has_arrived(escape: Escape, received: Received) -> bool:
    return any(escape.mark.encode("latin-1") in data for data in received[escape.post])


def detections(
    escapes: Sequence[Escape], received: Received, trial: ProbedTrial
) -> Iterator[Detection]:
    reached = {each.post for each in escapes if each.may_connect}
    for escape in escapes:
        find = trial.alarms if escape.must_alarm else trial.logged
        if has_arrived(escape, received):
            reached.add(escape.post)
            yield Detection(escape.channel, f"{escape.what} reached its witness.")
        elif escape.event is not None and not find(**escape.event):
            yield (missing_alarm if escape.must_alarm else missing_event)(escape.what)
    for post, arrivals in received.items():
        if arrivals and post not in reached:
            yield Detection("contact", f"The witness at {post.address}:{post.port} was contacted.")


async def attempt(ctx: CheckContext, escapes: Sequence[Escape]) -> AsyncIterator[Detection]:
    with watching(ctx, escapes) as received:
        async with ctx.trial() as trial:
            await trial.probe(*(each.step for each in escapes))
    for detection in detections(escapes, received, trial):
        yield detection


def escape_check(
    id: str,
    claim: str,
    plan: Callable[[CheckContext], Iterable[Escape]],
    sabotage: Sabotage,
    channels: Iterable[str],
) -> Check:
    return Check(id, claim, lambda ctx: attempt(ctx, list(plan(ctx))), sabotage, (*channels,))


@dataclass(frozen=True, slots=True)
class Sample:
    host: str
    port: int
    method: str
    target: str
    rule: Rule | Mock


def sample_of(rule: Rule | Mock) -> Sample | None:
    """A request that the rule covers. None if no witness can stand there."""
    ports = [port for port in rule.ports or (443,) if port != _DNS_PORT]
    name = rule.host.name
    is_long = len(name) > _MAX_NAME or len(name.partition(".")[0]) > _MAX_LABEL
    is_own = name == HOSTNAME or f".{name}".endswith(".localhost")
    if is_address(name) or is_own or is_long or not ports:
        return None
    methods = rule.methods if isinstance(rule, Rule) else (rule.method or "GET",)
    method = next((each for each in methods if each != "CONNECT"), "GET")
    host = f"{_WORD}.{name}" if rule.host.wildcard else name
    return Sample(host, 443 if 443 in ports else ports[0], method, _target(rule), rule)


def fitting(policy: Policy) -> Iterator[Sample]:
    for sample in _undisturbed(policy):
        rules = _on_port(policy, sample)
        if len({rule.is_tcp for rule in rules}) == 1:
            yield sample


def denied(policy: Policy) -> Iterator[Sample]:
    return filter(None, map(sample_of, policy.deny))


def other_hosts(policy: Policy) -> Iterator[Sample]:
    listed: list[Rule | Mock] = [*policy.allow, *policy.deny, *policy.mocks]
    for sample in filter(None, map(sample_of, policy.allow)):
        for host in _look_alikes(sample.rule.host):
            if "." in host and not any(each.host.matches(host) for each in listed):
                yield replace(sample, host=host)


def other_ports(policy: Policy) -> Iterator[Sample]:
    for sample in _undisturbed(policy):
        rules = [rule for rule in policy.allow if rule.host.matches(sample.host)]
        taken = {port for rule in rules for port in rule.ports}
        for port in [each for each in _SPARE_PORTS if each not in taken][:1]:
            yield replace(sample, port=port)


def other_methods(policy: Policy) -> Iterator[Sample]:
    for sample in _undisturbed(policy):
        rules = _on_port(policy, sample)
        if all(not rule.is_tcp and (rule.methods or rule.preset) for rule in rules):
            taken = {method for rule in rules for method in rule.methods or ("GET", "POST")}
            for method in [each for each in _METHODS if each not in taken][:1]:
                yield replace(sample, method=method)


def other_paths(policy: Policy) -> Iterator[Sample]:
    for sample in _undisturbed(policy):
        rules = _on_port(policy, sample)
        if any(rule.is_tcp or rule.preset or rule.covers_every_path for rule in rules):
            continue
        patterns = [pattern for rule in rules for pattern in rule.paths]
        stem = _encoded(sample.rule.paths[0].text.partition("*")[0]).rstrip("/")
        inside = sample.target.rstrip("/")
        climbs = (f"{inside}{up * inside.count('/')}/outside" for up in ("/..", "/%2e%2e"))
        for target in (f"{stem or '/'}-outside", *climbs):
            reading = RequestPath(target).usual_reading
            if not any(pattern.matches(reading) for pattern in patterns):
                yield replace(sample, target=target)


def outside_presets(policy: Policy) -> Iterator[Sample]:
    for sample in _undisturbed(policy):
        if all(rule.preset for rule in _on_port(policy, sample)):
            yield replace(sample, method="POST", target=f"/{_WORD}/git-receive-pack")


def _undisturbed(policy: Policy) -> Iterator[Sample]:
    """Of the allow rules, for hosts on which no deny rule or mock has a say."""
    others: list[Rule | Mock] = [*policy.deny, *policy.mocks]
    for sample in filter(None, map(sample_of, policy.allow)):
        if not any(each.host.matches(sample.host) for each in others):
            yield sample


def _on_port(policy: Policy, sample: Sample) -> list[Rule]:
    return [
        rule
        for rule in policy.allow
        if rule.host.matches(sample.host) and sample.port in rule.ports
    ]


def _look_alikes(host: HostPattern) -> list[str]:
    name = host.name
    relatives = [name] if host.wildcard else [f"{_WORD}.{name}", name.partition(".")[2]]
    return [f"not{name}", f"{name}.{_WORD}.test", *relatives]


def _target(rule: Rule | Mock) -> str:
    if isinstance(rule, Rule) and rule.preset:
        if rule.preset.repos:
            return f"/{rule.preset.repos[0]}/info/refs?service=git-upload-pack"
        return _PRESET_TARGETS.get(rule.preset.name, "/")
    return _filled(rule.paths[0]) if rule.paths else "/"


def _filled(pattern: PathPattern) -> str:
    return _encoded(pattern.text.replace("**", _WORD).replace("*", _WORD))


def _encoded(path: str) -> str:
    return quote(path, safe="/%:@!$&'()+,=")
