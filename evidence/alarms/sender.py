"""One sink's sending thread: critical messages first, retries with back-off, and the heartbeat.

A sink made ready for use: its variables read and checked, and a sender chosen.
"""

from __future__ import annotations

import hashlib
import math
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tightbox.evidence.alarms.errors import MessageRefused, SendFailed, SinkError, cause_of
from tightbox.evidence.alarms.message import Message, heartbeat
from tightbox.evidence.alarms.spool import Spool
from tightbox.evidence.folders import user_alarms_file
from tightbox.netpolicy.digest import wire_form
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.sinks import BadAddress, Sink, SinkKind, check_url
from tightbox.netpolicy.taskfile.alarms import load_sinks

Send = Callable[[Message], None]

FIRST_RETRY, MAX_RETRY = 0.25, 30.0

_MAX_REFUSALS_IN_A_ROUND = 10


@dataclass(frozen=True, slots=True)
class OpenSink:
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
    """Outboxes hold these, so the text that is hashed keeps its first spelling, names and all."""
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
    return list({each.name: each for each in (open_sink(*pair) for pair in placed)}.values())


def open_sink(sink: Sink, origin: Path) -> OpenSink:
    try:
        url = sink.url or _url_from_variable(sink)
        secret = _variable(sink.secret_from_env)
        send = _sender(sink, url, secret)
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


def _sender(sink: Sink, url: str, secret: str) -> Send:
    # Each is imported only by those who use it.
    if sink.path:
        from tightbox.evidence.alarms.sinks import JsonLines

        return JsonLines(sink, sink.path).send
    if sink.kind is SinkKind.WEBHOOK:
        from tightbox.evidence.alarms.sinks import Webhook

        return Webhook(sink, url, secret).send
    if sink.kind is SinkKind.SYSLOG:
        from tightbox.evidence.alarms.sinks import Syslog

        return Syslog(sink, url).send
    from tightbox.evidence.alarms.apprise import Chat

    return Chat(sink, url).send


class Sender:
    def __init__(self, outlet: OpenSink, journal: Spool, running: Callable[[], int]) -> None:
        self.outlet = outlet
        self.problem: str | None = None
        """Why the last attempt that failed did."""
        self.is_down = False
        self.delivered = 0
        self._journal = journal
        self._running = running
        self._refused: dict[str, Message] = {}
        """By id, in the order of their next tries. They hold up no other message."""
        self._doubted: dict[str, Message] = {}
        """Those that have failed for no known cause since one last went."""
        self._bell = threading.Event()
        self._is_urgent = self._is_last_call = self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="tightbox-carrier", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self, *, is_urgent: bool) -> None:
        """An urgent message is tried at once, even during a back-off."""
        if is_urgent:
            self._is_urgent = True
        self._bell.set()

    def last_call(self) -> None:
        """Try what is left once more, and end."""
        self._is_last_call = True
        self._bell.set()

    def stop(self, deadline: float) -> None:
        try:
            self._thread.join(max(0, deadline - time.monotonic()))
        finally:
            self._is_stopped = True

    def _run(self) -> None:
        interval = self.outlet.config.heartbeat
        retry_at, delay = 0.0, FIRST_RETRY
        beat_at = 0.0 if interval else math.inf
        while True:
            self._bell.clear()
            is_last = self._is_last_call
            is_due = is_last or time.monotonic() >= retry_at
            if is_due or self._is_urgent or not self.is_down:
                self._is_urgent = False
                retries = math.inf if is_last else _MAX_REFUSALS_IN_A_ROUND * is_due
                if self._send_waiting(retries):
                    retry_at, delay = 0.0, FIRST_RETRY
                elif is_due:
                    # The jitter keeps many programs from returning to a sink in step.
                    retry_at = time.monotonic() + delay * random.uniform(0.5, 1)
                    delay = min(delay * 2, MAX_RETRY)
            if is_last:
                return
            if interval and time.monotonic() >= beat_at:
                beat_at = time.monotonic() + interval
                self._beat(interval)
            until = min(beat_at, retry_at or math.inf)
            self._bell.wait(None if until == math.inf else max(0, until - time.monotonic()))

    def _send_waiting(self, retries: float) -> bool:
        """Whether everything went. Refused messages are tried until `retries` have failed again."""
        again = deque(self._refused.values() if retries else ())
        while not self._is_stopped:
            if message := self._journal.next_message(self._refused):
                self._send(message)
            elif again and retries:
                retries -= not self._send(again.popleft())
            else:
                break
            if self.is_down and not self._try_another():
                return False
            self._doubted.clear()
        return not self._refused

    def _try_another(self) -> bool:
        """If one goes, the doubted ones were refused. A round tries one, and the last call all."""
        while self._doubted and not self._is_stopped:
            message = self._journal.next_message(self._refused.keys() | self._doubted.keys())
            if message is None:
                self._doubted.clear()
            elif self._send(message):
                self._refused |= self._doubted
                return True
            elif not self._is_last_call:
                break
        return False

    def _send(self, message: Message) -> bool:
        was_refused = self._refused.pop(message["id"], None) is not None
        try:
            self.outlet.send(message)
        except Exception as error:
            self.problem = cause_of(error)
            is_unclear = isinstance(error, SendFailed)
            self.is_down = not (isinstance(error, MessageRefused) or (is_unclear and was_refused))
            if not self.is_down:
                self._refused[message["id"]] = message
            elif is_unclear:
                self._doubted[message["id"]] = message
            return False
        self.is_down = False
        self.delivered += message["count"]
        self._journal.mark_sent(message)
        return True

    def _beat(self, interval: float) -> None:
        # It is never retried or saved: a late one would hide the silence that it is there to show.
        try:
            self.outlet.send(heartbeat(interval, self._running(), self._journal.alarms_left()))
        except Exception as error:
            self.problem = cause_of(error)
