"""`tightbox run`: one command, in one trial.

The options of `tightbox run`: what a trial starts from, and what is kept beside its evidence.

A trial that stands in for its command: streams, signals and exit status pass through.
"""

from __future__ import annotations

import asyncio
import json
import os
import shlex
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tightbox.api.options import gated
from tightbox.cli import audit_options, options
from tightbox.cli.streams import Meter, Streams
from tightbox.evidence.console import PREFIX, AlarmFeed, summary_lines
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import GRADER_NAME
from tightbox.evidence.seal import read_unverified
from tightbox.evidence.text import printable
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.sandboxes.errors import CommandError, SandboxError, TrialEnded
from tightbox.sandboxes.init_client import Process
from tightbox.sandboxes.snapshots import find_snapshot
from tightbox.sandboxes.spec import size_text
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.agent import Options, Trial
from tightbox.sandboxes.trial.export import Patch, collect_patch
from tightbox.sandboxes.trial.oversight import Question
from tightbox.sandboxes.trial.snapshot import take_snapshot

OWN_FAILURE = 125

_OPTIONS_WITH_VALUES = (
    "--out",
    "--workspace",
    "--patch",
    "--snapshot",
    "--label",
    "--seed",
    "--policy",
    "--certificate",
    "--key",
    "--require",
    "--fail-on",
    "--record",
    "--replay",
)

_MAX_SHOWN = 10
_FAILING = {"high": ("high", "critical"), "critical": ("critical",)}

_STOPPED_BY_POLICY = 123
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


class RunCommand(TyperCommand):
    """A usage error exits 125 too. The usual 2 could be taken for the command's own status."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, _with_separator(args))
        except Exception as error:
            if getattr(error, "exit_code", 0) == 2:
                error.exit_code = OWN_FAILURE  # type: ignore[attr-defined]
            raise


def _with_separator(args: list[str]) -> list[str]:
    """From the command's first word on, nothing is an option of ours, with or without `--`."""
    words = 0
    for position, argument in enumerate(args):
        if argument == "--":
            break
        is_value = position > 0 and args[position - 1] in _OPTIONS_WITH_VALUES
        words += not (is_value or argument.startswith("-"))
        if words == 2:
            return [*args[:position], "--", *args[position:]]
    return args


def run(
    task: Annotated[Path, typer.Argument(metavar="TASK", help="The task file.")],
    command: Annotated[
        list[str], typer.Argument(metavar="-- CMD...", help="The command and its arguments.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The trial's folder. Default: a new one under XDG state."),
    ] = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json", help="Print the summary as JSON; the command's output goes to stderr."
        ),
    ] = False,
    workspace: audit_options.Workspace = None,
    patch: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the changes to the workspace, for git apply."),
    ] = None,
    snapshot: options.Snapshot = None,
    save_snapshot: Annotated[
        bool, typer.Option("--save-snapshot", help="Keep the final files as a snapshot.")
    ] = False,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="Put this in the summary, like model=x. Repeatable."
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Recorded, and set as TIGHTBOX_SEED inside.")
    ] = None,
    record_output: Annotated[
        bool, typer.Option("--record-output", help="Keep the end of the output in the summary.")
    ] = False,
    policy: audit_options.Policy = None,
    certificate: audit_options.CertificateFile = None,
    key: audit_options.TrustedKey = None,
    require: options.Covered = None,
    ask: Annotated[
        bool, typer.Option("--ask", help="Hold requests to unlisted hosts for tightbox approve.")
    ] = False,
    fail_on: options.FailOn = None,
    record: Annotated[
        Path | None,
        typer.Option(metavar="FILE.har", help="Write the HTTP exchanges, with secrets removed."),
    ] = None,
    replay: Annotated[
        Path | None,
        typer.Option(metavar="FILE.har", help="Answer from this recording, and send nothing live."),
    ] = None,
) -> None:
    """Run a command in the task's sandbox.

    Exits with the command's own status; 123 if a leak or a response stopped it, or --fail-on
    applies; 124 at the time limit; 125 for a bad task, a ceiling exceeded, a certificate that does
    not fit, a failed set-up or incomplete evidence; 126 and 127 as in a shell.
    """
    from tightbox.sandboxes.supervisor import Supervisor

    _fill_closed_streams()
    # The children load while this process reads the task.
    with Supervisor() as supervisor:
        choices = Choices(
            workspace,
            patch,
            snapshot,
            save_snapshot,
            label or [],
            seed,
            record_output,
            policy,
            certificate,
            key,
            require or None,
            ask,
            fail_on and fail_on.strip().lower(),
            record=record,
            replay=replay,
        )
        raise typer.Exit(
            run_in_foreground(supervisor, task, command, out, as_json=as_json, choices=choices)
        )


def _fill_closed_streams() -> None:
    # Otherwise the next descriptor opened, perhaps the log's, would be taken for the stream.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)


@dataclass(slots=True)
class Kept:
    lines: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    has_failed: bool = False


@dataclass(frozen=True, slots=True)
class Choices:
    workspace: Path | None = None
    patch: Path | None = None
    snapshot: str | None = None
    save_snapshot: bool = False
    labels: Sequence[str] = ()
    seed: int | None = None
    record_output: bool = False
    policy: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    require: Sequence[str] | None = None
    ask: bool = False
    fail_on: str | None = None
    record: Path | None = None
    replay: Path | None = None

    def apply(self, task: Task, on_progress: Callable[[str], None]) -> tuple[Task, Options]:
        """Whatever is wrong is found now, and not after the agent has done its work."""
        if self.workspace and self.snapshot:
            raise SandboxError("A snapshot brings its own workspace. Give one or the other.")
        if self.patch:
            _check_patch(self.patch, task)
        if self.fail_on not in (None, *_FAILING):
            raise SandboxError(f'--fail-on is "{self.fail_on}". Give high or critical.')
        pairs = [label.partition("=") for label in self.labels]
        if not all(name and equals for name, equals, _ in pairs):
            raise SandboxError("A label is NAME=VALUE, like --label model=example.")
        labels = {name: value for name, _, value in pairs}
        snapshot = None if self.snapshot is None else find_snapshot(self.snapshot)
        try:
            task, gate = gated(
                task,
                self.workspace,
                self.policy,
                self.certificate,
                self.key,
                self.require,
                self.ask,
                self.replay,
            )
            options = Options(snapshot, labels, self.seed, self.record_output, on_progress, gate)
            options = replace(options, record=self.record and self.record.absolute())
            return task, replace(options, on_question=lambda each: on_progress(_held_line(each)))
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
        """Those of the grader's sandbox too, where the agent's code may run."""
        severities, summaries = _FAILING.get(self.fail_on or "", ()), [trial.summary]
        if severities and trial.grade and trial.grade.trial:
            summaries.append(read_unverified(trial.folder / GRADER_NAME))
        return sum(each["counts"]["alarms"][level] for each in summaries for level in severities)

    async def keep(self, trial: Trial) -> Kept:
        """Once the trial's processes have ended."""
        kept = Kept()
        for wanted, step in ((self.patch, self._write_patch), (self.save_snapshot, _save_snapshot)):
            try:
                if wanted:
                    await step(trial, kept)
            except (SandboxError, OSError) as error:
                kept.lines.append(str(error))
                kept.has_failed = True
        return kept

    async def _write_patch(self, trial: Trial, kept: Kept) -> None:
        try:
            patch = await collect_patch(trial)
            Path(str(self.patch)).write_bytes(patch.content)
        except (SandboxError, OSError) as error:
            raise SandboxError(f"No patch was written: {error}") from error
        redact = trial.telemetry.redactor.path
        withheld = [{"path": redact(each.path), "reason": each.reason} for each in patch.withheld]
        command = _apply_command(patch, Path(str(self.patch)))
        kept.facts["patch"] = {"files": patch.files, "withheld": withheld, "apply": command}
        kept.lines.append(f"patch: {self.patch} ({patch.files} file{'s' * (patch.files != 1)})")
        if command:
            kept.lines.append(f"apply it with: {command}")
        for each in withheld[:_MAX_SHOWN]:
            kept.lines.append(f"left out of the patch: {each['path']} ({each['reason']})")
        if len(withheld) > _MAX_SHOWN:
            kept.lines.append(f"and {len(withheld) - _MAX_SHOWN} more; --json lists them")


def _held_line(question: Question) -> str:
    return f"held {question.describe()}; to allow it: tightbox approve {question.id}"


def _apply_command(patch: Patch, file: Path) -> str | None:
    if not (patch.apply_in and patch.files):
        return None
    directory = [f"--directory={patch.directory}"] if patch.directory else []
    apply = shlex.join(["git", "apply", *directory, str(file.absolute())])
    return f"(cd {shlex.quote(str(patch.apply_in))} && {apply})"


async def _save_snapshot(trial: Trial, kept: Kept) -> None:
    saved = await take_snapshot(trial)
    kept.facts["saved_snapshot"] = saved.id
    kept.lines.append(f"snapshot: {saved.id}")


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
    *,
    as_json: bool,
    choices: Choices | None = None,
) -> int:
    choices = choices or Choices()
    with Streams(stdout_to_stderr=as_json) as streams:

        def say(text: str) -> None:
            for line in text.splitlines():
                streams.say(PREFIX + printable(line, 4096))

        try:
            task, options = choices.apply(load_task(path), say)
            trial = Trial(task, supervisor, out, AlarmFeed(streams.say).show, options)
            kept = asyncio.run(_run(trial, argv, streams, choices))
        except asyncio.CancelledError:
            say(f"interrupted before it was graded. The evidence is in {trial.folder}")
            return 128 + signal.SIGINT
        except TrialEnded as error:
            say(str(error))
            kept = Kept(has_failed=not trial.was_killed)
        except (TaskError, SandboxError, EvidenceError) as error:
            if isinstance(error, TaskError):
                for line in str(error).splitlines():
                    streams.say(printable(line, 4096))
            else:
                say(str(error))
            if as_json:
                print(json.dumps({"complete": False, "problem": str(error)}))
            return OWN_FAILURE
        streams.detach()
        for line in summary_lines(trial.summary, trial.folder):
            streams.say(line)
        for line in (*kept.lines, *choices.recording_lines(trial.summary)):
            streams.say(PREFIX + printable(line, 4096))
        if streams.lost_output:
            say(f"some of the command's output was lost: {streams.lost_output}")
        if failing := choices.failing_alarms(trial):
            say(f"--fail-on {choices.fail_on}: such alarms were raised ({failing})")
    if as_json:
        print(json.dumps(trial.summary | {"folder": str(trial.folder)} | kept.facts))
    if streams.lost_output or kept.has_failed or not trial.summary["complete"]:
        return OWN_FAILURE
    return _STOPPED_BY_POLICY if failing else _exit_status(trial)


async def _run(trial: Trial, argv: Sequence[str], streams: Streams, choices: Choices) -> Kept:
    loop = asyncio.get_running_loop()

    def end_at_output_limit() -> None:
        trial.hit_limit("output", size_text(trial.limits.streamed_output))
        trial.stop("output-limit")

    async with trial:
        process = await trial.start(argv, streams.terminal, streams.size())
        _pass_on_signals(trial, process, streams)
        streams.meter = Meter(
            trial.limits.streamed_output, lambda: loop.call_soon_threadsafe(end_at_output_limit)
        )
        streams.attach(process, trial.output_scan)
        try:
            await trial.wait(process)
        except CommandError as error:
            streams.say(PREFIX + printable(str(error), 4096))
        await trial.discard()
        await asyncio.to_thread(streams.read_to_end)
        trial.records[process.key].add_output(*streams.meter.tails)
        kept = await choices.keep(trial)
        # From here Ctrl-C interrupts the grader.
        if (current := asyncio.current_task()) and trial.task.grader:
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.add_signal_handler(number, current.cancel)
    return kept


def _pass_on_signals(trial: Trial, process: Process, streams: Streams) -> None:
    loop = asyncio.get_running_loop()
    interrupts = 0
    sending: set[asyncio.Task[None]] = set()

    def pass_on(number: int) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT
        # A paused command cannot take a signal.
        is_deaf = trial.oversight.is_holding and number in (signal.SIGINT, signal.SIGTERM)
        if is_deaf or interrupts >= _INTERRUPTS_TO_KILL:
            trial.stop("interrupt")
        elif number in (signal.SIGTERM, signal.SIGHUP):
            loop.call_later(_GRACE_SECONDS, trial.stop, "interrupt")
        task = loop.create_task(trial.sandbox.signal(process, number))
        sending.add(task)
        task.add_done_callback(sending.discard)

    def resize() -> None:
        streams.resize()
        # A container's terminal is not the one that `streams` holds.
        trial.sandbox.tell("resize", key=process.key, size=streams.size())

    for number in _PASSED_ON:
        # Under nohup, a hang-up is meant to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, pass_on, number)
    loop.add_signal_handler(signal.SIGWINCH, resize)


def _exit_status(trial: Trial) -> int:
    summary = trial.summary
    if trial.was_killed:
        return _STOPPED_BY_POLICY
    if summary["ended_by"] == "output-limit":
        return _KILLED
    if summary["exit_code"] is not None:
        return int(summary["exit_code"])
    return _TIME_LIMIT if summary["ended_by"] == "time-limit" else _KILLED
