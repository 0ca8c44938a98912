"""Reads `alarms`, `responses` and `patterns`. No message may quote a sink's URL, a secret."""

import os
import re
from pathlib import Path

from tightbox.netpolicy.errors import Problem
from tightbox.netpolicy.reactions import DEFAULT_HOLD, Action, Pattern, Response, Thresholds
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.sinks import BadAddress, Sink, SinkKind, check_url
from tightbox.netpolicy.taskfile import keys, scalars
from tightbox.netpolicy.taskfile.document import load_file
from tightbox.netpolicy.taskfile.nodes import ConfigError, Node

_SHORTEST_HEARTBEAT = 1
_URL = re.compile(r'://[^\s"]*')
_OWN_EXAMPLE = re.compile(r"://(\w+\.example\.com(/tightbox|:6514)\.|TOKEN/channel\.)?")
_THRESHOLDS = range(2, 5001)


def read_sinks(node: Node) -> tuple[Sink, ...]:
    problems = node.source.problems
    earlier = len(problems)
    sinks = node.each(_read_sink)
    problems[earlier:] = [
        Problem(each.line, _without_urls(each.message)) for each in problems[earlier:]
    ]
    return sinks


def load_sinks(path: Path, *, is_task: bool = False) -> tuple[Sink, ...]:
    """The sinks of the user's file, or of a task whatever else is wrong with it by now."""
    return load_file(path, _read_task_sinks if is_task else _read_alarms_file, _as_about_alarms)


def _read_task_sinks(root: Node) -> tuple[Sink, ...]:
    ignored = dict.fromkeys(root.entries(str.lower), keys.Key(keys.JSON, "This is not read."))
    section = root.section(ignored | keys.ALARMS_FILE)
    return section.read("alarms", read_sinks, ())


def _read_alarms_file(root: Node) -> tuple[Sink, ...]:
    section = root.section(keys.ALARMS_FILE)
    sinks = section.read("alarms", read_sinks, ())
    scalars.check_version(section)
    if "alarms" not in section:
        raise root.error('has no "alarms". List the sinks there, or write "alarms: []".')
    return sinks


def _read_sink(node: Node) -> Sink:
    if not node.is_mapping:
        raise node.error('is not a sink. Write one like "webhook: URL" or "file: PATH".')
    earlier = len(node.source.problems)
    section = node.section(keys.SINK)
    named = [key for key in keys.DESTINATIONS if key in section]
    if len(named) > 1:
        raise node.error(f'has both {named[0]} and {named[1]}. Start each sink with its own "-".')
    if not named:
        if len(node.source.problems) > earlier:
            # The destination's key is misspelt, which has been said.
            raise ConfigError(node.source.problems[-1].line, node.source.problems[-1].message)
        raise node.error(f"has no destination. Add one of: {', '.join(keys.DESTINATIONS)}.")
    kind, place = SinkKind(named[0].removesuffix("_from_env")), section[named[0]]
    is_variable = named[0] != kind
    sink = Sink(
        kind,
        url=None if is_variable or kind is SinkKind.FILE else _read_url(kind, place),
        url_from_env=scalars.read_caller_variable(place) if is_variable else None,
        path=_read_file(place) if kind is SinkKind.FILE else None,
        secret_from_env=section.read("secret_from_env", _read_secret_variable, None),
        extra_ca=section.read("extra_ca", scalars.read_authorities, None),
        format=section.choice("format"),
        min_severity=Severity(section.choice("min_severity")),
        heartbeat=section.read("heartbeat", _read_heartbeat, None),
        line=node.line,
    )
    if sink.secret_from_env and kind is not SinkKind.WEBHOOK:
        raise section["secret_from_env"].error("signs only a webhook. Remove it.")
    may_use_tls = (sink.url or "https:").lower().startswith(("https:", "tls:"))
    if sink.extra_ca and not (may_use_tls and kind in (SinkKind.WEBHOOK, SinkKind.SYSLOG)):
        raise section["extra_ca"].error("is for an https:// webhook or tls:// syslog. Remove it.")
    return sink


def _read_url(kind: SinkKind, node: Node) -> str:
    if isinstance(node.value, str) and node.value.startswith("$") and kind.has_secret_url:
        raise node.error(f'names a variable. Write "{kind}_from_env: NAME", with no $.')
    try:
        check_url(kind, node.word())
    except BadAddress as error:
        raise node.error(str(error)) from None
    return node.word()


def _read_secret_variable(node: Node) -> str:
    # A secret with no + / or = in it would pass for a name, and be quoted as one that is not set.
    if node.word().startswith("whsec_"):
        raise node.error("holds the secret itself. Put it in a variable, and name that here.")
    return scalars.read_caller_variable(node)


def _read_file(node: Node) -> Path:
    path = node.host_path()
    if path.is_relative_to("/proc") or (os.path.exists(path) and not os.path.isfile(path)):
        raise node.error(f"names {path}, which is not a regular file. Name one, or a new one.")
    return path


def _read_heartbeat(node: Node) -> float:
    if (seconds := scalars.read_duration(node)) < _SHORTEST_HEARTBEAT:
        raise node.bad_value(f"which is too often. Write {_SHORTEST_HEARTBEAT}s or more.")
    return seconds


def _without_urls(message: str) -> str:
    """The general readers quote what was typed. Only this module's own examples may stay."""
    return _URL.sub(lambda url: url[0] if _OWN_EXAMPLE.fullmatch(url[0]) else "://...", message)


def _as_about_alarms(message: str) -> str:
    message = _without_urls(message).replace(', or make one with "tightbox init"', "")
    return re.sub(r"\b([Tt]he|a) task( file)?\b", r"\1 file", message)


def read_response(node: Node) -> Response:
    section = node.section(keys.RESPONSE)
    action = Action(section.choice("action"))
    if "severity" in section and "pattern" in section:
        raise node.error('has both "severity" and "pattern". Make it two responses.')
    if "hold" in section and action is not Action.PAUSE:
        raise section["hold"].error("is how long a pause lasts. Remove it, or use pause.")
    return Response(
        action,
        Severity(section.choice("severity")),
        section.integer("count"),
        Pattern(pattern) if (pattern := section.choice("pattern")) else None,
        section.read("hold", scalars.read_duration, DEFAULT_HOLD),
        node.where,
        node.line,
    )


def read_thresholds(node: Node) -> Thresholds:
    section = node.section(keys.PATTERNS)
    return Thresholds(**{name: _read_threshold(section[name]) for name in section.values})


def _read_threshold(node: Node) -> int | None:
    is_off = node.word().lower() in ("off", "false", "no")
    return None if is_off else node.integer(_THRESHOLDS)
