"""Whether a certificate outlives a change of the ceiling: it does unless the change bears on it.

The task is judged again by every analyser that may read a ceiling. The rest is recorded:
the waivers that the audit used, and the entries of `production` that narrow the task's rules.
"""

import hmac
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import UTC, datetime

from tightbox.audits.analyser import observe
from tightbox.audits.analysis import ANALYSERS
from tightbox.audits.readers.task import read_task
from tightbox.audits.static.assumptions import assumptions
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.audits.verdict import NotApplicable, findings_of
from tightbox.netpolicy.task import Task

# These take long, and know nothing of a ceiling but its waivers.
_COSTLY = (
    "credentials.callers-secrets",
    "credentials.foreign-secrets",
    "credentials.tells",
    "observation.grader",
    "state.baseline-drift",
    "state.git-history",
    "state.other-trials",
)

type Reliance = dict[str, str]
"""What an audit relied on: the words for each, by its salted digest."""


def reliance_of(task: Task, salt: str, waived: Iterable[str]) -> Reliance:
    allowed = (*task.policy.allow, *(task.setup.allow if task.setup else ()))
    is_open = task.policy.open or (task.setup and task.setup.open)
    hosts = (
        e for e in task.production.hosts if is_open or any(r.host.overlaps(e) for r in allowed)
    )
    # Any name may resolve into a range.
    guards = (*hosts, *(task.production.ranges if allowed or is_open else ()))
    texts = [f"{each} under production" for each in guards]
    # An excess is judged anew before every trial, and by the one ceiling that it exceeds.
    texts += (f"the waiver of {id}" for id in waived if not id.startswith("blast-radius.ceiling:"))
    return {hmac.new(salt.encode(), ascii(t).encode(), "sha256").hexdigest(): t for t in texts}


def withdrawn(recorded: Mapping[str, str], task: Task, salt: str) -> Iterator[str]:
    today = datetime.now(UTC).date()
    waived = (each.finding for each in task.waivers_in_force if each.expires >= today)
    in_force = reliance_of(task, salt, waived)
    for digest, text in recorded.items():
        if digest not in in_force:
            yield f"It relies on {text}, which is no longer in force."


def objections(task: Task, properties: Collection[str]) -> Iterator[str]:
    """What an audit of these properties would now report because of the ceiling."""
    workload, findings = read_task(task), unwaived_findings(task)
    for each in ANALYSERS:
        is_relevant = each.needs is None or each.needs in workload.listed
        if is_relevant and each.property in properties and each.id not in _COSTLY:
            try:
                seen = observe(each, workload)
            except NotApplicable:
                continue
            yield from filter(None, [seen.problem])
            findings += findings_of(each.id, seen.detections, workload.waivers)
    unwaived = (f"{each.evidence} Finding: {each.id}" for each in findings if not each.waiver)
    yield from dict.fromkeys(unwaived)
    for assumed in assumptions(task):
        if assumed.blocks_certificate:
            yield f"The agent can write to {assumed.host}, which is no longer accepted."
