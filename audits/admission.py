"""What a ceiling and a certificate ask of a real trial, before it starts and while it runs."""

import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from tightbox.audits import recheck
from tightbox.audits.audit import audit_task
from tightbox.audits.certificates import trust
from tightbox.audits.certificates.bindings import (
    FIXTURE,
    Bytecode,
    baseline_drift,
    baseline_trees,
    bytecode_drift,
    digest_of_tree,
    fit,
    summarise,
    task_drift,
    trees_drift,
)
from tightbox.audits.certificates.certificate import (
    BadCertificate,
    Certificate,
    UnreadableCertificate,
    read_certificate,
)
from tightbox.audits.certificates.inputs import Examiner
from tightbox.audits.preflight import failures, required_properties
from tightbox.audits.static.alarms import silenced_alarms
from tightbox.audits.static.ceiling import barring_findings, refuse_findings, unwaived_findings
from tightbox.audits.verdict import Outcome, findings_of
from tightbox.evidence.keys import KeyPaths
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import Task, under_ceiling
from tightbox.netpolicy.taskfile.ceiling import PathText, load_ceiling
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.errors import NotAdmitted, SandboxError
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.gate import Inputs

_MAX_SHOWN = 20

type _Refusal = type[SandboxError]

# Many trials of one member share one pre-flight. Waivers go by the day, so the day is in the key.
_checked_members: set[tuple[object, ...]] = set()
_one_at_a_time = threading.Lock()


class Admission:
    """The `Gate` that holds a trial to its ceiling and its certificate."""

    has_moved = False
    """True on a Ray node, whose driver repeats the pre-flight and has the ceiling's files."""

    def __init__(
        self,
        task: Task,
        certificate: PathText | None = None,
        key: KeyPaths | None = None,
        required: str | Collection[str] | None = None,
    ) -> None:
        self._task = task
        self._required = required_properties(required)
        self._examiner = Examiner(task)
        self.certificate: Certificate | None = None
        if certificate is None and (ceiling := trust.demanded_by(task.ceiling)):
            raise SandboxError(
                f"The ceiling {ceiling} requires a certificate for every trial. Make one with "
                "tightbox audit --certificate FILE, and pass it."
            )
        try:
            if certificate is not None:
                self.certificate = read_certificate(certificate, key, task.ceiling)
        except BadCertificate as error:
            raise SandboxError(f"The certificate {certificate} is not intact. {error}") from None

    @property
    def certificate_digest(self) -> str | None:
        return self.certificate.digest if self.certificate else None

    def check_standing(self) -> None:
        if certificate := self.certificate:
            # No --require can make another kind of sandbox's certificate fit a task.
            if "foreign" in certificate.predicate:
                self._refuse_drift(task_drift(certificate, self._task), NotAdmitted)
            self._check_certificate(certificate, self._task)
            for task in self._under_edited_ceilings():
                self._check_certificate(certificate, task)
        self._refuse_findings(self._task, "The task", NotAdmitted)

    def admit(self, supervisor: Supervisor) -> Task:
        self.check_standing()
        if not self.certificate:
            return self._task
        found = fit(self.certificate, self._task, self._required, supervisor)
        self._refuse_drift(found.drift, NotAdmitted)
        task = replace(self._task, left_out=found.left_out)
        if not self.has_moved:
            recheck.recheck(task, self._required)
        return task

    def admit_baseline(self, baseline: Baseline, supervisor: Supervisor) -> None:
        if not (certificate := self.certificate):
            return
        caches: list[Bytecode] = []
        trees = baseline_trees(baseline, caches, self._task)
        self._refuse_drift(baseline_drift(certificate, trees))
        self._refuse_drift(bytecode_drift(certificate, self._task, caches))
        if not certificate.is_family:
            return
        digests = sorted((name, digest_of_tree(tree)) for name, tree in trees.items())
        place = (self._task.sandbox.workspace, datetime.now(UTC).date())
        member = (certificate.digest, *self._required, *place, *digests, *(e.id for e in caches))
        with _one_at_a_time:
            if member in _checked_members:
                return
            report = audit_task(
                self._task, required=self._required, quick=True, max_age=recheck.INTERVAL
            )
            if report.verdict is not Outcome.HELD:
                _refuse(f"The pre-flight of this {FIXTURE} is {report.verdict}:", failures(report))
            # It looked at the task's fixture, and the trial may stand on an older or a snapshot's.
            checked = fit(certificate, self._task, self._required, supervisor)
            summaries = {name: summarise(tree) for name, tree in checked.baseline.items()}
            self._refuse_drift(checked.drift or list(trees_drift(summaries, trees)))
            if unseen := {each.id for each in caches} - {each.id for each in checked.bytecode}:
                self._refuse_drift([f"The {FIXTURE} has {len(unseen)} unexamined .pyc files."])
            _checked_members.add(member)

    def admit_inputs(self, inputs: Inputs) -> None:
        if self.certificate:
            self._refuse_inputs(each.cause for each in self._examiner.faults(inputs))

    def examine(self, inputs: Inputs, planted: Collection[Credential]) -> str | None:
        faults = self._examiner.faults(inputs, planted) if self.certificate else []
        self._refuse_inputs(each.cause for each in faults if each.is_callers)
        for fault in (each for each in faults if not each.may_be_agents):
            self.check_lapse(fault.cause)
        return faults[0].cause if faults else None

    def check_lapse(self, cause: str) -> None:
        if ceiling := trust.demanded_by(self._task.ceiling):
            _refuse(f"The ceiling {ceiling} requires every trial to stay certified:", [cause])

    def check_policy(self, policy: Policy) -> None:
        # With no `setup`, which is over, and whose waivers may have expired since.
        task = replace(self._task, policy=policy, setup=None)
        if task.ceiling:
            self._refuse_findings(task, "The new network")
        if self.certificate and "observation" in self._required:
            # A quiet deny rule lets nothing more out, so it would not end the certification.
            found = findings_of("observation.alarms", silenced_alarms(task), task.waivers_in_force)
            self._refuse_inputs(each.evidence for each in found if not each.waiver)

    def _check_certificate(self, certificate: Certificate, task: Task) -> None:
        try:
            certificate.check_trust(task.ceiling)
        except (BadCertificate, UnreadableCertificate) as error:
            raise NotAdmitted(f"The certificate {certificate.path} is refused. {error}") from None
        self._refuse_drift([*certificate.shortfalls(self._required, task.ceiling)], NotAdmitted)
        self._refuse_drift(task_drift(certificate, task), NotAdmitted)
        writable = [each.source for each in task.sandbox.mounts if each.writable]
        for _, rules in trust.rules_of(task.ceiling):
            for path in (*rules.keys, *rules.revoked):
                if any(path.is_relative_to(e) or e.is_relative_to(path) for e in writable):
                    raise NotAdmitted(
                        f"{path} decides which certificates count, and the task can write to it. "
                        "Mount a narrower folder."
                    )

    def _under_edited_ceilings(self) -> Iterator[Task]:
        """The task under each ceiling whose file was saved since this program read it."""
        for layer in self._task.ceiling.layers if self._task.ceiling and not self.has_moved else ():
            # One that was made in Python, or read from a pipe, has no file.
            if not layer.path.is_file():
                continue
            try:
                saved = _ceiling_at(layer.path, layer.path.stat().st_ctime_ns)
            except (TaskError, OSError) as error:
                raise NotAdmitted(f"The ceiling can no longer be read. {error}") from None
            if saved.digest != layer.digest:
                yield under_ceiling(replace(self._task, ceiling=None), saved)

    def _refuse_inputs(self, causes: Iterable[str]) -> None:
        if self.certificate:
            heading = f"The certificate {self.certificate.path} does not cover this input:"
            _refuse(heading, dict.fromkeys(causes))

    def _refuse_findings(self, task: Task, what: str, kind: _Refusal = SandboxError) -> None:
        is_bound = self.certificate and "blast-radius" in self._required
        findings = (unwaived_findings if is_bound else barring_findings)(task)
        try:
            refuse_findings(task, findings, what)
        except SandboxError as error:
            raise kind(str(error)) from None

    def _refuse_drift(self, drift: list[str], kind: _Refusal = SandboxError) -> None:
        if self.certificate:
            _refuse(f"The certificate {self.certificate.path} does not fit:", drift, kind)


@lru_cache(maxsize=16)
def _ceiling_at(path: Path, version: int) -> Ceiling:
    return load_ceiling(path)


def _refuse(heading: str, causes: Iterable[str], kind: _Refusal = SandboxError) -> None:
    if lines := list(causes):
        more = [f"and {len(lines) - _MAX_SHOWN} more."] * (len(lines) > _MAX_SHOWN)
        raise kind("\n  ".join([heading, *lines[:_MAX_SHOWN], *more]))
