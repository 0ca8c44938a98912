"""Each sample has one trial, whose alarms and link to its evidence go into Inspect's log."""

import asyncio
import os
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any

import anyio
from inspect_ai._util.error import is_cancellation_message
from inspect_ai.event import ErrorEvent, InfoEvent, ModelEvent, ToolEvent
from inspect_ai.log import transcript
from inspect_ai.log._samples import sample_active
from inspect_ai.util import current_span_id, store

from tightbox.api.async_sandbox import AsyncSandbox
from tightbox.api.runtime import on_runtime
from tightbox.evidence.console import PREFIX, alarm_identity, alarm_line
from tightbox.evidence.log import Event
from tightbox.inspect.config import Settings
from tightbox.inspect.layout import Place, places_in
from tightbox.inspect.rules import chosen_policy
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rule_compare import widens
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial.agent import Trial
from tightbox.sandboxes.trial.gate import Giver

SOURCE = "tightbox"
STORE_KEY = "tightbox"

# For each severity, so that a flood of refusals cannot hide a leak, or swell the log.
MAX_WITH_REPEATS, MAX_ALARMS = 100, 300
_EVENTS_AFTER_A_CANCELLATION = 50
_MAX_LABEL = 256
_SHOWN_AT_THE_END = ("ended_by", "complete", "problem", "certified", "counts", "score")


class TranscriptWriter:
    """Writes to one sample's transcript, from any thread. Make it in the sample's context."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()
        self._transcript = transcript()
        self._span = current_span_id()
        self._shown: Counter[str] = Counter()
        self._seen: set[str] = set()

    @property
    def shows_cancellation(self) -> bool:
        """Inspect catches a running sample's cancellation, and then cleans up as usual."""
        return any(
            isinstance(each, ErrorEvent) and is_cancellation_message(each.error.message)
            for each in self._transcript.events[-_EVENTS_AFTER_A_CANCELLATION:]
        )

    @property
    def shows_an_agent(self) -> bool:
        return any(isinstance(each, ModelEvent | ToolEvent) for each in self._transcript.events)

    def follow_caller(self) -> None:
        """What comes next is shown under the present step, such as a tool call."""
        self._span = current_span_id()

    def on_alarm(self, alarm: Event) -> None:
        # After an interruption the loop may be closed. The evidence has the alarm.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._show, alarm)

    def write(self, kind: str, **fields: Any) -> None:
        def add() -> None:
            event = InfoEvent(source=SOURCE, data={"kind": kind, **fields})
            event.span_id = self._span
            # `info()` would file it under the sample's start, whose context this is.
            self._transcript._event(event)

        self._context.copy().run(add)

    def _show(self, alarm: Event) -> None:
        severity, identity = alarm["severity"], alarm_identity(alarm)
        shown = self._shown[severity]
        if shown > MAX_ALARMS or (shown >= MAX_WITH_REPEATS and identity in self._seen):
            return
        self._shown[severity] += 1
        self._seen.add(identity)
        if shown == MAX_ALARMS:
            self.write("omitted", message=f"more {severity} alarms are only in the evidence")
        else:
            self.write("alarm", message=alarm_line(alarm).removeprefix(PREFIX), alarm=dict(alarm))


class SampleSandbox(AsyncSandbox):
    """An `AsyncSandbox` that also says why its trial is invalid."""

    failure_to_close: str | None = None

    @property
    def has_begun(self) -> bool:
        return self._opened is not None

    @property
    def problem(self) -> str | None:
        """Why the trial is invalid, as soon as that is known."""
        return self._trial.cause_of_ending if self._trial.has_failed else self.failure_to_close

    def follow_giver(self, writer: TranscriptWriter) -> None:
        """Until a model or a tool has been called, nothing that goes in can be the agent's."""
        if self._trial.certified_by and self._trial.giver is not Giver.AGENT:
            self._trial.giver = Giver.AGENT if writer.shows_an_agent else Giver.HARNESS

    @on_runtime
    async def set_policy(self, policy: Policy) -> None:
        """As `set_network`, for rules that have been read already."""

        async def change(trial: Trial) -> int:
            # Only a service can have been waiting for wider rules.
            if self.task.sandbox.services and widens(policy, trial.policy):
                return await trial.restart_under(policy)
            return await trial.set_policy(policy)

        await self._in_turn(change)


class SampleTrial:
    """One sample's trial, from its opening to its seal. Make it in the sample's context."""

    def __init__(
        self, task: Task, settings: Settings, task_name: str, metadata: Mapping[str, object]
    ) -> None:
        is_certified = settings.certificate is not None
        self._policy = chosen_policy(task, metadata, is_certified=is_certified)
        self._store = store()
        self._closing: asyncio.Task[None] | None = None
        self.labels = _labels(task_name, metadata)
        self.writer = TranscriptWriter()
        self.on_sealed: Callable[[], Awaitable[None]] | None = None
        self.kept: str | None = None
        """The snapshot of its files, or why there is none, if they were to be kept."""
        self.box = SampleSandbox(
            task,
            out=settings.evidence and _folder_in(settings.evidence, self.labels),
            labels=self.labels,
            on_alarm=self.writer.on_alarm,
            certificate=settings.certificate,
            key=settings.key,
            require=settings.require if is_certified else None,
        )

    async def open(self) -> dict[str, Place]:
        try:
            await self.box.open()
            self._link_evidence("started")
            if self._policy is not None:
                await self.box.set_policy(self._policy)
            return places_in(self.box)
        except BaseException:
            await self.close(interrupted=True)
            raise

    async def close(self, *, interrupted: bool = False, keeps_files: bool = False) -> None:
        """The first call decides how. Every call waits, though its caller is cancelled."""
        if self._closing is None:
            self._closing = asyncio.create_task(self._close(interrupted, keeps_files))
        with anyio.CancelScope(shield=True):
            await asyncio.shield(self._closing)

    async def _close(self, interrupted: bool, keeps_files: bool) -> None:
        try:
            await self._seal(interrupted, keeps_files)
        except Exception as error:
            self.box.failure_to_close = f"It could not be closed and sealed: {error}"
            raise
        finally:
            if self.on_sealed:
                await self.on_sealed()

    async def _seal(self, interrupted: bool, keeps_files: bool) -> None:
        try:
            if keeps_files:
                await self._keep_files()
        finally:
            await self.box.__aexit__(asyncio.CancelledError if interrupted else None)
        if self.box.has_begun:
            summary = self.box.summary
            self._link_evidence("ended", **{name: summary[name] for name in _SHOWN_AT_THE_END})

    async def _keep_files(self) -> None:
        try:
            snapshot = await self.box.snapshot()
        except SandboxError as error:
            self.kept = f"its files were not kept: {error}"
        else:
            self.kept = f"tightbox run {self.box.task.path} --snapshot {snapshot.id} -- sh"
            if self.box.task.compose:
                self.kept = f"the files of its primary service are snapshot {snapshot.id}"

    def _link_evidence(self, kind: str, **more: object) -> None:
        link = {"trial": self.box.id, "evidence": str(self.box.folder), **more}
        self._store.set(STORE_KEY, link)
        self.writer.follow_caller()
        self.writer.write(kind, **link)


def _labels(task_name: str, metadata: Mapping[str, object]) -> dict[str, str]:
    labels = {"inspect_task": task_name, "sample": metadata.get("__sample_id__")}
    if active := sample_active():
        labels |= {"eval": active.eval_id, "epoch": active.epoch, "model": active.model}
    return {name: str(text)[:_MAX_LABEL] for name, text in labels.items() if text is not None}


def _folder_in(evidence: Path, labels: Mapping[str, str]) -> Path:
    # A dataset chooses its ids, and a sample that is retried has several trials.
    sample = re.sub(r"[^A-Za-z0-9_-]+", "_", labels.get("sample", "sample"))[:64]
    name = f"{sample}-{labels.get('epoch', 1)}-{os.urandom(4).hex()}"
    return evidence / labels.get("eval", "") / name
