"""Decisions in words: the cause and, for a refusal, what to change in the task."""

from typing import TYPE_CHECKING

from tightbox.netpolicy.advice import Attempt, name_of, remedy_for
from tightbox.netpolicy.decision import CURED_BY_A_RULE, Decision, Reason
from tightbox.netpolicy.errors import printable, shortened
from tightbox.netpolicy.policy import (
    ASKED_HOST,
    COMPRESSED_FOR_MOCK,
    LOG_IS_FULL,
    NO_LIVE_REPLAY,
    WEBSOCKET_NEEDS,
    Policy,
)
from tightbox.netpolicy.rules import WEB_PORTS

if TYPE_CHECKING:
    from tightbox.netpolicy.task import Task

RAW_TCP = "TCP"  # Stands for the method, where the subject is a connection.

CURED_BY_AN_EDIT = (
    *CURED_BY_A_RULE,
    Reason.DENY_RULE,
    Reason.NON_PUBLIC_ADDRESS,
    Reason.NOT_HTTP,
    Reason.OUTSIDE_PRESET,
    Reason.PACKAGE_DENIED,
)
# Behind these an edit would be in vain, so none is advised.
_FINAL = (Reason.PRODUCTION_HOST, Reason.PRODUCTION_ADDRESS, Reason.TUNNEL, Reason.MODEL_WEBSOCKET)

_CAUSES = {
    Reason.ALLOW_RULE: "{subject} is allowed by {rule}.",
    Reason.MOCK: "{subject} is answered by {rule}, and nothing is sent.",
    Reason.FORWARD: "{subject} is sent to a local server by {rule}.",
    Reason.REPLAY: "{subject} is answered from the recording, and nothing is sent.",
    Reason.NOT_RECORDED: "The recording has no answer to {subject}.",
    Reason.DENY_RULE: "{subject} is refused by {rule}, and deny rules win.",
    Reason.HOST_NOT_LISTED: "No rule allows the host {host}.",
    Reason.PORT_NOT_LISTED: "No rule allows port {port} on {host}.",
    Reason.METHOD_NOT_LISTED: "No rule allows {method} on {host}.",
    Reason.PATH_NOT_LISTED: "No rule allows {subject}.",
    Reason.NO_MATCHING_MOCK: "No mock answers {subject}, and no rule allows it.",
    Reason.DIRECT_ADDRESS: "{host} is a direct address, and no rule names it.",
    Reason.NON_PUBLIC_ADDRESS: "{host} resolves to an address that is not public.",
    Reason.PRODUCTION_ADDRESS: (
        "{host} leads to an address that is listed under production, so no rule can allow it."
    ),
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
    Reason.NOT_HTTP: "What was sent to {place} is not HTTP, so it cannot be inspected.",
    Reason.TUNNEL: (
        "CONNECT would open a tunnel that cannot be inspected. "
        "Send the request straight to its host, with no proxy setting."
    ),
    Reason.PROTOCOL_NOT_ALLOWED: (
        "The protocol used for {place} is not allowed. Only HTTP, HTTPS and the connections of a "
        "tcp rule can leave the sandbox."
    ),
    Reason.CREDENTIAL_LEAK: "The request carries a credential, so it was not sent.",
    Reason.OVER_LIMIT: (
        "The request to {host} is over a limit of the proxy, which no task can raise."
    ),
    Reason.OVER_BUDGET: "The request to {host} is over a budget.",
    Reason.UNREADABLE_BODY: (
        "The body of the request to {host} cannot be read, so it cannot be checked."
    ),
    Reason.TOO_SLOW: "The connection to {place} stalled, so it was closed.",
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
# The detail says what to send instead.
_UNREADABLE_CALL = "The body of the request to {host} cannot be checked for hosted tools."


def explain_decision(decision: Decision, policy: Policy, attempt: Attempt, caveat: str = "") -> str:
    """The cause and any way out, safe for a terminal. `caveat` follows an edit of the rules."""
    text = _cause(decision, attempt)
    if policy.open and decision.reason in (*CURED_BY_A_RULE, Reason.OUTSIDE_PRESET):
        text += f" {policy.open_label} covers only public hosts that no rule or mock names."
    if decision.reason not in CURED_BY_AN_EDIT:
        return printable(text + _advice(decision, policy, attempt))
    remedy = remedy_for(decision, policy, attempt)
    obstacle = remedy.obstacle
    if remedy.why_none:
        return printable(f"{text} {remedy.why_none}")
    if remedy.edits and not (obstacle and obstacle.reason in _FINAL):
        is_mocked = decision.reason is Reason.NO_MATCHING_MOCK
        text += " Add a mock for it, or" if is_mocked else " To allow it,"
        text += f" {', and '.join(remedy.edits)}.{caveat}"
    if obstacle and (remedy.edits or obstacle.reason is not decision.reason):
        text += f" A rule is not enough: {_cause(obstacle, attempt)}"
        text += _advice(obstacle, policy, attempt)
    return printable(text)


def caveat_for(task: "Task") -> str:
    """What else an edit of this task's rules needs before a trial can start."""
    text = ""
    if any(service.is_cut_off for service in task.compose):
        text += ' Also remove "network_mode: none" and "internal: true" from the Compose file.'
    if task.ceiling:
        text += " The task's ceiling must permit that too."
        if task.ceiling.certificates and task.ceiling.certificates.required:
            text += " The changed task needs a new certificate."
    return text


def _cause(decision: Decision, attempt: Attempt) -> str:
    host, port, request = attempt.host, attempt.port, attempt.request
    method = request.method if request else RAW_TCP
    if attempt.overrides:
        method += f" overridden to {' or '.join(attempt.overrides)}"
    if decision.detail == WEBSOCKET_NEEDS and decision.reason is not Reason.OUTSIDE_PRESET:
        method = "POST"  # The handshake's own GET was allowed.
    # A query is left out: it may hold a secret.
    path = shortened(request.target.partition("?")[0]) if request else ""
    place = f"[{host}]" if ":" in host else host
    if port not in WEB_PORTS:
        place += f":{port}"
    text = (_UNREADABLE_CALL if _is_model_body(decision) else _CAUSES[decision.reason]).format(
        subject=f"{shortened(method)} {place}{path}",
        rule=name_of(decision.rule) if decision.rule else "its rule",
        method=shortened(method),
        place=place,
        host=host,
        port=port,
    )
    if decision.asks and not decision.denied:
        text += " It is held until a person approves it."
    if decision.uninspected:
        text += " Nothing sent on it is inspected."
    return f"{text.removesuffix('.')} ({decision.detail})." if decision.detail else text


def _is_model_body(decision: Decision) -> bool:
    return decision.reason is Reason.UNREADABLE_BODY and decision.rule is not None


def _advice(decision: Decision, policy: Policy, attempt: Attempt) -> str:
    """For the refusals that no new rule cures, unless their cause already says what to send."""
    rule, detail = decision.rule, decision.detail or ""
    match decision.reason:
        case Reason.HOSTED_TOOL if rule:
            return f" To allow it, add [{detail}] to tools in {name_of(rule)}."
        case Reason.OVER_BUDGET:
            budget = f"the budget of {name_of(rule)}" if rule else "network.budget"
            return f" To allow it, raise {detail.partition(':')[0]} in {budget}."
        case Reason.OVER_LIMIT if detail != LOG_IS_FULL:
            return " Send less at once."
        case Reason.TOO_SLOW if attempt.fault or (policy.origin or "").endswith("setup.allow"):
            # A head has a limit of its own, and setup has no idle_timeout.
            return " Send the request with no pause."
        case Reason.TOO_SLOW:
            return " If a long silence is expected, raise network.idle_timeout."
        case Reason.NOT_RECORDED if detail.endswith(NO_LIVE_REPLAY):
            return " A replay sends nothing live, so only a trial without replay can allow it."
        case Reason.NOT_RECORDED:
            return " A replay sends nothing live. Record again, or add a mock."
        case Reason.NOT_APPROVED if rule and rule.label == ASKED_HOST:
            unasked = policy.about(attempt.host, attempt.request)
            unasked.asks_unlisted = False
            edits = remedy_for(attempt.judged_by(unasked), unasked, attempt).edits
            return f" To allow it unasked, {', and '.join(edits)}." if edits else ""
        case Reason.NOT_APPROVED:
            return " To allow it unasked, remove ask from each rule and mock that covers it."
        case Reason.NETWORK_CUT:
            return ' No rule can allow it until someone runs "tightbox respond TRIAL resume".'
        case Reason.UNREADABLE_BODY if detail == COMPRESSED_FOR_MOCK:
            return " Send it with no content encoding."
        case Reason.UNREADABLE_BODY if not _is_model_body(decision):
            # A mock has no on_leak.
            rules = " and ".join(map(name_of, attempt.judged_by(policy).rules))
            unscanned = f", or to send it unscanned, set on_leak: pass in {rules}" if rules else ""
            return f" Send it well-formed and uncompressed{unscanned}."
    return ""
