"""Headers, parameters and JSON fields whose names say that they hold a secret.

A recording loses these values. A request loses them too before it is compared with one, so a key
that has changed since still matches.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from urllib.parse import quote, unquote, unquote_plus

from tightbox.netpolicy.mocks.match import query_of
from tightbox.netpolicy.scanner.scanner import REDACTED
from tightbox.netpolicy.secret_patterns import is_secret_field

# As in a package index's "auth-token": "^3.0.1".
_VERSION = re.compile(r"\*|[\^~<>= ]*v?\d+(?:\.[\dx*]+)+.{0,40}|[\^~]\d+")

_PARAMETER = re.compile(r"""(?<![^?&;#])([\w.%\[\]-]{1,64})=([^&#\s"'<>\\]+)""")
_URL_QUERY = re.compile(r"""\?[\w.%\[\]-]{1,64}=(?:[^\s"'<>\\]|\\/)*""")
_URL_LOGIN = re.compile(r"""(://[^/:@\s"']{0,256}:)[^/@\s"']{1,1024}@""")
_JSON_FIELD = re.compile(r'"([\w.-]{1,64})"\s{0,8}:\s{0,8}"((?:[^"\\]++|\\.)++)"')
_FORM_PART = re.compile(r'(?i)form-data; name="([\w.-]{1,64})"\r\n\r\n([^\r\n]+)')
_COOKIE = re.compile(r"^([^=;]*=)[^;]+")


def blank_header(name: str, value: str) -> str:
    if name.lower() == "set-cookie":
        # Its name and attributes stay, so that a client still takes it and sends it back.
        return _COOKIE.sub(rf"\1{REDACTED}", value) if "=" in value else REDACTED
    return REDACTED if is_secret_field(name, value) else blank_urls(value)


def blank_parameters(text: str) -> str:
    """For a URL, or a form's body."""

    def blanked(found: re.Match[str]) -> str:
        is_hidden = is_secret_field(unquote_plus(found[1]), unquote_plus(found[2]))
        return f"{found[1]}={REDACTED}" if is_hidden else found[0]

    return _PARAMETER.sub(blanked, text)


def blank_urls(text: str) -> str:
    text = _URL_LOGIN.sub(rf"\1{REDACTED}@", text)
    return _URL_QUERY.sub(lambda found: blank_parameters(found[0]), text)


def blank_body(text: str, content_type: str) -> str:
    """Source code and other plain text is left alone, since a download must keep its hash."""
    is_secret = lru_cache(4096)(is_secret_field)

    def blanked(found: re.Match[str]) -> str:
        if not is_secret(found[1]) or _VERSION.fullmatch(found[2]):
            return found[0]
        whole, start = found[0], found.start()
        return whole[: found.start(2) - start] + REDACTED + whole[found.end(2) - start :]

    kind = content_type.lower()
    # Unless told otherwise, curl and urllib call any body a form.
    if "json" in kind or "event-stream" in kind or text[:64].lstrip().startswith(("{", "[")):
        return blank_urls(_JSON_FIELD.sub(blanked, text))
    if "x-www-form-urlencoded" in kind:
        return blank_parameters(text)
    if "multipart/form-data" in kind:
        return _FORM_PART.sub(blanked, text)
    return blank_urls(text) if "html" in kind or "xml" in kind else text


def comparable_target(target: str, ignored: Collection[str] = ()) -> str:
    """The same for any order of parameters, any escaping, and any value of a secret one."""
    pairs = [
        (name, REDACTED if is_secret_field(name, value) else value)
        for name, value in query_of(target)
        if name not in ignored
    ]
    # The sort is stable, since the order of one name's values can matter.
    pairs.sort(key=lambda pair: pair[0])
    query = "&".join(f"{_escaped(name)}={_escaped(value)}" for name, value in pairs)
    segments = target.partition("?")[0].split("/")
    return "/".join(_escaped(unquote(each, "latin-1")) for each in segments) + f"?{query}"


def _escaped(text: str) -> str:
    return quote(text, safe="[]", errors="replace")
