"""Recognises the endpoints of OpenAI-, Anthropic-, Gemini-, Vertex- and Bedrock-style APIs.

An endpoint may be under any path prefix. Each function takes one reading of a path.
"""

import re
from itertools import pairwise

from tightbox.netpolicy.paths import PathPattern, Reading

_CALLS = (
    ("completions",),
    ("embeddings",),
    ("moderations",),
    ("responses",),
    ("responses", "compact"),
    ("responses", "input_tokens"),
    ("v1", "messages"),
    ("v1", "messages", "count_tokens"),
)
# The answers to these hold ids that a later request can refer to.
_STORING = (("responses",), ("responses", "compact"), ("v1", "messages"))
# Google's follow a colon, as in models/NAME:generateContent. Here and below, names have no case.
_GEMINI_VERBS = frozenset(
    {"generatecontent", "streamgeneratecontent", "counttokens", "computetokens"}
    | {"embedcontent", "batchembedcontents"}
)
# At a Vertex endpoint these would reach any container, so they pass only for a publisher's model.
_VERTEX_VERBS = frozenset({"predict", "rawpredict", "streamrawpredict"})
_BEDROCK_VERBS = frozenset(
    {"invoke", "invoke-with-response-stream", "converse", "converse-stream", "count-tokens"}
)
_MODEL_LISTS = frozenset({"models", "tunedModels", "foundation-models", "inference-profiles"})
_BEFORE_A_MODEL = frozenset({"model", "models", "deployments", "engines"})
# These store work for later, or run it from a file, where no request shows its tools.
_STATEFUL = frozenset(
    {"agents", "assistants", "batches", "containers", "conversations", "evals", "files"}
    | {"fine_tuning", "sessions", "threads", "uploads", "vector_stores", "skills", "applications"}
    | {"cachedcontents", "corpora", "interactions", "operations", "reasoningengines"}
)
# What follows one of these was named by its owner, who may well have chosen "evals".
_BEFORE_A_NAME = ("projects", "deployments")
_VERSION = re.compile(r"v[0-9]\w*")
_RESPONSE_ACTIONS = {"input_items": "GET", "cancel": "POST"}

_PARAMETER = re.compile(
    r"(?:beta|api-version|client_version|key|(?:\$|%24)?(?:alt|prettyPrint)"
    r"|filter|limit|order|after|after_id|before_id|page_?[sS]ize|page_?[tT]oken|nextToken|maxResults"
    r"|stream|starting_after|include_obfuscation|include(?:\[\]|%5[bB]%5[dD])?)=[\w.:%=~*+-]*",
    re.ASCII,
)
# What clients ask of their provider on their own: probes, settings, account details and telemetry.
_HOUSEKEEPING_READS = re.compile(
    r"/(?:|.*/(?:hello|health|healthz|version|props|model/info|api/tags|mcp_servers)"
    r"|(?:health|healthz|version|props|model/info|api/tags|mcp-registry/.*)"
    r"|(?:.*/)?api/(?:claude_(?:code|cli)\w*|oauth|organizations?)(?:/.*)?"
    r"|backend-api/(?:wham|accounts|plugins|ps|connectors)(?:/.*)?)"
)
_HOUSEKEEPING_WRITES = re.compile(
    r".*/(?:api/event_logging/.*|api/claude_code/metrics|api/eval/sdk-\w+|api/show"
    r"|analytics-events/events|traces/ingest)"
)
_CUSTOM_VERB = re.compile(r":[A-Za-z]+\Z")
_ID = re.compile(r".*[0-9].*|.{20,}")


def is_known_query(query: str) -> bool:
    # Some gateways let the query choose the model, which the check of the body would miss.
    return not query or all(map(_PARAMETER.fullmatch, query.split("&")))


def is_model_call(method: str, path: Reading) -> bool:
    if _is_stateful(path):
        return False
    if method == "GET":
        # A model's name may have a slash in it.
        return not _MODEL_LISTS.isdisjoint(path[-3:]) and "responses" not in path
    return method == "POST" and _is_inference(path)


def response_named(method: str, path: Reading) -> str | None:
    """The id of the stored response that a request reads, cancels or deletes."""
    if _is_stateful(path):
        return None
    if path[-2:-1] == ("responses",) and method in ("GET", "DELETE"):
        return path[-1]
    if path[-3:-2] == ("responses",) and _RESPONSE_ACTIONS.get(path[-1]) == method:
        return path[-2]
    return None


def gives_ids(path: Reading) -> bool:
    """Whether a POST to this path is answered with something that the provider may store."""
    return _ends_in(path, _STORING)


def may_carry_tools(loose_path: Reading) -> bool:
    """Wider than the preset, for an endpoint that another rule opens."""
    return (
        _is_inference(loose_path)
        or _ends_in(loose_path, (("messages", "batches"), ("cachedcontents",)))
        or _verb(loose_path) in (*_GEMINI_VERBS, "batchgeneratecontent")
    )


def model_named(loose_path: Reading) -> str:
    """The part of a path that names the model, if it has one."""
    for place, segment in enumerate(loose_path):
        if segment in _BEFORE_A_MODEL:
            return "/".join(loose_path[place + 1 :])
    return ""


def is_housekeeping(method: str, path: Reading, *, has_body: bool) -> bool:
    """Whether clients send this unasked, and carry on when it is refused."""
    if method == "POST":
        return bool(_HOUSEKEEPING_WRITES.fullmatch("/" + "/".join(path)))
    if has_body or method not in ("GET", "HEAD") or _is_stateful(path):
        return False
    return is_model_call("GET", path) or bool(_HOUSEKEEPING_READS.fullmatch("/" + "/".join(path)))


def is_stored_work(loose_path: Reading) -> bool:
    """Whether this is surely a provider's store, and not a package with the same name."""
    return any(
        _VERSION.fullmatch(first) and (second in _STATEFUL or second == "responses")
        for first, second in pairwise(loose_path)
    )


def names_endpoint(pattern: PathPattern, path: Reading) -> bool:
    """Whether a pattern spells the path out. A star may stand only for an id."""
    return pattern.matches(path) and any(
        "**" not in form and len(form) == len(path) and all(map(_names_segment, form, path))
        for form in pattern.forms
    )


def _names_segment(pattern: str, segment: str) -> bool:
    if "*" not in pattern or pattern == segment:
        return pattern == segment
    verb = _CUSTOM_VERB.search(segment)
    return pattern.endswith(verb[0]) if verb else bool(_ID.fullmatch(segment))


def _is_inference(path: Reading) -> bool:
    if _ends_in(path, _CALLS):
        return True
    owners = {segment.lower() for segment in path[:-1]}
    if (verb := _verb(path)) in _GEMINI_VERBS:
        is_code_assist = path[-1].startswith("v1internal:")
        return is_code_assist or not owners.isdisjoint(("models", "tunedmodels", "endpoints"))
    if verb in _VERTEX_VERBS:
        return "models" in owners
    # An ARN has a slash in it, which some servers decode before they route.
    return "model" in path[:-2] and path[-1] in _BEDROCK_VERBS


def _verb(path: Reading) -> str:
    return path[-1].rpartition(":")[2].lower() if path and ":" in path[-1] else ""


def _ends_in(path: Reading, endings: tuple[Reading, ...]) -> bool:
    return any(path[-len(ending) :] == ending for ending in endings)


def _is_stateful(path: Reading) -> bool:
    return any(
        segment.lower() in _STATEFUL and before not in _BEFORE_A_NAME
        for before, segment in pairwise(("", *path))
    )
