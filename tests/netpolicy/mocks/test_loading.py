"""Mocks, faults and recordings as a task writes them, and what the policy makes of them."""

import json
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest
from typer.testing import CliRunner

from tightbox.cli.main import app
from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.netpolicy.urls import request_for

OLD_TASK = """
name: old
network: {allow: [a.test]}
mocks: [{host: shop.test, path: /a, json: {a: 1}, headers: {X: y}}, {host: b.test, body: hi}]
"""
OLD_DIGEST = "a0c1cab36b7f6907642572e488232993e5200711137d0a12a8700f25e04222a1"


@pytest.fixture
def load(boxes):
    boxes.write("service.py", "def handle(request): ...")
    boxes.write("broken.py", "\ndef handle(:")
    boxes.write("items.json", "[]")
    boxes.write("calls.har", '{"log": {"entries": []}}')
    return lambda *parts: load_task(boxes.task(*parts))


def judge(task, method, url, body=None):
    request = request_for(method, url)
    return task.policy.judge(replace(request, has_body=body is not None, body=body))


def test_a_task_with_no_new_key_keeps_its_digest(load):
    assert load(OLD_TASK).digest == OLD_DIGEST


def test_a_task_with_no_mocks_imports_no_template_engine(boxes):
    assert find_spec("jinja2") and find_spec("tightbox.netpolicy.mocks.templates")
    script = """import sys, tightbox.proxy.parser_server, tightbox.cli.run
from tightbox.netpolicy.taskfile.load import load_task
load_task(sys.argv[1])
print([name for name in sys.modules if ".mocks.templates" in name or "jinja" in name])"""
    command = [sys.executable, "-c", script, boxes.task("network: {allow: [a.test]}")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("json: {}, file: items.json", 'both "json" and "file"'),
        ("file: absent.json", "No such file"),
        ("file: .", "not a regular file"),
        ("match: {querry: {a: b}}", 'Did you mean "query"?'),
        ("match: {}", "is empty"),
        ("sequence: []", "is empty"),
        ("sequence: [{body: a}], status: 201", "gives the whole reply"),
        ("template: '{{ a'", "not a Jinja template"),
        ("template: '{{ a | tojsn }}'", "no filter named tojsn"),
        ("events: [{data: a, delay: 2h}]", "over 10m"),
        ("collection: {items: []}", 'needs a "path"'),
        ("path: /a, collection: other", "no mock defines"),
        ("path: /a, collection: {items: [{id: 1}, {id: 1}]}", "already has an item"),
        ("path: /a, collection: {file: service.py}", "cannot seed"),
        ("handler: service.py", "names no function"),
        ("handler: 'service.py:handel'", 'does not define "handel"'),
        ("handler: 'broken.py:handle'", "not valid Python (line 2)"),
        ("forward: '10.0.0.1:80'", "not a loopback address"),
        ("forward: 'db.example.com:80'", "not a loopback address"),
        ("forward: '127.0.0.1'", "127.0.0.1:8000"),
        ("require_credential: token", "does not plant"),
        ("faults: [{rate: 1}]", "must have one of"),
        ("faults: [{reset: true, rate: 10}]", "like 0.1 or 10%"),
        ("faults: [{status: 200}]", "from 400 to 599"),
    ],
)
def test_a_bad_mock_is_reported_at_its_line(load, keys, message):
    with pytest.raises(TaskError) as raised:
        load(f"mocks:\n  - {{host: shop.test, {keys}}}")
    (line,) = str(raised.value).splitlines()
    assert "task.yaml:3: " in line and message in line


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "network: {allow: [{host: a.test, port: 1, protocol: tcp, faults: {cut: 1}}]}",
            "tcp rule",
        ),
        ("setup: {run: x, allow: [{host: a.test, faults: {cut: 1}}]}", "agent's trial"),
        ("replay: items.json", "is not a HAR file"),
        ("replay: service.py", "is not JSON (line 1"),
    ],
)
def test_faults_and_recordings_that_cannot_apply_are_refused(load, text, message):
    with pytest.raises(TaskError) as raised:
        load(text)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("body", "fits"),
    [
        ({"user": {"id": 1.0, "name": "x"}, "tags": ["b", "a"], "more": 1}, True),
        ({"user": {"id": True}, "tags": ["a"]}, False),
        ({"user": {"id": "1"}, "tags": ["a"]}, False),
        ({"user": {"id": 1}, "tags": []}, False),
        ([], False),
    ],
)
def test_json_is_matched_as_a_subset(load, body, fits):
    task = load("mocks: [{host: shop.test, match: {json: {user: {id: 1}, tags: [a]}}}]")
    reason = judge(task, "POST", "shop.test", json.dumps(body).encode()).reason
    assert reason is (Reason.MOCK if fits else Reason.NO_MATCHING_MOCK)


def test_a_mock_asks_for_its_own_body_and_for_one_that_cannot_be_read(load):
    task = load("""
    network: {allow: [shop.test]}
    mocks: [{host: shop.test, match: {json: {status: closed}}, ask: true}]
    """)
    bodies = b'{"status": "closed"}', b"{'status': 'closed'}", b"[" * 100_000, b'{"status": 1}'
    asks = [judge(task, "PUT", "shop.test", body).asks for body in bodies]
    assert asks == [True, True, True, False]


def test_no_spelling_that_a_server_may_honour_gets_around_asking(load):
    task = load("""
    network: {allow: [shop.test]}
    mocks:
      - {host: shop.test, match: {json: {status: closed, id: 1}}, ask: true}
      - {host: shop.test, match: {query: {force: "yes"}, headers: {X-Mode: live}}, ask: true}
    """)
    for body in (
        b'{"status": ["closed"], "id": 1}',
        b'{"Status": "CLOSED ", "id": "1"}',
        b'{"status": "closed", "status": "open", "id": 1}',
        b'{"status": %s, "status": "open"}' % (b"[" * 900 + b"]" * 900),
    ):
        decision = judge(task, "PUT", "shop.test", body)
        assert decision.asks and decision.reason is Reason.ALLOW_RULE, body
    assert not judge(task, "PUT", "shop.test", b'{"status": "open", "id": 1}').asks
    for query, asks in (("a=1;FORCE=Yes", True), ("force=no", False)):
        request = request_for("GET", f"shop.test/?{query}")
        assert task.policy.judge(replace(request, headers=((b"X_Mode", b"Live"),))).asks is asks


def test_deny_rules_and_production_win_over_a_forward(load):
    forward = "mocks: [{host: shop.test, forward: 'localhost:8000'}]"
    task = load(forward, "network: {deny: [{host: shop.test, path: /admin}]}")
    assert judge(task, "GET", "shop.test/admin").reason is Reason.DENY_RULE
    decision = judge(task, "GET", "shop.test/")
    assert not task.policy.judge_address(decision, "127.0.0.1").denied
    guarded = load(forward, "production: [127.0.0.0/8]").policy
    assert guarded.judge_address(decision, "127.0.0.1").reason is Reason.PRODUCTION_ADDRESS


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["GET", "shop.test/local"], 0, "forwarded to 127.0.0.1:8000"),
        (["GET", "shop.test/code", "-H", "X-Mode: a"], 0, "handler service.py:handle"),
        (["GET", "shop.test/code"], 1, "no-matching-mock"),
        (["POST", "shop.test/items"], 0, "may depend on its body"),
        (["POST", "shop.test/items", "--body", '{"a": 1}'], 0, "the collection items"),
        (["POST", "shop.test/items", "--body", '{"a": 2}'], 1, "no-matching-mock"),
    ],
)
def test_explain_knows_each_kind(load, arguments, status, words):
    task = load("""
    mocks:
      - {host: shop.test, path: /local, forward: "127.0.0.1:8000"}
      - {host: shop.test, path: /code, match: {headers: {x-mode: a}}, handler: "service.py:handle"}
      - {host: shop.test, path: /items, match: {json: {a: 1}}, collection: {file: items.json}}
    """)
    done = CliRunner().invoke(app, ["explain", str(task.path), *arguments])
    assert done.exit_code == status and words in done.output
