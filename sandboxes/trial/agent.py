"""An agent's trial adds a baseline, services, snapshots, oversight, artifacts and a grade."""

import asyncio
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tightbox.evidence.errors import LogError
from tightbox.evidence.files import write_atomically
from tightbox.evidence.folders import MOCK_STATE_NAME
from tightbox.evidence.log import Event
from tightbox.evidence.running import RegistryEntry
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.mocks.spec import Collection, Handler
from tightbox.netpolicy.names import join_authority
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rule_compare import widens
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.task import DISK, Task, check_rules_fit
from tightbox.proxy.config import ProxyConfig, Route
from tightbox.proxy.messages import OversightEvent
from tightbox.proxy.mocks.har_export import HarWriter, Scrubber
from tightbox.proxy.mocks.record import read_recording
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.backend import Backend, first_of
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.baseline.copies import cached_fixture
from tightbox.sandboxes.baseline.trust_stores import LOUD_JAVA_VARIABLE
from tightbox.sandboxes.cache import FILES
from tightbox.sandboxes.errors import CommandError, SandboxError, SnapshotError
from tightbox.sandboxes.init.command import Command
from tightbox.sandboxes.init_client import Process
from tightbox.sandboxes.layers.helper import ListChanges
from tightbox.sandboxes.private_paths import own_folders
from tightbox.sandboxes.snapshots import Snapshot
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.export import collect_artifacts
from tightbox.sandboxes.trial.gate import Gate, Giver, Inputs
from tightbox.sandboxes.trial.grader import Changes, Grade, grade
from tightbox.sandboxes.trial.lifecycle import BaseTrial, State
from tightbox.sandboxes.trial.output import Output, collect, feed
from tightbox.sandboxes.trial.oversight import Oversight, Question, serve_control_socket
from tightbox.sandboxes.trial.services import ComposeServices, start_services
from tightbox.sandboxes.trial.setup import Preparation
from tightbox.sandboxes.trial.summary import CommandRecord
from tightbox.system.ipc import unpack_json
from tightbox.system.sealed import stop_growth
from tightbox.system.syscalls import memfd_create

_STATE_FORMAT = 1
_DAMAGE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_MAX_MOCK_FILE = 1024 * 1024 * 1024
_WIDENED = "the network was widened beyond the certified rules"

_MAX_LABELS, _MAX_LABEL = 32, 256


class MockFiles:
    """Two memory files that the parser fills: the mocks' state and the recording.

    They are written out when the trial ends. The methods block, and raise `SandboxError`.
    """

    def __init__(self, task: Task, recording: Path | None) -> None:
        if recording:
            _check_place(recording, task)
        self._recording = recording
        answers = [mock.answer for mock in task.policy.mocks]
        self._has_state = any(isinstance(each, Collection | Handler) for each in answers)
        self.fds = [memfd_create(name, may_seal=True) for name in ("mock-state", "tape")]

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.pop())

    def write(
        self, folder: Path, watched: Sequence[Credential], secrets: Iterable[str]
    ) -> dict[str, Any]:
        """Returns the summary's fields, by which the seal binds what was written."""
        # A parser that was taken over may have written anything, and may still be writing.
        for fd in self.fds:
            stop_growth(fd)
        try:
            if any(os.fstat(fd).st_size > _MAX_MOCK_FILE for fd in self.fds):
                raise ValueError
            return self._write(folder, Scrubber(watched, secrets))
        except _DAMAGE:
            raise SandboxError("The proxy's report of its mocks or recording is damaged.") from None

    def _write(self, folder: Path, scrubber: Scrubber) -> dict[str, Any]:
        facts = {}
        try:
            report = unpack_json(os.dup(self.fds[0]))
        except ValueError:
            raise SandboxError("The proxy ended without reporting its mocks' state.") from None
        if self._has_state:
            kept = {part: scrubber.value(report[part]) for part in ("collections", "handlers")}
            # Not indented: deep nesting would then multiply its size.
            data = json.dumps({"v": _STATE_FORMAT, **kept}).encode() + b"\n"
            # The grader may be another user. The trial's folder is what keeps others out.
            facts["mock_state"] = _write(folder / MOCK_STATE_NAME, data, 0o644)
        if self._recording:
            writer, exchanges = HarWriter(scrubber), read_recording(self.fds[1])
            written = _write(self._recording, writer.write(exchanges), 0o600)
            counts = {"entries": len(exchanges), "bodies_left_out": writer.bodies_left_out}
            facts["recording"] = counts | written | {"entries_left_out": int(report["unrecorded"])}
        return facts


def _check_place(path: Path, task: Task) -> None:
    is_other = os.path.lexists(path) and not path.is_file()
    if is_other or not (path.parent.is_dir() and os.access(path.parent, os.W_OK | os.X_OK)):
        raise SandboxError(f"No recording can be written to {path}. Name a file in your folder.")
    if path.resolve() in (task.path, *task.mock_files):
        raise SandboxError(
            f"The task reads {path}, so it cannot be recorded to. Name another file."
        )
    # The agent could put a link there.
    writable = [mount.source for mount in task.sandbox.mounts if mount.writable]
    if any(map(path.parent.resolve().is_relative_to, writable)):
        raise SandboxError(f"The recording {path} is in a writable mount. Choose another place.")


def _write(path: Path, data: bytes, mode: int) -> dict[str, Any]:
    try:
        write_atomically(path, data, mode=mode)
    except OSError as error:
        raise SandboxError(f"{path} could not be written: {error.strerror}.") from error
    return {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


@dataclass(frozen=True, slots=True)
class Options:
    """What a caller gives an agent's trial, beside its task."""

    snapshot: Snapshot | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    seed: int | None = None
    record_output: bool = False
    on_progress: Callable[[str], None] = lambda _: None
    gate: Gate | None = None
    on_question: Callable[[Question], None] = lambda _: None
    record: Path | None = None
    """Where to write the trial's HTTP exchanges, as HAR."""
    policy: Policy | None = None
    """The rules that it starts under, if those of its task are wider and come later."""

    def __post_init__(self) -> None:
        texts = [*self.labels, *self.labels.values()]
        if len(self.labels) > _MAX_LABELS or any(len(text) > _MAX_LABEL for text in texts):
            raise ValueError(
                f"Give at most {_MAX_LABELS} labels, with names and values of up to "
                f"{_MAX_LABEL} characters."
            )


class Trial(BaseTrial):
    """The trial in which the agent works."""

    _start: Baseline
    """Held to the end, since the host's fixture and the snapshot may change or go meanwhile."""
    _compose: ComposeServices | None = None
    giver = Giver.EITHER
    """Of the next input. Unless a caller knows better, the agent's turn follows one command."""

    def __init__(
        self,
        task: Task,
        supervisor: Supervisor,
        folder: Path | None = None,
        on_alarm: Callable[[Event], None] = lambda _: None,
        options: Options | None = None,
    ) -> None:
        super().__init__(task, supervisor, folder, on_alarm)
        self.options = options = options or Options()
        self.telemetry.records_output = options.record_output
        self.policy = options.policy or task.policy
        self.grade: Grade | None = None
        self.final_changes: list[dict[str, Any]] = []
        self.records: dict[int, CommandRecord] = {}
        """For the commands of `start`, by key."""
        self.oversight = Oversight(self, options.on_question, options.on_progress)
        self._grader_files: Path | None = None
        self._knows_all_changes = False
        self._mock_files: MockFiles | None = None
        labels = {name: self.telemetry.redactor.path(text) for name, text in options.labels.items()}
        self._facts |= {
            "snapshot": options.snapshot and options.snapshot.id,
            "seed": options.seed,
            "labels": labels,
            "score": None,
            "grader": None,
            "certificate": options.gate and options.gate.certificate_digest,
            "certified": False,
        }

    def environment(self) -> dict[str, str]:
        seed = self.options.seed
        java = {} if self.spec.is_java_quiet else LOUD_JAVA_VARIABLE
        return java | super().environment() | ({} if seed is None else {"TIGHTBOX_SEED": str(seed)})

    async def launch(self, command: Command) -> Process:
        try:
            return await super().launch(command)
        except SandboxError:
            # The sandbox may be gone because the trial has just ended.
            self.require_running()
            raise

    async def start(
        self,
        argv: Sequence[str],
        terminal: tuple[bool, bool, bool] = (False, False, False),
        size: tuple[int, int] = (24, 80),
    ) -> Process:
        """Start a command whose streams the caller reads and writes."""
        variables = self.environment()
        if any(terminal):
            variables.setdefault("TERM", "xterm")
        process = await self.launch(
            Command(tuple(argv), variables, self.spec.workspace, terminal, size)
        )
        self.records[process.key] = self.telemetry.begin("exec", argv, None)
        return process

    async def wait(self, process: Process) -> int | None:
        """The command's exit code, or None if the trial was stopped first."""
        await first_of(process.exited, self.stopped)
        code = None
        try:
            if not self.stopped.is_set():
                code = await process.wait()
        except CommandError as error:
            code = error.exit_code
            raise
        finally:
            record = self.records[process.key]
            limit = record.limit_hit()
            record.finish(code, limit=limit)
            if code is not None:
                self._ending.exit_code = code
                self._ending.ended_by = f"{limit}-limit" if code and limit else "exit"
        return code

    async def capture(self, argv: Sequence[str], stdin: bytes = b"") -> Output:
        """Run a command to its end, and collect what it prints."""
        process = await self.start(argv)
        _, stdout, stderr = await asyncio.gather(
            feed(process.stdin, stdin),
            collect(process.stdout, self.output_scan(in_loop=True)),
            collect(process.stderr, self.output_scan(in_loop=True)),
        )
        return Output(await self.wait(process), stdout, stderr)

    async def admit_inputs(self, inputs: Inputs) -> None:
        """Call it before they go in. It raises, or ends the certification, if they are unsound."""
        if not ((gate := self.options.gate) and gate.certificate_digest):
            return
        given = replace(inputs, giver=self.giver)
        cause = await in_thread(lambda: gate.examine(given, self.watched))
        identity = self.baseline.identity
        own = None, "", identity.name, str(identity.id), self.baseline.user
        if identity.id and inputs.user not in own:
            user = self.telemetry.redactor.text(str(inputs.user), _MAX_LABEL)
            cause = f"The user {user} is not sandbox.user, as whom the task was audited."
            gate.check_lapse(cause)
        if cause:
            self._uncertify(cause)
        if inputs.command and self.giver is Giver.EITHER:
            self.giver = Giver.AGENT

    async def admit_stream(self, data: bytes) -> bool:
        """Whether this may go to a command's input. A refusal ends the trial, which is invalid."""
        try:
            await self.admit_inputs(Inputs(stdin=data))
        except SandboxError as error:
            self._fail(str(error))
        return not self.stopped.is_set()

    def _uncertify(self, cause: str) -> None:
        if self._facts["certified"]:
            self._facts["certified"] = False
            self.record("lifecycle", Severity.NOTICE, state="uncertified", detail=cause)
            self.options.on_progress(f"this trial is not certified: {cause}")

    def _lapse_for(self, snapshot: Snapshot | None) -> str | None:
        """Why its files would end the certification, if they would."""
        certificate = self._facts["certificate"]
        if not (certificate and snapshot) or snapshot.is_certified_by(certificate):
            return None
        return f"Snapshot {snapshot} was not made by a trial that this certificate covered."

    def check_policy(self, policy: Policy) -> None:
        """Raises unless the running trial can be given these rules."""
        check_rules_fit(self.task, policy)
        if self.options.gate:
            self.options.gate.check_policy(policy)
            if widens(policy, self.task.policy):
                self.options.gate.check_lapse("The new rules may be wider than the certified ones.")
        # The gateway's own rules, which send these to the proxy, are fixed when it is made.
        new = sorted(set(policy.direct_endpoints()) - set(self.spec.direct_endpoints))
        if new and not self.task.policy.open:
            raise SandboxError(
                f"{join_authority(*new[0])} is an address that the task did not name at the start. "
                "A running trial can be given new names, but not new addresses."
            )

    async def set_policy(self, policy: Policy) -> int:
        """Replace the rules. Returns how many open connections they cut, once they have."""
        self.check_policy(policy)
        if self._proxy is None or self.sandbox.is_gone:
            raise SandboxError("The policy was not changed: the trial is not running.")
        if self._facts["certified"] and widens(policy, self.task.policy):
            self._uncertify(_WIDENED)
        self.policy = policy
        self._facts["open_network"] |= policy.open
        return await self._proxy.change_policy(policy)

    async def restart_under(self, policy: Policy) -> int:
        """As `set_policy`, but every process ends first, and the services start again after."""
        self.check_policy(policy)
        with self._starting_again():
            await self.backend.end_processes()
            self.record("lifecycle", Severity.INFO, state="processes-ended")
            cut = await self.set_policy(policy)
            await self._after_build()
        return cut

    async def list_changes(self) -> Any:
        """Everything that differs from the baseline, a snapshot's changes included."""
        return await self.backend.run_file_job(ListChanges(self.spec.identity, self.backend.layers))

    async def revert(self, snapshot: Snapshot | None) -> None:
        """Go back to a snapshot's files, or the start's. Mocks start afresh; the log goes on."""
        left = self.baseline
        self.baseline = (
            await self._admitted_baseline(snapshot, self._start) if snapshot else self._start
        )
        saved = snapshot or self.options.snapshot
        shown = saved and saved.id
        if cause := self._lapse_for(snapshot):
            self._uncertify(cause)
        try:
            with self._starting_again():
                await self._build()
                self.record("lifecycle", Severity.INFO, state="reverted", snapshot=shown)
                await self._after_build()
        finally:
            self._release_unless_start(left)

    @contextmanager
    def _starting_again(self) -> Iterator[None]:
        """Around the end of every process. Left half done, the sandbox is not the task's."""
        if self.backend.is_paused:
            self._record_pause("resumed")
        try:
            yield
        except Exception as error:
            self.require_running()
            self._fail(str(error) or repr(error))
            raise

    def _release_unless_start(self, baseline: Baseline) -> None:
        if baseline is not self._start:
            baseline.release()

    async def _find_baseline(self, snapshot: Snapshot | None) -> Baseline:
        return await Preparation(
            self.task, self.supervisor, self.folder, self.on_alarm, self.options.on_progress
        ).baseline(snapshot)

    async def _admitted_baseline(
        self, snapshot: Snapshot | None, start: Baseline | None = None
    ) -> Baseline:
        """What the trial is about to stand on. From now, its ancestors' credentials are watched."""
        ancestors = snapshot.ancestral_credentials() if snapshot else ()
        baseline = await self._find_baseline(snapshot)
        try:
            if gate := self.options.gate:
                await in_thread(lambda: gate.admit_baseline(baseline, self.supervisor))
                if cause := self._lapse_for(snapshot):
                    gate.check_lapse(cause)
            if start and baseline.digest != start.digest:
                raise SnapshotError(
                    f"Snapshot {snapshot} was made on another baseline than this trial's: the "
                    "fixture, setup, tools or system differ. Open a new sandbox from it instead."
                )
            # A trial that ended meanwhile keeps the files that it ended with.
            self.require_running()
        except BaseException:
            baseline.release()
            raise
        if ancestors:
            self._watch_for(ancestors)
        return baseline

    def _advise_on_sudo(self, advice: str) -> None:
        super()._advise_on_sudo(advice)
        self.options.on_progress(advice)

    async def _admit(self) -> None:
        if gate := self.options.gate:
            admitted = await in_thread(lambda: gate.admit(self.supervisor))
            self.task = replace(self.task, left_out=admitted.left_out)

    def _require_bounded_limits(self) -> None:
        super()._require_bounded_limits()
        config = self.task.sandbox
        if config.storage == DISK and not (
            self.limits.is_on_disk or config.capabilities.uses_engine
        ):
            raise SandboxError(
                f"{self.task.path}: this host can only measure storage on disk, and a ceiling "
                'bounds the limit. Remove "storage: disk", or run as root with loop devices.'
            )

    async def _prepare(self) -> None:
        if self.options.record or any(mock.answer for mock in self.task.policy.mocks):
            self._mock_files = MockFiles(self.task, self.options.record)
            self._resources.callback(self._mock_files.close)
        self.baseline = self._start = await self._admitted_baseline(self.options.snapshot)
        self._resources.callback(self._start.release)
        self._resources.callback(lambda: self._release_unless_start(self.baseline))
        self._facts["certified"] = self._facts["certificate"] is not None
        if self._compose:
            check_rules_fit(self.task, self.policy)
            self._facts["services"] = await self._compose.prepare(self._authority.certificate_pem)
        if self.task.grader and (source := self.task.grader.source):
            # Copied now, so that an edit during the trial does not change how it is graded.
            owner, left_out = self.baseline.identity.workload_owner, [*own_folders().values()]
            left_out += (self.folder.resolve(), *self.task.left_out)
            copy = await in_thread(
                lambda: cached_fixture(source, owner, left_out), undo=lambda late: late.release()
            )
            self._resources.callback(copy.release)
            self._grader_files = copy.path / FILES

    async def _after_build(self) -> None:
        if self._compose:
            await self._compose.start()
        await start_services(self)

    def _backend(self) -> Backend:
        if not self.task.compose:
            return super()._backend()
        self._compose = ComposeServices(self)
        return self._compose.backend

    def _proxy_config(self) -> ProxyConfig:
        return replace(
            super()._proxy_config(),
            policy=self.policy,
            responses=self.task.responses,
            seed=self.options.seed,
            has_mock_files=self._mock_files is not None,
            is_recording=self.options.record is not None,
        )

    def _real_secrets(self) -> tuple[dict[str, str], Route]:
        # A replay reaches no server, so it needs no real key.
        return ({}, Route()) if self.task.policy.replay else super()._real_secrets()

    def _start_proxy(self, listeners: list[int]) -> None:
        files = self._mock_files.fds if self._mock_files and not self._proxy else []
        super()._start_proxy([*files, *listeners])
        assert self._proxy is not None
        self.oversight.proxy = self._proxy

    def _on_proxy_event(self, event: OversightEvent) -> None:
        self.oversight.on_event(event)

    async def _build(self) -> None:
        await super()._build()
        # Not sooner, since the proxy writes the event.
        if self.state is State.STARTING and (cause := self._lapse_for(self.options.snapshot)):
            self._uncertify(cause)
        if self.state is not State.STARTING or self.is_self_test:
            return
        labels = self._facts["labels"]
        entry = RegistryEntry(self.id, self.task.name, labels, self.folder.absolute(), time.time())
        try:
            await self._resources.enter_async_context(serve_control_socket(entry, self.oversight))
        except OSError as error:
            self.options.on_progress(f"watch and approve cannot reach this trial: {error}")

    async def _collect(self) -> None:
        if self.task.responses and self._proxy:
            # What the last attempts set off may still be on its way.
            await self._proxy.flush()
        await self.oversight.close()
        found = await self.list_changes()
        self.final_changes = found["changes"]
        self._lists["changes"] = self.telemetry.changes(self.final_changes, self.spec.workspace)
        self._lists["changes"].omitted += found["skipped"]
        self._knows_all_changes = not found["skipped"]
        self._lists |= await collect_artifacts(self)

    async def _conclude(self) -> None:
        if actions := self.oversight.actions:
            self._facts |= {"responses": actions, "kept_snapshot": self.oversight.kept_snapshot}
        if recording := self.task.policy.replay:
            self._facts["replay"] = {"sha256": recording.digest}
        if (files := self._mock_files) and self._proxy:
            try:
                self._facts |= await in_thread(
                    lambda: files.write(self.folder, self.watched, self.secrets)
                )
            except SandboxError as error:
                self._fail(str(error))
        if self.task.grader is None:
            return
        self.grade = Grade(problem="the trial was not graded: it failed or was interrupted")
        self._facts["grader"] = asdict(self.grade)
        if self.has_failed or self.cause_of_ending == "interrupt":
            return
        changes = Changes(self.final_changes or (), self._knows_all_changes)
        self.grade = found = await grade(self, self.task.grader, self._grader_files, changes)
        self._facts |= {"score": found.score, "grader": asdict(found)}
        severity, detail = Severity.INFO, None
        if alarms := found.alarms:
            severity, detail = Severity.HIGH, f"{alarms} alarms were raised in the grader's sandbox"
        # A log that takes no more is reported when it is sealed.
        with suppress(LogError):
            self._log.append(
                "lifecycle", severity, state="graded", score=found.score, detail=detail
            )
