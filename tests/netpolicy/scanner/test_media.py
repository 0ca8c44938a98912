"""Honest files that expand a lot pass, and a credential in one is still found."""

import base64
import gzip
import io
import json
import random
import struct
import zipfile
import zlib
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.netpolicy.scanner.test_compression import MIB, sent
from tests.netpolicy.scanner.test_scanner import SCANNER, TOKEN, names
from tests.netpolicy.scanner.wrapping import zstd
from tightbox.netpolicy.scanner.bounds import Budget
from tightbox.netpolicy.scanner.repeats import RepeatFinder

SECRET = TOKEN.encode()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(rows, *extra, size=MIB, animated=False):
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    kind, number = (b"fdAT", bytes(4)) if animated else (b"IDAT", b"")
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", len(rows[0]) // 3, len(rows), 8, 2, 0, 0, 0))
    parts = (chunk(kind, number + pixels[n : n + size]) for n in range(0, len(pixels), size))
    return b"".join([b"\x89PNG\r\n\x1a\n", head, *extra, *parts, chunk(b"IEND", b"")])


@cache
def screenshot(colour=b"\xf0\xf0\xf0", width=1920, height=1080):
    return png([colour * width] * height)


def conversation(*images):
    parts = [{"type": "image", "data": base64.b64encode(each).decode()} for each in images]
    return json.dumps({"model": "m", "messages": [{"role": "user", "content": parts}]}).encode()


def zipped(*members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number, member in enumerate(members):
            archive.writestr(f"media/{number}", member)
    return data.getvalue()


HONEST = {
    "ten screenshots": lambda: conversation(*[screenshot()] * 10),
    "a colour that reads as text": lambda: conversation(screenshot(b"Aa0")),
    "colours that read as zlib": lambda: conversation(
        *(screenshot(b"x\x9c" + bytes([last]), height=100) for last in (0, 3, 75, 200, 255))
    ),
    "many small icons": lambda: screenshot(width=8, height=8) * 1000,
    "a gradient": lambda: png([bytes([y % 256]) * 5760 for y in range(540)]),
    "a document with images": lambda: zipped(*[screenshot()] * 10),
    "a strip for each row, as in TIFF": lambda: zlib.compress(b"FAF" * 1920) * 300,
    "a sparse file": lambda: zstd.compress(bytes(16 * MIB)) * 16,
    "a log": lambda: gzip.compress(
        b"".join(b"%d GET /AbCdEfGh12345678XyZabcdef%%20x\n" % (n // 9) for n in range(40_000))
    ),
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_data_passes_however_far_it_expands(name):
    data = HONEST[name]()
    released, stream = sent(data, size=64 * 1024)
    assert (stream.unreadable, stream.findings, released == data) == (None, [], True)


@pytest.mark.heavy
def test_a_hundred_4k_screenshots_pass():
    data = conversation(*[screenshot(b"\x28\x2c\x34", 3840, 2160)] * 100)
    assert sent(data, size=64 * 1024)[0] == data


BLANK = [b"\xff" * 3000] * 200
NOISE = [random.Random(row).randbytes(3000) for row in range(9)]
NESTED = gzip.compress(NOISE[0] + SECRET * 2)
HIDING = {
    "a text chunk": lambda: png(BLANK, chunk(b"tEXt", b"Comment\0" + SECRET)),
    "a compressed one": lambda: png(BLANK, chunk(b"zTXt", b"C\0\0" + zlib.compress(SECRET * 2))),
    "pixels": lambda: png([*BLANK, SECRET, *BLANK]),
    "a column": lambda: png([bytes([letter]) + BLANK[0] for letter in SECRET]),
    "a later chunk": lambda: png([*NOISE, *BLANK, SECRET], size=50),
    "a later frame": lambda: png([*NOISE, *BLANK, SECRET], size=50, animated=True),
    "escapes in pixels": lambda: png([*BLANK, b"".join(b"%%%02x" % c for c in SECRET), *BLANK]),
    "its tail": lambda: png(BLANK) + SECRET,
    "a gzip beside it": lambda: png(BLANK) + gzip.compress(SECRET * 2),
    "a stream whose start was seen": lambda: png([NESTED[:2000], *BLANK[:3], NESTED]),
}


@pytest.mark.parametrize("wrap", [bytes, conversation])
@pytest.mark.parametrize("place", HIDING)
def test_a_credential_cannot_pose_as_an_image(place, wrap):
    assert names(sent(wrap(HIDING[place]()), size=999)[1].findings) == ["github"]


def test_the_short_repeats_of_a_page_of_text_are_not_sought_one_by_one(monkeypatch):
    rng, asked = random.Random(0), []
    rows = [bytes(rng.choices(b"\x1e\xd4\x80", k=300)).ljust(5760, b"\x1e") for _ in range(600)]
    ask = RepeatFinder._distance_to_copy
    monkeypatch.setattr(
        RepeatFinder, "_distance_to_copy", lambda *args: asked.append(1) or ask(*args)
    )
    assert names(SCANNER.scan(png([*rows, NESTED]))) == ["github"]
    assert len(asked) < len(rows)


RUNS = st.lists(st.tuples(st.binary(min_size=1, max_size=5), st.integers(1, 900)), max_size=6)


@given(RUNS, st.integers(1, 20), st.sampled_from([RepeatFinder.find, RepeatFinder.find_long]))
def test_a_repeat_is_a_whole_copy(runs, times, find):
    data = b"".join(unit * count for unit, count in runs) * times
    budget = Budget()
    budget.allow_for(len(data))
    for start, end, distance in find(RepeatFinder(budget), data, 0):
        assert data[start:end] == data[start - distance : end - distance]
        assert end == len(data) or data[end] != data[end - distance]


@given(RUNS, RUNS)
def test_no_run_around_a_credential_hides_it(before, after):
    before, after = (b"".join(unit * count for unit, count in runs) for runs in (before, after))
    data = before + after + before + SECRET[-12:] + after
    assert names(SCANNER.scan(gzip.compress(data))) == ["github"]
