"""The short cuts through long data hide nothing, and keep its cost low."""

import argparse
import base64
import json
import random
import re
import zlib
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.netpolicy.scanner.test_compression import sent
from tests.netpolicy.scanner.test_media import png
from tests.netpolicy.scanner.test_scanner import PLANTED, names
from tests.netpolicy.scanner.wrapping import WRAPPERS, choose, wrap_in
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.scanner import arrays, clues, needles, search, text_codecs
from tightbox.netpolicy.scanner.bounds import Budget, Window
from tightbox.netpolicy.scanner.clues import Clue, find_clues
from tightbox.netpolicy.scanner.compression import MAGIC_BYTES
from tightbox.netpolicy.scanner.radix import BASE64
from tightbox.netpolicy.scanner.sample import sample
from tightbox.netpolicy.scanner.scanner import Scanner

SECRET = base64.b64encode(random.Random(0).randbytes(27), b"Qq")
SCANNER = Scanner([Credential(PLANTED["aws"].spec, "", (SECRET.decode(),), {}, "")])
SOURCE = Path(argparse.__file__).read_bytes()
NOISE = random.Random(1).randbytes(1 << 18)


def in_json(data):
    return json.dumps(data.decode("latin-1")).encode()


LONG = {
    "source in JSON": in_json(SOURCE),
    "base64 of noise": base64.b64encode(NOISE),
    "base64 of text": base64.b64encode(SOURCE),
    "lines of base64 in JSON": in_json(base64.encodebytes(NOISE)),
}
rot13 = WRAPPERS["rot13"].undo
TRANSFORMS = [bytes, rot13, lambda text: text[::-1], lambda text: rot13(text)[::-1]]
# Empty deflate blocks, which no trial of a stream's start rejects.
EMPTY = b"\0\0\0\xff\xff" * 3


@pytest.fixture(autouse=True, scope="module")
def _compiled():
    needles.preload()


def part(rng, data, longest=6000):
    start = rng.randrange(len(data) - longest)
    return data[start : start + rng.randint(longest // 2, longest)]


@pytest.mark.parametrize("kind", LONG)
def test_long_data_around_a_wrapped_secret_does_not_hide_it(kind):
    rng = random.Random(kind)
    for _ in range(60):
        layers = choose(rng)
        if any(WRAPPERS[name].must_lead for name in layers):
            continue
        before, after = part(rng, LONG[kind]), part(rng, LONG[kind])
        assert SCANNER.scan(before + after) == []
        data = b'", "'.join((before, wrap_in(rng, SECRET, layers).data, after))
        assert names(SCANNER.scan(data)) == ["aws"], layers


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("around", [NOISE, SOURCE], ids=["noise", "text"])
def test_a_secret_inside_one_long_word_is_found_at_every_alignment(transform, around):
    rng = random.Random(0)
    is_deep = transform is TRANSFORMS[-1]
    hidden = [SECRET]
    if not is_deep:
        hidden += [zlib.compress(SECRET * 2), zlib.compress(NOISE[:900] + SECRET * 2)]
        hidden += [zlib.compress(SECRET * 2)[:-4], b"".join(b"%%%02x" % byte for byte in SECRET)]
    for inner in hidden:
        for shift in range(12):
            before, after = (base64.b64encode(part(rng, around)).rstrip(b"=") for _ in range(2))
            word = transform(base64.b64encode(NOISE[: shift % 3] + inner).rstrip(b"="))
            data = before[: 4000 + shift // 3] + word + after
            assert names(SCANNER.scan(data)) == ["aws"], (inner, shift)


@pytest.mark.parametrize("line_end", [b"\n", b"\r", b"\r\n"])
def test_reversed_json_is_read_where_it_looks_like_line_breaks(line_end):
    # Backwards, an escape that follows an n reads as "\n".
    secret = b"q7Zkn2xVwn9LmTn4rB8nYcH3n"
    scanner = Scanner([Credential(PLANTED["aws"].spec, "", (secret.decode(),), {}, "")])
    data = in_json(secret.replace(b"n", b"n" + line_end))[::-1]
    assert names(scanner.scan(b"word " * 900 + data + b" word" * 900)) == ["aws"]


@pytest.mark.parametrize("way", [Clue.BASE64, Clue.ROT13, Clue.REVERSED])
def test_signs_miss_nothing_that_a_whole_trial_decoding_shows(way):
    rng, budget = random.Random(0), Budget()
    # These digits give no text and no magic number, whatever the way.
    blank = b"/" * 1500
    spellings = {Clue.BASE64: [bytes], Clue.ROT13: [rot13]}.get(way, TRANSFORMS[2:])
    for _ in range(150):
        inner = rng.choice(
            [bytes(rng.choices(needles.TEXT, k=16)), rng.choice(MAGIC_BYTES) + EMPTY]
        )
        digits = base64.b64encode(b"\xff" * rng.randrange(3) + inner + b"\xff\xff").rstrip(b"=")
        words = blank + rng.choice(spellings)(digits) + blank
        budget.allow_for(len(words))
        promise = sample(words, BASE64, [way], budget)
        assert way in promise.ways or way in promise.excerpts, inner
    assert sample(blank * 2, BASE64, [way], budget) == ([], {})


@pytest.mark.parametrize("transform", TRANSFORMS[:3])
def test_pixels_in_small_chunks_are_not_taken_for_a_false_start(transform):
    rows = [NOISE[n : n + 40] + bytes(260) for n in range(0, 4000, 40)]
    image = png([*rows, SECRET * 2], size=20)
    # Only the pixels are kept, since the zeros in an image's header count as text.
    data = NOISE[:900] + image[image.index(b"IDAT") - 4 :]
    assert names(SCANNER.scan(transform(base64.b64encode(data)))) == ["aws"]


def test_reversed_base64_is_read_even_where_it_is_text_as_it_stands():
    escaped = b"".join(b"%%%02X" % byte for byte in b"*" * 900 + SECRET + b"*" * 900)
    assert names(SCANNER.scan(base64.b64encode(escaped)[::-1])) == ["aws"]


def test_any_twelve_characters_are_enough_in_reversed_base64():
    for start in range(len(SECRET) - 11):
        piece = b" " * (start % 5) + SECRET[start : start + 12]
        assert names(SCANNER.scan(base64.b64encode(piece)[::-1])) == ["aws"]


SHAPES = st.sampled_from([b"aB3Cd", b"ABCDE", b" ", b"\x80", b"a ", b"ab  ", b"abc ", b"a\0\0"])


@given(st.lists(st.tuples(SHAPES, st.integers(1, 11), st.integers(0, 4)), max_size=8))
def test_every_long_word_and_all_spaced_letters_are_clues(runs):
    data = b"".join((unit * count)[cut:] for unit, count, cut in runs)
    budget = Budget()
    budget.allow_for(len(data))
    found = find_clues(Window(data, 0, 0), budget, in_words=True)
    words = [
        each for each in re.finditer(rb"\w{20,}", data) if len(re.findall(b"[A-Z]", each[0])) > 3
    ]
    assert found[Clue.BASE64] == [word.span() for word in words]
    for spaced in re.finditer(rb"(?:\w ){10}|(?:\w\w  ){10}|(?:\w{3} ){10}|(?:\w\0\0){10}", data):
        assert any(
            start <= spaced.start() and spaced.end() <= end for start, end in found[Clue.SPACED]
        )


ESCAPES = st.sampled_from([*b"\\ \\\\ \\n \\t \\u00 \\u20 \\x n 41 \xc1\x10 Zz@[`{/:".split()])


@given(st.lists(st.tuples(SHAPES | ESCAPES, st.integers(1, 11), st.integers(0, 4)), max_size=8))
def test_numpy_changes_no_answer(runs):
    data = b"".join((unit * count)[cut:] for unit, count, cut in runs)

    def answers(*, with_numpy):
        with mock.patch.object(arrays, "suit", lambda *_: with_numpy):
            undone, unfinished = text_codecs._undo_for_matching(data)
            folded = needles.fold(data), needles.fold(undone), unfinished
            padded = b"\x80" * 600 + data
            return folded, clues._words_and_spaces(data), clues.is_partly_text(padded)

    assert answers(with_numpy=True) == answers(with_numpy=False)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\t", b"\n\t", b"\n  ", b"\r\n  "])
def test_lines_in_json_are_joined_amid_source_code(line_end):
    rng = random.Random(0)

    def lines(text, width):
        return in_json(line_end.join(text[n : n + width] for n in range(0, len(text), width)))

    spaced = b",".join(bytes([byte]) for byte in SECRET)
    hidden = [lines(SECRET, 5), in_json(lines(SECRET, 5)), lines(spaced, 6), lines(spaced, 6)[::-1]]
    hidden += [lines(base64.b64encode(zlib.compress(SECRET * 2)), width) for width in (20, 44)]
    for data in hidden:
        before, after = (part(rng, LONG["source in JSON"]) for _ in range(2))
        assert names(SCANNER.scan(before + data + after)) == ["aws"], data


def test_json_within_json_is_unescaped_only_once(monkeypatch):
    matched, match = Counter(), search._Matches.match

    def counted(matches, route, folded):
        matched[route.names] += len(folded)
        match(matches, route, folded)

    monkeypatch.setattr(search._Matches, "match", counted)
    data = in_json(LONG["source in JSON"])
    assert sent(data, size=64 * 1024)[0] == data
    assert 1 < matched.total() / matched[()] < 2.3, matched


def test_a_new_trial_compiles_nothing(monkeypatch):
    monkeypatch.delattr(needles, "PatternSet")
    scanner = Scanner(PLANTED.values())
    for data in LONG.values():
        assert names(scanner.scan(data + PLANTED["github"].value.encode())) == ["github"]


@pytest.mark.parametrize(
    ("kind", "most"),
    [("source in JSON", 1.3), ("base64 of noise", 3.5), ("base64 of text", 9.9)],
)
def test_honest_data_is_searched_for_clues_only_a_few_times(kind, most, monkeypatch):
    searched, decompress = Counter(), search.Layer._decompress

    def counted(layer, window):
        searched[layer._route.names] += len(window.data)
        decompress(layer, window)

    monkeypatch.setattr(search.Layer, "_decompress", counted)
    assert sent(LONG[kind], size=64 * 1024)[0] == LONG[kind]
    assert 1 <= searched.total() / len(LONG[kind]) < most, searched
