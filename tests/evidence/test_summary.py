import json

from hypothesis import given
from hypothesis import strategies as st

from tightbox.evidence.summary import TRAFFIC_BYTES, BoundedList, Traffic


def sealed_size(entries):
    return len(json.dumps({"x": entries}, indent=2)) - len('{\n  "x": \n}')


def event(type="http", verdict="allowed", host="a.test", port=443, **fields):
    return {"type": type, "verdict": verdict, "host": host, "port": port, **fields}


def traffic_of(*events):
    traffic = Traffic()
    for each in events:
        traffic.add(each)
    return traffic


@given(
    st.lists(st.dictionaries(st.text(), st.text() | st.lists(st.integers()))), st.integers(2, 900)
)
def test_a_list_keeps_exactly_what_fits(entries, most):
    kept = BoundedList(most)
    count = sum(map(kept.append, entries))
    assert (kept.entries, kept.omitted) == (entries[:count], len(entries) - count)
    assert sealed_size(kept.entries) <= most
    assert not kept.omitted or sealed_size(entries[: count + 1]) > most


def test_each_attempt_counts_once():
    traffic = traffic_of(
        event("dns", port=None),
        event(),
        event("response"),
        event(),
        event(verdict="denied", supersedes=4),
        event("tcp", "denied", reason="policy-changed"),
        event("dns", "denied", "b.test", None),
        event("leak", "denied", "b.test"),
        event("http", "denied", "b.test"),
        event("repeats", "denied", "b.test", of="http", count=7),
        event("repeats", "denied", "b.test", of="leak", count=100),
        event("dns", "denied", "c.test", None),
        {"type": "lifecycle"},
    )
    assert [tuple(row.values()) for row in traffic.destinations()] == [
        ("a.test", 443, "allowed", 2),
        ("b.test", 443, "denied", 8),
        ("c.test", None, "denied", 1),
    ]
    assert traffic.omitted == {}


def test_an_index_page_is_listed_only_if_no_file_followed():
    traffic = traffic_of(
        event(package="left", version=None),
        event(package="left", version="1.0"),
        event(package="left", version="1.0"),
        event(verdict="denied", package="right", version=None),
    )
    assert traffic.packages() == [
        {"name": "left", "version": "1.0", "host": "a.test", "verdict": "allowed"},
        {"name": "right", "version": None, "host": "a.test", "verdict": "denied"},
    ]


def test_a_flood_stays_in_budget_and_cannot_hide_what_was_reached():
    names = [f"{number}{'😀' * 100}" for number in range(5000)] * 2
    flood = (event(verdict="denied", host=name, package=name) for name in names)
    traffic = traffic_of(*flood, event(package="real"))
    lists = {"destinations": traffic.destinations(), "packages": traffic.packages()}
    assert sum(map(sealed_size, lists.values())) <= TRAFFIC_BYTES
    for name, rows in lists.items():
        assert rows[0]["host"] == "a.test"
        assert len(rows) + traffic.omitted[name] == 5001


def test_repeats_with_no_host_show_that_the_list_is_short():
    traffic = traffic_of({"type": "repeats", "of": "http", "verdict": "denied", "count": 9})
    assert traffic.omitted == {"destinations": 1}


def test_edited_events_do_not_stop_the_count():
    traffic = Traffic()
    event = {"type": "repeats", "of": "http", "verdict": "denied", "host": "a.test", "port": 80}
    for edit in ({"host": ["a.test"]}, {"port": {}}, {"package": [1]}, {"count": "many"}):
        traffic.add(event | edit)
    assert traffic.destinations() == [
        {"host": "a.test", "port": 80, "verdict": "denied", "count": 1}
    ]
