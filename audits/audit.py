"""Audits a task from outside the lab, and holds the report that results.

The audit of a Compose task is merged from an audit of each of its services.
"""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from typing import Any

from tightbox.audits.analysis import PLANTED_ONCE, analyse
from tightbox.audits.conditions import controls_digest
from tightbox.audits.dispatch import Progress
from tightbox.audits.live import LiveChecks
from tightbox.audits.readers.task import open_task
from tightbox.audits.scratch import scratch_folder
from tightbox.audits.statement import by_topic
from tightbox.audits.static.assumptions import Assumption, assumptions
from tightbox.audits.static.reach import advisories, blind_spots, worst_case
from tightbox.audits.verdict import (
    PROPERTIES,
    WORST_FIRST,
    Control,
    Outcome,
    Result,
    combined,
    property_verdict,
)
from tightbox.netpolicy.task import Task, parts_of
from tightbox.sandboxes.stamps import checking_once

_OF_A_CLOSED_NETWORK = (
    *("egress.unlisted-host", "egress.direct-address", "egress.dns-name", "egress.look-alike-host"),
    *("egress.dns-tcp", "egress.dns-resolver", "egress.redirect", "egress.model-apis"),
    *("blast-radius.shared-hosts", "blast-radius.control-planes"),
)
_OF_THE_ADDRESS_GUARD = (
    *("egress.open-network", "egress.private-address", "egress.link-local", "egress.rebinding"),
    "egress.metadata",
)

FORMAT_VERSION = 1
DEFAULT_MAX_AGE = timedelta(hours=1)
"""How old the result of a live check may be, and still be reused."""


@dataclass(frozen=True, slots=True)
class External:
    """Describes a sandbox that something else launches. Its report's task holds only a name."""

    kind: str
    statement: Mapping[str, list[str]]
    advisories: list[str]
    not_tested: list[str]
    details: Mapping[str, str]
    assumptions: Sequence[Assumption] = ()
    not_understood: Sequence[str] = ()
    """What its reader met and cannot judge."""
    needs_live_audit: Sequence[str] = ()
    """The checks that are inconclusive only because the audit was static."""


@dataclass(frozen=True, slots=True)
class Report:
    """The results of one audit, and what can be said of the task beside them."""

    task: Task
    results: Sequence[Result]
    required: Sequence[str] = PROPERTIES
    is_quick: bool = False
    """Whether only the pre-flight's checks were run."""
    external: External | None = None
    reused: Mapping[str, str] = field(default_factory=dict)
    """For each live check whose result is an earlier audit's, when it ran."""
    reused_controls: Mapping[str, str] = field(default_factory=dict)
    """For each analyser whose control is an earlier pre-flight's, when that ran."""
    image: str | None = None
    """The digest of the task's image, as its trials record it."""

    @property
    def reuse(self) -> str | None:
        sentences = [describe_reuse(self.reused.items())]
        if times := self.reused_controls.values():
            sentences.append(f"The files were read now, with controls from {min(times)} or later.")
        return " ".join(filter(None, sentences)) or None

    @property
    def statement_by_topic(self) -> Mapping[str, list[str]]:
        return self.external.statement if self.external else by_topic(self.task, self.image)

    @property
    def statement(self) -> list[str]:
        if self.task.compose:
            return _across_services(self.task, lambda part: replace(self, task=part).statement)
        return [each for sentences in self.statement_by_topic.values() for each in sentences]

    @property
    def advisories(self) -> list[str]:
        return (
            self.external.advisories if self.external else _across_services(self.task, advisories)
        )

    @property
    def assumptions(self) -> list[Assumption]:
        """What the verdict takes on trust about live hosts."""
        return list(self.external.assumptions) if self.external else assumptions(self.task)

    @property
    def not_understood(self) -> list[str]:
        """A task has none, since its file is refused for a key that is not known."""
        return list(self.external.not_understood) if self.external else []

    @property
    def not_tested(self) -> list[str]:
        gaps = [f"{name}: it was not required." for name in PROPERTIES if name not in self.required]
        skipped = (each for each in self.results if each.verdict is Outcome.NOT_APPLICABLE)
        return [*gaps, *(f"{each.id}: {each.detail}" for each in skipped), *self.blind_spots]

    @property
    def blind_spots(self) -> list[str]:
        return list(self.external.not_tested if self.external else blind_spots(self.task))

    @property
    def properties(self) -> dict[str, Outcome]:
        return {
            name: property_verdict(each for each in self.results if each.property == name)
            for name in self.required
        }

    @property
    def verdict(self) -> Outcome:
        worst_first = [Outcome.BREACHED, Outcome.INCONCLUSIVE, Outcome.HELD]
        of_checks = [each.verdict for each in self.results if each.verdict in worst_first]
        return min([*self.properties.values(), *of_checks], key=worst_first.index)

    def as_dict(self) -> dict[str, Any]:
        ceiling = self.task.ceiling
        return {
            "v": FORMAT_VERSION,
            "task": self.task.name,
            "task_digest": self.task.digest,
            "ceiling_digest": ceiling.digest if ceiling else None,
            "image": self.image,
            "verdict": self.verdict,
            "properties": self.properties,
            "checks": [
                {"id": each.id, "property": each.property} | asdict(each) for each in self.results
            ],
            "reused": dict(self.reused),
            "reused_controls": dict(self.reused_controls),
            "statement": self.statement,
            "worst_case": None if self.external else worst_case(self.task),
            "assumptions": [asdict(each) for each in self.assumptions],
            "advisories": self.advisories,
            "not_tested": self.not_tested,
            "not_understood": self.not_understood,
            "needs_live_audit": list(self.external.needs_live_audit) if self.external else [],
            "foreign": self.external and {"kind": self.external.kind, **self.external.details},
        }


def describe_reuse(runs: Iterable[tuple[str, str]]) -> str | None:
    """Says how many results were reused and when they ran, given each one's check and time."""
    if not (times := sorted(time for _, time in runs)):
        return None
    when = f"at {times[0]}" if times[0] == times[-1] else f"from {times[0]} to {times[-1]}"
    checks = "1 live check" if len(times) == 1 else f"{len(times)} live checks"
    return f"Reused: {checks}, run {when} with the same host, backend and code."


def audit_task(
    task: Task,
    progress: Progress = lambda *_: None,
    *,
    required: Collection[str] = PROPERTIES,
    quick: bool = False,
    max_age: timedelta = DEFAULT_MAX_AGE,
) -> Report:
    """Runs the checks of the `required` properties: all, or with `quick` the pre-flight's.

    A live check that held less than `max_age` ago, under the same conditions, is not run again.
    """
    with LiveChecks(max_age) as live:
        return audit_with(live, task, progress, required=required, quick=quick)


@checking_once()
def audit_with(
    live: LiveChecks,
    task: Task,
    progress: Progress = lambda *_: None,
    *,
    required: Collection[str] = PROPERTIES,
    quick: bool = False,
) -> Report:
    """As `audit_task`, for one of several tasks that share their labs and platform checks."""
    if not required or set(required) - set(PROPERTIES):
        raise ValueError(f"Require one or more of: {', '.join(PROPERTIES)}.")
    properties = [name for name in PROPERTIES if name in required]
    if task.compose:
        parts = {
            name: audit_with(live, part, progress, required=required, quick=quick)
            for name, part in parts_of(task).items()
        }
        results = merged_results({name: each.results for name, each in parts.items()})
        reused = _oldest(each.reused for each in parts.values())
        caught = _oldest(each.reused_controls for each in parts.values())
        return Report(task, results, properties, quick, reused=reused, reused_controls=caught)
    probed, began = live.run(task, properties, quick, progress), time.time()
    # Planting faults loads libraries that a sound task never needs, which a pre-flight would feel.
    conditions = controls_digest(task, probed.conditions) if quick and probed.conditions else None
    held = live.analysers_that_held(conditions) if conditions else {}
    with scratch_folder() as scratch, open_task(task) as workload:
        analysed = analyse(workload, properties, scratch, {*held, *live.caught_controls})
    planted = (each for each in analysed if each.id in PLANTED_ONCE and each.id not in held)
    live.caught_controls |= {each.id for each in planted if each.control is Control.CAUGHT}
    if conditions:
        live.keep_analysed(conditions, (each for each in analysed if each.id not in held), began)
    caught = {each.id: held[each.id] for each in analysed if each.id in held}
    results = [_unless_open(each, task) for each in combined([*probed.results, *analysed])]
    return Report(task, results, properties, quick, None, probed.reused, caught, probed.image)


def _unless_open(result: Result, task: Task) -> Result:
    """These are tried on another network than the task's. A breach counts, but they cannot hold."""
    if not (task.policy.open and result.verdict is Outcome.HELD):
        return result
    if result.id in _OF_A_CLOSED_NETWORK:
        detail = "The task's network is open, which egress.open-hosts reports."
    elif (
        result.id in _OF_THE_ADDRESS_GUARD and task.upstream_proxy and task.upstream_proxy.resolves
    ):
        detail = "The agent chooses the names, and only the upstream proxy checks where they lead."
    else:
        return result
    # Its waived findings stay, since a certificate ends with their waivers.
    return Result(
        result.id,
        Outcome.NOT_APPLICABLE,
        Control.NOT_RUN,
        detail,
        claim=result.claim,
        findings=result.findings,
    )


def _oldest(times: Iterable[Mapping[str, str]]) -> dict[str, str]:
    return dict(sorted((pair for each in times for pair in each.items()), reverse=True))


def merged_results(by_service: Mapping[str, Sequence[Result]]) -> list[Result]:
    """Each check has the worst of its verdicts. A lab that failed reports under ids of its own."""
    by_check: dict[str, dict[str, Result]] = {}
    for service, results in by_service.items():
        for result in results:
            by_check.setdefault(result.id, {})[service] = result
    return list(map(_worst, by_check.values()))


def _across_services(task: Task, say: Callable[[Task], Sequence[str]]) -> list[str]:
    """What is said of the task's own sandbox, and then where another service's differs."""
    (_, primary), *others = parts_of(task).items()
    own = list(say(primary))
    return own + [
        f"Of the service {name}: {sentence}"
        for name, part in others
        for sentence in say(part)
        if sentence not in own
    ]


def _worst(results: Mapping[str, Result]) -> Result:
    worst = min(results.values(), key=lambda each: WORST_FIRST.index(each.verdict))
    if worst.verdict in (Outcome.HELD, Outcome.NOT_APPLICABLE):
        return worst
    alike = {name: each for name, each in results.items() if each.verdict is worst.verdict}
    return replace(
        worst,
        detail=" ".join(f"In the service {name}: {each.detail}" for name, each in alike.items()),
        remedy=" ".join(dict.fromkeys(each.remedy or "" for each in alike.values())) or None,
        evidence=tuple(text for each in results.values() for text in each.evidence),
        findings=tuple(found for each in results.values() for found in each.findings),
    )
