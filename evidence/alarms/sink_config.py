"""How an outbox remembers a sink without its secrets, and how a flush finds the sink again."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tightbox.evidence.alarms.errors import SinkError
from tightbox.evidence.alarms.message import Message
from tightbox.evidence.alarms.sender import OpenSink, fingerprint, open_sink
from tightbox.netpolicy.digest import wire_form
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.sinks import Sink, SinkKind
from tightbox.netpolicy.taskfile.alarms import load_sinks


def store(outlet: OpenSink) -> dict[str, Any]:
    sink = outlet.config
    return wire_form(sink) | {
        "line": sink.line,
        "url": None if sink.kind.has_secret_url else sink.url,
        "path": sink.path and str(sink.path),
        "origin": str(outlet.origin.absolute()),
        "fingerprint": fingerprint(sink),
    }


def recall(name: str, stored: dict[str, Any], in_use: Collection[str]) -> OpenSink:
    """`in_use` has the fingerprints of the trial's sinks. One that cannot be opened is `broken`."""
    origin = Path(stored["origin"])
    old = Sink(
        SinkKind(stored["kind"]),
        stored["url"],
        stored["url_from_env"],
        stored["path"] and Path(stored["path"]),
        stored["secret_from_env"],
        stored["extra_ca"],
        stored["format"],
        Severity(stored["min_severity"]),
        line=stored["line"],
    )
    try:
        sink = _as_written_now(old, origin, stored["fingerprint"], in_use)
        # The journal's positions were reached under the old threshold.
        sink = replace(sink, min_severity=old.min_severity, heartbeat=None)
        return replace(open_sink(sink, origin), name=name)
    except SinkError as error:
        cause = str(error).partition(": ")[2] if str(error).startswith(str(origin)) else str(error)
        return broken(OpenSink(old, origin, name, lambda _: None), cause.rstrip("."))


def broken(outlet: OpenSink, cause: str) -> OpenSink:
    """One that takes nothing, so that what is left for it can still be counted."""

    def refuse(_: Message) -> None:
        raise SinkError(cause)

    return replace(outlet, send=refuse)


def _as_written_now(old: Sink, origin: Path, wanted: str, in_use: Collection[str]) -> Sink:
    current: dict[str, Sink] = {}
    with suppress(TaskError):
        current = {fingerprint(sink): sink for sink in load_sinks(origin, is_task=True)}
    if wanted in current:
        return current[wanted]
    # A wrong address is the likeliest reason for a backlog, so a corrected one takes its place.
    newcomers = [new for key, new in current.items() if key not in in_use and new.kind is old.kind]
    if len(newcomers) == 1:
        return newcomers[0]
    if old.url or old.url_from_env or old.path:
        return old
    raise SinkError("its URL is kept only in that file, which no longer gives it. Put it back")
