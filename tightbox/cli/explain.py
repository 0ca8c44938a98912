"""`tightbox explain` says what the policy would do with one request."""

import os
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from tightbox.cli import options
from tightbox.cli.output import fail, print_json
from tightbox.netpolicy.advice import Attempt, remedy_for
from tightbox.netpolicy.decision import Decision, Reason, Verdict, deny
from tightbox.netpolicy.errors import TaskError, printable
from tightbox.netpolicy.explain import CURED_BY_AN_EDIT, RAW_TCP, caveat_for, explain_decision
from tightbox.netpolicy.names import is_address
from tightbox.netpolicy.policy import Policy, body_for_mocks, refusal_of_body
from tightbox.netpolicy.presets.model_body import MAX_BYTES
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.netpolicy.urls import BadUrl, endpoint_for, request_for

_ALLOWED, _DENIED = 0, 1
_USUALLY_WITH_BODY = ("POST", "PUT", "PATCH")
_FILE_NAME = re.compile(r"@.+|[^\s{\[\"=]+\.(?:json|gz|zst|br|txt|bin)|\.{0,2}/[^\s=]+")


def explain(
    task: Annotated[Path, typer.Argument(metavar="TASK", help="The task file.", readable=False)],
    method: Annotated[str, typer.Argument(metavar="METHOD", help="Such as GET, or TCP.")],
    url: Annotated[str, typer.Argument(metavar="URL", help="A URL, or after TCP host:port.")],
    as_json: options.AsJson = False,
    header: Annotated[
        list[str] | None,
        typer.Option("--header", "-H", metavar="'NAME: VALUE'", help="A header of the request."),
    ] = None,
    body: Annotated[
        str | None,
        typer.Option(metavar="FILE|-|TEXT", help="The body: a file, standard input or the text."),
    ] = None,
    ceiling: options.Policy = None,
) -> None:
    """Say what the policy would do with a request, and why. Touches no network."""
    try:
        method = method.strip().upper()
        request = None if method == RAW_TCP else request_for(method, url)
        request = request and _with_content(request, header or [], body)
        host, port = (request.host, request.port) if request else endpoint_for(url)
        loaded = load_under(task, ceiling)
    except (BadUrl, TaskError) as error:
        fail([str(error)], as_json, {"error": str(error)})

    policy = loaded.policy
    # As in the proxy, the connection comes first: under a tcp rule no request is ever read.
    decision = policy.judge_connection(host, port)
    if request and not decision.uninspected:
        decision = _judge(policy, request)
    elif not (decision.uninspected or decision.denied):
        decision = deny(Reason.NOT_HTTP)
    if decision.verdict is Verdict.ALLOWED and (decision.forward or is_address(host)):
        address = decision.forward.address if decision.forward else host
        decision = policy.judge_address(decision, address)
    rule = decision.rule
    path = request.target.partition("?")[0] if request else None
    attempt = Attempt(host, port, request)
    explanation = explain_decision(decision, policy, attempt, caveat_for(loaded))
    if decision.needs_body and decision.verdict is Verdict.MOCKED:
        explanation += " That may depend on its body, which --body can give."
    elif decision.needs_body:
        explanation += " Its body must also pass the check for hosted tools, which --body runs."
    if loaded.ceiling:
        # Imported here, since it is slow to load.
        from tightbox.audits.static.ceiling import barring_findings

        beyond = printable(loaded.ceiling.describe())
        is_curable = decision.reason in CURED_BY_AN_EDIT
        added = remedy_for(decision, policy, attempt).rules if is_curable else ()
        edited = replace(loaded, policy=policy.with_rules((*policy.allow, *added), policy.deny))
        if barring_findings(loaded):
            explanation += f" But the task goes beyond {beyond}, so it would not start."
        elif added and barring_findings(edited):
            explanation += f" But that rule goes beyond {beyond}, whose owner must permit it first."
    if as_json:
        report = {
            "verdict": decision.verdict,
            "reason": decision.reason,
            "severity": decision.severity,
            "rule": rule.label if rule else None,
            "line": (rule.line or None) if rule else None,
            "method": method,
            "host": host,
            "port": port,
            "path": path,
            "uninspected": decision.uninspected,
            "needs_body": decision.needs_body,
            "package": asdict(decision.package) if decision.package else None,
            "detail": decision.detail,
            "explanation": explanation,
        }
        print_json(report, indent=2)
    else:
        typer.echo(f"{decision.verdict} ({decision.reason}): {explanation}")
        if rule and rule.label != policy.open_label:
            typer.echo(printable(f"{task}:{rule.line}: {rule.describe()}"))
    raise typer.Exit(_DENIED if decision.denied else _ALLOWED)


def _judge(policy: Policy, request: Request) -> Decision:
    """As the proxy would, for a trial that has stored nothing at a model's provider yet."""
    if request.body is None:
        return policy.judge(request)
    # Imported here, since it is slow to load.
    from tightbox.proxy.http_types import codings

    encodings = codings(request.headers)
    by_head = policy.judge(replace(request, body=None))
    if refusal := refusal_of_body(by_head, len(request.body)):
        return refusal
    if isinstance(body := body_for_mocks(by_head, request.body, encodings), Decision):
        return body
    return policy.judge_body(policy.judge(replace(request, body=body)), request.body, encodings)


def _read_body(body: str) -> bytes:
    # One byte past the limit is enough to be refused for it.
    if body == "-":
        return sys.stdin.buffer.read(MAX_BYTES + 1)
    # Judged as text, a mistyped name would get a verdict on the wrong body.
    is_file = os.path.exists(body) and not os.path.isdir(body)
    if not (is_file or _FILE_NAME.fullmatch(body)):
        return os.fsencode(body)
    try:
        with open(body if is_file else body.removeprefix("@"), "rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        cause = f"{printable(body)} cannot be read ({error.strerror})"
        raise BadUrl(f"--body: {cause}. Name a file, or give the text on standard input.") from None


def _with_content(request: Request, headers: list[str], body: str | None) -> Request:
    fields = [os.fsencode(each).partition(b":") for each in headers]
    if not all(name and colon for name, colon, _ in fields):
        raise BadUrl("A header needs a name and a colon. Write one like -H 'Accept: text/html'.")
    request = replace(request, headers=tuple((n.strip(), v.strip()) for n, _, v in fields))
    if any(n.lower() == b"upgrade" and b"websocket" in v.lower() for n, v in request.headers):
        request = replace(request, websocket=True)
    if body is not None:
        content = _read_body(body)
        return replace(request, has_body=bool(content), body=content)
    return replace(request, has_body=request.has_body or request.method in _USUALLY_WITH_BODY)
