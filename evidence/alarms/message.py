"""Builds the messages that sinks get, and renders each as plain JSON or as an OCSF finding.

All text is made printable here, so that no sink has to remember to.
"""

import hashlib
import json
import os
import platform
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from ipaddress import ip_address
from itertools import islice
from typing import Any, Self

from tightbox.evidence.console import PREFIX, alarm_line, is_draftable
from tightbox.evidence.events import ENVELOPE
from tightbox.evidence.log import GRADER_MARK, Event, timestamp
from tightbox.evidence.text import printable
from tightbox.netpolicy.names import join_authority
from tightbox.netpolicy.severity import Severity
from tightbox.version import __version__

Message = dict[str, Any]

_MESSAGE_VERSION = 1

_MAX_TEXT = 512
_MAX_PATH = 4096
_MAX_ITEMS = 64
_COUNTED_DESTINATIONS = 1000
_LISTED_DESTINATIONS = 10

_OCSF_VERSION = "1.4.0"

_FINDINGS, _DETECTION_FINDING, _CREATE, _OTHER, _NEW = 2, 2004, 1, 99, 1
_SEVERITIES = {
    "info": (1, "Informational"),
    "notice": (2, "Low"),
    "high": (4, "High"),
    "critical": (5, "Critical"),
}
_SAID_BY_OCSF = ("id", "time", "last_time", "severity", "summary", "count", "machine", "event")


@dataclass(frozen=True, slots=True)
class Entry:
    """What a trial's messages say about it, and where they are to go."""

    trial: str
    folder: str
    task: str
    machine: str
    labels: dict[str, str]
    sinks: dict[str, dict[str, Any]]
    """By the sink's name, as `store_sink` writes them."""
    user: str | None = None
    task_path: str | None = None


@dataclass(frozen=True, slots=True)
class Alarm:
    """An event that a sink wants, with its trial."""

    entry: Entry
    redact: Callable[[str, int], str]
    event: Event
    kind: str
    count: int = 1
    is_urgent: bool = False
    """The first critical alarm of its kind in its trial."""
    is_tally: bool = False
    """It stands for events that the proxy only counted."""
    other_kinds: tuple[str, ...] = ()
    """Of the leaks that follow it, for which it stands too."""

    @property
    def destination(self) -> str | None:
        host, port = self.event.get("host"), self.event.get("port")
        if not host or port is None:
            return str(host) if host else None
        return join_authority(str(host), port)


@dataclass(slots=True)
class _TrialPart:
    first: Alarm
    last_seq: int = 0
    count: int = 0


@dataclass(slots=True)
class Group:
    """Alarms of one kind and task, which go in one message."""

    parts: dict[str, _TrialPart] = field(default_factory=dict)
    destinations: Counter[str] = field(default_factory=Counter)
    credentials: dict[str, None] = field(default_factory=dict)
    last_time: str = ""

    def add(self, alarm: Alarm) -> Self:
        part = self.parts.setdefault(alarm.entry.trial, _TrialPart(alarm))
        part.count += alarm.count
        others = leaked_with(alarm.event)
        part.last_seq = alarm.event["seq"] + len(others)
        self.last_time = max(self.last_time, alarm.event["time"])
        if credential := alarm.event.get("credential"):
            self.credentials |= dict.fromkeys([str(credential), *others])
        place, places = alarm.destination, self.destinations
        if place and (place in places or len(places) < _COUNTED_DESTINATIONS):
            places[place] += alarm.count
        return self

    def message(self) -> Message:
        first = next(iter(self.parts.values())).first
        event = {
            printable(name): _safe(value, printable if name in ENVELOPE else first.redact)
            for name, value in first.event.items()
            if name != "prev"
        }
        trials = [_about(part) for part in self.parts.values()]
        covered = [(t["trial"], t["first_seq"], t["last_seq"], t["count"]) for t in trials]
        count = sum(part.count for part in self.parts.values())
        return {
            "v": _MESSAGE_VERSION,
            "id": f"msg_{hashlib.sha256(ascii(covered).encode()).hexdigest()[:32]}",
            "type": "alarm",
            "time": event["time"],
            "last_time": printable(self.last_time),
            "severity": event["severity"],
            "summary": self._summary(event, count),
            "count": count,
            "task": printable(first.entry.task, _MAX_TEXT),
            "task_path": first.entry.task_path and printable(first.entry.task_path, _MAX_PATH),
            "user": first.entry.user and printable(first.entry.user),
            "next_step": _next_step(
                event, first.entry.task, trials[0]["trial"], trials[0]["folder"]
            ),
            "machine": trials[0]["machine"],
            "labels": trials[0]["labels"],
            "rule": event.get("rule"),
            "trial": first.entry.trial,
            "evidence": {"folder": trials[0]["folder"], "seq": event["seq"]},
            "event": event,
            "destinations": [
                {"destination": _safe(place, first.redact), "count": times}
                for place, times in self.destinations.most_common(_LISTED_DESTINATIONS)
            ],
            "trial_count": len(trials),
            "trials": trials,
        }

    def _summary(self, event: Event, count: int) -> str:
        line = alarm_line(event | {"count": None}).removeprefix(f"{PREFIX}{event['severity']}: ")
        if others := list(self.credentials)[1:]:
            line += f". The same goes for {printable(', '.join(others), _MAX_TEXT)}"
        if not (more := count - 1 - len(others)):
            return line
        line += f", and {more:,} more like it"
        if (places := len(self.destinations)) > 1:
            line += f" at {places:,}{'+' * (places == _COUNTED_DESTINATIONS)} destinations"
        return f"{line} in {len(self.parts)} trials" if len(self.parts) > 1 else line


def leaked_with(event: Event) -> list[str]:
    """The other credentials in the attempt whose first leak this is."""
    others = event.get("others")
    return [str(each) for each in others] if isinstance(others, list) else []


def _next_step(event: Event, task: str, trial: str, folder: str) -> str:
    """What the person who is paged can do. The commands hold nothing that a sandbox chose."""
    respond, folder = f"tightbox respond {shlex.quote(trial)}", shlex.quote(folder)
    review = f'Run "tightbox report {folder}" to see what led to it.'
    if event["type"] == "leak":
        return f'Nothing needs rotating. {review} "{respond} kill" stops the trial.'
    if event["type"] == "echo":
        return f"A server sent a real key back, which was kept from the sandbox. {review}"
    if event.get("action") in ("cut", "pause"):
        return f'{review} "{respond} resume" lets the trial go on.'
    if event.get("state") in ("invalid", "abandoned", "lost"):
        return f'Do not count this trial. "tightbox verify {folder}" says what is left of it.'
    if event.get("verdict") and task.endswith(GRADER_MARK):
        return f"{review} A grader has no network, so no rule can allow this."
    if event.get("verdict") and is_draftable([event]):
        return f'{review} If the task needs this host, "tightbox draft {folder}" prints a rule.'
    return review


def heartbeat(seconds: float, running: int, waiting: int) -> Message:
    summary = f"tightbox is running. Trials: {running}; alarms not yet delivered: {waiting}"
    facts = {"interval": seconds, "running": running, "undelivered": waiting}
    return _notice("heartbeat", Severity.INFO, summary) | facts


def sample() -> Message:
    """The message that `tightbox alarms test` sends."""
    return _notice("test", Severity.NOTICE, "a test of this sink. Nothing has happened")


def _notice(type: str, severity: Severity, summary: str) -> Message:
    return {
        "v": _MESSAGE_VERSION,
        "id": f"msg_{os.urandom(16).hex()}",
        "type": type,
        "time": timestamp(),
        "severity": severity.value,
        "summary": summary,
        "count": 0,
        "machine": printable(platform.node()),
    }


def _about(part: _TrialPart) -> dict[str, Any]:
    entry = part.first.entry
    return {
        "trial": entry.trial,
        "machine": printable(entry.machine),
        "labels": _safe(entry.labels, part.first.redact),
        "folder": printable(entry.folder, _MAX_PATH),
        "first_seq": part.first.event["seq"],
        "last_seq": part.last_seq,
        "count": part.count,
    }


def _safe(value: Any, redact: Callable[[str, int], str], depth: int = 3) -> Any:
    if isinstance(value, dict) and depth:
        pairs = islice(value.items(), _MAX_ITEMS)
        return {printable(str(name)): _safe(item, redact, depth - 1) for name, item in pairs}
    if isinstance(value, list) and depth:
        return [_safe(item, redact, depth - 1) for item in value[:_MAX_ITEMS]]
    if value is None or isinstance(value, int | float):
        return value
    return printable(redact(str(value), _MAX_TEXT), _MAX_TEXT)


def render(message: Message, format: str) -> str:
    """One line of ASCII JSON."""
    return json.dumps(_finding(message) if format == "ocsf" else message, separators=(",", ":"))


def _finding(message: Message) -> dict[str, Any]:
    is_alarm = message["type"] == "alarm"
    activity, activity_name = (_CREATE, "Create") if is_alarm else (_OTHER, message["type"])
    severity_id, severity = _SEVERITIES[message["severity"]]
    finding = {
        "category_uid": _FINDINGS,
        "category_name": "Findings",
        "class_uid": _DETECTION_FINDING,
        "class_name": "Detection Finding",
        "activity_id": activity,
        "activity_name": activity_name,
        "type_uid": _DETECTION_FINDING * 100 + activity,
        "time": _milliseconds(message.get("last_time") or message["time"]),
        "severity_id": severity_id,
        "severity": severity,
        "is_alert": is_alarm,
        "message": message["summary"],
        "metadata": {
            "version": _OCSF_VERSION,
            "uid": message["id"],
            "product": {"name": "tightbox", "vendor_name": "tightbox", "version": __version__},
            "labels": [f"{name}={text}" for name, text in message.get("labels", {}).items()],
        },
        "finding_info": {"uid": message["id"], "title": message["summary"]},
        "device": {"hostname": message["machine"], "type_id": 0},
        "unmapped": {name: value for name, value in message.items() if name not in _SAID_BY_OCSF},
    }
    return finding | _about_alarm(message) if is_alarm else finding


def _about_alarm(message: Message) -> dict[str, Any]:
    event = message["event"]
    rule = message["rule"] or event.get("reason") or event["type"]
    return {
        "status_id": _NEW,
        "status": "New",
        "count": message["count"],
        "start_time": _milliseconds(message["time"]),
        "end_time": _milliseconds(message["last_time"]),
        "finding_info": {
            "uid": message["id"],
            "title": message["summary"],
            "types": [event["type"]],
            "analytic": {"name": rule, "type_id": 1, "type": "Rule"},
        },
        "resources": [{"type": "trial", "uid": message["trial"], "name": message["task"]}],
        "evidences": [{"data": event, **_endpoint(event)}],
    }


def _endpoint(event: dict[str, Any]) -> dict[str, Any]:
    if not (host := event.get("host")):
        return {}
    try:
        place: dict[str, Any] = {"ip": str(ip_address(host))}
    except ValueError:
        place = {"hostname": host}
    return {"dst_endpoint": place | ({"port": event["port"]} if event.get("port") else {})}


def _milliseconds(time: str) -> int:
    try:
        return int(datetime.fromisoformat(time).timestamp() * 1000)
    except ValueError:
        return 0
