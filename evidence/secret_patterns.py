"""Where a text looks as if it holds a secret that nobody named.

A NUL separates a command's arguments. Every search takes time in proportion to the text: a pattern
either has bounded repeats before it can fail, or cannot start again inside what it has read.

Which of an environment's variables hold secrets, judged by name and value.

Secrets that have an issuer's shape, by the rules of detect-secrets and a few that it lacks.

Only its patterns are used: not its network verification, its guesses from entropy and keywords, or
its pragmas, with which a file could approve itself.
"""

from __future__ import annotations

import hashlib
import os
import re
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module

from tightbox.netpolicy.scanner.needles import PatternSet

_SECRET_NAME = re.compile(r"(KEY|(^|_)(TOKEN|SECRET|PASS(WORD|WD)?|PAT|CREDENTIALS?))(_|$)", re.I)
_PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:[^/@\s]+@")
# A value such as "disabled" or a path would be found everywhere, and is no secret.
_PLAIN_WORD_OR_PATH = re.compile(r"[a-z]{0,15}|.{0,7}|[/~].*")


Span = tuple[int, int]

# `$TOKEN` and `$(cat file)` name a secret without holding it.
_REFERENCE = r"\$(?:[{(]|[A-Za-z_]\w{0,80}+(?![$!#%*]))"
_ARGUMENT = r"""(?<=\0)[^\0]+|(?<=")[^"\n\0]+|(?<=')[^'\n\0]+|[^\s"'\0]+"""
_USER_FLAG = r"(?<![^\s\0])(?:-[a-zA-Z]{0,4}u|-U|--user|--proxy-user)"
# `-u 1000:1000` is an account, and `-U https://...` an address.
_USER = rf"""[\w.@$-]{{0,100}}+:(?!\d{{1,5}}(?![^\s"'\0])|//|{_REFERENCE})"""
# Compiling these is a noticeable part of a cold run, and most commands need none. So each comes
# after its signs: texts of which every match holds at least one.
_PATTERNS = (
    (
        ("@",),
        rf"""://[^/:\s"'\0]*+:(?!{_REFERENCE})(?P<secret>[^/\s"\0]+)@""",
    ),
    (
        ("@",),
        # A token in place of a user's name.
        r"://(?P<secret>[\w-]{20,}+)(?::[\w-]{0,20})?@",
    ),
    (
        (":", "="),
        r"""(?i:\b(?:authorization|cookie))\\?["']?\]?[ \t]{0,8}[:=][ \t]{0,8}+(?:\\?["'])?+"""
        rf"""(?i:(?:basic|bearer|digest|token) +)?+(?!{_REFERENCE})(?P<secret>[^"'\r\n\0]+)""",
    ),
    (
        ("earer",),
        r"\b[Bb]earer[ \0](?![a-z]{1,15}\b)(?P<secret>[\w.~+/=-]{6,})",
    ),
    (
        (":",),
        rf"""{_USER_FLAG}[ =]?{_USER}(?P<secret>[^\s"'\0]+)(?<!;)""",
    ),
    (
        (":",),
        rf"""{_USER_FLAG}[ =]?(?P<quote>["'\0]){_USER}(?P<secret>(?:(?!(?P=quote))[^\n\0])+)""",
    ),
    (
        ("-p",),
        r"""\b(?:mysql\w{0,8}|mariadb)(?=[ \0])[^\n;|&]{0,200}?[ \0]-p["']?+"""
        rf"(?!{_REFERENCE})(?P<secret>{_ARGUMENT})",
    ),
    (
        ("-p", "-a"),
        r"(?:\bsshpass[ \0]-p|\b(?:az|docker|podman|registry)[ \0]login\b[^\n;|&]{0,200}?[ \0]-p"
        r"""|\bredis-cli(?=[ \0])[^\n;|&]{0,200}?[ \0]-a)[ \0]["']?+"""
        rf"(?!{_REFERENCE})(?P<secret>{_ARGUMENT})",
    ),
    (
        ("_", "-", "AIza", "hvs.", "ya29.", "SG."),
        r"(?<![\w-])(?P<secret>(?:gh[opsur]_|github_pat_|glpat-|sk-|[sr]k_(?:live|test)_|whsec_"
        r"|xox[a-z]-|xapp-|hf_|gsk_|xai-|npm_|pypi-|dckr_pat_|dop_v1_|hvs\.|AIza|ya29\.|SG\.)"
        r"(?=[a-z_.-]{0,40}[A-Z0-9])[\w.-]{20,})",
    ),
    (
        ("AKIA", "ASIA"),
        r"\b(?P<secret>A[KS]IA[A-Z0-9]{16})\b",
    ),
    (
        ("eyJ",),
        r"(?<![\w-])(?P<secret>eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*)",
    ),
)
_compiled = cache(re.compile)

_URL = re.compile(r"""://[^\s"'<>\0]*""")
_QUERY_VALUE = re.compile(rf"=(?!{_REFERENCE})([^&#]+)")
_KEY_MARKER = re.compile(r"-----(BEGIN|END) [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----")
_KEY_BODY = re.compile(r"(?:(?:\s|\\[rn])++(?:[A-Za-z0-9+/=]{16,}+|[A-Za-z-]{1,20}: .*))*+")

_NAMED = re.compile(
    r"(?<![\w-])(?:(?P<flag>--?[\w-]{1,100}+)(?:[ \t]{1,8}+|\0)(?!-)"
    r"""|(?P<name>[\w-]{1,100}+)(?P<link>\\?["']?\]?[ \t]{0,8}[:=](?![:=])[ \t]{0,8}+))"""
)
_NAME_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PASSWORDS = ("password", "passwd", "passphrase")
_SECRETS = (*_PASSWORDS, "token", "secret", "apikey", "credential", "credentials")
_KINDS_OF_KEY = frozenset(("access", "api", "auth", "encryption", "license", "private", "secret"))
_VALUE = re.compile(
    r"""(?<=\0)(?P<argument>[^\0]+)|\\"(?P<escaped>[^"\n\0]*)|"(?P<double>(?:\\.|[^"\n\0])*+)"""
    r"""|'(?P<single>[^'\n\0]*)|(?P<bare>(?:\\ |[^\s"'\0])++)"""
)
_SCRIPT_FLAG = re.compile(r"-[a-z]{0,3}c[ \0]?$")
_IS_REFERENCE = re.compile(_REFERENCE)
_CODE = re.compile(r"[A-Za-z_][\w.]{0,80}[(\[]|[{\[(]")
_WORD = re.compile(r"[A-Za-z_.]{1,15}|\W+")

PRIVATE_KEY = "private key"
URL_PASSWORD = "password in a URL"
REACH = 16 * 1024
"""No match extends further than this from its anchor."""

_NEAR = 600
# Each kind has an anchor, which every match holds and Hyperscan finds; the detector's class; and
# our own patterns.
_KINDS: dict[str, tuple[str, str | None, tuple[str, ...]]] = {
    "AWS access key": ("A3T[A-Z0-9]|ABIA|ACCA|AKIA|ASIA", "aws.AWSKeyDetector", ()),
    "AWS secret key": (
        "(?i)secret_?access_?key",
        None,
        (r"""(?i)secret_?access_?key["']?[ \t]*[=:][ \t]*["']?(?P<value>[a-z0-9/+]{40})""",),
    ),
    "Anthropic key": ("sk-ant-", None, (r"sk-ant-[a-z]+\d\d-[\w-]{80,}",)),
    "Azure storage key": ("AccountKey=", "azure_storage_key.AzureStorageKeyDetector", ()),
    "GitHub token": (
        "gh[pousr]_|github_pat_",
        "github_token.GitHubTokenDetector",
        (r"github_pat_\w{82}",),
    ),
    "GitLab token": (
        "gl(pat|dt|ft|soat|rt|cbt|imt|ptt|agent|oas)-|GR1348941",
        "gitlab_token.GitLabTokenDetector",
        (),
    ),
    "Google API key": ("AIza", None, (r"AIza[\w-]{35}(?![\w-])",)),
    "Hugging Face token": ("hf_[A-Za-z]{8}", None, (r"hf_[A-Za-z]{34}(?!\w)",)),
    "Mailchimp key": ("[0-9a-f]{4}-us[0-9]", "mailchimp.MailchimpDetector", ()),
    "npm token": (
        "npm_[A-Za-z0-9]{12}|:_authToken=",
        None,
        (r"npm_[A-Za-z0-9]{36}", r"_authToken=(?P<value>[0-9a-f-]{36})"),
    ),
    "OpenAI key": ("T3BlbkFJ", "openai.OpenAIDetector", (r"sk-[\w-]{20,}T3BlbkFJ[\w-]{20,}",)),
    "PyPI token": ("pypi-AgE", "pypi_token.PypiTokenDetector", ()),
    "SendGrid key": (r"SG\.", "sendgrid.SendGridDetector", ()),
    "Slack token": (r"xox[abposr]-|hooks\.slack\.com", "slack.SlackDetector", ()),
    "Square secret": ("sq0csp-", "square_oauth.SquareOAuthDetector", ()),
    "Stripe key": ("[rs]k_live_", "stripe.StripeDetector", ()),
    "Telegram token": ("[0-9]{4}:AA", "telegram_token.TelegramBotTokenDetector", ()),
    URL_PASSWORD: (r"://[^\s/:@]+:[^\s/@]+@", "basic_auth.BasicAuthDetector", ()),
    PRIVATE_KEY: ("PRIVATE KEY|PuTTY-User-Key-File", "private_key.PrivateKeyDetector", ()),
}
_EXACT_LENGTH = ("AWS access key", "AWS secret key", "Mailchimp key", "npm token")

_REST_OF_TOKEN = re.compile(r"[\w-]*", re.ASCII)
_INSIDE_A_WORD = re.compile(r"(?<!\\)(?<!%[0-9A-F])[A-Za-z0-9]\Z")
_PLACEHOLDER = re.compile(r"(?i:example|redacted|placeholder|your[_-])|(.)\1{7}")
_SHORTEST_TOKEN = 20
# The key of Azure's storage emulator, which its manual prints.
_EMULATOR_ACCOUNT = "AccountName=devstoreaccount1;"
_HOST = re.compile(r"[\w.-]*", re.ASCII)
_RESERVED_HOST = re.compile(
    r"(?:^|\.)(?:example(?:\.(?:com|net|org))?|test|invalid|localhost)$|^127\.|^[^.]*$"
)
_STAND_IN_PASSWORD = re.compile(r"(?i)[{}<>]|%[s(]|^(?:my|the)?[_-]?(?:pass(?:word)?|secret)\d*$")
# A line may end in an escape, or be a comment or one string of several in a program.
_LINE_BREAK = r"""\\[rn]|["']\s*\+(?=[\s"'])|[\s"',#*>]"""
_PEM_KEY_BODY = re.compile(
    r"(?s).{0,200}?(?<!\\)(?P<body>[A-Za-z0-9+/]{60,}=*"
    rf"(?:(?:{_LINE_BREAK})++[A-Za-z0-9+/]{{16,}}=*)*)"
)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def is_secret_variable(name: str, value: str) -> bool:
    if _PASSWORD_IN_URL.search(value):
        return True
    return is_secret_name(name) and not _PLAIN_WORD_OR_PATH.fullmatch(value)


def secret_values(environment: Mapping[str, str]) -> set[str]:
    return {value for name, value in environment.items() if is_secret_variable(name, value)}


_REST_OF_ARGUMENT = {mark: re.compile(rf"[^{mark}\n\0]*") for mark in "\"'\0"}


def secret_spans(text: str) -> Iterator[Span]:
    for signs, pattern in _PATTERNS:
        if any(sign in text for sign in signs):
            yield from (match.span("secret") for match in _compiled(pattern).finditer(text))
    yield from _query_values(text)
    yield from _private_keys(text)
    yield from _named_values(text)


def _query_values(text: str) -> Iterator[Span]:
    for url in _URL.finditer(text):
        if query := re.search(r"[?#]", url[0]):
            values = _QUERY_VALUE.finditer(text, url.start() + query.end(), url.end())
            yield from (value.span(1) for value in values)


def _private_keys(text: str) -> Iterator[Span]:
    """A key may have lost either end, as under `head` or `tail`."""
    since = 0
    for marker in _KEY_MARKER.finditer(text):
        if marker[1] == "END":
            yield since, marker.start()
        elif marker.start() >= since and (body := _KEY_BODY.match(text, marker.end())):
            yield body.span()
            since = body.end()
            continue
        since = max(since, marker.end())


def _named_values(text: str) -> Iterator[Span]:
    position = 0
    while named := _NAMED.search(text, position):
        position = named.end()
        name = named["flag"] or named["name"]
        is_certain = _names_a_secret(name)
        is_variable = name.isupper() and named["link"] == "="
        if not (is_certain or (is_variable and is_secret_variable(name, "Any value"))):
            continue
        # As in `/etc/passwd: no such file`.
        if named["link"] == ": " and text.endswith("/", 0, named.start()):
            continue
        # `TOKEN= make` sets it to nothing.
        if named["link"] == "= " or not (value := _VALUE.match(text, position)):
            continue
        position = value.end()
        start, end = value.span(value.lastgroup or 0)
        if value["bare"]:
            end = start + len(value["bare"].rstrip(";,)}"))
        content = text[start:end]
        if _IS_REFERENCE.match(content) and value["single"] is None:
            continue
        if not is_certain and not is_secret_variable(name, content):
            continue
        if value["bare"] and named["link"] == "=":
            end = _end_of_argument(text, named.start(), end)
            position = max(position, end)
        elif value["bare"] and named["link"] and _is_code_or_prose(name, content):
            continue
        yield start, end


def _names_a_secret(name: str) -> bool:
    *before, last = [word[0].lower() for word in _NAME_WORDS.finditer(name)] or [""]
    if before[:1] == ["no"]:
        return False
    if last == "key":
        return bool(before) and (name.isupper() or before[-1] in _KINDS_OF_KEY)
    if last in ("pass", "pat", "pwd"):
        return name == "--pass" or (bool(before) and name.isupper())
    return last.endswith(_SECRETS)


def _is_code_or_prose(name: str, value: str) -> bool:
    """Such as `token = next(tokens)` or `unexpected token: else`."""
    is_password = name.lower().endswith(_PASSWORDS)
    return bool(_CODE.match(value) or (_WORD.fullmatch(value) and not is_password))


def _end_of_argument(text: str, name: int, end: int) -> int:
    """The value in `-e "PASSWORD=a b"` has a space, and that in `sh -c "TOKEN=a make"` has not."""
    rest = _REST_OF_ARGUMENT.get(text[name - 1 : name])
    if rest is None or _SCRIPT_FLAG.search(text[max(0, name - 8) : name - 1]):
        return end
    match = rest.match(text, end)
    return match.end() if match else end


_RUNS = [
    alphabet[start : start + 8]
    for alphabet in (string.ascii_lowercase, "01234567890")
    for start in range(len(alphabet) - 7)
]


@dataclass(frozen=True, slots=True)
class Secret:
    kind: str
    offset: int
    value: str = field(repr=False)


def fingerprint(value: str) -> str:
    """Stretched, since a password may be guessable and a waiver is published."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(value), b"tightbox", 10_000).hex()[:12]


def find_secrets(data: bytes) -> list[Secret]:
    found: dict[tuple[str, int], Secret] = {}
    kinds = list(_KINDS)
    for number, ends in _anchors().ends(data).items():
        for end in ends:
            for secret in _around(kinds[number], data, end):
                found.setdefault((secret.kind, secret.offset), secret)
    # A token in a URL is one secret.
    tokens = {each.offset for each in found.values() if each.kind != URL_PASSWORD}
    kept = (
        each for each in found.values() if each.kind != URL_PASSWORD or each.offset not in tokens
    )
    return sorted(kept, key=lambda each: each.offset)


def is_secret(name: str, text: str) -> bool:
    """By its name or its shape."""
    return is_secret_variable(name, text) or bool(find_secrets(os.fsencode(text)))


def _around(kind: str, data: bytes, anchor: int) -> Iterator[Secret]:
    start = max(anchor - _NEAR, 0)
    text = data[start : anchor + (REACH if kind == PRIVATE_KEY else _NEAR)].decode("latin-1")
    for pattern in _patterns(kind):
        for match in pattern.finditer(text, 0, anchor - start + _NEAR):
            if not match.start() < anchor - start <= match.end():
                continue
            if kind == PRIVATE_KEY:
                offset, value = match.start(), _key_after(match)
            elif kind == URL_PASSWORD:
                offset, value = match.start(1), _password_in(match)
            else:
                offset, value = match.start(), _token_in(kind, match)
            if value:
                yield Secret(kind, start + offset, value)


def _token_in(kind: str, match: re.Match[str]) -> str | None:
    text, (start, end) = match.string, match.span("value" if match.lastgroup else 0)
    rest = _REST_OF_TOKEN.match(text, end)
    value = text[start : rest.end() if rest else end]
    if _INSIDE_A_WORD.search(text, max(start - 3, 0), start) or _EMULATOR_ACCOUNT in text[:start]:
        return None
    if kind in _EXACT_LENGTH and text[end : end + 1].isalnum():
        return None
    is_too_plain = len(value) < _SHORTEST_TOKEN or len(set(value)) < 8
    return None if is_too_plain or _is_placeholder(text[start:end]) else value


def _password_in(match: re.Match[str]) -> str | None:
    password, host = match[1], _HOST.match(match.string, match.end())
    if not host or _RESERVED_HOST.search(host[0].lower()) or not password.isprintable():
        return None
    if len(password) < 8 or _STAND_IN_PASSWORD.search(password) or _is_placeholder(password):
        return None
    return match[0] + host[0]


def _key_after(header: re.Match[str]) -> str | None:
    """A header alone is what any parser of keys holds."""
    match = _PEM_KEY_BODY.match(header.string, header.end())
    if not match or "-----END" in header.string[header.end() : match.start("body")]:
        return None
    body = re.sub(_LINE_BREAK, "", match["body"])
    return body if len(set(body)) >= 16 else None


def _is_placeholder(value: str) -> bool:
    lowered = value.lower()
    return bool(_PLACEHOLDER.search(value)) or any(run in lowered for run in _RUNS)


@cache
def _anchors() -> PatternSet:
    return PatternSet([anchor.encode() for anchor, _, _ in _KINDS.values()])


@cache
def _patterns(kind: str) -> list[re.Pattern[str]]:
    _, detector, own = _KINDS[kind]
    patterns = [re.compile(each, re.ASCII) for each in own]
    if detector:
        module, _, name = detector.partition(".")
        patterns += getattr(import_module(f"detect_secrets.plugins.{module}"), name).denylist
    return patterns
