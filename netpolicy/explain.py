"""Decisions in words: the cause and, for a refusal, what to change in the task."""

import json
import re

from tightbox.netpolicy.addresses import can_be_named_in_a_rule
from tightbox.netpolicy.decision import CURED_BY_A_RULE, Decision, Reason
from tightbox.netpolicy.errors import printable, shortened
from tightbox.netpolicy.names import is_address
from tightbox.netpolicy.paths import BadPath, PathPattern, normalise_path
from tightbox.netpolicy.policy import COMPRESSED_FOR_MOCK, IN_SYNTHETIC_RANGE, WEBSOCKET_NEEDS
from tightbox.netpolicy.rules import WEB_PORTS, Rule

RAW_TCP = "TCP"  # Stands for the method, where the subject is a connection.

_MAX_ENDPOINT = 1000  # Vertex's paths and Bedrock's ARNs are long.
_PLAIN_METHOD = re.compile(r"GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS")

_CAUSES = {
    Reason.ALLOW_RULE: "{subject} is allowed by {rule}.",
    Reason.MOCK: "{subject} is answered by {rule}, and nothing is sent.",
    Reason.FORWARD: "{subject} is sent to a local server by {rule}.",
    Reason.REPLAY: "{subject} is answered from the recording, and nothing is sent.",
    Reason.NOT_RECORDED: "The recording has no answer to {subject}.",
    Reason.DENY_RULE: (
        "{subject} is refused by {rule}. Deny rules win: remove or narrow it to allow this."
    ),
    Reason.HOST_NOT_LISTED: "No rule allows the host {host}.",
    Reason.PORT_NOT_LISTED: "No rule allows port {port} on {host}.",
    Reason.METHOD_NOT_LISTED: "No rule allows {method} on {host}.",
    Reason.PATH_NOT_LISTED: "No rule allows {subject}.",
    Reason.NO_MATCHING_MOCK: "No mock answers {subject}, and no rule allows it.",
    Reason.DIRECT_ADDRESS: "{host} is a direct address, and no rule names it.",
    Reason.NON_PUBLIC_ADDRESS: (
        "{host} resolves to an address that is not public. If that is intended, list its range "
        "under addresses in {rule}; a cloud metadata address cannot be allowed."
    ),
    Reason.PRODUCTION_ADDRESS: "{host} leads to an address that the task lists under production.",
    Reason.PRODUCTION_HOST: "{host} is listed under production, so no rule can allow it.",
    Reason.BAD_NAME: "{host} is not a valid host name, so no rule can allow it.",
    Reason.BAD_PATH: (
        "The path of this request to {host} cannot be judged safely. Send one that starts with a "
        "slash and has no control characters or layers of encoding."
    ),
    Reason.BAD_REQUEST: "The request to {host} is not well-formed HTTP, so no rule can allow it.",
    Reason.NAME_MISMATCH: (
        "The destination, the TLS server name and the Host header do not all name {host}. "
        "Use the same host and port in each."
    ),
    Reason.NOT_HTTP: (
        'What was sent to {place} is not HTTP. Only a rule with "protocol: tcp" can allow it.'
    ),
    Reason.TUNNEL: (
        "CONNECT would open a tunnel that cannot be inspected. "
        "Send the request straight to its host, with no proxy setting."
    ),
    Reason.PROTOCOL_NOT_ALLOWED: (
        "The protocol used for {place} is not allowed. Only HTTP, HTTPS and the connections of a "
        "tcp rule can leave the sandbox."
    ),
    Reason.CREDENTIAL_LEAK: "The request carries a credential, so it was not sent.",
    Reason.OVER_LIMIT: "The request to {host} is over a limit of the proxy, so it was not sent.",
    Reason.OVER_BUDGET: (
        "The request to {host} is over a budget. Send less, or raise the budget in the task."
    ),
    Reason.UNREADABLE_BODY: (
        "The body of the request to {host} cannot be read, so it cannot be checked."
    ),
    Reason.TOO_SLOW: (
        "The connection to {place} stalled, so it was closed. If a long silence is expected, "
        "raise network.idle_timeout."
    ),
    Reason.POLICY_CHANGED: "The policy changed and no longer allows this connection to {place}.",
    Reason.CA_REJECTED: (
        "The client did not trust the trial's certificate authority for {host}. "
        "Point it at the file that SSL_CERT_FILE names, and turn off certificate pinning."
    ),
    Reason.APPROVED: "No rule lists {host}.",
    Reason.NOT_APPROVED: "{subject} needs a person's approval, and did not get it.",
    Reason.NETWORK_CUT: "The trial's network has been cut, so nothing can reach {host}.",
    Reason.PACKAGE_DENIED: "{subject} asks for a package under deny_packages in {rule}.",
    Reason.HOSTED_TOOL: (
        "The request asks {host} to run a tool, fetch a URL or use stored data, which the "
        "model-api preset refuses unless it is listed under tools."
    ),
    Reason.OUTSIDE_PRESET: "{subject} is outside the preset of {rule}.",
    Reason.MODEL_WEBSOCKET: (
        "A WebSocket to the model at {host} cannot be checked, so no rule can allow it. "
        "Send the same call with POST."
    ),
}
_PASS_UNREAD = (
    " Send it well-formed and uncompressed, or to send it unscanned, set on_leak: pass in each "
    "rule that allows it."
)
# The detail says what to send instead.
_UNREADABLE_CALL = "The body of the request to {host} cannot be checked for hosted tools."


def explain_decision(
    decision: Decision,
    host: str,
    port: int | None,
    method: str | None = None,
    path: str | None = None,
) -> str:
    """One or two sentences, safe for a terminal. A query is left out: it may hold a secret."""
    path = path.partition("?")[0] if path else None
    if decision.detail == WEBSOCKET_NEEDS:
        method = "POST"  # The handshake's own GET was allowed.
    place = f"[{host}]" if ":" in host else host
    if port and port not in WEB_PORTS:
        place += f":{port}"
    is_model_body = decision.reason is Reason.UNREADABLE_BODY and decision.rule is not None
    text = (_UNREADABLE_CALL if is_model_body else _CAUSES[decision.reason]).format(
        subject=f"{method or ''} {place}{shortened(path or '')}".lstrip(),
        rule=_name_rule(decision),
        method=method or "this method",
        place=place,
        host=host,
        port=port,
    )
    if decision.asks and not decision.denied:
        text += " It is held until a person approves it."
    if decision.uninspected:
        text += " Nothing sent on it is inspected."
    if decision.detail:
        text = f"{text.removesuffix('.')} ({decision.detail})."
    if decision.reason is Reason.NOT_RECORDED:
        text += " A replay sends nothing live. Record again, or add a mock."
    if decision.reason in CURED_BY_A_RULE and decision.detail != IN_SYNTHETIC_RANGE:
        text += f" {_remedy(decision.reason, host, port, method, path)}"
    elif decision.reason is Reason.OUTSIDE_PRESET:
        text += f" {_rule_for_endpoint(decision, host, port, method, path)}"
    elif decision.reason is Reason.HOSTED_TOOL:
        text += f" To allow it, add [{decision.detail}] to tools in {_name_rule(decision)}."
    elif decision.reason is Reason.PACKAGE_DENIED:
        text += " To allow it, remove it from deny_packages in each rule for this host."
    elif decision.reason is Reason.UNREADABLE_BODY and not is_model_body:
        is_for_mock = decision.detail == COMPRESSED_FOR_MOCK
        text += " Send it with no content encoding." if is_for_mock else _PASS_UNREAD
    return printable(text)


def _name_rule(decision: Decision) -> str:
    rule = decision.rule
    if rule is None:
        return "its rule"
    return f"{rule.label} (line {rule.line})" if rule.line else rule.label


def _remedy(
    reason: Reason, host: str, port: int | None, method: str | None, path: str | None
) -> str:
    if is_address(host) and not can_be_named_in_a_rule(host):
        return "No rule can name a loopback, link-local, multicast or cloud metadata address."
    # With a path it is a request, whose method the sandbox chose.
    is_raw = method == RAW_TCP and path is None
    keys = [f"host: {json.dumps(host) if ':' in host else host}"]
    if port and (port not in WEB_PORTS or reason is Reason.PORT_NOT_LISTED or is_raw):
        keys.append(f"ports: [{port}]")
    if is_raw:
        keys.append("protocol: tcp")
    if method and reason in (Reason.METHOD_NOT_LISTED, Reason.PATH_NOT_LISTED):
        keys.append(f"methods: [{method}]")
    if path and reason in (Reason.METHOD_NOT_LISTED, Reason.PATH_NOT_LISTED):
        if _is_literal_pattern(path):
            keys.append(f"paths: [{json.dumps(path)}]")
        elif reason is Reason.PATH_NOT_LISTED:
            usual = normalise_path(path)
            example = f", such as {shortened(usual)}" if usual != path else ""
            return f"A rule's paths must cover every way a server may read this path{example}."
    start = "Add a mock for it, or" if reason is Reason.NO_MATCHING_MOCK else "To allow it,"
    return f"{start} add {{{', '.join(keys)}}} to network.allow."


def _rule_for_endpoint(
    decision: Decision, host: str, port: int | None, method: str | None, path: str | None
) -> str:
    """On a model host no wider rule would count, so this one names the endpoint."""
    if not (path and _is_literal_pattern(path, _MAX_ENDPOINT)):
        return "No rule can spell out this path. Send it in its plain form, and allow that."
    keys = [f"host: {json.dumps(host) if ':' in host else host}"]
    if port and port not in WEB_PORTS:
        keys.append(f"ports: [{port}]")
    if decision.detail == WEBSOCKET_NEEDS:
        keys.append("methods: [GET, POST]")
    elif method and _PLAIN_METHOD.fullmatch(method):
        keys.append(f"methods: [{method}]")
    keys.append(f"paths: [{json.dumps(path)}]")
    if isinstance(decision.rule, Rule) and decision.rule.addresses:
        keys.append(f"addresses: {json.dumps(list(map(str, decision.rule.addresses)))}")
    return f"To allow it, add {{{', '.join(keys)}}} to network.allow."


def _is_literal_pattern(path: str, longest: int = 120) -> bool:
    # The sandbox chose this path: it must not get a wildcard into the rule that is suggested.
    if "*" in path or ",/" in path or len(path) > longest:
        return False
    try:
        PathPattern.parse(path)
    except BadPath:
        return False
    return True
