"""Finds what a model call asks its provider to do besides answer: run a tool, or fetch something.

Tools can be declared in the middle of a conversation too, so the whole request is walked. Only data
that belongs to the client, such as a function's schema, arguments or result, is passed over.

Providers add keys often, so the lists here are not the whole test. An unknown tool counts as
hosted. So does an unknown setting that is named for searching, and a URL in place of text.

Keys are compared without case or underscores: Go's decoder ignores the one, and Google's APIs take
both `googleSearch` and `google_search`.
"""

import base64
import difflib
import re
from collections.abc import Container, Iterable, Iterator
from enum import Enum, auto
from typing import Any

from tightbox.netpolicy.presets.model_body import Fields, UnreadableBody, parse, unique

STORED_STATE = "stored_state"
KNOWN_TOOLS = (
    *("web_search", "web_fetch", "code_execution", "mcp", "file_search", "image_generation"),
    *("shell", "tool_search", "advisor", "url_inputs", "stored_prompt", "plugins", STORED_STATE),
)
TOOL_NAME = re.compile(r"[a-z][a-z0-9_.:]*")

# Tasks are stored with these applied, so an entry added here would change their digests.
_ALIASES = {
    "code_interpreter": "code_execution",
    "mcp_toolset": "mcp",
    "mcp_servers": "mcp",
    "web_search_options": "web_search",
    "tool_search_tool_regex": "tool_search",
    "tool_search_tool_bm25": "tool_search",
}
_EDITION = re.compile(r"(?:_preview)?(?:_[0-9]{4}_?[0-9]{2}_?[0-9]{2})?\Z")
_MAX_TOOL_NAME = 60

# Gemini's tools, which are keys of an entry in `tools`, and Bedrock's system tools.
_NAMED_TOOLS = {
    "googlesearch": "web_search",
    "googlesearchretrieval": "web_search",
    "enterprisewebsearch": "web_search",
    "parallelaisearch": "web_search",
    "exaaisearch": "web_search",
    "novagrounding": "web_search",
    "urlcontext": "web_fetch",
    "codeexecution": "code_execution",
    "novacodeinterpreter": "code_execution",
    "filesearch": "file_search",
    "mcpservers": "mcp",
    "googlemaps": "google_maps",
    "retrieval": "retrieval",  # Not file_search, since it can call an API of the request's choice.
}
_CLIENT_TOOL_KEYS = ("functiondeclarations", "computeruse", "toolspec", "cachepoint")
_SCHEMA_KEYS = ("inputschema", "parameters", "parameterdefinitions")
_CLIENT_TOOL = re.compile(
    r"function|custom|namespace|local_shell|apply_patch|computer|computer_use_preview"
    r"|(?:bash|text_editor|memory|wait|computer|computer_toolset|browser_toolset)_[0-9]{8}"
)
_TOOL_CHOICES = ("auto", "any", "none", "required", "tool", "allowed_tools")

# Keys that switch something on with no entry in `tools`: anywhere, and among the settings only.
_SWITCHES = {
    "websearchoptions": "web_search",
    "searchparameters": "web_search",
    "enablesearch": "web_search",
    "mcpservers": "mcp",
    "container": "code_execution",
    "datasources": "file_search",
    "plugins": "plugins",
    "s3location": "url_inputs",
}
_SETTINGS = {
    # Each of these names something stored, which brings its own tools.
    **dict.fromkeys(("preset", "promptid", "promptvariables", "cachedcontent"), "stored_prompt"),
    **dict.fromkeys(("agent", "agentid", "assistantid"), "stored_prompt"),
    # No call that the preset allows makes one of these, so it is never the trial's own.
    **dict.fromkeys(("conversation", "threadid"), STORED_STATE),
    **dict.fromkeys(("vectorstoreids", "fileworkspaceid"), "file_search"),
    "compoundcustom": "web_search",
    "connectors": "plugins",
    "skills": "code_execution",
}
_SEARCH_SETTING = re.compile(r"(?<!beam)search|brows|grounding|internet|webaccess")
_OFF: tuple[Any, ...] = (None, False, [], "", "off", "none", "disabled")

_MAX_MODEL_NAME, _MAX_KEY = 2048, 1_000_000
# OpenRouter's own models are routers and panels, which may hand the call to one that searches.
_SEARCHING_MODEL = re.compile(
    r"(?<![a-z])(?:search|sonar|browsing)|websearch|deep.?(?:re)?search|:online|-online$|:web$"
    r"|(?:^|/)(?:compound|perplexity/(?!pplx-embed)|(?:exa|fusion)(?![a-z])|openrouter/[^/]*$)"
)
_STORED_MODEL = re.compile(r"@preset/|:prompt/")

_MEDIA_KEYS = ("imageurl", "fileurl", "audiourl", "videourl", "documenturl", "pdfurl", "fileuri")
_INLINE_KEYS = (
    *("filedata", "fileid", "inlinedata", "inputaudio"),
    *("image", "images", "audio", "video", "file", "document"),
)
_URL_KEY_ENDINGS = ("url", "urls", "uri", "uris")
_REMOTE = re.compile(r"\s*+(?:[a-z][a-z0-9+.-]{0,30}:[/\\]|https?:)", re.IGNORECASE)
# A URL under one of these is only text to the model.
_TEXT_KEYS = frozenset(
    {"type", "role", "id", "name", "text", "content", "input", "inputs", "inputtext", "output"}
    | {"prompt", "suffix", "system", "instructions", "message", "query", "thinking", "refusal"}
    | {"title", "context", "source", "filename", "description", "transcript", "stop"}
    | {"model", "user", "safetyidentifier", "promptcachekey", "currenturl", "stdout", "stderr"}
    | {"reasoning", "reasoningcontent", "guidedregex", "regex", "mockresponse"}
)

CONVERSATION_KEYS = ("messages", "input", "contents", "system", "systeminstruction", "instances")
_PART_KEYS = ("content", "parts", "output")
# These record where the provider or the client has been, and nothing in them is fetched again.
_RECORD_KEYS = ("citations", "annotations", "action", "actions", "providerspecificfields")
# A gateway passes these on, or a server's chat template quotes them.
_QUOTED_SETTINGS = ("extraheaders", "chattemplatekwargs", "documents")
_RECORD_TYPES = ("web_search_result", "web_fetch_result", "browser_state", "code_interpreter_call")
_CLIENT_DATA = frozenset(
    {"schema", "jsonschema", "responseschema", "responsejsonschema", "guidedjson", "format"}
    | {"structuredoutputs", "arguments", "labels", "logitbias", "attributes", "env", "trace"}
)
# The same, by the key that holds their owner.
_CLIENT_DATA_UNDER = {
    "args": ("functioncall", "toolcall"),
    "response": ("functionresponse", "toolresponse"),
    "input": ("tooluse",),
    "json": ("content",),
}
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use", "web_search_call")
_RESULTS = ("tool", "tool_result", "function_call_output", "custom_tool_call_output")


class _Place(Enum):
    SETTINGS = auto()
    CONVERSATION = auto()
    RECORD = auto()


def tool_family(name: str) -> str:
    """One name for all editions of a tool, and for several providers' versions of it."""
    family = _EDITION.sub("", name.lower().replace("-", "_"), count=1)
    return _ALIASES.get(family, family)


def misspelt_tool(name: str) -> str | None:
    """The known tool that was probably meant. Only a near miss counts, since new ones are many."""
    close = [] if name in KNOWN_TOOLS else difflib.get_close_matches(name, KNOWN_TOOLS, 1, 0.88)
    return close[0] if close else None


def listable(tool: str) -> str:
    """The name under which a task can list a tool, whatever the request called it."""
    is_name = len(tool) <= _MAX_TOOL_NAME and TOOL_NAME.fullmatch(tool)
    return tool if is_name and tool_family(tool) == tool and not misspelt_tool(tool) else "unknown"


def permitted_by(listed: Iterable[str]) -> set[str]:
    """A task may also list a tool by Google's or Bedrock's name for it."""
    return {name for tool in listed for name in (tool, _NAMED_TOOLS.get(_fold(tool), tool))}


def tools_of_model(model: Any) -> Iterator[str]:
    if not isinstance(model, str):
        return
    if len(model) > _MAX_MODEL_NAME:
        raise UnreadableBody(f"the model's name is too long: keep it to {_MAX_MODEL_NAME} letters")
    if _SEARCHING_MODEL.search(name := model.strip().lower()):
        yield "web_search"
    if _STORED_MODEL.search(name):
        yield "stored_prompt"


def hosted_tools_in(request: Fields, own_ids: Container[str]) -> Iterator[str]:
    """Yield the family of each hosted or unknown tool. May raise `UnreadableBody` at any point."""
    yield from _Walk(own_ids).through(request)
    if (counted := _counted_call(request)) is not None:
        yield from _Walk(own_ids).through(counted)


class _Walk:
    def __init__(self, own_ids: Container[str]) -> None:
        self._own_ids = own_ids
        self._names = _FoldedNames()

    def through(self, request: Fields) -> Iterator[str]:
        names = self._names
        # Each with the key that holds it.
        pending: list[tuple[Any, str | None, _Place]] = [(request, None, _Place.SETTINGS)]
        while pending:
            value, owner, place = pending.pop()
            if type(value) is list:
                pending += [(each, owner, place) for each in value if type(each) in (dict, list)]
                continue
            fields = {names[key]: child for key, child in value.items()}
            if len(fields) != len(value):
                _folded(value)  # Raises.
            # Otherwise a request could pose as a tool call, to have its own input passed over.
            kind = None if owner is None else fields.get("type")
            if kind in _RECORD_TYPES:
                place = _Place.RECORD
            if owner == "input" and _is_reference(fields) and not self._is_own(fields["id"]):
                yield STORED_STATE
            for key, child in fields.items():
                if type(child) is str and key in _TEXT_KEYS and key != "model":
                    continue
                if child is None or child is False or _is_client_data(key, owner, kind):
                    continue
                if owner and key in ("content", "output") and _is_bare_result(child, fields):
                    continue
                yield from self._asked_for_by(key, child, owner, place)
                if type(child) in (dict, list) and _is_walked(key, child):
                    pending.append((child, key, _place_under(key, place)))

    def _asked_for_by(self, key: str, value: Any, owner: str | None, place: _Place) -> list[str]:
        if value == [] or key in _PART_KEYS:
            return []
        if key in _SWITCHES:
            return [_SWITCHES[key]]
        if key in ("tools", "definition"):
            return list(_tools(_declared(value) if key == "tools" else [value]))
        if key == "toolchoice" and isinstance(value, dict):
            is_plain = _folded(value).get("type", "auto") in _TOOL_CHOICES
            return [] if is_plain else list(_tools([value]))
        if key in ("model", "models", "fallbacks"):
            return [tool for model in _listed(value) for tool in tools_of_model(model)]
        if key == "prompt" and isinstance(value, dict):
            return ["stored_prompt"]
        if key == "previousresponseid" or (key, owner) == ("previousmessageid", "thread"):
            return [] if value == "" or self._is_own(value) else [STORED_STATE]
        if _is_fetched(key, value, owner, place):
            return ["url_inputs"]
        return _of_setting(key, value, owner) if place is _Place.SETTINGS else []

    def _is_own(self, id: Any) -> bool:
        return isinstance(id, str) and id in self._own_ids


class _FoldedNames(dict[str, str]):
    """A conversation repeats a few keys thousands of times."""

    def __missing__(self, key: str) -> str:
        self[key] = name = _fold(key)
        return name


def _is_client_data(key: str, owner: str | None, owner_type: Any) -> bool:
    if key in _CLIENT_DATA or key.endswith("metadata"):
        return True
    if key in ("input", "results") and owner_type in _CALLS:
        return True
    return owner in _CLIENT_DATA_UNDER.get(key, ())


def _is_bare_result(value: Any, message: Fields) -> bool:
    """Whether a tool's result is the client's own object, and not text or a list of parts."""
    is_bare = type(value) is dict and "type" not in map(_fold, value)
    return is_bare and (message.get("type") or message.get("role")) in _RESULTS


def _is_walked(key: str, value: Any) -> bool:
    if key in _SWITCHES:
        return False  # Its own URLs are part of what the task allows by listing it.
    # `_tools` has seen to these, and their schemas may use any word as a key.
    if key in ("tools", "functions"):
        return isinstance(value, dict) and _is_update(value)
    return key != "definition"


def _place_under(key: str, place: _Place) -> _Place:
    if key in _RECORD_KEYS or (place is _Place.SETTINGS and key in _QUOTED_SETTINGS):
        return _Place.RECORD
    if place is _Place.SETTINGS and (key in CONVERSATION_KEYS or key in _PART_KEYS):
        return _Place.CONVERSATION
    return place


def _is_reference(item: Fields) -> bool:
    """Whether the provider would look an input item up by its id."""
    if "id" not in item:
        return False
    if (kind := item.get("type")) == "reasoning":
        is_stored = isinstance(item["id"], str) and item["id"].startswith("rs_")
        return is_stored and not item.get("encryptedcontent")
    return kind == "item_reference" or (kind is None and "role" not in item)


def _of_setting(key: str, value: Any, owner: str | None) -> list[str]:
    if value in _OFF:
        return []
    if key in _SETTINGS:
        return [_SETTINGS[key]]
    if owner is None and key.endswith("tools") and isinstance(value, list):
        return list(_tools([{"type": each} if isinstance(each, str) else each for each in value]))
    return ["web_search"] if _SEARCH_SETTING.search(key) and not key.startswith("disable") else []


def _is_fetched(key: str, value: Any, owner: str | None, place: _Place) -> bool:
    if key in _MEDIA_KEYS or key in _INLINE_KEYS or key == "source":
        return any(_is_remote_media(key, each) for each in _listed(value))
    if place is _Place.RECORD:
        return False
    if key.endswith(_URL_KEY_ENDINGS):
        return any(map(_is_url, _listed(value)))
    return (place is _Place.SETTINGS or owner in _PART_KEYS) and _is_url(value)


def _is_remote_media(key: str, value: Any) -> bool:
    fields = _folded(value) if isinstance(value, dict) else {}
    url = fields.get("url") if fields or key not in _MEDIA_KEYS else value
    if url and not (isinstance(url, str) and url[:5].lower() == "data:"):
        return True
    # Some gateways fetch a URL that stands where inline data or an id should.
    return key in _INLINE_KEYS and _is_url(fields.get("data", value))


def _is_url(value: Any) -> bool:
    return isinstance(value, str) and bool(_REMOTE.match(value))


def _declared(tools: Any) -> list[Any]:
    # The walk goes on to the definitions in an update.
    return [] if isinstance(tools, dict) and _is_update(tools) else _listed(tools)


def _is_update(tools: Fields) -> bool:
    """Whether it changes the tools in mid-conversation."""
    return tools.keys() <= {"add", "remove", "replace"}


def _tools(declared: list[Any]) -> Iterator[str]:
    pending = list(declared)
    while pending:
        tool = pending.pop()
        fields = _folded(tool) if isinstance(tool, dict) else {"type": False}
        keys = [key for key, value in fields.items() if value is not None]
        # Gateways act on these whatever else the entry says.
        yield from (_NAMED_TOOLS[key] for key in keys if key in _NAMED_TOOLS)
        if isinstance(kind := fields.get("type"), str):
            if not _runs_in_the_client(kind, fields):
                yield tool_family(kind[:200])
            if kind == "namespace":
                pending += _listed(fields.get("tools", []))
        elif kind is None and "name" not in keys:
            yield from _tools_by_key(keys, fields)
        elif kind is not None or fields.keys().isdisjoint(_SCHEMA_KEYS):
            raise UnreadableBody("a tool has no type: send each as an object with a type")


def _tools_by_key(keys: list[str], fields: Fields) -> Iterator[str]:
    """Gemini and Bedrock give an entry no type, and a key for each kind of tool."""
    for key in keys:
        if key == "systemtool":
            name = _folded(fields[key]).get("name") if isinstance(fields[key], dict) else None
            name = name[:200] if isinstance(name, str) else ""
            yield _NAMED_TOOLS.get(_fold(name)) or tool_family(name)
        elif key not in (*_NAMED_TOOLS, *_CLIENT_TOOL_KEYS, "function"):
            yield tool_family(key[:200])


def _runs_in_the_client(kind: str, fields: Fields) -> bool:
    if kind == "shell":
        place = fields.get("environment")
        return place is None or (isinstance(place, dict) and _folded(place).get("type") == "local")
    if kind in ("tool_search", "video_read"):
        return fields.get("execution") == "client"
    return bool(_CLIENT_TOOL.fullmatch(kind))


def _counted_call(request: Fields) -> Fields | None:
    """The call that Bedrock's count-tokens wraps in base64."""
    value: Any = request
    for key in ("input", "invokemodel", "body"):
        value = _folded(value).get(key) if isinstance(value, dict) else None
    if not isinstance(value, str):
        return None
    try:
        body = base64.b64decode(value, validate=True)
    except ValueError:
        raise UnreadableBody("the call in it is not in base64: send it so") from None
    return parse(body)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _fold(key: str) -> str:
    if len(key) > _MAX_KEY:
        raise UnreadableBody(f"a key is too long: keep it to {_MAX_KEY:,} letters")
    return key.casefold().replace("_", "")


def _folded(fields: Fields) -> Fields:
    return unique([(_fold(key), value) for key, value in fields.items()])
