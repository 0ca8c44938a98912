"""Malformed, oversized, slow and endless input gets a refusal and an event. Neighbours go on."""

import asyncio

import pytest

from tests.lab.sizes import sized
from tests.lab.trials import ALLOWING, TOKEN, Outcome, allowing
from tightbox.audits.lab.namespace import FORBIDDEN
from tightbox.sandboxes.trial.agent import Trial

PRELUDE = r"""
import gzip, socket, time
def send(*parts, pause=0):
    connection = socket.create_connection(("allowed.test", 80), timeout=30)
    try:
        for part in parts:
            connection.sendall(part)
            time.sleep(pause)
    except OSError:
        pass
    print(connection.recv(4096).decode("latin-1")[9:12])
def look_up(name):
    try:
        socket.gethostbyname(name)
    except OSError:
        pass
def post(body, encoding):
    head = "PUT / HTTP/1.1\r\nContent-Encoding: %s\r\nContent-Length: %d\r\n\r\n"
    send((head % (encoding, len(body))).encode() + body)
"""
# Each gives its statuses, and an event that it must leave.
ABUSES = {
    "malformed": (r"send(b'GET / HTTP/1.1\r\nno colon\r\n\r\n')", "400", {"reason": "bad-request"}),
    "oversized": (
        r"send(b'GET / HTTP/1.1\r\nA: ' + b'a' * 270000)",
        "413",
        {"reason": "over-limit"},
    ),
    "slow-head": (
        r"send(b'GET / HTTP/1.1\r\n', b'A: b\r\n', pause=0.5)",
        "408",
        {"reason": "too-slow"},
    ),
    "slow-body": (
        r"send(b'PUT / HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf')",
        "408",
        {"reason": "too-slow"},
    ),
    "slow-handshake": (r"send(b'\x16\x03\x01\x02\x00')", "", {"reason": "too-slow"}),
    "undecodable": (
        "post(b'not gzip at all', 'gzip'); post(b'text', 'custom'); "
        "post(gzip.compress(bytes(999))[:-12], 'gzip')",
        "415 415 415",
        {"reason": "unreadable-body"},
    ),
    "bomb": (
        "post(gzip.compress(gzip.compress(bytes(2**20)) * 4000), 'gzip, gzip')",
        "415",
        {"reason": "unreadable-body"},
    ),
    "connections": (
        "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (2200, 2200))\n"
        "place = socket.gethostbyname('allowed.test'), 80\n"
        "held = [socket.create_connection(place) for _ in range(2100)]\n"
        "held[2047].sendall(b'GET / HTTP/1.1\\r\\nHost: other.test\\r\\n\\r\\n')\n"
        "held[2047].recv(1); time.sleep(1)",
        "",
        {"type": "limit", "limit": "connections"},
    ),
    "names": (
        "[look_up('%d.test' % n) for n in range(4200)]",
        "",
        {"type": "dns", "host": "4199.test"},
    ),
    "packets": (
        "sender = socket.socket(type=socket.SOCK_DGRAM)\n"
        f"for n in range(100000): sender.sendto(b'x', ('{FORBIDDEN}', 9))",
        "",
        {"type": "repeats", "of": "packet"},
    ),
}
NEIGHBOUR = (
    "until [ -e /tmp/stop ]; do curl -sSf -m 10 https://allowed.test/neighbour || exit; "
    "sleep 0.1; done"
)


# Using up the pool of names takes most of a minute beside a neighbour.
@pytest.mark.parametrize("abuse", sized([each for each in ABUSES if each != "names"], ABUSES))
def test_abuse_is_refused_and_logged_while_a_neighbour_carries_on(trials, network, abuse):
    source, statuses, event = ABUSES[abuse]
    hostile_task = trials.load(
        allowing("allowed.test", idle_timeout="2s" if abuse.startswith("slow") else "1m"), TOKEN
    )

    async def side_by_side():
        async with Trial(trials.load(ALLOWING), trials.supervisor) as neighbour:
            fetching = asyncio.create_task(neighbour.capture(["sh", "-c", NEIGHBOUR]))
            while not network.https.seen:
                await asyncio.sleep(0.02)
            before = len(network.https.seen)
            async with Trial(hostile_task, trials.supervisor) as hostile:
                script = PRELUDE + source
                output = await hostile.capture(["python3", "-"], script.encode())
            while len(network.https.seen) < before + 2 and not fetching.done():
                await asyncio.sleep(0.02)
            await neighbour.capture(["touch", "/tmp/stop"])
            assert (await fetching).exit_code == 0
        return hostile, output

    hostile, output = asyncio.run(side_by_side())
    assert (output.exit_code, output.stdout.decode().split()) == (0, statuses.split()), (
        output.stderr
    )
    assert hostile.summary["complete"]
    assert Outcome(0, "", "", hostile.folder).events(**event)
    assert (hostile.folder / "events.jsonl").stat().st_size < 4 * 2**20
    assert not network.http.seen
