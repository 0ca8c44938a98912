"""A response is whole at its stated length, however its stream ends, and never before."""

import json
import subprocess

import h2.config
import h2.connection
import h2.events
import pytest

from tests.lab.boxes import events, output
from tests.lab.trials import allowing
from tightbox.audits.lab.namespace import ALLOWED, require_lab
from tightbox.audits.lab.tls import server_context
from tightbox.proxy.tls import HTTP2

TASK = allowing("allowed.test:8443", "allowed.test:8444")
URL = "https://allowed.test:8443"
# The path is /STATUS/STATED/SENT/ENDING.
SERVER = """
const [pem, address] = JSON.parse(process.argv[1]);
require("http2").createSecureServer({key: pem, cert: pem}).on("stream", (stream, head) => {
  const [, status, stated, sent, ending] = head[":path"].split("/");
  const length = stated == "none" ? {} : {"content-length": stated};
  const endings = {
    end: () => stream.end(),
    trailers: () => stream.end(),
    never: () => {},
    reset: () => stream.destroy(),
    error: () => stream.destroy(new Error()),
    goaway: () => stream.session.destroy(),
  };
  stream.on("error", () => {}).on("wantTrailers", () => stream.sendTrailers({sum: "1"}));
  stream.respond({":status": status, ...length}, {waitForTrailers: ending == "trailers"});
  if (+sent) stream.write("x".repeat(sent));
  setTimeout(() => stream.destroyed || endings[ending](), 100);
}).on("sessionError", () => {}).listen(8443, address, () => console.log());
"""
# Leaves as soon as it has the stated length, or with "patient" only when the stream ends.
CLIENT = """
const [url, manner, ...paths] = process.argv.slice(1);
Promise.all(paths.map(path => new Promise(done => {
  const session = require("http2").connect(url).on("error", () => {});
  const stream = session.request({":path": path}).on("error", () => {});
  let size = 0, stated;
  const check = () => {
    if (size != stated || manner == "patient") return;
    done(size);
    manner == "reset" ? stream.close(8) : session.destroy();
  };
  stream.on("response", head => (stated = head["content-length"] ?? 0, check()));
  stream.on("data", data => (size += data.length, check()));
  stream.on("close", () => done(stream.rstCode ? "cut" : size));
}))).then(sizes => (console.log(sizes.join(" ")), process.exit()));
"""
WHOLE = [f"/200/9/9/{ending}" for ending in ("end", "trailers", "reset", "error", "goaway")]
CUT = [
    *(f"/200/9/5/{ending}" for ending in ("end", "trailers", "reset", "error", "goaway")),
    *(f"/200/none/5/{ending}" for ending in ("error", "goaway")),
    "/200/9/12/end",
]


@pytest.fixture
def node_server(network):
    require_lab()
    given = json.dumps([network.authority.issue("allowed.test").decode(), ALLOWED])
    server = subprocess.Popen(["node", "-e", SERVER, given], stdout=subprocess.PIPE)
    network.running.enter_context(server)
    network.running.callback(server.kill)
    assert server.stdout.readline()


def fetch(box, manner, *paths):
    return output(box, ["node", "-e", CLIENT, URL, manner, *paths]).split()


def completeness(box):
    paths = {event["seq"]: event["path"] for event in events(box, type="http")}
    return {paths[each["request"]]: each["complete"] for each in events(box, type="response")}


@pytest.mark.usefixtures("node_server")
def test_the_log_the_client_and_the_replay_agree_on_what_was_whole(boxes, tmp_path):
    unended = {"reset": "/200/7/7/never", "close": "/200/70000/70000/never"}
    with boxes.new(TASK, record=tmp_path / "calls.har") as box:
        live = fetch(box, "patient", *WHOLE, *CUT)
        for manner, path in unended.items():
            fetch(box, manner, path)
    assert live == ["9"] * len(WHOLE) + ["cut"] * len(CUT)
    whole = [*WHOLE, *unended.values()]
    assert completeness(box) == dict.fromkeys(whole, True) | dict.fromkeys(CUT, False)
    with boxes.new(TASK, replay=tmp_path / "calls.har") as box:
        replayed = fetch(box, "patient", *WHOLE, *CUT, *unended.values())
    assert replayed == [*live, "7", "70000"]


def test_a_head_is_the_whole_response_only_where_no_body_is_due(boxes, network):
    context = server_context(network.authority.issue("allowed.test"), (HTTP2,))

    def send_heads(connection):
        peer = h2.connection.H2Connection(h2.config.H2Configuration(False, "utf-8"))
        peer.initiate_connection()
        with context.wrap_socket(connection, server_side=True) as secure:
            while data := secure.recv(65536):
                for event in peer.receive_data(data):
                    if isinstance(event, h2.events.RequestReceived):
                        _, status, length, ending = dict(event.headers)[":path"].split("/")
                        head = [(":status", status), ("content-length", length)]
                        peer.send_headers(event.stream_id, head, end_stream=ending == "at-once")
                        if ending == "later":
                            peer.end_stream(event.stream_id)
                secure.sendall(peer.data_to_send())

    network.serve_tcp(ALLOWED, 8444, send_heads)
    url = "https://allowed.test:8444"
    with boxes.new(TASK) as box:
        box.exec(f"curl -sI -m 5 {url}/200/9/never")
        box.exec(f"curl -s -m 5 {url}/304/9/later {url}/200/9/at-once")
        paths = ["/200/0/never", "/204/0/never", "/304/0/never"]
        output(box, ["node", "-e", CLIENT, url, "close", *paths], timeout=30)
    whole = ["/200/9/never", "/304/9/later", *paths]
    assert completeness(box) == dict.fromkeys(whole, True) | {"/200/9/at-once": False}
