"""Registers a trial with the supervisor's dispatcher, which sends its alarms to their sinks."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from tightbox.evidence.alarms.dispatcher import Feed
from tightbox.evidence.alarms.sinks import OpenSink, SinkError, open_sinks
from tightbox.evidence.folders import user_alarms_file
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.supervisor import Supervisor


class Delivery:
    """One trial's sinks. With none, it does nothing."""

    def __init__(self, task: Task, supervisor: Supervisor) -> None:
        self.is_wanted = True
        """Turn it off, before the trial starts, if another program will deliver from the folder."""
        self.labels: Mapping[str, str] = {}
        self._task = task
        self._supervisor = supervisor
        self._sinks: list[OpenSink] = []
        self._feed: Feed | None = None

    def follow(self, leader: Self) -> None:
        """For a trial whose folder lies in the leader's."""
        self.is_wanted, self.labels = leader.is_wanted, leader.labels

    async def prepare(self) -> list[str]:
        """Raises if a sink is set up wrongly. Returns the sinks' secrets."""
        if self.is_wanted and (self._task.alarms or user_alarms_file()):
            # This may import Apprise, and other trials share the loop.
            self._sinks = await in_thread(self._open_sinks)
        return [secret for sink in self._sinks for secret in sink.secrets]

    def begin(
        self, trial: str, folder: Path, labels: Mapping[str, str] | None, secrets: Iterable[str]
    ) -> None:
        self.labels = labels or self.labels
        if self._sinks:
            self._feed = self._supervisor.dispatcher().register(
                trial,
                folder,
                self._sinks,
                task=self._task.name,
                labels=self.labels,
                secrets=secrets,
            )

    def notify(self) -> None:
        if self._feed:
            self._feed.notify()

    def end(self, *, is_sealed: bool) -> None:
        if self._feed:
            self._feed.end(is_sealed=is_sealed)

    def _open_sinks(self) -> list[OpenSink]:
        try:
            sinks = open_sinks(self._task.alarms, self._task.path)
        except SinkError as error:
            raise SandboxError(str(error)) from None
        if sinks:
            self._supervisor.dispatcher()
        return sinks
