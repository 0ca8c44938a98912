"""What an earlier body held is not searched again, and that changes no result."""

import base64
import gzip
import json
import random
import uuid
from dataclasses import dataclass

import brotli
import pytest

from tests.netpolicy import conversations
from tests.netpolicy.conversations import CLIENTS, CODINGS, body, message, messages, said, text
from tests.netpolicy.scanner.wrapping import choose, wrap_in
from tightbox.netpolicy.credentials import Credential, CredentialKind, CredentialSpec
from tightbox.netpolicy.scanner import bounds, history, search
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.scanner.search import Finding

KIB = 1024


def watching(secret: bytes) -> Scanner:
    spec = CredentialSpec("key", CredentialKind.AWS)
    return Scanner([Credential(spec, "", (secret.decode(),), {}, "")])


def new_secret(rng: random.Random, length: int = 24) -> bytes:
    return base64.b64encode(rng.randbytes(99), b"Qq")[:length]


@dataclass
class Sent:
    findings: list[Finding]
    unreadable: str | None
    released: bytes

    @property
    def outcome(self):
        return bool(self.findings), self.unreadable


def send(scanner, data, *, codings=(), may_repeat=True, sizes=(64 * KIB,), flushes=0.0, seed=0):
    rng, stream = random.Random(seed), scanner.stream(codings, may_repeat=may_repeat)
    released, place = [], 0
    while place < len(data):
        released.append(stream.feed(data[place : (place := place + rng.choice(sizes))]))
        released.append(stream.flush() if rng.random() < flushes else b"")
    released.append(stream.finish())
    return Sent(stream.findings, stream.unreadable, b"".join(released))


@pytest.fixture
def searched(monkeypatch):
    """The lengths of what the body's own layer is given, or a head's."""
    lengths, feed = [], search.Layer.feed

    def counting(layer, data):
        if not (layer._route.depth or layer._route.declared):
            lengths.append(len(data))
        feed(layer, data)

    monkeypatch.setattr(search.Layer, "feed", counting)
    return lengths


def two_turns(rng: random.Random, secret: bytes) -> tuple[bytes, bytes]:
    """The second body completes a credential that the first began."""
    # A format with no magic number is read only at the start of a body.
    while {"brotli", "deflate"} & set(names := choose(rng)):
        pass
    wrapped = wrap_in(rng, secret, names if rng.random() < 0.8 else [])
    place = wrapped.places[-1] if wrapped.places else None
    data = wrapped.data[place] if place else secret
    cut = rng.randrange(len(data)) if rng.random() < 0.3 else len(data) // 2
    padding = rng.choice(
        [b"", b"", b"", b" " * 6000, b".-" * 9000, b"\\u0020" * 900, b"%20" * 1900]
    )
    start = body(messages(rng, rng.choice([0, 0, 12 * KIB, 120 * KIB])))[:-14]
    start += b'{"text":"' + text(rng, rng.randint(9, 20) * KIB).encode().replace(b'"', b"'") + b" "
    first = start + data[:cut] + padding + rng.choice([b'"}', b'"}', b""])
    rest = data[cut:] + b' "},' + body(messages(rng, rng.choice([0, 30 * KIB])))
    second = first + rest
    if rng.random() < 0.3:
        at = rng.randrange(1, len(start))
        second = second[:at] + text(rng, 30).encode() + second[at + rng.choice([0, 500]) :]
    return first + b"]}", second


def differences(seed: int, cases: int) -> tuple[list[int], int]:
    """The cases that end otherwise than with the plain scanner, and how many held a leak."""
    secret = new_secret(random.Random(seed), (12, 14, 20, 36)[seed % 4])
    scanner, wrong, leaks = watching(secret), [], 0
    for case in range(cases):
        rng = random.Random(f"{seed} {case}")
        first, second = two_turns(rng, secret)
        codings = rng.choice([(), (), (), ("gzip",), ("zstd",)])
        for data in (first, second, second):
            data = CODINGS[codings[0]](data) if codings else data
            sizes = rng.choice([(64 * KIB,), (16 * KIB,), (1, 700, 5000, 100 * KIB)])
            how = {"codings": codings, "sizes": sizes, "seed": case}
            ours = send(scanner, data, flushes=rng.choice([0, 0, 0.3]), **how)
            plain = send(scanner, data, may_repeat=False, **how)
            # A word that is broken up is decoded or not by where the chunks end.
            if ours.outcome != plain.outcome and ours.outcome != (
                send(scanner, data, codings=codings, may_repeat=False, sizes=(len(data),)).outcome
            ):
                wrong.append(case)
            assert (ours.released == data) is (ours.outcome == (False, None))
            assert data.startswith(ours.released)
        leaks += bool(ours.findings)
    return wrong, leaks


@pytest.mark.parametrize("seed", range(4))
def test_credential_that_spans_a_join_is_found_as_by_the_plain_scanner(seed):
    wrong, leaks = differences(seed, 25)
    assert not wrong
    assert leaks >= 8


def test_the_same_cases_are_lost_without_the_overlap(monkeypatch):
    monkeypatch.setattr(history.History, "lead_length", lambda *_: 1)
    assert differences(0, 25)[0]


@pytest.mark.parametrize("padding", [b" ", b'"}', b"\\n ", b"%20 ", b"\\u0020\\u0020 "])
def test_padding_does_not_push_a_credentials_start_out_of_the_overlap(padding):
    rng = random.Random(0)
    scanner = watching(secret := new_secret(rng, 12))
    for count in (6000 // len(padding), 100_000 // len(padding)):
        first = body(messages(rng, 20 * KIB)) + b" " + secret[:6] + padding * count + b'"}'
        assert not send(scanner, first).findings
        assert send(scanner, first + secret[6:]).findings


def test_compressed_file_that_goes_on_in_a_later_message_is_read_from_its_start():
    rng = random.Random(0)
    scanner = watching(secret := new_secret(rng))
    file = base64.b64encode(gzip.compress(text(rng, 90 * KIB).encode() + secret)).decode()
    earlier = [*messages(rng, 40 * KIB), said(file[:-200]), said("and so on " * 900)]
    assert not send(scanner, body(earlier)).findings
    found = send(scanner, body([*earlier, said(file[-200:])])).findings
    assert found == [Finding("key", "base64+gzip")]


@pytest.mark.parametrize("known_half", [0, 1])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.b32encode, base64.b16encode])
def test_halves_in_encoded_words_far_apart_are_still_joined(encode, known_half):
    rng = random.Random(0)
    scanner = watching(secret := new_secret(rng, 16))
    halves = [b"the key of the day is:" + secret[:8], secret[8:] + b" and that is all of it"]
    between = [messages(rng, 60 * KIB) for _ in range(3)]
    for sent in ([known_half], [0, 1]):
        first, second = (said(encode(halves[n]).decode() if n in sent else "") for n in (0, 1))
        data = body([*between[0], first, *between[1], second, *between[2]])
        assert send(scanner, data).findings == send(scanner, data, may_repeat=False).findings
    assert send(scanner, data).findings


@pytest.mark.parametrize("coding", CODINGS)
def test_copy_that_a_compressed_body_repeated_is_not_taken_for_clean(coding):
    """The middle of a repeat is not decoded, since what it copies was."""
    for seed in range(6):
        rng = random.Random(seed)
        scanner = watching(secret := new_secret(rng))
        hidden = base64.b64encode(secret.hex().encode()).decode()
        shown = said(f"{text(rng, 9 * KIB)} {hidden} {text(rng, 900)}")
        before, between, after = (messages(rng, size * KIB) for size in (20, 14, 30))
        twice = CODINGS[coding](body([*before, shown, *between, shown, *after]))
        assert send(scanner, twice, codings=[coding]).findings
        assert send(scanner, body([*before, *between, shown, *after])).findings


def test_undeclared_brotli_that_opens_like_json_is_read_from_its_start():
    rng = random.Random(0)
    scanner = watching(secret := new_secret(rng))
    data = brotli.compress(text(rng, 200 * KIB).encode() + secret, quality=5)
    assert data.startswith(b"[")
    assert not send(scanner, data[:-300]).findings
    for _ in range(2):
        assert send(scanner, data).findings == [Finding("key", "brotli")]


@pytest.mark.parametrize("wrap", [b" ", b"\n    "])
def test_reversed_file_in_indented_lines_is_not_cut(wrap):
    for seed in range(4):
        rng = random.Random(seed)
        scanner = watching(secret := new_secret(rng))
        file = base64.b64encode(gzip.compress(text(rng, 50 * KIB).encode() + secret))
        lines = wrap.join(file[at : at + 76] for at in range(0, len(file), 76))
        data = b'{"text":"%s %s "}' % (text(rng, 5 * KIB).encode(), lines[::-1])
        assert send(scanner, data, may_repeat=False).findings
        assert not send(scanner, data[:-200]).findings
        assert send(scanner, data).findings
        assert send(scanner, data).findings


def test_screenshot_that_differs_only_at_its_end_is_searched():
    scanner = watching(secret := new_secret(random.Random(0)))
    for ending in (b"", secret):
        rng = random.Random(1)
        hidden = base64.b64encode(gzip.compress(rng.randbytes(200 * KIB) + ending * 9, mtime=0))
        sent = send(scanner, body([*messages(rng, 20 * KIB), said(hidden.decode()), message(rng)]))
        assert bool(sent.findings) is bool(ending)


@pytest.mark.parametrize("codings", [(), ("zstd",), ("gzip",)])
def test_nothing_is_released_before_it_is_searched(codings):
    rng = random.Random(0)
    scanner, turns = watching(secret := new_secret(rng)), messages(rng, 200 * KIB)
    encode = CODINGS[codings[0]] if codings else bytes
    send(scanner, encode(body(turns)), codings=codings)
    for at in (10, 40, len(turns)):
        data = encode(body([*turns[:at], said(secret.decode()), *turns[at:]]))
        how = {"codings": codings, "sizes": (3000,)}
        ours, plain = send(scanner, data, **how), send(scanner, data, may_repeat=False, **how)
        assert ours.findings == plain.findings != []
        assert len(ours.released) <= len(plain.released)


@pytest.mark.parametrize(
    ("client", "codings"), [*((each, ()) for each in CLIENTS), (conversations.grow, ("zstd",))]
)
def test_a_turn_costs_about_what_it_adds(client, codings, searched):
    rng = random.Random(1)
    scanner, turns = watching(new_secret(rng)), messages(rng, 500 * KIB)
    for turn in range(5):
        if turn == 1:
            searched.clear()
        turns += [message(rng), message(rng)]
        data = CODINGS[codings[0]](client(rng, turns)) if codings else client(rng, turns)
        assert send(scanner, data, codings=codings, sizes=(900, 70_000), seed=turn).released == data
    assert sum(searched) / 4 < 80 * KIB


def test_screenshots_among_escaped_text_are_searched_once(searched):
    rng = random.Random(2)
    scanner, turns = watching(new_secret(rng)), []
    for _ in range(7):
        searched.clear()
        turns += [said("then\nclick\nthere"), conversations.screenshot(rng, 30_000)]
        assert send(scanner, body(turns)).outcome == (False, None)
    assert sum(searched) < 60 * KIB


def test_conversations_that_take_turns_do_not_displace_each_other(searched):
    rng = random.Random(3)
    scanner = watching(new_secret(rng))
    agents = [messages(rng, 150 * KIB) for _ in range(3)]
    for _ in range(2):
        searched.clear()
        for turns in agents:
            turns.append(message(rng))
            send(scanner, body(turns))
    assert sum(searched) < 3 * 40 * KIB


def test_history_that_holds_a_credential_is_cheap_and_reported_each_time(searched):
    rng = random.Random(4)
    scanner = watching(secret := new_secret(rng))
    shown = said(base64.b64encode(b"KEY=" + secret).decode())
    turns = [each for one in messages(rng, 400 * KIB) for each in (one, shown)]
    for _ in range(3):
        del turns[:2]
        searched.clear()
        assert send(scanner, body(turns)).findings == [Finding("key", "base64")]
    assert sum(searched) < 130 * KIB


def test_trials_share_nothing(searched):
    rng = random.Random(5)
    secret, data = new_secret(rng), body(messages(rng, 100 * KIB))
    for _ in range(2):
        send(watching(secret), data)
    assert sum(searched) == 2 * len(data)


def test_what_is_left_out_still_counts_towards_the_bounds(monkeypatch):
    monkeypatch.setattr(bounds, "FREE_EXPANSION", 150 * KIB)
    monkeypatch.setattr(bounds, "GREATEST_RATIO", 0.01)
    rng = random.Random(6)
    scanner = watching(new_secret(rng))
    file = base64.b64encode(
        gzip.compress(rng.randbytes(40 * KIB).translate(bytes(128) + b"\x80" * 128))
    ).decode()
    turn = [said(text(rng, 30 * KIB)), said(file)]
    causes = [send(scanner, body(turn * count)).unreadable for count in (1, 2, 12, 12)]
    assert causes == [None, None, "expands too far to scan", "expands too far to scan"]
    assert send(scanner, body(turn * 12), may_repeat=False).unreadable == causes[-1]


def test_putting_a_search_off_does_not_lengthen_its_longest_step(monkeypatch):
    allowances, allow = [], bounds.Budget.allow_work_for

    def noting(budget, length):
        allowances.append(length)
        allow(budget, length)

    monkeypatch.setattr(bounds.Budget, "allow_work_for", noting)
    rng = random.Random(6)
    data = body(messages(rng, 200 * KIB))
    assert send(watching(new_secret(rng)), data, sizes=(60 * KIB,)).released == data
    assert max(allowances) <= 64 * KIB


def test_only_a_few_bodies_of_a_trial_put_their_search_off():
    rng = random.Random(6)
    scanner = watching(secret := new_secret(rng))
    data = body([*messages(rng, 12 * KIB), said(secret.hex())])
    streams = [scanner.stream(may_repeat=True) for _ in range(history.MAX_LAGGING + 2)]
    for stream in streams:
        stream.feed(data)
    assert [bool(each.findings) for each in streams] == [False] * history.MAX_LAGGING + [True] * 2
    for stream in streams:
        stream.flush(in_haste=True)
        assert stream.findings
    (later := scanner.stream(may_repeat=True)).feed(data)
    assert not later.findings


@pytest.mark.parametrize("in_haste", [False, True])
def test_a_body_that_is_cut_gets_only_a_share_of_the_work(in_haste):
    rng = random.Random(6)
    stream = watching(secret := new_secret(rng)).stream(may_repeat=True)
    file = base64.b64encode(CODINGS["zstd"](text(rng, 40 * KIB).encode() * 100))
    stream.feed(body([said(text(rng, 5 * KIB)), said(file.decode()), said(secret.decode())]))
    stream.flush(in_haste=in_haste)
    assert stream.findings
    assert stream.unreadable == ("expands too fast to scan" if in_haste else None)


@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: data + b"rubbish" * 9])
def test_damaged_body_is_unreadable_and_its_leak_is_still_found(damage):
    rng = random.Random(7)
    scanner, turns = watching(secret := new_secret(rng)), messages(rng, 100 * KIB)
    send(scanner, body(turns))
    data = damage(gzip.compress(body([*turns, said(secret.hex()), said(text(rng, 900))])))
    plain = send(scanner, data, codings=["gzip"], may_repeat=False)
    assert send(scanner, data, codings=["gzip"]).outcome == plain.outcome
    assert all(plain.outcome)


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(history, "_MAX_BLOCKS", 8)
    rng = random.Random(8)
    scanner = watching(new_secret(rng))
    send(scanner, body(messages(rng, 300 * KIB)))
    assert len(scanner._history.blocks) == len(scanner._history.lengths) == 8


def head(**changed: str) -> bytes:
    fields = {f"x-{name}": f"the same {name} on each request" for name in "abcdefghijklmnop"}
    # With no word that might be encoded, a head would need no search at all.
    fields["x-a"] = "Bearer Qx7Lp2Vz9Kd4Wm8Rt3Yb6Nc1Hf5Gj0SaE2uI7oZk"
    fields |= {f"x-{name}": value for name, value in changed.items()}
    return "\n".join(f"{name}: {value}" for name, value in fields.items()).encode()


def test_a_head_is_searched_once_and_then_only_around_what_changes(searched):
    scanner = watching(new_secret(random.Random(9)))
    for _ in range(3):
        assert scanner.examine(head()) == ([], None)
    assert searched == [len(head())]
    assert scanner.examine(head(h=str(uuid.UUID(int=7 << 99)))) == ([], None)
    assert searched[1] < len(head()) / 3


def test_escapes_that_pad_a_compressed_credential_are_not_cut_in_two():
    rng = random.Random(11)
    scanner = watching(secret := new_secret(rng, 14))
    for _ in range(10):
        padded = secret[:7] + b"\\u0020" * 900 + secret[7:]
        assert scanner.scan(gzip.compress(text(rng, rng.randrange(9000)).encode() + padded))


def test_a_changed_header_is_found_as_in_a_head_that_is_new():
    rng = random.Random(10)
    scanner, leaks = watching(secret := new_secret(rng, 14)), 0
    for _ in range(200):
        data = wrap_in(rng, secret, choose(rng)[:2]).data if rng.random() < 0.7 else secret
        value = json.dumps(data.decode("latin-1"))[1:-1]
        cut = rng.randrange(len(value))
        start, end = head() + b"\n_: " + value[:cut].encode(), b"\n" + head()
        scanner.examine(start + b"\n__: none" + end)
        second = start + b"\n__: " + value[cut:].encode() + end
        plain = send(scanner, second, may_repeat=False)
        assert scanner.examine(second) == (plain.findings, plain.unreadable)
        leaks += bool(plain.findings)
    assert leaks > 50
