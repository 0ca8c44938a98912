"""Tells a value that was drawn at random from words, code, references and placeholders.

Entropy cannot: twenty random small letters have no more of it than a long identifier. So a value
is priced twice, in bits: as characters drawn evenly from its alphabet, and as words, numbers and
marks. It is words only if that is clearly cheaper, which few random values are in any alphabet.
"""

import math
import re
from functools import cache, lru_cache
from importlib.resources import files

from tightbox.audits.static.detectors.encoded import decode_base64
from tightbox.netpolicy.secret_patterns import is_filler

_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|.", re.ASCII | re.DOTALL)
_HEX = re.compile(r"[0-9a-f-]+|[0-9A-F-]+")
_CLASSES = [
    (re.compile(members), size)
    for members, size in (
        ("[a-z]", 26),
        ("[A-Z]", 26),
        ("[0-9]", 10),
        ("[-_+/]", 2),
        ("[^-_+/a-zA-Z0-9]", 28),
    )
]
_PART_OF_A_NAME = re.compile(r"[A-Za-z]*\d*[A-Za-z]?")
_JOINED_WORDS = re.compile(r"(?i)[a-z_-]{0,16}(?:token|secret|password|apikey)[a-z_-]{0,8}")
_TEST_INPUT = re.compile(r"^[a-z_-]+$|%[0-9A-F]{2}.*%[0-9A-F]{2}|\\.*\\|:\d{4}")
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
_TEXT = re.compile(rb"[\w .-]{8,}")
_JUDGED_LENGTH = 96
_UNUSUAL_LETTER_BITS = 9.0

_SAYS_SO = re.compile(
    r"(?i)not[-_. ]?(?:a[-_. ]?)?(?:real|secret|valid|used|needed)|do[-_. ]?not[-_. ]?use"
    r"|(?:change|replace)[-_. ]?(?:me|th)|deadbeef|foobar|qwerty|fakefake|testtest"
    r"|xxxxxx|\*{4}|\.{3}$|\w\.{3}\w|…|xox[a-z]-xox|goes[-_. ]?here|1a2b3c4d|a1b2c3d4"
    r"|(?<![a-z0-9])(?:dummy|sample|invalid|bogus|unused|insecure)|(?:^|[-_])(?:fake|mock)[-_]"
)
# How the values start that RFCs 6455 and 6749, Amazon's S3 manual and Azure's emulators publish.
_PUBLISHED = (
    "258EAFA5-E914",
    "2YotnFZFEjr1",
    "tGzv3JOkF0XG",
    "uV3F3YluFJax",
    "Eby8vdM02xNO",
    "C2y6yDjf5/R+",
)
_REPEATED = re.compile(r"(.{2,8})\1{3}")
_NAME = r"(?:[a-z][a-z_.]{2,40}|[A-Z][A-Z_]{2,40})"
_REFERENCE = re.compile(
    rf"\$\{{{_NAME}[\w.]*[}}:]|\$\({_NAME}[ )]|\{{\{{[ .]*{_NAME}|\{{{_NAME}\}}|%\({_NAME}\)s"
    rf"|^(?:\$[A-Z]+_[A-Z0-9_]+|%{_NAME}%|<[A-Za-z_ -]+>|\$?\{{\{{.*\}}\}}|\$\{{\w+\}})$"
)
_SOMETHING_ELSE = re.compile(
    # An address or a path.
    r"[a-z][a-z0-9+]{1,20}://|(?:arn|urn|file|env|vault):|projects/|[A-Z]:\\+[A-Z][a-z]{3}"
    r"|(?:~|\.\.?|/(?:app|dev|etc|home|mnt|opt|proc|root|run|srv|tmp|usr|var))/[\w./-]*$"
    r"|[\w./-]+\.(?:pem|key|crt|json|txt|ya?ml|p12|jks|gpg|asc|html|js|py|com|org|net)$"
    # A digest, a password's hash, or what is encrypted already.
    r"|(?i:sha|md)\d{1,3}[-:$=]|\$(?:\d[abxy]?|y|apr1|argon2\w*|scrypt|pbkdf2[\w-]*)\$.{20}"
    r"|(?:pbkdf2|argon2|bcrypt|scrypt)\w*[$:]|\{[A-Z0-9-]{3,12}\}|ENC[\[(]|SCRAM-"
    # A public key, a certificate or a key that its issuer says to publish.
    r"|ssh-(?:rsa|dss|ed25519)|ecdsa-sha2|AAAA[BCE][23]|-----|LS0tLS1CRUdJTiB|MII[A-Za-z0-9+/]{60}"
    r"|MFkwEw|MCowBQ|MIGfMA0|age1\w{58}|pk_(?:live|test)_|pk-lf-|phc_\w{40}"
    # A version, a date, a number, or bytes written as escapes.
    r"|[~^<>=v]*\d+\.\d+[\d.]*(?:[-+]?[a-z]+[\d.]*)?$|\d{4}-\d\d-\d\d|0x[0-9a-fA-F]{1,16}[uUlL]*$"
    # A model's special token, a format, markup, or a regular expression.
    r"|<\|.*\|>$|(?:[^%]{0,4}%[ds]){3}|.*\\\[\w\w\]"
    r"|.*(?:</[a-z]{1,8}>|<code>|\]\(http|a-z[]A0\\]|A-Z[]a0\\]|0-9\]|\(\?:.*\)[?*+|]|\\\\[dw][+*/])"
    r"|.*\\(?:x[0-9a-f]{2}.*\\x|u[0-9a-fA-F]{4})"
)
_STAND_IN = re.compile(
    r"(?i)\W*(?:(?:my|the|an?|some|top|super|your|new|old|test|dev|user|api|auth|access|x|oauth|basic"
    r"|p[a@][s$]{2}(?:w[o0]r?d|wd|phrase)?|pwd|s[e3]cr[e3]t|token|key|here|value|string|foo|bar|baz"
    r"|none|null|true|false|empty|todo|123\d{0,5}|\d)[\W_]*){0,6}"
)
_USUAL_WORD = re.compile(
    r"(?i)p[a@][s$5]{2}|s[e3]cr[e3]t|test|admin|local|demo|default|postgres|mysql|root|dev|tiger"
)
_PASSPHRASE = re.compile(r"[a-z]{3,12}([ .-])(?:[a-z]{3,12}\1){2,11}[a-z]{3,12}")
_OF_PROSE = frozenset(
    """and any are change correct enter for from here insert long must not please put random
    replace set some strong that the this use value very will with you your""".split()  # noqa: SIM905
)


def is_placeholder(value: str) -> bool:
    """Whether a value says that it stands for a secret, as `sk-not-a-real-key` does."""
    value = value[:512]
    if any(start in value for start in _PUBLISHED):
        return True
    return bool(is_filler(value) or _SAYS_SO.search(value) or _REPEATED.search(value))


def could_be_secret(value: str) -> bool:
    """For a place that holds nothing but secrets, where a weak password is one too."""
    return len(value) >= 4 and not (
        _STAND_IN.fullmatch(value[:64])
        or _REFERENCE.search(value)
        or _SOMETHING_ELSE.match(value)
        or is_placeholder(value)
        or not value.isprintable()
    )


def is_strong_password(value: str) -> bool:
    """Such as people make up to satisfy a rule, and not such as manuals print."""
    has_all = all(members.search(value) for members, _ in _CLASSES[:3])
    return len(value) >= 10 and has_all and not _USUAL_WORD.search(value) and could_be_secret(value)


def is_passphrase(value: str) -> bool:
    """Four or more unrelated words, as a generator draws them, and not a sentence."""
    if not _PASSPHRASE.fullmatch(value) or _USUAL_WORD.search(value):
        return False
    return _OF_PROSE.isdisjoint(re.split("[ .-]", value)) and could_be_secret(value)


def is_pin(value: str) -> bool:
    """Not a chip's pin, nor the date, version or commit to which something is pinned."""
    if value.isdigit():
        is_date = re.match(r"20[0-3]\d[01]\d", value)
        return 6 <= len(value) <= 24 and len(set(value)) > 2 and not (is_date or "2345" in value)
    return value.isalnum() and not _HEX.fullmatch(value) and is_random(value)


def is_generated(value: str) -> bool:
    """Such as a password manager makes, and not such as tests feed to a parser or a hash."""
    is_test_input = _TEST_INPUT.search(value) or _TEXT.fullmatch(decode_base64(value.encode()))
    return len(value) <= 48 and not is_test_input and is_random(value, 16)


@lru_cache(4096)
def is_random(value: str, shortest: int = 8) -> bool:
    if len(value) < shortest or " " in value or len(set(value)) < 5:
        return False
    is_mixed = any(map(str.isalpha, value)) and any(map(str.isdigit, value))
    if len(value) < 12 and (not is_mixed or _USUAL_WORD.search(value)):
        return False
    # The table knows only English, and a translation's words would pass for random.
    if not is_mixed and (not value.isascii() or (value.isalpha() and value.istitle())):
        return False
    if _BASE64.fullmatch(value) and _TEXT.fullmatch(plain := decode_base64(value.encode())):
        return _is_unlike_words(plain.decode()) and not is_placeholder(plain.decode())
    pieces = re.split(r"[-_.:/]", value[:256])
    # Words may stand before the random part, as in `billing_production_...`.
    candidates = {value, *(piece for piece in pieces if len(piece) >= 16)}
    return any(map(_is_unlike_words, candidates)) and could_be_secret(value)


def _is_unlike_words(value: str) -> bool:
    value = value[:_JUDGED_LENGTH]
    if _HEX.fullmatch(value):
        return True
    if _is_identifier(value):
        return False
    alphabet = sum(size for members, size in _CLASSES if members.search(value))
    as_words = sum(map(_bits, _PIECE.findall(value)))
    return as_words > len(value) * math.log2(alphabet)


def _is_identifier(value: str) -> bool:
    """Such as `AWS_OWNED_KMS_KEY`, whose abbreviations cost as much as random letters."""
    if not (value.islower() or value.isupper()):
        return False
    if _JOINED_WORDS.fullmatch(value):
        return True
    parts = re.split(r"[-_.]+", value.strip("_-"))
    # A licence key's groups are of one length.
    if len(set(map(len, parts))) == 1 or not all(map(_PART_OF_A_NAME.fullmatch, parts)):
        return False
    words = [
        part
        for part in parts
        if len(part) > 2 and part.isalpha() and _bits(part) < 3 + 4.7 * len(part)
    ]
    is_plain = bool(words) or len(parts) > 2 or "".join(parts).isalpha()
    return len(words) > 1 or (is_plain and all(len(part) <= 8 or part in words for part in parts))


def _bits(piece: str) -> float:
    if piece.isdigit():
        return 3 + 3.4 * len(piece)
    if not piece.isalpha():
        return 1.5 if piece in "_-./" else 4 if piece in "()[]{},:;=" else 7.5
    marked, bits = f"^^{piece.lower()}$", _letter_bits()
    triples = (marked[start : start + 3] for start in range(len(piece) + 1))
    return 1 + sum(bits.get(triple, _UNUSUAL_LETTER_BITS) for triple in triples)


@cache
def _letter_bits() -> dict[str, float]:
    """What a letter costs after two others, by its rank among their followers (Zipf's law)."""
    bits = {}
    for line in files(__package__).joinpath("letters.txt").read_text().split():
        pair, followers = line[:2], line[2:]
        total = 0.2 + sum(1 / rank for rank in range(1, len(followers) + 1))
        for rank, letter in enumerate(followers, 1):
            bits[pair + letter] = math.log2(rank * total)
    return bits
