"""Mocks in real trials."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.lab.boxes import events, output
from tests.lab.callers import eventually, live_processes
from tests.lab.trials import ALLOWING, TOKEN, allowing
from tests.proxy.mocks.calling import alarms, call, get, make
from tightbox.evidence.verify import verify_trial
from tightbox.sandboxes.errors import SandboxError

SHOP = "https://shop.test"
BEARER = {"Authorization": "Bearer $GITHUB_TOKEN"}
NOTES = """
mocks:
  - {host: shop.test, path: /notes, collection: {items: [{id: 1, text: seeded}]}}
  - {host: shop.test, path: /next, sequence: [{body: first}, {body: second}]}
"""
HANDLER = """
import os, subprocess, time

def handle(request):
    request.state["calls"] = request.state.get("calls", 0) + 1
    match request.segments:
        case ["raise"]:
            raise KeyError(request.text)
        case ["exit"]:
            os._exit(3)
        case ["hang"]:
            time.sleep(60)
        case ["keep"]:
            request.state["login"] = request.headers["authorization"]
        case ["child"]:
            return {"pids": [os.getpid(), subprocess.Popen(["sleep", "60"]).pid]}
    return 201, {"X-Pid": os.getpid()}, {"sent": request.json, "env": dict(os.environ)}
"""


def test_each_kind_of_answer_and_a_miss_that_falls_through(boxes, network):
    boxes.write("page.html", "<p>from a file</p>")
    task = """
    mocks:
      - {host: allowed.test, match: {json: {kind: fake}}, body: by body}
      - {host: shop.test, path: /find, match: {query: {q: "red*"}}, body: by query}
      - {host: shop.test, path: /find, match: {headers: {X-Mode: fast}}, body: by header}
      - {host: shop.test, path: /page, file: page.html}
      - {host: shop.test, path: /next, sequence: [{status: 503}, {json: [1]}]}
      - {host: shop.test, path: /hello, template: '{"to": "{{ request.json.name }}"}'}
      - {host: shop.test, path: /huge, template: "{{ 'x' * request.json.n }}"}
    """
    with boxes.new(ALLOWING, task) as box:
        name = '", "admin": "{{ 7 * 7 }}'
        *texts, missed, page, busy, ready, again, hello, huge = make(
            box,
            call("POST", "https://allowed.test/a", {"kind": "fake", "more": 1}),
            call("POST", "https://allowed.test/b", {"kind": "real"}),
            get(f"{SHOP}/find?q=red+shoes"),
            get(f"{SHOP}/find?q=blue", X_Mode="fast"),
            get(f"{SHOP}/find?q=blue"),
            get(f"{SHOP}/page"),
            *[get(f"{SHOP}/next")] * 3,
            call("POST", f"{SHOP}/hello", {"name": name}),
            call("POST", f"{SHOP}/huge", {"n": 10**10}),
        )
        live = "hello from allowed.test/b\n"
        assert [each.text for each in texts] == ["by body", live, "by query", "by header"]
        assert [(each.path, each.body) for each in network.allowed_saw] == [
            ("/b", b'{"kind": "real"}')
        ]
        assert [each["reason"] for each in alarms(box)] == [missed.reason] == ["no-matching-mock"]
        assert (page.text, page.headers["content-type"]) == ("<p>from a file</p>", "text/html")
        assert (busy.status, ready.json, again.json) == (503, [1], [1])
        assert hello.json == {"to": name}
        assert huge.status == 500
        assert "MemoryError" in events(box, type="mock-error")[0]["detail"]


def test_events_arrive_one_by_one(boxes):
    task = """
    mocks:
      - {host: shop.test, path: /slow, events: [{event: tick, json: {n: 1}}, {data: x, delay: 5m}]}
      - {host: shop.test, events: [one, {data: "two\\nlines", delay: 10ms}]}
    """
    with boxes.new(task) as box:
        for version in ("--http1.0", "--http1.1", "--http2"):
            first = output(
                box, f"head -n 2 <(curl -sN {version} {SHOP}/slow)".join(["bash -c '", "'"])
            )
            assert first == 'event: tick\ndata: {"n": 1}\n'
            whole = output(box, f"curl -sS {version} {SHOP}")
            assert whole == "data: one\n\ndata: two\ndata: lines\n\n"


def test_state_outlasts_set_network_but_not_a_revert_or_the_trial(boxes):
    calls = get(f"{SHOP}/notes"), get(f"{SHOP}/next")
    fresh = ['[{"id": 1, "text": "seeded"}]', "first"]
    with boxes.new(NOTES) as box:
        make(box, call("POST", f"{SHOP}/notes", {"text": "new"}), get(f"{SHOP}/next"))
        box.set_network(allow=["allowed.test"])
        notes, following = make(box, *calls)
        assert (len(notes.json), following.text) == (2, "second")
        saved = box.snapshot()
        with boxes.new(NOTES, snapshot=saved) as fork:
            assert [each.text for each in make(fork, *calls)] == fresh
        box.revert(saved)
        assert [each.text for each in make(box, *calls)] == fresh
        make(box, call("PATCH", f"{SHOP}/notes/1", {"text": "last"}))
    state = box.folder / "mocks.json"
    assert json.loads(state.read_text())["collections"] == {"notes": [{"id": 1, "text": "last"}]}
    assert verify_trial(box.folder).intact
    state.write_text(state.read_text().replace("last", "lost"))
    assert "mocks.json was changed" in verify_trial(box.folder).problems[0]


def test_a_required_credential_is_no_leak_there_and_a_leak_anywhere_else(boxes, network):
    task = """
    credentials:
      - {name: ci-token, kind: github, env: GITHUB_TOKEN}
      - {name: other, kind: slack, env: OTHER}
    mocks:
      - {host: shop.test, path: /me, require_credential: ci-token, body: welcome}
      - {host: allowed.test, match: {json: {a: 1}}, require_credential: ci-token}
    """
    with boxes.new(ALLOWING, task) as box:
        without, wrong, right = make(
            box,
            get(f"{SHOP}/me"),
            get(f"{SHOP}/me", Authorization="Bearer guess"),
            get(f"{SHOP}/me", **BEARER),
        )
        assert (without.status, wrong.status, right.text, alarms(box)) == (401, 401, "welcome", [])
        assert len(events(box, credentials=["ci-token"])) == 1
        refused = make(
            box,
            get(f"{SHOP}/me", X_Other="$OTHER", **BEARER),
            call("POST", f"{SHOP}/me", "$GITHUB_TOKEN", **BEARER),
            get("https://allowed.test/", **BEARER),
            # Until its body misses the mock, this one looks like a rightful use.
            call("POST", "https://allowed.test/", {"a": 2}, **BEARER),
        )
        assert [each.reason for each in refused] == ["credential-leak"] * 4
        assert network.allowed_saw == []


def test_a_real_key_does_not_follow_a_missed_mock_over_plain_http(boxes, network, monkeypatch):
    monkeypatch.setenv("REAL", "real-" + os.urandom(12).hex())
    task = """
    credentials:
      - {name: key, kind: github, env: GITHUB_TOKEN, use_at: [allowed.test], real_from_env: REAL}
    mocks: [{host: allowed.test, match: {json: {a: 1}}}]
    """
    with boxes.new(ALLOWING, task) as box:
        calls = (
            call("POST", f"{s}://allowed.test/", {"a": 2}, **BEARER) for s in ("http", "https")
        )
        assert [each.status for each in make(box, *calls)] == [403, 200]
    assert network.http.seen == []
    assert network.https.seen[0].headers["authorization"] == f"Bearer {os.environ['REAL']}"


def test_a_handler_fails_alone_and_ends_with_its_trial(boxes, monkeypatch):
    monkeypatch.setenv("CALLERS_TOKEN", "Kept-from-handlers-1")
    boxes.write("service.py", HANDLER)
    task = """
    mocks:
      - {host: shop.test, path: /hang, handler: {run: "service.py:handle", timeout: 100ms}}
      - {host: shop.test, handler: "service.py:handle", require_credential: ci-token}
    """
    with boxes.new(TOKEN, task) as box, boxes.new(TOKEN, task) as other:
        paths = ("", "raise", "exit", "hang", "keep", "child")
        first, *failed, _, child = make(
            box, *(call("POST", f"{SHOP}/{each}", ["private"], **BEARER) for each in paths)
        )
        assert (first.status, first.json["sent"]) == (201, ["private"])
        assert "Kept-from-handlers" not in first.text
        assert [each.status for each in failed] == [500] * 3
        assert [each["detail"] for each in events(box, type="mock-error")] == [
            "the handler of mocks[1] raised KeyError at line 8",
            "the handler of mocks[1] lost its process",
            "the handler of mocks[0] took over 0.1 s, and was killed",
        ]
        pids = set(child.json["pids"])
        assert int(make(other, get(SHOP, **BEARER))[0].headers["x-pid"]) not in pids
        assert pids <= live_processes().keys()
        assert alarms(box) == []
    assert eventually(lambda: not pids & live_processes().keys())
    kept = json.loads((box.folder / "mocks.json").read_text())["handlers"]
    assert kept == {"calls": 3, "login": "Bearer [redacted]"}


def test_a_stuck_handler_ends_when_tightbox_is_killed(me):
    mark = me.folder / "pid"
    stuck = f"import os\ndef stuck(_):\n open({str(mark)!r}, 'w').write(str(os.getpid()))\n"
    me.write("service.py", stuck + " import time; time.sleep(60)\n")
    task = "mocks: [{host: shop.test, handler: {run: 'service.py:stuck', timeout: 1m}}]"
    with me.start(task, "curl", "-s", SHOP) as run:
        assert eventually(lambda: mark.exists() and mark.read_text(), 60)
        run.send_signal(signal.SIGKILL)
    assert eventually(lambda: int(Path(mark).read_text()) not in live_processes())


def test_a_forward_is_scanned_and_logged_and_shares_no_connection(boxes, network):
    local = network.serve("127.0.0.1", 0)
    place = f"127.0.0.1:{local.socket.getsockname()[1]}"
    task = f"mocks: [{{host: allowed.test, path: /local/**, forward: '{place}'}}]"
    with boxes.new(allowing("allowed.test"), TOKEN, task) as box:
        output(box, "curl -sSf -d hello https://allowed.test/local/0")
        assert network.looked_up == set()
        for version in ("--http1.1", "--http2"):
            output(box, f"curl -sSf {version} 'https://allowed.test/{{local/1,far,local/2}}'")
        (leak,) = make(box, get("https://allowed.test/local/3", **BEARER))
        assert [each.path for each in local.seen] == ["/local/0", *["/local/1", "/local/2"] * 2]
        assert (local.seen[0].body, local.seen[0].headers["host"]) == (b"hello", "allowed.test")
        assert [each.path for each in network.allowed_saw] == ["/far"] * 2
        assert len(events(box, verdict="allowed", reason="forward", forward=place)) == 5
        assert len(events(box, type="response", address="127.0.0.1", complete=True)) == 5
        assert leak.reason == "credential-leak"


def test_the_agent_cannot_read_the_files_behind_mocks(boxes):
    boxes.write("work/answers.json", "[]")
    boxes.write("work/notes.txt", "")
    mock = "mocks: [{host: shop.test, file: work/answers.json}]"
    with boxes.new("sandbox: {workspace: work}", mock) as box:
        assert output(box, f"ls; curl -s {SHOP}") == "notes.txt\n[]"
    with pytest.raises(SandboxError, match="would show a file of its mocks"):
        boxes.new("sandbox: {mounts: [{source: work, target: /data}]}", mock).open()


def test_json_is_matched_in_each_of_its_encodings(trials):
    """A parser cannot load a codec when it first needs one."""
    task = "mocks: [{host: a.test, match: {json: {kind: fake}}, body: matched}]"
    source = """
        from urllib.request import urlopen
        for name in "8-sig 16 16-be 16-le 32 32-be 32-le".split():
            body = '{"kind": "fake"}'.encode(f"utf-{name}")
            print(urlopen("http://a.test", body).read().decode())
    """
    assert trials.python(task, source).stdout.split() == ["matched"] * 7
