"""The streams of one HTTP/2 connection share servers' connections, and never hold each other up."""

import asyncio
import json
import select
import socket
import subprocess

import pytest
from h2.config import H2Configuration
from h2.connection import H2Connection

from tests.lab.memory import growth_of
from tests.lab.trials import ALLOWING, allowing
from tightbox.audits.lab.namespace import ALLOWED, require_lab
from tightbox.audits.lab.tls import server_context
from tightbox.proxy.http.events import HTTP_2, OutboundRequest
from tightbox.proxy.http.http2 import UpstreamHttp2

MIB = 1024 * 1024
UNREAD, SIZE = 24, 8 * MIB
# Reads no upload and sends a large response at /stuck, and at /fine takes one and gives one.
SERVER = """
const [pem, address, size, most] = JSON.parse(process.argv[1]), zeros = Buffer.alloc(size);
const settings = {maxConcurrentStreams: most};
const options = {key: pem, cert: pem, maxSessionMemory: 999, settings};
const server = require("http2").createSecureServer(options);
server.on("session", session => session.on("error", () => {}).setLocalWindowSize(2 ** 30));
server.on("stream", (stream, head) => {
  const answer = () => (stream.respond(), stream.end(zeros));
  stream.on("error", () => {});
  if (head[":path"] == "/fine") stream.resume().on("end", answer);
  else if (head[":method"] == "GET") answer();
}).listen(8443, address, () => console.log());
"""
# Each round trip of the stream that is read gives the others time to fill their windows.
CLIENT = """
const [method, unread, size] = JSON.parse(process.argv[1]), zeros = Buffer.alloc(size);
const session = require("http2").connect("https://allowed.test:8443", {maxSessionMemory: 999});
const open = (path, method) => {
  const stream = session.request({":path": path, ":method": method});
  return method == "PUT" ? stream.end(zeros) : stream;
};
const sizeOf = stream => new Promise(done => {
  let length = 0;
  stream.on("data", data => length += data.length).on("end", () => done(length));
});
session.on("connect", async () => {
  session.setLocalWindowSize(2 ** 30);
  const stuck = Array.from({length: unread}, () => open("/stuck", method));
  for (const _ of [1, 2]) console.log(await sizeOf(open("/fine", method)));
  if (method == "GET") console.log(await sizeOf(stuck[0]));
  process.exit();
});
setTimeout(() => process.exit(1), 60000);
"""
# Sends the frames of a request whose body is not as long as it says, and then a second request.
LYING = """
import socket, ssl, h2.connection
context = ssl.create_default_context()
context.set_alpn_protocols(["h2"])
def send(*requests):
    secure = context.wrap_socket(socket.create_connection(("allowed.test", 443), 20),
        server_hostname="allowed.test")
    peer = h2.connection.H2Connection()
    peer.initiate_connection()
    for path, length, ending in requests:
        stream = peer.get_next_available_stream_id()
        head = [(":method", "PUT"), (":scheme", "https"), (":authority", "allowed.test")]
        peer.send_headers(stream, [*head, (":path", path), ("content-length", length)], not ending)
        if ending:
            peer.send_headers(stream, [("sum", "1")], True)
    secure.sendall(peer.data_to_send())
    while data := secure.recv(65536):
        if any(isinstance(each, h2.events.StreamEnded) for each in peer.receive_data(data)):
            break
send(("/control", "0", None))
send(("/short", "9", None), ("/next", "0", None))
send(("/short", "9", "trailers"), ("/next", "0", None))
send(("/a HTTP/1.1", "0", None))
"""


@pytest.mark.parametrize(
    ("method", "most"),
    [
        ("GET", 100),
        pytest.param("PUT", 100, marks=pytest.mark.heavy),
        pytest.param("GET", UNREAD // 2, marks=pytest.mark.heavy),
    ],
)
def test_streams_that_nobody_reads_hold_up_no_other(trials, network, method, most):
    require_lab()
    given = json.dumps([network.authority.issue("allowed.test").decode(), ALLOWED, SIZE, most])
    server = subprocess.Popen(["node", "-e", SERVER, given], stdout=subprocess.PIPE)
    network.running.enter_context(server)
    network.running.callback(server.kill)
    assert server.stdout.readline()
    client = ["node", "-e", CLIENT, json.dumps([method, UNREAD, SIZE])]
    with growth_of(trials) as growth:
        outcome = trials.run(allowing("allowed.test:8443"), client)
    assert (outcome.status, set(outcome.stdout.split()), outcome.alarms) == (0, {str(SIZE)}, [])
    assert growth.bytes < UNREAD * SIZE // 2


def test_requests_to_an_http1_server_share_its_connection(trials, network):
    outcome = trials.shell(ALLOWING, "curl -sSf --http2 'https://allowed.test/[1-20]'")
    assert outcome.stdout.split()[2::3] == [f"allowed.test/{n}" for n in range(1, 21)]
    # A pause of a second ends one.
    assert network.https.connections < 5


def test_a_server_that_hangs_up_after_each_response_loses_no_request(trials, network):
    def answer_and_hang_up(handler, _):
        handler.reply(b"fine ")
        handler.close_connection = True

    network.https.routes["/"] = answer_and_hang_up
    outcome = trials.shell(ALLOWING, "curl -sSf --http2" + " https://allowed.test/" * 6)
    assert outcome.stdout == "fine " * 6


@pytest.mark.parametrize(("method", "body"), [("GET", ""), ("GET", "a"), ("POST", "")])
def test_a_server_that_hangs_up_as_a_request_comes_loses_none(trials, network, method, body):
    def answer_only_the_first(handler, _):
        handler.close_connection = hasattr(handler, "has_answered")
        if not handler.close_connection:
            handler.has_answered = True
            handler.reply(b"fine")

    network.https.routes["/"] = answer_only_the_first
    script = f"""
        import httpx
        with httpx.Client(http2=True, timeout=30) as client:
            for _ in range(4):
                print(client.request("{method}", "https://allowed.test/", content="{body}").text)
    """
    assert trials.this_python(ALLOWING, script).stdout == "fine\n" * 4
    if body or method == "POST":
        assert len(network.allowed_saw) == 4


def test_a_cancelled_upload_does_not_wait_on_for_its_server(trials, network):
    context = server_context(network.authority.issue("allowed.test"), ("http/1.1",))
    client = """
        const session = require("http2").connect("https://allowed.test:8443");
        const stream = session.request({":method": "PUT"}).end(Buffer.alloc(1e6));
        process.on("SIGUSR2", () => stream.close(8));
    """

    async def act(trial):
        command = ["sh", "-c", 'echo $$ > pid; exec node -e "$0"', client]
        running = asyncio.create_task(trial.capture(command, b""))
        with await asyncio.to_thread(accept) as secure:
            await trial.capture(["sh", "-c", "kill -USR2 $(cat pid)"], b"")
            watch = select.poll()
            watch.register(secure, select.POLLRDHUP)
            assert await asyncio.to_thread(watch.poll, 20_000)
            assert not running.done()
        await trial.capture(["sh", "-c", "kill $(cat pid)"], b"")
        await running

    def accept():
        secure = context.wrap_socket(listener.accept()[0], server_side=True)
        assert secure.recv(3) == b"PUT"
        return secure

    with socket.create_server((ALLOWED, 8443)) as listener:
        # With the loopback's large segments, the kernel would take the whole body.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
        listener.settimeout(60)
        trials.live(allowing("allowed.test:8443"), act)


def test_trailers_cannot_restate_a_length_or_a_host():
    endpoint, server = UpstreamHttp2(is_secure=True), H2Connection(H2Configuration(False))
    endpoint.send_head(OutboundRequest(1, "PUT", "/", b"a.test", (), HTTP_2))
    names = b"content-length", b"host", b"no(token", b"sum"
    endpoint.send_end(1, tuple((name, b"1") for name in names))
    *_, trailers, _ = server.receive_data(endpoint.take_output())
    assert trailers.headers == [(b"sum", b"1")]


def test_a_request_that_an_http1_server_could_misread_is_refused(trials, network):
    outcome = trials.this_python(ALLOWING, LYING)
    assert [seen.path for seen in network.allowed_saw] == ["/control"]
    assert len(outcome.events(reason="bad-request")) == 3
