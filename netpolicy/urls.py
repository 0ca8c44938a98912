"""From a typed URL to the request that a client would send for it."""

import re
from urllib.parse import quote

from tightbox.netpolicy.names import BadName, split_authority
from tightbox.netpolicy.request import HTTP_TOKEN, Request

SCHEME_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}

_URL = re.compile(r"(?:([A-Za-z][\w+.-]*)://)?([^/?#]*)(.*)", re.DOTALL)
_VISIBLE_ASCII = "".join(map(chr, range(0x21, 0x7F)))


class BadUrl(ValueError):
    """The message is a finished one: the cause, then the remedy."""


def split_url(text: str) -> tuple[str, str, str]:
    """The lower-case scheme, the authority and the rest. Any of them may be empty."""
    scheme, authority, rest = _URL.findall(text)[0]
    return scheme.lower(), authority, rest


def request_for(method: str, url: str) -> Request:
    """With no scheme, the URL is taken as HTTPS. Dot segments are kept, as the proxy sees them."""
    method = method.strip().upper()
    if not HTTP_TOKEN.fullmatch(method):
        raise BadUrl("The method is not valid. Write one like GET, before the URL.")
    scheme, authority, rest = split_url(url.strip())
    scheme = scheme or "https"
    if scheme not in SCHEME_PORTS:
        raise BadUrl(
            f"Only HTTP has requests, not {scheme}. Start the URL with http:// or https://, "
            'or ask about "TCP host:port".'
        )
    if "\\" in authority:
        raise BadUrl("Clients disagree on a host with a backslash. Use a slash.")
    try:
        host, port = split_authority(authority.rpartition("@")[2])
    except BadName as error:
        raise BadUrl(
            f"The URL's host is not valid: {error}. Write a URL like https://example.com/path."
        ) from None
    target = quote(rest.partition("#")[0], safe=_VISIBLE_ASCII, errors="surrogateescape")
    return Request(
        scheme=scheme.replace("ws", "http"),
        host=host,
        port=port or SCHEME_PORTS[scheme],
        method=method,
        target=target if target.startswith("/") else f"/{target}",
        websocket=scheme.startswith("ws"),
    )


def endpoint_for(text: str) -> tuple[str, int]:
    """The host and port of `host:port`, with or without a scheme."""
    _, authority, _ = split_url(text.strip())
    try:
        host, port = split_authority(authority.rpartition("@")[2])
    except BadName as error:
        raise BadUrl(f"The host is not valid: {error}. Write db.example.com:5432.") from None
    if port is None:
        raise BadUrl("A connection needs a port. Write one like db.example.com:5432.")
    return host, port
