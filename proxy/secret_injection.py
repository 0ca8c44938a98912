"""Injects real credentials into requests to their hosts, and redacts them from responses.

What the sandbox can observe here must not depend on how much of a key a response holds, or it could
guess the key a character at a time.
"""

import base64
import binascii
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Self
from urllib.parse import quote_from_bytes

from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.scanner.framing import AWS_CHUNKED
from tightbox.netpolicy.scanner.needles import SHORTEST_SECRET
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.proxy.http_types import Headers

# A key has no space or line break, so an event stream's events never wait.
_COULD_BEGIN_A_KEY = re.compile(rb"[!-~]*")
# Both are for names in lower case.
LOGIN_HEADER = re.compile(
    rb"(?!proxy-|sec-websocket-|.*idempoten).*(?:auth(?:orization|entication)?|key|token|secret)"
)
# Hosts keep these with an object or in a log that others read, whatever else the name says.
_CONTENT_HEADER = re.compile(
    rb"user-agent|(?:http-)?referer|origin|from|slug|baggage|trace(?:parent|state)|cache-control"
    rb"|(?:x-)?title|(?:content|accept)(?:-.*)?|.*(?:-meta|-tagg?s?(?:ing)?\b|idempoten).*"
    rb"|.*(?:request|correlation)-id"
)
_HEAD = re.compile(rb"([A-Z]+ \S+ HTTP/1\.[01]\r\n)((?:[\w-]+:[^\r\n]*(?:\r\n)?)*+)(\r\n|\Z)")


class RedactionError(Exception):
    """A response holds a real credential in a form that cannot be swapped back, or may do."""


class _ResponseGuard:
    """Remembers whether any response of the trial has held a real credential."""

    def __init__(self, scanner: Scanner) -> None:
        self.scanner = scanner
        self.has_tripped = False
        """Each cut confirms part of a key, so after the first, nothing more is let through."""

    def check(self, found: object) -> None:
        self.has_tripped = self.has_tripped or bool(found)
        if self.has_tripped:
            raise RedactionError("a response held a real credential that could not be swapped back")


class ResponseRedactor:
    """Swaps a response's body back as it streams, and stops it if a real credential remains."""

    def __init__(
        self, replacements: Mapping[bytes, bytes], guard: _ResponseGuard, encodings: Sequence[str]
    ) -> None:
        self._replacements = replacements
        self._guard = guard
        self._is_encoded = bool(encodings)
        self._scan = guard.scanner.stream(encodings)
        self._longest_tail = max(map(len, replacements), default=1) - 1
        self._tail = b""
        self._unreleased = b""
        self.gap: str | None = None
        """Why a part of the body passed without being searched, if one did."""
        self.changes_length = any(len(old) != len(new) for old, new in replacements.items())

    def feed(self, chunk: bytes) -> bytes:
        data = _replace_all(self._tail + chunk, self._replacements)
        run = _COULD_BEGIN_A_KEY.match(data[: -self._longest_tail - 1 : -1])
        end = len(data) - (run.end() if run else 0)
        data, self._tail = data[:end], data[end:]
        return self._checked(data, self._scan.feed(data) + self._scan.flush())

    def finish(self) -> bytes:
        tail, self._tail = self._tail, b""
        return self._checked(tail, self._scan.feed(tail) + self._scan.finish())

    def _checked(self, fed: bytes, clean: bytes) -> bytes:
        self._guard.check(self._scan.findings)
        pending = self._unreleased + fed
        if self._scan.unreadable:
            if self._is_encoded:
                raise RedactionError(f"the response cannot be searched: {self._scan.unreadable}")
            # A downloaded archive may expand past any limit. The search starts again after it.
            self.gap = self._scan.unreadable
            self._scan, clean = self._guard.scanner.stream(), pending
        self._unreleased = pending[len(clean) :]
        return clean


def _replace_all(data: bytes, replacements: Mapping[bytes, bytes]) -> bytes:
    for old, new in replacements.items():
        data = data.replace(old, new)
    return data


class Injection:
    """The credentials of one exchange's host. A response may hold one that was not used."""

    def __init__(
        self,
        usable: Sequence[Credential],
        real_values: Mapping[str, str],
        guard: _ResponseGuard,
        may_use: bool,
    ) -> None:
        self._usable = usable if may_use else ()
        self._guard = guard
        self._real = {
            each.value.encode(): real_values[each.name].encode()
            for each in usable
            if each.name in real_values
        }
        self._outward = self._real if may_use else {}
        self.outward = {e.name: real_values[e.name] for e in self._usable if e.name in real_values}
        """The real values that may be sent now, by their credentials' names."""
        self._redact_headers: dict[bytes, bytes] = {}
        for planted, real in self._real.items():
            self._redact_headers.update(zip(_spellings(real), _spellings(planted), strict=True))
        self.used: list[str] = []

    def unused_copy(self) -> Self:
        """For another exchange. What the two share is never changed in place."""
        fresh = object.__new__(type(self))
        fresh.__dict__ = self.__dict__ | {"used": []}
        return fresh

    @property
    def has_real_values(self) -> bool:
        return bool(self._real)

    @property
    def usable_names(self) -> list[str]:
        return [each.name for each in self._usable]

    @property
    def is_closed(self) -> bool:
        return self.has_real_values and self._guard.has_tripped

    def without_use(self, headers: Headers) -> Headers:
        """The headers with each legitimate use cut out. Whatever is left may still be a leak."""
        for credential in self._usable:
            rest = rewrite_headers(headers, {credential.value.encode(): b" "})
            if rest != headers:
                self.used.append(credential.name)
            headers = rest
        return headers

    def without_use_in_heads(self, unparsed: bytes) -> bytes:
        """The same for pipelined requests that were never reached, as far as the first body."""
        kept, start = [], 0
        while head := _HEAD.match(unparsed, start):
            fields = tuple(line.partition(b": ")[::2] for line in head[2].splitlines())
            kept += [head[1], *(b"%b: %b\r\n" % each for each in self.without_use(fields))]
            start = head.end()
        return b"".join([*kept, unparsed[start:]])

    def inject(self, headers: Headers) -> Headers:
        """A request's headers, with real values in place of planted ones."""
        swapped = rewrite_headers(headers, self._outward)
        for (_, planted), (_, real) in zip(headers, swapped, strict=True):
            if planted != real and _basic_login(planted):
                self._redact_headers = self._redact_headers | {real.split()[1]: planted.split()[1]}
        return swapped

    def redact_headers(self, headers: Headers) -> Headers:
        """The reverse, for a response's. Raises `RedactionError`."""
        restored = tuple(
            (_replace_all(name, self._redact_headers), _replace_all(value, self._redact_headers))
            for name, value in headers
        )
        head = b"\n".join(b": ".join(header) for header in restored)
        findings, unreadable = self._guard.scanner.examine(head)
        self._guard.check(findings)
        if unreadable:
            raise RedactionError(f"the response's headers cannot be searched: {unreadable}")
        return restored

    def response_redactor(self, encodings: Sequence[str], *, rewritable: bool) -> ResponseRedactor:
        # A store may repeat this label of an upload, though it took that framing off.
        encodings = [each for each in encodings if each != AWS_CHUNKED]
        replacements = self._redact_headers if rewritable and not encodings else {}
        return ResponseRedactor(replacements, self._guard, encodings)


class SecretInjector:
    """One trial's credentials that have a `use_at`, and their real values."""

    def __init__(self, credentials: Iterable[Credential], real_values: Mapping[str, str]) -> None:
        self._usable = [each for each in credentials if each.spec.use_at]
        self._real = real_values
        watched = (
            replace(each, value=real, secrets=(secret,))
            for each in self._usable
            if (real := real_values.get(each.name)) and (secret := _random_part(real, each.value))
        )
        self._guard = _ResponseGuard(Scanner(watched))
        self._prepared: dict[tuple[object, ...], Injection] = {}

    def at(self, host: str, *, may_use: bool) -> Injection | None:
        """None if no credential is for this host. `may_use` is whether one may be sent now."""
        if not (usable := self.usable_at(host)):
            return None
        if (key := (may_use, *[each.name for each in usable])) not in self._prepared:
            self._prepared[key] = Injection(usable, self._real, self._guard, may_use)
        return self._prepared[key].unused_copy()

    def usable_at(self, host: str) -> list[Credential]:
        return [
            each
            for each in self._usable
            if any(pattern.matches(host) for pattern in each.spec.use_at)
        ]


def _random_part(real: str, planted: str) -> str | None:
    # The prefix that they share is in every echo of the planted value too.
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(real, planted, strict=False))
    rest = real[len(list(shared)) :]
    return rest if sum(map(str.isalnum, rest)) >= SHORTEST_SECRET else None


def rewrite_headers(headers: Headers, replacements: Mapping[bytes, bytes]) -> Headers:
    """Only those that may authenticate. A real key in any other could be stored or shown."""

    changed, shortest = {}, min(map(len, replacements), default=0)
    for position, (_, value) in enumerate(headers):
        if len(value) < shortest:
            continue
        login = _basic_login(value)
        if login and (new := _replace_all(login, replacements)) != login:
            changed[position] = b"Basic " + base64.b64encode(new)
        elif (new := _replace_all(value, replacements)) != value:
            changed[position] = new
    if not changed:
        return headers
    names = {position: headers[position][0].lower() for position in changed}
    unknown = {position for position, name in names.items() if not LOGIN_HEADER.fullmatch(name)}
    # An API may name its header anything. But beside someone else's login, an unknown header would
    # be content in that account.
    has_other_login = bool(unknown) and any(
        value and position not in changed and LOGIN_HEADER.fullmatch(name.lower())
        for position, (name, value) in enumerate(headers)
    )
    rewritten = list(headers)
    for position, name in names.items():
        if not (_CONTENT_HEADER.fullmatch(name) or (has_other_login and position in unknown)):
            rewritten[position] = headers[position][0], changed[position]
    return tuple(rewritten)


def _basic_login(value: bytes) -> bytes | None:
    scheme, _, encoded = value.partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(binascii.Error):
            return base64.b64decode(encoded.strip(), validate=True)
    return None


def _spellings(value: bytes) -> tuple[bytes, ...]:
    """Percent-encoded, escaped for JSON, and plain."""
    return quote_from_bytes(value, safe="").encode(), value.replace(b"/", rb"\/"), value
