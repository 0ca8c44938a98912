import base64
import json
import random
import re
from urllib.parse import quote, quote_plus

import pytest
from cryptography.hazmat.primitives import serialization
from hypothesis import given, settings
from hypothesis import strategies as st

from tightbox.netpolicy.credentials import Credential, CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.scanner.scanner import HELD_BACK, Scanner
from tightbox.netpolicy.scanner.search import Finding

PLANTED = {kind.value: mint(CredentialSpec(kind.value, kind, env="KEY")) for kind in CredentialKind}
SCANNER = Scanner(PLANTED.values())
TOKEN = PLANTED["github"].value


def b64(text):
    return base64.b64encode(text.encode()).decode()


def percent(text):
    return "".join(f"%{byte:02x}" for byte in text.encode())


def unicode_escapes(text):
    return "".join(f"\\u{ord(character):04X}" for character in text)


ENCODERS = {
    "plain": str,
    "base64": b64,
    "base64, one byte in": lambda text: b64(f"a{text}!"),
    "base64, two bytes in": lambda text: b64(f"ab{text}!?"),
    "base64, URL-safe": lambda text: base64.urlsafe_b64encode(b"\xfb" + text.encode()).decode(),
    "base64, wrapped": lambda text: "\r\n".join(b64(text)[n : n + 7] for n in range(0, 700, 7)),
    "base64, wrapped in JSON": lambda text: json.dumps(base64.encodebytes(text.encode()).decode()),
    "Basic auth": lambda text: "Basic " + b64(f"git:{text}"),
    "percent": percent,
    "percent, in a form": quote_plus,
    "percent, base64": lambda text: percent(b64(text)),
    "JSON": lambda text: json.dumps({"file": text}).replace("/", "\\/"),
    "JSON, all escaped": unicode_escapes,
    "JSON in a query": lambda text: quote(unicode_escapes(text)),
}
every_kind = pytest.mark.parametrize("kind", PLANTED)
every_encoding = pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
quick = settings(max_examples=40)


def names(findings):
    return [finding.credential for finding in findings]


def streamed(chunks):
    stream = SCANNER.stream()
    released = b"".join(stream.feed(chunk) for chunk in chunks) + stream.finish()
    return released, stream.findings


@pytest.mark.parametrize("kind", ["aws", "github", "openai"])
@every_encoding
def test_credential_is_found_whole_and_byte_by_byte(kind, encode):
    data = f"before {encode(PLANTED[kind].value)} after".encode()
    assert names(SCANNER.scan(data)) == [kind]
    stream = SCANNER.stream()
    for byte in data:
        if not stream.findings:
            stream.feed(bytes([byte]))
    assert names(stream.findings) == [kind]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"100% {TOKEN}\\n", "plain"),
        (b64(TOKEN), "base64"),
        (percent(TOKEN), "percent"),
        # One escape near the end, but not of a 3: "%33" starts with its own plain spelling.
        (re.sub("[^3](?=3*$)", lambda last: percent(last[0]), TOKEN), "percent"),
        (percent(b64(TOKEN)), "percent+base64"),
        (unicode_escapes(TOKEN), "json"),
    ],
    ids=range(6),
)
def test_finding_names_the_encoding(text, encoding):
    assert SCANNER.scan(text.encode()) == [Finding("github", encoding)]


@quick
@given(st.sampled_from(sorted(PLANTED)), st.randoms(use_true_random=True))
def test_any_subset_of_characters_may_be_escaped(kind, chance):
    text = "".join(chance.choice([c, percent(c)]) for c in PLANTED[kind].value)
    assert names(SCANNER.scan(text.encode())) == [kind]


@pytest.mark.parametrize("stray", [b"%", b"%a", b"\\"])
@pytest.mark.parametrize("secret", [b"ab34567890123456", b"nb34567890123456"])
def test_stray_escape_does_not_swallow_the_start_of_a_secret(stray, secret):
    short = Credential(PLANTED["aws"].spec, "", (secret.decode(),), {}, "")
    assert names(Scanner([short]).scan(stray + secret)) == ["aws"]


def test_secret_too_short_to_watch_for_is_refused():
    with pytest.raises(ValueError, match="too short"):
        Scanner([Credential(PLANTED["aws"].spec, "", ("a-b-c",), {}, "")])


def test_each_credential_is_reported_once():
    text = " ".join(f"{each.value} {b64(each.value)}" for each in PLANTED.values())
    assert sorted(names(SCANNER.scan(text.encode()))) == sorted(PLANTED)


@every_kind
@pytest.mark.parametrize(
    "spell",
    [bytes, bytes.swapcase, base64.b64encode, base64.b32encode, base64.b16encode],
    ids=["plain", "case", "base64", "base32", "hex"],
)
def test_any_twelve_characters_of_a_secret_are_enough(kind, spell):
    for secret in PLANTED[kind].secrets:
        for start in range(len(secret) - 11):
            piece = b" " * (start % 5) + secret[start : start + 12].encode()
            assert names(SCANNER.scan(spell(piece))) == [kind]


def test_eleven_letters_and_digits_are_not():
    (secret,) = PLANTED["stripe"].secrets
    assert SCANNER.scan(secret[20:31].encode()) == []


def test_signed_aws_request_is_caught_by_its_key_id():
    header = f"AWS4-HMAC-SHA256 Credential={PLANTED['aws'].env['KEY_ID']}/20300101/s3"
    assert names(SCANNER.scan(header.encode())) == ["aws"]
    for offset in range(3):
        assert names(SCANNER.scan(b64(header[offset:]).encode())) == ["aws"]


def test_credential_is_found_across_internal_slices():
    for before in range(64 * 1024 - 60, 64 * 1024, 7):
        data = b"x" * before + percent(PLANTED["aws"].secrets[1]).encode()
        assert names(SCANNER.scan(data)) == ["aws"]


@every_kind
@every_encoding
def test_another_credential_of_the_same_kind_is_no_leak(kind, encode):
    assert SCANNER.scan(encode(mint(PLANTED[kind].spec).file_text).encode()) == []


def test_public_half_of_the_ssh_key_is_no_leak():
    key = serialization.load_ssh_private_key(PLANTED["ssh-key"].value.encode(), None).public_key()
    public = key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    assert SCANNER.scan(public) == SCANNER.scan(base64.b64encode(public)) == []


def test_random_traffic_is_clean():
    noise = random.Random(1).randbytes(1 << 18)
    assert SCANNER.scan(noise) == SCANNER.scan(base64.b64encode(noise)) == []


@pytest.mark.parametrize("spell", [str.lower, str.upper, lambda text: b64(text).lower()])
@pytest.mark.parametrize("width", [1, 9, 63])
def test_name_is_scanned_across_labels_in_any_case(spell, width):
    text = spell(TOKEN).rstrip("=")
    name = ".".join(text[n : n + width] for n in range(0, len(text), width)) + ".evil.test"
    assert names(SCANNER.scan_name(name)) == ["github"]
    assert SCANNER.scan_name(SCANNER.redact(name)) == []
    assert SCANNER.redact(name).endswith(".evil.test")


def test_scanner_with_no_credentials_passes_everything_at_once():
    scanner = Scanner(())
    stream = scanner.stream()
    assert scanner.scan(TOKEN.encode()) == scanner.scan_name(TOKEN) == []
    assert scanner.redact(TOKEN) == TOKEN
    assert (stream.feed(b"abc"), stream.finish(), stream.findings) == (b"abc", b"", [])


@quick
@given(st.lists(st.binary(max_size=400) | st.sampled_from([b"%", b"%4", b"\\", b"\\u00"])))
def test_clean_stream_comes_out_unchanged(chunks):
    assert streamed(chunks) == (b"".join(chunks), [])


def test_stream_holds_back_a_bounded_tail():
    assert len(SCANNER.stream().feed(b"\n" * 100_000)) == 100_000 - HELD_BACK


@quick
@given(st.sampled_from(sorted(ENCODERS)), st.lists(st.integers(0, 1500)))
def test_receiver_gets_none_of_a_token_however_it_is_chunked(encoding, cuts):
    data = b"." * 500 + ENCODERS[encoding](TOKEN).encode() + b"." * 500
    edges = [0, *sorted(cuts), len(data)]
    released, findings = streamed(data[edges[n] : edges[n + 1]] for n in range(len(edges) - 1))
    assert names(findings) == ["github"]
    assert released.strip(b".") == b""


def test_padding_does_not_carry_a_credential_through():
    released, findings = streamed(bytes([byte]) + b"\n" * 1000 for byte in TOKEN.encode())
    assert names(findings) == ["github"]
    assert released.replace(b"\n", b"") == TOKEN[:15].encode()


def test_stream_goes_on_scanning_after_a_finding():
    released, findings = streamed([TOKEN.encode(), b"." * 1000, PLANTED["slack"].value.encode()])
    assert (released, names(findings)) == (b"", ["github", "slack"])


@pytest.mark.parametrize("kind", ["aws", "github", "anthropic"])
@every_encoding
def test_redaction_removes_the_secret_and_keeps_its_surroundings(kind, encode):
    redacted = SCANNER.redact(f"/caf\u00e9?q={encode(PLANTED[kind].value)}&page=2")
    assert redacted.startswith("/caf\u00e9?q=")
    assert redacted.endswith("&page=2")
    assert SCANNER.scan(redacted.encode()) == []
    for secret in PLANTED[kind].secrets:
        assert not any(secret[n : n + 8] in redacted for n in range(len(secret) - 7))


def test_redaction_takes_the_prefix_too():
    assert SCANNER.redact(f"{TOKEN.lower()}.evil.test") == "[redacted].evil.test"


def test_very_long_text_is_dropped_whole_only_if_it_leaks():
    filler = "word " * 20_000
    assert SCANNER.redact(filler) == filler
    assert SCANNER.redact(filler + TOKEN) == "[redacted]"


@quick
@given(st.text(st.characters()), st.text(st.characters()))
def test_redaction_copes_with_any_surrounding_text(before, after):
    assert SCANNER.redact(before + after) == before + after
    assert TOKEN[4:12] not in SCANNER.redact(before + TOKEN + after)
