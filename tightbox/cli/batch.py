"""`tightbox batch` runs many trials, on this machine or on Ray.

Everything but `--json` and the summary goes to stderr.
"""

import asyncio
import json
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text
from typer.core import TyperCommand

from tightbox.batches.batch import Batch
from tightbox.batches.layout import FORMAT_VERSION, RESULTS_NAME
from tightbox.batches.results import BatchSummary, TrialResult
from tightbox.batches.spec import MAX_TRIALS, BatchError, BatchTrial, read_list, repeated
from tightbox.cli import options
from tightbox.cli.output import STOPPED_BY_POLICY, fail, safe
from tightbox.evidence.console import PREFIX, AlarmFeed, why_no_alarm
from tightbox.evidence.log import Event
from tightbox.evidence.text import printable

_INCOMPLETE = 1
_MAX_PROBLEMS = 5


class Parser(TyperCommand):
    """Without `--`, an agent's `--seed` or `--out` would silently be taken for the batch's."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_separated = "--" in args
        rest = super().parse_args(ctx, args)
        if ctx.params.get("command") and not is_separated:
            ctx.fail("Put -- before the command: tightbox batch LIST|TASK [OPTIONS] -- CMD...")
        return rest


def batch(
    source: Annotated[
        Path, typer.Argument(metavar="LIST|TASK", help="A JSON Lines list of trials, or a task.")
    ],
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- CMD", help="The command of trials that name none."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The batch's folder. Give it again to resume."),
    ] = None,
    repeat: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Run each trial N times.")
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option("--jobs", "-j", metavar="N", min=1, help="At most N trials at once."),
    ] = None,
    retries: Annotated[
        int, typer.Option(metavar="N", min=0, help="Further attempts after a sandbox fails.")
    ] = 2,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on Ray: HOST:PORT, or auto.")
    ] = None,
    task: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The task of trials that name none.")
    ] = None,
    workspace: options.Workspace = None,
    snapshot: options.Snapshot = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A variable for the command. Repeatable."),
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Put this in each result. Repeatable."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="TIGHTBOX_SEED. Each repeat adds one.")
    ] = None,
    policy: options.Policy = None,
    certificate: options.CertificateFile = None,
    key: options.TrustedKeys = None,
    require: options.Covered = None,
    fail_on: options.FailOn = None,
    as_json: options.AsJson = False,
) -> None:
    """Run many trials, with one result line for each.

    Exits 0 if every trial ran in a sound sandbox, whatever its agent did; 1 if some did not; 2 if
    the batch could not start; 123 if --fail-on applies; 128 + N after signal N.
    """
    try:
        fail_on = None if fail_on is None else fail_on.strip().lower()
        options.check_fail_on(fail_on, BatchError)
        defaults = BatchTrial(
            task,
            command or None,
            env=_pairs(env, "--env"),
            labels=_pairs(label, "--label"),
            seed=seed,
            workspace=workspace,
            snapshot=snapshot,
        )
        view = _View(as_json=as_json, fail_on=fail_on)
        planned = Batch(
            _trials(source, defaults, repeat),
            out,
            jobs=jobs,
            retries=retries,
            ray=ray,
            policy=policy,
            certificate=certificate,
            key=key,
            require=require or None,
            on_result=view.show_result,
            on_alarm=view.show_alarm,
        )
        raise typer.Exit(view.follow(planned))
    except BatchError as error:
        document = {"v": FORMAT_VERSION, "complete": False, "problem": str(error)}
        fail(map(safe, str(error).split("\n")), as_json, document)


def _trials(source: Path, defaults: BatchTrial, repeat: int | None) -> list[BatchTrial]:
    if source.suffix.lower() in (".yaml", ".yml") or _is_task_in_json(source):
        if defaults.task or not defaults.command:
            raise BatchError(f"{source} is a task. Write: tightbox batch TASK --repeat N -- CMD...")
        trials, repeat = [replace(defaults, task=source, place=str(source))], repeat or 1
    else:
        trials = read_list(source, defaults)
    if len(trials) * (repeat or 1) > MAX_TRIALS:
        raise BatchError(f"A batch has at most {MAX_TRIALS:,} trials. Split it.")
    return list(repeated(trials, repeat)) if repeat else trials


def _is_task_in_json(source: Path) -> bool:
    try:
        is_json = source.suffix.lower() == ".json" and source.is_file()
        return is_json and "version" in json.loads(source.read_bytes())
    except (OSError, ValueError, TypeError, RecursionError):
        return False


def _pairs(given: list[str] | None, option: str) -> dict[str, str]:
    error = BatchError(f"{option} takes NAME=VALUE, like {option} model=example.")
    return options.read_pairs(given, error)


class _View:
    """Shows a batch's progress, alarms and summary, and stops it on a signal."""

    def __init__(self, *, as_json: bool, fail_on: str | None) -> None:
        self._as_json = as_json
        self._fail_on = fail_on
        self._console = Console(stderr=True)
        self._has_bar = sys.stderr.isatty() and self._console.is_interactive
        self._progress = Progress(
            *Progress.get_default_columns()[:2],
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            Progress.get_default_columns()[-1],
            console=self._console,
            transient=True,
            redirect_stdout=False,
        )
        self._bar = self._progress.add_task("trials", total=None)
        self._done = self._total = self._signal = 0
        self._alarm_lines: list[str] = []
        self._feed = AlarmFeed(self._alarm_lines.append)

    def follow(self, batch: Batch) -> int:
        """Run it, and return the exit status."""
        try:
            # Ray prints its own messages there.
            with redirect_stdout(sys.stderr), suppress(asyncio.CancelledError):
                asyncio.run(self._run(batch))
        finally:
            if self._has_bar:
                self._progress.stop()
        summary = batch.summary or BatchSummary(batch.folder, 0, [])
        if self._as_json:
            cut_short = {"complete": False, "problem": "It was interrupted."}
            print(json.dumps(summary.as_dict() | (cut_short if self._signal else {})))
        elif summary.trials:
            print("\n".join(safe(line) for line in _summary_lines(summary)))
        if self._signal or not summary.is_complete:
            self._say(f"to run the rest, give the same command with --out {batch.folder}")
        severities = options.FAILING_SEVERITIES[self._fail_on]
        if failing := sum(summary.alarms[severity] for severity in severities):
            self._say(f"--fail-on {self._fail_on}: such alarms were raised ({failing})")
        if self._signal:
            return 128 + self._signal
        return STOPPED_BY_POLICY if failing else 0 if summary.is_complete else _INCOMPLETE

    def show_result(self, result: TrialResult) -> None:
        self._done += 1
        self._progress.update(self._bar, completed=self._done)
        if not (self._has_bar and result.status == "completed"):
            self._say(f"[{self._done}/{self._total}] {result.id}: {_describe(result)}")

    def show_alarm(self, id: str, event: Event) -> None:
        self._feed.show(event)
        while self._alarm_lines:
            self._say(f"{id}: {self._alarm_lines.pop(0).removeprefix(PREFIX)}")

    async def _run(self, batch: Batch) -> None:
        loop, current = asyncio.get_running_loop(), asyncio.current_task()

        def interrupt(number: int) -> None:
            if current and not self._signal:
                self._signal = number
                self._say("interrupted: stopping the running trials")
                current.cancel()
            elif number == signal.SIGINT:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        def take_signals() -> None:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                # Under nohup, a hang-up is meant to be ignored.
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    loop.add_signal_handler(number, interrupt, number)

        def start() -> None:
            # Again, because Ray has set a handler for SIGTERM that prints a stack.
            take_signals()
            summary = batch.summary
            assert summary
            self._done, self._total = summary.resumed, summary.trials
            before = f", {summary.resumed} finished before" * bool(summary.resumed)
            self._say(f"trials: {summary.trials}{before}; folder: {batch.folder}")
            if self._has_bar:
                self._progress.reset(self._bar, total=self._total, completed=self._done)
                self._progress.start()

        take_signals()
        await batch.run_async(on_start=start)

    def _say(self, text: str) -> None:
        line = PREFIX + safe(text)
        # A batch outlives its terminal, or the reader of its pipe.
        with suppress(OSError):
            if self._has_bar:
                self._console.print(Text(line), soft_wrap=True)
            else:
                print(line, file=sys.stderr, flush=True)


def _describe(result: TrialResult) -> str:
    reason = f"exit status {result.exit_code}" if result.reason == "exit-code" else result.reason
    cause = result.problem or reason
    score = "" if result.score is None else f", score {result.score:g}"
    return result.status + (f" ({printable(cause, 300)})" if cause else "") + score


def _summary_lines(summary: BatchSummary) -> Iterator[str]:
    facts = summary.as_dict()
    counts = ", ".join(f"{count} {name}" for name, count in summary.counts.items() if count)
    yield f"trials: {counts}, in {summary.seconds:.1f} s"
    if facts["reasons"]:
        yield "failures: " + ", ".join(f"{n} {reason}" for reason, n in facts["reasons"].items())
    if summary.scores:
        yield f"mean score: {summary.mean_score:.4g}, of the {len(summary.scores)} that have one"
    yield "alarms: {high} high, {critical} critical; credential leaks: {leaks}".format(
        **summary.alarms, leaks=facts["leaks"]
    )
    if facts["leaks"] and not summary.alarms["critical"]:
        yield why_no_alarm(facts["leaks"])
    problems = Counter(each.problem for each in summary.results if not each.is_final)
    for problem, count in problems.most_common(_MAX_PROBLEMS):
        yield f"the sandbox failed ({count}): {problem}"
    for node in summary.nodes:
        attempts = "1 attempt" if node.trials == 1 else f"{node.trials} attempts"
        yield f"node {node.node}: {attempts}" + ", then it was lost" * node.is_lost
        yield from (f"  {each}" for each in node.problems[:_MAX_PROBLEMS])
    if summary.problem:
        yield from f"stopped early: {summary.problem}".split("\n")
    yield f"results: {summary.folder / RESULTS_NAME}"
