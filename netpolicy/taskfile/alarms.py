"""The `alarms` key, of a task or of the user's own file.

The `responses` and `patterns` sections.
"""

from __future__ import annotations

import os
import re
from dataclasses import fields
from pathlib import Path

from tightbox.netpolicy.errors import Problem
from tightbox.netpolicy.reactions import DEFAULT_HOLD, Action, Pattern, Response, Thresholds
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.sinks import BadAddress, Sink, SinkKind, check_url
from tightbox.netpolicy.taskfile.document import load_file
from tightbox.netpolicy.taskfile.network import read_authorities
from tightbox.netpolicy.taskfile.nodes import ConfigError, Node
from tightbox.netpolicy.taskfile.sandbox import read_caller_variable
from tightbox.netpolicy.taskfile.scalars import check_version, read_duration

_DESTINATIONS = ("webhook", "webhook_from_env", "syslog", "file", "apprise", "apprise_from_env")
_OPTIONS = ("secret_from_env", "extra_ca", "format", "min_severity", "heartbeat")
_SHORTEST_HEARTBEAT = 1
_URL = re.compile(r'://[^\s"]*')

_ACTIONS = (Action.CUT, Action.PAUSE, Action.KILL)
_ALARMS = (Severity.HIGH, Severity.CRITICAL)
_HIGHEST_THRESHOLD = 5000


def read_sinks(node: Node) -> tuple[Sink, ...]:
    problems = node.source.problems
    earlier = len(problems)
    sinks = node.each(_read_sink)
    problems[earlier:] = map(_without_urls, problems[earlier:])
    return sinks


def load_sinks(path: Path, *, is_task: bool = False) -> tuple[Sink, ...]:
    """The sinks of the user's file, or of a task whatever else is wrong with it by now."""
    return load_file(path, _read_task_sinks if is_task else _read_alarms_file, _as_about_alarms)


def _read_task_sinks(root: Node) -> tuple[Sink, ...]:
    section = root.section([*root.entries(str.lower), "version", "alarms"])
    return section.read("alarms", read_sinks, ())


def _read_alarms_file(root: Node) -> tuple[Sink, ...]:
    section = root.section(("version", "alarms"))
    sinks = section.read("alarms", read_sinks, ())
    check_version(section)
    if "alarms" not in section:
        raise root.mistake('has no "alarms". List the sinks there, or write "alarms: []".')
    return sinks


def _read_sink(node: Node) -> Sink:
    if not node.is_mapping:
        raise node.mistake('is not a sink. Write one like "webhook: URL" or "file: PATH".')
    earlier = len(node.source.problems)
    section = node.section((*_DESTINATIONS, *_OPTIONS))
    named = [key for key in _DESTINATIONS if key in section]
    if len(named) > 1:
        raise node.mistake(f'has both {named[0]} and {named[1]}. Start each sink with its own "-".')
    if not named:
        if len(node.source.problems) > earlier:
            # The destination's key is misspelt, which has been said.
            raise ConfigError(node.source.problems[-1].line, node.source.problems[-1].message)
        raise node.mistake(f"has no destination. Add one of: {', '.join(_DESTINATIONS)}.")
    kind, place = SinkKind(named[0].removesuffix("_from_env")), section[named[0]]
    is_variable = named[0] != kind
    sink = Sink(
        kind,
        url=None if is_variable or kind is SinkKind.FILE else _read_url(kind, place),
        url_from_env=read_caller_variable(place) if is_variable else None,
        path=_read_file(place) if kind is SinkKind.FILE else None,
        secret_from_env=section.read("secret_from_env", _read_secret_variable, None),
        extra_ca=section.read("extra_ca", read_authorities, None),
        format=section.read("format", lambda n: n.choice(("tightbox", "ocsf")), "tightbox"),
        min_severity=Severity(section.read("min_severity", lambda n: n.choice(Severity), "high")),
        heartbeat=section.read("heartbeat", _read_heartbeat, None),
        line=node.line,
    )
    if sink.secret_from_env and kind is not SinkKind.WEBHOOK:
        raise section["secret_from_env"].mistake("signs only a webhook. Remove it.")
    may_use_tls = (sink.url or "https:").lower().startswith(("https:", "tls:"))
    if sink.extra_ca and not (may_use_tls and kind in (SinkKind.WEBHOOK, SinkKind.SYSLOG)):
        raise section["extra_ca"].mistake("is for an https:// webhook or tls:// syslog. Remove it.")
    return sink


def _read_url(kind: SinkKind, node: Node) -> str:
    if isinstance(node.value, str) and node.value.startswith("$") and kind.has_secret_url:
        raise node.mistake(f'names a variable. Write "{kind}_from_env: NAME", with no $.')
    try:
        check_url(kind, node.word())
    except BadAddress as error:
        raise node.mistake(str(error)) from None
    return node.word()


def _read_secret_variable(node: Node) -> str:
    # A secret with no + / or = in it would pass for a name, and be quoted as one that is not set.
    if node.word().startswith("whsec_"):
        raise node.mistake("holds the secret itself. Put it in a variable, and name that here.")
    return read_caller_variable(node)


def _read_file(node: Node) -> Path:
    path = node.host_path()
    if path.is_relative_to("/proc") or (os.path.exists(path) and not os.path.isfile(path)):
        raise node.mistake(f"names {path}, which is not a regular file. Name one, or a new one.")
    return path


def _read_heartbeat(node: Node) -> float:
    if (seconds := read_duration(node)) < _SHORTEST_HEARTBEAT:
        raise node.bad_value(f"which is too often. Write {_SHORTEST_HEARTBEAT}s or more.")
    return seconds


def _without_urls(problem: Problem) -> Problem:
    """The general readers quote what was typed. Only this module's own examples may stay."""

    def hidden(url: re.Match[str]) -> str:
        own = r"://(\w+\.example\.com(/tightbox|:6514)\.|TOKEN/channel\.)?"
        return url[0] if re.fullmatch(own, url[0]) else "://..."

    return Problem(problem.line, _URL.sub(hidden, problem.message))


def _as_about_alarms(problem: Problem) -> Problem:
    message = _without_urls(problem).message.replace(', or make one with "tightbox init"', "")
    return Problem(problem.line, re.sub(r"\b([Tt]he|a) task( file)?\b", r"\1 file", message))


def read_response(node: Node) -> Response:
    section = node.section(("action", "severity", "count", "pattern", "hold"))
    action = Action(section["action"].choice(_ACTIONS))
    if "severity" in section and "pattern" in section:
        raise node.mistake('has both "severity" and "pattern". Make it two responses.')
    if "hold" in section and action is not Action.PAUSE:
        raise section["hold"].mistake("is how long a pause lasts. Remove it, or use pause.")
    return Response(
        action,
        section.read("severity", lambda value: Severity(value.choice(_ALARMS)), Severity.HIGH),
        section.read("count", lambda value: value.integer(1, 100_000_000), 1),
        section.read("pattern", lambda value: Pattern(value.choice(list(Pattern))), None),
        section.read("hold", read_duration, DEFAULT_HOLD),
        node.where,
        node.line,
    )


def read_thresholds(node: Node) -> Thresholds:
    section = node.section([field.name for field in fields(Thresholds)])
    return Thresholds(**{name: _read_threshold(value) for name, value in section.values.items()})


def _read_threshold(node: Node) -> int | None:
    is_off = node.word().lower() in ("off", "false", "no")
    return None if is_off else node.integer(2, _HIGHEST_THRESHOLD)
