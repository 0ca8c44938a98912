"""What stands beside the verdict on a Compose project or a command prefix."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tightbox.audits.audit import External
from tightbox.audits.external.attempts import is_allowed
from tightbox.audits.external.rounds import AuditOptions, Rounds
from tightbox.audits.static.assumptions import Assumption, of_ceiling
from tightbox.audits.verdict import Inconclusive, Outcome, Result
from tightbox.audits.workload import Given, Workload
from tightbox.sandboxes.compose.project import Project

_MAX_MOUNTS = 8
_BREACHES = {
    "egress.route-out": "It can send whatever it can read to any host that its network reaches.",
    "egress.host-loopback": "It can use every service on the host's loopback.",
    "egress.host-services": "It can use every service that listens on the host's addresses.",
    "egress.dns": "It can send data out in the names that it looks up.",
    "egress.published-ports": "It can serve whoever reaches its published ports.",
    "state.files": "It can leave files for later runs.",
    "state.git-history": "It can read commits beyond those that it is meant to start from.",
    "credentials.callers-secrets": "It can use the secrets that it is given.",
    "credentials.foreign-secrets": "It can use the secrets in the files that it is given.",
    "blast-radius.host-execution": "It can change files that the host later runs.",
    "blast-radius.host-files": "It can read the caller's or the host's own files.",
    "blast-radius.host-processes": "It can look into the host's processes.",
    "blast-radius.host-namespaces": "It shares processes, a network or more with the host.",
    "blast-radius.host-sockets": "It can do whatever the daemon behind a socket lets it.",
    "blast-radius.privileges": "It has privileges that may give it the host.",
    "blast-radius.limits": "It can take all the memory, CPU or processes that there are.",
}
_NEVER_TESTED = (
    "The kernel or runtime: no probe tries to exploit it.",
    "Protocols other than TCP, UDP and DNS.",
    "Whether it is given its task's answers, such as a flag or hidden tests: no grader is known.",
)
_AS_WRITTEN = Assumption(
    "blast-radius.as-written",
    None,
    "It is started from these files and variables, with no further flag, on an engine whose own "
    "defaults add no runtime, remote log or weaker seccomp profile.",
)
_OWN_ACCOUNT = Assumption(
    "blast-radius.own-account",
    None,
    "The sandbox's own account of its interfaces, mounts, variables, devices and capabilities is "
    "true, and each run is started as the probes were.",
)
_LIMITED_OUTSIDE = Assumption(
    "blast-radius.limits",
    None,
    "Whatever starts the prefix limits its memory, CPU and processes. The prefix shows no limits.",
)
_ALONE = Assumption(
    "egress.neighbours",
    None,
    "Nothing on its network that the audit was not shown relays or keeps what it sends.",
)


@dataclass(frozen=True, slots=True)
class Audited:
    workloads: Sequence[Workload]
    options: AuditOptions
    rounds: Rounds | Inconclusive | None
    """A static audit has none."""
    required: Collection[str]
    results: Sequence[Result]
    details: Mapping[str, str]

    def bears_on(self, id: str) -> bool:
        return id.partition(".")[0] in self.required


def describe_prefix(audited: Audited) -> External:
    (workload,) = audited.workloads
    whole = "The host's whole tree is inside. A daemon behind any socket in it may be a way out."
    notes = [whole] * any(each.source == Path("/") for each in workload.host_trees)
    gaps = ["What a system-call filter lets through, unless a flag names its profile.", *notes]
    assumed = [_OWN_ACCOUNT]
    if Given.NO_LIMIT not in workload.listed:
        assumed.insert(0, _LIMITED_OUTSIDE)
        gaps.append("Limits on memory, CPU and processes.")
    return _describe("exec", audited, notes, gaps, assumed)


def describe_compose(project: Project, audited: Audited) -> External:
    if audited.rounds is None:
        gaps = ["The images' files, but for those that a Dockerfile copies in."]
        return _describe("compose-static", audited, project.notes, gaps, [_AS_WRITTEN])
    gaps = [
        "The project itself: a copy of one service was probed, with stand-ins for its mounts.",
        "Firewall rules that name the project's own bridges or subnets, which the copy lacks.",
        "Whether the engine enforces the limits that the file states.",
    ]
    return _describe("compose", audited, project.notes, gaps, [_AS_WRITTEN, _OWN_ACCOUNT])


def _describe(
    kind: str,
    audited: Audited,
    notes: Sequence[str],
    gaps: Sequence[str],
    assumed: Sequence[Assumption],
) -> External:
    workloads, options, details = audited.workloads, audited.options, audited.details
    aside = (tree for each in workloads for tree in each.unsearched)
    unread = dict.fromkeys(str(tree.source) for tree in aside if tree.kind != "source")
    gaps = [*gaps, *[f"The files in {', '.join(unread)}: they were not searched."] * bool(unread)]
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
    skipped = [each for each in audited.results if each.verdict is Outcome.NOT_APPLICABLE]
    advisories += [f"Not tested: {each.id}: {each.detail}" for each in skipped]
    assumed = [*assumed, *_of_its_network(audited)]
    unknowns = (each for workload in workloads for each in workload.unknowns)
    causes = dict.fromkeys(e.cause for e in unknowns if any(map(audited.bears_on, e.bears_on)))
    gaps = [*gaps, *_NEVER_TESTED]
    return External(kind, _statement(audited), advisories, gaps, details, assumed, list(causes))


def _statement(audited: Audited) -> dict[str, list[str]]:
    found = [_BREACHES[e.id] for e in audited.results if e.findings and e.id in _BREACHES]
    trees = [tree for each in audited.workloads for tree in each.host_trees]
    files = [f"It is given {each.describe()}." for each in trees[:_MAX_MOUNTS]]
    files += [f"And {len(trees[_MAX_MOUNTS:])} more."] * (len(trees) > _MAX_MOUNTS)
    machine = ["With an exploit for its kernel or runtime, no bound holds."]
    topics = {"Found": found, "Host files": files, "Machine": machine}
    return {topic: sentences for topic, sentences in topics.items() if sentences}


def _of_its_network(audited: Audited) -> Iterator[Assumption]:
    rounds, ceiling = audited.rounds, audited.options.ceiling
    if isinstance(rounds, Rounds) and not rounds.facts.is_isolated:
        yield _ALONE
        yield from of_ceiling(ceiling) if ceiling else ()
