"""A conversation that is sent again on each call is judged and scanned as if it were new."""

import asyncio
import base64
import json
import random

import pytest

from tests.lab.callers import eventually
from tests.lab.trials import allowing
from tests.netpolicy.conversations import CODINGS, body, message, messages, said

SENDER = """
import base64, http.client, json, sys
connection = http.client.HTTPSConnection("allowed.test", timeout=30)
for headers, body in json.load(sys.stdin):
    connection.request("POST", "/v1/messages", base64.b64decode(body), headers)
    with connection.getresponse() as response:
        response.read()
        print(response.status)
"""
PLANTED = "credentials: [{name: token, kind: github, env: TOKEN}]\n"
FETCHED = {"role": "user", "content": [{"type": "image_url", "image_url": "https://a.test/b.png"}]}


@pytest.mark.parametrize(("on_leak", "coding"), [("block", "zstd"), ("pass", None)])
def test_each_turn_gets_its_own_decision(trials, network, on_leak, coding):
    rng, bodies, statuses = random.Random(0), [], []
    task = allowing(f"{{host: allowed.test, preset: model-api, on_leak: {on_leak}}}")
    task += PLANTED

    async def act(trial):
        turns = messages(rng, 300_000)
        leaked = [*turns[:50], said(trial.credentials[0].value.encode().hex()), *turns[50:]]
        fetching = [*turns[:50], FETCHED, *turns[50:]]
        for history in (turns, turns[1:], leaked, leaked, fetching, fetching, turns):
            bodies.append(CODINGS.get(coding, bytes)(body([*history, message(rng)])))
        headers = {"Content-Encoding": coding} if coding else {}
        calls = json.dumps([(headers, base64.b64encode(each).decode()) for each in bodies])
        output = await trial.capture(["python3", "-c", SENDER], calls.encode())
        statuses.extend(int(each) for each in output.stdout.split())

    outcome = trials.live(task, act)
    for_a_leak = 200 if on_leak == "pass" else 403
    assert statuses == [200, 200, for_a_leak, for_a_leak, 403, 403, 200]
    passed = [each for each, status in zip(bodies, statuses, strict=True) if status == 200]
    assert [bytes(seen.body) for seen in network.ended_requests()] == passed
    assert outcome.events(credential="token", encoding=f"{coding}+hex" if coding else "hex")


def test_a_leak_in_what_the_scan_has_put_off_is_reported_when_the_client_leaves(trials, network):
    script = r"""
import os, socket
body = b'{"text": "' + b"some words " * 900 + os.environ["TOKEN"].encode()
with socket.create_connection(("allowed.test", 80)) as connection:
    head = b"POST / HTTP/1.1\r\nHost: allowed.test\r\nContent-Length: 900000\r\n\r\n"
    connection.sendall(head + body)
"""
    outcome = trials.python(allowing("allowed.test") + PLANTED, script)
    assert outcome.events(credential="token", where="body", severity="critical")
    assert not network.http.seen


def test_a_long_body_of_unstated_length_goes_on_whole_when_its_client_pauses(trials, network):
    script = r"""
import os, socket, time
connection = socket.create_connection(("allowed.test", 80))
connection.sendall(
    b"POST / HTTP/1.1\r\nHost: allowed.test\r\nContent-Type: application/json\r\n"
    b"Transfer-Encoding: chunked\r\n\r\n"
)
for number in range(150):
    connection.sendall(b"2710\r\n%s\r\n" % (b'{"n":"%03d"}' % number).ljust(10_000, b"-"))
while not os.path.exists("/tmp/go"):
    time.sleep(0.02)
connection.sendall(b"0\r\n\r\n")
print(connection.recv(12).decode())
"""

    def arrived():
        return sum(len(seen.body) for seen in network.http.seen)

    async def act(trial):
        sending = asyncio.create_task(trial.capture(["python3", "-c", script]))
        assert await asyncio.to_thread(eventually, lambda: arrived() == 1_500_000, 60)
        await trial.capture(["touch", "/tmp/go"])
        assert (await sending).stdout == b"HTTP/1.1 200\n"

    trials.live(allowing("allowed.test") + PLANTED, act)
