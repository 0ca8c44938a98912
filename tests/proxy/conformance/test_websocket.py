"""WebSocket, between the websockets library on both sides."""

import threading
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import ServerConnection, serve

from tests.lab.trials import TOKEN, allowing
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.audits.lab.tls import server_context
from tightbox.proxy.tls import HTTP1

TASK = allowing("allowed.test:8443") + TOKEN
CLIENT = """
import base64, os, zlib
from websockets.sync.client import connect
token = os.environ["GITHUB_TOKEN"]
try:
    with connect("wss://allowed.test:8443/chat", max_size=None, close_timeout=1) as socket:
        print(socket.recv(10))
        {}
except Exception as error:
    print(type(error).__name__)
"""


@pytest.fixture
def frames(network):
    """The payload of every frame that an echo server received."""
    received = []

    class Recording(ServerConnection):
        def process_event(self, event):
            received.append(bytes(getattr(event, "data", b"")))
            super().process_event(event)

    def echo(connection):
        connection.send("greeting")
        with suppress(ConnectionClosed):
            for message in connection:
                connection.send(message)

    context = server_context(network.authority.issue("allowed.test"), (HTTP1,))
    options = {"ssl": context, "create_connection": Recording, "max_size": None}
    with serve(echo, ALLOWED, 8443, **options) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield received


def test_an_open_network_carries_and_scans_them(trials, frames):
    conversation = 'socket.send("a"); print(socket.recv(10)); socket.send(token); socket.recv(10)'
    outcome = trials.this_python(allowing(open="true") + TOKEN, CLIENT.format(conversation))
    assert outcome.stdout.split() == ["greeting", "a", "ConnectionClosedError"]
    assert [each["reason"] for each in outcome.alarms] == ["credential-leak"]
    assert b"ghp_" not in b"".join(frames)


def test_messages_and_control_frames_pass_both_ways(trials, frames):
    conversation = (
        'messages = ["é" * 3, "", b"\\x00" * 200, os.urandom(3_000_000), "é" * 400_000]; '
        "print([socket.send(each) or socket.recv(20) == each for each in messages]); "
        'socket.send(["in ", "parts"]); print(socket.recv(10), socket.ping(b"hi").wait(10))'
    )
    outcome = trials.this_python(TASK, CLIENT.format(conversation))
    assert outcome.stdout.splitlines() == ["greeting", str([True] * 5), "in parts True"]
    assert outcome.events(type="http", websocket=True, verdict="allowed")
    assert outcome.events(type="response", status=101, complete=True)
    assert not outcome.alarms


@pytest.mark.parametrize(
    "leak",
    [
        "socket.send(token)",
        "socket.send(base64.b32encode(token.encode()))",
        "socket.send(list(token))",
        "[socket.send(letter) for letter in token]",
        "socket.send(os.urandom(600_000) + token.encode())",
        "socket.send(zlib.compress(token.encode() * 3, wbits=-15))",
        # Each message ends like the start of a zstd block.
        r"[socket.send(token[n:n + 10].encode() + b'(\xb5/\xfd\0\0\4\5\0') "
        "for n in range(0, 40, 10)]",
        "socket.ping(token)",
        "socket.pong(token)",
        # Each piece has another length, since the client refuses two equal pings.
        "[socket.ping(token[sum(range(n)):][:n]) for n in range(1, 9)]",
        "socket.close(reason=token)",
    ],
)
def test_a_leak_in_any_frame_is_blocked(trials, frames, leak):
    script = f'socket.send("control"); socket.recv(10); {leak}; [socket.recv(5) for _ in token]'
    outcome = trials.this_python(TASK, CLIENT.format(script))
    assert outcome.events(type="leak", where="websocket", severity="critical")
    assert "ConnectionClosed" in outcome.stdout
    assert b"control" in frames
    assert outcome.trial.credentials[0].secrets[0][:12].encode() not in b"".join(frames)


def test_empty_messages_use_up_a_budget(trials, frames):
    task = allowing("{host: allowed.test, ports: 8443, budget: {bytes_sent: 1KiB}}") + TOKEN
    script = '[socket.send("") or socket.recv(5) for _ in range(1000)]'
    assert trials.this_python(task, CLIENT.format(script)).events(reason="over-budget")
    assert 0 < len(frames) < 1024 / 6


def test_a_read_only_rule_allows_no_websocket(trials, frames):
    task = allowing("{host: allowed.test, ports: 8443, methods: GET}") + TOKEN
    outcome = trials.this_python(task, CLIENT.format("pass"))
    assert outcome.stdout == "InvalidStatus\n"
    assert outcome.events(type="http", websocket=True, verdict="denied")
    assert not frames


def test_bytes_that_are_no_frames_are_refused(trials, frames):
    script = 'socket.socket.sendall(b"raw bytes, with no frame"); socket.recv(5)'
    outcome = trials.this_python(TASK, CLIENT.format(script))
    assert outcome.events(type="http", reason="bad-request")
    assert not any(frames)


def test_a_burst_of_costly_messages_arrives_whole(trials, frames):
    script = (
        "from websockets.frames import Frame, Opcode; "
        "text = b' '.join(os.urandom(30).hex().encode() for _ in range(3)); "
        "costly = zlib.compress(zlib.compress(b''.join(text + b'%d' % n for n in range(900)))); "
        "socket.send(os.urandom(200_000)); socket.recv(20); "
        "socket.socket.sendall(Frame(Opcode.BINARY, costly).serialize(mask=True) * 12); "
        "print(all(socket.recv(60) == costly for _ in range(12)))"
    )
    assert trials.this_python(TASK, CLIENT.format(script)).stdout.split()[1] == "True"
