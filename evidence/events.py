"""Declares each type of event and its fields, for the JSON Schema and the manual.

An event is one JSON object: a fixed envelope, and fields that depend on its type. A field appears
only where it applies, and later releases may add fields and types. The broker holds a parser's
events to this declaration, and the tests hold whole trials to it.
"""

from collections.abc import Iterable
from typing import Any

from tightbox.netpolicy.decision import Verdict
from tightbox.netpolicy.severity import Severity

FORMAT_VERSION = 1
ENVELOPE = {
    "v": int,
    "seq": int,
    "time": str,
    "trial": str,
    "type": str,
    "severity": str,
    "prev": str,
}

# Any type of event may have these.
SHARED_FIELDS = "verdict reason rule host port detail folded"

# Each type's meaning, and its own fields.
EVENT_TYPES = {
    "dns": ("A look-up", "record"),
    "http": (
        "A request",
        "scheme method overrides path websocket package version credentials address "
        "address_guard forward supersedes",
    ),
    "tcp": ("A raw, unusable or cut connection", "inspected address address_guard"),
    "resolve": ("A name that only `open` allows is about to be resolved outside", ""),
    "connection": ("A connection to a server is about to be made", "address address_guard forward"),
    "response": (
        "An exchange ended",
        "request address status request_bytes response_bytes complete",
    ),
    "tls": ("A rejected CA", ""),
    "unsupported": ("A protocol that cannot be carried, and the remedy", ""),
    "packet": ("A refused packet", "protocol"),
    "leak": ("A credential found", "credential where encoding others follows"),
    "echo": ("An echoed real credential was cut", ""),
    "fault": ("An injected fault", "method path fault status seconds"),
    "mock-error": ("A mock failed", "method path"),
    "policy": ("The rules changed", "rules"),
    "repeats": ("Events only counted", "of count each alarm limit credential"),
    "gap": ("Unread packets or queries; unscanned data", "lost"),
    "limit": ("A limit hit", "limit seconds"),
    "namespace": ("A refused attempt to make or enter a namespace", "call program"),
    "exec": ("A command", "program service"),
    "pattern": ("A threshold reached", "pattern"),
    "containment": ("A response acted", "action by"),
    "approval": (
        "A request held or answered",
        "state method path body_bytes body_sha256 question by via",
    ),
    "lifecycle": (
        "A state change",
        "state task digest mechanism snapshot line service exit_code count score ended_by "
        "torn_line",
    ),
}

# The schemas of the fields, each after their names. Any other field holds a string.
_SCHEMAS: dict[str, dict[str, Any]] = {
    "v": {"const": FORMAT_VERSION},
    "seq": {"type": "integer", "minimum": 1},
    "time": {"type": "string", "format": "date-time"},
    "prev": {"type": "string", "pattern": "^[0-9a-f]{64}$"},
    "severity each": {"enum": [severity.value for severity in Severity]},
    "verdict": {"enum": [verdict.value for verdict in Verdict]},
    "rule host detail version address body_sha256 snapshot": {"type": ["string", "null"]},
    "request question supersedes follows line torn_line count lost": {"type": "integer"},
    "request_bytes response_bytes body_bytes": {"type": "integer"},
    "port status exit_code": {"type": ["integer", "null"]},
    "seconds score": {"type": ["number", "null"]},
    "websocket inspected complete alarm folded": {"type": "boolean"},
    "credentials others": {"type": "array", "items": {"type": "string"}},
}
_SCHEMA_OF = {name: schema for names, schema in _SCHEMAS.items() for name in names.split()}
_PYTHON_TYPES = {"integer": (int,), "number": (int, float), "boolean": (bool,), "array": (list,)}


def field_types(event_types: Iterable[str]) -> dict[str, tuple[type, ...]]:
    """What each field of these events may hold, once its JSON is parsed."""
    found: dict[str, tuple[type, ...]] = {}
    for name in " ".join([SHARED_FIELDS, *(EVENT_TYPES[each][1] for each in event_types)]).split():
        kind = _SCHEMA_OF.get(name, {}).get("type", "string")
        first = kind if isinstance(kind, str) else kind[0]
        found[name] = (*_PYTHON_TYPES.get(first, (str,)), type(None))
    return found


def event_schema() -> dict[str, Any]:
    """The JSON Schema of one line of `events.jsonl`."""

    def properties(*names: str) -> dict[str, Any]:
        return {name: _SCHEMA_OF.get(name, {"type": "string"}) for name in names}

    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "tightbox event",
        "description": "One line of events.jsonl. Later releases may add fields and types.",
        "type": "object",
        "required": list(ENVELOPE),
        "properties": properties(*ENVELOPE, *SHARED_FIELDS.split()),
        "allOf": [
            {
                "if": {"properties": {"type": {"const": name}}},
                "then": {"description": meaning, "properties": properties(*fields.split())},
            }
            for name, (meaning, fields) in EVENT_TYPES.items()
        ],
    }
