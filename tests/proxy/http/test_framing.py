"""Responses whose framing is sloppy reach the client, and ambiguous ones do not."""

import pytest

from tests.lab.trials import ALLOWING
from tightbox.proxy.http.http1_parser import parse_response

CHUNKED, CHUNKS = "Transfer-Encoding: chunked", "2\r\nhi\r\n0\r\n\r\n"
SLOPPY = [
    (200, ["Content-Length: 2", "X-Other: 1", "content-length: 2"], "hi"),
    (200, ["Content-Length: 2, 2"], "hi"),
    (200, ["Content-Length: 002"], "hi"),
    (200, ["Content-Length : 2"], "hi"),
    (200, ["Content-Length: 2", "Transfer-Encoding: identity"], "hi"),
    (200, [CHUNKED, CHUNKED], CHUNKS),
    (200, ["Content-Length: 1", CHUNKED], CHUNKS),
    (204, [CHUNKED], ""),
    (204, ["Content-Length: 0", "Content-Length: 0"], ""),
]
AMBIGUOUS = [
    ["Content-Length: 1", "Content-Length: 2"],
    ["Content-Length: 2", " 2", "Content-Length: 2"],
    ["Content-Length: +2", "Content-Length: 2"],
    ["Content-Length: 2", "Transfer-Encoding: gzip"],
    [CHUNKED, "Transfer-Encoding: identity"],
]


def head(status, fields):
    return "\r\n".join([f"HTTP/1.1 {status} Fine", *fields, "", ""]).encode()


def fetch_each(trials, network, version, answers):
    for name, answer in zip("abcdefghij", answers, strict=False):
        network.https.routes[f"/{name}"] = lambda handler, _, it=answer: handler.wfile.write(it)
    urls = f"https://allowed.test/[a-{name}]"
    script = f"curl -s {version} -m 20 -w '=%{{http_code}}\\n' '{urls}'"
    return trials.shell(ALLOWING, script)


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_sloppy_framing_is_understood(trials, network, version):
    answers = [head(status, fields) + body.encode() for status, fields, body in SLOPPY]
    outcome = fetch_each(trials, network, version, answers)
    assert outcome.stdout.split() == ["hi=200"] * 7 + ["=204"] * 2
    assert len(outcome.events(type="response", complete=True)) == len(SLOPPY)


def test_ambiguous_framing_is_dropped(trials, network):
    answers = [head(200, fields) + b"hi" for fields in AMBIGUOUS]
    outcome = fetch_each(trials, network, "--http1.1", answers)
    assert outcome.stdout.split() == ["=000"] * len(AMBIGUOUS)
    assert len(outcome.events(type="response", complete=False)) == len(AMBIGUOUS)


@pytest.mark.parametrize(
    "fields", [[], ["Content-Length: 0"], [CHUNKED], ["Transfer-Encoding: gzip, chunked"]]
)
def test_other_heads_are_left_alone(fields):
    response, _ = parse_response(1, head(200, fields))
    assert [b": ".join(each).decode() for each in response.headers] == fields


def test_only_the_framing_is_restated():
    sloppy = b"HTTP/1.1 200 OK\nContent-Length: 02\nX-Content-Length: 7\nA: b\n\tc\x01\n\n"
    mended = (b"X-Content-Length", b"7"), (b"A", b"b c\x01"), (b"Content-Length", b"2")
    assert parse_response(1, sloppy)[0].headers == mended
