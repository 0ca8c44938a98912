"""Opens the sinks that are configured, and stores each without its secrets for a later flush."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tightbox.evidence.alarms.apprise import Chat
from tightbox.evidence.alarms.errors import SinkError
from tightbox.evidence.alarms.message import Message
from tightbox.evidence.alarms.sinks import JsonLines, Syslog, Webhook
from tightbox.evidence.folders import user_alarms_file
from tightbox.netpolicy.digest import wire_form
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.sinks import BadAddress, Sink, SinkKind, check_url
from tightbox.netpolicy.taskfile.alarms import load_sinks

Send = Callable[[Message], None]


@dataclass(frozen=True, slots=True)
class OpenSink:
    """A sink that is ready for use: its variables are read and checked."""

    config: Sink
    origin: Path
    """The file that names the sink."""
    name: str
    """The same for two that would send the same messages to the same place."""
    send: Send = field(repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return f"the {self.config.kind} sink at {self.origin}:{self.config.line}"


def fingerprint(sink: Sink, *values: str) -> str:
    """Pending indexes store these, so the text that is hashed must not change, names and all."""
    parts = {name: ascii(part) for name, part in wire_form(sink).items()} | {
        "kind": f"<SinkKind.{sink.kind.upper()}: '{sink.kind}'>",
        "min_severity": f"<Severity.{sink.min_severity.upper()}: '{sink.min_severity}'>",
    }
    text = f"(({', '.join(parts.values())}, 0), {values!a})"
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def open_sinks(sinks: Iterable[Sink] = (), origin: Path = Path()) -> list[OpenSink]:
    """The user's sinks, and these from the file `origin`. It sends nothing."""
    placed = [(sink, origin) for sink in sinks]
    if own := user_alarms_file():
        try:
            placed += [(sink, own) for sink in load_sinks(own)]
        except TaskError as error:
            raise SinkError(str(error)) from None
    return list({each.name: each for each in (_open_sink(*pair) for pair in placed)}.values())


def _open_sink(sink: Sink, origin: Path) -> OpenSink:
    try:
        url = sink.url or _url_from_variable(sink)
        secret = _variable(sink.secret_from_env)
        send = _send_function(sink, url, secret)
    except SinkError as error:
        raise SinkError(f"{origin}:{sink.line}: {error}") from None
    secrets = (url if sink.kind.has_secret_url else "", secret.removeprefix("whsec_"))
    return OpenSink(
        sink, origin, fingerprint(sink, url, secret), send, tuple(filter(None, secrets))
    )


def _url_from_variable(sink: Sink) -> str:
    try:
        if url := _variable(sink.url_from_env):
            check_url(sink.kind, url)
    except BadAddress as error:
        raise SinkError(f"the URL in {sink.url_from_env} {error}") from None
    return url


def _variable(name: str | None) -> str:
    value = os.environ.get(name, "").strip() if name else ""
    if name and not value:
        raise SinkError(f"the variable {name} is not set. Export it, and run again.")
    return value


def _send_function(sink: Sink, url: str, secret: str) -> Send:
    if sink.path:
        return JsonLines(sink, sink.path).send
    if sink.kind is SinkKind.WEBHOOK:
        return Webhook(sink, url, secret).send
    return (Syslog if sink.kind is SinkKind.SYSLOG else Chat)(sink, url).send


def store_sink(opened: OpenSink) -> dict[str, Any]:
    sink = opened.config
    return wire_form(sink) | {
        "line": sink.line,
        "url": None if sink.kind.has_secret_url else sink.url,
        "path": sink.path and str(sink.path),
        "origin": str(opened.origin.absolute()),
        "fingerprint": fingerprint(sink),
    }


def restore_sink(name: str, stored: dict[str, Any], in_use: Collection[str]) -> OpenSink:
    """`in_use` has the fingerprints of the trial's sinks. If it cannot open, it refuses all."""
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
        # The spool's positions were reached under the old threshold.
        sink = replace(sink, min_severity=old.min_severity, heartbeat=None)
        return replace(_open_sink(sink, origin), name=name)
    except SinkError as error:
        cause = str(error).partition(": ")[2] if str(error).startswith(str(origin)) else str(error)
        return broken_sink(OpenSink(old, origin, name, lambda _: None), cause.rstrip("."))


def broken_sink(sink: OpenSink, cause: str) -> OpenSink:
    """One that takes nothing, so that what is left for it can still be counted."""

    def refuse(_: Message) -> None:
        raise SinkError(cause)

    return replace(sink, send=refuse)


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
