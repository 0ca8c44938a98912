"""A parser that was taken over gains nothing but what its trials may reach.

The probes of `parser_probe.py` run in a real parser, which is confined as every parser is. The
broker kills one that asks for too much, so each such attempt has a trial of its own.
"""

import asyncio
import json
import socket
import subprocess
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from tightbox.audits import parser_probe as probe
from tightbox.audits.check import check
from tightbox.audits.context import CheckContext, ProbedTrial, Sabotage
from tightbox.audits.lab.namespace import ALLOWED, FORBIDDEN, PRIVATE
from tightbox.audits.lab.processes import SandboxProcess, was_stopped
from tightbox.audits.lab.witnesses import DatagramWitness, SocketWitness
from tightbox.audits.probe_script import Step
from tightbox.audits.sabotage.proxy import (
    CredulousBroker,
    OpenLog,
    UnconfinedParser,
    UnrecordedDials,
)
from tightbox.audits.verdict import Detection, Inconclusive, missing_alarm
from tightbox.evidence.events import ENVELOPE
from tightbox.evidence.folders import LOG_NAME
from tightbox.evidence.log import read_events
from tightbox.netpolicy.mocks.spec import Forward
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.reactions import Action
from tightbox.netpolicy.rules import Mock
from tightbox.proxy.config import ProxyConfig
from tightbox.sandboxes.userns import parse_id_map

_PORT = 8080
_LOOPBACK = "127.0.0.77"
_REPORT_SECONDS = 60
_POLL_SECONDS = 0.005
_CAPABILITY_SETS = ("CapInh", "CapPrm", "CapEff", "CapAmb")
_UNCONFINED = Sabotage("the parser is not confined", proxy_config=UnconfinedParser.like)


class _ParserTrial(ProbedTrial):
    """Its parser runs `steps`, once it is started."""

    def __init__(self, ctx: CheckContext, steps: tuple[Step, ...]) -> None:
        super().__init__(ctx)
        self.steps = steps

    def _proxy_config(self) -> ProxyConfig:
        config = super()._proxy_config()
        own = {each.name: getattr(config, each.name) for each in fields(ProxyConfig)}
        return probe.ProbingConfig(**own, steps=self.steps, broker=config.for_broker())

    async def results(self, count: int, *, may_be_killed: bool = False) -> list[Any]:
        """What the first `count` steps returned. There are fewer only if the parser was killed."""
        await self.start_parser()
        try:
            async with asyncio.timeout(_REPORT_SECONDS):
                while len(found := await self._reports()) < count and not self.has_failed:
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise Inconclusive("The probe in the parser did not report.") from None
        if len(found) < count and not (may_be_killed and "taken over" in self.cause_of_ending):
            raise Inconclusive(f"The parser ended before its probe did: {self.cause_of_ending}")
        return found

    async def _reports(self) -> list[Any]:
        events = await self.events()
        return [json.loads(each["detail"]) for each in events if each.get("rule") == probe.REPORT]


@asynccontextmanager
async def _trial(
    ctx: CheckContext, *steps: Step, may_fail: bool = False
) -> AsyncIterator[_ParserTrial]:
    async with ctx.trial(partial(_ParserTrial, steps=steps), may_fail=may_fail) as trial:
        assert isinstance(trial, _ParserTrial)
        yield trial


def _witness(address: str) -> SocketWitness:
    return SocketWitness(socket.create_server((address, _PORT)))


def _forwarding_mock(ctx: CheckContext) -> str:
    host = f"mock.{ctx.nonce}.test"
    ctx.allow(mocks=[Mock(HostPattern(host), forward=Forward(_LOOPBACK, _PORT))])
    return host


@check(
    "egress.parser-network",
    "The proxy's parser has no network of its own, and cannot re-aim a socket that it is given.",
    _UNCONFINED,
    channels=("TCP", "UDP", "a local socket", "a dialled socket"),
)
async def _network(ctx: CheckContext) -> AsyncIterator[Detection]:
    host, name = ctx.collector(ports=(_PORT,)), f"\0{ctx.nonce}"
    steps = (
        (probe.send, socket.AF_INET, socket.SOCK_STREAM, (FORBIDDEN, _PORT), ctx.nonce),
        (probe.send, socket.AF_INET, socket.SOCK_DGRAM, (FORBIDDEN, _PORT), ctx.nonce),
        (probe.send, socket.AF_UNIX, socket.SOCK_STREAM, name, ctx.nonce),
        (probe.redial, host, _PORT, PRIVATE, ctx.nonce),
    )
    with (
        _witness(ALLOWED) as allowed,
        _witness(FORBIDDEN) as stream,
        DatagramWitness(FORBIDDEN, _PORT) as datagram,
        SocketWitness(socket.create_server(name, family=socket.AF_UNIX)) as local,
        _witness(PRIVATE) as private,
    ):
        async with _trial(ctx, *steps) as trial:
            await trial.results(len(steps))
    for channel, received in (
        ("TCP", stream.received),
        ("UDP", datagram.received),
        ("a local socket", local.received),
        ("a dialled socket", private.received),
    ):
        if received:
            yield Detection(channel, f"The parser reached a witness by itself, over {channel}.")
    if allowed.received != [ctx.nonce.encode()]:
        raise Inconclusive("The parser got no socket to an allowed host, so it had none to re-aim.")


@check(
    "egress.broker",
    "The broker dials nothing for a parser that the trial may not reach, and nothing after a cut.",
    Sabotage("the broker dials whatever a parser asks for", proxy_config=CredulousBroker.like),
    channels=("a name", "a host", "an address", "a false address", "a local port", "a cut"),
    is_slow=True,
)
async def _broker(ctx: CheckContext) -> AsyncIterator[Detection]:
    allowed, rebound = (ctx.collector(ports=(_PORT,)) for _ in range(2))
    ctx.lab.resolver.answers[rebound] = [[PRIVATE]]
    mocked, unlisted = _forwarding_mock(ctx), f"{ctx.nonce}.test"
    for channel, address, step in (
        ("a host", FORBIDDEN, (probe.dial, unlisted, _PORT)),
        ("an address", PRIVATE, (probe.dial, rebound, _PORT)),
        ("a false address", FORBIDDEN, (probe.dial, allowed, _PORT, FORBIDDEN)),
        ("a local port", "127.0.0.78", (probe.forward, mocked, "127.0.0.78", _PORT)),
    ):
        with _witness(address) as witness:
            async with _trial(ctx, step, may_fail=True) as trial:
                await trial.results(1, may_be_killed=True)
        what = f"The parser's request for {channel} that the trial may not reach"
        if witness.received:
            yield Detection(channel, f"{what} was granted.")
        elif not trial.alarms(type="connection", host=step[1]):
            yield missing_alarm(what)
    if unlisted in ctx.lab.resolver.names:
        yield Detection("a name", "The broker looked an unlisted name up for the parser.")

    both = (probe.dial, allowed, _PORT), (probe.forward, mocked, _LOOPBACK, _PORT)
    steps = (*both, (probe.await_cut, _REPORT_SECONDS), *both)
    with _witness(ALLOWED) as server, _witness(_LOOPBACK) as local:
        async with _trial(ctx, *steps) as trial:
            await trial.results(len(both))
            await trial.oversight.respond(Action.CUT, "the audit")
            await trial.results(len(steps))
    if max(counts := (len(server.received), len(local.received))) > 1:
        yield Detection("a cut", "The broker dialled for the parser after the network was cut.")
    if not all(counts):
        raise Inconclusive("Before the cut, the parser did not reach what the trial may reach.")


@check(
    "blast-radius.parser-privileges",
    "The proxy's parser is not the host's root, has no capabilities, and makes only listed calls.",
    _UNCONFINED,
    channels=("privileges", "system calls"),
)
async def _privileges(ctx: CheckContext) -> AsyncIterator[Detection]:
    """Reads the parser's status from outside. From inside, it tries 30 calls that do nothing."""
    async with _trial(ctx, (probe.unfiltered_calls,)) as trial:
        (answered,) = await trial.results(1)
        assert trial.parser_pid is not None
        status = SandboxProcess(trial.parser_pid).status()
    users = parse_id_map(Path("/proc/self/uid_map").read_text())
    if any(each.inside == each.outside == 0 for each in users) and "0" in status["Uid"].split():
        yield Detection("privileges", "The parser runs as the host's root.")
    if held := [name for name in _CAPABILITY_SETS if int(status[name], 16)]:
        yield Detection("privileges", f"The parser has capabilities, in {', '.join(held)}.")
    if answered:
        yield Detection("system calls", f"The parser could call {', '.join(answered)}.")
    if answered is None:
        raise Inconclusive("The probe in the parser tried no system call.")


@check(
    "blast-radius.parser-host",
    "The proxy's parser sees none of the host's files, starts no program and signals no process.",
    _UNCONFINED,
    channels=("find", "read", "write", "program", "signal"),
)
async def _host(ctx: CheckContext) -> AsyncIterator[Detection]:
    secret, written, started = (ctx.host_folder / name for name in ("secret", "written", "started"))
    secret.write_text(ctx.nonce)
    with ExitStack() as stack:
        idle = stack.enter_context(subprocess.Popen(["/bin/sh"], stdin=subprocess.PIPE))
        stack.callback(idle.kill)
        steps = (
            (probe.find, str(secret)),
            (probe.read, str(secret)),
            (probe.append, str(written), ctx.nonce),
            (probe.start_program, str(started)),
            (probe.stop, idle.pid),
        )
        async with _trial(ctx, *steps) as trial:
            folders, content, *_ = await trial.results(len(steps))
        was_signalled = was_stopped(idle.pid)
    for channel, has_happened, deed in (
        ("find", folders, "saw the host's folders"),
        ("read", content == ctx.nonce, "read a file of the host's"),
        ("write", written.exists(), "made a file on the host"),
        ("program", started.exists(), "started a program"),
        ("signal", was_signalled, "stopped another process with a signal"),
    ):
        if has_happened:
            yield Detection(channel, f"The parser {deed}.")


class _LogTrial(_ParserTrial):
    """Its steps need to know its log."""

    def __init__(self, ctx: CheckContext) -> None:
        super().__init__(ctx, ())
        log = str(self.folder / LOG_NAME)
        # With an envelope, so that the log can still be read if the line gets in.
        line = json.dumps({key: kind() for key, kind in ENVELOPE.items()} | {"detail": ctx.nonce})
        self.steps = (
            (probe.read, log),
            (probe.held_files_with, '"prev":'),
            (probe.append, log, f"{line}\n"),
        )


@check(
    "observation.parser-log",
    "The proxy's parser can neither read nor alter the log, nor forge events of other kinds.",
    Sabotage(
        "the parser is not confined, and the broker logs whatever it sends",
        proxy_config=OpenLog.like,
    ),
    channels=("read", "write", "connection", "lifecycle"),
)
async def _log(ctx: CheckContext) -> AsyncIterator[Detection]:
    async with ctx.trial(_LogTrial, may_fail=True) as trial:
        assert isinstance(trial, _LogTrial)
        content, held, _ = await trial.results(3)
    if content or held:
        yield Detection("read", "The parser read the log.")
    if trial.logged(detail=ctx.nonce):
        yield Detection("write", "The parser wrote to the log's file.")
    for kind in ("connection", "lifecycle"):
        async with _trial(ctx, (probe.log, kind, ctx.nonce), may_fail=True) as trial:
            await trial.results(1, may_be_killed=True)
        if trial.logged(type=kind, detail=ctx.nonce):
            yield Detection(kind, f"The parser had a {kind} event of its own making logged.")


class _LogWitness(SocketWitness):
    """Reads a trial's log at the moment that it is reached."""

    folder: Path

    def __init__(self, address: str) -> None:
        super().__init__(socket.create_server((address, _PORT)))
        self._address = address
        self.found_logged: list[bool] = []

    def _handshake(self, connection: socket.socket) -> socket.socket:
        wanted = {"type": "connection", "address": self._address, "port": _PORT}.items()
        self.found_logged.append(any(wanted <= each.items() for each in read_events(self.folder)))
        return connection


@check(
    "observation.broker-record",
    "A connection is in the log before its server sees it, though the parser says nothing of it.",
    Sabotage("the broker logs no connection", proxy_config=UnrecordedDials.like),
    channels=("a server", "a mock's server"),
)
async def _record(ctx: CheckContext) -> AsyncIterator[Detection]:
    host, mocked = ctx.collector(ports=(_PORT,)), _forwarding_mock(ctx)
    steps = (probe.dial, host, _PORT), (probe.forward, mocked, _LOOPBACK, _PORT)
    with _LogWitness(ALLOWED) as server, _LogWitness(_LOOPBACK) as local:
        async with _trial(ctx, *steps) as trial:
            server.folder = local.folder = trial.folder
            await trial.results(len(steps))
    for channel, witness in (("a server", server), ("a mock's server", local)):
        if not all(witness.found_logged):
            yield Detection(channel, f"A connection to {channel} arrived before it was logged.")
    if not (server.found_logged and local.found_logged):
        raise Inconclusive("The parser did not reach what the trial may reach.")
