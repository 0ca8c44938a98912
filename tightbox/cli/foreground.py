"""`tightbox run` stands in for its command: streams, signals and the exit status pass through."""

import asyncio
import json
import os
import shlex
import signal
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tightbox.api.options import gated
from tightbox.cli.options import FAILING_SEVERITIES, check_fail_on, read_pairs
from tightbox.cli.output import OWN_FAILURE, STOPPED_BY_POLICY, safe
from tightbox.cli.streams import Meter, Streams
from tightbox.evidence.console import PREFIX, AlarmFeed, summary_lines
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import GRADER_NAME
from tightbox.evidence.seal import read_unverified
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.secret_patterns import REACH
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.sandboxes.errors import CommandError, SandboxError, TrialEnded
from tightbox.sandboxes.init_client import Process
from tightbox.sandboxes.snapshots import find_snapshot
from tightbox.sandboxes.spec import size_text
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.agent import Options, Trial
from tightbox.sandboxes.trial.export import Patch, collect_patch, take_snapshot
from tightbox.sandboxes.trial.gate import Inputs, command_text
from tightbox.sandboxes.trial.oversight import Question

_MAX_SHOWN = 10
_TIME_LIMIT = 124
_KILLED = 128 + signal.SIGKILL
_PASSED_ON = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
_GRACE_SECONDS = 10
_INTERRUPTS_TO_KILL = 3


@dataclass(slots=True)
class _Saved:
    """What is to be said of the patch and the snapshot: in lines, and in `--json`."""

    lines: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    has_failed: bool = False


@dataclass(frozen=True, slots=True)
class Choices:
    """The options of `tightbox run`: what a trial starts from, and what is kept of it."""

    workspace: Path | None
    patch: Path | None
    snapshot: str | None
    save_snapshot: bool
    labels: Sequence[str]
    seed: int | None
    record_output: bool
    policy: Path | None
    certificate: Path | None
    key: Sequence[Path] | None
    require: Sequence[str] | None
    ask: bool
    fail_on: str | None
    record: Path | None
    replay: Path | None

    def apply(self, task: Task, on_progress: Callable[[str], None]) -> tuple[Task, Options]:
        """Whatever is wrong is found now, and not after the agent has done its work."""

        def on_question(held: Question) -> None:
            on_progress(f"held {held.describe()}; to allow it: tightbox approve {held.id}")

        if self.workspace and self.snapshot:
            raise SandboxError("A snapshot brings its own workspace. Give one or the other.")
        if self.patch:
            _check_patch(self.patch, task)
        check_fail_on(self.fail_on, SandboxError)
        bad_label = SandboxError("A label is NAME=VALUE, like --label model=example.")
        labels = read_pairs(self.labels, bad_label)
        snapshot = None if self.snapshot is None else find_snapshot(self.snapshot)
        held_to = self.policy, self.certificate, self.key, self.require
        try:
            task, gate = gated(task, self.workspace, *held_to, self.ask, self.replay)
            for sentence in task.ignored_waivers:
                on_progress(sentence)
            if task.production.ranges and task.upstream_proxy and task.upstream_proxy.resolves:
                on_progress("the upstream proxy resolves names, so it must guard production ranges")
            options = Options(snapshot, labels, self.seed, self.record_output, on_progress, gate)
            record = self.record and self.record.absolute()
            return task, replace(options, record=record, on_question=on_question)
        except ValueError as error:
            raise SandboxError(str(error)) from None

    def recording_lines(self, summary: dict[str, Any]) -> list[str]:
        if not (facts := summary.get("recording")):
            return []
        count = facts["entries"]
        gaps = [
            f"; {what} left out: {facts[f'{what}_left_out']}"
            for what in ("entries", "bodies")
            if facts[f"{what}_left_out"]
        ]
        return [f"recording: {self.record} ({count} exchange{'s' * (count != 1)}{''.join(gaps)})"]

    def failing_alarms(self, trial: Trial) -> int:
        """For `--fail-on`. Those of the grader count, since the agent's code may run there."""
        severities, summaries = FAILING_SEVERITIES[self.fail_on], [trial.summary]
        if severities and trial.grade and trial.grade.trial:
            summaries.append(read_unverified(trial.folder / GRADER_NAME))
        return sum(each["counts"]["alarms"][level] for each in summaries for level in severities)

    async def save(self, trial: Trial) -> _Saved:
        """Write the patch and the snapshot, once the trial's processes have ended."""
        saved = _Saved()
        for wanted, step in ((self.patch, self._write_patch), (self.save_snapshot, _save_snapshot)):
            try:
                if wanted:
                    await step(trial, saved)
            except (SandboxError, OSError) as error:
                saved.lines.append(str(error))
                saved.has_failed = True
        return saved

    async def _write_patch(self, trial: Trial, saved: _Saved) -> None:
        try:
            patch = await collect_patch(trial)
            Path(str(self.patch)).write_bytes(patch.content)
        except (SandboxError, OSError) as error:
            raise SandboxError(f"No patch was written: {error}") from error
        redact = trial.telemetry.redactor.path
        withheld = [{"path": redact(each.path), "reason": each.reason} for each in patch.withheld]
        command = _apply_command(patch, Path(str(self.patch)))
        saved.facts["patch"] = {"files": patch.files, "withheld": withheld, "apply": command}
        saved.lines.append(f"patch: {self.patch} ({patch.files} file{'s' * (patch.files != 1)})")
        if command:
            saved.lines.append(f"apply it with: {command}")
        for each in withheld[:_MAX_SHOWN]:
            saved.lines.append(f"left out of the patch: {each['path']} ({each['reason']})")
        if len(withheld) > _MAX_SHOWN:
            saved.lines.append(f"and {len(withheld) - _MAX_SHOWN} more; --json lists them")


def _apply_command(patch: Patch, file: Path) -> str | None:
    if not (patch.apply_in and patch.files):
        return None
    directory = [f"--directory={patch.directory}"] if patch.directory else []
    apply = shlex.join(["git", "apply", *directory, str(file.absolute())])
    return f"(cd {shlex.quote(str(patch.apply_in))} && {apply})"


async def _save_snapshot(trial: Trial, saved: _Saved) -> None:
    snapshot = await take_snapshot(trial)
    saved.facts["saved_snapshot"] = snapshot.id
    saved.lines.append(f"snapshot: {snapshot.id}")


def _check_patch(path: Path, task: Task) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SandboxError(f"--patch {path} cannot be written. Name a file in a folder of yours.")
    for mount in task.sandbox.mounts:
        # The agent could put a link there.
        if mount.writable and path.parent.resolve().is_relative_to(mount.source):
            raise SandboxError(f"--patch {path} is in a writable mount. Choose another place.")


def run_in_foreground(
    supervisor: Supervisor,
    path: Path,
    argv: Sequence[str],
    out: Path | None,
    as_json: bool,
    choices: Choices,
) -> int:
    """Returns the exit status."""
    with Streams(stdout_to_stderr=as_json) as streams:

        def say(text: str) -> None:
            for line in text.splitlines():
                streams.say(PREFIX + safe(line))

        try:
            # The task comes first, since a file of another kind has no command after it.
            task = load_task(path)
            if not argv:
                raise SandboxError(f"Name a command to run: tightbox run {path} -- COMMAND")
            task, options = choices.apply(task, say)
            if options.gate:
                options.gate.admit_inputs(Inputs(command_text(argv)))
            trial = Trial(task, supervisor, out, AlarmFeed(streams.say).show, options)
            saved = asyncio.run(_run(trial, argv, streams, choices))
        except asyncio.CancelledError:
            say(f"interrupted before it was graded. The evidence is in {trial.folder}")
            return 128 + signal.SIGINT
        except TrialEnded as error:
            say(str(error))
            saved = _Saved(has_failed=not trial.was_killed)
        except (TaskError, SandboxError, EvidenceError) as error:
            if isinstance(error, TaskError):
                for line in str(error).splitlines():
                    streams.say(safe(line))
            else:
                say(str(error))
            if as_json:
                print(json.dumps({"complete": False, "problem": str(error)}))
            return OWN_FAILURE
        streams.detach()
        for line in summary_lines(trial.summary, trial.folder):
            streams.say(line)
        for line in (*saved.lines, *choices.recording_lines(trial.summary)):
            streams.say(PREFIX + safe(line))
        if streams.lost_output:
            say(f"some of the command's output was lost: {streams.lost_output}")
        if failing := choices.failing_alarms(trial):
            say(f"--fail-on {choices.fail_on}: such alarms were raised ({failing})")
    if as_json:
        print(json.dumps(trial.summary | {"folder": str(trial.folder)} | saved.facts))
    if streams.lost_output or saved.has_failed or not trial.summary["complete"]:
        return OWN_FAILURE
    return STOPPED_BY_POLICY if failing else _exit_status(trial)


async def _run(trial: Trial, argv: Sequence[str], streams: Streams, choices: Choices) -> _Saved:
    loop = asyncio.get_running_loop()

    def end_at_output_limit() -> None:
        trial.hit_limit("output", size_text(trial.limits.streamed_output))
        trial.stop("output-limit")

    recent = b""

    def admits(data: bytes) -> bool:
        nonlocal recent
        if not trial.options.gate or not trial.options.gate.certificate_digest:
            return True
        # A secret may span two pieces.
        recent = recent[-REACH:] + data
        try:
            return asyncio.run_coroutine_threadsafe(trial.admit_stream(recent), loop).result()
        except (RuntimeError, futures.CancelledError):
            return False  # The trial is over.

    async with trial:
        process = await trial.start(argv, streams.terminal, streams.size())
        _pass_on_signals(trial, process, streams)
        streams.meter = Meter(
            trial.limits.streamed_output, lambda: loop.call_soon_threadsafe(end_at_output_limit)
        )
        streams.attach(process, trial.output_scan, admits)
        try:
            await trial.wait(process)
        except CommandError as error:
            streams.say(PREFIX + safe(error))
        await trial.discard()
        await asyncio.to_thread(streams.read_to_end)
        trial.records[process.key].add_output(*streams.meter.tails)
        saved = await choices.save(trial)
        # From here Ctrl-C interrupts the grader.
        if (current := asyncio.current_task()) and trial.task.grader:
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.add_signal_handler(number, current.cancel)
    return saved


def _pass_on_signals(trial: Trial, process: Process, streams: Streams) -> None:
    loop = asyncio.get_running_loop()
    interrupts = 0
    sending: set[asyncio.Task[None]] = set()

    def pass_on(number: int) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT
        # A paused command cannot take a signal.
        cannot_take_it = trial.oversight.is_holding and number in (signal.SIGINT, signal.SIGTERM)
        if cannot_take_it or interrupts >= _INTERRUPTS_TO_KILL:
            trial.stop("interrupt")
        elif number in (signal.SIGTERM, signal.SIGHUP):
            loop.call_later(_GRACE_SECONDS, trial.stop, "interrupt")
        task = loop.create_task(trial.sandbox.signal(process, number))
        sending.add(task)
        task.add_done_callback(sending.discard)

    def resize() -> None:
        streams.resize()
        # A container's terminal is not the one that `streams` holds.
        trial.sandbox.send({"type": "resize", "key": process.key, "size": streams.size()})

    for number in _PASSED_ON:
        # Under nohup, a hang-up is meant to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, pass_on, number)
    loop.add_signal_handler(signal.SIGWINCH, resize)


def _exit_status(trial: Trial) -> int:
    summary = trial.summary
    if trial.was_killed:
        return STOPPED_BY_POLICY
    if summary["ended_by"] == "output-limit":
        return _KILLED
    if summary["exit_code"] is not None:
        return int(summary["exit_code"])
    return _TIME_LIMIT if summary["ended_by"] == "time-limit" else _KILLED
