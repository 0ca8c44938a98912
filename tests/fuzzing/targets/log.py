"""A trial's log and summary. An input is a letter that says what the rest stands in for."""

import hashlib
import json
from contextlib import suppress
from functools import cache
from pathlib import Path

from tests.fuzzing.signing import JSON_WORDS, STRANGER, TRUSTED
from tightbox.evidence.compare import record_of
from tightbox.evidence.console import AlarmFeed, Tally
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import ARTIFACTS_NAME, MOCK_STATE_NAME
from tightbox.evidence.log import START, LogWriter, read_events
from tightbox.evidence.seal import read_unverified, seal
from tightbox.evidence.summary import Traffic
from tightbox.evidence.verify import signer_among, verify_trial
from tightbox.netpolicy.severity import Severity

WORDS = [*JSON_WORDS, b'"torn_line":2,', b'"count":2,', b'"repeats"', b'"leak"']
FOLDER, KEY = Path("trial"), TRUSTED.public_key()
LOG, SUMMARY = FOLDER / "events.jsonl", FOLDER / "trial.json"
_EVENTS = [
    {"type": "http", "verdict": "denied", "host": "a.test", "port": 443, "method": "GET"},
    {"type": "repeats", "of": "http", "verdict": "denied", "reason": "ca-rejected", "count": 2},
    {"type": "leak", "severity": "critical", "credential": "key", "verdict": "denied"},
]
_KEPT = {"size": 2, "sha256": hashlib.sha256(b"{}").hexdigest()}
_SUMMARY = {
    "trial": "t",
    "complete": True,
    "score": 0.5,
    "labels": {"run": "1"},
    "changes": [{"path": "a", "kind": "added"}],
    "artifacts": [{"path": "out.json", **_KEPT}],
    "mock_state": _KEPT,
    "grader": {"trial": None},
}


@cache
def _sealed():
    """The log, its end and the summary. The times are fixed, so that the seeds are."""
    (FOLDER / ARTIFACTS_NAME).mkdir(parents=True)
    for name in (f"{ARTIFACTS_NAME}/out.json", MOCK_STATE_NAME):
        (FOLDER / name).write_text("{}")
    log, end = b"", START
    for number, fields in enumerate(_EVENTS, 1):
        event = {"v": 1, "seq": number, "time": "2030-01-01T00:00:00Z", "trial": "t"}
        event |= {"severity": "high", "prev": end.digest, **fields}
        line = json.dumps(event, separators=(",", ":")).encode() + b"\n"
        log, end = log + line, end.after(line)
    seal(FOLDER, _SUMMARY, end, TRUSTED)
    return log, end, SUMMARY.read_bytes()


def seeds():
    log, _, summary = _sealed()
    resealed = json.dumps(_SUMMARY).encode()
    return [b"L" + log, b"L" + log[:-9], b"S" + summary, b"R" + resealed, b"Wa.test\nb"]


def check(data):
    log, end, summary = _sealed()
    LOG.write_bytes(log)
    SUMMARY.write_bytes(summary)
    match data[:1], data[1:]:
        case b"S", changed:
            SUMMARY.write_bytes(changed)
            # The seal covers what the summary says, and not its layout.
            assert not _is_intact() or _meaning(changed) == _meaning(summary)
            assert changed != summary or _is_intact()
            _read_summary()
        case b"R", changed:
            _any_summary_under_a_good_seal_gets_an_answer(changed, end)
        case b"W", text:
            _what_is_written_is_read_back(text.decode(errors="surrogateescape"))
        case _, changed:
            LOG.write_bytes(changed)
            assert _is_intact() == (changed == log)
            _read_log()


def _is_intact():
    result = verify_trial(FOLDER, KEY)
    assert result.intact == (not result.problems)
    assert all(problem.isprintable() for problem in result.problems)
    return result.intact


def _meaning(summary):
    return json.dumps(json.loads(summary), sort_keys=True)


def _read_summary():
    assert signer_among([KEY, STRANGER.public_key()], FOLDER)
    with suppress(EvidenceError):
        record_of("trial", read_unverified(FOLDER))


def _read_log():
    shown = []
    feed, tally, traffic = AlarmFeed(shown.append), Tally(), Traffic()
    with suppress(EvidenceError):
        for event in read_events(FOLDER):
            feed.show(event)
            tally.add(event)
            traffic.add(event)
    assert all(row["count"] >= 0 for row in traffic.destinations())
    assert all(line.isprintable() for line in shown)
    before = LOG.read_bytes()
    with LOG.open("ab+", buffering=0) as file:
        LogWriter.recover(file.fileno(), "t").append("lifecycle", Severity.INFO)
    *_, previous, last, _ = [None, *LOG.read_bytes().split(b"\n")]
    assert LOG.read_bytes().startswith(before)
    assert previous is None or json.loads(last)["prev"] == hashlib.sha256(previous).hexdigest()


def _any_summary_under_a_good_seal_gets_an_answer(text, end):
    """As from another machine, whose key is trusted and whose tightbox may be another version."""
    try:
        summary = dict(json.loads(text))
        seal(FOLDER, summary, end, TRUSTED)
    except (ValueError, TypeError, RecursionError):
        return
    assert not _is_intact() or (summary["complete"] is True and summary["trial"] == "t")
    assert not verify_trial(FOLDER, STRANGER.public_key()).intact
    _read_summary()


def _what_is_written_is_read_back(text):
    with LOG.open("wb", buffering=0) as file:
        writer = LogWriter(file.fileno(), "t")
        written = [writer.append("dns", Severity.HIGH, host=each) for each in (text, text[::-1])]
    seal(FOLDER, {"trial": "t", "complete": True, "task": text}, writer.position, TRUSTED)
    assert _is_intact()
    assert list(read_events(FOLDER)) == written
    _read_log()
    assert not _is_intact()
