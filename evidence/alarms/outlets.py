"""A sink made ready for use: its variables read and checked, and a sender chosen."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tightbox.evidence.alarms.errors import SinkError
from tightbox.evidence.alarms.messages import Message
from tightbox.evidence.folders import user_alarms_file
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.sinks import BadAddress, Sink, SinkKind, check_url
from tightbox.netpolicy.taskfile.alarms import load_sinks
from tightbox.netpolicy.taskfile.digest import wire_form

Send = Callable[[Message], None]


@dataclass(frozen=True, slots=True)
class Outlet:
    sink: Sink
    origin: Path
    """The file that names the sink."""
    name: str
    """The same for two that would send the same messages to the same place."""
    send: Send = field(repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return f"the {self.sink.kind} sink at {self.origin}:{self.sink.line}"


def fingerprint(sink: Sink, *values: str) -> str:
    """Outboxes hold these, so the text that is hashed keeps its first spelling, names and all."""
    parts = {name: ascii(part) for name, part in wire_form(sink).items()} | {
        "kind": f"<SinkKind.{sink.kind.upper()}: '{sink.kind}'>",
        "min_severity": f"<Severity.{sink.min_severity.upper()}: '{sink.min_severity}'>",
    }
    text = f"(({', '.join(parts.values())}, 0), {values!a})"
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def open_outlets(sinks: Iterable[Sink] = (), origin: Path = Path()) -> list[Outlet]:
    """The user's sinks, and these from the file `origin`. It sends nothing."""
    placed = [(sink, origin) for sink in sinks]
    if own := user_alarms_file():
        try:
            placed += [(sink, own) for sink in load_sinks(own)]
        except TaskError as error:
            raise SinkError(str(error)) from None
    return list({each.name: each for each in (open_outlet(*pair) for pair in placed)}.values())


def open_outlet(sink: Sink, origin: Path) -> Outlet:
    try:
        url = sink.url or _url_from_variable(sink)
        secret = _variable(sink.secret_from_env)
        send = _sender(sink, url, secret)
    except SinkError as error:
        raise SinkError(f"{origin}:{sink.line}: {error}") from None
    secrets = (url if sink.kind.has_secret_url else "", secret.removeprefix("whsec_"))
    return Outlet(sink, origin, fingerprint(sink, url, secret), send, tuple(filter(None, secrets)))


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


def _sender(sink: Sink, url: str, secret: str) -> Send:
    # Each is imported only by those who use it.
    if sink.path:
        from tightbox.evidence.alarms.senders.json_lines import JsonLines

        return JsonLines(sink, sink.path).send
    if sink.kind is SinkKind.WEBHOOK:
        from tightbox.evidence.alarms.senders.webhook import Webhook

        return Webhook(sink, url, secret).send
    if sink.kind is SinkKind.SYSLOG:
        from tightbox.evidence.alarms.senders.syslog import Syslog

        return Syslog(sink, url).send
    from tightbox.evidence.alarms.senders.chat import Chat

    return Chat(sink, url).send
