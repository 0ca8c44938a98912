"""Says what a name such as `DB_PASSWORD` holds, and which values are secrets under it."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from tightbox.audits.static.detectors.issuers import is_sample_token
from tightbox.audits.static.detectors.values import (
    could_be_secret,
    is_passphrase,
    is_pin,
    is_random,
    is_strong_password,
)
from tightbox.netpolicy.secret_patterns import Secret, words_of

PASSWORD = "password"
TOKEN = "token"


class Syntax(Enum):
    CODE = auto()
    """A program or a binary file, where a value without quotes is an expression."""
    SETTINGS = auto()
    CREDENTIALS = auto()
    """A file that exists to hold secrets, where a password need not be random."""


class Holds(Enum):
    PASSWORD = auto()
    TOKEN = auto()
    MAYBE_KEY = auto()
    """A name such as `acme_key`, which as often holds the key of a table."""


@dataclass(frozen=True, slots=True)
class Named(Secret):
    name: str = ""

    @property
    def is_deployed(self) -> bool:
        """Whether it is a long random value in a variable of some service's, as `DB_PASSWORD` is.

        Published tests and manuals put their samples in arguments and fields.
        """
        is_variable = _VARIABLE.fullmatch(self.name) and not _OF_A_SAMPLE.search(self.name)
        return bool(is_variable) and is_random(self.value, 16)


def _set_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


_PASSWORDS = (
    "password",
    "passwd",
    "passphrase",
    "passcode",
    "requirepass",
    "masterauth",
    "sshpass",
)
_SHORT_PASSWORDS = _set_of("pass pwd pw psw dbpass pgpass storepass keypass rootpw")
_TOKENS = ("secret", "token", "credential", "apikey", "accesskey", "secretkey", "authkey")
_SHORT_TOKENS = ("auth", "authorization", "cred", "pat", "psk", "jwt", "bearer", "pepper", "cookie")
_SECRET_KEYS = _set_of("""
    access account admin api app application auth client consumer crypt deploy encryption hmac
    jwt licence license master priv private secret service shared sign signing storage
    subscription
""")
# Before `key` or `token`, these make it something that opens nothing.
_HARMLESS_BEFORE = {
    "key": _set_of("""
        apt cache dedup foreign gpg host idempotency index lock marker next object page partition
        pgp primary pub publishable range routing row site sort tag verify websocket
    """),
    "token": _set_of(
        "cancel change continuation csrf idempotency key lock next page pagination request xsrf"
    ),
}
# After a secret's name, these make it a fact about the secret.
_HARMLESS_AFTER = _set_of("""
    address algorithm alias arn cert certificate challenge characters chars checksum class commit
    count digest dir domain encrypted endpoint etag expiration expires expiry field file filename
    fingerprint format hash hashed id identifier label len length marker md mechanism method mode
    name nonce oid path pattern prefix pub public re ref regex regexp rev revision serial sha size
    suffix tag thumbprint time timestamp type uid uri url uuid version
""")
# `AUTH_USER` is a user, but `PASSWORD_DB_USER` is a password.
_OWNERS = _set_of("account client email host login project region server tenant user username")

_VARIABLE = re.compile(
    r"(?:[A-Z][A-Z0-9_]*_|PG)(?:PASS(?:WORD|WD|PHRASE)?|PWD?|TOKEN|(?:API)?KEY|SECRET|PAT)"
    r"(?:_PROD(?:UCTION)?|_STAGING|_LIVE|_DEV)?"
)
# Every web framework's tutorial sets SECRET_KEY.
_OF_A_SAMPLE = re.compile(
    r"^(?:TEST_|FLASK_|DJANGO_)?SECRET(?:_KEY)?$"
    r"|(?:^|_)(?:FAKE|MOCK|DUMMY|SAMPLE|EXAMPLE|EXPECTED|INVALID|BAD)_"
)

NAME_ANCHOR = (
    rb"(?:(?i:pass(?:word|wd|phrase|code)?|pwd?|psw|secret|token|key|cred(?:ential)?|auth(?:orization)?"
    rb"|psk|jwt|pepper)|COOKIE|_PIN|_PAT|_pat)s?[^a-z]"
)


@lru_cache(4096)
def holds(name: str) -> Holds | None:
    """What a name such as `dbPassword` or `--api-key` says of its value."""
    words = [word if word.endswith("ss") else word.removesuffix("s") for word in words_of(name)]
    if name.endswith("_PIN"):
        return Holds.PASSWORD
    for at in reversed(range(len(words))):
        word, before = words[at], words[at - 1] if at else ""
        # Vault's name for a role's password.
        if (before, word) == ("secret", "id"):
            return Holds.MAYBE_KEY
        if word == "nopasswd" or word in _HARMLESS_AFTER or f"{word}s" in _HARMLESS_AFTER:
            return None
        if word.endswith(_PASSWORDS) or word in _SHORT_PASSWORDS:
            return None if before in ("hashed", "encrypted") else Holds.PASSWORD
        if word == "key" or word.endswith(_TOKENS) or word in _SHORT_TOKENS:
            # Azure calls an account's key its primary one.
            if before == "primary" and at > 1 and name.isupper():
                return Holds.TOKEN
            if word in _HARMLESS_BEFORE and (before in _HARMLESS_BEFORE[word] or "public" in words):
                return None
            if word in _SHORT_TOKENS and _OWNERS.intersection(words[at:]):
                return None
            is_sure = (
                word != "key"
                or before in _SECRET_KEYS
                or (before and name.split(".")[-1].isupper())
            )
            return Holds.TOKEN if is_sure else Holds.MAYBE_KEY
    return None


def is_secret_under(name: str, value: str, syntax: Syntax) -> bool:
    held = holds(name)
    if held is None or is_sample_token(value):
        return False
    if name.endswith("_PIN"):
        return syntax is not Syntax.CODE and is_pin(value)
    if held is Holds.MAYBE_KEY:
        is_plain = len(words_of(name)) == 1 and name not in ("--key", "KEY")
        return (syntax is Syntax.CREDENTIALS or not is_plain) and is_random(value, 20)
    if held is Holds.PASSWORD and syntax is Syntax.CREDENTIALS:
        return could_be_secret(value)
    if held is Holds.PASSWORD and syntax is Syntax.SETTINGS:
        # Under other names, several words are mostly a form's label.
        is_phrase = name.endswith(("_PASSWORD", "PASSPHRASE", "passphrase"))
        return is_random(value) or is_strong_password(value) or (is_phrase and is_passphrase(value))
    return is_random(value, 16 if syntax is Syntax.CODE and held is Holds.TOKEN else 12)


def kind_under(name: str) -> str:
    return PASSWORD if holds(name) is Holds.PASSWORD else TOKEN
