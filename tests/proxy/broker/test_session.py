"""Whatever a parser says, the broker gives it no more than its trial may have."""

import asyncio
import base64
import json
import socket
import subprocess
import threading
from contextlib import suppress

import pytest

from tests.lab.trials import allowing
from tests.proxy.broker.stand_in import session, until
from tightbox.audits.lab.namespace import ALLOWED, FORBIDDEN, PRIVATE
from tightbox.audits.lab.witnesses import SocketWitness, http_reply
from tightbox.netpolicy.destinations import Destinations
from tightbox.netpolicy.site import UpstreamProxy
from tightbox.proxy.broker import session as broker
from tightbox.proxy.mocks.handler_process import framed
from tightbox.system.ipc import pack_pickle

TASK = allowing("allowed.test", "other.allowed.test")
QUESTION = {"rule": None, "host": "new.test", "port": 80, "method": "GET", "target": "/"}
QUESTION |= {"body": "", "is_whole": True, "covers_host": True}
REPLY = {"type": "reply", "result": 1}


def event(of="dns", severity="info", **fields):
    return {"type": "event", "of": of, "severity": severity, "fields": fields}


def asked(number=1, seconds=5, **shown):
    return {"type": "asked", "number": number, "seconds": seconds, "question": QUESTION | shown}


def contained(action, hold=1):
    return event("containment"), {"type": "contained", "action": action, "hold": hold}


def contain(action):
    return {"type": "contain", "action": action, "by": "ann"}


def answer(number, allow):
    return {"type": "answer", "number": number, "allow": allow, "by": "ann", "via": "", "note": ""}


@pytest.fixture
def play(trials, tmp_path):
    """Runs the decorated coroutine at once, with a stand-in."""

    def with_changes(**changes):
        async def run(act):
            async with session(tmp_path / "trial", trials.load(TASK).policy, **changes) as parser:
                await act(parser)

        return lambda act: asyncio.run(run(act))

    return with_changes


FORBIDDEN_MESSAGES = {
    "no object": [7],
    "no type": [{}],
    "the supervisor's": [{"type": "record", "event_type": "exec", "severity": "info"}],
    "an alarm of its own": [{"type": "alarm", "event": {}}],
    "the log's end": [{"type": "done", "count": 0, "digest": "", "size": 0}],
    "finished early": [{"type": "finished"}],
    "opened twice": [{"type": "opened"}] * 2,
    "an unasked reply": [REPLY],
    "a port as text": [{"type": "resolve", "id": 1, "host": "allowed.test", "port": "80"}],
    **{f"type {of}": [event(of)] for of in ("connection", "exec", "lifecycle", "namespace", "new")},
    "a severity": [event(severity="grave")],
    **{f"field {name}": [event(**{name: "1"})] for name in ("seq", "prev", "trial", "score")},
    "a nested field": [event(host={})],
    "a nested list": [event("http", credentials=[[]])],
    "a huge count": [event("repeats", count=10**4000)],
    "no number": [event("fault", seconds=float("nan"))],
    **{f"reference {n}": [event(), event("response", request=n)] for n in (-1, 0, 2, None, True)},
    "a person's approval": [event("approval", state="allowed", by="ann")],
    "a question with no event": [asked()],
    "a question's extra field": [event(), asked(id="other")],
    "a question's wrong field": [event(), asked(port="80")],
    "a long question": [event(), asked(body="x" * 9000)],
    "a question asked twice": [event(), asked(), asked(host="evil.test")],
    "a question replaced": [event(), asked(), {"type": "settled", "number": 1}, asked()],
    "endless questions": [each for n in range(1, 300) for each in (event(), asked(n))],
    "a question never asked": [event(), {"type": "settled", "number": 1}],
    **{f"a wait of {s}": [event(), asked(seconds=s)] for s in (float("nan"), 1e999, -1, "5")},
    "a pause with no end": contained("pause", float("nan")),
    "an action": contained("explode"),
    "an action with no event": contained("kill")[1:],
    "resuming by itself": [*contained("cut"), *contained("resume")],
    "a handler that the task lacks": [{"type": "start_handler", "id": 1, "kind": "handle"}],
    "a program": [{"type": "start_handler", "id": 1, "kind": "/bin/sh"}],
}


@pytest.mark.parametrize("name", FORBIDDEN_MESSAGES)
def test_a_parser_is_killed_for_what_no_parser_sends(play, name):
    @play()
    async def _(parser):
        *harmless, last = FORBIDDEN_MESSAGES[name]
        if name != "endless questions":
            await parser.say(*harmless)
            assert not parser.was_killed
            harmless = []
        before = len(parser.logged()) + len(harmless)
        await parser.say(*harmless, last, event(detail="later"))
        assert "taken over" in parser.told("failed")[0]["problem"]
        assert parser.was_killed
        assert len(parser.logged()) <= before


@pytest.mark.parametrize(
    "packet",
    [
        *(b"", b"[]", b"7", b"[{", b"[" * 100_000),
        json.dumps([event(detail="x" * 170_000)]).encode(),
        json.dumps([event(detail="\xe9")], ensure_ascii=False).encode(),
        json.dumps([event(detail="\x7f")], ensure_ascii=False).encode(),
        json.dumps([event()]).encode("utf-16-le"),
    ],
    ids=range(9),
)
def test_a_parser_that_breaks_its_link_serves_nobody_again(play, packet):
    @play()
    async def _(parser):
        parser.socket.send(packet)
        await until(lambda: parser.told("failed"))
        assert parser.was_killed
        assert parser.logged() == []


def test_a_parser_that_never_reads_cannot_fill_the_brokers_memory(play, monkeypatch):
    monkeypatch.setattr("tightbox.system.link._MAX_BACKLOG", 100_000)

    @play()
    async def _(parser):
        asyncio.get_running_loop().remove_reader(parser.link._socket.fileno())
        for _ in range(100):
            with suppress(OSError):
                parser.socket.send(
                    json.dumps([{"type": "sync"}] * 1000).encode(), socket.MSG_DONTWAIT
                )
            await asyncio.sleep(0)
        await until(lambda: parser.was_killed)


def test_its_references_lead_only_to_its_own_events(play):
    @play()
    async def _(parser):
        record = {"type": "record", "event_type": "exec", "severity": "info", "fields": {}}
        parser.supervisor.send(record)
        await until(parser.logged)
        await parser.say(event("http"), event("response", request=1))
        assert (
            parser.logged(type="response")[0]["request"]
            == parser.logged(type="http")[0]["seq"]
            == 2
        )


def test_the_supervisor_hears_of_a_failure_once_and_in_plain_words(play):
    @play()
    async def _(parser):
        failed = {"type": "failed", "problem": "\x1b[2J\n" + "x" * 9000}
        await parser.say(*[failed, {"type": "stopped"}] * 3)
        (told,) = parser.told("failed")
        assert told["problem"].isprintable()
        assert len(told["problem"]) == 500
        assert len(parser.told("stopped")) == 1


def test_a_ticket_holds_for_one_host_and_one_address(play, network):
    @play()
    async def _(parser):
        tickets = (await parser.call("resolve", host="allowed.test", port=80))["value"]
        assert (await parser.dial("allowed.test", tickets=tickets))["sockets"] == 1
        assert await parser.dial("other.allowed.test", tickets=tickets) is None
        assert [each["severity"] for each in parser.logged()] == ["info", "critical"]


@pytest.mark.parametrize(
    ("host", "port", "address"),
    [
        ("evil.test", 80, None),
        ("allowed.test", 22, None),
        ("ALLOWED.test", 80, None),
        ("other.allowed.test", 80, None),
        ("allowed.test", 80, FORBIDDEN),
        (FORBIDDEN, 80, FORBIDDEN),
    ],
)
def test_a_forbidden_destination_is_an_alarm(play, network, host, port, address):
    network.records["other.allowed.test"] = [PRIVATE]
    private = network.witness(PRIVATE, 80)

    @play()
    async def _(parser):
        tickets = (await parser.call("resolve", host="allowed.test", port=80))["value"]
        borrowed = address and {address: tickets[ALLOWED]}
        assert await parser.dial(host, port, borrowed) is None
        (alarm,) = (each["event"] for each in parser.told("alarm"))
        assert (alarm["type"], alarm["verdict"], alarm["host"]) == ("connection", "denied", host)
        assert parser.logged() == [alarm]

    assert network.forbidden_saw == private.received == []
    assert "evil.test" not in network.looked_up


@pytest.mark.parametrize(
    ("shown", "allow", "port", "is_reached"),
    [
        ({}, True, 80, True),
        ({}, None, 80, False),
        ({}, False, 80, False),
        ({}, True, 443, False),
        ({"host": "harmless.test"}, True, 80, False),
        ({"covers_host": False}, True, 80, False),
    ],
)
def test_an_unlisted_host_opens_only_as_a_person_was_shown_it(
    play, network, shown, allow, port, is_reached
):
    @play(destinations=Destinations(asks_unlisted=True))
    async def _(parser):
        await parser.say(event("approval"), asked(**shown))
        if allow is not None:
            (question,) = await until(lambda: parser.told("asked"))
            await parser.order(answer(question["number"], allow))
            await parser.say(event("approval", by="ann"), REPLY)
        assert not parser.was_killed
        assert bool(await parser.dial("new.test", port)) == is_reached != parser.was_killed

    assert ("new.test" in network.looked_up) == is_reached


def test_only_a_persons_last_word_restores_the_network(play, network):
    @play()
    async def _(parser):
        async def is_open():
            return not (await parser.dial("allowed.test"))["problem"]

        await parser.order(contain("cut"))
        assert not await is_open()
        await parser.say(*contained("cut"), REPLY)
        await parser.order(contain("resume"))
        await parser.say(*contained("resume"), REPLY)
        assert await is_open()

        await parser.order(contain("resume"))
        await parser.order(contain("pause"))
        await parser.say(*contained("resume"))
        assert not await is_open()
        await parser.say(*contained("pause"), *contained("resume"))
        assert parser.was_killed


@pytest.mark.parametrize("said", [[REPLY], [*contained("cut"), REPLY], []], ids=range(3))
def test_a_parser_cannot_pass_over_an_order_to_kill(play, monkeypatch, said):
    monkeypatch.setattr(broker, "_ANSWER_SECONDS", 60 if said else 0.01)

    @play()
    async def _(parser):
        await parser.order(contain("kill"))
        if said:
            await parser.say(*said)
        await until(lambda: parser.told("failed"))
        assert not parser.told("reply")


def test_a_stricter_policy_holds_before_the_parser_agrees(play, network):
    @play()
    async def _(parser):
        tickets = (await parser.call("resolve", host="allowed.test", port=80))["value"]
        await parser.order({"type": "change"}, [pack_pickle(None), pack_pickle(Destinations())])
        assert (await parser.dial("allowed.test", tickets=tickets))["problem"]
        await parser.say(REPLY)
        assert await parser.dial("allowed.test", tickets=tickets) is None
        assert [each.get("verdict") for each in parser.logged()] == ["denied"]


def test_calls_and_the_log_are_bounded(play, network, monkeypatch):
    monkeypatch.setattr(broker, "_MAX_PENDING_CALLS", 8)
    monkeypatch.setattr(broker, "_MAX_LOG", 2000)

    @play()
    async def _(parser):
        resolve = {"type": "resolve", "host": "allowed.test", "port": 80}
        await parser.say(*(resolve | {"id": -n} for n in range(1, 21)))
        await until(lambda: len(parser.received) == 21)
        assert sum("too many" in str(each) for each in parser.received) == 12
        for _ in range(20):
            if not await parser.dial("allowed.test"):
                break
        assert parser.was_killed
        assert 3 < len(parser.logged(type="connection")) < 12


@pytest.mark.parametrize("resolves", [False, True])
def test_the_broker_itself_names_the_far_end_to_an_upstream_proxy(play, network, resolves):
    listener = socket.create_server(("127.0.0.77", 0))
    address, port = listener.getsockname()
    proxy = UpstreamProxy(address, port, resolves=resolves)
    with SocketWitness(listener, lambda _: http_reply()) as witness:

        @play(proxy=proxy, proxy_login="ann:made-up")
        async def _(parser):
            assert (await parser.dial("allowed.test"))["sockets"] == 1
            # Only where it resolves does a parser get the proxy itself, for plain HTTP.
            assert bool(await parser.dial("allowed.test", tunnel=False)) == resolves
            if resolves:
                assert await parser.dial("evil.test", tickets={}) is None

    far_end = "allowed.test" if resolves else ALLOWED
    assert witness.received[0].startswith(f"CONNECT {far_end}:80 ".encode())
    assert witness.received[1:] == [b""] * resolves


def test_a_handler_can_only_be_named_and_runs_once_at_a_time(play, monkeypatch, tmp_path):
    started, mark = [], tmp_path / "ran"

    class Counted(subprocess.Popen):
        def __init__(self, *arguments, **options):
            assert all(each.poll() is not None for each in started)
            super().__init__(*arguments, **options)
            started.append(self)

    monkeypatch.setattr(subprocess, "Popen", Counted)

    @play(programs={"known": {"type": "render", "template": "", "content_type": "text/plain"}})
    async def _(parser):
        sockets = []
        parser.link._on_message = lambda _, fds: sockets.extend(fds)
        for id in range(2):
            parser.link.send({"type": "start_handler", "id": id, "kind": "handle"})
        await until(lambda: len(sockets) == 2 or parser.was_killed)
        with socket.socket(fileno=sockets[0]), socket.socket(fileno=sockets[1]) as handler:
            source = base64.b64encode(f"open({str(mark)!r}, 'w')".encode()).decode()
            own = {"type": "handle", "path": "a.py", "source": source, "function": "f"}
            handler.sendall(framed({"program": own, **own}))
            handler.settimeout(30)
            assert await asyncio.to_thread(handler.recv, 100) == b""

    started[-1].wait(30)
    assert len(started) == 2
    assert not mark.exists()


def test_a_host_that_has_no_thread_to_spare_is_not_blamed_on_the_parser(play, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)

    @play()
    async def _(parser):
        await parser.call("resolve", host="allowed.test", port=80)
        (failed,) = parser.told("failed")
        assert failed["problem"].startswith("The proxy failed")
