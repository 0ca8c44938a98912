import json

import pytest

from tightbox.netpolicy.credentials import CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.mocks import store
from tightbox.netpolicy.mocks.spec import Collection
from tightbox.netpolicy.mocks.store import Store
from tightbox.proxy.mocks.har_export import Scrubber

SEED = [{"id": 4, "state": "open", "tags": ["a"]}, {"id": 2, "state": "done", "urgent": True}]


def tickets(seed=SEED):
    kept = Store(Collection("tickets", items=json.dumps(seed)))

    def call(method, rest="", body=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        reply = kept.answer(method, f"/v1/tickets{rest}", "/v1/tickets", data)
        return reply.status, json.loads(reply.body or "null")

    return call


def test_items_are_created_replaced_patched_and_deleted():
    call = tickets()
    assert call("POST", "", {"a": {"b": 1, "c": 2}}) == (201, {"id": 5, "a": {"b": 1, "c": 2}})
    assert call("PATCH", "/5", {"a": {"b": None}, "d": 3})[1] == {"id": 5, "a": {"c": 2}, "d": 3}
    assert call("PUT", "/5", {"e": 4}) == call("GET", "/5") == (200, {"id": 5, "e": 4})
    assert (call("DELETE", "/5")[0], call("GET", "/5")[0]) == (204, 404)
    assert call("POST", "", {})[1] == {"id": 6}
    assert tickets([{"id": "T-1"}])("POST", "", {})[1] == {"id": "tickets-2"}


@pytest.mark.parametrize(
    ("query", "ids"),
    [
        ("", [4, 2]),
        ("state=open", [4]),
        ("state=open&state=done", [4, 2]),
        ("urgent=true&id=2", [2]),
        ("tags=a", [4]),
        ("absent=1", []),
        ("offset=1&limit=1", [2]),
    ],
)
def test_a_list_is_filtered_and_paged(query, ids):
    assert [each["id"] for each in tickets()("GET", f"?{query}")[1]] == ids


@pytest.mark.parametrize(
    ("method", "rest", "body", "status"),
    [
        ("POST", "", {"id": 4}, 409),
        ("POST", "", {"id": [1]}, 400),
        ("POST", "", [], 400),
        ("POST", "", b'{"a": NaN}', 400),
        ("POST", "", b'{"a": 1e999}', 400),
        ("POST", "", b'{"a":' * 40 + b"1" + b"}" * 40, 400),
        pytest.param("POST", "", b" " * (store.MAX_ITEM + 1), 413, id="large"),
        ("PATCH", "/4", {"id": 9}, 400),
        ("GET", "?limit=-1", None, 400),
        ("DELETE", "", None, 405),
    ],
)
def test_a_refused_call_changes_nothing(method, rest, body, status):
    call = tickets()
    assert call(method, rest, body)[0] == status
    assert call("GET") == (200, SEED)


def test_a_collection_is_bounded_in_bytes_and_in_items():
    call, large = tickets([]), {"text": "x" * 1_000_000}
    assert [call("POST", "", large)[0] for _ in range(9)] == [201] * 8 + [507]
    assert (call("DELETE", "/1")[0], call("POST", "", large)[0]) == (204, 201)
    assert tickets([{}] * store.MAX_ITEMS)("POST", "", {})[0] == 507


def test_a_collection_is_bounded_in_values():
    call, dense = tickets([]), {"list": [0] * (store.MAX_VALUES // 2)}
    assert [call("POST", "", dense)[0] for _ in range(2)] == [201, 507]
    assert (call("PUT", "/1", dense)[0], call("DELETE", "/1")[0]) == (200, 204)
    assert call("POST", "", dense)[0] == 201


def test_a_credential_put_together_across_calls_leaves_the_state_in_shape():
    planted = mint(CredentialSpec("token", "github", env="TOKEN"))
    scrubber, first, second = Scrubber([planted], ()), planted.value[5:12], planted.value[12:19]
    for split in ({first: "", second: ""}, {"a": {first: {}, second: 1}}, {"a": [first, second]}):
        items = [SEED[0], {"id": 7, "state": "open", **split}, SEED[1]]
        assert scrubber.holds_secret(json.dumps(items).encode())
        kept = scrubber.value(items)
        assert not scrubber.holds_secret(json.dumps(kept).encode())
        assert (kept[::2], kept[1]["id"], kept[1]["state"]) == (SEED, 7, "open")
