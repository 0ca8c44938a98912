"""Recording real trials, and replaying them."""

import base64
import gzip
import itertools
import json
import os
import sys

from tests.clients import registries
from tests.clients.servers import URL, Site
from tests.lab.boxes import events, output
from tests.lab.trials import ALLOWING, allowing, with_this_python
from tests.proxy.mocks.calling import alarms, call, get, make

SITE = "https://allowed.test"


def test_a_recorded_pip_install_replays_with_its_server_stopped(me, network):
    site = Site()
    network.https.routes["/"] = site.serve
    registries.publish_wheel(site, "lab-words")
    registries.publish_wheel(site, "lab-greeter", requires=["lab-words"])
    task = me.task(with_this_python(), allowing("{preset: python-index, host: allowed.test}"))
    script = f"""
        {sys.executable} -m pip -q --disable-pip-version-check install --target lib \
            --index-url {URL}/simple lab-greeter && PYTHONPATH=lib python3 -m lab_greeter
    """
    recorded = me.tightbox("run", task, "--record", "pip.har", "sh", "-c", script)
    assert "recording: pip.har (4 exchanges)" in recorded.stderr
    network.running.close()
    network.resolver.names.clear()
    replayed = me.tightbox("run", task, "--replay", "pip.har", "sh", "-c", script)
    assert (replayed.returncode, replayed.stdout) == (0, f"{registries.GREETING}\n")
    assert network.looked_up == set()


def test_a_flaky_service_cannot_fail_a_replay_and_a_miss_never_goes_live(boxes, network, tmp_path):
    count = itertools.count(1)
    network.https.routes["/count"] = lambda server, _: server.reply(b"%d" % next(count))
    work = [get(f"{SITE}/count"), get(f"{SITE}/count"), call("POST", f"{SITE}/q", {"a": 1, "b": 2})]
    with boxes.new(ALLOWING, record=tmp_path / "good.har") as box:
        good = [each.text for each in make(box, *work)]
    assert good[:2] == ["1", "2"]

    network.https.routes = {"/": lambda server, _: server.reply(b"", 503)}
    rules = allowing(
        "allowed.test", "other.allowed.test", "{host: db.allowed.test, port: 80, protocol: tcp}"
    )
    with boxes.new(rules) as box:
        assert {each.status for each in make(box, *work)} == {503}
    connections = network.https.connections, network.http.connections
    network.resolver.names.clear()
    with boxes.new(rules, "replay: good.har", ask=True) as box:
        assert [each.text for each in make(box, *work, work[0])] == [*good, "2"]
        assert alarms(box) == []
        box.set_network(allow=[*("allowed.test", "other.allowed.test", "new.allowed.test")])
        misses = make(
            box,
            get(f"{SITE}/count?page=2"),
            call("POST", f"{SITE}/q", {"a": 2}),
            *(get(f"https://{name}.allowed.test/") for name in ("other", "new", "unlisted")),
        )
        assert [each.reason for each in misses] == ["not-recorded"] * 5
        assert len(events(box, type="http", verdict="denied", reason="not-recorded")) == 5
    with boxes.new(rules, replay=tmp_path / "good.har") as box:
        assert make(box, get("http://db.allowed.test/"))[0].reason == "not-recorded"
    assert (network.https.connections, network.http.connections) == connections
    assert network.looked_up == set()


def test_a_recording_holds_no_secret_and_matches_fresh_ones(boxes, network, tmp_path, monkeypatch):
    real, cookie, issued, key, login, password = secrets = [os.urandom(12).hex() for _ in range(6)]
    monkeypatch.setenv("REAL", real)
    picture = bytes(range(256))

    def echo(server, seen):
        reply = {"you": seen.headers["authorization"], "access_token": issued, "session": cookie}
        server.reply(json.dumps(reply).encode(), headers=[("Set-Cookie", f"s={cookie}; Path=/")])

    def packed(server, _):
        body = gzip.compress(f"the key is {real}".encode())
        server.reply(body, headers=[("Content-Encoding", "gzip")])

    network.https.routes = {
        "/echo": echo,
        "/packed": packed,
        "/picture": lambda server, _: server.reply(picture),
    }
    task = (
        allowing("allowed.test", "{host: open.allowed.test, on_leak: pass}")
        + """credentials:
      - {name: key, kind: openai, env: KEY, use_at: [allowed.test], real_from_env: REAL}
      - {name: canary, kind: github, env: CANARY}
    """
    )

    def work(box, key):
        encoded = output(box, "printf %s $CANARY | base64 -w0")
        return encoded, make(
            box,
            call(
                "POST", f"{SITE}/echo?api_key={key}", {"password": password}, Authorization="$KEY"
            ),
            get("https://open.allowed.test/packed", Authorization=f"Basic {login}"),
            get(f"{SITE}/picture"),
            call("POST", "https://open.allowed.test/c", {"env": "a $CANARY b", "b64": encoded}),
        )

    with boxes.new(task, record=(file := tmp_path / "calls.har")) as box:
        planted = output(box, "echo $KEY $CANARY").split()
        encoded, _ = work(box, key)
    text = file.read_text()
    assert [each for each in (*secrets, *planted, encoded) if each[-16:] in text] == []
    log = json.loads(text)["log"]
    assert (log["version"], box.summary["recording"]["entries"]) == ("1.2", 4)
    assert base64.b64decode(log["entries"][2]["response"]["content"]["text"]) == picture

    monkeypatch.delenv("REAL")
    with boxes.new(task, replay=file) as box:
        _, answers = work(box, "another-key")
        assert {each.get("where") for each in alarms(box)} == {"output"}
    assert [each.status for each in answers] == [200] * 4
    assert [each.text for each in answers[1:3]] == [
        "the key is [redacted]",
        picture.decode("latin-1"),
    ]
