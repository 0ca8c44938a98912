"""HAR files of other programs, and what tightbox leaves out of its own."""

import gzip
import hashlib
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from mitmproxy import http, io
from mitmproxy.test import tflow

from tightbox.netpolicy.mocks.har import MAX_BODY, BadHar, read_har
from tightbox.netpolicy.mocks.replay import Recording
from tightbox.netpolicy.mocks.secret_fields import blank_body
from tightbox.netpolicy.urls import request_for
from tightbox.proxy.mocks.har_export import HarWriter, Scrubber
from tightbox.proxy.mocks.record import RecordedExchange

SITE = "https://shop.test"


def entry(url, status=200, headers=(), method="GET", post=None, **content):
    listed = [{"name": name, "value": value} for name, value in headers]
    request = {"method": method, "url": url, "headers": [{"name": ":authority", "value": "x"}]}
    return {
        "request": request | ({"postData": post} if post else {}),
        "response": {"status": status, "headers": listed, "content": content},
    }


def har(*entries, encoding="utf-8-sig"):
    return json.dumps({"log": {"entries": entries}}, ensure_ascii=False).encode(encoding)


def answer(data, url, method="GET", body=None, headers=(), **options):
    recording = Recording(
        Path(), hashlib.sha256(data).hexdigest(), lambda: read_har(data), **options
    )
    request = replace(request_for(method, url), has_body=bool(body), body=body, headers=headers)
    found = recording.find(request)
    if isinstance(found, str):
        return found
    reply = recording.exchange(found).reply
    return replace(reply, body=bytes(reply.body))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_browsers_file_loads(encoding):
    stale = [(":status", "200"), ("Content-Encoding", "br"), ("Content-Length", "3")]
    data = har(
        entry("data:image/png;base64,AAAA", text="x"),
        entry("chrome-extension://abc/x.js", text="x"),
        entry("wss://shop.test/live", 101),
        entry(f"{SITE}/blocked", 0),
        entry(f"{SITE}/é#top", headers=[*stale, ("Set-Cookie", "a=1; Path=/\nb=2")], text="café"),
        entry(f"{SITE}/logo", text="AP8=", encoding="base64", mimeType="image/png"),
        entry(f"{SITE}/video", size=9000),
        entry(f"{SITE}/cached", 304, text="kept"),
        entry(f"{SITE}/unchanged", 304),
        encoding=encoding,
    )
    assert len(read_har(data)) == 5
    page = answer(data, f"{SITE}/%C3%A9")
    assert page.body.decode() == "café"
    assert page.headers == (("Set-Cookie", "a=[redacted]; Path=/"), ("Set-Cookie", "b=[redacted]"))
    assert answer(data, f"{SITE}/logo").body == b"\0\xff"
    assert "without the response's body" in answer(data, f"{SITE}/video")
    assert answer(data, f"{SITE}/cached").status == 200
    assert "not modified" in answer(data, f"{SITE}/unchanged")
    assert answer(data, f"{SITE}/unchanged", headers=((b"If-None-Match", b"1"),)).status == 304


@pytest.mark.parametrize(
    ("kind", "text", "sent"),
    [
        ("text/plain", "Ã©", "é".encode()),
        ("text/plain", "é", "é".encode()),
        ("text/plain; charset=iso-8859-1", "é€", b"\xe9\x80"),
        ("application/json", "{}", b"\xef\xbb\xbf{}"),
    ],
)
def test_chromiums_text_is_turned_back_into_the_bytes_that_were_sent(kind, text, sent):
    headers, post = [("Content-Type", kind)], {"mimeType": "", "text": "\0ÿÈ"}
    one = entry(SITE, 200, headers, "POST", post, text=text, size=len(sent))
    one["request"]["headers"] = [{"name": "Content-Length", "value": "3"}]
    data = json.dumps({"log": {"creator": {"name": "WebInspector"}, "entries": [one]}}).encode()
    assert answer(data, SITE, "POST", b"\0\xff\xc8").body == sent


GZIP, LENGTH = ("Content-Encoding", "gzip"), "Content-Length"


@pytest.mark.parametrize(
    ("content", "headers", "response", "body"),
    [
        ({}, [], {}, None),
        ({"mimeType": "text/html", "text": None}, [], {"bodySize": 0}, None),
        ({"size": -1, "mimeType": "x-unknown"}, [], {"bodySize": -1}, None),
        ({"size": -1, "_file": "a1.html"}, [], {}, None),
        ({"size": 12, "_sha1": "a1.html"}, [], {}, None),
        ({"size": 0}, [(LENGTH, "12")], {}, None),
        ({"size": 0, "text": ""}, [(LENGTH, "900"), GZIP], {}, None),
        ({"size": 0, "comment": "Response bodies are not included."}, [], {}, None),
        ({"size": 0}, [], {"_error": "net::ERR_ABORTED"}, None),
        ({"size": 4, "text": "half"}, [(LENGTH, "8")], {}, None),
        ({"size": 8, "text": "half"}, [GZIP], {}, None),
        ({"size": 4, "text": "half"}, [], {"_failureText": "net::ERR_CONNECTION_RESET"}, None),
        ({"size": 0}, [], {"bodySize": -1, "_error": None}, b""),
        ({"size": -1, "text": ""}, [], {}, b""),
        ({}, [(LENGTH, "0")], {}, b""),
        ({}, [], {"status": 204}, b""),
        ({"size": 0, "text": ""}, [(LENGTH, "20"), GZIP], {"bodySize": 20}, b""),
        ({"size": 3, "text": "all"}, [(LENGTH, "23"), GZIP], {}, b"all"),
        ({"text": "all"}, [(LENGTH, "3")], {"_error": "net::ERR_ABORTED"}, b"all"),
    ],
)
def test_a_body_that_the_file_does_not_wholly_hold_is_a_miss(content, headers, response, body):
    one = entry(SITE, headers=headers, **content)
    one["response"] |= response
    found = answer(har(one), SITE)
    assert "without the response's body" in found if body is None else found.body == body


LATIN = "text/plain; charset=iso-8859-1"


# As Playwright 1.48 and mitmproxy 12 wrote them.
@pytest.mark.parametrize(
    ("creator", "content", "stated", "on_the_wire", "body"),
    [
        ("Playwright", {"size": 0, "text": ""}, None, 5, b""),
        ("Playwright", {"size": 5, "text": "café", "mimeType": LATIN}, None, 14, b"caf\xe9"),
        ("Playwright", {"size": 2, "text": "{}"}, "5", 5, b"\xef\xbb\xbf{}"),
        ("Playwright", {"size": 4, "text": "Ã©"}, "2", 2, "é".encode()),
        ("mitmproxy", {"size": 0, "text": "", "mimeType": "text/event-stream"}, None, 0, None),
        ("mitmproxy", {"size": 0, "text": "", "mimeType": "text/plain"}, "0", 0, b""),
        ("mitmproxy", {"size": 0, "text": "", "mimeType": ""}, None, 0, b""),
    ],
)
def test_each_programs_sizes_are_read_its_own_way(creator, content, stated, on_the_wire, body):
    one = entry(SITE, headers=[(LENGTH, stated)] * bool(stated), **content)
    one["response"]["bodySize"] = on_the_wire
    data = json.dumps({"log": {"creator": {"name": creator}, "entries": [one]}}).encode()
    found = answer(data, SITE)
    assert "without the response's body" in found if body is None else found.body == body


def test_an_entry_that_is_marked_as_cut_and_gives_no_sizes_stays_cut():
    assert read_har(har(entry(SITE, text="half") | {"_cutOff": True}))[0].is_cut_off


def test_compressed_bytes_replay_only_to_a_like_client_and_while_the_text_is_unedited():
    packed = bytearray(gzip.compress(b"first"))
    exchange = RecordedExchange("GET", f"{SITE}/", status=200, received=packed, is_complete=True)
    exchange.received_size, exchange.response_headers = len(packed), [GZIP]
    data = HarWriter(Scrubber((), ())).write([exchange])
    request = request_for("GET", SITE)
    other = replace(request, headers=((b"Accept-Encoding", b"identity"),))
    assert [read_har(data)[0].reply_to(each).body for each in (request, other)] == [
        packed,
        b"first",
    ]
    assert read_har(data.replace(b"first", b"new"))[0].reply_to(request).body == b"new"
    exchange.is_complete = False
    assert b"_compressed" not in HarWriter(Scrubber((), ())).write([exchange])


def test_an_entry_whose_host_was_redacted_does_not_spoil_the_file():
    assert len(read_har(har(entry("https://[redacted].test/"), entry(SITE)))) == 1


def test_a_file_in_a_legacy_encoding_is_refused():
    with pytest.raises(BadHar, match="not in UTF-8"):
        read_har(har(entry(SITE, text="café"), encoding="cp1252"))


def test_a_file_saved_by_mitmdump_loads(tmp_path):
    bodies = {"text": "café\n".encode(), "binary": bytes(range(256))}
    with open(tmp_path / "flows", "wb") as file:
        for name, body in bodies.items():
            flow = tflow.tflow()
            flow.request = http.Request.make("POST", f"{SITE}/{name}?a=1", b'{"a": 1}')
            kind = "text/plain; charset=utf-8" if name == "text" else "application/octet-stream"
            flow.response = http.Response.make(200, body, {"content-type": kind})
            flow.response.encode("gzip")
            io.FlowWriter(file).add(flow)
    mitmdump = Path(sys.executable).with_name("mitmdump")
    options = ["--no-server", "-r", "flows", "--set", "hardump=saved.har", "--set", "confdir=."]
    subprocess.run([mitmdump, "-q", *options], cwd=tmp_path, check=True, timeout=120)
    data = (tmp_path / "saved.har").read_bytes()
    for name, body in bodies.items():
        reply = answer(data, f"{SITE}/{name}?a=1", "POST", b'{"a":1}')
        assert (reply.body, [name for name, _ in reply.headers]) == (body, ["content-type"])


def test_what_counts_in_a_match():
    post = {"mimeType": "application/json", "text": '{"a": "key [redacted].", "b": 2}'}
    data = har(entry(f"{SITE}/q?x=1&y=a%20b&token=old", method="POST", post=post, size=0))

    def hits(query, body, **options):
        return not isinstance(answer(data, f"{SITE}/q?{query}", "POST", body, **options), str)

    query, body = "y=a+b&token=new&x=1", b'{"b":2,"a":"key fresh."}'
    assert hits(query, body)
    assert hits(query, gzip.compress(body), headers=((b"Content-Encoding", b"gzip"),))
    assert not hits(query, b'{"a": "key fresh", "aa": ".", "b": 2}')
    assert not hits(query, b"{}") and hits(query, b"{}", ignore_body=True)
    assert not hits(f"{query}&t=5", body) and hits(f"{query}&t=5", body, ignore_query=("t",))


@pytest.mark.parametrize(
    "bad", [None, {}, {"request": {"url": 1}}, entry(SITE, text="!", encoding="base64")]
)
def test_a_malformed_entry_is_named(bad):
    with pytest.raises(BadHar, match=r"log.entries\[1\]"):
        read_har(har(entry(SITE), bad))


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("application/json", '{"auth-token": "^3.0.1", "key": "PROJ-1234", "next_token": "abc"}'),
        ("text/html", '<a href="/a.whl?v=1#sha256=0123456789abcdef">'),
        ("text/x-python", 'password = "hunter2"'),
    ],
)
def test_what_only_resembles_a_secret_stays(kind, text):
    assert blank_body(text, kind) == text


def test_a_body_past_the_bound_is_left_out_and_misses():
    bomb = bytearray(gzip.compress(bytes(MAX_BODY + 1), 1))
    recorded = RecordedExchange(
        "GET", f"{SITE}/", status=200, received=bomb, received_size=len(bomb)
    )
    recorded.response_headers = [["Content-Encoding", "gzip"]]
    writer = HarWriter(Scrubber((), ()))
    data = writer.write([recorded])
    assert (writer.bodies_left_out, len(data) < 2000) == (1, True)
    assert "without the response's body" in answer(data, SITE)
