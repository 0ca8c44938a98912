"""What the permits of a request and of a tcp connection give out, and when they stop."""

import ast
import gc
import weakref
from dataclasses import replace

import pytest

from tests.lab.callers import PROJECT
from tightbox.netpolicy.decision import Reason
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
