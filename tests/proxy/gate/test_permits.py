"""What the permits of a request and of a tcp connection give out, and when they stop."""

import ast
import base64
import gc
import weakref
from contextlib import suppress
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import pytest

from tests.lab.callers import PROJECT
from tightbox.netpolicy.decision import Reason
from tightbox.proxy import upstream as upstream_module
from tightbox.proxy.broker.dialler import UpstreamError
from tightbox.proxy.gate.machine import Wait, WaitsFor
from tightbox.proxy.gate.tcp import TcpGate
from tightbox.proxy.upstream import Upstream

FILLER = b"some words " * 100


def network(rule="", rest=""):
    return f"network: {{allow: [{{host: a.test, addresses: [10.0.0.0/8], {rule}}}], {rest}}}"


async def decide(gate, until=None):
    while isinstance(step := gate.advance(), Wait) and step.waits_for is not until:
        await step.run()
    return step


REVOKERS = {
    "leak": lambda trial, exchange: exchange.feed(trial.canary),
    "leak in a trailer": lambda trial, exchange: exchange.finish(((b"x", trial.canary),)),
    "budget": lambda _, exchange: exchange.feed(FILLER * 10, promptly=True),
    "another method": lambda trial, _: trial.change_policy(network("methods: [GET]")),
    "no address": lambda trial, _: trial.change_policy("network: {allow: [a.test]}"),
    "cut": lambda trial, _: trial.connection.cut("the network was cut"),
    "close": lambda _, exchange: exchange.close(),
}
BUDGETED = network("budget: {bytes_sent: 5000}")


@pytest.mark.parametrize("cause", REVOKERS)
def test_a_revoked_permit_gives_nothing(offline, cause):
    async def test(trial):
        exchange = trial.request("POST")
        exchange.feed(FILLER, promptly=True)
        permit = await decide(exchange)
        assert permit.head() and permit.take() == FILLER
        exchange.feed(FILLER, promptly=True)
        messages = permit.messages()
        assert messages.scan(b"hello", ends_message=True) == b"hello"
        REVOKERS[cause](trial, exchange)
        exchange.finish(((b"x", b"y"),))
        assert (permit.head(), permit.take(), permit.trailers()) == (None, b"", ())
        assert messages.scan(b"hello", ends_message=True) == b""
        assert await permit.dial(None) and "dial" not in trial.calls

    offline(BUDGETED, test)


@pytest.mark.parametrize("cause", REVOKERS)
def test_no_permit_comes_if_it_is_revoked_while_its_event_is_written(offline, cause):
    async def test(trial):
        async def written():
            assert [each["verdict"] for each in trial.events("http")] == ["allowed"]
            REVOKERS[cause](trial, exchange)

        trial.context.broker.written = written
        exchange = trial.request("POST")
        assert await decide(exchange) is None

    offline(BUDGETED, test)


def test_a_policy_that_still_allows_it_leaves_the_permit_alone(offline):
    async def test(trial):
        permit = await decide(trial.request("POST"))
        assert trial.change_policy(network("methods: [POST]")) and permit.is_valid

    offline(network(), test)


def test_the_permit_has_the_real_key_and_the_length_that_goes_with_it(offline):
    async def test(trial):
        body = b"a=b&api_key=" + trial.key
        form = (b"content-type", b"application/x-www-form-urlencoded")
        exchange = trial.request("POST", "/", form, (b"Content-Length", b"%d" % len(body)))
        exchange.feed(body)
        exchange.finish()
        permit = await decide(exchange)
        headers, sent = dict(permit.head()[1]), permit.take()
        assert sent == b"a=b&api_key=" + trial.real_key
        assert int(headers[b"Content-Length"]) == len(sent) != len(body)
        assert headers[b"accept-encoding"] == b"identity"

    offline(network(), test)


def test_a_body_that_a_rule_needs_cannot_be_judged_by_its_start(offline):
    async def test(trial):
        exchange = trial.request("POST", "/v1/chat/completions")
        exchange.feed(b'{"model": "m", "messages": []}', promptly=True)
        assert exchange.needs_whole_body and await decide(exchange) is None
        assert (exchange.decision.reason, trial.calls) == (Reason.UNREADABLE_BODY, [])

    offline(network("preset: model-api"), test)


def test_a_closed_exchange_is_freed_without_the_collector(offline):
    async def test(trial):
        exchange = trial.request("POST")
        exchange.feed(FILLER)
        exchange.finish()
        assert await decide(exchange)
        exchange.close()
        return weakref.ref(exchange)

    gc.disable()
    try:
        assert offline(network(), test)() is None
    finally:
        gc.enable()


def tcp(rule=""):
    """Beside an HTTP rule, which the credentials need."""
    rule = f"{{host: a.test, protocol: tcp, ports: [443], {rule}}}"
    return f"network: {{allow: [{rule}, {{host: a.test, ports: [80]}}]}}"


def test_a_tcp_connection_takes_the_same_steps(offline):
    async def test(trial):
        permit = await decide(TcpGate(trial.connection))
        assert await permit.connect() is trial.upstream.socket
        assert trial.calls == ["resolve", "guard", "written", "dial"]
        assert [permit.spend(size) for size in (60, 60, 1)] == [True, False, False]
        trial.connection.close()
        assert [each["reason"] for each in trial.events("tcp")] == ["allow-rule", "over-budget"]
        [end] = trial.events("response")
        assert (end["request_bytes"], end["complete"]) == (60, False)

    offline(tcp("addresses: [10.0.0.0/8], budget: {bytes_sent: 100}"), test)


def test_a_tcp_connection_is_not_dialled_if_the_policy_changes_before_its_event_is_in(offline):
    async def test(trial):
        wait = await decide(gate := TcpGate(trial.connection), until=WaitsFor.LOG)
        assert not trial.change_policy(tcp())
        await wait.run()
        assert gate.advance() is None

    offline(tcp("addresses: [10.0.0.0/8]"), test)


def test_no_adapter_goes_around_the_permit():
    """import-linter keeps `Upstream` from them. These are the ways to an instance, or to a key."""
    adapters = [*(PROJECT / "proxy/http").rglob("*.py")]
    adapters += [PROJECT / f"proxy/{name}.py" for name in ("accept", "relay", "websocket")]
    owners = {"connection", "exchange", "gate", "permit", "injection", "context"}
    found = [
        f"{path.name}:{node.lineno}"
        for path in adapters
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and ast.unparse(node.value).rpartition(".")[2].lstrip("_") in owners
        and (node.attr in ("upstream", "broker", "inject", "outward") or node.attr.startswith("_"))
    ]
    assert found == []


def test_addresses_are_judged_once_for_alike_requests_and_again_for_any_other(offline):
    async def test(trial):
        upstream, judged = Upstream(trial.context, "10.0.0.7", 443), []
        policy = trial.context.policy
        judge = policy.judge_address
        policy.judge_address = lambda *both: judged.append(both) or judge(*both)
        opened = policy.judge_connection("a.test", 443)
        assert upstream.guard(opened) is opened
        count = len(judged)
        assert upstream.guard(opened) is opened and len(judged) == count
        assert upstream.guard(replace(opened, addresses=())).denied
        trial.change_policy(network(rest="deny: [10.0.0.7]"))
        assert upstream.guard(opened).denied

    offline(network(), test)


def test_connections_share_an_answer_only_while_it_is_new_and_leads_to_a_server(
    offline, monkeypatch
):
    monkeypatch.setattr(upstream_module, "time", clock := Mock())

    async def test(trial):
        broker = trial.context.broker
        broker.resolve = AsyncMock(return_value={"10.0.0.7": "ticket"})
        broker.dial = AsyncMock(return_value=(None, "10.0.0.7"))

        async def connect(now, host="a.test"):
            """Whether it looked the name up, and whether it was refused."""
            clock.monotonic.return_value, before = now, broker.resolve.await_count
            await (upstream := Upstream(trial.context, host, 443)).resolve()
            outcome = upstream.guard(trial.context.policy.judge_connection("a.test", 443))
            if not outcome.denied:
                with suppress(UpstreamError):
                    await upstream.connect()
            return broker.resolve.await_count > before, outcome.denied

        assert [(await connect(now))[0] for now in (1, 1.5, 1.9, 2.1)] == [True, False, False, True]
        assert await connect(2.2, "b.test") == (True, False)
        broker.dial.side_effect = UpstreamError
        assert [(await connect(now))[0] for now in (2.3, 2.4, 2.5)] == [False, True, True]
        broker.dial.side_effect = None
        await connect(2.6)
        trial.change_policy(network(rest="deny: [10.0.0.7]"))
        assert await connect(2.7) == (False, True)

    offline(network(), test)


def test_a_request_that_was_judged_for_a_local_server_cannot_turn_to_a_real_one(offline):
    async def test(trial):
        trial.connection.tls = False
        exchange = trial.request("POST", "/", (b"Authorization", b"Bearer " + trial.key))
        assert exchange.decision.forward and not trial.change_policy(network())
        assert await decide(exchange) is None

    offline(network() + '\nmocks: [{host: a.test, path: /, forward: "127.0.0.1:8000"}]', test)


def test_one_requests_login_leaves_no_trace_in_the_next(offline):
    async def test(trial):
        login = b"Basic " + base64.b64encode(b"me:" + trial.key)
        first = trial.request("GET", "/", (b"Authorization", login))
        before = dict(first.injection._redact_headers)
        await decide(first)
        second = trial.request().injection
        assert (first.injection.used, second.used) == (["key"], [])
        assert first.injection._redact_headers != second._redact_headers == before

    offline(network(), test)
