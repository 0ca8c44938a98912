"""`Batch` does for Python what `tightbox batch` does at a terminal."""

import asyncio
import os
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent import futures
from importlib.util import find_spec
from pathlib import Path

from tightbox.api.options import PathText, check_callback
from tightbox.batches.background import BackgroundTask
from tightbox.batches.local import LocalRunner
from tightbox.batches.plan import Requirements, plan
from tightbox.batches.results import BatchSummary, TrialResult
from tightbox.batches.scheduler import Runner, Scheduler
from tightbox.batches.spec import BatchError, BatchTrial
from tightbox.batches.trial_list import read_list
from tightbox.evidence.folders import new_trial_id, state_folder
from tightbox.evidence.log import Event
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.sandboxes.aio import in_thread

DEFAULT_RETRIES = 2


class Batch:
    """Many trials. Running it again, or another with the same folder, resumes it."""

    def __init__(
        self,
        trials: PathText | Iterable[BatchTrial],
        out: PathText | None = None,
        *,
        jobs: int | None = None,
        retries: int = DEFAULT_RETRIES,
        ray: str | None = None,
        policy: PathText | Ceiling | None = None,
        certificate: PathText | None = None,
        key: PathText | None = None,
        require: str | Collection[str] | None = None,
        on_result: Callable[[TrialResult], object] | None = None,
        on_alarm: Callable[[str, Event], object] | None = None,
    ) -> None:
        """`trials` may be the path of a list. Nothing is read until the batch is run."""
        if jobs is not None:
            _check_count(jobs, "jobs", 1)
        _check_count(retries, "retries", 0)
        if not isinstance(ray, str | None):
            raise ValueError(f'ray is {ray!r}. Give the head\'s address, as "HOST:PORT" or "auto".')
        check_callback(on_result, "on_result")
        check_callback(on_alarm, "on_alarm")
        default = state_folder() / "batches" / new_trial_id()
        self.folder = default if out is None else Path(out).expanduser().absolute()
        self._trials = Path(trials) if isinstance(trials, str | os.PathLike) else list(trials)
        self._jobs = jobs
        self._retries = retries
        self._address = ray
        self._requirements = Requirements(policy, certificate, key, require)
        self._on_result = on_result or (lambda _: None)
        self._on_alarm = on_alarm or (lambda *_: None)
        self._scheduler: Scheduler | None = None

    @property
    def summary(self) -> BatchSummary | None:
        """So far, as after an interruption. None until the trials have been checked."""
        return self._scheduler.summary if self._scheduler else None

    def run(self) -> BatchSummary:
        """Blocks, inside an event loop too. On Ctrl-C it seals the running trials, then raises."""
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, name="tightbox", daemon=True)
        thread.start()
        running = BackgroundTask(self.run_async(), loop)
        try:
            return running.outcome.result()
        finally:
            running.cancel()
            futures.wait([running.outcome])
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    async def run_async(self, *, on_start: Callable[[], object] = lambda: None) -> BatchSummary:
        """Raises `BatchError` if it cannot start. `on_start` is called once it can."""
        given = self._trials
        planned = await in_thread(
            lambda: plan(
                read_list(given) if isinstance(given, Path) else given,
                self._requirements,
                self.folder,
            )
        )
        self._scheduler = Scheduler(
            planned,
            self.folder,
            await in_thread(self._runner),
            jobs=self._jobs,
            retries=self._retries,
            on_result=self._on_result,
            on_alarm=self._on_alarm,
        )
        return await self._scheduler.run(on_start)

    def _runner(self) -> Runner:
        if self._address is None:
            return LocalRunner()
        if find_spec("ray") is None:
            raise BatchError("Ray is not installed. In tightbox's folder: pip install '.[ray]'")
        # Imported here, because Ray is an extra.
        from tightbox.batches.ray.driver import RayRunner

        return RayRunner(self._address, self.folder, self._requirements)


def _check_count(value: int, what: str, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{what} is {value!r}. Give a whole number from {least}.")
