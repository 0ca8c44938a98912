"""What a ceiling and a certificate ask of a real trial, before it starts and while it runs."""

import threading
from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import UTC, datetime

from tightbox.audits.audit import audit_task
from tightbox.audits.certificates.bindings import (
    FIXTURE,
    baseline_drift,
    baseline_trees,
    digest_of_tree,
    fit,
    summarise,
    trees_drift,
)
from tightbox.audits.certificates.certificate import BadCertificate, read_certificate
from tightbox.audits.preflight import failures, required_properties
from tightbox.audits.static.ceiling import barring_findings, refuse_findings, unwaived_findings
from tightbox.audits.verdict import Outcome
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.ceiling import PathText
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.supervisor import Supervisor

_MAX_SHOWN = 20

# Many trials of one member share one pre-flight. Waivers go by the day, so the day is in the key.
_checked_members: set[tuple[object, ...]] = set()
_one_at_a_time = threading.Lock()


class Admission:
    """The `Gate` that holds a trial to its ceiling and its certificate."""

    def __init__(
        self,
        task: Task,
        certificate: PathText | None = None,
        key: PathText | None = None,
        required: str | Collection[str] | None = None,
    ) -> None:
        self._task = task
        self._required = required_properties(required)
        try:
            self._certificate = None if certificate is None else read_certificate(certificate, key)
        except BadCertificate as error:
            raise SandboxError(f"The certificate {certificate} is not intact. {error}") from None

    @property
    def certificate_digest(self) -> str | None:
        return self._certificate.digest if self._certificate else None

    def admit(self, supervisor: Supervisor) -> None:
        if self._certificate:
            self._refuse_drift(fit(self._certificate, self._task, self._required, supervisor).drift)
        self._refuse_findings(self._task, "The task")

    def admit_baseline(self, baseline: Baseline, supervisor: Supervisor) -> None:
        if not (certificate := self._certificate):
            return
        trees = baseline_trees(baseline)
        self._refuse_drift(baseline_drift(certificate, trees))
        if not certificate.is_family:
            return
        digests = sorted((name, digest_of_tree(tree)) for name, tree in trees.items())
        place = (self._task.sandbox.workspace, datetime.now(UTC).date())
        member = (certificate.digest, *self._required, *place, *digests)
        with _one_at_a_time:
            if member in _checked_members:
                return
            report = audit_task(self._task, required=self._required, quick=True)
            if report.verdict is not Outcome.HELD:
                _refuse(f"The pre-flight of this {FIXTURE} is {report.verdict}:", failures(report))
            # It looked at the task's fixture, and the trial may stand on an older or a snapshot's.
            checked = fit(certificate, self._task, self._required, supervisor)
            summaries = {name: summarise(tree) for name, tree in checked.baseline.items()}
            self._refuse_drift(checked.drift or list(trees_drift(summaries, trees)))
            _checked_members.add(member)

    def check_policy(self, policy: Policy) -> None:
        if self._task.ceiling:
            # With no `setup`, which is over, and whose waivers may have expired since.
            self._refuse_findings(replace(self._task, policy=policy, setup=None), "The new network")

    def _refuse_findings(self, task: Task, what: str) -> None:
        is_bound = self._certificate and "blast-radius" in self._required
        refuse_findings(task, (unwaived_findings if is_bound else barring_findings)(task), what)

    def _refuse_drift(self, drift: list[str]) -> None:
        if self._certificate:
            _refuse(f"The certificate {self._certificate.path} does not fit:", drift)


def _refuse(heading: str, causes: Iterable[str]) -> None:
    if lines := list(causes):
        more = [f"and {len(lines) - _MAX_SHOWN} more."] * (len(lines) > _MAX_SHOWN)
        raise SandboxError("\n  ".join([heading, *lines[:_MAX_SHOWN], *more]))
