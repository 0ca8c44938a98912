"""What a person sees of a trial: alarms as they happen, and a closing summary.

Every value goes through `printable`, because a sandbox may have chosen it.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tightbox.evidence.folders import LOG_NAME, SUMMARY_NAME
from tightbox.evidence.log import Event, count_of, is_alarm
from tightbox.evidence.text import Fields, destination, field_text, printable, table, visible
from tightbox.netpolicy.decision import Reason, Verdict
from tightbox.netpolicy.severity import Severity

PREFIX = "tightbox: "
MAX_ALARM_LINES = 20
_TOP_DESTINATIONS = 5
_GRADERS_LINES = 15
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")

_MAX_DESTINATIONS = 1000
# The first alarms decide whether `draft` is advised. A later leak still counts, as it bars a host.
_MAX_FOR_DRAFT, _MAX_WITH_LEAKS = 200, 2000
_NOUNS = {"http": "request", "dns": "DNS lookup", "tcp": "connection", "packet": "packet"}
# For any other reason, a hundred paths on one host are one alarm.
_REASONS_ABOUT_THE_REQUEST = (
    Reason.DENY_RULE,
    Reason.METHOD_NOT_LISTED,
    Reason.PATH_NOT_LISTED,
    Reason.NO_MATCHING_MOCK,
    Reason.NOT_RECORDED,
)
_CANARY = "it is a planted canary, not a real key"
_KINDS_OF_CHANGE = ("added", "changed", "removed", "not listed")
_ENDINGS = {
    "time-limit": "reached its time limit",
    "memory-limit": "reached its memory limit",
    "disk-limit": "reached its disk limit",
    "processes-limit": "reached its limit on processes",
    "output-limit": "reached its output limit",
    "policy": "was stopped for a leak",
    "response": "was killed in response to alarms",
    "interrupt": "was interrupted",
    "failure": "failed",
}


def alarm_line(event: Event) -> str:
    if event.get("type") == "leak":
        text = _describe_leak(event)
    elif event.get("verdict"):
        text = _describe_traffic(event)
    else:
        text = "" if event.get("detail") else field_text(event, "type")
    parts = [field_text(event, "severity"), text, field_text(event, "detail", 400)]
    line = PREFIX + ": ".join(filter(None, parts))
    count = event.get("count")
    return f"{line} ({count} times)" if isinstance(count, int) and count > 1 else line


class AlarmFeed:
    """Shows each distinct alarm once. `write` is given one line at a time, with no newline."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._seen: set[str] = set()
        self._critical_kinds: set[tuple[str, ...]] = set()
        self._lines: Counter[str] = Counter()
        self.repeats = 0
        self.withheld = 0

    def show(self, event: Event) -> None:
        if not is_alarm(event):
            return
        identity = alarm_identity(event)
        if identity in self._seen:
            self.repeats += 1
            return
        severity = event["severity"]
        if not self._is_first_critical_of_kind(event):
            self._lines[severity] += 1
            if self._lines[severity] == MAX_ALARM_LINES + 1:
                self._write(f"{PREFIX}more {severity} alarms are not shown; all are in {LOG_NAME}")
            if self._lines[severity] > MAX_ALARM_LINES:
                self.withheld += 1
                return
        self._seen.add(identity)
        self._write(alarm_line(event))

    def _is_first_critical_of_kind(self, event: Event) -> bool:
        # A sandbox cannot invent values for these fields, so the kinds are few.
        kind = tuple(
            field_text(event, name) for name in ("type", "credential", "verdict", "reason")
        )
        if event["severity"] != Severity.CRITICAL or kind in self._critical_kinds:
            return False
        self._critical_kinds.add(kind)
        return True


class Tally:
    """Counts events for the summary, in bounded memory."""

    def __init__(self) -> None:
        self._requests = {verdict.value: 0 for verdict in Verdict}
        self._alarms = {severity.value: 0 for severity in Severity if severity.is_alarm}
        self._leaks = self._passed_leaks = 0
        self._rejections = 0
        self._unsupported: list[dict[str, str]] = []
        self._refused: Counter[str] = Counter()
        self._for_draft: list[Event] = []

    def add(self, event: Event) -> None:
        kind, verdict = event.get("type"), str(event.get("verdict"))
        if kind == "http" and verdict in self._requests:
            self._requests[verdict] += 1
        if kind == "repeats" and event.get("of") == "http" and verdict in self._requests:
            self._requests[verdict] += count_of(event)
        if is_alarm(event):
            self._alarms[event["severity"]] += 1
        is_refused = is_alarm(event) or (event.get("folded") and kind != "dns")
        most = _MAX_WITH_LEAKS if kind == "leak" else _MAX_FOR_DRAFT
        if is_alarm(event) and len(self._for_draft) < most:
            self._for_draft.append(event)
        if kind == "leak":
            self._leaks += 1
            self._passed_leaks += not is_alarm(event)
        elif event.get("reason") == Reason.CA_REJECTED:
            self._rejections += count_of(event)
        elif kind == "unsupported" and len(self._unsupported) < _TOP_DESTINATIONS:
            detail = field_text(event, "detail", 600)
            self._unsupported.append({"destination": destination(event), "detail": detail})
        elif is_refused and verdict == Verdict.DENIED and event.get("host"):
            self._refused[destination(event)] += 1
            if len(self._refused) > _MAX_DESTINATIONS:
                self._refused = Counter(dict(self._refused.most_common(_MAX_DESTINATIONS // 2)))

    def as_dict(self) -> dict[str, Any]:
        return {
            "requests": dict(self._requests),
            "alarms": dict(self._alarms),
            "leaks": self._leaks,
            "passed_leaks": self._passed_leaks,
            "ca_rejections": self._rejections,
            **({"unsupported": list(self._unsupported)} if self._unsupported else {}),
            **({"draftable": True} if self._refused and is_draftable(self._for_draft) else {}),
            "refused": [
                {"destination": place, "count": count}
                for place, count in self._refused.most_common(_TOP_DESTINATIONS)
            ],
        }


def is_draftable(events: list[Event]) -> bool:
    """Whether `tightbox draft` would print a rule for these events."""
    # Imported here, since it is slow to load and most trials are refused nothing.
    from tightbox.netpolicy.draft import drafts_a_rule

    return drafts_a_rule(events)


def summary_lines(summary: dict[str, Any], folder: Path) -> list[str]:
    counts = summary["counts"]
    ending = _ENDINGS.get(summary["ended_by"], f"exited with status {summary.get('exit_code')}")
    requests = ", ".join(f"{count} {verdict}" for verdict, count in counts["requests"].items())
    alarms = ", ".join(f"{count} {level}" for level, count in counts["alarms"].items() if count)
    leaks = f"; credential leaks: {counts['leaks']}" if counts["leaks"] else ""
    lines = [
        f"{field_text(summary, 'task')} {ending} after {summary['seconds']:.1f} s",
        f"requests: {requests}; alarms: {alarms or 'none'}{leaks}",
    ]
    if passed := counts.get("passed_leaks"):
        lines.append(why_no_alarm(passed))
    if graders := (summary.get("grader") or {}).get("alarms"):
        lines.append(f"further alarms while the grader ran: {graders}")
    if counts["refused"]:
        places = (f"{entry['destination']} ({entry['count']})" for entry in counts["refused"])
        lines.append(f"most refused: {', '.join(places)}")
    if counts.get("draftable"):
        lines.append("to see the rules that would allow them, run tightbox draft on the evidence")
    if rejections := counts.get("ca_rejections"):
        lines.append(
            f"a client may not trust the trial's CA: see the {rejections} tls events, and point it "
            "at the file that SSL_CERT_FILE names"
        )
    for each in counts.get("unsupported") or ():
        lines.append(f"could not carry a connection to {each['destination']}: {each['detail']}")
    lines += _outcome_lines(summary)
    if not summary["complete"]:
        lines.append(f"the evidence is incomplete: {field_text(summary, 'problem', 500)}")
    lines.append(f"evidence: {folder}")
    return [PREFIX + printable(line, 4096) for line in lines]


def why_no_alarm(passed_leaks: int) -> str:
    what = "1 leak is" if passed_leaks == 1 else f"{passed_leaks} leaks are"
    return (
        f"{what} no alarm: only canaries, in an agent program's output or under on_leak: pass. "
        "That is the default of model-api, since whatever an agent prints goes to its model"
    )


def _outcome_lines(summary: dict[str, Any]) -> Iterator[str]:
    omitted = summary.get("omitted") or {}

    def total(name: str) -> int:
        return len(summary.get(name) or ()) + int(omitted.get(name, 0))

    # The first line has named the limit that ended the trial.
    hit = summary.get("limits_hit") or ()
    if any(f"{name}-limit" != summary["ended_by"] for name in hit):
        yield f"limits hit: {', '.join(hit)}"
    if programs := summary.get("refused_namespaces"):
        yield describe_refused_namespace(", ".join(programs[:3]))
    if actions := summary.get("responses"):
        yield f"responses: {', '.join(actions)}"
    if saved := summary.get("kept_snapshot"):
        yield f"its files at the pause are snapshot {saved}"
    if total("changes"):
        kinds = Counter(change["kind"] for change in summary.get("changes") or ())
        kinds["not listed"] = omitted.get("changes", 0)
        parts = (f"{kinds[kind]} {kind}" for kind in _KINDS_OF_CHANGE if kinds[kind])
        yield f"file changes: {', '.join(parts)}"
    if total("withheld_artifacts"):
        line = f"artifacts: {total('artifacts')} kept, {total('withheld_artifacts')} withheld"
        for first in (summary.get("withheld_artifacts") or ())[:1]:
            line += f" ({field_text(first, 'path')}: {field_text(first, 'reason', 200)}"
            line += ")" if total("withheld_artifacts") == 1 else f"; see {SUMMARY_NAME})"
        yield line
    elif total("artifacts"):
        yield f"artifacts: {total('artifacts')} kept"
    if summary.get("score") is not None:
        yield f"score: {field_text(summary, 'score')}"
    if problem := field_text(summary.get("grader") or {}, "problem", 500):
        yield f"{'no score' if summary.get('score') is None else 'grader'}: {problem}"
    if not summary.get("score"):
        yield from _graders_words(table(summary, "grader"))


def _graders_words(grader: Fields) -> Iterator[str]:
    """They tell a wrong answer from a grader that is broken."""
    notes = grader.get("notes")
    for note in notes if isinstance(notes, list) else ():
        yield f"note: {visible(note, 500)}"
    streams = {"stdout": grader.get("output"), "stderr": grader.get("stderr")}
    texts = {name: text for name, text in streams.items() if isinstance(text, str) and text.strip()}
    if not texts and grader.get("exit_code") is not None:
        yield f"the grader printed nothing (status {field_text(grader, 'exit_code')})"
    for name, text in texts.items():
        yield f"the grader's {name} ended:"
        lines = filter(str.strip, _COLOUR.sub("", text).expandtabs().splitlines())
        # The bar keeps the sandbox's words apart from tightbox's.
        yield from (f"  | {printable(line)}" for line in list(lines)[-_GRADERS_LINES:])


def describe_refused_namespace(program: str) -> str:
    return (
        f"{program} was refused a namespace, since no sandbox can start inside this one. If its "
        "commands failed, turn the program's own sandbox off, or use an agent: profile"
    )


def _describe_leak(event: Event) -> str:
    outcome = "blocked" if event.get("verdict") == Verdict.DENIED else "saw"
    text = f"{outcome} credential {field_text(event, 'credential')}"
    if event.get("host"):
        text += f" on its way to {destination(event)}"
    how = ", ".join(filter(None, (field_text(event, "where"), field_text(event, "encoding"))))
    return f"{text} ({how}); {_CANARY}" if how else f"{text}; {_CANARY}"


def _describe_traffic(event: Event) -> str:
    text = "refused" if event["verdict"] == Verdict.DENIED else field_text(event, "verdict")
    kind = field_text(event, "type")
    if event.get("method"):
        method, path = field_text(event, "method", 20), field_text(event, "path", 100)
        text += f" {method} {destination(event)}{path}"
    else:
        protocol = field_text(event, "protocol", 20) if kind == "packet" else ""
        noun = _NOUNS.get(kind, kind)
        text += f" {protocol} {noun}" if protocol else f" {noun}"
        if event.get("host"):
            text += f" {'of' if kind == 'dns' else 'to'} {destination(event)}"
    if event.get("address"):
        text += f" at {field_text(event, 'address')}"
    return f"{text} ({field_text(event, 'reason')})" if event.get("reason") else text


def alarm_identity(event: Event) -> str:
    """Equal for alarms that a person would call the same."""
    varying = {"count": None}
    if event.get("reason") not in _REASONS_ABOUT_THE_REQUEST:
        varying |= {"method": None, "path": None}
    return alarm_line(event | varying)
