"""Tells whether something is a secret that nobody named, by its name or by its shape.

Callers ask one of four questions. They share one vocabulary and one table of issuers, and differ
in what a wrong answer costs:

- `is_secret` and its kin judge a variable, whose value is then reported, or hidden everywhere.
- `is_secret_field` judges a part of an HTTP message, which a recording loses. Replays of stored
  recordings match by the same answer, so it must not change.
- `secret_spans` says what to redact in free text, and errs towards hiding.
- `find_secrets` gives an audit's findings, so it needs an issuer's exact shape.

Every search takes time in proportion to the text: a pattern either has bounded repeats before it
can fail, or cannot start again inside what it has read.

Of detect-secrets, only the patterns are used: not its network verification, its guesses from
entropy and keywords, or its pragmas, with which a file could approve itself.
"""

import hashlib
import os
import re
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import NamedTuple

from tightbox.netpolicy.scanner.needles import Anchors

Span = tuple[int, int]

PRIVATE_KEY = "private key"
URL_PASSWORD = "password in a URL"
REACH = 16 * 1024
"""No match of `find_secrets` extends further than this from its anchor."""

# The vocabulary: the words that name a secret anywhere, then those that do only in one setting.
_WORDS = ("token", "secret", "password", "passwd", "credential", "credentials")
_VARIABLE_WORDS = (*_WORDS, "pass", "pat")
_TEXT_WORDS = (*_WORDS, "passphrase", "apikey")
_HTTP_WORDS = (*_TEXT_WORDS, "pwd", "apitoken", "accesstoken", "authtoken", "jwt")
_HTTP_WORDS_OF_SESSIONS = ("authorization", "cookie", "sessionid")
# "key" names a secret in any variable, and elsewhere only after one of these.
_KINDS_OF_KEY = frozenset(("access", "api", "auth", "license", "private", "secret"))
_TEXT_KINDS_OF_KEY = _KINDS_OF_KEY | {"encryption"}
_HTTP_KINDS_OF_KEY = _KINDS_OF_KEY | {"subscription"}
# These often name something harmless, as in ?key=colour, so only a value this long counts.
_HTTP_DOUBTFUL = {"key": 8, "sig": 8, "signature": 8, "auth": 8, "session": 8, "sid": 8, "code": 16}
# With one of these, as in next_page_token, a name is no secret's.
_HTTP_CURSORS = frozenset(("page", "next", "continuation", "pagination", "allow"))


class _Shape(NamedTuple):
    """How an issuer's secrets look: loosely for redaction, and exactly for a finding."""

    prefix: str = ""
    """A long word that starts with this pattern is redacted."""
    anchor: str = ""
    """Every exact match holds this pattern, which Hyperscan finds. With none, it is no finding."""
    detector: str = ""
    """The class of detect-secrets that has its exact patterns."""
    patterns: tuple[str, ...] = ()
    """The exact patterns that detect-secrets lacks."""
    has_fixed_length: bool = False


_SHAPES = {
    "AWS access key": _Shape(
        "", "A3T[A-Z0-9]|ABIA|ACCA|AKIA|ASIA", "aws.AWSKeyDetector", has_fixed_length=True
    ),
    "AWS secret key": _Shape(
        anchor="(?i)secret_?access_?key",
        patterns=(
            r"""(?i)secret_?access_?key["']?[ \t]*[=:][ \t]*["']?(?P<value>[a-z0-9/+]{40})""",
        ),
        has_fixed_length=True,
    ),
    "Anthropic key": _Shape("sk-", "sk-ant-", patterns=(r"sk-ant-[a-z]+\d\d-[\w-]{80,}",)),
    "Azure storage key": _Shape("", "AccountKey=", "azure_storage_key.AzureStorageKeyDetector"),
    "DigitalOcean token": _Shape("dop_v1_"),
    "Docker token": _Shape("dckr_pat_"),
    "GitHub token": _Shape(
        "gh[opsur]_|github_pat_",
        "gh[opsur]_|github_pat_",
        "github_token.GitHubTokenDetector",
        (r"github_pat_\w{82}",),
    ),
    "GitLab token": _Shape(
        "glpat-",
        "gl(pat|dt|ft|soat|rt|cbt|imt|ptt|agent|oas)-|GR1348941",
        "gitlab_token.GitLabTokenDetector",
    ),
    "Google API key": _Shape("AIza", "AIza", patterns=(r"AIza[\w-]{35}(?![\w-])",)),
    "Google OAuth token": _Shape(r"ya29\."),
    "Groq key": _Shape("gsk_"),
    "Hugging Face token": _Shape("hf_", "hf_[A-Za-z]{8}", patterns=(r"hf_[A-Za-z]{34}(?!\w)",)),
    "Mailchimp key": _Shape(
        "", "[0-9a-f]{4}-us[0-9]", "mailchimp.MailchimpDetector", has_fixed_length=True
    ),
    "npm token": _Shape(
        "npm_",
        "npm_[A-Za-z0-9]{12}|:_authToken=",
        patterns=(r"npm_[A-Za-z0-9]{36}", r"_authToken=(?P<value>[0-9a-f-]{36})"),
        has_fixed_length=True,
    ),
    "OpenAI key": _Shape(
        "sk-", "T3BlbkFJ", "openai.OpenAIDetector", (r"sk-[\w-]{20,}T3BlbkFJ[\w-]{20,}",)
    ),
    "PyPI token": _Shape("pypi-", "pypi-AgE", "pypi_token.PypiTokenDetector"),
    "SendGrid key": _Shape(r"SG\.", r"SG\.", "sendgrid.SendGridDetector"),
    "Slack token": _Shape(
        "xox[a-z]-|xapp-", r"xox[abposr]-|hooks\.slack\.com", "slack.SlackDetector"
    ),
    "Square secret": _Shape("", "sq0csp-", "square_oauth.SquareOAuthDetector"),
    "Stripe key": _Shape("[sr]k_(?:live|test)_|whsec_", "[rs]k_live_", "stripe.StripeDetector"),
    "Telegram token": _Shape("", "[0-9]{4}:AA", "telegram_token.TelegramBotTokenDetector"),
    "Vault token": _Shape(r"hvs\."),
    "xAI key": _Shape("xai-"),
    URL_PASSWORD: _Shape("", r"://[^\s/:@]+:[^\s/@]+@", "basic_auth.BasicAuthDetector"),
    PRIVATE_KEY: _Shape("", "PRIVATE KEY|PuTTY-User-Key-File", "private_key.PrivateKeyDetector"),
}

_NAME_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_NAME = re.compile(rf"(KEY|(^|_)({'|'.join(_VARIABLE_WORDS)}))(_|$)", re.I)
_PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:[^/@\s]+@")
# A value such as "disabled" or a path would be found everywhere, and is no secret.
_PLAIN_WORD_OR_PATH = re.compile(r"[a-z]{0,15}|.{0,7}|[/~].*")


def words_of(name: str) -> list[str]:
    """The words of a name in any style, such as `apiKey` or `API_KEY`, in lower case."""
    return [word.lower() for word in _NAME_WORDS.findall(name)]


def is_secret_name(name: str) -> bool:
    """Whether a variable's name alone says that it holds a secret."""
    return bool(_SECRET_NAME.search(name))


def is_secret_variable(name: str, value: str) -> bool:
    """Whether a variable holds a URL with a password, or a likely value under a secret's name."""
    if _PASSWORD_IN_URL.search(value):
        return True
    return is_secret_name(name) and not _PLAIN_WORD_OR_PATH.fullmatch(value)


def secret_values(environment: Mapping[str, str]) -> set[str]:
    return {value for name, value in environment.items() if is_secret_variable(name, value)}


def is_secret(name: str, value: str) -> bool:
    """As `is_secret_variable`, and also for an issuer's shape under any name."""
    return is_secret_variable(name, value) or bool(find_secrets(os.fsencode(value)))


def is_secret_field(name: str, value: str = "") -> bool:
    """For a header, a parameter or a JSON field. With no value, only a certain name counts."""
    shortest = _shortest_secret_field(name[-64:])
    return shortest is not None and len(value) >= shortest


def _shortest_secret_field(name: str) -> int | None:
    """Not cached: sandboxes choose these names, and trials share a parser."""
    *before, last = words_of(name) or [""]
    if _HTTP_CURSORS.intersection(before):
        return None
    if last in _HTTP_WORDS or (last == "key" and _HTTP_KINDS_OF_KEY.intersection(before)):
        return 0
    is_session = last in _HTTP_WORDS_OF_SESSIONS or (before[-1:], last) == (["session"], "id")
    return 0 if is_session else _HTTP_DOUBTFUL.get(last)


# `$TOKEN` and `$(cat file)` name a secret without holding it.
_REFERENCE = r"\$(?:[{(]|[A-Za-z_]\w{0,80}+(?![$!#%*]))"
_ARGUMENT = r"""(?<=\0)[^\0]+|(?<=")[^"\n\0]+|(?<=')[^'\n\0]+|[^\s"'\0]+"""
_USER_FLAG = r"(?<![^\s\0])(?:-[a-zA-Z]{0,4}u|-U|--user|--proxy-user)"
# `-u 1000:1000` is an account, and `-U https://...` an address.
_USER = rf"""[\w.@$-]{{0,100}}+:(?!\d{{1,5}}(?![^\s"'\0])|//|{_REFERENCE})"""
_PREFIXES = "|".join(shape.prefix for shape in _SHAPES.values() if shape.prefix)
_SPAN_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"""://[^/:\s"'\0]*+:(?!{_REFERENCE})(?P<secret>[^/\s"\0]+)@""",
        # A token in place of a user's name.
        r"://(?P<secret>[\w-]{20,}+)(?::[\w-]{0,20})?@",
        r"""(?i:\b(?:authorization|cookie))\\?["']?\]?[ \t]{0,8}[:=][ \t]{0,8}+(?:\\?["'])?+"""
        rf"""(?i:(?:basic|bearer|digest|token) +)?+(?!{_REFERENCE})(?P<secret>[^"'\r\n\0]+)""",
        r"\b[Bb]earer[ \0](?![a-z]{1,15}\b)(?P<secret>[\w.~+/=-]{6,})",
        rf"""{_USER_FLAG}[ =]?{_USER}(?P<secret>[^\s"'\0]+)(?<!;)""",
        rf"""{_USER_FLAG}[ =]?(?P<quote>["'\0]){_USER}(?P<secret>(?:(?!(?P=quote))[^\n\0])+)""",
        # The password options of particular programs.
        r"""\b(?:mysql\w{0,8}|mariadb)(?=[ \0])[^\n;|&]{0,200}?[ \0]-p["']?+"""
        rf"(?!{_REFERENCE})(?P<secret>{_ARGUMENT})",
        r"(?:\bsshpass[ \0]-p|\b(?:az|docker|podman|registry)[ \0]login\b[^\n;|&]{0,200}?[ \0]-p"
        r"""|\bredis-cli(?=[ \0])[^\n;|&]{0,200}?[ \0]-a)[ \0]["']?+"""
        rf"(?!{_REFERENCE})(?P<secret>{_ARGUMENT})",
        rf"(?<![\w-])(?P<secret>(?:{_PREFIXES})(?=[a-z_.-]{{0,40}}[A-Z0-9])[\w.-]{{20,}})",
        # An AWS access key is too short for that rule, and a JSON web token has no issuer.
        r"\b(?P<secret>A[KS]IA[A-Z0-9]{16})\b",
        r"(?<![\w-])(?P<secret>eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*)",
    )
]

_URL = re.compile(r"""://[^\s"'<>\0]*""")
_QUERY_VALUE = re.compile(rf"=(?!{_REFERENCE})([^&#]+)")
_KEY_MARKER = re.compile(r"-----(BEGIN|END) [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----")
_KEY_BODY = re.compile(r"(?:(?:\s|\\[rn])++(?:[A-Za-z0-9+/=]{16,}+|[A-Za-z-]{1,20}: .*))*+")

_NAMED = re.compile(
    r"(?<![\w-])(?:(?P<flag>--?[\w-]{1,100}+)(?:[ \t]{1,8}+|\0)(?!-)"
    r"""|(?P<name>[\w-]{1,100}+)(?P<link>\\?["']?\]?[ \t]{0,8}[:=](?![:=])[ \t]{0,8}+))"""
)
_VALUE = re.compile(
    r"""(?<=\0)(?P<argument>[^\0]+)|\\"(?P<escaped>[^"\n\0]*)|"(?P<double>(?:\\.|[^"\n\0])*+)"""
    r"""|'(?P<single>[^'\n\0]*)|(?P<bare>(?:\\ |[^\s"'\0])++)"""
)
_SCRIPT_FLAG = re.compile(r"-[a-z]{0,3}c[ \0]?$")
_IS_REFERENCE = re.compile(_REFERENCE)
_CODE = re.compile(r"[A-Za-z_][\w.]{0,80}[(\[]|[{\[(]")
_WORD = re.compile(r"[A-Za-z_.]{1,15}|\W+")
_REST_OF_ARGUMENT = {mark: re.compile(rf"[^{mark}\n\0]*") for mark in "\"'\0"}


def secret_spans(text: str) -> Iterator[Span]:
    """Where a text may hold a secret. A NUL separates a command's arguments."""
    for pattern in _SPAN_PATTERNS:
        yield from (match.span("secret") for match in pattern.finditer(text))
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
    *before, last = words_of(name) or [""]
    if before[:1] == ["no"]:
        return False
    if last == "key":
        return bool(before) and (name.isupper() or before[-1] in _TEXT_KINDS_OF_KEY)
    if last in ("pass", "pat", "pwd"):
        return name == "--pass" or (bool(before) and name.isupper())
    return last.endswith(_TEXT_WORDS)


def _is_code_or_prose(name: str, value: str) -> bool:
    """Such as `token = next(tokens)` or `unexpected token: else`."""
    is_password = name.lower().endswith(("password", "passwd", "passphrase"))
    return bool(_CODE.match(value) or (_WORD.fullmatch(value) and not is_password))


def _end_of_argument(text: str, name: int, end: int) -> int:
    """The value in `-e "PASSWORD=a b"` has a space, and that in `sh -c "TOKEN=a make"` has not."""
    rest = _REST_OF_ARGUMENT.get(text[name - 1 : name])
    if rest is None or _SCRIPT_FLAG.search(text[max(0, name - 8) : name - 1]):
        return end
    match = rest.match(text, end)
    return match.end() if match else end


_NEAR = 600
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
_RUNS = [
    alphabet[start : start + 8]
    for alphabet in (string.ascii_lowercase, "01234567890")
    for start in range(len(alphabet) - 7)
]


@dataclass(frozen=True, slots=True)
class Secret:
    """A value that has the exact shape of its `kind`."""

    kind: str
    offset: int
    value: str = field(repr=False)


def fingerprint(value: str) -> str:
    """Stretched, since a password may be guessable and a waiver is published."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(value), b"tightbox", 10_000).hex()[:12]


def find_secrets(data: bytes) -> list[Secret]:
    """What has an issuer's exact shape and is no placeholder, in order."""
    found: dict[tuple[str, int], Secret] = {}
    kinds, anchors = _anchors()
    for number, ends in anchors.ends(data).items():
        for end in ends:
            for secret in _around(kinds[number], data, end):
                found.setdefault((secret.kind, secret.offset), secret)
    # A token in a URL is one secret.
    tokens = {each.offset for each in found.values() if each.kind != URL_PASSWORD}
    kept = (
        each for each in found.values() if each.kind != URL_PASSWORD or each.offset not in tokens
    )
    return sorted(kept, key=lambda each: each.offset)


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
    if _SHAPES[kind].has_fixed_length and text[end : end + 1].isalnum():
        return None
    is_too_plain = len(value) < _SHORTEST_TOKEN or len(set(value)) < 8
    return None if is_too_plain or is_filler(text[start:end]) else value


def _password_in(match: re.Match[str]) -> str | None:
    password, host = match[1], _HOST.match(match.string, match.end())
    if not host or _RESERVED_HOST.search(host[0].lower()) or not password.isprintable():
        return None
    if len(password) < 8 or _STAND_IN_PASSWORD.search(password) or is_filler(password):
        return None
    return match[0] + host[0]


def _key_after(header: re.Match[str]) -> str | None:
    """A header alone is what any parser of keys holds."""
    match = _PEM_KEY_BODY.match(header.string, header.end())
    if not match or "-----END" in header.string[header.end() : match.start("body")]:
        return None
    body = re.sub(_LINE_BREAK, "", match["body"])
    return body if len(set(body)) >= 16 else None


def is_filler(value: str) -> bool:
    """Whether it holds a word such as `example`, or eight repeated or consecutive characters."""
    lowered = value.lower()
    return bool(_PLACEHOLDER.search(value)) or any(run in lowered for run in _RUNS)


@cache
def _anchors() -> tuple[list[str], Anchors]:
    kinds = [kind for kind, shape in _SHAPES.items() if shape.anchor]
    return kinds, Anchors([_SHAPES[kind].anchor.encode() for kind in kinds])


@cache
def _patterns(kind: str) -> list[re.Pattern[str]]:
    patterns = [re.compile(each, re.ASCII) for each in _SHAPES[kind].patterns]
    if detector := _SHAPES[kind].detector:
        module, _, name = detector.partition(".")
        # Imported late, since detect-secrets is heavy and a plain run needs none of it.
        patterns += getattr(import_module(f"detect_secrets.plugins.{module}"), name).denylist
    return patterns
