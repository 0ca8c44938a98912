"""Finds the field of a query, form or JSON body with which a request authenticates.

A real key that is put anywhere else could be stored or published, so a doubtful field is no use of
a credential, and stays a leak. A field authenticates if its whole value is the credential, its name
says so, and nothing else in the request does that job.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from urllib.parse import quote, unquote_plus

from tightbox.netpolicy.credentials import Credential
from tightbox.proxy.http_types import RequestHead
from tightbox.proxy.secret_injection import rewrite_headers

MAX_BODY = 256 * 1024
_MAX_FIELDS = 4096

# In lower case, and without dashes or underscores.
_SURE_NAMES = re.compile(
    r"(?:x|hapi|subscription|access)?(?:api)?(?<=.)key|(?:access|api|o?auth|private)token"
    r"|clientsecret|appid"
)
# These also name an entry in a store, or a page of a list.
_DOUBTFUL_NAMES = ("key", "token")
_LOGIN_HEADERS = re.compile(rb"authorization|.*(?:api-?key|(?:auth|access|private)-token)")
# With any other character in a name, a server may take the body for JSON, and a field for text.
_FORM_NAME = re.compile(r"[\w.%+*$~:\[\]-]*", re.ASCII)
_JSON_MEMBER = re.compile(r'\s*[{,]\s*"((?:[^"\\]|\\.)*+)"\s*:\s*')


class Place(Enum):
    QUERY = auto()
    FORM = auto()
    JSON = auto()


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
        self._names = {each.value: each.name for each in credentials}
        self._in_headers: set[str] = set()
        self._has_other_login = False
        for header in head.headers:
            held = {
                name
                for value, name in self._names.items()
                if rewrite_headers((header,), {value.encode(): b" "}) != (header,)
            }
            self._in_headers |= held
            if header[1] and not held and _LOGIN_HEADERS.fullmatch(header[0].lower()):
                self._has_other_login = True
        self._body = ""
        self._uses: list[_Use] = []
        if (mark := head.target.find("?")) >= 0 and "#" not in head.target:
            self._add(_pairs(Place.QUERY, head.target, mark + 1))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(use.credential for use in self._uses))

    @property
    def is_in_body(self) -> bool:
        return any(use.field.place is not Place.QUERY for use in self._uses)

    @property
    def may_be_in_body(self) -> bool:
        return self._head.has_body and self._kind_of_body() is not None

    def read_body(self, body: bytes) -> None:
        self._body = text = body.decode("latin-1")
        if self._kind_of_body() is Place.FORM:
            fields = _pairs(Place.FORM, text, 0)
            names = (text[each.start : each.value_start].removesuffix("=") for each in fields)
            self._add(fields if all(map(_FORM_NAME.fullmatch, names)) else [])
        elif any(value in text for value in self._names):
            self._add(_members(text))

    def target(self, values: Mapping[str, str]) -> str:
        """With these values for the credentials that they name, and no repeat of those."""
        return self._rewrite(self._head.target, values, (Place.QUERY,))

    def body(self, values: Mapping[str, str]) -> bytes:
        return self._rewrite(self._body, values, (Place.FORM, Place.JSON)).encode("latin-1")

    def _kind_of_body(self) -> Place | None:
        types = self._head.values(b"content-type")
        if len(types) != 1 or self._head.content_encodings:
            return None
        kind = types[0].partition(b";")[0].strip().lower()
        if kind == b"application/x-www-form-urlencoded":
            return Place.FORM
        # No client is known to repeat its key in JSON, so there a repeat is content.
        is_unsettled = len(self._in_headers.union(self.names)) < len(self._names)
        return Place.JSON if kind == b"application/json" and is_unsettled else None

    def _add(self, fields: list[Field]) -> None:
        # Beside someone else's login, the key would be content in that account.
        self._has_other_login |= any(
            each.value and each.value not in self._names and _is_sure_login(each.name)
            for each in fields
        )
        has_value = any(each.name == "value" for each in fields)
        for field in fields:
            if (credential := self._names.get(field.value)) is None:
                continue
            is_repeat = credential in self._in_headers or credential in self.names
            if is_repeat and field.place is Place.JSON:
                continue
            if self._may_authenticate(field, has_value) and (
                is_repeat or not self._has_other_login
            ):
                self._uses.append(_Use(credential, field, is_repeat))

    def _may_authenticate(self, field: Field, has_value: bool) -> bool:
        if field.name not in _DOUBTFUL_NAMES:
            return bool(_SURE_NAMES.fullmatch(field.name))
        if field.name == "token":
            return True
        methods = {self._head.method, *self._head.overriding_methods}
        is_read = methods <= {"GET", "HEAD"}
        # Google's APIs take `?key=` with a POST.
        is_call = methods == {"POST"} and not has_value
        return field.place is Place.QUERY and (is_read or is_call)

    def _rewrite(self, text: str, values: Mapping[str, str], places: Collection[Place]) -> str:
        parts, kept_from = [], 0
        for use in self._uses:
            field = use.field
            if field.place not in places or (value := values.get(use.credential)) is None:
                continue
            if use.is_repeat:
                parts.append(text[kept_from : field.start])
                kept_from = field.end + 1
            else:
                is_json = field.place is Place.JSON
                parts += [text[kept_from : field.value_start]]
                parts += [json.dumps(value) if is_json else quote(value, safe="")]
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


def _members(text: str) -> list[Field]:
    """The top-level members of a JSON object that are strings. Anything else has none."""
    decoder, fields, end = json.JSONDecoder(), [], 0
    try:
        while member := _JSON_MEMBER.match(text, end):
            value, end = decoder.raw_decode(text, member.end())
            if isinstance(value, str):
                name = _plain(member[1])
                fields.append(Field(Place.JSON, name, value, member.start(), member.end(), end))
        return fields if isinstance(decoder.decode(text), dict) else []
    except (ValueError, RecursionError):
        return []
