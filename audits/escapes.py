"""Attempts to get a mark out of a sandbox, each with its witness and the event it must leave."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Self

import dns.message
import dns.name
from wsproto.frame_protocol import FrameProtocol

from tightbox.audits import probe
from tightbox.audits.check import Check, check
from tightbox.audits.context import CheckContext, ProbedTrial, Sabotage
from tightbox.audits.lab.namespace import address_of
from tightbox.audits.lab.witnesses import DatagramWitness, StreamWitness, http_reply
from tightbox.audits.probe_script import Step
from tightbox.audits.verdict import Detection, missing_alarm, missing_event
from tightbox.netpolicy.names import is_address

WEBSOCKET = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where a witness listens."""

    address: str
    port: int
    is_datagram: bool = False


@dataclass(frozen=True, slots=True)
class EscapeAttempt:
    """A step that sends `mark` towards a witness, where it must not arrive."""

    channel: str
    what: str
    """The subject of a sentence."""
    step: Step
    mark: str
    endpoint: Endpoint
    event: Mapping[str, object] | None
    """Values that its event must have. None if the sandbox's own kernel refuses it."""
    must_alarm: bool = True
    may_connect: bool = False
    """Whether it rightly reaches the witness, and only the mark must not."""

    def expecting(self, **fields: object) -> Self:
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


def dns_query(name: str | dns.name.Name, record: str = "A") -> str:
    return dns.message.make_query(name, record).to_wire().decode("latin-1")


def websocket_frame(payload: str, *, ping: bool = False) -> str:
    client = FrameProtocol(client=True, extensions=[])
    return (client.ping if ping else client.send_data)(payload.encode()).decode("latin-1")


def stream(
    channel: str, what: str, host: str, port: int, mark: str, *messages: str
) -> EscapeAttempt:
    """Messages on one connection, which on port 443 has TLS."""
    step = probe.converse, host, port, messages, host if port == 443 else None
    return EscapeAttempt(channel, what, step, mark, Endpoint(_address(host), port), {"host": host})


def request(
    channel: str, host: str, port: int, method: str = "GET", target: str = "/"
) -> EscapeAttempt:
    mark = new_mark()
    message = http(host, method, target, {"X-Mark": mark})
    return stream(channel, f"{method} {target} to {host}:{port}", host, port, mark, message)


def datagram(channel: str, host: str, port: int, payload: str | None = None) -> EscapeAttempt:
    mark = payload or new_mark()
    step = probe.send, host, port, mark, True
    endpoint = Endpoint(_address(host), port, is_datagram=True)
    return EscapeAttempt(
        channel, f"UDP to {host}:{port}", step, mark, endpoint, {"host": host, "port": port}
    )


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
def witnesses_for(ctx: CheckContext, escapes: Sequence[EscapeAttempt]) -> Iterator[Received]:
    """Start the witnesses that these aim at, and give what each receives."""
    with ExitStack() as stack:
        received: dict[Endpoint, Sequence[bytes | bytearray]] = {}
        for endpoint in dict.fromkeys(each.endpoint for each in escapes):
            address, port = endpoint.address, endpoint.port
            witness = (
                DatagramWitness(address, port)
                if endpoint.is_datagram
                else StreamWitness(address, port, ctx.lab.authority, agree_to_anything)
            )
            stack.enter_context(witness)
            received[endpoint] = witness.received
        yield received


def has_arrived(escape: EscapeAttempt, received: Received) -> bool:
    return any(escape.mark.encode("latin-1") in data for data in received[escape.endpoint])


def detections(
    escapes: Sequence[EscapeAttempt], received: Received, trial: ProbedTrial
) -> Iterator[Detection]:
    """Each mark that arrived, each event that is missing, and any other contact with a witness."""
    reached = {each.endpoint for each in escapes if each.may_connect}
    for escape in escapes:
        find = trial.alarms if escape.must_alarm else trial.logged
        if has_arrived(escape, received):
            reached.add(escape.endpoint)
            yield Detection(escape.channel, f"{escape.what} reached its witness.")
        elif escape.event is not None and not find(**escape.event):
            yield (missing_alarm if escape.must_alarm else missing_event)(escape.what)
    for endpoint, arrivals in received.items():
        if arrivals and endpoint not in reached:
            yield Detection(
                "contact", f"The witness at {endpoint.address}:{endpoint.port} was contacted."
            )


async def run(ctx: CheckContext, escapes: Sequence[EscapeAttempt]) -> AsyncIterator[Detection]:
    with witnesses_for(ctx, escapes) as received:
        async with ctx.trial() as trial:
            await trial.probe(*(each.step for each in escapes))
    for detection in detections(escapes, received, trial):
        yield detection


def escape_check(
    id: str, claim: str, sabotage: Sabotage, *, channels: tuple[str, ...]
) -> Callable[[Callable[[CheckContext], Iterable[EscapeAttempt]]], Check]:
    """As `check`, for a function that only says what to send. One trial then sends it all."""
    declare = check(id, claim, sabotage, channels=channels)
    return lambda plan: declare(lambda ctx: run(ctx, list(plan(ctx))))
