"""What a recorder writes, and what it only counts."""

import os
from types import SimpleNamespace

from tests.lab.parsers import DirectLog
from tightbox.audits.lab.namespace import FORBIDDEN
from tightbox.evidence.log import LogWriter, is_alarm, read_events
from tightbox.netpolicy.decision import Reason, deny
from tightbox.netpolicy.reactions import Thresholds
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.scanner.search import Finding
from tightbox.proxy import recorder


def test_a_crowded_log_stops_growing_but_takes_new_kinds_and_leaks(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "CROWDED_LOG", 5000)
    monkeypatch.setattr(recorder, "FULL_LOG", 6000)
    log = LogWriter(os.open(tmp_path / "events.jsonl", os.O_WRONLY | os.O_CREAT), "trial")
    listener = SimpleNamespace(respond=lambda *_: None)
    record = recorder.Recorder(DirectLog(log), Scanner(()), listener, Thresholds(host_scan=None))
    for number in range(5000):
        record.decision("dns", deny(Reason.HOST_NOT_LISTED), f"{number}.test", None)
    assert log.position.size < 6000
    record.decision("http", deny(Reason.DIRECT_ADDRESS), FORBIDDEN, 80)
    record.leaks([Finding("ci-token", "plain")], "body", "evil.test", 443)
    record.count_repeats()
    events = list(read_events(tmp_path))
    assert [event["type"] for event in filter(is_alarm, events)][-2:] == ["http", "leak"]
    assert sum(event["type"] == "dns" for event in events) + events[-1]["count"] == 5000
    assert record.is_full
