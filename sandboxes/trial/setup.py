"""A trial gets its baseline from the cache, by running `setup`, or from a snapshot."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tightbox.evidence.log import SETUP_MARK, Event
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import Setup, Task
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.baseline.baseline import SETUPS, Baseline, grader_files_in
from tightbox.sandboxes.cache import FILES, cached_async
from tightbox.sandboxes.errors import SandboxError, SetupError, SnapshotError
from tightbox.sandboxes.layers.helper import FileJob
from tightbox.sandboxes.layers.helper_jobs import (
    CheckIdMapping,
    KeepAsLayer,
    RemoveTrees,
    UnpackSnapshot,
    WriteManifest,
)
from tightbox.sandboxes.snapshots import Snapshot, lock_store
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.gather import gather_baseline, recall_baseline
from tightbox.sandboxes.trial.job import Job, command_for, describe_output
from tightbox.sandboxes.trial.lifecycle import BaseTrial
from tightbox.sandboxes.userns import Identity, with_subordinate_ids

SETUP_EVIDENCE = "evidence"
"""A file in the cache's entry, which names the folder of the trial that built it."""


@dataclass(frozen=True, slots=True)
class Preparation:
    """Gets a task's baselines, which are the caller's to release."""

    task: Task
    supervisor: Supervisor
    evidence: Path | None = None
    may_run_setup: bool = True
    on_alarm: Callable[[Event], None] = lambda _: None
    on_progress: Callable[[str], None] = lambda _: None
    on_output: Callable[[bytes], None] | None = None

    async def baseline(self) -> Baseline:
        return await self._with_setup(await self._gather())

    async def at(self, snapshot: Snapshot) -> Baseline:
        """The snapshot, on the baseline that it was made on, whatever the task gives by now."""
        baseline = await self._baseline_of(snapshot)
        identity = baseline.identity

        async def unpack(entry: Path) -> None:
            lock = await in_thread(lock_store, undo=os.close)
            try:
                await self._run_file_job(UnpackSnapshot(identity, snapshot.folder, entry))
            except SandboxError as error:
                raise SnapshotError(f"Snapshot {snapshot} cannot be read: {error}") from error
            finally:
                os.close(lock)

        key = f"{snapshot.id}-{identity.system_owner[0]}-{int(identity.is_sole_user)}"
        return await self._add(baseline, "snapshot", "snapshots", key, unpack)

    async def _baseline_of(self, snapshot: Snapshot) -> Baseline:
        record = snapshot.describe()["baseline"]
        if record["user"] != self.task.sandbox.user:
            raise SnapshotError(
                f"Snapshot {snapshot} holds the files of the user {record['user']}, and "
                f"{self.task.path} runs as {self.task.sandbox.user}. Use the task that made it."
            )
        if ("image" in record) != self.task.sandbox.capabilities.runs_image:
            raise SnapshotError(
                f"Snapshot {snapshot} was made on another backend than {self.task.path} names. "
                "Use the task that made it."
            )
        recalled = await self._in_thread(lambda: recall_baseline(record, self.task, self.evidence))
        if recalled and (source := grader_files_in(recalled, self.task)):
            recalled.release()
            raise SnapshotError(
                f"Snapshot {snapshot} would show the agent the grader's files ({source}): the task "
                f"that made it did not leave them out. Make it again with {self.task.path}."
            )
        if recalled:
            return recalled
        baseline = await self._gather()
        if baseline.inputs != record["inputs"]:
            baseline.release()
            raise SnapshotError(
                f"The baseline of snapshot {snapshot} is no longer in the cache, and "
                f"{self.task.path} now gives another. Restore its fixture, rootfs and setup."
            )
        return await self._with_setup(baseline)

    async def _gather(self) -> Baseline:
        return await self._in_thread(lambda: gather_baseline(self.task, self.evidence))

    async def _in_thread[B: Baseline | None](self, gather: Callable[[], B]) -> B | Baseline:
        try:
            baseline = await in_thread(gather, undo=_release)
        except OSError as error:
            raise SandboxError(f"The sandbox's files could not be prepared: {error}") from error
        if baseline is None:
            return baseline
        try:
            return replace(baseline, identity=await self._widest(baseline.identity))
        except BaseException:
            baseline.release()
            raise

    async def _widest(self, identity: Identity) -> Identity:
        """Subordinate ids are tried once: a container may list them and still refuse them."""
        wide = with_subordinate_ids(identity)
        if wide and self.supervisor.has_subordinate_ids is None:
            try:
                await self._run_file_job(CheckIdMapping(wide))
                self.supervisor.has_subordinate_ids = True
            except SandboxError:
                self.supervisor.has_subordinate_ids = False
        return wide if wide and self.supervisor.has_subordinate_ids else identity

    async def _with_setup(self, baseline: Baseline) -> Baseline:
        setup = self.task.setup
        if setup is None:
            return baseline

        async def run_setup(entry: Path) -> None:
            if not self.may_run_setup:
                raise SetupError(
                    "The baseline is not built, and its setup would use the real network. Run "
                    "tightbox build first, or pass --build."
                )
            await _SetupTrial(self, setup, baseline).fill(entry)

        if baseline.image:
            # Imported here so that a native trial does not load the Docker SDK.
            from tightbox.sandboxes.docker.images import forget_lost_setup

            try:
                await in_thread(lambda: forget_lost_setup(baseline.setup_key))
            except BaseException:
                baseline.release()
                raise
        return await self._add(baseline, "setup", SETUPS, baseline.setup_key, run_setup)

    async def _add(
        self,
        baseline: Baseline,
        name: str,
        kind: str,
        key: str,
        fill: Callable[[Path], Awaitable[None]],
    ) -> Baseline:
        async def remove(folders: list[Path]) -> None:
            with suppress(SandboxError):
                await self._run_file_job(RemoveTrees(baseline.identity, folders))

        try:
            return baseline.with_entry(name, await cached_async(kind, key, fill, remove))
        except BaseException as error:
            baseline.release()
            if isinstance(error, OSError):
                raise SandboxError(f"The cache cannot be written: {error}") from error
            raise

    async def _run_file_job[T](self, job: FileJob[T]) -> T:
        return await job.result_from(self.supervisor.start_file_job(job))


class _SetupTrial(BaseTrial):
    """It has no credentials and no writable mounts: what it does must all be in its files."""

    def __init__(self, preparation: Preparation, setup: Setup, baseline: Baseline) -> None:
        task = preparation.task
        config = replace(
            task.sandbox,
            mounts=tuple(mount for mount in task.sandbox.mounts if not mount.writable),
            services=(),
            time_limit=setup.time_limit,
            limits=setup.limits,
        )
        policy = Policy(setup.allow, setup.deny, (), task.production.ranges)
        own = replace(
            task, name=task.name + SETUP_MARK, sandbox=config, policy=policy, credentials=()
        )
        super().__init__(own, preparation.supervisor, None, preparation.on_alarm)
        self.baseline = baseline
        self._preparation = preparation
        self._setup = setup

    async def __aexit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        # An interruption now would leave its evidence unsealed.
        sealing = asyncio.ensure_future(super().__aexit__(kind, error))
        try:
            await asyncio.shield(sealing)
        finally:
            await asyncio.wait([sealing])

    async def fill(self, entry: Path) -> None:
        async with self:
            problem = await self._run_steps()
            await self.discard()
            if problem is None:
                await self._keep(entry)
        # Its evidence must be whole too, or the baseline's origin would be unknown.
        if problem := problem or self.summary["problem"]:
            place = f"{self.task.path}:{self._setup.line}"
            raise SetupError(f"{place}: {problem}\nThe evidence of setup is in {self.folder}")
        (entry / SETUP_EVIDENCE).write_text(str(self.folder))

    async def _run_steps(self) -> str | None:
        for step in self._setup.run:
            shown = self.telemetry.redactor.command(step, 200)
            self._preparation.on_progress(f"setup: {shown}")
            command = command_for(self, step, user=self._setup.user)
            job = await Job.start(self, command, "setup", keeps_all=False)
            job.outputs.listener = self._preparation.on_output
            try:
                result = await job.wait()
            except ValueError as error:
                return f"setup cannot start. {error}"
            self._ending.exit_code = result.exit_code
            if result.exit_code:
                cause = f"exited with status {result.exit_code}"
                if result.limit:
                    cause += f" at its limit on {result.limit} (see setup.limits)"
                words = describe_output(self, result.stdout_bytes, result.stderr_bytes)
                return f"setup failed: `{shown}` {cause}.{words}"
        return None

    async def _keep(self, entry: Path) -> None:
        try:
            await self.backend.run_file_job(
                KeepAsLayer(self.spec.identity, self.backend.layers, entry)
            )
            await self.backend.keep_system(entry)
            await self.backend.run_file_job(WriteManifest(self.spec.identity, entry, FILES))
        except SandboxError as error:
            raise SetupError(f"The result of setup could not be kept: {error}") from error


def _release(baseline: Baseline | None) -> None:
    if baseline:
        baseline.release()
