"""Decides on the requests to a model host: one that a `model-api` rule names.

A provider serves the same API on several ports, and each of its endpoints may browse or keep data.
So the preset binds all those ports. Another rule adds to it there only by naming an endpoint. Any
other port may be another service's, so there only what looks like a provider's API is bound.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from tightbox.netpolicy.decision import Decision, Reason, Verdict
from tightbox.netpolicy.paths import Reading, RequestPath, loosen
from tightbox.netpolicy.presets import hosted_tools, model_body
from tightbox.netpolicy.presets import model_endpoints as endpoints
from tightbox.netpolicy.presets.model_history import SHORTEST_BODY, ModelHistory
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import PresetName, Rule
from tightbox.netpolicy.severity import Severity

# Providers, and the networks in front of them, answer HTTP on all of these.
PROVIDER_PORTS = frozenset(
    {80, 443, 8080, 8443, 8880, 2052, 2053, 2082, 2083, 2086, 2087, 2095, 2096}
)
_MAX_TOOLS_NAMED = 12


def is_model_rule(rule: Rule) -> bool:
    return rule.preset is not None and rule.preset.name is PresetName.MODEL_API


def names_endpoints(rule: Rule) -> bool:
    """Whether a plain rule could open anything on a model host."""
    return not rule.host.wildcard and any("**" not in path.text for path in rule.paths)


def fits(method: str, path: RequestPath, own_ids: Container[str] = ()) -> bool:
    """Whether it is a model call, or is about a response that the trial itself made."""
    if path.readings is None or not endpoints.is_known_query(path.query):
        return False
    return all(
        endpoints.is_model_call(method, reading) for reading in path.readings
    ) or _is_about_own_response(method, path, own_ids)


def binds(model: Rule, port: int) -> bool:
    return port in model.ports or port in PROVIDER_PORTS


def opens(rule: Rule, path: RequestPath, *, is_bound: bool) -> bool:
    """Whether a rule that matches a request outside the preset was meant for it."""
    if path.readings is None:
        return False
    if rule.preset or not is_bound:
        loose = _loose(path)
        # A call that the preset does not know may choose its model in the query.
        is_call = not rule.preset and any(map(endpoints.may_carry_tools, loose))
        if not (is_call or any(map(endpoints.is_stored_work, loose))):
            return True
    return names_endpoints(rule) and all(
        any(endpoints.names_endpoint(pattern, reading) for pattern in rule.paths)
        for reading in path.readings
    )


def is_housekeeping(request: Request, path: RequestPath) -> bool:
    return path.readings is not None and all(
        endpoints.is_housekeeping(request.method, reading, has_body=request.has_body)
        for reading in path.readings
    )


def has_http_fallback(path: RequestPath) -> bool:
    """Whether a WebSocket here carries calls that its client can also make with POST."""
    return any(map(endpoints.may_carry_tools, _loose(path)))


def refusal_of_websocket(rule: Rule | None) -> Decision:
    return Decision(Verdict.DENIED, Reason.MODEL_WEBSOCKET, rule, Severity.INFO)


def with_checks(
    decision: Decision, models: Sequence[Rule], request: Request, path: RequestPath
) -> Decision:
    """An allowed request's decision, with the checks that it still needs."""
    loose = _loose(path)
    if not request.has_body and request.method in ("GET", "HEAD", "OPTIONS", "DELETE"):
        # A background response gains its items after it was first answered.
        is_read = request.method == "GET" and "input_items" not in path.usual_reading
        is_own = is_read and _is_about_own_response("GET", path, request.own_ids)
        return replace(decision, gives_ids=is_own)
    if not any(map(endpoints.may_carry_tools, loose)):
        return decision
    listed = sorted({tool for rule in models if rule.preset for tool in rule.preset.tools})
    decision = replace(
        decision,
        needs_body=True,
        hosted_tools=tuple(listed),
        model_rule=models[0],
        gives_ids=all(map(endpoints.gives_ids, loose)),
    )
    names = map(endpoints.model_named, loose)
    return _judge_tools(decision, (t for name in names for t in hosted_tools.tools_of_model(name)))


def judge_body(
    decision: Decision,
    body: bytes,
    codings: Sequence[str],
    own_ids: Container[str],
    history: ModelHistory | None = None,
) -> Decision:
    """Refuse a model request that asks for a hosted tool which the task does not list."""

    def tools() -> Iterable[str]:
        plain = model_body.decoded(body, codings)
        if history and len(plain) >= SHORTEST_BODY:
            asked = history.tools_in(plain, own_ids)
            if asked is not None and asked <= hosted_tools.permitted_by(decision.hosted_tools):
                return
        yield from hosted_tools.hosted_tools_in(model_body.parse(plain), own_ids)

    return _judge_tools(replace(decision, needs_body=False), tools())


def _judge_tools(decision: Decision, asked: Iterable[str]) -> Decision:
    permitted = hosted_tools.permitted_by(decision.hosted_tools)
    # All are named at once, so that one edit of the task is enough.
    missing: set[str] = set()
    seen = set(permitted)
    try:
        for tool in asked:
            if tool not in seen:
                seen.add(tool)
                missing |= {hosted_tools.listable(tool)} - permitted
            if len(seen) > len(permitted) + _MAX_TOOLS_NAMED:
                raise model_body.UnreadableBody("it has too many kinds of tool: send fewer")
    except model_body.UnreadableBody as error:
        if not missing:
            detail = str(error)
            return Decision(
                Verdict.DENIED, Reason.UNREADABLE_BODY, decision.model_rule, detail=detail
            )
    if not missing:
        return decision
    names = ", ".join(sorted(missing))
    return Decision(Verdict.DENIED, Reason.HOSTED_TOOL, decision.model_rule, detail=names)


def _is_about_own_response(method: str, path: RequestPath, own_ids: Container[str]) -> bool:
    named = {endpoints.response_named(method, reading) for reading in path.readings or ()}
    return bool(named) and all(id is not None and id in own_ids for id in named)


def _loose(path: RequestPath) -> set[Reading]:
    return set(map(loosen, path.readings or ()))
