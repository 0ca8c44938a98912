"""The schema of events. `Outcome.events` also holds every trial of the suite to it."""

import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator, ValidationError

from tests.lab.event_schema import declared
from tightbox.evidence.events import event_schema
from tightbox.evidence.log import LogWriter, read_events

RELEASED = sorted((Path(__file__).parents[1] / "released").rglob("events.jsonl"))
VALIDATOR = Draft202012Validator(json.loads(json.dumps(event_schema())))
REQUEST = {
    "v": 1,
    "seq": 2,
    "time": "2026-01-01T00:00:00.000000Z",
    "trial": "t",
    "type": "http",
    "severity": "info",
    "prev": "0" * 64,
    "verdict": "allowed",
    "rule": None,
    "port": 443,
    "method": "GET",
}


def test_it_is_a_schema():
    Draft202012Validator.check_schema(event_schema())


def test_released_events_are_declared():
    events = [declared(event) for log in RELEASED for event in read_events(log.parent)]
    assert {"lifecycle", "http"} <= {event["type"] for event in events}


def test_the_report_of_a_torn_line_is_declared(folder, log_fd):
    (folder / "events.jsonl").write_text("{")
    LogWriter.recover(log_fd, "t")
    assert [declared(event)["torn_line"] for event in read_events(folder)] == [1]


@pytest.mark.parametrize(
    "change",
    [
        {"v": 2},
        {"seq": 0},
        {"prev": "0"},
        {"severity": "loud"},
        {"verdict": "maybe"},
        {"port": "443"},
        {"method": 1},
        {"credentials": "ci-token"},
        {"type": "repeats", "count": "3"},
    ],
)
def test_a_wrong_value_fails(change):
    assert VALIDATOR.is_valid(REQUEST)
    assert not VALIDATOR.is_valid(REQUEST | change)


@pytest.mark.parametrize("name", ["v", "seq", "time", "trial", "type", "severity", "prev"])
def test_the_envelope_is_required(name):
    assert not VALIDATOR.is_valid({key: REQUEST[key] for key in REQUEST.keys() - {name}})


@pytest.mark.parametrize("change", [{"colour": "red"}, {"record": "A"}, {"type": "weather"}])
def test_a_later_release_may_add_what_this_one_must_declare(change):
    assert VALIDATOR.is_valid(REQUEST | change)
    with pytest.raises((AssertionError, ValidationError)):
        declared(REQUEST | change)
