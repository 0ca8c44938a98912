"""Recognises calls to OpenAI- and Anthropic-style APIs, and the hosted tools that they ask for.

The endpoints may be under any path prefix. Tools can be declared in the middle of a conversation
too, so the whole request is walked. Only data that belongs to the client, such as a function's
schema or arguments, is passed over.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from tightbox.netpolicy.paths import Reading

_INFERENCE = (
    ("completions",),
    ("embeddings",),
    ("moderations",),
    ("responses",),
    ("responses", "compact"),
    ("responses", "input_tokens"),
    ("v1", "messages"),
    ("v1", "messages", "count_tokens"),
)
# These store work for later, or run it from a file, where no request shows its tools.
_STATEFUL = frozenset(
    {"agents", "assistants", "batches", "containers", "conversations", "evals", "files"}
    | {"fine_tuning", "sessions", "threads", "uploads", "vector_stores"}
)
_PARAMETER = re.compile(r"(?:beta|api-version|limit|after_id|before_id)=[\w.:-]*", re.ASCII)

KNOWN_TOOLS = (
    *("web_search", "web_fetch", "code_execution", "mcp", "file_search", "image_generation"),
    *("shell", "tool_search", "advisor", "url_inputs", "stored_prompt", "plugins"),
)
# Parsed, a value takes far more memory and time than its two or three bytes.
MAX_VALUES = 500_000

_ALIASES = {
    "code_interpreter": "code_execution",
    "mcp_toolset": "mcp",
    "mcp_servers": "mcp",
    "web_search_options": "web_search",
    "tool_search_tool_regex": "tool_search",
    "tool_search_tool_bm25": "tool_search",
}
_EDITION = re.compile(r"(?:_preview)?(?:_[0-9]{4}_?[0-9]{2}_?[0-9]{2})?\Z")
_CLIENT_TOOL = re.compile(
    r"function|custom|namespace|local_shell|apply_patch|computer|computer_use_preview"
    r"|(?:bash|text_editor|memory|wait|computer|computer_toolset|browser_toolset)_[0-9]{8}"
)
_TOOL_CHOICES = ("auto", "any", "none", "required", "tool", "allowed_tools")
# Keys of a request that switch something on with no entry in `tools`.
_SWITCHES = {
    "web_search_options": "web_search",
    "search_parameters": "web_search",
    "enable_search": "web_search",
    "mcp_servers": "mcp",
    "container": "code_execution",
    "data_sources": "file_search",
    "plugins": "plugins",
}
_MAX_MODEL_NAME = 2048
_SEARCHING_MODEL = re.compile(r"(?<![a-z])(?:search|sonar)|deep.?research|:online|(?:^|/)compound")
_MEDIA_KEYS = ("image_url", "file_url", "audio_url", "video_url", "document_url")
_INLINE_KEYS = ("file_data", "file_id", "input_audio", "image")
_REMOTE = re.compile(r"\s*(?:[a-z][a-z0-9+.-]{0,30}:[/\\]|https?:)", re.IGNORECASE)
_CLIENT_DATA = ("metadata", "schema", "json_schema", "arguments")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use", "web_search_call")

type _Fields = dict[str, Any]


def is_model_call(method: str, path: Reading, query: str) -> bool:
    # Some gateways let the query choose the model, which the check of the body would miss.
    if query and not all(map(_PARAMETER.fullmatch, query.split("&"))):
        return False
    if not _STATEFUL.isdisjoint(path):
        return False
    if method == "GET":
        return "models" in path[-2:]
    return method == "POST" and _is_inference(path)


def may_carry_tools(loose_path: Reading) -> bool:
    """Wider than the preset, for a request that another rule allows on the same host."""
    return _is_inference(loose_path) or loose_path[-2:] == ("messages", "batches")


def _is_inference(path: Reading) -> bool:
    return any(path[-len(ending) :] == ending for ending in _INFERENCE)


class UnreadableBody(ValueError):
    """The message is a clause that says why, and never quotes the body."""


def tool_family(name: str) -> str:
    """One name for all editions of a tool, and for both providers' versions of it."""
    family = _EDITION.sub("", name.lower().replace("-", "_"), count=1)
    return _ALIASES.get(family, family)


def hosted_tools_in(body: bytes) -> Iterator[str]:
    """Yield the family of each hosted or unknown tool. May raise `UnreadableBody` at any point."""
    request = _parse(body)
    pending: list[Any] = [request]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            fields = _folded(value)
            # Otherwise a request could pose as a tool call, to have its own input passed over.
            kind = None if value is request else fields.get("type")
            for key, child in fields.items():
                yield from _asked_for_by(key, child)
                if _is_walked(key, child, kind):
                    pending.append(child)


def _is_walked(key: str, value: Any, owner_type: Any) -> bool:
    if key in _CLIENT_DATA or (key in ("input", "results") and owner_type in _CALLS):
        return False
    # `_tools` has seen to these, and their schemas may use any word as a key.
    return not (key == "definition" or (key in ("tools", "functions") and isinstance(value, list)))


def _asked_for_by(key: str, value: Any) -> Iterator[str]:
    if value is None or value is False or value == []:
        return
    if key in _SWITCHES:
        yield _SWITCHES[key]
    elif key == "definition":
        yield from _tools([value])
    elif key == "tools":
        yield from _tools(_declared(value))
    elif key == "tool_choice" and isinstance(value, dict):
        if _folded(value).get("type", "auto") not in _TOOL_CHOICES:
            yield from _tools([value])
    elif key in ("model", "models", "fallbacks"):
        if any(map(_searches, value if isinstance(value, list) else [value])):
            yield "web_search"
    elif key == "prompt" and isinstance(value, dict):
        yield "stored_prompt"  # It brings its own tools.
    elif _is_fetched(key, value):
        yield "url_inputs"


def _searches(model: Any) -> bool:
    if not isinstance(model, str):
        return False
    if len(model) > _MAX_MODEL_NAME:
        raise UnreadableBody("the model's name is too long")
    return bool(_SEARCHING_MODEL.search(model.lower()))


def _declared(tools: Any) -> list[Any]:
    if isinstance(tools, list):
        return tools
    # An update in mid-conversation. The walk goes on to the definitions in it.
    is_update = isinstance(tools, dict) and tools.keys() <= {"add", "remove", "replace"}
    return [] if is_update else [tools]


def _tools(declared: list[Any]) -> Iterator[str]:
    pending = list(declared)
    while pending:
        tool = pending.pop()
        fields = _folded(tool) if isinstance(tool, dict) else {}
        kind = fields.get("type")
        if kind is None and "name" in fields and "input_schema" in fields:
            continue  # Anthropic's functions need no type.
        if not isinstance(kind, str):
            raise UnreadableBody("a tool has no type")
        if not _runs_in_the_client(kind, fields):
            yield tool_family(kind[:200])
        if kind == "namespace":
            members = fields.get("tools", [])
            pending += members if isinstance(members, list) else [members]


def _runs_in_the_client(kind: str, fields: _Fields) -> bool:
    if kind == "shell":
        place = fields.get("environment")
        return place is None or (isinstance(place, dict) and _folded(place).get("type") == "local")
    if kind in ("tool_search", "video_read"):
        return fields.get("execution") == "client"
    return bool(_CLIENT_TOOL.fullmatch(kind))


def _is_fetched(key: str, value: Any) -> bool:
    if key not in (*_MEDIA_KEYS, *_INLINE_KEYS, "source"):
        return False
    fields = _folded(value) if isinstance(value, dict) else {}
    url = fields.get("url") if fields or key not in _MEDIA_KEYS else value
    if url and not (isinstance(url, str) and url[:5].lower() == "data:"):
        return True
    # Some gateways fetch a URL that stands where inline data or an id should.
    inline = fields.get("data", value) if key in _INLINE_KEYS else None
    return isinstance(inline, str) and bool(_REMOTE.match(inline[:1000]))


def _parse(body: bytes) -> _Fields:
    if sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise UnreadableBody(f"it has over {MAX_VALUES:,} commas and brackets")
    try:
        request = json.loads(body.decode(), object_pairs_hook=_unique, parse_constant=_not_json)
    except UnreadableBody:
        raise
    except (ValueError, RecursionError):
        raise UnreadableBody("it is not JSON in UTF-8") from None
    if not isinstance(request, dict):
        raise UnreadableBody("it is not a JSON object")
    return request


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def _unique(pairs: list[tuple[str, Any]]) -> _Fields:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise UnreadableBody("it repeats a key, and parsers differ on which one counts")
    return fields


def _folded(fields: _Fields) -> _Fields:
    # Go's decoder, for one, matches keys whatever their case.
    return _unique([(key.casefold(), value) for key, value in fields.items()])
