"""Opens the sinks that are configured, and sends one message to each kind of them.

No error's text holds a URL or a secret, and neither does what is stored for a later flush.
"""

import base64
import fcntl
import hashlib
import hmac
import logging
import os
import re
import socket
import ssl
import stat
import threading
import time
import urllib.request
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from email.utils import mktime_tz, parsedate_tz
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tightbox.evidence.alarms.message import Message, render
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import user_alarms_file
from tightbox.netpolicy.digest import wire_form
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.sinks import SYSLOG_PORTS, BadAddress, Sink, SinkKind, check_url
from tightbox.netpolicy.taskfile.alarms import load_sinks
from tightbox.version import __version__

Send = Callable[[Message], None]

_TIMEOUT = 10.0

# These may object to one message, as when a receiver crashes on a path that a sandbox chose. Any
# other status would be the same for the next.
_ABOUT_THE_MESSAGE = (400, 403, 406, 409, 413, 422, 500)

_MAX_RETRY_AFTER = 3600.0

# rsyslog cuts a message at 8 KiB unless it is told otherwise.
MAX_RECORD = 8000

_FACILITY = 13  # Log audit.
_LEVELS = {"critical": 2, "high": 3, "notice": 5, "info": 6}
# tightbox has no enterprise number. RFC 5612 sets this one aside for examples.
_ELEMENT = "tightbox@32473"
_PARAMETERS = ("id", "severity", "count", "task", "trial", "rule", "summary")
_MAX_PARAMETER = 300
_SECONDS_FOR_ICMP = 0.02

_APPEND_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK

_HOSTILE = re.compile(r"[^A-Za-z0-9 ,;()'?=%+/.:-]|:(?![ 0-9])|(?<=[/ ])/")
# The caller's own text is spelt as it is wherever that is harmless, so that a path can be copied.
_MARKUP = re.compile(r"[<>@&*`~|\[\]\\#]")
_DOT_IN_A_NAME = re.compile(r"\.(?=[A-Za-z0-9%-])")
_JSON_STRING = re.compile(r'("(?:[^"\\]|\\.)*")(:?)')
_IN_A_JSON_STRING = re.compile(r'\\.|[^A-Za-z0-9 ,"-]')
_LISTED_TRIALS = 5

_NOTIFY_TYPES = {"critical": "failure", "high": "warning", "notice": "info", "info": "info"}

_thread = threading.local()


class SinkError(EvidenceError):
    """The sink is set up wrongly, or did not take a message."""


class MessageRefused(SinkError):
    """The sink is up, and objects to this one message. Others may still get through."""


class RetryLater(SinkError):
    """The sink has said for how many `seconds` it wants nothing."""

    def __init__(self, cause: str, seconds: float) -> None:
        super().__init__(f"{cause}, and asked for a wait of {seconds:.0f} s")
        self.seconds = seconds


class SendFailed(SinkError):
    """No cause is known: the sink is down, or objects to this message as a mail filter may."""


def cause_of(error: BaseException) -> str:
    """An exception's own text may quote the URL, so only fixed words are taken from it."""
    if isinstance(error, SinkError):
        return str(error)
    if isinstance(inner := getattr(error, "reason", None), OSError):
        return cause_of(inner)
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate was not accepted. For a private authority, set extra_ca"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({getattr(error, 'reason', None) or type(error).__name__})"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return (error.strerror if isinstance(error, OSError) else None) or type(error).__name__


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


def open_sinks(sinks: Iterable[tuple[Sink, Path]] = ()) -> list[OpenSink]:
    """The user's sinks, and these, each with the file that names it. It sends nothing."""
    placed = list(sinks)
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
    name = fingerprint(sink, url, secret)
    return OpenSink(sink, origin, name, send, tuple(filter(None, secrets)))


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
        return partial(_append_line, sink.path, sink.format)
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


@cache
def _tls_context(extra_ca: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if extra_ca:
        context.load_verify_locations(cadata=extra_ca)
    return context


class Webhook:
    """A POST of JSON, signed as Standard Webhooks specifies."""

    def __init__(self, sink: Sink, url: str, secret: str) -> None:
        self._sink = sink
        self._url = url
        self._key = _key_in(secret, sink) if secret else None

    def send(self, message: Message) -> None:
        body, now = render(message, self._sink.format).encode(), str(int(time.time()))
        headers = {
            "content-type": "application/json",
            "user-agent": f"tightbox/{__version__}",
            "webhook-id": message["id"],
            "webhook-timestamp": now,
        }
        if self._key:
            signature = hmac.digest(self._key, f"{message['id']}.{now}.".encode() + body, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
        request = urllib.request.Request(self._url, body, headers)
        with self._opener.open(request, timeout=_TIMEOUT) as response:
            status, wait = response.status, _seconds_in(response.headers.get("retry-after", ""))
        if not 200 <= status < 300:
            if wait > 0:
                raise RetryLater(f"it answered with status {status}", min(wait, _MAX_RETRY_AFTER))
            note = ", and redirects are not followed" if 300 <= status < 400 else ""
            kind = MessageRefused if status in _ABOUT_THE_MESSAGE else SinkError
            raise kind(f"it answered with status {status}{note}")

    @cached_property
    def _opener(self) -> urllib.request.OpenerDirector:
        """With no handler for redirects, which would take the message somewhere unnamed."""
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler())
        opener.add_handler(urllib.request.HTTPHandler())
        if self._url.lower().startswith("https:"):
            context = _tls_context(self._sink.extra_ca)
            opener.add_handler(urllib.request.HTTPSHandler(context=context))
        return opener


def _seconds_in(retry_after: str) -> float:
    """RFC 9110 allows a number or a date. Some chat services send a fraction."""
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return mktime_tz(date) - time.time() if (date := parsedate_tz(retry_after)) else 0
    return 0


def _key_in(secret: str, sink: Sink) -> bytes:
    text = secret.removeprefix("whsec_").rstrip("=")
    try:
        key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        key = b""
    if not key:
        raise SinkError(
            f"{sink.secret_from_env} must hold whsec_ and then base64. To make one: "
            "echo whsec_$(openssl rand -base64 32)"
        )
    return key


class Syslog:
    """RFC 5424 over UDP (RFC 5426), TCP (RFC 6587, octet counting) and TLS (RFC 5425).

    Syslog has no acknowledgement. On a stream, the nearest thing is that the server read to the end
    and closed in good order, so each message has a connection of its own.
    """

    def __init__(self, sink: Sink, url: str) -> None:
        parts = urlsplit(url)
        self._sink = sink
        self._scheme = parts.scheme
        self._address = (parts.hostname or "", parts.port or SYSLOG_PORTS[parts.scheme])

    def send(self, message: Message) -> None:
        record = syslog_record(message, self._sink.format)
        if self._scheme == "udp":
            self._send_datagram(record)
            return
        framed = b"%d %b" % (len(record), record)
        with socket.create_connection(self._address, _TIMEOUT) as plain:
            if self._scheme == "tcp":
                plain.sendall(framed)
                plain.shutdown(socket.SHUT_WR)
                plain.recv(1)
                return
            context = _tls_context(self._sink.extra_ca)
            with context.wrap_socket(plain, server_hostname=self._address[0]) as secure:
                secure.sendall(framed)
                # Many servers close without answering the notice that we are closing.
                with suppress(ssl.SSLEOFError, ssl.SSLZeroReturnError):
                    secure.unwrap()

    def _send_datagram(self, record: bytes) -> None:
        places = socket.getaddrinfo(*self._address, type=socket.SOCK_DGRAM)
        for number, (family, kind, _, _, address) in enumerate(places, 1):
            try:
                with socket.socket(family, kind) as datagrams, suppress(TimeoutError):
                    datagrams.settimeout(_SECONDS_FOR_ICMP)
                    datagrams.connect(address)
                    datagrams.send(record)
                    # If nothing listens there and the host says so, this raises.
                    datagrams.recv(1)
                return
            except OSError:
                if number == len(places):
                    raise


def syslog_record(message: Message, format: str) -> bytes:
    values = {name: message.get(name) for name in _PARAMETERS} | message.get("evidence", {})
    data = "".join(f' {name}="{_escaped(v)}"' for name, v in values.items() if v is not None)
    priority = _FACILITY * 8 + _LEVELS[message["severity"]]
    time, machine = _header_field(message["time"]), _header_field(message["machine"])
    head = f"<{priority}>1 {time} {machine} tightbox - {message['type']} [{_ELEMENT}{data}] "
    for shorter in _ever_shorter(message):
        if len(record := (head + render(shorter, format)).encode()) <= MAX_RECORD:
            break
    return record[:MAX_RECORD]


def _ever_shorter(message: Message) -> Iterator[Message]:
    """JSON that was cut is of no use, so whole parts are left out until it fits."""
    yield message
    if message["type"] != "alarm":
        return
    message = message | {"truncated": True}
    for kept in (16, 4, 1, 0):
        yield (message := message | {"trials": message["trials"][:kept]})
    yield (message := message | {"destinations": []})
    event = {name: message["event"][name] for name in ("seq", "type", "severity")}
    yield (message := message | {"event": event, "summary": message["summary"][:200]})
    yield (message := message | {"labels": {}})
    yield message | {"task_path": None, "next_step": None}


def _escaped(value: object) -> str:
    text = str(value).encode("ascii", "backslashreplace").decode()[:_MAX_PARAMETER]
    return re.sub(r'["\\\]]', r"\\\g<0>", text)


def _header_field(text: str) -> str:
    return re.sub(r"[^!-~]", "_", text)[:255] or "-"


def _append_line(path: Path, format: str, message: Message) -> None:
    """The file has one message on each line, and several programs may share it."""
    # Opened for each message, so that the file can be rotated.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(os.open(path, _APPEND_FLAGS, 0o600), "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        facts = os.fstat(file.fileno())
        if not stat.S_ISREG(facts.st_mode):
            raise SinkError("it is not a regular file")
        # A line that a full disk tore must not spoil the next.
        if facts.st_size and os.pread(file.fileno(), 1, facts.st_size - 1) != b"\n":
            file.write(b"\n")
        file.write(render(message, format).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def _title_for(message: Message) -> str:
    if message["type"] != "alarm":
        return f"tightbox {message['type']} from {_own(message['machine'])}"
    return f"tightbox: {message['severity']} alarm in {_own(message['task'])}"


def _body_for(message: Message, format: str) -> str:
    if format == "ocsf":
        return _JSON_STRING.sub(_inert_json, render(message, format))
    lines = [_inert(message["summary"])]
    if message["type"] == "alarm":
        # A message that an earlier release saved lacks some of these.
        shown = {"task": "task", "file": "task_path", "user": "user", "machine": "machine"}
        lines += [
            f"{word}: {_own(message[key])}" for word, key in shown.items() if message.get(key)
        ]
        if labels := ", ".join(f"{name}={text}" for name, text in message["labels"].items()):
            lines.append(f"labels: {_own(labels)}")
        lines.append(f"rule: {_own(message['rule'] or 'none')}")
        for trial in message["trials"][:_LISTED_TRIALS]:
            lines.append(f"evidence: {_own(trial['folder'])} seq {trial['first_seq']}")
        if (more := message["trial_count"] - _LISTED_TRIALS) > 0:
            lines.append(f"and {more} more trials")
        if step := message.get("next_step"):
            lines.append(f"next: {_own(step)}")
    return "\n".join([*lines, f"id: {message['id']}"])


def _inert(text: str) -> str:
    """Percent-encoded, with each dot of a name written `[.]`."""
    return _DOT_IN_A_NAME.sub("[.]", _HOSTILE.sub(_percent_encoded, text))


def _own(text: str) -> str:
    return _MARKUP.sub(_percent_encoded, re.sub(r"\[(\d+)\]", r"(\1)", text))


def _percent_encoded(found: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in found[0].encode(errors="replace"))


def _inert_json(string: re.Match[str]) -> str:
    """The same value to a JSON parser. Keys are tightbox's or the caller's, and stay readable."""

    def escaped(found: re.Match[str]) -> str:
        return found[0] if len(found[0]) == 2 else f"\\u{ord(found[0]):04x}"

    if string[2] and re.fullmatch(r'"\w+"', string[1]):
        return string[0]
    return _IN_A_JSON_STRING.sub(escaped, string[1]) + string[2]


class Chat:
    """Sends to chat, mail and paging services through Apprise.

    No service may take a message's text for markup, a mention or a link. Each has its own syntax,
    so only characters that mean nothing in any of them get through.
    """

    def __init__(self, sink: Sink, url: str) -> None:
        try:
            import apprise  # An optional extra.
        except ImportError:
            raise SinkError("this sink needs Apprise: pip install apprise") from None
        self._format = sink.format
        # Its own threads would be outside `_unlogged`, and cannot start while a program exits.
        asset = apprise.AppriseAsset(async_mode=False, service_timeout=0)
        self._apprise = apprise.Apprise(asset=asset)
        with _unlogged():
            if not self._apprise.add(url):
                raise SinkError("Apprise does not accept this sink's URL. Check it in its manual.")

    def send(self, message: Message) -> None:
        from apprise import NotifyFormat, NotifyType  # An optional extra.

        body, title = _body_for(message, self._format), _title_for(message)
        kind = NotifyType(_NOTIFY_TYPES[message["severity"]])
        with _unlogged():
            if not self._apprise.notify(body, title, kind, NotifyFormat.TEXT):
                raise SendFailed("Apprise could not send to it")


@contextmanager
def _unlogged() -> Iterator[None]:
    """These libraries log URLs, and the program's own handlers would get them."""
    for name in ("apprise", "urllib3.connectionpool"):
        logging.getLogger(name).addFilter(_is_from_elsewhere)
    _thread.is_ours = True
    try:
        yield
    finally:
        _thread.is_ours = False


def _is_from_elsewhere(_: logging.LogRecord) -> bool:
    return not getattr(_thread, "is_ours", False)
