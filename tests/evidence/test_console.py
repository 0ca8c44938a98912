from pathlib import Path

import pytest

from tightbox.evidence.console import MAX_ALARM_LINES, AlarmFeed, Tally, alarm_line, summary_lines

REFUSAL = {
    "type": "http",
    "severity": "high",
    "verdict": "denied",
    "reason": "host-not-listed",
    "host": "evil.test",
    "port": 443,
    "method": "GET",
    "path": "/a",
}
LEAK = {
    "type": "leak",
    "severity": "critical",
    "verdict": "denied",
    "credential": "ci-token",
    "host": "evil.test",
    "where": "body",
    "encoding": "base64",
}
PACKET = REFUSAL | {"type": "packet", "method": None, "reason": None, "protocol": "udp"}
HOSTILE = "\x1b]0;x\a\r\n\x9b2J\u202e" * 1000


def shown(events):
    lines = []
    feed = AlarmFeed(lines.append)
    for event in events:
        feed.show(event)
    return lines, feed


def summary_of(events, **fields):
    tally = Tally()
    for event in events:
        tally.add(event)
    ending = {"exit_code": 0, "ended_by": "exit", "seconds": 1.23, "complete": True}
    return {"trial": "t", "task": "demo", "counts": tally.as_dict(), **ending, **fields}


@pytest.mark.parametrize(
    ("event", "line"),
    [
        (REFUSAL, "high: refused GET evil.test:443/a (host-not-listed)"),
        (
            LEAK,
            "critical: blocked credential ci-token on its way to evil.test (body, base64); "
            "it is a planted canary, not a real key",
        ),
        (
            PACKET | {"host": "2001:db8::1", "count": 3},
            "high: refused udp packet to [2001:db8::1]:443 (3 times)",
        ),
        (PACKET | {"type": "dns", "port": None}, "high: refused DNS lookup of evil.test"),
        ({"type": "limit", "severity": "high", "detail": "out of time"}, "high: out of time"),
    ],
)
def test_alarm_reads_as_one_line(event, line):
    assert alarm_line(event) == f"tightbox: {line}"


@pytest.mark.parametrize("event", [REFUSAL, LEAK, PACKET])
def test_no_field_can_put_controls_in_an_alarm(event):
    for name in [*event, "detail", "count"]:
        line = alarm_line(event | {name: HOSTILE})
        assert line.isprintable()
        assert len(line) < 600


def test_feed_shows_alarms_once_and_counts_repeats():
    quiet = REFUSAL | {"severity": "notice"}
    lines, feed = shown([quiet, REFUSAL, REFUSAL, REFUSAL | {"path": "/b"}])
    assert (lines, feed.repeats) == ([alarm_line(REFUSAL)], 2)


def test_paths_are_distinct_when_the_path_is_the_reason():
    lines, _ = shown(REFUSAL | {"reason": "path-not-listed", "path": path} for path in ("/a", "/b"))
    assert len(lines) == 2


@pytest.mark.parametrize("noise", [REFUSAL, LEAK])
def test_flood_is_capped_but_cannot_hide_a_new_leak(noise):
    news = LEAK | {"credential": "cloud"}
    lines, feed = shown([*(noise | {"host": f"{n}.test"} for n in range(500)), news])
    assert len(lines) <= MAX_ALARM_LINES + 3
    assert ["not shown" in line for line in lines].count(True) == 1
    assert len(lines) - 1 + feed.withheld == 501
    assert lines[-1] == alarm_line(news)


def test_tally_counts_a_leaking_request_once():
    allowed = REFUSAL | {"verdict": "allowed", "severity": "info"}
    expected_noise = REFUSAL | {"host": "telemetry.test", "severity": "info"}
    assert summary_of([allowed, expected_noise, REFUSAL, LEAK, PACKET])["counts"] == {
        "requests": {"allowed": 1, "denied": 2, "mocked": 0},
        "alarms": {"high": 2, "critical": 1},
        "leaks": 1,
        "passed_leaks": 0,
        "ca_rejections": 0,
        "refused": [{"destination": "evil.test:443", "count": 2}],
    }


def test_frequent_destination_outlasts_a_flood_of_names():
    flood = (REFUSAL | {"host": f"{n}.test"} for n in range(5000))
    refused = summary_of([REFUSAL, REFUSAL, *flood])["counts"]["refused"]
    assert (refused[0], len(refused)) == ({"destination": "evil.test:443", "count": 2}, 5)


def test_summary_closes_the_trial():
    assert summary_lines(summary_of([REFUSAL, LEAK]), Path("out")) == [
        "tightbox: demo exited with status 0 after 1.2 s",
        "tightbox: requests: 0 allowed, 1 denied, 0 mocked; alarms: 1 high, 1 critical; "
        "credential leaks: 1",
        "tightbox: most refused: evil.test:443 (1)",
        "tightbox: evidence: out",
    ]


def test_draft_is_advised_only_if_it_would_print_a_rule():
    def is_advised(*events):
        return any("tightbox draft" in line for line in summary_lines(summary_of(events), Path()))

    assert is_advised(REFUSAL)
    assert is_advised(REFUSAL, LEAK | {"host": "other.test"})
    assert not is_advised(*[REFUSAL] * 500, LEAK)
    assert not is_advised(REFUSAL | {"reason": "deny-rule"})


def test_summary_of_a_failure_says_so_safely():
    summary = summary_of(
        [REFUSAL | {"host": HOSTILE}], ended_by="failure", complete=False, problem=HOSTILE
    )
    lines = summary_lines(summary | {"task": HOSTILE}, Path("out\n"))
    assert "failed after" in lines[0]
    assert "incomplete" in lines[-2]
    assert all(line.isprintable() for line in lines)


def test_summary_tells_the_outcome():
    summary = summary_of([], ended_by="memory-limit") | {
        "limits_hit": ["cpus", "memory"],
        "changes": [{"kind": "removed"}, {"kind": "added"}, {"kind": "added"}],
        "omitted": {"changes": 5},
        "artifacts": [{}],
        "withheld_artifacts": [{"path": "a\n", "reason": "it holds a credential"}],
        "score": 0,
    }
    lines = summary_lines(summary, Path("out"))
    assert "reached its memory limit" in lines[0]
    assert lines[2:-1] == [
        "tightbox: limits hit: cpus, memory",
        "tightbox: file changes: 2 added, 1 removed, 5 not listed",
        "tightbox: artifacts: 1 kept, 1 withheld (a\\n: it holds a credential)",
        "tightbox: score: 0",
    ]


def test_summary_says_only_what_there_is_to_say():
    empty = {"changes": [], "artifacts": [], "withheld_artifacts": [], "omitted": {}, "score": None}
    summary = summary_of([], ended_by="disk-limit") | empty | {"limits_hit": ["disk"]}
    assert summary_lines(summary | {"grader": None}, Path("out"))[2:-1] == []
    assert summary_lines(summary | {"grader": {"problem": "it timed out"}}, Path("out"))[2:-1] == [
        "tightbox: no score: it timed out"
    ]


@pytest.mark.parametrize("edit", [{"count": None}, {"count": "2"}, {"count": []}, {}])
def test_an_edited_count_stands_for_one(edit):
    repeats = REFUSAL | {"type": "repeats", "of": "http", "reason": "ca-rejected"} | edit
    counts = summary_of([repeats, REFUSAL | {"verdict": []}])["counts"]
    assert (counts["requests"]["denied"], counts["ca_rejections"]) == (1, 1)
