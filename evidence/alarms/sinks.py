"""The built-in kinds of sink. Each sends one message, or raises."""

import base64
import fcntl
import hmac
import os
import re
import socket
import ssl
import stat
import time
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import urlsplit

from tightbox.evidence.alarms.errors import MessageRefused, SinkError
from tightbox.evidence.alarms.message import Message, render
from tightbox.netpolicy.sinks import SYSLOG_PORTS, Sink
from tightbox.version import __version__

_TIMEOUT = 10.0

# These may object to one message, as when a receiver crashes on a path that a sandbox chose. Any
# other status would be the same for the next.
_ABOUT_THE_MESSAGE = (400, 403, 406, 409, 413, 422, 500)

# rsyslog cuts a message at 8 KiB unless it is told otherwise.
MAX_RECORD = 8000

_FACILITY = 13  # Log audit.
_LEVELS = {"critical": 2, "high": 3, "notice": 5, "info": 6}
# tightbox has no enterprise number. RFC 5612 sets this one aside for examples.
_ELEMENT = "tightbox@32473"
_PARAMETERS = ("id", "severity", "count", "task", "trial", "rule", "summary")
_MAX_PARAMETER = 300
_SECONDS_FOR_ICMP = 0.02

_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK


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
            status = response.status
        if not 200 <= status < 300:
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
    yield message | {"labels": {}}


def _escaped(value: object) -> str:
    text = str(value).encode("ascii", "backslashreplace").decode()[:_MAX_PARAMETER]
    return re.sub(r'["\\\]]', r"\\\g<0>", text)


def _header_field(text: str) -> str:
    return re.sub(r"[^!-~]", "_", text)[:255] or "-"


class JsonLines:
    """A file with one message on each line, which several programs may share."""

    def __init__(self, sink: Sink, path: Path) -> None:
        self._format = sink.format
        self._path = path

    def send(self, message: Message) -> None:
        # Opened for each message, so that the file can be rotated.
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(self._path, _FLAGS, 0o600), "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            facts = os.fstat(file.fileno())
            if not stat.S_ISREG(facts.st_mode):
                raise SinkError("it is not a regular file")
            # A line that a full disk tore must not spoil the next.
            if facts.st_size and os.pread(file.fileno(), 1, facts.st_size - 1) != b"\n":
                file.write(b"\n")
            file.write(render(message, self._format).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
