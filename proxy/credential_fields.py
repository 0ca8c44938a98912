"""Finds the field of a query or form with which a request authenticates.

A real key that is put anywhere else could be stored or published, so a doubtful field is no use of
a credential, and stays a leak. A field authenticates if its whole value is the credential, its name
says so, and nothing else in the request does that job. A client can leave its header out, so where
a name may also be content, the credential's kind decides. JSON holds no login: hosts store it all.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from urllib.parse import quote, unquote_plus

from tightbox.netpolicy.credentials import Credential, CredentialKind
from tightbox.netpolicy.paths import RequestPath
from tightbox.netpolicy.presets.model_endpoints import is_model_call
from tightbox.proxy.http_types import RequestHead
from tightbox.proxy.secret_injection import LOGIN_HEADER, rewrite_headers

MAX_BODY = 256 * 1024
_MAX_FIELDS = 4096

# In lower case, and without dashes or underscores.
_SURE_NAMES = re.compile(
    r"(?:x|hapi|subscription|access)?(?:api)?(?<=.)key|(?:access|api|o?auth|private)token"
    r"|clientsecret|appid"
)
# These also name an entry in a store or a device, so in a write only their issuers take them.
_DOUBTFUL_NAMES = {"key": CredentialKind.GOOGLE, "token": CredentialKind.SLACK}
# With any other character in a name, a server may take the body for JSON, and a field for text.
_FORM_NAME = re.compile(r"[\w.%+*$~:\[\]-]*", re.ASCII)
_BOUNDARY = re.compile(rb'(?i)multipart/form-data\s*;.*?\bboundary="?([^";\s]{1,70})')
_PART_NAME = re.compile(rb'(?im)^content-disposition: *form-data; *name="?([\w-]+)"?\r$')


class Place(Enum):
    QUERY = auto()
    FORM = auto()


@dataclass(frozen=True, slots=True)
class Field:
    place: Place
    name: str
    value: str
    # Where the field starts, where its value does, and where both end.
    start: int
    value_start: int
    end: int


@dataclass(frozen=True, slots=True)
class _Use:
    credential: str
    field: Field
    is_repeat: bool
    """The credential is in a header or an earlier field too, so the server can do without it."""


class CredentialFields:
    """The uses of these credentials in one request. `read_body` adds those of its body."""

    def __init__(self, head: RequestHead, credentials: Iterable[Credential]) -> None:
        self._head = head
        self._credentials = {each.value: each for each in credentials}
        types = head.values(b"content-type")
        is_plain = head.has_body and len(types) == 1 and not head.content_encodings
        self._type = types[0] if is_plain else b""
        self._body = ""
        self._uses: list[_Use] = []
        self._kinds_needed: dict[str, str] = {}
        if (mark := head.target.find("?")) >= 0 and "#" not in head.target:
            self._add(_pairs(Place.QUERY, head.target, mark + 1))

    # Most requests have no field that could be a login, and never need these two.

    @cached_property
    def _in_headers(self) -> dict[str, bytes]:
        headers = self._head.headers
        return {
            each.name: value.encode()
            for value, each in self._credentials.items()
            if rewrite_headers(headers, {value.encode(): b" "}) != headers
        }

    @cached_property
    def _has_other_login(self) -> bool:
        return bool(self._in_headers) or any(
            value and LOGIN_HEADER.fullmatch(name.lower()) for name, value in self._head.headers
        )

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(use.credential for use in self._uses))

    @property
    def is_in_body(self) -> bool:
        return any(use.field.place is not Place.QUERY for use in self._uses)

    @property
    def may_be_in_body(self) -> bool:
        return self._is_form or bool(_BOUNDARY.match(self._type) and self._in_headers)

    @property
    def _is_form(self) -> bool:
        return self._type.partition(b";")[0].strip().lower() == b"application/x-www-form-urlencoded"

    def is_sole_login(self, values: Mapping[str, str]) -> bool:
        """Whether one of these values would go into a field."""
        return any(use.credential in values and not use.is_repeat for use in self._uses)

    def remedy(self, credential: str) -> str:
        """What to change, where a credential in the URL or body was no use of it."""
        if field := self._kinds_needed.get(credential):
            kind = _DOUBTFUL_NAMES[field]
            return f'if "{field}" is how this host takes a login, give {credential} kind: {kind}'
        return "this host may get it only as a login, so send it in a header such as Authorization"

    def without_repeated_part(self, start: bytes, names: Iterable[str]) -> bytes:
        """The start of a multipart form, less a field that repeats one of these from a header."""
        values = [self._in_headers[name] for name in names if name in self._in_headers]
        if not (values and (boundary := _BOUNDARY.match(self._type))):
            return start
        mark, value = re.escape(b"--" + boundary[1]), b"|".join(map(re.escape, values))
        lines = rb"(?:[\w-]{1,40}:[^\r\n]{0,200}\r\n){1,4}"
        part = rb"(?m)^%b\r\n(%b)\r\n(?:%b)\r\n(?=%b)" % (mark, lines, value, mark)
        if (found := re.search(part, start)) and (field := _PART_NAME.search(found[1])):
            name = _plain(field[1].decode())
            if name == "token" or _SURE_NAMES.fullmatch(name):
                return start[: found.start()] + start[found.end() :]
        return start

    def read_body(self, body: bytes) -> None:
        if self._is_form:
            self._body = text = body.decode("latin-1")
            fields = _pairs(Place.FORM, text, 0)
            names = (text[each.start : each.value_start].removesuffix("=") for each in fields)
            self._add(fields if all(map(_FORM_NAME.fullmatch, names)) else [])

    def target(self, values: Mapping[str, str]) -> str:
        """With these values for the credentials that they name, and no repeat of those."""
        return self._rewrite(self._head.target, values, Place.QUERY)

    def body(self, values: Mapping[str, str]) -> bytes:
        return self._rewrite(self._body, values, Place.FORM).encode("latin-1")

    def _add(self, fields: list[Field]) -> None:
        # Beside someone else's login, the key would be content in that account.
        self._has_other_login |= any(
            each.value and each.value not in self._credentials and _is_sure_login(each.name)
            for each in fields
        )
        for field in fields:
            if (credential := self._credentials.get(field.value)) is None:
                continue
            is_repeat = credential.name in self._in_headers or credential.name in self.names
            if self._may_authenticate(field, credential, is_repeat=is_repeat):
                self._uses.append(_Use(credential.name, field, is_repeat))

    def _may_authenticate(self, field: Field, credential: Credential, *, is_repeat: bool) -> bool:
        if self._has_other_login and not is_repeat:
            return False
        if field.name not in _DOUBTFUL_NAMES:
            return bool(_SURE_NAMES.fullmatch(field.name))
        methods = {self._head.method, *self._head.overriding_methods}
        if field.place is Place.QUERY and methods <= {"GET", "HEAD"}:
            return True
        if field.name == "key" and (field.place, methods) != (Place.QUERY, {"POST"}):
            return False
        # A repeat is dropped, and a mere canary has no real value to lose.
        if is_repeat or not credential.spec.real_from_env:
            return True
        if credential.spec.kind is _DOUBTFUL_NAMES[field.name]:
            return True
        readings = RequestPath(self._head.target).readings or [()]
        if field.name == "key" and all(is_model_call("POST", each) for each in readings):
            return True
        self._kinds_needed[credential.name] = field.name
        return False

    def _rewrite(self, text: str, values: Mapping[str, str], place: Place) -> str:
        if not self._uses:
            return text
        parts, kept_from = [], 0
        for use in self._uses:
            field = use.field
            if field.place is not place or (value := values.get(use.credential)) is None:
                continue
            if use.is_repeat:
                parts.append(text[kept_from : field.start])
                kept_from = field.end + 1
            else:
                parts += [text[kept_from : field.value_start], quote(value, safe="")]
                kept_from = field.end
        if kept_from <= len(text):
            return "".join([*parts, text[kept_from:]])
        # The last field has gone, and so does the mark before it.
        return "".join(parts)[:-1]


def _is_sure_login(name: str) -> bool:
    # An application's id or secret is often sent beside the key.
    return name not in ("appid", "clientsecret") and bool(_SURE_NAMES.fullmatch(name))


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _pairs(place: Place, text: str, start: int) -> list[Field]:
    fields: list[Field] = []
    for pair in text[start:].split("&") if text.count("&") < _MAX_FIELDS else ():
        name, _, value = pair.partition("=")
        end = start + len(pair)
        name = _plain(unquote_plus(name))
        fields.append(Field(place, name, unquote_plus(value), start, end - len(value), end))
        start = end + 1
    return fields
