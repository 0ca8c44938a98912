"""A trial gets its baseline from the cache, by running `setup`, or from a snapshot."""

import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tightbox.evidence.log import Event
from tightbox.netpolicy.task import Setup, Task
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.baseline.baseline import (
    SETUPS,
    Baseline,
    digest_parts,
    grader_files_in,
)
from tightbox.sandboxes.baseline.sudo import NO_SUBORDINATE_IDS
from tightbox.sandboxes.baseline.trust_stores import LOUD_JAVA_VARIABLE
from tightbox.sandboxes.cache import FILES, SERIES, Entry, cached_async, find_leading, release_all
from tightbox.sandboxes.errors import SandboxError, SetupError, SnapshotError
from tightbox.sandboxes.images.image import PackedLayer, Repairs
from tightbox.sandboxes.layers import helper
from tightbox.sandboxes.snapshots import Snapshot, lock_store
from tightbox.sandboxes.spec import IMAGE_LAYER, shared_storage
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.gather import (
    NOT_BUILT,
    gather_baseline,
    naming_image,
    recall_baseline,
)
from tightbox.sandboxes.trial.job import command_posing
from tightbox.sandboxes.trial.unattended import UnattendedTrial
from tightbox.sandboxes.userns import (
    Identity,
    identity_for,
    with_subordinate_ids,
)

# Of an unpacked snapshot's entry.
_LAYOUT = 1

SETUP_EVIDENCE = "evidence"
"""A file in the cache's entry, which names the folder of the trial that built it."""


@dataclass(frozen=True, slots=True)
class Preparation:
    """Gets a task's baselines, which are the caller's to release."""

    task: Task
    supervisor: Supervisor
    evidence: Path | None = None
    on_alarm: Callable[[Event], None] = lambda _: None
    on_progress: Callable[[str], None] = lambda _: None
    on_output: Callable[[bytes], None] | None = None
    may_run_setup: bool = True
    """False in an audit's lab, where an ordinary caller has no subordinate ids either."""

    async def baseline(self, snapshot: Snapshot | None = None) -> Baseline:
        """A snapshot comes on the baseline that it was made on, whatever the task gives by now."""
        repairs = Repairs()
        while True:
            with repairs, ExitStack() as held:
                if snapshot and repairs.seen:
                    # Recalling a baseline fetches nothing.
                    await in_thread(lambda: gather_baseline(self.task, self.evidence).release())
                if snapshot:
                    found = await self._with_snapshot(await self._under(snapshot, held), snapshot)
                else:
                    found = await self._with_setup(await self._gather(gather_baseline, held), held)
                held.pop_all()
                return found

    async def building[T](
        self, work: Callable[[], T], undo: Callable[[T], object] | None = None
    ) -> T:
        """Does blocking work in a thread, and runs each step of a build that it finds due."""
        if not self.task.sandbox.build:
            return await in_thread(work, undo)
        from tightbox.sandboxes.dockerfile.build import StepDue, resumable

        work = resumable(work)
        while True:
            try:
                return await in_thread(work, undo)
            except StepDue as found:
                if not self.may_run_setup:
                    raise
                due = found
            from tightbox.sandboxes.trial.build_step import StepRunner, StepTrial

            kind, root = StepTrial, await self._widest(identity_for("root"))
            if root.is_sole_user and self.task.sandbox.capabilities.uses_engine and not due.run.url:
                from tightbox.sandboxes.trial.engine_step import EngineStepTrial

                kind = EngineStepTrial
            listeners = self.on_alarm, self.on_progress, self.on_output
            await StepRunner(self.supervisor, root, self._unpacked, *listeners).run(due, kind)

    async def _under(self, snapshot: Snapshot, held: ExitStack) -> Baseline:
        """The baseline that it was made on."""
        record = snapshot.describe()["baseline"]
        if ("image" in record) != self.task.sandbox.has_image:
            raise SnapshotError(
                f"Snapshot {snapshot} was made on another kind of system than {self.task.path} "
                "names. Use the task that made it."
            )
        recalled = await self._gather(partial(recall_baseline, record), held)
        if recalled and (source := grader_files_in(recalled, self.task)):
            raise SnapshotError(
                f"Snapshot {snapshot} would show the agent the grader's files ({source}): the task "
                f"that made it did not leave them out. Make it again with {self.task.path}."
            )
        if recalled:
            return recalled
        baseline = await self._gather(partial(gather_baseline, like=record), held)
        if baseline.inputs != record["inputs"]:
            raise SnapshotError(
                f"The baseline of snapshot {snapshot} is no longer in the cache, and "
                f"{self.task.path} now gives another. Restore its fixture, rootfs and setup."
            )
        return await self._with_setup(baseline, held)

    async def _gather[B: Baseline | None](
        self, gather: Callable[[Task, Path | None], B], held: ExitStack
    ) -> B | Baseline:
        work = partial(gather, self.task, self.evidence)
        try:
            baseline = await self.building(work, undo=_release)
        except OSError as error:
            raise SandboxError(f"The sandbox's files could not be prepared: {error}") from error
        if baseline is None:
            return baseline
        held.callback(baseline.release)
        identity = await self._widest(baseline.identity)
        if identity.sudo and identity.is_sole_user and self.may_run_setup:
            raise SandboxError(f"{self.task.path}: {NO_SUBORDINATE_IDS}")
        owned = await self._with_owners(replace(baseline, identity=identity), held)
        return await self._with_layers(owned, held)

    async def _with_layers(self, baseline: Baseline, held: ExitStack) -> Baseline:
        if not (image := baseline.image and baseline.image.stored):
            return baseline
        for number, layer in enumerate(await self._unpacked(image.layers, baseline.identity, held)):
            baseline = baseline.with_entry(f"{IMAGE_LAYER}{number}", layer)
        return baseline

    async def _unpacked(
        self, layers: tuple[PackedLayer, ...], identity: Identity, held: ExitStack
    ) -> list[Entry]:
        from tightbox.sandboxes.images.files import LAYERS, Trees, reading, unpacked_keys, unpacking

        last: Trees = {}

        async def unpack(count: int, entry: Path) -> None:
            job = await in_thread(partial(unpacking, layers[:count], identity, entry, last))
            with reading(*(layer for _, layer in job.blobs.values())):
                await self.supervisor.run_file_job(job)
            await self.supervisor.run_file_job(helper.WriteManifest(identity, entry, FILES))

        keys = unpacked_keys(layers, identity)
        entries = await in_thread(partial(find_leading, LAYERS, keys), undo=release_all)
        held.callback(release_all, tuple(entries))
        for count, key in list(enumerate(keys, 1))[len(entries) :]:
            with naming_image(self.task):
                entries.append(await self._cached(identity, LAYERS, key, partial(unpack, count)))
            held.callback(entries[-1].release)
        return entries

    async def _with_owners(self, baseline: Baseline, held: ExitStack) -> Baseline:
        identity, system = baseline.identity, baseline.entries["system"].path
        if not identity.needs_owned_system:
            return baseline

        async def copy(entry: Path) -> None:
            await self.supervisor.run_file_job(helper.CopyWithOwners(identity, system, entry))

        key = digest_parts(system.name, identity.users, identity.groups)[:32]
        owned = await self._cached(identity, "owned-systems", key, copy)
        held.callback(owned.release)
        return baseline.with_entry("owned system", owned)

    async def _widest(self, identity: Identity) -> Identity:
        """Subordinate ids are tried once: a container may list them and still refuse them."""
        wide = with_subordinate_ids(identity)
        if wide and self.supervisor.has_subordinate_ids is None:
            try:
                await self.supervisor.run_file_job(helper.CheckIdMapping(wide))
                self.supervisor.has_subordinate_ids = True
            except SandboxError:
                self.supervisor.has_subordinate_ids = False
        return wide if wide and self.supervisor.has_subordinate_ids else identity

    async def _with_setup(self, baseline: Baseline, held: ExitStack) -> Baseline:
        if not ((setup := self.task.setup) and setup.run):
            return baseline

        async def run_setup(entry: Path) -> None:
            if not self.may_run_setup:
                raise SetupError(NOT_BUILT)
            await _SetupTrial(self, setup, baseline).fill(entry)
            (entry / SERIES).write_bytes(bytes(self.task.path))

        if self.task.sandbox.capabilities.uses_engine:
            from tightbox.sandboxes.docker.images import forget_lost_setup

            await in_thread(lambda: forget_lost_setup(baseline.setup_key))
        made = await self._cached(baseline.identity, SETUPS, baseline.setup_key, run_setup)
        held.callback(made.release)
        return baseline.with_entry("setup", made)

    async def _with_snapshot(self, baseline: Baseline, snapshot: Snapshot) -> Baseline:
        identity = baseline.identity

        async def unpack(entry: Path) -> None:
            job = helper.UnpackSnapshot(identity, snapshot.folder, entry)
            lock = await in_thread(lock_store, undo=os.close)
            try:
                await self.supervisor.run_file_job(job)
            except SandboxError as error:
                raise SnapshotError(f"Snapshot {snapshot} cannot be read: {error}") from error
            finally:
                os.close(lock)

        key = f"{snapshot.id}-{identity.system_owner[0]}-{int(identity.is_sole_user)}-{_LAYOUT}"
        unpacked = await self._cached(identity, "snapshots", key, unpack)
        return baseline.with_entry("snapshot", unpacked)

    async def _cached(
        self, identity: Identity, kind: str, key: str, fill: Callable[[Path], Awaitable[None]]
    ) -> Entry:
        async def remove(folders: list[Path]) -> None:
            with suppress(SandboxError):
                await self.supervisor.run_file_job(helper.RemoveTrees(identity, folders))

        try:
            return await cached_async(kind, key, fill, remove)
        except OSError as error:
            raise SandboxError(f"The cache cannot be written: {error}") from error


class _SetupTrial(UnattendedTrial):
    """It has no writable mounts: what it does must all be in its files."""

    def __init__(self, preparation: Preparation, setup: Setup, baseline: Baseline) -> None:
        task = preparation.task
        config = replace(
            task.sandbox,
            mounts=tuple(mount for mount in task.sandbox.mounts if not mount.writable),
            services=(),
            storage=shared_storage(task.sandbox),
        )
        super().__init__(task, config, setup, preparation.supervisor, preparation.on_alarm)
        self.baseline = baseline
        self._preparation = preparation
        self._setup = setup

    def environment(self) -> dict[str, str]:
        """A JDK may be installed and used here. Nothing is scored by the line that Java prints."""
        return LOUD_JAVA_VARIABLE | super().environment()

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
            command = command_posing(self, step, user=self._setup.user)
            try:
                failure = await self.failure_of(command, self._preparation.on_output)
            except ValueError as error:
                return f"setup cannot start. {error}"
            if failure:
                return f"setup failed: `{shown}` {failure}"
        return None

    async def _keep(self, entry: Path) -> None:
        backend, identity = self.backend, self.spec.identity
        try:
            await backend.run_file_job(helper.KeepAsLayer(identity, backend.layers, entry))
            await backend.keep_system(entry)
            await backend.run_file_job(helper.WriteManifest(identity, entry, FILES))
        except SandboxError as error:
            raise SetupError(f"The result of setup could not be kept: {error}") from error


def _release(baseline: Baseline | None) -> None:
    if baseline:
        baseline.release()
