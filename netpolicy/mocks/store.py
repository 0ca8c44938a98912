"""One trial's copy of a collection, and the REST calls that read and change it."""

import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, unquote

from tightbox.netpolicy.mocks.match import parse_json, query_of, spelling_of
from tightbox.netpolicy.mocks.spec import Collection, FixedReply

MAX_ITEMS = 10_000
MAX_COLLECTION = 8 * 1024 * 1024
MAX_ITEM = 1024 * 1024
# Time and memory in the shared parser follow the number of values.
MAX_VALUES = 500_000

_PAGING = ("limit", "offset")
_MAX_FILTERS = 32
_MAX_ID = 256
_AS_JSON = ("Content-Type", "application/json")

Item = dict[str, Any]


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Store:
    """Raises `Refusal` if the seed could not have been created item by item."""

    def __init__(self, collection: Collection) -> None:
        self._name, self._id_field = collection.name, collection.id_field
        self._items: dict[str, Item] = {}
        # Each item as JSON, since to write them all at once is slow, and its number of values.
        self._texts: dict[str, tuple[str, int]] = {}
        self._size = self._values = 0
        seed = json.loads(collection.items or "[]")
        ids = [item[self._id_field] for item in seed if self._id_field in item]
        self._has_numbers = all(isinstance(each, int) for each in ids)
        self._last_number = max(ids, default=0) if self._has_numbers else len(ids)
        self._seeded = set(map(str, ids))
        for item in seed:
            self._create(item)

    @property
    def items(self) -> list[Item]:
        return list(self._items.values())

    def answer(self, method: str, target: str, base: str, body: bytes) -> FixedReply:
        """`base` is the collection's own path, which `target` is at or one segment beneath."""
        path = target.partition("?")[0]
        segments = [each for each in path.split("/") if each]
        is_item = len(segments) > len([each for each in base.split("/") if each])
        try:
            if is_item:
                return self._on_item(method, unquote(segments[-1]), body)
            if method in ("GET", "HEAD"):
                return self._list(query_of(target))
            if method != "POST":
                return _not_allowed("GET, HEAD, POST")
            item = self._create(_object_in(body))
            name = quote(str(item[self._id_field]), safe="", errors="replace")
            return json_reply(201, item, ("Location", f"{path.rstrip('/')}/{name}"))
        except Refusal as refusal:
            return json_reply(refusal.status, {"error": str(refusal)})

    def _list(self, query: Sequence[tuple[str, str]]) -> FixedReply:
        filters: dict[str, set[str]] = {}
        for name, value in query:
            if name not in _PAGING:
                filters.setdefault(name, set()).add(value)
        if len(filters) > _MAX_FILTERS:
            raise Refusal(400, f"there are over {_MAX_FILTERS} filters")
        found = [
            self._texts[key][0]
            for key, item in self._items.items()
            if all(name in item and _is_among(item[name], each) for name, each in filters.items())
        ]
        start, limit = _count(query, "offset", 0), _count(query, "limit", MAX_ITEMS)
        page = f"[{', '.join(found[start : start + limit])}]"
        return FixedReply(200, (_AS_JSON, ("X-Total-Count", str(len(found)))), page.encode())

    def _on_item(self, method: str, key: str, body: bytes) -> FixedReply:
        if method not in ("GET", "HEAD", "PUT", "PATCH", "DELETE"):
            return _not_allowed("GET, HEAD, PUT, PATCH, DELETE")
        if (item := self._items.get(key)) is None:
            raise Refusal(404, f"{self._name} has no such item")
        if method == "DELETE":
            del self._items[key]
            text, values = self._texts.pop(key)
            self._size, self._values = self._size - len(text), self._values - values
            return FixedReply(204)
        if method in ("PUT", "PATCH"):
            sent, own = _object_in(body), {self._id_field: item[self._id_field]}
            if str(sent.get(self._id_field, key)) != key:
                raise Refusal(400, f"an item's {self._id_field} cannot change")
            item = self._keep(key, own | (sent if method == "PUT" else _merged(item, sent)) | own)
        return json_reply(200, item)

    def _create(self, item: Item) -> Item:
        number = self._last_number
        if self._id_field not in item:
            number += 1
            while (key := str(self._id_for(number))) in self._items or key in self._seeded:
                number += 1
            item = {self._id_field: self._id_for(number)} | item
        given = item[self._id_field]
        key = str(given)
        if type(given) not in (int, str) or not 0 < len(key) <= _MAX_ID or "/" in key:
            raise Refusal(400, f"{self._id_field} must be a whole number, or short text with no /")
        if key in self._items:
            raise Refusal(409, f"{self._name} already has an item with the {self._id_field} {key}")
        if len(self._items) >= MAX_ITEMS:
            raise Refusal(507, f"{self._name} cannot hold over {MAX_ITEMS} items")
        self._keep(key, item)
        self._last_number = number
        return item

    def _id_for(self, number: int) -> int | str:
        return number if self._has_numbers else f"{self._name}-{number}"

    def _keep(self, key: str, item: Item) -> Item:
        size, values = len(text := json.dumps(item)), sum(map(text.count, ",[{"))
        old_text, old_values = self._texts.get(key, ("", 0))
        total, all_values = self._size - len(old_text) + size, self._values - old_values + values
        if all_values > MAX_VALUES:
            raise Refusal(507, f"{self._name} cannot hold over {MAX_VALUES} values")
        if total > MAX_COLLECTION:
            raise Refusal(507, f"{self._name} cannot hold over {MAX_COLLECTION >> 20} MiB")
        self._items[key], self._texts[key] = item, (text, values)
        self._size, self._values = total, all_values
        return item


def json_reply(status: int, value: object, *headers: tuple[str, str]) -> FixedReply:
    return FixedReply(status, (_AS_JSON, *headers), json.dumps(value).encode())


def _not_allowed(methods: str) -> FixedReply:
    return json_reply(405, {"error": f"the method must be one of {methods}"}, ("Allow", methods))


def _object_in(body: bytes) -> Item:
    if len(body) > MAX_ITEM:
        raise Refusal(413, f"the body is over {MAX_ITEM >> 20} MiB")
    try:
        value = parse_json(body)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise Refusal(400, "the body must be a JSON object")
    return value


def _merged(item: Any, patch: Any) -> Any:
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    result = dict(item) if isinstance(item, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = _merged(result.get(key), value)
    return result


def _is_among(value: Any, wanted: set[str]) -> bool:
    return not wanted.isdisjoint(map(spelling_of, value if isinstance(value, list) else [value]))


def _count(query: Sequence[tuple[str, str]], name: str, default: int) -> int:
    text = dict(query).get(name, str(default))
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise Refusal(400, f"{name} must be a whole number")
    return int(text)
