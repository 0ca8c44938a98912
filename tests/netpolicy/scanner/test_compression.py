"""Declared codings, damaged streams, and the limits."""

import bz2
import gzip
import lzma
import random
import subprocess
import sys
import time
import zlib
from pathlib import Path

import brotli
import cramjam
import pytest

from tests.netpolicy.scanner.test_scanner import SCANNER, TOKEN, names
from tests.netpolicy.scanner.wrapping import zstd
from tightbox.netpolicy.mocks.har import decompressed
from tightbox.netpolicy.scanner.scanner import Scanner

MIB = 1 << 20
HARMLESS = b"".join(b"line %d of an ordinary log\n" % number for number in range(300))
LEAKING = HARMLESS + TOKEN.encode() * 3 + HARMLESS
BOMB = zstd.compress(zstd.compress(bytes(16 * MIB)) * 60_000)
CODINGS = [
    ("gzip", gzip.compress),
    ("X-Gzip", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ("br", lambda data: brotli.compress(data, quality=4)),
    ("zstd", zstd.compress),
]
# These have no magic number that is looked for, so they are read only where declared.
ONLY_DECLARED = [
    ("bzip2", bz2.compress),
    ("xz", lzma.compress),
    ("lz4", lambda data: bytes(cramjam.lz4.compress(data))),
    ("snappy", lambda data: bytes(cramjam.snappy.compress_raw(data))),
    ("x-snappy-framed", lambda data: bytes(cramjam.snappy.compress(data))),
]
every_coding = pytest.mark.parametrize(("coding", "compress"), CODINGS)


def sent(data, codings=(), size=100):
    stream = SCANNER.stream(codings)
    released = b"".join(stream.feed(data[n : n + size]) for n in range(0, len(data), size))
    return released + stream.finish(), stream


@pytest.mark.parametrize(("coding", "compress"), CODINGS + ONLY_DECLARED)
@pytest.mark.parametrize("size", [1, 10_000])
def test_declared_coding_is_read(coding, compress, size):
    data = compress(HARMLESS)
    released, stream = sent(data, ["identity", coding], size)
    assert (released, stream.findings, stream.unreadable) == (data, [], None)
    assert names(sent(compress(LEAKING), [coding], size)[1].findings) == ["github"]


@pytest.mark.parametrize(("coding", "compress"), ONLY_DECLARED)
def test_a_declared_coding_gives_what_its_library_took(coding, compress):
    data = HARMLESS * 9 + random.Random(0).randbytes(70_000) + bytes(200_000) + HARMLESS
    assert decompressed(compress(data), [coding], MIB) == data
    assert sent(compress(HARMLESS)[:-3], [coding])[1].unreadable


@pytest.mark.parametrize("label", ["utf-8", "UTF8", "none", "binary", "application/json", '""'])
def test_a_label_that_is_no_coding_is_passed_over(label):
    assert sent(HARMLESS, [label])[0] == HARMLESS
    assert names(sent(gzip.compress(LEAKING), [label])[1].findings) == ["github"]


def aws_chunks(data, size, trailer=b"x-amz-checksum-crc32:AAAAAA==\r\n"):
    parts = [data[n : n + size] for n in range(0, len(data), size)]
    head = b"%x;chunk-signature=" + b"5e" * 32 + b"\r\n"
    framed = b"".join(head % len(part) + part + b"\r\n" for part in parts)
    return framed + head % 0 + trailer + b"\r\n"


@pytest.mark.parametrize(
    ("codings", "compress"),
    [
        (["aws-chunked"], bytes),
        (["aws-chunked"], gzip.compress),
        (["gzip", "aws-chunked"], gzip.compress),
        (["aws-chunked", "br"], brotli.compress),
    ],
)
@pytest.mark.parametrize("size", [7, 8192])
def test_aws_chunks_are_joined(codings, compress, size):
    data = aws_chunks(compress(HARMLESS[:999]), size)
    released, stream = sent(data, codings, 61)
    assert (released, stream.gap) == (data, None)
    leaking = aws_chunks(compress(b"some text " + TOKEN.encode()), size)
    assert names(sent(leaking, codings, 61)[1].findings) == ["github"]


def test_aws_framing_is_scanned_and_must_be_sound():
    in_trailer = aws_chunks(b"text", 9, b"x-note:" + TOKEN.encode())
    assert names(sent(in_trailer, ["aws-chunked"])[1].findings) == ["github"]
    for broken in (b"3\r\nlonger\r\n", b"+3\r\n", b"0" * 5000):
        assert sent(broken, ["aws-chunked"])[1].unreadable == "corrupt aws-chunked"


@pytest.mark.parametrize("label", ["gzip", "compress"])
def test_a_stored_object_may_have_any_label_but_not_in_silence(label):
    data = aws_chunks(HARMLESS, 500)
    released, stream = sent(data, [label, "aws-chunked"])
    assert (released, bool(stream.gap)) == (data, True)
    assert names(sent(aws_chunks(LEAKING, 500), [label, "aws-chunked"])[1].findings) == ["github"]


def test_declared_codings_are_undone_last_first_and_add_no_depth():
    inner = zlib.compress(gzip.compress(zlib.compress(LEAKING)))
    _, stream = sent(brotli.compress(gzip.compress(inner)), ["gzip", "br"])
    assert (names(stream.findings), stream.unreadable) == (["github"], None)


@every_coding
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-3], lambda data: data + b"more bytes", lambda _: b"\xff" * 300]
)
def test_damage_is_unreadable_only_under_a_declared_coding(coding, compress, damage):
    data = damage(compress(HARMLESS))
    released, stream = sent(data, [coding])
    assert stream.unreadable
    assert len(released) < len(data)
    assert sent(data)[0] == data


@pytest.mark.parametrize("codings", [["compress"], ["gzip"] * 4])
def test_unknown_codings_release_nothing_but_plain_leaks_are_still_found(codings):
    released, stream = sent(LEAKING, codings)
    assert (released, names(stream.findings)) == (b"", ["github"])
    assert stream.unreadable


def test_without_credentials_no_coding_is_unreadable():
    stream = Scanner(()).stream(["compress"])
    assert (stream.feed(b"abc"), stream.flush(), stream.unreadable) == (b"abc", b"", None)


@pytest.mark.parametrize(
    "compress",
    [
        gzip.compress,
        zlib.compress,
        lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
    ],
)
def test_wrong_checksum_hides_nothing(compress):
    data = compress(LEAKING)[:-4] + b"\xff" * 4
    assert names(SCANNER.scan(data)) == ["github"]


def test_bytes_after_a_brotli_stream_hide_nothing():
    assert names(SCANNER.scan(brotli.compress(LEAKING) + b"and more")) == ["github"]


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_members_are_joined(compress):
    data = b"".join(compress(TOKEN[n : n + 5].encode()) for n in range(0, len(TOKEN), 5))
    assert names(sent(data, size=7)[1].findings) == ["github"]


def test_unfinished_zstd_block_is_held_through_a_flush():
    data, stream = zstd.compress(HARMLESS), SCANNER.stream()
    assert stream.feed(data[:-1]) + stream.flush() == b""
    assert stream.feed(data[-1:]) + stream.flush() == data


@pytest.mark.parametrize("codings", [[], ["zstd"]])
@pytest.mark.parametrize("padding", [b"\0", b"%41\\u0041", b"QUJD", b"a ", b"x\x9c\x03\0"])
def test_padding_hides_nothing_and_costs_bounded_time(codings, padding):
    packer, block = zstd.ZstdCompressor(), padding * (MIB // len(padding))
    bomb = b"".join(packer.compress(block) for _ in range(100))
    bomb += packer.compress(TOKEN.encode()) + packer.flush()
    started = time.process_time()
    released, stream = sent(bomb, codings, 32 * 1024)
    assert released == b""
    assert names(stream.findings) == ["github"] or stream.unreadable == "expands too fast to scan"
    assert time.process_time() - started < 3


def test_a_bomb_is_refused_in_bounded_time():
    started = time.process_time()
    released, stream = sent(BOMB, size=32 * 1024)
    assert (released, stream.unreadable) == (b"", "expands too fast to scan")
    assert time.process_time() - started < 3


def test_padding_sent_slowly_is_refused_too():
    _, stream = sent(zstd.compress(zstd.compress(bytes(16 * MIB)) * 4) * 200, size=50)
    assert stream.unreadable == "expands too far to scan"


def test_decoys_cannot_crowd_out_a_stream():
    endless_name = b"\x1f\x8b\x08\x08aaaaaa"
    assert sent(endless_name * 300)[1].unreadable == "too many compressed streams at once"


def test_large_gzipped_log_is_within_the_limits():
    data = gzip.compress(HARMLESS * 1000)
    assert sent(data, size=32 * 1024)[0] == data


def test_false_alarm_benchmark_counts_what_it_read(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(HARMLESS))
    (tmp_path / "noise").write_bytes(random.Random(0).randbytes(MIB))
    script = Path(__file__).parents[3] / "benchmarks" / "false_alarms.py"
    report = subprocess.check_output([sys.executable, script, tmp_path], text=True)
    assert report.startswith("2 files (1 archives), 1 MiB\n0 false alarms, 0 unreadable\n")
