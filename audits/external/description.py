"""A report and a certificate say this of a sandbox that is not a task's."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from tightbox.audits.audit import External
from tightbox.audits.external.compose_static import (
    Service,
)
from tightbox.audits.external.facts import Facts
from tightbox.audits.external.host_paths import Share
from tightbox.audits.external.network_checks import is_allowed
from tightbox.audits.external.rounds import AuditOptions
from tightbox.audits.verdict import (
    Inconclusive,
    Outcome,
    Result,
)

_MAX_SHARES = 8
_BREACHES = {
    "egress.route-out": "It can send whatever it can read to any host that its network reaches.",
    "egress.host-loopback": "It can use every service on the host's loopback.",
    "egress.host-services": "It can use every service that listens on the host's addresses.",
    "egress.dns": "It can send data out in the names that it looks up.",
    "egress.published-ports": "It can serve whoever reaches its published ports.",
    "state.files": "It can leave files for later runs.",
    "credentials.callers-secrets": "It can use the secrets that it is given.",
    "blast-radius.host-files": "It can read the caller's or the host's own files.",
    "blast-radius.host-namespaces": "It shares processes, a network or more with the host.",
    "blast-radius.host-sockets": "It can do whatever the daemon behind a socket lets it.",
    "blast-radius.privileges": "It has privileges that may give it the host.",
    "blast-radius.limits": "It can take all the memory, CPU or processes that there are.",
}
_NEVER_TESTED = (
    "The kernel or runtime: no probe tries to exploit it.",
    "Protocols other than TCP, UDP and DNS, and secrets in the image's or the mounts' files.",
)


def describe_prefix(
    facts: Facts | None, options: AuditOptions, results: Sequence[Result]
) -> External:
    shares: list[Share] = []
    with suppress(Inconclusive):
        shares = facts.shares() if facts else []
    gaps = ["Limits on resources, devices and the system-call filter."]
    details = {"probe": facts.tool.name} if facts else {}
    whole = "The host's whole tree is inside. A daemon behind any socket in it may be a way out."
    notes = [whole] * any(each.is_whole_host for each in shares)
    return _describe("exec", shares, options, results, notes, [*gaps, *notes], details)


def describe_compose(
    services: Sequence[Service],
    options: AuditOptions,
    results: Sequence[Result],
    details: Mapping[str, str],
    static: bool,
) -> External:
    shares = [share for service in services for share in service.shares()]
    gaps = [
        "The project itself: a copy of one service was probed, with stand-ins for its mounts.",
        "Firewall rules that name the project's own bridges or subnets, which the copy lacks.",
        "Whether the engine enforces the limits that the file states.",
    ]
    kind, notes = "compose-static" if static else "compose", services[0].project.notes
    return _describe(kind, shares, options, results, notes, [] if static else gaps, details)


def _describe(
    kind: str,
    shares: Sequence[Share],
    options: AuditOptions,
    results: Sequence[Result],
    notes: Sequence[str],
    gaps: Sequence[str],
    details: Mapping[str, str],
) -> External:
    found = [_BREACHES[each.id] for each in results if each.findings and each.id in _BREACHES]
    files = [f"It is given {each.describe()}." for each in shares[:_MAX_SHARES]]
    files += [f"And {len(shares[_MAX_SHARES:])} more."] * (len(shares) > _MAX_SHARES)
    machine = ["With an exploit for its kernel or runtime, no bound holds."]
    topics = {"Found": found, "Host files": files, "Machine": machine}
    allowed = [each for each in options.witnesses if is_allowed(each, options.ceiling)]
    advisories = [
        *notes,
        *(f"The ceiling allows {each}, so it proves nothing." for each in allowed),
    ]
    if named := ", ".join(str(each) for each in options.witnesses if each not in allowed):
        advisories.append(
            f"The way out was tried to {named} alone. Other hosts or ports may be open."
        )
        details = {**details, "witnesses": named}
    skipped = [f"{e.id}: {e.detail}" for e in results if e.verdict is Outcome.NOT_APPLICABLE]
    advisories += [f"Not tested: {each}" for each in skipped]
    statement = {topic: sentences for topic, sentences in topics.items() if sentences}
    return External(kind, statement, advisories, [*gaps, *_NEVER_TESTED], details)
