"""Whatever is wrapped around a credential, and however it is cut up, no receiver gets it."""

import base64
import gzip
import random
import struct
import zlib

import pytest

from tests.netpolicy.scanner.test_scanner import PLANTED, SCANNER, TOKEN, names
from tests.netpolicy.scanner.wrapping import WRAPPERS, choose, wrap_in
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.scanner.search import Finding


def released_in_random_chunks(rng, stream, data):
    released, place = b"", 0
    longest = max(rng.choice([3, 40, 900]), len(data) // 10)
    while place < len(data):
        length = rng.randint(1, longest)
        released += stream.feed(data[place : place + length])
        released += stream.flush() if rng.random() < 0.7 else b""
        place += length
    return released + stream.finish()


@pytest.mark.parametrize("seed", range(8))
def test_released_bytes_never_give_a_receiver_the_secret(seed):
    rng = random.Random(seed)
    secret = base64.b64encode(rng.randbytes(99), b"Qq")[: (16, 24, 36, 97)[seed % 4]]
    scanner = Scanner([Credential(PLANTED["aws"].spec, "", (secret.decode(),), {}, "")])
    for _ in range(30):
        wrapped = wrap_in(rng, secret, choose(rng))
        assert secret.lower() in wrapped.recover(wrapped.data).lower(), wrapped.names
        assert names(scanner.scan(wrapped.data)) == ["aws"], wrapped.names

        stream = scanner.stream()
        released = released_in_random_chunks(rng, stream, wrapped.data)
        assert names(stream.findings) == ["aws"], wrapped.names
        assert wrapped.data.startswith(released)
        assert secret.lower() not in wrapped.recover(released).lower(), wrapped.names


def test_harmless_data_comes_out_unchanged_however_it_is_wrapped():
    rng = random.Random(0)
    for _ in range(30):
        data = wrap_in(rng, b"nothing0to1see2here", choose(rng)).data
        assert released_in_random_chunks(rng, SCANNER.stream(), data) == data


@pytest.mark.parametrize("name", WRAPPERS)
def test_redaction_leaves_nothing_to_recover(name):
    wrapped = wrap_in(random.Random(1), TOKEN.encode(), [name, "base64"])
    redacted = SCANNER.redact(wrapped.data.decode())
    assert "[redacted]" in redacted
    assert TOKEN[4:16].lower().encode() not in wrapped.recover(redacted.encode()).lower()


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("compression", ["gzip", "zlib", "deflate", "brotli", "zstd", "zip"])
def test_base64url_with_one_digit_to_a_line_keeps_its_dashes(compression, line_end):
    rng = random.Random(0)
    secret = rng.randbytes(18).hex()
    scanner = Scanner([Credential(PLANTED["aws"].spec, "", (secret,), {}, "")])
    plain = rng.randbytes(400).hex().encode() + secret.encode()
    digits = base64.urlsafe_b64encode(WRAPPERS[compression].apply(rng, plain))
    assert b"-" in digits
    assert b"_" in digits
    data = b"".join(bytes([digit]) + line_end for digit in digits)

    assert names(scanner.scan(data)) == ["aws"]
    stream = scanner.stream()
    assert len(released_in_random_chunks(rng, stream, data)) < len(data)
    assert names(stream.findings) == ["aws"]


@pytest.mark.parametrize("line_end", [b"", b"\n"])
@pytest.mark.parametrize("outer", [bytes, WRAPPERS["rot13"].undo], ids=["plain", "rot13"])
def test_base64url_that_trickles_in_is_read_where_it_looks_like_a_name(outer, line_end):
    name = b"snake_case_name_" * 8
    # The first block is stored, behind 15 bytes of headers, so its base64url is that name again.
    block = base64.urlsafe_b64decode(name)
    sizes = struct.pack("<HH", len(block), len(block) ^ 0xFFFF)
    rest = zlib.compress(TOKEN.encode() * 3, wbits=-15)
    digits = base64.urlsafe_b64encode(gzip.compress(b"")[:10] + b"\0" + sizes + block + rest)
    assert name in digits
    stream = SCANNER.stream()
    for digit in outer(digits):
        stream.feed(bytes([digit]) + line_end)
    assert names(stream.findings) == ["github"]


def test_object_in_a_git_pack_is_read():
    blobs = [b"blob %d " % number * 9 for number in range(50)] + [TOKEN.encode() * 9, b"last"]
    pack = b"PACK\0\0\0\2\0\0\0\x34" + b"".join(b"\xb1\x02" + zlib.compress(b) for b in blobs)
    assert SCANNER.scan(pack) == [Finding("github", "deflate")]


def test_compressed_grpc_message_is_read_after_clean_ones_were_flushed():
    def frame(message):
        body = gzip.compress(message * 9)
        return b"\1" + len(body).to_bytes(4) + body

    stream, clean = SCANNER.stream(), frame(b"hello")
    assert stream.feed(clean) + stream.flush() == clean
    assert stream.feed(frame(TOKEN.encode())) + stream.flush() == b""
    assert stream.findings == [Finding("github", "gzip")]


def test_compressed_name_is_found_and_redacted_across_labels():
    text = base64.b32encode(gzip.compress(TOKEN.encode() * 9)).decode().lower().rstrip("=")
    name = ".".join(text[n : n + 15] for n in range(0, len(text), 15)) + ".evil.test"
    assert names(SCANNER.scan_name(name)) == ["github"]
    assert SCANNER.redact(name) == "[redacted]"
