import hashlib
import os
import pickle
from datetime import datetime, timedelta

import pytest

from tightbox.evidence.errors import EvidenceError, LogError
from tightbox.evidence.folders import LOG_NAME
from tightbox.evidence.log import START, LogWriter, Position, is_alarm, read_events
from tightbox.netpolicy.severity import Severity


def test_each_line_carries_the_hash_of_the_one_before(folder, log_fd):
    log = LogWriter(log_fd, "t")
    first = log.append("dns", Severity.INFO, host="caf\u00e9\n\udc80.test", rule=None)
    second = log.append("http", Severity.HIGH)
    data = (folder / LOG_NAME).read_bytes()
    digests = [hashlib.sha256(line).hexdigest() for line in data.splitlines()]
    assert data.isascii()
    assert list(read_events(folder)) == [first, second]
    assert (first["v"], first["seq"], first["prev"], first["rule"]) == (1, 1, "0" * 64, None)
    assert (second["seq"], second["prev"]) == (2, digests[0])
    assert log.position == Position(2, digests[1], len(data))
    assert datetime.fromisoformat(first["time"]).utcoffset() == timedelta(0)
    assert (is_alarm(first), is_alarm(second)) == (False, True)


@pytest.mark.parametrize("name", ["v", "seq", "time", "trial", "prev"])
def test_field_cannot_override_the_envelope(folder, log_fd, name):
    with pytest.raises(ValueError, match=name):
        LogWriter(log_fd, "t").append("http", Severity.INFO, **{name: "forged"})
    assert list(read_events(folder)) == []


def test_huge_text_is_clipped_and_still_logged(folder, log_fd):
    LogWriter(log_fd, "t").append("http", Severity.INFO, path="\0" * 1_000_000)
    (event,) = read_events(folder)
    assert event["path"].endswith("[991808 more characters]")


def test_event_that_no_reader_would_accept_is_an_error(log_fd):
    with pytest.raises(LogError, match="longer than"):
        LogWriter(log_fd, "t").append("exec", Severity.INFO, argv=["x" * 2_000_000])


def test_log_passes_to_another_writer(log_fd):
    first = LogWriter(log_fd, "t")
    first.append("lifecycle", Severity.INFO)
    second = LogWriter(log_fd, "t", pickle.loads(pickle.dumps(first.position)))
    event = second.append("http", Severity.INFO)
    assert (event["seq"], event["prev"]) == (2, first.position.digest)


def test_failed_write_ends_all_work(folder, log_fd):
    fd = os.open(folder / LOG_NAME, os.O_RDONLY)
    log = LogWriter(fd, "t")
    with pytest.raises(LogError, match="cannot be written"):
        log.append("http", Severity.INFO)
    os.dup2(log_fd, fd)
    with pytest.raises(LogError):
        log.append("http", Severity.INFO)
    os.close(fd)
    assert (log.position, list(read_events(folder))) == (START, [])


def test_short_write_is_an_error():
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with pytest.raises(LogError, match="only part"):
        LogWriter(writer, "t").append("exec", Severity.INFO, argv=["x" * 1000] * 500)
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize("count", [0, 3])
def test_recovery_finds_the_end_of_a_whole_log(log_fd, count):
    log = LogWriter(log_fd, "t")
    for _ in range(count):
        log.append("http", Severity.INFO)
    assert LogWriter.recover(log_fd, "t").position == log.position


def test_recovery_keeps_and_reports_a_torn_line(folder, log_fd):
    LogWriter(log_fd, "t").append("http", Severity.INFO)
    os.write(log_fd, b'{"v":1,"seq":2,"ti')
    assert len(list(read_events(folder))) == 1

    log = LogWriter.recover(log_fd, "t")
    log.append("lifecycle", Severity.INFO)
    _, report, last = read_events(folder)
    assert (report["torn_line"], is_alarm(report), last["seq"]) == (2, True, 4)
    assert (folder / LOG_NAME).read_bytes().splitlines()[1] == b'{"v":1,"seq":2,"ti'
    assert log.position == LogWriter.recover(log_fd, "t").position


@pytest.mark.parametrize("events_after", [0, 1])
def test_reader_does_not_pass_over_junk(folder, log_fd, events_after):
    os.write(log_fd, b"junk\n")
    for _ in range(events_after):
        LogWriter(log_fd, "t").append("http", Severity.INFO)
    with pytest.raises(EvidenceError, match=r"events\.jsonl:1: "):
        list(read_events(folder))
