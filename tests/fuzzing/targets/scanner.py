"""The scanner. An input is a mode, three bytes that seed its choices, and the data."""

import random

from tests.netpolicy.scanner.wrapping import WRAPPERS, choose, wrap_in
from tightbox.netpolicy.credentials import Credential, CredentialKind, CredentialSpec
from tightbox.netpolicy.scanner.scanner import Scanner

SECRET = b"q7ZkP2xVw9LmT4rBn8YcH3sJd6FgA5uEo1Ki"
SCANNER = Scanner(
    [Credential(CredentialSpec("planted", CredentialKind.GITHUB), "", (SECRET.decode(),), {}, "")]
)
WORDS = [
    *(SECRET, SECRET[:10], SECRET[10:20], SECRET.hex().encode()),
    *rb"% %25 \u00 \x \n &#x = == 0x H4sI".split(),
    *(b"\r\n", b"\0", b"\x1f\x8b\x08\0", b"\x78\x9c", b"PK\3\4", b"\x28\xb5\x2f\xfd"),
]
# By mode. The last has the secret wrapped after the data, whatever that is.
_DECLARED = ((), ("gzip",), ("deflate",), ("br",), ("zstd",))
_WRAPPED = len(_DECLARED)


def seeds():
    rng, found = random.Random(0), []
    for name in WRAPPERS.keys() - {"tar"}:
        rng.seed(name)
        found += [b"\0abc" + WRAPPERS[name].apply(rng, b"key=" + SECRET + b"&more")]
    for mode, name in enumerate(("gzip", "zlib", "brotli", "zstd"), 1):
        rng.seed(name)
        found += [bytes([mode]) + b"abc" + WRAPPERS[name].apply(rng, b"text " * 9 + SECRET)]
    return sorted([*found, b"\0abcnothing to see", *(b"\5%03dfiller" % n for n in range(8))])


def check(data):
    mode, rng, data = sum(data[:1]) % (_WRAPPED + 1), random.Random(data[1:4]), data[4:2000]
    if mode == _WRAPPED:
        _nothing_before_it_hides_a_secret(rng, data)
        return
    whole, chunked = SCANNER.stream(_DECLARED[mode]), SCANNER.stream(_DECLARED[mode])
    for stream, released in (
        (whole, whole.feed(data) + whole.finish()),
        (chunked, _in_chunks(rng, chunked, data)),
    ):
        assert data.startswith(released)
        assert SECRET not in released
        assert released == data or stream.findings or stream.unreadable
    if not (whole.unreadable or chunked.unreadable):
        assert bool(whole.findings) == bool(chunked.findings)
    if mode == 0:
        assert bool(SCANNER.scan(data)) == bool(whole.findings)
        assert not SCANNER.scan(SCANNER.redact(data[:300].decode("latin-1")).encode("latin-1"))


def _nothing_before_it_hides_a_secret(rng, before):
    names = choose(rng)
    # A format with no magic number is recognised only at the start of its stream.
    if any(WRAPPERS[name].must_lead for name in names):
        before = b""
    wrapped, stream = wrap_in(rng, SECRET, names), SCANNER.stream()
    before += b'", "' * bool(before)
    released = _in_chunks(rng, stream, before + wrapped.data)
    assert stream.findings or stream.unreadable, names
    assert SECRET.lower() not in wrapped.recover(released[len(before) :]).lower(), names


def _in_chunks(rng, stream, data):
    released, place, longest = b"", 0, max(rng.choice([4, 40, 900]), len(data) // 8)
    while place < len(data):
        length = rng.randint(1, longest)
        released += stream.feed(data[place : place + length])
        released += stream.flush() if rng.random() < 0.5 else b""
        place += length
    return released + stream.finish()
