"""Where alarms go. A URL may be a secret, so no error here repeats one."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from tightbox.netpolicy.severity import Severity

SYSLOG_PORTS = {"udp": 514, "tcp": 514, "tls": 6514}


class SinkKind(StrEnum):
    WEBHOOK = "webhook"
    SYSLOG = "syslog"
    FILE = "file"
    APPRISE = "apprise"

    @property
    def has_secret_url(self) -> bool:
        return self in (SinkKind.WEBHOOK, SinkKind.APPRISE)


class BadAddress(ValueError):
    """Its text continues a sentence that names the place."""


@dataclass(frozen=True, slots=True)
class Sink:
    """Exactly one of `url`, `url_from_env` and `path` is set."""

    kind: SinkKind
    url: str | None = field(default=None, repr=False)
    url_from_env: str | None = None
    path: Path | None = None
    secret_from_env: str | None = None
    extra_ca: str | None = field(default=None, repr=False)  # PEM.
    format: str = "tightbox"  # Or "ocsf".
    min_severity: Severity = Severity.HIGH
    heartbeat: float | None = None  # Seconds.
    line: int = field(default=0, compare=False)

    @property
    def severities(self) -> tuple[Severity, ...]:
        rising = tuple(Severity)
        return rising[rising.index(self.min_severity) :]


def check_url(kind: SinkKind, url: str) -> None:
    if kind is SinkKind.WEBHOOK:
        _split(url, ("http", "https"), "https://hooks.example.com/tightbox")
    elif kind is SinkKind.SYSLOG:
        example = "tls://logs.example.com:6514"
        parts = _split(url, tuple(SYSLOG_PORTS), example)
        if parts.path.strip("/") or parts.query:
            raise BadAddress(f"has a path. Write just a host and port, like {example}.")
    elif not re.match(r"[A-Za-z0-9]+://", url):
        raise BadAddress("is not an Apprise URL. Write one like slack://TOKEN/channel.")


def _split(url: str, schemes: tuple[str, ...], example: str) -> SplitResult:
    if not re.fullmatch(r"[!-~]+", url):
        raise BadAddress("has a space or a character outside ASCII. Percent-encode it.")
    try:
        parts = urlsplit(url)
        has_place = bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        raise BadAddress(f"has a bad host or port. Write a URL like {example}.") from None
    if parts.scheme not in schemes or not has_place:
        starts = " or ".join(f"{scheme}://" for scheme in schemes)
        raise BadAddress(f"does not start with {starts} and a host. Write one like {example}.")
    if "@" in parts.netloc:
        raise BadAddress("holds a user name or password, which tightbox does not send. Remove it.")
    return parts
