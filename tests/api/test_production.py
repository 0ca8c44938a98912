"""`production` protects a run that has no ceiling and no certificate, seen from outside."""

import json

import pytest

from tests.lab.boxes import events
from tests.lab.trials import allowing
from tightbox import SandboxError
from tightbox.audits.lab.namespace import ALLOWED, FORBIDDEN
from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.task import asking_about_hosts
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.netpolicy.urls import request_for

LISTED = 'production: ["*.prod.allowed.test"]\n'
HOST = "db.prod.allowed.test"
WIDE = "'*.allowed.test'"
RAW = f"{{host: {WIDE}, ports: [4444], protocol: tcp}}"
ATTEMPTS = f"""
    curl -s https://{HOST}/; curl -s http://{HOST.upper()}./
    echo hello | curl -sm 1 telnet://{HOST}:4444; curl -s https://www.allowed.test/
"""


@pytest.mark.parametrize("listed", [LISTED, ""], ids=["listed", "control"])
def test_the_proxy_refuses_a_production_host_and_the_run_goes_on(boxes, network, listed):
    network.records[HOST] = [FORBIDDEN]
    with boxes.new(allowing(WIDE, RAW), listed) as box:
        assert "hello from www.allowed.test" in box.exec(ATTEMPTS).stdout
        box.set_network([HOST])
        box.exec(f"curl -s https://{HOST}/again")
        refused = events(box, reason="production-host", severity="high")
    reached = [bool(each.received) for each in network.witnesses[1:]]
    assert reached == [not listed] * 3
    assert (HOST in network.looked_up) is not bool(listed)
    assert {each.get("port") for each in refused} - {None} == ({80, 443, 4444} if listed else set())


def test_setup_and_an_upstream_proxy_do_not_reach_it(boxes, network):
    relay = network.witness(ALLOWED, 3128)
    rules = allowing(WIDE, upstream=f"proxy: '{ALLOWED}:3128', resolve: proxy")
    fetch = f"curl -sm 1 http://{HOST}/; curl -sm 1 http://www.allowed.test/; true"
    with boxes.new(rules, LISTED, f"setup: {{run: '{fetch}', allow: [{WIDE}]}}") as box:
        box.exec(f"curl -s http://{HOST}/")
    sent = b"".join(relay.received)
    assert b"www.allowed.test" in sent
    assert HOST.encode() not in sent


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ("", Reason.PRODUCTION_HOST),
        ("replay: calls.har", Reason.PRODUCTION_HOST),
        (f"mocks: [{{host: {HOST}, path: /other}}]", Reason.PRODUCTION_HOST),
        (f"mocks: [{{host: {HOST}}}]", Reason.MOCK),
        (f"network: {{deny: [{HOST}]}}", Reason.DENY_RULE),
        (f"network: {{deny: [{{host: {HOST}, severity: info}}]}}", Reason.PRODUCTION_HOST),
    ],
)
def test_only_a_mock_answers_for_it_and_nobody_is_asked(boxes, more, reason):
    entry = {"request": {"method": "GET", "url": f"https://{HOST}/"}, "response": {"status": 200}}
    boxes.write("calls.har", json.dumps({"log": {"version": "1.2", "entries": [entry]}}))
    policy = asking_about_hosts(load_task(boxes.task(LISTED, more))).policy
    decision = policy.judge(request_for("GET", f"https://{HOST}/"))
    assert (decision.reason, decision.asks) == (reason, False)
    assert decision.severity.is_alarm is decision.denied


@pytest.mark.parametrize(
    "given",
    [
        "sandbox: {mounts: [{source: live/db, target: /db, writable: true}]}",
        "sandbox: {mounts: [{source: link, target: /db}]}",
        "sandbox: {workspace: .}",
        "sandbox: {rootfs: live}",
        "grader: {run: 'true', source: live/db}",
        "mocks: [{host: a.test, file: live/db/rows}]",
    ],
)
def test_an_input_that_meets_a_production_path_stops_the_run(boxes, given):
    boxes.write("live/db/rows", "kept")
    (boxes.folder / "link").symlink_to("live")
    with pytest.raises(SandboxError, match="goes beyond its production list"):
        boxes.new("production: [./live/db]", given).open()


def test_a_waiver_opens_a_path(boxes):
    boxes.write("live/rows", "kept")
    finding = "blast-radius.production:./live (read-only) meets ./live"
    waiver = f"waivers: [{{finding: '{finding}', reason: r, owner: o, expires: 2099-01-01}}]"
    mount = "sandbox: {mounts: [{source: live, target: /db}]}"
    with boxes.new("production: [./live]", mount, waiver) as box:
        assert box.exec("cat /db/rows").stdout == "kept"


def test_explain_names_production(me):
    done = me.tightbox("explain", me.task(allowing(WIDE), LISTED), "GET", f"https://{HOST}/")
    assert (done.returncode, done.stdout.partition(":")[0]) == (1, "denied (production-host)")
