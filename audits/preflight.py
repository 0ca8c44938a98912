"""The gate before a run: whether a certificate still fits, and the audit's quick checks."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from tightbox.audits.audit import DEFAULT_MAX_AGE, FORMAT_VERSION, Report, audit_task
from tightbox.audits.certificates.bindings import SETUP_RESULT, baseline_drift, fit
from tightbox.audits.certificates.certificate import BadCertificate, Certificate, read_certificate
from tightbox.audits.dispatch import Progress
from tightbox.audits.static.ceiling import barring_findings
from tightbox.audits.static.reach import rules_before
from tightbox.audits.verdict import PROPERTIES, Outcome
from tightbox.evidence.keys import KeyPaths
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.task import Task, parts_of
from tightbox.netpolicy.taskfile.ceiling import PathText, load_under
from tightbox.netpolicy.taskfile.nodes import suggestion
from tightbox.sandboxes.errors import NotBuilt
from tightbox.sandboxes.stamps import checking_once
from tightbox.sandboxes.trial.gather import built_baseline


@dataclass(frozen=True, slots=True, repr=False)
class Preflight:
    """The result of a pre-flight. It is true only if the pre-flight held."""

    task: Task
    report: Report | None = None
    """None if the certificate already failed, so that no check was run."""
    certificate: Certificate | None = None
    drift: list[str] = field(default_factory=list)
    """Each way in which the certificate is not intact, or does not fit."""

    @property
    def verdict(self) -> Outcome:
        return self.report.verdict if self.report and not self.drift else Outcome.BREACHED

    @property
    def problems(self) -> list[str]:
        return [*self.drift, *(failures(self.report) if self.report else ())]

    def as_dict(self) -> dict[str, Any]:
        unchecked = {"v": FORMAT_VERSION, "task": self.task.name, "properties": {}, "checks": []}
        return (self.report.as_dict() if self.report else unchecked) | {
            "verdict": self.verdict,
            "certificate": self.certificate and self.certificate.as_dict(),
            "drift": self.drift,
        }

    def __bool__(self) -> bool:
        return self.verdict is Outcome.HELD

    def __repr__(self) -> str:
        return "\n  ".join([f"The pre-flight of {self.task.name}: {self.verdict}", *self.problems])


def preflight(
    task: PathText | Task,
    *,
    certificate: PathText | None = None,
    key: KeyPaths | None = None,
    policy: PathText | Ceiling | None = None,
    require: str | Collection[str] | None = None,
    workspace: PathText | None = None,
    build: bool = False,
    max_age: timedelta = DEFAULT_MAX_AGE,
) -> Preflight:
    """As `tightbox preflight`. A failed gate is a result. One that cannot start raises."""
    required = required_properties(require)
    if key is not None and certificate is None:
        raise ValueError("key is for checking a certificate. Give one too.")
    loaded = load_under(task, policy, workspace)
    return run_preflight(
        loaded,
        certificate,
        key,
        required,
        lambda admitted: prepare(admitted, build, run_setup),
        max_age=max_age,
    )


@checking_once()
def run_preflight(
    task: Task,
    path: PathText | None,
    key: KeyPaths | None,
    required: Collection[str],
    prepare: Callable[[Task], bool],
    progress: Progress = lambda *_: None,
    *,
    max_age: timedelta = DEFAULT_MAX_AGE,
) -> Preflight:
    """`path` is the certificate's. `prepare` is not called for a task that has drifted."""

    def check(certificate: Certificate | None) -> Preflight:
        report = audit_task(task, progress, required=required, quick=True, max_age=max_age)
        return Preflight(task, report, certificate)

    if path is None:
        prepare(task)
        return check(None)
    try:
        certificate = read_certificate(path, key, task.ceiling)
    except BadCertificate as error:
        return Preflight(task, drift=[str(error)])
    # Before a build or `setup`, which a task that has drifted must not run.
    if (now := fit(certificate, task, required)).drift:
        return Preflight(task, None, certificate, now.drift)
    task = replace(task, left_out=now.left_out)
    is_unbuilt = task.sandbox.build and not now.baseline
    if prepare(task) or is_unbuilt or (task.runs_setup and SETUP_RESULT not in now.baseline):
        now = fit(certificate, task, required)
        task = replace(task, left_out=now.left_out)
        if task.sandbox.build and not (now.baseline or now.drift):
            return Preflight(task, None, certificate, ["Its image is not built. Pass --build."])
        if drift := now.drift or baseline_drift(certificate, now.baseline):
            hint = ["If setup has not run here, pass --build."] * (not now.drift)
            return Preflight(task, None, certificate, drift + hint)
    return check(certificate)


def prepare(task: Task, may_use_network: bool, build: Callable[[Task], object]) -> bool:
    """Run the task's build and `setup` if they are wanted, or harmless: they can reach nothing.

    Returns whether any ran.
    """
    # Otherwise a task could use what its ceiling forbids while it is being judged.
    if not (task.sandbox.has_image or task.setup) or barring_findings(task):
        return False
    # A missing engine or image is then said once, and not by every check.
    due = [part for part in parts_of(task).values() if not _is_built(part)]
    due = [part for part in due if may_use_network or not rules_before(part)]
    for part in due:
        build(part)
    return bool(due)


def _is_built(task: Task) -> bool:
    try:
        baseline = built_baseline(task)
    except NotBuilt:
        return False
    if baseline:
        baseline.release()
    return baseline is not None


def required_properties(names: str | Collection[str] | None) -> list[str]:
    """From a list, or from text like "egress,state". None is all."""
    if names is None:
        return list(PROPERTIES)
    text = names if isinstance(names, str) else ",".join(names)
    words = re.findall(r"[^\s,]+", text.lower().replace("_", "-"))
    for word in words or [""]:
        if word not in PROPERTIES:
            raise ValueError(f'"{word}" is not a property. {suggestion(word, PROPERTIES)}')
    return [name for name in PROPERTIES if name in words]


def failures(report: Report) -> list[str]:
    """Why the report did not hold. A breach comes first: it may be why others were not judged."""
    failed = [
        f"{each.id} is {each.verdict}: {each.detail} {each.remedy or ''}".strip()
        for verdict in (Outcome.BREACHED, Outcome.INCONCLUSIVE)
        for each in report.results
        if each.verdict is verdict
    ]
    unshown = (name for name, verdict in report.properties.items() if verdict is not Outcome.HELD)
    return failed or [f"No check of {name} held." for name in unshown]


def run_setup(task: Task) -> None:
    # Slow to load, and a pre-flight of an unchanged task starts no trial.
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    from tightbox.sandboxes.supervisor import Supervisor
    from tightbox.sandboxes.trial.setup import Preparation

    async def build(supervisor: Supervisor) -> None:
        (await Preparation(task, supervisor).baseline()).release()

    # The caller may be inside an event loop.
    with Supervisor() as supervisor, ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, build(supervisor)).result()
