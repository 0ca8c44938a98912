"""At a bound on connections or memory a client is slowed, and nobody else notices."""

import asyncio
import json
import resource
import subprocess
import threading
from contextlib import contextmanager

import pytest

from tests.lab.callers import eventually
from tests.lab.memory import growth_of
from tests.lab.parsers import new_proxy
from tests.lab.sizes import long_only, sized
from tests.lab.trials import Trials, allowing
from tightbox.audits.lab.namespace import ALLOWED, require_lab
from tightbox.audits.lab.tls import server_context
from tightbox.proxy.capacity import Buffers, Usage

MIB = 1024 * 1024
ROUNDS = sized(1, 2)
# Answers with the size of the body. At /gather/N it first waits until N requests are open.
SERVER = """
const [pem, address] = JSON.parse(process.argv[1]);
const gathered = [], zeros = Buffer.alloc(2e7);
function serve(request, response) {
  let size = 0;
  request.on("data", data => size += data.length).on("end", () => {
    const [, action, count] = request.url.split("/");
    if (action == "download") return response.end(zeros.subarray(0, count));
    if (action != "gather") return response.end(`${size}`);
    if (gathered.push(response) == count) gathered.splice(0).forEach(each => each.end("0"));
  });
}
const options = {key: pem, cert: pem, keepAliveTimeout: 0, maxSessionMemory: 999};
const servers = {
  8080: require("http").createServer(options, serve),
  8443: require("https").createServer(options, serve),
  8444: require("http2").createSecureServer(options, serve),
};
Promise.all(Object.entries(servers).map(([port, server]) => new Promise(
  listening => server.listen(port, address, 4096, listening)))).then(() => console.log());
"""
# Prints how often each answer came. Connections stay open until the end.
CLIENT = """
const {url, connections, streams, size, rounds = 1, pause = 0} = JSON.parse(process.argv[1]);
const {protocol, origin, pathname} = new URL(url);
const body = size && Buffer.from(JSON.stringify({messages: "a ".repeat(size).slice(0, size - 15)}));
const method = size ? "POST" : "GET", answers = {};
function collect(status, source, done) {
  let text = "", length = 0;
  setTimeout(() => source.on("data", data => (length += data.length) < 99 && (text += data))
    .on("end", () => done(`${status} ${length < 99 ? text : length}`)), pause);
  source.on("error", error => done(error.code));
}
function overHttp1() {
  const http = require(protocol.slice(0, -1)), agent = new http.Agent({keepAlive: true});
  return done => http.request(url, {method, agent}, reply => collect(reply.statusCode, reply, done))
    .on("error", error => done(error.code)).end(body);
}
function overHttp2() {
  const options = {peerMaxConcurrentStreams: 100, maxSessionMemory: 9999};
  const session = require("http2").connect(origin, options).on("error", () => {});
  return done => {
    const length = size ? {"content-length": size} : {};
    const stream = session.request({":method": method, ":path": pathname, ...length});
    stream.on("response", head => collect(head[":status"], stream, done));
    stream.on("error", error => done(error.code)).end(body);
  };
}
(async () => {
  const senders = Array.from({length: connections}, streams ? overHttp2 : overHttp1);
  for (let round = 0; round < rounds; round++) {
    const calls = senders.flatMap(send => Array(streams ?? 1).fill().map(() => new Promise(send)));
    for (const answer of await Promise.all(calls)) answers[answer] = (answers[answer] ?? 0) + 1;
  }
  console.log(JSON.stringify(answers));
  process.exit();
})();
"""
PORTS = "host: allowed.test, ports: [8080, 8443, 8444]"
OPEN = allowing(f"{{{PORTS}}}") + "patterns: {loop: off}\n"
MODEL_API = allowing(f"{{{PORTS}, preset: model-api}}")
PLAIN, HTTP1, HTTP2 = (
    f"{scheme}://allowed.test:{port}"
    for scheme, port in (("http", 8080), ("https", 8443), ("https", 8444))
)


@pytest.fixture(autouse=True)
def _servers(network):
    require_lab()
    given = json.dumps([network.authority.issue("allowed.test").decode(), ALLOWED])
    server = subprocess.Popen(["node", "-e", SERVER, given], stdout=subprocess.PIPE)
    network.running.enter_context(server)
    network.running.callback(server.kill)
    assert server.stdout.readline()


def load(trials, task, url, **terms):
    outcome = trials.run(task, ["node", "-e", CLIENT, json.dumps({"url": url, **terms})])
    assert (outcome.trial.summary["problem"], outcome.stderr) == (None, "")
    assert outcome.alarms + outcome.events(type="tls") + outcome.events(complete=False) == []
    return json.loads(outcome.stdout)


@contextmanager
def neighbour(trials, network):
    """Another trial of the same worker, which must be served throughout."""
    is_over, outcomes = threading.Event(), []
    network.http.routes["/"] = lambda server, _: server.reply(b"stop" * is_over.is_set())
    (folder := trials.folder / "neighbour").mkdir()
    script = (
        """until [ "$said" ]; do said=$(curl -sSf -m 10 allowed.test) || exit; sleep 0.3; done"""
    )
    task = "network: {allow: [allowed.test]}\npatterns: {loop: off}"
    other = Trials(trials.supervisor, folder)
    thread = threading.Thread(target=lambda: outcomes.append(other.shell(task, script)))
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
    assert (outcomes[0].status, outcomes[0].alarms) == (0, []), outcomes[0].stderr


@pytest.mark.heavy
def test_two_thousand_connections_are_open_at_once(trials):
    with growth_of(trials) as growth:
        answers = load(trials, OPEN, f"{PLAIN}/gather/2000", connections=2000, rounds=ROUNDS)
    assert answers == {"200 0": 2000 * ROUNDS}
    assert growth.bytes < 200 * MIB


@pytest.mark.heavy
def test_over_a_thousand_streams_are_open_at_once(trials):
    answers = load(trials, OPEN, f"{HTTP2}/gather/1200", connections=12, streams=100)
    assert answers == {"200 0": 1200}


def test_few_descriptors_slow_a_trial_and_leave_some_for_its_neighbour(trials, network):
    with new_proxy(trials, 1):
        trials.shell(OPEN, "true")
        # Its parser inherits this.
        resource.prlimit(trials.supervisor.broker_pid, resource.RLIMIT_NOFILE, (160, 160))
        with neighbour(trials, network):
            assert load(trials, OPEN, PLAIN, connections=60) == {"200 0": 60}
            assert load(trials, OPEN, HTTP1, connections=1, streams=80) == {"200 0": 80}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("server", "size", "terms"),
    [
        (PLAIN, sized(10_000_000, 20_000_000), {"connections": sized(16, 64)}),
        (HTTP2, 5_000_000, {"connections": 2, "streams": sized(8, 16)}),
    ],
    ids=["http1", "http2"],
)
def test_large_model_calls_take_turns(trials, network, server, size, terms):
    with growth_of(trials) as growth, neighbour(trials, network):
        answers = load(trials, MODEL_API, f"{server}/v1/messages", size=size, **terms)
    assert answers == {f"200 {size}": terms["connections"] * terms.get("streams", 1)}
    assert growth.bytes < 300 * MIB


@long_only
@pytest.mark.parametrize("terms", [{"connections": 150}, {"connections": 6, "streams": 25}])
def test_downloads_that_are_read_late_wait_at_their_server(trials, terms):
    server = HTTP2 if "streams" in terms else HTTP1
    with growth_of(trials) as growth:
        answers = load(trials, OPEN, f"{server}/download/3000000", pause=4000, **terms)
    assert answers == {"200 3000000": 150}
    assert growth.bytes < 300 * MIB


@pytest.mark.heavy
def test_bodies_that_are_left_half_sent_do_not_hold_up_the_rest(trials):
    script = r"""
        import socket
        body = b'{"messages": "%s"}' % (b"a " * 12_000_000)
        head = b"POST /v1/messages HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body)
        calls = [socket.create_connection(("allowed.test", 8080), 60) for _ in range(5)]
        for call in calls:
            call.sendall(head + body[:-1])
        for call in reversed(calls):
            call.sendall(body[-1:])
            print(call.recv(12).decode())
    """
    assert trials.python(MODEL_API, script).stdout == "HTTP/1.1 200\n" * 5


@pytest.mark.parametrize(("hung_servers", "held_back"), [(1, set()), (2, {1})])
def test_a_server_that_reads_nothing_holds_up_only_its_own_bodies(hung_servers, held_back):
    async def check():
        buffers, stuck, bystander = Buffers(), [lambda: None, lambda: None], lambda: None
        for port, connection in enumerate(stuck[:hung_servers]):
            buffers.update(connection, Usage({1: MIB}, 70 * MIB, server=("hung.test", port)))
        buffers.update(bystander, Usage({1: MIB}, server=("allowed.test", 443)))
        assert (buffers.held_back(stuck[0]), buffers.held_back(bystander)) == ({1}, held_back)

    asyncio.run(check())


@long_only
def test_calls_that_are_given_up_make_room_for_the_next(trials, network):
    context = server_context(network.authority.issue("allowed.test"), ("http/1.1",))
    stuck, is_over = [], threading.Event()
    network.running.callback(is_over.set)

    def read_nothing(connection):
        with context.wrap_socket(connection, server_side=True) as secure:
            stuck.append(secure.recv(999))
            if b"retry" in stuck[-1]:
                secure.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nfine")
            is_over.wait()

    network.serve_tcp(ALLOWED, 8445, read_nothing)
    url = "https://allowed.test:8445/v1/messages"
    terms = json.dumps({"url": url, "connections": 1, "streams": 4, "size": 28_000_000})
    start = 'echo $$ > pid; exec node -e "$0" "$1"'
    retry = f"curl -sS -m 60 -H 'X: retry' -d @- {url}"

    async def act(trial):
        first = asyncio.create_task(trial.capture(["sh", "-c", start, CLIENT, terms], b""))
        assert await asyncio.to_thread(eventually, lambda: len(stuck) >= 3, 90)
        await trial.capture(["sh", "-c", "kill $(cat pid)"], b"")
        await first
        body = json.dumps({"messages": "a " * 200_000}).encode()
        assert (await trial.capture(["sh", "-c", retry], body)).stdout == b"fine"

    trials.live(allowing("{host: allowed.test, ports: [8445], preset: model-api}"), act)


@long_only
def test_a_client_that_finishes_nothing_is_cut_at_the_last_bound(trials):
    script = r"""
        import socket
        head = b"POST /v1/messages HTTP/1.1\r\nContent-Length: 30000001\r\n\r\n"
        calls = [socket.create_connection(("allowed.test", 8080), 60) for _ in range(20)]
        try:
            for call in calls:
                call.sendall(head + b" " * 30_000_000)
        except ConnectionError:
            print("cut")
    """
    with growth_of(trials) as growth:
        outcome = trials.python(MODEL_API, script)
    assert outcome.stdout == "cut\n" and outcome.events(reason="over-limit")
    assert growth.bytes < 500 * MIB


def test_one_connection_at_a_time_has_the_wide_window():
    buffers, (first, second) = Buffers(), (lambda: None, lambda: None)
    for connection in (first, second):
        buffers.update(connection, Usage(other=1))
    assert [buffers.claim_wide_window(each) for each in (first, second, first)] == [1, 0, 1]
    buffers.update(first, Usage())
    assert [buffers.claim_wide_window(each) for each in (first, second)] == [0, 1]
