"""Sends to chat, mail and paging services through Apprise.

No service may take a message's text for markup, a mention or a link. Each has its own syntax, so
only characters that mean nothing in any of them get through.
"""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tightbox.evidence.alarms.errors import SendFailed, SinkError
from tightbox.evidence.alarms.message import Message, render
from tightbox.netpolicy.sinks import Sink

_HOSTILE = re.compile(r"[^A-Za-z0-9 ,;()'?=%+/.:-]|:(?![ 0-9])|(?<=[/ ])/")
# The caller's own text is spelt as it is wherever that is harmless, so that a path can be copied.
_MARKUP = re.compile(r"[<>@&*`~|\[\]\\#]")
_DOT_IN_A_NAME = re.compile(r"\.(?=[A-Za-z0-9%-])")
_JSON_STRING = re.compile(r'("(?:[^"\\]|\\.)*")(:?)')
_IN_A_JSON_STRING = re.compile(r'\\.|[^A-Za-z0-9 ,"-]')
_LISTED_TRIALS = 5

_TYPES = {"critical": "failure", "high": "warning", "notice": "info", "info": "info"}

_thread = threading.local()


def _title_for(message: Message) -> str:
    if message["type"] != "alarm":
        return f"tightbox {message['type']} from {_own(message['machine'])}"
    return f"tightbox: {message['severity']} alarm in {_own(message['task'])}"


def _body_for(message: Message, format: str) -> str:
    if format == "ocsf":
        return _JSON_STRING.sub(_inert_json, render(message, format))
    lines = [_inert(message["summary"])]
    if message["type"] == "alarm":
        lines += [f"task: {_own(message['task'])}", f"machine: {_own(message['machine'])}"]
        if labels := ", ".join(f"{name}={text}" for name, text in message["labels"].items()):
            lines.append(f"labels: {_own(labels)}")
        lines.append(f"rule: {_own(message['rule'] or 'none')}")
        for trial in message["trials"][:_LISTED_TRIALS]:
            lines.append(f"evidence: {_own(trial['folder'])} seq {trial['first_seq']}")
        if (more := message["trial_count"] - _LISTED_TRIALS) > 0:
            lines.append(f"and {more} more trials")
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

        with _unlogged():
            was_sent = self._apprise.notify(
                _body_for(message, self._format),
                _title_for(message),
                NotifyType(_TYPES[message["severity"]]),
                NotifyFormat.TEXT,
            )
        if not was_sent:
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
