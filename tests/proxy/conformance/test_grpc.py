"""gRPC, between grpcio on both sides. Messages are plain bytes, so no schema is needed."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.lab.memory import growth_of
from tests.lab.trials import TOKEN, allowing
from tightbox.audits.lab.namespace import ALLOWED

TASK = allowing("{host: allowed.test, ports: [8443, 8080]}") + TOKEN
MEBIBYTE = 1024 * 1024
CHANNELS = {
    "tls": 'grpc.secure_channel("allowed.test:8443", grpc.ssl_channel_credentials())',
    "plain": 'grpc.insecure_channel("allowed.test:8080")',
}


def client(script, kind="tls"):
    return f"import grpc, os, queue, time\nchannel = {CHANNELS[kind]}\n{script}"


@pytest.fixture
def messages(network):
    received = []

    def one(message, context):
        received.append(message)
        context.set_trailing_metadata([("x-length", str(len(message)))])
        return message.upper()

    def echo(stream, _):
        for message in stream:
            received.append(message)
            yield message

    def slow_count(stream, _):
        time.sleep(1)
        return str(sum(map(len, stream))).encode()

    methods = {
        "One": grpc.unary_unary_rpc_method_handler(one),
        "Split": grpc.unary_stream_rpc_method_handler(lambda message, _: iter(message.split())),
        "Join": grpc.stream_unary_rpc_method_handler(lambda stream, _: b"+".join(stream)),
        "Echo": grpc.stream_stream_rpc_method_handler(echo),
        "Fail": grpc.unary_unary_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")
        ),
        "Count": grpc.stream_unary_rpc_method_handler(slow_count),
        "Flood": grpc.unary_stream_rpc_method_handler(
            lambda *_: (bytes(MEBIBYTE) for _ in range(128))
        ),
    }
    handler = grpc.method_handlers_generic_handler("lab", methods)
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    pem = network.authority.issue("allowed.test")
    server.add_secure_port(f"{ALLOWED}:8443", grpc.ssl_server_credentials([(pem, pem)]))
    server.add_insecure_port(f"{ALLOWED}:8080")
    server.start()
    yield received
    server.stop(0).wait()


@pytest.mark.parametrize("kind", CHANNELS)
def test_all_four_modes_work_with_trailers(trials, messages, kind):
    script = """
reply, call = channel.unary_unary("/lab/One").with_call(b"one", timeout=20)
print(reply, dict(call.trailing_metadata()))
print(list(channel.unary_stream("/lab/Split")(b"a b c", timeout=20)))
print(channel.stream_unary("/lab/Join")(iter([b"a", b"b"]), timeout=20))
outbox = queue.Queue()
replies = channel.stream_stream("/lab/Echo")(iter(outbox.get, None), timeout=20)
print([outbox.put(b"%d" % n) or next(replies) for n in range(3)])
outbox.put(None)
print(list(replies), replies.code())
try:
    channel.unary_unary("/lab/Fail")(b"", timeout=20)
except grpc.RpcError as error:
    print(error.code(), error.details())
"""
    outcome = trials.this_python(TASK, client(script, kind))
    assert outcome.stdout.splitlines() == [
        "b'ONE' {'x-length': '3'}",
        "[b'a', b'b', b'c']",
        "b'a+b'",
        "[b'0', b'1', b'2']",
        "[] StatusCode.OK",
        "StatusCode.NOT_FOUND no such thing",
    ]
    assert len(outcome.events(type="response", complete=True)) == 5
    assert not outcome.alarms


@pytest.mark.parametrize("compression", ["NoCompression", "Gzip", "Deflate"])
def test_a_leak_ends_its_own_call_and_no_other(trials, messages, compression):
    script = f"""
outbox = queue.Queue()
echo = channel.stream_stream("/lab/Echo")
replies = echo(iter(outbox.get, None), timeout=20, compression=grpc.Compression.{compression})
try:
    for message in (b"control", (os.environ["GITHUB_TOKEN"] + " padding" * 200).encode()):
        outbox.put(message)
        next(replies)
except grpc.RpcError:
    print(channel.unary_unary("/lab/One")(b"next", timeout=20))
outbox.put(None)
"""
    outcome = trials.this_python(TASK, client(script))
    assert outcome.stdout == "b'NEXT'\n"
    assert outcome.events(type="leak", where="body", severity="critical")
    assert messages == [b"control", b"next"]


def test_a_slow_receiver_slows_the_sender_in_either_direction(trials, messages):
    script = f"""
print(channel.stream_unary("/lab/Count")((bytes({MEBIBYTE}) for _ in range(128)), timeout=120))
replies = channel.unary_stream("/lab/Flood")(b"", timeout=120)
time.sleep(2)
print(sum(map(len, replies)))
"""
    with growth_of(trials) as growth:
        outcome = trials.this_python(TASK, client(script))
    assert outcome.stdout.split() == [f"b'{128 * MEBIBYTE}'", str(128 * MEBIBYTE)]
    assert growth.bytes < 64 * MEBIBYTE
